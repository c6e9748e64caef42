// A CUTLASS GEMM, D[m, n] = A[m, k] * B[n, k]^T in f32, put together as any user of CUTLASS would.
// The test defines ARCH, CTAS (that share an MMA), OPERAND, ALIGNMENT, TILE_N, TILE_K, CLUSTER_N and SCALED.
#include <cutlass/cutlass.h>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

using namespace cutlass;
using cute::Int;

using MmaTile = cute::Shape<Int<128 * CTAS>, Int<TILE_N>, Int<TILE_K>>;
using Cluster = cute::Shape<Int<CTAS>, Int<CLUSTER_N>, Int<1>>;
using Unit = std::conditional_t<SCALED, arch::OpClassBlockScaledTensorOp, arch::OpClassTensorOp>;

using Epilogue = epilogue::collective::CollectiveBuilder<
    arch::ARCH, Unit, MmaTile, Cluster, epilogue::collective::EpilogueTileAuto, float, float, void, layout::RowMajor, 4,
    float, layout::RowMajor, 4, epilogue::collective::EpilogueScheduleAuto>::CollectiveOp;
using Mainloop = gemm::collective::CollectiveBuilder<
    arch::ARCH, Unit, OPERAND, layout::RowMajor, ALIGNMENT, OPERAND, layout::ColumnMajor, ALIGNMENT, float, MmaTile,
    Cluster, gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>,
    gemm::collective::KernelScheduleAuto>::CollectiveOp;
using Gemm =
    gemm::device::GemmUniversalAdapter<gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>>;
static_assert(cute::size(Mainloop::TiledMma::AtomThrID{}) == (CTAS == 2 ? 2 : 32), "the builder chose another MMA");

template <class T>
void point(T*& field, void* address) {
  field = static_cast<T*>(address);
}

extern "C" int run(void* a, void* b, void* sfa, void* sfb, float* d, int m, int n, int k) {
  Gemm::Arguments arguments{gemm::GemmUniversalMode::kGemm, {m, n, k, 1}};
  point(arguments.mainloop.ptr_A, a);
  point(arguments.mainloop.ptr_B, b);
  cute::get<0>(arguments.mainloop.dA) = cute::get<0>(arguments.mainloop.dB) = k;
#if SCALED
  point(arguments.mainloop.ptr_SFA, sfa);
  point(arguments.mainloop.ptr_SFB, sfb);
  arguments.mainloop.layout_SFA = Mainloop::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFA(arguments.problem_shape);
  arguments.mainloop.layout_SFB = Mainloop::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFB(arguments.problem_shape);
#endif
  arguments.epilogue.ptr_D = d;
  cute::get<0>(arguments.epilogue.dD) = n;

  Gemm gemm;
  Status status = gemm.can_implement(arguments);
  if (status == Status::kSuccess) status = gemm.initialize(arguments);
  if (status == Status::kSuccess) status = gemm.run();
  return static_cast<int>(status);
}

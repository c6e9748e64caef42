// D[m, 64] = A[m, k] * B[64, k]^T in mxfp8, with a switch that plants one fault at a time.
// A pair of CTAs makes each 256x64 tile, and takes further tiles by cluster launch control.
// Warps 0 to 3 store, warp 4 loads and warp 5 multiplies.
// A comment of the form `<- kName` marks each line where that fault may be reported.
#include "ptx.cuh"

enum Fault {
  kNone,
  kWrongPhaseOfAccumulator,
  kNoWaitForFull,
  kNoWaitForAccumulator,
  kNoWaitForDrained,
  kNoStageCommit,
  kStageFreedWithoutCommit,
  kCommitOnlyToLeader,
  kBytesOfOneCta,
  kNoWaitForLoad,
  kNoFenceBeforeSync,
  kNoFenceAfterSync,
  kNoFenceOnAnswer,
  kHopperDescriptor,
  kIllegalN,
  kWrongElementType,
  kWrongScaleId,
  kNoScaleCopy,
  kOneScaleSlot,
  kAccumulateFromTheStart,
  kWrongLaneQuarter,
  kOutsideAllocation,
  kIllegalColumnCount,
  kAllocateInOneLane,
  kNoDealloc,
  kDeallocTooEarly,
  kUseIdOfFailedCancel,
};

constexpr int kStages = 2, kColumns = 128, kScalesOfA = 64, kScalesOfB = 68;

struct Shared {
  struct alignas(1024) Stage {
    uint8_t a[128][128], b[32][128], sfa[512], sfb[512];
  } stages[kStages];
  uint4 answer;
  uint64_t full[kStages], empty[kStages], accumulated, drained, answered;
  uint32_t tensor_memory;
};

struct Arguments {
  CUtensorMap a, b, sfa, sfb;
  float* d;
  int m, steps, fault;
};

DEVICE void load_box(void* to, const CUtensorMap& map, int x, int y, uint64_t& full) {
  asm volatile("cp.async.bulk.tensor.2d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];"
               ::"r"(shared_address(to)), "l"(&map), "r"(x), "r"(y), "r"(in_cta(&full, 0)) : "memory");
}

DEVICE void commit(uint64_t& barrier, uint16_t ctas = 3) {
  asm volatile("tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;"
               ::"r"(shared_address(&barrier)), "h"(ctas) : "memory");
}

DEVICE void fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

DEVICE void load(const Arguments& arguments, Shared& shared, int block, int round, int rank) {
  for (int step = 0, lap = round * arguments.steps; step < arguments.steps; ++step, ++lap) {
    Shared::Stage& stage = shared.stages[lap % kStages];
    uint64_t& full = shared.full[lap % kStages];
    wait(shared.empty[lap % kStages], (lap / kStages & 1) ^ 1);
    if (rank == 0) arrive_expecting(full, sizeof(stage) * (arguments.fault == kBytesOfOneCta ? 1 : 2));
    load_box(stage.a, arguments.a, 128 * step, 128 * block, full);
    load_box(stage.b, arguments.b, 128 * step, 32 * rank, full);
    load_box(stage.sfa, arguments.sfa, 0, block * arguments.steps + step, full);
    load_box(stage.sfb, arguments.sfb, 0, step, full);
  }
}

DEVICE void multiply(const Arguments& arguments, Shared& shared, int round) {
  const int fault = arguments.fault;
  const uint32_t base = shared.tensor_memory;
  if (fault != kNoWaitForDrained) wait(shared.drained, (round & 1) ^ 1);
  fence_after_sync();
  for (int step = 0, lap = round * arguments.steps; step < arguments.steps; ++step, ++lap) {
    const Shared::Stage& stage = shared.stages[lap % kStages];
    if (fault != kNoWaitForFull) wait(shared.full[lap % kStages], lap / kStages & 1);
    fence_after_sync();
    const uint32_t slot = base + (fault == kOneScaleSlot ? 0 : lap % kStages * 8);
    for (int i = fault == kNoScaleCopy; i < 2; ++i)
      asm volatile("tcgen05.cp.cta_group::2.32x128b.warpx4 [%0], %1;" ::"r"(slot + (i ? kScalesOfB : kScalesOfA)),
                   "l"(0x400800000000 | (shared_address(i ? stage.sfb : stage.sfa) & 0x3FFFF) >> 4) : "memory");
    for (uint32_t i = 0; i < 4; ++i) {
      const uint64_t version = fault == kHopperDescriptor ? 0 : 1ull << 46;
      const uint32_t n = fault == kIllegalN ? 56 : 64, type = fault == kWrongElementType;
      const uint32_t shape = 256 >> 4 << 24 | 1 << 23 | n >> 3 << 17 | type << 7 | i << 29 | (fault == kWrongScaleId ? 0 : i) << 4;
      asm volatile(  // <- kHopperDescriptor kIllegalN
          "{ .reg .pred p; setp.ne.b32 p, %6, 0; "
          "tcgen05.mma.cta_group::2.kind::mxf8f6f4.block_scale.block32 [%0], %1, %2, %3, [%4], [%5], p; }"
          ::"r"(base), "l"(describe(stage.a) + version + 2 * i), "l"(describe(stage.b) + version + 2 * i), "r"(shape),
          "r"(slot + kScalesOfA), "r"(slot + kScalesOfB), "r"(int(step || i || fault == kAccumulateFromTheStart))
          : "memory");
    }
    uint64_t& empty = shared.empty[lap % kStages];
    if (fault == kStageFreedWithoutCommit) arrive(empty, 0), arrive(empty, 1);
    else if (fault != kNoStageCommit) commit(empty, fault == kCommitOnlyToLeader ? 1 : 3);
  }
  commit(shared.accumulated);
}

DEVICE void store(const Arguments& arguments, Shared& shared, int block, int round) {
  const int fault = arguments.fault, row = 128 * block + threadIdx.x;
  if (fault != kNoWaitForAccumulator) wait(shared.accumulated, (round & 1) ^ (fault == kWrongPhaseOfAccumulator));
  if (fault != kNoFenceAfterSync) fence_after_sync();
  const uint32_t lane = fault == kWrongLaneQuarter ? 0 : threadIdx.x / 32 * 32;
  for (int column = 0; column < 64; column += 4) {
    float4 d;
    asm volatile(  // <- kWrongLaneQuarter kOutsideAllocation kNoFenceAfterSync
        "tcgen05.ld.sync.aligned.32x32b.x4.b32 {%0, %1, %2, %3}, [%4];"
        : "=f"(d.x), "=f"(d.y), "=f"(d.z), "=f"(d.w)
        : "r"(shared.tensor_memory + (lane << 16) + column + (fault == kOutsideAllocation) * kColumns) : "memory");
    if (row < arguments.m) *reinterpret_cast<float4*>(arguments.d + 64 * row + column) = d;  // <- kNoScaleCopy kAccumulateFromTheStart
  }
  if (fault != kNoWaitForLoad) asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
  if (fault != kNoFenceBeforeSync) asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
  arrive(shared.drained, 0);
}

// Every thread of the pair calls this. Returns the first block of the next tile, or -1.
DEVICE int next_tile(Shared& shared, int round, int rank, int fault) {
  if (threadIdx.x == 0) arrive_expecting(shared.answered, 16);
  cluster_sync();
  if (threadIdx.x == 0 && rank == 0)
    asm volatile(  // <- kNoFenceOnAnswer
        "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.multicast::cluster::all.b128"
        " [%0], [%1];" ::"r"(shared_address(&shared.answer)), "r"(shared_address(&shared.answered)) : "memory");
  wait(shared.answered, round & 1);
  int block, found;
  asm volatile("{ .reg .pred p; .reg .b128 answer; ld.shared.b128 answer, [%2];"
               "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, answer; selp.b32 %1, 1, 0, p;"
               "clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {%0, _, _, _}, answer; }"
               : "=r"(block), "=r"(found) : "r"(shared_address(&shared.answer)) : "memory");
  if (fault != kNoFenceOnAnswer) proxy_fence();
  __syncthreads();
  return found || fault == kUseIdOfFailedCancel ? block : -1;
}

DEVICE void free_tensor_memory(Shared& shared) {
  asm volatile("tcgen05.dealloc.cta_group::2.sync.aligned.b32 %0, %1;" ::"r"(shared.tensor_memory), "n"(kColumns) : "memory");
}

__global__ void __cluster_dims__(2) gemm(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  const int fault = arguments.fault, rank = blockIdx.x % 2, warp = threadIdx.x / 32;
  if (threadIdx.x == 0) {
    for (int i = 0; i < kStages; ++i) init(shared.full[i], 1), init(shared.empty[i], 1);
    init(shared.accumulated, 1), init(shared.drained, 256), init(shared.answered, 1);
  }
  if (warp == 5 && (fault != kAllocateInOneLane || threadIdx.x == 160))
    asm volatile("tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [%0], %1;"  // <- kIllegalColumnCount kNoDealloc
                 ::"r"(shared_address(&shared.tensor_memory)), "r"(fault == kIllegalColumnCount ? 96 : kColumns) : "memory");
  cluster_sync();
  for (int first = blockIdx.x - rank, round = 0; first >= 0; first = next_tile(shared, round++, rank, fault)) {
    if (warp < 4) store(arguments, shared, first + rank, round);
    if (threadIdx.x == 128) load(arguments, shared, first + rank, round, rank);
    if (threadIdx.x == 160 && rank == 0) multiply(arguments, shared, round);
    __syncwarp();
    if (warp == 5 && fault == kDeallocTooEarly) free_tensor_memory(shared);
  }
  cluster_sync();
  if (warp == 5 && fault != kNoDealloc) free_tensor_memory(shared);
}

static int encode_scales(CUtensorMap* map, const void* scales, uint64_t atoms) {
  const uint64_t sizes[] = {128, atoms}, stride = 512;
  const uint32_t box[] = {128, 1}, steps[] = {1, 1};
  return encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2, scales, sizes, &stride, box, steps, CU_TENSOR_MAP_SWIZZLE_NONE);
}

EXPORT int run(const void* a, const void* b, const void* sfa, const void* sfb, float* d, int m, int k, int fault) {
  Arguments arguments{.d = d, .m = m, .steps = (k + 127) / 128, .fault = fault};
  if (int error = encode_rows(&arguments.a, a, m, k, 128)) return error;
  if (int error = encode_rows(&arguments.b, b, 64, k, 32)) return error;
  if (int error = encode_scales(&arguments.sfa, sfa, (m + 127) / 128 * arguments.steps)) return error;
  if (int error = encode_scales(&arguments.sfb, sfb, arguments.steps)) return error;
  // More than half of an SM's shared memory, so that the clusters run one after another.
  cudaFuncSetAttribute(gemm, cudaFuncAttributeMaxDynamicSharedMemorySize, 128 << 10);
  gemm<<<(m + 255) / 256 * 2, 192, 128 << 10>>>(arguments);
  return finish();
}

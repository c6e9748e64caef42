// C[M, 4096] = epilogue(A[M, 14336] * B[4096, 14336]^T), bf16xint4_g128 in, bf16 out, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_int4_decode.cu -o libsm90_int4_decode.so
//
// opengemm: version=1 op=gemm entry=smm_bf16xint4_g128_16_4096_14336 pair=0xc239d308 checksum=bf798336
// problem: arch=sm_90a dtype=bf16xint4_g128 out=bf16 m=16 n=4096 k=14336 scale_b=row
// call: m=16 a_row_stride=14336 b_row_stride=7168 out_row_stride=4096
// config: block_m=16 block_n=64 stages=12 swap_ab=true split_k=2 prefetch=2 alternate=true stream_b=true fused_decode=true

#include "sm90_int4_decode.cuh"
#if defined(OPENGEMM_PAIR) && OPENGEMM_PAIR != 0xc239d308
#error "this file and its header were emitted for different kernels; emit the pair again"
#endif

#include <cuda.h>
#include <cuda_runtime.h>
#include <stdint.h>

// A build may have targets that lack this file's instructions: even -arch=sm_90a adds a plain sm_90. For those the
// instructions are dropped and the kernels limited to one thread, so the file compiles and CUDA refuses the launch.
#pragma push_macro("__launch_bounds__")
#pragma push_macro("__cluster_dims__")
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#undef __launch_bounds__
#undef __cluster_dims__
#define __launch_bounds__(...) __attribute__((launch_bounds(1)))
#define __cluster_dims__(...)
#define asm while (false) asm
#endif

// Helpers come by topic, and a kernel need not use them all.
#pragma nv_diagnostic push
#pragma nv_diag_suppress declared_but_not_referenced

namespace {

// Warp 0 is the producer: one of its threads fills a ring of stages by TMA, each with one step of K.
// The other warps are consumers. In groups of four, they decode rows of B into registers, multiply them, and then
// store their sums. They use mma.sync: a narrow wgmma that reads registers keeps its scheduler from decoding meanwhile.
// The groups take steps in turn, which gives each scheduler several warps although the tile has few rows.
//
//   barrier              arrivals                                  waited on by
//   stage_full[s]        the producer, plus TMA's bytes            consumers
//   stage_empty[s]       each warp that reads it                   the producer
//   partials_arrived[w]  warp w, plus the other parts' bytes       warp w, in the CTA that sums its rows

// ---- Shape ----
//
// The tensor cores compute D = X * Y^T, one tile at a time.
// Here X is B and Y is A, so D is the transpose of C: a tile's columns can be few, and its rows cannot.

constexpr int kN = 4096;
constexpr int kK = 14336;
constexpr int kLargestSize = 1 << 30;  // keeps every coordinate within an int

using Accumulator = float;
using Output = uint16_t;  // the bits of a bf16

constexpr int kTileRows = 64;
constexpr int kTileCols = 16;

// A cluster of CTAs computes a patch of adjacent tiles, which here is just one.
constexpr int kPatchRows = 1;  // in tiles
constexpr int kPatchCols = 1;
constexpr int kPatchTiles = kPatchRows * kPatchCols;
constexpr int kSplitK = 2;  // CTAs that share a tile, each taking a range of K
constexpr int kClusterSize = kPatchTiles * kSplitK;
constexpr int kBandPatches = 32;  // see Schedule

constexpr int kStepBytes = 128;  // of each row, per stage: the width of the widest swizzle
constexpr int kStepK = 256;  // the values that they hold in X
constexpr int kSteps = (kK + kStepK - 1) / kStepK;
constexpr int kStages = 12;
constexpr int kInputBytes = 2;  // of a value of Y

#define RETURN_IF_FAILED(call)                                                   \
  do {                                                                           \
    if (const cudaError_t status = (call); status != cudaSuccess) return status; \
  } while (0)

template <typename Integer>
__host__ __device__ constexpr Integer ceil_div(Integer value, int divisor) {
  return (value + divisor - 1) / divisor;
}

// PTX names shared memory by 32-bit addresses of its own.
__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// ---- Launching ----

// A dependent launch starts while the previous kernel in the stream is finishing. Every thread waits for that one's
// end before it reads or writes global memory. The next kernel may begin its own set-up then, or later.
__device__ __forceinline__ void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

__device__ __forceinline__ void wait_for_previous_kernel(bool starts_next = true) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (starts_next) start_next_kernel();
}

struct Launch {
  int64_t blocks;
  int threads;
  cudaStream_t stream;
  size_t shared_bytes = 0;
  bool is_dependent = false;
  int cluster_size = 0;  // 0 gives plain CTAs, which start sooner than clusters of one

  cudaLaunchConfig_t config(cudaLaunchAttribute (&attributes)[2]) const {
    unsigned count = 0;
    if (is_dependent) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (cluster_size > 0) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {static_cast<unsigned>(cluster_size), 1, 1};
    }
    return {static_cast<unsigned>(blocks), static_cast<unsigned>(threads), shared_bytes, stream, attributes, count};
  }

  template <typename Kernel, typename... Parameters>
  cudaError_t run(Kernel kernel, const Parameters&... parameters) const {
    if (blocks > INT32_MAX) return cudaErrorInvalidValue;
    cudaLaunchAttribute attributes[2] = {};
    const cudaLaunchConfig_t settings = config(attributes);
    return cudaLaunchKernelEx(&settings, kernel, parameters...);
  }
};

// ---- Dynamic shared memory ----

template <typename Shared>
__device__ __forceinline__ Shared& shared_memory() {
  static_assert(sizeof(Shared) <= 227 * 1024, "more shared memory than a CTA can have");
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  return *reinterpret_cast<Shared*>(shared_bytes);
}

// Asking the runtime for a function of the driver's spares linking -lcuda. It is null if the driver is too old.
template <typename Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  return reinterpret_cast<Function*>(function);
}

// Opts a kernel in to large shared memory, which also gives a new thread the context that the driver needs. That is
// slow beside a launch, so a thread does it only when it finds itself in another context.
template <auto kKernel, size_t kBytes>
cudaError_t allow_shared_memory() {
  static const auto context_id = driver_function<int(void* context, unsigned long long* id)>("cuCtxGetId");
  thread_local unsigned long long allowed_in = ~0ull;
  unsigned long long id;
  const bool has_context = context_id != nullptr && context_id(nullptr, &id) == 0;
  if (has_context && id == allowed_in) return cudaSuccess;
  RETURN_IF_FAILED(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes));
  if (has_context) allowed_in = id;
  return cudaSuccess;
}

// ---- Barriers ----

// True in one lane of the warp. Unlike `lane == 0`, it tells the compiler that only one lane goes on.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// An mbarrier. A phase completes when all its arrivals and all its expected bytes are in; then the next begins.
struct Barrier {
  uint64_t state;

  __device__ uint32_t address() const { return shared_address(this); }

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Waits for the phase of this parity to complete. On a fresh barrier, parity 1 counts as complete.
  __device__ void wait(uint32_t parity) {
    uint32_t done;
    do {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(address()), "r"(parity)
                   : "memory");
    } while (!done);
  }
};

// Makes initialised barriers visible to TMA and to the other CTAs of a cluster.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// ---- Producers and consumers ----

// The shuffle shows the compiler that all lanes have the same value.
__device__ __forceinline__ int warp_index() { return __shfl_sync(0xffffffff, threadIdx.x / 32, 0); }

// A position in a ring of slots, with the parity of the current lap.
template <int kSlots>
struct Ring {
  uint32_t slot = 0;
  uint32_t parity = 0;
  uint32_t slots = kSlots;

  __device__ void advance() {
    if (++slot == slots) {
      slot = 0;
      parity ^= 1;
    }
  }

  __device__ void skip(uint32_t count) {
    parity ^= (slot + count) / slots % 2;
    slot = (slot + count) % slots;
  }
};

// ---- Clusters ----

// The address of the same place in the shared memory of another CTA of this cluster.
__device__ __forceinline__ uint32_t address_in_cta(const void* pointer, uint32_t rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Every thread of every CTA in the cluster takes part. It publishes no ordinary writes, which spares a slow fence.
__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

__device__ __forceinline__ void arrive_in_cta(Barrier& barrier, uint32_t rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_cta(&barrier, rank)) : "memory");
}

// ---- st.async ----

// Writes four words to a CTA of the cluster, and credits their bytes to a barrier there. As with TMA's multicast, a
// plain wait on that barrier shows them: they lie in the waiter's own shared memory.
template <typename Word>
__device__ __forceinline__ void send_to_cta(uint32_t to, const Word* words, uint32_t arrived) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(to), "r"(arrived), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Floats go in their own kind of register: a cast to bits would make ptxas wait after each wgmma that sums them.
__device__ __forceinline__ void send_to_cta(uint32_t to, const float* words, uint32_t arrived) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(to), "r"(arrived), "f"(words[0]), "f"(words[1]), "f"(words[2]), "f"(words[3])
               : "memory");
}

// ---- TMA ----
//
// A tensor map describes a matrix and a box. TMA copies the box at a given corner, reading zeros and skipping writes
// outside the matrix. A load credits its bytes, when they have landed, to the barrier at the address `arrived`.

struct Corner {
  int row, col, matrix = 0;
};

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void tma_load(void* to, const CUtensorMap& map, Corner at, uint32_t arrived) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4}], [%2];"
               ::"r"(shared_address(to)), "l"(&map), "r"(arrived),
                 "r"(at.col), "r"(at.row)
               : "memory");
}

// L2 evicts data that is read once before anything else.
__device__ __forceinline__ uint64_t l2_policy(bool is_read_once) {
  uint64_t policy;
  if (is_read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  if (!is_read_once) asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void tma_stream(void* to, const CUtensorMap& map, Corner at, uint32_t arrived) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%4, %5}], [%2], %3;"
               ::"r"(shared_address(to)), "l"(&map), "r"(arrived), "l"(l2_policy(true)),
                 "r"(at.col), "r"(at.row)
               : "memory");
}

// Reads the box once, and delivers it and its credit to each CTA whose rank's bit is set.
__device__ __forceinline__ void tma_multicast(void* to, const CUtensorMap& map, Corner at, uint32_t arrived,
                                              uint16_t ranks) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%4, %5}], [%2], %3;"
               ::"r"(shared_address(to)), "l"(&map), "r"(arrived), "h"(ranks),
                 "r"(at.col), "r"(at.row)
               : "memory");
}

// Has L2 fetch a box.
__device__ __forceinline__ void tma_prefetch(const CUtensorMap& map, Corner at, uint64_t policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%2, %3}], %1;"
               ::"l"(&map), "l"(policy), "r"(at.col), "r"(at.row));
}

__device__ __forceinline__ void tma_store(const CUtensorMap& map, Corner at, const void* from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
               ::"l"(&map), "r"(shared_address(from)), "r"(at.col), "r"(at.row)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Returns when all but this thread's latest kPending stores have finished reading shared memory.
template <int kPending>
__device__ __forceinline__ void wait_for_tma_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// The whole warp calls this between its own use of shared memory and TMA's. A barrier alone would not do: TMA could
// miss the warp's stores, or overtake its loads.
__device__ __forceinline__ void hand_over_to_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
}

// A matrix in global memory. There may be a stack of them, and a batch of such stacks.
struct Matrix {
  const void* data;
  int64_t rows, cols;
  int64_t row_bytes;  // from one row to the next
  int64_t count = 1, matrix_bytes = 0;
  int64_t batches = 1, batch_bytes = 0;
};

// Describes `matrix` to TMA. In shared memory a box's rows are `swizzle_bytes` wide, with their 16-byte chunks
// permuted so that a column spreads over all banks.
cudaError_t encode_tensor_map(CUtensorMap* map, CUtensorMapDataType type, Matrix matrix, uint32_t box_rows,
                              uint32_t box_cols, int swizzle_bytes) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  if (encode == nullptr) return cudaErrorInsufficientDriver;

  constexpr int kRank = 2;
  using Size = cuuint64_t;
  const Size extent[] = {Size(matrix.cols), Size(matrix.rows), Size(matrix.count), Size(matrix.batches)};
  const Size stride[] = {Size(matrix.row_bytes), Size(matrix.count > 1 ? matrix.matrix_bytes : 32),
                         Size(matrix.batches > 1 ? matrix.batch_bytes : 32)};
  const cuuint32_t box[] = {box_cols, box_rows, 1, 1}, every_element[] = {1, 1, 1, 1};
  const CUtensorMapSwizzle swizzle = swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                           : CU_TENSOR_MAP_SWIZZLE_NONE;
  // Promoting reads to 256 bytes costs DRAM 2 to 3 % of its speed, and undoes the gain of a prefetch.
  const CUresult result =
      encode(map, type, kRank, const_cast<void*>(matrix.data), extent, stride, box, every_element,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

// ---- Bulk copies ----
//
// TMA also moves plain runs of bytes, with no tensor map. Their ends are aligned to 16.

__device__ __forceinline__ void bulk_load(void* to, const void* from, int bytes, Barrier& arrived) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(arrived.address())
               : "memory");
}

// With one of `l2_policy`.
__device__ __forceinline__ void bulk_load(void* to, const void* from, int bytes, Barrier& arrived, uint64_t policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(arrived.address()), "l"(policy)
               : "memory");
}

// The caller waits for it as for a store of TMA's.
__device__ __forceinline__ void bulk_add(float* to, const float* from, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               ::"l"(to), "r"(shared_address(from)), "r"(bytes)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

__device__ __forceinline__ void bulk_prefetch(const void* from, int bytes, uint64_t policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes), "l"(policy));
}

// ---- Strips ----
//
// mma.sync, wgmma and tcgen05.ld all leave a warp with strips of 16 rows of sums. Of each 8 x 8 square of a strip, a
// lane has two neighbours in one row.

constexpr int kStripRows = 16;

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }

// Where in a strip register i of a lane lies.
__device__ __forceinline__ int row_of(int i, int lane) { return lane / 4 + 8 * (i / 2 % 2); }
__device__ __forceinline__ int col_of(int i, int lane) { return 8 * (i / 4) + 2 * (lane % 4) + i % 2; }

// ---- mma.sync ----

// Loads four 8x8 matrices of 16-bit values. Each eight lanes name the rows of one; lane l gets word l % 4 of row l / 4.
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, with each matrix transposed.
__device__ __forceinline__ void load_transposed(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

// d += x * y^T, for 16 rows of x and 8 of y, over 32 bytes of K.
__device__ __forceinline__ void mma(float* d, const uint32_t* x, const uint32_t* y) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]));
}

// ---- Warps ----

constexpr int kConsumers = 2;  // groups of four warps
constexpr int kProducerWarps = 1;
constexpr int kThreads = 32 * kProducerWarps + 128 * kConsumers;
constexpr int kTileWarps = 4;  // warps that work on one step
constexpr int kSlabRows = 64;
constexpr int kSlabs = kTileRows / (kStripRows * kTileWarps);  // per group
static_assert(kSlabs * kStripRows * kTileWarps == kTileRows, "a group takes whole slabs");
constexpr int kStripRegisters = kStripRows * kTileCols / 32;
using Strip = Accumulator[kStripRegisters];

// A warp's rows of the tile: one strip of each of its group's slabs.
constexpr int kStrips = kSlabs, kStripStride = kSlabRows;

struct Share {
  int lane, row;
  static constexpr int col = 0;
};

// ---- Decoding ----
//
// The tensor cores do not take this format, so its codes become bf16, two to a register. A row is decoded in chunks
// of 32 codes, which make four octets. Codes i and i + 4 of octet t become values 8i + 2t and the next of the chunk.
// That is how lane t of a quad holds an MMA's operand, and the weight was shuffled to match.

constexpr int kChunk = 32;

struct CodeB {  // int4
  static constexpr int kBits = 4;
};

__device__ constexpr uint32_t both(uint32_t half) { return half | half << 16; }

// x * y + z on pairs. Multiplying alone takes a z of -0, which changes no sign.
__device__ __forceinline__ uint32_t multiply_add(uint32_t x, uint32_t y, uint32_t z = both(0x8000)) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  return x;
}

// One half of `pair`, in both. Written this way, it costs no instruction.
__device__ __forceinline__ uint32_t half_of(uint32_t pair, int which) {
  uint32_t halves[2];
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; mov.b32 %0, {l, l}; mov.b32 %1, {h, h}; }"
      : "=r"(halves[0]), "=r"(halves[1])
      : "r"(pair));
  return which == 0 ? halves[0] : halves[1];
}

struct Octet {
  uint32_t low, high;  // codes 0 to 3 and 4 to 7, from the lowest bit; four-bit ones all fit in `low`
};

// Scales lie in atoms, which have a four-byte cell for each of 128 rows.
constexpr int kAtomRows = 128;
constexpr int kBlockK = 128;  // values that share a scale
constexpr int kCellBlocks = 1;
constexpr int kCellK = kCellBlocks * kBlockK;
constexpr int kAtomsAlongK = ceil_div(kK, kCellK);

struct alignas(16) Atom {
  uint32_t cells[32][4];

  // Of the atom that is `index` along K. Padding may hold NaN, and reads as 0.
  __device__ uint32_t cell(uint32_t row, int index) const {
    constexpr int kLastBlocks = ceil_div(kK, kBlockK) - (kAtomsAlongK - 1) * kCellBlocks;
    constexpr uint32_t kLastMask = ~0u >> 8 * (kCellBlocks - kLastBlocks);
    constexpr bool kNeverReadsPadding = kK % 256 == 0;  // the longest step of K
    const uint32_t bits = cells[row % 32][row % kAtomRows / 32];
    return kNeverReadsPadding || index < kAtomsAlongK - 1 ? bits : index == kAtomsAlongK - 1 ? bits & kLastMask : 0;
  }
};

// The value along K whose scale pair i of an octet takes.
__device__ __forceinline__ uint32_t k_of(uint32_t octet, uint32_t i) {
  return octet / 4 * kChunk + 8 * i + 2 * (octet % 4);
}

// A code's bits, wherever they lie in the lower byte, are a subnormal bf16 in proportion to it. So codes at bit 4 stay
// there, and their multiplier is a sixteenth. The cell has the group's scale, and above it an offset.
template <typename Code>
__device__ __forceinline__ uint32_t decode_pair(Octet octet, int i, uint32_t cell, uint32_t /* k */) {
  constexpr uint32_t kSixteenth = both(0x3D80);
  const uint32_t codes = octet.low >> i / 2 * 8 & both(0xF << i % 2 * Code::kBits);
  const uint32_t scale = half_of(i % 2 == 0 ? cell : multiply_add(cell, kSixteenth), 0);
  return multiply_add(codes, scale, half_of(cell, 1));
}

// ---- Tile order ----

struct Tile {
  int row, col;  // of its first element in D
  int matrix = 0;
  static constexpr int first_k = 0, end_k = kK;

  __device__ int steps() const { return kSteps; }

  __device__ Tile moved(int down, int across) const {
    Tile part = *this;
    part.row += down, part.col += across;
    return part;
  }
};

struct Steps {
  int first, end;
};

// Those of a tile that fall to part `split` of its kSplitK.
__device__ __forceinline__ Steps share_of(int steps, int split) {
  return {steps * split / kSplitK, steps * (split + 1) / kSplitK};
}

// Numbers the patches so that those in flight together cover a squarish part of D, whose operands fit in L2.
// They go down each column of a band of kBandPatches rows, and each band runs back the way the last one came.
struct Schedule {
  int rows, cols;  // of D

  __host__ __device__ int down() const { return ceil_div(rows, kTileRows * kPatchRows); }
  __host__ __device__ int across() const { return ceil_div(cols, kTileCols * kPatchCols); }
  __host__ __device__ int patches() const { return down() * across(); }

  // `place` numbers the tiles of a patch, row by row.
  __device__ Tile tile(int patch, int place) const {
    const int band = patch / (kBandPatches * across());
    const int in_band = patch % (kBandPatches * across());
    const int height = min(kBandPatches, down() - band * kBandPatches);
    const int row = band * kBandPatches + in_band % height;
    const int col = band % 2 == 0 ? in_band / height : across() - 1 - in_band / height;
    Tile tile;
    tile.row = (row * kPatchRows + place / kPatchCols) * kTileRows;
    tile.col = (col * kPatchCols + place % kPatchCols) * kTileCols;
    return tile;
  }
};

// ---- Arguments ----

// D in global memory, for threads that store their own elements.
struct StridedOutput {
  Output* data;
  static constexpr int64_t row_stride = 1;
  int64_t col_stride;

  __device__ int64_t offset(int row, int col) const { return row * row_stride + col * col_stride; }
};

// An input that threads read for themselves. Strides that the kernel does not take are 0 here.
template <typename Element>
struct StridedInput {
  const Element* data;
  int64_t matrix_stride, row_stride, col_stride;

  __device__ const Element* at(int matrix, int row, int col) const {
    return data + matrix * matrix_stride + row * row_stride + col * col_stride;
  }

  __device__ const Element& of_result(int matrix, int m, int n) const { return at(matrix, m, 0)[n]; }
};

// What the kernel is told of one call.
struct Arguments {
  CUtensorMap x, y, x_edge, y_edge;
  const Atom* x_scales;
  StridedOutput output;
  StridedInput<float> scale_b;
  Schedule schedule;
};

// ---- Epilogue ----
//
// out = a * (scale_b * b)^T

// Called before a tile is summed, so that the epilogue need not wait for DRAM. One warp does that for all, since L2
// takes prefetches of one line in turn: those of every warp on the GPU cost a microsecond.
__device__ __forceinline__ void prefetch_inputs(const Arguments& arguments, const Tile& strip, int lane) {
  const auto prefetch = [](const auto& value) { asm volatile("prefetch.global.L1 [%0];" ::"l"(&value)); };
  const int n = min(strip.row + lane * ceil_div(kTileRows, 32), kN - 1);
  prefetch(arguments.scale_b.of_result(strip.matrix, 0, n));
}

// Finishes a strip's sums from register `first` on.
// The intrinsics keep the compiler from fusing operations in one config and not in another.
template <int kCount>
__device__ __forceinline__ void finish(float (&values)[kCount], const Strip& sums, int first,
                                       const Arguments& arguments, Tile strip, int lane) {
  // Hiding the column keeps the compiler from computing every column's address once and spilling them all.
  asm volatile("" : "+r"(strip.col));
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int n = min(strip.row + row_of(first + i, lane), kN - 1);
    float value = sums[first + i];
    value = __fmul_rn(value, arguments.scale_b.of_result(strip.matrix, 0, n));
    values[i] = value;
  }
}

// ---- Storing ----

using Result = float;  // before it is rounded

__device__ __forceinline__ Output to_output(Result value) {
  Output bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(static_cast<float>(value)));
  return bits;
}

__device__ __forceinline__ void write_pair(void* place, Result first, Result second) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(static_cast<float>(second)), "f"(static_cast<float>(first)));
  *static_cast<uint32_t*>(place) = pair;
}

__device__ __forceinline__ void store_directly(const Strip& d, const Arguments& arguments, const Tile& strip,
                                               int lane) {
  const StridedOutput& out = arguments.output;
  const int row = strip.row + row_of(0, lane), col = strip.col + col_of(0, lane);
  const int rows_left = arguments.schedule.rows - row, cols_left = arguments.schedule.cols - col;
  Output* const origin = out.data + out.offset(row, col);
  // A store may alias what the epilogue reads, so each run's loads come before its stores.
  constexpr int kRun = kStripRegisters % 16 == 0 ? 16 : 4;
#pragma unroll
  for (int first = 0; first < kStripRegisters; first += kRun) {
    float values[kRun];
    finish(values, d, first, arguments, strip, lane);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int down = row_of(first + i, 0), across = col_of(first + i, 0);
      Output* const place = origin + out.offset(down, across);
      if (down < rows_left && across < cols_left) *place = to_output(values[i]);
    }
  }
}

// ---- Multiplying codes ----
//
// X is decoded into registers, and multiplied from there. A part of a step is one panel: two chunks, or four MMAs.

constexpr int kStepCodeBytes = kStepK * CodeB::kBits / 8;
constexpr int kCodeRowBytes = kStepBytes;  // in a stage
constexpr int kPanelK = kStepBytes / kInputBytes;  // Y's values are wider than X's codes, so a step has several rows
constexpr int kPanels = kStepK / kPanelK;
constexpr int kStepParts = kPanels;
static_assert(kPanelK == 2 * kChunk, "a panel is two chunks");

constexpr int kStepAtoms = ceil_div(kStepK, kCellK);

__device__ __forceinline__ int first_atom_of(int step) { return kCellK > kStepK ? step / 2 : step * kStepAtoms; }
static_assert(kCellK <= 2 * kStepK);

// A band is a row of atoms.
constexpr int kBands = ceil_div(kTileRows, kAtomRows);

__device__ __forceinline__ int bands_in(const Tile& tile) { return ceil_div(min(kN - tile.row, kTileRows), kAtomRows); }
__device__ __forceinline__ uint32_t band_with(uint32_t row_in_tile) { return row_in_tile / kAtomRows; }

__device__ __forceinline__ const Atom* band_of(const Arguments& arguments, const Tile& tile, int band) {
  const int64_t in_matrix = tile.row / kAtomRows + band;
  return arguments.x_scales + in_matrix * kAtomsAlongK;
}

struct alignas(1024) Stage {
  uint8_t x[kTileRows][kCodeRowBytes];
  uint8_t y[kPanels][kTileCols][kStepBytes];
  Atom scales[kBands][kStepAtoms];
};

// For each strip, quarter q is the upper or lower eight rows (q % 2) of a chunk (q / 2).
struct Operands {
  Octet x[kStrips][4];
  uint32_t cells[kStrips][4];  // shifted so that the panel's first scale is the lowest
  uint32_t y[kStripRegisters / 4][2][4];  // for each eight rows and each chunk
};

__device__ __forceinline__ Operands load_operands(const Stage& stage, const Share& share, uint32_t panel,
                                                  const Tile& tile, int step) {
  const uint32_t lane = share.lane;
  Operands operands;
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const uint32_t first_row = share.row + strip * kStripStride;
    uint32_t codes[4];
    load_matrices(codes, &stage.x[first_row + lane % 16][16 * ((2 * panel + lane / 16) ^ lane % 8)]);
#pragma unroll
    for (int q = 0; q < 4; ++q) {
      const uint32_t row = first_row + q % 2 * 8 + lane / 4, chunk = 2 * panel + q / 2;
      operands.x[strip][q] = {codes[q], 0};
      const uint32_t atom = chunk * kChunk / kCellK;
      const uint32_t in_b = tile.row + row;
      const uint32_t cell = stage.scales[band_with(row)][atom].cell(in_b, first_atom_of(step) + atom);
      operands.cells[strip][q] = cell >> 8 * (panel * kPanelK / kBlockK % kCellBlocks);
    }
  }
#pragma unroll
  for (int i = 0; i < kStripRegisters / 2; ++i) {
    const uint8_t* row = stage.y[panel][share.col + i / 2 * 8 + lane % 8];
    load_matrices(operands.y[i / 2][i % 2], &row[16 * ((i % 2 * 4 + lane / 8) ^ lane % 8)]);
  }
  return operands;
}

// A strip's operand in MMA k of the panel's four.
__device__ __forceinline__ void decode_operand(uint32_t (&x)[4], const Operands& operands, int strip, int k) {
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const int q = k / 2 * 2 + r % 2, i = k % 2 * 2 + r / 2;
    const uint32_t octet = k / 2 * 4 + threadIdx.x % 4;
    x[r] = decode_pair<CodeB>(operands.x[strip][q], i, operands.cells[strip][q], k_of(octet, i));
  }
}

__device__ __forceinline__ void multiply(Strip (&d)[kStrips], const Operands& operands) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      uint32_t x[4];
      decode_operand(x, operands, strip, k);
#pragma unroll
      for (int j = 0; j < kStripRegisters / 4; ++j) mma(&d[strip][4 * j], x, &operands.y[j][k / 2][k % 2 * 2]);
    }
  }
}

// ---- Shared memory ----

struct Shared {
  Stage stages[kStages];
  Barrier stage_full[kStages];
  Barrier stage_empty[kStages];
  Barrier partials_arrived[kTileWarps];
};

// This CTA's share of the work.
struct Work {
  static constexpr int place = 0;
  int first_patch = blockIdx.x / kClusterSize;
  int patch_stride = gridDim.x / kClusterSize;
  int rank = blockIdx.x % kClusterSize;
  int split = rank;  // which part of K
};

// ---- Producer ----

constexpr int kBoxCols = kStepCodeBytes;  // from one box of X to the next

// TMA can fill the rows beyond a matrix with zeros, but that is slower than loading real ones. So the box that would
// cross the last row has a map of its own, cut to fit. The rest of its stage keeps whatever it held, which reaches
// only elements of D that are never stored.
cudaError_t encode_operand(CUtensorMap* whole, CUtensorMap* edge, CUtensorMapDataType type, Matrix matrix, int box_rows,
                           int box_cols, int box_bytes) {
  RETURN_IF_FAILED(encode_tensor_map(whole, type, matrix, box_rows, box_cols, box_bytes));
  const int edge_rows = matrix.rows % box_rows;
  return edge_rows == 0 ? cudaSuccess : encode_tensor_map(edge, type, matrix, edge_rows, box_cols, box_bytes);
}

cudaError_t encode_inputs(Arguments* arguments, Matrix x, Matrix y) {
  constexpr CUtensorMapDataType kBytes = CU_TENSOR_MAP_DATA_TYPE_UINT8;
  constexpr int kWidth = kCodeRowBytes;
  RETURN_IF_FAILED(encode_operand(&arguments->x, &arguments->x_edge, kBytes, x, kTileRows, kWidth, kWidth));
  constexpr CUtensorMapDataType kValues = CU_TENSOR_MAP_DATA_TYPE_UINT16;
  return encode_operand(&arguments->y, &arguments->y_edge, kValues, y, kTileCols, kPanelK, kStepBytes);
}

// DRAM would idle from one kernel's last load to the next one's first. So the next may start as soon as all our loads
// are issued, and a kernel has L2 fetch its first steps of B while it waits for the one before. That is safe even if
// the one before is still writing B: its writes go through L2 too.
constexpr int kPrefetchSteps = 2;

__device__ __forceinline__ void prefetch_b(const Arguments& arguments, const Work& work) {
  const Tile tile = arguments.schedule.tile(work.first_patch, work.place);
  const Steps steps = share_of(tile.steps(), work.split);
  const int row = tile.row;
  const int end_step = min(steps.first + kPrefetchSteps, steps.end);
  const uint64_t policy = l2_policy(/* is_read_once */ true);
  for (int step = steps.first; step < end_step; ++step) {
    const Corner at = {row, step * kBoxCols};
    tma_prefetch(arguments.x, at, policy);
  }
  const int first_atom = first_atom_of(steps.first);
  const int atoms = min(first_atom_of(end_step - 1) + kStepAtoms, kAtomsAlongK) - first_atom;
  for (int band = 0; band < bands_in(tile); ++band) {
    bulk_prefetch(band_of(arguments, tile, band) + first_atom, atoms * int{sizeof(Atom)}, policy);
  }
}

__device__ __forceinline__ void load_tiles(const Arguments& arguments, const Work& work, Shared& shared) {
  const Schedule& d = arguments.schedule;
  Ring<kStages> ring;
  for (int patch = work.first_patch; patch < d.patches(); patch += work.patch_stride) {
    const Tile tile = d.tile(patch, work.place);
    const int x_rows = min(d.rows - tile.row, kTileRows);
    const CUtensorMap& x_map = x_rows == kTileRows ? arguments.x : arguments.x_edge;
    const int y_rows = min(d.cols - tile.col, kTileCols);
    const CUtensorMap& y_map = y_rows == kTileCols ? arguments.y : arguments.y_edge;
    const int bytes = x_rows * kCodeRowBytes + kPanels * y_rows * kStepBytes;
    const Steps steps = share_of(tile.steps(), work.split);

    for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
      Stage& stage = shared.stages[ring.slot];
      Barrier& full = shared.stage_full[ring.slot];
      shared.stage_empty[ring.slot].wait(ring.parity ^ 1);  // the previous lap's; the first lap passes at once
      const int bands = bands_in(tile);
      const int scale_bytes = min(kAtomsAlongK - first_atom_of(step), kStepAtoms) * sizeof(Atom);
      full.arrive_expecting(bytes + bands * scale_bytes);
      const Corner at = {tile.row, step * kBoxCols};
      tma_stream(stage.x, x_map, at, full.address());
      for (int band = 0; band < bands; ++band) {
        const Atom* const atoms = band_of(arguments, tile, band) + first_atom_of(step);
        bulk_load(stage.scales[band], atoms, scale_bytes, full, l2_policy(/* is_read_once */ true));
      }
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        tma_load(stage.y[panel], y_map, {tile.col, step * kStepK + panel * kPanelK}, full.address());
      }
    }
  }
  start_next_kernel();
}

// ---- Consumers ----

// Adds up the K ranges of a tile through the cluster's shared memory, in a fixed order. Each warp's rows are summed
// by one of the CTAs; returns whether that is this one. A cluster has only one patch to do, so the stages are free
// to hold the partial sums.
__device__ __forceinline__ bool sum_across_cluster(Strip (&d)[kSlabs], const Work& work, Shared& shared, int warp,
                                                   int lane) {
  using Quad = float4;
  constexpr int kStripQuads = kStripRegisters / 4;
  using Partial = Quad[kSlabs * kStripQuads][32];  // one warp's accumulators
  constexpr int kTeams = 4 * kConsumers / kTileWarps;  // of warps that each have the whole tile
  constexpr int kParts = kSplitK * kTeams;
  static_assert(ceil_div(kTileWarps, kSplitK) * kParts * sizeof(Partial) <= sizeof(shared.stages), "too few stages");
  const int team = kTeams == 1 ? 0 : warp / kTileWarps, in_team = warp - team * kTileWarps;
  const int part = work.split * kTeams + team, summing_rank = in_team % kSplitK * kPatchTiles + work.place;
  Partial* const partials = reinterpret_cast<Partial*>(shared.stages) + in_team / kSplitK * kParts;
  Barrier& arrived = shared.partials_arrived[in_team];

  __syncwarp();
  cluster_sync();  // every CTA has finished reading its stages
  if (summing_rank != work.rank || team > 0) {
    const uint32_t to = address_in_cta(&partials[part][0][lane], summing_rank);
    const uint32_t barrier = address_in_cta(&arrived, summing_rank);
#pragma unroll
    for (int quad = 0; quad < kSlabs * kStripQuads; ++quad) {
      send_to_cta(to + quad * uint32_t{32 * sizeof(Quad)}, &d[quad / kStripQuads][quad % kStripQuads * 4], barrier);
    }
    return false;
  }

  if (lane == 0) arrived.arrive_expecting((kParts - 1) * sizeof(Partial));
  arrived.wait(0);
  constexpr bool kFitsInRegisters = kParts * kSlabs * kStripRegisters <= 128;  // an unrolled loop loads all at once
#pragma unroll kFitsInRegisters ? kParts : 1
  for (int distance = 1; distance < kParts; ++distance) {
    const Partial& partial = partials[(part + distance) % kParts];
#pragma unroll
    for (int quad = 0; quad < kSlabs * kStripQuads; ++quad) {
      Accumulator* sums = &d[quad / kStripQuads][quad % kStripQuads * 4];
      const Quad values = partial[quad][lane];
      sums[0] += values.x;
      sums[1] += values.y;
      sums[2] += values.z;
      sums[3] += values.w;
    }
  }
  return true;
}

// `warp` counts from the first consumer warp.
__device__ __forceinline__ void multiply_tiles(const Arguments& arguments, const Work& work, Shared& shared, int warp) {
  const int lane = threadIdx.x % 32;
  const int patches = arguments.schedule.patches();
  Ring<kStages> ring;
  constexpr int first_row = 0;

  for (int patch = work.first_patch; patch < patches; patch += work.patch_stride) {
    const Tile tile = arguments.schedule.tile(patch, work.place);
    const Steps steps = share_of(tile.steps(), work.split);
    if (warp == 0) prefetch_inputs(arguments, tile, lane);

    // The main loop.
    const Share share = {lane, first_row + warp % 4 * kStripRows};
    Strip d[kSlabs] = {};
    static_assert(kStages % kConsumers == 0, "a group has stages of its own, so no parity is ambiguous");
    ring.skip(warp / 4);
#pragma unroll 1
    for (int step = steps.first + warp / 4; step < steps.end; step += kConsumers, ring.skip(kConsumers)) {
      shared.stage_full[ring.slot].wait(ring.parity);
#pragma unroll
      for (int part = 0; part < kStepParts; ++part) {
        multiply(d, load_operands(shared.stages[ring.slot], share, part, tile, step));
      }
      hand_over_to_tma();
      if (lane == 0) shared.stage_empty[ring.slot].arrive();
    }

    if (!sum_across_cluster(d, work, shared, warp, lane)) continue;

#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Tile strip = tile.moved(first_row + slab * kSlabRows + warp % 4 * kStripRows, 0);
      store_directly(d[slab], arguments, strip, lane);
    }
  }
}

// ---- Kernel ----

__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Arguments arguments) {
  Shared& shared = shared_memory<Shared>();
  const Work work;
  const int warp = warp_index();

  if (warp == 0 && elect_one()) {
    prefetch_tensor_map(arguments.x);
    prefetch_tensor_map(arguments.y);
    if (arguments.schedule.rows % kTileRows != 0) prefetch_tensor_map(arguments.x_edge);
    if (arguments.schedule.cols % kTileCols != 0) prefetch_tensor_map(arguments.y_edge);
  }
  if (warp == 1 && elect_one()) {
    for (Barrier& full : shared.stage_full) full.init(1);
    for (Barrier& empty : shared.stage_empty) empty.init(kTileWarps);
    for (Barrier& arrived : shared.partials_arrived) arrived.init(1);
    publish_barriers();
  }
  __syncthreads();
  if (warp == 0 && elect_one()) prefetch_b(arguments, work);
  __syncwarp();
  wait_for_previous_kernel(/* starts_next */ false);

  if (warp < kProducerWarps) {
    if (warp == 0 && elect_one()) load_tiles(arguments, work, shared);
    __syncwarp();
    cluster_sync();  // the one in sum_across_cluster
  } else {
    multiply_tiles(arguments, work, shared, warp - kProducerWarps);
  }
}

// ---- Launch ----

cudaError_t launch(const void* a, const void* b, const void* sfb, const void* scale_b, void* out, int64_t m,
                   int64_t a_row_stride, int64_t b_row_stride, int64_t out_row_stride, cudaStream_t stream) {
  if (m < 0 || m > kLargestSize) return cudaErrorInvalidValue;
  if (m == 0) return cudaSuccess;
  RETURN_IF_FAILED((allow_shared_memory<gemm_kernel, sizeof(Shared)>()));

  Matrix a_matrix = {a, m, kK, a_row_stride * 2};
  Matrix b_matrix = {b, kN, 7168, b_row_stride};

  Arguments arguments;
  arguments.schedule = {kN, static_cast<int>(m)};

  const int patches = arguments.schedule.patches();
  Launch grid = {int64_t{patches} * kClusterSize, kThreads, stream, sizeof(Shared), /* is_dependent */ true};
  grid.cluster_size = kClusterSize;

  RETURN_IF_FAILED(encode_inputs(&arguments, b_matrix, a_matrix));
  arguments.x_scales = static_cast<const Atom*>(sfb);
  arguments.scale_b = {static_cast<const float*>(scale_b), 0, 0, 0};
  arguments.output = {static_cast<Output*>(out), out_row_stride};
  return grid.run(gemm_kernel, arguments);
}

// CUDA keeps an error until it is asked for, and the next to ask would take ours for their own.
cudaError_t cleared(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
  return status;
}

}  // namespace

#pragma nv_diagnostic pop

#undef asm
#pragma pop_macro("__cluster_dims__")
#pragma pop_macro("__launch_bounds__")

#pragma GCC visibility push(default)

extern "C" int smm_bf16xint4_g128_16_4096_14336_general(const void* a, const void* b, const void* sfb,
                                                        const void* scale_b, void* out, int64_t m, int64_t a_row_stride,
                                                        int64_t b_row_stride, int64_t out_row_stride,
                                                        cudaStream_t stream) {
  return cleared(launch(a, b, sfb, scale_b, out, m, a_row_stride, b_row_stride, out_row_stride, stream));
}

extern "C" int smm_bf16xint4_g128_16_4096_14336(const void* a, const void* b, const void* sfb, const void* scale_b,
                                                void* out, cudaStream_t stream) {
  constexpr int64_t m = 16;
  constexpr int64_t a_row_stride = 14336;
  constexpr int64_t b_row_stride = 7168;
  constexpr int64_t out_row_stride = 4096;
  return cleared(launch(a, b, sfb, scale_b, out, m, a_row_stride, b_row_stride, out_row_stride, stream));
}

#pragma GCC visibility pop

// C[M, 4096] = A[M, 4096] * B[4096, 4096]^T, nvfp4 in, bf16 out, for sm_100a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_100a,code=sm_100a -shared -Xcompiler -fPIC sm100_nvfp4.cu -o libsm100_nvfp4.so
//
// opengemm: version=1 op=gemm entry=smm_nvfp4_4096_4096_4096 pair=0xbcbc5414 checksum=c74fa09b
// problem: arch=sm_100a dtype=nvfp4 out=bf16 m=4096 n=4096 k=4096
// call: m=4096 a_row_stride=2048 b_row_stride=2048 out_row_stride=4096
// config: block_m=128 block_n=192 stages=5 cluster_m=2 pair=true storers=8 launch_control=true widths=2

#include "sm100_nvfp4.cuh"
#if defined(OPENGEMM_PAIR) && OPENGEMM_PAIR != 0xbcbc5414
#error "this file and its header were emitted for different kernels; emit the pair again"
#endif

#include <cuda.h>
#include <cuda_runtime.h>
#include <stdint.h>

// A build may have targets that lack this file's instructions: even -arch=sm_90a adds a plain sm_90. For those the
// instructions are dropped and the kernels limited to one thread, so the file compiles and CUDA refuses the launch.
#pragma push_macro("__launch_bounds__")
#pragma push_macro("__cluster_dims__")
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM100_ALL) && !defined(__CUDA_ARCH_FEAT_SM103_ALL)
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

// Each warp has one role. One thread of the producer fills a ring of stages by TMA, each with one step of K. One
// thread of the MMA warp has the tensor cores sum them into an accumulator in tensor memory (TMEM). The epilogue
// warps copy that to C, while the next tile is summed into another accumulator.
//
// Two CTAs form a pair, whose tiles lie one above the other. Each loads its own rows of X and half of Y. The even
// one is the leader: its MMA warp drives the tensor cores of both, and waits for the loads and epilogues of both.
//
//   barrier               arrivals                                                waited on by
//   stage_full[s]         the producer, plus TMA's bytes                          the MMA warp
//   stage_empty[s]        a commit by each MMA warp that the producer feeds       the producer
//   accumulator_full[a]   a commit by the MMA warp                                epilogue warps
//   accumulator_empty[a]  each epilogue warp                                      the MMA warp
//   answers.full[q]       the producer, plus the answer's bytes                   all three roles
//   answers.empty[q]      each warp of the cluster that reads it                  the first CTA's producer

// ---- Shape ----
//
// The tensor cores compute D = X * Y^T, one tile at a time.
// Here X is A and Y is B, so D is C.

constexpr int kN = 4096;
constexpr int kK = 4096;
constexpr int kLargestSize = 1 << 30;  // keeps every coordinate within an int

using Accumulator = float;
using Output = uint16_t;  // the bits of a bf16

constexpr int kTileRows = 128;
constexpr int kTileCols = 192;

// A cluster of CTAs computes a patch of adjacent tiles, and loads what they share only once.
constexpr int kPatchRows = 2;  // in tiles
constexpr int kPatchCols = 1;
constexpr int kPatchTiles = kPatchRows * kPatchCols;
constexpr int kSplitK = 1;  // CTAs that share a tile, each taking a range of K
constexpr int kClusterSize = kPatchTiles * kSplitK;
constexpr int kBandPatches = 8;  // see Schedule

constexpr int kStepBytes = 128;  // of each row, per stage: the width of the widest swizzle
constexpr int kStepK = 256;  // the values that they hold
constexpr int kSteps = (kK + kStepK - 1) / kStepK;
constexpr int kStages = 5;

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

// How many clusters of this launch the current device runs at once. The query is slow, hence the memo.
template <auto kKernel>
cudaError_t resident_clusters(Launch launch, int* clusters) {
  constexpr int kRememberedDevices = 64;
  thread_local int remembered[kRememberedDevices];
  int device;
  RETURN_IF_FAILED(cudaGetDevice(&device));
  *clusters = device < kRememberedDevices ? remembered[device] : 0;
  if (*clusters > 0) return cudaSuccess;
  launch.cluster_size = max(launch.cluster_size, 1);  // the query needs one
  cudaLaunchAttribute attributes[2] = {};
  const cudaLaunchConfig_t config = launch.config(attributes);
  RETURN_IF_FAILED(cudaOccupancyMaxActiveClusters(clusters, kKernel, &config));
  if (device < kRememberedDevices) remembered[device] = *clusters;
  return *clusters > 0 ? cudaSuccess : cudaErrorLaunchOutOfResources;
}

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

// ---- Barriers that order a whole cluster ----

// A release at the cluster's scope would wait for all of this thread's stores to global memory. So the arrival is
// relaxed, and each caller fences just what it hands over.
__device__ __forceinline__ void arrive_in_cluster(Barrier& barrier, uint32_t rank) {
  asm volatile("mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];" ::"r"(address_in_cta(&barrier, rank))
               : "memory");
}

// Like Barrier::wait, for a barrier that threads of other CTAs signal.
__device__ __forceinline__ void wait_for_cluster(Barrier& barrier, uint32_t parity) {
  uint32_t done;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(barrier.address()), "r"(parity)
        : "memory");
  } while (!done);
}

// ---- Cluster launch control ----
//
// A running cluster can cancel one that has not started, and do its work.

// One thread of the cluster asks. The hardware writes the answer to every CTA, and credits its bytes to `arrived`.
__device__ __forceinline__ void try_to_cancel(uint4& answer, Barrier& arrived) {
  asm volatile("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
  asm volatile(
      "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.multicast::cluster::all.b128"
      " [%0], [%1];"
      ::"r"(shared_address(&answer)), "r"(arrived.address())
      : "memory");
}

struct Cancellation {
  uint32_t succeeded, first_cta = 0;
};

__device__ __forceinline__ Cancellation read_answer(const uint4& answer) {
  Cancellation result;
  asm volatile(
      "{ .reg .b128 answer; .reg .pred p;"
      "ld.shared.b128 answer, [%2];"
      "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, answer;"
      "@p clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {%1, _, _, _}, answer;"
      "selp.u32 %0, 1, 0, p; }"
      : "=r"(result.succeeded), "+r"(result.first_cta)
      : "r"(shared_address(&answer))
      : "memory");
  // With the fence in try_to_cancel, this keeps a later answer from overtaking our read.
  asm volatile("fence.proxy.async::generic.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  return result;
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
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.cta_group::2"
               " [%0], [%1, {%3, %4, %5}], [%2];"
               ::"r"(shared_address(to)), "l"(&map), "r"(arrived),
                 "r"(at.col), "r"(at.row), "r"(at.matrix)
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
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.cta_group::2.L2::cache_hint"
               " [%0], [%1, {%4, %5, %6}], [%2], %3;"
               ::"r"(shared_address(to)), "l"(&map), "r"(arrived), "l"(l2_policy(true)),
                 "r"(at.col), "r"(at.row), "r"(at.matrix)
               : "memory");
}

// Reads the box once, and delivers it and its credit to each CTA whose rank's bit is set.
__device__ __forceinline__ void tma_multicast(void* to, const CUtensorMap& map, Corner at, uint32_t arrived,
                                              uint16_t ranks) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               ".cta_group::2 [%0], [%1, {%4, %5, %6}], [%2], %3;"
               ::"r"(shared_address(to)), "l"(&map), "r"(arrived), "h"(ranks),
                 "r"(at.col), "r"(at.row), "r"(at.matrix)
               : "memory");
}

// Has L2 fetch a box.
__device__ __forceinline__ void tma_prefetch(const CUtensorMap& map, Corner at, uint64_t policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%2, %3, %4}], %1;"
               ::"l"(&map), "l"(policy), "r"(at.col), "r"(at.row), "r"(at.matrix));
}

__device__ __forceinline__ void tma_store(const CUtensorMap& map, Corner at, const void* from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];"
               ::"l"(&map), "r"(shared_address(from)), "r"(at.col), "r"(at.row), "r"(at.matrix)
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

// The bytes from a matrix's first value to its last.
inline int64_t span_of(Matrix matrix, CUtensorMapDataType type) {
  const int bits = type == CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B   ? 4
                   : type == CU_TENSOR_MAP_DATA_TYPE_16U6_ALIGN16B ? 6
                   : type == CU_TENSOR_MAP_DATA_TYPE_UINT8         ? 8
                   : type == CU_TENSOR_MAP_DATA_TYPE_UINT16        ? 16
                   : type == CU_TENSOR_MAP_DATA_TYPE_UINT64        ? 64
                                                                   : 32;
  const int64_t to_last_matrix = (matrix.batches - 1) * matrix.batch_bytes + (matrix.count - 1) * matrix.matrix_bytes;
  return to_last_matrix + (matrix.rows - 1) * matrix.row_bytes + matrix.cols * bits / 8;
}

// Describes `matrix` to TMA. In shared memory a box's rows are `swizzle_bytes` wide, with their 16-byte chunks
// permuted so that a column spreads over all banks.
cudaError_t encode_tensor_map(CUtensorMap* map, CUtensorMapDataType type, Matrix matrix, uint32_t box_rows,
                              uint32_t box_cols, int swizzle_bytes, uint32_t box_matrices = 1) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  if (encode == nullptr) return cudaErrorInsufficientDriver;

  constexpr int kRank = 3;
  using Size = cuuint64_t;
  const Size extent[] = {Size(matrix.cols), Size(matrix.rows), Size(matrix.count), Size(matrix.batches)};
  const Size stride[] = {Size(matrix.row_bytes), Size(matrix.count > 1 ? matrix.matrix_bytes : 32),
                         Size(matrix.batches > 1 ? matrix.batch_bytes : 32)};
  const cuuint32_t box[] = {box_cols, box_rows, box_matrices, 1}, every_element[] = {1, 1, 1, 1};
  const CUtensorMapSwizzle swizzle = swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                           : CU_TENSOR_MAP_SWIZZLE_NONE;
  // Promoting reads to 256 bytes costs DRAM 2 to 3 % of its speed, and undoes the gain of a prefetch.
  const CUresult result =
      encode(map, type, kRank, const_cast<void*>(matrix.data), extent, stride, box, every_element,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  // Drivers up to CUDA 13.1's set bit 85 for some views of under 128 KiB, and TMA then now and again reads beyond them.
  if (span_of(matrix, type) < 128 * 1024) map->opaque[1] &= ~(1ull << 21);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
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

// ---- Tensor memory ----
//
// An SM's TMEM has 128 lanes by 512 columns of 32-bit cells; a cell's address is lane << 16 | column.

constexpr int kTmemCols = 512;

// A whole warp calls these two. The CTA has the SM to itself, so it takes every column.
__device__ __forceinline__ void allocate_tmem(uint32_t& address) {
  asm volatile("tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [%0], %1;"
               ::"r"(shared_address(&address)), "n"(kTmemCols)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::2.sync.aligned;");
}

__device__ __forceinline__ void free_tmem(uint32_t address) {
  asm volatile("tcgen05.dealloc.cta_group::2.sync.aligned.b32 %0, %1;" ::"r"(address), "n"(kTmemCols) : "memory");
}

// A barrier orders tcgen05 operations of two threads only if these fences stand on its two sides.
__device__ __forceinline__ void tmem_fence_before_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

__device__ __forceinline__ void tmem_fence_after_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// The whole warp reads 16 lanes, from `address` on, as a strip.
template <int kRegisters>
__device__ __forceinline__ void load_strip(float (&strip)[kRegisters], uint32_t address) {
  constexpr int kLoadCols = 32;
  static_assert(2 * kRegisters % kLoadCols == 0);
  __syncwarp();
#pragma unroll
  for (int col = 0; col < 2 * kRegisters; col += kLoadCols) {
    auto* const d = &strip[col / 2];
    asm volatile(
        "tcgen05.ld.sync.aligned.16x256b.x4.b32"
        " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, [%16];"
        : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]), "=f"(d[4]), "=f"(d[5]), "=f"(d[6]), "=f"(d[7]),
          "=f"(d[8]), "=f"(d[9]), "=f"(d[10]), "=f"(d[11]), "=f"(d[12]), "=f"(d[13]), "=f"(d[14]), "=f"(d[15])
        : "r"(address + col)
        : "memory");
  }
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
}

// ---- tcgen05.mma ----
//
// One thread issues an MMA, which runs asynchronously. It multiplies all of x by all of y, over 32 bytes of K. The
// sums go to TMEM, with a lane for each row and a column for each column.

// The fields that every instruction descriptor has: the operands' types and layouts, and the shape.
constexpr uint32_t describe_mma(int rows, int cols, uint32_t x_type, uint32_t y_type, bool x_is_transposed,
                                bool y_is_transposed) {
  return x_type << 7 | y_type << 10 | x_is_transposed << 15 | y_is_transposed << 16 | cols / 8 << 17 | rows / 16 << 24;
}

// An MMA's last argument is its columns, if they are known only at run time. Its descriptor then has none.
__device__ __forceinline__ uint32_t describe_cols(uint32_t cols) { return cols / 8 << 17; }

// Fields of a shared-memory descriptor count in units of 16 bytes.
constexpr uint64_t kDescriptorVersion = uint64_t{1} << 46;

// Describes rows of 128 swizzled bytes, as TMA wrote them. An operand that is read down its columns may go on in
// another such panel, kPanelBytes further.
template <uint64_t kPanelBytes = 0>
__device__ __forceinline__ uint64_t describe(const void* rows) {
  constexpr uint64_t kSwizzle128 = uint64_t{2} << 61;
  constexpr uint64_t kStrides = uint64_t{8 * 128 / 16} << 32 | kPanelBytes / 16 << 16;  // of eight rows, and of panels
  return kSwizzle128 | kDescriptorVersion | kStrides | (shared_address(rows) & 0x3FFFF) / 16;
}

// Reads 512 bytes of scales as 32 unswizzled rows of 16, and gives each quarter of the lanes a copy.
__device__ __forceinline__ void copy_scales_to_tmem(uint32_t to, const void* scales) {
  constexpr uint64_t kEightRowStride = uint64_t{8} << 32;
  const uint64_t from = kDescriptorVersion | kEightRowStride | (shared_address(scales) & 0x3FFFF) / 16;
  asm volatile("tcgen05.cp.cta_group::2.32x128b.warpx4 [%0], %1;" ::"r"(to), "l"(from) : "memory");
}

// Where an MMA's scales are in TMEM, and the byte of each cell at which they start.
struct ScaleCells {
  uint32_t x, y, first_byte;
};

// d = x * y^T, plus d if `accumulate`.
template <uint32_t kInstruction, uint32_t kScaleType>
__device__ __forceinline__ void mma(uint32_t d, uint64_t x, uint64_t y, bool accumulate, ScaleCells scales,
                                    int cols = 0) {
  const uint32_t scaling = kScaleType << 23 | scales.first_byte << 29 | scales.first_byte << 4;
  const uint32_t instruction = kInstruction | scaling | describe_cols(cols);
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %6, 0;"
      "tcgen05.mma.cta_group::2.kind::mxf4nvf4.block_scale.scale_vec::4X [%0], %1, %2, %3, [%4], [%5], p; }"
      ::"r"(d), "l"(x), "l"(y), "r"(instruction), "r"(scales.x), "r"(scales.y), "r"(static_cast<uint32_t>(accumulate))
      : "memory");
}

// Arrives on `barrier` once all that this thread has issued so far is done.
__device__ __forceinline__ void commit(Barrier& barrier) {
  asm volatile("tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

// The same, in each CTA whose rank's bit is set.
__device__ __forceinline__ void commit(Barrier& barrier, uint16_t ranks) {
  asm volatile("tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;"
               ::"r"(barrier.address()), "h"(ranks)
               : "memory");
}

// ---- Accumulators and warps ----

constexpr int kMmaCtas = 2;  // CTAs whose tensor cores work on one MMA
constexpr int kStepMmas = kStepBytes / 32;
constexpr int kMmaK = kStepK / kStepMmas;
constexpr int kAccumulators = 2;
constexpr int kAccumulatorCols = ceil_div(kTileCols, 32) * 32;
static_assert(kAccumulators * kAccumulatorCols <= kTmemCols, "the accumulators do not fit in TMEM");

// Warps, in this order.
constexpr int kEpilogueWarps = 8;
constexpr int kProducerWarp = kEpilogueWarps;
constexpr int kMmaWarp = kProducerWarp + 1;
constexpr int kThreads = 32 * (kMmaWarp + 1);

constexpr int kStripRegisters = kStripRows * kTileCols / 32;
using Strip = Accumulator[kStripRegisters];

// ---- Widths ----
//
// One config serves many values of M. So that the last round of tiles is nearly full for each, the launcher chooses
// how many of a tile's columns are used. That changes the order of no sum.

constexpr int kWidthStep = 64;
constexpr int kNarrowest = kTileCols - 1 * kWidthStep;
constexpr int kOverheadCols = 32;  // what a tile costs beside its MMAs, in columns that take as long

// The width with which `resident` clusters finish first.
inline int best_width(int rows, int cols, int resident) {
  const auto time = [&](int width) {
    const int patches = ceil_div(rows, kTileRows * kPatchRows) * ceil_div(cols, width * kPatchCols);
    return int64_t{ceil_div(patches, resident)} * (width + kOverheadCols);
  };
  int best = kTileCols;
  for (int width = kTileCols - kWidthStep; width >= kNarrowest; width -= kWidthStep) {
    if (time(width) < time(best)) best = width;
  }
  return best;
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
  int width = kTileCols;  // of a tile

  __host__ __device__ int down() const { return ceil_div(rows, kTileRows * kPatchRows); }
  __host__ __device__ int across() const { return ceil_div(cols, width * kPatchCols); }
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
    tile.col = (col * kPatchCols + place % kPatchCols) * width;
    return tile;
  }
};

// ---- Arguments ----

// What the kernel is told of one call.
struct Arguments {
  CUtensorMap x, y, x_edge, y_edge;
  CUtensorMap x_scales, y_scales;
  CUtensorMap d;
  CUtensorMap d_by_tiles;  // a matrix for each whole tile's columns, so that TMA stops where the tile does
  Schedule schedule;
};

// ---- Storing ----

using Result = Accumulator;  // before it is rounded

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

// Each warp sends its rows out in pieces, through a ring of buffers of its own. So warps never wait for each other,
// and the last pieces of a tile are still on their way while the next tile is multiplied.
constexpr int kPieceBytes = 128;  // per row
constexpr int kPieceCols = kPieceBytes / sizeof(Output);
constexpr int kPieceBuffers = 3;  // as many as fit beside the stages
static_assert(kTileCols % kPieceCols == 0, "a tile is a whole number of pieces wide");

struct alignas(8 * kPieceBytes) Piece {
  uint8_t bytes[kStripRows][kPieceBytes];

  // Where TMA's swizzle expects an element.
  __device__ Output* at(uint32_t row, uint32_t col) {
    const uint32_t swizzle = row * kPieceBytes / 128 % (kPieceBytes / 16) * 16;
    return reinterpret_cast<Output*>(&bytes[row][(col * sizeof(Output)) ^ swizzle]);
  }
};

// The whole warp calls each method. Lane 0 issues the stores, so only it can wait for them.
struct PieceWriter {
  Piece* buffers;
  Ring<kPieceBuffers> ring = {};

  __device__ Piece& begin(int lane) {
    if (lane == 0) wait_for_tma_stores<kPieceBuffers - 1>();
    __syncwarp();
    return buffers[ring.slot];
  }

  __device__ void send(int lane, const CUtensorMap& map, Corner at) {
    hand_over_to_tma();
    if (lane == 0) tma_store(map, at, &buffers[ring.slot]);
    ring.advance();
  }

  // Shared memory must outlive the stores that read it.
  __device__ void finish(int lane) {
    if (lane == 0) wait_for_tma_stores<0>();
  }
};

__device__ __forceinline__ void store_strip(const Strip& d, const Arguments& arguments, PieceWriter& writer,
                                            const Tile& strip, int lane) {
  constexpr int kPieceRegisters = kPieceCols / 2;
  const int width = arguments.schedule.width;
  const bool is_whole = strip.col + width <= arguments.schedule.cols;
  const CUtensorMap& map = is_whole ? arguments.d_by_tiles : arguments.d;
  const Corner at = {strip.row, is_whole ? 0 : strip.col, is_whole ? strip.col / width : 0};
#pragma unroll
  for (int first = 0; first < kStripRegisters; first += kPieceRegisters) {
    if (2 * first >= kNarrowest && 2 * first >= width) break;
    const Accumulator* const values = &d[first];
    Piece& piece = writer.begin(lane);
#pragma unroll
    for (int i = 0; i < kPieceRegisters; i += 2) {
      write_pair(piece.at(row_of(i, lane), col_of(i, lane)), values[i], values[i + 1]);
    }
    writer.send(lane, map, {at.row, at.col + 2 * first, at.matrix});
  }
}

// ---- Block scales ----
//
// Scales come in atoms of 128 rows by 4 blocks of K. In global memory the atoms run along K first, and scale (r, b)
// is byte 16*(r%32) + 4*(r/32) + b of its atom. TMA brings atoms to shared memory unchanged.

constexpr int kBlockK = 16;  // values that share a scale
constexpr int kAtomRows = 128, kAtomBlocks = 4;
using Atom = uint8_t[kAtomRows * kAtomBlocks];

constexpr int kAtomsAlongK = ceil_div(kK / kBlockK, kAtomBlocks);
constexpr int kStepAtoms = ceil_div(kStepK / kBlockK, kAtomBlocks);

// TMA sees a matrix with a row for every 128 rows of the operand. It counts in 8-byte words, because a box is at
// most 256 elements wide.
constexpr int kAtomWords = sizeof(Atom) / 8;

cudaError_t encode_scales(CUtensorMap* map, const void* scales, int64_t operand_rows, int box_rows) {
  constexpr int64_t kRowWords = int64_t{kAtomsAlongK} * kAtomWords;
  const Matrix atoms = {scales, ceil_div(operand_rows, kAtomRows), kRowWords, 8 * kRowWords};
  return encode_tensor_map(map, CU_TENSOR_MAP_DATA_TYPE_UINT64, atoms, box_rows, kStepAtoms * kAtomWords, 0);
}

// tcgen05.cp takes atoms on to TMEM, where scale (r, b) becomes byte b of column r/32 in lane r%32.
constexpr int kAtomCols = 4;
constexpr int kAtomsAcrossY = ceil_div(kTileCols, kAtomRows);
static_assert(kTileRows == kAtomRows && kTileCols % 64 == 0, "a tile must start at the start or middle of an atom");

// One step's worth.
struct alignas(128) Scales {
  Atom x[kStepAtoms];
  Atom y[kAtomsAcrossY][kStepAtoms];
};

// TMEM has a ring of slots behind the accumulators. For each atom along K, a slot holds X's and then Y's.
constexpr int kScaleGroupCols = (1 + kAtomsAcrossY) * kAtomCols;
constexpr int kScaleSlotCols = kStepAtoms * kScaleGroupCols;
constexpr int kFirstScaleCol = kAccumulators * kAccumulatorCols;
constexpr int kScaleSlotsThatFit = (kTmemCols - kFirstScaleCol) / kScaleSlotCols;
constexpr int kScaleSlots = kScaleSlotsThatFit < kStages ? kScaleSlotsThatFit : kStages;
static_assert(kScaleSlots >= 2, "with one slot, the tensor cores would idle between steps");

// Starts to copy the atoms that the step's i-th MMA is the first to need.
__device__ __forceinline__ void copy_to_tmem(uint32_t slot, const Scales& scales, int i) {
  constexpr int kAtomMmas = kStepMmas / kStepAtoms;
  if (i % kAtomMmas != 0) return;
  const int atom = i / kAtomMmas;
  const uint32_t group = slot + atom * kScaleGroupCols;
  copy_scales_to_tmem(group, scales.x[atom]);
#pragma unroll
  for (int y = 0; y < kAtomsAcrossY; ++y) copy_scales_to_tmem(group + (1 + y) * kAtomCols, scales.y[y][atom]);
}

// Those of the step's i-th MMA, in a slot. `y_skip` passes over an earlier tile's scales in Y's first atom.
__device__ __forceinline__ ScaleCells scale_cells(uint32_t slot, int i, int y_skip) {
  const uint32_t block = i * kMmaK / kBlockK;
  const uint32_t x = slot + block / kAtomBlocks * kScaleGroupCols;
  return {x, x + kAtomCols + y_skip, block % kAtomBlocks};
}

// ---- Taking over patches ----
//
// The grid has a cluster for every patch. One that is running cancels one that has not started, and does its patch
// next. So the work goes to whichever SMs are free, even if another kernel holds some.

constexpr int kAnswers = 4;  // how many patches the producer may be ahead of the epilogue warps
constexpr int kNoPatch = -1;

// The hardware writes each answer to every CTA of the cluster.
struct Answers {
  uint4 opaque[kAnswers];
  Barrier full[kAnswers];
  Barrier empty[kAnswers];  // only the first CTA's are used

  __device__ void init() {
    constexpr int kReaders = kClusterSize * (1 + kEpilogueWarps) + kClusterSize / kMmaCtas;
    for (Barrier& each : full) each.init(1);
    for (Barrier& each : empty) each.init(kReaders);
  }
};

// Each reader has its own. One thread calls the methods.
struct PatchQueue {
  Answers& answers;
  Ring<kAnswers> ring = {};

  // Each producer calls this as it starts a patch, so that the answer is there when it has finished.
  __device__ void ask(int rank) {
    answers.full[ring.slot].arrive_expecting(sizeof(uint4));
    if (rank != 0) return;
    wait_for_cluster(answers.empty[ring.slot], ring.parity ^ 1);
    try_to_cancel(answers.opaque[ring.slot], answers.full[ring.slot]);
  }

  // The next patch, or kNoPatch, after which nobody may ask again.
  __device__ int take() {
    wait_for_cluster(answers.full[ring.slot], ring.parity);
    const Cancellation answer = read_answer(answers.opaque[ring.slot]);
    arrive_in_cluster(answers.empty[ring.slot], 0);
    ring.advance();
    return answer.succeeded ? static_cast<int>(answer.first_cta / kClusterSize) : kNoPatch;
  }

  // For a whole warp, which counts as one reader.
  __device__ int take_for_warp(int lane) { return __shfl_sync(0xffffffff, lane == 0 ? take() : 0, 0); }

  // Waits until every reader has arrived for the last time.
  __device__ void drain() {
    for (int i = 0; i < kAnswers; ++i, ring.advance()) wait_for_cluster(answers.empty[ring.slot], ring.parity ^ 1);
  }
};

// ---- Shared memory ----

// The swizzle repeats every 1024 bytes, so each operand starts on that boundary.
struct alignas(1024) Stage {
  uint8_t x[kTileRows][kStepBytes];
  uint8_t y[kTileCols / kMmaCtas][kStepBytes];
};

struct Shared {
  Stage stages[kStages];
  Piece pieces[kEpilogueWarps][kPieceBuffers];
  Scales scales[kStages];
  Answers answers;
  Barrier stage_full[kStages];
  Barrier stage_empty[kStages];
  Barrier accumulator_full[kAccumulators];
  Barrier accumulator_empty[kAccumulators];
  uint32_t tmem;  // its address
};
static_assert(sizeof(Shared) > 227 * 1024 / 2, "two CTAs would fit on an SM, and compete for its TMEM");

// This CTA's share of the work. Ranks run down the columns of a patch.
struct Work {
  int rank = blockIdx.x % kClusterSize;
  int row = rank % kPatchRows;  // of our tile in each patch
  int col = rank / kPatchRows % kPatchCols;
  int place = row * kPatchCols + col;
  int first_patch = blockIdx.x / kClusterSize;
  int split = kSplitK > 1 ? rank / kPatchTiles : 0;  // which part of K

  // Sets of CTAs, one bit for each rank.
  static constexpr int kTopRow = ((1 << kPatchTiles) - 1) / ((1 << kPatchRows) - 1);  // every kPatchRows-th bit
  uint16_t same_row = kTopRow << (rank - col * kPatchRows);
  uint16_t same_col = ((1 << kPatchRows) - 1) << (rank - row);
};

// ---- Producer ----

constexpr int kBoxCols = kStepBytes;  // the maps count bytes, however many values each holds
constexpr int kBitsX = 4, kBitsY = 4;

// What TMA has to know of each operand.
//
//   kRows, kSharers  a stage holds kRows rows, which kSharers CTAs need. Each loads a slice and multicasts it
//   kIsTransposed    it lies in squares: a row for each value of K, with kStepK values along M or N
//   kHasEdge         the box that would cross its last row has a map of its own, cut to fit
//   kIsStack         each product has its own matrix
//   kIsReadOnce      L2 may evict it first
struct X {
  static constexpr int kRows = kTileRows, kSharers = kPatchCols;
  static constexpr bool kIsTransposed = false, kHasEdge = true, kIsStack = false, kIsReadOnce = false;
};

struct Y {
  static constexpr int kRows = kTileCols / kMmaCtas, kSharers = kPatchRows / kMmaCtas;
  static constexpr bool kIsTransposed = false, kHasEdge = true, kIsStack = false, kIsReadOnce = false;
};

template <typename Operand>
constexpr int kBoxRows = (Operand::kIsTransposed ? kStepK : Operand::kRows) / Operand::kSharers;

template <typename Operand>
constexpr int kSquareBytes = Operand::kIsTransposed ? kStepK * kStepBytes : 0;

// Where a step starts in the operands' maps.
struct Depth {
  int matrix, k;
};

__device__ __forceinline__ Depth depth_of(const Tile& tile, int step) { return {tile.matrix, step * kBoxCols}; }

// Starts to load one step of the slice that lies `slice` rows into the stage. The stage starts at row `first`.
template <typename Operand>
__device__ __forceinline__ void load_slice(uint8_t (*stage)[kStepBytes], const CUtensorMap& map, int first, int slice,
                                           Depth depth, uint32_t arrived, uint16_t sharers, int rows = Operand::kRows) {
  const auto load = [&](void* to, int row, int col) {
    const Corner at = {row, col, Operand::kIsStack ? depth.matrix : 0};
    if constexpr (Operand::kSharers > 1) tma_multicast(to, map, at, arrived, sharers);
    else if constexpr (Operand::kIsReadOnce) tma_stream(to, map, at, arrived);
    else tma_load(to, map, at, arrived);
  };
  if constexpr (Operand::kIsTransposed) {
    for (int i = 0; i < Operand::kRows; i += kStepK) {
      if (i == 0 || i < rows) load(stage[i + slice], depth.k + slice, first + i);
    }
  } else {
    load(stage[slice], first + slice, depth.k);
  }
}

// TMA can fill the rows beyond a matrix with zeros, but on Hopper that is slower than loading real ones. Hence the
// edge's map. The rest of its place in the stage keeps whatever it held, which reaches only elements of D that are
// never stored.
//
// A box that lies wholly outside is still loaded, by that map. If it were skipped, the MMA warps that it feeds
// would not wait for this producer, and could run a lap ahead of it.
template <typename Operand>
struct Boxes {
  int rows;  // of the operand
  int box_rows = kBoxRows<Operand>;

  __host__ __device__ int edge_rows() const { return (rows - 1) % box_rows + 1; }
  __device__ bool is_whole(int first_row) const { return !Operand::kHasEdge || first_row + box_rows <= rows; }

  // The rows that a step brings to the stages of an MMA's CTAs, from `first_row` on.
  __device__ int rows_loaded(int first_row) const {
    constexpr int kCount = kMmaCtas * Operand::kSharers;
    if constexpr (!Operand::kHasEdge) return kMmaCtas * Operand::kRows;
    const int whole = min(max(rows - first_row, 0) / box_rows, kCount);
    return whole * box_rows + (kCount - whole) * edge_rows();
  }
};

template <typename Operand>
cudaError_t encode_operand(CUtensorMap* whole, CUtensorMap* edge, CUtensorMapDataType type, Matrix matrix,
                           int box_rows = kBoxRows<Operand>) {
  RETURN_IF_FAILED(encode_tensor_map(whole, type, matrix, box_rows, kBoxCols, kStepBytes));
  const int edge_rows = Boxes<Operand>{static_cast<int>(matrix.rows), box_rows}.edge_rows();
  return Operand::kHasEdge ? encode_tensor_map(edge, type, matrix, edge_rows, kBoxCols, kStepBytes) : cudaSuccess;
}

cudaError_t encode_inputs(Arguments* arguments, Matrix x, Matrix y, const void* x_scales, const void* y_scales) {
  RETURN_IF_FAILED(encode_scales(&arguments->x_scales, x_scales, arguments->schedule.rows, 1));
  RETURN_IF_FAILED(encode_scales(&arguments->y_scales, y_scales, arguments->schedule.cols, kAtomsAcrossY));
  const int y_box_rows = arguments->schedule.width / kPatchRows;
  constexpr CUtensorMapDataType kMapX = CU_TENSOR_MAP_DATA_TYPE_UINT8;
  RETURN_IF_FAILED(encode_operand<X>(&arguments->x, &arguments->x_edge, kMapX, x));
  constexpr CUtensorMapDataType kMapY = CU_TENSOR_MAP_DATA_TYPE_UINT8;
  RETURN_IF_FAILED(encode_operand<Y>(&arguments->y, &arguments->y_edge, kMapY, y, y_box_rows));
  return cudaSuccess;
}

// Scales are too few to slice: the first of the CTAs that share them loads them all. Both of a pair need all of Y's.
__device__ __forceinline__ void load_scales(Scales& scales, const Arguments& arguments, const Work& work, Tile tile,
                                            int step, uint32_t arrived) {
  const auto load = [&](void* to, const CUtensorMap& map, int first_row, bool is_shared, uint16_t sharers) {
    const Corner at = {first_row / kAtomRows, step * kStepAtoms * kAtomWords};
    is_shared ? tma_multicast(to, map, at, arrived, sharers) : tma_load(to, map, at, arrived);
  };
  if (work.col == 0) load(scales.x, arguments.x_scales, tile.row, kPatchCols > 1, work.same_row);
  if (work.row == 0) load(scales.y, arguments.y_scales, tile.col, kPatchRows > 1, work.same_col);
}

__device__ __forceinline__ void load_tile(const Arguments& arguments, const Work& work, Shared& shared, Tile tile,
                                          Ring<kStages>& ring) {
  const Boxes<X> x_boxes = {arguments.schedule.rows};
  const Boxes<Y> y_boxes = {arguments.schedule.cols, arguments.schedule.width / kPatchRows};
  const int x_slice = work.col * x_boxes.box_rows;
  const int half = work.row % 2;  // of Y
  const int y_slice = work.row / 2 * y_boxes.box_rows;
  const int y_first = tile.col + half * (arguments.schedule.width / 2);
  const uint16_t y_sharers = work.same_col & (0x5555 << half);  // every other bit
  const CUtensorMap& x = x_boxes.is_whole(tile.row + x_slice) ? arguments.x : arguments.x_edge;
  const CUtensorMap& y = y_boxes.is_whole(y_first + y_slice) ? arguments.y : arguments.y_edge;

  // All that a step's MMAs wait for, whichever CTA loads it.
  const int x_bytes = x_boxes.rows_loaded(tile.row) * (kStepK * kBitsX / 8);
  const int y_bytes = y_boxes.rows_loaded(tile.col) * (kStepK * kBitsY / 8);
  const int bytes = x_bytes + y_bytes + kMmaCtas * sizeof(Scales);

  const Steps steps = share_of(tile.steps(), work.split);
  for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
    Stage& stage = shared.stages[ring.slot];
    Barrier& full = shared.stage_full[ring.slot];
    shared.stage_empty[ring.slot].wait(ring.parity ^ 1);  // the previous lap's; the first lap passes at once
    if (half == 0) full.arrive_expecting(bytes);
    const uint32_t arrived = address_in_cta(&full, work.rank & ~1);  // the leader's
    load_slice<X>(stage.x, x, tile.row, x_slice, depth_of(tile, step), arrived, work.same_row);
    load_slice<Y>(stage.y, y, y_first, y_slice, depth_of(tile, step), arrived, y_sharers);
    load_scales(shared.scales[ring.slot], arguments, work, tile, step, arrived);
  }
}

__device__ __forceinline__ void load_tiles(const Arguments& arguments, const Work& work, Shared& shared) {
  Ring<kStages> ring;
  PatchQueue queue = {shared.answers};
  for (int patch = work.first_patch; patch != kNoPatch; patch = queue.take()) {
    queue.ask(work.rank);
    load_tile(arguments, work, shared, arguments.schedule.tile(patch, work.place), ring);
  }
  // Shared memory must outlive the arrivals that are still on their way to it.
  for (int i = 0; i < kStages; ++i, ring.advance()) shared.stage_empty[ring.slot].wait(ring.parity ^ 1);
  if (work.rank == 0) queue.drain();
}

// ---- MMA warp ----

constexpr uint32_t kTypeX = 1;  // e2m1
constexpr uint32_t kTypeY = 1;  // e2m1
constexpr uint32_t kInstruction =
    describe_mma(kMmaCtas * kTileRows, 0, kTypeX, kTypeY, X::kIsTransposed, Y::kIsTransposed);
constexpr int kLastStepMmas = ceil_div(kK - (kSteps - 1) * kStepK, kMmaK);  // the rest would multiply only padding

// From one MMA's part of a stage to the next one's. In a transposed operand each value of K has a row.
template <typename Operand>
constexpr int kMmaStride = Operand::kIsTransposed ? kMmaK * kStepBytes : 32;

constexpr uint32_t kScaleType = 0;  // ue4m3

// The ring of slots for scales in TMEM. PTX orders a copy before later MMAs, but not after earlier ones.
// So a slot is refilled only when the step that last used it is seen to have left its stage empty.
struct ScaleSlots {
  uint32_t address;
  Ring<kScaleSlots> ring = {};
  Ring<kStages> last_user = {kStages - kScaleSlots, 1};  // kScaleSlots steps behind, so at first in the lap before

  // Where the next step's scales go.
  __device__ uint32_t take(Shared& shared) {
    shared.stage_empty[last_user.slot].wait(last_user.parity);
    tmem_fence_after_sync();
    const uint32_t slot = address + ring.slot * kScaleSlotCols;
    ring.advance();
    last_user.advance();
    return slot;
  }
};

__device__ __forceinline__ void multiply_tiles(const Arguments& arguments, const Work& work, Shared& shared) {
  // The CTAs that load into our stages, and those whose accumulators we fill.
  const uint16_t producers = work.same_col | work.same_row | work.same_row << 1;
  const uint16_t owners = ((1 << kMmaCtas) - 1) << work.rank;
  const uint32_t tmem = shared.tmem;
  const int width = arguments.schedule.width;
  Ring<kStages> ring;
  Ring<kAccumulators> accumulator;
  ScaleSlots scale_slots = {tmem + kFirstScaleCol};

  // The main loop. It sums a range of steps into the next accumulator, and hands that to the epilogue warps.
  const auto multiply_steps = [&](int first_step, int end_step, int y_skip) {
    const uint32_t d = tmem + accumulator.slot * kAccumulatorCols;
    wait_for_cluster(shared.accumulator_empty[accumulator.slot], accumulator.parity ^ 1);
    for (int step = first_step; step < end_step; ++step, ring.advance()) {
      shared.stage_full[ring.slot].wait(ring.parity);
      tmem_fence_after_sync();
      const uint32_t scales = scale_slots.take(shared);
      const Scales& staged = shared.scales[ring.slot];
      const uint64_t x = describe<kSquareBytes<X>>(shared.stages[ring.slot].x);
      const uint64_t y = describe<kSquareBytes<Y>>(shared.stages[ring.slot].y);
#pragma unroll
      for (int i = 0; i < kStepMmas; ++i) {
        if (step == kSteps - 1 && i >= kLastStepMmas) break;
        const bool accumulate = step > first_step || i > 0;
        const uint64_t x_part = x + i * kMmaStride<X> / 16, y_part = y + i * kMmaStride<Y> / 16;
        copy_to_tmem(scales, staged, i);
        mma<kInstruction, kScaleType>(d, x_part, y_part, accumulate, scale_cells(scales, i, y_skip), width);
      }
      commit(shared.stage_empty[ring.slot], producers);
    }
    commit(shared.accumulator_full[accumulator.slot], owners);
    accumulator.advance();
  };

  PatchQueue queue = {shared.answers};
  for (int patch = work.first_patch; patch != kNoPatch; patch = queue.take()) {
    const Tile tile = arguments.schedule.tile(patch, work.place);
    const Steps steps = share_of(tile.steps(), work.split);
    multiply_steps(steps.first, steps.end, tile.col % kAtomRows / 32);
  }
  // The peer's last arrivals must land before we exit.
  for (int i = 0; i < kAccumulators; ++i, accumulator.advance()) {
    wait_for_cluster(shared.accumulator_empty[accumulator.slot], accumulator.parity ^ 1);
  }
}

// ---- Epilogue warps ----
//
// Warp w can reach only lanes 32*(w%4) to 32*(w%4) + 31 of TMEM. A quarter of the tile's rows lies at the
// start of those lanes. Its strips are shared out among the warps that can reach them.

constexpr int kQuarterStrips = kTileRows / 4 / kStripRows;
constexpr int kWarpStrips = kTileRows / kStripRows / kEpilogueWarps;

__device__ __forceinline__ int first_strip(int warp) { return warp % 4 * kQuarterStrips + warp / 4 * kWarpStrips; }

__device__ __forceinline__ uint32_t strip_address(uint32_t accumulator, int strip) {
  return accumulator + ((strip / kQuarterStrips * 32 + strip % kQuarterStrips * kStripRows) << 16);
}

__device__ __forceinline__ void store_tiles(const Arguments& arguments, const Work& work, Shared& shared, int warp) {
  const int lane = threadIdx.x % 32;
  const int end_strip = first_strip(warp) + kWarpStrips;
  PieceWriter writer = {shared.pieces[warp]};
  const auto store = [&](const Strip& d, Tile tile, int strip) {
    const Tile place = tile.moved(strip * kStripRows, 0);
    if (place.row >= arguments.schedule.rows) return;
    store_strip(d, arguments, writer, place, lane);
  };

  Strip d;
  Ring<kAccumulators> ring;
  const auto hand_back = [&] {
    tmem_fence_before_sync();
    __syncwarp();
    if (lane == 0) arrive_in_cluster(shared.accumulator_empty[ring.slot], work.rank - work.rank % kMmaCtas);
  };
  // Once the last of our rows are in registers, the accumulator is handed back.
  const auto take_strip = [&](int strip) {
    load_strip(d, strip_address(shared.tmem + ring.slot * kAccumulatorCols, strip));
    if (strip == end_strip - 1) hand_back();
  };

  PatchQueue queue = {shared.answers};
  for (int patch = work.first_patch; patch != kNoPatch; patch = queue.take_for_warp(lane)) {
    const Tile tile = arguments.schedule.tile(patch, work.place);
    shared.accumulator_full[ring.slot].wait(ring.parity);
    tmem_fence_after_sync();
#pragma unroll 1
    for (int strip = first_strip(warp); strip < end_strip; ++strip) {
      take_strip(strip);
      store(d, tile, strip);
    }
    ring.advance();
  }
  writer.finish(lane);
}

// ---- Kernel ----

__device__ __forceinline__ void init_barriers(Shared& shared) {
  // We feed the MMA warps in our column of the patch and those in our row. Our own is in both.
  constexpr int kMmaWarpsFed = kPatchRows / kMmaCtas + kPatchCols - 1;
  for (Barrier& full : shared.stage_full) full.init(1);
  for (Barrier& empty : shared.stage_empty) empty.init(kMmaWarpsFed);
  for (Barrier& full : shared.accumulator_full) full.init(1);
  for (Barrier& empty : shared.accumulator_empty) empty.init(kMmaCtas * kEpilogueWarps);
  shared.answers.init();
  publish_barriers();
}

__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Arguments arguments) {
  Shared& shared = shared_memory<Shared>();
  const Work work;
  const int warp = warp_index();

  if (warp == kProducerWarp && elect_one()) {
    prefetch_tensor_map(arguments.x);
    if (X::kHasEdge) prefetch_tensor_map(arguments.x_edge);
    prefetch_tensor_map(arguments.y);
    if (Y::kHasEdge) prefetch_tensor_map(arguments.y_edge);
    prefetch_tensor_map(arguments.x_scales);
    prefetch_tensor_map(arguments.y_scales);
    prefetch_tensor_map(arguments.d_by_tiles);
  }
  if (warp == 0 && elect_one()) init_barriers(shared);
  __syncwarp();
  cluster_sync();  // every CTA has started, and its barriers are ready
  if (warp == kMmaWarp) allocate_tmem(shared.tmem);
  tmem_fence_before_sync();
  __syncthreads();
  tmem_fence_after_sync();
  wait_for_previous_kernel();

  if (warp == kProducerWarp) {
    if (elect_one()) load_tiles(arguments, work, shared);
  } else if (warp == kMmaWarp) {
    if (work.rank % kMmaCtas == 0 && elect_one()) multiply_tiles(arguments, work, shared);
  } else {
    store_tiles(arguments, work, shared, warp);
  }

  __syncwarp();
  tmem_fence_before_sync();
  cluster_sync();
  tmem_fence_after_sync();
  if (warp == kMmaWarp) free_tmem(shared.tmem);
}

// ---- Launch ----

cudaError_t launch(const void* a, const void* b, const void* sfa, const void* sfb, void* out, int64_t m,
                   int64_t a_row_stride, int64_t b_row_stride, int64_t out_row_stride, cudaStream_t stream) {
  if (m < 0 || m > kLargestSize) return cudaErrorInvalidValue;
  if (m == 0) return cudaSuccess;
  RETURN_IF_FAILED((allow_shared_memory<gemm_kernel, sizeof(Shared)>()));

  Matrix a_matrix = {a, m, 2048, a_row_stride};
  Matrix b_matrix = {b, kN, 2048, b_row_stride};

  Arguments arguments;
  arguments.schedule = {static_cast<int>(m), kN};

  int patches = arguments.schedule.patches();
  Launch grid = {int64_t{patches} * kClusterSize, kThreads, stream, sizeof(Shared), /* is_dependent */ true};
  grid.cluster_size = kClusterSize;
  int resident;
  RETURN_IF_FAILED(resident_clusters<gemm_kernel>(grid, &resident));
  arguments.schedule.width = best_width(arguments.schedule.rows, arguments.schedule.cols, resident);
  patches = arguments.schedule.patches();
  grid.blocks = int64_t{patches} * kClusterSize;

  RETURN_IF_FAILED(encode_inputs(&arguments, a_matrix, b_matrix, sfa, sfb));
  constexpr int64_t kOutputBytes = sizeof(Output);
  const Matrix d = {out, m, kN, out_row_stride * kOutputBytes};
  constexpr CUtensorMapDataType kOutputType = CU_TENSOR_MAP_DATA_TYPE_UINT16;
  RETURN_IF_FAILED(encode_tensor_map(&arguments.d, kOutputType, d, kStripRows, kPieceCols, kPieceBytes));
  const int width = arguments.schedule.width;
  const Matrix tiles = {out, m, width, d.row_bytes, kN / width, width * kOutputBytes};
  RETURN_IF_FAILED(encode_tensor_map(&arguments.d_by_tiles, kOutputType, tiles, kStripRows, kPieceCols, kPieceBytes));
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

extern "C" int smm_nvfp4_4096_4096_4096_general(const void* a, const void* b, const void* sfa, const void* sfb,
                                                void* out, int64_t m, int64_t a_row_stride, int64_t b_row_stride,
                                                int64_t out_row_stride, cudaStream_t stream) {
  return cleared(launch(a, b, sfa, sfb, out, m, a_row_stride, b_row_stride, out_row_stride, stream));
}

extern "C" int smm_nvfp4_4096_4096_4096(const void* a, const void* b, const void* sfa, const void* sfb, void* out,
                                        cudaStream_t stream) {
  constexpr int64_t m = 4096;
  constexpr int64_t a_row_stride = 2048;
  constexpr int64_t b_row_stride = 2048;
  constexpr int64_t out_row_stride = 4096;
  return cleared(launch(a, b, sfa, sfb, out, m, a_row_stride, b_row_stride, out_row_stride, stream));
}

#pragma GCC visibility pop

// C[M, 24576] = A[M, 1536] * B[24576, 1536]^T, bf16 in, bf16 out, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_bf16_short_k.cu -o libsm90_bf16_short_k.so
//
// opengemm: version=1 op=gemm entry=mm_bf16_4096_24576_1536 pair=0x4a82571e checksum=a8083a55
// problem: arch=sm_90a dtype=bf16 out=bf16 m=4096 n=24576 k=1536
// call: m=4096 a_row_stride=1536 b_row_stride=1536 out_row_stride=24576
// config: block_m=192 block_n=128 stages=5 swap_ab=true cluster_n=2 alternate=true widths=7 tma_store=true

#include "sm90_bf16_short_k.cuh"
#if defined(OPENGEMM_PAIR) && OPENGEMM_PAIR != 0x4a82571e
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

// Warpgroup 0 is the producer: one of its threads fills a ring of stages by TMA, each with one step of K.
// Warpgroups 1 and 2 are consumers, and play ping-pong: while one stores its tile, the other has the tensor cores.
//
//   barrier              arrivals                                  waited on by
//   stage_full[s]        the producer, plus TMA's bytes            consumers
//   stage_empty[s]       each warp of the patch that reads it      the producer

// ---- Shape ----
//
// The tensor cores compute D = X * Y^T, one tile at a time.
// Here X is B and Y is A, so D is the transpose of C: a tile's columns can be few, and its rows cannot.

constexpr int kN = 24576;
constexpr int kK = 1536;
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
constexpr int kStepK = 64;  // the values that they hold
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

// ---- Warpgroups ----

// Each leaves the threads of the calling warpgroup with kRegisters. A CTA keeps the total that it started with.
template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Ping-pong: named barrier 1 + w says that it is warpgroup w's turn. It and the one that passes make 256 threads.
__device__ __forceinline__ void wait_for_turn(int warpgroup) {
  asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory");
}

__device__ __forceinline__ void pass_turn_to(int warpgroup) {
  asm volatile("bar.arrive %0, 256;" ::"r"(1 + warpgroup) : "memory");
}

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

// ---- Strips ----
//
// mma.sync, wgmma and tcgen05.ld all leave a warp with strips of 16 rows of sums. Of each 8 x 8 square of a strip, a
// lane has two neighbours in one row.

constexpr int kStripRows = 16;

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }

// Where in a strip register i of a lane lies.
__device__ __forceinline__ int row_of(int i, int lane) { return lane / 4 + 8 * (i / 2 % 2); }
__device__ __forceinline__ int col_of(int i, int lane) { return 8 * (i / 4) + 2 * (lane % 4) + i % 2; }

// ---- wgmma ----
//
// A whole warpgroup issues one, and it runs asynchronously. It multiplies a slab of 64 rows of x over 32 bytes of K,
// and each of the four warps gets one strip of the sums.

// Describes rows of kRowBytes swizzled bytes, as TMA wrote them. Its fields, and `offset`, count in units of 16 bytes.
template <int kRowBytes>
__device__ __forceinline__ uint64_t describe(const void* rows, uint32_t offset = 0) {
  static_assert(kRowBytes == 128 || kRowBytes == 64);
  constexpr uint64_t kSwizzle = uint64_t{kRowBytes == 128 ? 1 : 2} << 62;
  constexpr uint64_t kEightRowStride = uint64_t{8 * kRowBytes / 16} << 32;
  return kSwizzle | kEightRowStride | ((shared_address(rows) & 0x3FFFF) / 16 + offset);
}

// A further field, for an operand that is read down its columns and goes on in another panel of such rows.
template <uint32_t kPanelBytes>
constexpr uint32_t kPanelStride = kPanelBytes / 16 << 16;

// d = x * y^T, plus d if `accumulate`.
__device__ __forceinline__ void mma(float (&d)[96], uint64_t x, uint64_t y, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %98, 0;"
      "wgmma.mma_async.sync.aligned.m64n192k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
      "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
      "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
      "}, %96, %97, p, 1, 1, 0, 0; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),
        "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]),
        "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]),
        "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]),
        "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]),
        "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]),
        "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), "+f"(d[48]),
        "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]),
        "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]),
        "+f"(d[63]), "+f"(d[64]), "+f"(d[65]), "+f"(d[66]), "+f"(d[67]), "+f"(d[68]), "+f"(d[69]),
        "+f"(d[70]), "+f"(d[71]), "+f"(d[72]), "+f"(d[73]), "+f"(d[74]), "+f"(d[75]), "+f"(d[76]),
        "+f"(d[77]), "+f"(d[78]), "+f"(d[79]), "+f"(d[80]), "+f"(d[81]), "+f"(d[82]), "+f"(d[83]),
        "+f"(d[84]), "+f"(d[85]), "+f"(d[86]), "+f"(d[87]), "+f"(d[88]), "+f"(d[89]), "+f"(d[90]),
        "+f"(d[91]), "+f"(d[92]), "+f"(d[93]), "+f"(d[94]), "+f"(d[95])
      : "l"(x), "l"(y), "r"(static_cast<uint32_t>(accumulate)));
}

// d = x * y^T, plus d if `accumulate`.
__device__ __forceinline__ void mma(float (&d)[88], uint64_t x, uint64_t y, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %90, 0;"
      "wgmma.mma_async.sync.aligned.m64n176k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
      "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
      "%80, %81, %82, %83, %84, %85, %86, %87"
      "}, %88, %89, p, 1, 1, 0, 0; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),
        "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]),
        "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]),
        "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]),
        "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]),
        "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]),
        "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), "+f"(d[48]),
        "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]),
        "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]),
        "+f"(d[63]), "+f"(d[64]), "+f"(d[65]), "+f"(d[66]), "+f"(d[67]), "+f"(d[68]), "+f"(d[69]),
        "+f"(d[70]), "+f"(d[71]), "+f"(d[72]), "+f"(d[73]), "+f"(d[74]), "+f"(d[75]), "+f"(d[76]),
        "+f"(d[77]), "+f"(d[78]), "+f"(d[79]), "+f"(d[80]), "+f"(d[81]), "+f"(d[82]), "+f"(d[83]),
        "+f"(d[84]), "+f"(d[85]), "+f"(d[86]), "+f"(d[87])
      : "l"(x), "l"(y), "r"(static_cast<uint32_t>(accumulate)));
}

// d = x * y^T, plus d if `accumulate`.
__device__ __forceinline__ void mma(float (&d)[80], uint64_t x, uint64_t y, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %82, 0;"
      "wgmma.mma_async.sync.aligned.m64n160k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
      "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
      "}, %80, %81, p, 1, 1, 0, 0; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),
        "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]),
        "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]),
        "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]),
        "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]),
        "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]),
        "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), "+f"(d[48]),
        "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]),
        "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]),
        "+f"(d[63]), "+f"(d[64]), "+f"(d[65]), "+f"(d[66]), "+f"(d[67]), "+f"(d[68]), "+f"(d[69]),
        "+f"(d[70]), "+f"(d[71]), "+f"(d[72]), "+f"(d[73]), "+f"(d[74]), "+f"(d[75]), "+f"(d[76]),
        "+f"(d[77]), "+f"(d[78]), "+f"(d[79])
      : "l"(x), "l"(y), "r"(static_cast<uint32_t>(accumulate)));
}

// d = x * y^T, plus d if `accumulate`.
__device__ __forceinline__ void mma(float (&d)[72], uint64_t x, uint64_t y, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %74, 0;"
      "wgmma.mma_async.sync.aligned.m64n144k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
      "%64, %65, %66, %67, %68, %69, %70, %71"
      "}, %72, %73, p, 1, 1, 0, 0; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),
        "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]),
        "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]),
        "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]),
        "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]),
        "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]),
        "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), "+f"(d[48]),
        "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]),
        "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]),
        "+f"(d[63]), "+f"(d[64]), "+f"(d[65]), "+f"(d[66]), "+f"(d[67]), "+f"(d[68]), "+f"(d[69]),
        "+f"(d[70]), "+f"(d[71])
      : "l"(x), "l"(y), "r"(static_cast<uint32_t>(accumulate)));
}

// d = x * y^T, plus d if `accumulate`.
__device__ __forceinline__ void mma(float (&d)[64], uint64_t x, uint64_t y, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %66, 0;"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
      "}, %64, %65, p, 1, 1, 0, 0; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),
        "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]),
        "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]),
        "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]),
        "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]),
        "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]),
        "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), "+f"(d[48]),
        "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]),
        "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]),
        "+f"(d[63])
      : "l"(x), "l"(y), "r"(static_cast<uint32_t>(accumulate)));
}

// d = x * y^T, plus d if `accumulate`.
__device__ __forceinline__ void mma(float (&d)[56], uint64_t x, uint64_t y, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %58, 0;"
      "wgmma.mma_async.sync.aligned.m64n112k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55"
      "}, %56, %57, p, 1, 1, 0, 0; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),
        "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]),
        "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]),
        "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]),
        "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]),
        "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]),
        "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), "+f"(d[48]),
        "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55])
      : "l"(x), "l"(y), "r"(static_cast<uint32_t>(accumulate)));
}

// d = x * y^T, plus d if `accumulate`.
__device__ __forceinline__ void mma(float (&d)[48], uint64_t x, uint64_t y, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %50, 0;"
      "wgmma.mma_async.sync.aligned.m64n96k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
      "}, %48, %49, p, 1, 1, 0, 0; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),
        "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]),
        "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]),
        "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]),
        "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), "+f"(d[32]), "+f"(d[33]), "+f"(d[34]),
        "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), "+f"(d[40]), "+f"(d[41]),
        "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47])
      : "l"(x), "l"(y), "r"(static_cast<uint32_t>(accumulate)));
}

__device__ __forceinline__ void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns when all but the latest kPending committed groups have finished.
template <int kPending>
__device__ __forceinline__ void wait_for_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that wgmma is asynchronous. These keep it from moving arithmetic past a fence or a wait.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& word) { asm volatile("" : "+r"(word)::"memory"); }

template <typename T, int kCount>
__device__ __forceinline__ void pin(T (&values)[kCount]) {
#pragma unroll
  for (T& value : values) pin(value);
}

// ---- Warps ----

constexpr int kConsumers = 2;  // warpgroups
constexpr int kProducerWarps = 4;
constexpr int kThreads = 32 * kProducerWarps + 128 * kConsumers;
constexpr int kTileWarps = 4;  // warps that work on one tile
constexpr int kSlabRows = 64;
constexpr int kSlabs = kTileRows / (kStripRows * kTileWarps);  // per warpgroup
static_assert(kSlabs * kStripRows * kTileWarps == kTileRows, "a warpgroup takes whole slabs");
constexpr int kStripRegisters = kStripRows * kTileCols / 32;  // a warp has one strip of each
using Strip = Accumulator[kStripRegisters];

// ---- Widths ----
//
// One config serves many values of M. So that the last round of tiles is nearly full for each, the launcher chooses
// how many of a tile's columns are used. That changes the order of no sum.

constexpr int kWidthStep = 16;
constexpr int kNarrowest = kTileCols - 6 * kWidthStep;
constexpr int kOverheadCols = 32;  // what a tile costs beside its MMAs, in columns that take as long

// D's columns, shared out evenly: the first tiles are `widest`, and the others a step narrower.
struct Widths {
  int tiles = 0, widest = kTileCols, wide_tiles = 0;

  __host__ __device__ int width_of(int tile) const { return tile < wide_tiles ? widest : widest - kWidthStep; }
  __host__ __device__ int start_of(int tile) const { return tile * widest - max(tile - wide_tiles, 0) * kWidthStep; }

  // Every tile loads boxes that suit the widest. The one that crosses the last column has so many before it.
  __host__ __device__ int edge(int cols, int box) const { return ((cols - start_of(tiles - 1)) % box + box) % box; }
};

inline Widths shared_evenly(int cols, int tiles) {
  const int steps = ceil_div(cols, kWidthStep), most = ceil_div(steps, tiles);
  if (most * kWidthStep > kNarrowest) return {tiles, most * kWidthStep, steps - tiles * (most - 1)};
  tiles = ceil_div(cols, kNarrowest * kPatchCols) * kPatchCols;
  return {tiles, kNarrowest, tiles};
}

// The widths with which `resident` clusters finish first.
inline Widths best_widths(int rows, int cols, int resident) {
  constexpr int kMostTries = 16;
  const int64_t down = ceil_div(rows, kTileRows * kPatchRows);
  const auto time = [&](const Widths& widths) {
    const int64_t patches = down * widths.tiles / kPatchCols, rounds = (patches + resident - 1) / resident;
    const int64_t wide_rounds = (down * ceil_div(widths.wide_tiles, kPatchCols) * rounds + patches - 1) / patches;
    return rounds * (widths.widest - kWidthStep + kOverheadCols) + wide_rounds * kWidthStep;
  };
  Widths best = shared_evenly(cols, ceil_div(cols, kTileCols * kPatchCols) * kPatchCols), next = best;
  for (int tries = 1; tries < kMostTries && next.widest > kNarrowest; ++tries) {
    next = shared_evenly(cols, next.tiles + kPatchCols);
    if (time(next) < time(best)) best = next;
  }
  return best;
}

// ---- Tile order ----

struct Tile {
  int row, col;  // of its first element in D
  int matrix = 0;
  int width = 0;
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
  Widths widths = {};

  __host__ __device__ int down() const { return ceil_div(rows, kTileRows * kPatchRows); }
  __host__ __device__ int across() const { return widths.tiles / kPatchCols; }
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
    tile.col = widths.start_of(col * kPatchCols + place % kPatchCols);
    tile.width = widths.width_of(col * kPatchCols + place % kPatchCols);
    return tile;
  }
};

// ---- Arguments ----

// What the kernel is told of one call.
struct Arguments {
  CUtensorMap x, y, x_edge, y_edge;
  CUtensorMap d;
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
constexpr int kPieceBuffers = 1;  // as many as fit beside the stages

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

// D is the transpose of the result, so a warpgroup turns its slab in shared memory, a run of columns at a time. Each
// warp writes into the pieces of all four, and sends its own.
constexpr int kStripResults = kStripRows;
constexpr int kStripsInPiece = kPieceCols / kStripResults;
constexpr int kPiecesAcross = 4 / kStripsInPiece;
constexpr int kRunCols = 4 / kPiecesAcross * kStripRows;
constexpr int kSquareRegisters = 8;  // hold 16 x 16 of a strip

// Writes such a square, turned, from a piece's column `col` on.
__device__ __forceinline__ void write_square(Piece& piece, int col, const Result* values, int lane) {
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) write_pair(&pairs[i], values[2 * i], values[2 * i + 1]);
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(piece.at(lane / 16 * 8 + lane % 8, col + lane / 8 % 2 * 8))),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// Named barriers 1 and 2 are ping-pong's.
__device__ __forceinline__ void sync_consumer() {
  asm volatile("bar.sync %0, 128;" ::"r"(2 + threadIdx.x / 128) : "memory");
}

// Stores the run that starts at column kFirst, and those after it.
template <int kFirst = 0>
__device__ __forceinline__ void store_strip(const Strip& d, const Arguments& arguments, PieceWriter& writer,
                                            const Tile& strip, int lane) {
  constexpr int kCols = kTileCols - kFirst < kRunCols ? kTileCols - kFirst : kRunCols;
  const int own = threadIdx.x / 32 % 4, width = strip.width;
  const Accumulator* const values = &d[kFirst / 2];
  Piece* const pieces = &writer.begin(lane) - own * kPieceBuffers;  // the first warp's
  sync_consumer();
#pragma unroll
  for (int square = 0; square < kCols / kStripRows; ++square) {
    Piece& piece = pieces[(square * kPiecesAcross + own / kStripsInPiece) * kPieceBuffers];
    write_square(piece, own % kStripsInPiece * kStripResults, &values[square * kSquareRegisters], lane);
  }
  hand_over_to_tma();
  sync_consumer();

  // A piece beyond the tile is sent beyond the result, where TMA drops it, so that all four rings stay in step.
  const int col = kFirst + own / kPiecesAcross * kStripRows;
  const int m = col < width ? strip.col + col : arguments.schedule.cols;
  const int n = (strip.row - own * kStripRows) + own % kPiecesAcross * kPieceCols;
  writer.send(lane, arguments.d, {m, n});
  if constexpr (kFirst + kCols < kTileCols) {
    if (kFirst + kCols < width) store_strip<kFirst + kCols>(d, arguments, writer, strip, lane);
  }
}

// ---- Shared memory ----

// The swizzle repeats every 1024 bytes, so each operand starts on that boundary.
struct alignas(1024) Stage {
  uint8_t x[kTileRows][kStepBytes];
  uint8_t y[kTileCols][kStepBytes];
};

// Narrower tiles leave the end of a stage unused. So their stages lie closer, and more of them hide DRAM's latency.
__device__ constexpr uint32_t stage_bytes(int width) { return (kTileRows + width) * kStepBytes; }
constexpr int kMostStages = kStages * sizeof(Stage) / stage_bytes(kNarrowest);

struct StageRing : Ring<kStages> {
  uint32_t stride;

  __device__ explicit StageRing(int width) : stride(stage_bytes(width)) { slots = kStages * sizeof(Stage) / stride; }
  __device__ Stage& stage(Stage* first) const {
    return *reinterpret_cast<Stage*>(reinterpret_cast<uint8_t*>(first) + slot * stride);
  }
};

struct Shared {
  Stage stages[kStages];
  Piece pieces[4 * kConsumers][kPieceBuffers];
  Barrier stage_full[kMostStages];
  Barrier stage_empty[kMostStages];
};

// This CTA's share of the work.
struct Work {
  int rank = blockIdx.x % kClusterSize;
  int place = rank % kPatchTiles;  // which tile of each patch
  int first_patch = blockIdx.x / kClusterSize;
  int patch_stride = gridDim.x / kClusterSize;
  int split = kSplitK > 1 ? rank / kPatchTiles : 0;  // which part of K
};

// ---- Producer ----

constexpr int kBoxCols = kStepK;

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
  static constexpr int kRows = kTileCols, kSharers = kPatchRows;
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

// TMA can fill the rows beyond a matrix with zeros, but that is slower than loading real ones. Hence the edge's map.
// The rest of its stage keeps whatever it held, which reaches only elements of D that are never stored.
template <typename Operand>
cudaError_t encode_operand(CUtensorMap* whole, CUtensorMap* edge, Matrix matrix, const Widths* widths = nullptr) {
  const int box_rows = widths ? widths->widest / Operand::kSharers : kBoxRows<Operand>;
  constexpr CUtensorMapDataType kType = CU_TENSOR_MAP_DATA_TYPE_UINT16;
  RETURN_IF_FAILED(encode_tensor_map(whole, kType, matrix, box_rows, kBoxCols, kStepBytes));
  const int edge_rows = widths ? widths->edge(matrix.rows, box_rows) : Operand::kHasEdge ? matrix.rows % box_rows : 0;
  return edge_rows == 0 ? cudaSuccess : encode_tensor_map(edge, kType, matrix, edge_rows, kBoxCols, kStepBytes);
}

cudaError_t encode_inputs(Arguments* arguments, Matrix x, Matrix y) {
  RETURN_IF_FAILED(encode_operand<X>(&arguments->x, &arguments->x_edge, x));
  RETURN_IF_FAILED(encode_operand<Y>(&arguments->y, &arguments->y_edge, y, &arguments->schedule.widths));
  return cudaSuccess;
}

// An operand's part in one tile, which starts at row `first` of its `end`.
template <typename Operand>
struct Source {
  const CUtensorMap &whole, &edge;
  int first, end, slice;
  uint16_t sharers;
  int tile_rows = Operand::kRows;
  const CUtensorMap& map = !Operand::kHasEdge || first + slice + tile_rows / Operand::kSharers <= end ? whole : edge;
  int rows = Operand::kHasEdge ? max(0, min(end - first, tile_rows)) : tile_rows;  // that the stage gets

  __device__ __forceinline__ void load(uint8_t (*stage)[kStepBytes], Depth depth, Barrier& full) const {
    if (Operand::kHasEdge && first + slice >= end) return;
    load_slice<Operand>(stage, map, first, slice, depth, full.address(), sharers, tile_rows);
  }
};

__device__ __forceinline__ void load_tiles(const Arguments& arguments, const Work& work, Shared& shared) {
  const Schedule& d = arguments.schedule;
  const int x_slice = work.place % kPatchCols * kBoxRows<X>;
  const int y_slice = work.place / kPatchCols * (d.widths.widest / Y::kSharers);
  // Sets of CTAs, one bit for each rank.
  constexpr int kFirstColumn = ((1 << kPatchTiles) - 1) / ((1 << kPatchCols) - 1);  // every kPatchCols-th bit
  const uint16_t same_row = ((1 << kPatchCols) - 1) << (work.rank - work.place % kPatchCols);
  const uint16_t same_col = kFirstColumn << (work.rank - work.place / kPatchCols * kPatchCols);
  StageRing ring(arguments.schedule.widths.widest);
  for (int patch = work.first_patch; patch < d.patches(); patch += work.patch_stride) {
    const Tile tile = d.tile(patch, work.place);
    const Source<X> x = {arguments.x, arguments.x_edge, tile.row, d.rows, x_slice, same_row};
    const Source<Y> y = {arguments.y, arguments.y_edge, tile.col, d.cols, y_slice, same_col, d.widths.widest};
    const Steps steps = share_of(tile.steps(), work.split);

    for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
      Stage& stage = ring.stage(shared.stages);
      Barrier& full = shared.stage_full[ring.slot];
      shared.stage_empty[ring.slot].wait(ring.parity ^ 1);  // the previous lap's; the first lap passes at once
      full.arrive_expecting((x.rows + y.rows) * kStepBytes);
      x.load(stage.x, depth_of(tile, step), full);
      y.load(stage.y, depth_of(tile, step), full);
    }
  }
  // Other CTAs arrive on our barriers, so we may not exit until the last of them has.
  for (uint32_t i = 0; i < ring.slots; ++i, ring.advance()) shared.stage_empty[ring.slot].wait(ring.parity ^ 1);
}

// ---- Consumers ----

// Tells each producer that writes to this stage that this warp has finished with it.
__device__ __forceinline__ void release_stage(Barrier& empty, const Work& work, int lane) {
  if (lane < kPatchTiles) arrive_in_cta(empty, work.rank - work.place + lane);
}

// Adds one stage's product to a slab, 32 bytes of K at a time. In a transposed operand each value of K has a row.
template <int kRegisters>
__device__ __forceinline__ void multiply_step(Accumulator (&d)[kRegisters], uint64_t x, uint64_t y, bool accumulate) {
#pragma unroll
  for (int byte = 0; byte < kStepBytes; byte += 32) {
    const int x_offset = X::kIsTransposed ? byte * kStepK : byte, y_offset = Y::kIsTransposed ? byte * kStepK : byte;
    mma(d, x + x_offset / 16, y + y_offset / 16, accumulate || byte > 0);
  }
}

template <typename Operand>
__device__ __forceinline__ uint64_t descriptor_of(const void* rows) {
  return describe<kStepBytes>(rows) | kPanelStride<kSquareBytes<Operand>>;
}

// The main loop. One step stays in flight while the stage before it is released, so the tensor cores never idle.
// Returns the slot of the last, which is still in flight.
template <int kWidth = kTileCols>
__device__ __forceinline__ uint32_t multiply_steps(Strip (&d)[kSlabs], Shared& shared, StageRing& ring,
                                                   const Work& work, int first_row, Steps steps, int width) {
  if constexpr (kWidth > kNarrowest) {  // an instruction's width is fixed, so there is a loop for each
    if (width < kWidth) return multiply_steps<kWidth - kWidthStep>(d, shared, ring, work, first_row, steps, width);
  }
  uint32_t previous_slot = 0;
#pragma unroll 1
  for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
    shared.stage_full[ring.slot].wait(ring.parity);
    const Stage& stage = ring.stage(shared.stages);
    begin_mmas();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      auto& sums = reinterpret_cast<Accumulator(&)[kWidth / 2]>(d[slab]);
      const uint64_t x = descriptor_of<X>(stage.x[first_row + slab * kSlabRows]);
      multiply_step(sums, x, descriptor_of<Y>(stage.y), step > steps.first);
    }
    commit_mmas();
    wait_for_mmas<1>();
    if (step > steps.first) release_stage(shared.stage_empty[previous_slot], work, threadIdx.x % 32);
    previous_slot = ring.slot;
  }
  return previous_slot;
}

// `warp` counts from the first consumer warp.
__device__ __forceinline__ void multiply_tiles(const Arguments& arguments, const Work& work, Shared& shared, int warp) {
  const int lane = threadIdx.x % 32;
  const int patches = arguments.schedule.patches();
  PieceWriter writer = {shared.pieces[warp]};
  StageRing ring(arguments.schedule.widths.widest);
  Strip d[kSlabs] = {};
  constexpr int first_row = 0;
  const int consumer = warp / 4;
  const int first_patch = work.first_patch + consumer * work.patch_stride;
  if (consumer == 1) ring.skip(arguments.schedule.tile(work.first_patch, work.place).steps());

  for (int patch = first_patch; patch < patches; patch += 2 * work.patch_stride) {
    // Taking turns also keeps us within one lap of the producer, beyond which a parity would be ambiguous.
    if (patch != work.first_patch) wait_for_turn(consumer);
    const Tile tile = arguments.schedule.tile(patch, work.place);
    const Steps steps = share_of(tile.steps(), work.split);

    const uint32_t last_slot = multiply_steps(d, shared, ring, work, first_row, steps, tile.width);
    const int others_patch = patch + work.patch_stride;
    if (others_patch < patches) pass_turn_to((consumer + 1) % kConsumers);
    ring.skip(arguments.schedule.tile(min(others_patch, patches - 1), work.place).steps());
    wait_for_mmas<0>();
    release_stage(shared.stage_empty[last_slot], work, lane);
    pin(d);

#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Tile strip = tile.moved(first_row + slab * kSlabRows + warp % 4 * kStripRows, 0);
      store_strip(d[slab], arguments, writer, strip, lane);
    }
  }
  writer.finish(lane);
}

// ---- Kernel ----

__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Arguments arguments) {
  Shared& shared = shared_memory<Shared>();
  const Work work;
  const int warp = warp_index();

  if (warp == 0 && elect_one()) {
    prefetch_tensor_map(arguments.x);
    if (X::kHasEdge && arguments.schedule.rows % kBoxRows<X> != 0) {
      prefetch_tensor_map(arguments.x_edge);
    }
    prefetch_tensor_map(arguments.y);
    const Widths& widths = arguments.schedule.widths;
    if (widths.edge(arguments.schedule.cols, widths.widest / Y::kSharers) != 0) {
      prefetch_tensor_map(arguments.y_edge);
    }
    prefetch_tensor_map(arguments.d);
  }
  if (warp == 1 && elect_one()) {
    for (Barrier& full : shared.stage_full) full.init(1);
    for (Barrier& empty : shared.stage_empty) empty.init(kTileWarps * kPatchTiles);
    publish_barriers();
  }
  __syncwarp();
  cluster_sync();
  wait_for_previous_kernel();

  if (warp < kProducerWarps) {
    give_up_registers<40>();  // the accumulators need them
    if (warp == 0 && elect_one()) load_tiles(arguments, work, shared);
  } else {
    take_registers<232>();  // every thread started with 168
    multiply_tiles(arguments, work, shared, warp - kProducerWarps);
  }
}

// ---- Launch ----

cudaError_t launch(const void* a, const void* b, void* out, int64_t m, int64_t a_row_stride, int64_t b_row_stride,
                   int64_t out_row_stride, cudaStream_t stream) {
  if (m < 0 || m > kLargestSize) return cudaErrorInvalidValue;
  if (m == 0) return cudaSuccess;
  RETURN_IF_FAILED((allow_shared_memory<gemm_kernel, sizeof(Shared)>()));

  Matrix a_matrix = {a, m, kK, a_row_stride * 2};
  Matrix b_matrix = {b, kN, kK, b_row_stride * 2};

  Arguments arguments;
  arguments.schedule = {kN, static_cast<int>(m)};

  int patches = 1;  // until the widths are chosen
  Launch grid = {int64_t{patches} * kClusterSize, kThreads, stream, sizeof(Shared), /* is_dependent */ true};
  grid.cluster_size = kClusterSize;
  int resident;
  RETURN_IF_FAILED(resident_clusters<gemm_kernel>(grid, &resident));
  arguments.schedule.widths = best_widths(arguments.schedule.rows, arguments.schedule.cols, resident);
  patches = arguments.schedule.patches();
  // The kernel is persistent. Launch the fewest clusters that need no more rounds than a full device would.
  grid.blocks = ceil_div(patches, ceil_div(patches, resident)) * kClusterSize;

  RETURN_IF_FAILED(encode_inputs(&arguments, b_matrix, a_matrix));
  constexpr int64_t kOutputBytes = sizeof(Output);
  const Matrix d = {out, m, kN, out_row_stride * kOutputBytes};
  constexpr CUtensorMapDataType kOutputType = CU_TENSOR_MAP_DATA_TYPE_UINT16;
  RETURN_IF_FAILED(encode_tensor_map(&arguments.d, kOutputType, d, kStripRows, kPieceCols, kPieceBytes));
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

extern "C" int mm_bf16_4096_24576_1536_general(const void* a, const void* b, void* out, int64_t m, int64_t a_row_stride,
                                               int64_t b_row_stride, int64_t out_row_stride, cudaStream_t stream) {
  return cleared(launch(a, b, out, m, a_row_stride, b_row_stride, out_row_stride, stream));
}

extern "C" int mm_bf16_4096_24576_1536(const void* a, const void* b, void* out, cudaStream_t stream) {
  constexpr int64_t m = 4096;
  constexpr int64_t a_row_stride = 1536;
  constexpr int64_t b_row_stride = 1536;
  constexpr int64_t out_row_stride = 24576;
  return cleared(launch(a, b, out, m, a_row_stride, b_row_stride, out_row_stride, stream));
}

#pragma GCC visibility pop

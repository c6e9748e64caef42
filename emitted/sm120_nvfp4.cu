// C[M, 4096] = A[M, 4096] * B[4096, 4096]^T, nvfp4 in, bf16 out, for sm_120.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_120a,code=sm_120a -shared -Xcompiler -fPIC sm120_nvfp4.cu -o libsm120_nvfp4.so
//
// opengemm: version=1 op=gemm entry=smm_nvfp4_4096_4096_4096 pair=0x33b8cb13 checksum=2694a25b
// problem: arch=sm_120 dtype=nvfp4 out=bf16 m=4096 n=4096 k=4096
// call: m=4096 a_row_stride=2048 b_row_stride=2048 out_row_stride=4096
// config: block_m=128 block_n=128 stages=4 warps_m=4

#include "sm120_nvfp4.cuh"
#if defined(OPENGEMM_PAIR) && OPENGEMM_PAIR != 0x33b8cb13
#error "this file and its header were emitted for different kernels; emit the pair again"
#endif

#include <cuda.h>
#include <cuda_runtime.h>
#include <stdint.h>

// A build may have targets that lack this file's instructions: even -arch=sm_90a adds a plain sm_90. For those the
// instructions are dropped and the kernels limited to one thread, so the file compiles and CUDA refuses the launch.
#pragma push_macro("__launch_bounds__")
#pragma push_macro("__cluster_dims__")
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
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

// The last warp is the producer: one of its threads fills a ring of stages by TMA, each with one step of K. The others
// are consumers. Each multiplies its share of the tile by mma.sync, and then stores it.
//
//   barrier          arrivals                        waited on by
//   stage_full[s]    the producer, plus TMA's bytes  consumers
//   stage_empty[s]   each consumer                   the producer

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
constexpr int kTileCols = 128;

constexpr int kPatchRows = 1, kPatchCols = 1;  // with no clusters, the patch of tiles that is scheduled is one tile
constexpr int kBandPatches = 16;  // see Schedule

constexpr int kStepBytes = 64;  // of each row, per stage: the width of its swizzle
constexpr int kStepK = 128;  // the values that they hold
constexpr int kSteps = (kK + kStepK - 1) / kStepK;
constexpr int kStages = 4;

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
  static_assert(sizeof(Shared) <= 99 * 1024, "more shared memory than a CTA can have");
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
  asm volatile("cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes"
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
  asm volatile("cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%4, %5}], [%2], %3;"
               ::"r"(shared_address(to)), "l"(&map), "r"(arrived), "l"(l2_policy(true)),
                 "r"(at.col), "r"(at.row)
               : "memory");
}

// Reads the box once, and delivers it and its credit to each CTA whose rank's bit is set.
__device__ __forceinline__ void tma_multicast(void* to, const CUtensorMap& map, Corner at, uint32_t arrived,
                                              uint16_t ranks) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes.multicast::cluster"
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

// ---- Block-scaled mma.sync ----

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

// The rows, of x's 16 and of y's 8, whose scales this lane gives.
__device__ __forceinline__ int x_scale_row(int lane) { return lane / 4 + lane % 2 * 8; }
__device__ __forceinline__ int y_scale_row(int lane) { return lane / 4; }

// d += x * y^T, for 16 rows of x and 8 of y, over 32 bytes of K. A row's 4 scales start at the lowest byte of its word.
__device__ __forceinline__ void mma(float* d, const uint32_t* x, const uint32_t* y, uint32_t x_scales,
                                    uint32_t y_scales) {
  asm("mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col.f32.e2m1.e2m1.f32.ue4m3"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]), "r"(x_scales), "r"(y_scales));
}

// ---- Warps ----

constexpr int kWarpRows = 32, kWarpCols = 64;  // a consumer's share of the tile
constexpr int kWarpsAcross = kTileCols / kWarpCols;
constexpr int kConsumers = kTileRows / kWarpRows * kWarpsAcross;
constexpr int kThreads = 32 * (kConsumers + 1);
constexpr int kClusterSize = 1;

constexpr int kStrips = kWarpRows / kStripRows;
constexpr int kStripRegisters = kStripRows * kWarpCols / 32;
using Strip = Accumulator[kStripRegisters];

constexpr int kStepMmas = kStepBytes / 32;
constexpr int kMmaK = kStepK / kStepMmas;

// Where a consumer's share starts, within the tile.
struct Share {
  int lane, row, col;
};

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

// What the kernel is told of one call.
struct Arguments {
  CUtensorMap x, y, x_edge, y_edge;
  CUtensorMap x_scales, y_scales;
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
#pragma unroll
  for (int first = 0; first < kStripRegisters; first += kPieceRegisters) {
    const Accumulator* const values = &d[first];
    Piece& piece = writer.begin(lane);
#pragma unroll
    for (int i = 0; i < kPieceRegisters; i += 2) {
      write_pair(piece.at(row_of(i, lane), col_of(i, lane)), values[i], values[i + 1]);
    }
    writer.send(lane, arguments.d, {strip.row, strip.col + 2 * first});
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

// A step's scales for the kRows rows of an operand. They lie within one row of atoms, or fill several.
template <int kRows>
struct alignas(128) Scales {
  static_assert(kAtomRows % kRows == 0 || kRows % kAtomRows == 0);
  Atom atoms[ceil_div(kRows, kAtomRows)][kStepAtoms];

  // From those of the step's i-th MMA on, for a row of the tile that starts at `first_row`.
  __device__ uint32_t at(int first_row, int row, int step, int i) const {
    const uint32_t r = first_row % kAtomRows + row;
    const uint32_t block = (step * kStepK + i * kMmaK) / kBlockK % (kStepAtoms * kAtomBlocks);
    const Atom& atom = atoms[r / kAtomRows][block / kAtomBlocks];
    return *reinterpret_cast<const uint32_t*>(&atom[r % 32 * 16 + r % kAtomRows / 32 * 4]) >> 8 * (block % kAtomBlocks);
  }
};

// ---- Shared memory ----

using Row = uint8_t[kStepBytes];

// The swizzle repeats every 512 bytes, so each operand starts on that boundary.
struct alignas(512) Stage {
  Row x[kTileRows];
  Row y[kTileCols];
  Scales<kTileRows> x_scales;
  Scales<kTileCols> y_scales;
};

struct Shared {
  Piece pieces[kConsumers][kPieceBuffers];
  Stage stages[kStages];
  Barrier stage_full[kStages];
  Barrier stage_empty[kStages];
};

// ---- Producer ----

cudaError_t encode_inputs(Arguments* arguments, Matrix x, Matrix y, const void* x_scales, const void* y_scales) {
  const Schedule& d = arguments->schedule;
  RETURN_IF_FAILED(encode_scales(&arguments->x_scales, x_scales, d.rows, ceil_div(kTileRows, kAtomRows)));
  RETURN_IF_FAILED(encode_scales(&arguments->y_scales, y_scales, d.cols, ceil_div(kTileCols, kAtomRows)));
  constexpr CUtensorMapDataType kBytes = CU_TENSOR_MAP_DATA_TYPE_UINT8;
  RETURN_IF_FAILED(encode_tensor_map(&arguments->x, kBytes, x, kTileRows, kStepBytes, kStepBytes));
  RETURN_IF_FAILED(encode_tensor_map(&arguments->y, kBytes, y, kTileCols, kStepBytes, kStepBytes));
  return cudaSuccess;
}

__device__ __forceinline__ void load_tiles(const Arguments& arguments, Shared& shared) {
  Ring<kStages> ring;
  for (int patch = blockIdx.x; patch < arguments.schedule.patches(); patch += gridDim.x) {
    const Tile tile = arguments.schedule.tile(patch, 0);
    for (int step = 0; step < tile.steps(); ++step, ring.advance()) {
      Stage& stage = shared.stages[ring.slot];
      Barrier& full = shared.stage_full[ring.slot];
      shared.stage_empty[ring.slot].wait(ring.parity ^ 1);  // the previous lap's; the first lap passes at once
      full.arrive_expecting(sizeof(Stage));
      tma_load(stage.x, arguments.x, {tile.row, step * kStepBytes}, full.address());
      tma_load(stage.y, arguments.y, {tile.col, step * kStepBytes}, full.address());
      const int word = step * kStepK / (kAtomBlocks * kBlockK) * kAtomWords;
      tma_load(&stage.x_scales, arguments.x_scales, {tile.row / kAtomRows, word}, full.address());
      tma_load(&stage.y_scales, arguments.y_scales, {tile.col / kAtomRows, word}, full.address());
    }
  }
}

// ---- Consumers ----

// Where TMA's swizzle puts 16 bytes of a row.
__device__ __forceinline__ const uint8_t* piece_of(const Row* rows, int row, int piece) {
  return &rows[row][16 * (piece ^ row % 8 / 2)];
}

// Adds the product of a step's i-th 32 bytes.
__device__ __forceinline__ void multiply(Strip (&d)[kStrips], const Stage& stage, const Share& share, const Tile& tile,
                                         int step, int i) {
  const int lane = share.lane;
  uint32_t x[kStrips][4], x_scales[kStrips];
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const int row = share.row + strip * kStripRows;
    load_matrices(x[strip], piece_of(stage.x, row + lane % 16, 2 * i + lane / 16));
    x_scales[strip] = stage.x_scales.at(tile.row, row + x_scale_row(lane), step, i);
  }
#pragma unroll
  for (int col = 0; col < kWarpCols; col += 16) {
    uint32_t y[4];
    load_matrices(y, piece_of(stage.y, share.col + col + lane % 8 + lane / 16 * 8, 2 * i + lane / 8 % 2));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t y_scales = stage.y_scales.at(tile.col, share.col + col + 8 * half + y_scale_row(lane), step, i);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        mma(&d[strip][col / 2 + 4 * half], x[strip], &y[2 * half], x_scales[strip], y_scales);
      }
    }
  }
}

__device__ __forceinline__ void multiply_tiles(const Arguments& arguments, Shared& shared, int warp) {
  const Share share = {lane(), warp / kWarpsAcross * kWarpRows, warp % kWarpsAcross * kWarpCols};
  PieceWriter writer = {shared.pieces[warp]};
  Ring<kStages> ring;
  for (int patch = blockIdx.x; patch < arguments.schedule.patches(); patch += gridDim.x) {
    const Tile tile = arguments.schedule.tile(patch, 0);

    // The main loop.
    Strip d[kStrips] = {};
#pragma unroll 1
    for (int step = 0; step < tile.steps(); ++step, ring.advance()) {
      shared.stage_full[ring.slot].wait(ring.parity);
#pragma unroll
      for (int i = 0; i < kStepMmas; ++i) {
        if (kK % kStepK != 0 && step * kStepK + i * kMmaK >= kK) break;  // its scales are padding, which may hold NaN
        multiply(d, shared.stages[ring.slot], share, tile, step, i);
      }
      hand_over_to_tma();
      if (share.lane == 0) shared.stage_empty[ring.slot].arrive();
    }

#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const Tile place = tile.moved(share.row + strip * kStripRows, share.col);
      store_strip(d[strip], arguments, writer, place, share.lane);
    }
  }
  writer.finish(share.lane);
}

// ---- Kernel ----

__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Arguments arguments) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_index();

  if (warp == kConsumers && elect_one()) {
    prefetch_tensor_map(arguments.x);
    prefetch_tensor_map(arguments.y);
    for (Barrier& full : shared.stage_full) full.init(1);
    for (Barrier& empty : shared.stage_empty) empty.init(kConsumers);
    publish_barriers();
  }
  __syncthreads();
  wait_for_previous_kernel();

  if (warp < kConsumers) {
    multiply_tiles(arguments, shared, warp);
  } else if (elect_one()) {
    load_tiles(arguments, shared);
  }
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

  const int patches = arguments.schedule.patches();
  Launch grid = {int64_t{patches} * kClusterSize, kThreads, stream, sizeof(Shared), /* is_dependent */ true};
  int resident;
  RETURN_IF_FAILED(resident_clusters<gemm_kernel>(grid, &resident));
  // The kernel is persistent. Launch the fewest clusters that need no more rounds than a full device would.
  grid.blocks = ceil_div(patches, ceil_div(patches, resident)) * kClusterSize;

  RETURN_IF_FAILED(encode_inputs(&arguments, a_matrix, b_matrix, sfa, sfb));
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

// C[M, 4096] = A[M, 14336] * B[4096, 14336]^T, bf16 in, bf16 out, for sm_100a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_100a,code=sm_100a -shared -Xcompiler -fPIC sm100_bf16_decode.cu -o libsm100_bf16_decode.so
//
// opengemm: version=1 op=gemm entry=mm_bf16_16_4096_14336 pair=0x1f1da415 checksum=79314b64
// problem: arch=sm_100a dtype=bf16 out=bf16 m=16 n=4096 k=14336
// call: m=16 a_row_stride=14336 b_row_stride=14336 out_row_stride=4096
// config: block_m=16 block_n=128 stages=12 swap_ab=true split_k=4 stream_b=true

#include "sm100_bf16_decode.cuh"
#if defined(OPENGEMM_PAIR) && OPENGEMM_PAIR != 0x1f1da415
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

namespace {

// Each warp has one role. One thread of the loader fills a ring of stages by TMA, each with one step of K. One
// thread of the multiplier has the tensor cores sum them into an accumulator in tensor memory. The storers copy
// that to C.
//
//   barrier               arrivals                                            waited on by
//   stage_full[s]         the loader, plus TMA's bytes                        the multiplier
//   stage_empty[s]        a commit by each multiplier that the loader feeds   the loader
//   accumulator_full[a]   a commit by the multiplier                          storers
//   partials_arrived[i]   a storer, plus strip i's bytes from each K range    that storer

// ---- Shape ----
//
// The tensor cores compute D = X * Y^T, one tile at a time.
// Here X is B and Y is A, so D is the transpose of C: a tile's columns can be few, and its rows cannot.

constexpr int kN = 4096;
constexpr int kK = 14336;
constexpr int kLargestM = 1 << 30;  // keeps every coordinate within an int

using Accumulator = float;
using Output = uint16_t;  // the bits of a bf16

constexpr int kTileRows = 128;
constexpr int kTileCols = 16;
constexpr int kStripRows = 16;  // a warp holds sums in strips of this many rows

// A cluster of CTAs computes a patch of adjacent tiles, which here is just one.
constexpr int kPatchRows = 1;  // in tiles
constexpr int kPatchCols = 1;
constexpr int kPatchTiles = kPatchRows * kPatchCols;
constexpr int kSplitK = 4;  // CTAs that share a tile, each taking a range of K
constexpr int kClusterSize = kPatchTiles * kSplitK;
constexpr int kBandPatches = 16;  // see Schedule

constexpr int kStepBytes = 128;  // of each row, per stage: the width of TMA's widest swizzle
constexpr int kStepK = 64;  // the values that they hold
constexpr int kSteps = (kK + kStepK - 1) / kStepK;
constexpr int kStages = 12;
constexpr int kAccumulators = 1;
constexpr int kMmaCtas = 1;  // CTAs whose tensor cores work on one MMA

// Warps, in this order.
constexpr int kStorers = 4;
constexpr int kLoader = kStorers;
constexpr int kMultiplier = kLoader + 1;
constexpr int kThreads = 32 * (kMultiplier + 1);

#define RETURN_IF_FAILED(call)                                                   \
  do {                                                                           \
    if (const cudaError_t status = (call); status != cudaSuccess) return status; \
  } while (0)

template <typename Integer>
__host__ __device__ constexpr Integer ceil_div(Integer value, int divisor) {
  return (value + divisor - 1) / divisor;
}

// A dependent launch starts while the previous kernel in the stream is finishing. Every thread calls this before
// it reads or writes global memory; it then lets the next kernel start its own set-up.
__device__ __forceinline__ void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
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

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Waits for the phase of this parity to complete. On a fresh barrier, parity 1 counts as complete.
  __device__ void wait(uint32_t parity) {
    uint32_t done;
    do {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(shared_address(this)), "r"(parity)
                   : "memory");
    } while (!done);
  }
};

// Makes initialised barriers visible to TMA and to the other CTAs of a cluster.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A position in a ring of slots, with the parity of the current lap.
template <int kSlots>
struct Ring {
  uint32_t slot = 0;
  uint32_t parity = 0;

  __device__ void advance() {
    if (++slot == kSlots) {
      slot = 0;
      parity ^= 1;
    }
  }
};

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

// Like Barrier::wait, for a barrier that threads of other CTAs signal.
__device__ __forceinline__ void wait_for_cluster(Barrier& barrier, uint32_t parity) {
  uint32_t done;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(shared_address(&barrier)), "r"(parity)
        : "memory");
  } while (!done);
}

// ---- TMA ----
//
// A tensor map describes a matrix and a box. TMA copies the box at given coordinates, reading zeros and skipping
// writes outside the matrix.

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Credits the box's bytes to `arrived` when they have landed.
__device__ __forceinline__ void tma_load(void* to, const CUtensorMap& map, int row, int col,
                                         Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
      ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&arrived)), "r"(col), "r"(row)
      : "memory");
}

// For data that is read once: L2 evicts it before anything else.
__device__ __forceinline__ void tma_stream(void* to, const CUtensorMap& map, int row, int col,
                                           Barrier& arrived) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%4, %5}], [%2], %3;"
      ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&arrived)), "l"(policy), "r"(col), "r"(row)
      : "memory");
}

struct Matrix {
  const void* data;
  int64_t rows, cols;
  int64_t row_bytes;  // from one row to the next
};

// The bytes from a matrix's first value to its last.
int64_t span_of(Matrix matrix, CUtensorMapDataType type) {
  const int bits = type == CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B   ? 4
                   : type == CU_TENSOR_MAP_DATA_TYPE_16U6_ALIGN16B ? 6
                   : type == CU_TENSOR_MAP_DATA_TYPE_UINT8         ? 8
                   : type == CU_TENSOR_MAP_DATA_TYPE_UINT16        ? 16
                   : type == CU_TENSOR_MAP_DATA_TYPE_UINT64        ? 64
                                                                   : 32;
  return (matrix.rows - 1) * matrix.row_bytes + matrix.cols * bits / 8;
}

// Describes `matrix` to TMA. In shared memory a box's rows are `swizzle_bytes` wide, with their 16-byte chunks
// permuted so that a column spreads over all banks.
cudaError_t encode_tensor_map(CUtensorMap* map, CUtensorMapDataType type, Matrix matrix, uint32_t box_rows,
                              uint32_t box_cols, int swizzle_bytes) {
  // Asking the runtime for the driver's function spares linking -lcuda.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (encode == nullptr) return cudaErrorInsufficientDriver;

  constexpr int kRank = 2;
  const cuuint64_t extent[] = {cuuint64_t(matrix.cols), cuuint64_t(matrix.rows)};
  const cuuint64_t stride[] = {cuuint64_t(matrix.row_bytes)};
  const cuuint32_t box[] = {box_cols, box_rows};
  const cuuint32_t every_element[] = {1, 1};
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

// ---- Tensor memory ----
//
// An SM has 128 lanes by 512 columns of 32-bit cells; a cell's address is lane << 16 | column. An accumulator has a
// lane for each row of the tile, and a column for each column.

constexpr int kTensorMemoryCols = 512;
constexpr int kAccumulatorCols = ceil_div(kTileCols, 32) * 32;
static_assert(kAccumulators * kAccumulatorCols <= kTensorMemoryCols, "the accumulators do not fit in tensor memory");

// A whole warp calls these two. The CTA has the SM to itself, so it takes every column.
__device__ __forceinline__ void allocate_tensor_memory(uint32_t& address) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;"
               ::"r"(shared_address(&address)), "n"(kTensorMemoryCols)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;");
}

__device__ __forceinline__ void free_tensor_memory(uint32_t address) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address), "n"(kTensorMemoryCols)
               : "memory");
}

// A barrier orders tcgen05 operations of two threads only if these fences stand on its two sides.
__device__ __forceinline__ void tensor_fence_before_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

__device__ __forceinline__ void tensor_fence_after_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

constexpr int kStripRegisters = kStripRows * kTileCols / 32;
using Strip = Accumulator[kStripRegisters];

__device__ __forceinline__ void load_strip(Strip& strip, uint32_t address) {
  constexpr int kLoadCols = 16;
  __syncwarp();
#pragma unroll
  for (int col = 0; col < kTileCols; col += kLoadCols) {
    Accumulator* d = &strip[col / 2];
    asm volatile(
        "tcgen05.ld.sync.aligned.16x256b.x2.b32"
        " {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
        : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]), "=f"(d[4]), "=f"(d[5]), "=f"(d[6]), "=f"(d[7])
        : "r"(address + col)
        : "memory");
  }
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
}

// ---- Tensor cores ----
//
// One thread issues an MMA, which multiplies all of the tile's X by all of its Y, over 32 bytes of K.

constexpr int kMmaBytes = 32;
constexpr int kStepMmas = kStepBytes / kMmaBytes;
constexpr int kMmaK = kStepK / kStepMmas;
constexpr int kLastStepMmas = ceil_div(kK - (kSteps - 1) * kStepK, kMmaK);  // the rest would multiply only padding

// The fields that every instruction descriptor has: the operands' types, and the shape.
constexpr uint32_t kTypeX = 1;  // bf16
constexpr uint32_t kTypeY = 1;  // bf16
constexpr uint32_t kShape = (kTileCols / 8) << 17 | (kMmaCtas * kTileRows / 16) << 24;
constexpr uint32_t kInstruction = kTypeX << 7 | kTypeY << 10 | kShape;

// Fields of a shared-memory descriptor count in units of 16 bytes.
constexpr uint64_t kDescriptorVersion = uint64_t{1} << 46;

// Describes rows of 128 swizzled bytes, as TMA wrote them.
__device__ __forceinline__ uint64_t describe(const void* rows) {
  constexpr uint64_t kSwizzle128 = uint64_t{2} << 61;
  constexpr uint64_t kEightRowStride = uint64_t{8 * kStepBytes / 16} << 32;
  return kSwizzle128 | kDescriptorVersion | kEightRowStride | (shared_address(rows) & 0x3FFFF) / 16;
}

// Arrives on `barrier` once all that this thread has issued so far is done.
__device__ __forceinline__ void commit(Barrier& barrier) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
               ::"r"(shared_address(&barrier))
               : "memory");
}

// d = x * y^T, plus d if `accumulate`. It runs asynchronously.
__device__ __forceinline__ void mma(uint32_t d, uint64_t x, uint64_t y, bool accumulate) {
  constexpr uint32_t kTypeD = 1;  // f32
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, p; }"
      ::"r"(d), "l"(x), "l"(y), "r"(kInstruction | kTypeD << 4), "r"(static_cast<uint32_t>(accumulate))
      : "memory");
}

// ---- Tile order ----

struct Tile {
  int row, col;  // of its first element in D

  __device__ Tile moved(int down, int across) const { return {row + down, col + across}; }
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
    return {(row * kPatchRows + place / kPatchCols) * kTileRows, (col * kPatchCols + place % kPatchCols) * kTileCols};
  }
};

// ---- Output ----

__device__ __forceinline__ Output to_output(Accumulator value) {
  Output bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(static_cast<float>(value)));
  return bits;
}

// D in global memory, for threads that store their own elements.
struct StridedOutput {
  Output* data;
  int64_t col_stride;
  static constexpr int64_t row_stride = 1;

  __device__ int64_t offset(int row, int col) const { return row * row_stride + col * col_stride; }
};

// What the kernel is told of one call.
struct Arguments {
  CUtensorMap x;
  CUtensorMap y;
  CUtensorMap x_edge;
  CUtensorMap y_edge;
  StridedOutput output;
  Schedule schedule;
};

// Where in a strip register i of a lane lies.
__device__ __forceinline__ int row_of(int i, int lane) { return lane / 4 + 8 * (i / 2 % 2); }
__device__ __forceinline__ int col_of(int i, int lane) { return 8 * (i / 4) + 2 * (lane % 4) + i % 2; }

__device__ __forceinline__ void store_directly(const Strip& d, const Arguments& arguments, const Tile& strip,
                                               int lane) {
  const StridedOutput& out = arguments.output;
  const int row = strip.row + row_of(0, lane), col = strip.col + col_of(0, lane);
  const int rows_left = arguments.schedule.rows - row, cols_left = arguments.schedule.cols - col;
  Output* const origin = out.data + out.offset(row, col);
  constexpr int kRun = 4;
#pragma unroll
  for (int first = 0; first < kStripRegisters; first += kRun) {
    const Accumulator* const values = &d[first];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int down = row_of(first + i, 0), across = col_of(first + i, 0);
      Output* const place = origin + out.offset(down, across);
      if (down < rows_left && across < cols_left) *place = to_output(values[i]);
    }
  }
}

// ---- Shared memory ----

// The swizzle repeats every 1024 bytes, so each operand starts on that boundary.
struct alignas(1024) Stage {
  uint8_t x[kTileRows][kStepBytes];
  uint8_t y[kTileCols / kMmaCtas][kStepBytes];
};

struct Shared {
  Stage stages[kStages];
  Barrier stage_full[kStages];
  Barrier stage_empty[kStages];
  Barrier accumulator_full[kAccumulators];
  Barrier partials_arrived[kTileRows / kStripRows];
  uint32_t tensor_memory;  // its address
};
static_assert(sizeof(Shared) <= 227 * 1024, "more shared memory than a CTA can have");
static_assert(sizeof(Shared) > 227 * 1024 / 2, "two CTAs would fit on an SM, and compete for its tensor memory");

// This CTA's share of the work. Ranks run down the columns of a patch.
struct Work {
  int rank = blockIdx.x % kClusterSize;
  int row = rank % kPatchRows;  // of our tile in each patch
  int col = rank / kPatchRows % kPatchCols;
  int place = row * kPatchCols + col;
  int first_patch = blockIdx.x / kClusterSize;
  int patch_stride = gridDim.x / kClusterSize;
  int split = rank / kPatchTiles;
  int first_step = kSteps * split / kSplitK;
  int end_step = kSteps * (split + 1) / kSplitK;
};

// ---- Loader ----

// Each CTA loads one slice of an operand that several share, and TMA delivers it to them all.
constexpr int kBoxRowsX = kTileRows / kPatchCols;
constexpr int kBoxRowsY = kTileCols / kPatchRows;
constexpr int kBoxCols = kStepK;
constexpr int kBitsX = 16, kBitsY = 16;

// TMA can fill the rows beyond a matrix with zeros, but on Hopper that is slower than loading real ones. So a second
// map has a box that is cut to the operand's last rows. The rest of its place in the stage keeps whatever it held,
// which reaches only elements of D that are never stored.
//
// A box that lies wholly outside is still loaded, by that map. If it were skipped, the multipliers that it feeds
// would not wait for this loader, and could run a lap ahead of it.
template <int kBoxRows>
struct Boxes {
  int rows;  // of the operand

  __host__ __device__ int edge_rows() const { return (rows - 1) % kBoxRows + 1; }
  __device__ bool is_whole(int first_row) const { return first_row + kBoxRows <= rows; }

  // The rows in `count` boxes that follow each other.
  __device__ int rows_loaded(int first_row, int count) const {
    const int whole = min(max(rows - first_row, 0) / kBoxRows, count);
    return whole * kBoxRows + (count - whole) * edge_rows();
  }
};

template <int kBoxRows>
cudaError_t encode_operand(CUtensorMap* whole, CUtensorMap* edge, CUtensorMapDataType type, Matrix matrix) {
  const Boxes<kBoxRows> boxes = {static_cast<int>(matrix.rows)};
  RETURN_IF_FAILED(encode_tensor_map(whole, type, matrix, kBoxRows, kBoxCols, kStepBytes));
  return encode_tensor_map(edge, type, matrix, boxes.edge_rows(), kBoxCols, kStepBytes);
}

cudaError_t encode_inputs(Arguments* arguments, Matrix x, Matrix y) {
  constexpr CUtensorMapDataType kMapX = CU_TENSOR_MAP_DATA_TYPE_UINT16;
  RETURN_IF_FAILED(encode_operand<kBoxRowsX>(&arguments->x, &arguments->x_edge, kMapX, x));
  constexpr CUtensorMapDataType kMapY = CU_TENSOR_MAP_DATA_TYPE_UINT16;
  RETURN_IF_FAILED(encode_operand<kBoxRowsY>(&arguments->y, &arguments->y_edge, kMapY, y));
  return cudaSuccess;
}

__device__ __forceinline__ void load_tile(const Arguments& arguments, const Work& work, Shared& shared, Tile tile,
                                          Ring<kStages>& ring) {
  const int x_slice = work.col * kBoxRowsX;
  const int y_slice = work.row * kBoxRowsY;
  const Boxes<kBoxRowsX> x_boxes = {arguments.schedule.rows};
  const int x_row = tile.row + x_slice;
  const CUtensorMap& x = x_boxes.is_whole(x_row) ? arguments.x : arguments.x_edge;
  const Boxes<kBoxRowsY> y_boxes = {arguments.schedule.cols};
  const int y_row = tile.col + y_slice;
  const CUtensorMap& y = y_boxes.is_whole(y_row) ? arguments.y : arguments.y_edge;

  // All that a step's MMAs wait for, whichever CTA loads it.
  const int x_bytes = x_boxes.rows_loaded(tile.row, kMmaCtas * kPatchCols) * (kStepK * kBitsX / 8);
  const int y_bytes = y_boxes.rows_loaded(tile.col, kPatchRows) * (kStepK * kBitsY / 8);
  const int bytes = x_bytes + y_bytes;

  for (int step = work.first_step; step < work.end_step; ++step, ring.advance()) {
    Stage& stage = shared.stages[ring.slot];
    Barrier& full = shared.stage_full[ring.slot];
    shared.stage_empty[ring.slot].wait(ring.parity ^ 1);  // the previous lap's; the first lap passes at once
    full.arrive_expecting(bytes);
    tma_stream(stage.x[x_slice], x, x_row, step * kBoxCols, full);
    tma_load(stage.y[y_slice], y, y_row, step * kBoxCols, full);
  }
}

__device__ __forceinline__ void load_tiles(const Arguments& arguments, const Work& work, Shared& shared) {
  Ring<kStages> ring;
  for (int patch = work.first_patch; patch < arguments.schedule.patches(); patch += work.patch_stride) {
    load_tile(arguments, work, shared, arguments.schedule.tile(patch, work.place), ring);
  }
  // Shared memory must outlive the arrivals that are still on their way to it.
  for (int i = 0; i < kStages; ++i, ring.advance()) shared.stage_empty[ring.slot].wait(ring.parity ^ 1);
}

// ---- Multiplier ----

__device__ __forceinline__ void multiply_tiles(const Arguments& arguments, const Work& work, Shared& shared) {
  const uint32_t tensor_memory = shared.tensor_memory;
  Ring<kStages> ring;
  Ring<kAccumulators> accumulator;

  // Sums a range of steps into the next accumulator, and hands it to the storers.
  const auto multiply_steps = [&](int first_step, int end_step) {
    const uint32_t d = tensor_memory + accumulator.slot * kAccumulatorCols;
    for (int step = first_step; step < end_step; ++step, ring.advance()) {
      shared.stage_full[ring.slot].wait(ring.parity);
      tensor_fence_after_sync();
      const uint64_t x = describe(shared.stages[ring.slot].x);
      const uint64_t y = describe(shared.stages[ring.slot].y);
#pragma unroll
      for (int i = 0; i < kStepMmas; ++i) {
        if (step == kSteps - 1 && i >= kLastStepMmas) break;
        const bool accumulate = step > first_step || i > 0;
        mma(d, x + i * kMmaBytes / 16, y + i * kMmaBytes / 16, accumulate);
      }
      commit(shared.stage_empty[ring.slot]);
    }
    commit(shared.accumulator_full[accumulator.slot]);
    accumulator.advance();
  };

  for (int patch = work.first_patch; patch < arguments.schedule.patches(); patch += work.patch_stride) {
    multiply_steps(work.first_step, work.end_step);
  }
}

// ---- Storers ----
//
// Warp w can reach only lanes 32*(w%4) to 32*(w%4) + 31 of tensor memory. A quarter of the tile's rows lies at the
// start of those lanes. Its strips are shared out among the warps that can reach them.

constexpr int kQuarterStrips = kTileRows / 4 / kStripRows;
constexpr int kWarpStrips = kTileRows / kStripRows / kStorers;

__device__ __forceinline__ int first_strip(int warp) { return warp % 4 * kQuarterStrips + warp / 4 * kWarpStrips; }

__device__ __forceinline__ uint32_t strip_address(uint32_t accumulator, int strip) {
  return accumulator + ((strip / kQuarterStrips * 32 + strip % kQuarterStrips * kStripRows) << 16);
}

// Writes four words to a CTA of the cluster, and credits their bytes to a barrier there. As with TMA's multicast, a
// plain wait on that barrier shows them: they lie in the waiter's own shared memory.
__device__ __forceinline__ void send_to_cta(uint32_t to, const float* words, uint32_t arrived) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(to), "r"(arrived), "f"(words[0]), "f"(words[1]), "f"(words[2]), "f"(words[3])
               : "memory");
}

// The K ranges of a tile are added up through the cluster's shared memory, in a fixed order. Strip i is summed by
// the CTA that has range i % kSplitK. A cluster has only one patch, so the stages are free to hold the partial sums.
struct alignas(16) Quad {
  Accumulator values[4];
};

constexpr int kStripQuads = kStripRegisters / 4;
using Partials = Quad[kSplitK][kStripQuads][32];
static_assert(ceil_div(kTileRows / kStripRows, kSplitK) * sizeof(Partials) <= sizeof(Shared::stages), "too few stages");

__device__ __forceinline__ Partials& partials_of(Shared& shared, int strip) {
  return reinterpret_cast<Partials*>(shared.stages)[strip / kSplitK];
}

__device__ __forceinline__ void send_partial(const Strip& d, const Work& work, Shared& shared, int strip, int lane) {
  const int summing_rank = strip % kSplitK * kPatchTiles + work.rank % kPatchTiles;
  const uint32_t to = address_in_cta(&partials_of(shared, strip)[work.split][0][lane], summing_rank);
  const uint32_t arrived = address_in_cta(&shared.partials_arrived[strip], summing_rank);
#pragma unroll
  for (int quad = 0; quad < kStripQuads; ++quad) {
    send_to_cta(to + quad * uint32_t{sizeof(Quad[32])}, &d[4 * quad], arrived);
  }
}

__device__ __forceinline__ void sum_partials(Strip& d, Shared& shared, int strip, int lane) {
  if (lane == 0) shared.partials_arrived[strip].arrive_expecting(sizeof(Partials));
  wait_for_cluster(shared.partials_arrived[strip], 0);
  const Partials& partials = partials_of(shared, strip);
#pragma unroll
  for (Accumulator& sum : d) sum = 0;
#pragma unroll 1  // unrolled, the loads of a wide strip would take more registers than there are
  for (int split = 0; split < kSplitK; ++split) {
#pragma unroll
    for (int quad = 0; quad < kStripQuads; ++quad) {
      const Quad partial = partials[split][quad][lane];
#pragma unroll
      for (int i = 0; i < 4; ++i) d[4 * quad + i] += partial.values[i];
    }
  }
}

__device__ __forceinline__ void store_tiles(const Arguments& arguments, const Work& work, Shared& shared, int warp) {
  const int lane = threadIdx.x % 32;
  const int end_strip = first_strip(warp) + kWarpStrips;
  const auto store = [&](const Strip& d, Tile tile, int strip) {
    const Tile place = tile.moved(strip * kStripRows, 0);
    if (place.row < arguments.schedule.rows) store_directly(d, arguments, place, lane);
  };

  Strip d;
  const Tile tile = arguments.schedule.tile(work.first_patch, work.place);
  shared.accumulator_full[0].wait(0);
  tensor_fence_after_sync();
  __syncwarp();
  cluster_sync();  // the tensor cores of every CTA have finished reading their stages
#pragma unroll 1
  for (int strip = first_strip(warp); strip < end_strip; ++strip) {
    load_strip(d, strip_address(shared.tensor_memory, strip));
    send_partial(d, work, shared, strip, lane);
  }
#pragma unroll 1
  for (int strip = first_strip(warp); strip < end_strip; ++strip) {
    if (strip % kSplitK != work.split) continue;
    sum_partials(d, shared, strip, lane);
    store(d, tile, strip);
  }
}

// ---- Kernel ----

__device__ __forceinline__ void init_barriers(Shared& shared) {
  // We feed the multipliers in our column of the patch and those in our row. Our own is in both.
  constexpr int kMultipliersFed = kPatchRows / kMmaCtas + kPatchCols - 1;
  for (Barrier& full : shared.stage_full) full.init(1);
  for (Barrier& empty : shared.stage_empty) empty.init(kMultipliersFed);
  for (Barrier& full : shared.accumulator_full) full.init(1);
  for (Barrier& arrived : shared.partials_arrived) arrived.init(1);
  publish_barriers();
}

__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const Work work;
  const int warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);  // the shuffle shows the compiler that it is uniform

  if (warp == kLoader && elect_one()) {
    prefetch_tensor_map(arguments.x);
    prefetch_tensor_map(arguments.y);
    prefetch_tensor_map(arguments.x_edge);
    prefetch_tensor_map(arguments.y_edge);
  }
  if (warp == 0 && elect_one()) init_barriers(shared);
  __syncwarp();
  cluster_sync();  // every CTA has started, and its barriers are ready
  if (warp == kMultiplier) allocate_tensor_memory(shared.tensor_memory);
  tensor_fence_before_sync();
  __syncthreads();
  tensor_fence_after_sync();
  wait_for_previous_kernel();

  if (warp == kLoader) {
    if (elect_one()) load_tiles(arguments, work, shared);
  } else if (warp == kMultiplier) {
    if (work.rank % kMmaCtas == 0 && elect_one()) multiply_tiles(arguments, work, shared);
  } else {
    store_tiles(arguments, work, shared, warp);
  }

  __syncwarp();
  if (warp >= kStorers) cluster_sync();  // the one in store_tiles
  tensor_fence_before_sync();
  cluster_sync();
  tensor_fence_after_sync();
  if (warp == kMultiplier) free_tensor_memory(shared.tensor_memory);
}

// ---- Launch ----

// Opts a kernel in to large shared memory, which also gives a new thread the context that the driver needs. That is
// slow beside a launch, so a thread does it only when it finds itself in another context.
template <auto kKernel, int kBytes>
cudaError_t allow_shared_memory() {
  static const auto context_id = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuCtxGetId", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuCtxGetId)>(function);
  }();
  thread_local unsigned long long allowed_in = ~0ull;
  unsigned long long id;
  const bool has_context = context_id != nullptr && context_id(nullptr, &id) == CUDA_SUCCESS;
  if (has_context && id == allowed_in) return cudaSuccess;
  RETURN_IF_FAILED(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes));
  if (has_context) allowed_in = id;
  return cudaSuccess;
}

cudaError_t launch(const void* a, const void* b, void* out, int64_t m, int64_t a_row_stride, int64_t b_row_stride,
                   int64_t out_row_stride, cudaStream_t stream) {
  if (m < 0 || m > kLargestM) return cudaErrorInvalidValue;
  if (m == 0) return cudaSuccess;
  RETURN_IF_FAILED((allow_shared_memory<gemm_kernel, sizeof(Shared)>()));

  const Matrix a_matrix = {a, m, kK, a_row_stride * 2};
  const Matrix b_matrix = {b, kN, kK, b_row_stride * 2};

  Arguments arguments;
  arguments.schedule = {kN, static_cast<int>(m)};
  arguments.output = {static_cast<Output*>(out), out_row_stride};
  RETURN_IF_FAILED(encode_inputs(&arguments, b_matrix, a_matrix));

  const int patches = arguments.schedule.patches();
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {kClusterSize, 1, 1};
  cudaLaunchConfig_t config = {patches * kClusterSize, kThreads, sizeof(Shared), stream, attributes, 2};
  return cudaLaunchKernelEx(&config, gemm_kernel, arguments);
}

// CUDA keeps an error until it is asked for, and the next to ask would take ours for their own.
cudaError_t cleared(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
  return status;
}

}  // namespace

#undef asm
#pragma pop_macro("__cluster_dims__")
#pragma pop_macro("__launch_bounds__")

#pragma GCC visibility push(default)

extern "C" int mm_bf16_16_4096_14336_general(const void* a, const void* b, void* out, int64_t m, int64_t a_row_stride,
                                             int64_t b_row_stride, int64_t out_row_stride, cudaStream_t stream) {
  return cleared(launch(a, b, out, m, a_row_stride, b_row_stride, out_row_stride, stream));
}

extern "C" int mm_bf16_16_4096_14336(const void* a, const void* b, void* out, cudaStream_t stream) {
  constexpr int64_t m = 16;
  constexpr int64_t a_row_stride = 14336;
  constexpr int64_t b_row_stride = 14336;
  constexpr int64_t out_row_stride = 4096;
  return cleared(launch(a, b, out, m, a_row_stride, b_row_stride, out_row_stride, stream));
}

#pragma GCC visibility pop

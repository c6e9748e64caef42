// C[M, 4096] = A[M, 4096] * B[4096, 4096]^T, e4m3 in, f32 out, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_e4m3.cu -o libsm90_e4m3.so
//
// opengemm: version=1 op=gemm entry=mm_e4m3_4096_4096_4096 pair=0x53d5fa32 checksum=09999e11
// problem: arch=sm_90a dtype=e4m3 out=f32 m=4096 n=4096 k=4096
// call: m=4096 a_row_stride=4096 b_row_stride=4096 out_row_stride=4096
// config: block_m=128 block_n=176 stages=5 cluster_m=2

#include "sm90_e4m3.cuh"
#if defined(OPENGEMM_PAIR) && OPENGEMM_PAIR != 0x53d5fa32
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

namespace {

// Warpgroup 0 is the loader: one of its threads fills a ring of stages by TMA, each with one step of K.
// The other warpgroups multiply, each an equal share of the tile's rows, and then store their shares.
//
//   barrier              arrivals                                  waited on by
//   stage_full[s]        the loader, plus TMA's bytes              multipliers
//   stage_empty[s]       each warp that reads it, in the patch     the loader

// ---- Shape ----
//
// The tensor cores compute D = X * Y^T, one tile at a time.
// Here X is A and Y is B, so D is C.

constexpr int kN = 4096;
constexpr int kK = 4096;
constexpr int kLargestM = 1 << 30;  // keeps every coordinate within an int

using Accumulator = float;
using Output = float;

constexpr int kTileRows = 128;
constexpr int kTileCols = 176;
constexpr int kStripRows = 16;  // a warp holds sums in strips of this many rows

// A cluster of CTAs computes a patch of adjacent tiles, and loads what they share only once.
constexpr int kPatchRows = 2;  // in tiles
constexpr int kPatchCols = 1;
constexpr int kPatchTiles = kPatchRows * kPatchCols;
constexpr int kClusterSize = kPatchTiles;
constexpr int kBandPatches = 8;  // see Schedule

constexpr int kStepBytes = 128;  // of each row, per stage: the width of TMA's widest swizzle
constexpr int kInputBytes = 1;
constexpr int kStepK = kStepBytes / kInputBytes;
constexpr int kSteps = (kK + kStepK - 1) / kStepK;
constexpr int kStages = 5;

constexpr int kMultipliers = 2;
constexpr int kLoaderWarps = 4;
constexpr int kThreads = 32 * kLoaderWarps + 128 * kMultipliers;
constexpr int kTileWarps = 4 * kMultipliers;  // warps that work on one tile
constexpr int kSlabRows = 64;
constexpr int kSlabs = kTileRows / (kStripRows * kTileWarps);  // per warpgroup
static_assert(kSlabs * kStripRows * kTileWarps == kTileRows, "a warpgroup takes whole slabs");
constexpr int kStripRegisters = kStripRows * kTileCols / 32;  // a warp has one strip of each
using Strip = Accumulator[kStripRegisters];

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

__device__ __forceinline__ void arrive_in_cta(Barrier& barrier, uint32_t rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_cta(&barrier, rank)) : "memory");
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

// Reads the box once and delivers it to each CTA whose rank's bit is set, crediting that CTA's own barrier.
__device__ __forceinline__ void tma_multicast(void* to, const CUtensorMap& map, int row, int col,
                                              Barrier& arrived, uint16_t ranks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%4, %5}], [%2], %3;"
      ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&arrived)), "h"(ranks), "r"(col), "r"(row)
      : "memory");
}

__device__ __forceinline__ void tma_store(const CUtensorMap& map, int row, int col, const void* from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
               ::"l"(&map), "r"(shared_address(from)), "r"(col), "r"(row)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Returns when all but this thread's latest kPending stores have finished reading shared memory.
template <int kPending>
__device__ __forceinline__ void wait_for_tma_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Each thread that wrote shared memory runs this before TMA may read what it wrote.
__device__ __forceinline__ void publish_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct Matrix {
  const void* data;
  int64_t rows, cols;
  int64_t row_bytes;  // from one row to the next
};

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
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

// ---- Tensor cores ----
//
// One wgmma, issued by a whole warpgroup, multiplies a slab of 64 rows of X by all of the tile's Y, over 32 bytes
// of K. Each of its four warps gets one strip of the sums.

constexpr int kMmaBytes = 32;

// Describes rows of 128 swizzled bytes, as TMA wrote them. Fields count in units of 16 bytes.
__device__ __forceinline__ uint64_t describe(const void* rows) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRowStride = uint64_t{8 * kStepBytes / 16} << 32;
  return kSwizzle128 | kEightRowStride | (shared_address(rows) & 0x3FFFF) / 16;
}

// d = x * y^T, plus d if `accumulate`. It runs asynchronously.
__device__ __forceinline__ void mma(Strip& d, uint64_t x, uint64_t y, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %90, 0;"
      "wgmma.mma_async.sync.aligned.m64n176k32.f32.e4m3.e4m3 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
      "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
      "%80, %81, %82, %83, %84, %85, %86, %87"
      "}, %88, %89, p, 1, 1; }"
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

__device__ __forceinline__ void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns when all but the latest kPending committed groups have finished.
template <int kPending>
__device__ __forceinline__ void wait_for_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that wgmma is asynchronous. This keeps it from moving a read of `d` above a wait.
__device__ __forceinline__ void pin(Strip& d) {
#pragma unroll
  for (Accumulator& value : d) asm volatile("" : "+f"(value)::"memory");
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

__device__ __forceinline__ void write_pair(void* place, Accumulator first, Accumulator second) {
  *static_cast<float2*>(place) = {static_cast<Output>(first), static_cast<Output>(second)};
}

// Each warp sends its rows out in pieces, through a ring of buffers of its own. So warps never wait for each other,
// and the last pieces of a tile are still on their way while the next tile is multiplied.
constexpr int kPieceBytes = 64;  // per row
constexpr int kPieceCols = kPieceBytes / sizeof(Output);
constexpr int kPieceBuffers = 4;  // as many as fit beside the stages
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

  __device__ void send(int lane, const CUtensorMap& map, int row, int col) {
    publish_to_tma();
    __syncwarp();
    if (lane == 0) tma_store(map, row, col, &buffers[ring.slot]);
    ring.advance();
  }

  // Shared memory must outlive the stores that read it.
  __device__ void finish(int lane) {
    if (lane == 0) wait_for_tma_stores<0>();
  }
};

// What the kernel is told of one call.
struct Arguments {
  CUtensorMap x;
  CUtensorMap y;
  CUtensorMap x_edge;
  CUtensorMap y_edge;
  CUtensorMap d;
  Schedule schedule;
};

// Where in a strip register i of a lane lies.
__device__ __forceinline__ int row_of(int i, int lane) { return lane / 4 + 8 * (i / 2 % 2); }
__device__ __forceinline__ int col_of(int i, int lane) { return 8 * (i / 4) + 2 * (lane % 4) + i % 2; }

__device__ __forceinline__ void store_by_tma(const Strip& d, const Arguments& arguments, PieceWriter& writer,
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
    writer.send(lane, arguments.d, strip.row, strip.col + 2 * first);
  }
}

// ---- Shared memory ----

// The swizzle repeats every 1024 bytes, so each operand starts on that boundary.
struct alignas(1024) Stage {
  uint8_t x[kTileRows][kStepBytes];
  uint8_t y[kTileCols][kStepBytes];
};

struct Shared {
  Stage stages[kStages];
  Piece pieces[4 * kMultipliers][kPieceBuffers];
  Barrier stage_full[kStages];
  Barrier stage_empty[kStages];
};
static_assert(sizeof(Shared) <= 227 * 1024, "more shared memory than a CTA can have");

// This CTA's share of the work.
struct Work {
  int rank = blockIdx.x % kClusterSize;
  int place = rank % kPatchTiles;  // which tile of each patch
  int first_patch = blockIdx.x / kClusterSize;
  int patch_stride = gridDim.x / kClusterSize;
  static constexpr int first_step = 0, end_step = kSteps;
};

// ---- Loader ----

// Each CTA loads one slice of an operand that several share, and TMA delivers it to them all.
constexpr int kBoxRowsX = kTileRows / kPatchCols;
constexpr int kBoxRowsY = kTileCols / kPatchRows;

// TMA can fill the rows beyond a matrix with zeros, but that is slower than loading real ones. So the box that would
// cross the last row has a map of its own, cut to fit. The rest of its stage keeps whatever it held, which reaches
// only elements of D that are never stored.
cudaError_t encode_operand(CUtensorMap* whole, CUtensorMap* edge, CUtensorMapDataType type, Matrix matrix, int box_rows,
                           int box_cols) {
  RETURN_IF_FAILED(encode_tensor_map(whole, type, matrix, box_rows, box_cols, kStepBytes));
  const int edge_rows = matrix.rows % box_rows;
  return edge_rows == 0 ? cudaSuccess : encode_tensor_map(edge, type, matrix, edge_rows, box_cols, kStepBytes);
}

cudaError_t encode_inputs(Arguments* arguments, Matrix x, Matrix y) {
  constexpr CUtensorMapDataType kType = CU_TENSOR_MAP_DATA_TYPE_UINT8;
  RETURN_IF_FAILED(encode_operand(&arguments->x, &arguments->x_edge, kType, x, kBoxRowsX, kStepK));
  RETURN_IF_FAILED(encode_operand(&arguments->y, &arguments->y_edge, kType, y, kBoxRowsY, kStepK));
  return cudaSuccess;
}

__device__ __forceinline__ void load_tiles(const Arguments& arguments, const Work& work, Shared& shared) {
  const Schedule& d = arguments.schedule;
  const int x_slice = work.place % kPatchCols * kBoxRowsX;
  const int y_slice = work.place / kPatchCols * kBoxRowsY;
  constexpr int kFirstColumn = ((1 << kPatchTiles) - 1) / ((1 << kPatchCols) - 1);  // every kPatchCols-th bit
  const uint16_t same_col = kFirstColumn << (work.rank - work.place / kPatchCols * kPatchCols);
  Ring<kStages> ring;
  for (int patch = work.first_patch; patch < d.patches(); patch += work.patch_stride) {
    const Tile tile = d.tile(patch, work.place);
    const int x_row = tile.row + x_slice;
    const CUtensorMap& x_map = x_row + kBoxRowsX <= d.rows ? arguments.x : arguments.x_edge;
    const int x_rows = max(0, min(d.rows - tile.row, kTileRows));
    const int y_row = tile.col + y_slice;
    const CUtensorMap& y_map = y_row + kBoxRowsY <= d.cols ? arguments.y : arguments.y_edge;
    const int y_rows = max(0, min(d.cols - tile.col, kTileCols));

    for (int step = work.first_step; step < work.end_step; ++step, ring.advance()) {
      Stage& stage = shared.stages[ring.slot];
      Barrier& full = shared.stage_full[ring.slot];
      shared.stage_empty[ring.slot].wait(ring.parity ^ 1);  // the previous lap's; the first lap passes at once
      full.arrive_expecting((x_rows + y_rows) * kStepBytes);
      if (x_row < d.rows) tma_load(stage.x[x_slice], x_map, x_row, step * kStepK, full);
      if (y_row < d.cols) tma_multicast(stage.y[y_slice], y_map, y_row, step * kStepK, full, same_col);
    }
  }
  // Other CTAs arrive on our barriers, so we may not exit until the last of them has.
  for (int i = 0; i < kStages; ++i, ring.advance()) shared.stage_empty[ring.slot].wait(ring.parity ^ 1);
}

// ---- Multipliers ----

// Tells each loader that writes to this stage that this warp has finished with it.
__device__ __forceinline__ void release_stage(Barrier& empty, const Work& work, int lane) {
  if (lane < kPatchTiles) arrive_in_cta(empty, work.rank - work.place + lane);
}

__device__ __forceinline__ void multiply_step(Strip& d, uint64_t x, uint64_t y, bool accumulate) {
#pragma unroll
  for (int byte = 0; byte < kStepBytes; byte += kMmaBytes) {
    mma(d, x + byte / 16, y + byte / 16, accumulate || byte > 0);
  }
}

// `warp` counts from the first multiplier warp.
__device__ __forceinline__ void multiply_tiles(const Arguments& arguments, const Work& work, Shared& shared, int warp) {
  const int lane = threadIdx.x % 32;
  const int patches = arguments.schedule.patches();
  PieceWriter writer = {shared.pieces[warp]};
  Ring<kStages> ring;
  Strip d[kSlabs] = {};
  const int first_row = warp / 4 * kSlabs * kSlabRows;

  for (int patch = work.first_patch; patch < patches; patch += work.patch_stride) {
    const Tile tile = arguments.schedule.tile(patch, work.place);

    // The tensor cores keep only about 14 bits of an fp8 sum, so each step's sum is added to f32 registers.
    Strip step_sum = {};
#pragma unroll
    for (int i = 0; i < kSlabs * kStripRegisters; ++i) d[i / kStripRegisters][i % kStripRegisters] = 0;
    shared.stage_full[ring.slot].wait(ring.parity);
    uint64_t x = describe(shared.stages[ring.slot].x[first_row]), y = describe(shared.stages[ring.slot].y);
    for (int step = work.first_step; step < work.end_step; ++step) {
      const uint32_t slot = ring.slot;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        pin(step_sum);
        begin_mmas();
        multiply_step(step_sum, x + slab * kSlabRows * kStepBytes / 16, y, false);
        commit_mmas();
        if (slab == kSlabs - 1) {
          // The tensor cores idle between this warpgroup's wait and its next MMA, so all else is done before.
          ring.advance();
          x = describe(shared.stages[ring.slot].x[first_row]);
          y = describe(shared.stages[ring.slot].y);
          asm volatile("" : "+l"(x), "+l"(y));  // or the compiler would put them off
          if (step + 1 < work.end_step) shared.stage_full[ring.slot].wait(ring.parity);
        }
        wait_for_mmas<0>();
        pin(step_sum);
        if (slab == kSlabs - 1) release_stage(shared.stage_empty[slot], work, lane);
#pragma unroll
        for (int i = 0; i < kStripRegisters; ++i) d[slab][i] += step_sum[i];
      }
    }

#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Tile strip = tile.moved(first_row + slab * kSlabRows + warp % 4 * kStripRows, 0);
      store_by_tma(d[slab], arguments, writer, strip, lane);
    }
  }
  writer.finish(lane);
}

// ---- Kernel ----

__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const Work work;
  const int warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);  // the shuffle shows the compiler that it is uniform

  if (warp == 0 && elect_one()) {
    prefetch_tensor_map(arguments.x);
    prefetch_tensor_map(arguments.y);
    if (arguments.schedule.rows % kBoxRowsX != 0) prefetch_tensor_map(arguments.x_edge);
    if (arguments.schedule.cols % kBoxRowsY != 0) prefetch_tensor_map(arguments.y_edge);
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

  if (warp < kLoaderWarps) {
    // The loader gives up registers that the accumulators need: 40 + 2 * 232 = 3 * 168, what we were launched with.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 0 && elect_one()) load_tiles(arguments, work, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply_tiles(arguments, work, shared, warp - kLoaderWarps);
  }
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

// How many clusters of this launch the current device runs at once. The query is slow, hence the memo.
template <typename Kernel>
cudaError_t resident_clusters(Kernel kernel, const cudaLaunchConfig_t& launch, int* clusters) {
  constexpr int kRememberedDevices = 64;
  thread_local int remembered[kRememberedDevices];
  int device;
  RETURN_IF_FAILED(cudaGetDevice(&device));
  *clusters = device < kRememberedDevices ? remembered[device] : 0;
  if (*clusters > 0) return cudaSuccess;
  RETURN_IF_FAILED(cudaOccupancyMaxActiveClusters(clusters, kernel, &launch));
  if (device < kRememberedDevices) remembered[device] = *clusters;
  return *clusters > 0 ? cudaSuccess : cudaErrorLaunchOutOfResources;
}

cudaError_t launch(const void* a, const void* b, void* out, int64_t m, int64_t a_row_stride, int64_t b_row_stride,
                   int64_t out_row_stride, cudaStream_t stream) {
  if (m < 0 || m > kLargestM) return cudaErrorInvalidValue;
  if (m == 0) return cudaSuccess;
  RETURN_IF_FAILED((allow_shared_memory<gemm_kernel, sizeof(Shared)>()));

  const Matrix a_matrix = {a, m, kK, a_row_stride};
  const Matrix b_matrix = {b, kN, kK, b_row_stride};

  Arguments arguments;
  arguments.schedule = {static_cast<int>(m), kN};
  RETURN_IF_FAILED(encode_inputs(&arguments, a_matrix, b_matrix));
  constexpr int64_t kOutputBytes = sizeof(Output);
  const Matrix d = {out, m, kN, out_row_stride * kOutputBytes};
  constexpr CUtensorMapDataType kOutputType = CU_TENSOR_MAP_DATA_TYPE_UINT32;
  RETURN_IF_FAILED(encode_tensor_map(&arguments.d, kOutputType, d, kStripRows, kPieceCols, kPieceBytes));

  const int patches = arguments.schedule.patches();
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {kClusterSize, 1, 1};
  cudaLaunchConfig_t config = {patches * kClusterSize, kThreads, sizeof(Shared), stream, attributes, 2};

  // The kernel is persistent. Launch the fewest clusters that need no more rounds than a full device would.
  int resident;
  RETURN_IF_FAILED(resident_clusters(gemm_kernel, config, &resident));
  config.gridDim = ceil_div(patches, ceil_div(patches, resident)) * kClusterSize;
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

extern "C" int mm_e4m3_4096_4096_4096_general(const void* a, const void* b, void* out, int64_t m, int64_t a_row_stride,
                                              int64_t b_row_stride, int64_t out_row_stride, cudaStream_t stream) {
  return cleared(launch(a, b, out, m, a_row_stride, b_row_stride, out_row_stride, stream));
}

extern "C" int mm_e4m3_4096_4096_4096(const void* a, const void* b, void* out, cudaStream_t stream) {
  constexpr int64_t m = 4096;
  constexpr int64_t a_row_stride = 4096;
  constexpr int64_t b_row_stride = 4096;
  constexpr int64_t out_row_stride = 4096;
  return cleared(launch(a, b, out, m, a_row_stride, b_row_stride, out_row_stride, stream));
}

#pragma GCC visibility pop

// C[M, 4096] = epilogue(A[M, 4096] * B[4096, 4096]^T), bf16 in, bf16 out, for sm_80.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_80,code=sm_80 -shared -Xcompiler -fPIC sm80_bias_gelu.cu -o libsm80_bias_gelu.so
//
// opengemm: version=1 op=gemm entry=mm_bf16_4096_4096_4096_bias_gelu pair=0x345ea143 checksum=76696259
// problem: arch=sm_80 dtype=bf16 out=bf16 m=4096 n=4096 k=4096 bias=bf16 activation=gelu
// call: m=4096 a_row_stride=4096 b_row_stride=4096 out_row_stride=4096
// config: block_m=128 block_n=128 stages=2

#include "sm80_bias_gelu.cuh"
#if defined(OPENGEMM_PAIR) && OPENGEMM_PAIR != 0x345ea143
#error "this file and its header were emitted for different kernels; emit the pair again"
#endif

#include <cuda_runtime.h>
#include <stdint.h>

// A build may have targets that lack this file's instructions: even -arch=sm_90a adds a plain sm_90. For those the
// instructions are dropped and the kernels limited to one thread, so the file compiles and CUDA refuses the launch.
#pragma push_macro("__launch_bounds__")
#pragma push_macro("__cluster_dims__")
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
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

// A CTA computes one tile. All its threads fill a ring of stages by cp.async, each with one step of K, and each warp
// multiplies its share of the tile from registers, by mma.sync.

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

constexpr int kStepBytes = 128;  // of each row, per stage: the width of the widest swizzle
constexpr int kStepK = 64;  // the values that they hold
constexpr int kSteps = (kK + kStepK - 1) / kStepK;
constexpr int kStages = 2;
constexpr int kInputBytes = 2;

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

// From Hopper on a kernel may start early, and has to wait here. For this one, the stream has waited already.
__device__ __forceinline__ void wait_for_previous_kernel() {}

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
  static_assert(sizeof(Shared) <= 163 * 1024, "more shared memory than a CTA can have");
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

// A matrix in global memory. There may be a stack of them, and a batch of such stacks.
struct Matrix {
  const void* data;
  int64_t rows, cols;
  int64_t row_bytes;  // from one row to the next
  int64_t count = 1, matrix_bytes = 0;
  int64_t batches = 1, batch_bytes = 0;
};

// ---- cp.async ----
//
// A thread starts to copy a piece of 16 bytes from global to shared memory, and later waits for a group of them.

// Writes zeros if the piece is not `real`.
__device__ __forceinline__ void copy_piece(void* to, const void* from, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(real ? 16 : 0)
               : "memory");
}

// A test in C++ would make the compiler work out each address anew, behind its test.
__device__ __forceinline__ void copy_piece_if(bool wanted, uint32_t to, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }"
               ::"r"(to), "l"(from), "r"(static_cast<uint32_t>(wanted))
               : "memory");
}

// Reads only `size` bytes, and writes the rest as zeros.
__device__ __forceinline__ void copy_piece_if(bool wanted, uint32_t to, const void* from, int size) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %3; }"
               ::"r"(to), "l"(from), "r"(static_cast<uint32_t>(wanted)), "r"(size)
               : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// This thread arrives on the mbarrier at this address when its copies so far have landed.
__device__ __forceinline__ void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Returns when all but this thread's latest kPending groups have landed.
template <int kPending = 0>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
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

constexpr int kWarpRows = 64, kWarpCols = 64;  // a warp's share of the tile
constexpr int kTileWarps = kTileRows / kWarpRows * (kTileCols / kWarpCols);
constexpr int kSplitK = 1;  // warps that have the same share, each taking some parts of every step
constexpr int kThreads = 32 * kTileWarps * kSplitK;

constexpr int kStrips = kWarpRows / kStripRows;
constexpr int kStripRegisters = kStripRows * kWarpCols / 32;
using Strip = Accumulator[kStripRegisters];

// This warp's share of the tile.
struct Share {
  int lane = threadIdx.x % 32;
  int row = threadIdx.x / 32 % (kTileRows / kWarpRows) * kWarpRows;
  int col = threadIdx.x / 32 % kTileWarps / (kTileRows / kWarpRows) * kWarpCols;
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

// D in global memory, for threads that store their own elements.
struct StridedOutput {
  Output* data;
  int64_t row_stride;
  static constexpr int64_t col_stride = 1;

  __device__ int64_t offset(int row, int col) const { return row * row_stride + col * col_stride; }
};

// These spare a kernel the time that cuda_bf16.h and cuda_fp16.h take to compile.
struct Bf16 {
  uint16_t bits;

  Bf16() = default;
  __device__ explicit Bf16(float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const { return __uint_as_float(uint32_t{bits} << 16); }
};

struct F16 {
  uint16_t bits;

  F16() = default;
  __device__ explicit F16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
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
  Matrix x, y;
  StridedOutput output;
  StridedInput<Bf16> bias;
  Schedule schedule;
};

// ---- Epilogue ----
//
// out = gelu(a * b^T + bias)

__device__ __forceinline__ float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));  // fmaxf would turn NaN into 0
  return x;
}

constexpr float kLog2E = 1.44269504f;

__device__ __forceinline__ float two_to_the(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// With t = |x|, x * Phi(x) is relu(x) - t * Phi(-t). The polynomial is log2 Phi(-t), at a third of the cost of erff.
__device__ __forceinline__ float gelu(float x) {
  // Fitted so that the result is within 1e-5, before it is rounded to bf16.
  constexpr float kTerms[] = {-4.5546792e-2f, -0.46530506f, -1.1492692f, -1.0000796f};
  float exponent = 4.129295e-3f;
  const float t = fminf(fabsf(x), 6);
#pragma unroll
  for (const float term : kTerms) exponent = fmaf(exponent, t, term);
  return fmaf(-t, two_to_the(exponent), relu(x));
}

// Called before a tile is summed, so that the epilogue need not wait for DRAM. One warp does that for all, since L2
// takes prefetches of one line in turn: those of every warp on the GPU cost a microsecond.
__device__ __forceinline__ void prefetch_inputs(const Arguments& arguments, const Tile& strip, int lane) {
  const auto prefetch = [](const auto& value) { asm volatile("prefetch.global.L1 [%0];" ::"l"(&value)); };
  const int n = min(strip.col + lane * ceil_div(kTileCols, 32), kN - 1);
  prefetch(arguments.bias.of_result(strip.matrix, 0, n));
}

// Finishes a strip's sums from register `first` on.
// The intrinsics keep the compiler from fusing operations in one config and not in another.
template <int kCount>
__device__ __forceinline__ void finish(float (&values)[kCount], const Strip& sums, int first,
                                       const Arguments& arguments, Tile strip, int lane) {
  // Columns beyond N read those before it. They are moved in whole spans, so that a span needs only one address.
  constexpr int kSpan = (kN | 2 * kStripRegisters) & -(kN | 2 * kStripRegisters);  // the greatest power of two in both
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int span = 2 * (first + i) / kSpan * kSpan;
    const int n = min(strip.col + span, kN - kSpan) + col_of(first + i, lane) - span;
    float value = sums[first + i];
    value = __fadd_rn(value, arguments.bias.of_result(strip.matrix, 0, n));
    values[i] = gelu(value);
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
    for (int i = 0; i < kRun; i += 2) {
      const int down = row_of(first + i, 0), across = col_of(first + i, 0);
      Output* const place = origin + out.offset(down, across);
      if (down < rows_left && across < cols_left) write_pair(place, values[i], values[i + 1]);
    }
  }
}

// ---- Stages ----
//
// The 16-byte pieces of a row are permuted, by XOR with its number, so that a column spreads over all banks.

using Row = uint8_t[kStepBytes];

struct alignas(1024) Stage {
  Row x[kTileRows];
  Row y[kTileCols];
};

// ---- Tensor cores ----

constexpr int kMmaBytes = 32;
constexpr int kStepParts = kStepBytes / kMmaBytes;

// Loads 16 rows by one MMA's K, in four quarters. Each eight lanes say which quarter they name the rows of.
__device__ __forceinline__ void load_rows(uint32_t (&to)[4], const Row* rows, int first_row, int part, int row_half,
                                          int k_half, int lane) {
  load_matrices(to, &rows[first_row + 8 * row_half + lane % 8][16 * ((2 * part + k_half) ^ lane % 8)]);
}

struct Operands {
  uint32_t x[kStrips][4];
  uint32_t y[kWarpCols / 16][4];
};

__device__ __forceinline__ Operands load_operands(const Stage& stage, const Share& share, int part) {
  const int lane = share.lane, odd = lane / 8 % 2, high = lane / 16;
  Operands operands;
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    load_rows(operands.x[strip], stage.x, share.row + 16 * strip, part, odd, high, lane);
  }
#pragma unroll
  for (int pair = 0; pair < kWarpCols / 16; ++pair) {
    load_rows(operands.y[pair], stage.y, share.col + 16 * pair, part, high, odd, lane);
  }
  return operands;
}

__device__ __forceinline__ void multiply(Strip (&d)[kStrips], const Operands& operands) {
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
    for (int i = 0; i < kWarpCols / 8; ++i) {
      const int j = strip % 2 == 0 ? i : kWarpCols / 8 - 1 - i;  // to and fro, so that each MMA reuses an operand
      mma(&d[strip][4 * j], operands.x[strip], &operands.y[j / 2][j % 2 * 2]);
    }
  }
}

struct Shared {
  Stage stages[kStages];
};

// ---- Loading ----

// Where this thread's first piece goes. Its others lie below it.
constexpr int kRowsAtOnce = kThreads / 8;
static_assert(kRowsAtOnce % 8 == 0, "a thread's rows must all be permuted alike");

__device__ __forceinline__ uint32_t first_place(const Row* rows) {
  const int piece = threadIdx.x % 8, line = threadIdx.x / 8;
  return shared_address(rows) + line * kStepBytes + 16 * (piece ^ line % 8);
}

// One thread's part in copying kRows rows of an operand, kStepBytes at a time. Other instructions hold the tensor
// cores up, so all that can be is worked out once.
template <int kRows, int kUnit>
struct RowCopier {
  const uint8_t* source;
  int64_t jump;
  int rows_left;  // those beyond the matrix are not copied, and reach only elements of D that are never stored

  __device__ RowCopier(const Matrix& from, int matrix, int row) {
    const int piece = threadIdx.x % 8, line = threadIdx.x / 8;
    source = static_cast<const uint8_t*>(from.data) + matrix * from.matrix_bytes;
    source += (row + line) * from.row_bytes + 16 * piece;
    jump = kRowsAtOnce * from.row_bytes;
    rows_left = min(static_cast<int>(from.rows) - row, kRows) - line;
  }

  // Makes the copies that fall to `part` of `parts`. After the last, it moves on along the rows.
  __device__ void copy(Row* to, bool wanted, int part, int parts, int bytes_on = kStepBytes) {
    constexpr int kCopies = ceil_div(kRows, kRowsAtOnce);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i * parts / kCopies != part) continue;
      const uint32_t place = first_place(to) + i * kRowsAtOnce * kStepBytes;
      copy_piece_if(wanted && i * kRowsAtOnce < rows_left, place, source);
      // Written plainly, this would become a product, which is dearer.
      asm("add.s64 %0, %0, %1;" : "+l"(source) : "l"(i < kCopies - 1 ? jump : bytes_on - i * jump));
    }
  }
};

struct Loader {
  const Arguments& arguments;
  const Tile& tile;
  RowCopier<kTileRows, kInputBytes> x = {arguments.x, 0, tile.row};
  RowCopier<kTileCols, kInputBytes> y = {arguments.y, 0, tile.col};

  // Takes the steps in order, each in `parts`, so that its copies can be spread among the MMAs. A step makes one group
  // of copies, which is empty beyond the last.
  __device__ void copy_part(Stage& stage, int step, int part, int parts) {
    const bool wanted = step < tile.steps();
    x.copy(stage.x, wanted, part, parts);
    y.copy(stage.y, wanted, part, parts);
    if (part == parts - 1) commit_copies();
  }
};

// Returns when every thread's copies of the oldest step have landed.
__device__ __forceinline__ void wait_for_step() {
  wait_for_copies<kStages - 2>();
  __syncthreads();
}

// ---- Kernel ----

__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Arguments arguments) {
  Shared& shared = shared_memory<Shared>();
  const Tile tile = arguments.schedule.tile(blockIdx.x, 0);
  const Share share;
  Loader loader = {arguments, tile};
  constexpr int kWarpParts = kStepParts, first_part = 0;
  const auto fetch = [&](int slot, int step, int part) {
    return load_operands(shared.stages[slot], share, first_part + part);
  };

#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) loader.copy_part(shared.stages[step], step, 0, 1);
  if (threadIdx.x < 32) prefetch_inputs(arguments, tile, share.lane);
  wait_for_step();

  // The main loop. Each part's operands are fetched from shared memory while the part before it is multiplied.
  Strip d[kStrips] = {};
  Operands operands = fetch(0, 0, 0);
  int slot = 0, free_slot = kStages - 1;
#pragma unroll 1
  for (int step = 0; step < tile.steps(); ++step) {
#pragma unroll
    for (int part = 0; part < kWarpParts; ++part) {
      loader.copy_part(shared.stages[free_slot], step + kStages - 1, part, kWarpParts);
      const bool is_last = part == kWarpParts - 1;
      if (is_last) {
        wait_for_step();  // which also shows that every warp has fetched all of this one
        free_slot = slot;
        slot = slot == kStages - 1 ? 0 : slot + 1;
      }
      const Operands next = is_last ? fetch(slot, step + 1, 0) : fetch(slot, step, part + 1);
      multiply(d, operands);
      operands = next;
    }
  }

#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    store_directly(d[strip], arguments, tile.moved(share.row + strip * kStripRows, share.col), share.lane);
  }
}

// ---- Launch ----

cudaError_t launch(const void* a, const void* b, const void* bias, void* out, int64_t m, int64_t a_row_stride,
                   int64_t b_row_stride, int64_t out_row_stride, cudaStream_t stream) {
  if (m < 0 || m > kLargestSize) return cudaErrorInvalidValue;
  if (m == 0) return cudaSuccess;
  RETURN_IF_FAILED((allow_shared_memory<gemm_kernel, sizeof(Shared)>()));

  Matrix a_matrix = {a, m, kK, a_row_stride * 2};
  Matrix b_matrix = {b, kN, kK, b_row_stride * 2};

  Arguments arguments;
  arguments.schedule = {static_cast<int>(m), kN};

  const int patches = arguments.schedule.patches();
  const Launch grid = {patches, kThreads, stream, sizeof(Shared)};

  arguments.x = a_matrix;
  arguments.y = b_matrix;
  arguments.bias = {static_cast<const Bf16*>(bias), 0, 0, 0};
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

extern "C" int mm_bf16_4096_4096_4096_bias_gelu_general(const void* a, const void* b, const void* bias, void* out,
                                                        int64_t m, int64_t a_row_stride, int64_t b_row_stride,
                                                        int64_t out_row_stride, cudaStream_t stream) {
  return cleared(launch(a, b, bias, out, m, a_row_stride, b_row_stride, out_row_stride, stream));
}

extern "C" int mm_bf16_4096_4096_4096_bias_gelu(const void* a, const void* b, const void* bias, void* out,
                                                cudaStream_t stream) {
  constexpr int64_t m = 4096;
  constexpr int64_t a_row_stride = 4096;
  constexpr int64_t b_row_stride = 4096;
  constexpr int64_t out_row_stride = 4096;
  return cleared(launch(a, b, bias, out, m, a_row_stride, b_row_stride, out_row_stride, stream));
}

#pragma GCC visibility pop

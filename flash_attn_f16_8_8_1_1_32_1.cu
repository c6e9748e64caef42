// flash_attn of f16 values, for sm_80.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_80,code=sm_80 -shared -Xcompiler -fPIC flash_attn_f16_8_8_1_1_32_1.cu -o libflash_attn_f16_8_8_1_1_32_1.so
//
// opengemm: version=1 op=flash_attn entry=flash_attn_f16_8_8_1_1_32_1 pair=0x7402899e checksum=6ae33aab
// problem: arch=sm_80 dtype=f16 queries=16 heads=1 kv_heads=1 head_dim=32 out=f16 vector=8
// call: queries=8 keys=8 batch=1 q_batch_stride=256 q_query_stride=32 q_head_stride=32 k_batch_stride=256 k_key_stride=32 k_kv_head_stride=32 v_batch_stride=256 v_key_stride=32 v_kv_head_stride=32 out_batch_stride=256 out_query_stride=32 out_head_stride=32 softmax_scale=0.17677669529663687
// config: held_rows=128 key_step=16 stages=2 strip_rows=32

#include "flash_attn_f16_8_8_1_1_32_1.cuh"
#if defined(OPENGEMM_PAIR) && OPENGEMM_PAIR != 0x7402899e
#error "this file and its header were emitted for different kernels; emit the pair again"
#endif

#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <float.h>
#include <stdint.h>
#include <string.h>
#include <type_traits>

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

using Value = __half;

// A pointer with a stride for each of its first kAxes dimensions. With all of them indexed, it is a plain pointer.
template <typename T, int kAxes = 1>
struct Strided {
  T* data;
  int64_t strides[kAxes];

  __device__ auto operator[](int64_t index) const {
    if constexpr (kAxes == 1) {
      return data + index * strides[0];
    } else {
      Strided<T, kAxes - 1> inner = {data + index * strides[0], {}};
#pragma unroll
      for (int axis = 1; axis < kAxes; ++axis) inner.strides[axis - 1] = strides[axis];
      return inner;
    }
  }
};

struct Arguments {
  Strided<const Value, 3> q;
  Strided<const Value, 3> k;
  Strided<const Value, 3> v;
  Strided<Value, 3> out;
  int64_t queries;
  int64_t keys;
  int64_t batch;
  float softmax_scale;
};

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

template <typename Kernel, typename... Parameters>
cudaError_t enqueue(Kernel kernel, int64_t blocks, int threads, cudaStream_t stream, Parameters... parameters) {
  return Launch{blocks, threads, stream, 0, false}.run(kernel, parameters...);
}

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

template <auto kKernel, typename Shared, typename... Parameters>
cudaError_t enqueue_with_shared(int64_t blocks, int threads, cudaStream_t stream, Parameters... parameters) {
  RETURN_IF_FAILED((allow_shared_memory<kKernel, sizeof(Shared)>()));
  return Launch{blocks, threads, stream, sizeof(Shared), false}.run(kKernel, parameters...);
}

// A CTA holds a tile of queries and streams keys and values past it. The scores of one step live in registers, where
// they become weights and then the left operand of the product with the values.

// ---- Strips ----
//
// mma.sync, wgmma and tcgen05.ld all leave a warp with strips of 16 rows of sums. Of each 8 x 8 square of a strip, a
// lane has two neighbours in one row.

constexpr int kStripRows = 16;

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }

// Where in a strip register i of a lane lies.
__device__ __forceinline__ int row_of(int i, int lane) { return lane / 4 + 8 * (i / 2 % 2); }
__device__ __forceinline__ int col_of(int i, int lane) { return 8 * (i / 4) + 2 * (lane % 4) + i % 2; }

constexpr int kStrips = 2;  // of a warp
constexpr int kWarpRows = kStripRows * kStrips;
constexpr int kLaneRows = kWarpRows / 8;

__device__ __forceinline__ int lane_row(int r) { return row_of(0, lane()) + 8 * r; }
__device__ __forceinline__ int lane_col() { return col_of(0, lane()); }

template <int kCols>
struct Strips {
  float values[kStrips][kCols / 2];

  // The lane's value in row lane_row(r) and column lane_col() + c.
  __device__ float& at(int r, int c) { return values[r / 2][c / 8 * 4 + r % 2 * 2 + c % 2]; }

  template <typename Body>
  __device__ __forceinline__ void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < kCols / 4; ++i) {
      const int c = i / 2 * 8 + i % 2;
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) body(at(r, c), r, c);
    }
  }
};

__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  uint32_t word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// The left operand of a product, 16 columns at a time. A strip has this very layout, so no value changes lanes.
template <int kCols>
struct Operand {
  uint32_t words[kCols / 16][kStrips][4];
};

template <int kCols>
__device__ __forceinline__ Operand<kCols> rounded(const Strips<kCols>& strip) {
  Operand<kCols> operand;
#pragma unroll
  for (int index = 0; index < kStrips; ++index) {
#pragma unroll
    for (int i = 0; i < kCols / 4; ++i) {
      operand.words[i / 4][index][i % 4] = round_pair(strip.values[index][2 * i], strip.values[index][2 * i + 1]);
    }
  }
  return operand;
}

// Writes factor times the first kWidth values of the strip's row lane_row(r), if it is `wanted`. The whole warp calls.
template <int kWidth, typename T, int kCols>
__device__ __forceinline__ void store_row(T* row, bool wanted, Strips<kCols>& strip, int r, float factor) {
#pragma unroll
  for (int c = 0; c < kWidth; c += 16) {
    const bool has_right = c + 8 < kWidth;
    const float2 left = {factor * strip.at(r, c), factor * strip.at(r, c + 1)};
    const float2 right = {factor * strip.at(r, c + 8), factor * strip.at(r, c + 9)};
    if constexpr (std::is_same_v<T, float>) {
      if (wanted) *reinterpret_cast<float2*>(row + c + lane_col()) = left;
      if (wanted && has_right) *reinterpret_cast<float2*>(row + c + 8 + lane_col()) = right;
    } else {
      // Neighbours swap a pair, so that each store fills whole 32-byte sectors.
      const bool odd = lane() % 2;
      const uint32_t first = round_pair(left.x, left.y), second = round_pair(right.x, right.y);
      const uint32_t other = __shfl_xor_sync(0xffffffff, odd ? first : second, 1);
      const uint2 words = {odd ? other : first, odd ? second : other};
      if (wanted && (has_right || !odd)) *reinterpret_cast<uint2*>(row + c + lane_col() + 6 * odd) = words;
    }
  }
}

constexpr float kLog2E = 1.44269504f;

__device__ __forceinline__ float two_to_the(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// ---- Softmax ----

// Of rows that come a strip at a time, in base 2. Weights are relative to the largest score so far, and what was
// summed before shrinks when that grows.
struct Softmax {
  float peak[kLaneRows], shrink[kLaneRows];
  float total[kLaneRows] = {};  // of this lane's weights

  __device__ Softmax() {
    for (float& value : peak) value = -INFINITY;
  }

  // A score that has no value, before all others. The four lanes of a row each count a quarter of its weight.
  __device__ void start_with_sink(int r, float sink) { peak[r] = sink * kLog2E, total[r] = 0.25f; }

  // Turns scores into weights. `slope` is the scale times log2(e).
  template <int kCols>
  __device__ __forceinline__ void weigh(Strips<kCols>& scores, float slope) {
    float top[kLaneRows] = {};
    scores.for_each([&](float score, int r, int c) { top[r] = c == 0 ? score : fmaxf(top[r], score); });
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      top[r] = fmaxf(top[r], __shfl_xor_sync(0xffffffff, top[r], 1));
      top[r] = fmaxf(top[r], __shfl_xor_sync(0xffffffff, top[r], 2));
      const float new_peak = fmaxf(peak[r], top[r] * slope);
      top[r] = new_peak == -INFINITY ? 0 : new_peak;  // a row that has seen no key must not subtract infinities
      shrink[r] = two_to_the(peak[r] - top[r]);
      total[r] *= shrink[r];
      peak[r] = new_peak;
    }
    scores.for_each([&](float& score, int r, int) { total[r] += score = two_to_the(fmaf(score, slope, -top[r])); });
  }

  template <int kCols>
  __device__ __forceinline__ void rescale(Strips<kCols>& sums) const {
    sums.for_each([&](float& sum, int r, int) { sum *= shrink[r]; });
  }

  // With no key, these are 0 and minus infinity.
  struct Result {
    float normaliser, log2_sum;
  };

  // The whole warp calls it.
  __device__ __forceinline__ Result result(int r) const {
    float sum = total[r] + __shfl_xor_sync(0xffffffff, total[r], 1);
    sum += __shfl_xor_sync(0xffffffff, sum, 2);
    // The largest weight is 2^(the rounding error of the peak). From peaks of 2^28 on, f16 may be unable to hold it.
    if (peak[r] > -INFINITY && !(0x1p-8f <= sum && sum <= 0x1p100f)) sum = NAN;
    return {sum == 0 ? 0 : __fdividef(1, sum), peak[r] + __log2f(sum)};
  }
};

// ---- Sequences ----

constexpr int kHeads = 1, kKvHeads = 1, kHeadDim = 32;
constexpr int kGroup = kHeads / kKvHeads;

struct Span {
  int first, end;
};

template <typename T>
__host__ __device__ const Strided<T, 3>& batched(const Strided<T, 3>& tensor) { return tensor; }

struct Sequence {
  int number, query_batch, key_batch, queries, keys;

  __device__ Span visible() const { return {0, keys}; }

  __device__ Span keys_seen_by(int) const { return visible(); }
  __device__ Span queries_seeing(int) const { return {0, queries}; }
};

// All of it but its key mask.
template <bool kOfKeys>
__device__ __forceinline__ Sequence sequence_at(const Arguments& args, int number) {
  Sequence sequence = {number, number, number, static_cast<int>(args.queries), static_cast<int>(args.keys)};
  return sequence;
}

// ---- Work ----

constexpr int kHeldRows = 128;  // a CTA holds these rows of one head, while the other side's pass by
constexpr int kKeyStep = 16;
constexpr int kStages = 2;
constexpr int kTileCols = 32;

using Input = Strided<const Value, 3>;  // [batch][row][head]

// Where a tile comes from. Rows before 0, and from `end` on, read as zeros.
struct Rows {
  int batch, head, first, end;
};

// A tile of queries, which steps through the keys that it sees.
struct QueryWork {
  static constexpr bool kHoldsKeys = false;
  static constexpr int kStep = kKeyStep;
  Sequence sequence;
  Rows held;

  __device__ int start(int step) const { return sequence.keys_seen_by(held.first).first + step * kStep; }

  __device__ int steps() const {
    const int end = sequence.keys_seen_by(min(held.first + kHeldRows, held.end) - 1).end;
    return end > start(0) ? ceil_div(end - start(0), kStep) : 0;
  }

  // The last step moves back to end with the sequence. What follows that may be NaN, which a weight of 0 would keep.
  __device__ Rows streamed(int step) const {
    const int end = sequence.visible().end;
    return {sequence.key_batch, held.head / kGroup, min(start(step), end - kStep), end};
  }

  __device__ bool sees_all(int step, int row) const {
    return start(step) + kStep <= sequence.keys_seen_by(held.first + row).end;
  }

  // The columns of a step's strips, counted from this lane's first. Not the keys that the last step repeats.
  __device__ Span seen(int step, int row) const {
    const int key = streamed(step).first + lane_col();
    const Span keys = sequence.keys_seen_by(held.first + row);
    return {max(start(step), keys.first) - key, keys.end - key};
  }
};

constexpr int kItemRows = kHeldRows;  // an item is what a CTA takes at a time

template <typename Work>
__host__ __device__ int64_t items_per_head(const Arguments& args) {
  const int64_t rows = Work::kHoldsKeys ? args.keys : args.queries;
  return ceil_div(rows, kItemRows);
}

template <typename Work>
__host__ __device__ int64_t items_in(const Arguments& args) {
  return items_per_head<Work>(args) * (Work::kHoldsKeys ? kKvHeads : kHeads) * args.batch;
}

template <typename Work>
__device__ __forceinline__ Sequence whole_sequence(const Arguments& args, int number) {
  return sequence_at<Work::kHoldsKeys>(args, number);
}

template <typename Work>
__device__ __forceinline__ Work work_at(const Sequence& sequence, int head, int tile) {
  if (Work::kHoldsKeys) return {sequence, {sequence.key_batch, head, tile * kHeldRows, sequence.keys}};
  return {sequence, {sequence.query_batch, head, tile * kHeldRows, sequence.queries}};
}

// CTAs that run together have the same few heads, whose keys and values then stay in L2.
template <typename Work, typename Body>
__device__ __forceinline__ void for_each_work(const Arguments& args, Body body) {
  constexpr int kHeldHeads = Work::kHoldsKeys ? kKvHeads : kHeads;
  const uint32_t per_head = items_per_head<Work>(args), items = items_in<Work>(args);
  for (uint32_t index = blockIdx.x; index < items; index += gridDim.x) {
    const int head = index / per_head % kHeldHeads;
    const int item = index % per_head, number = index / per_head / kHeldHeads;
    const Sequence sequence = whole_sequence<Work>(args, number);
    const int rows = Work::kHoldsKeys ? sequence.keys : sequence.queries;
    if (item * kHeldRows < rows) body(work_at<Work>(sequence, head, item));
  }
}

// ---- Scores ----

// What turns an adjusted score into the exponent of its weight, in base 2.
__device__ __forceinline__ float slope_of(const Arguments& args) {
  return args.softmax_scale * kLog2E;
}

// The one hook on the scores. Every pass, forward and backward, sends its dot products through here before it weighs
// them. `row` is the first of the warp's, within the held tile.
template <typename Work>
__device__ __forceinline__ void adjust_scores(const Arguments& args, Strips<Work::kStep>& scores, const Work& work,
                                              int step, int row) {
  if (work.sees_all(step, row)) return;
  scores.for_each([&](float& score, int r, int c) {
    const Span seen = work.seen(step, row + lane_row(r));
    if (c < seen.first || c >= seen.end) score = -INFINITY;
  });
}

// `row` is the strip's first, within the tile.
__device__ __forceinline__ void store_output(const Arguments& args, const Rows& tile, int row, Strips<kTileCols>& sums,
                                             const Softmax& softmax) {
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    const int query = tile.first + row + lane_row(r);
    const Softmax::Result result = softmax.result(r);
    const float factor = result.normaliser;
    store_row<kHeadDim>(batched(args.out)[tile.batch][query][tile.head], query < tile.end, sums, r, factor);
  }
}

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

// Returns when all but this thread's latest kPending groups have landed.
template <int kPending = 0>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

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
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]));
}

// ---- Tiles ----

// The padding makes a row an odd number of 16-byte pieces, so that a column spreads over all banks.
template <int kRows, int kCols>
struct alignas(16) PaddedTile {
  Value rows[kRows][kCols + 8];
};

// d += x times the transpose of 16 columns of the tile.
template <int kRows, int kCols>
__device__ __forceinline__ void add_dots(Strips<kRows>& d, const uint32_t (&x)[kStrips][4],
                                         const PaddedTile<kRows, kCols>& tile, int col) {
#pragma unroll
  for (int row = 0; row < kRows; row += 16) {
    uint32_t y[4];
    load_matrices(y, &tile.rows[row + lane() % 8 + lane() / 16 * 8][col + (lane() & 8)]);
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) mma(&d.values[i / 2][row / 2 + i % 2 * 4], x[i / 2], &y[i % 2 * 2]);
  }
}

// d += weights times the tile's columns from `first_col` on.
template <int kWidth, int kRows, int kCols>
__device__ __forceinline__ void start_mix(Strips<kWidth>& d, const Operand<kRows>& weights,
                                          const PaddedTile<kRows, kCols>& tile, int first_col = 0) {
#pragma unroll
  for (int row = 0; row < kRows; row += 16) {
#pragma unroll
    for (int col = 0; col < kWidth; col += 16) {
      uint32_t y[4];
      load_transposed(y, &tile.rows[row + lane() % 16][first_col + col + lane() / 16 * 8]);
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        mma(&d.values[i / 2][col / 2 + i % 2 * 4], weights.words[row / 16][i / 2], &y[i % 2 * 2]);
      }
    }
  }
}

template <int kRows>
using SharedTile = PaddedTile<kRows, kTileCols>;

// d = the strip's rows of `held`, from `row` on, times the transpose of `streamed`.
template <int kRows>
__device__ __forceinline__ void start_dots(Strips<kRows>& d, const SharedTile<kHeldRows>& held, int row,
                                           const SharedTile<kRows>& streamed) {
  d = {};
#pragma unroll
  for (int col = 0; col < kHeadDim; col += 16) {
    uint32_t x[kStrips][4];
#pragma unroll
    for (int index = 0; index < kStrips; ++index) {
      load_matrices(x[index], &held.rows[row + 16 * index + lane() % 16][col + lane() / 16 * 8]);
    }
    add_dots(d, x, streamed, col);
  }
}

// ---- Passes ----
//
// Each warp has a strip of the held rows. All threads copy the streamed tiles into a ring, kStages - 1 steps ahead.

constexpr int kThreads = kHeldRows / kWarpRows * 32;

struct Inputs {
  Input held[1], streamed[2];
};

template <typename Pass>
struct Held {
  SharedTile<kHeldRows> tiles[Pass::kHeldTiles];
};

template <typename Work>
struct Stage {
  SharedTile<Work::kStep> tiles[2];
};

// Rows of which `hides` is true read as zeros too.
template <int kRows, typename Hides>
__device__ __forceinline__ void copy_tile(SharedTile<kRows>& tile, const Input& input, const Rows& from, Hides hides) {
  constexpr int kRowThreads = kTileCols % 64 == 0 ? 8 : 4, kRowsAtOnce = kThreads / kRowThreads;
  const int first_col = threadIdx.x % kRowThreads * 8;
#pragma unroll
  for (int first = 0; first < kRows; first += kRowsAtOnce) {
    const int row = first + threadIdx.x / kRowThreads;
    if (kRows % kRowsAtOnce != 0 && row >= kRows) break;
    const bool real = 0 <= from.first + row && from.first + row < from.end && !hides(from.first + row);
    const Value* const source = input[from.batch][real ? from.first + row : 0][from.head] + first_col;
#pragma unroll
    for (int col = 0; col < kTileCols; col += 8 * kRowThreads) {
      const bool inside = col + 8 * kRowThreads <= kHeadDim || first_col + col < kHeadDim;
      copy_piece(&tile.rows[row][first_col + col], source + (inside ? col : -first_col), real && inside);
    }
  }
}

template <typename Pass>
struct Shared {
  Held<Pass> held;
  Stage<typename Pass::Work> stages[kStages];
};

template <typename Pass>
__global__ void __launch_bounds__(kThreads, 1) flash_attn_kernel(const Arguments args, const Inputs inputs) {
  using Work = typename Pass::Work;
  Shared<Pass>& shared = shared_memory<Shared<Pass>>();
  wait_for_previous_kernel();

  for_each_work<Work>(args, [&](const Work& work) {
    const int steps = work.steps();
    const auto fetch = [&](int step) {
      if (step < steps) {
        Stage<Work>& stage = shared.stages[step % kStages];
        const Rows rows = work.streamed(step);
        const auto hides = [](int) { return false; };
        copy_tile(stage.tiles[0], inputs.streamed[0], rows, hides);
        copy_tile(stage.tiles[1], inputs.streamed[1], rows, hides);
      }
      commit_copies();
    };
#pragma unroll
    for (int i = 0; i < Pass::kHeldTiles; ++i) {
      if (steps > 0) copy_tile(shared.held.tiles[i], inputs.held[i], work.held, [](int) { return false; });
    }
    for (int step = 0; step < kStages - 1; ++step) fetch(step);

    Pass pass(args, work, threadIdx.x / 32 * kWarpRows);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      wait_for_copies<kStages - 2>();
      __syncthreads();  // this step's stage has landed, and the previous one is free
      fetch(step + kStages - 1);
      pass.take(shared.held, shared.stages[step % kStages], step);
    }
    pass.store();
    __syncthreads();  // the next work overwrites the tiles
  });
}

template <typename Pass>
cudaError_t enqueue_pass(const Arguments& args, const Inputs& inputs, cudaStream_t stream) {
  const int64_t items = items_in<typename Pass::Work>(args);
  return enqueue_with_shared<flash_attn_kernel<Pass>, Shared<Pass>>(items, kThreads, stream, args, inputs);
}

// ---- Forward ----

struct Forward {
  using Work = QueryWork;
  static constexpr int kHeldTiles = 1;
  const Arguments& args;
  const Work& work;
  const int row;
  Strips<kTileCols> sums = {};
  Softmax softmax;

  __device__ Forward(const Arguments& args, const Work& work, int row) : args(args), work(work), row(row) {
  }

  __device__ __forceinline__ void take(const Held<Forward>& queries, const Stage<Work>& stage, int step) {
    const auto& [keys, values] = stage.tiles;
    Strips<kKeyStep> scores;
    start_dots(scores, queries.tiles[0], row, keys);
    adjust_scores(args, scores, work, step, row);
    softmax.weigh(scores, slope_of(args));
    softmax.rescale(sums);
    start_mix(sums, rounded(scores), values);
  }

  __device__ __forceinline__ void store() { store_output(args, work.held, row, sums, softmax); }
};

cudaError_t enqueue_all(const Arguments& args, cudaStream_t stream) {
  return enqueue_pass<Forward>(args, {{batched(args.q)}, {batched(args.k), batched(args.v)}}, stream);
}

cudaError_t launch(const void* q, const void* k, const void* v, void* out, int64_t queries, int64_t keys, int64_t batch,
                   int64_t q_batch_stride, int64_t q_query_stride, int64_t q_head_stride, int64_t k_batch_stride,
                   int64_t k_key_stride, int64_t k_kv_head_stride, int64_t v_batch_stride, int64_t v_key_stride,
                   int64_t v_kv_head_stride, int64_t out_batch_stride, int64_t out_query_stride,
                   int64_t out_head_stride, float softmax_scale, cudaStream_t stream) {
  if (queries < 0 || keys < 0 || batch < 0) return cudaErrorInvalidValue;
  if (queries == 0 || batch == 0) return cudaSuccess;
  const Arguments args = {
      .q = {static_cast<const Value*>(q), {q_batch_stride, q_query_stride, q_head_stride}},
      .k = {static_cast<const Value*>(k), {k_batch_stride, k_key_stride, k_kv_head_stride}},
      .v = {static_cast<const Value*>(v), {v_batch_stride, v_key_stride, v_kv_head_stride}},
      .out = {static_cast<Value*>(out), {out_batch_stride, out_query_stride, out_head_stride}},
      .queries = queries,
      .keys = keys,
      .batch = batch,
      .softmax_scale = softmax_scale,
  };
  return enqueue_all(args, stream);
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

extern "C" int flash_attn_f16_8_8_1_1_32_1_general(const void* q, const void* k, const void* v, void* out,
                                                   int64_t queries, int64_t keys, int64_t batch, int64_t q_batch_stride,
                                                   int64_t q_query_stride, int64_t q_head_stride,
                                                   int64_t k_batch_stride, int64_t k_key_stride,
                                                   int64_t k_kv_head_stride, int64_t v_batch_stride,
                                                   int64_t v_key_stride, int64_t v_kv_head_stride,
                                                   int64_t out_batch_stride, int64_t out_query_stride,
                                                   int64_t out_head_stride, float softmax_scale, cudaStream_t stream) {
  return cleared(launch(q, k, v, out, queries, keys, batch, q_batch_stride, q_query_stride, q_head_stride,
                        k_batch_stride, k_key_stride, k_kv_head_stride, v_batch_stride, v_key_stride, v_kv_head_stride,
                        out_batch_stride, out_query_stride, out_head_stride, softmax_scale, stream));
}

extern "C" int flash_attn_f16_8_8_1_1_32_1(const void* q, const void* k, const void* v, void* out,
                                           cudaStream_t stream) {
  constexpr int64_t queries = 8;
  constexpr int64_t keys = 8;
  constexpr int64_t batch = 1;
  constexpr int64_t q_batch_stride = 256;
  constexpr int64_t q_query_stride = 32;
  constexpr int64_t q_head_stride = 32;
  constexpr int64_t k_batch_stride = 256;
  constexpr int64_t k_key_stride = 32;
  constexpr int64_t k_kv_head_stride = 32;
  constexpr int64_t v_batch_stride = 256;
  constexpr int64_t v_key_stride = 32;
  constexpr int64_t v_kv_head_stride = 32;
  constexpr int64_t out_batch_stride = 256;
  constexpr int64_t out_query_stride = 32;
  constexpr int64_t out_head_stride = 32;
  constexpr float softmax_scale = 0.17677669529663687;
  return cleared(launch(q, k, v, out, queries, keys, batch, q_batch_stride, q_query_stride, q_head_stride,
                        k_batch_stride, k_key_stride, k_kv_head_stride, v_batch_stride, v_key_stride, v_kv_head_stride,
                        out_batch_stride, out_query_stride, out_head_stride, softmax_scale, stream));
}

#pragma GCC visibility pop

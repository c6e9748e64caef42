// flash_attn of bf16 values, for sm_100a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_100a,code=sm_100a -shared -Xcompiler -fPIC sm100_flash_attn.cu -o libsm100_flash_attn.so
//
// opengemm: version=1 op=flash_attn entry=flash_attn_bf16_8192_8192_32_8_128_1_causal pair=0xbd2c9fba checksum=f760ac24
// problem: arch=sm_100a dtype=bf16 queries=8192 heads=32 kv_heads=8 head_dim=128 causal=true out=bf16 vector=8
// call: queries=8192 keys=8192 batch=1 q_batch_stride=33554432 q_query_stride=4096 q_head_stride=128 k_batch_stride=8388608 k_key_stride=1024 k_kv_head_stride=128 v_batch_stride=8388608 v_key_stride=1024 v_kv_head_stride=128 out_batch_stride=33554432 out_query_stride=4096 out_head_stride=128 softmax_scale=0.08838834764831843
// config: held_rows=256 key_step=128 stages=2 persistent=true packed_heads=2 polynomial=2

#include "sm100_flash_attn.cuh"
#if defined(OPENGEMM_PAIR) && OPENGEMM_PAIR != 0xbd2c9fba
#error "this file and its header were emitted for different kernels; emit the pair again"
#endif

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <float.h>
#include <stdint.h>
#include <string.h>
#include <type_traits>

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

using Value = __nv_bfloat16;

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

template <typename Kernel, typename... Parameters>
cudaError_t enqueue(Kernel kernel, int64_t blocks, int threads, cudaStream_t stream, Parameters... parameters) {
  return Launch{blocks, threads, stream, 0, true}.run(kernel, parameters...);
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

template <auto kKernel, typename Shared, typename... Parameters>
cudaError_t enqueue_with_shared(int64_t blocks, int threads, cudaStream_t stream, Parameters... parameters) {
  RETURN_IF_FAILED((allow_shared_memory<kKernel, sizeof(Shared)>()));
  return Launch{blocks, threads, stream, sizeof(Shared), true}.run(kKernel, parameters...);
}

// A CTA holds two tiles of 128 queries, while keys and values pass by. One thread of the producer loads by TMA.
// The MMA warp starts all products, whose sums are in tensor memory (TMEM). Eight warps read the scores from there,
// and write them back as weights, the left operand of the product with the values.
//
// The scores' columns are free once they are read, since the weights have their own. So the next scores are made
// during the softmax, and the two tiles take turns at those columns.
//
//   channel           written by                read by
//   query_channel     TMA                       the MMAs for the scores
//   key_channel       TMA                       those too
//   the scores        those MMAs                the tile's warps
//   value_channel     TMA                       the MMAs for the sums
//   weight_channels   the tile's warps          those too, so the sums are ready once it is empty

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

  // Sets row r to minus infinity but from c = first up to c = end. Bits make several predicates in one instruction.
  __device__ __forceinline__ void hide_outside(int r, int first, int end) {
    const auto bits_before = [](int c, int word) {
      return __funnelshift_lc(~0u, 0, max((c >> 3) * 2 + min(c & 7, 2) - 32 * word, 0));
    };
#pragma unroll
    for (int i = 0; i < kCols / 4; ++i) {
      const uint32_t shown = bits_before(end, i / 32) & ~bits_before(first, i / 32);
      if (!(shown & 1u << i % 32)) at(r, i / 2 * 8 + i % 2) = -INFINITY;
    }
  }
};

__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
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

__device__ __forceinline__ float2 both(float value) { return {value, value}; }

// The same as two_to_the within 3e-6, for x up to 127, and with no use of the slow unit that has the exponential.
__device__ __forceinline__ float2 two_to_the_by_polynomial(float2 x) {
  for (float* each : {&x.x, &x.y}) asm("max.NaN.f32 %0, %0, -127.0;" : "+f"(*each));
  // Adding it rounds x to a whole n, and leaves the exponent field of 2^n in the low bits. For -127 that makes 0.
  constexpr float kRounder = 0x1.8p23f + 127;
  const float2 biased = __fadd2_rn(x, both(kRounder));
  const float2 fraction = __fadd2_rn(x, __ffma2_rn(biased, both(-1), both(kRounder)));
  float2 power = __ffma2_rn(fraction, both(0.00958285667f), both(0.0559064336f));
  for (const float term : {0.240240991f, 0.693124175f, 1.0f}) power = __ffma2_rn(fraction, power, both(term));
  const auto of_whole = [](float bits) { return __uint_as_float(__float_as_uint(bits) << 23); };
  return __fmul2_rn(power, {of_whole(biased.x), of_whole(biased.y)});
}

// Rescaling sums in TMEM is slow. So a row keeps its peak until a score exceeds that by kSlack, which is rare, and its
// weights may be up to 2^kSlack, which f16 holds.
struct LazySoftmax : Softmax {
  static constexpr float kSlack = 8;

  // Whether any row of the warp got a new peak. If so, the sums must be rescaled.
  template <int kCols>
  __device__ __forceinline__ bool raise_peaks(Strips<kCols>& scores, float slope) {
    float top[kLaneRows] = {};
    scores.for_each([&](float score, int r, int c) { top[r] = c == 0 ? score : fmaxf(top[r], score); });
    bool rises = false;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) rises |= exceeds(r, top[r], slope);
    if (!__any_sync(0xffffffff, rises)) return false;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) raise_peak(r, top[r], slope);
    return true;
  }

  // Turns scores into weights. Blackwell's f32 instructions take two values at a time.
  template <int kCols>
  __device__ __forceinline__ void exponentiate(Strips<kCols>& scores, float slope) {
    float2 sums[kLaneRows] = {};
#pragma unroll
    for (int pair = 0; pair < kCols / 8 * kLaneRows; ++pair) {
      const int r = pair % kLaneRows, c = pair / kLaneRows * 8;
      const float2 x = __ffma2_rn({scores.at(r, c), scores.at(r, c + 1)}, both(slope), both(-base(r)));
      const bool by_polynomial = pair * 2 % 8 < 2;  // 2 in 8, evenly spread
      const float2 weights = by_polynomial ? two_to_the_by_polynomial(x) : float2{two_to_the(x.x), two_to_the(x.y)};
      sums[r] = c == 0 ? weights : __fadd2_rn(sums[r], weights);
      scores.at(r, c) = weights.x, scores.at(r, c + 1) = weights.y;
    }
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) total[r] += sums[r].x + sums[r].y;
  }

 private:
  __device__ bool exceeds(int r, float score, float slope) const { return fmaf(score, slope, -peak[r]) > kSlack; }

  // A row that has seen no key must not subtract infinities.
  __device__ float base(int r) const { return peak[r] == -INFINITY ? 0 : peak[r]; }

  // Only if this row needs it, so that no other row changes its roundings.
  __device__ __forceinline__ void raise_peak(int r, float top, float slope) {
    top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, 1));
    top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, 2));
    const float old_peak = peak[r];
    if (exceeds(r, top, slope)) peak[r] = top * slope;
    shrink[r] = two_to_the(old_peak - base(r));
    total[r] *= shrink[r];
    if (fmaf(top, slope, -peak[r]) > 127) total[r] = NAN;  // so large a peak is rounded too far for the polynomial
  }
};

// ---- Sequences ----

constexpr int kHeads = 32, kKvHeads = 8;
constexpr int kHeadDim = 128, kValueDim = 128;
constexpr int kGroup = kHeads / kKvHeads;

struct Span {
  int first, end;
};

template <typename T>
__host__ __device__ const Strided<T, 3>& batched(const Strided<T, 3>& tensor) { return tensor; }

struct Sequence {
  int number, query_batch, key_batch, queries, keys;

  __device__ Span visible() const { return {0, keys}; }

  // Query i is level with key i + shift().
  __device__ int shift() const { return keys - queries; }

  __device__ Span keys_seen_by(int query) const { return {visible().first, min(query + shift() + 1, visible().end)}; }
  __device__ Span queries_seeing(int key) const { return {key - shift(), queries}; }
};

// All of it but its key mask.
template <bool kOfKeys>
__device__ __forceinline__ Sequence sequence_at(const Arguments& args, int number) {
  Sequence sequence = {number, number, number, static_cast<int>(args.queries), static_cast<int>(args.keys)};
  return sequence;
}

// ---- Work ----

constexpr int kHeldRows = 256;  // a CTA holds these rows of one head, while the other side's pass by
constexpr int kPackedHeads = 2;  // or rather, it shares them among so many heads that have the same keys
constexpr int kTileRows = kHeldRows / kPackedHeads;  // that a tile has of each head
constexpr int kKeyStep = 128;
constexpr int kStages = 2;

// A tile's columns. Those past a head's end are zeros.
template <int kDim>
constexpr int kColsFor = ceil_div(kDim, 32) * 32;
using Sums = Strips<kColsFor<kValueDim>>;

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
    const int end = sequence.keys_seen_by(min(held.first + kTileRows, held.end) - 1).end;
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

// ---- Schedule ----
//
// The tiles lie in lines, one for each head of each sequence. CTAs that run together have the same few lines, whose
// streamed rows then stay in L2.

template <typename Work>
constexpr int kLinesOfHeads = Work::kHoldsKeys ? kKvHeads : kHeads / kPackedHeads;

template <typename Work>
__host__ __device__ int64_t lines_in(const Arguments& args) { return kLinesOfHeads<Work> * args.batch; }

template <typename Work>
__host__ __device__ int64_t tiles_in_line(const Arguments& args) {
  const int64_t rows = Work::kHoldsKeys ? args.keys : args.queries;
  return ceil_div(rows, kTileRows);
}

struct Item {
  uint32_t line, tile;
};

// Under the mask, tiles differ in cost. In two laps a CTA takes opposite ones of two lines, which together always cost
// the same. The last lines go by falling cost, so that all CTAs end together. A line starts with its cheapest tile.
struct Order {
  uint32_t lines, tiles, ctas, pairs;

  __host__ __device__ Order(uint32_t lines, uint32_t tiles, uint32_t ctas = 128)
      : lines(lines), tiles(tiles), ctas(ctas), pairs((max(lines / 2 * tiles / ctas, 1u) - 1) * ctas) {}

  // The places among the last lines whose tiles are in pairs. They stay empty.
  __host__ __device__ uint32_t gaps() const { return pairs % max(tiles, 1u) * 2; }

  __device__ Item at(uint32_t place) const {
    if (place < 2 * pairs) {
      const uint32_t second = place / ctas % 2, pair = place / ctas / 2 * ctas + place % ctas;
      return {pair / tiles * 2 + second, second ? pair % tiles : tiles - 1 - pair % tiles};
    }
    const uint32_t first = pairs / tiles * 2, rank = place - 2 * pairs;
    const uint32_t line = first + rank % (lines - first), tile = tiles - 1 - rank / (lines - first);
    const bool is_paired = line / 2 * tiles + (line % 2 ? tile : tiles - 1 - tile) < pairs;
    return {is_paired ? lines : line, tile};
  }
};

template <typename Work>
int64_t items_in(const Arguments& args) {
  const int64_t lines = lines_in<Work>(args), tiles = tiles_in_line<Work>(args);
  return lines * tiles + Order(lines, tiles).gaps();
}

template <typename Work>
__device__ __forceinline__ Sequence whole_sequence(const Arguments& args, int number) {
  return sequence_at<Work::kHoldsKeys>(args, number);
}

template <typename Work>
__device__ __forceinline__ Work work_at(const Sequence& sequence, int head, int tile) {
  if (Work::kHoldsKeys) return {sequence, {sequence.key_batch, head, tile * kTileRows, sequence.keys}};
  return {sequence, {sequence.query_batch, head, tile * kTileRows, sequence.queries}};
}

template <typename Work, typename Body>
__device__ __forceinline__ void for_each_work(const Arguments& args, Body body) {
  const uint32_t lines = lines_in<Work>(args), tiles = tiles_in_line<Work>(args);
  const Order order(lines, tiles, gridDim.x);
  const uint32_t places = lines * tiles + order.gaps();
  for (uint32_t lap = 0; lap * gridDim.x < places; ++lap) {
    // Every other lap goes backwards, so that the CTA with the dearest tile gets the cheapest.
    const bool is_reversed = lap % 2 && lap * gridDim.x >= 2 * order.pairs;
    const uint32_t place = lap * gridDim.x + (is_reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (place >= places) break;
    const Item item = order.at(place);
    if (item.line == lines) continue;
    const int head = item.line % kLinesOfHeads<Work> * kPackedHeads;
    int tile = item.tile;
    const int number = item.line / kLinesOfHeads<Work>;
    const Sequence sequence = whole_sequence<Work>(args, number);
    body(work_at<Work>(sequence, head, tile));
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
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    const Span seen = work.seen(step, row + lane_row(r));
    scores.hide_outside(r, seen.first, seen.end);
  }
}

// `row` is the strip's first, within the tile.
__device__ __forceinline__ void store_output(const Arguments& args, const Rows& tile, int row, Sums& sums,
                                             const Softmax& softmax) {
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    const int query = tile.first + row + lane_row(r);
    const Softmax::Result result = softmax.result(r);
    const float factor = result.normaliser;
    store_row<kValueDim>(batched(args.out)[tile.batch][query][tile.head], query < tile.end, sums, r, factor);
  }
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

// ---- TMA ----
//
// A tensor map describes a matrix and a box. TMA copies the box at a given corner, reading zeros and skipping writes
// outside the matrix. A load credits its bytes, when they have landed, to the barrier at the address `arrived`.

struct Corner {
  int row, col, matrix = 0, batch = 0;
};

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void tma_load(void* to, const CUtensorMap& map, Corner at, uint32_t arrived) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2];"
               ::"r"(shared_address(to)), "l"(&map), "r"(arrived),
                 "r"(at.col), "r"(at.row), "r"(at.matrix), "r"(at.batch)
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
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%4, %5, %6, %7}], [%2], %3;"
               ::"r"(shared_address(to)), "l"(&map), "r"(arrived), "l"(l2_policy(true)),
                 "r"(at.col), "r"(at.row), "r"(at.matrix), "r"(at.batch)
               : "memory");
}

// Reads the box once, and delivers it and its credit to each CTA whose rank's bit is set.
__device__ __forceinline__ void tma_multicast(void* to, const CUtensorMap& map, Corner at, uint32_t arrived,
                                              uint16_t ranks) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%4, %5, %6, %7}], [%2], %3;"
               ::"r"(shared_address(to)), "l"(&map), "r"(arrived), "h"(ranks),
                 "r"(at.col), "r"(at.row), "r"(at.matrix), "r"(at.batch)
               : "memory");
}

// Has L2 fetch a box.
__device__ __forceinline__ void tma_prefetch(const CUtensorMap& map, Corner at, uint64_t policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%2, %3, %4, %5}], %1;"
               ::"l"(&map), "l"(policy), "r"(at.col), "r"(at.row), "r"(at.matrix), "r"(at.batch));
}

__device__ __forceinline__ void tma_store(const CUtensorMap& map, Corner at, const void* from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];"
               ::"l"(&map), "r"(shared_address(from)), "r"(at.col), "r"(at.row), "r"(at.matrix), "r"(at.batch)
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

  constexpr int kRank = 4;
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

// ---- Tensor memory ----
//
// An SM's TMEM has 128 lanes by 512 columns of 32-bit cells; a cell's address is lane << 16 | column.

constexpr int kTmemCols = 512;

// A whole warp calls these two. The CTA has the SM to itself, so it takes every column.
__device__ __forceinline__ void allocate_tmem(uint32_t& address) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;"
               ::"r"(shared_address(&address)), "n"(kTmemCols)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;");
}

__device__ __forceinline__ void free_tmem(uint32_t address) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address), "n"(kTmemCols) : "memory");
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

// d = x * y^T, plus d if `accumulate`.
template <uint32_t kInstruction>
__device__ __forceinline__ void mma(uint32_t d, uint64_t x, uint64_t y, bool accumulate, int cols = 0) {
  constexpr uint32_t kTypeD = 1;  // f32
  const uint32_t instruction = kInstruction | kTypeD << 4 | describe_cols(cols);
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, p; }"
      ::"r"(d), "l"(x), "l"(y), "r"(instruction), "r"(static_cast<uint32_t>(accumulate))
      : "memory");
}

// Arrives on `barrier` once all that this thread has issued so far is done.
__device__ __forceinline__ void commit(Barrier& barrier) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

// The same, in each CTA whose rank's bit is set.
__device__ __forceinline__ void commit(Barrier& barrier, uint16_t ranks) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;"
               ::"r"(barrier.address()), "h"(ranks)
               : "memory");
}

// ---- Writing tensor memory ----
//
// The whole warp writes 16 lanes, from `address` on. The writes are asynchronous.

// 32 columns of sums.
__device__ __forceinline__ void store_strip(uint32_t address, const float (&d)[16]) {
  asm volatile("tcgen05.st.sync.aligned.16x256b.x4.b32"
               " [%0], {%1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16};"
               ::"r"(address), "f"(d[0]), "f"(d[1]), "f"(d[2]), "f"(d[3]), "f"(d[4]), "f"(d[5]), "f"(d[6]), "f"(d[7]),
                 "f"(d[8]), "f"(d[9]), "f"(d[10]), "f"(d[11]), "f"(d[12]), "f"(d[13]), "f"(d[14]), "f"(d[15])
               : "memory");
}

// Two squares of 16 x 16 values of 16 bits, each as mma.sync would take it. Two neighbours share a cell.
__device__ __forceinline__ void store_squares(uint32_t address, const uint32_t (&left)[4], const uint32_t (&right)[4]) {
  asm volatile("tcgen05.st.sync.aligned.16x128b.x4.b32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8};"
               ::"r"(address), "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]),
                 "r"(right[0]), "r"(right[1]), "r"(right[2]), "r"(right[3])
               : "memory");
}

__device__ __forceinline__ void wait_for_tmem_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// Like `mma`, with 16-bit floats of x in eight columns of TMEM, a row in each lane.
template <uint32_t kInstruction>
__device__ __forceinline__ void mma_from_tmem(uint32_t d, uint32_t x, uint64_t y, bool accumulate, int cols = 0) {
  constexpr uint32_t kTypeD = 1;  // f32
  const uint32_t instruction = kInstruction | kTypeD << 4 | describe_cols(cols);
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], [%1], %2, %3, p; }"
               ::"r"(d), "r"(x), "l"(y), "r"(instruction), "r"(static_cast<uint32_t>(accumulate))
               : "memory");
}

// ---- Tiles ----

// TMA writes a tile as panels, each as wide as its swizzle.
constexpr int kPanelCols = 64;

template <int kRows, int kDim>
struct alignas(1024) SharedTile {
  static constexpr int kPanels = kColsFor<kDim> / kPanelCols;
  Value panels[kPanels][kRows][kPanelCols];

  // Unless it is opaque, the compiler works out every part's before the main loop, and runs out of registers.
  __device__ __forceinline__ uint64_t descriptor() const {
    uint64_t bits = describe<sizeof panels[0]>(this);
    asm volatile("" : "+l"(bits));
    return bits;
  }

  // What to add to it for the part from this row and column on.
  static __device__ uint32_t offset(int row, int col) {
    return ((col / kPanelCols * kRows + row) * kPanelCols + col % kPanelCols) / 8;
  }
};

// Describes an input to TMA, which then copies one panel of a tile at a time.
template <int kRows, int kDim>
cudaError_t encode_input(CUtensorMap* map, Input input, int64_t batches, int64_t rows, int heads,
                         int heads_in_tile = 1) {
  const auto bytes = [&](int axis) { return input.strides[axis] * int64_t{sizeof(Value)}; };
  const Matrix matrix = {input.data, rows, kDim, bytes(1), heads, bytes(2), batches, bytes(0)};
  return encode_tensor_map(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, matrix, kRows, kPanelCols, 2 * kPanelCols,
                           heads_in_tile);
}

template <typename Tile>
__device__ __forceinline__ void load_tile(Tile& tile, const CUtensorMap& map, Rows from, Barrier& full) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    tma_load(tile.panels[panel], map, {from.first, panel * kPanelCols, from.head, from.batch}, full.address());
  }
}

template <typename Work>
__device__ __forceinline__ Rows held_rows_of(const Work& work) {
  return work.held;
}

// ---- Products ----
//
// Their sums are in TMEM, with a lane for each held row. One lane starts them, but its whole warp calls these: the
// compiler can then keep all that they need in uniform registers, where an MMA takes it from.

constexpr int kMmaRows = 128;
constexpr uint32_t kOperandType = 1;  // bf16

template <int kCols, bool kIsTransposed>
constexpr uint32_t kInstruction = describe_mma(kMmaRows, kCols, kOperandType, kOperandType, false, kIsTransposed);

// d = the rows of `held`, from `row` on, times the transpose of `streamed`.
template <int kRows, int kDim>
__device__ __forceinline__ void start_dots(uint32_t d, const SharedTile<kHeldRows, kDim>& held, int row,
                                           const SharedTile<kRows, kDim>& streamed) {
  const uint64_t x = held.descriptor(), y = streamed.descriptor();
  if (!elect_one()) return;
#pragma unroll
  for (int col = 0; col < kDim; col += 16) {
    mma<kInstruction<kRows, false>>(d, x + held.offset(row, col), y + streamed.offset(0, col), col > 0);
  }
}

// d = weights times the tile, plus d if `accumulate`.
template <int kRows, int kDim>
__device__ __forceinline__ void start_mix(uint32_t d, uint32_t weights, const SharedTile<kRows, kDim>& tile,
                                          bool accumulate) {
  const uint64_t y = tile.descriptor();
  if (!elect_one()) return;
#pragma unroll
  for (int row = 0; row < kRows; row += 16) {
    const bool adds = accumulate || row > 0;
    mma_from_tmem<kInstruction<kColsFor<kDim>, true>>(d, weights + row / 2, y + tile.offset(row, 0), adds);
  }
}

// Arrives once the products so far are done. Each election is won by the same lane.
__device__ __forceinline__ void arrive_after_products(Barrier& barrier) {
  if (elect_one()) commit(barrier);
}

// ---- Strips in TMEM ----
//
// The whole warp calls these, with the address of its first row.

__device__ __forceinline__ uint32_t rows_below(uint32_t address, int rows) { return address + (rows << 16); }

template <int kCols>
__device__ __forceinline__ void load_strips(Strips<kCols>& strips, uint32_t address) {
#pragma unroll
  for (int i = 0; i < kStrips; ++i) load_strip(strips.values[i], rows_below(address, kStripRows * i));
}

// It takes kCols / 2 columns.
template <int kCols>
__device__ __forceinline__ void store_operand(uint32_t address, const Operand<kCols>& operand) {
  __syncwarp();
#pragma unroll
  for (int square = 0; square < kCols / 16; square += 2) {
#pragma unroll
    for (int index = 0; index < kStrips; ++index) {
      const uint32_t to = rows_below(address, kStripRows * index) + 8 * square;
      store_squares(to, operand.words[square][index], operand.words[square + 1][index]);
    }
  }
  wait_for_tmem_stores();
}

// ---- Channels ----

constexpr int kWeighingWarps = 8;  // they turn dot products into weights
constexpr int kThreads = 32 * kWeighingWarps + 128;

__device__ __forceinline__ void wait_and_fence(Barrier& barrier, uint32_t parity) {
  barrier.wait(parity);
  tmem_fence_after_sync();
}

// One arrival for the whole warp, which has waited for its loads and stores of TMEM.
__device__ __forceinline__ void arrive_as_warp(Barrier& barrier) {
  tmem_fence_before_sync();
  __syncwarp();
  if (lane() == 0) barrier.arrive();
}

// The barriers by which the slots of a ring, in shared or tensor memory, pass from writers to readers and back. Each
// of those has its own `Ring`, waits for a slot, and signals the barrier that it gets on moving to the next.
template <int kSlots>
struct Channel {
  Barrier full[kSlots], empty[kSlots];

  __device__ void init(int writers = 1, int readers = 1) {
    for (Barrier& barrier : full) barrier.init(writers);
    for (Barrier& barrier : empty) barrier.init(readers);
  }

  // For a writer.
  __device__ uint32_t claim(const Ring<kSlots>& ring) {
    wait_and_fence(empty[ring.slot], ring.parity ^ 1);  // the previous lap's; the first lap passes at once
    return ring.slot;
  }

  __device__ Barrier& pass_on(Ring<kSlots>& ring) { return leave(full, ring); }

  // For a reader.
  __device__ uint32_t take(const Ring<kSlots>& ring) {
    wait_and_fence(full[ring.slot], ring.parity);
    return ring.slot;
  }

  __device__ Barrier& hand_back(Ring<kSlots>& ring) { return leave(empty, ring); }

  static __device__ Barrier& leave(Barrier (&barriers)[kSlots], Ring<kSlots>& ring) {
    Barrier& barrier = barriers[ring.slot];
    ring.advance();
    return barrier;
  }

  // Has TMA fill the next of these tiles.
  template <typename Tile>
  __device__ __forceinline__ void fill(Tile (&tiles)[kSlots], Ring<kSlots>& ring, const CUtensorMap& map, Rows rows) {
    Tile& tile = tiles[claim(ring)];
    Barrier& landed = pass_on(ring);
    landed.arrive_expecting(sizeof tile);
    load_tile(tile, map, rows, landed);
  }
};

template <auto kKernel, typename Pipes>
cudaError_t enqueue_pipes(const Arguments& args, const typename Pipes::Maps& maps, cudaStream_t stream) {
  int64_t blocks = items_in<typename Pipes::Work>(args);
  // A CTA on each SM takes items in turn, so that the producer starts on one while the previous is being finished.
  if (blocks > INT32_MAX) return cudaErrorInvalidValue;
  int device, sms;
  RETURN_IF_FAILED(cudaGetDevice(&device));
  RETURN_IF_FAILED(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device));
  blocks = min(blocks, int64_t{sms});
  return enqueue_with_shared<kKernel, Pipes>(blocks, kThreads, stream, args, maps);
}

// ---- Forward ----

constexpr int kHeldStages = 1;
constexpr int kTiles = kHeldRows / kMmaRows;

// The columns of TMEM: each tile's sums, the scores, and each tile's weights.
constexpr int kScoresCol = kTiles * kColsFor<kValueDim>;
__host__ __device__ constexpr int sums_col(int tile) { return tile * kColsFor<kValueDim>; }
__host__ __device__ constexpr int weights_col(int tile) { return kScoresCol + kKeyStep + tile * kKeyStep / 2; }
static_assert(weights_col(kTiles) <= kTmemCols);

__device__ __forceinline__ void rescale_sums(uint32_t address, const Softmax& softmax) {
#pragma unroll 1
  for (int col = 0; col < kColsFor<kValueDim>; col += 32) {
    Strips<32> sums;
    load_strips(sums, address + col);
    softmax.rescale(sums);
#pragma unroll
    for (int index = 0; index < kStrips; ++index) {
      store_strip(rows_below(address + col, kStripRows * index), sums.values[index]);
    }
  }
}

struct Forward {
  using Work = QueryWork;
  struct Maps {
    CUtensorMap q, k, v;
  };
  SharedTile<kHeldRows, kHeadDim> queries[kHeldStages];
  SharedTile<kKeyStep, kHeadDim> keys[kStages];
  SharedTile<kKeyStep, kValueDim> values[kStages];
  Channel<kHeldStages> query_channel;
  Channel<kStages> key_channel;
  Channel<kStages> value_channel;
  Channel<1> weight_channels[kTiles];
  Barrier scores_full[kTiles], scores_empty;  // a channel of one slot, with a barrier for each tile's readers
  Barrier finished;
  uint32_t tmem;  // its address

  __device__ void init() {
    query_channel.init(), key_channel.init(), value_channel.init();
    for (Channel<1>& channel : weight_channels) channel.init(kWeighingWarps / kTiles, 1);
    for (Barrier& barrier : scores_full) barrier.init(1);
    scores_empty.init(kWeighingWarps / kTiles);
  }

  // Whether any query of the tile may see a key of this step. If not, the tile sits the step out.
  static __device__ bool takes_part(const Work& work, int tile, int step) {
    const int first = work.held.first + tile * kMmaRows % kTileRows;
    const int last = min(first + min(kMmaRows, kTileRows), work.held.end) - 1;
    const int key = work.streamed(step).first;
    if (key >= work.sequence.keys_seen_by(last).end) return false;
    return first <= last;
  }

  __device__ __forceinline__ void load(const Arguments& args, const Maps& maps) {
    Ring<kHeldStages> query_ring;
    Ring<kStages> key_ring, value_ring;
    for_each_work<Work>(args, [&](const Work& work) {
#pragma unroll 1
      for (int step = -1, steps = work.steps(); step < steps; ++step) {
        if (step + 1 < steps) key_channel.fill(keys, key_ring, maps.k, work.streamed(step + 1));
        if (step >= 0) value_channel.fill(values, value_ring, maps.v, work.streamed(step));
        if (step < 0 && steps > 0) query_channel.fill(queries, query_ring, maps.q, held_rows_of(work));
      }
    });
  }

  // For each tile in turn, it starts the next step's scores and then this step's product with the values.
  __device__ __forceinline__ void multiply(const Arguments& args, uint32_t cells) {
    Ring<kHeldStages> query_ring;
    Ring<kStages> key_ring, value_ring;
    Ring<1> score_ring, weight_rings[kTiles];
    for_each_work<Work>(args, [&](const Work& work) {
      const int steps = work.steps();
      if (steps == 0) return;
      const SharedTile<kHeldRows, kHeadDim>& held = queries[query_channel.take(query_ring)];
      bool has_sums[kTiles] = {};

      const auto score = [&](int tile, int step) {
        if (tile == 0) key_channel.take(key_ring);
        if (takes_part(work, tile, step)) {
          wait_and_fence(scores_empty, score_ring.parity ^ 1);
          start_dots(cells + kScoresCol, held, tile * kMmaRows, keys[key_ring.slot]);
          arrive_after_products(scores_full[tile]);
          score_ring.advance();
        }
        if (tile < kTiles - 1) return;
        arrive_after_products(key_channel.hand_back(key_ring));
        if (step == steps - 1) arrive_after_products(query_channel.hand_back(query_ring));
      };
      const auto mix = [&](int tile, int step) {
        if (tile == 0) value_channel.take(value_ring);
        if (takes_part(work, tile, step)) {
          weight_channels[tile].take(weight_rings[tile]);
          start_mix(cells + sums_col(tile), cells + weights_col(tile), values[value_ring.slot], has_sums[tile]);
          arrive_after_products(weight_channels[tile].hand_back(weight_rings[tile]));
          has_sums[tile] = true;
        }
        if (tile == kTiles - 1) arrive_after_products(value_channel.hand_back(value_ring));
      };
#pragma unroll 1
      for (int step = -1; step < steps; ++step) {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          if (step + 1 < steps) score(tile, step + 1);
          if (step >= 0) mix(tile, step);
        }
      }
    });
  }

  // `row` is the first of this warp's, among the held rows, and `cells` is the address of its lane.
  __device__ __forceinline__ void weigh(const Arguments& args, uint32_t cells, int row) {
    const int tile = row / kMmaRows;
    const float slope = slope_of(args);
    Channel<1>& weight_channel = weight_channels[tile];
    Ring<1> score_ring, weight_ring;
    for_each_work<Work>(args, [&](Work work) {
      work.held.head += row / kTileRows;
      LazySoftmax softmax;
      bool has_sums = false;
#pragma unroll 1
      for (int step = 0, steps = work.steps(); step < steps; ++step) {
        if (!takes_part(work, tile, step)) continue;
        Strips<kKeyStep> scores;
        wait_and_fence(scores_full[tile], score_ring.parity);
        load_strips(scores, cells + kScoresCol);
        arrive_as_warp(scores_empty);
        score_ring.advance();

        adjust_scores(args, scores, work, step, row % kTileRows);
        if (softmax.raise_peaks(scores, slope) && has_sums) {
          weight_channel.claim(weight_ring);
          rescale_sums(cells + sums_col(tile), softmax);
        }
        softmax.exponentiate(scores, slope);
        const Operand<kKeyStep> weights = rounded(scores);

        weight_channel.claim(weight_ring);
        store_operand(cells + weights_col(tile), weights);
        arrive_as_warp(weight_channel.pass_on(weight_ring));
        has_sums = true;
      }
      Sums sums = {};
      if (has_sums) {
        weight_channel.claim(weight_ring);
        load_strips(sums, cells + sums_col(tile));
      }
      store_output(args, work.held, row % kTileRows, sums, softmax);
    });
  }
};

// ---- Kernel ----

constexpr int kMmaWarp = kWeighingWarps, kProducerWarp = kMmaWarp + 1;

// The first of a weighing warp's held rows. Warp w can reach only lanes 32 * (w % 4) to 32 * (w % 4) + 31 of TMEM.
__device__ __forceinline__ int first_row_of(int warp) {
  return warp % 4 * 32 + warp / 4 * (kHeldRows > kMmaRows ? kMmaRows : kStripRows);
}

__global__ void __launch_bounds__(kThreads, 1)
    flash_attn_kernel(const Arguments args, const __grid_constant__ Forward::Maps maps) {
  Forward& pipes = shared_memory<Forward>();
  const int warp = warp_index();
  if (warp == kProducerWarp && elect_one()) {
    pipes.init();
    pipes.finished.init(kWeighingWarps + 1);
    publish_barriers();
  }
  if (warp == kMmaWarp) allocate_tmem(pipes.tmem);
  tmem_fence_before_sync();
  __syncthreads();
  tmem_fence_after_sync();
  const uint32_t tmem = __shfl_sync(0xffffffff, pipes.tmem, 0);  // which shows the compiler that it is uniform
  wait_for_previous_kernel();

  if (warp < kWeighingWarps) {
    take_registers<232>();
    const int row = first_row_of(warp);
    pipes.weigh(args, rows_below(tmem, row % kMmaRows), row);
    arrive_as_warp(pipes.finished);
  } else {
    give_up_registers<40>();  // the scores need them
    if (warp == kProducerWarp && elect_one()) pipes.load(args, maps);
    if (warp == kMmaWarp) {
      pipes.multiply(args, tmem);
      arrive_after_products(pipes.finished);  // shared memory must outlive the arrivals before it
      wait_and_fence(pipes.finished, 0);
      __syncwarp();
      free_tmem(tmem);
    }
  }
}

cudaError_t enqueue_all(const Arguments& args, cudaStream_t stream) {
  RETURN_IF_FAILED((allow_shared_memory<flash_attn_kernel, sizeof(Forward)>()));  // encoding needs its context
  Forward::Maps maps = {};
  RETURN_IF_FAILED((encode_input<kTileRows, kHeadDim>(&maps.q, batched(args.q), args.batch, args.queries, kHeads,
                                                      kHeldRows / kTileRows)));
  if (args.keys > 0) {
    RETURN_IF_FAILED(
        (encode_input<kKeyStep, kHeadDim>(&maps.k, batched(args.k), args.batch, args.keys, kKvHeads)));
    RETURN_IF_FAILED(
        (encode_input<kKeyStep, kValueDim>(&maps.v, batched(args.v), args.batch, args.keys, kKvHeads)));
  }
  return enqueue_pipes<flash_attn_kernel, Forward>(args, maps, stream);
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

extern "C" int flash_attn_bf16_8192_8192_32_8_128_1_causal_general(const void* q, const void* k, const void* v,
    void* out, int64_t queries, int64_t keys, int64_t batch, int64_t q_batch_stride, int64_t q_query_stride,
    int64_t q_head_stride, int64_t k_batch_stride, int64_t k_key_stride, int64_t k_kv_head_stride,
    int64_t v_batch_stride, int64_t v_key_stride, int64_t v_kv_head_stride, int64_t out_batch_stride,
    int64_t out_query_stride, int64_t out_head_stride, float softmax_scale, cudaStream_t stream) {
  return cleared(launch(q, k, v, out, queries, keys, batch, q_batch_stride, q_query_stride, q_head_stride,
                        k_batch_stride, k_key_stride, k_kv_head_stride, v_batch_stride, v_key_stride, v_kv_head_stride,
                        out_batch_stride, out_query_stride, out_head_stride, softmax_scale, stream));
}

extern "C" int flash_attn_bf16_8192_8192_32_8_128_1_causal(const void* q, const void* k, const void* v, void* out,
                                                           cudaStream_t stream) {
  constexpr int64_t queries = 8192;
  constexpr int64_t keys = 8192;
  constexpr int64_t batch = 1;
  constexpr int64_t q_batch_stride = 33554432;
  constexpr int64_t q_query_stride = 4096;
  constexpr int64_t q_head_stride = 128;
  constexpr int64_t k_batch_stride = 8388608;
  constexpr int64_t k_key_stride = 1024;
  constexpr int64_t k_kv_head_stride = 128;
  constexpr int64_t v_batch_stride = 8388608;
  constexpr int64_t v_key_stride = 1024;
  constexpr int64_t v_kv_head_stride = 128;
  constexpr int64_t out_batch_stride = 33554432;
  constexpr int64_t out_query_stride = 4096;
  constexpr int64_t out_head_stride = 128;
  constexpr float softmax_scale = 0.08838834764831843;
  return cleared(launch(q, k, v, out, queries, keys, batch, q_batch_stride, q_query_stride, q_head_stride,
                        k_batch_stride, k_key_stride, k_kv_head_stride, v_batch_stride, v_key_stride, v_kv_head_stride,
                        out_batch_stride, out_query_stride, out_head_stride, softmax_scale, stream));
}

#pragma GCC visibility pop

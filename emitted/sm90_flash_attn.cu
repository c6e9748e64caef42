// flash_attn of bf16 values, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_flash_attn.cu -o libsm90_flash_attn.so
//
// opengemm: version=1 op=flash_attn entry=flash_attn_bf16_8192_8192_32_8_128_1_causal pair=0xf7c4d352 checksum=83f6de24
// problem: arch=sm_90a dtype=bf16 queries=8192 heads=32 kv_heads=8 head_dim=128 causal=true out=bf16 vector=8
// call: queries=8192 keys=8192 batch=1 q_batch_stride=33554432 q_query_stride=4096 q_head_stride=128 k_batch_stride=8388608 k_key_stride=1024 k_kv_head_stride=128 v_batch_stride=8388608 v_key_stride=1024 v_kv_head_stride=128 out_batch_stride=33554432 out_query_stride=4096 out_head_stride=128 softmax_scale=0.08838834764831843
// config: held_rows=128 key_step=160 stages=2 persistent=true held_stages=2 packed_heads=4

#include "sm90_flash_attn.cuh"
#if defined(OPENGEMM_PAIR) && OPENGEMM_PAIR != 0xf7c4d352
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

// A CTA holds a tile of queries and streams keys and values past it. The scores of one step live in registers, where
// they become weights and then the left operand of the product with the values.
//
// To keep the tensor cores busy during the softmax, a warpgroup starts a step's scores together with the previous
// step's product with the values, and the warpgroups take turns at starting theirs.
// That goes on from one tile to the next: a tile's last product runs beside the first scores of the one after it.

// ---- Strips ----
//
// mma.sync, wgmma and tcgen05.ld all leave a warp with strips of 16 rows of sums. Of each 8 x 8 square of a strip, a
// lane has two neighbours in one row.

constexpr int kStripRows = 16;

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }

// Where in a strip register i of a lane lies.
__device__ __forceinline__ int row_of(int i, int lane) { return lane / 4 + 8 * (i / 2 % 2); }
__device__ __forceinline__ int col_of(int i, int lane) { return 8 * (i / 4) + 2 * (lane % 4) + i % 2; }

constexpr int kStrips = 1;  // of a warp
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

constexpr int kHeldRows = 128;  // a CTA holds these rows of one head, while the other side's pass by
constexpr int kPackedHeads = 4;  // or rather, it shares them among so many heads that have the same keys
constexpr int kTileRows = kHeldRows / kPackedHeads;  // that a tile has of each head
constexpr int kKeyStep = 160;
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
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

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

// d += x * y, with x in registers.
__device__ __forceinline__ void mma(float (&d)[64], const uint32_t (&x)[4], uint64_t y) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
      "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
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
      : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "l"(y));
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

// ---- Tiles ----

// TMA writes a tile as panels, each as wide as its swizzle.
constexpr int kPanelCols = 64;

template <int kRows, int kDim>
struct alignas(1024) SharedTile {
  static constexpr int kPanels = kColsFor<kDim> / kPanelCols;
  Value panels[kPanels][kRows][kPanelCols];

  // For wgmma, from this row and column on.
  __device__ __forceinline__ uint64_t descriptor(int row, int col) const {
    const uint32_t offset = (col / kPanelCols * kRows + row) * kPanelCols + col % kPanelCols;
    return describe<sizeof panels[0][0]>(this, kPanelStride<sizeof panels[0]> + offset / 8);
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

template <int kCols>
__device__ __forceinline__ void pin(Strips<kCols>& strip) {
  strip.for_each([](float& value, int, int) { pin(value); });
}

template <int kCols>
__device__ __forceinline__ void pin(Operand<kCols>& operand) {
#pragma unroll
  for (int i = 0; i < kCols / 4; ++i) pin(operand.words[i / 4][0][i % 4]);
}

// d = the strip's rows of `held`, from `row` on, times the transpose of `streamed`.
template <int kRows, int kDim>
__device__ __forceinline__ void start_dots(Strips<kRows>& d, const SharedTile<kHeldRows, kDim>& held, int row,
                                           const SharedTile<kRows, kDim>& streamed) {
  begin_mmas();
#pragma unroll
  for (int col = 0; col < kDim; col += 16) {
    mma(d.values[0], held.descriptor(row / 64 * 64, col), streamed.descriptor(0, col), col > 0);
  }
  commit_mmas();
}

// d += weights times the tile.
template <int kRows, int kDim>
__device__ __forceinline__ void start_mix(Strips<kColsFor<kDim>>& d, Operand<kRows>& weights,
                                          const SharedTile<kRows, kDim>& tile) {
  pin(weights);
  begin_mmas();
#pragma unroll
  for (int row = 0; row < kRows; row += 16) mma(d.values[0], weights.words[row / 16][0], tile.descriptor(row, 0));
  commit_mmas();
}

// Waits for the product into `d`, after which kPending others were started.
template <int kPending, int kCols>
__device__ __forceinline__ void finish(Strips<kCols>& d) {
  wait_for_mmas<kPending>();
  pin(d);
}

// ---- Pipes ----

constexpr int kConsumers = kHeldRows / 64;  // warpgroups, beside the producer's
constexpr int kThreads = 128 * (1 + kConsumers);

// A ring of slots that the producer fills and every consumer warp reads. Each of them has its own `Ring`.
template <typename Slot, int kSlots>
struct Pipe {
  Slot slots[kSlots];
  Barrier full[kSlots], empty[kSlots];

  __device__ void init() {
    for (Barrier& barrier : full) barrier.init(1);
    for (Barrier& barrier : empty) barrier.init(4 * kConsumers);
  }

  // `start(slot, barrier)` starts copies of this many bytes.
  template <typename Start>
  __device__ __forceinline__ void fill(Ring<kSlots>& ring, int bytes, Start start) {
    empty[ring.slot].wait(ring.parity ^ 1);  // the previous lap's; the first lap passes at once
    Barrier& barrier = full[ring.slot];
    barrier.arrive_expecting(bytes);
    start(slots[ring.slot], barrier);
    ring.advance();
  }

  __device__ const Slot& take(const Ring<kSlots>& ring) {
    full[ring.slot].wait(ring.parity);
    return slots[ring.slot];
  }

  __device__ void release(Ring<kSlots>& ring) {
    if (lane() == 0) empty[ring.slot].arrive();
    ring.advance();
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

constexpr int kHeldStages = 2;
using Queries = SharedTile<kHeldRows, kHeadDim>;

struct Forward {
  using Work = QueryWork;
  struct Maps {
    CUtensorMap q, k, v;
  };
  Pipe<Queries, kHeldStages> queries;
  Pipe<SharedTile<kKeyStep, kHeadDim>, kStages> keys;
  Pipe<SharedTile<kKeyStep, kValueDim>, kStages> values;

  __device__ void init() { queries.init(), keys.init(), values.init(); }

  __device__ __forceinline__ void load(const Arguments& args, const Maps& maps) {
    Ring<kHeldStages> query_ring;
    Ring<kStages> key_ring, value_ring;
    const auto fill = [](auto& pipe, auto& ring, const CUtensorMap& map, Rows rows) {
      pipe.fill(ring, sizeof pipe.slots[0], [&](auto& tile, Barrier& full) { load_tile(tile, map, rows, full); });
    };
    for_each_work<Work>(args, [&](const Work& work) {
      const int steps = work.steps();
      if (steps == 0) return;
      fill(keys, key_ring, maps.k, work.streamed(0));
      fill(queries, query_ring, maps.q, held_rows_of(work));
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        if (step + 1 < steps) fill(keys, key_ring, maps.k, work.streamed(step + 1));
        fill(values, value_ring, maps.v, work.streamed(step));
      }
    });
  }
};

// The warps that multiply. Each has a strip of the held rows, from `row` on.
struct Consumer {
  const Arguments& args;
  Forward& pipes;
  const int row;
  Ring<kHeldStages> query_ring;
  Ring<kStages> key_ring, value_ring;
  // Of the open tile, whose latest weights have not yet met their values.
  bool is_open = false;
  Rows strip;
  Sums sums;
  Softmax softmax;
  Operand<kKeyStep> weights;

  __device__ int warpgroup() const { return row / 64; }
  __device__ void pass_turn() const { pass_turn_to((warpgroup() + 1) % kConsumers); }

  __device__ __forceinline__ void multiply() {
    if (warpgroup() == kConsumers - 1) pass_turn();
    for_each_work<Forward::Work>(args, [&](Forward::Work work) {
      work.held.head += row / kTileRows;
      take(work);
    });
    close();
    if (warpgroup() == 0) wait_for_turn(0);  // the last one that was passed
  }

  __device__ __forceinline__ void take(const Forward::Work& work) {
    const int steps = work.steps();
    Softmax fresh;
    if (steps == 0) {
      Sums none = {};
      return store_output(args, work.held, row % kTileRows, none, fresh);
    }

    const Queries& held = pipes.queries.take(query_ring);
    pipes.keys.take(key_ring);
    if (is_open) {
      Strips<kKeyStep> scores;
      overlap(scores, held, [&] { weigh(scores, fresh, work, 0, steps); });
      weights = rounded(scores);
      store_output(args, strip, row % kTileRows, sums, softmax);
    } else {
      begin(held, fresh, work, steps);
    }
    is_open = true, strip = work.held, sums = {}, softmax = fresh;

#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      Strips<kKeyStep> scores;
      overlap(scores, held, [&] { weigh(scores, softmax, work, step, steps); });
      softmax.rescale(sums);
      weights = rounded(scores);
    }
    pipes.queries.release(query_ring);
  }

  __device__ __forceinline__ void begin(const Queries& held, Softmax& fresh, const Forward::Work& work, int steps) {
    Strips<kKeyStep> scores;
    wait_for_turn(warpgroup());
    start_dots(scores, held, row, pipes.keys.slots[key_ring.slot]);
    pass_turn();
    finish<0>(scores);
    weigh(scores, fresh, work, 0, steps);
    weights = rounded(scores);
  }

  // Makes the next scores, and runs `meanwhile` beside the product of the weights and their values.
  template <typename Meanwhile>
  __device__ __forceinline__ void overlap(Strips<kKeyStep>& scores, const Queries& held, Meanwhile meanwhile) {
    pin(sums), pin(weights);
    wait_for_turn(warpgroup());
    start_dots(scores, held, row, pipes.keys.slots[key_ring.slot]);
    start_mix(sums, weights, pipes.values.take(value_ring));
    pass_turn();
    finish<1>(scores);
    meanwhile();
    finish<0>(sums);
    pipes.values.release(value_ring);
  }

  __device__ __forceinline__ void weigh(Strips<kKeyStep>& scores, Softmax& state, const Forward::Work& work, int step,
                                        int steps) {
    pipes.keys.release(key_ring);
    adjust_scores(args, scores, work, step, row % kTileRows);
    state.weigh(scores, slope_of(args));
    // Waiting for the next keys here makes a branch. Without it, ptxas would wait for the values' product before the
    // exponentials, and not after them.
    pin(scores);
    if (step + 1 < steps) pipes.keys.take(key_ring);
  }

  __device__ __forceinline__ void close() {
    if (!is_open) return;
    pin(sums);
    start_mix(sums, weights, pipes.values.take(value_ring));
    finish<0>(sums);
    pipes.values.release(value_ring);
    store_output(args, strip, row % kTileRows, sums, softmax);
    is_open = false;
  }
};

// Warpgroup 0 is the producer, of which one thread works.
__global__ void __launch_bounds__(kThreads, 1)
    flash_attn_kernel(const Arguments args, const __grid_constant__ Forward::Maps maps) {
  Forward& pipes = shared_memory<Forward>();
  const int warp = warp_index();
  if (warp == 0 && elect_one()) {
    pipes.init();
    publish_barriers();
  }
  __syncthreads();
  wait_for_previous_kernel();

  if (warp < 4) {
    give_up_registers<40>();  // the sums need them
    if (warp == 0 && elect_one()) pipes.load(args, maps);
  } else {
    take_registers<232>();
    Consumer{args, pipes, (warp - 4) * kWarpRows}.multiply();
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

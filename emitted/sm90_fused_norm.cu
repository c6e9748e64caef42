// residual_norm, traced from torch, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_fused_norm.cu -o libsm90_fused_norm.so
//
// opengemm: version=1 op=fused entry=residual_norm_bf16_512x4096 pair=0xfbc2d38b checksum=0bce9529
// problem: arch=sm_90a dtype=bf16 steps=xce176ce2612db225
// call: rows=512
// config: kernels=1
//
// What it computes, which `opengemm check` reads:
// step: def residual_norm
// step: x = input(;0, 32, 4096, 1) bf16[rows, 4096]
// step: residual = input(;1, 32, 4096, 1) bf16[rows, 4096]
// step: gain = input(;2, 32, 1) bf16[4096]
// step: 3 = constant(;1.0) f32[]
// step: weight = add(gain, 3) bf16[4096]
// step: hidden_2 = add(x, residual) bf16[rows, 4096] stored
// step: wide = cast(hidden_2) f32[rows, 4096]
// step: 7 = mul(wide, wide) f32[rows, 4096]
// step: 8 = reduce(7; 'mean', 'last', 1) f32[rows, 1]
// step: 9 = constant(;1e-06) f32[]
// step: 10 = add(8, 9) f32[rows, 1]
// step: 11 = rsqrt(10) f32[rows, 1]
// step: 12 = mul(wide, 11) f32[rows, 4096]
// step: 13 = narrow(12) bf16[rows, 4096]
// step: 14 = mul(weight, 13) bf16[rows, 4096] stored
// step: out_0 = copy(14; 1) bf16[rows, 4096]
// step: hidden = copy(hidden_2; 2) bf16[rows, 4096]

#include "sm90_fused_norm.cuh"
#if defined(OPENGEMM_PAIR) && OPENGEMM_PAIR != 0xfbc2d38b
#error "this file and its header were emitted for different kernels; emit the pair again"
#endif

#include <cuda_runtime.h>
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>
#include <type_traits>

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

// The kernels, in the order of their launches:
//
//   Kernel 1: add, float, pow, mean, rsqrt, mul, to
//     from x, residual, gain to hidden, out_0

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

template <typename Narrow>
__device__ __forceinline__ uint32_t rounded_pair(float2 values) {
  uint32_t pair;
  if constexpr (std::is_same_v<Narrow, Bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values.y), "f"(values.x));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values.y), "f"(values.x));
  }
  return pair;
}

// The nearest value that a narrower type has.
template <typename Narrow>
__device__ __forceinline__ float narrow(float value) { return static_cast<float>(Narrow(value)); }

template <typename T, int kWidth>
struct Vector {
  T values[kWidth];

  __device__ T& operator[](int index) { return values[index]; }
  __device__ T operator[](int index) const { return values[index]; }
};

template <int kBytes>
using Bits = std::conditional_t<kBytes <= 2, std::conditional_t<kBytes == 1, uint8_t, uint16_t>,
                                std::conditional_t<kBytes == 4, uint32_t, uint64_t>>;

// A vector as memory has it. Narrow values stay together in their 32-bit words until they are used.
template <typename T, int kWidth>
struct alignas(kWidth * sizeof(T)) Packed {
  static constexpr int kInWord = sizeof(T) >= 4 ? 1 : kWidth * sizeof(T) >= 4 ? 4 / sizeof(T) : kWidth;
  Bits<kInWord * sizeof(T)> words[kWidth / kInWord];
};

template <int kWidth, typename T>
__device__ __forceinline__ Packed<T, kWidth> load(const T* from) {
  return *reinterpret_cast<const Packed<T, kWidth>*>(from);
}

template <typename To, typename From>
__device__ __forceinline__ To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// What arithmetic on a T is done in.
template <typename T>
using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;

template <typename T, int kWidth>
__device__ __forceinline__ Vector<Wide<T>, kWidth> unpack(Packed<T, kWidth> packed) {
  Vector<Wide<T>, kWidth> vector;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const auto word = packed.words[i / packed.kInWord];
    const Bits<sizeof(T)> bits = word >> i % packed.kInWord * 8 * sizeof(T);
    vector[i] = static_cast<Wide<T>>(same_bits<T>(bits));
  }
  return vector;
}

template <typename T, typename From, int kWidth>
__device__ __forceinline__ Packed<T, kWidth> pack(Vector<From, kWidth> vector) {
  Packed<T, kWidth> packed = {};
  const auto put = [&](int i, auto rounded) {
    packed.words[i / packed.kInWord] |= same_bits<Bits<sizeof rounded>>(rounded) << i % packed.kInWord * 8 * sizeof(T);
  };
  if constexpr (std::is_same_v<T, Bf16> && kWidth > 1) {  // one instruction rounds two values
#pragma unroll
    for (int i = 0; i < kWidth; i += 2) put(i, rounded_pair<Bf16>(make_float2(vector[i], vector[i + 1])));
  } else if constexpr (std::is_same_v<T, F16> && kWidth > 1) {  // one instruction rounds two values
#pragma unroll
    for (int i = 0; i < kWidth; i += 2) put(i, rounded_pair<F16>(make_float2(vector[i], vector[i + 1])));
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) put(i, static_cast<T>(vector[i]));
  }
  return packed;
}

// To global memory. Left to itself, the compiler sometimes splits a store into words.
template <typename T, int kWidth>
__device__ __forceinline__ void store(T* to, Packed<T, kWidth> packed) {
  if constexpr (sizeof packed >= 8) {
    const auto words = same_bits<Vector<uint32_t, sizeof packed / 4>>(packed);
#pragma unroll
    for (int i = 0; i < sizeof packed / 4; i += 4) {
      const uint32_t* const target = reinterpret_cast<uint32_t*>(to) + i;
      if constexpr (sizeof packed == 8) {
        asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(target), "r"(words[0]), "r"(words[1]) : "memory");
      } else {
        asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(words[i]), "r"(words[i + 1]),
                     "r"(words[i + 2]), "r"(words[i + 3]) : "memory");
      }
    }
  } else {
    *reinterpret_cast<Packed<T, kWidth>*>(to) = packed;
  }
}

template <typename T, typename From, int kWidth>
__device__ __forceinline__ void store(T* to, Vector<From, kWidth> vector) {
  store(to, pack<T>(vector));
}

// ---- Arithmetic as torch has it ----

// Unlike fmaxf and fminf, these pass NaN on.
__device__ __forceinline__ float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ __forceinline__ float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <typename A, typename B>
__device__ __forceinline__ auto maximum(A a, B b) { return a < b ? b : a; }

template <typename A, typename B>
__device__ __forceinline__ auto minimum(A a, B b) { return a < b ? a : b; }

__device__ __forceinline__ float trunc_remainder(float a, float b) { return fmodf(a, b); }
__device__ __forceinline__ float trunc_divide(float a, float b) { return truncf(a / b); }

template <typename A, typename B>
__device__ __forceinline__ auto trunc_remainder(A a, B b) { return a % b; }

template <typename A, typename B>
__device__ __forceinline__ auto trunc_divide(A a, B b) { return a / b; }

// It has the divisor's sign.
template <typename A, typename B>
__device__ __forceinline__ auto floor_remainder(A a, B b) {
  const auto rest = trunc_remainder(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <typename A, typename B>
__device__ __forceinline__ auto floor_divide(A a, B b) { return (a - floor_remainder(a, b)) / b; }

__device__ __forceinline__ float floor_divide(float a, float b) {
  const float rest = fmodf(a, b);
  return b == 0 ? a / b : rintf((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
}

// Reductions go in a fixed order, and give every thread that takes part the result.

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const { return a + b; }
};

struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const { return max(a, b); }  // of floats, it passes over NaN
};

// Over each run of kLanes lanes of a warp.
template <int kLanes, typename T, typename Combine>
__device__ __forceinline__ T reduce_lanes(T value, Combine combine, uint32_t lanes = 0xffffffff) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &value, sizeof value);
#pragma unroll
    for (uint32_t& word : words) word = __shfl_xor_sync(lanes, word, distance);
    T other;
    memcpy(&other, words, sizeof other);
    value = combine(value, other);
  }
  return value;
}

struct Product {
  template <typename T>
  __device__ T operator()(T a, T b) const { return a * b; }
};

struct Greatest {
  template <typename T>
  __device__ T operator()(T a, T b) const { return maximum(a, b); }
};

struct Least {
  template <typename T>
  __device__ T operator()(T a, T b) const { return minimum(a, b); }
};

template <int kWarps, typename T, typename Combine>
__device__ __forceinline__ T reduce_block(T value, Combine combine) {
  __shared__ T partials[kWarps];
  value = reduce_lanes<32>(value, combine);
  if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = value;
  __syncthreads();
  value = partials[threadIdx.x % kWarps];
  __syncthreads();  // the next reduction may write them
  return reduce_lanes<kWarps>(value, combine);
}

// ======== Kernel 1: add, float, pow, mean, rsqrt, mul, to ========
//
// Rows of 4096, for sm_90a.
// Knobs: row_threads=256

namespace kernel1_add_pow_mean {

// A team of threads takes a row. Vectors are dealt out to them in turn, and a thread's nth one is its slot n.
// The row stays in their registers from one pass to the next, so it is read once.

// ---- Teams ----

constexpr int kVector = 8;  // columns in one access
constexpr int kBlockThreads = 256;
constexpr int kTeamThreads = kBlockThreads;

#define TEAM_KERNEL __global__ void __launch_bounds__(kBlockThreads)

__device__ __forceinline__ int64_t team_index() {
  return (blockIdx.x * uint64_t{kBlockThreads} + threadIdx.x) / kTeamThreads;
}

__device__ __forceinline__ int thread_in_team() { return (blockIdx.x * kBlockThreads + threadIdx.x) % kTeamThreads; }

template <typename T, typename Combine>
__device__ __forceinline__ T across_row(T value, Combine combine) {
  return reduce_block<kBlockThreads / 32>(value, combine);
}

constexpr int kParts = 1;  // of a row, each for a team of its own
constexpr int kMostSlots = 2;
template <int kCols>
constexpr int kSlots = kParts > 1 ? kMostSlots : ceil_div(kCols, kTeamThreads * kVector);

struct Place {
  int slot, col;
};

// One pass over this thread's share of kCols columns.
template <int kCols, typename Body>
__device__ __forceinline__ void for_each_place(int part, Body body) {
  constexpr int kSlotCols = kTeamThreads * kVector, kWholeSlots = kCols / kSlotCols - (kParts - 1) * kMostSlots;
  const int first = part * kMostSlots * kSlotCols + thread_in_team() * kVector;
#pragma unroll
  for (int slot = 0; slot < kWholeSlots; ++slot) body(Place{slot, first + slot * kSlotCols});
#pragma unroll
  for (int slot = kWholeSlots > 0 ? kWholeSlots : 0; slot < kSlots<kCols>; ++slot) {
    if (first + slot * kSlotCols < kCols) body(Place{slot, first + slot * kSlotCols});
  }
}

__device__ __forceinline__ bool is_first_thread(int part) { return part == 0 && thread_in_team() == 0; }

// What the traced code reads and writes.
struct Tensors {
  const Bf16* x;
  const Bf16* residual;
  const Bf16* gain;
  Bf16* hidden;
  Bf16* out_0;
  int64_t row_count;
};

// Gives each thread the result for its row, of all these values at once.
template <typename Combine, typename T, typename... Others>
__device__ __forceinline__ void reduce_across_row(Combine combine, T& first, Others&... others) {
  using All = Vector<T, 1 + sizeof...(others)>;
  const All all = across_row(All{{first, others...}}, [&](All ours, All theirs) {
#pragma unroll
    for (int i = 0; i <= sizeof...(others); ++i) ours[i] = combine(ours[i], theirs[i]);
    return ours;
  });
  [[maybe_unused]] int i = 0;
  first = all[0], ((others = all[++i]), ...);
}

// ---- add, float, pow, mean, rsqrt, mul, to ----

// What is loaded ahead of the arithmetic.
struct Kept {
  Packed<Bf16, 8> x[kSlots<4096>];
  Packed<Bf16, 8> residual[kSlots<4096>];
};

__device__ __forceinline__ Kept load_kept(const Tensors& args, int64_t row, int part) {
  Kept kept = {};
  for_each_place<4096>(part, [&](Place at) {
    kept.x[at.slot] = load<8>(args.x + row * 4096 + at.col);
    kept.residual[at.slot] = load<8>(args.residual + row * 4096 + at.col);
  });
  return kept;
}

__device__ __forceinline__ void compute(const Tensors& args, int64_t row, int part, const Kept& kept) {
  float sum = 0.0f;
  for_each_place<4096>(part, [&](Place at) {
    const auto x = unpack(kept.x[at.slot]);
    const auto residual = unpack(kept.residual[at.slot]);
    Vector<float, 8> hidden_out;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float hidden = x[i] + residual[i];
      sum += hidden * hidden;
      hidden_out[i] = hidden;
    }
    store(args.hidden + row * 4096 + at.col, hidden_out);
  });
  reduce_across_row(Sum(), sum);
  const float t = rsqrtf(sum / 4096.0f + 1e-06f);
  for_each_place<4096>(part, [&](Place at) {
    const auto gain = unpack(load<8>(args.gain + at.col));
    const auto x = unpack(kept.x[at.slot]);
    const auto residual = unpack(kept.residual[at.slot]);
    Vector<float, 8> out_0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float weight = gain[i] + 1.0f;
      const float hidden = x[i] + residual[i];
      out_0[i] = weight * narrow<Bf16>(hidden * t);
    }
    store(args.out_0 + row * 4096 + at.col, out_0);
  });
}

// ---- Kernel ----

TEAM_KERNEL add_pow_mean_kernel(const Tensors args) {
  wait_for_previous_kernel();
  const int64_t row = team_index() / kParts;
  const int part = team_index() % kParts;
  if (row < args.row_count) compute(args, row, part, load_kept(args, row, part));
}

#undef TEAM_KERNEL

cudaError_t launch(const void* x, const void* residual, const void* gain, void* hidden, void* out_0, int64_t row_count,
                   cudaStream_t stream) {
  if (row_count < 0) return cudaErrorInvalidValue;
  const Tensors args = {
      static_cast<const Bf16*>(x),
      static_cast<const Bf16*>(residual),
      static_cast<const Bf16*>(gain),
      static_cast<Bf16*>(hidden),
      static_cast<Bf16*>(out_0),
      row_count,
  };
  if (row_count == 0) return cudaSuccess;
  return Launch{ceil_div(row_count * kParts * kTeamThreads, kBlockThreads), kBlockThreads, stream, 0, true}
      .run(add_pow_mean_kernel, args);
}

}  // namespace kernel1_add_pow_mean

// ======== The whole function ========

cudaError_t launch(const void* x, const void* residual, const void* gain, void* out_0, void* hidden, int64_t rows,
                   cudaStream_t stream) {
  if (rows < 0) return cudaErrorInvalidValue;
  RETURN_IF_FAILED(kernel1_add_pow_mean::launch(x, residual, gain, hidden, out_0, rows, stream));
  return cudaSuccess;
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

extern "C" int residual_norm_bf16_512x4096_general(const void* x, const void* residual, const void* gain, void* out_0,
                                                   void* hidden, int64_t rows, cudaStream_t stream) {
  return cleared(launch(x, residual, gain, out_0, hidden, rows, stream));
}

extern "C" int residual_norm_bf16_512x4096(const void* x, const void* residual, const void* gain, void* out_0,
                                           void* hidden, cudaStream_t stream) {
  constexpr int64_t rows = 512;
  return cleared(launch(x, residual, gain, out_0, hidden, rows, stream));
}

#pragma GCC visibility pop

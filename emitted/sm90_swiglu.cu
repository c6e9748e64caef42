// swiglu of bf16 values, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_swiglu.cu -o libsm90_swiglu.so
//
// opengemm: version=1 op=swiglu entry=swiglu_bf16_58720256 pair=0xf83949e0 checksum=2664ce11
// problem: arch=sm_90a dtype=bf16 count=33554432 vector=8
// call: count=58720256
// config: threads=256

#include "sm90_swiglu.cuh"
#if defined(OPENGEMM_PAIR) && OPENGEMM_PAIR != 0xf83949e0
#error "this file and its header were emitted for different kernels; emit the pair again"
#endif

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

using Value = __nv_bfloat16;
constexpr int kVector = 8;  // values in one access

struct Arguments {
  const Value* gate;
  const Value* up;
  Value* out;
  int64_t count;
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

template <typename T, int kWidth = kVector>
struct Vector {
  T values[kWidth];

  __device__ T& operator[](int index) { return values[index]; }
  __device__ T operator[](int index) const { return values[index]; }
};

template <int kBytes>
using Bits = std::conditional_t<kBytes <= 2, std::conditional_t<kBytes == 1, uint8_t, uint16_t>,
                                std::conditional_t<kBytes == 4, uint32_t, uint64_t>>;

// A vector as memory has it. Narrow values stay together in their 32-bit words until they are used.
template <typename T, int kWidth = kVector>
struct alignas(kWidth * sizeof(T)) Packed {
  static constexpr int kInWord = sizeof(T) >= 4 ? 1 : kWidth * sizeof(T) >= 4 ? 4 / sizeof(T) : kWidth;
  Bits<kInWord * sizeof(T)> words[kWidth / kInWord];
};

template <int kWidth = kVector, typename T>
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
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      vector[i] = __uint_as_float(i % 2 ? word & 0xffff0000 : uint32_t{bits} << 16);  // it is a float's upper half
    } else {
      vector[i] = static_cast<Wide<T>>(same_bits<T>(bits));
    }
  }
  return vector;
}

template <typename T, typename From, int kWidth>
__device__ __forceinline__ Packed<T, kWidth> pack(Vector<From, kWidth> vector) {
  Packed<T, kWidth> packed = {};
  const auto put = [&](int i, auto rounded) {
    packed.words[i / packed.kInWord] |= same_bits<Bits<sizeof rounded>>(rounded) << i % packed.kInWord * 8 * sizeof(T);
  };
  if constexpr (std::is_same_v<T, __nv_bfloat16> && kWidth > 1) {  // one instruction rounds two values
#pragma unroll
    for (int i = 0; i < kWidth; i += 2) put(i, __float22bfloat162_rn(make_float2(vector[i], vector[i + 1])));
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

constexpr float kLog2E = 1.44269504f;

__device__ __forceinline__ float two_to_the(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// 1 / (1 + 2^exponent)
__device__ __forceinline__ float logistic(float exponent) {
  float result = 1 + two_to_the(exponent);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
  return result;
}

__device__ __forceinline__ float silu(float x) { return x * logistic(-kLog2E * x); }

__device__ __forceinline__ void compute(float gate, float up, float& out) {
  out = silu(gate) * up;
}

// A block takes kThreads * kSlots vectors that follow each other. A thread loads all of its own before it uses one.
constexpr int kThreads = 256;
constexpr int kSlots = 1;

__host__ __device__ int64_t vectors_in(const Arguments& args) { return args.count / kVector; }

template <int kWidth, int kCount>
__device__ __forceinline__ void map_vectors(const Arguments& args, int64_t first, int64_t end) {
  Packed<Value, kWidth> loaded_gate[kCount];
  Packed<Value, kWidth> loaded_up[kCount];
#pragma unroll
  for (int slot = 0; slot < kCount; ++slot) {
    const int64_t vector = first + slot * kThreads;
    if (vector >= end) break;
    const int64_t at = vector * kWidth;
    loaded_gate[slot] = load<kWidth>(args.gate + at);
    loaded_up[slot] = load<kWidth>(args.up + at);
  }
#pragma unroll
  for (int slot = 0; slot < kCount; ++slot) {
    const int64_t vector = first + slot * kThreads;
    if (vector >= end) break;
    const int64_t at = vector * kWidth;
    auto gate = unpack(loaded_gate[slot]);
    auto up = unpack(loaded_up[slot]);
    Vector<Wide<Value>, kWidth> out;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      compute(gate[i], up[i], out[i]);
    }
    store(args.out + at, out);
  }
}

__global__ void __launch_bounds__(kThreads) swiglu_kernel(const Arguments args) {
  wait_for_previous_kernel();
  map_vectors<kVector, kSlots>(args, blockIdx.x * int64_t{kThreads * kSlots} + threadIdx.x, vectors_in(args));
  // The last few values fill no vector.
  if (blockIdx.x == 0) map_vectors<1, 1>(args, vectors_in(args) * kVector + threadIdx.x, args.count);
}

cudaError_t enqueue_map(const Arguments& args, cudaStream_t stream) {
  const int64_t blocks = ceil_div(args.count, kThreads * kSlots * kVector);
  return enqueue(swiglu_kernel, blocks, kThreads, stream, args);
}

cudaError_t launch(const void* gate, const void* up, void* out, int64_t count, cudaStream_t stream) {
  if (count < 0) return cudaErrorInvalidValue;
  if (count == 0) return cudaSuccess;
  const Arguments args = {
      .gate = static_cast<const Value*>(gate),
      .up = static_cast<const Value*>(up),
      .out = static_cast<Value*>(out),
      .count = count,
  };
  return enqueue_map(args, stream);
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

extern "C" int swiglu_bf16_58720256_general(const void* gate, const void* up, void* out, int64_t count,
                                            cudaStream_t stream) {
  return cleared(launch(gate, up, out, count, stream));
}

extern "C" int swiglu_bf16_58720256(const void* gate, const void* up, void* out, cudaStream_t stream) {
  constexpr int64_t count = 58720256;
  return cleared(launch(gate, up, out, count, stream));
}

#pragma GCC visibility pop

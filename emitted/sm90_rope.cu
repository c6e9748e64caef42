// rope of bf16 values, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_rope.cu -o libsm90_rope.so
//
// opengemm: version=1 op=rope entry=rope_bf16_4096_32_8_128_1_k_positions_s32 pair=0x6ccde01b checksum=ccdc6bb7
// problem: arch=sm_90a dtype=bf16 tokens=4096 heads=32 kv_heads=8 head_dim=128 k=bf16 positions=s32 k_out=bf16 vector=8
// call: tokens=4096 batch=1 q_batch_stride=16777216 q_token_stride=4096 q_head_stride=128 k_batch_stride=4194304 k_token_stride=1024 k_kv_head_stride=128 positions_batch_stride=4096 positions_token_stride=1 q_out_batch_stride=16777216 q_out_token_stride=4096 q_out_head_stride=128 k_out_batch_stride=4194304 k_out_token_stride=1024 k_out_kv_head_stride=128 theta=500000.0 offset=0
// config: threads=128 slots=2

#include "sm90_rope.cuh"
#if defined(OPENGEMM_PAIR) && OPENGEMM_PAIR != 0x6ccde01b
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
  Strided<const int32_t, 2> positions;
  Strided<Value, 3> q_out;
  Strided<Value, 3> k_out;
  int64_t tokens;
  int64_t batch;
  double theta;
  int64_t offset;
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

// A thread has two vectors of a head, which hold kVector pairs. It works out their angles once, and turns them in
// kSlots heads of a token. The heads of k are counted after those of q.
constexpr int kThreads = 128;
constexpr int kSlots = 2;
constexpr int kHalf = 64;
constexpr int kQueryHeads = 32;
constexpr int kHeads = kQueryHeads + 8;
constexpr int kHeadThreads = kHalf / kVector;
constexpr int kTokenThreads = kHeadThreads * ceil_div(kHeads, kSlots);

using Floats = Vector<float>;

__device__ __forceinline__ int col_of(int thread, int vector) { return thread * kVector + vector * kHalf; }
__device__ __forceinline__ float& member(Floats (&x)[2], int pair, int which) { return x[which][pair]; }

// Their angles are in one run.
constexpr int kRun = kVector;
__device__ __forceinline__ int angle_of(int thread, int) { return thread * kVector; }

struct Angles {
  Floats cos, sin;
};

// Each angle is `ratio` times the one before. They reach 100,000 radians, where a float is out by 0.004, so whole turns
// are taken off in double.
__device__ __forceinline__ Angles angles_at(double ratio, int64_t position, int thread) {
  Angles angles;
#pragma unroll
  for (int first = 0; first < kVector; first += kRun) {
    double turns = position * 0.15915494309189535, power = ratio;
#pragma unroll
    for (int bit = 1; bit < kHalf; bit *= 2, power *= power) {
      if (angle_of(thread, first) & bit) turns *= power;
    }
#pragma unroll
    for (int i = first; i < first + kRun; ++i, turns *= ratio) {
      sincospif(2 * static_cast<float>(turns - rint(turns)), &angles.sin[i], &angles.cos[i]);
    }
  }
  return angles;
}

__global__ void __launch_bounds__(kThreads) rope_kernel(const Arguments args, double ratio) {
  const uint64_t index = blockIdx.x * uint64_t{kThreads} + threadIdx.x;
  const int64_t batch = index / kTokenThreads / args.tokens, token = index / kTokenThreads % args.tokens;
  const int thread = index % kHeadThreads, first_head = index % kTokenThreads / kHeadThreads * kSlots;
  wait_for_previous_kernel();
  if (batch >= args.batch) return;

  const int64_t step = *args.positions[batch][token];
  Packed<Value> loaded[kSlots][2];
#pragma unroll
  for (int slot = 0, head = first_head; slot < kSlots && head < kHeads; ++slot, ++head) {
    const Value* from = head < kQueryHeads ? args.q[batch][token][head] : args.k[batch][token][head - kQueryHeads];
    loaded[slot][0] = load(from + col_of(thread, 0));
    loaded[slot][1] = load(from + col_of(thread, 1));
  }
  const Angles angles = angles_at(ratio, args.offset + step, thread);

#pragma unroll
  for (int slot = 0, head = first_head; slot < kSlots && head < kHeads; ++slot, ++head) {
    Floats x[2] = {unpack(loaded[slot][0]), unpack(loaded[slot][1])};
#pragma unroll
    for (int pair = 0; pair < kVector; ++pair) {
      const float a = member(x, pair, 0), b = member(x, pair, 1);
      const float cos = angles.cos[pair], sin = angles.sin[pair];
      member(x, pair, 0) = a * cos - b * sin;
      member(x, pair, 1) = a * sin + b * cos;
    }
    Value* to = head < kQueryHeads ? args.q_out[batch][token][head] : args.k_out[batch][token][head - kQueryHeads];
    store(to + col_of(thread, 0), x[0]);
    store(to + col_of(thread, 1), x[1]);
  }
}

cudaError_t enqueue_all(const Arguments& args, cudaStream_t stream) {
  const int64_t blocks = ceil_div(args.batch * args.tokens * kTokenThreads, kThreads);
  return enqueue(rope_kernel, blocks, kThreads, stream, args, pow(args.theta, -1.0 / kHalf));
}

cudaError_t launch(const void* q, const void* k, const void* positions, void* q_out, void* k_out, int64_t tokens,
                   int64_t batch, int64_t q_batch_stride, int64_t q_token_stride, int64_t q_head_stride,
                   int64_t k_batch_stride, int64_t k_token_stride, int64_t k_kv_head_stride,
                   int64_t positions_batch_stride, int64_t positions_token_stride, int64_t q_out_batch_stride,
                   int64_t q_out_token_stride, int64_t q_out_head_stride, int64_t k_out_batch_stride,
                   int64_t k_out_token_stride, int64_t k_out_kv_head_stride, double theta, int64_t offset,
                   cudaStream_t stream) {
  if (tokens < 0 || batch < 0) return cudaErrorInvalidValue;
  if (tokens == 0 || batch == 0) return cudaSuccess;
  const Arguments args = {
      .q = {static_cast<const Value*>(q), {q_batch_stride, q_token_stride, q_head_stride}},
      .k = {static_cast<const Value*>(k), {k_batch_stride, k_token_stride, k_kv_head_stride}},
      .positions = {static_cast<const int32_t*>(positions), {positions_batch_stride, positions_token_stride}},
      .q_out = {static_cast<Value*>(q_out), {q_out_batch_stride, q_out_token_stride, q_out_head_stride}},
      .k_out = {static_cast<Value*>(k_out), {k_out_batch_stride, k_out_token_stride, k_out_kv_head_stride}},
      .tokens = tokens,
      .batch = batch,
      .theta = theta,
      .offset = offset,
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

extern "C" int rope_bf16_4096_32_8_128_1_k_positions_s32_general(const void* q, const void* k, const void* positions,
    void* q_out, void* k_out, int64_t tokens, int64_t batch, int64_t q_batch_stride, int64_t q_token_stride,
    int64_t q_head_stride, int64_t k_batch_stride, int64_t k_token_stride, int64_t k_kv_head_stride,
    int64_t positions_batch_stride, int64_t positions_token_stride, int64_t q_out_batch_stride,
    int64_t q_out_token_stride, int64_t q_out_head_stride, int64_t k_out_batch_stride, int64_t k_out_token_stride,
    int64_t k_out_kv_head_stride, double theta, int64_t offset, cudaStream_t stream) {
  return cleared(launch(q, k, positions, q_out, k_out, tokens, batch, q_batch_stride, q_token_stride, q_head_stride,
                        k_batch_stride, k_token_stride, k_kv_head_stride, positions_batch_stride,
                        positions_token_stride, q_out_batch_stride, q_out_token_stride, q_out_head_stride,
                        k_out_batch_stride, k_out_token_stride, k_out_kv_head_stride, theta, offset, stream));
}

extern "C" int rope_bf16_4096_32_8_128_1_k_positions_s32(const void* q, const void* k, const void* positions,
                                                         void* q_out, void* k_out, cudaStream_t stream) {
  constexpr int64_t tokens = 4096;
  constexpr int64_t batch = 1;
  constexpr int64_t q_batch_stride = 16777216;
  constexpr int64_t q_token_stride = 4096;
  constexpr int64_t q_head_stride = 128;
  constexpr int64_t k_batch_stride = 4194304;
  constexpr int64_t k_token_stride = 1024;
  constexpr int64_t k_kv_head_stride = 128;
  constexpr int64_t positions_batch_stride = 4096;
  constexpr int64_t positions_token_stride = 1;
  constexpr int64_t q_out_batch_stride = 16777216;
  constexpr int64_t q_out_token_stride = 4096;
  constexpr int64_t q_out_head_stride = 128;
  constexpr int64_t k_out_batch_stride = 4194304;
  constexpr int64_t k_out_token_stride = 1024;
  constexpr int64_t k_out_kv_head_stride = 128;
  constexpr double theta = 500000.0;
  constexpr int64_t offset = 0;
  return cleared(launch(q, k, positions, q_out, k_out, tokens, batch, q_batch_stride, q_token_stride, q_head_stride,
                        k_batch_stride, k_token_stride, k_kv_head_stride, positions_batch_stride,
                        positions_token_stride, q_out_batch_stride, q_out_token_stride, q_out_head_stride,
                        k_out_batch_stride, k_out_token_stride, k_out_kv_head_stride, theta, offset, stream));
}

#pragma GCC visibility pop

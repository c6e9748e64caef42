// rms_norm of bf16 values, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_rms_norm.cu -o libsm90_rms_norm.so
//
// opengemm: version=1 op=rms_norm entry=rms_norm_bf16_16384_4096 pair=0x0a9bed92 checksum=4ea6e3be
// problem: arch=sm_90a dtype=bf16 rows=8192 cols=4096 weight=bf16 vector=8
// call: rows=16384 x_row_stride=4096 out_row_stride=4096 eps=1e-06
// config: row_threads=256

#include "sm90_rms_norm.cuh"
#if defined(OPENGEMM_PAIR) && OPENGEMM_PAIR != 0x0a9bed92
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
  Strided<const Value> x;
  const Value* weight;
  Strided<Value> out;
  int64_t rows;
  float eps;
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

// A team of threads takes a row. Vectors are dealt out to them in turn, and a thread's nth one is its slot n.
// The row stays in their registers from one pass to the next, so it is read once.

constexpr int kCols = 4096;
constexpr int kBlockThreads = 256;
constexpr int kTeamThreads = kBlockThreads;

#define TEAM_KERNEL __global__ void __launch_bounds__(kBlockThreads)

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

__device__ __forceinline__ int64_t team_index() {
  return (blockIdx.x * uint64_t{kBlockThreads} + threadIdx.x) / kTeamThreads;
}

__device__ __forceinline__ int thread_in_team() { return (blockIdx.x * kBlockThreads + threadIdx.x) % kTeamThreads; }

template <typename T, typename Combine>
__device__ __forceinline__ T across_row(T value, Combine combine) {
  return reduce_block<kBlockThreads / 32>(value, combine);
}

using Floats = Vector<float>;

template <typename Operand>
__device__ __forceinline__ float lane_of(const Operand& operand, int index) {
  if constexpr (std::is_arithmetic_v<Operand>) {
    return operand;
  } else {
    return operand[index];
  }
}

// Applies a function of single values to vectors. A scalar stands for a vector that is full of it.
template <typename Function, typename... Operands>
__device__ __forceinline__ Floats each(Function function, const Operands&... operands) {
  Floats result;
#pragma unroll
  for (int i = 0; i < kVector; ++i) result[i] = function(lane_of(operands, i)...);
  return result;
}

__device__ __forceinline__ Floats operator+(const Floats& a, const auto& b) {
  return each([](float x, float y) { return x + y; }, a, b);
}

__device__ __forceinline__ Floats operator-(const Floats& a, const auto& b) {
  return each([](float x, float y) { return x - y; }, a, b);
}

__device__ __forceinline__ Floats operator*(const Floats& a, const auto& b) {
  return each([](float x, float y) { return x * y; }, a, b);
}

template <typename Combine>
__device__ __forceinline__ float fold(const Floats& vector, Combine combine) {
  float result = vector[0];
#pragma unroll
  for (int i = 1; i < kVector; ++i) result = combine(result, vector[i]);
  return result;
}

constexpr int kSlots = ceil_div(kCols, kTeamThreads * kVector);

struct Place {
  int slot, col;
};

// One pass over this thread's share of a row.
template <typename Body>
__device__ __forceinline__ void for_each_place(Body body) {
  constexpr int kWholeSlots = kCols / (kTeamThreads * kVector);
#pragma unroll
  for (int slot = 0; slot < kWholeSlots; ++slot) body(Place{slot, (slot * kTeamThreads + thread_in_team()) * kVector});
  if constexpr (kWholeSlots < kSlots) {
    const int col = (kWholeSlots * kTeamThreads + thread_in_team()) * kVector;
    if (col < kCols) body(Place{kWholeSlots, col});
  }
}

template <typename T>
__device__ __forceinline__ Floats read(const T* row, Place at) {
  return unpack(load(row + at.col));
}

struct Row {
  Packed<Value> kept[kSlots] = {};

  __device__ explicit Row(const Value* row) {
    for_each_place([&](Place at) { kept[at.slot] = load(row + at.col); });
  }

  __device__ Floats operator[](Place at) const { return unpack(kept[at.slot]); }
};

// Reduces the vectors that a function gives for each place.
template <typename Combine, typename Function>
__device__ __forceinline__ float reduce_row(Combine combine, float start, Function function) {
  for_each_place([&](Place at) { start = combine(start, fold(function(at), combine)); });
  return across_row(start, combine);
}

__device__ __forceinline__ void rms_norm(const Arguments& args, int64_t row) {
  const Row x{args.x[row]};
  const float scale = rsqrtf(reduce_row(Sum(), 0, [&](Place at) { return x[at] * x[at]; }) / kCols + args.eps);
  for_each_place([&](Place at) { store(args.out[row] + at.col, x[at] * scale * read(args.weight, at)); });
}

TEAM_KERNEL rms_norm_kernel(const Arguments args) {
  wait_for_previous_kernel();
  if (team_index() < args.rows) rms_norm(args, team_index());
}

cudaError_t enqueue_rows(const Arguments& args, cudaStream_t stream) {
  const int64_t blocks = ceil_div(args.rows * kTeamThreads, kBlockThreads);
  return enqueue(rms_norm_kernel, blocks, kBlockThreads, stream, args);
}

cudaError_t launch(const void* x, const void* weight, void* out, int64_t rows, int64_t x_row_stride,
                   int64_t out_row_stride, float eps, cudaStream_t stream) {
  if (rows < 0) return cudaErrorInvalidValue;
  if (rows == 0) return cudaSuccess;
  const Arguments args = {
      .x = {static_cast<const Value*>(x), {x_row_stride}},
      .weight = static_cast<const Value*>(weight),
      .out = {static_cast<Value*>(out), {out_row_stride}},
      .rows = rows,
      .eps = eps,
  };
  return enqueue_rows(args, stream);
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

extern "C" int rms_norm_bf16_16384_4096_general(const void* x, const void* weight, void* out, int64_t rows,
                                                int64_t x_row_stride, int64_t out_row_stride, float eps,
                                                cudaStream_t stream) {
  return cleared(launch(x, weight, out, rows, x_row_stride, out_row_stride, eps, stream));
}

extern "C" int rms_norm_bf16_16384_4096(const void* x, const void* weight, void* out, cudaStream_t stream) {
  constexpr int64_t rows = 16384;
  constexpr int64_t x_row_stride = 4096;
  constexpr int64_t out_row_stride = 4096;
  constexpr float eps = 1e-06;
  return cleared(launch(x, weight, out, rows, x_row_stride, out_row_stride, eps, stream));
}

#pragma GCC visibility pop

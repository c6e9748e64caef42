// block, traced from torch, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC block.cu -o libblock.so
//
// opengemm: version=1 op=fused entry=block_bf16_40x64 pair=0x764f7bb2 checksum=6de48b4e
// problem: arch=sm_90a dtype=bf16 steps=xefdf40778fe125ec
// call: rows=40
// config: kernels=4
//
// What it computes, which `opengemm check` reads:
// step: def block
// step: x = input(;0, 32, 64, 1) bf16[rows, 64]
// step: weight = input(;1, 32, 64, 1) bf16[200, 64]
// step: gain = input(;2, 32, 1) bf16[200]
// step: grad_out = input(;3, 32, 200, 1) bf16[rows, 200]
// step: matmul_result = product(x, weight; 'bf16') bf16[rows, 200] stored
// step: 5 = gelu(matmul_result) bf16[rows, 200]
// step: hidden = tanh(5) bf16[rows, 200]
// step: 7 = mul(hidden, hidden) bf16[rows, 200]
// step: 8 = reduce(7; 'mean', 'last', 1) f32[rows, 1]
// step: 9 = cast(8) bf16[rows, 1]
// step: 10 = constant(;1e-06) f32[]
// step: 11 = add(9, 10) bf16[rows, 1]
// step: 12 = rsqrt(11) bf16[rows, 1]
// step: 13 = mul(hidden, 12) bf16[rows, 200]
// step: 14 = mul(13, gain) bf16[rows, 200] stored
// step: out = copy(14; 1) bf16[rows, 200]
// step: 16 = mul(grad_out, gain) bf16[rows, 200]
// step: 17 = mul(16, 12) bf16[rows, 200]
// step: 18 = mul(16, hidden) bf16[rows, 200]
// step: 19 = reduce(18; 'sum', 'last', 1) f32[rows, 1]
// step: 20 = cast(19) bf16[rows, 1]
// step: 21 = constant(;-0.5) f32[]
// step: 22 = mul(20, 21) bf16[rows, 1]
// step: 23 = mul(12, 12) bf16[rows, 1]
// step: 24 = mul(23, 12) bf16[rows, 1]
// step: 25 = mul(22, 24) bf16[rows, 1]
// step: 26 = expand(25) bf16[rows, 200]
// step: 27 = size(;200) f32[]
// step: 28 = div(26, 27) bf16[rows, 200]
// step: 29 = constant(;2.0) f32[]
// step: 30 = mul(hidden, 29) bf16[rows, 200]
// step: 31 = mul(28, 30) bf16[rows, 200]
// step: 32 = add(17, 31) bf16[rows, 200]
// step: 33 = cast(32) f32[rows, 200]
// step: 34 = constant(;1.0) f32[]
// step: 35 = cast(hidden) f32[rows, 200]
// step: 36 = mul(35, 35) f32[rows, 200]
// step: 37 = sub(34, 36) f32[rows, 200]
// step: 38 = mul(33, 37) f32[rows, 200]
// step: 39 = cast(38) bf16[rows, 200]
// step: 40 = gelu_slope(matmul_result) bf16[rows, 200]
// step: gelu_gradient_result = mul(39, 40) bf16[rows, 200] stored
// step: 42 = permute(weight; 1, 0) bf16[64, 200]
// step: 43 = product(gelu_gradient_result, 42; 'bf16') bf16[rows, 64] stored
// step: grad_x = copy(43; 2) bf16[rows, 64]
// step: 45 = permute(gelu_gradient_result; 1, 0) bf16[200, rows]
// step: 46 = permute(x; 1, 0) bf16[64, rows]
// step: 47 = product(45, 46; 'bf16') bf16[200, 64] stored
// step: grad_weight = copy(47; 3) bf16[200, 64]
// step: 49 = mul(grad_out, 13) bf16[rows, 200]
// step: 50 = reduce(49; 'sum', 'first', 1) f32[1, 200]
// step: 51 = cast(50) bf16[1, 200] stored
// step: 52 = reshape(51) bf16[200]
// step: grad_gain = copy(52; 4) bf16[200]

#include "block.cuh"
#if defined(OPENGEMM_PAIR) && OPENGEMM_PAIR != 0x764f7bb2
#error "this file and its header were emitted for different kernels; emit the pair again"
#endif

#include <cuda.h>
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

// The kernels, in the order of their launches:
//
//   Kernel 1: matmul
//     from x, weight to matmul_result
//   Kernel 2: gelu, tanh, square, mean, add, rsqrt, mul, mul gradient, rsqrt ...
//     from matmul_result, gain, grad_out to out, gelu_gradient_result, grad_gain
//   Kernel 3: matmul gradient
//     from gelu_gradient_result, weight to grad_x
//   Kernel 4: matmul gradient
//     from gelu_gradient_result, x to grad_weight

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

// How many clusters of this launch the current device runs at once. The query is slow, hence the memo.
template <auto kKernel>
cudaError_t resident_clusters(Launch launch, int* clusters) {
  constexpr int kRememberedDevices = 64;
  thread_local int remembered[kRememberedDevices];
  int device;
  RETURN_IF_FAILED(cudaGetDevice(&device));
  *clusters = device < kRememberedDevices ? remembered[device] : 0;
  if (*clusters > 0) return cudaSuccess;
  launch.cluster_size = max(launch.cluster_size, 1);  // the query needs one
  cudaLaunchAttribute attributes[2] = {};
  const cudaLaunchConfig_t config = launch.config(attributes);
  RETURN_IF_FAILED(cudaOccupancyMaxActiveClusters(clusters, kKernel, &config));
  if (device < kRememberedDevices) remembered[device] = *clusters;
  return *clusters > 0 ? cudaSuccess : cudaErrorLaunchOutOfResources;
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

  __device__ void advance() {
    if (++slot == kSlots) {
      slot = 0;
      parity ^= 1;
    }
  }

  __device__ void skip(uint32_t count) {
    parity ^= (slot + count) / kSlots % 2;
    slot = (slot + count) % kSlots;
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
  int row, col, matrix = 0;
};

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void tma_load(void* to, const CUtensorMap& map, Corner at, uint32_t arrived) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4}], [%2];"
               ::"r"(shared_address(to)), "l"(&map), "r"(arrived),
                 "r"(at.col), "r"(at.row)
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
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%4, %5}], [%2], %3;"
               ::"r"(shared_address(to)), "l"(&map), "r"(arrived), "l"(l2_policy(true)),
                 "r"(at.col), "r"(at.row)
               : "memory");
}

// Reads the box once, and delivers it and its credit to each CTA whose rank's bit is set.
__device__ __forceinline__ void tma_multicast(void* to, const CUtensorMap& map, Corner at, uint32_t arrived,
                                              uint16_t ranks) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%4, %5}], [%2], %3;"
               ::"r"(shared_address(to)), "l"(&map), "r"(arrived), "h"(ranks),
                 "r"(at.col), "r"(at.row)
               : "memory");
}

// Has L2 fetch a box.
__device__ __forceinline__ void tma_prefetch(const CUtensorMap& map, Corner at, uint64_t policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%2, %3}], %1;"
               ::"l"(&map), "l"(policy), "r"(at.col), "r"(at.row));
}

__device__ __forceinline__ void tma_store(const CUtensorMap& map, Corner at, const void* from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
               ::"l"(&map), "r"(shared_address(from)), "r"(at.col), "r"(at.row)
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
                              uint32_t box_cols, int swizzle_bytes) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  if (encode == nullptr) return cudaErrorInsufficientDriver;

  constexpr int kRank = 2;
  using Size = cuuint64_t;
  const Size extent[] = {Size(matrix.cols), Size(matrix.rows), Size(matrix.count), Size(matrix.batches)};
  const Size stride[] = {Size(matrix.row_bytes), Size(matrix.count > 1 ? matrix.matrix_bytes : 32),
                         Size(matrix.batches > 1 ? matrix.batch_bytes : 32)};
  const cuuint32_t box[] = {box_cols, box_rows, 1, 1}, every_element[] = {1, 1, 1, 1};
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

// ---- Strips ----
//
// mma.sync, wgmma and tcgen05.ld all leave a warp with strips of 16 rows of sums. Of each 8 x 8 square of a strip, a
// lane has two neighbours in one row.

constexpr int kStripRows = 16;

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }

// Where in a strip register i of a lane lies.
__device__ __forceinline__ int row_of(int i, int lane) { return lane / 4 + 8 * (i / 2 % 2); }
__device__ __forceinline__ int col_of(int i, int lane) { return 8 * (i / 4) + 2 * (lane % 4) + i % 2; }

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
  // Fitted so that the result is within 2e-7.
  constexpr float kTerms[] = {-7.323074e-4f, 7.953728e-3f, -5.3205013e-2f, -0.4589349f, -1.1511449f, -0.9999991f};
  float exponent = 2.9040895e-5f;
  const float t = fminf(fabsf(x), 6);
#pragma unroll
  for (const float term : kTerms) exponent = fmaf(exponent, t, term);
  return fmaf(-t, two_to_the(exponent), relu(x));
}

// The normal distribution's tail is its density times a polynomial, within 1e-7 (Abramowitz and Stegun, 26.2.17).
__device__ __forceinline__ float gelu_slope(float x) {
  const float density = 0.398942280f * two_to_the(-0.5f * kLog2E * x * x);
  const float t = __fdividef(1, fmaf(0.2316419f, fabsf(x), 1));
  constexpr float kTerms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
  float ratio = 1.330274429f;
#pragma unroll
  for (const float term : kTerms) ratio = fmaf(ratio, t, term);
  const float tail = density * t * ratio;
  return (x < 0 ? tail : 1 - tail) + x * density;
}

// 1 / (1 + 2^exponent)
__device__ __forceinline__ float logistic(float exponent) {
  float result = 1 + two_to_the(exponent);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
  return result;
}

// Within 2e-6 of itself, in half of tanhf's instructions. Near 0 the difference would cancel, so the series serves.
__device__ __forceinline__ float hyperbolic_tangent(float x) {
  const float series = x * fmaf(x * x, fmaf(x * x, 2 / 15.0f, -1 / 3.0f), 1);
  const float difference = fmaf(-2, logistic(2 * kLog2E * x), 1);
  return fabsf(x) < 0.15f ? series : difference;
}

// ---- Clusters ----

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

// ---- st.async ----

// Writes four words to a CTA of the cluster, and credits their bytes to a barrier there. As with TMA's multicast, a
// plain wait on that barrier shows them: they lie in the waiter's own shared memory.
template <typename Word>
__device__ __forceinline__ void send_to_cta(uint32_t to, const Word* words, uint32_t arrived) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(to), "r"(arrived), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Floats go in their own kind of register: a cast to bits would make ptxas wait after each wgmma that sums them.
__device__ __forceinline__ void send_to_cta(uint32_t to, const float* words, uint32_t arrived) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(to), "r"(arrived), "f"(words[0]), "f"(words[1]), "f"(words[2]), "f"(words[3])
               : "memory");
}

// ======== Kernel 1: matmul ========
//
// C[M, 200] = A[M, 64] * B[200, 64]^T, bf16 in, bf16 out, for sm_90a.
// Knobs: block_m=64 block_n=8 stages=11 multipliers=1 stream_b=true

namespace kernel1_matmul {

// Warpgroup 0 is the producer: one of its threads fills a ring of stages by TMA, each with one step of K.
// Warpgroup 1 is the consumer. It multiplies, and then stores the tile.
//
//   barrier              arrivals                                  waited on by
//   stage_full[s]        the producer, plus TMA's bytes            consumers
//   stage_empty[s]       each warp of the patch that reads it      the producer

// ---- Shape ----
//
// The tensor cores compute D = X * Y^T, one tile at a time.
// Here X is A and Y is B, so D is C.

constexpr int kN = 200;
constexpr int kK = 64;
constexpr int kLargestSize = 1 << 30;  // keeps every coordinate within an int

using Accumulator = float;
using Output = uint16_t;  // the bits of a bf16

constexpr int kTileRows = 64;
constexpr int kTileCols = 8;

// A cluster of CTAs computes a patch of adjacent tiles, which here is just one.
constexpr int kPatchRows = 1;  // in tiles
constexpr int kPatchCols = 1;
constexpr int kPatchTiles = kPatchRows * kPatchCols;
constexpr int kSplitK = 1;  // CTAs that share a tile, each taking a range of K
constexpr int kClusterSize = kPatchTiles * kSplitK;
constexpr int kBandPatches = 32;  // see Schedule

constexpr int kStepBytes = 128;  // of each row, per stage: the width of the widest swizzle
constexpr int kStepK = 64;  // the values that they hold
constexpr int kSteps = (kK + kStepK - 1) / kStepK;
constexpr int kStages = 11;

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
__device__ __forceinline__ void mma(float (&d)[4], uint64_t x, uint64_t y, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %6, 0;"
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3"
      "}, %4, %5, p, 1, 1, 0, 0; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "l"(x), "l"(y), "r"(static_cast<uint32_t>(accumulate)));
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

// ---- Warps ----

constexpr int kConsumers = 1;  // warpgroups
constexpr int kProducerWarps = 4;
constexpr int kThreads = 32 * kProducerWarps + 128 * kConsumers;
constexpr int kTileWarps = 4 * kConsumers;  // warps that work on one tile
constexpr int kSlabRows = 64;
constexpr int kSlabs = kTileRows / (kStripRows * kTileWarps);  // per warpgroup
static_assert(kSlabs * kStripRows * kTileWarps == kTileRows, "a warpgroup takes whole slabs");
constexpr int kStripRegisters = kStripRows * kTileCols / 32;  // a warp has one strip of each
using Strip = Accumulator[kStripRegisters];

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

struct Steps {
  int first, end;
};

// Those of a tile that fall to part `split` of its kSplitK.
__device__ __forceinline__ Steps share_of(int steps, int split) {
  return {steps * split / kSplitK, steps * (split + 1) / kSplitK};
}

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

// What the kernel is told of one call.
struct Arguments {
  CUtensorMap x, y, x_edge, y_edge;
  CUtensorMap d;
  Schedule schedule;
};

// ---- Storing ----

using Result = Accumulator;  // before it is rounded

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

// Each warp sends its rows out in pieces, through a ring of buffers of its own. So warps never wait for each other,
// and the last pieces of a tile are still on their way while the next tile is multiplied.
constexpr int kPieceBytes = 16;  // per row
constexpr int kPieceCols = kPieceBytes / sizeof(Output);
constexpr int kPieceBuffers = 1;  // as many as fit beside the stages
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

  __device__ void send(int lane, const CUtensorMap& map, Corner at) {
    hand_over_to_tma();
    if (lane == 0) tma_store(map, at, &buffers[ring.slot]);
    ring.advance();
  }

  // Shared memory must outlive the stores that read it.
  __device__ void finish(int lane) {
    if (lane == 0) wait_for_tma_stores<0>();
  }
};

__device__ __forceinline__ void store_strip(const Strip& d, const Arguments& arguments, PieceWriter& writer,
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
    writer.send(lane, arguments.d, {strip.row, strip.col + 2 * first});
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
  Piece pieces[4 * kConsumers][kPieceBuffers];
  Barrier stage_full[kStages];
  Barrier stage_empty[kStages];
};

// This CTA's share of the work.
struct Work {
  int rank = blockIdx.x % kClusterSize;
  int place = rank % kPatchTiles;  // which tile of each patch
  int first_patch = blockIdx.x / kClusterSize;
  int patch_stride = gridDim.x / kClusterSize;
  int split = kSplitK > 1 ? rank / kPatchTiles : 0;  // which part of K
};

// ---- Producer ----

constexpr int kBoxCols = kStepK;

// What TMA has to know of each operand.
//
//   kRows, kSharers  a stage holds kRows rows, which kSharers CTAs need. Each loads a slice and multicasts it
//   kIsTransposed    it lies in squares: a row for each value of K, with kStepK values along M or N
//   kHasEdge         the box that would cross its last row has a map of its own, cut to fit
//   kIsStack         each product has its own matrix
//   kIsReadOnce      L2 may evict it first
struct X {
  static constexpr int kRows = kTileRows, kSharers = kPatchCols;
  static constexpr bool kIsTransposed = false, kHasEdge = true, kIsStack = false, kIsReadOnce = false;
};

struct Y {
  static constexpr int kRows = kTileCols, kSharers = kPatchRows;
  static constexpr bool kIsTransposed = false, kHasEdge = true, kIsStack = false, kIsReadOnce = true;
};

template <typename Operand>
constexpr int kBoxRows = (Operand::kIsTransposed ? kStepK : Operand::kRows) / Operand::kSharers;

template <typename Operand>
constexpr int kSquareBytes = Operand::kIsTransposed ? kStepK * kStepBytes : 0;

// Where a step starts in the operands' maps.
struct Depth {
  int matrix, k;
};

__device__ __forceinline__ Depth depth_of(const Tile& tile, int step) { return {tile.matrix, step * kBoxCols}; }

// Starts to load one step of the slice that lies `slice` rows into the stage. The stage starts at row `first`.
template <typename Operand>
__device__ __forceinline__ void load_slice(uint8_t (*stage)[kStepBytes], const CUtensorMap& map, int first, int slice,
                                           Depth depth, uint32_t arrived, uint16_t sharers, int rows = Operand::kRows) {
  const auto load = [&](void* to, int row, int col) {
    const Corner at = {row, col, Operand::kIsStack ? depth.matrix : 0};
    if constexpr (Operand::kSharers > 1) tma_multicast(to, map, at, arrived, sharers);
    else if constexpr (Operand::kIsReadOnce) tma_stream(to, map, at, arrived);
    else tma_load(to, map, at, arrived);
  };
  if constexpr (Operand::kIsTransposed) {
    for (int i = 0; i < Operand::kRows; i += kStepK) {
      if (i == 0 || i < rows) load(stage[i + slice], depth.k + slice, first + i);
    }
  } else {
    load(stage[slice], first + slice, depth.k);
  }
}

// TMA can fill the rows beyond a matrix with zeros, but that is slower than loading real ones. Hence the edge's map.
// The rest of its stage keeps whatever it held, which reaches only elements of D that are never stored.
template <typename Operand>
cudaError_t encode_operand(CUtensorMap* whole, CUtensorMap* edge, Matrix matrix, int box_rows = kBoxRows<Operand>) {
  constexpr CUtensorMapDataType kType = CU_TENSOR_MAP_DATA_TYPE_UINT16;
  RETURN_IF_FAILED(encode_tensor_map(whole, kType, matrix, box_rows, kBoxCols, kStepBytes));
  const int edge_rows = Operand::kHasEdge ? matrix.rows % box_rows : 0;
  return edge_rows == 0 ? cudaSuccess : encode_tensor_map(edge, kType, matrix, edge_rows, kBoxCols, kStepBytes);
}

cudaError_t encode_inputs(Arguments* arguments, Matrix x, Matrix y) {
  RETURN_IF_FAILED(encode_operand<X>(&arguments->x, &arguments->x_edge, x));
  RETURN_IF_FAILED(encode_operand<Y>(&arguments->y, &arguments->y_edge, y));
  return cudaSuccess;
}

// An operand's part in one tile, which starts at row `first` of its `end`.
template <typename Operand>
struct Source {
  const CUtensorMap &whole, &edge;
  int first, end, slice;
  uint16_t sharers;
  int tile_rows = Operand::kRows;
  const CUtensorMap& map = !Operand::kHasEdge || first + slice + tile_rows / Operand::kSharers <= end ? whole : edge;
  int rows = Operand::kHasEdge ? max(0, min(end - first, tile_rows)) : tile_rows;  // that the stage gets

  __device__ __forceinline__ void load(uint8_t (*stage)[kStepBytes], Depth depth, Barrier& full) const {
    if (Operand::kHasEdge && first + slice >= end) return;
    load_slice<Operand>(stage, map, first, slice, depth, full.address(), sharers, tile_rows);
  }
};

__device__ __forceinline__ void load_tiles(const Arguments& arguments, const Work& work, Shared& shared) {
  const Schedule& d = arguments.schedule;
  const int x_slice = work.place % kPatchCols * kBoxRows<X>;
  const int y_slice = work.place / kPatchCols * kBoxRows<Y>;
  // Sets of CTAs, one bit for each rank.
  constexpr int kFirstColumn = ((1 << kPatchTiles) - 1) / ((1 << kPatchCols) - 1);  // every kPatchCols-th bit
  const uint16_t same_row = ((1 << kPatchCols) - 1) << (work.rank - work.place % kPatchCols);
  const uint16_t same_col = kFirstColumn << (work.rank - work.place / kPatchCols * kPatchCols);
  Ring<kStages> ring;
  for (int patch = work.first_patch; patch < d.patches(); patch += work.patch_stride) {
    const Tile tile = d.tile(patch, work.place);
    const Source<X> x = {arguments.x, arguments.x_edge, tile.row, d.rows, x_slice, same_row};
    const Source<Y> y = {arguments.y, arguments.y_edge, tile.col, d.cols, y_slice, same_col};
    const Steps steps = share_of(tile.steps(), work.split);

    for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
      Stage& stage = shared.stages[ring.slot];
      Barrier& full = shared.stage_full[ring.slot];
      shared.stage_empty[ring.slot].wait(ring.parity ^ 1);  // the previous lap's; the first lap passes at once
      full.arrive_expecting((x.rows + y.rows) * kStepBytes);
      x.load(stage.x, depth_of(tile, step), full);
      y.load(stage.y, depth_of(tile, step), full);
    }
  }
}

// ---- Consumers ----

// Tells each producer that writes to this stage that this warp has finished with it.
__device__ __forceinline__ void release_stage(Barrier& empty, const Work&, int lane) {
  if (lane == 0) empty.arrive();
}

// Adds one stage's product to a slab, 32 bytes of K at a time. In a transposed operand each value of K has a row.
template <int kRegisters>
__device__ __forceinline__ void multiply_step(Accumulator (&d)[kRegisters], uint64_t x, uint64_t y, bool accumulate) {
#pragma unroll
  for (int byte = 0; byte < kStepBytes; byte += 32) {
    const int x_offset = X::kIsTransposed ? byte * kStepK : byte, y_offset = Y::kIsTransposed ? byte * kStepK : byte;
    mma(d, x + x_offset / 16, y + y_offset / 16, accumulate || byte > 0);
  }
}

template <typename Operand>
__device__ __forceinline__ uint64_t descriptor_of(const void* rows) {
  return describe<kStepBytes>(rows) | kPanelStride<kSquareBytes<Operand>>;
}

// Starts one stage's MMAs.
__device__ __forceinline__ void multiply_stage(Strip (&d)[kSlabs], const Stage& stage, int first_row, bool accumulate) {
  begin_mmas();
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    const uint64_t x = descriptor_of<X>(stage.x[first_row + slab * kSlabRows]);
    multiply_step(d[slab], x, descriptor_of<Y>(stage.y), accumulate);
  }
  commit_mmas();
}

// `warp` counts from the first consumer warp.
__device__ __forceinline__ void multiply_tiles(const Arguments& arguments, const Work& work, Shared& shared, int warp) {
  const int lane = threadIdx.x % 32;
  const int patches = arguments.schedule.patches();
  PieceWriter writer = {shared.pieces[warp]};
  Ring<kStages> ring;
  Strip d[kSlabs] = {};
  const int first_row = warp / 4 * kSlabs * kSlabRows;

  for (int patch = work.first_patch; patch < patches; patch += work.patch_stride) {
    const Tile tile = arguments.schedule.tile(patch, work.place);
    const Steps steps = share_of(tile.steps(), work.split);

    // The main loop. One step stays in flight while the stage before it is released, so the tensor cores never idle.
    uint32_t previous_slot = 0;
    for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
      shared.stage_full[ring.slot].wait(ring.parity);
      multiply_stage(d, shared.stages[ring.slot], first_row, step > steps.first);
      wait_for_mmas<1>();
      if (step > steps.first) release_stage(shared.stage_empty[previous_slot], work, lane);
      previous_slot = ring.slot;
    }
    wait_for_mmas<0>();
    release_stage(shared.stage_empty[previous_slot], work, lane);
    pin(d);

#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Tile strip = tile.moved(first_row + slab * kSlabRows + warp % 4 * kStripRows, 0);
      store_strip(d[slab], arguments, writer, strip, lane);
    }
  }
  writer.finish(lane);
}

// ---- Kernel ----

__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Arguments arguments) {
  Shared& shared = shared_memory<Shared>();
  const Work work;
  const int warp = warp_index();

  if (warp == 0 && elect_one()) {
    prefetch_tensor_map(arguments.x);
    if (X::kHasEdge && arguments.schedule.rows % kBoxRows<X> != 0) {
      prefetch_tensor_map(arguments.x_edge);
    }
    prefetch_tensor_map(arguments.y);
    if (Y::kHasEdge && arguments.schedule.cols % kBoxRows<Y> != 0) {
      prefetch_tensor_map(arguments.y_edge);
    }
    prefetch_tensor_map(arguments.d);
  }
  if (warp == 1 && elect_one()) {
    for (Barrier& full : shared.stage_full) full.init(1);
    for (Barrier& empty : shared.stage_empty) empty.init(kTileWarps * kPatchTiles);
    publish_barriers();
  }
  __syncthreads();
  wait_for_previous_kernel();

  if (warp < kProducerWarps) {
    if (warp == 0 && elect_one()) load_tiles(arguments, work, shared);
  } else {
    multiply_tiles(arguments, work, shared, warp - kProducerWarps);
  }
}

// ---- Launch ----

cudaError_t launch(const void* a, const void* b, void* out, int64_t m, int64_t a_row_stride, int64_t b_row_stride,
                   int64_t out_row_stride, cudaStream_t stream) {
  if (m < 0 || m > kLargestSize) return cudaErrorInvalidValue;
  if (m == 0) return cudaSuccess;
  RETURN_IF_FAILED((allow_shared_memory<gemm_kernel, sizeof(Shared)>()));

  Matrix a_matrix = {a, m, kK, a_row_stride * 2};
  Matrix b_matrix = {b, kN, kK, b_row_stride * 2};

  Arguments arguments;
  arguments.schedule = {static_cast<int>(m), kN};

  const int patches = arguments.schedule.patches();
  Launch grid = {int64_t{patches} * kClusterSize, kThreads, stream, sizeof(Shared), /* is_dependent */ true};
  int resident;
  RETURN_IF_FAILED(resident_clusters<gemm_kernel>(grid, &resident));
  // The kernel is persistent. Launch the fewest clusters that need no more rounds than a full device would.
  grid.blocks = ceil_div(patches, ceil_div(patches, resident)) * kClusterSize;

  RETURN_IF_FAILED(encode_inputs(&arguments, a_matrix, b_matrix));
  constexpr int64_t kOutputBytes = sizeof(Output);
  const Matrix d = {out, m, kN, out_row_stride * kOutputBytes};
  constexpr CUtensorMapDataType kOutputType = CU_TENSOR_MAP_DATA_TYPE_UINT16;
  RETURN_IF_FAILED(encode_tensor_map(&arguments.d, kOutputType, d, kStripRows, kPieceCols, kPieceBytes));
  return grid.run(gemm_kernel, arguments);
}

}  // namespace kernel1_matmul

// ======== Kernel 2: gelu, tanh, square, mean, add, rsqrt, mul, mul gradient, rsqrt ... ========
//
// Rows of 200, for sm_90a.
// Knobs: row_threads=32 teams=4224

namespace kernel2_gelu_tanh_square {

// A team of threads takes a row. Vectors are dealt out to them in turn, and a thread's nth one is its slot n.
// The row stays in their registers from one pass to the next, so it is read once.
// A team goes on to further rows, and keeps totals over them. A second kernel folds the teams' totals. There are no
// atomics, so every run gives the same bits.

// ---- Teams ----

constexpr int kVector = 8;  // columns in one access
constexpr int kTeamThreads = 32;
constexpr int kBlockThreads = 128;

#define TEAM_KERNEL __global__ void __launch_bounds__(kBlockThreads, 1)

__device__ __forceinline__ int64_t team_index() {
  return (blockIdx.x * uint64_t{kBlockThreads} + threadIdx.x) / kTeamThreads;
}

__device__ __forceinline__ int thread_in_team() { return (blockIdx.x * kBlockThreads + threadIdx.x) % kTeamThreads; }

template <typename T, typename Combine>
__device__ __forceinline__ T across_row(T value, Combine combine) {
  const uint32_t team = 0xffffffff >> (32 - kTeamThreads) << (threadIdx.x % 32 - thread_in_team());
  return reduce_lanes<kTeamThreads>(value, combine, team);
}

constexpr int kParts = 1;  // of a row, each for a team of its own
constexpr int kMostSlots = 1;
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
  const Bf16* matmul_result;
  const Bf16* gain;
  const Bf16* grad_out;
  Bf16* out;
  Bf16* gelu_gradient_result;
  Bf16* grad_gain;
  int64_t row_count;
};

struct Totals {
  Vector<float, kVector> grad_gain[kSlots<200>];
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

// ---- gelu, tanh, square, mean, add, rsqrt, mul, mul gradient, rsqrt ... ----

// What is loaded ahead of the arithmetic.
struct Kept {
  Packed<Bf16, 8> matmul_result[kSlots<200>];
  Packed<Bf16, 8> grad_out[kSlots<200>];
};

__device__ __forceinline__ Kept load_kept(const Tensors& args, int64_t row, int part) {
  Kept kept = {};
  for_each_place<200>(part, [&](Place at) {
    kept.matmul_result[at.slot] = load<8>(args.matmul_result + row * 200 + at.col);
    kept.grad_out[at.slot] = load<8>(args.grad_out + row * 200 + at.col);
  });
  return kept;
}

__device__ __forceinline__ void compute(const Tensors& args, int64_t row, int part, const Kept& kept, Totals& totals) {
  float sum = 0.0f;
  float sum_2 = 0.0f;
  for_each_place<200>(part, [&](Place at) {
    const auto matmul_result = unpack(kept.matmul_result[at.slot]);
    const auto grad_out = unpack(kept.grad_out[at.slot]);
    const auto gain = unpack(load<8>(args.gain + at.col));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float hidden = hyperbolic_tangent(gelu(matmul_result[i]));
      sum += hidden * hidden;
      sum_2 += grad_out[i] * gain[i] * hidden;
    }
  });
  reduce_across_row(Sum(), sum, sum_2);
  const float t = rsqrtf(sum / 200.0f + 1e-06f);
  const float t_2 = sum_2 * -0.5f * (t * t * t) / 200.0f;
  for_each_place<200>(part, [&](Place at) {
    const auto matmul_result = unpack(kept.matmul_result[at.slot]);
    const auto gain = unpack(load<8>(args.gain + at.col));
    const auto grad_out = unpack(kept.grad_out[at.slot]);
    Vector<float, 8> out;
    Vector<float, 8> gelu_gradient_result;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float hidden = hyperbolic_tangent(gelu(matmul_result[i]));
      const float t_3 = hidden * t;
      const float t_4 = grad_out[i] * gain[i] * t + t_2 * (hidden * 2.0f);
      out[i] = t_3 * gain[i];
      gelu_gradient_result[i] = t_4 * (1.0f - hidden * hidden) * gelu_slope(matmul_result[i]);
      totals.grad_gain[at.slot][i] += grad_out[i] * t_3;
    }
    store(args.out + row * 200 + at.col, out);
    store(args.gelu_gradient_result + row * 200 + at.col, gelu_gradient_result);
  });
}

// ---- Kernel ----

constexpr int kMostTeams = 4224;

// Rows that are `period` apart belong together. Each such set is dealt out to as many teams as there are `runs`.
struct Partials {
  int64_t period, runs;
  float* grad_gain;  // [runs][period][200]
  size_t bytes = 0;

  Partials(const Tensors& args, void* workspace, int64_t teams) : period(1) {
    runs = period == 0 ? 0 : min(args.row_count / period, max(teams / (period * kParts), int64_t{1}));
    take(&this->grad_gain, 200, workspace);
  }

  template <typename T>
  void take(T** part, int cols, void* workspace) {
    *part = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(workspace) + bytes);
    bytes += ceil_div(runs * period * cols * sizeof(T), 256) * 256;
  }
};

TEAM_KERNEL gelu_tanh_square_kernel(const Tensors args, const Partials partials) {
  wait_for_previous_kernel();
  const int64_t first = team_index() / kParts, stride = partials.runs * partials.period;
  const int part = team_index() % kParts;
  if (first >= stride) return;
  Totals totals;
  for (auto& vector : totals.grad_gain) {
    for (auto& total : vector.values) total = 0.0f;
  }

  // The next row is on its way while this one is worked on.
  Kept kept = load_kept(args, first, part);
  for (int64_t row = first; row < args.row_count; row += stride) {
    const Kept next = load_kept(args, row + stride < args.row_count ? row + stride : row, part);
    compute(args, row, part, kept, totals);
    kept = next;
  }

  for_each_place<200>(part, [&](Place at) {
    store(partials.grad_gain + first * 200 + at.col, totals.grad_gain[at.slot]);
  });
}

// A block folds kFoldCols columns: first down the runs in kFoldLanes interleaved sets, and then across those.
constexpr int kFoldCols = 1, kFoldLanes = 256 / kFoldCols;
constexpr int kFolds = 1;  // results, which take the blocks in turn

template <typename T, typename Combine, typename Finish>
__device__ __forceinline__ void fold(const T* partials, int64_t runs, int64_t cols, T total, Combine combine,
                                     Finish finish) {
  __shared__ T totals[kFoldLanes][kFoldCols];
  const int lane = threadIdx.x / kFoldCols, place = threadIdx.x % kFoldCols;
  const int64_t col = blockIdx.x / kFolds * int64_t{kFoldCols} + place;
#pragma unroll 8
  for (int64_t run = col < cols ? lane : runs; run < runs; run += kFoldLanes) {
    total = combine(total, partials[run * cols + col]);
  }
  totals[lane][place] = total;
  __syncthreads();
  if (lane > 0 || col >= cols) return;
  for (int other = 1; other < kFoldLanes; ++other) total = combine(total, totals[other][place]);
  finish(col, total);
}

__global__ void __launch_bounds__(kFoldCols * kFoldLanes) fold_kernel(const Tensors args, const Partials partials) {
  wait_for_previous_kernel();
  if (blockIdx.x % kFolds == 0) {
    const auto finish = [&](int64_t col, float total) {
      args.grad_gain[col] = static_cast<Bf16>(total);
    };
    fold<float>(partials.grad_gain, partials.runs, partials.period * 200, 0.0f, Sum(), finish);
  }
}

size_t workspace_bytes(int64_t row_count) {
  Tensors args = {};
  args.row_count = row_count;
  return Partials(args, nullptr, kMostTeams).bytes;
}

cudaError_t launch_and_fold(const Tensors& args, void* workspace, cudaStream_t stream) {
  Launch grid = {kTeamThreads, kBlockThreads, stream, 0, true};
  int teams = kMostTeams;
  // Teams beyond those that the device holds at once would wait for a second round.
  Launch query = grid;
  query.cluster_size = ceil_div(kTeamThreads, kBlockThreads);
  RETURN_IF_FAILED(resident_clusters<gelu_tanh_square_kernel>(query, &teams));
  teams = min(teams * ceil_div(kBlockThreads, kTeamThreads), kMostTeams);
  const Partials partials(args, workspace, teams);
  if (partials.period == 0) return cudaSuccess;
  grid.blocks = ceil_div(partials.runs * partials.period * kParts * kTeamThreads, kBlockThreads);
  if (grid.blocks > 0) RETURN_IF_FAILED(grid.run(gelu_tanh_square_kernel, args, partials));
  const int64_t folders = ceil_div(partials.period * 200, kFoldCols) * kFolds;
  return Launch{folders, kFoldCols * kFoldLanes, stream, 0, true}.run(fold_kernel, args, partials);
}

#undef TEAM_KERNEL

cudaError_t launch(const void* matmul_result, const void* gain, const void* grad_out, void* out,
                   void* gelu_gradient_result, void* grad_gain, int64_t row_count, void* workspace,
                   cudaStream_t stream) {
  if (row_count < 0) return cudaErrorInvalidValue;
  const Tensors args = {
      static_cast<const Bf16*>(matmul_result),
      static_cast<const Bf16*>(gain),
      static_cast<const Bf16*>(grad_out),
      static_cast<Bf16*>(out),
      static_cast<Bf16*>(gelu_gradient_result),
      static_cast<Bf16*>(grad_gain),
      row_count,
  };
  return launch_and_fold(args, workspace, stream);
}

}  // namespace kernel2_gelu_tanh_square

// ======== Kernel 3: matmul gradient ========
//
// C[M, 64] = A[M, 200] * B[64, 200]^T, bf16 in, bf16 out, for sm_90a.
// Knobs: block_m=8 block_n=64 stages=11 swap_ab=true split_k=4 multipliers=1

namespace kernel3_matmul_gradient {

// Warpgroup 0 is the producer: one of its threads fills a ring of stages by TMA, each with one step of K.
// Warpgroup 1 is the consumer. It multiplies, and then stores the tile.
//
//   barrier              arrivals                                  waited on by
//   stage_full[s]        the producer, plus TMA's bytes            consumers
//   stage_empty[s]       each warp of the patch that reads it      the producer
//   partials_arrived[w]  warp w, plus the other parts' bytes       warp w, in the CTA that sums its rows

// ---- Shape ----
//
// The tensor cores compute D = X * Y^T, one tile at a time.
// Here X is B and Y is A, so D is the transpose of C: a tile's columns can be few, and its rows cannot.

constexpr int kN = 64;
constexpr int kK = 200;
constexpr int kLargestSize = 1 << 30;  // keeps every coordinate within an int

using Accumulator = float;
using Output = uint16_t;  // the bits of a bf16

constexpr int kTileRows = 64;
constexpr int kTileCols = 8;

// A cluster of CTAs computes a patch of adjacent tiles, which here is just one.
constexpr int kPatchRows = 1;  // in tiles
constexpr int kPatchCols = 1;
constexpr int kPatchTiles = kPatchRows * kPatchCols;
constexpr int kSplitK = 4;  // CTAs that share a tile, each taking a range of K
constexpr int kClusterSize = kPatchTiles * kSplitK;
constexpr int kBandPatches = 32;  // see Schedule

constexpr int kStepBytes = 128;  // of each row, per stage: the width of the widest swizzle
constexpr int kStepK = 64;  // the values that they hold
constexpr int kSteps = (kK + kStepK - 1) / kStepK;
constexpr int kStages = 11;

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
__device__ __forceinline__ void mma(float (&d)[4], uint64_t x, uint64_t y, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %6, 0;"
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3"
      "}, %4, %5, p, 1, 1, 1, 0; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "l"(x), "l"(y), "r"(static_cast<uint32_t>(accumulate)));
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

// ---- Warps ----

constexpr int kConsumers = 1;  // warpgroups
constexpr int kProducerWarps = 4;
constexpr int kThreads = 32 * kProducerWarps + 128 * kConsumers;
constexpr int kTileWarps = 4 * kConsumers;  // warps that work on one tile
constexpr int kSlabRows = 64;
constexpr int kSlabs = kTileRows / (kStripRows * kTileWarps);  // per warpgroup
static_assert(kSlabs * kStripRows * kTileWarps == kTileRows, "a warpgroup takes whole slabs");
constexpr int kStripRegisters = kStripRows * kTileCols / 32;  // a warp has one strip of each
using Strip = Accumulator[kStripRegisters];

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

struct Steps {
  int first, end;
};

// Those of a tile that fall to part `split` of its kSplitK.
__device__ __forceinline__ Steps share_of(int steps, int split) {
  return {steps * split / kSplitK, steps * (split + 1) / kSplitK};
}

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
  static constexpr int64_t row_stride = 1;
  int64_t col_stride;

  __device__ int64_t offset(int row, int col) const { return row * row_stride + col * col_stride; }
};

// What the kernel is told of one call.
struct Arguments {
  CUtensorMap x, y, x_edge, y_edge;
  StridedOutput output;
  Schedule schedule;
};

// ---- Storing ----

using Result = Accumulator;  // before it is rounded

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
  uint8_t y[kTileCols][kStepBytes];
};

struct Shared {
  Stage stages[kStages];
  Barrier stage_full[kStages];
  Barrier stage_empty[kStages];
  Barrier partials_arrived[kTileWarps];
};

// This CTA's share of the work.
struct Work {
  int rank = blockIdx.x % kClusterSize;
  int place = rank % kPatchTiles;  // which tile of each patch
  int first_patch = blockIdx.x / kClusterSize;
  int patch_stride = gridDim.x / kClusterSize;
  int split = kSplitK > 1 ? rank / kPatchTiles : 0;  // which part of K
};

// ---- Producer ----

constexpr int kBoxCols = kStepK;

// What TMA has to know of each operand.
//
//   kRows, kSharers  a stage holds kRows rows, which kSharers CTAs need. Each loads a slice and multicasts it
//   kIsTransposed    it lies in squares: a row for each value of K, with kStepK values along M or N
//   kHasEdge         the box that would cross its last row has a map of its own, cut to fit
//   kIsStack         each product has its own matrix
//   kIsReadOnce      L2 may evict it first
struct X {
  static constexpr int kRows = kTileRows, kSharers = kPatchCols;
  static constexpr bool kIsTransposed = true, kHasEdge = false, kIsStack = false, kIsReadOnce = false;
};

struct Y {
  static constexpr int kRows = kTileCols, kSharers = kPatchRows;
  static constexpr bool kIsTransposed = false, kHasEdge = true, kIsStack = false, kIsReadOnce = false;
};

template <typename Operand>
constexpr int kBoxRows = (Operand::kIsTransposed ? kStepK : Operand::kRows) / Operand::kSharers;

template <typename Operand>
constexpr int kSquareBytes = Operand::kIsTransposed ? kStepK * kStepBytes : 0;

// Where a step starts in the operands' maps.
struct Depth {
  int matrix, k;
};

__device__ __forceinline__ Depth depth_of(const Tile& tile, int step) { return {tile.matrix, step * kBoxCols}; }

// Starts to load one step of the slice that lies `slice` rows into the stage. The stage starts at row `first`.
template <typename Operand>
__device__ __forceinline__ void load_slice(uint8_t (*stage)[kStepBytes], const CUtensorMap& map, int first, int slice,
                                           Depth depth, uint32_t arrived, uint16_t sharers, int rows = Operand::kRows) {
  const auto load = [&](void* to, int row, int col) {
    const Corner at = {row, col, Operand::kIsStack ? depth.matrix : 0};
    if constexpr (Operand::kSharers > 1) tma_multicast(to, map, at, arrived, sharers);
    else if constexpr (Operand::kIsReadOnce) tma_stream(to, map, at, arrived);
    else tma_load(to, map, at, arrived);
  };
  if constexpr (Operand::kIsTransposed) {
    for (int i = 0; i < Operand::kRows; i += kStepK) {
      if (i == 0 || i < rows) load(stage[i + slice], depth.k + slice, first + i);
    }
  } else {
    load(stage[slice], first + slice, depth.k);
  }
}

// TMA can fill the rows beyond a matrix with zeros, but that is slower than loading real ones. Hence the edge's map.
// The rest of its stage keeps whatever it held, which reaches only elements of D that are never stored.
template <typename Operand>
cudaError_t encode_operand(CUtensorMap* whole, CUtensorMap* edge, Matrix matrix, int box_rows = kBoxRows<Operand>) {
  constexpr CUtensorMapDataType kType = CU_TENSOR_MAP_DATA_TYPE_UINT16;
  RETURN_IF_FAILED(encode_tensor_map(whole, kType, matrix, box_rows, kBoxCols, kStepBytes));
  const int edge_rows = Operand::kHasEdge ? matrix.rows % box_rows : 0;
  return edge_rows == 0 ? cudaSuccess : encode_tensor_map(edge, kType, matrix, edge_rows, kBoxCols, kStepBytes);
}

cudaError_t encode_inputs(Arguments* arguments, Matrix x, Matrix y) {
  RETURN_IF_FAILED(encode_operand<X>(&arguments->x, &arguments->x_edge, x));
  RETURN_IF_FAILED(encode_operand<Y>(&arguments->y, &arguments->y_edge, y));
  return cudaSuccess;
}

// An operand's part in one tile, which starts at row `first` of its `end`.
template <typename Operand>
struct Source {
  const CUtensorMap &whole, &edge;
  int first, end, slice;
  uint16_t sharers;
  int tile_rows = Operand::kRows;
  const CUtensorMap& map = !Operand::kHasEdge || first + slice + tile_rows / Operand::kSharers <= end ? whole : edge;
  int rows = Operand::kHasEdge ? max(0, min(end - first, tile_rows)) : tile_rows;  // that the stage gets

  __device__ __forceinline__ void load(uint8_t (*stage)[kStepBytes], Depth depth, Barrier& full) const {
    if (Operand::kHasEdge && first + slice >= end) return;
    load_slice<Operand>(stage, map, first, slice, depth, full.address(), sharers, tile_rows);
  }
};

__device__ __forceinline__ void load_tiles(const Arguments& arguments, const Work& work, Shared& shared) {
  const Schedule& d = arguments.schedule;
  const int x_slice = work.place % kPatchCols * kBoxRows<X>;
  const int y_slice = work.place / kPatchCols * kBoxRows<Y>;
  // Sets of CTAs, one bit for each rank.
  constexpr int kFirstColumn = ((1 << kPatchTiles) - 1) / ((1 << kPatchCols) - 1);  // every kPatchCols-th bit
  const uint16_t same_row = ((1 << kPatchCols) - 1) << (work.rank - work.place % kPatchCols);
  const uint16_t same_col = kFirstColumn << (work.rank - work.place / kPatchCols * kPatchCols);
  Ring<kStages> ring;
  for (int patch = work.first_patch; patch < d.patches(); patch += work.patch_stride) {
    const Tile tile = d.tile(patch, work.place);
    const Source<X> x = {arguments.x, arguments.x_edge, tile.row, d.rows, x_slice, same_row};
    const Source<Y> y = {arguments.y, arguments.y_edge, tile.col, d.cols, y_slice, same_col};
    const Steps steps = share_of(tile.steps(), work.split);

    for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
      Stage& stage = shared.stages[ring.slot];
      Barrier& full = shared.stage_full[ring.slot];
      shared.stage_empty[ring.slot].wait(ring.parity ^ 1);  // the previous lap's; the first lap passes at once
      full.arrive_expecting((x.rows + y.rows) * kStepBytes);
      x.load(stage.x, depth_of(tile, step), full);
      y.load(stage.y, depth_of(tile, step), full);
    }
  }
}

// ---- Consumers ----

// Tells each producer that writes to this stage that this warp has finished with it.
__device__ __forceinline__ void release_stage(Barrier& empty, const Work&, int lane) {
  if (lane == 0) empty.arrive();
}

// Adds one stage's product to a slab, 32 bytes of K at a time. In a transposed operand each value of K has a row.
template <int kRegisters>
__device__ __forceinline__ void multiply_step(Accumulator (&d)[kRegisters], uint64_t x, uint64_t y, bool accumulate) {
#pragma unroll
  for (int byte = 0; byte < kStepBytes; byte += 32) {
    const int x_offset = X::kIsTransposed ? byte * kStepK : byte, y_offset = Y::kIsTransposed ? byte * kStepK : byte;
    mma(d, x + x_offset / 16, y + y_offset / 16, accumulate || byte > 0);
  }
}

template <typename Operand>
__device__ __forceinline__ uint64_t descriptor_of(const void* rows) {
  return describe<kStepBytes>(rows) | kPanelStride<kSquareBytes<Operand>>;
}

// Starts one stage's MMAs.
__device__ __forceinline__ void multiply_stage(Strip (&d)[kSlabs], const Stage& stage, int first_row, bool accumulate) {
  begin_mmas();
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    const uint64_t x = descriptor_of<X>(stage.x[first_row + slab * kSlabRows]);
    multiply_step(d[slab], x, descriptor_of<Y>(stage.y), accumulate);
  }
  commit_mmas();
}

// Adds up the K ranges of a tile through the cluster's shared memory, in a fixed order. Each warp's rows are summed
// by one of the CTAs; returns whether that is this one. A cluster has only one patch to do, so the stages are free
// to hold the partial sums.
__device__ __forceinline__ bool sum_across_cluster(Strip (&d)[kSlabs], const Work& work, Shared& shared, int warp,
                                                   int lane) {
  using Quad = float4;
  constexpr int kStripQuads = kStripRegisters / 4;
  using Partial = Quad[kSlabs * kStripQuads][32];  // one warp's accumulators
  constexpr int kTeams = 4 * kConsumers / kTileWarps;  // of warps that each have the whole tile
  constexpr int kParts = kSplitK * kTeams;
  static_assert(ceil_div(kTileWarps, kSplitK) * kParts * sizeof(Partial) <= sizeof(shared.stages), "too few stages");
  const int team = kTeams == 1 ? 0 : warp / kTileWarps, in_team = warp - team * kTileWarps;
  const int part = work.split * kTeams + team, summing_rank = in_team % kSplitK * kPatchTiles + work.place;
  Partial* const partials = reinterpret_cast<Partial*>(shared.stages) + in_team / kSplitK * kParts;
  Barrier& arrived = shared.partials_arrived[in_team];

  __syncwarp();
  cluster_sync();  // every CTA has finished reading its stages
  if (summing_rank != work.rank || team > 0) {
    const uint32_t to = address_in_cta(&partials[part][0][lane], summing_rank);
    const uint32_t barrier = address_in_cta(&arrived, summing_rank);
#pragma unroll
    for (int quad = 0; quad < kSlabs * kStripQuads; ++quad) {
      send_to_cta(to + quad * uint32_t{32 * sizeof(Quad)}, &d[quad / kStripQuads][quad % kStripQuads * 4], barrier);
    }
    return false;
  }

  if (lane == 0) arrived.arrive_expecting((kParts - 1) * sizeof(Partial));
  arrived.wait(0);
  constexpr bool kFitsInRegisters = kParts * kSlabs * kStripRegisters <= 128;  // an unrolled loop loads all at once
#pragma unroll kFitsInRegisters ? kParts : 1
  for (int distance = 1; distance < kParts; ++distance) {
    const Partial& partial = partials[(part + distance) % kParts];
#pragma unroll
    for (int quad = 0; quad < kSlabs * kStripQuads; ++quad) {
      Accumulator* sums = &d[quad / kStripQuads][quad % kStripQuads * 4];
      const Quad values = partial[quad][lane];
      sums[0] += values.x;
      sums[1] += values.y;
      sums[2] += values.z;
      sums[3] += values.w;
    }
  }
  return true;
}

// `warp` counts from the first consumer warp.
__device__ __forceinline__ void multiply_tiles(const Arguments& arguments, const Work& work, Shared& shared, int warp) {
  const int lane = threadIdx.x % 32;
  const int patches = arguments.schedule.patches();
  Ring<kStages> ring;
  Strip d[kSlabs] = {};
  const int first_row = warp / 4 * kSlabs * kSlabRows;

  for (int patch = work.first_patch; patch < patches; patch += work.patch_stride) {
    const Tile tile = arguments.schedule.tile(patch, work.place);
    const Steps steps = share_of(tile.steps(), work.split);

    // The main loop. One step stays in flight while the stage before it is released, so the tensor cores never idle.
    uint32_t previous_slot = 0;
    for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
      shared.stage_full[ring.slot].wait(ring.parity);
      multiply_stage(d, shared.stages[ring.slot], first_row, step > steps.first);
      wait_for_mmas<1>();
      if (step > steps.first) release_stage(shared.stage_empty[previous_slot], work, lane);
      previous_slot = ring.slot;
    }
    wait_for_mmas<0>();
    release_stage(shared.stage_empty[previous_slot], work, lane);
    pin(d);

    if (!sum_across_cluster(d, work, shared, warp, lane)) continue;

#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Tile strip = tile.moved(first_row + slab * kSlabRows + warp % 4 * kStripRows, 0);
      store_directly(d[slab], arguments, strip, lane);
    }
  }
}

// ---- Kernel ----

__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Arguments arguments) {
  Shared& shared = shared_memory<Shared>();
  const Work work;
  const int warp = warp_index();

  if (warp == 0 && elect_one()) {
    prefetch_tensor_map(arguments.x);
    if (X::kHasEdge && arguments.schedule.rows % kBoxRows<X> != 0) {
      prefetch_tensor_map(arguments.x_edge);
    }
    prefetch_tensor_map(arguments.y);
    if (Y::kHasEdge && arguments.schedule.cols % kBoxRows<Y> != 0) {
      prefetch_tensor_map(arguments.y_edge);
    }
  }
  if (warp == 1 && elect_one()) {
    for (Barrier& full : shared.stage_full) full.init(1);
    for (Barrier& empty : shared.stage_empty) empty.init(kTileWarps * kPatchTiles);
    for (Barrier& arrived : shared.partials_arrived) arrived.init(1);
    publish_barriers();
  }
  __syncthreads();
  wait_for_previous_kernel();

  if (warp < kProducerWarps) {
    if (warp == 0 && elect_one()) load_tiles(arguments, work, shared);
    __syncwarp();
    cluster_sync();  // the one in sum_across_cluster
  } else {
    multiply_tiles(arguments, work, shared, warp - kProducerWarps);
  }
}

// ---- Launch ----

cudaError_t launch(const void* a, const void* b, void* out, int64_t m, int64_t a_row_stride, int64_t b_col_stride,
                   int64_t out_row_stride, cudaStream_t stream) {
  if (m < 0 || m > kLargestSize) return cudaErrorInvalidValue;
  if (m == 0) return cudaSuccess;
  RETURN_IF_FAILED((allow_shared_memory<gemm_kernel, sizeof(Shared)>()));

  Matrix a_matrix = {a, m, kK, a_row_stride * 2};
  Matrix b_matrix = {b, kK, kN, b_col_stride * 2};

  Arguments arguments;
  arguments.schedule = {kN, static_cast<int>(m)};

  const int patches = arguments.schedule.patches();
  Launch grid = {int64_t{patches} * kClusterSize, kThreads, stream, sizeof(Shared), /* is_dependent */ true};
  grid.cluster_size = kClusterSize;

  RETURN_IF_FAILED(encode_inputs(&arguments, b_matrix, a_matrix));
  arguments.output = {static_cast<Output*>(out), out_row_stride};
  return grid.run(gemm_kernel, arguments);
}

}  // namespace kernel3_matmul_gradient

// ======== Kernel 4: matmul gradient ========
//
// C[M, 64] = A[M, K] * B[64, K]^T, bf16 in, bf16 out, for sm_90a.
// Knobs: block_m=64 block_n=64 stages=6 swap_ab=true split_k=4 multipliers=1

namespace kernel4_matmul_gradient {

// Warpgroup 0 is the producer: one of its threads fills a ring of stages by TMA, each with one step of K.
// Warpgroup 1 is the consumer. It multiplies, and then stores the tile.
//
//   barrier              arrivals                                  waited on by
//   stage_full[s]        the producer, plus TMA's bytes            consumers
//   stage_empty[s]       each warp of the patch that reads it      the producer
//   partials_arrived[w]  warp w, plus the other parts' bytes       warp w, in the CTA that sums its rows

// ---- Shape ----
//
// The tensor cores compute D = X * Y^T, one tile at a time.
// Here X is B and Y is A, so D is the transpose of C: a tile's columns can be few, and its rows cannot.

constexpr int kN = 64;
constexpr int kLargestSize = 1 << 30;  // keeps every coordinate within an int

using Accumulator = float;
using Output = uint16_t;  // the bits of a bf16

constexpr int kTileRows = 64;
constexpr int kTileCols = 64;

// A cluster of CTAs computes a patch of adjacent tiles, which here is just one.
constexpr int kPatchRows = 1;  // in tiles
constexpr int kPatchCols = 1;
constexpr int kPatchTiles = kPatchRows * kPatchCols;
constexpr int kSplitK = 4;  // CTAs that share a tile, each taking a range of K
constexpr int kClusterSize = kPatchTiles * kSplitK;
constexpr int kBandPatches = 32;  // see Schedule

constexpr int kStepBytes = 128;  // of each row, per stage: the width of the widest swizzle
constexpr int kStepK = 64;  // the values that they hold
constexpr int kStages = 6;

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
__device__ __forceinline__ void mma(float (&d)[32], uint64_t x, uint64_t y, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %34, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
      "}, %32, %33, p, 1, 1, 1, 1; }"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),
        "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]),
        "+f"(d[14]), "+f"(d[15]), "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]),
        "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]),
        "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31])
      : "l"(x), "l"(y), "r"(static_cast<uint32_t>(accumulate)));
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

// ---- Warps ----

constexpr int kConsumers = 1;  // warpgroups
constexpr int kProducerWarps = 4;
constexpr int kThreads = 32 * kProducerWarps + 128 * kConsumers;
constexpr int kTileWarps = 4 * kConsumers;  // warps that work on one tile
constexpr int kSlabRows = 64;
constexpr int kSlabs = kTileRows / (kStripRows * kTileWarps);  // per warpgroup
static_assert(kSlabs * kStripRows * kTileWarps == kTileRows, "a warpgroup takes whole slabs");
constexpr int kStripRegisters = kStripRows * kTileCols / 32;  // a warp has one strip of each
using Strip = Accumulator[kStripRegisters];

// ---- Tile order ----

struct Tile {
  int row, col;  // of its first element in D
  int matrix = 0;
  int first_k = 0, end_k = 0;

  // A step beyond these reads zeros, so a short K too leaves no CTA of a split without one.
  __device__ int steps() const { return max(ceil_div(end_k - first_k, kStepK), kSplitK); }

  __device__ Tile moved(int down, int across) const {
    Tile part = *this;
    part.row += down, part.col += across;
    return part;
  }
};

struct Steps {
  int first, end;
};

// Those of a tile that fall to part `split` of its kSplitK.
__device__ __forceinline__ Steps share_of(int steps, int split) {
  return {steps * split / kSplitK, steps * (split + 1) / kSplitK};
}

// Numbers the patches so that those in flight together cover a squarish part of D, whose operands fit in L2.
// They go down each column of a band of kBandPatches rows, and each band runs back the way the last one came.
struct Schedule {
  int rows, cols;  // of D
  int k;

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
    tile.end_k = k;
    return tile;
  }
};

// ---- Arguments ----

// D in global memory, for threads that store their own elements.
struct StridedOutput {
  Output* data;
  static constexpr int64_t row_stride = 1;
  int64_t col_stride;

  __device__ int64_t offset(int row, int col) const { return row * row_stride + col * col_stride; }
};

// What the kernel is told of one call.
struct Arguments {
  CUtensorMap x, y, x_edge, y_edge;
  StridedOutput output;
  Schedule schedule;
};

// ---- Storing ----

using Result = Accumulator;  // before it is rounded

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
  // Neighbouring rows are neighbours in memory. Two lanes trade sums, so that each has two such rows and a store fills
  // whole sectors: the even lane takes those of the strip's upper half, and the odd lane those of its lower half.
  const bool is_odd = row_of(0, lane) % 2 != 0;
  const int row = strip.row + row_of(0, lane) + (is_odd ? 7 : 0), col = strip.col + col_of(0, lane);
  const int rows_left = arguments.schedule.rows - row, cols_left = arguments.schedule.cols - col;
  Output* const origin = out.data + out.offset(row, col);
  constexpr int kRun = 4;
#pragma unroll
  for (int first = 0; first < kStripRegisters; first += kRun) {
    const Accumulator* const values = &d[first];
#pragma unroll
    for (int pair = 0; pair < kRun / 2; ++pair) {
      const int i = pair / 2 * 4 + pair % 2, across = col_of(first + i, 0);
      const Result upper = values[i], lower = values[i + 2];
      const Result traded = __shfl_xor_sync(0xffffffff, is_odd ? upper : lower, 4);
      Output* const place = origin + out.offset(0, across);
      if (rows_left > 0 && across < cols_left) write_pair(place, is_odd ? traded : upper, is_odd ? lower : traded);
    }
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
  Barrier stage_full[kStages];
  Barrier stage_empty[kStages];
  Barrier partials_arrived[kTileWarps];
};

// This CTA's share of the work.
struct Work {
  int rank = blockIdx.x % kClusterSize;
  int place = rank % kPatchTiles;  // which tile of each patch
  int first_patch = blockIdx.x / kClusterSize;
  int patch_stride = gridDim.x / kClusterSize;
  int split = kSplitK > 1 ? rank / kPatchTiles : 0;  // which part of K
};

// ---- Producer ----

constexpr int kBoxCols = kStepK;

// What TMA has to know of each operand.
//
//   kRows, kSharers  a stage holds kRows rows, which kSharers CTAs need. Each loads a slice and multicasts it
//   kIsTransposed    it lies in squares: a row for each value of K, with kStepK values along M or N
//   kHasEdge         the box that would cross its last row has a map of its own, cut to fit
//   kIsStack         each product has its own matrix
//   kIsReadOnce      L2 may evict it first
struct X {
  static constexpr int kRows = kTileRows, kSharers = kPatchCols;
  static constexpr bool kIsTransposed = true, kHasEdge = false, kIsStack = false, kIsReadOnce = false;
};

struct Y {
  static constexpr int kRows = kTileCols, kSharers = kPatchRows;
  static constexpr bool kIsTransposed = true, kHasEdge = false, kIsStack = false, kIsReadOnce = false;
};

template <typename Operand>
constexpr int kBoxRows = (Operand::kIsTransposed ? kStepK : Operand::kRows) / Operand::kSharers;

template <typename Operand>
constexpr int kSquareBytes = Operand::kIsTransposed ? kStepK * kStepBytes : 0;

// Where a step starts in the operands' maps.
struct Depth {
  int matrix, k;
};

__device__ __forceinline__ Depth depth_of(const Tile& tile, int step) { return {tile.matrix, step * kBoxCols}; }

// Starts to load one step of the slice that lies `slice` rows into the stage. The stage starts at row `first`.
template <typename Operand>
__device__ __forceinline__ void load_slice(uint8_t (*stage)[kStepBytes], const CUtensorMap& map, int first, int slice,
                                           Depth depth, uint32_t arrived, uint16_t sharers, int rows = Operand::kRows) {
  const auto load = [&](void* to, int row, int col) {
    const Corner at = {row, col, Operand::kIsStack ? depth.matrix : 0};
    if constexpr (Operand::kSharers > 1) tma_multicast(to, map, at, arrived, sharers);
    else if constexpr (Operand::kIsReadOnce) tma_stream(to, map, at, arrived);
    else tma_load(to, map, at, arrived);
  };
  if constexpr (Operand::kIsTransposed) {
    for (int i = 0; i < Operand::kRows; i += kStepK) {
      if (i == 0 || i < rows) load(stage[i + slice], depth.k + slice, first + i);
    }
  } else {
    load(stage[slice], first + slice, depth.k);
  }
}

// TMA can fill the rows beyond a matrix with zeros, but that is slower than loading real ones. Hence the edge's map.
// The rest of its stage keeps whatever it held, which reaches only elements of D that are never stored.
template <typename Operand>
cudaError_t encode_operand(CUtensorMap* whole, CUtensorMap* edge, Matrix matrix, int box_rows = kBoxRows<Operand>) {
  constexpr CUtensorMapDataType kType = CU_TENSOR_MAP_DATA_TYPE_UINT16;
  RETURN_IF_FAILED(encode_tensor_map(whole, kType, matrix, box_rows, kBoxCols, kStepBytes));
  const int edge_rows = Operand::kHasEdge ? matrix.rows % box_rows : 0;
  return edge_rows == 0 ? cudaSuccess : encode_tensor_map(edge, kType, matrix, edge_rows, kBoxCols, kStepBytes);
}

cudaError_t encode_inputs(Arguments* arguments, Matrix x, Matrix y) {
  RETURN_IF_FAILED(encode_operand<X>(&arguments->x, &arguments->x_edge, x));
  RETURN_IF_FAILED(encode_operand<Y>(&arguments->y, &arguments->y_edge, y));
  return cudaSuccess;
}

// An operand's part in one tile, which starts at row `first` of its `end`.
template <typename Operand>
struct Source {
  const CUtensorMap &whole, &edge;
  int first, end, slice;
  uint16_t sharers;
  int tile_rows = Operand::kRows;
  const CUtensorMap& map = !Operand::kHasEdge || first + slice + tile_rows / Operand::kSharers <= end ? whole : edge;
  int rows = Operand::kHasEdge ? max(0, min(end - first, tile_rows)) : tile_rows;  // that the stage gets

  __device__ __forceinline__ void load(uint8_t (*stage)[kStepBytes], Depth depth, Barrier& full) const {
    if (Operand::kHasEdge && first + slice >= end) return;
    load_slice<Operand>(stage, map, first, slice, depth, full.address(), sharers, tile_rows);
  }
};

__device__ __forceinline__ void load_tiles(const Arguments& arguments, const Work& work, Shared& shared) {
  const Schedule& d = arguments.schedule;
  const int x_slice = work.place % kPatchCols * kBoxRows<X>;
  const int y_slice = work.place / kPatchCols * kBoxRows<Y>;
  // Sets of CTAs, one bit for each rank.
  constexpr int kFirstColumn = ((1 << kPatchTiles) - 1) / ((1 << kPatchCols) - 1);  // every kPatchCols-th bit
  const uint16_t same_row = ((1 << kPatchCols) - 1) << (work.rank - work.place % kPatchCols);
  const uint16_t same_col = kFirstColumn << (work.rank - work.place / kPatchCols * kPatchCols);
  Ring<kStages> ring;
  for (int patch = work.first_patch; patch < d.patches(); patch += work.patch_stride) {
    const Tile tile = d.tile(patch, work.place);
    const Source<X> x = {arguments.x, arguments.x_edge, tile.row, d.rows, x_slice, same_row};
    const Source<Y> y = {arguments.y, arguments.y_edge, tile.col, d.cols, y_slice, same_col};
    const Steps steps = share_of(tile.steps(), work.split);

    for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
      Stage& stage = shared.stages[ring.slot];
      Barrier& full = shared.stage_full[ring.slot];
      shared.stage_empty[ring.slot].wait(ring.parity ^ 1);  // the previous lap's; the first lap passes at once
      full.arrive_expecting((x.rows + y.rows) * kStepBytes);
      x.load(stage.x, depth_of(tile, step), full);
      y.load(stage.y, depth_of(tile, step), full);
    }
  }
}

// ---- Consumers ----

// Tells each producer that writes to this stage that this warp has finished with it.
__device__ __forceinline__ void release_stage(Barrier& empty, const Work&, int lane) {
  if (lane == 0) empty.arrive();
}

// Adds one stage's product to a slab, 32 bytes of K at a time. In a transposed operand each value of K has a row.
template <int kRegisters>
__device__ __forceinline__ void multiply_step(Accumulator (&d)[kRegisters], uint64_t x, uint64_t y, bool accumulate) {
#pragma unroll
  for (int byte = 0; byte < kStepBytes; byte += 32) {
    const int x_offset = X::kIsTransposed ? byte * kStepK : byte, y_offset = Y::kIsTransposed ? byte * kStepK : byte;
    mma(d, x + x_offset / 16, y + y_offset / 16, accumulate || byte > 0);
  }
}

template <typename Operand>
__device__ __forceinline__ uint64_t descriptor_of(const void* rows) {
  return describe<kStepBytes>(rows) | kPanelStride<kSquareBytes<Operand>>;
}

// Starts one stage's MMAs.
__device__ __forceinline__ void multiply_stage(Strip (&d)[kSlabs], const Stage& stage, int first_row, bool accumulate) {
  begin_mmas();
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    const uint64_t x = descriptor_of<X>(stage.x[first_row + slab * kSlabRows]);
    multiply_step(d[slab], x, descriptor_of<Y>(stage.y), accumulate);
  }
  commit_mmas();
}

// Adds up the K ranges of a tile through the cluster's shared memory, in a fixed order. Each warp's rows are summed
// by one of the CTAs; returns whether that is this one. A cluster has only one patch to do, so the stages are free
// to hold the partial sums.
__device__ __forceinline__ bool sum_across_cluster(Strip (&d)[kSlabs], const Work& work, Shared& shared, int warp,
                                                   int lane) {
  using Quad = float4;
  constexpr int kStripQuads = kStripRegisters / 4;
  using Partial = Quad[kSlabs * kStripQuads][32];  // one warp's accumulators
  constexpr int kTeams = 4 * kConsumers / kTileWarps;  // of warps that each have the whole tile
  constexpr int kParts = kSplitK * kTeams;
  static_assert(ceil_div(kTileWarps, kSplitK) * kParts * sizeof(Partial) <= sizeof(shared.stages), "too few stages");
  const int team = kTeams == 1 ? 0 : warp / kTileWarps, in_team = warp - team * kTileWarps;
  const int part = work.split * kTeams + team, summing_rank = in_team % kSplitK * kPatchTiles + work.place;
  Partial* const partials = reinterpret_cast<Partial*>(shared.stages) + in_team / kSplitK * kParts;
  Barrier& arrived = shared.partials_arrived[in_team];

  __syncwarp();
  cluster_sync();  // every CTA has finished reading its stages
  if (summing_rank != work.rank || team > 0) {
    const uint32_t to = address_in_cta(&partials[part][0][lane], summing_rank);
    const uint32_t barrier = address_in_cta(&arrived, summing_rank);
#pragma unroll
    for (int quad = 0; quad < kSlabs * kStripQuads; ++quad) {
      send_to_cta(to + quad * uint32_t{32 * sizeof(Quad)}, &d[quad / kStripQuads][quad % kStripQuads * 4], barrier);
    }
    return false;
  }

  if (lane == 0) arrived.arrive_expecting((kParts - 1) * sizeof(Partial));
  arrived.wait(0);
  constexpr bool kFitsInRegisters = kParts * kSlabs * kStripRegisters <= 128;  // an unrolled loop loads all at once
#pragma unroll kFitsInRegisters ? kParts : 1
  for (int distance = 1; distance < kParts; ++distance) {
    const Partial& partial = partials[(part + distance) % kParts];
#pragma unroll
    for (int quad = 0; quad < kSlabs * kStripQuads; ++quad) {
      Accumulator* sums = &d[quad / kStripQuads][quad % kStripQuads * 4];
      const Quad values = partial[quad][lane];
      sums[0] += values.x;
      sums[1] += values.y;
      sums[2] += values.z;
      sums[3] += values.w;
    }
  }
  return true;
}

// `warp` counts from the first consumer warp.
__device__ __forceinline__ void multiply_tiles(const Arguments& arguments, const Work& work, Shared& shared, int warp) {
  const int lane = threadIdx.x % 32;
  const int patches = arguments.schedule.patches();
  Ring<kStages> ring;
  Strip d[kSlabs] = {};
  const int first_row = warp / 4 * kSlabs * kSlabRows;

  for (int patch = work.first_patch; patch < patches; patch += work.patch_stride) {
    const Tile tile = arguments.schedule.tile(patch, work.place);
    const Steps steps = share_of(tile.steps(), work.split);

    // The main loop. One step stays in flight while the stage before it is released, so the tensor cores never idle.
    uint32_t previous_slot = 0;
    for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
      shared.stage_full[ring.slot].wait(ring.parity);
      multiply_stage(d, shared.stages[ring.slot], first_row, step > steps.first);
      wait_for_mmas<1>();
      if (step > steps.first) release_stage(shared.stage_empty[previous_slot], work, lane);
      previous_slot = ring.slot;
    }
    wait_for_mmas<0>();
    release_stage(shared.stage_empty[previous_slot], work, lane);
    pin(d);

    if (!sum_across_cluster(d, work, shared, warp, lane)) continue;

#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Tile strip = tile.moved(first_row + slab * kSlabRows + warp % 4 * kStripRows, 0);
      store_directly(d[slab], arguments, strip, lane);
    }
  }
}

// ---- Kernel ----

__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Arguments arguments) {
  Shared& shared = shared_memory<Shared>();
  const Work work;
  const int warp = warp_index();

  if (warp == 0 && elect_one()) {
    prefetch_tensor_map(arguments.x);
    if (X::kHasEdge && arguments.schedule.rows % kBoxRows<X> != 0) {
      prefetch_tensor_map(arguments.x_edge);
    }
    prefetch_tensor_map(arguments.y);
    if (Y::kHasEdge && arguments.schedule.cols % kBoxRows<Y> != 0) {
      prefetch_tensor_map(arguments.y_edge);
    }
  }
  if (warp == 1 && elect_one()) {
    for (Barrier& full : shared.stage_full) full.init(1);
    for (Barrier& empty : shared.stage_empty) empty.init(kTileWarps * kPatchTiles);
    for (Barrier& arrived : shared.partials_arrived) arrived.init(1);
    publish_barriers();
  }
  __syncthreads();
  wait_for_previous_kernel();

  if (warp < kProducerWarps) {
    if (warp == 0 && elect_one()) load_tiles(arguments, work, shared);
    __syncwarp();
    cluster_sync();  // the one in sum_across_cluster
  } else {
    multiply_tiles(arguments, work, shared, warp - kProducerWarps);
  }
}

// ---- Launch ----

cudaError_t launch(const void* a, const void* b, void* out, int64_t m, int64_t k, int64_t a_col_stride,
                   int64_t b_col_stride, int64_t out_row_stride, cudaStream_t stream) {
  if (m < 0 || m > kLargestSize) return cudaErrorInvalidValue;
  if (k < 1 || k > kLargestSize) return cudaErrorInvalidValue;
  if (m == 0) return cudaSuccess;
  RETURN_IF_FAILED((allow_shared_memory<gemm_kernel, sizeof(Shared)>()));

  Matrix a_matrix = {a, k, m, a_col_stride * 2};
  Matrix b_matrix = {b, k, kN, b_col_stride * 2};

  Arguments arguments;
  arguments.schedule = {kN, static_cast<int>(m), static_cast<int>(k)};

  const int patches = arguments.schedule.patches();
  Launch grid = {int64_t{patches} * kClusterSize, kThreads, stream, sizeof(Shared), /* is_dependent */ true};
  grid.cluster_size = kClusterSize;

  RETURN_IF_FAILED(encode_inputs(&arguments, b_matrix, a_matrix));
  arguments.output = {static_cast<Output*>(out), out_row_stride};
  return grid.run(gemm_kernel, arguments);
}

}  // namespace kernel4_matmul_gradient

// ======== The whole function ========

// Where its parts start, in bytes: what one kernel hands to another, and then each kernel's own workspace.
struct Scratch {
  int64_t rows;
  size_t end_of_all = 0;
  size_t matmul_result = take_bytes(size_t{2} * rows * 200);
  size_t gelu_gradient_result = take_bytes(size_t{2} * rows * 200);
  size_t workspace2 = take_bytes(kernel2_gelu_tanh_square::workspace_bytes(rows));

  size_t take_bytes(size_t bytes) { return (end_of_all += ceil_div(bytes, 256) * 256) - ceil_div(bytes, 256) * 256; }
};

size_t workspace_bytes(int64_t rows) { return Scratch{rows}.end_of_all; }

cudaError_t launch(const void* x, const void* weight, const void* gain, const void* grad_out, void* out, void* grad_x,
                   void* grad_weight, void* grad_gain, int64_t rows, void* workspace, cudaStream_t stream) {
  if (rows < 0) return cudaErrorInvalidValue;
  const Scratch scratch = {rows};
  void* const matmul_result = static_cast<uint8_t*>(workspace) + scratch.matmul_result;
  void* const gelu_gradient_result = static_cast<uint8_t*>(workspace) + scratch.gelu_gradient_result;
  void* const workspace2 = static_cast<uint8_t*>(workspace) + scratch.workspace2;
  RETURN_IF_FAILED(kernel1_matmul::launch(x, weight, matmul_result, rows, 64, 64, 200, stream));
  RETURN_IF_FAILED(kernel2_gelu_tanh_square::launch(matmul_result, gain, grad_out, out, gelu_gradient_result, grad_gain,
                                                    rows, workspace2, stream));
  RETURN_IF_FAILED(kernel3_matmul_gradient::launch(gelu_gradient_result, weight, grad_x, rows, 200, 64, 64, stream));
  RETURN_IF_FAILED(kernel4_matmul_gradient::launch(gelu_gradient_result, x, grad_weight, 200, rows, 200, 64, 64,
                                                   stream));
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

extern "C" size_t block_bf16_40x64_general_workspace_bytes(int64_t rows) {
  return workspace_bytes(rows);
}

extern "C" int block_bf16_40x64_general(const void* x, const void* weight, const void* gain, const void* grad_out,
                                        void* out, void* grad_x, void* grad_weight, void* grad_gain, int64_t rows,
                                        void* workspace, cudaStream_t stream) {
  return cleared(launch(x, weight, gain, grad_out, out, grad_x, grad_weight, grad_gain, rows, workspace, stream));
}

extern "C" int block_bf16_40x64(const void* x, const void* weight, const void* gain, const void* grad_out, void* out,
                                void* grad_x, void* grad_weight, void* grad_gain, cudaStream_t stream) {
  constexpr int64_t rows = 40;
  void* workspace = nullptr;
  RETURN_IF_FAILED(cleared(cudaMallocAsync(&workspace, workspace_bytes(rows), stream)));
  const cudaError_t launched = cleared(launch(x, weight, gain, grad_out, out, grad_x, grad_weight, grad_gain, rows,
                                              workspace, stream));
  RETURN_IF_FAILED(cleared(cudaFreeAsync(workspace, stream)));
  return launched;
}

#pragma GCC visibility pop

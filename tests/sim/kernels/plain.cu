// Kernels without tensor cores: control flow, memory and ordinary faults.
// A comment of the form `<- kName` marks each line where that fault may be reported.
#include <assert.h>
#include <stdio.h>

#include "ptx.cuh"

enum Fault {
  kNone,
  kReadPastTheEnd,
  kWriteBeforeTheStart,
  kNullPointer,
  kPrefetchPastTheEnd,
  kMisalignedVector,
  kPastSharedMemory,
  kPastLocalMemory,
  kNoBarrierAfterWrite,
  kNoBarrierBeforeRewrite,
  kBarrierCountsDiffer,
  kAlignedBarrierInTwoPlaces,
  kBarrierThatFewReach,
  kUninitialisedShared,
  kUninitialisedIndex,
  kUninitialisedMbarrier,
  kOverwrittenMbarrier,
  kOnlyOneLaneWaits,
  kNoWaitForAsyncCopy,
  kFlagNeverSet,
  kAssertion,
  kUnknownInstruction,
  kUnknownModifier,
  kPrintf,
};

// 64 threads. out[t] = in[63 - t] + in[t] + in[t ^ 32] + 3.
__global__ void faulty_kernel(const int* in, int* out, int fault) {
  extern __shared__ __align__(16) int shared[];
  __shared__ uint64_t barrier;
  __shared__ volatile int flag;
  const int t = threadIdx.x;
  if (t == 0) flag = 0;
  if (t == 0 && fault != kUninitialisedMbarrier) init(barrier, 1);

  asm volatile("cp.async.bulk.prefetch.L2.global [%0], 256;" ::"l"(in + 4 * (fault == kPrefetchPastTheEnd)));  // <- kPrefetchPastTheEnd
  const int* source = fault == kNullPointer ? nullptr : in + (fault == kReadPastTheEnd);
  if (t != 5 || fault != kUninitialisedShared) shared[t] = source[t];  // <- kReadPastTheEnd kNullPointer kNoBarrierAfterWrite
  if (fault != kNoBarrierAfterWrite) __syncthreads();
  int sum = shared[63 - t + (fault == kPastSharedMemory) * 200];  // <- kPastSharedMemory kNoBarrierAfterWrite kNoBarrierBeforeRewrite
  if (fault == kUninitialisedIndex) sum += in[shared[190] & 63];  // <- kUninitialisedIndex
  if (fault == kMisalignedVector) asm volatile("{ .reg .b32 x; ld.global.v2.b32 {%0, x}, [%1]; }" : "=r"(sum) : "l"(in + 1));  // <- kMisalignedVector
  if (fault != kNoBarrierBeforeRewrite) __syncthreads();
  shared[t] = 0;  // <- kNoBarrierBeforeRewrite
  if (fault == kBarrierCountsDiffer) asm volatile("bar.sync 1, %0;" ::"r"(t < 32 ? 64 : 96));  // <- kBarrierCountsDiffer
  if (fault == kAlignedBarrierInTwoPlaces && t < 32) asm volatile("bar.sync 1, 64;");  // <- kAlignedBarrierInTwoPlaces
  if (fault == kAlignedBarrierInTwoPlaces && t >= 32) asm volatile("bar.sync 1;");  // <- kAlignedBarrierInTwoPlaces
  if (fault == kBarrierThatFewReach) asm volatile("bar.sync 1, 96;");  // <- kBarrierThatFewReach

  if (t == 0) {
    if (fault == kOverwrittenMbarrier) *reinterpret_cast<volatile uint32_t*>(&barrier) = 0;
    arrive_expecting(barrier, 256);
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];"
                 ::"r"(shared_address(shared + 64)), "l"(in), "r"(shared_address(&barrier)) : "memory");
  }
  __syncthreads();
  if (t % 32 == 0 || fault != kOnlyOneLaneWaits) wait(barrier, 0);
  sum += shared[64 + t];  // <- kOnlyOneLaneWaits

  if (fault != kUninitialisedIndex)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared + 128 + t)), "l"(in + (t ^ 32)) : "memory");
  if (fault != kNoWaitForAsyncCopy) asm volatile("cp.async.wait_all;" ::: "memory");
  sum += shared[128 + t];  // <- kNoWaitForAsyncCopy

  if (t == 40 && fault != kFlagNeverSet) flag = 1;
  while (flag == 0) {  // <- kFlagNeverSet
  }
  volatile int local[4] = {0, 1, 2, 3};
  sum += local[3 + (fault == kPastLocalMemory) * 1000];  // <- kPastLocalMemory
  assert(fault != kAssertion);  // <- kAssertion
  if (fault == kUnknownInstruction) asm volatile("sad.s32 %0, %0, %0, %0;" : "+r"(sum));  // <- kUnknownInstruction
  if (fault == kUnknownModifier) asm volatile("prmt.b32.rc8 %0, %0, %0, %0;" : "+r"(sum));  // <- kUnknownModifier
  if (fault == kPrintf) printf("%d\n", sum);
  out[t - (fault == kWriteBeforeTheStart)] = sum;  // <- kWriteBeforeTheStart kUninitialisedShared
}

EXPORT int faulty(const int* in, int* out, int fault) {
  faulty_kernel<<<1, 64, 192 * sizeof(int)>>>(in, out, fault);
  return finish();
}

// ---- Kernels that are right ----

__constant__ int kWeights[4] = {1, 10, 100, 1000};

__device__ __noinline__ int2 collatz(int n) {
  int steps = 0, highest = n;
  for (; n != 1; ++steps) highest = max(highest, n = n % 2 ? 3 * n + 1 : n / 2);
  return {steps, highest};
}

// Every lane takes its own path, and the last warp is not full.
__global__ void diverge_kernel(int* out) {
  const int t = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * blockIdx.y);
  if (t % 7 == 3) return;
  const int2 path = collatz(t + 1);
  int digits[4] = {};
  for (int i = 0; i < path.x; ++i) ++digits[(i + t) % 4];
  out[t] = path.y + kWeights[t % 4] * digits[path.y % 4] + __syncthreads_count(path.x % 2);
}

EXPORT int diverge(int* out) {
  diverge_kernel<<<dim3(1, 2), dim3(10, 5)>>>(out);
  return finish();
}

// Each CTA waits for the next one, so they must run side by side.
__global__ void relay_kernel(unsigned* turn, int* order, float* total) {
  atomicAdd(total, threadIdx.x * 0.5f);
  if (threadIdx.x) return;
  while (atomicAdd(turn, 0) != gridDim.x - 1 - blockIdx.x) {
  }
  order[*static_cast<volatile unsigned*>(turn)] = blockIdx.x;
  __threadfence();
  atomicInc(turn, 100);
}

EXPORT int relay(unsigned* turn, int* order, float* total, int ctas) {
  relay_kernel<<<ctas, 1024>>>(turn, order, total);
  return finish();
}

// Half of a word is defined, and neighbouring halves belong to different warps.
__global__ void halves_kernel(uint16_t* out, int shift) {
  __shared__ alignas(4) uint16_t halves[128];
  halves[threadIdx.x % 32 * 4 + threadIdx.x / 32 * 2] = threadIdx.x;
  __syncthreads();
  out[threadIdx.x] = reinterpret_cast<volatile uint32_t*>(halves)[threadIdx.x] >> shift;
}

EXPORT int halves(uint16_t* out, int shift) {
  halves_kernel<<<1, 64>>>(out, shift);
  return finish();
}

// One lane sends out what the whole warp wrote, and reads it back.
__global__ void send_kernel(int* out, int* seen, bool synchronises, bool waits_for_write) {
  __shared__ alignas(16) int words[32];
  words[threadIdx.x] = threadIdx.x + 1;
  proxy_fence();
  if (synchronises) __syncwarp();
  if (threadIdx.x) return;
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 128; cp.async.bulk.commit_group;"
               ::"l"(out), "r"(shared_address(words)) : "memory");
  if (waits_for_write) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  else asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  *seen = out[31];
}

EXPORT int send_words(int* out, int* seen, int synchronises, int waits_for_write) {
  send_kernel<<<1, 32>>>(out, seen, synchronises, waits_for_write);
  return finish();
}

__global__ void __launch_bounds__(384, 1) registers_kernel(int* out, bool too_many) {
  if (threadIdx.x < 128) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
  else if (too_many) asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
  else asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  out[threadIdx.x] = 1;
}

EXPORT int move_registers(int* out, int too_many) {
  registers_kernel<<<1, 384>>>(out, too_many);
  return finish();
}

// Writes out[0] to out[count - 1], with `effort` rounds of arithmetic for each.
__global__ void busy_kernel(unsigned* out, int count, int effort) {
  for (unsigned i = blockIdx.x * 32 + threadIdx.x; i < count; i += gridDim.x * 32) {
    unsigned x = blockIdx.x;
#pragma unroll 1
    for (int round = 0; round != effort; ++round) x = x * x + round;
    out[i] = x;
  }
}

EXPORT int busy(unsigned* out, int count, int effort, int ctas) {
  busy_kernel<<<ctas, 32>>>(out, count, effort);
  return finish();
}

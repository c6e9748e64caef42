// Kernels whose times follow from the table by hand.
#include <cuda_runtime.h>

template <int kChains>
__global__ void multiply(float* data, int laps) {
  float x[kChains];
  for (int chain = 0; chain < kChains; ++chain) x[chain] = threadIdx.x + chain;
#pragma unroll 1
  for (int lap = 0; lap < laps; ++lap) {
    // One chain after another, as nvcc writes them. ptxas would interleave them.
    for (int chain = 0; chain < kChains; ++chain) {
#pragma unroll
      for (int i = 0; i < 512 / kChains; ++i) asm volatile("fma.rn.f32 %0, %0, %0, %0;" : "+f"(x[chain]));
    }
  }
  for (int chain = 0; chain < kChains; ++chain) data[32 * chain + threadIdx.x] = x[chain];
}

__global__ void write_shared(int stride) {
  __shared__ volatile int words[1024];
  for (int lap = 0; lap < 100; ++lap) words[threadIdx.x * stride] = lap;
}

__global__ void read_all(float4* data, int period) {
  if (data[(blockIdx.x * blockDim.x + threadIdx.x) % period].x == 1) data[0] = {};
}

// `neighbours` blocks in a row read the same 16 KiB.
__global__ void read_in_teams(float4* data, int neighbours) {
  if (data[blockIdx.x / neighbours % 16 * 1024 + threadIdx.x].x == 1) data[0] = {};
}

__global__ void wait_for_a_sleeper(float* data, int nanoseconds) {
  if (threadIdx.x >= 32) __nanosleep(nanoseconds);
  __syncthreads();  // the sleeper comes late
  if (threadIdx.x < 32) {
    for (int i = 0; i < 8; ++i) data[32 * i + threadIdx.x] = 0;
  }
}

__global__ void take_tickets(int* data) { data[1 + blockIdx.x] = atomicAdd(data, 1); }

__global__ void wait_for_last_block(volatile int* data) {
  if (blockIdx.x == gridDim.x - 1) *data = 1;
  while (*data == 0) continue;
}

__global__ void wait_for_previous_block(volatile int* data) {
  while (blockIdx.x > 0 && data[blockIdx.x - 1] == 0) continue;
  data[blockIdx.x] = 1;
}

extern "C" {
void wait_for_previous(int* data, int blocks) { wait_for_previous_block<<<blocks, 1>>>(data); }
void wait_for_last(int* data, int blocks) { wait_for_last_block<<<blocks, 1>>>(data); }
void one_chain(float* data, int laps) { multiply<1><<<1, 32>>>(data, laps); }
void eight_chains(float* data, int laps) { multiply<8><<<1, 32>>>(data, laps); }
void strided_writes(float*, int stride) { write_shared<<<1, 32>>>(stride); }
void stream(float4* data, int blocks, int period) { read_all<<<blocks, 256>>>(data, period); }
void teams(float4* data, int neighbours) { read_in_teams<<<132, 1024>>>(data, neighbours); }
void sleeper(float* data, int nanoseconds) { wait_for_a_sleeper<<<1, 64>>>(data, nanoseconds); }
void tickets(int* data, int blocks) { take_tickets<<<blocks, 1>>>(data); }
}

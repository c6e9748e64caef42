// An arrival does not wait for the warp's loads from shared memory, and TMA could overtake them. This fence does wait.
__device__ __forceinline__ void finish_reading_stage() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
}

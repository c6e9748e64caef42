// Named barrier 1 + m says that it is multiplier m's turn. The one that waits and the one that passes make 256 threads.
__device__ __forceinline__ void wait_for_turn(int multiplier) {
  asm volatile("bar.sync %0, 256;" ::"r"(1 + multiplier) : "memory");
}

__device__ __forceinline__ void pass_turn(int multiplier) {
  asm volatile("bar.arrive %0, 256;" ::"r"(1 + (multiplier + 1) % kMultipliers) : "memory");
}

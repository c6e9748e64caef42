// ---- Barriers that order a whole cluster ----

// A release at the cluster's scope would wait for all of this thread's stores to global memory. So the arrival is
// relaxed, and each caller fences just what it hands over.
__device__ __forceinline__ void arrive_in_cluster(Barrier& barrier, uint32_t rank) {
  asm volatile("mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];" ::"r"(address_in_cta(&barrier, rank))
               : "memory");
}

// Like Barrier::wait, for a barrier that threads of other CTAs signal.
__device__ __forceinline__ void wait_for_cluster(Barrier& barrier, uint32_t parity) {
  uint32_t done;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(barrier.address()), "r"(parity)
        : "memory");
  } while (!done);
}

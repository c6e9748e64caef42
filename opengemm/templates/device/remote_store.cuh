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

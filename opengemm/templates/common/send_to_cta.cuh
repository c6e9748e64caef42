// Writes 16 bytes to a CTA of the cluster, and credits them to a barrier there. As with TMA's multicast, a plain wait
// on that barrier shows them: they lie in the waiter's own shared memory.
template <typename T>
__device__ __forceinline__ void send_to_cta(uint32_t to, const T* from, uint32_t arrived) {
  uint4 bits;
  memcpy(&bits, from, sizeof bits);
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(to), "r"(arrived), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w)
               : "memory");
}

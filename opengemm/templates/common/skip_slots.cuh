template <int kSlots>
__device__ __forceinline__ void skip(Ring<kSlots>& ring, uint32_t count) {
  ring.parity ^= (ring.slot + count) / kSlots % 2;
  ring.slot = (ring.slot + count) % kSlots;
}

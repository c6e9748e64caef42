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

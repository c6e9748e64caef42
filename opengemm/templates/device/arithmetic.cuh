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

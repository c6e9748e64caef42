// Unlike fminf and fmaxf, these keep NaN.
__device__ __forceinline__ float at_most(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

__device__ __forceinline__ float within(float x, float limit) { return -at_most(-at_most(x, limit), limit); }

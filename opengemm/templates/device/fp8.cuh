// Finite values saturate. Infinity stays in e5m2, and is NaN in e4m3, which has none.
template <__nv_fp8_interpretation_t kFormat>
struct Fp8 {
  uint8_t bits;

  Fp8() = default;
  __device__ explicit Fp8(float value) : bits(__nv_cvt_float_to_fp8(value, __NV_SATFINITE, kFormat) + isinf(value)) {}
  __device__ operator float() const { return __half2float(__nv_cvt_fp8_to_halfraw(bits, kFormat)); }
};

using E4m3 = Fp8<__NV_E4M3>;
using E5m2 = Fp8<__NV_E5M2>;

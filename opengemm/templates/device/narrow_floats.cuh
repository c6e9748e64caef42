// These spare a kernel the time that cuda_bf16.h and cuda_fp16.h take to compile.
struct Bf16 {
  uint16_t bits;

  Bf16() = default;
  __device__ explicit Bf16(float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const { return __uint_as_float(uint32_t{bits} << 16); }
};

struct F16 {
  uint16_t bits;

  F16() = default;
  __device__ explicit F16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

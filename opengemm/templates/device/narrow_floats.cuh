// These spare a kernel that only reads such values the time that cuda_bf16.h and cuda_fp16.h take to compile.
struct Bf16 {
  uint16_t bits;

  __device__ operator float() const { return __uint_as_float(uint32_t{bits} << 16); }
};

struct F16 {
  uint16_t bits;

  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

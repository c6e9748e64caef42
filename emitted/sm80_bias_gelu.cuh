// C[M, 4096] = epilogue(A[M, 4096] * B[4096, 4096]^T), bf16 in, bf16 out, for sm_80.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_80,code=sm_80 -shared -Xcompiler -fPIC sm80_bias_gelu.cu -o libsm80_bias_gelu.so
//
// opengemm: version=1 op=gemm entry=mm_bf16_4096_4096_4096_bias_gelu pair=0x345ea143 checksum=a5439ac0
// problem: arch=sm_80 dtype=bf16 out=bf16 m=4096 n=4096 k=4096 bias=bf16 activation=gelu
// call: m=4096 a_row_stride=4096 b_row_stride=4096 out_row_stride=4096
// config: block_m=128 block_n=128 stages=2
//
// out = gelu(a * b^T + bias)
// a    [m, 4096] bf16; rows contiguous and 16-byte aligned
// b    [4096, 4096] bf16; rows contiguous and 16-byte aligned
// bias [4096] bf16
// out  [m, 4096] bf16; rows contiguous and 16-byte aligned; overlaps no input
// Strides count elements. m is from 0 to 2^30.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0x345ea143  // the .cu checks that this is its own header

#ifndef OPENGEMM_MM_BF16_4096_4096_4096_BIAS_GELU_CUH
#define OPENGEMM_MM_BF16_4096_4096_4096_BIAS_GELU_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   m = 4096
//   a_row_stride = 4096
//   b_row_stride = 4096
//   out_row_stride = 4096
int mm_bf16_4096_4096_4096_bias_gelu(const void* a, const void* b, const void* bias, void* out,
                                     struct CUstream_st* stream);

// The same kernel, given those values at run time.
int mm_bf16_4096_4096_4096_bias_gelu_general(const void* a, const void* b, const void* bias, void* out, int64_t m,
                                             int64_t a_row_stride, int64_t b_row_stride, int64_t out_row_stride,
                                             struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

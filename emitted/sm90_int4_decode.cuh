// C[M, 4096] = epilogue(A[M, 14336] * B[4096, 14336]^T), bf16xint4_g128 in, bf16 out, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_int4_decode.cu -o libsm90_int4_decode.so
//
// opengemm: version=1 op=gemm entry=smm_bf16xint4_g128_16_4096_14336 pair=0xc239d308 checksum=f2982356
// problem: arch=sm_90a dtype=bf16xint4_g128 out=bf16 m=16 n=4096 k=14336 scale_b=row
// call: m=16 a_row_stride=14336 b_row_stride=7168 out_row_stride=4096
// config: block_m=16 block_n=64 stages=12 swap_ab=true split_k=2 prefetch=2 alternate=true stream_b=true fused_decode=true
//
// out = a * (scale_b * b)^T
// a    [m, 14336] bf16; rows contiguous and 16-byte aligned
// b    [4096, 14336] int4, the data of og.prepare_weight; rows contiguous and 16-byte aligned
// sfb: the scales of og.prepare_weight
// scale_b [4096, 1] f32: a factor for each row of b
// out  [m, 4096] bf16; rows contiguous and 16-byte aligned; overlaps no input
// Strides count elements (bytes, where packed). m is from 0 to 2^30.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0xc239d308  // the .cu checks that this is its own header

#ifndef OPENGEMM_SMM_BF16XINT4_G128_16_4096_14336_CUH
#define OPENGEMM_SMM_BF16XINT4_G128_16_4096_14336_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   m = 16
//   a_row_stride = 14336
//   b_row_stride = 7168
//   out_row_stride = 4096
int smm_bf16xint4_g128_16_4096_14336(const void* a, const void* b, const void* sfb, const void* scale_b, void* out,
                                     struct CUstream_st* stream);

// The same kernel, given those values at run time.
int smm_bf16xint4_g128_16_4096_14336_general(const void* a, const void* b, const void* sfb, const void* scale_b,
                                             void* out, int64_t m, int64_t a_row_stride, int64_t b_row_stride,
                                             int64_t out_row_stride, struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

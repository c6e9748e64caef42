// C[M, 4096] = A[M, 4096] * B[4096, 4096]^T, e4m3 in, bf16 out, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_e4m3_blocks.cu -o libsm90_e4m3_blocks.so
//
// opengemm: version=1 op=gemm entry=mm_e4m3_4096_4096_4096_scaled pair=0x08f820a7 checksum=1398f043
// problem: arch=sm_90a dtype=e4m3 out=bf16 m=4096 n=4096 k=4096 scale_a=block scale_b=block
// call: m=4096 a_row_stride=4096 b_row_stride=4096 scale_a_row_stride=1 scale_a_col_stride=4096 scale_b_row_stride=32 scale_b_col_stride=1 out_row_stride=4096
// config: block_m=256 block_n=128 stages=4 cluster_n=2
//
// out = (scale_a * a) * (scale_b * b)^T
// a    [m, 4096] e4m3; rows contiguous and 16-byte aligned
// b    [4096, 4096] e4m3; rows contiguous and 16-byte aligned
// scale_a [m, 32] f32: a factor for each 1x128 block of a
// scale_b [32, 32] f32: a factor for each 128x128 block of b
// out  [m, 4096] bf16; rows contiguous and 16-byte aligned; overlaps no input
// Strides count elements. m is from 0 to 2^30.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0x08f820a7  // the .cu checks that this is its own header

#ifndef OPENGEMM_MM_E4M3_4096_4096_4096_SCALED_CUH
#define OPENGEMM_MM_E4M3_4096_4096_4096_SCALED_CUH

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
//   scale_a_row_stride = 1
//   scale_a_col_stride = 4096
//   scale_b_row_stride = 32
//   scale_b_col_stride = 1
//   out_row_stride = 4096
int mm_e4m3_4096_4096_4096_scaled(const void* a, const void* b, const void* scale_a, const void* scale_b, void* out,
                                  struct CUstream_st* stream);

// The same kernel, given those values at run time.
int mm_e4m3_4096_4096_4096_scaled_general(const void* a, const void* b, const void* scale_a, const void* scale_b,
                                          void* out, int64_t m, int64_t a_row_stride, int64_t b_row_stride,
                                          int64_t scale_a_row_stride, int64_t scale_a_col_stride,
                                          int64_t scale_b_row_stride, int64_t scale_b_col_stride,
                                          int64_t out_row_stride, struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

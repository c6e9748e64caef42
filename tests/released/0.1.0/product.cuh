// C[M, 16] = A[M, 64] * B[16, 64]^T, bf16 in, f32 out, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC product.cu -o libproduct.so
//
// opengemm: version=1 op=gemm entry=mm_bf16_16_16_64 checksum=46d45797
// problem: arch=sm_90a dtype=bf16 out=f32 m=16 n=16 k=64
// call: m=16 a_row_stride=64 b_row_stride=64 out_row_stride=16
// config: block_m=64 block_n=8 stages=11 multipliers=1 stream_b=true
//
// a    [m, 64] bf16; rows contiguous and 16-byte aligned
// b    [16, 64] bf16; rows contiguous and 16-byte aligned
// out  [m, 16] f32; rows contiguous and 16-byte aligned; overlaps no input
// Strides count elements. m is from 0 to 2^30.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success.

#ifndef OPENGEMM_MM_BF16_16_16_64_CUH
#define OPENGEMM_MM_BF16_16_16_64_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   m = 16
//   a_row_stride = 64
//   b_row_stride = 64
//   out_row_stride = 16
int mm_bf16_16_16_64(const void* a, const void* b, void* out, struct CUstream_st* stream);

// The same kernel, given those values at run time.
int mm_bf16_16_16_64_general(const void* a, const void* b, void* out, int64_t m, int64_t a_row_stride,
                             int64_t b_row_stride, int64_t out_row_stride, struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

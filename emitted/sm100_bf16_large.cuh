// C[M, 4096] = A[M, 4096] * B[4096, 4096]^T, bf16 in, f32 out, for sm_100a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_100a,code=sm_100a -shared -Xcompiler -fPIC sm100_bf16_large.cu -o libsm100_bf16_large.so
//
// opengemm: version=1 op=gemm entry=mm_bf16_4096_4096_4096 pair=0x6be2d044 checksum=0b6a3d9f
// problem: arch=sm_100a dtype=bf16 out=f32 m=4096 n=4096 k=4096
// call: m=4096 a_row_stride=4096 b_row_stride=4096 out_row_stride=4096
// config: block_m=128 block_n=256 stages=6 cluster_m=2 pair=true storers=8 launch_control=true widths=9
//
// a    [m, 4096] bf16; rows contiguous and 16-byte aligned
// b    [4096, 4096] bf16; rows contiguous and 16-byte aligned
// out  [m, 4096] f32; rows contiguous and 16-byte aligned; overlaps no input
// Strides count elements. m is from 0 to 2^30.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0x6be2d044  // the .cu checks that this is its own header

#ifndef OPENGEMM_MM_BF16_4096_4096_4096_CUH
#define OPENGEMM_MM_BF16_4096_4096_4096_CUH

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
int mm_bf16_4096_4096_4096(const void* a, const void* b, void* out, struct CUstream_st* stream);

// The same kernel, given those values at run time.
int mm_bf16_4096_4096_4096_general(const void* a, const void* b, void* out, int64_t m, int64_t a_row_stride,
                                   int64_t b_row_stride, int64_t out_row_stride, struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

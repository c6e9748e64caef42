// C[M, 4096] = A[M, 4096] * B[4096, 4096]^T, nvfp4 in, bf16 out, for sm_100a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_100a,code=sm_100a -shared -Xcompiler -fPIC sm100_nvfp4.cu -o libsm100_nvfp4.so
//
// opengemm: version=1 op=gemm entry=smm_nvfp4_4096_4096_4096 pair=0xbcbc5414 checksum=fd50ef60
// problem: arch=sm_100a dtype=nvfp4 out=bf16 m=4096 n=4096 k=4096
// call: m=4096 a_row_stride=2048 b_row_stride=2048 out_row_stride=4096
// config: block_m=128 block_n=192 stages=5 cluster_m=2 pair=true storers=8 launch_control=true widths=2
//
// a    [m, 4096] e2m1, packed into rows of 2048 bytes; rows contiguous and 16-byte aligned
// b    [4096, 4096] e2m1, packed into rows of 2048 bytes; rows contiguous and 16-byte aligned
// sfa, sfb: one ue4m3 scale per 16 values of a row, in the 128x4 blocked layout
// out  [m, 4096] bf16; rows contiguous and 16-byte aligned; overlaps no input
// Strides count elements (bytes, where packed). m is from 0 to 2^30.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0xbcbc5414  // the .cu checks that this is its own header

#ifndef OPENGEMM_SMM_NVFP4_4096_4096_4096_CUH
#define OPENGEMM_SMM_NVFP4_4096_4096_4096_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   m = 4096
//   a_row_stride = 2048
//   b_row_stride = 2048
//   out_row_stride = 4096
int smm_nvfp4_4096_4096_4096(const void* a, const void* b, const void* sfa, const void* sfb, void* out,
                             struct CUstream_st* stream);

// The same kernel, given those values at run time.
int smm_nvfp4_4096_4096_4096_general(const void* a, const void* b, const void* sfa, const void* sfb, void* out,
                                     int64_t m, int64_t a_row_stride, int64_t b_row_stride, int64_t out_row_stride,
                                     struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

// C[M, 8192] = A[M, 8192] * B[8192, 8192]^T, s8 in, s32 out, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_s8.cu -o libsm90_s8.so
//
// opengemm: version=1 op=gemm entry=mm_s8_8192_8192_8192 pair=0xf5975fed checksum=d8d4abf4
// problem: arch=sm_90a dtype=s8 out=s32 m=8192 n=8192 k=8192
// call: m=8192 a_row_stride=8192 b_row_stride=8192 out_row_stride=8192
// config: block_m=128 block_n=192 stages=5 cluster_m=2 alternate=true
//
// a    [m, 8192] s8; rows contiguous and 16-byte aligned
// b    [8192, 8192] s8; rows contiguous and 16-byte aligned
// out  [m, 8192] s32; rows contiguous and 16-byte aligned; overlaps no input
// Strides count elements. m is from 0 to 2^30.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0xf5975fed  // the .cu checks that this is its own header

#ifndef OPENGEMM_MM_S8_8192_8192_8192_CUH
#define OPENGEMM_MM_S8_8192_8192_8192_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   m = 8192
//   a_row_stride = 8192
//   b_row_stride = 8192
//   out_row_stride = 8192
int mm_s8_8192_8192_8192(const void* a, const void* b, void* out, struct CUstream_st* stream);

// The same kernel, given those values at run time.
int mm_s8_8192_8192_8192_general(const void* a, const void* b, void* out, int64_t m, int64_t a_row_stride,
                                 int64_t b_row_stride, int64_t out_row_stride, struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

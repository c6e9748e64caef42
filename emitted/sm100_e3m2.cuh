// C[M, 2048] = A[M, 2048] * B[2048, 2048]^T, e3m2 in, f32 out, for sm_100a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_100a,code=sm_100a -shared -Xcompiler -fPIC sm100_e3m2.cu -o libsm100_e3m2.so
//
// opengemm: version=1 op=gemm entry=mm_e3m2_2048_2048_2048 pair=0x0eba33be checksum=f66592fc
// problem: arch=sm_100a dtype=e3m2 out=f32 m=2048 n=2048 k=2048
// call: m=2048 a_row_stride=1536 b_row_stride=1536 out_row_stride=2048
// config: block_m=128 block_n=128 stages=8 cluster_m=2 pair=true storers=8 launch_control=true widths=5
//
// a    [m, 2048] e3m2, packed into rows of 1536 bytes; rows contiguous and 32-byte aligned
// b    [2048, 2048] e3m2, packed into rows of 1536 bytes; rows contiguous and 32-byte aligned
// out  [m, 2048] f32; rows contiguous and 16-byte aligned; overlaps no input
// Strides count elements (bytes, where packed). m is from 0 to 2^30.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0x0eba33be  // the .cu checks that this is its own header

#ifndef OPENGEMM_MM_E3M2_2048_2048_2048_CUH
#define OPENGEMM_MM_E3M2_2048_2048_2048_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   m = 2048
//   a_row_stride = 1536
//   b_row_stride = 1536
//   out_row_stride = 2048
int mm_e3m2_2048_2048_2048(const void* a, const void* b, void* out, struct CUstream_st* stream);

// The same kernel, given those values at run time.
int mm_e3m2_2048_2048_2048_general(const void* a, const void* b, void* out, int64_t m, int64_t a_row_stride,
                                   int64_t b_row_stride, int64_t out_row_stride, struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

// C[M, 4097] = A[M, 4093] * B[4097, 4093]^T, f16 in, f32 out, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_f16_unaligned.cu -o libsm90_f16_unaligned.so
//
// opengemm: version=1 op=gemm entry=mm_f16_4095_4097_4093 pair=0xf960c445 checksum=89904785
// problem: arch=sm_90a dtype=f16 out=f32 m=4096 n=4097 k=4093 repack_a=true repack_b=true out_order=any
// call: m=4095 a_row_stride=4093 a_col_stride=1 b_row_stride=4093 b_col_stride=1 out_row_stride=4097 out_col_stride=1
// config: block_m=128 block_n=128 stages=7 swap_ab=true cluster_m=2 alternate=true widths=5
//
// a    [m, 4093] f16; any strides
// b    [4097, 4093] f16; any strides
// out  [m, 4097] f32; any strides; overlaps no input
// Strides count elements. m is from 0 to 2^30.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0xf960c445  // the .cu checks that this is its own header

#ifndef OPENGEMM_MM_F16_4095_4097_4093_CUH
#define OPENGEMM_MM_F16_4095_4097_4093_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   m = 4095
//   a_row_stride = 4093
//   a_col_stride = 1
//   b_row_stride = 4093
//   b_col_stride = 1
//   out_row_stride = 4097
//   out_col_stride = 1
// It takes its workspace from cudaMallocAsync.
int mm_f16_4095_4097_4093(const void* a, const void* b, void* out, struct CUstream_st* stream);

// The same kernel, given those values at run time.
// `workspace` is 256-byte aligned, has the size that the second function gives, and serves one call at a time.
int mm_f16_4095_4097_4093_general(const void* a, const void* b, void* out, int64_t m, int64_t a_row_stride,
                                  int64_t a_col_stride, int64_t b_row_stride, int64_t b_col_stride,
                                  int64_t out_row_stride, int64_t out_col_stride, void* workspace,
                                  struct CUstream_st* stream);
size_t mm_f16_4095_4097_4093_general_workspace_bytes(int64_t m);

#ifdef __cplusplus
}
#endif

#endif

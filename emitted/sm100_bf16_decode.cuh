// C[M, 4096] = A[M, 14336] * B[4096, 14336]^T, bf16 in, bf16 out, for sm_100a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_100a,code=sm_100a -shared -Xcompiler -fPIC sm100_bf16_decode.cu -o libsm100_bf16_decode.so
//
// opengemm: version=1 op=gemm entry=mm_bf16_16_4096_14336 pair=0xf27e634b checksum=530c11d9
// problem: arch=sm_100a dtype=bf16 out=bf16 m=16 n=4096 k=14336
// call: m=16 a_row_stride=14336 b_row_stride=14336 out_row_stride=4096
// config: block_m=16 block_n=64 stages=22 swap_ab=true split_k=2 stream_b=true
//
// a    [m, 14336] bf16; rows contiguous and 16-byte aligned
// b    [4096, 14336] bf16; rows contiguous and 16-byte aligned
// out  [m, 4096] bf16; rows contiguous and 16-byte aligned; overlaps no input
// Strides count elements. m is from 0 to 2^30.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0xf27e634b  // the .cu checks that this is its own header

#ifndef OPENGEMM_MM_BF16_16_4096_14336_CUH
#define OPENGEMM_MM_BF16_16_4096_14336_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   m = 16
//   a_row_stride = 14336
//   b_row_stride = 14336
//   out_row_stride = 4096
int mm_bf16_16_4096_14336(const void* a, const void* b, void* out, struct CUstream_st* stream);

// The same kernel, given those values at run time.
int mm_bf16_16_4096_14336_general(const void* a, const void* b, void* out, int64_t m, int64_t a_row_stride,
                                  int64_t b_row_stride, int64_t out_row_stride, struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

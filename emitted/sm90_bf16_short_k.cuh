// C[M, 24576] = A[M, 1536] * B[24576, 1536]^T, bf16 in, bf16 out, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_bf16_short_k.cu -o libsm90_bf16_short_k.so
//
// opengemm: version=1 op=gemm entry=mm_bf16_4096_24576_1536 pair=0x4a82571e checksum=af471477
// problem: arch=sm_90a dtype=bf16 out=bf16 m=4096 n=24576 k=1536
// call: m=4096 a_row_stride=1536 b_row_stride=1536 out_row_stride=24576
// config: block_m=192 block_n=128 stages=5 swap_ab=true cluster_n=2 alternate=true widths=7 tma_store=true
//
// a    [m, 1536] bf16; rows contiguous and 16-byte aligned
// b    [24576, 1536] bf16; rows contiguous and 16-byte aligned
// out  [m, 24576] bf16; rows contiguous and 16-byte aligned; overlaps no input
// Strides count elements. m is from 0 to 2^30.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0x4a82571e  // the .cu checks that this is its own header

#ifndef OPENGEMM_MM_BF16_4096_24576_1536_CUH
#define OPENGEMM_MM_BF16_4096_24576_1536_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   m = 4096
//   a_row_stride = 1536
//   b_row_stride = 1536
//   out_row_stride = 24576
int mm_bf16_4096_24576_1536(const void* a, const void* b, void* out, struct CUstream_st* stream);

// The same kernel, given those values at run time.
int mm_bf16_4096_24576_1536_general(const void* a, const void* b, void* out, int64_t m, int64_t a_row_stride,
                                    int64_t b_row_stride, int64_t out_row_stride, struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

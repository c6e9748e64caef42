// C[M, 768] = epilogue(A[M, 2048] * B[1536, 2048]^T), by groups of rows, bf16 in, f32 out, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_grouped_swiglu.cu -o libsm90_grouped_swiglu.so
//
// opengemm: version=1 op=grouped_gemm entry=mm_bf16_4096_1536_2048_groups128_swiglu pair=0x520be1f6 checksum=16bba2cc
// problem: arch=sm_90a dtype=bf16 out=f32 m=32 n=1536 k=2048 batch=128 shared_a=true grouped=true activation=swiglu
// call: m=4096 batch=128 a_row_stride=2048 b_batch_stride=3145728 b_row_stride=2048 out_row_stride=768
// config: block_m=64 block_n=128 stages=8 alternate=true stream_b=true
//
// out = silu(even columns of z) * (odd columns of z), where z = a * b^T
// a    [m, 2048] bf16; rows contiguous and 16-byte aligned
// b    [batch, 1536, 2048] bf16; rows contiguous and 16-byte aligned
// offsets [batch + 1] s32: rows offsets[g] to offsets[g + 1] - 1 of a are multiplied by b[g]
//      They lie from 0 to m and do not fall; else all of out is NaN. Rows in no group are not written
// The rows of b alternate between the gate and the up projection, as og.interleave gives them
// out  [m, 768] f32; rows contiguous and 16-byte aligned; overlaps no input
// Strides count elements. m is from 0 to 2^30, and batch from 0 to 2^24.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0x520be1f6  // the .cu checks that this is its own header

#ifndef OPENGEMM_MM_BF16_4096_1536_2048_GROUPS128_SWIGLU_CUH
#define OPENGEMM_MM_BF16_4096_1536_2048_GROUPS128_SWIGLU_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   m = 4096
//   batch = 128
//   a_row_stride = 2048
//   b_batch_stride = 3145728
//   b_row_stride = 2048
//   out_row_stride = 768
// It takes its workspace from cudaMallocAsync.
int mm_bf16_4096_1536_2048_groups128_swiglu(const void* a, const void* b, const void* offsets, void* out,
                                            struct CUstream_st* stream);

// The same kernel, given those values at run time.
// `workspace` is 256-byte aligned, has the size that the second function gives, and serves one call at a time.
int mm_bf16_4096_1536_2048_groups128_swiglu_general(const void* a, const void* b, const void* offsets, void* out,
                                                    int64_t m, int64_t batch, int64_t a_row_stride,
                                                    int64_t b_batch_stride, int64_t b_row_stride,
                                                    int64_t out_row_stride, void* workspace,
                                                    struct CUstream_st* stream);
// This one also writes zeros to the elements of the outputs that the others leave as they were.
int mm_bf16_4096_1536_2048_groups128_swiglu_general_zeroing(const void* a, const void* b, const void* offsets,
                                                            void* out, int64_t m, int64_t batch, int64_t a_row_stride,
                                                            int64_t b_batch_stride, int64_t b_row_stride,
                                                            int64_t out_row_stride, void* workspace,
                                                            struct CUstream_st* stream);
size_t mm_bf16_4096_1536_2048_groups128_swiglu_general_workspace_bytes(int64_t m, int64_t batch);

#ifdef __cplusplus
}
#endif

#endif

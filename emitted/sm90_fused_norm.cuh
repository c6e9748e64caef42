// residual_norm, traced from torch, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_fused_norm.cu -o libsm90_fused_norm.so
//
// opengemm: version=1 op=fused entry=residual_norm_bf16_512x4096 pair=0xfbc2d38b checksum=327023e7
// problem: arch=sm_90a dtype=bf16 steps=xce176ce2612db225
// call: rows=512
// config: kernels=1
//
// x         [rows, 4096] bf16
// residual  [rows, 4096] bf16
// gain      [4096] bf16
// out_0     [rows, 4096] bf16; written
// hidden    [rows, 4096] bf16; written
//
// Unless it says otherwise, a tensor is contiguous and aligned to 32 bytes.
// An output overlaps no other tensor.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0xfbc2d38b  // the .cu checks that this is its own header

#ifndef OPENGEMM_RESIDUAL_NORM_BF16_512X4096_CUH
#define OPENGEMM_RESIDUAL_NORM_BF16_512X4096_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   rows = 512
int residual_norm_bf16_512x4096(const void* x, const void* residual, const void* gain, void* out_0, void* hidden,
                                struct CUstream_st* stream);

// The same kernel, given those values at run time.
int residual_norm_bf16_512x4096_general(const void* x, const void* residual, const void* gain, void* out_0,
                                        void* hidden, int64_t rows, struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

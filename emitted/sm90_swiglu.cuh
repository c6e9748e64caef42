// swiglu of bf16 values, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_swiglu.cu -o libsm90_swiglu.so
//
// opengemm: version=1 op=swiglu entry=swiglu_bf16_58720256 pair=0xf83949e0 checksum=b11448f3
// problem: arch=sm_90a dtype=bf16 count=33554432 vector=8
// call: count=58720256
// config: threads=256
//
// silu(gate) * up.
//
// gate  [count] bf16
// up    [count] bf16
// out   [count] bf16; written, and may be gate or up
//
// Strides count elements. Where a size is 0, nothing is written.
// Pointers, and the starts of rows, are aligned to 8 elements.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0xf83949e0  // the .cu checks that this is its own header

#ifndef OPENGEMM_SWIGLU_BF16_58720256_CUH
#define OPENGEMM_SWIGLU_BF16_58720256_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   count = 58720256
int swiglu_bf16_58720256(const void* gate, const void* up, void* out, struct CUstream_st* stream);

// The same kernel, given those values at run time.
int swiglu_bf16_58720256_general(const void* gate, const void* up, void* out, int64_t count,
                                 struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

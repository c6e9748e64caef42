// rms_norm of bf16 values, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_rms_norm.cu -o libsm90_rms_norm.so
//
// opengemm: version=1 op=rms_norm entry=rms_norm_bf16_16384_4096 pair=0x0a9bed92 checksum=c198f526
// problem: arch=sm_90a dtype=bf16 rows=8192 cols=4096 weight=bf16 vector=8
// call: rows=16384 x_row_stride=4096 out_row_stride=4096 eps=1e-06
// config: row_threads=256
//
// x / sqrt(mean(x^2) + eps) * weight, along each row.
//
// x       [rows, cols = 4096] bf16
// weight  [cols = 4096] bf16
// out     [rows, cols = 4096] bf16; written, and may be x
//
// Strides count elements. Where a size is 0, nothing is written.
// Pointers, and the starts of rows, are aligned to 8 elements.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0x0a9bed92  // the .cu checks that this is its own header

#ifndef OPENGEMM_RMS_NORM_BF16_16384_4096_CUH
#define OPENGEMM_RMS_NORM_BF16_16384_4096_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   rows = 16384
//   x_row_stride = 4096
//   out_row_stride = 4096
//   eps = 1e-06
int rms_norm_bf16_16384_4096(const void* x, const void* weight, void* out, struct CUstream_st* stream);

// The same kernel, given those values at run time.
int rms_norm_bf16_16384_4096_general(const void* x, const void* weight, void* out, int64_t rows, int64_t x_row_stride,
                                     int64_t out_row_stride, float eps, struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

// rms_norm of bf16 values, for sm_80.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_80,code=sm_80 -shared -Xcompiler -fPIC norm.cu -o libnorm.so
//
// opengemm: version=1 op=rms_norm entry=rms_norm_bf16_4_256 checksum=5f912993
// problem: arch=sm_80 dtype=bf16 rows=16 cols=256 weight=bf16 vector=8
// call: rows=4 x_row_stride=256 out_row_stride=256 eps=1e-06
// config: row_threads=32
//
// x / sqrt(mean(x^2) + eps) * weight, along each row.
//
// x       [rows, cols = 256] bf16
// weight  [cols = 256] bf16
// out     [rows, cols = 256] bf16; written, and may be x
//
// Strides count elements. Where a size is 0, nothing is written.
// Pointers, and the starts of rows, are aligned to 8 elements.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success.

#ifndef OPENGEMM_RMS_NORM_BF16_4_256_CUH
#define OPENGEMM_RMS_NORM_BF16_4_256_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   rows = 4
//   x_row_stride = 256
//   out_row_stride = 256
//   eps = 1e-06
int rms_norm_bf16_4_256(const void* x, const void* weight, void* out, struct CUstream_st* stream);

// The same kernel, given those values at run time.
int rms_norm_bf16_4_256_general(const void* x, const void* weight, void* out, int64_t rows, int64_t x_row_stride,
                                int64_t out_row_stride, float eps, struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

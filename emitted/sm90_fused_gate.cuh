// gate_and_up, traced from torch, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_fused_gate.cu -o libsm90_fused_gate.so
//
// opengemm: version=1 op=fused entry=gate_and_up_bf16_4096x1024 pair=0x52ef0c29 checksum=790df4b1
// problem: arch=sm_90a dtype=bf16 steps=x4b46c0d80c121335
// call: rows=4096
// config: kernels=1
//
// x       [rows, 1024] bf16
// weight  [4096, 1024] bf16
// out     [rows, 2048] bf16; written
//
// Unless it says otherwise, a tensor is contiguous and aligned to 32 bytes.
// An output overlaps no other tensor.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0x52ef0c29  // the .cu checks that this is its own header

#ifndef OPENGEMM_GATE_AND_UP_BF16_4096X1024_CUH
#define OPENGEMM_GATE_AND_UP_BF16_4096X1024_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   rows = 4096
int gate_and_up_bf16_4096x1024(const void* x, const void* weight, void* out, struct CUstream_st* stream);

// The same kernel, given those values at run time.
int gate_and_up_bf16_4096x1024_general(const void* x, const void* weight, void* out, int64_t rows,
                                       struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

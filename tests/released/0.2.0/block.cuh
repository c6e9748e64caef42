// block, traced from torch, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC block.cu -o libblock.so
//
// opengemm: version=1 op=fused entry=block_bf16_40x64 pair=0x764f7bb2 checksum=2d750eba
// problem: arch=sm_90a dtype=bf16 steps=xefdf40778fe125ec
// call: rows=40
// config: kernels=4
//
// x            [rows, 64] bf16
// weight       [200, 64] bf16
// gain         [200] bf16
// grad_out     [rows, 200] bf16
// out          [rows, 200] bf16; written
// grad_x       [rows, 64] bf16; written
// grad_weight  [200, 64] bf16; written
// grad_gain    [200] bf16; written
//
// Unless it says otherwise, a tensor is contiguous and aligned to 32 bytes.
// An output overlaps no other tensor. Each size is at least 1.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0x764f7bb2  // the .cu checks that this is its own header

#ifndef OPENGEMM_BLOCK_BF16_40X64_CUH
#define OPENGEMM_BLOCK_BF16_40X64_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   rows = 40
// It takes its workspace from cudaMallocAsync.
int block_bf16_40x64(const void* x, const void* weight, const void* gain, const void* grad_out, void* out, void* grad_x,
                     void* grad_weight, void* grad_gain, struct CUstream_st* stream);

// The same kernel, given those values at run time.
// `workspace` is 256-byte aligned, has the size that the second function gives, and serves one call at a time.
int block_bf16_40x64_general(const void* x, const void* weight, const void* gain, const void* grad_out, void* out,
                             void* grad_x, void* grad_weight, void* grad_gain, int64_t rows, void* workspace,
                             struct CUstream_st* stream);
size_t block_bf16_40x64_general_workspace_bytes(int64_t rows);

#ifdef __cplusplus
}
#endif

#endif

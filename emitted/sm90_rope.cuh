// rope of bf16 values, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_rope.cu -o libsm90_rope.so
//
// opengemm: version=1 op=rope entry=rope_bf16_4096_32_8_128_1_k_positions_s32 pair=0x6ccde01b checksum=dc3dec7b
// problem: arch=sm_90a dtype=bf16 tokens=4096 heads=32 kv_heads=8 head_dim=128 k=bf16 positions=s32 k_out=bf16 vector=8
// call: tokens=4096 batch=1 q_batch_stride=16777216 q_token_stride=4096 q_head_stride=128 k_batch_stride=4194304 k_token_stride=1024 k_kv_head_stride=128 positions_batch_stride=4096 positions_token_stride=1 q_out_batch_stride=16777216 q_out_token_stride=4096 q_out_head_stride=128 k_out_batch_stride=4194304 k_out_token_stride=1024 k_out_kv_head_stride=128 theta=500000.0 offset=0
// config: threads=128 slots=2
//
// Turns pair j of each head by the angle whose cosine and sine are cos[p, j] and sin[p, j], or without tables by p *
// theta^(-2j / head_dim). A token's p is offset plus its entry of positions, or else plus its index. Pair j is values
// j and j + head_dim / 2, or 2j and 2j + 1 if interleaved. With tables, a token whose p is negative is not turned, and
// one past their end gives NaN.
//
// q          [batch, tokens, heads = 32, head_dim = 128] bf16
// k          [batch, tokens, kv_heads = 8, head_dim = 128] bf16
// positions  [batch, tokens] s32
// q_out      [batch, tokens, heads = 32, head_dim = 128] bf16; written, and may be q
// k_out      [batch, tokens, kv_heads = 8, head_dim = 128] bf16; written, and may be k
//
// Strides count elements. Where a size is 0, nothing is written.
// Pointers, and the starts of rows, are aligned to 8 elements.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0x6ccde01b  // the .cu checks that this is its own header

#ifndef OPENGEMM_ROPE_BF16_4096_32_8_128_1_K_POSITIONS_S32_CUH
#define OPENGEMM_ROPE_BF16_4096_32_8_128_1_K_POSITIONS_S32_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   tokens = 4096
//   batch = 1
//   q_batch_stride = 16777216
//   q_token_stride = 4096
//   q_head_stride = 128
//   k_batch_stride = 4194304
//   k_token_stride = 1024
//   k_kv_head_stride = 128
//   positions_batch_stride = 4096
//   positions_token_stride = 1
//   q_out_batch_stride = 16777216
//   q_out_token_stride = 4096
//   q_out_head_stride = 128
//   k_out_batch_stride = 4194304
//   k_out_token_stride = 1024
//   k_out_kv_head_stride = 128
//   theta = 500000.0
//   offset = 0
int rope_bf16_4096_32_8_128_1_k_positions_s32(const void* q, const void* k, const void* positions, void* q_out,
                                              void* k_out, struct CUstream_st* stream);

// The same kernel, given those values at run time.
int rope_bf16_4096_32_8_128_1_k_positions_s32_general(const void* q, const void* k, const void* positions, void* q_out,
                                                      void* k_out, int64_t tokens, int64_t batch,
                                                      int64_t q_batch_stride, int64_t q_token_stride,
                                                      int64_t q_head_stride, int64_t k_batch_stride,
                                                      int64_t k_token_stride, int64_t k_kv_head_stride,
                                                      int64_t positions_batch_stride, int64_t positions_token_stride,
                                                      int64_t q_out_batch_stride, int64_t q_out_token_stride,
                                                      int64_t q_out_head_stride, int64_t k_out_batch_stride,
                                                      int64_t k_out_token_stride, int64_t k_out_kv_head_stride,
                                                      double theta, int64_t offset, struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

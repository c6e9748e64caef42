// flash_attn of bf16 values, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC sm90_flash_attn.cu -o libsm90_flash_attn.so
//
// opengemm: version=1 op=flash_attn entry=flash_attn_bf16_8192_8192_32_8_128_1_causal pair=0xf7c4d352 checksum=2aee670b
// problem: arch=sm_90a dtype=bf16 queries=8192 heads=32 kv_heads=8 head_dim=128 causal=true out=bf16 vector=8
// call: queries=8192 keys=8192 batch=1 q_batch_stride=33554432 q_query_stride=4096 q_head_stride=128 k_batch_stride=8388608 k_key_stride=1024 k_kv_head_stride=128 v_batch_stride=8388608 v_key_stride=1024 v_kv_head_stride=128 out_batch_stride=33554432 out_query_stride=4096 out_head_stride=128 softmax_scale=0.08838834764831843
// config: held_rows=128 key_step=160 stages=2 persistent=true held_stages=2 packed_heads=4
//
// softmax(softmax_scale * q @ k.T) @ v for each head. Query head h uses key and value head h // (heads / kv_heads). A
// query that sees no key gives 0, and a log-sum-exp of minus infinity.
//
// q    [batch, queries, heads = 32, head_dim = 128] bf16
// k    [batch, keys, kv_heads = 8, head_dim = 128] bf16
// v    [batch, keys, kv_heads = 8, value_dim = 128] bf16
// out  [batch, queries, heads = 32, value_dim = 128] bf16; written
//
// Strides count elements. Where a size other than keys is 0, nothing is written.
// Pointers, and the starts of rows, are aligned to 16 bytes.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0xf7c4d352  // the .cu checks that this is its own header

#ifndef OPENGEMM_FLASH_ATTN_BF16_8192_8192_32_8_128_1_CAUSAL_CUH
#define OPENGEMM_FLASH_ATTN_BF16_8192_8192_32_8_128_1_CAUSAL_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   queries = 8192
//   keys = 8192
//   batch = 1
//   q_batch_stride = 33554432
//   q_query_stride = 4096
//   q_head_stride = 128
//   k_batch_stride = 8388608
//   k_key_stride = 1024
//   k_kv_head_stride = 128
//   v_batch_stride = 8388608
//   v_key_stride = 1024
//   v_kv_head_stride = 128
//   out_batch_stride = 33554432
//   out_query_stride = 4096
//   out_head_stride = 128
//   softmax_scale = 0.08838834764831843
int flash_attn_bf16_8192_8192_32_8_128_1_causal(const void* q, const void* k, const void* v, void* out,
                                                struct CUstream_st* stream);

// The same kernel, given those values at run time.
int flash_attn_bf16_8192_8192_32_8_128_1_causal_general(const void* q, const void* k, const void* v, void* out,
                                                        int64_t queries, int64_t keys, int64_t batch,
                                                        int64_t q_batch_stride, int64_t q_query_stride,
                                                        int64_t q_head_stride, int64_t k_batch_stride,
                                                        int64_t k_key_stride, int64_t k_kv_head_stride,
                                                        int64_t v_batch_stride, int64_t v_key_stride,
                                                        int64_t v_kv_head_stride, int64_t out_batch_stride,
                                                        int64_t out_query_stride, int64_t out_head_stride,
                                                        float softmax_scale, struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

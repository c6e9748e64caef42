// flash_attn of f16 values, for sm_80.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_80,code=sm_80 -shared -Xcompiler -fPIC flash_attn_f16_8_8_1_1_32_1.cu -o libflash_attn_f16_8_8_1_1_32_1.so
//
// opengemm: version=1 op=flash_attn entry=flash_attn_f16_8_8_1_1_32_1 pair=0x7402899e checksum=01f091a3
// problem: arch=sm_80 dtype=f16 queries=16 heads=1 kv_heads=1 head_dim=32 out=f16 vector=8
// call: queries=8 keys=8 batch=1 q_batch_stride=256 q_query_stride=32 q_head_stride=32 k_batch_stride=256 k_key_stride=32 k_kv_head_stride=32 v_batch_stride=256 v_key_stride=32 v_kv_head_stride=32 out_batch_stride=256 out_query_stride=32 out_head_stride=32 softmax_scale=0.17677669529663687
// config: held_rows=128 key_step=16 stages=2 strip_rows=32
//
// softmax(softmax_scale * q @ k.T) @ v for each head. Query head h uses key and value head h // (heads / kv_heads). A
// query that sees no key gives 0, and a log-sum-exp of minus infinity.
//
// q    [batch, queries, heads = 1, head_dim = 32] f16
// k    [batch, keys, kv_heads = 1, head_dim = 32] f16
// v    [batch, keys, kv_heads = 1, head_dim = 32] f16
// out  [batch, queries, heads = 1, head_dim = 32] f16; written
//
// Strides count elements. Where a size other than keys is 0, nothing is written.
// Pointers, and the starts of rows, are aligned to 16 bytes.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0x7402899e  // the .cu checks that this is its own header

#ifndef OPENGEMM_FLASH_ATTN_F16_8_8_1_1_32_1_CUH
#define OPENGEMM_FLASH_ATTN_F16_8_8_1_1_32_1_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   queries = 8
//   keys = 8
//   batch = 1
//   q_batch_stride = 256
//   q_query_stride = 32
//   q_head_stride = 32
//   k_batch_stride = 256
//   k_key_stride = 32
//   k_kv_head_stride = 32
//   v_batch_stride = 256
//   v_key_stride = 32
//   v_kv_head_stride = 32
//   out_batch_stride = 256
//   out_query_stride = 32
//   out_head_stride = 32
//   softmax_scale = 0.17677669529663687
int flash_attn_f16_8_8_1_1_32_1(const void* q, const void* k, const void* v, void* out, struct CUstream_st* stream);

// The same kernel, given those values at run time.
int flash_attn_f16_8_8_1_1_32_1_general(const void* q, const void* k, const void* v, void* out, int64_t queries,
                                        int64_t keys, int64_t batch, int64_t q_batch_stride, int64_t q_query_stride,
                                        int64_t q_head_stride, int64_t k_batch_stride, int64_t k_key_stride,
                                        int64_t k_kv_head_stride, int64_t v_batch_stride, int64_t v_key_stride,
                                        int64_t v_kv_head_stride, int64_t out_batch_stride, int64_t out_query_stride,
                                        int64_t out_head_stride, float softmax_scale, struct CUstream_st* stream);

#ifdef __cplusplus
}
#endif

#endif

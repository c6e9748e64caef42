// flash_attn of bf16 values, for sm_90a.
// Build: nvcc -O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC attention.cu -o libattention.so
//
// opengemm: version=1 op=flash_attn entry=flash_attn_bf16_70_70_2_2_32_1_score_mod_mask_mod pair=0xd640c406 checksum=17cca98c
// problem: arch=sm_90a dtype=bf16 queries=256 heads=2 kv_heads=2 head_dim=32 mods=x3237a7f187cbdec1 out=bf16 vector=8
// call: queries=70 keys=70 batch=1 slopes_axis0=2 documents_axis0=70 q_batch_stride=4480 q_query_stride=64 q_head_stride=32 k_batch_stride=4480 k_key_stride=64 k_kv_head_stride=32 v_batch_stride=4480 v_key_stride=64 v_kv_head_stride=32 slopes_axis0_stride=1 documents_axis0_stride=1 out_batch_stride=4480 out_query_stride=64 out_head_stride=32 softmax_scale=0.17677669529663687
// config: held_rows=128 key_step=128 stages=4 held_stages=2
//
// softmax(softmax_scale * q @ k.T) @ v for each head. Query head h uses key and value head h // (heads / kv_heads). A
// query that sees no key gives 0, and a log-sum-exp of minus infinity.
//
// q          [batch, queries, heads = 2, head_dim = 32] bf16
// k          [batch, keys, kv_heads = 2, head_dim = 32] bf16
// v          [batch, keys, kv_heads = 2, value_dim = 32] bf16
// slopes     [slopes_axis0] f32
// documents  [documents_axis0] s64
// out        [batch, queries, heads = 2, value_dim = 32] bf16; written
//
// Strides count elements. Where a size other than keys is 0, nothing is written.
// Pointers, and the starts of rows, are aligned to 16 bytes.
//
// Pointers are device pointers. A call only enqueues work on `stream`, for the current device, and may be captured
// in a CUDA graph. It returns a cudaError_t: 0 on success, and an error on a GPU that the kernel is not for, or for
// which it was not built.

#undef OPENGEMM_PAIR
#define OPENGEMM_PAIR 0xd640c406  // the .cu checks that this is its own header

#ifndef OPENGEMM_FLASH_ATTN_BF16_70_70_2_2_32_1_SCORE_MOD_MASK_MOD_CUH
#define OPENGEMM_FLASH_ATTN_BF16_70_70_2_2_32_1_SCORE_MOD_MASK_MOD_CUH

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;  // a cudaStream_t points to one; declaring it here spares C callers the CUDA headers

// For exactly these values:
//   queries = 70
//   keys = 70
//   batch = 1
//   slopes_axis0 = 2
//   documents_axis0 = 70
//   q_batch_stride = 4480
//   q_query_stride = 64
//   q_head_stride = 32
//   k_batch_stride = 4480
//   k_key_stride = 64
//   k_kv_head_stride = 32
//   v_batch_stride = 4480
//   v_key_stride = 64
//   v_kv_head_stride = 32
//   slopes_axis0_stride = 1
//   documents_axis0_stride = 1
//   out_batch_stride = 4480
//   out_query_stride = 64
//   out_head_stride = 32
//   softmax_scale = 0.17677669529663687
// It takes its workspace from cudaMallocAsync.
int flash_attn_bf16_70_70_2_2_32_1_score_mod_mask_mod(const void* q, const void* k, const void* v, const void* slopes,
                                                      const void* documents, void* out, struct CUstream_st* stream);

// The same kernel, given those values at run time.
// `workspace` is 256-byte aligned, has the size that the second function gives, and serves one call at a time.
int flash_attn_bf16_70_70_2_2_32_1_score_mod_mask_mod_general(const void* q, const void* k, const void* v,
    const void* slopes, const void* documents, void* out, int64_t queries, int64_t keys, int64_t batch,
    int64_t slopes_axis0, int64_t documents_axis0, int64_t q_batch_stride, int64_t q_query_stride,
    int64_t q_head_stride, int64_t k_batch_stride, int64_t k_key_stride, int64_t k_kv_head_stride,
    int64_t v_batch_stride, int64_t v_key_stride, int64_t v_kv_head_stride, int64_t slopes_axis0_stride,
    int64_t documents_axis0_stride, int64_t out_batch_stride, int64_t out_query_stride, int64_t out_head_stride,
    float softmax_scale, void* workspace, struct CUstream_st* stream);
size_t flash_attn_bf16_70_70_2_2_32_1_score_mod_mask_mod_general_workspace_bytes(int64_t queries, int64_t keys,
    int64_t batch, int64_t slopes_axis0, int64_t documents_axis0);

#ifdef __cplusplus
}
#endif

#endif

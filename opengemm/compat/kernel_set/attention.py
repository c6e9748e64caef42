"""`ks.attention`."""

from typing import Any

import torch

import opengemm as og
from opengemm.compat.kernel_set.calling import HALVES, Invocation


def reshape_and_cache(
    k_cache: Any,
    v_cache: Any,
    key: Any,
    value: Any,
    slot_mapping: Any,
    num_tokens: int,
    num_kv_heads: int,
    head_dim: int,
    block_size: int,
    dtype: Any = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    call = Invocation(
        "reshape_and_cache", k_cache=k_cache, v_cache=v_cache, key=key, value=value, slot_mapping=slot_mapping
    )
    call.require_sizes(1, num_tokens=num_tokens, num_kv_heads=num_kv_heads, head_dim=head_dim, block_size=block_size)
    kind = call.float_type(dtype, ["key", "value", "k_cache"])
    blocks = call.rows_in(["k_cache", "v_cache"], num_kv_heads * block_size * head_dim, kind)
    keys, values = call.views("k_cache v_cache", kind, blocks, num_kv_heads, block_size, head_dim)
    new_keys, new_values = call.views("key value", kind, num_tokens, num_kv_heads, head_dim)
    with call.running_on(stream):
        og.reshape_and_cache_(keys, values, new_keys, new_values, call.view("slot_mapping", torch.int32, (num_tokens,)))
    return k_cache, v_cache


def flash_attn(
    out: Any,
    q: Any,
    k: Any,
    v: Any,
    batch: int,
    seqlen_q: int,
    seqlen_k: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    softmax_lse: Any = None,
    softmax_scale: float = 0.0,
    causal: bool = False,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    call = Invocation("flash_attn", ["softmax_lse"], out=out, q=q, k=k, v=v, softmax_lse=softmax_lse)
    call.require_sizes(1, batch=batch, seqlen_q=seqlen_q, seqlen_k=seqlen_k)
    kind = _checked_type(call, dtype, num_heads, num_kv_heads, head_dim)
    queries, result = call.views("q out", kind, batch, seqlen_q, num_heads, head_dim)
    keys, values = call.views("k v", kind, batch, seqlen_k, num_kv_heads, head_dim)
    lse = _dense_lse(call, batch, num_heads, seqlen_q)
    with call.running_on(stream):
        scale = _scale(softmax_scale)
        og.flash_attn(queries, keys, values, bool(causal), scale, finite_lse=True, out=result, lse=lse)
    return out


def flash_attn_varlen(
    out: Any,
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    batch: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    softmax_lse: Any = None,
    softmax_scale: float = 0.0,
    causal: bool = False,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    bounds = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    call = Invocation("flash_attn_varlen", ["softmax_lse"], out=out, q=q, k=k, v=v, **bounds, softmax_lse=softmax_lse)
    call.require_sizes(1, batch=batch, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k)
    kind = _checked_type(call, dtype, num_heads, num_kv_heads, head_dim)
    query_bounds, key_bounds = call.views("cu_seqlens_q cu_seqlens_k", torch.int32, batch + 1)
    with call.running_on(stream):
        total_q, total_k = _total(q, num_heads * head_dim, query_bounds), _total(k, num_kv_heads * head_dim, key_bounds)
        queries, result = call.views("q out", kind, total_q, num_heads, head_dim)
        keys, values = call.views("k v", kind, total_k, num_kv_heads, head_dim)
        lse = call.view("softmax_lse", torch.float32, (num_heads, total_q))
        arguments = queries, keys, values, query_bounds, key_bounds, bool(causal), _scale(softmax_scale)
        og.flash_attn_varlen(*arguments, finite_lse=True, out=result, lse=lse)
    return out


def flash_attn_backward(
    grad_q: Any,
    grad_k: Any,
    grad_v: Any,
    grad_out: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    softmax_lse: Any,
    batch: int,
    seqlen_q: int,
    seqlen_k: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    softmax_scale: float = 0.0,
    causal: bool = False,
    dtype: Any = None,
    stream: Any = None,
) -> tuple[Any, Any, Any]:
    grads = {"grad_q": grad_q, "grad_k": grad_k, "grad_v": grad_v, "grad_out": grad_out}
    call = Invocation("flash_attn_backward", **grads, q=q, k=k, v=v, out=out, softmax_lse=softmax_lse)
    call.require_sizes(1, batch=batch, seqlen_q=seqlen_q, seqlen_k=seqlen_k)
    kind = _checked_type(call, dtype, num_heads, num_kv_heads, head_dim)
    queries, result, upstream, dq = call.views("q out grad_out grad_q", kind, batch, seqlen_q, num_heads, head_dim)
    keys, values, dk, dv = call.views("k v grad_k grad_v", kind, batch, seqlen_k, num_kv_heads, head_dim)
    inputs = upstream, queries, keys, values, result, _dense_lse(call, batch, num_heads, seqlen_q)
    with call.running_on(stream):
        og.flash_attn_backward(*inputs, bool(causal), _scale(softmax_scale), grad_q=dq, grad_k=dk, grad_v=dv)
    return grad_q, grad_k, grad_v


def paged_attn_decode(
    out: Any,
    q: Any,
    k_cache: Any,
    v_cache: Any,
    block_tables: Any,
    seq_lens: Any,
    num_seqs: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    block_size: int,
    max_blocks_per_seq: int,
    softmax_scale: float = 0.0,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    paging = {"block_tables": block_tables, "seq_lens": seq_lens}
    call = Invocation("paged_attn_decode", out=out, q=q, k_cache=k_cache, v_cache=v_cache, **paging)
    tables, lengths = _paging(call, num_seqs, block_size, max_blocks_per_seq)
    kind = _checked_type(call, dtype, num_heads, num_kv_heads, head_dim)
    blocks = call.rows_in(["k_cache", "v_cache"], num_kv_heads * block_size * head_dim, kind)
    keys, values = call.views("k_cache v_cache", kind, blocks, num_kv_heads, block_size, head_dim)
    queries, result = call.views("q out", kind, num_seqs, num_heads, head_dim)
    with call.running_on(stream):
        og.paged_attn_decode(queries, keys, values, tables, lengths, _scale(softmax_scale), out=result)
    return out


def mla_decode(
    out: Any,
    q_nope: Any,
    q_pe: Any,
    kv_cache: Any,
    block_tables: Any,
    seq_lens: Any,
    num_seqs: int,
    num_heads: int,
    kv_lora_rank: int,
    rope_dim: int,
    block_size: int,
    max_blocks_per_seq: int,
    softmax_scale: float = 0.0,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    paging = {"block_tables": block_tables, "seq_lens": seq_lens}
    call = Invocation("mla_decode", out=out, q_nope=q_nope, q_pe=q_pe, kv_cache=kv_cache, **paging)
    tables, lengths = _paging(call, num_seqs, block_size, max_blocks_per_seq)
    call.require_sizes(1, num_heads=num_heads, kv_lora_rank=kv_lora_rank, rope_dim=rope_dim)
    kind, width = call.float_type(dtype, ["q_nope", "out"], HALVES), kv_lora_rank + rope_dim
    cache = call.view("kv_cache", kind, (call.rows_in(["kv_cache"], block_size * width, kind), block_size, width))
    latent, result = call.views("q_nope out", kind, num_seqs, num_heads, kv_lora_rank)
    rotary = call.view("q_pe", kind, (num_seqs, num_heads, rope_dim))
    with call.running_on(stream):
        og.mla_decode(latent, rotary, cache, tables, lengths, _scale(softmax_scale), out=result)
    return out


def _checked_type(call: Invocation, dtype: Any, heads: int, kv_heads: int, head_dim: int) -> torch.dtype:
    call.require_sizes(1, num_heads=heads, num_kv_heads=kv_heads, head_dim=head_dim)
    return call.float_type(dtype, ["q", "out"], HALVES)


def _scale(given: float) -> float | None:
    return None if given <= 0 else given


def _dense_lse(call: Invocation, batch: int, heads: int, queries: int) -> Any:
    """kernel-set has it as [heads, batch * queries]."""
    return call.view("softmax_lse", torch.float32, (batch, heads, queries), (queries, batch * queries, 1))


def _total(packed: Any, row_size: int, bounds: torch.Tensor) -> int:
    """The rows of a raw address have to be read from the device."""
    return packed.numel() // row_size if isinstance(packed, torch.Tensor) else max(int(bounds[-1]), 0)


def _paging(call: Invocation, seqs: int, block_size: int, pages: int) -> tuple[torch.Tensor, torch.Tensor]:
    call.require_sizes(1, num_seqs=seqs, block_size=block_size, max_blocks_per_seq=pages)
    return call.view("block_tables", torch.int32, (seqs, pages)), call.view("seq_lens", torch.int32, (seqs,))

"""`ks.rope`. Each function returns the turned q and k. k may be None."""

from collections.abc import Callable
from typing import Any

import torch

import opengemm as og
from opengemm.compat.kernel_set.calling import Invocation


def _turn(
    function: str,
    operator: Callable[..., object],
    sizes: tuple[int, ...],
    interleaved: bool,
    dtype: Any,
    stream: Any,
    **buffers: Any,
) -> tuple[Any, Any]:
    tokens, heads, kv_heads, head_dim = sizes
    call = Invocation(function, ["k", "k_out"], **buffers)
    call.require_sizes(1, num_tokens=tokens, num_q_heads=heads, head_dim=head_dim)
    call.require_sizes(int(call.has("k")), num_kv_heads=kv_heads)
    if call.has("k") != call.has("k_out") or head_dim % 2:
        raise call.error("give both k and k_out or neither, and an even head_dim")
    kind, positions, table_rows = call.float_type(dtype, ["q", "q_out", "cos"]), None, tokens
    if "positions" in buffers:
        positions = call.view("positions", torch.int32, (tokens,))
        table_rows = call.rows_in(["cos", "sin"], head_dim // 2, kind)
    q, q_out = call.views("q q_out", kind, tokens, heads, head_dim)
    k, k_out = call.views("k k_out", kind, tokens, kv_heads, head_dim)
    cos, sin = call.views("cos sin", kind, table_rows, head_dim // 2)
    with call.running_on(stream):
        operator(q, k, cos, sin, positions, interleaved=bool(interleaved), q_out=q_out, k_out=k_out)
    return buffers["q_out"], buffers["k_out"]


def rope(
    q_out: Any,
    k_out: Any,
    q: Any,
    k: Any,
    cos: Any,
    sin: Any,
    num_tokens: int,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    interleaved: bool = False,
    dtype: Any = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    how = (num_tokens, num_q_heads, num_kv_heads, head_dim), interleaved, dtype, stream
    return _turn("rope", og.rope, *how, q_out=q_out, k_out=k_out, q=q, k=k, cos=cos, sin=sin)


def rope_inplace(
    q: Any,
    k: Any,
    cos: Any,
    sin: Any,
    num_tokens: int,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    interleaved: bool = False,
    dtype: Any = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    how = (num_tokens, num_q_heads, num_kv_heads, head_dim), interleaved, dtype, stream
    return _turn("rope_inplace", og.rope, *how, q=q, k=k, q_out=q, k_out=k, cos=cos, sin=sin)


def rope_gather(
    q: Any,
    k: Any,
    cos_cache: Any,
    sin_cache: Any,
    positions: Any,
    num_tokens: int,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    interleaved: bool = False,
    dtype: Any = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    how = (num_tokens, num_q_heads, num_kv_heads, head_dim), interleaved, dtype, stream
    tables = {"cos": cos_cache, "sin": sin_cache, "positions": positions}
    return _turn("rope_gather", og.rope, *how, q=q, k=k, q_out=q, k_out=k, **tables)


def rope_backward(
    grad_q: Any,
    grad_k: Any,
    cos: Any,
    sin: Any,
    num_tokens: int,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    interleaved: bool = False,
    dtype: Any = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    how = (num_tokens, num_q_heads, num_kv_heads, head_dim), interleaved, dtype, stream
    grads = {"q": grad_q, "k": grad_k, "q_out": grad_q, "k_out": grad_k}
    return _turn("rope_backward", og.rope_backward, *how, **grads, cos=cos, sin=sin)

"""`ks.moe`."""

from typing import Any

import torch

import opengemm as og
from opengemm.compat.kernel_set.calling import Invocation, exact_format


def _gate_views(call: Invocation, tokens: int, experts: int, top_k: int, dtype: Any) -> tuple[Any, dict[str, Any]]:
    call.require_sizes(1, num_tokens=tokens, num_experts=experts, top_k=top_k)
    results = {
        "weights": call.view("out_weights", torch.float32, (tokens, top_k)),
        "indices": call.view("out_indices", torch.int32, (tokens, top_k)),
    }
    return call.view("logits", call.float_type(dtype, ["logits"]), (tokens, experts)), results


def gate_softmax_topk(
    out_weights: Any,
    out_indices: Any,
    logits: Any,
    num_tokens: int,
    num_experts: int,
    top_k: int,
    renormalize: bool = True,
    dtype: Any = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    call = Invocation("moe_gate_softmax_topk", out_weights=out_weights, out_indices=out_indices, logits=logits)
    x, results = _gate_views(call, num_tokens, num_experts, top_k, dtype)
    with call.running_on(stream):
        og.gate_softmax_topk(x, top_k, bool(renormalize), **results)
    return out_weights, out_indices


def gate_sigmoid_group_topk(
    out_weights: Any,
    out_indices: Any,
    logits: Any,
    num_tokens: int,
    num_experts: int,
    n_group: int,
    topk_group: int,
    top_k: int,
    correction_bias: Any = None,
    renormalize: bool = True,
    routed_scaling_factor: float = 1.0,
    dtype: Any = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    buffers = {"out_weights": out_weights, "out_indices": out_indices, "logits": logits}
    call = Invocation("moe_gate_sigmoid_group_topk", ["correction_bias"], **buffers, correction_bias=correction_bias)
    x, results = _gate_views(call, num_tokens, num_experts, top_k, dtype)
    bias = call.view("correction_bias", x.dtype, (num_experts,))
    with call.running_on(stream):
        og.gate_sigmoid_group_topk(
            x, n_group, topk_group, top_k, bias, bool(renormalize), routed_scaling_factor, **results
        )
    return out_weights, out_indices


def compute_permutation(
    sorted_token_ids: Any,
    expert_offsets: Any,
    topk_indices: Any,
    num_tokens: int,
    num_experts: int,
    top_k: int,
    stream: Any = None,
) -> tuple[Any, Any]:
    results = {"sorted_token_ids": sorted_token_ids, "expert_offsets": expert_offsets}
    call = Invocation("moe_compute_permutation", (), **results, topk_indices=topk_indices)
    call.require_sizes(1, num_tokens=num_tokens, num_experts=num_experts, top_k=top_k)
    indices = call.view("topk_indices", torch.int32, (num_tokens, top_k))
    ids = call.view("sorted_token_ids", torch.int32, (num_tokens * top_k,))
    offsets = call.view("expert_offsets", torch.int32, (num_experts + 1,))
    with call.running_on(stream):
        og.compute_permutation(indices, num_experts, sorted_ids=ids, offsets=offsets)
    return sorted_token_ids, expert_offsets


def _routed_views(call: Invocation, name: str, tokens: int, top_k: int, hidden: int, dtype: Any) -> tuple[Any, ...]:
    """The rows by token, those by pair, and the pairs' ids."""
    call.require_sizes(1, num_tokens=tokens, top_k=top_k, hidden=hidden)
    kind, pairs = call.float_type(dtype, [name, "permuted"]), tokens * top_k
    ids = call.view("sorted_token_ids", torch.int32, (pairs,))
    return call.view(name, kind, (tokens, hidden)), call.view("permuted", kind, (pairs, hidden)), ids


def permute(
    permuted: Any,
    input: Any,
    sorted_token_ids: Any,
    num_tokens: int,
    top_k: int,
    hidden: int,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    call = Invocation("moe_permute", permuted=permuted, input=input, sorted_token_ids=sorted_token_ids)
    by_token, by_pair, ids = _routed_views(call, "input", num_tokens, top_k, hidden, dtype)
    with call.running_on(stream):
        og.permute(by_token, ids, top_k, skip_invalid=True, out=by_pair)
    return permuted


def unpermute(
    out: Any,
    permuted: Any,
    sorted_token_ids: Any,
    routing_weights: Any,
    num_tokens: int,
    top_k: int,
    hidden: int,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    routing = {"sorted_token_ids": sorted_token_ids, "routing_weights": routing_weights}
    call = Invocation("moe_unpermute", (), out=out, permuted=permuted, **routing)
    by_token, by_pair, ids = _routed_views(call, "out", num_tokens, top_k, hidden, dtype)
    with call.running_on(stream):
        weights = call.view("routing_weights", torch.float32, (num_tokens, top_k))
        og.unpermute(by_pair, ids, weights, skip_invalid=True, out=by_token)
    return out


def grouped_gemm(
    c: Any,
    a: Any,
    b: Any,
    expert_offsets: Any,
    num_experts: int,
    total_rows: int,
    n: int,
    k: int,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    """Rows expert_offsets[e] to expert_offsets[e + 1] - 1 of C are those of A times B[e], which is [K, N]."""
    may_be_null = ["c", "a"] if total_rows == 0 else []
    call = Invocation("moe_grouped_gemm", may_be_null, c=c, a=a, b=b, expert_offsets=expert_offsets)
    call.require_sizes(1, num_experts=num_experts, n=n, k=k)
    call.require_sizes(0, total_rows=total_rows)
    if total_rows:
        kind = call.float_type(dtype, "abc")
        x, y = call.view("a", kind, (total_rows, k)), call.view("b", kind, (num_experts, k, n)).mT
        offsets, out = (
            call.view("expert_offsets", torch.int32, (num_experts + 1,)),
            call.view("c", kind, (total_rows, n)),
        )
        with call.running_on(stream):
            og.grouped_gemm(x, y, offsets, out, exact_format(kind))
    return c

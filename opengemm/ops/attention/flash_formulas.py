"""What flash attention is checked against, and on."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from opengemm.ops.attention.common import bounded, peaked_queries, weights_of
from opengemm.ops.declared import Draw, Values
from opengemm.ops.declared.types import TYPES

# At once. A CPU spends most of its time on page faults if the temporaries are too large for malloc to reuse.
_SCORES_ON_GPU, _SCORES_ON_CPU = 2**26, 2**20
_MOST_ROWS = 256  # so that a causal mask skips most of what it hides
_Part = tuple[slice, slice, slice]  # of [batch, heads, rows]


def _by_head(x: Tensor, v: Values) -> Tensor:
    """As [batch, heads, rows, head_dim], with shared heads repeated."""
    return x.transpose(1, 2).repeat_interleave(v.heads // x.shape[2], 1)


def _shift(v: Values, queries: int, keys: int) -> int:
    return keys if not v.causal else keys - queries if v.align == "bottom_right" else 0


def seen_keys(v: Values, queries: int, keys: int, rows: slice, device: torch.device) -> Tensor:
    shift = _shift(v, queries, keys)
    return torch.arange(keys, device=device) <= torch.arange(queries, device=device)[rows, None] + shift


def _score_blocks(v: Values, q: Tensor, k: Tensor) -> Iterator[tuple[_Part, _Part, Tensor, Tensor]]:
    """A few queries at a time: which they are, the keys within their reach, the scaled scores, and what they see."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    rows_of_all_heads = max((_SCORES_ON_GPU if q.is_cuda else _SCORES_ON_CPU) // max(batch * keys, 1), 1)
    row_count = min(rows_of_all_heads, _MOST_ROWS)
    head_count = rows_of_all_heads // row_count
    for first_row in range(0, queries, row_count):
        rows = slice(first_row, first_row + row_count)
        reach = slice(max(rows.stop + _shift(v, queries, keys), 1))
        seen = seen_keys(v, queries, keys, rows, q.device)[:, reach]
        for first_head in range(0, heads, head_count):
            some_heads = slice(None), slice(first_head, first_head + head_count)
            asking, reached = (*some_heads, rows), (*some_heads, reach)
            yield asking, reached, v.softmax_scale * q[asking] @ k[reached].mT, seen


def _attended(v: Values, *qkv: Tensor) -> tuple[Tensor, Tensor]:
    q, k, values = (_by_head(each, v) for each in qkv)
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:3])
    for asking, reached, scores, seen in _score_blocks(v, q, k):
        weights, lse[asking] = weights_of(scores, seen)
        out[asking] = weights @ values[reached]
    return out.transpose(1, 2), lse


def _lowest(v: Values) -> float:
    return torch.finfo(torch.float32).min if v.finite_lse else -torch.inf


def dense(v: Values) -> tuple[Tensor, Tensor]:
    out, lse = _attended(v, v.q, v.k, v.v)
    return out, lse.clamp(min=_lowest(v))


def packed(v: Values) -> tuple[Tensor, Tensor]:
    out, lse = torch.zeros_like(v.q), v.q.new_full((v.heads, v.queries), -torch.inf)
    spans = (itertools.starmap(slice, itertools.pairwise(each.tolist())) for each in (v.cu_seqlens_q, v.cu_seqlens_k))
    for queries, keys in zip(*spans, strict=True):
        out[None, queries], lse[None, :, queries] = _attended(v, v.q[None, queries], v.k[None, keys], v.v[None, keys])
    return out, lse.clamp(min=_lowest(v))


def gradients(v: Values) -> tuple[Tensor, ...]:
    q, k, values, out, grad_out = (_by_head(each, v) for each in (v.q, v.k, v.v, v.out, v.grad_out))
    grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, values))
    for asking, reached, scores, seen in _score_blocks(v, q, k):
        weights, upstream = torch.where(seen, (scores - v.lse[asking][..., None]).exp(), 0), grad_out[asking]
        delta = (upstream * out[asking]).sum(3, keepdim=True)
        grad_scores = v.softmax_scale * weights * (upstream @ values[reached].mT - delta)
        grad_q[asking] = grad_scores @ k[reached]
        grad_k[reached] += grad_scores.mT @ q[asking]
        grad_v[reached] += weights.mT @ upstream
    return grad_q.transpose(1, 2), *(_summed_by_group(each, v) for each in (grad_k, grad_v))


def _summed_by_group(grad: Tensor, v: Values) -> Tensor:
    return grad.unflatten(1, (v.kv_heads, -1)).sum(2).transpose(1, 2)


def inputs(v: Values, draw: Draw) -> dict[str, Tensor]:
    batch = [v.batch] if hasattr(v, "batch") else []
    queries, keys = (*batch, v.queries, v.heads, v.head_dim), (*batch, v.keys, v.kv_heads, v.head_dim)
    return {"q": peaked_queries(draw, *queries), "k": draw.normal(*keys), "v": bounded(draw, *keys)}


def packed_inputs(v: Values, draw: Draw) -> dict[str, Tensor]:
    """Lengths vary around one value, so that the work is near what `flops` says."""
    sequences = max(v.bounds - 1, 1)
    steps = (draw.permutation(v.bounds).sort().values + draw.uniform(v.bounds) - 0.5) / sequences
    steps[0], steps[-1] = 0, 1
    return {**inputs(v, draw), "cu_seqlens_q": (steps * v.queries).round(), "cu_seqlens_k": (steps * v.keys).round()}


def backward_inputs(v: Values, draw: Draw) -> dict[str, Tensor]:
    tensors = {name: each.to(TYPES[v.dtype].dtype).double() for name, each in inputs(v, draw).items()}
    out, lse = _attended(v, *tensors.values())
    return {**tensors, "out": out, "lse": lse, "grad_out": bounded(draw, *out.shape)}

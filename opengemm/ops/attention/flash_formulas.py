"""What flash attention is checked against, and on."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opengemm.ops.attention.common import bounded, capped, peaked_queries, rival_sinks, rounding_error, weights_of
from opengemm.ops.attention.dropout import dropout_factors
from opengemm.ops.attention.mods import MASKED, MODDED, SLOPE
from opengemm.ops.declared import Draw, Values
from opengemm.ops.declared.types import TYPES

# At once. A CPU spends most of its time on page faults if the temporaries are too large for malloc to reuse.
_SCORES_ON_GPU, _SCORES_ON_CPU = 2**26, 2**20
_MOST_ROWS = 256  # so that a causal mask skips most of what it hides
_Part = tuple[slice, slice, slice]  # of [batch, heads, rows]
_BY_QUERY, _BY_KEY, _BY_HEAD = ("q", "out", "grad_out"), ("k", "v", "key_mask"), ("lse", "grad_lse")


class _Block(NamedTuple):
    """A few queries, and the keys within their reach."""

    asking: _Part
    reached: _Part
    scores: Tensor  # as the softmax takes them
    seen: Tensor
    slopes: Tensor | float  # of those, by the scaled dot products
    kept: Tensor | float  # what dropout multiplies the weights by


def _by_head(x: Tensor, v: Values) -> Tensor:
    """As [batch, heads, rows, head_dim], with shared heads repeated."""
    return x.transpose(1, 2).repeat_interleave(v.heads // x.shape[2], 1)


def _keys_and_values(v: Values) -> Iterator[Tensor]:
    for each in (v.k, v.v):
        yield _by_head(each if v.key_mask is None else each.where(v.key_mask[..., None, None], 0), v)


def _window(v: Values, queries: int, keys: int) -> tuple[int, int]:
    """Query i sees the keys from i + the first up to, and without, i + the second."""
    left, right = (queries + keys if side < 0 else min(side, queries + keys) for side in v.window_size or (-1, -1))
    shift = keys - queries if v.align == "bottom_right" else 0
    return shift - left, shift + 1 + (0 if v.causal else right)


def seen_keys(v: Values, queries: int, keys: int, rows: slice, device: torch.device) -> Tensor:
    first, end = _window(v, queries, keys)
    offsets = torch.arange(keys, device=device) - torch.arange(queries, device=device)[rows, None]
    seen = (first <= offsets) & (offsets < end)
    return seen if v.key_mask is None else seen & v.key_mask[:, None, None]


def _blocks(v: Values, q: Tensor, k: Tensor) -> Iterator[_Block]:
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    rows_of_all_heads = max((_SCORES_ON_GPU if q.is_cuda else _SCORES_ON_CPU) // max(batch * keys, 1), 1)
    row_count = min(rows_of_all_heads, _MOST_ROWS)
    head_count = rows_of_all_heads // row_count
    first, end = _window(v, queries, keys)
    for first_row in range(0, queries, row_count):
        rows = slice(first_row, first_row + row_count)
        reach = slice(max(first_row + first, 0), max(rows.stop + end, 0))
        seen = seen_keys(v, queries, keys, rows, q.device)[..., reach]
        for first_head in range(0, heads, head_count):
            some_heads = slice(None), slice(first_head, first_head + head_count)
            asking, reached = (*some_heads, rows), (*some_heads, reach)
            sequences = torch.arange(batch, device=q.device) + getattr(v, "sequence", 0)
            axes = zip((heads, queries, keys), (some_heads[1], rows, reach), strict=True)
            others = (torch.arange(size, device=q.device)[part] for size, part in axes)
            places = [x.view(-1, *[1] * (3 - axis)) for axis, x in enumerate((sequences, *others))]
            yield _Block(asking, reached, *_adjusted(v, v.softmax_scale * q[asking] @ k[reached].mT, seen, places))


def _adjusted(v: Values, scores: Tensor, seen: Tensor, places: list[Tensor]) -> tuple[Tensor, Tensor, Any, Any]:
    scores, mods = capped(v, scores), v.traced
    slopes = 1 if v.softcap is None else 1 - (scores / v.softcap) ** 2
    if mods and SLOPE in mods.results:
        slopes = slopes * mods.evaluated(SLOPE, scores, places, vars(v))
    for result in (MODDED, MASKED) if mods else ():
        if result in mods.results:
            scores = mods.evaluated(result, scores, places, vars(v))
            seen = seen & (scores != -torch.inf)
    return scores, seen, slopes, 1 if v.dropout_p is None else dropout_factors(v, places)


def dense(v: Values) -> tuple[Tensor, Tensor]:
    q, k, values = _by_head(v.q, v), *_keys_and_values(v)
    out, lse = q.new_empty(*q.shape[:3], v.value_dim), q.new_empty(q.shape[:3])
    for asking, reached, scores, seen, _, kept in _blocks(v, q, k):
        weights, lse[asking] = weights_of(scores, seen, None if v.sinks is None else v.sinks[asking[1], None])
        out[asking] = kept * weights @ values[reached]
    return out.transpose(1, 2), lse.clamp(min=torch.finfo(torch.float32).min) if v.finite_lse else lse


def gradients(v: Values) -> tuple[Tensor | None, ...]:
    q, out, grad_out, k, values = *(_by_head(each, v) for each in (v.q, v.out, v.grad_out)), *_keys_and_values(v)
    grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, values))
    delta = (grad_out * out).sum(3) - (0 if v.grad_lse is None else v.grad_lse)
    for asking, reached, scores, seen, slopes, kept in _blocks(v, q, k):
        weights, upstream = torch.where(seen, (scores - v.lse[asking][..., None]).exp(), 0), grad_out[asking]
        grad_weights = kept * upstream.matmul(values[reached].mT) - delta[asking][..., None]
        grad_scores = (v.softmax_scale * slopes * weights * grad_weights).where(weights != 0, 0)
        grad_q[asking] = grad_scores @ k[reached]
        grad_k[reached] += grad_scores.mT @ q[asking]
        grad_v[reached] += (kept * weights).mT @ upstream
    grad_sinks = None
    if v.sinks is not None:
        grad_sinks = -((v.sinks[:, None] - v.lse).exp() * delta).where(v.lse > -torch.inf, 0).sum((0, 2))
    return grad_q.transpose(1, 2), *(_summed_by_group(each, v) for each in (grad_k, grad_v)), grad_sinks


def _summed_by_group(grad: Tensor, v: Values) -> Tensor:
    return grad.unflatten(1, (v.kv_heads, -1)).sum(2).transpose(1, 2)


def _sequences(v: Values) -> Iterator[tuple[slice, slice, Values]]:
    """Each one's queries and keys, and it as a batch of one. The queries of no sequence are two more, with no keys."""
    of_queries, of_keys = v.cu_seqlens_q.tolist(), v.cu_seqlens_k.tolist()
    bounds = [0, *of_queries, len(v.q)], [of_keys[0], *of_keys, of_keys[-1]]
    spans = zip(*(itertools.starmap(slice, itertools.pairwise(each)) for each in bounds), strict=True)
    for number, (queries, keys) in enumerate(spans, -1):
        places = {_BY_QUERY: (None, queries), _BY_KEY: (None, keys), _BY_HEAD: (None, slice(None), queries)}
        tensors = {name: (getattr(v, name, None), place) for names, place in places.items() for name in names}
        parts = {name: tensor[place] for name, (tensor, place) in tensors.items() if tensor is not None}
        yield queries, keys, Values(**{**vars(v), **parts, "sequence": number})


def packed(v: Values) -> tuple[Tensor, Tensor]:
    out, lse = v.q.new_empty(v.queries, v.heads, v.value_dim), v.q.new_empty(v.heads, v.queries)
    for queries, _, sequence in _sequences(v):
        out[None, queries], lse[None, :, queries] = dense(sequence)
    return out, lse


def packed_gradients(v: Values) -> tuple[Tensor | None, ...]:
    grad_q, grad_k, grad_v, of_sinks = *map(torch.zeros_like, (v.q, v.k, v.v)), []
    for queries, keys, sequence in _sequences(v):
        grad_q[None, queries], grad_k[None, keys], grad_v[None, keys], grad_sinks = gradients(sequence)  # type: ignore[assignment]
        of_sinks += [] if grad_sinks is None else [grad_sinks]
    return grad_q, grad_k, grad_v, torch.stack(of_sinks).sum(0) if of_sinks else None


def growth_of_errors(v: Values) -> float:
    """How far a score_mod enlarges errors: by its slope, and since f32 holds a large score only coarsely."""
    slope, peak = 1.0, 0.0
    for each in [v] if hasattr(v, "batch") else (sequence for *_, sequence in _sequences(v)):
        for block in _blocks(each, _by_head(each.q, each), next(_keys_and_values(each))):
            if block.scores.numel():
                peaks = block.scores.where(block.seen, -torch.inf).amax(3)
                peak = max(peak, peaks.nan_to_num(0, 0, 0).abs().max().item())
                slopes = (block.slopes * torch.ones_like(block.scores)).where(block.seen, 0)
                slope = max(slope, slopes.nan_to_num(0, 0, 0).abs().max().item())
    return slope * (1 + 2**-21 * peak / rounding_error(v))


def inputs(v: Values, draw: Draw) -> dict[str, Tensor]:
    batch = [v.batch] if hasattr(v, "batch") else []
    queries, keys = (*batch, v.queries, v.heads, v.head_dim), (*batch, v.keys, v.kv_heads, v.head_dim)
    tensors = {"q": peaked_queries(draw, *queries), "k": draw.normal(*keys)}
    tensors["v"] = bounded(draw, *keys[:-1], v.value_dim)
    tensors |= getattr(v, "drawn_tables", {})
    if "dropout_seed" in v.types:
        tensors["dropout_seed"] = draw.integers(-(2**63), 2**63 - 1, 1)
    if "sinks" in v.types:
        tensors["sinks"] = rival_sinks(draw, v.heads)
    if "key_mask" in v.types:
        tensors["key_mask"] = _padding_and_holes(draw, getattr(v, "batch", 1), v.keys).view(keys[:-2])
    return tensors if batch else {**tensors, **_bounds(v, draw)}


def _padding_and_holes(draw: Draw, batch: int, keys: int) -> Tensor:
    """Up to a quarter is padding at each end, and the first sequence has small holes and a long one too."""
    places = (draw.permutation(keys).sort().values.float() + 0.5) / max(keys, 1)
    mask = (places > draw.uniform(batch, 1) / 4) & (places < 1 - draw.uniform(batch, 1) / 4)
    mask[:1] &= (draw.uniform(keys) < 0.8) & ((places < 0.3) | (places > 0.65))
    return mask


def _bounds(v: Values, draw: Draw) -> dict[str, Tensor]:
    """Lengths vary around one value, so that the work is near what `flops` says."""
    sequences = max(v.bounds - 1, 1)
    steps = (draw.permutation(v.bounds).sort().values + draw.uniform(v.bounds) - 0.5) / sequences
    steps[0], steps[-1] = 0, 1
    of_queries, of_keys = draw.paired_bounds(*((steps * rows).round().long() for rows in (v.queries, v.keys)))
    return {"cu_seqlens_q": of_queries, "cu_seqlens_k": of_keys}


def backward_inputs(v: Values, draw: Draw) -> dict[str, Tensor]:
    tensors = {
        name: each.to(TYPES[v.types[name]].dtype).double() if each.is_floating_point() else each
        for name, each in inputs(v, draw).items()
    }
    forward = Values(**{**vars(v), "sinks": None, "key_mask": None, "finite_lse": False, **tensors})
    out, lse = dense(forward) if hasattr(v, "batch") else packed(forward)
    upstream = {"grad_out": bounded(draw, *out.shape), "grad_lse": bounded(draw, *lse.shape)}
    return {**tensors, "out": out, "lse": lse, **upstream}

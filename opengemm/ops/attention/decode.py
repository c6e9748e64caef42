"""Attention of the newest tokens over a cache."""

import functools
import math

import torch
from torch import Tensor

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.attention.common import (
    NARROWER_VALUES,
    SCALE,
    SINKS,
    SOFTCAP,
    WINDOW,
    Attention,
    bounded,
    capped,
    check_heads,
    check_length,
    peaked_queries,
    rival_sinks,
    rounding_error,
    scale_for,
    weights_of,
)
from opengemm.ops.attention.decode_kernel import DecodeKernel
from opengemm.ops.declared import BUCKETED, INDICES, Draw, Input, Option, Output, Values, require

_TABLES = [Input("block_tables", "seqs pages", INDICES), Input("seq_lens", "seqs", INDICES)]
_TUNED_KEYS, _TUNED_LENGTH = 2**17, 4096  # of all sequences, and of one
_LARGEST_RANK, _LARGEST_ROPE_DIM = 1024, 128
_MOST_QUERIES = 64  # each 16 rows of a group read the cache again
_OPTIONS: dict[str, Option] = {"softmax_scale": SCALE, "window_size": WINDOW, "softcap": SOFTCAP}

_decoding = functools.partial(
    Attention,
    options={"softmax_scale": SCALE},
    run_time={
        "seqs": BUCKETED,
        "pages": lambda v: math.ceil(min(_TUNED_KEYS / max(v.seqs, 1), _TUNED_LENGTH) / v.block_size),
        "blocks": lambda v: v.seqs * v.pages,
    },
    may_be_zero=("pages", "blocks"),
    rival=None,
    atol=lambda v: {"out": rounding_error(v)},
    few_rows=1,
)


def _of_sequence(v: Values, q: Tensor, keys: Tensor, values: Tensor, length: Tensor, shown: Tensor) -> Tensor:
    """q is [queries, heads, width], and the others are [kv_heads, room, width], of whose rows some are `shown`."""
    places = torch.arange(len(shown), device=q.device)
    distances = length - torch.arange(len(q), 0, -1, device=q.device)[:, None] - places
    seen = shown & (distances >= 0) & (distances <= _reach(v, len(shown)))
    k, x = (each.where(seen.any(0)[:, None], 0) for each in (keys, values))
    scores = capped(v, v.softmax_scale * q.transpose(0, 1).reshape(len(k), -1, q.shape[2]) @ k.mT)
    sinks = v.sinks[:, None] if "sinks" in v.types else None
    weights, _ = weights_of(scores.view(v.heads, *seen.shape), seen, sinks)
    out = (weights.view(scores.shape) @ x).view(v.heads, len(q), -1).transpose(0, 1)
    return out.masked_fill(length > len(shown), torch.nan)


def _reach(v: Values, room: int) -> int:
    """How many keys before its own a query sees."""
    left, _ = getattr(v, "window_size", None) or (-1, 0)
    return room if left < 0 else min(left, room)


def _paged_queries(v: Values) -> int:
    """Of a sequence. A q with no such axis has one."""
    return int(v.queries or 1)


def _attended(v: Values, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The caches are [blocks, kv_heads, block_size, width]."""
    queries = _paged_queries(v)
    out = q.new_empty(v.seqs, queries, v.heads, values.shape[3])
    for seq, table in enumerate(v.block_tables):
        pages = table.clamp(0, v.blocks - 1)
        distances = v.seq_lens[seq] - 1 - torch.arange(v.pages * v.block_size, device=q.device)
        in_use = (distances >= 0) & (distances < _reach(v, len(distances)) + queries)
        shown, past_end = (each.repeat_interleave(v.block_size) & in_use for each in (pages == table, pages < table))
        k, x = (each[pages].transpose(0, 1).flatten(1, 2) for each in (keys, values))
        attended = _of_sequence(v, q[seq].reshape(queries, v.heads, -1), k, x, v.seq_lens[seq], shown)
        out[seq] = attended.masked_fill(past_end.any(), torch.nan)
    return out if v.queries else out[:, 0]


def _check_queries(v: Values) -> None:
    require(v.queries <= _MOST_QUERIES, f"decode takes up to 64 queries, got {v.queries}; use flash_attn for more")


def _tables(v: Values, draw: Draw) -> dict[str, Tensor]:
    """Every page is in use, the last in part, so that a benchmark reads what `bytes_moved` says."""
    return {
        "block_tables": draw.permutation(max(v.blocks, v.seqs * v.pages))[: v.seqs * v.pages] % max(v.blocks, 1),
        "seq_lens": v.pages * v.block_size - draw.integers(0, v.block_size, v.seqs),
    }


def paged_attn_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    softmax_scale: float | None = None,
    *,
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """Attention of each sequence's query over its first seq_lens[s] tokens. Token t is in row t % block_size of block
    block_tables[s, t // block_size]. Negative blocks are skipped, and no tokens give 0. A sequence gives NaN if it
    is longer than its table, or has a token in a block past the end of the cache.

    q is `[seqs, heads, head_dim]`, and the caches are `[blocks, kv_heads, block_size, head_dim]` with any strides but
    the last. Tables and lengths are read on the device. The scale is by default 1 / sqrt(head_dim). The query is
    the last token, and `window_size`, `softcap` and `sinks` are as in a causal `flash_attn`.

    q may be `[seqs, queries, heads, head_dim]`, with up to 64 queries, as for checking draft tokens. They are the last
    tokens, and each sees those up to itself. The result then has that axis too.
    """
    tensors = q, k_cache, v_cache, block_tables, seq_lens, sinks, out
    return run(PAGED_ATTN_DECODE, tensors, (softmax_scale, window_size, softcap), config)


def _check_paged(v: Values) -> None:
    check_heads(v)
    check_length("tokens in a row of block_tables", v.pages * v.block_size)
    _check_queries(v)


PAGED_ATTN_DECODE = _decoding(
    paged_attn_decode,
    tensors=[
        Input("q", "seqs ?queries heads head_dim"),
        Input("k_cache", "blocks kv_heads block_size head_dim"),
        Input("v_cache", "blocks kv_heads block_size value_dim"),
        *_TABLES,
        SINKS,
        Output("out", "seqs ?queries heads value_dim"),
    ],
    options=_OPTIONS,
    usually=NARROWER_VALUES,
    sizes={"seqs": 3, "pages": 13, "block_size": 16, "heads": 6, "kv_heads": 2, "head_dim": 64, "blocks": 39},
    derived={"softmax_scale": lambda v: scale_for(v, v.head_dim)},
    positive=("heads", "kv_heads", "block_size"),
    check=_check_paged,
    kernels=[DecodeKernel("attention/decode.cuh.j2", name="attention/decode")],
    multiplications=lambda v: (
        v.seqs * v.pages * v.block_size * _paged_queries(v) * v.heads * (v.head_dim + v.value_dim)
    ),
    formula=lambda v: _attended(v, v.q, v.k_cache, v.v_cache),
    samples=lambda v, draw: {
        **_tables(v, draw),
        "q": peaked_queries(draw, v.seqs, _paged_queries(v), v.heads, v.head_dim),
        "v_cache": bounded(draw, v.blocks, v.kv_heads, v.block_size, v.value_dim),
        "sinks": rival_sinks(draw, v.heads),
    },
)


def attn_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    softmax_scale: float | None = None,
    *,
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """Causal attention of each sequence's last few tokens over a plain cache, whose first seq_lens[s] rows are in use.
    Those include the queries' own keys. A sequence that is longer than the cache gives NaN.

    q is `[seqs, queries, heads, head_dim]`, with up to 64 queries. The caches are `[seqs, kv_heads, length, head_dim]`
    with any strides but the last. Lengths are read on the device, so a captured graph follows them. The options are as
    in `flash_attn`, and `key_mask` is `[seqs, length]`.
    """
    tensors = q, k_cache, v_cache, seq_lens, sinks, key_mask, out
    return run(ATTN_DECODE, tensors, (softmax_scale, window_size, softcap), config)


def _check_plain(v: Values) -> None:
    check_heads(v)
    check_length("rows of a cache", v.length)
    _check_queries(v)


def _over_plain_cache(v: Values) -> Tensor:
    shown = v.q.new_ones(v.seqs, v.length, dtype=torch.bool) if v.key_mask is None else v.key_mask
    sequences = zip(v.q, v.k_cache, v.v_cache, v.seq_lens, shown, strict=True)
    return torch.stack([_of_sequence(v, *each) for each in sequences])


ATTN_DECODE = _decoding(
    attn_decode,
    tensors=[
        Input("q", "seqs queries heads head_dim"),
        Input("k_cache", "seqs kv_heads length head_dim"),
        Input("v_cache", "seqs kv_heads length value_dim"),
        Input("seq_lens", "seqs", INDICES),
        SINKS,
        Input("key_mask", "seqs length", ("bool",), optional=True),
        Output("out", "seqs queries heads value_dim"),
    ],
    options=_OPTIONS,
    usually=NARROWER_VALUES,
    sizes={"seqs": 3, "length": 200, "queries": 1, "heads": 6, "kv_heads": 2, "head_dim": 64},
    run_time={"seqs": BUCKETED, "length": lambda v: math.ceil(min(_TUNED_KEYS / max(v.seqs, 1), _TUNED_LENGTH))},
    may_be_zero=("length",),
    derived={"softmax_scale": lambda v: scale_for(v, v.head_dim)},
    positive=("heads", "kv_heads"),
    check=_check_plain,
    kernels=[DecodeKernel("attention/decode.cuh.j2", name="attention/decode", paged=False)],
    multiplications=lambda v: v.seqs * v.length * v.queries * v.heads * (v.head_dim + v.value_dim),
    formula=_over_plain_cache,
    samples=lambda v, draw: {
        "q": peaked_queries(draw, v.seqs, v.queries, v.heads, v.head_dim),
        "v_cache": bounded(draw, v.seqs, v.kv_heads, v.length, v.value_dim),
        "seq_lens": (v.length - draw.integers(0, 16, v.seqs)).clamp(min=0),
        "sinks": rival_sinks(draw, v.heads),
        "key_mask": draw.uniform(v.seqs, v.length) < 0.9,
    },
)


def mla_decode(
    q_nope: Tensor,
    q_pe: Tensor,
    kv_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    softmax_scale: float | None = None,
    *,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """Multi-head latent attention over a paged cache that all heads share. An entry is a latent and then a rotary key.
    Its score is q_nope . latent + q_pe . key, and its value is the latent.

    q_nope is `[seqs, heads, rank]`, q_pe `[seqs, heads, rope_dim]` and the cache `[blocks, block_size, rank +
    rope_dim]`. Paging, and an axis of queries after `seqs`, are as in `paged_attn_decode`. The scale is by default
    1 / sqrt(rank + rope_dim).
    """
    return run(MLA_DECODE, (q_nope, q_pe, kv_cache, block_tables, seq_lens, out), (softmax_scale,), config)


def _check_latent(v: Values) -> None:
    for name, size, step, largest in (
        ("q_nope", v.rank, 32, _LARGEST_RANK),
        ("q_pe", v.rope_dim, 8, _LARGEST_ROPE_DIM),
    ):
        complaint = f"the last size of {name} must be a multiple of {step}, from {step} to {largest}; got {size}"
        require(size in range(step, largest + 1, step), complaint)
    check_length("tokens in a row of block_tables", v.pages * v.block_size)
    _check_queries(v)


MLA_DECODE = _decoding(
    mla_decode,
    tensors=[
        Input("q_nope", "seqs ?queries heads rank"),
        Input("q_pe", "seqs ?queries heads rope_dim"),
        Input("kv_cache", "blocks block_size width"),
        *_TABLES,
        Output("out", "seqs ?queries heads rank"),
    ],
    sizes={"seqs": 2, "pages": 3, "block_size": 64, "heads": 16, "rank": 512, "rope_dim": 64, "blocks": 6},
    derived={"width": lambda v: v.rank + v.rope_dim, "softmax_scale": lambda v: scale_for(v, v.rank + v.rope_dim)},
    vector_along=("rank", "rope_dim", "width"),
    positive=("heads", "block_size"),
    check=_check_latent,
    kernels=[DecodeKernel("attention/decode.cuh.j2", name="attention/decode", latent=True)],
    multiplications=lambda v: v.seqs * v.pages * v.block_size * _paged_queries(v) * v.heads * (v.width + v.rank),
    formula=lambda v: _attended(
        v, torch.cat([v.q_nope, v.q_pe], -1), v.kv_cache[:, None], v.kv_cache[:, None, :, : v.rank]
    ),
    samples=lambda v, draw: {
        **_tables(v, draw),
        "q_nope": 2 * peaked_queries(draw, v.seqs, _paged_queries(v), v.heads, v.rank),
        "q_pe": 2 * peaked_queries(draw, v.seqs, _paged_queries(v), v.heads, v.rope_dim),
        "kv_cache": bounded(draw, v.blocks, v.block_size, v.width),
    },
)

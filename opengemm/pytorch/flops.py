"""What `FlopCounterMode` counts for products and attention. As with torch's own, a causal mask saves nothing."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula

from opengemm.formats.table import resolve_format
from opengemm.ops.declared import Values
from opengemm.pytorch.library import argument_names


def _one_product(v: Values, scales: Tensor | None = None) -> int:
    entry = resolve_format(v.a.dtype, v.b.dtype, None if scales is None else scales.dtype, v.atype, v.btype)
    m, k = v.a.shape[-2], entry.a.values(v.a.shape[-1])
    if getattr(v, "gather", None) is not None:
        m, k = (len(v.gather), k) if v.b.ndim == 3 else (m, len(v.gather))
    return 2 * m * v.b.shape[-2] * k


def _products(v: Values, scales: Tensor | None = None) -> int:
    batch = v.b.shape[:-2] if v.a.shape[:-2] in ((), (1,)) else v.a.shape[:-2]
    return math.prod(batch) * _one_product(v, scales)


def _dense_attention(v: Values) -> int:
    """The scores."""
    return math.prod(v.q.shape[:-1]) * v.k.shape[-3]


def _packed_attention(v: Values) -> int:
    """Bounds that cannot be read are taken to be evenly spaced."""
    if v.q.is_meta or is_fake(v.q):
        return _dense_attention(v) // max(len(v.cu_seqlens_q) - 1, 1)
    queries, keys = (itertools.pairwise(bounds.tolist()) for bounds in (v.cu_seqlens_q, v.cu_seqlens_k))
    return v.q.shape[1] * sum((b - a) * (d - c) for (a, b), (c, d) in zip(queries, keys, strict=True))


def _per_score(q: Tensor, values: Tensor, backward: bool = False) -> int:
    return 2 * ((3 if backward else 1) * q.shape[-1] + (2 if backward else 1) * values.shape[-1])


def _cached_keys(v: Values, room: int) -> int:
    """Of all sequences. Lengths that cannot be read are taken to fill the `room` that each has."""
    if v.seq_lens.is_meta or is_fake(v.seq_lens):
        return len(v.seq_lens) * room
    return sum(v.seq_lens.tolist())


def _paged_keys(v: Values, block_size: int) -> int:
    return _cached_keys(v, v.block_tables.shape[1] * block_size)


def _projection(v: Values, *makes_gradient: bool) -> int:
    return 2 * v.hidden.numel() * v.weight.shape[0] * (1 + sum(makes_gradient))


_KERNELS: dict[str, Callable[[Values], int]] = {
    "gemm": lambda v: _products(v, v.sfa),
    "grouped_gemm": _one_product,
    "gemm_dynamic_k": _products,
    **dict.fromkeys(("moe_up", "moe_down"), lambda v: 2 * v.indices.numel() * v.b.shape[1] * v.x.shape[-1]),
    "flash_attn": lambda v: _dense_attention(v) * _per_score(v.q, v.v),
    "flash_attn_backward": lambda v: _dense_attention(v) * _per_score(v.q, v.v, backward=True),
    "flash_attn_varlen": lambda v: _packed_attention(v) * _per_score(v.q, v.v),
    "flash_attn_varlen_backward": lambda v: _packed_attention(v) * _per_score(v.q, v.v, backward=True),
    "attn_decode": lambda v: (
        _per_score(v.q, v.v_cache) * math.prod(v.q.shape[1:-1]) * _cached_keys(v, v.k_cache.shape[2])
    ),
    "paged_attn_decode": lambda v: (
        _per_score(v.q, v.v_cache) * math.prod(v.q.shape[1:-1]) * _paged_keys(v, v.k_cache.shape[2])
    ),
    "mla_decode": lambda v: (
        (4 * math.prod(v.q_nope.shape[1:]) + 2 * math.prod(v.q_pe.shape[1:])) * _paged_keys(v, v.kv_cache.shape[1])
    ),
}
_FORMULAS: dict[str, Callable[[Values], int]] = {
    **{name + in_place: formula for name, formula in _KERNELS.items() for in_place in ("", "_")},
    "fused_linear_cross_entropy": lambda v: _projection(v, v.for_hidden, v.for_weight),
    "fused_linear_cross_entropy_": lambda v: _projection(v, v.grad_hidden is not None, v.grad_weight is not None),
}


def register_flops() -> None:
    for name, formula in _FORMULAS.items():
        _register(getattr(torch.ops.opengemm, name), formula)


def count_like(name: str, plain: str) -> None:
    """For an operator that is a variant of one of ours."""
    for in_place in ("", "_"):
        _register(getattr(torch.ops.opengemm, name + in_place), _KERNELS[plain])


def _register(operator: Any, formula: Callable[[Values], int]) -> None:
    names = argument_names(operator.default)

    def count(*arguments: Any, out_val: object = None) -> int:
        return formula(Values(**dict(zip(names, arguments, strict=True))))

    register_flop_formula(operator, get_raw=True)(count)

"""Flash attention: forward and backward, on dense and on packed sequences."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.attention import flash_formulas as formulas
from opengemm.ops.attention import flash_peers
from opengemm.ops.attention.common import (
    NARROWER_VALUES,
    SCALE,
    SINKS,
    SOFTCAP,
    WINDOW,
    check_heads,
    check_length,
    rounding_error,
    scale_for,
)
from opengemm.ops.attention.flash_kernels import FlashKernel, flash_kernels
from opengemm.ops.attention.flash_sm100 import blackwell_flash
from opengemm.ops.attention.modded import FlashAttention
from opengemm.ops.declared import (
    BUCKETED,
    FLAG,
    INDICES,
    TYPE,
    Choice,
    Extra,
    Input,
    Option,
    Output,
    Real,
    Values,
    require,
)

_Q, _KV = "queries heads head_dim", "keys kv_heads head_dim"
_DENSE_Q, _DENSE_KV, _DENSE_LSE = f"*batch {_Q}", f"*batch {_KV}", "*batch heads queries"
_PACKED_LSE = "heads queries"
_BOUNDS = (
    Input("cu_seqlens_q", "bounds", INDICES, bounds_of="queries"),
    Input("cu_seqlens_k", "bounds", INDICES, bounds_of="keys"),
)
_SEED = Input("dropout_seed", "1", ("s64",), optional=True)
_HEADS = {"heads": 4, "kv_heads": 2, "head_dim": 64}
_OPTIONS: dict[str, Option] = {
    "causal": FLAG,
    "softmax_scale": SCALE,
    "align": Choice(("bottom_right", "top_left")),
    "window_size": WINDOW,
    "softcap": SOFTCAP,
    "dropout_p": Extra({"dropout_p": Real(0, 0.999, example=0.1)}, off=0),
    "portable": FLAG,
}
_FORWARD_OPTIONS: dict[str, Option] = {**_OPTIONS, "with_lse": FLAG, "finite_lse": FLAG, "out_dtype": TYPE}


def _check(v: Values) -> None:
    check_heads(v)
    check_length("queries", v.queries)
    check_length("keys", v.keys)
    if hasattr(v, "bounds"):
        require(v.bounds >= 1, "cu_seqlens_q is empty; it must hold the start of each sequence, and then the end")
        check_length("sequences", v.bounds - 1)
    require(v.dropout_p is None or "dropout_seed" in v.types, "dropout_p needs the dropout_seed tensor here")
    out = v.types.get("out", v.dtype)
    if out not in (v.dtype, "f32"):
        raise TypeError(f"out must be {v.dtype}, like q, or f32; got {out}")


def _scores(v: Values) -> float:
    """Packed sequences are taken to have one length, and a window not to meet their ends."""
    seen = v.keys / max(getattr(v, "bounds", 0) - 1, 1) / (1 + v.causal)
    left, right = v.window_size or (-1, -1)
    if left >= 0 and (v.causal or right >= 0):
        seen = min(seen, left + 1 + (0 if v.causal else right))
    return getattr(v, "batch", 1) * v.heads * v.queries * seen


def _weight_error(v: Values) -> float:
    return rounding_error(v) / (1 - (v.dropout_p or 0))


_flash = functools.partial(
    FlashAttention,
    sizes={"queries": 90, "keys": 140, **_HEADS, "batch": 1},
    run_time={"queries": BUCKETED, "keys": lambda v: v.queries, "batch": lambda v: 1},
    derived={"softmax_scale": lambda v: scale_for(v, v.head_dim)},
    usually=NARROWER_VALUES,
    positive=("heads", "kv_heads"),
    may_be_zero=("keys",),
    check=_check,
    few_rows=150,
)
_PACKED_SIZES: dict[str, Any] = {
    "sizes": {"queries": 150, "keys": 200, **_HEADS, "bounds": 4},
    "run_time": {"queries": BUCKETED, "keys": lambda v: v.queries, "bounds": lambda v: 5},
}


def _of_values(dims: str) -> str:
    return dims.replace("head_dim", "value_dim")


def _key_mask(keys: str) -> Input:
    return Input("key_mask", keys.removesuffix(" kv_heads head_dim"), ("bool",), optional=True)


def _kernels(backward: bool, varlen: bool) -> list[FlashKernel]:
    return [blackwell_flash(backward, varlen), *flash_kernels(backward, varlen)]


def _forward(function: Any, queries: str, keys: str, lse: str, *bounds: Input, **more: Any) -> FlashAttention:
    return _flash(
        function,
        tensors=[
            Input("q", queries),
            Input("k", keys),
            Input("v", _of_values(keys)),
            *bounds,
            SINKS,
            _key_mask(keys),
            _SEED,
            Output("out", _of_values(queries), ("f16", "bf16", "f32"), type_from="out_dtype"),
            Output("lse", lse, ("f32",), when="with_lse"),
        ],
        options=_FORWARD_OPTIONS,
        kernels=_kernels(backward=False, varlen=bool(bounds)),
        multiplications=lambda v: _scores(v) * (v.head_dim + v.value_dim),
        atol=lambda v: {"out": _weight_error(v), "lse": 1e-5},
        **more,
    )


def _seed_for(q: Any, dropout_p: float | None, given: Tensor | None) -> Tensor | None:
    """It is drawn on the device, so each replay of a graph has its own."""
    if not dropout_p or given is not None or not isinstance(q, Tensor):
        return given
    return torch.randint(2**63 - 1, (1,), device=q.device)


def _run(op: FlashAttention, tensors: Any, options: Any, score_mod: Any, mask_mod: Any, config: Knobs) -> Any:
    if score_mod is None and mask_mod is None:
        return run(op, tensors, options, config)
    way = FlashAttention.run_compiled if is_dynamo_compiling() else run_with_mods
    return way(op, tensors, options, score_mod, mask_mod, config)


def run_with_mods(op: FlashAttention, tensors: Any, options: Any, score_mod: Any, mask_mod: Any, config: Knobs) -> Any:
    if is_dynamo_compiling():  # it has given up on the caller, and must keep out of the mods' own tracer
        return torch.compiler.disable(run_with_mods)(op, tensors, options, score_mod, mask_mod, config)
    arguments = dict(zip((*op.tensor_names, *op.option_names), (*tensors, *options), strict=True))
    modded, given = op.for_arguments({**arguments, "score_mod": score_mod, "mask_mod": mask_mod})
    return run(modded, [given[name] for name in modded.tensor_names], (*options, modded.defaults["mods"]), config)  # type: ignore[attr-defined]


def flash_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    softmax_scale: float | None = None,
    *,
    align: str = "bottom_right",
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    dropout_p: float | None = None,
    dropout_seed: Tensor | None = None,
    portable: bool = False,
    with_lse: bool = False,
    finite_lse: bool = False,
    out_dtype: object = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    config: Knobs = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(softmax_scale * q @ k.T) @ v for each head. Query head h uses key and value head h // (heads / kv_heads).
    A query that sees no key gives 0, and a log-sum-exp of minus infinity.

    Args:
        q: `[batch, queries, heads, head_dim]`, with any strides but the last. So `x.transpose(1, 2)` needs no copy.
        k, v: `[batch, keys, kv_heads, head_dim]`. The values may be narrower, and the result is then too.
        causal: Query i sees the keys up to i + keys - queries; or, with `align="top_left"`, up to i.
        softmax_scale: By default 1 / sqrt(head_dim).
        window_size: `(left, right)`. A query sees only so many keys before and after the one that `causal` would end
            with. -1 leaves a side open.
        softcap: Each scaled score s becomes softcap * tanh(s / softcap).
        sinks: `[heads]`. One more score in each softmax of a head, which has no value. It counts in the log-sum-exp.
        key_mask: Bool `[batch, keys]`, true where a key may be seen. The other keys and values may hold NaN.
        score_mod, mask_mod: Torch functions, as FlexAttention takes them. See [mods](operators.md#mods).
        dropout_p: The chance that a weight is dropped. The others grow to make up for it.
        dropout_seed: Int64 `[1]`. By default it is drawn from torch's generator.
        portable: Use the mma.sync kernel on Hopper and Blackwell too.
        with_lse: Also return the natural log-sum-exp of the scaled scores, as f32 `[batch, heads, queries]`.
        finite_lse: Give the lowest finite f32 in place of minus infinity.
        out_dtype: q's type, or f32.
    """
    dropout_seed = _seed_for(q, dropout_p, dropout_seed)
    options = causal, softmax_scale, align, window_size, softcap, dropout_p, portable, with_lse, finite_lse, out_dtype
    return _run(FLASH_ATTN, (q, k, v, sinks, key_mask, dropout_seed, out, lse), options, score_mod, mask_mod, config)


FLASH_ATTN = _forward(
    flash_attn,
    _DENSE_Q,
    _DENSE_KV,
    _DENSE_LSE,
    formula=formulas.dense,
    rival=flash_peers.forward,
    samples=formulas.inputs,
)


def flash_attn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    causal: bool = False,
    softmax_scale: float | None = None,
    *,
    align: str = "bottom_right",
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    dropout_p: float | None = None,
    dropout_seed: Tensor | None = None,
    portable: bool = False,
    with_lse: bool = False,
    finite_lse: bool = False,
    out_dtype: object = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    config: Knobs = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention within each of several sequences that share one axis. Sequence s has the rows from cu_seqlens[s] up to
    cu_seqlens[s + 1]. A query of no sequence sees no key, and gives 0. If bounds fall or leave the rows, every result
    is NaN.

    The tensors are those of `flash_attn` without their batch. The bounds are read on the device.
    """
    dropout_seed = _seed_for(q, dropout_p, dropout_seed)
    options = causal, softmax_scale, align, window_size, softcap, dropout_p, portable, with_lse, finite_lse, out_dtype
    return _run(
        FLASH_ATTN_VARLEN,
        (q, k, v, cu_seqlens_q, cu_seqlens_k, sinks, key_mask, dropout_seed, out, lse),
        options,
        score_mod,
        mask_mod,
        config,
    )


FLASH_ATTN_VARLEN = _forward(
    flash_attn_varlen,
    _Q,
    _KV,
    _PACKED_LSE,
    *_BOUNDS,
    **_PACKED_SIZES,
    formula=formulas.packed,
    rival=None,
    samples=formulas.inputs,
)


def _gradient_errors(v: Values) -> dict[str, float]:
    """Each term is rounded once. Those with a query in them are largest, and a key collects from all its queries."""
    by_key = _weight_error(v) * math.sqrt(v.heads / v.kv_heads * max(v.queries / max(v.keys, 1), 1))
    of_sinks = 1e-5 * math.sqrt(getattr(v, "batch", 1) * v.queries)  # all in f32
    return {"grad_q": 2 * _weight_error(v), "grad_k": 4 * by_key, "grad_v": 3 * by_key, "grad_sinks": of_sinks}


def _backward(function: Any, queries: str, keys: str, lse: str, *bounds: Input, **more: Any) -> FlashAttention:
    return _flash(
        function,
        tensors=[
            Input("grad_out", _of_values(queries)),
            Input("q", queries),
            Input("k", keys),
            Input("v", _of_values(keys)),
            Input("out", _of_values(queries)),
            Input("lse", lse, ("f32",)),
            *bounds,
            SINKS,
            _key_mask(keys),
            _SEED,
            Input("grad_lse", lse, ("f32",), optional=True),
            Output("grad_q", queries),
            Output("grad_k", keys),
            Output("grad_v", _of_values(keys)),
            Output("grad_sinks", "heads", ("f32",), when="sinks"),
        ],
        options=_OPTIONS,
        kernels=_kernels(backward=True, varlen=bool(bounds)),
        multiplications=lambda v: _scores(v) * (3 * v.head_dim + 2 * v.value_dim),
        samples=formulas.backward_inputs,
        atol=_gradient_errors,
        **more,
    )


def flash_attn_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    causal: bool = False,
    softmax_scale: float | None = None,
    *,
    align: str = "bottom_right",
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    dropout_p: float | None = None,
    dropout_seed: Tensor | None = None,
    portable: bool = False,
    grad_lse: Tensor | None = None,
    grad_q: Tensor | None = None,
    grad_k: Tensor | None = None,
    grad_v: Tensor | None = None,
    grad_sinks: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, ...]:
    """The gradients of `flash_attn`'s q, k and v, from its `out` and `lse` and with the options that it had. With
    `sinks`, their gradient follows in f32. `grad_lse` is the gradient of the log-sum-exp, if the loss used that."""
    tensors = grad_out, q, k, v, out, lse, sinks, key_mask, dropout_seed, grad_lse, grad_q, grad_k, grad_v, grad_sinks
    return _run(
        FLASH_ATTN_BACKWARD,
        tensors,
        (causal, softmax_scale, align, window_size, softcap, dropout_p, portable),
        score_mod,
        mask_mod,
        config,
    )


FLASH_ATTN_BACKWARD = _backward(
    flash_attn_backward, _DENSE_Q, _DENSE_KV, _DENSE_LSE, formula=formulas.gradients, rival=flash_peers.backward
)


def flash_attn_varlen_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    causal: bool = False,
    softmax_scale: float | None = None,
    *,
    align: str = "bottom_right",
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    dropout_p: float | None = None,
    dropout_seed: Tensor | None = None,
    portable: bool = False,
    grad_lse: Tensor | None = None,
    grad_q: Tensor | None = None,
    grad_k: Tensor | None = None,
    grad_v: Tensor | None = None,
    grad_sinks: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, ...]:
    """The gradients of `flash_attn_varlen`, as `flash_attn_backward` gives them. Rows of no sequence get zeros."""
    inputs = grad_out, q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k, sinks, key_mask, dropout_seed, grad_lse
    options = causal, softmax_scale, align, window_size, softcap, dropout_p, portable
    return _run(
        FLASH_ATTN_VARLEN_BACKWARD, (*inputs, grad_q, grad_k, grad_v, grad_sinks), options, score_mod, mask_mod, config
    )


FLASH_ATTN_VARLEN_BACKWARD = _backward(
    flash_attn_varlen_backward,
    _Q,
    _KV,
    _PACKED_LSE,
    *_BOUNDS,
    **_PACKED_SIZES,
    formula=formulas.packed_gradients,
    rival=None,
)
BACKWARD_OF = {FLASH_ATTN: FLASH_ATTN_BACKWARD, FLASH_ATTN_VARLEN: FLASH_ATTN_VARLEN_BACKWARD}

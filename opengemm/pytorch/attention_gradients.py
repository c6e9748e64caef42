"""The gradients of flash attention."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opengemm.dispatch.routing import DISPATCHER, run, way_for
from opengemm.ops.attention import flash
from opengemm.ops.attention.modded import FlashAttention
from opengemm.ops.declared import Values
from opengemm.ops.f16_range import F16_PEAK, factor_for, largest_row
from opengemm.pytorch.autograd import Gradient


def gradient_of(forward: FlashAttention, backward: Callable[[], FlashAttention]) -> Gradient:
    """`backward` gives the operator that holds the same mods. It is asked once, by the first backward pass."""
    backward = functools.cache(backward)
    return Gradient(
        lambda v: _gradients(v, forward, backward()),
        " ".join(forward.tensor_names),
        needs="with_lse",
        unused_are_none=True,
        takes_strides=True,
    )


def _gradients(v: Values, forward: FlashAttention, backward: FlashAttention) -> dict[str, Tensor | str]:
    if not v.with_lse:  # only a direct call of `torch.ops` records a gradient without it
        with torch.autocast(v.q.device.type, enabled=False):
            v.lse, v.grad_lse = _called(forward, {**vars(v), "with_lse": True})[1], None
    grad_out = torch.zeros_like(v.out) if v.grad_out is None else v.grad_out
    grad_lse, factor = v.grad_lse, None
    if v.q.dtype == torch.float16:
        factor = _f16_factor(v, grad_out).view(1)  # with a dimension, it makes what it multiplies f32
        grad_out, grad_lse = grad_out / factor, None if grad_lse is None else grad_lse / factor
    known = {**vars(v), "out": v.out.to(v.q.dtype), "grad_out": _readable(grad_out.to(v.q.dtype))}
    known["grad_lse"] = None if grad_lse is None else grad_lse.contiguous()
    grads = _called(backward, known)
    grads = grads if factor is None else [factor * grad for grad in grads]
    refusals = {name: f"has no gradient for {name}, which a mod reads; detach it before the call" for name in v.shapes}
    return {**refusals, **dict(zip(("q", "k", "v", "sinks"), grads, strict=False))}


def _called(op: FlashAttention, known: Mapping[str, Any]) -> Any:
    tensors = [None if name in op.outputs else known[name] for name in op.tensor_names]
    return run(op, tensors, tuple(known[name] for name in op.option_names))


def _readable(grad: Tensor) -> Tensor:
    """A copy only if the kernel cannot read it where it lies. A model's gradient usually has its heads transposed."""
    *outer, last = grad.stride()
    has_rows = last == 1 and all(stride > 0 and stride * grad.itemsize % 16 == 0 for stride in outer)
    start = grad.data_ptr() if way_for([grad]) != DISPATCHER else grad.storage_offset() * grad.itemsize
    if has_rows and start % 16 == 0 and (grad.ndim <= 4 or grad.is_contiguous()):
        return grad
    return grad.clone(memory_format=torch.contiguous_format)


def _f16_factor(v: Values, grad_out: Tensor) -> Tensor:
    """The kernel rounds grad_out and the scores' gradient to f16, and all that it gives is linear in grad_out and
    grad_lse. This scales down as far as those two need, or else up as far as no result can overflow."""
    upstream, queries, keys, values = (largest_row(x, 2) for x in (grad_out, v.q, v.k, v.v))
    through_lse = 0 if v.grad_lse is None else largest_row(v.grad_lse)
    of_scores = max(v.softmax_scale or 1, 1) * (2 * upstream * values + through_lse) * _headroom(v)
    terms = v.q.shape[-3] * (v.q.shape[-2] // v.k.shape[-2])  # the queries that one key serves
    of_results = terms * upstream.maximum(of_scores * queries.maximum(keys))
    return factor_for(upstream.maximum(of_scores).maximum(of_results.clamp(max=F16_PEAK)))


def _headroom(v: Values) -> float:
    """Dropout enlarges the weights that it keeps, and the slope of a mod is unknown."""
    return (2**6 if hasattr(v, "mods") else 1) / (1 - (v.dropout_p or 0))


DENSE_GRADIENT = gradient_of(flash.FLASH_ATTN, lambda: flash.FLASH_ATTN_BACKWARD)
PACKED_GRADIENT = gradient_of(flash.FLASH_ATTN_VARLEN, lambda: flash.FLASH_ATTN_VARLEN_BACKWARD)

"""The gradients of flash attention."""

import functools

import torch
from torch import Tensor

from opengemm.dispatch.routing import DISPATCHER, run, way_for
from opengemm.ops.attention import flash
from opengemm.ops.declared import Values
from opengemm.ops.f16_range import F16_PEAK, factor_for, largest_row
from opengemm.pytorch.autograd import Gradient


def _gradients(v: Values, is_packed: bool) -> dict[str, Tensor]:
    backward = flash.FLASH_ATTN_VARLEN_BACKWARD if is_packed else flash.FLASH_ATTN_BACKWARD
    options = tuple(getattr(v, name) for name in backward.option_names)
    bounds = (v.cu_seqlens_q, v.cu_seqlens_k) if is_packed else ()
    grad_out = torch.zeros_like(v.out) if v.grad_out is None else v.grad_out
    grad_lse, factor = v.grad_lse, None
    if v.q.dtype == torch.float16:
        factor = _f16_factor(v, grad_out).view(1)  # with a dimension, it makes what it multiplies f32
        grad_out, grad_lse = grad_out / factor, None if grad_lse is None else grad_lse / factor
    saved = v.q, v.k, v.v, v.out.to(v.q.dtype), v.lse, *bounds, v.sinks, v.key_mask
    tensors = _readable(grad_out.to(v.q.dtype)), *saved, None if grad_lse is None else grad_lse.contiguous()
    grads = run(backward, (*tensors, None, None, None, None), options)
    grads = grads if factor is None else [factor * grad for grad in grads]
    return dict(zip(("q", "k", "v", "sinks"), grads, strict=False))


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
    of_scores = max(v.softmax_scale or 1, 1) * (2 * upstream * values + through_lse)
    terms = v.q.shape[-3] * (v.q.shape[-2] // v.k.shape[-2])  # the queries that one key serves
    of_results = terms * upstream.maximum(of_scores * queries.maximum(keys))
    return factor_for(upstream.maximum(of_scores).maximum(of_results.clamp(max=F16_PEAK)))


_SAVED = "q k v out lse sinks key_mask"
_gradient = functools.partial(Gradient, needs="with_lse", unused_are_none=True, takes_strides=True)
DENSE_GRADIENT = _gradient(lambda v: _gradients(v, False), _SAVED)
PACKED_GRADIENT = _gradient(lambda v: _gradients(v, True), f"{_SAVED} cu_seqlens_q cu_seqlens_k")

"""The gradients of flash attention."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opengemm.dispatch.routing import DISPATCHER, run, way_for
from opengemm.ops.attention import flash
from opengemm.ops.declared import Values
from opengemm.ops.f16_range import F16_PEAK, factor_for, largest_row
from opengemm.pytorch.autograd import Gradient, differentiate
from opengemm.pytorch.library import define


def _gradients(v: Values, is_packed: bool) -> dict[str, Tensor]:
    bounds = (v.cu_seqlens_q, v.cu_seqlens_k) if is_packed else ()
    options = v.causal, v.softmax_scale, v.align, v.portable

    def attend(values: Tensor) -> tuple[Tensor, Tensor]:
        forward = flash.FLASH_ATTN_VARLEN if is_packed else flash.FLASH_ATTN
        with torch.autocast(v.q.device.type, enabled=False):
            return run(forward, (v.q, v.k, values, *bounds, None, None), (*options, True, False, None))  # a plain lse

    out, lse = (v.out, v.lse) if v.with_lse and not v.finite_lse else attend(v.v)

    def backward(grad_out: Tensor) -> Sequence[Tensor]:
        if v.q.dtype != torch.float16:
            return by_kernel(grad_out)
        factor = _f16_factor(v, grad_out).view(1)  # with a dimension, it makes what it multiplies f32
        return [factor * grad for grad in by_kernel(grad_out / factor)]

    def by_kernel(grad_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tensors = _readable(grad_out.to(v.q.dtype)), v.q, v.k, v.v, out.to(v.q.dtype), lse
        if is_packed:
            return _PACKED_BACKWARD(*tensors, *bounds, *options)
        return flash.flash_attn_backward(*tensors, v.causal, v.softmax_scale, align=v.align, portable=v.portable)

    grad_q, grad_k, grad_v = backward(torch.zeros_like(out) if v.grad_out is None else v.grad_out)
    if v.with_lse and v.grad_lse is not None:
        # By the scores, the log-sum-exp has the attention weights P for its gradient. So q gets P @ k, which is a
        # forward pass, and k gets P.T @ q, which is what a backward pass gives the values.
        factors = _softmax_scale(v) * v.grad_lse.mT[..., None]
        grad_q, grad_k = grad_q + factors * attend(v.k)[0], grad_k + backward(factors * v.q)[2]
    return {"q": grad_q, "k": grad_k, "v": grad_v}


def _readable(grad: Tensor) -> Tensor:
    """A copy only if the kernel cannot read it where it lies. A model's gradient usually has its heads transposed."""
    *outer, last = grad.stride()
    has_rows = last == 1 and all(stride > 0 and stride * grad.itemsize % 16 == 0 for stride in outer)
    start = grad.data_ptr() if way_for([grad]) != DISPATCHER else grad.storage_offset() * grad.itemsize
    if has_rows and start % 16 == 0 and (grad.ndim <= 4 or grad.is_contiguous()):
        return grad
    return grad.clone(memory_format=torch.contiguous_format)


def _softmax_scale(v: Values) -> float:
    return v.softmax_scale or v.q.shape[-1] ** -0.5


def _f16_factor(v: Values, grad_out: Tensor) -> Tensor:
    """The kernel rounds grad_out and the scores' gradient to f16, and all that it gives is linear in grad_out. This
    scales down as far as those two need, or else up as far as no result can overflow."""
    upstream, queries, keys, values = (largest_row(x, 2) for x in (grad_out, v.q, v.k, v.v))
    of_scores = 2 * max(_softmax_scale(v), 1) * upstream * values
    terms = v.q.shape[-3] * (v.q.shape[-2] // v.k.shape[-2])  # the queries that one key serves
    of_results = terms * upstream.maximum(of_scores * queries.maximum(keys))
    return factor_for(upstream.maximum(of_scores).maximum(of_results.clamp(max=F16_PEAK)))


def _sequence_by_sequence(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    causal: bool,
    softmax_scale: float | None,
    align: str,
    portable: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The backward kernel is dense, so the host reads the bounds."""
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "flash_attn_varlen's backward pass reads cu_seqlens on the host, so a graph cannot capture it"
        )
    grad_q, grad_k, grad_v = (x.new_zeros(x.shape) for x in (q, k, v))
    spans = (
        itertools.starmap(slice, itertools.pairwise(bounds.clamp(min=0).tolist()))
        for bounds in (cu_seqlens_q, cu_seqlens_k)
    )
    for queries, keys in zip(*spans, strict=True):
        flash.flash_attn_backward(
            grad_out[queries],
            q[queries],
            k[keys],
            v[keys],
            out[queries],
            lse[:, queries],
            causal,
            softmax_scale,
            align=align,
            portable=portable,
            grad_q=grad_q[queries],
            grad_k=grad_k[keys],
            grad_v=grad_v[keys],
        )
    return grad_q, grad_k, grad_v


def _like_qkv(grad_out: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in arguments[:3])


_PACKED_BACKWARD = define(
    "_flash_attn_varlen_backward(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
    "Tensor cu_seqlens_q, Tensor cu_seqlens_k, bool causal, float? softmax_scale, str align, bool portable) "
    "-> (Tensor, Tensor, Tensor)",
    _sequence_by_sequence,
    _like_qkv,
    torch.Tag.cudagraph_unsafe,
)
differentiate(_PACKED_BACKWARD, "qkv")

_gradient = functools.partial(Gradient, needs="with_lse", unused_are_none=True, takes_strides=True)
DENSE_GRADIENT = _gradient(lambda v: _gradients(v, False), "q k v out lse")
PACKED_GRADIENT = _gradient(lambda v: _gradients(v, True), "q k v out lse cu_seqlens_q cu_seqlens_k")

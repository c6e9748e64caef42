"""A linear layer whose product is in e4m3, with a factor for each token and for each output channel."""

import math
from typing import Any

import torch
from torch import Tensor

from opengemm.dispatch.autocast import autocast_type
from opengemm.nn.fp8_training import training_product
from opengemm.ops.declared.types import FLOAT_DTYPES, NAMES
from opengemm.ops.gemm.api import gemm, gemm_dynamic_k
from opengemm.ops.quantization import dequantize_fp8, quantize_fp8


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None, format: str, factors: Tensor | None = None) -> Tensor:
    """`weight` is floats; or, with `factors`, the bytes of e4m3 codes. Those may be of 128x128 blocks."""
    if not isinstance(x, Tensor) or x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"x must be a bf16, f16 or f32 tensor, got {getattr(x, 'dtype', type(x))}")
    if x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"x is {list(x.shape)} and weight is {list(weight.shape)}; they must be [..., K] and [N, K]")
    rows = x.to(autocast_type(x)).reshape(math.prod(x.shape[:-1]), x.shape[-1]).contiguous()
    if format == "fp8_training":
        return training_product(rows, weight.contiguous(), bias).view(*x.shape[:-1], weight.shape[0])
    product = _StraightThrough.apply if torch.is_grad_enabled() else _product
    return product(rows, weight, factors, bias).view(*x.shape[:-1], weight.shape[0])


def _has_blocks(weight: Tensor, factors: Tensor | None) -> bool:
    return factors is not None and factors.shape != (len(weight), 1)


def _product(x: Tensor, weight: Tensor, factors: Tensor | None, bias: Tensor | None) -> Tensor:
    codes, scale = quantize_fp8(x, "1x128" if _has_blocks(weight, factors) else "row")
    if factors is None:
        weight, factors = quantize_fp8(weight.contiguous(), "row")
    return gemm(codes, weight, atype="e4m3", btype="e4m3", out_dtype=x.dtype, bias=bias, scale_a=scale, scale_b=factors)


class _StraightThrough(torch.autograd.Function):
    """The backward pass is that of the unrounded layer, in x's type."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, factors: Tensor | None, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight, factors)
        return _product(x, weight, factors, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, factors = ctx.saved_tensors
        grad, atype = grad.contiguous(), NAMES[grad.dtype]
        grad_x = None
        if ctx.needs_input_grad[0]:
            if factors is not None:
                per = "128x128" if _has_blocks(weight, factors) else "row"
                weight = dequantize_fp8(weight.view(torch.float8_e4m3fn), factors, per, grad.dtype)
            grad_x = gemm(grad, weight.to(grad.dtype).T, atype=atype, out_dtype=grad.dtype)
        grad_weight = gemm_dynamic_k(grad.T, x.T, atype=atype, out_dtype=x.dtype) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight, None, grad.sum(0, dtype=torch.float32) if ctx.needs_input_grad[3] else None

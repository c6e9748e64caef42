"""A linear layer whose three products are all in e4m3, with a factor for each block."""

from typing import Any

import torch
from torch import Tensor

from opengemm.ops.gemm.api import gemm, gemm_dynamic_k
from opengemm.ops.quantization import quantize_fp8
from opengemm.ops.quantization_both_ways import quantize_fp8_both_ways

_ROW, _SQUARE = "1x128", "128x128"  # what a product's first operand is scaled by, and its second


def training_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.is_grad_enabled():
        return _ThreeProducts.apply(x, weight, bias)
    (codes, scale), (weight, factors) = quantize_fp8(x, _ROW), quantize_fp8(weight, _SQUARE)
    return gemm(codes, weight, out_dtype=x.dtype, bias=bias, scale_a=scale, scale_b=factors)


def _quantize(matrix: Tensor, per: str, transposed_per: str, needs_transpose: bool) -> tuple[Any, ...]:
    if needs_transpose:
        return quantize_fp8_both_ways(matrix, per, transposed_per)
    return *quantize_fp8(matrix, per), None, None


class _ThreeProducts(torch.autograd.Function):
    """Hopper reads fp8 only along K, and a scale must cover values along K. So each tensor is rounded twice, from its
    floats: once for each of the two products that it enters."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        codes, scale, *x_transposed = _quantize(x, _ROW, _SQUARE, ctx.needs_input_grad[1])
        weight_codes, factors, *weight_transposed = _quantize(weight, _SQUARE, _SQUARE, ctx.needs_input_grad[0])
        ctx.save_for_backward(*x_transposed, *weight_transposed)
        ctx.weight_type = weight.dtype
        return gemm(codes, weight_codes, out_dtype=x.dtype, bias=bias, scale_a=scale, scale_b=factors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, x_scale, weight, factors = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        codes, scale, transposed, transposed_scale = _quantize(grad.contiguous(), _ROW, _ROW, for_weight)
        grad_x = grad_weight = None
        if for_x:
            grad_x = gemm(codes, weight[:, : grad.shape[1]], out_dtype=grad.dtype, scale_a=scale, scale_b=factors)
        if for_weight:
            scales = {"scale_a": transposed_scale, "scale_b": x_scale}
            grad_weight = gemm_dynamic_k(transposed, x, out_dtype=ctx.weight_type, **scales)
        return grad_x, grad_weight, grad.sum(0, dtype=torch.float32) if for_bias else None

"""`og.moe` over stacks of codes, with a gradient for all else, so that adapters can be trained around it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from opengemm.dispatch.autocast import autocast_type
from opengemm.formats.weights import QuantizedWeight
from opengemm.nn.encoding import Encoding, input_type_for
from opengemm.ops.experts.layer import moe
from opengemm.ops.gemm.api import grouped_gemm
from opengemm.ops.quantization import dequantize_fp8

_NAMES = ("gate_up", "down")


class Stack(NamedTuple):
    encoding: Encoding
    codes: Tensor
    scales: Tensor | None
    factors: Tensor

    def operands(self, dtype: torch.dtype) -> tuple[Any, Tensor | None]:
        """`moe`'s weight and scale, for tokens of that type."""
        encoding = self.encoding
        if encoding.format == "fp8_frozen":
            return self.codes.view(torch.float8_e4m3fn), self.factors
        weight = QuantizedWeight(encoding.kernel_format, encoding.shape, *self[1:])
        return weight if dtype == encoding.input_type else weight.dequantize().to(dtype), None

    def floats(self, dtype: torch.dtype) -> Tensor:
        """`[E, N, K]`. Kernels decode a prepared weight only in a product, so that one is with the identity."""
        (weight, factors), (count, _, k) = self.operands(dtype), self.encoding.shape
        if factors is not None:
            per = "128x128" if self.encoding.group_size else "row"
            return torch.stack([dequantize_fp8(*each, per, dtype) for each in zip(weight, factors, strict=True)])
        if isinstance(weight, Tensor):
            return weight
        places = torch.arange(count * k + 1, dtype=torch.int32, device=self.codes.device)
        identity, offsets = torch.eye(k, dtype=dtype, device=places.device), places[::k].contiguous()
        return grouped_gemm(identity, weight, offsets, gather=places[:-1] % k, out_dtype=dtype).view(count, k, -1).mT


def coded_moe(
    x: Tensor,
    stacks: Sequence[Stack],
    indices: Tensor,
    weights: Tensor,
    biases: Sequence[Tensor | None],
    activation: dict[str, Any],
) -> Tensor:
    """As a weight-only layer does, it multiplies in f16 only if its codes were made for that and its tokens are so."""
    is_fp8 = stacks[0].encoding.format == "fp8_frozen"
    is_f16 = is_fp8 or stacks[0].encoding.input_type == torch.float16
    dtype = input_type_for(autocast_type(x)) if is_f16 else torch.bfloat16
    leaves = x.to(dtype), weights, *biases
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in leaves):
        return _Recomputed.apply(stacks, indices, activation, *leaves).to(x.dtype)
    return _product([each.operands(dtype) for each in stacks], indices, activation, *leaves).to(x.dtype)


def _product(operands: Sequence[Any], indices: Tensor, activation: dict[str, Any], *leaves: Any) -> Tensor:
    x, weights, *biases = leaves
    options = dict(activation)
    for name, (stack, scale), bias in zip(_NAMES, operands, biases, strict=True):
        options |= {name: stack, f"{name}_scale": scale, f"{name}_bias": bias}
    with torch.autocast(x.device.type, enabled=False):
        return moe(x, indices=indices, weights=weights, **options)


class _Recomputed(torch.autograd.Function):
    """The backward pass runs the layer again on floats, so only one layer's exist at a time."""

    @staticmethod
    def forward(ctx: Any, stacks: Sequence[Stack], indices: Tensor, activation: dict[str, Any], *leaves: Any) -> Tensor:
        ctx.stacks, ctx.activation = stacks, activation
        ctx.save_for_backward(indices, *leaves)
        return _product([each.operands(leaves[0].dtype) for each in stacks], indices, activation, *leaves)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (indices, *saved), needs = ctx.saved_tensors, ctx.needs_input_grad[3:]
        leaves = [x if x is None else x.detach().requires_grad_(need) for x, need in zip(saved, needs, strict=True)]
        with torch.autocast(grad.device.type, enabled=False):
            operands = [(each.floats(grad.dtype), None) for each in ctx.stacks]
        with torch.enable_grad():
            _product(operands, indices, ctx.activation, *leaves).backward(grad)
        return None, None, None, *(None if each is None else each.grad for each in leaves)

"""The backward pass. It keeps only the input, the routing and the pre-activation, and repeats no product."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from opengemm.ops.activation_backward import activation_backward
from opengemm.ops.experts.forward import Activation, Projection, Routing, forward
from opengemm.ops.gemm.api import gemm, grouped_gemm
from opengemm.ops.gemm.group_gradients import sums_by_group, weight_gradient
from opengemm.ops.moe import combine


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, indices: Tensor, x: Tensor, weights: Tensor, *parts: Any) -> Tensor:
        """`parts` are those of the two projections."""
        first, second = Projection(*parts[:3]), Projection(*parts[3:])
        ctx.is_quantized = any(each.is_fp8 or not isinstance(each.weight, Tensor) for each in (first, second))
        out, routing, sums = forward(x, first, second, indices, weights, activation, not ctx.is_quantized)
        if not ctx.is_quantized:
            ctx.activation = activation
            ctx.save_for_backward(indices, x, weights, first.weight, second.weight, second.bias, sums, *routing)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_quantized:
            raise RuntimeError("moe has no gradient through fp8 or prepared experts; give it weights of x's type")
        return _gradients(ctx, grad_out.contiguous())


def _gradients(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    indices, x, weights, gate_up, down, down_bias, sums, *lists = ctx.saved_tensors
    _, _, for_x, for_weights, for_gate_up, for_gate_up_bias, _, for_down, for_down_bias, _ = ctx.needs_input_grad
    (sorted_ids, offsets, tokens, places), (name, layout, constants) = Routing(*lists), ctx.activation
    types: dict[str, Any] = {"atype": x.dtype, "out_dtype": x.dtype}  # naming them keeps autocast away

    # A weight multiplies a whole row, so it can wait until the row has gone back through `down`.
    grad_hidden = grouped_gemm(grad_out, down.mT, offsets, gather=tokens, **types)
    listed_weights = weights.flatten()[sorted_ids].float()
    grad_sums, weighted, by_place = activation_backward(
        grad_hidden, sums, name, layout or "halves", listed_weights, gate_constants=constants
    )

    grad_x = grad_weights = None
    if for_x:
        grad_x = combine(grouped_gemm(grad_sums, gate_up.mT, offsets, **types), places)
    if for_weights:
        grad_weights = by_place[places]
        if down_bias is not None:
            by_expert = gemm(grad_out, down_bias.to(x.dtype), atype=x.dtype)
            grad_weights = grad_weights + by_expert.gather(1, indices.long().clamp(0, len(down) - 1))
        grad_weights = torch.where(places >= 0, grad_weights, 0)
    return (
        *(None, None, grad_x, grad_weights),
        weight_gradient(x, tokens, grad_sums, offsets, like=gate_up.mT).mT if for_gate_up else None,
        sums_by_group(grad_sums, offsets) if for_gate_up_bias else None,
        None,
        weight_gradient(grad_out, tokens, weighted, offsets, like=down) if for_down else None,
        sums_by_group(grad_out, offsets, tokens, listed_weights) if for_down_bias else None,
        None,
    )

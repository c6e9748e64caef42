"""The public function, and what it refuses."""

import math
from typing import Any

import torch
from torch import Tensor

from opengemm.dispatch.autocast import lowered, may_autocast
from opengemm.formats.weights import QuantizedWeight
from opengemm.ops.experts.backward import Differentiable
from opengemm.ops.experts.forward import (
    FP8_TYPES,
    Activation,
    Projection,
    forward,
    forward_few_tokens,
    suits_few_tokens,
)
from opengemm.ops.gemm.epilogue_arguments import activation_name, check_gate_layout
from opengemm.ops.gemm.problem import ACTIVATIONS, GATED


def moe(
    x: Tensor,
    gate_up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    indices: Tensor,
    weights: Tensor,
    activation: str = "swiglu",
    *,
    gate_layout: str = "halves",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_limit: float | None = None,
    up_limit: float | None = None,
    sigmoid_scale: float = 1.0,
    up_offset: float = 0.0,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
) -> Tensor:
    """For each token, the sum of weight * down[e](activation(gate_up[e](x))) over the experts e that it names.

    Only the GPU reads the routing, so a captured graph follows its changes. An index that names no expert adds nothing.

    Args:
        x: `[..., H]`, in bf16 or f16.
        gate_up: `[E, 2I, H]`, or `[E, I, H]` if the activation has no gate. For `[E, H, 2I]`, pass `.mT`. It has x's
            type; or, for inference, it is fp8 or comes from `prepare_weight`.
        down: `[E, H, I]`, likewise.
        indices: `[..., K]`, in int32 or int64.
        weights: `[..., K]`, in f32, bf16 or f16.
        activation, gate_layout: As in `gemm`.
        gate_up_bias, down_bias: `[E, 2I]` and `[E, H]`.
        gate_limit, up_limit, sigmoid_scale, up_offset: They make swiglu (clamp(up, -up_limit, up_limit) + up_offset) *
            g * sigmoid(sigmoid_scale * g), where g is min(gate, gate_limit).
        gate_up_scale, down_scale: The f32 factors of fp8 experts, as `grouped_gemm` takes `scale_b`.
    """
    if may_autocast():
        x, gate_up, down = lowered(x=x, gate_up=gate_up, down=down)
    name = activation_name(activation, 0)
    if name == "none":
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}; got {activation!r}")
    layout = gate_layout if name in GATED else None
    check_gate_layout(name, layout)
    constants = (gate_limit, up_limit, sigmoid_scale, up_offset)
    is_plain = gate_limit is None and up_limit is None and sigmoid_scale == 1 and up_offset == 0
    function = Activation(name, layout, None if is_plain else constants)
    first, second = Projection(gate_up, gate_up_bias, gate_up_scale), Projection(down, down_bias, down_scale)
    _check_tokens(x, indices, weights)
    _check_experts(x, first, second, name in GATED)

    tokens = math.prod(x.shape[:-1])
    rows, indices, weights = (each.reshape(tokens, each.shape[-1]).contiguous() for each in (x, indices, weights))
    leaves = (rows, weights, *first, *second)
    if torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in leaves):
        return Differentiable.apply(function, indices, *leaves).view(x.shape)
    if suits_few_tokens(rows, first, second, indices.shape[1]):
        return forward_few_tokens(rows, first, second, indices, weights, function).view(x.shape)
    return forward(rows, first, second, indices, weights, function, for_backward=False)[0].view(x.shape)


def _check_tokens(x: Any, indices: Any, weights: Any) -> None:
    for name, tensor, dtypes, spelled in (
        ("x", x, (torch.bfloat16, torch.float16), "bf16 or f16"),
        ("indices", indices, (torch.int32, torch.int64), "int32 or int64"),
        ("weights", weights, (torch.float32, torch.bfloat16, torch.float16), "f32, bf16 or f16"),
    ):
        if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
            raise TypeError(f"{name} must be a tensor of {spelled}, got {getattr(tensor, 'dtype', type(tensor))}")
    if not x.ndim or indices.ndim != x.ndim or indices.shape[:-1] != x.shape[:-1] or weights.shape != indices.shape:
        raise ValueError(
            f"x is {list(x.shape)}, indices is {list(indices.shape)} and weights is {list(weights.shape)}; "
            "they must be [..., H], [..., K] and [..., K]"
        )


def _check_experts(x: Tensor, first: Projection, second: Projection, is_gated: bool) -> None:
    for name, projection in (("gate_up", first), ("down", second)):
        _check_types(name, projection, x.dtype)
    shape, hidden = tuple(second.weight.shape), x.shape[-1]
    fits = len(shape) == 3 and shape[0] > 0 and shape[1] == hidden
    if not fits or tuple(first.weight.shape) != (shape[0], shape[2] * (2 if is_gated else 1), hidden):
        raise ValueError(
            f"gate_up is {list(first.weight.shape)} and down is {list(shape)}; for x of {list(x.shape)} they must be "
            f"[E, {'2I' if is_gated else 'I'}, {hidden}] and [E, {hidden}, I]. Pass .mT for weights that are transposed"
        )
    for name, (weight, bias, _) in (("gate_up", first), ("down", second)):
        if bias is not None and (not isinstance(bias, Tensor) or tuple(bias.shape) != tuple(weight.shape[:2])):
            given = list(bias.shape) if isinstance(bias, Tensor) else type(bias).__name__
            raise ValueError(f"{name}_bias must be a tensor of {list(weight.shape[:2])}, got {given}")


def _check_types(name: str, projection: Projection, dtype: torch.dtype) -> None:
    weight = projection.weight
    if isinstance(weight, QuantizedWeight):
        if not weight.format.startswith("bf16x" if dtype == torch.bfloat16 else "f16x"):
            raise TypeError(f"x is {dtype} and {name} is {weight.format}; give prepare_weight x's dtype")
    elif not isinstance(weight, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor or come from og.prepare_weight, got {type(weight).__name__}")
    elif weight.dtype != dtype and weight.dtype not in FP8_TYPES:
        raise TypeError(f"x is {dtype} and {name} is {weight.dtype}; convert one, or use og.prepare_weight")
    if projection.is_fp8 != (projection.scale is not None):
        raise ValueError(f"{name}_scale must be given if {name} is an fp8 tensor, and only then")

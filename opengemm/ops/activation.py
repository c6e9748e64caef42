"""Activations, their gated forms, and the backward passes of both."""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.declared import FLAG, Input, Operand, Operator, Output, Values, require
from opengemm.ops.declared.formula_kernel import FormulaKernel
from opengemm.ops.elementwise import pointwise

_ATOL = 2e-6  # gelu is within 2e-7, and that is multiplied by up to two other values
_aten = torch.ops.aten
_kernel = functools.partial(FormulaKernel, name="pointwise/activation")


def _form(v: Values) -> str:
    return "tanh" if v.tanh_approx else "none"


def _gelu(v: Values, x: Tensor) -> Tensor:
    return functional.gelu(x, approximate=_form(v))


_with_gelu = functools.partial(pointwise, options={"tanh_approx": FLAG}, atol=_ATOL)


def relu(x: Tensor, *, nan_to_zero: bool = False, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """max(x, 0). NaN stays NaN, unless `nan_to_zero`."""
    return run(RELU, (x, out), (nan_to_zero,), config)


RELU = pointwise(
    relu,
    "x",
    _kernel(),
    options={"nan_to_zero": FLAG},
    formula=lambda v: torch.where(v.x > 0, v.x, 0) if v.nan_to_zero else v.x.relu(),
    atol=None,
)


def silu(x: Tensor, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """x * sigmoid(x)."""
    return run(SILU, (x, out), (), config)


SILU = pointwise(silu, "x", _kernel(), formula=lambda v: functional.silu(v.x))


def gelu(x: Tensor, tanh_approx: bool = False, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """x times the normal distribution function of x, or its approximation by tanh."""
    return run(GELU, (x, out), (tanh_approx,), config)


GELU = _with_gelu(gelu, "x", _kernel(), formula=lambda v: _gelu(v, v.x), atol=2e-7)


def swiglu(gate: Tensor, up: Tensor, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """silu(gate) * up."""
    return run(SWIGLU, (gate, up, out), (), config)


SWIGLU = pointwise(swiglu, "gate up", _kernel(), formula=lambda v: functional.silu(v.gate) * v.up)


def geglu(
    gate: Tensor, up: Tensor, tanh_approx: bool = False, *, out: Tensor | None = None, config: Knobs = None
) -> Tensor:
    """gelu(gate) * up."""
    return run(GEGLU, (gate, up, out), (tanh_approx,), config)


GEGLU = _with_gelu(geglu, "gate up", _kernel(), formula=lambda v: _gelu(v, v.gate) * v.up)


def relu_backward(grad_out: Tensor, x: Tensor, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """The gradient of `relu`'s x."""
    return run(RELU_BACKWARD, (grad_out, x, out), (), config)


RELU_BACKWARD = pointwise(
    relu_backward,
    "grad_out x",
    _kernel(),
    formula=lambda v: torch.where(v.x <= 0, 0, v.grad_out),
    rival=lambda v: _aten.threshold_backward(v.grad_out, v.x, 0),
    atol=None,
)


def silu_backward(grad_out: Tensor, x: Tensor, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """The gradient of `silu`'s x."""
    return run(SILU_BACKWARD, (grad_out, x, out), (), config)


SILU_BACKWARD = pointwise(
    silu_backward,
    "grad_out x",
    _kernel(),
    formula=lambda v: _aten.silu_backward(v.grad_out, v.x),
    atol=_ATOL,
)


def gelu_backward(
    grad_out: Tensor, x: Tensor, tanh_approx: bool = False, *, out: Tensor | None = None, config: Knobs = None
) -> Tensor:
    """The gradient of `gelu`'s x."""
    return run(GELU_BACKWARD, (grad_out, x, out), (tanh_approx,), config)


GELU_BACKWARD = _with_gelu(
    gelu_backward,
    "grad_out x",
    _kernel(),
    formula=lambda v: _aten.gelu_backward(v.grad_out, v.x, approximate=_form(v)),
)


def swiglu_backward(
    grad_out: Tensor,
    gate: Tensor,
    up: Tensor,
    *,
    grad_gate: Tensor | None = None,
    grad_up: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `swiglu`'s gate and up."""
    return run(SWIGLU_BACKWARD, (grad_out, gate, up, grad_gate, grad_up), (), config)


def _swiglu_gradients(grad_out: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return _aten.silu_backward(grad_out * up, gate), grad_out * functional.silu(gate)


SWIGLU_BACKWARD = pointwise(
    swiglu_backward,
    "grad_out gate up",
    _kernel(),
    "grad_gate grad_up",
    formula=lambda v: _swiglu_gradients(v.grad_out, v.gate, v.up),
    atol=_ATOL,
)


def geglu_backward(
    grad_out: Tensor,
    gate: Tensor,
    up: Tensor,
    tanh_approx: bool = False,
    *,
    grad_gate: Tensor | None = None,
    grad_up: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `geglu`'s gate and up."""
    return run(GEGLU_BACKWARD, (grad_out, gate, up, grad_gate, grad_up), (tanh_approx,), config)


GEGLU_BACKWARD = _with_gelu(
    geglu_backward,
    "grad_out gate up",
    _kernel(),
    "grad_gate grad_up",
    formula=lambda v: (
        _aten.gelu_backward(v.grad_out * v.up, v.gate, approximate=_form(v)),
        v.grad_out * _gelu(v, v.gate),
    ),
)


def _halves(tensor: str, first: str, second: str) -> list[Operand]:
    return [Operand(first, tensor), Operand(second, tensor, is_second_half=True)]


_packed = functools.partial(
    Operator,
    sizes={"rows": 19, "width": 528},
    derived={"cols": lambda v: math.ceil(v.width / 2)},
    vector_along=("width", "cols"),
    check=lambda v: require(v.width % 2 == 0, f"x holds a gate and an up half, so its width of {v.width} must be even"),
)


def swiglu_packed(x: Tensor, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """`swiglu` of the two halves of each row. The gate is the first."""
    return run(SWIGLU_PACKED, (x, out), (), config)


SWIGLU_PACKED = _packed(
    swiglu_packed,
    tensors=[Input("x", "*rows width"), Output("out", "*rows cols")],
    kernels=[_kernel(of_operands=SWIGLU.formula, operands=[*_halves("x", "gate", "up"), Operand("out", "out")])],
    formula=lambda v: functional.silu(v.x[:, : v.cols]) * v.x[:, v.cols :],
)


def swiglu_packed_backward(grad_out: Tensor, x: Tensor, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """The gradient of `swiglu_packed`'s x."""
    return run(SWIGLU_PACKED_BACKWARD, (grad_out, x, out), (), config)


_GRADIENT_OPERANDS = [
    Operand("grad_out", "grad_out"),
    *_halves("x", "gate", "up"),
    *_halves("out", "grad_gate", "grad_up"),
]
SWIGLU_PACKED_BACKWARD = _packed(
    swiglu_packed_backward,
    tensors=[Input("grad_out", "*rows cols"), Input("x", "*rows width"), Output("out", "*rows width", may_be="x")],
    kernels=[_kernel(of_operands=SWIGLU_BACKWARD.formula, operands=_GRADIENT_OPERANDS)],
    formula=lambda v: torch.cat(_swiglu_gradients(v.grad_out, *v.x.chunk(2, 1)), 1),
    atol=_ATOL,
)

"""The backward pass of any activation that a GEMM can apply."""

from collections.abc import Callable

import torch
from torch import Tensor

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.declared import Choice, Input, Operator, Output, RowKernel, Values, require
from opengemm.ops.gemm.epilogue_arguments import GATE_CONSTANTS
from opengemm.ops.gemm.problem import ACTIVATIONS, GATE_LAYOUTS, GATED
from opengemm.ops.gemm.reference import FUNCTIONS, activated, gates_and_ups

_aten = torch.ops.aten
_TIMES_SLOPE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, x: torch.where(x <= 0, 0, grad),
    "relu2": lambda grad, x: torch.where(x <= 0, 0, 2 * x * grad),
    "gelu": _aten.gelu_backward,
    "gelu_tanh": lambda grad, x: _aten.gelu_backward(grad, x, approximate="tanh"),
    "silu": _aten.silu_backward,
}


def activation_backward(
    grad_out: Tensor,
    x: Tensor,
    activation: str = "swiglu",
    gate_layout: str = "halves",
    weights: Tensor | None = None,
    *,
    gate_constants: tuple[float | None, float | None, float, float] | None = None,
    grad_x: Tensor | None = None,
    weighted: Tensor | None = None,
    grad_weights: Tensor | None = None,
    config: Knobs = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """The gradient of x, where `gemm` or `grouped_gemm` applied `activation` to it. A gated one's x is twice as wide
    as `grad_out`.

    With f32 `weights`, one for each row, `grad_out` is the gradient of weights * activation(x). That product and the
    gradient of `weights` are then returned too.
    """
    tensors = grad_out, x, weights, grad_x, weighted, grad_weights
    return run(ACTIVATION_BACKWARD, tensors, (activation, gate_layout, gate_constants), config)


def _gradients(v: Values) -> tuple[Tensor, Tensor, Tensor]:
    halves = v.gate_layout == "halves"
    weights = 1 if v.weights is None else v.weights[:, None]
    grad, result = (v.grad_out * weights).to(v.x.dtype), activated(v.x, v.activation, halves, v.gate_constants)
    if v.activation in GATED:
        both = _of_gate_and_up(v, grad, *gates_and_ups(v.x, halves))
        grad_x = torch.stack(both, 1 if halves else 2).flatten(1)
    else:
        grad_x = _TIMES_SLOPE[v.activation](grad, v.x)
    return grad_x, weights * result, (v.grad_out * result).sum(1)


def _of_gate_and_up(v: Values, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    function = GATED[v.activation]
    if v.gate_constants is None:
        return _TIMES_SLOPE[function](grad * up, gate), grad * FUNCTIONS[function](gate)
    gate_limit, up_limit = (min(each, torch.finfo(gate.dtype).max) for each in v.gate_constants[:2])
    sigmoid_scale, up_offset = v.gate_constants[2:]
    limited = gate.clamp(max=gate_limit)
    grad_gate = _aten.silu_backward(grad * (up.clamp(-up_limit, up_limit) + up_offset), sigmoid_scale * limited)
    grad_up = grad * limited * (sigmoid_scale * limited).sigmoid()
    return grad_gate.masked_fill(gate > gate_limit, 0), grad_up.masked_fill(up.abs() > up_limit, 0)


ACTIVATION_BACKWARD = Operator(
    activation_backward,
    tensors=[
        Input("grad_out", "*rows cols"),
        Input("x", "*rows width"),
        Input("weights", "*rows", ("f32",), optional=True),
        Output("grad_x", "*rows width"),
        Output("weighted", "*rows cols", when="weights"),
        Output("grad_weights", "*rows", ("f32",), when="weights"),
    ],
    options={"activation": Choice(ACTIVATIONS), "gate_layout": Choice(GATE_LAYOUTS), "gate_constants": GATE_CONSTANTS},
    derived={"width": lambda v: v.cols * (2 if v.activation in GATED else 1)},
    check=lambda v: require(v.gate_constants is None or v.activation == "swiglu", "gate_constants is for swiglu"),
    kernels=[
        RowKernel(
            "training/activation_backward.cuh.j2",
            name="training/activation_backward",
            registers=3,
            constants={"functions_of_gates": GATED},
        )
    ],
    formula=_gradients,
    # gelu is within 2e-7, and that is multiplied by up to three other values.
    atol=lambda v: {"grad_x": 8e-6, "weighted": 8e-6, "grad_weights": 8e-6 * v.cols**0.5},
)

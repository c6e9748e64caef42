"""RMSNorm and LayerNorm along the last dimension, and their backward passes.

Parameters may have any float type, whatever x has.
"""

import functools
import math
from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.declared import FLAG, FLOATS, Draw, Input, Operator, Output, Real, RowKernel, Values
from opengemm.ops.declared.types import TYPES

_ROWS = "*rows cols"
_X, _WEIGHT = Input("x", _ROWS), Input("weight", "cols", FLOATS)
_EPS = Real(smallest=0)


def _unlike_rows(v: Values, draw: Draw) -> dict[str, Tensor]:
    return {"x": draw.unlike_rows(v.rows, v.cols)}


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


_forward = functools.partial(Operator, options={"eps": _EPS}, samples=_unlike_rows)


def rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, out: Tensor | None = None, config: Knobs = None
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight, along each row."""
    return run(RMS_NORM, (x, weight, out), (eps,), config)


RMS_NORM = _forward(
    rms_norm,
    tensors=[_X, _WEIGHT, Output("out", _ROWS, may_be="x")],
    kernels=[RowKernel("norm/forward.cuh.j2", name="norm/forward")],
    formula=lambda v: v.x * _inverse_rms(v.x, v.eps) * v.weight,
    rival=lambda v: functional.rms_norm(v.x, (v.cols,), v.weight, v.eps),
)


def rms_norm_residual(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of x + residual, and that sum. The mean is of the sum before it is rounded to x's type."""
    return run(RMS_NORM_RESIDUAL, (x, residual, weight, out, residual_out), (eps,), config)


def _norm_of_sum(v: Values) -> tuple[Tensor, Tensor]:
    total = v.x + v.residual
    rounded = total.float().to(TYPES[v.dtype].dtype).double()
    return rounded * _inverse_rms(total, v.eps) * v.weight, total


def _torch_norm_of_sum(v: Values) -> tuple[Tensor, Tensor]:
    total = v.x + v.residual
    return functional.rms_norm(total, (v.cols,), v.weight, v.eps), total


RMS_NORM_RESIDUAL = _forward(
    rms_norm_residual,
    tensors=[
        _X,
        Input("residual", _ROWS),
        _WEIGHT,
        Output("out", _ROWS, may_be="x residual"),
        Output("residual_out", _ROWS, may_be="x residual"),
    ],
    kernels=[RowKernel("norm/forward.cuh.j2", name="norm/forward", registers=2)],
    formula=_norm_of_sum,
    rival=_torch_norm_of_sum,
)


def layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias, along each row."""
    return run(LAYER_NORM, (x, weight, bias, out), (eps,), config)


LAYER_NORM = _forward(
    layer_norm,
    tensors=[_X, _WEIGHT, Input("bias", "cols", FLOATS, optional=True), Output("out", _ROWS, may_be="x")],
    kernels=[RowKernel("norm/forward.cuh.j2", name="norm/forward")],
    formula=lambda v: functional.layer_norm(v.x, (v.cols,), v.weight, v.bias, v.eps),
    # Narrow rows may have a variance near 0, which magnifies the error of their mean.
    atol=lambda v: {"out": 2e-6 if v.cols > 8 else 1e-3},
)


def _gradients(v: Values, centred: bool) -> tuple[Tensor, ...]:
    x = v.x - v.x.mean(-1, keepdim=True) if centred else v.x
    scale, g = _inverse_rms(x, v.eps), v.grad_out * v.weight
    normed = x * scale
    grad_x = scale * (g - normed * (g * normed).mean(-1, keepdim=True) - centred * g.mean(-1, keepdim=True))
    sums = {"grad_weight": (v.grad_out * normed).sum(0), **({"grad_bias": v.grad_out.sum(0)} if centred else {})}
    return grad_x, *(total + getattr(v, name) if v.accumulate else total for name, total in sums.items())


def _backward(function: Callable[..., object], centred: bool) -> Operator:
    parameters = ["grad_weight", "grad_bias"][: 1 + centred]
    kernel = RowKernel(
        "norm/backward.cuh.j2",
        name="norm/backward",
        workspace=True,
        sums_rows=True,
        registers=4 + centred,
        constants={"centred": centred},
    )
    return Operator(
        function,
        tensors=[
            Input("grad_out", _ROWS),
            _X,
            _WEIGHT,
            Output("grad_x", _ROWS, may_be="grad_out x"),
            *(Output(name, "cols", ("f32",), added_to_when="accumulate") for name in parameters),
        ],
        options={"eps": _EPS, "accumulate": FLAG},
        kernels=[kernel],
        formula=functools.partial(_gradients, centred=centred),
        samples=lambda v, draw: {"x": draw.normal(v.rows, v.cols) * (0.5 + draw.uniform(v.rows, 1)) + centred},
        atol=lambda v: {"grad_x": 1e-5 if v.cols > 8 else 0.1, **dict.fromkeys(parameters, 4e-6 * math.sqrt(v.rows))},
    )


def rms_norm_backward(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    accumulate: bool = False,
    grad_x: Tensor | None = None,
    grad_weight: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `rms_norm`'s x and weight. The second is f32, and with `accumulate` it is added to."""
    return run(RMS_NORM_BACKWARD, (grad_out, x, weight, grad_x, grad_weight), (eps, accumulate), config)


RMS_NORM_BACKWARD = _backward(rms_norm_backward, centred=False)


def layer_norm_backward(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-5,
    *,
    accumulate: bool = False,
    grad_x: Tensor | None = None,
    grad_weight: Tensor | None = None,
    grad_bias: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `layer_norm`'s x, weight and bias. The last two are f32, and with `accumulate` are added to."""
    return run(LAYER_NORM_BACKWARD, (grad_out, x, weight, grad_x, grad_weight, grad_bias), (eps, accumulate), config)


LAYER_NORM_BACKWARD = _backward(layer_norm_backward, centred=True)

"""Optimiser steps, in place, and the norm of a set of gradients."""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from opengemm.dispatch.arguments import require_tensors
from opengemm.dispatch.routing import DIRECT, Knobs, run, way_for
from opengemm.formats.checks import is_captured
from opengemm.ops.declared import (
    FLAG,
    FLOATS,
    INDICES,
    POSITIVE,
    Input,
    MapKernel,
    Operator,
    Output,
    PlainKernel,
    Real,
    Updated,
    Values,
    Whole,
    require,
)
from opengemm.ops.declared.signature import ELEMENTWISE

_stepping = functools.partial(
    MapKernel, "training/optimizer.cuh.j2", name="training/optimizer", configs=((256, 1), (128, 1), (256, 2), (128, 4))
)


def _tensors(*states: str) -> list[Input]:
    return [
        Updated("param", ELEMENTWISE),
        Input("grad", ELEMENTWISE, FLOATS),
        *(Updated(name, ELEMENTWISE, ("f32",)) for name in states),
        Updated("master_param", ELEMENTWISE, ("f32",), optional=True),
    ]


def adamw_(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    lr: float,
    step: int,
    master_param: Tensor | None = None,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    grad_scale: float = 1.0,
    *,
    steps_taken: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """One step of AdamW, with the gradient grad / grad_scale. The first `step` is 1. If there is a `master_param`, the
    parameter is read from it and written to both.

    The moments and `master_param` are f32. Returns `param`.

    `steps_taken` is a count on the device, which is added to `step`. A CUDA graph needs it: capture with `step=1`, and
    add 1 to the count after each step.
    """
    if steps_taken is None and isinstance(param, Tensor) and is_captured(param):
        raise RuntimeError(
            f"every replay of this graph would be step {step}: pass step=1 and steps_taken=, an integer tensor on the "
            "device, and add 1 to that after each step"
        )
    options = lr, step, beta1, beta2, eps, weight_decay, grad_scale
    return run(ADAMW, (param, grad, exp_avg, exp_avg_sq, master_param, steps_taken), options, config)[0]


def _adamw(v: Values) -> tuple[Tensor, ...]:
    grad, param = v.grad / v.grad_scale, v.param if v.master_param is None else v.master_param
    first, second = v.beta1 * v.exp_avg + (1 - v.beta1) * grad, v.beta2 * v.exp_avg_sq + (1 - v.beta2) * grad**2
    step = v.step if v.steps_taken is None else v.step + v.steps_taken.double()
    change = first / (1 - v.beta1**step) / ((second / (1 - v.beta2**step)).sqrt() + v.eps)
    param = param * (1 - v.lr * v.weight_decay) - v.lr * change
    return param, first, second, param


def _check_grad_scale(v: Values) -> None:
    require(abs(v.grad_scale) >= POSITIVE.smallest, f"the gradient is divided by grad_scale, which is {v.grad_scale}")


_BETA = Real(0, 1 - 2**-30, double=True)
ADAMW = Operator(
    adamw_,
    tensors=[*_tensors("exp_avg", "exp_avg_sq"), Input("steps_taken", "", INDICES, optional=True)],
    options={
        "lr": Real(smallest=0, example=0.1, double=True),
        "step": Whole(smallest=1, example=3),
        "beta1": _BETA,
        "beta2": _BETA,
        "eps": Real(smallest=0),
        "weight_decay": Real(double=True),
        "grad_scale": Real(double=True),
    },
    flattens=True,
    check=_check_grad_scale,
    kernels=[_stepping(takes="factors")],
    formula=_adamw,
    samples=lambda v, draw: {
        "exp_avg_sq": 0.01 + draw.uniform(v.count or v.rows * v.cols),
        "steps_taken": draw.integers(1, 9),
    },
    atol=1e-6,
)


def sgd_momentum_(
    param: Tensor,
    grad: Tensor,
    momentum: Tensor,
    lr: float,
    master_param: Tensor | None = None,
    momentum_factor: float = 0.9,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    grad_scale: float = 1.0,
    *,
    config: Knobs = None,
) -> Tensor:
    """One step of SGD with momentum and no dampening, with the gradient grad / grad_scale + weight_decay * param. If
    there is a `master_param`, the parameter is read from it and written to both.

    `momentum` starts as f32 zeros. Returns `param`.
    """
    options = lr, momentum_factor, weight_decay, nesterov, grad_scale
    return run(SGD_MOMENTUM, (param, grad, momentum, master_param), options, config)[0]


def _sgd(v: Values) -> tuple[Tensor, ...]:
    param = v.param if v.master_param is None else v.master_param
    grad = v.grad / v.grad_scale + v.weight_decay * param
    momentum = v.momentum_factor * v.momentum + grad
    param = param - v.lr * (grad + v.momentum_factor * momentum if v.nesterov else momentum)
    return param, momentum, param


def _check_sgd(v: Values) -> None:
    _check_grad_scale(v)
    require(v.momentum_factor > 0 or not v.nesterov, "nesterov needs a momentum_factor above 0")


SGD_MOMENTUM = Operator(
    sgd_momentum_,
    tensors=_tensors("momentum"),
    options={
        "lr": Real(smallest=0, example=0.1),
        "momentum_factor": Real(smallest=0),
        "weight_decay": Real(),
        "nesterov": FLAG,
        "grad_scale": Real(),
    },
    flattens=True,
    check=_check_sgd,
    kernels=[_stepping(takes="arguments")],
    formula=_sgd,
    atol=1e-6,
)


def l2_norm(x: Tensor, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """sqrt(sum(x^2)) over the whole tensor, as one f32."""
    return run(L2_NORM, (x, out), (), config)


L2_NORM = Operator(
    l2_norm,
    tensors=[Input("x", ELEMENTWISE), Output("out", "", ("f32",))],
    flattens=True,
    kernels=[
        PlainKernel("training/l2_norm.cuh.j2", name="training/l2_norm", steps=("enqueue_reduction",), workspace=True)
    ],
    formula=lambda v: torch.linalg.vector_norm(v.x, dtype=torch.promote_types(v.x.dtype, torch.float32)),
)


def global_grad_norm(grads: Tensor | Iterable[Tensor | None], *, out: Tensor | None = None) -> Tensor:
    """The `l2_norm` of all these tensors together, which may differ in shape and type. It passes over None."""
    listed = [grads] if isinstance(grads, Tensor) else list(grads)
    if not torch.compiler.is_dynamo_compiling():
        require_tensors(**{f"grads[{i}]": grad for i, grad in enumerate(listed) if grad is not None})
    tensors = [grad for grad in listed if grad is not None]
    if out is None:
        if not tensors:
            raise ValueError("grads holds no tensor, so there is no device to put the norm on")
        out = tensors[0].new_empty((), dtype=torch.float32)
    is_direct = way_for([*tensors, out]) == DIRECT
    (write_grad_norm if is_direct else torch.ops.opengemm.global_grad_norm_.default)(tensors, out)
    return out


def write_grad_norm(grads: Sequence[Tensor], out: Tensor) -> None:
    if len(grads) == 1:
        l2_norm(grads[0], out=out)
        return
    norms = [*grads, out][0].new_empty(len(grads), dtype=torch.float32)
    for index, grad in enumerate(grads):
        l2_norm(grad, out=norms[index])
    l2_norm(norms, out=out)

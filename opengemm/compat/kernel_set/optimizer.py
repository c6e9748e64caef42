"""`ks.optimizer`."""

from collections.abc import Sequence
from typing import Any

import torch

import opengemm as og
from opengemm.compat.kernel_set.calling import Invocation, Size


def _views(call: Invocation, n: Size, dtype: Any, states: str) -> list[Any]:
    count, kind = call.count(n), call.float_type(dtype, ["param", "grad"])
    return [*call.views("param grad", kind, count), *call.views(f"{states} master_param", torch.float32, count)]


def adamw(
    param: Any,
    grad: Any,
    exp_avg: Any,
    exp_avg_sq: Any,
    lr: float,
    step: int,
    master_param: Any = None,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    grad_scale: float = 1.0,
    n: Size = None,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    states = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq, "master_param": master_param}
    call = Invocation("adamw", ["master_param"], param=param, grad=grad, **states)
    p, g, first, second, master = _views(call, n, dtype, "exp_avg exp_avg_sq")
    with call.running_on(stream):
        og.adamw_(p, g, first, second, lr, step, master, beta1, beta2, eps, weight_decay, grad_scale)
    return param


def sgd_momentum(
    param: Any,
    grad: Any,
    momentum: Any,
    lr: float,
    master_param: Any = None,
    momentum_factor: float = 0.9,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    grad_scale: float = 1.0,
    n: Size = None,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    call = Invocation(
        "sgd_momentum", ["master_param"], param=param, grad=grad, momentum=momentum, master_param=master_param
    )
    p, g, buffer, master = _views(call, n, dtype, "momentum")
    with call.running_on(stream):
        og.sgd_momentum_(p, g, buffer, lr, master, momentum_factor, weight_decay, bool(nesterov), grad_scale)
    return param


def global_grad_norm(
    out_norm: Any, grads: Sequence[Any], sizes: Sequence[int] | None = None, dtype: Any = None, stream: Any = None
) -> Any:
    named = {f"grads[{index}]": grad for index, grad in enumerate(grads)}
    call = Invocation("global_grad_norm", (), out_norm=out_norm, **named)
    if sizes is None:
        if not all(isinstance(grad, torch.Tensor) for grad in named.values()):
            raise ValueError("with raw addresses, sizes must be given")
        sizes = [grad.numel() for grad in named.values()]
    if len(sizes) != len(named):
        raise ValueError(f"there are {len(named)} grads and {len(sizes)} sizes")
    call.require_sizes(0, **{f"the size of {name}": size for name, size in zip(named, sizes, strict=True)})
    views = [
        call.view(name, call.float_type(dtype, list(named)), (size,)) for name, size in zip(named, sizes, strict=True)
    ]
    with call.running_on(stream):
        og.global_grad_norm(views, out=call.view("out_norm", torch.float32, (1,)))
    return out_norm

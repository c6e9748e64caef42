"""The functions that run several kernels, each as one torch operator. Dynamo traces the first two functions."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from opengemm.dispatch.arguments import require_tensors
from opengemm.ops import loss, optimizer
from opengemm.pytorch.library import define, no_results


def fused_linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    *,
    chunk_size: int | None = None,
    with_grad: bool | str | None = None,
    grad_losses: Tensor | None = None,
    skip_invalid: bool = True,
    losses: Tensor | None = None,
    grad_hidden: Tensor | None = None,
    grad_weight: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    if not torch.compiler.is_dynamo_compiling():
        require_tensors(hidden=hidden, weight=weight, targets=targets)
    inputs = hidden, weight, targets, grad_losses, ignore_index, label_smoothing, chunk_size, skip_invalid
    wanted = loss.wanted_gradients(hidden, weight, with_grad, grad_losses)
    if losses is None and grad_hidden is None and grad_weight is None:
        losses, grad_hidden, grad_weight = FUSED_LOSS(*inputs, *wanted)
        return losses, grad_hidden if wanted[0] else None, grad_weight if wanted[1] else None
    given = losses, grad_hidden, grad_weight
    made = _fused_results(hidden, weight, wanted[0] and grad_hidden is None, wanted[1] and grad_weight is None)
    results = [new if each is None else each for each, new in zip(given, made, strict=True)]
    FUSED_LOSS_IN_PLACE(*inputs, *results)
    return tuple(results)


def global_grad_norm(grads: Tensor | Iterable[Tensor | None], *, out: Tensor | None = None) -> Tensor:
    listed = [grads] if isinstance(grads, Tensor) else list(grads)
    tensors = [grad for grad in listed if isinstance(grad, Tensor)]
    if not tensors or not all(isinstance(grad, Tensor) or grad is None for grad in listed):
        return optimizer.global_grad_norm(listed, out=out)  # which gives 0, or says what is wrong
    if out is None:
        out = tensors[0].new_empty((), dtype=torch.float32)
    GRAD_NORM_IN_PLACE(tensors, out)
    return out


def _fused_results(hidden: Tensor, weight: Tensor, for_hidden: bool, for_weight: bool) -> tuple[Any, ...]:
    return (
        hidden.new_empty(hidden.shape[:-1], dtype=torch.float32),
        hidden.new_empty(hidden.shape) if for_hidden else None,
        hidden.new_empty(weight.shape, dtype=torch.float32) if for_weight else None,
    )


def _fused_loss_into(hidden: Tensor, weight: Tensor, targets: Tensor, *others: Any) -> None:
    names = "grad_losses", "ignore_index", "label_smoothing", "chunk_size", "skip_invalid", *FUSED_RESULTS
    loss.fused_linear_cross_entropy(hidden, weight, targets, with_grad=False, **dict(zip(names, others, strict=True)))


def _fused_loss(hidden: Tensor, weight: Tensor, targets: Tensor, *others: Any, is_fake: bool = False) -> Any:
    """A gradient that is not wanted is an empty tensor."""
    loss.check_projection(hidden, weight, targets)
    results = _fused_results(hidden, weight, *others[-2:])
    if not is_fake:
        _fused_loss_into(hidden, weight, targets, *others[:-2], *results)
    return tuple(hidden.new_empty(0) if result is None else result for result in results)


def _grad_norm_into(grads: Sequence[Tensor], out: Tensor) -> None:
    optimizer.global_grad_norm(grads, out=out)


FUSED_RESULTS = "losses", "grad_hidden", "grad_weight"
_FUSED_INPUTS = (
    "Tensor hidden, Tensor weight, Tensor targets, Tensor? grad_losses, "
    "SymInt ignore_index, float label_smoothing, SymInt? chunk_size, bool skip_invalid"
)
_FUSED_OUTPUTS = "Tensor(a!) losses, Tensor(b!)? grad_hidden, Tensor(c!)? grad_weight"
FUSED_LOSS = define(
    f"fused_linear_cross_entropy({_FUSED_INPUTS}, bool for_hidden, bool for_weight) -> (Tensor, Tensor, Tensor)",
    _fused_loss,
    functools.partial(_fused_loss, is_fake=True),
)
FUSED_LOSS_IN_PLACE = define(
    f"fused_linear_cross_entropy_({_FUSED_INPUTS}, {_FUSED_OUTPUTS}) -> ()", _fused_loss_into, no_results
)
GRAD_NORM_IN_PLACE = define("global_grad_norm_(Tensor[] grads, Tensor(a!) out) -> ()", _grad_norm_into, no_results)

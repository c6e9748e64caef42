"""The functions that run several kernels, each as one torch operator."""

import functools
from typing import Any

from torch import Tensor

from opengemm.ops.fused_loss import check_projection, new_results, write_results
from opengemm.ops.optimizer import write_grad_norm
from opengemm.pytorch.library import define, no_results


def _fused_loss(hidden: Tensor, weight: Tensor, targets: Tensor, *others: Any, is_fake: bool = False) -> Any:
    """A gradient that is not wanted is an empty tensor."""
    check_projection(hidden, weight, targets)
    results = new_results(hidden, weight, *others[-2:])
    if not is_fake:
        write_results(hidden, weight, targets, *others[:-2], *results)
    return tuple(hidden.new_empty(0) if result is None else result for result in results)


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
    f"fused_linear_cross_entropy_({_FUSED_INPUTS}, {_FUSED_OUTPUTS}) -> ()", write_results, no_results
)
GRAD_NORM_IN_PLACE = define("global_grad_norm_(Tensor[] grads, Tensor(a!) out) -> ()", write_grad_norm, no_results)

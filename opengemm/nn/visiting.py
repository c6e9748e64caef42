"""Runs a model on a device that has no room for all its floats."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from opengemm.nn import roles


@contextlib.contextmanager
def visiting(model: Module, layers: Collection[Module], device: torch.device) -> Iterator[None]:
    """Moves the model for good, but for the weights of `layers`. Within it, those come for each call of their layer."""
    homes: dict[Module, dict[Any, Tensor]] = {
        layer: {weight: weight.data for weight in layer.parameters(recurse=False) if _is_weight(layer, weight)}
        for layer in set(layers).difference(roles.tied(model))
    }
    staying = {weight for weights in homes.values() for weight in weights}
    model._apply(lambda tensor: tensor if tensor in staying else tensor.to(device))

    def come(layer: Module, *_: object) -> None:
        for weight, home in homes[layer].items():
            weight.data = home.to(device)

    def leave(layer: Module, *_: object) -> None:
        for weight, home in homes[layer].items():
            weight.data = home

    with contextlib.ExitStack() as hooks:
        for layer in homes:
            hooks.enter_context(layer.register_forward_pre_hook(come))
            hooks.enter_context(layer.register_forward_hook(leave, always_call=True))
        yield


def _is_weight(layer: Module, parameter: Tensor) -> bool:
    """The biases of stacked experts are matrices too."""
    return parameter.ndim == max(each.ndim for each in layer.parameters(recurse=False))

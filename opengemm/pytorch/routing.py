"""The one rule for whether a call's tensors may be launched on directly. Dynamo traces its first lines."""

from collections.abc import Callable, Iterable, Mapping
from types import NoneType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._ops import _len_torch_dispatch_stack_pre_dispatch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext

from opengemm.formats.weights import QuantizedWeight
from opengemm.pytorch.diversion import through_autograd, through_dispatcher

Route = Callable[..., Any]

_PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_PLAIN_VALUES = frozenset({NoneType, bool, int, float, str, dict, torch.dtype})


def route_for(values: list[Any]) -> Route | None:
    """The way that a call with these arguments must take, or None if no part of torch has to see it.
    `values` is used up.

    Whichever way it takes, the launch itself checks that each tensor is dense and has its memory.
    """
    if (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or (_python_dispatch._is_in_torch_dispatch_mode and _len_torch_dispatch_stack_pre_dispatch())
        or (_is_torch_function_mode_enabled() and not _only_sets_the_default_device())
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return through_dispatcher
    if _is_tracing():
        raise RuntimeError("torch.jit.trace cannot record opengemm's kernels; use torch.export or torch.compile")
    route = None
    for value in values:
        kind = type(value)
        if kind in _PLAIN_TENSORS:
            if value.requires_grad and is_grad_enabled():
                route = through_autograd
        elif kind is QuantizedWeight:
            values += value.data, value.scales, value.factors
        elif kind not in _PLAIN_VALUES:
            inner = _route_within(value)
            if inner is through_dispatcher:
                return inner
            route = route or inner
    return route


def _only_sets_the_default_device() -> bool:
    return all(type(mode) is DeviceContext for mode in _get_current_function_mode_stack())


def _route_within(value: object) -> Route | None:
    if isinstance(value, list | tuple):
        return route_for(list(value))
    # A tensor subclass is among the iterables. The others may hold any tensor, and some can be read only once.
    return through_dispatcher if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else None

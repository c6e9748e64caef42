"""The functions that users call. Each goes straight to its kernel, unless some part of torch has to see the call."""

import functools
from collections.abc import Callable, Iterable, Mapping
from types import NoneType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from opengemm.core.dispatch import Diversion
from opengemm.formats.weights import QuantizedWeight
from opengemm.ops import loss, optimizer
from opengemm.ops.declared import DECLARED
from opengemm.ops.gemm.api import gemm, grouped_gemm, linear
from opengemm.pytorch import composites
from opengemm.pytorch.autocast import cast_arguments, casting_for
from opengemm.pytorch.diversion import through_autograd, through_dispatcher

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_PLAIN_VALUES = frozenset({QuantizedWeight, NoneType, bool, int, float, str, dict, torch.dtype})


def _public(function: Function, diverted: Callable[..., Any] | None = None) -> Function:
    casting = casting_for(function)

    def call(*arguments: Any, **named: Any) -> Any:
        if casting and (is_dynamo_compiling() or _is_any_autocast_enabled()):
            arguments, named = cast_arguments(casting, arguments, named)
        route: Callable[..., Any] = through_dispatcher
        if not is_dynamo_compiling() and not _len_torch_dispatch_stack():
            values = (*arguments, *named.values()) if named else arguments
            if forward_ad._current_level >= 0 and any(map(_has_tangent, values)):
                raise RuntimeError(f"og.{function.__name__} has no forward-mode derivative")
            for value in values:  # the usual call, for which a loop is quicker than the general tests below
                kind = type(value)
                if value.requires_grad and is_grad_enabled() if kind in _PLAIN_TENSORS else kind not in _PLAIN_VALUES:
                    break
            else:
                return function(*arguments, **named)
            if not any(map(_needs_dispatcher, values)):
                if not any(map(_needs_autograd, values)):
                    return function(*arguments, **named)
                route = through_autograd
        if diverted is not None:
            return diverted(*arguments, **named)
        return function(*arguments, **{**named, "config": Diversion(route, named.get("config"))})

    # Dynamo counts recompilations by code object, so each function needs its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    functools.update_wrapper(call, function).__module__ = "opengemm"  # where pickle finds it
    return cast(Function, call)


def _has_tangent(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_tangent, value))
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def _needs_autograd(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and is_grad_enabled()


def _needs_dispatcher(value: object) -> bool:
    """A tensor subclass does. So may the tensors of a list, and those of other iterables, some of which read once."""
    if isinstance(value, Tensor):
        return type(value) not in _PLAIN_TENSORS
    if isinstance(value, list | tuple):
        return any(_needs_dispatcher(each) or _needs_autograd(each) for each in value)
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)


_WITH_CONFIG: list[Callable[..., Any]] = [gemm, grouped_gemm, linear, *(op.function for op in DECLARED.values())]
PUBLIC: dict[str, Callable[..., Any]] = {
    **{function.__name__: _public(function) for function in _WITH_CONFIG},
    "fused_linear_cross_entropy": _public(loss.fused_linear_cross_entropy, composites.fused_linear_cross_entropy),
    "global_grad_norm": _public(optimizer.global_grad_norm, composites.global_grad_norm),
}

"""The functions that users call. Each goes straight to its kernel, unless some part of torch has to see the call."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from torch import Tensor
from torch._C import _is_any_autocast_enabled

from opengemm.dispatch.arguments import NoMemoryError, require_memory
from opengemm.dispatch.eager import Diversion
from opengemm.ops import loss, optimizer
from opengemm.ops.declared import DECLARED
from opengemm.ops.gemm.api import gemm, grouped_gemm, linear
from opengemm.pytorch import composites
from opengemm.pytorch.autocast import Casting, cast_arguments, casting_for
from opengemm.pytorch.diversion import through_dispatcher
from opengemm.pytorch.routing import route_for

Function = TypeVar("Function", bound=Callable[..., Any])


def _public(function: Function, casting: Casting | None) -> Function:
    diverted = _COMPOSITES.get(function)

    def call(*arguments: Any, **named: Any) -> Any:
        route = route_for([*arguments, *named.values()] if named else [*arguments])
        if casting and (route is through_dispatcher or _is_any_autocast_enabled()):
            arguments, named = cast_arguments(casting, arguments, named, route is not through_dispatcher)
        try:
            if route is None:
                return function(*arguments, **named) if named else function(*arguments)
            if diverted is not None:
                return diverted(*arguments, **named)
            return function(*arguments, **{**named, "config": Diversion(route, named.get("config"))})
        except NoMemoryError as error:
            raise error if route is through_dispatcher else _as_called(error, function, arguments, named) from None

    # Dynamo counts recompilations by code object, so each function needs its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    functools.update_wrapper(call, function).__module__ = "opengemm"  # where pickle finds it
    return cast(Function, call)


def _as_called(
    error: NoMemoryError, function: Callable[..., Any], arguments: Sequence[Any], named: Mapping[str, Any]
) -> NoMemoryError:
    """With the caller's name for the tensor: `linear` has a weight where its kernel has b."""
    given = inspect.signature(function).bind(*arguments, **named).arguments
    try:
        require_memory(**{name: value for name, value in given.items() if isinstance(value, Tensor)})
    except NoMemoryError as renamed:
        return renamed
    return error


_COMPOSITES: dict[Callable[..., Any], Callable[..., Any]] = {
    loss.fused_linear_cross_entropy: composites.fused_linear_cross_entropy,
    optimizer.global_grad_norm: composites.global_grad_norm,
}
_FUNCTIONS: list[Callable[..., Any]] = [gemm, grouped_gemm, linear, *(op.function for op in DECLARED.values())]
_FUNCTIONS += _COMPOSITES

PUBLIC = {function.__name__: _public(function, casting_for(function)) for function in _FUNCTIONS}
# The same functions for the adapters, whose originals know nothing of autocast.
UNCAST = SimpleNamespace(**{function.__name__: _public(function, None) for function in _FUNCTIONS})

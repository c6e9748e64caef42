"""The one way into an operator. A call launches its kernel directly, unless some part of torch has to see it.

Dynamo traces `run`, and the first lines of `way_for`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._ops import _len_torch_dispatch_stack_pre_dispatch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext

from opengemm.dispatch.eager import launch
from opengemm.spec.op import Op

Knobs = Mapping[str, Any] | None  # a config to use instead of the stored or tuned one

DIRECT, AUTOGRAD, DISPATCHER = "direct", "autograd", "dispatcher"


def run(op: Op[Any], tensors: Sequence[Any], options: tuple[Any, ...], config: Knobs = None) -> Any:
    """Calls an operator, and returns its outputs. `tensors` and `options` are in the order of their declaration."""
    way = way_for(tensors)
    if way == DIRECT and not _is_any_autocast_enabled():
        return launch(op, tensors, options, config)
    in_torch = op.in_torch
    if in_torch is None:
        raise RuntimeError(f"torch has to see this call of {op.name}, so pass the operator to og.register first")
    if way == DISPATCHER:
        return in_torch.through_dispatcher(in_torch.cast(tensors, options), options, config)
    if _is_any_autocast_enabled():
        tensors = in_torch.cast(tensors, options)
    return launch(op, tensors, options, config) if way == DIRECT else in_torch.recorded(tensors, options, config)


def way_for(tensors: Sequence[Any]) -> str:
    """AUTOGRAD if only a gradient has to be recorded, and DISPATCHER for tracing, modes and subclasses.

    Whichever way a call takes, the launch itself checks that each argument is a dense tensor, and has its memory.
    """
    if (
        is_dynamo_compiling()
        or (_len_torch_dispatch_stack() and not _no_mode_needs_our_calls())
        or (_python_dispatch._is_in_torch_dispatch_mode and _len_torch_dispatch_stack_pre_dispatch())
        or (_is_torch_function_mode_enabled() and not _only_sets_the_default_device())
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return DISPATCHER
    if _is_tracing():
        raise RuntimeError("torch.jit.trace cannot record opengemm's kernels; use torch.export or torch.compile")
    way = DIRECT
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) is Tensor or type(tensor) is Parameter:
            if tensor.requires_grad and is_grad_enabled():
                way = AUTOGRAD
        elif isinstance(tensor, Tensor):
            return DISPATCHER
    return way


def _no_mode_needs_our_calls() -> bool:
    return all(getattr(mode, "ignores_opengemm", False) for mode in _python_dispatch._get_current_dispatch_mode_stack())


def _only_sets_the_default_device() -> bool:
    return all(type(mode) is DeviceContext for mode in _get_current_function_mode_stack())

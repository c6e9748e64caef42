"""Which arguments autocast converts. Dynamo traces this file."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opengemm.dispatch.arguments import require_memory, require_tensors
from opengemm.ops.declared.types import FLOAT_DTYPES

# Products and attention run in autocast's type.
_LOWERED = {
    "gemm": "a b",
    "grouped_gemm": "a b",
    "linear": "x weight",
    "fused_linear_cross_entropy": "hidden weight",
    "flash_attn": "q k v",
    "flash_attn_varlen": "q k v",
    "paged_attn_decode": "q",
    "mla_decode": "q_nope q_pe",
    "gated_delta_rule": "q k v",
    "kda": "q k v",
}
# These then meet f32 beside that type, as in a residual stream, and run in the wider.
_WIDENED = {
    "add": "a b",
    "mul": "a b",
    "axpby": "a b",
    "swiglu": "gate up",
    "geglu": "gate up",
    "rms_norm_residual": "x residual",
}
# A call that names its format, or gives a tensor to write, has chosen its types.
_EXPLICIT = ("atype", "btype", "out", "residual_out", "grad_hidden")


class Casting(NamedTuple):
    parameters: tuple[str, ...]
    operands: tuple[str, ...]
    widens: bool


def casting_for(function: Callable[..., Any]) -> Casting | None:
    name = function.__name__
    operands = _LOWERED.get(name) or _WIDENED.get(name)
    if operands is None:
        return None
    return Casting(tuple(inspect.signature(function).parameters), tuple(operands.split()), name in _WIDENED)


def autocast_type(tensor: Tensor) -> torch.dtype:
    """The type in which this tensor enters a product."""
    device = tensor.device.type
    is_cast = tensor.dtype in FLOAT_DTYPES and device in ("cuda", "cpu") and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype


def cast_arguments(
    casting: Casting, arguments: tuple[Any, ...], named: dict[str, Any], are_plain: bool
) -> tuple[Any, Any]:
    given = {**{name: arguments[i] for i, name in enumerate(casting.parameters[: len(arguments)])}, **named}
    names = [
        name for name in casting.operands if isinstance(given.get(name), Tensor) and given[name].dtype in FLOAT_DTYPES
    ]
    if not names or any(given.get(name) is not None for name in _EXPLICIT):
        return arguments, named
    first = given[names[0]]
    if first.device.type not in ("cuda", "cpu") or not torch.is_autocast_enabled(first.device.type):
        return arguments, named
    if casting.widens:
        dtype = first.dtype if all(given[name].dtype == first.dtype for name in names) else torch.float32
    else:
        dtype = autocast_type(first)
    if are_plain:  # a cast would read a freed storage, as a kernel would
        require_memory(**require_tensors(**{name: given[name] for name in names if given[name].dtype != dtype}))
    places = [casting.parameters.index(name) for name in names]
    return (
        tuple(value.to(dtype) if place in places else value for place, value in enumerate(arguments)),
        {name: value.to(dtype) if name in names else value for name, value in named.items()},
    )

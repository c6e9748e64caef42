"""Turns a call to a declared operator into one that torch sees.

Dynamo traces this file and the operators' functions. That of torch 2.8 takes no union in `isinstance`.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import index
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from opengemm.dispatch.arguments import named_tensors
from opengemm.pytorch.schemas import SCHEMAS, Setting
from opengemm.spec.fields import format_fields, to_fields
from opengemm.spec.kernel import Config
from opengemm.spec.op import Op, as_result

_BACKWARD_NEEDS_LSE = ("flash_attn", "flash_attn_varlen")

EAGER_FUNCTIONS: dict[str, Callable[..., Any]] = {}  # of the differentiable operators; registration fills it


def through_autograd(op: Op[Any], tensors: Sequence[Any], options: tuple[Any, ...], config: Any) -> Any:
    """For a call that only autograd has to see."""
    return through_dispatcher(op, tensors, options, config, EAGER_FUNCTIONS.get(op.name))


def through_dispatcher(
    op: Op[Any], tensors: Sequence[Any], options: tuple[Any, ...], config: Any, functional: Any = None
) -> Any:
    """Takes and returns what `eager.run` does."""
    schemas = SCHEMAS[op.name]
    if not is_dynamo_compiling():
        named_tensors(op, tensors)  # for its complaints, which are clearer than the dispatcher's
    values = [_in_schema(setting, value) for setting, value in zip(schemas.settings, options, strict=True)]
    arguments = dict(zip(schemas.names, [*tensors, *values], strict=True))
    for slot in schemas.slots:
        if not slot.optional and arguments[slot.name] is None:
            raise TypeError(f"{slot.name} must be a torch.Tensor, got None")
    outputs = schemas.outputs_of(arguments)

    if schemas.has_functional and all(arguments[name] is None for name in schemas.written):
        if op.name in _BACKWARD_NEEDS_LSE and torch.is_grad_enabled() and any(x.requires_grad for x in tensors[:3]):
            arguments["with_lse"] = True
        inputs = [arguments[name] for name in schemas.names if name not in schemas.written]
        operator = getattr(torch.ops.opengemm, op.name).default if functional is None else functional
        names, results = schemas.results, operator(*inputs, _knobs(config))
    else:
        operator = getattr(torch.ops.opengemm, f"{op.name}_").default
        names, results = schemas.results_in_place, operator(*arguments.values(), _knobs(config))
    made = dict(zip(names, (results,) if len(names) == 1 else results or (), strict=True))
    return as_result([made[name] if arguments[name] is None else arguments[name] for name in outputs])


def _in_schema(setting: Setting, value: Any) -> Any:
    if value is None and setting.type.endswith("?"):
        return None
    if setting.type == "str?":
        name = value if isinstance(value, (str, torch.dtype)) else getattr(value, "name", value)
        return str(name).removeprefix("torch.")
    if is_dynamo_compiling() or isinstance(value, (torch.SymInt, torch.SymFloat)):
        # Parsing would fix a symbolic value, so it waits for the real call. Only a seed may be beyond int64.
        return value - 2**64 if setting.type == "SymInt?" and value is not None and 2**63 <= value < 2**64 else value
    return setting.parse(setting.name, value)


def _knobs(config: Any) -> str | None:
    if config is None:
        return None
    if not isinstance(config, (Mapping, Config)):
        raise TypeError(f"config must be a dict of knobs, got {type(config).__name__}")
    knobs = to_fields(config) if isinstance(config, Config) else config
    # Dynamo may have made an integer symbolic, and `index` fixes it again.
    return format_fields({name: index(value) if type(value) is int else value for name, value in knobs.items()})

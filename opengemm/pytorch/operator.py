"""An operator as torch sees it: in autocast, in autograd and in `torch.ops.opengemm`.

Dynamo traces this file and the operators' functions. That of torch 2.8 takes no union in `isinstance`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import index
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from opengemm.dispatch.arguments import named_tensors
from opengemm.dispatch.autocast import lowered, widened
from opengemm.dispatch.eager import launch
from opengemm.pytorch.autograd import Gradient, differentiate
from opengemm.pytorch.implementations import Implementation
from opengemm.pytorch.library import define
from opengemm.pytorch.refusals import refuse_in_place
from opengemm.pytorch.schemas import Schemas, Setting
from opengemm.spec.fields import format_fields, to_fields
from opengemm.spec.kernel import Config
from opengemm.spec.op import Op, as_result

# Products and attention run in autocast's type.
_LOWERED = {
    "gemm": "a b",
    "grouped_gemm": "a b",
    "gemm_dynamic_k": "a b",
    "flash_attn": "q k v",
    "flash_attn_varlen": "q k v",
    "attn_decode": "q",
    "paged_attn_decode": "q",
    "mla_decode": "q_nope q_pe",
    "gated_delta_rule": "q k v",
    "kda": "q k v",
}
# These then meet f32 beside that type, and run in the wider.
_WIDENED = {
    "add": "a b",
    "mul": "a b",
    "axpby": "a b",
    "swiglu": "gate up",
    "geglu": "gate up",
    "rms_norm_residual": "x residual",
}
# A call that names its format, or gives a tensor to write, has chosen its types.
_EXPLICIT = ("atype", "btype", "out", "residual_out")


class TorchOperator:
    """Making one defines its operators. Each method takes what `routing.run` does."""

    def __init__(self, op: Op[Any], gradient: Gradient | None, name: str = "") -> None:
        """`name` is for `torch.ops`, if that cannot be the operator's own."""
        self._op, self._schemas = op, (schemas := Schemas(op, name))
        self._cast = {**_LOWERED, **_WIDENED}.get(op.name, "").split()
        self._written = [op.tensor_names.index(name) for name in schemas.written]
        self._read = [place for place in range(len(op.tensor_names)) if place not in self._written]
        self._flag_for_backward = gradient.needs if gradient else ""
        self._record = None
        if schemas.has_functional:
            functional = Implementation(op, schemas, in_place=False)
            operator = define(schemas.functional(), functional.real, functional.fake)
            record = differentiate(operator, schemas.results, gradient)
            self._record = record if gradient else None
        in_place = Implementation(op, schemas, in_place=True)
        operator = define(schemas.in_place(), in_place.real, in_place.fake)
        refuse_in_place(operator, op.name if schemas.has_functional else f"{op.name}_", gradient is not None)

    def cast(self, tensors: Sequence[Any], options: tuple[Any, ...]) -> Sequence[Any]:
        if not self._cast:
            return tensors
        arguments = self._by_name(tensors, options)
        if any(arguments.get(name) is not None for name in _EXPLICIT):
            return tensors
        convert = widened if self._op.name in _WIDENED else lowered
        converted = dict(zip(self._cast, convert(**{name: arguments[name] for name in self._cast}), strict=True))
        return [converted.get(name, arguments[name]) for name in self._op.tensor_names]

    def recorded(self, tensors: Sequence[Any], options: tuple[Any, ...], config: Any) -> Any:
        """On plain tensors. It keeps clear of the dispatcher, which would double the host's time."""
        op, schemas, record = self._op, self._schemas, self._record
        if record is None or [place for place in self._written if tensors[place] is not None]:
            return self.through_dispatcher(tensors, options, config)
        inputs = [tensors[place] for place in self._read]
        if len(schemas.results) == 1:
            return record(partial(launch, op, tensors, options, config), schemas.results, options, *inputs)
        arguments = self._by_name(tensors, options)
        wanted = schemas.outputs_of(arguments)
        if self._flag_for_backward:
            arguments[self._flag_for_backward] = True
        names, options = schemas.outputs_of(arguments), tuple(arguments[name] for name in op.option_names)
        results = record(partial(launch, op, tensors, options, config), names, options, *inputs)
        return results if names == wanted else as_result([results[names.index(name)] for name in wanted])

    def through_dispatcher(self, tensors: Sequence[Any], options: tuple[Any, ...], config: Any) -> Any:
        op, schemas = self._op, self._schemas
        if not is_dynamo_compiling():
            named_tensors(op, tensors)  # for its complaints, which are clearer than the dispatcher's
        values = [_in_schema(setting, value) for setting, value in zip(schemas.settings, options, strict=True)]
        arguments = self._by_name(tensors, values)
        for slot in schemas.slots:
            if not slot.optional and arguments[slot.name] is None:
                raise TypeError(f"{slot.name} must be a torch.Tensor, got None")
        outputs = schemas.outputs_of(arguments)

        if schemas.has_functional and all(arguments[name] is None for name in schemas.written):
            is_tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
            if self._flag_for_backward and is_tracked:
                arguments[self._flag_for_backward] = True
            inputs = [arguments[name] for name in schemas.names if name not in schemas.written]
            names, results = schemas.results, getattr(torch.ops.opengemm, schemas.name).default(*inputs, _knobs(config))
        else:
            operator = getattr(torch.ops.opengemm, f"{schemas.name}_").default
            names, results = schemas.results_in_place, operator(*arguments.values(), _knobs(config))
        made = dict(zip(names, (results,) if len(names) == 1 else results or (), strict=True))
        return as_result([made[name] if arguments[name] is None else arguments[name] for name in outputs])

    def _by_name(self, tensors: Sequence[Any], options: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._schemas.names, [*tensors, *options], strict=True))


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

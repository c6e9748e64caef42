"""The schemas that a declaration gives.

`name` allocates the outputs. `name_` writes the tensors that it is given, and allocates the other outputs. Each takes
the declared tensors, then the options, then the config. An output that it does not allocate is an empty tensor.
"""

import itertools
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from opengemm.ops.declared import FLAG, SIZE, TYPE, Choice, Extra, Input, Operator, Option, Output, Real, Updated, Whole
from opengemm.ops.gemm import epilogue_arguments
from opengemm.ops.gemm.op import Gemm
from opengemm.spec.fields import whole_number
from opengemm.spec.op import Op


class Slot(NamedTuple):
    """A tensor, in plain values, which dynamo reads cheaply."""

    name: str
    optional: bool
    written: bool
    allocated: bool  # unless it is given
    when: str  # the tensor or the flag without which it is not


class Setting(NamedTuple):
    name: str
    type: str  # in a schema
    parse: Callable[[str, Any], Any]


class Schemas:
    def __init__(self, op: Op[Any], name: str = "") -> None:
        self.name = name or op.name
        if isinstance(op, Operator):
            self.slots = tuple(map(_slot, op.tensors))
            self.settings = tuple(itertools.starmap(_setting, op.options.items()))
        else:
            assert isinstance(op, Gemm)
            self.slots = tuple(_gemm_slot(op, name) for name in op.tensor_names)
            self.settings = tuple(map(_gemm_setting, op.option_names))
        self.names = (*op.tensor_names, *op.option_names)
        self.written = tuple(slot.name for slot in self.slots if slot.written)
        self.results = tuple(slot.name for slot in self.slots if slot.allocated)
        self.results_in_place = self.results if len(self.written) > 1 else ()
        self.has_functional = all(slot.optional for slot in self.slots if slot.written)

    def functional(self) -> str:
        return self._schema(self.name, [slot for slot in self.slots if not slot.written], self.results)

    def in_place(self) -> str:
        return self._schema(f"{self.name}_", self.slots, self.results_in_place)

    def outputs_of(self, arguments: dict[str, Any]) -> list[str]:
        """What a call returns for these tensors and options, by name."""
        outputs = []
        for slot in self.slots:
            condition = arguments[slot.when] if slot.when else True
            is_wanted = isinstance(condition, torch.Tensor) or bool(condition)
            if slot.written and (arguments[slot.name] is not None or (slot.allocated and is_wanted)):
                outputs.append(slot.name)
        return outputs

    def _schema(self, name: str, slots: Sequence[Slot], results: Sequence[str]) -> str:
        tensors = [
            f"Tensor{f'({alias}!)' * slot.written}{'?' * slot.optional} {slot.name}"
            for slot, alias in zip(slots, string.ascii_lowercase, strict=False)
        ]
        arguments = [*tensors, *(f"{each.type} {each.name}" for each in self.settings), "str? config"]
        returns = "Tensor" if len(results) == 1 else f"({', '.join(['Tensor'] * len(results))})"
        return f"{name}({', '.join(arguments)}) -> {returns}"


def _slot(tensor: Input) -> Slot:
    if isinstance(tensor, Output):
        return Slot(tensor.name, True, True, True, tensor.when)
    return Slot(tensor.name, tensor.optional, isinstance(tensor, Updated), False, "")


def _setting(name: str, kind: Option) -> Setting:
    if isinstance(kind, Choice):
        return Setting(name, type(kind.values[0]).__name__, kind.parse)
    if isinstance(kind, Real | Whole):
        return Setting(name, "float?" if isinstance(kind, Real) else "SymInt?", kind.parse)
    if isinstance(kind, Extra):
        first, *others = (_setting(name, part).type for part in kind.parts.values())
        return Setting(name, first.replace("?", "[]?") if others else first, kind.parse)
    assert kind is SIZE or kind is TYPE
    return Setting(name, "SymInt?", whole_number) if kind is SIZE else Setting(name, "str?", _as_it_is)


def _gemm_slot(op: Gemm, name: str) -> Slot:
    if name in op.outputs:
        return _slot(Output(name, "", when="" if name == "out" else f"with_{name}"))
    return _slot(Input(name, "", optional=name not in op.required))


def _gemm_setting(name: str) -> Setting:
    if name in ("alpha", "beta"):
        return Setting(name, "float", epilogue_arguments.factor)
    if name == "gate_constants":
        return _setting(name, epilogue_arguments.GATE_CONSTANTS)
    return _setting(name, TYPE if name.endswith("type") or name in ("activation", "gate_layout") else FLAG)


def _as_it_is(name: str, value: Any) -> Any:
    return value

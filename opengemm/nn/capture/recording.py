"""The operators that a function ran, as a list that can be run again with none of its Python."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from opengemm.spec.layout import Layout

aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_SEQUENCES = (tuple, list)


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for a tensor that one of the operators made."""

    layout: Layout


class Operation(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Value | None]
    writes: bool = False  # to one of its arguments

    def reads(self) -> list[Value]:
        return [each for each in _leaves((*self.args, *self.kwargs.values())) if isinstance(each, Value)]


class CannotReplay(Exception):
    """The message says why."""


def record(function: Callable[[], object], device: torch.device) -> list[Operation]:
    """Runs a function that leaves its results in tensors which outlive it. What does not lead to those is left out."""
    reads = _HostReads()
    with reads if device.type == "cpu" else contextlib.nullcontext(), _Recorder(device) as recorder:
        function()
    if obstacles := [*recorder.obstacles, *reads.obstacles]:
        raise CannotReplay(obstacles[0])
    needed, kept = set[Value | None](), list[Operation]()
    for operation in reversed(recorder.operations):
        if operation.writes or not needed.isdisjoint(operation.results):
            needed.update(operation.reads())
            kept.append(operation)
    return kept[::-1]


def replay(operations: list[Operation]) -> None:
    reads = [each.reads() for each in operations]
    last_reader = {value: operation for operation, values in zip(operations, reads, strict=True) for value in values}
    tensors: dict[Value | None, Any] = {}
    for operation, values in zip(operations, reads, strict=True):
        args, kwargs = _mapped((operation.args, operation.kwargs), Value, tensors.__getitem__)
        tensors.update(zip(operation.results, _leaves(operation.function(*args, **kwargs)), strict=True))
        for value in values:
            if last_reader[value] is operation:
                tensors.pop(value, None)


class _Recorder(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.operations, self.obstacles = list[Operation](), list[str]()
        self._device, self._values = device, WeakIdKeyDictionary()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is aten.lift_fresh.default:  # a constant, which a later step may write to
            operator = aten.clone.default
        kwargs = kwargs or {}
        returned = operator(*args, **kwargs)
        given, named = _mapped((args, kwargs), Tensor, lambda x: self._values.get(x, x))
        results = list(map(_value_for, _leaves(returned)))
        self._values.update((x, value) for x, value in zip(_leaves(returned), results, strict=True) if value)
        self.operations.append(Operation(operator, given, named, results, operator._schema.is_mutable))
        if self._needs_the_host(operator, (*args, *kwargs.values()), returned):
            self.obstacles.append(f"{operator.overloadpacket.__name__} needs the host")
        return returned

    def _needs_the_host(self, operator: Any, arguments: Any, returned: Any) -> bool:
        if operator.overloadpacket in _INDEXING:
            indices = [each for each in arguments[1] if each is not None]
            return any(each.dtype in (torch.bool, torch.uint8) or each.device != self._device for each in indices)
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
            return True
        devices = {each.device for each in _leaves(returned) if isinstance(each, Tensor)}
        if self._device in devices:  # such as torch's attention, which also returns a seed that is on the host
            devices = {self._device}
        # A kernel takes a number of the host's by value. A copy would read it at each replay.
        takes_numbers = operator.overloadpacket not in (aten._to_copy, aten.copy_)
        given = (each for each in _leaves(arguments) if isinstance(each, Tensor))
        devices |= {each.device for each in given if each.ndim or not takes_numbers or not each.is_cpu}
        writes_elsewhere = operator._schema.is_mutable and devices != {self._device}
        return operator.namespace == "c10d" or len(devices) > 1 or writes_elsewhere


class _HostReads(TorchFunctionMode):
    """In the simulator these reach no operator, since the values are on the host already."""

    def __init__(self) -> None:
        self.obstacles = list[str]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.cpu):
            self.obstacles.append(f"{function.__name__} needs the host")
        return function(*args, **(kwargs or {}))


def _value_for(result: object) -> Value | None:
    return Value(Layout(tuple(result.shape), result.stride(), result.dtype)) if isinstance(result, Tensor) else None


def _leaves(value: Any) -> Iterator[Any]:
    for each in value if isinstance(value, _SEQUENCES) else [value]:
        if isinstance(each, _SEQUENCES):
            yield from _leaves(each)
        else:
            yield each


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Several times quicker than torch's pytrees, which a step of a thousand operators notices."""
    if isinstance(value, dict):
        return {name: _mapped(each, kind, change) for name, each in value.items()}
    if isinstance(value, _SEQUENCES):
        return type(value)([_mapped(each, kind, change) for each in value])
    return change(value) if isinstance(value, kind) else value

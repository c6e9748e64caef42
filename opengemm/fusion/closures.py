"""Takes the tensors out of a closure. A model that defines its function anew in each call then needs one trace."""

import dis
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opengemm.expr.names import Names
from opengemm.fusion.reachable import contents

_BY_VALUE = (type(None), bool, int, str, torch.dtype, torch.device, types.CodeType)


class _Itself:
    """Keeps an object alive, and compares by a key."""

    def __init__(self, value: object, key: object) -> None:
        self.value, self._key = value, key

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other._key == self._key


class Outline(NamedTuple):
    """A value without its tensors. Outlines are equal if only those and its passing objects differ."""

    make: Callable[..., Any] | None  # from its parts. None is a tensor, whose one part is its name
    parts: tuple[Any, ...]

    def filled(self, tensors: Mapping[str, Any]) -> Any:
        if self.make is None:
            return tensors.get(self.parts[0])
        return self.make(*(each.filled(tensors) if isinstance(each, Outline) else each for each in self.parts))


class Outliner:
    def __init__(self, names: Names) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.passing: list[object] = []  # they may hold a batch, so a cache must not collect them
        self._names, self._entered = names, set[int]()

    def outline(self, value: Any, name: str) -> Outline:
        kind = type(value)
        if isinstance(value, Tensor):
            self.tensors[name := self._names.new(name)] = value
            return Outline(None, (name,))
        if kind in _BY_VALUE:
            return Outline(_second, (kind, value))
        if kind is float:
            return Outline(float, (repr(value),))
        if kind is tuple:
            return Outline(_tuple, tuple(self.outline(each, name) for each in value))
        if kind is types.MethodType:
            return Outline(kind, (self.outline(value.__func__, name), self.outline(value.__self__, name)))
        if kind is functools.partial:
            parts = self.outline(value.func, name), self.outline(value.args, "table"), self._dict(value.keywords)
            return Outline(_partial, parts)
        if kind is types.FunctionType and _can_be_copied(value) and id(value) not in self._entered:
            return self._function(value)
        if isinstance(value, torch.nn.Module | type | types.ModuleType):
            return Outline(_value_of, (_Itself(value, id(value)),))
        self.passing.append(value)
        return Outline(_value_of, (_Itself(value, value.__code__ if kind is types.FunctionType else kind),))

    def _function(self, function: types.FunctionType) -> Outline:
        self._entered.add(id(function))  # it may name itself
        code, defaults = function.__code__, function.__defaults__ or ()
        cells = dict(zip(code.co_freevars, map(contents, function.__closure__ or ()), strict=True))
        by_name = dict(zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False))
        parts = map(self._dict, (cells, by_name, function.__kwdefaults__ or {}))
        return Outline(_function, (code, _Itself(function.__globals__, id(function.__globals__)), *parts))

    def _dict(self, values: Mapping[str, Any]) -> Outline:
        return Outline(_dict, (tuple(values), *(self.outline(each, name) for name, each in values.items())))


def _can_be_copied(function: types.FunctionType) -> bool:
    return not vars(function) and not _writes_its_closure(function.__code__)


@functools.lru_cache(maxsize=1024)
def _writes_its_closure(code: types.CodeType) -> bool:
    return any(step.opname == "STORE_DEREF" and step.argval in code.co_freevars for step in dis.get_instructions(code))


def _second(kind: type, value: Any) -> Any:
    return value


def _value_of(itself: _Itself) -> Any:
    return itself.value


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _dict(names: tuple[str, ...], *values: Any) -> dict[str, Any]:
    return dict(zip(names, values, strict=True))


def _partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)


def _function(code: types.CodeType, space: Any, cells: Any, defaults: Any, keywords: Any) -> types.FunctionType:
    closure = tuple(map(types.CellType, cells.values()))
    function = types.FunctionType(code, space.value, None, tuple(defaults.values()), closure)
    function.__kwdefaults__ = keywords
    return function

"""Notices when anything that a function could read has changed: a global, a closure, an attribute or an item."""

import dis
import functools
import itertools
import os
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from operator import is_
from typing import Any

import numpy as np
import torch

from opengemm.fusion.refusals import is_library_file

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, range, slice, type(...))
_OF_A_MODULE = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
_ALWAYS_READ = ("forward", "__call__", "__getattr__", "__getitem__", "__iter__", "__wrapped__", *_OF_A_MODULE)
_MISSING = object()


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that it loads, and all words that may name an attribute."""
    loaded = {x.argval for x in dis.get_instructions(code) if x.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")}
    words = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    for inner in (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)):
        loaded, words = loaded | inner[0], words | inner[1]
    return frozenset(loaded), frozenset(words)


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class Watch:
    """Follows the names in the function's code and in the code that those lead to, unless torch's or Python's."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.tensor_names: dict[int, str] = {}
        self._containers: list[tuple[str, Any]] = []  # dicts and lists, watched whole
        self._entries: list[tuple[str, Any, str]] = []  # single entries of namespaces
        self._cells: list[tuple[str, types.CellType]] = []
        self._readers: list[tuple[str, Callable[[], object]]] = []  # compared by value
        self._seen: dict[int, object] = {}
        self._words = set(_ALWAYS_READ)
        self._walk(roots)

        self._views = [each.values() if isinstance(each, dict) else each for _, each in self._containers]
        self._views += [each.keys() for name, each in self._containers if isinstance(each, dict) and name.endswith("]")]
        self._spaces, self._keys = [space for _, space, _ in self._entries], [key for *_, key in self._entries]
        self._live_cells = [cell for _, cell in self._cells]
        self._copies = [each.copy() for _, each in self._containers]
        self._values, self._read = self._current(), [read() for _, read in self._readers]
        self._chance = _state_of_chance()

    def _current(self) -> list[object]:
        return [
            *map(dict.get, self._spaces, self._keys, itertools.repeat(_MISSING)),
            *map(_contents, self._live_cells),
            *itertools.chain.from_iterable(self._views),
        ]

    def holds(self) -> bool:
        current = self._current()
        is_same = len(current) == len(self._values) and all(map(is_, current, self._values))
        return is_same and (not self._readers or [read() for _, read in self._readers] == self._read)

    def undo_changes(self) -> str | None:
        """After a trace. Says what the function has changed, if anything, which may now hold a fake tensor."""
        changed = ["the state of a random generator"] * (self._chance != _state_of_chance())
        if self.holds():
            return next(iter(changed), None)
        for (name, space, key), old in zip(self._entries, self._values, strict=False):
            if space.get(key, _MISSING) is not old:
                changed.append(name)
                space.pop(key) if old is _MISSING else space.update({key: old})
        for (name, cell), old in zip(self._cells, self._values[len(self._entries) :], strict=False):
            if _contents(cell) is not old:
                changed.append(name)
                cell.cell_contents = old
        for (name, live), old in zip(self._containers, self._copies, strict=True):
            now, then = (each if isinstance(each, dict) else dict(enumerate(each)) for each in (live, old))
            if keys := [key for key in {**now, **then} if now.get(key, _MISSING) is not then.get(key, _MISSING)]:
                changed.append(
                    f"{name}.{keys[0]}" if isinstance(keys[0], str) and not name.endswith("]") else name.rstrip("[]")
                )
                live.clear()
                live.update(old) if isinstance(live, dict) else live.extend(old)
        changed += [name for (name, read), old in zip(self._readers, self._read, strict=True) if read() != old]
        return changed[0].lstrip(".")

    def _walk(self, roots: Iterable[object]) -> None:
        stack = [("", root) for root in roots]
        namespaces: list[tuple[str, Any, set[str]]] = []  # each with the entries that have been followed
        while stack:
            while stack:
                name, value = stack.pop()
                if not isinstance(value, _PLAIN) and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    stack += self._parts(name, value, namespaces)
            # New code brings new words, which may name more of what has been seen.
            for name, holder, followed in namespaces:
                space = vars(holder)
                reads_any = not self._words.isdisjoint(("getattr", "vars", "__dict__")) and not _is_namespace(holder)
                for key in [key for key in space if (reads_any or key in self._words) and key not in followed]:
                    followed.add(key)
                    if _is_namespace(holder):
                        self._watch_entry(f"{name}.{key}", holder, key)
                    stack.append((name if key in _OF_A_MODULE else f"{name}.{key}", space[key]))
        if not self._words.isdisjoint(("environ", "getenv")):
            self._containers.append(("os.environ[]", os.environ._data))  # type: ignore[attr-defined]

    def _watch_entry(self, name: str, holder: Any, key: str) -> None:
        if isinstance(holder, type):  # whose namespace is no dict
            self._readers.append((name, lambda: id(vars(holder).get(key))))
        else:
            self._entries.append((name, vars(holder), key))

    def _parts(self, name: str, value: Any, namespaces: list[Any]) -> Iterator[tuple[str, object]]:
        if isinstance(value, torch.Tensor):
            self.tensor_names[id(value)] = name.lstrip(".").removeprefix("self.")
            return
        if isinstance(value, types.FunctionType):
            yield from self._parts_of_function(value)
        elif isinstance(value, dict | list):
            self._containers.append((f"{name}[]", value))
        elif isinstance(value, np.ndarray | set | bytearray):
            self._readers.append((name, value.tobytes if isinstance(value, np.ndarray) else value.copy))
        if isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}.{key}", each) for key, each in items)
        for attribute in _CALLED.get(type(value), ()):
            yield "self" if attribute == "__self__" else name, getattr(value, attribute)
        if isinstance(value, type):
            yield from ((base.__name__, base) for base in value.__bases__)
        if _is_namespace(value):
            namespaces += [] if _is_library(value) else [(name, value, set())]
        elif not isinstance(value, types.FunctionType | types.MethodType):
            yield type(value).__name__, type(value)
            if isinstance(getattr(value, "__dict__", None), dict):
                self._containers.append((name, vars(value)))
                namespaces.append((name, value, set()))
            for slot in () if _is_library(type(value)) else _slots_of(type(value)):
                self._readers.append((f"{name}.{slot}", lambda slot=slot: id(getattr(value, slot, None))))  # type: ignore[misc]
                yield f"{name}.{slot}", (getattr(value, slot, None),)  # which also keeps it, and so its id

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[tuple[str, object]]:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._cells.append((name, cell))
            yield name, _contents(cell)
        if is_library_file(code.co_filename):
            return
        loaded, words = _names_in(code)
        self._words |= words
        self._readers.append((function.__name__, lambda: (id(function.__code__), id(function.__defaults__))))
        yield from (("default", each) for each in (code, function.__defaults__, function.__kwdefaults__))
        for name in sorted(loaded):
            self._entries.append((name, function.__globals__, name))
            yield name, function.__globals__.get(name)
        if vars(function):
            self._containers.append((function.__name__, vars(function)))
            yield from vars(function).items()


_CALLED = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}


def _is_namespace(value: object) -> bool:
    return isinstance(value, type | types.ModuleType)


def _is_library(value: Any) -> bool:
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
    name = getattr(module, "__name__", "").partition(".")[0]
    return name in ("torch", "numpy", "opengemm") or (
        name in sys.stdlib_module_names and is_library_file(vars(module).get("__file__") or "<frozen")
    )


def _slots_of(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        for name, each in vars(base).items()
        if isinstance(each, types.MemberDescriptorType)
    ]


def _state_of_chance() -> object:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]

"""Finds the Python values that a function could read: it follows the names in its code, and in the code that those
lead to, unless that is torch's or Python's own."""

import collections.abc
import contextvars
import dis
import functools
import importlib.util
import os
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as torch_modules

from opengemm.fusion.refusals import is_library_file

MISSING = object()
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, range, slice, type(...))
_OF_A_MODULE = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
_CALLED_BY_TORCH = ("forward", "backward", "setup_context", "__wrapped__", *_OF_A_MODULE)
_READ_ANY_ATTRIBUTE = ("getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict")
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}
_LruCache = type(functools.lru_cache(len))
Named = Iterator[tuple[str, object]]


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """The globals that it loads, the modules that it imports, and all words that may name an attribute."""
    steps = list(dis.get_instructions(code))
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")}
    imported = {
        "." * (steps[place - 2].argval or 0) + step.argval
        for place, step in enumerate(steps)
        if step.opname == "IMPORT_NAME"
    }
    words = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    for inner in (names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)):
        loaded, imported, words = loaded | inner[0], imported | inner[1], words | inner[2]
    return frozenset(loaded), frozenset(imported), frozenset(words)


def contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def plain_dict_type(value: dict[Any, Any]) -> Any:
    """Its methods read what is stored. A subclass's own may do anything, such as import every model of a library."""
    return collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict


class Reachable:
    """Each finding comes with the name by which the user knows it."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.tensor_names: dict[int, str] = {}
        self.containers: list[tuple[str, Any]] = []  # dicts and lists, all of whose items may be read
        self.objects: list[tuple[str, dict[str, Any]]] = []  # the attributes of which only some are
        self.entries: list[tuple[str, Any, str]] = []  # those, and single globals
        self.cells: list[tuple[str, types.CellType]] = []
        self.readers: list[tuple[str, Callable[[], object]]] = []  # of the rest, to compare by value
        self.caches: list[Any] = []
        self.thread_locals: list[threading.local] = []
        self.uses_chance = False
        self._seen: dict[int, object] = {}  # which also keeps each alive, and so its id its own
        self._words = set(_CALLED_BY_TORCH)
        self._holders: list[tuple[str, Any, set[str]]] = []  # each with the attributes that have been followed
        self._walk([("", root) for root in roots])

    def _walk(self, stack: list[tuple[str, object]]) -> None:
        while stack:
            while stack:
                name, value = stack.pop()
                if not isinstance(value, _PLAIN) and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    stack += self._parts(name, value)
            # New code brings new words, which may name more of what has been seen.
            for name, holder, followed in self._holders:
                keys = [key for key in vars(holder) if key not in followed and self._may_read(holder, key)]
                followed.update(keys)
                stack += [(name if key in _OF_A_MODULE else f"{name}.{key}", vars(holder)[key]) for key in keys]
        for name, holder, followed in self._holders:
            self._watch_attributes(name, holder, followed)
        if not self._words.isdisjoint(("environ", "getenv")):
            self.containers.append(("os.environ", os.environ._data))  # type: ignore[attr-defined]
        self.uses_chance |= "random" in self._words

    def _may_read(self, holder: object, key: str) -> bool:
        if isinstance(holder, type):  # Python calls special methods without naming them
            return key in self._words or (
                key.startswith("__")
                and isinstance(vars(holder)[key], types.FunctionType)
                and not (key == "__init__" and issubclass(holder, torch.nn.Module))
            )
        reads_any = not isinstance(holder, types.ModuleType) and not self._words.isdisjoint(_READ_ANY_ATTRIBUTE)
        return key in self._words or reads_any

    def _watch_attributes(self, name: str, holder: Any, followed: set[str]) -> None:
        if isinstance(holder, type):  # whose namespace is no dict
            space, keys = vars(holder), sorted(followed)
            self.readers.append((name, lambda: [len(space), *map(id, map(space.get, keys))]))
            self._seen[id(keys)] = list(map(space.get, keys))
        elif isinstance(holder, threading.local):  # whose namespace is another in each thread
            self.thread_locals.append(holder)
            self._watch_items(name, lambda: vars(holder).items())
        elif any(
            _is_library(kind) for kind in type(holder).__mro__[:-1] if kind not in (torch.nn.Module, types.ModuleType)
        ):
            self.containers.append((name, vars(holder)))
        else:
            self.entries += [(f"{name}.{key}", vars(holder), key) for key in sorted(followed)]
            self.objects += [] if isinstance(holder, types.ModuleType) else [(name, vars(holder))]

    def _watch_items(self, name: str, items: Callable[[], Iterable[tuple[Any, Any]]]) -> Named:
        first = list(items())
        self._seen[id(first)] = first
        self.readers.append((name, lambda: [(key, repr(x) if isinstance(x, _PLAIN) else id(x)) for key, x in items()]))
        return ((f"{name}.{key}", each) for key, each in first)

    def _parts(self, name: str, value: Any) -> Named:
        if isinstance(value, torch.Tensor):
            self.tensor_names[id(value)] = name.lstrip(".").removeprefix("self.")
        elif isinstance(value, types.FunctionType):
            yield from self._parts_of_function(value)
        elif isinstance(value, type | types.ModuleType):
            self._holders += [] if _is_library(value) else [(name, value, set())]
            yield from ((base.__name__, base) for base in getattr(value, "__bases__", ()) if isinstance(value, type))
        elif type(value) in _WRAPPERS:
            yield from (("self" if key == "__self__" else name, getattr(value, key)) for key in _WRAPPERS[type(value)])
        else:
            yield from self._items_of(name, value)
            yield type(value).__name__, type(value)
            self._holders += [(name, value, set())] * isinstance(getattr(value, "__dict__", None), dict)
            if not _is_library(type(value)) and (slots := _slots_of(type(value))):
                yield from self._watch_items(name, lambda: ((slot, getattr(value, slot, None)) for slot in slots))

    def _items_of(self, name: str, value: Any) -> Named:
        self.uses_chance |= isinstance(value, random.Random | np.random.RandomState)
        self.caches += [value] * isinstance(value, _LruCache)
        if isinstance(value, dict | list | tuple):
            self.containers += [] if isinstance(value, tuple) else [(name, value)]
            items = plain_dict_type(value).items(value) if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}.{key}", x) for key, x in items)
        elif isinstance(value, collections.UserDict | collections.UserList):
            yield name, value.data
        elif isinstance(value, np.ndarray | np.generic):
            self.readers.append((name, value.tobytes))
        elif isinstance(value, torch.nn.Module):
            yield from ((name, vars(torch_modules)[f"_global_forward_{kind}"]) for kind in ("hooks", "pre_hooks"))
        elif isinstance(value, contextvars.ContextVar):
            yield from self._watch_items(name, lambda: [("value", value.get(None))])
        elif isinstance(value, collections.abc.Mapping) and _is_standard(type(value)):
            yield from self._watch_items(name, value.items)
        elif isinstance(value, collections.abc.Collection) and _is_standard(type(value)):
            yield from self._watch_items(name, lambda: enumerate(value))

    def _parts_of_function(self, function: types.FunctionType) -> Named:
        code, space = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.cells.append((name, cell))
            yield name, contents(cell)
        if is_library_file(code.co_filename):
            return
        loaded, imported, words = names_in(code)
        self._words |= words
        self.readers.append((function.__name__, lambda: (id(function.__code__), id(function.__defaults__))))
        yield from (("default", each) for each in (code, function.__defaults__, function.__kwdefaults__))
        for name in sorted(space if {"globals", "eval"} & loaded else loaded):
            self.entries.append((name, space, name))
            yield name, space.get(name)
        for name in imported:
            whole = importlib.util.resolve_name(name, space.get("__package__") or "__main__")
            yield from ((each, sys.modules.get(each)) for each in (whole, whole.partition(".")[0]))
        yield function.__name__, vars(function) or None


def _is_standard(kind: type) -> bool:
    """A container of Python's, or one made from such, which can be read with no side effect."""
    return any(each.__module__ in ("builtins", "collections", "array") for each in kind.__mro__[:-1])


def _is_library(value: Any) -> bool:
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
    name = getattr(module, "__name__", "").partition(".")[0]
    is_pythons = name in sys.stdlib_module_names and is_library_file(vars(module).get("__file__") or "<frozen")
    return is_pythons or name in ("torch", "numpy", "opengemm")


def _slots_of(kind: type) -> list[str]:
    members = (pair for base in kind.__mro__ for pair in vars(base).items())
    return [name for name, each in members if isinstance(each, types.MemberDescriptorType)]

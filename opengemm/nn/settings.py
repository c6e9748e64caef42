"""The numbers and switches that a module's code reads. A kernel that was made from that code has them built in."""

import enum
import functools
import inspect
import numbers
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn import Module

from opengemm.fusion.reachable import names_in
from opengemm.messages import warn_once
from opengemm.nn.subclassing import methods_of, own_class

_PLAIN = (numbers.Number, str, enum.Enum, types.NoneType, torch.dtype)
_DEEPEST = 3  # objects within objects
_TORCHS_OWN = frozenset(vars(Module()))
_NOT_RUN = ("__init__", "extra_repr", "reset_parameters")


def remember_settings(module: Module, children: Iterable[str] = ()) -> None:
    """Its own, and those of the `children` whose code the kernel has too."""
    children, own = tuple(children), vars(module)
    constants = [(name, own[name]) for name in _read_by(own_class(module))[0] if type(own.get(name)) in (int, float)]
    own.update(_opengemm_settings=(children, _settings(module, children), constants))


def has_its_settings(module: Module) -> bool:
    """If not, it warns that torch runs the module."""
    if is_changed := were_settings_changed(module):
        warn_once(f"torch runs a {type(module).__name__} whose attributes were changed after accelerate")
    return not is_changed


def were_settings_changed(module: Module) -> bool:
    children, remembered, constants = module._opengemm_settings  # type: ignore[misc]
    if torch.compiler.is_compiling():  # which can follow only this much
        return any(getattr(module, name) != value for name, value in constants)
    return _settings(module, children) != remembered


def _settings(module: Module, children: Iterable[str]) -> list[object]:
    found: list[object] = []
    for each in (module, *map(module._modules.get, children)):
        names, shared = _read_by(own_class(each))  # type: ignore[arg-type]
        own = vars(each) if each is not None else {}
        found += [(name, _told(own[name], names)) for name in names if name in own]
        found += [_told(space.get(name), names) for space, name in shared]
    found += [child is None for child in module._modules.values()]
    return found


def _told(value: Any, names: tuple[str, ...], depth: int = _DEEPEST) -> object:
    """As plain values, which stay equal through copying and pickling. An object gives its attributes in `names`."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, tuple | list | dict):
        return [_told(each, names, depth) for each in (value.items() if isinstance(value, dict) else value)]
    if isinstance(value, functools.partial):
        return _told([value.func, value.args, value.keywords], names, depth)
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    own = getattr(value, "__dict__", {})
    return [(name, _told(own[name], names, depth - 1)) for name in names if depth and name in own]


@functools.cache
def _read_by(kind: type) -> tuple[tuple[str, ...], list[tuple[Mapping[str, Any], str]]]:
    """All that its methods and properties use, and where those are that name data of its file or its class."""
    names, shared = set[str](), list[tuple[Mapping[str, Any], str]]()
    classes = [vars(base) for base in kind.__mro__ if base not in Module.__mro__]
    getters = [each.fget for space in classes for each in space.values() if isinstance(each, property) and each.fget]
    methods: list[Any] = [method for name, method in methods_of(kind) if name not in _NOT_RUN]
    for method in map(inspect.unwrap, methods + getters):
        if isinstance(method, types.FunctionType):
            _, _, words = names_in(method.__code__)
            used, spaces = sorted(words - _TORCHS_OWN), (method.__globals__, *classes)
            shared += [(space, name) for space in spaces for name in used if name in space and _is_data(space[name])]
            names.update(used)
    return tuple(sorted(names)), shared


def _is_data(value: object) -> bool:
    return not callable(value) and not isinstance(value, types.ModuleType | property)

"""The numbers and switches that a module's code reads. A kernel that was made from that code has them built in."""

import functools
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module

from opengemm.messages import warn_once
from opengemm.nn.subclassing import code_of, methods_of, own_class

_PLAIN = (bool, int, float, str, types.NoneType)
_TORCHS_OWN = frozenset(vars(Module()))
_NOT_RUN = ("__init__", "extra_repr", "reset_parameters")


def remember_settings(module: Module, children: Iterable[str] = ()) -> None:
    """Its own, and those of the `children` whose code the kernel has too."""
    children = tuple(children)
    vars(module).update(_opengemm_settings=(children, _settings(module, children)))


def has_its_settings(module: Module) -> bool:
    """If not, it warns that torch runs the module."""
    if is_changed := were_settings_changed(module):
        warn_once(f"torch runs a {type(module).__name__} whose attributes were changed after accelerate")
    return not is_changed


def were_settings_changed(module: Module) -> bool:
    if torch.compiler.is_compiling():  # which cannot follow this
        return False
    children, remembered = module._opengemm_settings  # type: ignore[misc]
    return _settings(module, children) != remembered


def _settings(module: Module, children: Iterable[str]) -> list[object]:
    found: list[object] = []
    for each in (module, *map(module._modules.get, children)):
        names, globals_read = _names_in(own_class(each))  # type: ignore[arg-type]
        own = vars(each) if each is not None else {}
        found += [(name, _told(own[name], names)) for name in names if name in own]
        found += [_told(space[name], names) for space, name in globals_read]
    return found


def _told(value: Any, names: tuple[str, ...]) -> object:
    """As plain values, which stay equal through copying and pickling. An object gives its attributes in `names`."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, tuple | list | dict):
        return [_told(each, names) for each in (value.items() if isinstance(value, dict) else value)]
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    own = getattr(value, "__dict__", {})
    return [(name, _told(own[name], ())) for name in names if name in own]


@functools.cache
def _names_in(kind: type) -> tuple[tuple[str, ...], list[tuple[dict[str, Any], str]]]:
    """All that its methods use, and those of them that are global data."""
    names, globals_read = set[str](), []
    for method in (inspect.unwrap(method) for name, method in methods_of(kind) if name not in _NOT_RUN):
        used, space = sorted({*_used_by(code_of(method))} - _TORCHS_OWN), getattr(method, "__globals__", {})
        globals_read += [(space, name) for name in used if name in space and _is_data(space[name])]
        names.update(used)
    return tuple(sorted(names)), globals_read


def _used_by(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _used_by(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # for getattr
            yield constant


def _is_data(value: object) -> bool:
    return not callable(value) and not isinstance(value, types.ModuleType)

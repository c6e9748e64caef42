"""Gives one class's methods our functions in place of those that they name: rotary embeddings and torch's attention.

Changing the names in their file would change every model that was built from it.
"""

import dis
import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from opengemm.nn.attention import scaled_dot_product_attention
from opengemm.nn.rotary import Rotary, rotary_for
from opengemm.nn.subclassing import Mixin, code_of, methods_of

ATTENTION, ROTARY = "attention", "rotary embeddings"
_SDPA = "scaled_dot_product_attention"


class Rebound(Mixin):
    @classmethod
    def members_for(cls, original: Any) -> dict[str, Any]:
        found = ((name, method, _replacements(method)) for name, method in methods_of(original))
        return {name: _eagerly(method, _rebound(method, names)) for name, method, names in found if names}


@functools.cache
def rebindable(kind: type) -> frozenset[str]:
    """Which of ATTENTION and ROTARY the class calls by name."""
    values = (value for _, method in methods_of(kind) for value in _replacements(method).values())
    return frozenset(ROTARY if isinstance(each, Rotary) else ATTENTION for each in values)


class _Overlay:
    """A Python module, with some of its names replaced."""

    def __init__(self, module: types.ModuleType, **names: object) -> None:
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_module"], name)


class _Globals(dict[str, Any]):
    """Names that are not replaced are looked up when they are used, as they would have been."""

    def __init__(self, own: dict[str, Any], names: Mapping[str, Any]) -> None:
        super().__init__({name: own[name] for name in ("__name__", "__package__") if name in own}, **names)
        self._own = own

    def __missing__(self, name: str) -> Any:
        return self._own[name]


def _replacements(method: types.FunctionType) -> dict[str, Any]:
    names, known = code_of(method).co_names, getattr(inspect.unwrap(method), "__globals__", {})
    values, found = {name: known[name] for name in names if name in known}, dict[str, Any]()
    if _SDPA in names:
        functions = _Overlay(functional, **{_SDPA: scaled_dot_product_attention})
        modules = _Overlay(torch.nn, functional=functions)
        ours = {
            id(functional.scaled_dot_product_attention): scaled_dot_product_attention,
            id(functional): functions,
            id(torch.nn): modules,
            id(torch): _Overlay(torch, nn=modules),
        }
        found |= {name: ours[id(value)] for name, value in values.items() if id(value) in ours}
    # A turned tensor lies token by token. Attention kernels take that, and a `view` in hand-written attention may not.
    if _SDPA in names or "ALL_ATTENTION_FUNCTIONS" in names:
        found |= {name: rotary for name, value in values.items() if (rotary := rotary_for(value, _SDPA in names))}
    return found if found and _rebound(method, found) and not _sets_globals(method) else {}


def _sets_globals(method: types.FunctionType) -> bool:
    """A copy would set them where nobody else looks."""
    return any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for step in dis.get_instructions(code_of(method)))


def _rebound(function: Any, names: Mapping[str, Any]) -> Any:
    """A copy that sees `names`, within copies of its decorators. None if a decorator hides what it wraps."""
    if not isinstance(function, types.FunctionType):
        return None
    known, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        holds = [cell.cell_contents is inner for cell in cells or ()]
        if not any(holds) or not (replaced := _rebound(inner, names)):
            return None
        cells = tuple(types.CellType(replaced) if it else cell for it, cell in zip(holds, cells or (), strict=True))
    else:
        known = _Globals(known, names)
    copy = types.FunctionType(function.__code__.replace(), known, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _eagerly(own: Callable[..., Any], rebound: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile looks names up in the function's file."""

    @functools.wraps(own)
    def method(*args: Any, **kwargs: Any) -> Any:
        return own(*args, **kwargs) if torch.compiler.is_compiling() else rebound(*args, **kwargs)

    return method

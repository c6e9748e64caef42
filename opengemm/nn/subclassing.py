"""Gives a module new methods. It stays the same object, and an instance of its class, under that class's name."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules import module as torchs_module

from opengemm.ops.declared.types import FLOAT_DTYPES


class Mixin(Module):
    """Comes before a model's own class."""

    _made_of: tuple[type, tuple[type["Mixin"], ...]]  # that class, and the mixins in the order that they were added

    @classmethod
    def members_for(cls, original: Any) -> dict[str, Any]:
        """Callers read a model's inputs off the signature of its forward."""
        return {"forward": like(original.forward, vars(cls)["forward"])} if "forward" in vars(cls) else {}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new, self._made_of, self.__getstate__()


def become(module: Any, mixin: Any) -> None:
    if not isinstance(module, mixin):
        module.__class__ = _derived(module.__class__, mixin)


def own_class(module: Module) -> Any:
    return module._made_of[0] if isinstance(module, Mixin) else type(module)


def methods_of(kind: type) -> Iterator[tuple[str, types.FunctionType]]:
    bases = [base for base in kind.__mro__ if base not in Module.__mro__ and not issubclass(base, Mixin)]
    members = {name: member for base in reversed(bases) for name, member in vars(base).items()}
    return ((name, member) for name, member in members.items() if isinstance(member, types.FunctionType))


def code_of(method: Callable[..., Any]) -> types.CodeType:
    return getattr(inspect.unwrap(method), "__code__", method.__code__)


def like(model: Callable[..., Any], function: Any) -> Any:
    """A copy of `function`, with the name and signature of `model`."""
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    return functools.update_wrapper(copy, model)


def has_hooks(module: Module, but_for: tuple[str, ...] = ()) -> bool:
    """Whether a call of it runs more than its class's forward, and forward hooks of these names."""
    hooks = module._forward_hooks
    after = hooks and any(getattr(each, "__name__", None) not in but_for for each in hooks.values())
    own = after or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or "forward" in vars(module) or torchs_module._has_any_global_hook())


def runs_eagerly(*tensors: object) -> bool:
    """torch.compile fuses pointwise steps by itself, and transforms and subclasses have rules only for torch's."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    return all(type(each) is Tensor or type(each) is Parameter for each in tensors)


def has_float_rows(*tensors: Tensor) -> bool:
    """Whether each has elements, along at least one axis, and of a type that generated kernels take."""
    return all(each.ndim and each.numel() and each.dtype in FLOAT_DTYPES for each in tensors)


@functools.cache
def _derived(base: Any, mixin: type[Mixin]) -> type[Module]:
    original, earlier = getattr(base, "_made_of", (base, ()))
    # transformers finds a model's source file, and what it can record, by these names.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    members = {**names, **mixin.members_for(base), "_made_of": (original, (*earlier, mixin))}
    return type(base)(base.__name__, (mixin, base), members)


def _new(original: Any, mixins: tuple[Any, ...]) -> Module:
    return object.__new__(functools.reduce(_derived, mixins, original))

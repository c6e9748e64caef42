"""`og.fuse`, and the function or module that it returns."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, overload

import torch
from torch import Tensor, get_default_dtype, is_grad_enabled, nn
from torch._C import _get_deterministic_algorithms as _is_deterministic
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from opengemm.dispatch.emit import Destination
from opengemm.dispatch.routing import DISPATCHER, way_for
from opengemm.fusion import exporting
from opengemm.fusion.arguments import flattened
from opengemm.fusion.calls import Call, described, symbolic_call
from opengemm.fusion.dynamo import called, with_floats
from opengemm.fusion.specialising import Specialiser, repeated, title_of
from opengemm.fusion.tracing import is_being_traced
from opengemm.runtime.simulation import active_simulation
from opengemm.runtime.torch_cuda import f32_format

_MOST_CALLS = 1024  # programs whose sizes keep changing must not grow without bound
_BY_VALUE = frozenset([type(None), bool, int, str, torch.dtype, torch.device])
_PLAIN_TENSORS = frozenset([Tensor, nn.Parameter])
_LEAVES = _BY_VALUE | _PLAIN_TENSORS | {float}


class Fused:
    """A torch function that runs as generated kernels."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, nn.Module):
            functools.update_wrapper(self, function, updated=())
        self.function = function
        self._specialiser = Specialiser(function)
        self._calls: dict[tuple[Any, ...], Call] = {}

    def __repr__(self) -> str:
        return f"og.fuse({title_of(self.function)})"

    def __reduce__(self) -> Any:
        is_decorated = (
            isinstance(self.function, types.FunctionType) and self.function.__globals__.get(title_of(self)) is self
        )
        return title_of(self) if is_decorated else (type(self), (self.function,))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            # Dynamo finds and guards all that the function reads, and hands its graph to us in place of compiling it.
            return torch.ops.higher_order.dynamo_bypassing_wrapper(_fuse_graph, called, self.function, args, kwargs)
        leaves: Sequence[Any] = (*args, *kwargs.values()) if kwargs else args
        structure: Any = (len(args), *kwargs)
        if not _LEAVES.issuperset(map(type, leaves)):
            structure, leaves = flattened((args, kwargs))
        if is_being_traced():  # within another fused function, of which it becomes a part
            return self.function(*args, **kwargs)
        if way_for([leaf for leaf in leaves if isinstance(leaf, Tensor)]) == DISPATCHER:
            return symbolic_call(self._specialiser, *flattened((args, kwargs)))
        key, tensors, numbers = self._key(structure, leaves)
        call = self._calls.get(key)
        if call is None or not call.holds():
            call = Call(self._specialiser.traced(*flattened((args, kwargs))))
            key, tensors, numbers = self._key(structure, leaves)  # the trace may have shown which numbers Python reads
            if len(self._calls) >= _MOST_CALLS:
                self._calls.clear()
            self._calls[key] = call
        return call.run(tensors, numbers)

    def _key(self, structure: Any, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], list[Tensor], list[float]]:
        """All that a trace depends on, but for what its watch holds."""
        autocast = _is_any_autocast_enabled() and autocast_state()
        key: tuple[Any, ...] = (
            structure,
            is_grad_enabled(),
            autocast,
            f32_format(),
            _is_deterministic(),
            active_simulation(),
            get_default_dtype(),
        )
        tensors, numbers = [], []
        for place, leaf in enumerate(leaves):
            kind = type(leaf)
            if kind in _PLAIN_TENSORS:
                tensors.append(leaf)
                key += described(leaf)
            elif self._specialiser.takes_at_run_time(place, leaf):
                numbers.append(leaf)
                key += (float,)
            else:  # a watch keeps other objects alive, so their addresses stay their own
                key += (kind, leaf if kind in _BY_VALUE else repr(leaf) if isinstance(leaf, float) else id(leaf))
        is_repeated = len(set(map(id, tensors))) < len(tensors)
        return (key + tuple(repeated(leaves).items()) if is_repeated else key), tensors, numbers

    def kernels(
        self, *args: Any, arch: str | None = None, gradient: bool = False, **kwargs: Any
    ) -> "exporting.Kernels":
        """What a call with these arguments launches, in order. With `gradient`, also what its backward pass does."""
        return exporting.kernels(self._specialiser, args, kwargs, arch, gradient)

    def emit(
        self,
        *args: Any,
        file: Destination = None,
        arch: str | None = None,
        name: str | None = None,
        overwrite: bool = False,
        gradient: bool = False,
        **kwargs: Any,
    ) -> tuple[str, str]:
        """Generates a standalone .cu/.cuh pair with one entry, and returns both texts. Meta tensors will do.

        With `gradient`, the entry also takes the results' gradients, and gives those of all float arguments and of
        the parameters. The rest is as in `emit_kernel`.
        """
        return exporting.emit(self._specialiser, args, kwargs, file, arch, name, overwrite, gradient)


class _FusedMethod(Fused):
    """A class apart, since the dynamo of torch 2.11 looks for all that has a `__get__` in its owner's class."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Bound(self, instance)


def _is_method(function: object) -> bool:
    if not isinstance(function, types.FunctionType):
        return False
    owner = function.__qualname__.rpartition(".")[0]
    return (bool(owner) and not owner.endswith(">")) or function.__code__.co_varnames[:1] == ("self",)


class _Bound:
    def __init__(self, fused: Fused, instance: object) -> None:
        self._fused, self._instance = fused, instance

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._fused(self._instance, *args, **kwargs)

    def kernels(self, *args: Any, **kwargs: Any) -> "exporting.Kernels":
        return self._fused.kernels(self._instance, *args, **kwargs)

    def emit(self, *args: Any, **kwargs: Any) -> tuple[str, str]:
        return self._fused.emit(self._instance, *args, **kwargs)


class FusedModule(nn.Module):
    """Shares the module's parameters, buffers, children and attributes, so its state dict has the same keys."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
        vars(self).update({name: vars(module)[name] for name in shared}, _fused=Fused(module))
        del vars(self)["training"]

    def __getattr__(self, name: str) -> Any:
        if "_fused" not in vars(self):  # while it is made or unpickled
            raise AttributeError(name)
        return getattr(vars(self)["_fused"].function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = "_fused" not in vars(self) or name in vars(self) or hasattr(type(self), name)
        object.__setattr__(self, name, value) if is_own else setattr(self._fused.function, name, value)

    def train(self, mode: bool = True) -> "FusedModule":
        self._fused.function.train(mode)
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._fused(*args, **kwargs)

    def kernels(self, *args: Any, **kwargs: Any) -> "exporting.Kernels":
        return self._fused.kernels(*args, **kwargs)

    def emit(self, *args: Any, **kwargs: Any) -> tuple[str, str]:
        return self._fused.emit(*args, **kwargs)


@overload
def fuse(function: nn.Module) -> FusedModule: ...  # type: ignore[overload-overlap]
@overload
def fuse(function: Callable[..., Any]) -> Fused: ...
def fuse(function: Any) -> Any:
    """Turns a torch function or module into generated kernels, with its gradient. It also serves as a decorator.

    Steps after a product run in its epilogue, and the others in as few kernels as their reductions allow. A step that
    cannot be generated raises `FuseError` at the first call.
    """
    if isinstance(function, Fused | FusedModule):
        return function
    if isinstance(function, type) or not callable(function):
        cure = "; make the module first, or decorate its forward" * isinstance(function, type)
        raise TypeError(f"og.fuse takes a function or an nn.Module, got {function!r}{cure}")
    if isinstance(function, nn.Module):
        return FusedModule(function)
    return _FusedMethod(function) if _is_method(function) else Fused(function)


def _fuse_graph(graph: torch.fx.GraphModule) -> Callable[..., Any]:
    """Kept with the graph, since a back end that does not compile comes here at each call."""
    if "opengemm_fused" not in graph.meta:
        graph.meta["opengemm_fused"] = with_floats(graph, Fused(graph.forward))
    return graph.meta["opengemm_fused"]


def autocast_state() -> tuple[object, ...]:
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu"))

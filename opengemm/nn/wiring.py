"""Finds out whether a module is a chain of linear layers, with steps between them that work row by row."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from opengemm.fusion.function import autocast_state
from opengemm.nn import probing
from opengemm.nn.roles import Layers
from opengemm.nn.subclassing import own_class

_LEADING_SIZES = ((3,), (), (1,), (2, 3), (1, 1), (2, 1, 3), (2, 4, 3), (2, 2, 2, 3))
_DEVICES = ("cpu", "cuda")


class Wiring(NamedTuple):
    firsts: tuple[str, ...]  # the linear layers that take the module's input
    chain: tuple[str, ...]  # the children that follow the steps, one after another


class _Unreadable(Tensor):
    """The input of a probed module, which may only hand it to its first layers."""

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise ValueError(f"{function} uses the input")


class _StandIn:
    """For a child, of which a forward may also ask the weight's type."""

    __slots__ = ("_function",)  # so that no watch looks into it
    weight = None

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function

    def __call__(self, x: Tensor) -> Tensor:
        return self._function(x)


class Steps:
    """A module's own code, from the results of its first layers to the input of the next."""

    def __init__(self, module: Module, wiring: Wiring) -> None:
        self._shell, self.wiring = probing.shell_of(module), wiring
        self._shell._modules = {name: probing.shell_of(x, training=False) for name, x in inlined_children(module)}

    def __call__(self, *inputs: Tensor) -> Tensor:
        firsts, chain = self.wiring
        given = {name: _StandIn(lambda _, y=y: y) for name, y in zip(firsts, inputs, strict=True)}  # type: ignore[misc]
        children = {**self._shell._modules, **given, **dict.fromkeys(chain, _StandIn(lambda x: x))}
        return probing.run(self._shell, inputs[0], _modules=children, training=False)


def by_rows(function: Callable[..., Tensor], inputs: list[Tensor]) -> Tensor:
    return function(*(each.reshape(-1, each.shape[-1]) for each in inputs)).view(*inputs[0].shape[:-1], -1)


def inlined_children(module: Module) -> list[tuple[str, Module]]:
    """Those that are part of the steps."""
    bare = ((name, x) for name, x in module.named_children() if not [*x.children(), *x.parameters(), *x.buffers()])
    return [(name, x) for name, x in bare if not isinstance(x, torch.nn.modules.dropout._DropoutNd | torch.nn.Identity)]


def wiring_of(module: Module, layers: Layers) -> Wiring:
    """Raises an error if values flow in any other way."""
    return _run(module, layers, _LEADING_SIZES[0], training=False)[0]


def follows(module: Module, layers: Layers, steps: Steps, training: bool) -> bool:
    """Whether it does just that for inputs of any rank, and with or without gradients and autocast."""
    for leading, is_served in (*((each, False) for each in _LEADING_SIZES), (_LEADING_SIZES[0], True)):
        try:
            with _as_served() if is_served else contextlib.nullcontext():
                wiring, inputs, result = _run(module, layers, leading, training)
        except ValueError:
            return False
        if wiring != steps.wiring or result.shape != (wanted := by_rows(steps, inputs)).shape:
            return False
        if not torch.allclose(result, wanted, rtol=1e-6, atol=1e-6):
            return False
    return True


@contextlib.contextmanager
def _as_served() -> Iterator[None]:
    """With no gradients and under autocast, which leaves a probe's float64 alone. It needs no GPU."""
    before = [torch.is_autocast_enabled(device) for device in _DEVICES]
    try:
        for device in _DEVICES:
            torch.set_autocast_enabled(device, True)
        with torch.no_grad():
            yield
    finally:
        for device, was_enabled in zip(_DEVICES, before, strict=True):
            torch.set_autocast_enabled(device, was_enabled)


def _context() -> object:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_state()


class _Call(NamedTuple):
    name: str
    given: Tensor
    made: Tensor
    values: Tensor  # of that, before the module could change them


def _run(
    module: Module, layers: Layers, leading: tuple[int, ...], training: bool
) -> tuple[Wiring, list[Tensor], Tensor]:
    """On children that give random values. Also returns the inputs and the result of the steps between them."""
    x, calls, context = torch.empty(0).as_subclass(_Unreadable), list[_Call](), _context()
    refusal = ValueError(f"{own_class(module).__name__} is no chain of layers")

    def call(name: str, child: Module, given: Tensor) -> Tensor:
        if _context() != context or (given is x and child not in layers):
            raise refusal
        shape = (*leading, 0) if given is x else given.shape
        made = probing.spread_values(*shape[:-1], layers.get(child, shape[-1])).clone()
        calls.append(_Call(name, given, made, made.detach().clone()))
        return made

    children = {name: _StandIn(functools.partial(call, name, child)) for name, child in module.named_children()}
    children |= {name: probing.shell_of(child, training=training) for name, child in inlined_children(module)}
    shell = probing.shell_of(module, _modules=children, training=training)
    returned = probing.run_purely(shell, x) if leading == _LEADING_SIZES[0] else shell.forward(x)
    firsts = [each for each in calls if each.given is x]
    chain = calls[len(firsts) :]
    if not firsts or firsts[-1] is not calls[len(firsts) - 1] or not isinstance(returned, Tensor):
        raise refusal
    taken = [*(each.given for each in chain), returned]
    if not all(given is each.made and not given._version for each, given in zip(chain, taken[1:], strict=True)):
        raise refusal
    if any(each._backward_hooks or each.retains_grad for each in (taken[0], *(each.made for each in calls))):
        raise refusal
    wiring = Wiring(tuple(each.name for each in firsts), tuple(each.name for each in chain))
    return wiring, [each.values for each in firsts], taken[0]

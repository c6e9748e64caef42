"""Modules that put an activation, gated or not, between their linear layers.

The layers are still called as modules, so their hooks, adapters, formats and sharding stay in force.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import Module, functional

from opengemm.fusion.by_rows import FusedByRows
from opengemm.nn import probing
from opengemm.nn.linear import LinearBase
from opengemm.nn.roles import Layers
from opengemm.nn.settings import has_its_settings
from opengemm.nn.sharding import is_dtensor
from opengemm.nn.subclassing import Mixin, has_hooks, own_class, runs_eagerly
from opengemm.ops.activation import geglu, gelu, relu, silu, swiglu, swiglu_packed
from opengemm.ops.gemm.api import linear

_TANH_GELU = functools.partial(functional.gelu, approximate="tanh")
# By the number of inputs: a name, the formula and our operator, which needs no tracing.
_OPERATORS: dict[int, dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]]] = {
    1: {
        "gelu": (functional.gelu, gelu),
        "gelu_tanh": (_TANH_GELU, functools.partial(gelu, tanh_approx=True)),
        "silu": (functional.silu, silu),
        "relu": (functional.relu, relu),
        "swiglu_packed": (lambda x: functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], swiglu_packed),
    },
    2: {
        "swiglu": (lambda gate, up: functional.silu(gate) * up, swiglu),
        "geglu": (lambda gate, up: functional.gelu(gate) * up, geglu),
        "geglu_tanh": (lambda gate, up: _TANH_GELU(gate) * up, functools.partial(geglu, tanh_approx=True)),
    },
}
_EPILOGUES = ("gelu", "gelu_tanh", "silu", "relu")
_LEADING_SIZES = ((1,), (3,), (2, 3), (1, 1), (2, 1, 3), (2, 4, 3), (2, 2, 2, 3))


class Recipe(NamedTuple):
    """How such a module's forward goes."""

    firsts: tuple[str, ...]  # the linear layers that take its input; of two, the gate comes first
    steps: "Steps"  # what it makes of their results
    activation: str | None  # our operator for those steps
    fused: FusedByRows  # or else their generated kernel
    chain: tuple[str, ...]  # the children that follow, one after another
    inlined: dict[str, type]  # the children that are part of the steps
    modes: tuple[bool, ...]  # the values of `training` for which all this holds


class FusedMlp(Mixin):
    _recipe: Recipe

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        recipe, children = self._recipe, self._modules
        x, *others = (*args, *kwargs.values()) or (None,)
        is_eager = runs_eagerly(x) or (is_dtensor(x) and runs_eagerly())  # its layers may give local tensors
        if others or not is_eager or not _still_holds(self, recipe):
            return super().forward(*args, **kwargs)
        firsts: list[Any] = [children[name] for name in recipe.firsts]
        if recipe.activation in _EPILOGUES and _takes_epilogue(firsts[0]):
            weight = firsts[0].weight
            x = linear(x, weight.T if firsts[0]._is_transposed else weight, firsts[0].bias, recipe.activation)
        else:
            x = _activated(recipe, [layer(x) for layer in firsts])
        for name in recipe.chain:
            x = children[name](x)  # type: ignore[misc]
        return x


def _still_holds(module: Module, recipe: Recipe) -> bool:
    inlined: Any = ((module._modules.get(name), kind) for name, kind in recipe.inlined.items())
    is_wired_alike = module.training in recipe.modes and all(type(x) is k and not has_hooks(x) for x, k in inlined)
    return is_wired_alike and has_its_settings(module)


def _takes_epilogue(layer: Module) -> bool:
    """A backward pass would have to make the product again."""
    is_plain = isinstance(layer, LinearBase) and layer.format is None and runs_eagerly(layer.weight)
    return is_plain and not torch.is_grad_enabled() and not has_hooks(layer)


def _activated(recipe: Recipe, inputs: list[Tensor]) -> Tensor:
    if not runs_eagerly(*inputs) or not inputs[0].numel():
        return recipe.steps(*inputs)
    if recipe.activation and inputs[0].dtype == inputs[-1].dtype and inputs[0].stride(-1) == inputs[-1].stride(-1) == 1:
        return _OPERATORS[len(inputs)][recipe.activation][1](*inputs)
    return _by_rows(recipe.fused, inputs)


def _by_rows(function: Callable[..., Tensor], inputs: list[Tensor]) -> Tensor:
    return function(*(each.reshape(-1, each.shape[-1]) for each in inputs)).view(*inputs[0].shape[:-1], -1)


class _Unreadable(Tensor):
    """The input of a probed module, whose values only its first layers may use."""

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise ValueError(f"{operator} reads the input")


class _StandIn:
    """For a child, of which a forward may also ask the weight's type."""

    weight = None

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function

    def __call__(self, x: Tensor) -> Tensor:
        return self._function(x)


class Steps:
    """A module's own code, from the results of its first layers to the input of the next."""

    def __init__(self, module: Module, width: int, firsts: tuple[str, ...], chain: tuple[str, ...]) -> None:
        self._shell, self._width, self._firsts, self._chain = probing.shell_of(module), width, firsts, chain
        self._shell._modules = {
            name: probing.shell_of(x, training=False) for name, x in module.named_children() if _is_inlined(x)
        }

    def __call__(self, *inputs: Tensor) -> Tensor:
        given = {name: _StandIn(lambda _, y=y: y) for name, y in zip(self._firsts, inputs, strict=True)}  # type: ignore[misc]
        children = {**self._shell._modules, **given, **dict.fromkeys(self._chain, _StandIn(lambda x: x))}
        x = inputs[0].new_zeros(()).expand(*inputs[0].shape[:-1], self._width)
        return probing.run(self._shell, x, _modules=children, training=False)


def recipe_for(module: Module, layers: Layers) -> Recipe | None:
    """None unless the module has this form, and its steps can be generated."""
    own: list[Any] = [child for child in module.children() if child in layers]
    if not own or isinstance(module, torch.nn.Sequential) or not probing.takes_one_input(module):
        return None
    if [*module.parameters(recurse=False), *module.buffers(recurse=False)] or len({x.weight.dtype for x in own}) > 1:
        return None
    width = own[0].weight.numel() // layers[own[0]]
    with probing.in_isolation():
        try:
            firsts, chain = _wiring(module, layers, width, (3,), training=False)[:2]
            steps = Steps(module, width, firsts, chain)
            modes = tuple(mode for mode in (False, True) if _follows(module, layers, width, steps, mode))
        except Exception:  # it takes other inputs, or is wired otherwise
            return None
        if False not in modes or len(firsts) not in _OPERATORS:
            return None
        inputs = [probing.spread_values(3, layers[module.get_submodule(name)]) for name in firsts]
        if steps(*inputs) is inputs[0] or not probing.works_by_rows(steps, inputs):
            return None
        activation, order = _operator_for(steps, inputs)
    if activation is None and probing.why_unfusable(steps, inputs):
        return None
    steps = Steps(module, width, firsts[::order], chain)
    inlined = {name: type(child) for name, child in module.named_children() if _is_inlined(child)}
    return Recipe(firsts[::order], steps, activation, FusedByRows(steps, len(firsts)), chain, inlined, modes)


def _operator_for(steps: Steps, inputs: list[Tensor]) -> tuple[str | None, int]:
    """With -1 if the gate is the second input."""
    for name, (formula, _) in _OPERATORS[len(inputs)].items():
        for order in (1, -1):
            if probing.agree(steps, lambda *xs: formula(*xs[::order]), inputs):  # noqa: B023
                return name, order
    return None, 1


def _is_inlined(child: Module | None) -> bool:
    is_bare = child is not None and not [*child.children(), *child.parameters(), *child.buffers()]
    return is_bare and not isinstance(child, torch.nn.modules.dropout._DropoutNd | torch.nn.Identity)


def _wiring(
    module: Module, layers: Layers, width: int, leading: tuple[int, ...], training: bool
) -> tuple[tuple[str, ...], tuple[str, ...], list[Tensor], Tensor]:
    """Runs the module on children that give random values. Returns the first layers, the chain, and the inputs and
    the result of the steps between them. Raises ValueError if values flow in any other way."""
    x = Tensor._make_wrapper_subclass(_Unreadable, (*leading, width), dtype=torch.float32)
    calls = list[tuple[str, Tensor, Tensor, Tensor]]()

    def call(name: str, child: Module, given: Tensor) -> Tensor:
        result = probing.spread_values(*given.shape[:-1], layers.get(child, given.shape[-1])).detach()
        calls.append((name, given, result, result.clone()))
        return result

    children = {
        name: probing.shell_of(child, training=training)
        if _is_inlined(child)
        else _StandIn(functools.partial(call, name, child))
        for name, child in module.named_children()
    }
    returned = probing.run(module, x, _modules=children, training=training)
    firsts = [each for each in calls if each[1] is x and module._modules[each[0]] in layers]
    chain = calls[len(firsts) :]
    taken = [*(given for _, given, *_ in chain), returned]
    is_chained = all(
        given is made and not made._version for (_, _, made, _), given in zip(chain, taken[1:], strict=True)
    )
    if not firsts or firsts[-1] is not calls[len(firsts) - 1] or not is_chained or not isinstance(returned, Tensor):
        raise ValueError(f"{own_class(module).__name__} is no chain of layers")
    return tuple(x[0] for x in firsts), tuple(x[0] for x in chain), [x[3] for x in firsts], taken[0]


def _follows(module: Module, layers: Layers, width: int, steps: Steps, training: bool) -> bool:
    """Whether it is wired alike and treats each row alike for inputs of any rank, and draws no random number."""
    for leading in _LEADING_SIZES:
        state = torch.get_rng_state()
        try:
            firsts, chain, inputs, result = _wiring(module, layers, width, leading, training)
        except ValueError:
            return False
        if (firsts, chain) != (steps._firsts, steps._chain) or not torch.equal(state, torch.get_rng_state()):
            return False
        wanted = _by_rows(steps, inputs)
        if result.shape != wanted.shape or not torch.allclose(result, wanted, rtol=1e-6, atol=1e-6):
            return False
    return True

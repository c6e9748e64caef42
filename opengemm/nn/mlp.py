"""Modules that put an activation, gated or not, between their linear layers.

The layers are still called as modules, so their hooks, adapters, formats and sharding stay in force.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional

from opengemm.fusion.by_rows import FusedByRows
from opengemm.nn import probing
from opengemm.nn.linear import LinearBase
from opengemm.nn.roles import Layers
from opengemm.nn.settings import has_its_settings
from opengemm.nn.sharding import is_dtensor
from opengemm.nn.subclassing import Mixin, has_hooks, runs_eagerly
from opengemm.nn.wiring import Steps, Wiring, by_rows, follows, inlined_children, wiring_of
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


class Recipe(NamedTuple):
    """How such a module's forward goes."""

    steps: Steps  # with its wiring. Of two first layers, the gate comes first
    activation: str | None  # our operator for those steps
    fused: FusedByRows  # or else their generated kernel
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
        firsts: list[Any] = [children[name] for name in recipe.steps.wiring.firsts]
        if recipe.activation in _EPILOGUES and _takes_epilogue(firsts[0]):
            weight = firsts[0].weight
            x = linear(x, weight.T if firsts[0]._is_transposed else weight, firsts[0].bias, recipe.activation)
        else:
            x = _activated(recipe, [layer(x) for layer in firsts])
        for name in recipe.steps.wiring.chain:
            x = children[name](x)  # type: ignore[misc]
        return x


def _still_holds(module: Module, recipe: Recipe) -> bool:
    inlined: Any = ((module._modules.get(name), kind) for name, kind in recipe.inlined.items())
    are_as_probed = all(type(x) is kind and x.training in recipe.modes and not has_hooks(x) for x, kind in inlined)
    return module.training in recipe.modes and are_as_probed and has_its_settings(module)


def _takes_epilogue(layer: Module) -> bool:
    """A backward pass would have to make the product again."""
    is_plain = isinstance(layer, LinearBase) and layer.format is None and runs_eagerly(layer.weight)
    return is_plain and not torch.is_grad_enabled() and not has_hooks(layer)


def _activated(recipe: Recipe, inputs: list[Tensor]) -> Tensor:
    if not runs_eagerly(*inputs) or not inputs[0].numel():
        return recipe.steps(*inputs)
    if recipe.activation and inputs[0].dtype == inputs[-1].dtype and inputs[0].stride(-1) == inputs[-1].stride(-1) == 1:
        return _OPERATORS[len(inputs)][recipe.activation][1](*inputs)
    return by_rows(recipe.fused, inputs)


def recipe_for(module: Module, layers: Layers) -> Recipe | None:
    """None unless the module has this form, and its steps can be generated."""
    own: list[Any] = [child for child in module.children() if child in layers]
    if not own or isinstance(module, torch.nn.Sequential) or not probing.takes_one_input(module):
        return None
    if [*module.parameters(recurse=False), *module.buffers(recurse=False)] or len({x.weight.dtype for x in own}) > 1:
        return None
    with probing.in_isolation():
        try:
            firsts, chain = wiring = wiring_of(module, layers)
            steps = Steps(module, wiring)
            modes = tuple(mode for mode in (False, True) if follows(module, layers, steps, mode))
        except Exception:  # it takes other inputs, or is wired otherwise
            return None
        if False not in modes or len(firsts) not in _OPERATORS:
            return None
        inputs = [probing.spread_values(3, layers[module.get_submodule(name)]) for name in firsts]
        if _does_nothing(steps, inputs) or not probing.works_by_rows(steps, inputs):
            return None
        activation, order = _operator_for(steps, inputs)
    if activation is None and probing.why_unfusable(steps, inputs):
        return None
    steps = Steps(module, Wiring(firsts[::order], chain))
    inlined = {name: type(child) for name, child in inlined_children(module)}
    return Recipe(steps, activation, FusedByRows(steps, len(firsts)), inlined, modes)


def _does_nothing(steps: Steps, inputs: list[Tensor]) -> bool:
    copies = [each.clone() for each in inputs]
    return steps(*copies) is copies[0] and not copies[0]._version


def _operator_for(steps: Steps, inputs: list[Tensor]) -> tuple[str | None, int]:
    """With -1 if the gate is the second input."""
    for name, (formula, _) in _OPERATORS[len(inputs)].items():
        for order in (1, -1):
            if probing.are_one_activation(steps, lambda *xs: formula(*xs[::order]), inputs):  # noqa: B023
                return name, order
    return None, 1

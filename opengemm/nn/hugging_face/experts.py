"""Our entries in transformers' registry of experts. Each stands for a stock one, which serves what we cannot."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from opengemm.dispatch.autocast import autocast_type
from opengemm.nn import probing
from opengemm.nn.attention import say_left
from opengemm.nn.report import Report
from opengemm.nn.settings import remember_settings, were_settings_changed
from opengemm.nn.sharding import is_dtensor
from opengemm.nn.stacks import stack_names
from opengemm.nn.subclassing import own_class
from opengemm.ops.experts.layer import moe
from opengemm.ops.gemm.problem import ACTIVATIONS, GATED
from opengemm.ops.gemm.reference import activated

_OURS = {stock: f"opengemm_{stock}" for stock in ("eager", *ALL_EXPERTS_FUNCTIONS)}


class Activation(NamedTuple):
    """As `og.moe` takes it. Unpickling one imports this file, which registers the names that a config holds."""

    activation: str
    gate_layout: str = "halves"
    gate_limit: float | None = None
    up_limit: float | None = None
    sigmoid_scale: float = 1.0
    up_offset: float = 0.0

    def formula(self, x: Tensor) -> Tensor:
        given = (math.inf if each is None else each for each in self[2:])
        constants = tuple(given) if self.activation == "swiglu" else None
        return activated(x, self.activation, self.gate_layout == "halves", constants)


def take(model: Module, report: Report) -> None:
    activation_of = probing.once_for_each_kind(_activation_of)
    registries = {module: registry for module in model.modules() if (registry := _registry_of(own_class(module)))}
    # Experts of another registry, as fp8 ones are, would not find our name there.
    shared = [module.config for module, registry in registries.items() if registry is not ALL_EXPERTS_FUNCTIONS]
    for module in filter(report.names.__contains__, registries):
        config: Any = module.config
        stock = config._experts_implementation or "eager"
        if any(config is each for each in shared) or stock not in (*_OURS, *_OURS.values()):
            report.left[module] = "experts that have kernels of their own"
        elif not (activation := activation_of(module)):
            report.left[module] = "experts with an activation or a norm that og.moe lacks"
        else:
            config._experts_implementation_internal = _OURS.get(stock, stock)
            vars(module).update(_opengemm_experts=activation)
            remember_settings(module, module._modules)
            format = next((each.format for each in vars(module).get("_encodings", {}).values()), "floats")
            report.take(module, f"experts in {format}, with {activation.activation}")


def activations(modules: Iterable[Module]) -> dict[Module, Activation]:
    """Of those that are experts which `og.moe` can run."""
    activation_of = probing.once_for_each_kind(_activation_of)
    stock = (module for module in modules if _registry_of(own_class(module)) is ALL_EXPERTS_FUNCTIONS)
    return {module: activation for module in stock if (activation := activation_of(module))}


@functools.cache
def _registry_of(kind: Any) -> object:
    """The one that transformers' decorator gave the class's forward."""
    cells = getattr(kind.forward, "__closure__", None) or ()
    return next((x.cell_contents for x in cells if isinstance(x.cell_contents, ExpertsInterface)), None)


def _activation_of(module: Any) -> Activation | None:
    if getattr(module, "has_post_expert_norm", False) or any(
        True for child in module.children() for _ in child.parameters()
    ):
        return None
    shell = probing.shell_of(module)
    with probing.in_isolation():
        own, inputs = shell._apply_gate if module.has_gate else shell.act_fn, [probing.spread_values(4, 256)]
        return next(
            (each for each in _candidates(module) if probing.are_one_activation(own, each.formula, inputs)), None
        )


def _candidates(module: Module) -> Iterator[Activation]:
    """The constants are sought among the module's attributes, whatever it calls them."""
    if not module.has_gate:
        yield from (Activation(name) for name in ACTIVATIONS if name not in GATED)
        return
    layouts = ("halves", "interleaved")
    yield from itertools.starmap(Activation, itertools.product(GATED, layouts))
    numbers = {float(x) for each in module.modules() for x in vars(each).values() if type(x) in (int, float) and x > 0}
    for limit, scale, offset, layout in itertools.product((None, *numbers), {1.0, *numbers}, (0.0, 1.0), layouts):
        yield Activation("swiglu", layout, limit, limit, scale, offset)


def _why_left(module: Any, x: Tensor) -> str | None:
    down = module.down_proj
    if were_settings_changed(module):
        return "experts whose attributes were changed after accelerate"
    if is_dtensor(x) or is_dtensor(down):
        return "experts on DTensors"
    if autocast_type(x) not in (torch.bfloat16, torch.float16) or autocast_type(down) != autocast_type(x):
        return "experts that are not in bf16 or f16, as their tokens must be; convert the model, or use autocast"
    return None


def _experts(stock: str, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    activation = getattr(module, "_opengemm_experts", None)  # a module that was left shares the config
    if activation is None or (reason := _why_left(module, hidden_states)):
        if activation is not None:
            say_left(str(reason))
        function = own_class(module).forward.__wrapped__ if stock == "eager" else ALL_EXPERTS_FUNCTIONS[stock]
        return function(module, hidden_states, top_k_index, top_k_weights)
    names = stack_names(module)
    first, second = (getattr(module, name).mT if module.is_transposed else getattr(module, name) for name in names)
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in names]
    options = activation._asdict() | {"gate_up_bias": biases[0], "down_bias": biases[1]}
    return moe(hidden_states, first, second, top_k_index, top_k_weights, **options).to(hidden_states.dtype)


for _stock, _name in _OURS.items():
    ExpertsInterface.register(_name, functools.partial(_experts, _stock))

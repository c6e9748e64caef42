"""Puts our modules into an existing model."""

import fnmatch
import inspect
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch.nn import Module

from opengemm.messages import warn_once
from opengemm.nn.linear import Linear, check_format
from opengemm.nn.norm import RMSNorm
from opengemm.ops.declared.types import FLOAT_DTYPES

Model = TypeVar("Model", bound=Module)

_EPS_NAMES = ("variance_epsilon", "eps")


def swap_modules(
    model: Model,
    format: str | None = None,
    *,
    skip: str | Iterable[str] = (),
    group_size: int | None = None,
    zero_points: bool = False,
) -> Model:
    """Turns the linear layers and RMS norms of `model` into `Linear` and `RMSNorm`, in place, and returns the model.

    Each stays the same object with the same parameters, so hooks, tied weights and optimisers go on working. Only a
    format that keeps codes replaces a weight.

    Args:
        format, group_size, zero_points: As in `Linear`.
        skip: Names of modules to leave alone, with all that is in them. They may have wildcards, as "*.mlp.gate" does.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_format(format, group_size, zero_points)
    modules = _modules_except(model, [skip] if isinstance(skip, str) else list(skip))
    # A subclass may compute anything.
    linears = {name: module for name, module in modules.items() if type(module) is torch.nn.Linear}
    if format is not None:
        ours = {name: module for name, module in modules.items() if type(module) is Linear}
        linears |= {name: module for name, module in ours.items() if _differs(module, format, group_size, zero_points)}
    norms = {name: module for name, module in modules.items() if _is_rms_norm(module)}
    for name, module in {**linears, **norms}.items():
        _check_swappable(name or "the model", module)
    for width in {module.in_features for module in linears.values()} if group_size is not None else ():
        Linear(width, 1, device="meta", format=format, group_size=group_size)  # refuses a bad size before any change

    for module in linears.values():
        module.__class__ = Linear
        module._take_format(format, group_size, zero_points)  # type: ignore[operator]
    for module in norms.values():
        if type(module) is not torch.nn.RMSNorm:
            shape = tuple(module.get_parameter("weight").shape)
            vars(module).update(eps=_eps_of(module), normalized_shape=shape, elementwise_affine=True)
        module.__class__ = RMSNorm
    return model


def _modules_except(model: Module, patterns: list[str]) -> dict[str, Module]:
    modules, skipped = dict(model.named_modules(remove_duplicate=False)), set[Module]()
    for pattern in patterns:
        if not (names := fnmatch.filter(modules, pattern)):
            raise ValueError(f"skip has {pattern!r}, which names no module of the model; see model.named_modules()")
        skipped.update(inner for name in names for inner in modules[name].modules())
    return {name: module for name, module in model.named_modules() if module not in skipped}


def _differs(layer: Linear, *options: object) -> bool:
    return (layer.format, layer.group_size, layer.zero_points) != options


def _check_swappable(name: str, module: Module) -> None:
    weight = module.weight
    if isinstance(module, Linear) and not module.weight.is_floating_point():
        raise ValueError(f"{name} holds {module.format} codes; start from the model's floats, or put it in skip")
    if "forward" in vars(module):
        raise ValueError(f"{name} has had its forward replaced, as by offloading; swap before that, or put it in skip")
    if isinstance(weight, torch.Tensor) and weight.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} has a weight of {weight.dtype}; convert it to bf16, f16 or f32, or put it in skip")


def _eps_of(module: Module) -> float | None:
    return next((value for name in _EPS_NAMES if isinstance(value := getattr(module, name, None), float)), None)


def _is_rms_norm(module: Module) -> bool:
    kind = type(module)
    if kind is RMSNorm or not kind.__name__.endswith("RMSNorm"):
        return False
    is_plain = len(module.normalized_shape) == 1 if type(module) is torch.nn.RMSNorm else _computes_rms_norm(module)
    if not is_plain:
        warn_once(f"{kind.__name__} is not a plain RMS norm along one dimension, so swap_modules leaves it alone.")
    return is_plain


def _computes_rms_norm(module: Module) -> bool:
    """Models bring their own classes, and some with this name scale by 1 + weight or take a gate. So each is tried."""
    kind, eps, parameters = type(module), _eps_of(module), dict(module.named_parameters())
    if eps is None or list(parameters) != ["weight"] or parameters["weight"].ndim != 1:
        return False
    if list(module.buffers()) or len(inspect.signature(kind.forward).parameters) != 2:
        return False
    width, generator = len(parameters["weight"]), torch.Generator().manual_seed(0)
    weight, *rows = torch.randn(3, width, generator=generator, device="cpu", dtype=torch.float32)
    x = torch.stack([1 + rows[0], eps**0.5 * rows[1]])[None]  # off centre, and small enough for eps to matter
    probe = kind.__new__(kind)
    vars(probe).update(vars(module), _parameters={"weight": weight})
    try:
        torch.testing.assert_close(kind.forward(probe, x), torch.nn.functional.rms_norm(x, (width,), weight, eps))
    except Exception:  # it differs, or runs only on a GPU
        return False
    return True

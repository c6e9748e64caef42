"""Finds out what a model's own class computes, by running it on values of our choosing."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

Verdict = TypeVar("Verdict")

_TORCHS_ATTRIBUTES = frozenset(vars(Module()))
_EPS_NAMES = ("variance_epsilon", "eps")
_LEADING_SIZES = ((3,), (2, 3), (2, 1, 3), (1, 2, 2, 3))  # some classes choose their axis by the input's rank
_DECIDE_MORE_THAN_FORWARD = ("__call__", "train", "_apply", "_save_to_state_dict", "_load_from_state_dict")
# The result's type for a bf16 input with an f32 weight, and for the reverse.
_RESULT_TYPES = {
    (torch.bfloat16, torch.float32): "input",
    (torch.float32, torch.bfloat16): "weight",
    (torch.float32, torch.float32): "wider",
}


def once_for_each_kind(probe: Callable[[Module], Verdict]) -> Callable[[Module], Verdict]:
    """A model has hundreds of modules that are alike in class, settings and shapes, and one probe serves them all."""
    verdicts: dict[object, Verdict] = {}

    def verdict(module: Module) -> Verdict:
        settings = {name: value for name, value in vars(module).items() if name not in _TORCHS_ATTRIBUTES}
        kind = type(module), repr(settings), repr(_parameter_shapes(module))
        if kind not in verdicts:
            verdicts[kind] = probe(module)
        return verdicts[kind]

    return verdict


def eps_of(module: Module) -> float | None:
    return next((value for name in _EPS_NAMES if isinstance(value := getattr(module, name, None), float)), None)


def rms_norm_result_type(module: Module) -> str | None:
    """Whose type the result has, if the module is a plain RMS norm along the last dimension."""
    if type(module) is torch.nn.RMSNorm:
        return "input" if len(module.normalized_shape) == 1 else None
    eps, shapes = eps_of(module), _parameter_shapes(module)
    if eps is None or list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or shapes["weight"][0] < 2:
        return None
    (width,) = shapes["weight"]

    def formula(x: Tensor, weight: Tensor) -> Tensor:
        return torch.nn.functional.rms_norm(x, (width,), weight, eps)

    def result_type(input_type: torch.dtype, weight_type: torch.dtype) -> torch.dtype:
        x, weight = (torch.ones(width, dtype=dtype, device="cpu") for dtype in (input_type, weight_type))
        try:
            return _run(module, False, x[None], {"weight": weight}).dtype
        except RuntimeError:  # it takes only one type
            return input_type

    # One row is small enough for eps to matter, and one large enough to meet a clamp.
    if not _computes(module, formula, width, row_sizes=(1.0, max(eps**0.5, 1e-12), 1e6)):
        return None
    with torch.autocast("cpu", enabled=False):
        types = result_type(torch.bfloat16, torch.float32), result_type(torch.float32, torch.bfloat16)
    return _RESULT_TYPES.get(types)


def is_transposed_linear(module: Module) -> bool:
    """Whether it gives `x @ weight + bias`."""
    shapes = _parameter_shapes(module)
    if shapes.keys() != {"weight", "bias"} or len(shapes["weight"]) != 2 or shapes["weight"][1:] != shapes["bias"]:
        return False
    return _computes(module, lambda x, weight, bias: x @ weight + bias, shapes["weight"][0], (1.0, 1e-3, 1e3))


def _parameter_shapes(module: Module) -> dict[str, torch.Size]:
    """Empty unless the module's parameters and its forward of one argument are all that there is to it."""
    kind = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        return {}
    if [*module.children(), *module.buffers()] or len(inspect.signature(kind.forward).parameters) != 2:
        return {}
    if any(getattr(kind, name) is not getattr(Module, name) for name in _DECIDE_MORE_THAN_FORWARD):
        return {}
    parameters = dict(module.named_parameters())
    if any(map(torch.nn.parameter.is_lazy, parameters.values())):
        return {}
    return {name: parameter.shape for name, parameter in parameters.items()}


def _computes(module: Module, formula: Callable[..., Tensor], width: int, row_sizes: tuple[float, ...]) -> bool:
    """In training and in evaluation, with the same gradients, and without drawing a random number."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        parameters = {name: random(shape).requires_grad_() for name, shape in _parameter_shapes(module).items()}
        sizes = torch.tensor(row_sizes, dtype=torch.float32)[:, None]
        with torch.random.fork_rng(devices=[]):
            state = torch.get_rng_state()
            try:
                for leading, training in itertools.product(_LEADING_SIZES, (True, False)):
                    x = ((1 + random(*leading, width)) * sizes).requires_grad_()  # off centre, unlike a layer norm's
                    wanted, got = formula(x, **parameters), _run(module, training, x, parameters)
                    inputs, upstream = (x, *parameters.values()), random(wanted.shape)
                    sides = ([y, *torch.autograd.grad(y, inputs, upstream)] for y in (got, wanted))
                    if not all(map(_agree, *sides)):
                        return False
            except Exception:  # it takes other inputs, or runs only on a GPU
                return False
            return torch.equal(state, torch.get_rng_state())


def _agree(got: Tensor, wanted: Tensor) -> bool:
    return got.shape == wanted.shape and bool(((got - wanted).norm(dim=-1) <= 1e-4 * wanted.norm(dim=-1)).all())


def _run(module: Module, training: bool, x: Tensor, parameters: dict[str, Tensor]) -> Any:
    """On a copy, without its hooks."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _parameters={**module._parameters, **parameters}, training=training)
    return type(module).forward(copy, x)

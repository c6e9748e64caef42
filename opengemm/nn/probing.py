"""Finds out what a model's own class computes, by running it on values of our choosing."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import _disable_current_modes

from opengemm.fusion.exporting import checked_trace
from opengemm.fusion.refusals import FuseError
from opengemm.fusion.specialising import Specialiser
from opengemm.fusion.watching import Watch
from opengemm.nn.subclassing import own_class

Verdict = TypeVar("Verdict")

_NO_SETTINGS = frozenset([*vars(Module()), "_path"])
_EPS_NAMES = ("variance_epsilon", "eps")
_LEADING_SIZES = ((3,), (2, 3), (2, 1, 3), (1, 2, 2, 3))  # some classes choose their axis by the input's rank
_DECIDE_MORE_THAN_FORWARD = ("__call__", "train", "_apply", "_save_to_state_dict", "_load_from_state_dict")
# The result's type for a bf16 input with an f32 weight, and for the reverse.
_RESULT_TYPES = {
    (torch.bfloat16, torch.float32): "input",
    (torch.float32, torch.bfloat16): "weight",
    (torch.float32, torch.float32): "wider",
}
_MAGNITUDES = (1e-3, 0.5, 1, 2, 3, 5, 7, 10, 30, 1e2, 1e3, 1e5, 1e30, 1e200)
_seeds = itertools.cycle(range(1009))  # so that neighbouring draws differ


def once_for_each_kind(probe: Callable[[Module], Verdict]) -> Callable[[Module], Verdict]:
    """A model has hundreds of modules that are alike in class, settings and shapes, and one probe serves them all."""
    verdicts: dict[object, Verdict] = {}

    def verdict(module: Module) -> Verdict:
        kind = _kind(module), *((name, _kind(child)) for name, child in module.named_children())
        if kind not in verdicts:
            verdicts[kind] = probe(module)
        return verdicts[kind]

    return verdict


def _kind(module: Module) -> tuple[object, ...]:
    tensors = {**module._parameters, **module._buffers}.items()
    shapes = [(name, x.shape, x.dtype) for name, x in tensors if x is not None and not torch.nn.parameter.is_lazy(x)]
    return type(module), *settings_of(module), *shapes


def settings_of(holder: object) -> list[tuple[str, object]]:
    """The attributes that are a module's own, or a config's: plain ones by value, and the others by identity."""
    return [(name, _told(value)) for name, value in vars(holder).items() if name not in _NO_SETTINGS]


def _told(value: object) -> object:
    if isinstance(value, tuple | list | dict):
        return tuple(map(_told, value.items() if isinstance(value, dict) else value))
    return value if isinstance(value, int | float | str) else id(value)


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
            return run(module, x[None], training=False, _parameters={**module._parameters, "weight": weight}).dtype
        except RuntimeError:  # it takes only one type
            return input_type

    # One row is small enough for eps to matter, and one large enough to meet a clamp.
    if not _computes(module, formula, width, row_sizes=(1.0, max(eps**0.5, 1e-12), 1e6)):
        return None
    with torch.autocast("cpu", enabled=False):
        types = result_type(torch.bfloat16, torch.float32), result_type(torch.float32, torch.bfloat16)
        return _RESULT_TYPES.get(types) if result_type(torch.bfloat16, torch.bfloat16) == torch.bfloat16 else None


def is_transposed_linear(module: Module) -> bool:
    """Whether it gives `x @ weight + bias`."""
    shapes = _parameter_shapes(module)
    if shapes.keys() != {"weight", "bias"} or len(shapes["weight"]) != 2 or shapes["weight"][1:] != shapes["bias"]:
        return False
    return _computes(module, lambda x, weight, bias: x @ weight + bias, shapes["weight"][0], (1.0, 1e-3, 1e3))


def is_bare(module: Module) -> bool:
    """Whether its parameters and its forward of one argument are all that there is to it."""
    if not takes_one_input(module) or [*module.children(), *module.buffers()]:
        return False
    if any(getattr(type(module), name) is not getattr(Module, name) for name in _DECIDE_MORE_THAN_FORWARD):
        return False
    return not any(map(torch.nn.parameter.is_lazy, module.parameters()))


def takes_one_input(module: Module) -> bool:
    is_compiled = isinstance(module, torch.jit.ScriptModule)
    return not is_compiled and len(inspect.signature(type(module).forward).parameters) == 2


def treats_rows_alike(module: Module, width: int) -> bool:
    """Whether a bare module does the same to each row along the last dimension, whatever the input's rank."""

    def row_by_row(x: Tensor, **parameters: Tensor) -> Tensor:
        given = {"training": False, "_parameters": {**module._parameters, **parameters}}
        return torch.cat([run(module, row[None], **given) for row in x.reshape(-1, width)]).view(x.shape)

    return _computes(module, row_by_row, width, (1.0, 1e-3, 1e3))


def works_by_rows(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> bool:
    def row_by_row(*tensors: Tensor) -> Tensor:
        return torch.cat([function(*rows) for rows in zip(*(each.split(1) for each in tensors), strict=True)])

    return agree(function, row_by_row, inputs)


def agree(first: Callable[..., Tensor], second: Callable[..., Tensor], inputs: Sequence[Tensor]) -> bool:
    """Element by element, and in their gradients, closely enough to tell GELU from its approximation."""
    try:
        results = [function(*(each.clone() for each in inputs)) for function in (first, second)]
        upstream = torch.randn(results[0].shape, generator=torch.Generator().manual_seed(0), dtype=results[0].dtype)
        sides = ([y, *torch.autograd.grad(y, inputs, upstream)] for y in results)
        return all(torch.allclose(a, b, rtol=1e-6, atol=1e-6) for a, b in zip(*sides, strict=True))
    except Exception:  # one of them takes other shapes
        return False


def are_one_activation(first: Callable[..., Tensor], second: Callable[..., Tensor], inputs: Sequence[Tensor]) -> bool:
    """They `agree`, also where a clamp or a guard against NaN would act, which random values may miss."""
    if not agree(first, second, inputs):
        return False
    ladder = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES), torch.nan], dtype=torch.float64)
    results = [function(*(ladder[:, None].repeat(1, x.shape[-1]) for x in inputs)) for function in (first, second)]
    return torch.allclose(results[0], results[1], rtol=1e-6, atol=1e-6, equal_nan=True)


def spread_values(*shape: int) -> Tensor:
    """From a tenth to some hundreds, which would meet a clamp."""
    generator = torch.Generator().manual_seed(next(_seeds))
    values, exponents = (draw(shape, generator=generator, dtype=torch.float64) for draw in (torch.randn, torch.rand))
    return (values * 10 ** (3.5 * exponents - 1)).requires_grad_()


def why_unfusable(function: Callable[..., Any], inputs: Sequence[Tensor]) -> str | None:
    examples = tuple(torch.empty(x.shape, device="meta") for x in inputs)
    try:
        trace = checked_trace(Specialiser(function), examples, "sm_80").trace
    except FuseError as error:
        return str(error).splitlines()[0]
    return "code that reads a tensor which is no parameter" if trace.captured else None


@contextlib.contextmanager
def in_isolation() -> Iterator[None]:
    """On the CPU, with gradients, and unseen by the caller's modes, hooks on saved tensors and random generator."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        torch.random.fork_rng(devices=[]),
    ):
        yield


def shell_of(module: Module, **attributes: Any) -> Any:
    """A copy of the model's own class, with no hooks, which shares all but `attributes` and its lists and dicts."""
    shell = object.__new__(own_class(module))
    own = {name: value for name, value in vars(module).items() if name != "forward"}
    vars(shell).update(own, **{name: {} for name in own if name.endswith("_hooks")})
    vars(shell).update(
        {name: x.copy() for name, x in own.items() if type(x) in (list, dict) and name not in _NO_SETTINGS}
    )
    vars(shell).update(attributes)
    return shell


def run(module: Module, x: Tensor, **attributes: Any) -> Any:
    return shell_of(module, **attributes).forward(x)


def run_purely(shell: Any, *inputs: Tensor) -> Any:
    """Raises ValueError if the forward changes anything, as by keeping a value or counting, which no kernel would."""
    watch, state = Watch([shell]), torch.get_rng_state()
    result = shell.forward(*inputs)
    if changed := watch.after_trace() or (not torch.equal(state, torch.get_rng_state()) and "torch's generator"):
        raise ValueError(f"{type(shell).__name__} changes {changed}")
    return result


def _parameter_shapes(module: Module) -> dict[str, torch.Size]:
    """Empty unless the module is bare."""
    return {name: parameter.shape for name, parameter in module.named_parameters()} if is_bare(module) else {}


def _computes(module: Module, formula: Callable[..., Tensor], width: int, row_sizes: tuple[float, ...]) -> bool:
    """In training and in evaluation, with the same gradients, and with no side effect."""
    with in_isolation():
        random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        parameters = {name: random(shape).requires_grad_() for name, shape in _parameter_shapes(module).items()}
        sizes = torch.tensor(row_sizes, dtype=torch.float32)[:, None].repeat(1, width)
        sizes[0, 0] *= 2 * width**0.5  # an outlier, which a clamp on the result would meet
        try:
            for leading, training in itertools.product(_LEADING_SIZES, (True, False)):
                x = ((1 + random(*leading, width)) * sizes).requires_grad_()  # off centre, unlike a layer norm's
                wanted = formula(x, **parameters)
                shell = shell_of(module, training=training, _parameters={**module._parameters, **parameters})
                got = run_purely(shell, x) if leading == _LEADING_SIZES[0] else shell.forward(x)
                inputs, upstream = (x, *parameters.values()), random(wanted.shape)
                sides = ([y, *torch.autograd.grad(y, inputs, upstream)] for y in (got, wanted))
                if not all(map(_are_close, *sides)):
                    return False
        except Exception:  # it takes other inputs, or runs only on a GPU
            return False
        return True


def _are_close(got: Tensor, wanted: Tensor) -> bool:
    return got.shape == wanted.shape and bool(((got - wanted).norm(dim=-1) <= 1e-4 * wanted.norm(dim=-1)).all())

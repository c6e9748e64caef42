"""Puts our modules into an existing model."""

import collections
import contextlib
import fnmatch
import functools
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.nn import Module, Parameter
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized

from opengemm.messages import OpenGemmWarning
from opengemm.nn import probing, roles
from opengemm.nn.calibration import calibrate
from opengemm.nn.checkpoints.saving import label_configs
from opengemm.nn.encoding import CODED_FORMATS, Encoding, Parts, check_format, encode
from opengemm.nn.linear import Linear, LinearBase, is_saved_as, transposed_linear
from opengemm.nn.norm import RMSNorm
from opengemm.nn.sharding import is_dtensor, sharded_modules
from opengemm.nn.stacks import CodedExperts, hold_codes, stack_names
from opengemm.nn.visiting import visiting
from opengemm.ops.declared.types import FLOAT_DTYPES

Model = TypeVar("Model", bound=Module)
Options = tuple[Any, int | None, bool]  # format, group_size and zero_points

_NO_PRODUCTS = (
    torch.nn.Embedding,
    torch.nn.EmbeddingBag,
    torch.nn.modules.conv._ConvNd,
    torch.nn.LayerNorm,
    ParametrizationList,
)
ON_REQUEST = "unless named in include="
_ROOM_TO_KEEP = 0.3  # of a GPU's memory, for rounding the next layer
_MOST_NAMES = 8  # in the warning, for each reason


def swap_modules(
    model: Model,
    format: str | None = None,
    *,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    group_size: int | None = None,
    zero_points: bool = False,
) -> Model:
    """Makes the linear layers and RMS norms of `model` run our kernels, in place, and returns the model.

    Each stays the same object with the same parameters, so hooks, tied weights and optimisers go on working. Only a
    format that keeps codes replaces a weight. One warning lists what was left, and an error leaves the model as it was.

    Args:
        format, group_size, zero_points: As in `Linear`.
        skip: Names of modules to leave alone, with all that is in them. They may have wildcards, as "*.mlp.gate" does.
        include: Names, likewise, of output heads, routers, tied layers and adapters that are to get the format too.
    """
    swap = Swap(model, (format, group_size, zero_points), skip, include)
    if swap.left:  # before any change, since a warning may be set to raise
        lines = ["swap_modules left these as they were:", *(f"- {why}: {names}" for why, names in swap.reasons())]
        warnings.warn("\n".join(lines), OpenGemmWarning, 2)
    swap.apply()
    return model


class Swap:
    """Which of a model's linear layers and RMS norms can be taken. Nothing changes before `apply`.

    The exception is a model that is given a `device`. It goes there at once, but for the floats that codes are to
    replace, which visit one layer at a time. `find_experts` gives the modules of experts that are to get codes too,
    with their activations.
    """

    def __init__(
        self,
        model: Module,
        options: Options,
        skip: str | Iterable[str],
        include: str | Iterable[str],
        device: torch.device | None = None,
        find_experts: Callable[[Iterable[Module]], dict[Module, Any]] = lambda _: {},
    ) -> None:
        require_module(model)
        check_format(*options)
        self.model, self._options, format = model, options, options[0]
        skipped, included = _named(model, "skip", skip), _named(model, "include", include)
        self.names = {module: name for name, module in model.named_modules() if module not in skipped}
        self.layers = linear_layers(model)
        linears, self._norms, self.left = _sorted_out(model, self.layers, self.names, format, included)
        self._linears = [x for x in linears if not isinstance(x, LinearBase) or _differs(x, *options)]
        for module in (*self._linears, *self._norms):
            _check_swappable(self.names[module] or "the model", module)
        found = find_experts(self.names) if format in CODED_FORMATS else {}
        self._experts = _float_experts(model, found, self.names, format)
        self.left = {module: reason for module, reason in self.left.items() if module not in self._experts}
        coded, self._device = self._linears if format in CODED_FORMATS else [], device
        with visiting(model, [*coded, *self._experts], device) if device else contextlib.nullcontext():
            measured, rewritten = calibrate(model, [*coded, *self._experts], format)
        self.left |= dict.fromkeys(rewritten, "weights that the model changes as it runs")
        self._linears, coded = ([x for x in each if x not in rewritten] for each in (self._linears, coded))
        self._experts = {x: activation for x, activation in self._experts.items() if x not in rewritten}
        self._staged = {x: _staged(x.weight, _is_transposed(x), options, measured.get(x), device) for x in coded}
        self._stacks = {
            (x, name): _staged(getattr(x, name), x.is_transposed, options, importance, device)
            for x in list[Any](self._experts)
            for name, importance in _importances_of_stacks(x, measured.get(x)).items()
        }

    def apply(self) -> None:
        model, options, staged = self.model, self._options, self._staged
        devices, tied = {layer: self._device or layer.weight.device for layer in staged}, set(roles.tied(model))
        for module, result_type in self._norms.items():
            become_rms_norm(module, result_type)
        for layer in self._linears:
            become_linear(layer, self.names[layer], *options)
            if layer in staged:
                encoding, parts = staged[layer]
                layer._hold_codes(encoding._replace(is_tied=layer in tied), parts)
        homes = {module: self._device or module.down_proj.device for module in list[Any](self._experts)}
        for (module, name), (encoding, parts) in self._stacks.items():
            hold_codes(module, self.names[module], self._experts[module], name, encoding, parts)
        for layer in staged:
            layer._move_codes(devices[layer])
        for module, home in homes.items():
            module.to(home)
        _leave_fused_paths(model)
        if options[0] in CODED_FORMATS:
            on_request = [module for module, reason in self.left.items() if reason.endswith(ON_REQUEST)]
            paths = {self.names[layer] for layer in (*staged, *on_request) if self.names[layer]}
            model.register_load_state_dict_pre_hook(functools.partial(_follow_saved_choice, paths, options))
            label_configs(model)

    def reasons(self) -> list[tuple[str, str]]:
        return by_reason({self.names[module]: reason for module, reason in self.left.items()})


def dequantize(model: Model) -> Model:
    """Gives each layer that keeps codes a float weight of their values, in place, and returns the model.

    The new parameters are frozen, as the codes were. A tied layer gets back the parameter that it shared.
    """
    require_module(model)
    for layer in model.modules():
        if isinstance(layer, LinearBase) and layer._encoding:
            _restore_floats(layer)
        elif isinstance(layer, CodedExperts):
            layer._hold_floats()
    label_configs(model)
    return model


def _restore_floats(layer: LinearBase) -> None:
    layer._hold_floats(layer._tied_to[0] if layer._tied_to else Parameter(layer.weight.clone(), False))


def _follow_saved_choice(
    paths: set[str], options: Options, model: Module, state_dict: dict[str, Any], prefix: str, *_: object
) -> None:
    """A quantised model's state dict says which of these layers hold codes. Its swap may have chosen others."""
    saved_formats = {path: state_dict.get(f"{prefix}{path}.weight_format") for path in paths}
    if all(name is None for name in saved_formats.values()):
        return
    layers, tied, sharded = linear_layers(model), set(roles.tied(model)), sharded_modules(model)
    for path, layer in list[Any](model.named_modules()):
        # Since the swap, something else may have taken a layer's place, as peft's wrappers do.
        if path not in paths or layer not in layers or obstacle(layer, layer in sharded):
            continue
        name, holds_codes = saved_formats[path], isinstance(layer, LinearBase) and layer._encoding is not None
        if name is None and holds_codes and f"{prefix}{path}.weight" in state_dict:
            _restore_floats(layer)
        elif name is not None and not holds_codes:
            encoding, parts = encode(layer.weight, *options, _is_transposed(layer))
            if is_saved_as(name, encoding.kernel_format):  # or it is for another swap, or loading is about to fail
                become_linear(layer, path, *options)
                layer._hold_codes(encoding._replace(is_tied=layer in tied), parts)


def require_module(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _named(model: Module, argument: str, patterns: str | Iterable[str]) -> set[Module]:
    modules, found = dict(model.named_modules(remove_duplicate=False)), set[Module]()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (names := fnmatch.filter(modules, pattern)):
            raise ValueError(f"{argument} has {pattern!r}, which names no module of the model; see named_modules()")
        found.update(inner for name in names for inner in modules[name].modules())
    return found


def _sorted_out(
    model: Module, layers: roles.Layers, candidates: Iterable[Module], format: str | None, included: set[Module]
) -> tuple[list[Any], dict[Module, str], dict[Module, str]]:
    """The linear layers to swap, the norms to swap with their result types, and the reasons for what is left."""
    spared = {module: reason for module, reason in _spared(model, layers, format).items() if module not in included}
    sharded = sharded_modules(model) if format in CODED_FORMATS else set()
    result_type_of = probing.once_for_each_kind(probing.rms_norm_result_type)
    linears, norms, left = list[Module](), {}, {}
    for module in candidates:
        is_norm = type(module).__name__.endswith("RMSNorm") and not isinstance(module, RMSNorm)
        if isinstance(module, LinearBase) and format in (None, module.format):
            linears += [module] if format else []  # its group size may yet differ
        elif module not in layers and not is_norm:
            if _multiplies_by_itself(module):
                left[module] = "weights that are in no linear layer, such as stacked experts"
        elif reason := obstacle(module, module in sharded and not is_norm) or (None if is_norm else spared.get(module)):
            left[module] = reason
        elif not is_norm:
            linears.append(module)
        elif result_type := result_type_of(module):
            norms[module] = result_type
        else:
            left[module] = f"{type(module).__name__} is not a plain RMS norm along the last dimension"
    return linears, norms, left


def linear_layers(model: Module) -> roles.Layers:
    layers, is_transposed_linear = roles.Layers(), probing.once_for_each_kind(probing.is_transposed_linear)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            layers[module] = module.out_features
        elif isinstance(module, LinearBase) or (roles.own_matrices(module) and is_transposed_linear(module)):
            layers[module] = len(module.get_parameter("bias"))
    return layers


def _spared(model: Module, layers: roles.Layers, format: str | None) -> dict[Module, str]:
    """The layers that are swapped only on request."""
    found: dict[str, Iterable[Module]] = {}
    if format in CODED_FORMATS:
        found |= {
            "tied weights": roles.tied(model),
            "trained beside frozen layers": roles.trained_beside_frozen(layers),
        }
    if format is not None:
        found |= {"output heads": roles.heads(model, layers), "routers": roles.routers(model, layers)}
    found["adapters"] = roles.adapters(model)
    return {module: f"{role}, {ON_REQUEST}" for role, modules in found.items() for module in modules}


def obstacle(module: Module, is_sharded: bool = False) -> str | None:
    if is_sharded:
        return "sharded by FSDP or DTensor (for FSDP, swap before sharding)"
    if is_parametrized(module) or isinstance(vars(module).get("weight"), torch.Tensor):
        return "pruned or parametrised"
    if isinstance(module, torch.nn.Linear) and type(module) not in (torch.nn.Linear, Linear):
        return "subclasses of torch.nn.Linear, which may compute anything"
    own = module.parameters(recurse=False)
    if not all(type(each) is Parameter or is_dtensor(each) for each in own) or "weight" in module._buffers:
        return "weights that are not plain parameters"
    return None


def _multiplies_by_itself(module: Module) -> bool:
    return not isinstance(module, _NO_PRODUCTS) and any(min(each.shape) > 1 for each in roles.own_matrices(module))


def _is_transposed(layer: Module) -> bool:
    return not isinstance(layer, torch.nn.Linear)


def _differs(layer: LinearBase, *options: object) -> bool:
    return (layer.format, layer.group_size, layer.zero_points) != options


def _holds_other_codes(name: str, format: str | None) -> ValueError:
    return ValueError(f"{name} holds {format} codes; start from the model's floats, or put it in skip")


def _check_swappable(name: str, module: Module) -> None:
    weight = module.weight
    if isinstance(module, LinearBase) and module._encoding:
        raise _holds_other_codes(name, module.format)
    if "forward" in vars(module):
        raise ValueError(f"{name} has had its forward replaced, as by offloading; swap before that, or put it in skip")
    if isinstance(weight, torch.Tensor) and weight.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} has a weight of {weight.dtype}; convert it to bf16, f16 or f32, or put it in skip")


def _float_experts(
    model: Module, experts: dict[Module, Any], names: dict[Module, str], format: str
) -> dict[Module, Any]:
    """Those whose stacks codes can replace, with their activations."""
    found, sharded = {}, sharded_modules(model)
    for module, activation in experts.items():
        if held := {each.format for each in vars(module).get("_encodings", {}).values()}:
            if held != {format}:
                raise _holds_other_codes(names[module], min(held))
        elif not obstacle(module, module in sharded) and "forward" not in vars(module):
            found[module] = activation
    return found


def _importances_of_stacks(module: Any, measured: torch.Tensor | None) -> dict[str, torch.Tensor | None]:
    """Too few tokens reach each expert to tell the inputs of its second product apart, so those count alike."""
    inner = module.down_proj.shape[-2 if module.is_transposed else -1]
    return dict(
        zip(stack_names(module), (measured, None if measured is None else measured.new_ones(inner)), strict=True)
    )


def _staged(
    weight: torch.Tensor,
    is_transposed: bool,
    options: Options,
    importance: torch.Tensor | None,
    device: torch.device | None,
) -> tuple[Encoding, Parts]:
    """Once the GPU is short of room for codes beside the floats, they wait on the host until all are made."""
    encoding, (codes, scales, factors) = encode(weight.detach().to(device), *options, is_transposed, None, importance)
    if not codes.is_cuda or _has_room(codes.device):
        return encoding, (codes, scales, factors)
    return encoding, (codes.cpu(), None if scales is None else scales.cpu(), factors.cpu())


def _has_room(device: torch.device) -> bool:
    free, total = torch.cuda.mem_get_info(device)
    return free > _ROOM_TO_KEEP * total


def become_linear(layer: Any, path: str, format: str | None, group_size: int | None, zero_points: bool) -> None:
    if not isinstance(layer, LinearBase):
        layer.__class__ = transposed_linear(layer.__class__) if _is_transposed(layer) else Linear
    vars(layer).update(format=format, group_size=group_size, zero_points=zero_points, _path=path)


def become_rms_norm(module: Module, result_type: str) -> None:
    if type(module) is not torch.nn.RMSNorm:
        shape = tuple(module.get_parameter("weight").shape)
        vars(module).update(eps=probing.eps_of(module), normalized_shape=shape, elementwise_affine=True)
    vars(module).update(_result_type=result_type)
    module.__class__ = RMSNorm


def _leave_fused_paths(model: Module) -> None:
    """In evaluation, torch's encoders would multiply by their layers' weights themselves, or pass on nested tensors."""
    for module in model.modules():
        is_encoder = isinstance(module, torch.nn.TransformerEncoder | torch.nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(each, LinearBase) for each in module.modules()):
            switch = "use_nested_tensor" if hasattr(module, "layers") else "activation_relu_or_gelu"
            setattr(module, switch, False)


def by_reason(reasons: dict[str, str]) -> list[tuple[str, str]]:
    """Each reason, and its modules. Names that differ only in their numbers are given once, with a wildcard."""
    groups: dict[str, dict[str, list[str]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for name, reason in reasons.items():
        groups[reason][re.sub(r"\b\d+\b", "*", name)].append(name or "the model")
    lines = []
    for reason, alike in groups.items():
        shown = [f"{pattern} ({len(names)})" if names[2:] else ", ".join(names) for pattern, names in alike.items()]
        lines.append((reason, ", ".join(shown[:_MOST_NAMES]) + ", and more" * (len(shown) > _MOST_NAMES)))
    return lines

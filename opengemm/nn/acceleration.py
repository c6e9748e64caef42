"""Puts our kernels under all that they can serve in a model."""

import glob
import sys
from collections.abc import Iterable
from typing import Any, TypeGuard, TypeVar

import torch
from torch.nn import Module

from opengemm.messages import note
from opengemm.nn import lora, probing, rebinding, residual_norm
from opengemm.nn.attention import IN_F32, MultiheadAttention
from opengemm.nn.building import build_kernels
from opengemm.nn.linear import LinearBase
from opengemm.nn.mlp import FusedMlp, recipe_for
from opengemm.nn.norm import FusedNorm, LayerNorm, RMSNorm, fused_norm_for
from opengemm.nn.report import Report
from opengemm.nn.settings import remember_settings, were_settings_changed
from opengemm.nn.subclassing import become, own_class
from opengemm.nn.swapping import ON_REQUEST, Model, Swap, become_rms_norm, obstacle, require_module
from opengemm.spec.gpu import gpu_of
from opengemm.tuning import ahead

Taken = TypeVar("Taken", bound=Module)

_NO_KERNEL = "modules that have no kernel of ours"


def accelerate(
    model: Model,
    format: str | None = None,
    *,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    group_size: int | None = None,
    zero_points: bool = False,
    training: bool | None = None,
    tune: bool = False,
) -> Model:
    """Makes `model` run our kernels, in place, and returns it. It logs what it took, and what it left to torch.

    It takes linear layers, norms, MLPs, rotary embeddings, attention, experts and the loss. Each module stays the same
    object with the same parameters, and `generate` runs each decode step as one CUDA graph.

    Args:
        format, skip, include, group_size, zero_points: As in `swap_modules`.
        training: Whether to build the backward pass's kernels now too. By default, if the model is in training mode.
        tune: Time the candidates for each kernel at every size, and store the winners. That takes minutes.
    """
    require_module(model)
    device = next((x.device for x in (*model.parameters(), *model.buffers()) if x.is_cuda), None)
    if tune and not device:
        raise ValueError("tune=True times kernels on the model's GPU, so move the model there first")
    note(f"accelerated {type(model).__name__}\n{take_all(model, format, skip, include, group_size, zero_points)}")
    ahead.serve_models()
    if device:
        build_kernels(model, device, gpu_of(device), model.training if training is None else training, tune)
    return model


def take_all(
    model: Module,
    format: str | None = None,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    group_size: int | None = None,
    zero_points: bool = False,
) -> Report:
    swap = Swap(model, (format, group_size, zero_points), skip, include, find_experts=experts_among)
    swap.apply()
    report = Report(swap.names)
    report.left |= swap.left
    _take_spared_layers(swap, report)
    _take_norms(report)
    _take_mlps(swap, report)
    _take_residual_norms(swap, report)
    _take_attention(report)
    lora.take(report)
    transformers = sys.modules.get("transformers")
    if transformers and any(isinstance(module, transformers.PreTrainedModel) for module in model.modules()):
        from opengemm.nn import hugging_face

        hugging_face.take_all(model, report)
    if any(map(_is_f32, report.taken.get(rebinding.ATTENTION, ()))):
        report.remarks.append(IN_F32)
    taken = {module for modules in report.taken.values() for module in modules}
    for module in report.names:
        if module not in taken and [*module.parameters(recurse=False)]:
            report.left.setdefault(module, _NO_KERNEL)
    return report


def experts_among(modules: Iterable[Module]) -> dict[Module, Any]:
    """Those that `og.moe` can run, with their activations."""
    if "transformers.integrations.moe" not in sys.modules:
        return {}
    from opengemm.nn.hugging_face import experts

    return experts.activations(modules)


def _take_spared_layers(swap: Swap, report: Report) -> None:
    """Heads and routers keep their floats, which our kernels multiply too."""
    if any(reason.endswith(ON_REQUEST) for reason in swap.left.values()):
        skipped = [name for name, module in swap.model.named_modules() if module not in swap.names]
        Swap(swap.model, (None, None, False), map(glob.escape, skipped), ()).apply()
    for module in report.names:
        if isinstance(module, LinearBase):
            role = report.left.get(module, "").removesuffix(f", {ON_REQUEST}")
            kind = f" in {module.format}" if module.format else f" kept in floats ({role})" * bool(role)
            report.take(module, f"linear layer{kind}")


def _take_norms(report: Report) -> None:
    result_type_of, kernel_of = map(probing.once_for_each_kind, (probing.rms_norm_result_type, fused_norm_for))
    for module in report.names:
        kind = own_class(module)
        if "norm" not in kind.__name__.lower() or [*module.children()] or _is_obstructed(module, report):
            continue
        if kind is torch.nn.LayerNorm and module.weight is not None and module.weight.ndim == 1:
            module.__class__ = LayerNorm
        elif isinstance(module, RMSNorm | LayerNorm) or _is_taken(module, FusedNorm):
            pass
        elif not isinstance(module, FusedNorm) and (result_type := result_type_of(module)):
            become_rms_norm(module, result_type)  # type: ignore[arg-type]
        elif isinstance(kernel := kernel_of(module), str):
            report.left[module] = kernel
            continue
        else:
            become(module, FusedNorm)
            vars(module).update(_fused=kernel)
            remember_settings(module)
        plain = "RMS norm" if isinstance(module, RMSNorm) else "layer norm"
        report.take(module, f"{kind.__name__}, as a generated kernel" if isinstance(module, FusedNorm) else plain)


def _is_taken(module: Module, mixin: type[Taken]) -> TypeGuard[Taken]:
    return isinstance(module, mixin) and not were_settings_changed(module)


def _is_obstructed(module: Module, report: Report) -> bool:
    if reason := obstacle(module) or ("forward" in vars(module) and "modules whose forward was replaced"):
        report.left[module] = reason
    return bool(reason)


def _take_mlps(swap: Swap, report: Report) -> None:
    adapted = {x: swap.layers[base] for x in report.names if (base := x._modules.get("base_layer")) in swap.layers}
    recipe_of = probing.once_for_each_kind(lambda module: recipe_for(module, swap.layers | adapted))
    for module in report.names:
        if not _is_taken(module, FusedMlp) and "forward" not in vars(module) and (recipe := recipe_of(module)):
            become(module, FusedMlp)
            vars(module).update(_recipe=recipe)
            remember_settings(module, recipe.inlined)
        if _is_taken(module, FusedMlp):
            report.take(module, f"MLP, with {module._recipe.activation or 'a generated kernel'}")


def _take_residual_norms(swap: Swap, report: Report) -> None:
    parts_of = probing.once_for_each_kind(lambda module: residual_norm.parts_of(module, swap.layers))
    for module in report.names:
        if "forward" not in vars(module) and not isinstance(module, FusedMlp) and (parts := parts_of(module)):
            become(module, residual_norm.FusedResidualNorm)
            vars(module).update(_parts=parts)
            remember_settings(module)
            report.take(module, "residual sum, within its layer norm")


def _take_attention(report: Report) -> None:
    """Torch's own, and the rotary embeddings before any."""
    for module in report.names:
        parts = rebinding.rebindable(own_class(module))
        if type(module) is torch.nn.MultiheadAttention and module.bias_k is None and not module.add_zero_attn:
            module.__class__ = MultiheadAttention
        if isinstance(module, MultiheadAttention):
            parts = frozenset([rebinding.ATTENTION])
            report.take(module.out_proj, "linear layer")
        elif parts:
            become(module, rebinding.Rebound)
        for part in sorted(parts):
            report.take(module, part)


def _is_f32(module: Module) -> bool:
    """peft's adapters are in f32 whatever the model's type."""
    return any(x.dtype == torch.float32 and x.ndim > 1 for name, x in module.named_parameters() if "lora_" not in name)

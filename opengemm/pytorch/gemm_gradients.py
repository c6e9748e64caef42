"""The gradients of `gemm`, and so of `linear`; and those of `grouped_gemm`."""

import functools
from typing import cast

import torch
from torch import Tensor

from opengemm.formats.table import Format, resolve_format
from opengemm.ops.activation_backward import activation_backward
from opengemm.ops.declared import Values
from opengemm.ops.declared.types import FLOAT_DTYPES
from opengemm.ops.embedding import embedding_backward
from opengemm.ops.f16_range import factor_for, largest_row
from opengemm.ops.gemm import epilogue_arguments
from opengemm.ops.gemm.api import gemm, gemm_dynamic_k, grouped_gemm
from opengemm.ops.gemm.group_gradients import sums_by_group, weight_gradient
from opengemm.pytorch.autograd import Gradient

_FLOAT_FORMATS = ("bf16", "f16", "tf32", "f32")
_BEFORE_ACTIVATION = ("atype", "btype", "alpha", "beta", "c", "bias", "scale_a", "scale_b", "fast_accum", "portable")
_format_of = functools.cache(resolve_format)  # which would take a tenth of a small layer's time


def _gradients(v: Values) -> dict[str, Tensor | str]:
    entry = _format_of(v.a.dtype, v.b.dtype, None if v.sfa is None else v.sfa.dtype, v.atype, v.btype)
    grad = v.grad_out if v.activation is None else _before_activation(v)
    found: dict[str, Tensor | str] = {}
    if "c" in v.shapes:
        found["c"] = v.beta * _summed_to(grad, v.c.shape).to(torch.promote_types(grad.dtype, v.c.dtype))
    if "bias" in v.shapes and v.bias.ndim == 1:  # torch sums in f32, whatever the result's type
        found["bias"] = grad.sum(0 if grad.ndim == 2 else (0, 1), dtype=torch.promote_types(grad.dtype, v.bias.dtype))
    elif "bias" in v.shapes:
        has_batch = v.bias.ndim == 2 and grad.ndim == 3
        found["bias"] = _summed_to(grad, (v.bias[:, None] if has_batch else v.bias).shape).view(v.bias.shape)
    if entry.name not in _FLOAT_FORMATS and not entry.is_weight_only:
        return {**dict.fromkeys(v.shapes, f"has no gradient for operands in {entry.name} or for their scales"), **found}

    if v.scale_a is not None:
        grad = grad.float() * v.scale_a
    if v.scale_b is not None and not entry.is_weight_only:
        grad = grad.float() * (v.scale_b.mT if v.scale_b.ndim > 1 else v.scale_b)
    (grad, factor), atype = _as_operand(grad, v.a.dtype), entry.a.name
    batch = grad.shape[:-2]
    shares_a = v.a.shape[:-2] != batch
    if "a" in v.shapes:
        columns, of_columns = _decoded_columns(v, entry) if entry.is_weight_only else (v.b.mT, None)
        dtype = torch.float32 if shares_a else grad.dtype
        product = gemm(grad, columns, atype=atype, out_dtype=dtype, alpha=v.alpha, scale_a=factor, scale_b=of_columns)
        found["a"] = product.sum_to_size(v.a.shape) if shares_a else product
    if "b" in v.shapes:
        a = v.a.expand(*batch, -1, -1) if shares_a else v.a
        if shares_b := v.b.shape[:-2] != batch:  # the batch is summed over, like the rows
            grad, a = grad.flatten(0, 1), a.flatten(0, 1)
        product = gemm_dynamic_k(grad.mT, a.mT, atype=atype, out_dtype=a.dtype, alpha=v.alpha, scale_a=factor)
        found["b"] = product[None] if shares_b and v.b.ndim == 3 else product
    return found


def _as_operand(wide: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """A wider tensor may lie outside f16's range though its products do not, so its size goes into a factor."""
    if wide.dtype == dtype:
        return wide, None
    if dtype != torch.float16:
        return wide.to(dtype), None
    factor = factor_for(largest_row(wide))
    return (wide.float() / factor).to(dtype), factor


def _with_f32_range(dtype: torch.dtype) -> torch.dtype:
    """For what is only on the way to a gradient. bf16 has that range already."""
    return torch.float32 if dtype == torch.float16 else dtype


def _summed_to(grad: Tensor, shape: tuple[int, ...]) -> Tensor:
    sizes = (1,) * (grad.ndim - len(shape)) + tuple(shape)
    axes = [axis for axis, size in enumerate(sizes) if size == 1]
    return (grad.sum(axes, keepdim=True, dtype=torch.float32) if axes else grad).view(shape)


def _before_activation(v: Values) -> Tensor:
    """The gradient of what the activation was applied to. The kernel never stored that, so it is computed again."""
    name, grad = epilogue_arguments.activation_name(v.activation, 0), v.grad_out
    if name == "none":
        return grad
    grad = grad.to(_with_f32_range(grad.dtype))
    same = {key: getattr(v, key) for key in _BEFORE_ACTIVATION}
    if v.atype is None and v.a.dtype in FLOAT_DTYPES:
        same["atype"] = v.a.dtype  # which keeps autocast away
    sums = gemm(v.a, v.b, v.sfa, v.sfb, out_dtype=grad.dtype, **same)
    return cast(Tensor, activation_backward(grad, sums, name, v.gate_layout or "halves"))


def _grouped_gradients(v: Values) -> dict[str, Tensor | str]:
    entry = _format_of(v.a.dtype, v.b.dtype, None, v.atype, v.btype)
    if entry.name not in ("bf16", "f16") or v.scale_a is not None or v.scale_b is not None:
        return dict.fromkeys(v.shapes, "has a gradient only for operands in bf16 or f16, with no factors")
    wide, name = v.grad_out, epilogue_arguments.activation_name(v.activation, 0)
    if name != "none":
        wide = wide.to(_with_f32_range(wide.dtype))
        same = {"gather": v.gather, "bias": v.bias, "portable": v.portable}
        sums = grouped_gemm(v.a, v.b, v.offsets, atype=entry.name, out_dtype=wide.dtype, **same)
        wide = activation_backward(wide, sums, name, v.gate_layout or "halves", gate_constants=v.gate_constants)
    if v.with_pre_activation:
        wide = wide + v.grad_pre_activation
    if v.a.dtype == torch.float16:  # what lies in no group must not set the factor
        rows = torch.arange(len(wide), device=wide.device)[:, None]
        wide = torch.where((v.offsets[0] <= rows) & (rows < v.offsets[-1]), wide, 0)
    grad, factor = _as_operand(wide, v.a.dtype)

    found: dict[str, Tensor | str] = {}
    if "bias" in v.shapes:
        by_group = sums_by_group(grad, v.offsets) * (1 if factor is None else factor)
        found["bias"] = (by_group if v.bias.numel() == by_group.numel() else by_group.sum(0)).view(v.bias.shape)
    if "a" in v.shapes:
        by_row = grouped_gemm(grad, v.b.mT, v.offsets, atype=entry.name, out_dtype=v.a.dtype, scale_a=factor)
        tokens = len(v.a)
        found["a"] = by_row if v.gather is None else embedding_backward(by_row, v.gather.clamp(max=tokens - 1), tokens)
    if "b" in v.shapes and v.gather is None:
        found["b"] = weight_gradient(grad, None, v.a, v.offsets, v.b, factor)
    elif "b" in v.shapes:
        found["b"] = weight_gradient(v.a, v.gather, grad, v.offsets, v.b.mT, factor).mT
    return found


def _decoded_columns(v: Values, entry: Format) -> tuple[Tensor, Tensor | None]:
    """Kernels decode a prepared weight only along K, so its `[K, N]` values are its product with the identity."""
    identity = torch.eye(v.a.shape[-1], dtype=v.a.dtype, device=v.a.device)
    values = gemm(identity, v.b, sfb=v.sfb, scale_b=v.scale_b, atype=entry.name, out_dtype=_with_f32_range(v.a.dtype))
    return _as_operand(values, v.a.dtype)


GEMM_GRADIENT = Gradient(_gradients, saves="a b sfa sfb c bias scale_a scale_b")
GROUPED_GRADIENT = Gradient(_grouped_gradients, saves="a b offsets gather bias scale_a scale_b")

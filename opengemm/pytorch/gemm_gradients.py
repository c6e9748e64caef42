"""The gradients of `gemm`, and so of `linear`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from opengemm.formats.table import Format, resolve_format
from opengemm.ops.declared import Values
from opengemm.ops.declared.types import FLOAT_DTYPES
from opengemm.ops.f16_range import factor_for, largest_row
from opengemm.ops.gemm import api, epilogue_arguments
from opengemm.ops.gemm.problem import GATED
from opengemm.pytorch.autograd import Gradient, differentiate
from opengemm.pytorch.library import define
from opengemm.pytorch.public import PUBLIC

_FLOAT_FORMATS = ("bf16", "f16", "tf32", "f32")
_BEFORE_ACTIVATION = ("atype", "btype", "alpha", "beta", "c", "bias", "scale_a", "scale_b", "fast_accum", "portable")
_FEWEST_ROWS = 64
_gemm = PUBLIC["gemm"]


def _gradients(v: Values) -> dict[str, Tensor | str]:
    entry = resolve_format(v.a.dtype, v.b.dtype, None if v.sfa is None else v.sfa.dtype, v.atype, v.btype)
    grad, found = _before_activation(v), dict[str, Tensor | str]()
    if "c" in v.shapes:
        found["c"] = v.beta * _summed_to(grad, v.c.shape).to(torch.promote_types(grad.dtype, v.c.dtype))
    if "bias" in v.shapes:
        has_batch = v.bias.ndim == 2 and grad.ndim == 3
        found["bias"] = _summed_to(grad, (v.bias[:, None] if has_batch else v.bias).shape).view(v.bias.shape)
    if entry.name not in _FLOAT_FORMATS and not entry.is_weight_only:
        return {**dict.fromkeys(v.shapes, f"has no gradient for operands in {entry.name} or for their scales"), **found}

    if v.scale_a is not None:
        grad = grad.float() * v.scale_a
    if v.scale_b is not None and not entry.is_weight_only:
        grad = grad.float() * (v.scale_b.mT if v.scale_b.ndim > 1 else v.scale_b)
    (grad, factor), atype = _as_operand(grad, v.a.dtype), entry.a.name
    if "a" in v.shapes:
        columns, of_columns = _decoded_columns(v, entry) if entry.is_weight_only else (v.b.mT, None)
        is_shared = v.a.shape[:-2] != grad.shape[:-2]
        out_dtype = torch.float32 if is_shared else grad.dtype
        factors = {"alpha": v.alpha, "scale_a": factor, "scale_b": of_columns}
        product = _gemm(grad, columns, atype=atype, out_dtype=out_dtype, **factors)
        found["a"] = product.sum_to_size(v.a.shape)
    if "b" in v.shapes:
        a = v.a.expand(*grad.shape[:-1], v.a.shape[-1])
        if v.b.shape[:-2] != grad.shape[:-2]:  # the batch is summed over, like the rows
            grad, a = grad.flatten(0, 1), a.flatten(0, 1)
        found["b"] = weight_gradient(grad, a, atype, v.alpha, factor).view(v.b.shape)
    return found


def _as_operand(wide: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """A wider tensor may lie outside f16's range though its products do not, so its size goes into a factor."""
    if dtype != torch.float16 or wide.dtype == dtype:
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
    sums = _gemm(v.a, v.b, v.sfa, v.sfb, out_dtype=grad.dtype, **same)
    backward, form = PUBLIC[f"{name.removesuffix('_tanh')}_backward"], (True,) if name.endswith("_tanh") else ()
    if name not in GATED:
        return backward(grad, sums, *form)
    grad_gate, grad_up = backward(grad, sums[..., 0::2].contiguous(), sums[..., 1::2].contiguous(), *form)
    return api.interleave(grad_gate, grad_up, dim=-1)


def _decoded_columns(v: Values, entry: Format) -> tuple[Tensor, Tensor | None]:
    """Kernels decode a prepared weight only along K, so its `[K, N]` values are its product with the identity."""
    identity = torch.eye(v.a.shape[-1], dtype=v.a.dtype, device=v.a.device)
    values = _gemm(identity, v.b, sfb=v.sfb, scale_b=v.scale_b, atype=entry.name, out_dtype=_with_f32_range(v.a.dtype))
    return _as_operand(values, v.a.dtype)


def _sum_over_rows(grad: Tensor, a: Tensor, atype: str, alpha: float, factor: Tensor | None) -> Tensor:
    """alpha * grad.T @ a. The rows are this product's K, which a kernel is compiled for. So zeros make them up to one
    of four lengths an octave, and batches of ever new lengths do not compile ever new kernels."""
    rows = a.shape[-2]
    if missing := -rows % max(2 ** (rows.bit_length() - 3), _FEWEST_ROWS):
        grad, a = pad(grad, (0, 0, 0, missing)), pad(a, (0, 0, 0, missing))
    return api.gemm(grad.mT, a.mT, atype=atype, alpha=alpha, scale_a=factor, out_dtype=a.dtype)


weight_gradient = define(
    "_gemm_weight_gradient(Tensor grad, Tensor a, str atype, float alpha, Tensor? factor) -> Tensor",
    _sum_over_rows,
    lambda grad, a, *others: a.new_empty(*a.shape[:-2], grad.shape[-1], a.shape[-1]),
)
differentiate(weight_gradient, ["out"])

GEMM_GRADIENT = Gradient(_gradients, saves="a b sfa sfb c bias scale_a scale_b")

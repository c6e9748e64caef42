"""Cross entropy fused with the projection before it. Dynamo traces the public function."""

import math
from typing import Any

import torch
from torch import Tensor

from opengemm.dispatch.arguments import refuse_overlap, require_memory, require_tensors
from opengemm.dispatch.autocast import lowered, may_autocast
from opengemm.dispatch.routing import DIRECT, way_for
from opengemm.ops.declared import FLOATS
from opengemm.ops.declared.types import NAMES
from opengemm.ops.f16_range import factor_for, largest_row
from opengemm.ops.gemm.api import gemm, gemm_dynamic_k
from opengemm.ops.loss import cross_entropy
from opengemm.spec.fields import whole_number

_CHUNK_BYTES = 3 * 2**29  # of logits and their gradient; larger chunks pass over grad_weight less often


def fused_linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    *,
    chunk_size: int | None = None,
    with_grad: bool | str | None = None,
    grad_losses: Tensor | None = None,
    skip_invalid: bool = True,
    losses: Tensor | None = None,
    grad_hidden: Tensor | None = None,
    grad_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`cross_entropy` of hidden @ weight.T: the losses, and the gradients of hidden and, in f32, of weight.

    A gradient that is not made is None. The f32 logits exist for `chunk_size` tokens at a time. By default that takes
    up to 1.5 GiB.

    Args:
        hidden: `[..., width]`, in f32, f16 or bf16.
        weight: `[vocab, width]`, in the same type.
        targets: `[...]`.
        with_grad: Which gradients to make: True, False, "hidden" or "weight". One whose tensor is given is always made.
            By default, `grad_losses` asks for those of the inputs that require one, or for both if neither does.
            Without it, none is made under `torch.no_grad()` or if an input requires one, as the backward pass will make
            those that it needs; and otherwise both are.
    """
    if grad_hidden is None and may_autocast():
        hidden, weight = lowered(hidden=hidden, weight=weight)
    if not torch.compiler.is_dynamo_compiling():
        check_projection(hidden, weight, targets)
    wanted = _wanted_gradients(hidden, weight, with_grad, grad_losses)
    inputs = hidden, weight, targets, grad_losses, ignore_index, label_smoothing, chunk_size, skip_invalid
    given = losses, grad_hidden, grad_weight
    is_direct = way_for([*inputs[:4], *given]) == DIRECT
    if not is_direct and all(each is None for each in given):
        losses, grad_hidden, grad_weight = torch.ops.opengemm.fused_linear_cross_entropy.default(*inputs, *wanted)
        return losses, grad_hidden if wanted[0] else None, grad_weight if wanted[1] else None
    made = new_results(hidden, weight, wanted[0] and grad_hidden is None, wanted[1] and grad_weight is None)
    results: Any = tuple(new if each is None else each for each, new in zip(given, made, strict=True))
    (write_results if is_direct else torch.ops.opengemm.fused_linear_cross_entropy_.default)(*inputs, *results)
    return results


def new_results(hidden: Tensor, weight: Tensor, for_hidden: bool, for_weight: bool) -> tuple[Any, ...]:
    return (
        hidden.new_empty(hidden.shape[:-1], dtype=torch.float32),
        hidden.new_empty(hidden.shape) if for_hidden else None,
        hidden.new_empty(weight.shape, dtype=torch.float32) if for_weight else None,
    )


def write_results(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    grad_losses: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    chunk_size: int | None,
    skip_invalid: bool,
    losses: Tensor,
    grad_hidden: Tensor | None,
    grad_weight: Tensor | None,
) -> None:
    check_projection(hidden, weight, targets)
    leading, vocab = hidden.shape[:-1], len(weight)
    results = {"losses": _checked("losses", losses, leading, torch.float32)}
    if grad_hidden is not None:
        results["grad_hidden"] = _checked("grad_hidden", grad_hidden, hidden.shape, hidden.dtype)
    if grad_weight is not None:
        results["grad_weight"] = _checked("grad_weight", grad_weight, weight.shape, torch.float32)
    per_token = require_tensors(targets=targets, **({} if grad_losses is None else {"grad_losses": grad_losses}))
    require_memory(hidden=hidden, weight=weight, **per_token, **results)
    # Each step checks its own tensors, but a later chunk must not read what an earlier one wrote.
    refuse_overlap({"hidden": hidden, "weight": weight, **per_token}, results)
    if grad_losses is not None and grad_losses.dtype != torch.float32:
        raise TypeError(f"grad_losses is {grad_losses.dtype}, and must be f32")
    for name, each in per_token.items():
        if each.shape != leading:
            raise ValueError(f"{name} is {list(each.shape)}, and must be {list(leading)}, like hidden's rows")

    tokens, has_grads = math.prod(leading), len(results) > 1
    has_own_grads = has_grads and hidden.dtype != torch.float32
    rows = _chunk_rows(chunk_size, tokens, vocab * (6 if has_own_grads else 4))
    pitch = vocab + -vocab % 8  # so that the products read and write rows in place
    logits = hidden.new_empty(rows, pitch, dtype=torch.float32)[:, :vocab]
    grads = hidden.new_empty(rows, pitch)[:, :vocab] if has_own_grads else logits
    x, labels = hidden.reshape(tokens, weight.shape[1]), targets.reshape(tokens).contiguous()
    atype = NAMES[hidden.dtype]
    upstream, factor = _scaled_upstream(grad_losses, x) if has_grads else (None, None)
    for first in range(0, max(tokens, 1), rows):
        chunk, count = slice(first, first + rows), min(rows, tokens - first)
        gemm(x[chunk], weight, out=logits[:count], atype=atype)
        cross_entropy(
            logits[:count],
            labels[chunk],
            ignore_index,
            label_smoothing,
            grad_losses=None if upstream is None else upstream[chunk],
            skip_invalid=skip_invalid,
            losses=losses.view(tokens)[chunk],
            grad_logits=grads[:count] if has_grads else None,
        )
        if grad_hidden is not None:
            gemm(grads[:count], weight.T, out=grad_hidden.view(x.shape)[chunk], atype=atype, scale_a=factor)
        if grad_weight is not None:
            a, b, beta = grads[:count].T, x[chunk].T, float(first > 0)
            gemm_dynamic_k(a, b, out=grad_weight, atype=atype, scale_a=factor, beta=beta, c=grad_weight)


def _wanted_gradients(hidden: Tensor, weight: Tensor, with_grad: object, grad_losses: object) -> tuple[bool, bool]:
    """Whether the fused loss makes those of hidden and of weight."""
    if with_grad not in (None, True, False, "hidden", "weight"):
        raise ValueError(f"with_grad must be None, True, False, 'hidden' or 'weight'; got {with_grad!r}")
    if with_grad is not None:
        return with_grad in (True, "hidden"), with_grad in (True, "weight")
    is_tracked = hidden.requires_grad or weight.requires_grad
    if grad_losses is not None and is_tracked:
        return hidden.requires_grad, weight.requires_grad
    both = grad_losses is not None or (torch.is_grad_enabled() and not is_tracked)
    return both, both


def _scaled_upstream(grad_losses: Tensor | None, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Each token's weight, and a factor that was taken out of them, so that the logits' gradient fits x's type."""
    upstream = None if grad_losses is None else grad_losses.reshape(len(x)).contiguous()
    if x.dtype != torch.float16:
        return upstream, None
    upstream = x.new_ones(len(x), dtype=torch.float32) if upstream is None else upstream
    factor = factor_for(largest_row(upstream[:, None]))
    return upstream / factor, factor


def check_projection(hidden: Tensor, weight: Tensor, targets: Tensor) -> None:
    require_tensors(hidden=hidden, weight=weight, targets=targets)
    if NAMES.get(hidden.dtype) not in FLOATS or weight.dtype != hidden.dtype:
        raise TypeError(f"hidden and weight must both be f32, f16 or bf16; got {hidden.dtype} and {weight.dtype}")
    if weight.ndim != 2 or hidden.shape[-1:] != weight.shape[1:] or weight.shape[0] == 0:
        raise ValueError(
            f"hidden is {list(hidden.shape)} and weight is {list(weight.shape)}: they must be [..., n] and [vocab, n]"
        )


def _checked(name: str, given: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    require_tensors([name], **{name: given})
    if (given.shape, given.dtype) != (shape, dtype) or not given.is_contiguous():
        raise ValueError(f"{name} is {given.dtype} {list(given.shape)}, and must be contiguous {dtype} {list(shape)}")
    return given


def _chunk_rows(chunk_size: int | None, tokens: int, row_bytes: int) -> int:
    if chunk_size is not None:
        return min(whole_number("chunk_size", chunk_size, smallest=1), max(tokens, 1))
    most = max(_CHUNK_BYTES // row_bytes // 128, 1) * 128
    return max(tokens, 1) if tokens <= most else 128 * math.ceil(tokens / math.ceil(tokens / most) / 128)

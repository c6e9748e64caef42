"""Cross entropy, alone and fused with the projection before it. Losses are per token: nothing is averaged."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from opengemm.dispatch.arguments import refuse_overlap, require_memory, require_tensors
from opengemm.dispatch.eager import Knobs, run
from opengemm.ops.declared import FLAG, FLOATS, INDICES, Draw, Input, Operator, Output, Real, RowKernel, Values, Whole
from opengemm.ops.declared.types import NAMES
from opengemm.ops.f16_range import factor_for, largest_row
from opengemm.ops.gemm.api import gemm
from opengemm.ops.sampling import spread_logits
from opengemm.spec.fields import whole_number

_CHUNK_BYTES = 3 * 2**29  # of logits and their gradient; larger chunks pass over grad_weight less often


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    *,
    with_grad: bool = False,
    grad_losses: Tensor | None = None,
    skip_invalid: bool = True,
    losses: Tensor | None = None,
    grad_logits: Tensor | None = None,
    config: Knobs = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The f32 loss of each row, and `with_grad` the gradient of their sum, each weighted by its `grad_losses` if those
    are given. A row whose target is negative or `ignore_index` has a loss and a gradient of 0. A target past the last
    column makes both NaN.

    With `skip_invalid=False`, which is kernel-set's rule, only `ignore_index` is skipped, and any other target that is
    no column counts with a logit of 0. `grad_logits` may be `logits`, or have another float type.
    """
    if grad_losses is not None and not with_grad and grad_logits is None:
        raise ValueError("grad_losses weights only the gradient: pass with_grad=True, or multiply the losses by it")
    options = ignore_index, label_smoothing, with_grad, skip_invalid
    return run(CROSS_ENTROPY, (logits, targets, grad_losses, losses, grad_logits), options, config)


def _losses(v: Values) -> tuple[Tensor, Tensor]:
    chosen = torch.arange(v.cols, device=v.logits.device) == v.targets[:, None]
    counts = (v.targets != v.ignore_index) & ((v.targets >= 0) | (not v.skip_invalid))
    logits = v.logits.masked_fill((counts & (v.targets >= v.cols) & v.skip_invalid)[:, None], torch.nan)
    wanted = (1 - v.label_smoothing) * chosen.double() + v.label_smoothing / v.cols
    upstream = counts if v.grad_losses is None else counts * v.grad_losses
    return counts * (logits.logsumexp(1) - (wanted * logits).sum(1)), upstream[:, None] * (logits.softmax(1) - wanted)


def _torch_losses(v: Values) -> tuple[Tensor, Tensor | None]:
    logits = v.logits.detach().requires_grad_(v.with_grad)
    targets = torch.where((v.targets >= 0) & (v.targets < v.cols), v.targets.long(), -100)
    with torch.enable_grad():
        losses = functional.cross_entropy(logits, targets, reduction="none", label_smoothing=v.label_smoothing)
        return losses.detach(), torch.autograd.grad(losses.sum(), logits)[0] if v.with_grad else None


def _labelled(v: Values, draw: Draw) -> dict[str, Tensor]:
    strays = v.cols // 16 + 1  # those past the end would give NaN, but by kernel-set's rule
    labels = draw.integers(-strays, v.cols + strays * (not v.skip_invalid), v.rows)
    targets = torch.where(draw.uniform(v.rows) < 0.1, v.ignore_index, labels)
    return {"logits": spread_logits(v, draw), "targets": targets}


CROSS_ENTROPY = Operator(
    cross_entropy,
    tensors=[
        Input("logits", "*rows cols"),
        Input("targets", "*rows", INDICES),
        Input("grad_losses", "*rows", ("f32",), optional=True),
        Output("losses", "*rows", ("f32",)),
        Output("grad_logits", "*rows cols", FLOATS, may_be="logits", when="with_grad"),
    ],
    options={
        "ignore_index": Whole(smallest=-(2**63)),
        "label_smoothing": Real(0, 1),
        "with_grad": FLAG,
        "skip_invalid": FLAG,
    },
    positive=("cols",),
    kernels=[RowKernel("training/cross_entropy.cuh.j2", name="training/cross_entropy")],
    formula=_losses,
    rival=_torch_losses,
    samples=_labelled,
    atol=lambda v: {"losses": 1e-5, "grad_logits": 1e-6},
)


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
    check_projection(hidden, weight, targets)
    for_hidden, for_weight = wanted_gradients(hidden, weight, with_grad, grad_losses)
    leading, vocab = hidden.shape[:-1], len(weight)
    results = {"losses": _result("losses", losses, hidden, leading, torch.float32)}
    if for_hidden or grad_hidden is not None:
        grad_hidden = results["grad_hidden"] = _result("grad_hidden", grad_hidden, hidden, hidden.shape, hidden.dtype)
    if for_weight or grad_weight is not None:
        grad_weight = results["grad_weight"] = _result("grad_weight", grad_weight, hidden, weight.shape, torch.float32)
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
            losses=results["losses"].view(tokens)[chunk],
            grad_logits=grads[:count] if has_grads else None,
        )
        if grad_hidden is not None:
            gemm(grads[:count], weight.T, out=grad_hidden.view(x.shape)[chunk], atype=atype, scale_a=factor)
        if grad_weight is not None:
            beta = float(first > 0)
            gemm(grads[:count].T, x[chunk].T, out=grad_weight, atype=atype, scale_a=factor, beta=beta, c=grad_weight)
    return results["losses"], grad_hidden, grad_weight


def wanted_gradients(hidden: Tensor, weight: Tensor, with_grad: object, grad_losses: object) -> tuple[bool, bool]:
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


def _result(name: str, given: Tensor | None, hidden: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if given is None:
        return hidden.new_empty(shape, dtype=dtype)
    require_tensors([name], **{name: given})
    if (given.shape, given.dtype) != (shape, dtype) or not given.is_contiguous():
        raise ValueError(f"{name} is {given.dtype} {list(given.shape)}, and must be contiguous {dtype} {list(shape)}")
    return given


def _chunk_rows(chunk_size: int | None, tokens: int, row_bytes: int) -> int:
    if chunk_size is not None:
        return min(whole_number("chunk_size", chunk_size, smallest=1), max(tokens, 1))
    most = max(_CHUNK_BYTES // row_bytes // 128, 1) * 128
    return max(tokens, 1) if tokens <= most else 128 * math.ceil(tokens / math.ceil(tokens / most) / 128)

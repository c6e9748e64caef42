"""Cross entropy. Losses are per token: nothing is averaged."""

import torch
from torch import Tensor
from torch.nn import functional

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.declared import FLAG, FLOATS, INDICES, Draw, Input, Operator, Output, Real, RowKernel, Values, Whole
from opengemm.ops.sampling import spread_logits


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

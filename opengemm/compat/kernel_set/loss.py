"""`ks.loss`. A target that is no column, and is not `ignore_index`, counts with a logit of 0."""

from typing import Any

import torch

import opengemm as og
from opengemm.compat.kernel_set.calling import Invocation


def _per_token(call: Invocation, num_tokens: int, targets_i64: bool | None) -> tuple[Any, Any]:
    labels = call.view("targets", call.index_type("targets", targets_i64), (num_tokens,))
    return labels, call.view("losses", torch.float32, (num_tokens,))


def cross_entropy(
    losses: Any,
    grad_logits: Any,
    logits: Any,
    targets: Any,
    num_tokens: int,
    vocab: int,
    targets_i64: bool | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    dtype: Any = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    call = Invocation("cross_entropy", losses=losses, grad_logits=grad_logits, logits=logits, targets=targets)
    call.require_sizes(1, num_tokens=num_tokens, vocab=vocab)
    x, dx = call.views("logits grad_logits", call.float_type(dtype, ["logits", "grad_logits"]), num_tokens, vocab)
    labels, out = _per_token(call, num_tokens, targets_i64)
    with call.running_on(stream):
        og.cross_entropy(x, labels, ignore_index, label_smoothing, skip_invalid=False, losses=out, grad_logits=dx)
    return losses, grad_logits


def fused_linear_cross_entropy(
    losses: Any,
    grad_hidden: Any,
    grad_weight_fp32: Any,
    hidden: Any,
    weight: Any,
    targets: Any,
    num_tokens: int,
    hidden_dim: int,
    vocab: int,
    targets_i64: bool | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    chunk_size: int = 0,
    dtype: Any = None,
    stream: Any = None,
) -> tuple[Any, Any, Any]:
    results = {"losses": losses, "grad_hidden": grad_hidden, "grad_weight_fp32": grad_weight_fp32}
    call = Invocation("fused_linear_cross_entropy", (), **results, hidden=hidden, weight=weight, targets=targets)
    call.require_sizes(1, num_tokens=num_tokens, hidden_dim=hidden_dim, vocab=vocab)
    kind = call.float_type(dtype, ["hidden", "weight"])
    x, dx = call.views("hidden grad_hidden", kind, num_tokens, hidden_dim)
    w, dw = (
        call.view("weight", kind, (vocab, hidden_dim)),
        call.view("grad_weight_fp32", torch.float32, (vocab, hidden_dim)),
    )
    labels, out = _per_token(call, num_tokens, targets_i64)
    with call.running_on(stream):
        og.fused_linear_cross_entropy(
            x,
            w,
            labels,
            ignore_index,
            label_smoothing,
            chunk_size=chunk_size if chunk_size > 0 else None,
            skip_invalid=False,
            losses=out,
            grad_hidden=dx,
            grad_weight=dw,
        )
    return losses, grad_hidden, grad_weight_fp32

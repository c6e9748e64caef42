"""transformers' losses for language models, by `og.cross_entropy`. That needs no f32 copy of the logits."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss, ForMaskedLMLoss

from opengemm.nn.report import Report
from opengemm.nn.sharding import is_dtensor
from opengemm.nn.subclassing import code_of, own_class
from opengemm.ops.loss import cross_entropy


def take(report: Report) -> None:
    ours: dict[Any, Any] = {ForCausalLMLoss: next_token_loss, ForMaskedLMLoss: token_loss}
    for model in report.names:
        if isinstance(model, PreTrainedModel) and "loss_function" in code_of(own_class(model).forward).co_names:
            stock = getattr(model, "_loss_function", None) or LOSS_MAPPING.get(model.loss_type, ForCausalLMLoss)
            if stock in ours or stock in ours.values():
                model.loss_function = ours.get(stock, stock)
                report.take(model, "loss")


def next_token_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    return token_loss(logits, shift_labels, vocab_size, num_items_in_batch, ignore_index)


def token_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    **_: Any,
) -> Tensor:
    if is_dtensor(logits):  # torch's `loss_parallel` has a rule for its own operator
        return ForMaskedLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index)  # type: ignore[arg-type]
    labels = labels.reshape(-1).to(logits.device)
    count = (labels != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    # A negative label is an error to torch. Past the vocabulary, it makes our loss NaN.
    labels = labels.masked_fill((labels < 0) & (labels != ignore_index), vocab_size)
    losses: Any = cross_entropy(logits.reshape(-1, vocab_size), labels, ignore_index)
    return losses.sum() / (count.to(logits.device) if isinstance(count, Tensor) else count)

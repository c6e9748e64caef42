"""Which gradients the fused loss makes."""

import contextlib

import pytest
import torch

import opengemm as og

TOKENS, WIDTH, VOCAB = 8, 16, 40
LOGITS, OF_HIDDEN, OF_WEIGHT = (TOKENS, VOCAB), (TOKENS, WIDTH), (VOCAB, WIDTH)


def inputs(*tracked):
    hidden, weight = (torch.ones(rows, WIDTH).bfloat16() for rows in (TOKENS, VOCAB))
    return hidden.requires_grad_("hidden" in tracked), weight.requires_grad_("weight" in tracked), torch.arange(TOKENS)


def products(launches):
    return [(call.sizes["m"], call.problem.n) for name, call, _ in launches if name.startswith("gemm")]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("tracked", "made"), [("hidden", [OF_HIDDEN]), ("weight", [OF_WEIGHT]), ("hidden weight", [OF_HIDDEN, OF_WEIGHT])]
)
def test_a_step_makes_each_gradient_that_it_needs_once(tracked, made, compiled, launches):
    loss = og.fused_linear_cross_entropy
    losses, *grads = (torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss)(
        *inputs(*tracked.split())
    )
    losses.sum().backward()
    assert grads == [None, None] and products(launches) == [LOGITS, LOGITS, *made]


@pytest.mark.parametrize(
    ("mode", "tracked", "options", "made"),
    [
        (torch.no_grad, "hidden weight", {}, []),
        (torch.inference_mode, "", {}, []),
        (contextlib.nullcontext, "", {}, [OF_HIDDEN, OF_WEIGHT]),
        (contextlib.nullcontext, "", {"with_grad": False}, []),
        (contextlib.nullcontext, "hidden", {"grad_losses": torch.ones(TOKENS)}, [OF_HIDDEN]),
        (contextlib.nullcontext, "hidden", {"grad_weight": torch.ones(OF_WEIGHT)}, [OF_WEIGHT]),
        (torch.no_grad, "", {"grad_losses": torch.ones(TOKENS)}, [OF_HIDDEN, OF_WEIGHT]),
        (torch.no_grad, "", {"with_grad": "hidden"}, [OF_HIDDEN]),
    ],
)
def test_the_gradients_that_a_call_returns(mode, tracked, options, made, launches):
    with mode():
        _, *grads = og.fused_linear_cross_entropy(*inputs(*tracked.split()), **options)
    assert [grad.shape for grad in grads if grad is not None] == made == products(launches)[1:]


def test_a_label_past_the_end_shows_in_the_loss_and_the_gradients(references):
    hidden, weight, targets = inputs("hidden", "weight")
    targets[:2] = torch.tensor([VOCAB, -1])
    losses = og.fused_linear_cross_entropy(hidden, weight, targets)[0]
    losses.sum().backward()
    for result in (losses, hidden.grad):
        assert result[0].isnan().all() and not result[1].any() and result[2:].isfinite().all()
    assert weight.grad.isnan().all()

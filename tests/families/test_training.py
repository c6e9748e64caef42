import math

import pytest
import torch
from torch.nn import functional

import opengemm as og


def test_each_token_has_its_own_upstream_gradient(device):
    logits, targets = torch.randn(3, 264, device=device), torch.tensor([5, 0, 263], device=device)
    upstream, leaf = torch.tensor([0, 2, 0.5], device=device), logits.double().requires_grad_()
    expected = functional.cross_entropy(leaf, targets, reduction="none")
    losses, grads = og.cross_entropy(logits, targets, grad_losses=upstream, grad_logits=logits)
    assert grads is logits
    torch.testing.assert_close(losses, expected.float())
    torch.testing.assert_close(grads, torch.autograd.grad(expected, leaf, upstream)[0].float())


def test_rows_with_no_label_give_zeros_and_labels_past_the_end_give_nan(device):
    logits, targets = torch.zeros(6, 264, device=device), torch.tensor([300, -1, 264, 2**40, 263, 0], device=device)
    logits[:2] = math.nan
    losses, grads = og.cross_entropy(logits, targets, 300, grad_losses=torch.ones(6, device=device), with_grad=True)
    for result in (losses, grads):
        assert not result[:2].any() and result[2:4].isnan().all() and result[4:].isfinite().all()


def test_masked_logits_take_no_part_in_the_loss(device):
    logits = torch.full((1, 264), -math.inf, device=device)
    logits[0, 260:] = 5
    assert og.cross_entropy(logits, torch.tensor([261], device=device)).item() == pytest.approx(math.log(4))


@pytest.mark.exhaustive
@pytest.mark.parametrize("chunk_size", [None, 8])
def test_fused_linear_cross_entropy_agrees_with_autograd(device, chunk_size):
    hidden, weight = (0.5 * torch.randn(shape, device=device).bfloat16() for shape in ((2, 7, 16), (37, 16)))
    targets, upstream = torch.randint(37, (2, 7), device=device), torch.rand(2, 7, device=device)
    targets[1, 2] = -100
    x, w = hidden.double().requires_grad_(), weight.double().requires_grad_()
    logits = x @ w.T
    expected = functional.cross_entropy(logits.mT, targets, reduction="none", label_smoothing=0.1)
    dx, dw, dlogits = torch.autograd.grad(expected, (x, w, logits), upstream)
    losses, grad_hidden, grad_weight = og.fused_linear_cross_entropy(
        hidden,
        weight,
        targets,
        label_smoothing=0.1,
        chunk_size=chunk_size,
        grad_losses=upstream,
        grad_weight=torch.full((37, 16), math.nan, device=device),
    )
    torch.testing.assert_close(losses, expected.float())
    # Each term has a gradient of the logits that was rounded to bf16, and grad_hidden is rounded again.
    assert ((grad_hidden - dx).abs() <= 2**-8 * (dlogits.abs() @ w.abs() + dx.abs())).all()
    assert ((grad_weight - dw).abs() <= 2**-8 * dlogits.flatten(0, 1).abs().T @ x.flatten(0, 1).abs()).all()


def test_fused_linear_cross_entropy_of_no_tokens_and_of_bad_input(device):
    hidden, weight = torch.ones(4, 16, device=device), torch.ones(37, 16, device=device)
    targets = torch.zeros(4, dtype=torch.int64, device=device)
    losses, _, grad_weight = og.fused_linear_cross_entropy(hidden[:0], weight, targets[:0], grad_weight=weight + 1)
    assert (losses.shape, grad_weight.any()) == ((0,), False)
    with pytest.raises(ValueError, match=r"targets is \[3\], and must be \[4\]"):
        og.fused_linear_cross_entropy(hidden, weight, targets[:3])
    with pytest.raises(ValueError, match="grad_weight overlaps weight"):
        og.fused_linear_cross_entropy(hidden, weight, targets, grad_weight=weight)


def test_several_steps_follow_torchs_optimisers(device):
    start, grads = torch.randn(1003, device=device), torch.randn(4, 1003, device=device)
    theirs, ours = ([start.clone(), start.clone()] for _ in range(2))
    optimizers = torch.optim.AdamW(theirs[:1], 0.1, weight_decay=0.1), torch.optim.SGD(theirs[1:], 0.1, 0.9)
    first, second, momentum = (torch.zeros_like(start) for _ in range(3))
    for step, grad in enumerate(grads, 1):
        for param, optimizer in zip(theirs, optimizers, strict=True):
            param.grad = grad.clone()
            optimizer.step()
        og.adamw_(ours[0], grad.clone(), first, second, 0.1, step, weight_decay=0.1)
        og.sgd_momentum_(ours[1], grad.clone(), momentum, 0.1)
    torch.testing.assert_close(ours, theirs)


def test_global_grad_norm_of_unlike_tensors(device):
    grads = [torch.full((3, 3), 300, device=device).half(), None, torch.full((16,), -300.0, device=device)]
    assert og.global_grad_norm([*grads, torch.ones(0, device=device)]).item() == 1500  # a square overflows f16
    grads[2][5] = math.nan
    assert og.global_grad_norm(grads).isnan()
    with pytest.raises(ValueError, match="holds no tensor"):
        og.global_grad_norm([None])

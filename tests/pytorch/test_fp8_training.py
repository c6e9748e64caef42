"""A linear layer with all three products in fp8."""

import copy

import pytest
import torch

import opengemm as og
from opengemm.formats.quantization import spread_blocks
from tests.pytorch.families import tiny


def rounded(x, height):
    codes, scales = og.quantize(x.detach().contiguous().cpu(), "e4m3", scale=f"{height}x128")
    return codes.double() * spread_blocks(scales, height, *x.shape)


def layer_and_tensors(device, tokens, inputs=264, outputs=136):
    layer = og.nn.Linear(inputs, outputs, device=device, dtype=torch.bfloat16, format="fp8_training")
    # Tokens of very different sizes, so that a factor that was taken from the wrong block would show.
    x, grad = (torch.randn(tokens, width) * torch.logspace(-2, 2, tokens)[:, None] for width in (inputs, outputs))
    return layer, x.bfloat16().to(device).requires_grad_(), grad.flip(0).bfloat16().to(device)


@pytest.mark.parametrize("tokens", [1, 200])
def test_each_product_is_that_of_operands_rounded_along_its_k(tokens, device):
    layer, x, grad = layer_and_tensors(device, tokens)
    y = layer(x)
    found = [y, *torch.autograd.grad(y, [x, layer.weight, layer.bias], grad)]
    expected = [
        rounded(x, 1) @ rounded(layer.weight, 128).T + layer.bias.cpu(),
        rounded(grad, 1) @ rounded(layer.weight.T, 128).T,
        rounded(grad.T, 1) @ rounded(x.T, 128).T,
        grad.cpu().double().sum(0),
    ]
    for ours, wanted in zip(found, expected, strict=True):  # a value at a tie may get either code
        assert (ours.cpu() - wanted).norm() < 2**-7 * wanted.norm()
    with torch.no_grad():
        assert torch.equal(layer(x), y)


def test_all_products_are_in_fp8_and_each_tensor_is_read_once(launches):
    layer, x, grad = layer_and_tensors("cpu", 200)
    layer(x).backward(grad)
    both = "quantize_fp8_both_ways"
    assert [name for name, *_ in launches] == [both, both, "gemm", both, "gemm", "gemm_dynamic_k"]
    assert {call.problem.dtype for name, call, _ in launches if name != both} == {"e4m3"}


def test_a_frozen_weight_keeps_nothing_of_the_input(launches):
    layer, x, _ = layer_and_tensors("cpu", 200)
    layer.weight.requires_grad_(False)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.shape) or each, lambda each: each):
        layer(x)
    assert kept == [(264, 256), (3, 2)]


def test_no_tokens_give_zero_gradients(quick_device):
    layer, x, grad = layer_and_tensors(quick_device, 0)
    layer(x).backward(grad)
    assert x.grad.shape == x.shape and not layer.weight.grad.any()


def test_an_overflow_reaches_the_gradients_so_that_a_loss_scaler_sees_it(device):
    layer, x, grad = layer_and_tensors(device, 200)
    grad[7, 3] = torch.inf
    layer(x).backward(grad)
    assert x.grad[7].isnan().all() and x.grad[8:].isfinite().all() and layer.weight.grad[3].isnan().all()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_accelerated_model_has_nearly_the_stock_gradients(family, quick_device):
    stock = tiny(family, num_hidden_layers=1).to(quick_device)
    ours, ids = og.nn.accelerate(copy.deepcopy(stock), "fp8_training"), torch.arange(3, 43, device=quick_device)[None]
    found, wanted = (
        torch.cat([each.flatten() for each in torch.autograd.grad(model(ids, labels=ids).loss, [*model.parameters()])])
        for model in (ours, stock)
    )
    assert 2**-6 < (found - wanted).float().norm() / wanted.float().norm() < 2**-2  # more than bf16 would leave

"""Attention and rotary embeddings as users write them, with torch's functions."""

import pytest
import torch
from torch.nn import functional

import opengemm as og
from tests.pytorch.families import Trio

GAIN, CALLS = 1.0, 0


class Attention(torch.nn.Module):
    def forward(self, *args, **kwargs):
        return functional.scaled_dot_product_attention(*args, **kwargs)


def noise(device, *shape):
    return torch.randn(*shape, dtype=torch.bfloat16, device=device)


def assert_close(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=2**-5, atol=2**-5)


@pytest.mark.parametrize("hidden", [-1e9, torch.finfo(torch.bfloat16).min])
def test_left_padding_by_a_finite_mask_has_gradients(hidden, device, monkeypatch):
    monkeypatch.setattr("opengemm.tuning.ahead.serve_models", lambda: None)
    inputs = [noise(device, 1, 1, 6, 64).requires_grad_() for _ in range(3)]
    seen = torch.ones(6, 6, device=device).tril().bool() & (torch.arange(6, device=device) >= 2)
    mask = inputs[0].new_zeros(6, 6).masked_fill(~seen, hidden)
    modules = og.nn.accelerate(Attention()), Attention()
    assert_close(*(torch.autograd.grad(each(*inputs, mask)[:, :, 2:].sum(), inputs) for each in modules))


CALLS_FOR_TORCH = {
    "one head of queries": lambda attend, x: attend(x[:, :1], x, x),
    "one head of values": lambda attend, x: attend(x, x, x[:, :1]),
    "one row of values": lambda attend, x: attend(x, x, x[:1]),
    "a tensor as scale": lambda attend, x: attend(x, x, x, scale=torch.tensor(0.3)),
}


@pytest.mark.parametrize("name", CALLS_FOR_TORCH)
def test_what_no_kernel_takes_goes_to_torch(name, quick_device):
    call, x = CALLS_FOR_TORCH[name], noise(quick_device, 2, 4, 6, 16)
    with pytest.warns(og.OpenGemmWarning, match="torch runs attention"):
        assert torch.equal(call(og.nn.accelerate(Attention()), x), call(Attention(), x))


def test_contiguous_queries_give_a_contiguous_result(quick_device):
    x = noise(quick_device, 2, 4, 6, 16)
    assert og.nn.accelerate(Attention())(x, x, x).is_contiguous()


def test_a_causal_hint_beside_padding_leaves_the_mask_in_force(quick_device):
    trio = Trio(torch.nn.MultiheadAttention(32, 2, batch_first=True).bfloat16(), quick_device)
    x, padding = noise(quick_device, 2, 6, 32), torch.zeros(2, 6, device=quick_device)
    mask = noise(quick_device, 6, 6) + torch.nn.Transformer.generate_square_subsequent_mask(6, quick_device).bfloat16()

    def result(model):
        given, pad, bias = (each.to(model.in_proj_weight.dtype) for each in (x, padding, mask))
        return model(given, given, given, pad, False, bias, is_causal=True)[0]

    trio.assert_agree(result)


def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    return [(GAIN * (x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None])).to(x.dtype).contiguous()]


class Turning(torch.nn.Module):
    def forward(self, x, cos, sin):
        results = turned(x, cos, sin)
        assert type(results) is list and results[0].is_contiguous()
        return results[0], functional.scaled_dot_product_attention(*results * 3)


def test_a_rotary_function_keeps_its_form_and_follows_its_globals(quick_device, monkeypatch, capsys):
    ours = og.nn.accelerate(Turning())
    x, table = noise(quick_device, 2, 6, 4, 16).transpose(1, 2), noise(quick_device, 2, 6, 16)
    assert "rotary embeddings" in capsys.readouterr().err
    for gain in (1.0, 0.25):
        monkeypatch.setitem(globals(), "GAIN", gain)
        for heads, tables in ((x, table), (x, table[:1]), (x[:1], table), (x, table.double())):
            assert_close(ours(heads, tables, tables)[0], Turning()(heads, tables, tables)[0])


class Counting(torch.nn.Module):
    def forward(self, x):
        global CALLS
        CALLS += 1
        return functional.scaled_dot_product_attention(x, x, x)


def test_a_method_still_sets_its_globals(quick_device):
    before = CALLS
    og.nn.accelerate(Counting())(noise(quick_device, 1, 2, 4, 8))
    assert before + 1 == CALLS

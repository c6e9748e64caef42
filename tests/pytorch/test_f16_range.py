"""In f16, a gradient that fits is found, however large or small the values on the way to it are."""

import pytest
import torch
from torch.nn import functional

import opengemm as og
from tests.pytorch.test_gradients import attention


def assert_found(ours, reference, leaves, upstream):
    narrow, wide = ([x.to(kind).requires_grad_() for x in leaves] for kind in (torch.float16, torch.float64))
    result = ours(*narrow)
    upstream = upstream.to(result.dtype)
    found, expected = torch.autograd.grad(result, narrow, upstream), reference(*wide)
    for got, wanted in zip(found, torch.autograd.grad(expected, wide, upstream.double()), strict=True):
        assert wanted.half().isfinite().all()
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=2**-8 * float(wanted.abs().max()) + 2**-24)


def halves(device, size, *shape):
    return (size * torch.randn(shape, device=device)).half()


@pytest.mark.parametrize("activation", ["silu", "gelu", "swiglu"])
def test_a_sum_beyond_the_range_before_an_activation(activation, references):
    def reference(x, weight):
        sums = x @ weight.T
        is_gated = activation == "swiglu"
        return functional.silu(sums[:, 0::2]) * sums[:, 1::2] if is_gated else getattr(functional, activation)(sums)

    x, weight = torch.full((4, 64), 40.0), torch.full((8, 64), -30.0)
    weight[4:] = 2**-10
    options = {"activation": activation, "gate_layout": "interleaved" if activation == "swiglu" else None}
    assert_found(lambda *xs: og.linear(*xs, **options), reference, [x, weight], torch.ones_like(reference(x, weight)))


def test_a_row_of_nan_spoils_no_other_row(references):
    x, weight = torch.ones(4, 16).half().requires_grad_(), torch.ones(8, 16).half()
    og.gemm(x, weight).backward(torch.tensor([torch.inf, torch.nan, 2, 3])[:, None].expand(4, 8))
    assert not x.grad[:2].isfinite().any() and x.grad[2:, 0].tolist() == [16, 24]


def test_c_and_a_prepared_weight_may_be_beyond_the_range(references):
    x, c = torch.zeros(4, 64).half().requires_grad_(), torch.zeros(4, 8, requires_grad=True)
    weight = og.prepare_weight(torch.full((8, 64), 448.0 * 256), "e4m3", dtype=torch.float16)
    og.gemm(x, weight, c=c, beta=2**24).backward(torch.full((4, 8), 2**-6).half())
    assert x.grad.unique().tolist() == [448 * 32] and c.grad.unique().tolist() == [2**18]


@pytest.mark.parametrize(
    ("upstream", "of_values", "of_queries", "out_dtype"),
    [(1e5, 0.05, 0.1, "f32"), (1e-8, 3e3, 1, "f32"), (3e3, 3e3, 1e-4, None)],
)
def test_attention(upstream, of_values, of_queries, out_dtype, quick_device):
    q, k = (halves(quick_device, of_queries, 1, rows, 1, 32) for rows in (4, 40))
    v, grad = halves(quick_device, of_values, 1, 40, 1, 32), upstream * torch.randn_like(q.float()).sign()

    def ours(q, k, v):
        return og.flash_attn(q, k, v, softmax_scale=0.2, out_dtype=out_dtype)

    assert_found(ours, lambda *xs: attention(*xs, causal=False), [q, k, v], grad)


@pytest.mark.parametrize(("upstream", "size"), [(2e5, 0.02), (1e-6, 1)])
def test_the_fused_loss(upstream, size, quick_device):
    hidden, weight = (halves(quick_device, size, rows, 64) for rows in (64, 64))
    targets, weights = torch.arange(64, device=quick_device), torch.full((64,), upstream, device=quick_device)
    wide = [x.double().requires_grad_() for x in (hidden, weight)]
    losses = functional.cross_entropy(wide[0] @ wide[1].T, targets, reduction="none")
    found = og.fused_linear_cross_entropy(hidden, weight, targets, grad_losses=weights)[1:]
    for got, wanted in zip(found, torch.autograd.grad(losses, wide, weights.double()), strict=True):
        rounding = 2**-24 * (got.dtype == torch.float16)
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=2**-9 * float(wanted.abs().max()) + rounding)

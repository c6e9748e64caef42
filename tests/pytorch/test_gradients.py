"""Gradients, against autograd on the float64 formula."""

import functools
import itertools

import pytest
import torch
from torch.nn import functional

import opengemm as og
from opengemm.ops.declared import Values
from tests.declared_cases import row

BF16_STEP = 2**-8  # the most that one rounding changes a value by, relatively


def several(results):
    return results if isinstance(results, tuple) else (results,)


def assert_gradients(ours, reference, leaves, roundings=2):
    """Each result gets a random upstream gradient. An error is measured against the largest value of its tensor."""
    narrow, wide = ([x.detach().to(kind or x.dtype).requires_grad_() for x in leaves] for kind in (None, torch.float64))
    results = several(ours(*narrow))
    upstream = [torch.randn_like(result) for result in results]
    found = torch.autograd.grad(results, narrow, upstream)
    expected = torch.autograd.grad(several(reference(*wide)), wide, [each.double() for each in upstream])
    for leaf, got, wanted in zip(leaves, found, expected, strict=True):
        assert got.dtype == leaf.dtype
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=roundings * BF16_STEP * float(wanted.abs().max()))


def normal(device, *shapes):
    return [torch.randn(shape, device=device).bfloat16() for shape in shapes]


@pytest.mark.parametrize(
    "case",
    [
        *(row(name, "bf16") for name in ("relu", "silu", "gelu", "swiglu", "geglu", "swiglu_packed")),
        *(row(name, "bf16", "", "eps=0.5") for name in ("rms_norm", "rms_norm_residual")),
        row("layer_norm", "bf16", "", "eps=0.5 bias=true"),
        row("rope", "bf16", "", "k=true positions=true interleaved=true theta=500 offset=3"),
        row("embedding_lookup", "bf16"),
        row("cross_entropy", "bf16", "", "label_smoothing=0.1 ignore_index=3"),
    ],
    ids=lambda case: case.op.name,
)
def test_declared_operators(case, quick_device):
    op, call = case.op, case.call()
    inputs = op.random_inputs(call, torch.Generator(quick_device).manual_seed(0))
    names = [name for name, x in inputs.items() if x.is_floating_point()]

    def ours(*leaves):
        return getattr(og, op.name)(**{**inputs, **dict(zip(names, leaves, strict=True))}, **op.options_of(call))

    def reference(*leaves):
        tensors = {**dict.fromkeys(op.tensor_names), **inputs, **dict(zip(names, leaves, strict=True))}
        results = several(op.formula(Values(**vars(op.values_of(call)), **tensors)))
        return results[:1] if op.name == "cross_entropy" else results

    assert_gradients(ours, reference, [inputs[name] for name in names])


def test_linear_with_a_bias_and_a_gated_activation(quick_device):
    def reference(x, weight, bias):
        sums = functional.linear(x, weight, bias)
        return functional.silu(sums[..., 0::2]) * sums[..., 1::2]

    x, weight, bias = normal(quick_device, (3, 19, 64), (64, 64), 64)
    ours = functools.partial(og.linear, activation="swiglu", gate_layout="interleaved")
    assert_gradients(ours, reference, [x, weight / 8, bias], roundings=3)


def test_a_batch_with_a_shared_operand_alpha_and_c(quick_device):
    def ours(a, b, c):
        return og.gemm(a, b, alpha=0.5, beta=-2, c=c)

    assert_gradients(ours, lambda a, b, c: 0.5 * a @ b.mT - 2 * c, normal(quick_device, (24, 64), (2, 32, 64), (24, 1)))


def test_a_gradient_passes_through_a_prepared_weight(quick_device):
    x, weight = normal(quick_device, (64, 64), (64, 64))
    weight = og.prepare_weight(weight, "int4", group_size=32)
    assert_gradients(lambda x: og.linear(x, weight), lambda x: x @ weight.dequantize().double().T, [x])


def test_the_fused_loss_weighs_each_token_by_its_own_gradient(quick_device):
    hidden, weight = normal(quick_device, (64, 64), (64, 64))
    targets = torch.randint(64, (64,), device=quick_device).index_fill(0, torch.tensor([5], device=quick_device), -100)
    assert_gradients(
        lambda hidden, weight: og.fused_linear_cross_entropy(hidden, weight, targets)[0],
        lambda hidden, weight: functional.cross_entropy(hidden @ weight.T, targets, reduction="none"),
        [hidden, weight / 8],
    )


def attention(q, k, v, causal=True):
    q, k, v = (x.transpose(-2, -3) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=0.2, enable_gqa=True).transpose(
        -2, -3
    )


def test_attention(quick_device):
    def ours(q, k, v):
        return og.flash_attn(q, k, v, True, 0.2, align="top_left")

    assert_gradients(ours, attention, normal(quick_device, (1, 24, 2, 32), (1, 40, 1, 32), (1, 40, 1, 32)), roundings=4)


@pytest.mark.parametrize("options", [{}, {"finite_lse": True, "out_dtype": "f32"}])
def test_attention_with_its_log_sum_exp(options, quick_device):
    def reference(q, k, v):
        scores = torch.einsum("bqhd,bkd->bhqk", q, k[:, :, 0]) / 32**0.5
        return torch.einsum("bhqk,bkd->bqhd", scores.softmax(3), v[:, :, 0]), scores.logsumexp(3)

    leaves = normal(quick_device, (1, 24, 2, 32), (1, 40, 1, 32), (1, 40, 1, 32))
    assert_gradients(lambda *x: og.flash_attn(*x, with_lse=True, **options), reference, leaves, roundings=4)


def test_attention_on_packed_sequences(quick_device):
    queries, keys = [0, 20, 20, 50], [0, 24, 27, 60]  # the second has no query, and the last rows are in none

    def ours(q, k, v):
        bounds = (torch.tensor(each, device=quick_device, dtype=torch.int32) for each in (queries, keys))
        return og.flash_attn_varlen(q, k, v, *bounds, True, 0.2, align="top_left")

    def reference(q, k, v):
        spans = zip(itertools.pairwise(queries), itertools.pairwise(keys), strict=True)
        return torch.cat([*(attention(q[a:b], k[c:d], v[c:d]) for (a, b), (c, d) in spans if a < b), 0 * q[50:]])

    assert_gradients(ours, reference, normal(quick_device, (53, 2, 32), (62, 1, 32), (62, 1, 32)), roundings=4)


@pytest.mark.usefixtures("references")
def test_attention_takes_a_gradient_that_starts_off_a_boundary():
    q, k, v, grad = normal("cpu", *[(1, 5, 2, 32)] * 4)
    out = og.flash_attn(q.requires_grad_(), k, v)
    shifted = torch.cat([grad.new_ones(1), grad.flatten()])[1:].view_as(grad)
    assert torch.equal(*(torch.autograd.grad(out, q, each, retain_graph=True)[0] for each in (grad, shifted)))

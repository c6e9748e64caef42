"""Flash attention as its users call it. Most tests have one head size and one set of options, so few kernels."""

import functools

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import opengemm as og
from opengemm.ops.attention.common import HEAD_SIZES
from opengemm.spec.gpu import SHARED_KIB, typical_gpu
from tests.declared_cases import DECLARED

BOTH_KERNELS = pytest.mark.parametrize("portable", [False, True], ids=["wgmma", "mma.sync"])


def random_qkv(queries, keys, device, batch=(1,), heads=(2, 1), head_dim=32, dtype=torch.float16):
    shapes = (queries, heads[0]), (keys, heads[1]), (keys, heads[1])
    return [torch.randn(*batch, *shape, head_dim, device=device).to(dtype) for shape in shapes]


def causal(portable):
    return functools.partial(og.flash_attn, causal=True, with_lse=True, portable=portable)


def causal_packed(portable):
    return functools.partial(og.flash_attn_varlen, causal=True, with_lse=True, portable=portable)


def torch_results(grad_out, *qkv):
    leaves = [each.detach().requires_grad_() for each in qkv]
    by_head = (each.transpose(1, 2) for each in leaves)
    out = scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)
    return out, *torch.autograd.grad(out, leaves, grad_out)


def assert_within_twice_torchs_error(qkv, portable=False):
    grad_out = torch.randn_like(qkv[0])
    out, lse = causal(portable)(*qkv)
    ours = out, *og.flash_attn_backward(grad_out, *qkv, out, lse, causal=True, portable=portable)
    exact = torch_results(*(each.double() for each in (grad_out, *qkv)))
    for mine, theirs, right in zip(ours, torch_results(grad_out, *qkv), exact, strict=True):
        for order in (2, torch.inf):
            assert (mine - right).flatten().norm(order) <= 2 * (theirs - right).flatten().norm(order)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype, portable", [(torch.float16, False), (torch.bfloat16, True)])
def test_errors_are_within_twice_those_of_torchs_own_16_bit_attention(device, dtype, portable):
    assert_within_twice_torchs_error(random_qkv(200, 200, device, dtype=dtype), portable)


@pytest.mark.exhaustive
@BOTH_KERNELS
def test_queries_that_see_no_key_give_zeros_and_no_gradient(device, portable):
    q, k, v = random_qkv(7, 3, device)
    out, lse = causal(portable)(q, k, v, out=torch.full_like(q, torch.nan))
    assert not out[:, :4].any() and lse[..., :4].isneginf().all()
    assert torch.equal(out[0, 4], v[0, 0].expand(2, 32)) and lse[..., 4:].isfinite().all()

    grad_out = torch.randn_like(q)
    backward = functools.partial(og.flash_attn_backward, causal=True, portable=portable)
    grad_q, *others = backward(grad_out, q, k, v, out, lse)
    _, *without_them = backward(grad_out[:, 4:], q[:, 4:], k, v, out[:, 4:], lse[..., 4:])
    assert not grad_q[:, :4].any()
    torch.testing.assert_close(others, without_them)

    out, lse = causal(portable)(q, k[:, :0], v[:, :0], out=torch.full_like(q, torch.nan))
    assert not out.any() and lse.isneginf().all()


@BOTH_KERNELS
def test_no_real_score_is_so_low_that_masked_keys_outweigh_it(device, portable):
    q, k, v = random_qkv(3, 21, device)
    q[:], k[:] = 0, 0
    q[..., 0], k[..., 0] = 300, -300
    out, lse = causal(portable)(q, k, v, softmax_scale=1)
    counts = torch.arange(1, 22, device=device)
    means = (v.float().cumsum(1) / counts[:, None, None])[:, -3:]
    torch.testing.assert_close(out, means.half().expand_as(out), rtol=0, atol=2**-10)
    torch.testing.assert_close(lse, (counts[-3:].log() - 90000).expand_as(lse), rtol=2**-22, atol=0)


@BOTH_KERNELS
def test_huge_scores_give_the_best_keys_value_or_nan(device, portable):
    q, k, v = random_qkv(40, 40, device)
    q[:], k[:] = 0, 0
    q[..., 0], k[:, 0, :, 0] = torch.linspace(1e3, 6e4, 40, device=device)[:, None], 6e4
    out, lse = causal(portable)(q, k, v, softmax_scale=1)
    grads = og.flash_attn_backward(
        q[:, :1], q[:, :1], k[:, :1], v[:, :1], out[:, :1], lse[..., :1], True, 1, portable=portable
    )
    assert all(each.isnan().all() for each in grads)
    assert (out.isclose(v[:, :1], rtol=2**-9, atol=2**-14) | ~out.isfinite()).all()
    assert out[:, 0].isfinite().all()


@BOTH_KERNELS
def test_views_need_no_copy(device, portable):
    """Heads come before rows, in slices of one fused projection; and one key head is expanded over the batch."""
    fused = torch.randn(2, 4, 45, 32, device=device).half()
    q, k, v = fused.transpose(1, 2).split([2, 1, 1], 2)
    k, out = k[:1].expand(2, -1, -1, -1), torch.empty_like(fused[:, :2]).transpose(1, 2)
    results = causal(portable)(q, k, v, out=out)
    assert results[0] is out
    assert all(map(torch.equal, results, causal(portable)(q.contiguous(), k.contiguous(), v.contiguous())))


@pytest.mark.exhaustive
@BOTH_KERNELS
def test_a_packed_sequence_is_as_if_alone_among_nans(device, portable):
    q, k, v = (torch.full_like(each, torch.nan) for each in random_qkv(90, 300, device, batch=()))
    q[11:61], k[5:222], v[5:222] = alone = random_qkv(50, 217, device, batch=())
    bounds = torch.tensor([[2, 11, 11, 61, 80], [0, 3, 5, 222, 300]], dtype=torch.int32, device=device)
    out, lse = causal_packed(portable)(q, k, v, *bounds)
    expected, expected_lse = causal(portable)(*(each[None] for each in alone))
    torch.testing.assert_close(out[11:61], expected[0], rtol=0, atol=2**-10)
    torch.testing.assert_close(lse[:, 11:61], expected_lse[0])
    for of_no_sequence in (slice(2), slice(80, None)):
        assert not out[of_no_sequence].any() and lse[:, of_no_sequence].isneginf().all()


@BOTH_KERNELS
def test_no_bounds_lead_outside_the_tensors(device, portable):
    """The simulator refuses any access outside them."""
    qkv = random_qkv(90, 70, device, batch=())

    def attend(bounds):
        bounds = torch.tensor(bounds, dtype=torch.int32, device=device)
        return causal_packed(portable)(*qkv, bounds, bounds, out=torch.zeros_like(qkv[0]))[0]

    assert attend([-(2**31), 30, 2**31 - 1]).isnan().all()
    assert attend([90, -7, 2**30, 3]).isnan().all()


def test_gradients_do_not_depend_on_the_order_in_which_warps_run():
    qkv, results = random_qkv(130, 130, "cpu"), []
    for seed in range(2):
        with og.simulator("sm_90a", seed=seed, sms=1 + seed):
            results.append(og.flash_attn_backward(qkv[0], *qkv, *causal(False)(*qkv), causal=True))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    "kind, message, sizes, call",
    [
        (ValueError, "head size must be a multiple of 8, from 8 to 256; got 36", {"head_dim": 36}, og.flash_attn),
        (ValueError, "head size must be .* got 288", {"head_dim": 288}, og.flash_attn),
        (
            ValueError,
            "values' size must be .* of 16; got 32",
            {},
            lambda q, k, v: og.flash_attn(q[..., :16], k[..., :16], v),
        ),
        (TypeError, "q must be f16 or bf16; got torch.float32", {"dtype": torch.float32}, og.flash_attn),
        (ValueError, "3 query heads do not divide among 2", {"heads": (3, 2)}, og.flash_attn),
        (ValueError, "v is .* and must be", {}, lambda q, k, v: og.flash_attn(q, k, v[:, :3])),
        (TypeError, "out must be f16, like q, or f32", {}, functools.partial(og.flash_attn, out_dtype="bf16")),
        (ValueError, "align must be one of", {}, functools.partial(og.flash_attn, align="left")),
        (ValueError, "softmax_scale must be a finite", {}, functools.partial(og.flash_attn, softmax_scale=-1)),
        (ValueError, "out overlaps q", {}, lambda q, k, v: og.flash_attn(q, k, v, out=q)),
        (
            ValueError,
            "each row of q to start on a 16-byte boundary",
            {"head_dim": 40},
            lambda q, k, v: og.flash_attn(q[..., 4:36], k[..., :32], v[..., :32]),
        ),
        (
            ValueError,
            "cu_seqlens_q is empty",
            {"batch": ()},
            lambda *qkv: og.flash_attn_varlen(*qkv, *torch.zeros(2, 0).int()),
        ),
    ],
)
def test_bad_input_names_its_cause(kind, message, sizes, call):
    with og.simulator("sm_90a"), pytest.raises(kind, match=message):
        call(*random_qkv(4, 5, "cpu", **sizes))


def test_the_stride_of_a_single_row_may_be_anything(device):
    q, k, v = random_qkv(1, 1, device)
    odd = (each.as_strided(each.shape, (3, 5, 32 if each is q else 7, 1)) for each in (q, k, v))
    assert torch.equal(causal(False)(*odd)[0], v.expand_as(q))


@pytest.mark.parametrize("arch", SHARED_KIB)
@pytest.mark.parametrize("name", ["flash_attn", "flash_attn_backward", "attn_decode", "paged_attn_decode"])
def test_every_gpu_has_a_legal_config_for_every_head_size(name, arch):
    op = DECLARED[name]
    for head_dim in HEAD_SIZES:
        problem = op.call_for(arch, "f16", tuple({**op.sizes, "head_dim": head_dim}.values())).problem
        kernel = op.kernel_for(problem)
        assert {kernel.config_refusal(problem, each) for each in kernel.candidates(problem, typical_gpu(arch))} == {
            None
        }

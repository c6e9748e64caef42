"""Windows, caps, sinks, key masks and dropout, against attention in plain torch."""

import functools
import itertools
import random

import pytest
import torch

import opengemm as og
from opengemm.ops.registry import find_op
from opengemm.spec.gpu import typical_gpu
from opengemm.tuning.selection import untuned_config
from opengemm.verify.timing import capture
from tests.families.plain_attention import (
    EACH_KERNEL,
    assert_same_with_gradients,
    plain_attention,
    random_leaves,
    with_gradients,
)


def random_call(seed, device):
    """Lengths and windows are run-time, so all seeds share their kernels."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    queries, keys = (chance.choice([1, 17, 64, 129, 200, 300]) for _ in range(2))
    first, end = sorted(chance.sample(range(keys + 1), 2))
    key_mask = torch.rand(2, keys, device=device) < chance.choice([0.1, 0.9, 1])
    key_mask[1] = torch.arange(keys, device=device).clamp(first, end - 1) == torch.arange(keys, device=device)
    window = chance.choice([0, 5, 70, 2**40]), chance.choice([-1, 0, 33, 2**40])
    leaves = [*random_leaves(queries, keys, device), torch.randn(2, device=device)]
    return leaves, {"window_size": window, "softcap": chance.choice([1.5, 50.0]), "key_mask": key_mask}


@EACH_KERNEL
@pytest.mark.parametrize(
    "more", [{}, pytest.param({"causal": True, "align": "top_left"}, marks=pytest.mark.exhaustive)]
)
def test_all_options_together(device, portable, more):
    for seed in range(10):
        leaves, options = random_call(seed, device)
        ours = functools.partial(og.flash_attn, portable=portable, **options, **more)
        plain = functools.partial(plain_attention, **options, **more)
        assert_same_with_gradients(lambda *x: ours(*x[:3], sinks=x[3]), lambda *x: plain(*x)[0], leaves)  # noqa: B023


@EACH_KERNEL
def test_nan_in_padding_and_in_hidden_keys_reaches_nothing(device, portable):
    leaves, upstream = random_leaves(200, 200, device, batch=(3,)), torch.randn(3, 200, 2, 32, device=device)
    key_mask = torch.ones(3, 200, dtype=torch.bool, device=device)
    key_mask[0, :171] = key_mask[1, 3::7] = key_mask[1, 190:] = key_mask[2] = False
    attend = functools.partial(og.flash_attn, causal=True, key_mask=key_mask, portable=portable)
    clean = with_gradients(attend, leaves, upstream)
    assert not any(each[0, :171].any() or each[2].any() for each in clean)

    q, k, v = leaves
    k[~key_mask] = v[~key_mask] = q[0, :171] = q[2] = torch.nan
    assert all(map(torch.equal, with_gradients(attend, leaves, upstream), clean))


@EACH_KERNEL
def test_nan_in_queries_that_pad_on_the_right_reaches_no_gradient(device, portable):
    leaves, upstream = random_leaves(200, 200, device, batch=(3,)), torch.randn(3, 200, 2, 32, device=device)
    key_mask = torch.arange(200, device=device) < torch.tensor([200, 131, 7], device=device)[:, None]
    upstream[~key_mask] = 0
    attend = functools.partial(og.flash_attn, causal=True, key_mask=key_mask, portable=portable)
    clean_out, *clean = with_gradients(attend, leaves, upstream)
    for each in leaves:
        each[~key_mask] = torch.nan
    out, *gradients = with_gradients(attend, leaves, upstream)
    assert torch.equal(out[key_mask], clean_out[key_mask]) and all(map(torch.equal, gradients, clean))


@EACH_KERNEL
def test_packed_gradients_are_those_of_each_sequence_alone_among_nans(device, portable):
    queries, keys = [3, 140, 140, 141, 290], [1, 170, 180, 180, 310]
    leaves = [*random_leaves(300, 320, device, batch=()), torch.randn(2, device=device)]
    options, key_mask = {"causal": True, "window_size": (90, 0)}, torch.rand(320, device=device) < 0.9
    bounds = [torch.tensor(each, dtype=torch.int32, device=device) for each in (queries, keys)]

    def ours(q, k, v, sinks):
        return og.flash_attn_varlen(q, k, v, *bounds, sinks=sinks, key_mask=key_mask, portable=portable, **options)

    def plain(q, k, v, sinks):
        parts = [
            plain_attention(q[None, a:b], k[None, c:d], v[None, c:d], sinks, key_mask=key_mask[None, c:d], **options)
            for (a, b), (c, d) in zip(itertools.pairwise(queries), itertools.pairwise(keys), strict=True)
        ]
        return torch.cat([0 * q[:3], *(out[0] for out, _ in parts), 0 * q[290:]])

    assert_same_with_gradients(ours, plain, leaves)
    upstream = torch.randn_like(leaves[0])
    clean = with_gradients(ours, leaves, upstream)
    for tensor, (first, end) in zip((upstream, *leaves), [(3, 290)] * 2 + [(1, 310)] * 2, strict=False):
        tensor[:first] = tensor[end:] = torch.nan
    torch.testing.assert_close(with_gradients(ours, leaves, upstream), clean)


def test_the_gradient_of_the_log_sum_exp_passes_the_cap_and_reaches_the_sinks(device):
    leaves, options = random_call(1, device)

    def mixed(out, lse):
        return out + lse.mT[..., None]

    assert_same_with_gradients(
        lambda *x: mixed(*og.flash_attn(*x[:3], sinks=x[3], with_lse=True, **options)),
        lambda *x: mixed(*plain_attention(*x, **options)),
        leaves,
    )


def kept_weights(device, seed, chance, size=64, **options):
    """With equal scores and an identity for the values, the result is the weights."""
    zeros, identity = torch.zeros(2, size, 2, 64, device=device).half(), torch.eye(size, 64, device=device).half()
    torch.manual_seed(seed)
    out = og.flash_attn(zeros, zeros, identity[None, :, None].expand_as(zeros), dropout_p=chance, **options)
    return out[..., :size].transpose(1, 2) > 0


def test_dropout_follows_torchs_generator_and_shows_no_pattern(device):
    kept = torch.stack([kept_weights(device, seed, 0.25) for seed in range(4)])
    assert torch.equal(kept[0], kept_weights(device, 0, 0.25, portable=True))
    centred = (kept.double() - 0.75) / (0.75 * 0.25) ** 0.5
    neighbours = [centred * centred.roll(1, axis) for axis in range(5)]
    squares = neighbours[3] * neighbours[3].roll(1, 4)
    for products in (
        centred,
        *neighbours,
        squares,
        centred * centred.mT.where(~torch.eye(64, device=device).bool(), 0),
    ):
        assert abs(products.mean()) < 6 / kept.numel() ** 0.5


@EACH_KERNEL
def test_the_backward_pass_drops_the_same_weights(device, portable):
    kept = kept_weights(device, 7, 0.5, size=50, portable=portable)

    def ours(*leaves):
        torch.manual_seed(7)
        return og.flash_attn(*leaves, dropout_p=0.5, portable=portable)

    leaves = random_leaves(50, 50, device, heads=(2, 2), head_dim=64)
    assert_same_with_gradients(ours, lambda *x: plain_attention(*x, kept=2 * kept)[0], leaves)


def test_options_that_are_off_share_the_plain_kernel():
    q = torch.empty(1, 8, 1, 32, dtype=torch.float16, device="meta")
    off = {"window_size": (-1, -1), "softcap": 0.0, "dropout_p": 0.0}
    assert og.emit("flash_attn", q, q, q, arch="sm_80", file=False, **off) == og.emit(
        "flash_attn", q, q, q, arch="sm_80", file=False
    )


@pytest.mark.parametrize(
    "kind, message, options",
    [
        (TypeError, r"window_size must be \(window_left, window_right\)", {"window_size": 128}),
        (ValueError, "each of window_size must be an integer from -1", {"window_size": (-2, 0)}),
        (ValueError, "softcap must be a finite number from", {"softcap": -1.0}),
        (ValueError, "dropout_p must be a finite number from 0 up to 0.999", {"dropout_p": 1.0}),
        (ValueError, r"sinks is \[3\], and must be \[heads\]", {"sinks": torch.zeros(3)}),
        (TypeError, "key_mask must be bool; got torch.int64", {"key_mask": torch.ones(2, 5).long()}),
        (ValueError, r"key_mask is \[2, 4\], and must be", {"key_mask": torch.ones(2, 4).bool()}),
    ],
)
def test_bad_options_name_their_cause(kind, message, options):
    with og.simulator("sm_90a"), pytest.raises(kind, match=message):
        og.flash_attn(*random_leaves(4, 5, "cpu"), **options)


def test_a_backward_call_never_draws_a_seed_of_its_own():
    q, k, v = random_leaves(4, 5, "cpu")
    with og.simulator("sm_90a"), pytest.raises(ValueError, match="dropout_p needs the dropout_seed"):
        og.flash_attn_backward(q, q, k, v, q, torch.zeros(2, 2, 4), dropout_p=0.1)


def test_decode_over_a_plain_cache(device):
    q, k, v = random_leaves(3, 100, device, batch=(3,), heads=(4, 2), head_dim=40)
    lengths, sinks = [100, 37, 2], torch.randn(4, device=device)
    key_mask = torch.arange(100, device=device) >= torch.tensor([[0], [20], [1]], device=device)
    options, caches = {"window_size": (25, 0), "softcap": 2.0}, [each.transpose(1, 2).clone() for each in (k, v)]
    for cache, (seq, length) in itertools.product(caches, enumerate(lengths)):
        cache[seq, :, length:] = cache[seq, :, ~key_mask[seq]] = torch.nan
    out = og.attn_decode(q, *caches, torch.tensor(lengths, device=device), sinks=sinks, key_mask=key_mask, **options)
    for seq, length in enumerate(lengths):
        alone = q[seq, None].double(), *(each[seq, None, :length].double() for each in (k, v))
        expected, _ = plain_attention(*alone, sinks, key_mask=key_mask[seq, None, :length], **options)
        torch.testing.assert_close(out[seq].double(), expected[0], rtol=0, atol=2**-9)


def test_a_deterministic_run_gets_a_backward_pass_that_sums_in_order():
    op, gpu = find_op("flash_attn_backward"), typical_gpu("sm_90a")
    problem = op.call_for("sm_90a", "bf16", (4096, 4096, 16, 16, 128, 1), causal=True).problem
    assert untuned_config(op, problem, gpu).one_pass
    torch.use_deterministic_algorithms(True)
    try:
        assert not untuned_config(op, problem, gpu).one_pass
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
def test_a_graph_of_both_packed_passes_follows_new_bounds():
    leaves, upstream = random_leaves(1500, 1500, "cuda", batch=()), torch.randn(1500, 2, 32, device="cuda")
    bounds = torch.tensor([0, 700, 701, 1500], dtype=torch.int32, device="cuda")
    attend = functools.partial(og.flash_attn_varlen, cu_seqlens_q=bounds, cu_seqlens_k=bounds, causal=True)
    results = []
    graph = capture(bounds.device, lambda _: results.append(with_gradients(attend, leaves, upstream)), [{}])
    bounds.copy_(torch.tensor([3, 90, 1200, 1400]))
    graph.replay()
    torch.testing.assert_close(results[-1], with_gradients(attend, leaves, upstream))

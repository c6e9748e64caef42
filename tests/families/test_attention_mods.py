"""score_mod and mask_mod, spelled as users of FlexAttention spell them."""

import functools
import gc
import itertools
import weakref

import pytest
import torch
from torch.nn.attention.flex_attention import and_masks, or_masks

import opengemm as og
from opengemm.fusion import attention_mods
from opengemm.ops.attention.flash import FLASH_ATTN
from opengemm.ops.attention.mods import MASKED, MODDED, SLOPE
from tests.commands import ask
from tests.families.plain_attention import (
    EACH_KERNEL,
    assert_same_with_gradients,
    on_grid,
    plain_attention,
    random_leaves,
    with_gradients,
)

SIZES = 2, 4, 9, 11
SHIFT, EMPTY = 1.0, torch.zeros(0)


def spellings():
    torch.manual_seed(0)
    bias, slopes, scalar = torch.randn(SIZES), torch.rand(4), torch.tensor(0.5)
    ids, buckets, table = torch.randint(3, (2, 11)), torch.randint(6, (20,)), torch.randn(6, 4).bfloat16()
    score_mods = [
        lambda s, b, h, q, k: s + slopes[h] * (k - q),
        lambda s, b, h, q, k: s + torch.exp2(-((h + 1) * 8.0 / 4)) * (k - q).abs(),
        lambda s, b, h, q, k: s + bias[b, h, q, k],
        lambda s, b, h, q, k: s * bias[b][h][q][k] + bias[0, ..., k][h, -1] + bias.mT[1, :, k, q][h],
        lambda s, b, h, q, k: s + table[buckets[k - q + 8], h] + table[q - 6 - q // 6 * 6, 0],
        lambda s, b, h, q, k: s + bias.view(-1, 11)[(b * 4 + h) * 9 + q, k] + (2 * bias[1, 2, 1:, ::2])[h, q % 6],
        lambda s, b, h, q, k: 20 * torch.tanh(s / 20) * scalar + torch.arange(4)[h] + torch.tensor([1.0, 2.0])[b],
        lambda s, b, h, q, k: torch.where(q >= k, s.sigmoid() ** 2, -float("inf")),
        lambda s, b, h, q, k: s.clamp(-1, 1) + torch.log1p((q - k).abs().float()),
        lambda s, b, h, q, k: (q + k) * 0.1,
    ]
    mask_mods = [
        lambda b, h, q, k: ids[b, q] == ids[b][k],
        lambda b, h, q, k: ((q - k) % 3 == h % 3) | (k < ids[b, 0]) & ~(q > 7),
        and_masks(lambda b, h, q, k: q >= k, or_masks(lambda b, h, q, k: q // 4 == k // 4, lambda b, h, q, k: k < 1)),
        functools.partial(lambda limit, b, h, q, k, ids=ids: ids[b, k] < limit, 2),
    ]
    return [{"score_mod": each} for each in score_mods] + [{"mask_mod": each} for each in mask_mods]


@pytest.mark.parametrize("mods", spellings())
def test_a_traced_mod_and_its_slope_are_what_torch_computes(mods):
    op, tables = attention_mods.trace_mods(FLASH_ATTN, {"q": torch.zeros(1), **mods})
    places = [torch.arange(size).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(SIZES)]
    scores = torch.randn(SIZES, dtype=torch.float64, requires_grad=True)
    if "mask_mod" in mods:
        expected = {MASKED: scores.where(on_grid(mods["mask_mod"], SIZES, "cpu"), -torch.inf)}
    else:
        modded = on_grid(mods["score_mod"], SIZES, "cpu", scores=scores) + 0 * scores
        expected = {MODDED: modded, SLOPE: torch.autograd.grad(modded.sum(), scores)[0]}
    for name, wanted in expected.items():
        torch.testing.assert_close(op.mods.evaluated(name, scores, places, tables), wanted, rtol=1e-6, atol=1e-6)


def alibi_and_documents(device, keys):
    slopes, documents = torch.tensor([0.5, 0.01], device=device), (torch.rand(2, keys, device=device) < 0.01).cumsum(1)
    return {
        "score_mod": lambda score, b, h, q, k: 3 * torch.sin(score / 3) - slopes[h] * (q - k).abs(),
        "mask_mod": lambda b, h, q, k: (documents[b, q] == documents[b, k]) | (k < 2),
    }


def assert_as_plain(leaves, portable, **options):
    ours = functools.partial(og.flash_attn, portable=portable, **options)
    assert_same_with_gradients(ours, lambda *x: plain_attention(*x, **options)[0], leaves)


@EACH_KERNEL
def test_both_mods_forward_and_backward(device, portable):
    for length in (390, 77):
        assert_as_plain(random_leaves(length, length, device), portable, **alibi_and_documents(device, length))


@pytest.mark.exhaustive
@pytest.mark.parametrize("portable", [False, True])
def test_mods_beside_all_other_options(device, portable):
    bias, key_mask = torch.randn(4, 200, 330, device=device).half(), torch.rand(2, 330, device=device) < 0.9
    key_mask[0, 100:290] = key_mask[1, :150] = False
    assert_as_plain(
        random_leaves(200, 330, device, heads=(4, 2)),
        portable,
        score_mod=lambda score, b, h, q, k: score + bias[h, q, k],
        mask_mod=lambda b, h, q, k: (q // 64 + k // 128 + h) % 2 == 0,
        **{"causal": True, "window_size": (250, 0), "softcap": 2.0, "key_mask": key_mask},
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("portable", [False, True])
def test_packed_mods_count_from_the_start_of_each_sequence(device, portable):
    starts, prefixes = [0, 290, 290, 330], torch.tensor([140, 0, 3], device=device)
    bias, bounds = torch.randn(290, device=device), torch.tensor(starts, dtype=torch.int32, device=device)
    mods = {
        "score_mod": lambda score, b, h, q, k: score + bias[k],
        "mask_mod": lambda b, h, q, k: (k <= q) | (k < prefixes[b]),
    }

    def plain(*leaves):
        spans = ((number, a, b) for number, (a, b) in enumerate(itertools.pairwise(starts)) if a < b)
        return torch.cat(
            [plain_attention(*(x[None, a:b] for x in leaves), first_sequence=n, **mods)[0][0] for n, a, b in spans]
        )

    def ours(*leaves):
        return og.flash_attn_varlen(*leaves, bounds, bounds, portable=portable, **mods)

    leaves = random_leaves(330, 330, device, batch=())
    assert_same_with_gradients(ours, plain, leaves)
    bounds.copy_(torch.tensor([300, 10, 2**30, 100]))  # the simulator refuses any access outside the tensors
    assert all(each.isnan().all() for each in with_gradients(ours, leaves, leaves[0]))


@EACH_KERNEL
def test_tiles_that_a_mask_hides_are_never_read(device, portable):
    """A weight of 0 would keep the NaN. No tile has more than 192 keys."""
    q, k, v = random_leaves(40, 900, device, batch=(1,))
    attend = functools.partial(og.flash_attn, mask_mod=lambda b, h, q, k: (k < 9) | (k > 890), portable=portable)
    clean = attend(q, k, v)
    v[:, 192:690] = torch.nan
    assert torch.equal(attend(q, k, v), clean)


def test_an_additive_mask_of_any_size_hides_its_keys(device):
    leaves, bias = random_leaves(9, 400, device, batch=(1,)), torch.zeros(400, device=device)
    for low in (-1e4, -1e9, -1e20, -1e30, torch.finfo().min, -torch.inf):
        bias[:250] = low
        assert_as_plain(leaves, False, score_mod=lambda s, b, h, q, k: s + bias[k])


def traced_operator(**mods):
    return attention_mods.trace_mods(FLASH_ATTN, {"q": torch.zeros(1), **mods})


def test_a_new_closure_needs_no_new_trace_and_a_new_length_no_new_kernel(monkeypatch):
    def documents(ids):
        return traced_operator(mask_mod=and_masks(lambda b, h, q, k: ids[q] == ids[k], lambda b, h, q, k: q >= k))

    first, _ = documents(torch.zeros(5).long())
    assert documents(torch.zeros(6).long())[0] is first
    monkeypatch.setattr(attention_mods, "_traced", None)
    op, tables = documents(ids := torch.ones(6).long())
    assert op is first and torch.equal(tables["ids"], ids)


def test_the_objects_of_earlier_calls_are_followed_and_let_go():
    def step(shift):
        batch = {"shift": shift, "activations": torch.zeros(3)}
        op, _ = traced_operator(mask_mod=lambda b, h, q, k: q + batch["shift"] >= k)
        return op, weakref.ref(batch["activations"])

    operators, activations = zip(*map(step, range(4)), strict=True)
    gc.collect()
    assert len(set(operators)) == 4 and not any(each() is not None for each in activations[:-1])


def test_a_mod_may_work_in_place_and_a_mask_wants_no_gradient():
    gate = torch.ones(4, requires_grad=True)

    def doubled(score, b, h, q, k):
        score *= 2
        k += 1
        return score + k

    op, tables = traced_operator(score_mod=doubled, mask_mod=lambda b, h, q, k: gate[k] > 0)
    assert op.mods.evaluated(MODDED, torch.ones(1), [torch.tensor(3)] * 4, tables) == 6
    assert op.mods.indexed_by(*op.mods.tables, 0) == {"kv_idx"} and not tables["gate"].requires_grad


def test_changed_globals_attributes_and_numbers_are_followed(monkeypatch):
    class Layer(torch.nn.Module):
        def mod(self, score, b, h, q, k):
            return score + self.bias[h] + SHIFT

    layer = Layer()
    layer.bias = torch.zeros(2)
    first, _ = traced_operator(score_mod=layer.mod)
    layer.bias = torch.ones(2)
    op, tables = traced_operator(score_mod=layer.mod)
    assert op is first and tables["bias"].all()
    monkeypatch.setitem(globals(), "SHIFT", 2.0)
    assert traced_operator(score_mod=layer.mod)[0] is not first
    assert len({traced_operator(score_mod=lambda s, b, h, q, k, x=x: s * x)[0] for x in (2.0, 3.0, 2.0)}) == 2


def test_an_index_past_the_end_is_refused_or_gives_nan(device):
    leaves, table = random_leaves(6, 6, device), torch.zeros(4, device=device)
    with pytest.raises(ValueError, match="axis 0 of table has size 4, and kv_idx goes up to 5"):
        og.flash_attn(*leaves, score_mod=lambda s, b, h, q, k: s + table[k])
    out = og.flash_attn(*leaves, causal=True, score_mod=lambda s, b, h, q, k: s + table[q - k])
    assert out[:, :4].isfinite().all() and out[:, 4:].isnan().all()


def test_a_long_index_is_not_taken_for_its_low_bits():
    ids, table = torch.tensor([1, -1, 2**32 + 1, -(2**32) - 1]), torch.tensor([3.0, 5.0, 7.0])
    op, tables = traced_operator(score_mod=lambda s, b, h, q, k: s + table[ids[k]])
    scores = op.mods.evaluated(MODDED, torch.zeros(4), [torch.arange(4)] * 4, tables)
    assert scores[:2].tolist() == [5, 7] and scores[2:].isnan().all()


def test_the_gradient_of_a_captured_tensor_is_refused(device):
    table = torch.zeros(4, device=device, requires_grad=True)
    out = og.flash_attn(*random_leaves(4, 4, device), causal=True, score_mod=lambda s, b, h, q, k: s + table[q - k])
    with pytest.raises(RuntimeError, match="no gradient for table, which a mod reads"):
        out.sum().backward()


@pytest.mark.parametrize(
    "kind, message, mods",
    [
        (og.FuseError, "branch on data(.|\n)*if q > k", {"score_mod": lambda s, b, h, q, k: s if q > k else -s}),
        (og.FuseError, "sum: a mod works on one score", {"score_mod": lambda s, b, h, q, k: (s * torch.ones(3)).sum()}),
        (og.FuseError, "it is random", {"score_mod": lambda s, b, h, q, k: s + torch.rand(())}),
        (TypeError, "mask_mod must return a bool, got torch.int32", {"mask_mod": lambda b, h, q, k: q - k}),
        (TypeError, r"one value .* a tensor of \[3\]", {"score_mod": lambda s, b, h, q, k: s + torch.ones(3)}),
        (ValueError, "ids, which has no elements", {"mask_mod": lambda b, h, q, k, ids=EMPTY: ids[k] > 0}),
        (TypeError, "mask_mod must be a function, got Tensor", {"mask_mod": torch.ones(4, 4).bool()}),
    ],
)
def test_what_cannot_be_a_mod_names_its_cause(kind, message, mods):
    with pytest.raises(kind, match=message):
        traced_operator(**mods)


@pytest.mark.parametrize("name", ["flash_attn", pytest.param("flash_attn_backward", marks=pytest.mark.exhaustive)])
def test_an_emitted_pair_is_checked_from_its_head_alone(name, tmp_path, capfd):
    (q, k, v), mods, file = random_leaves(150, 150, "cpu"), alibi_and_documents("cpu", 150), tmp_path / "k.cu"
    tensors = (q, k, v) if name == "flash_attn" else (q, q, k, v, q, torch.zeros(2, 2, 150))
    source, _ = og.emit(name, *tensors, file=file, arch="sm_90a", **mods)
    assert "args.slopes[" in source
    assert ask(capfd, f"check {file}")["ok"]
    if name == "flash_attn":
        with og.simulator("sm_90a"):
            torch.testing.assert_close(og.run_kernel(file, q, k, v, **mods), og.flash_attn(q, k, v, **mods))
            with pytest.raises(ValueError, match="emitted for other mods"):
                og.run_kernel(file, q, k, v, score_mod=mods["score_mod"])
    file.write_text(source.replace("sinf(", "tanhf("))
    assert ask(capfd, f"check {file}")["results"][0]["status"] == "incorrect"

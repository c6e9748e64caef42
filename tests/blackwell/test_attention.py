"""Attention on tcgen05, in the simulator."""

import dataclasses
import functools
import json

import pytest
import torch

import opengemm as og
from opengemm.codegen.render import JIT_ENTRY, jit_source
from opengemm.ops.attention.flash_sm100 import BlackwellFlash, BlackwellFlashConfig
from opengemm.ops.registry import OPS
from opengemm.runtime.plan import load_plan
from opengemm.sim import SimulationError
from opengemm.sim.host.build import build
from opengemm.spec.gpu import typical_gpu
from opengemm.tuning.selection import untuned_config
from opengemm.tuning.store import make_entry, parse_entry
from opengemm.verify.trial import Trial
from tests.cases import name_of
from tests.declared_cases import ALL_OPTIONS, row
from tests.families import test_attention as plain
from tests.families import test_attention_holes as holes
from tests.families import test_attention_mods as mods
from tests.families import test_attention_options as options
from tests.families.plain_attention import plain_attention, random_leaves
from tests.families.test_cases import fault_of
from tests.nvcc.test_compile import complaints
from tests.sampling import sampled

CPU = torch.device("cpu")
DROPOUT = "dropout_p=0.3 dropout_seed=true"
TWO_TILES = "held_rows=256 key_step=128 stages=2 persistent=true polynomial=2"
LONG_STEPS = "held_rows=128 key_step=128 query_step=128 stages=3 persistent=true"
case = functools.partial(row, arch="sm_100a")

# Sizes are queries x keys x heads x kv_heads x head_dim x batch.
FORWARD = case("flash_attn", "bf16", "600x700x2x1x128x1", "causal=true with_lse=true", TWO_TILES)
BACKWARD = case("flash_attn_backward", "bf16", "400x500x2x1x128x1", "causal=true", LONG_STEPS)
CASES = [
    FORWARD,
    BACKWARD,
    case("flash_attn", "f16", "700x300x4x2x64x2", "causal=true", f"{TWO_TILES} held_stages=2 packed_heads=2"),
    case("flash_attn", "f16", "300x420x1x1x192x2", "value_dim=128", "held_rows=256 key_step=96 stages=2 polynomial=1"),
    case("flash_attn", "f16", "300x330x2x1x256x1", "out_dtype=f32", arch="sm_103a"),
    case("flash_attn", "bf16", "520x600x1x1x72x1", "window_size=20:40", "held_rows=256 key_step=32 stages=4"),
    case("flash_attn_varlen", "f16", "90x400x8x1x128x3", f"{ALL_OPTIONS} {DROPOUT}", f"{TWO_TILES} packed_heads=8"),
    case("flash_attn_backward", "f16", "300x330x2x1x256x1", arch="sm_103a"),  # dK and dV have a pass each
    case("flash_attn_backward", "f16", "300x200x1x1x96x2", "", "held_rows=128 key_step=96 query_step=32 stages=2"),
    case("flash_attn_backward", "bf16", "400x430x2x1x192x1", "value_dim=128 causal=true align=top_left grad_lse=true"),
]


@pytest.mark.parametrize("each", sampled(CASES, [FORWARD, BACKWARD]), ids=name_of)
def test_right_under_each_schedule_and_without_spills(each):
    source = jit_source(each.op, each.call(), each.config)
    assert "tcgen05.mma" in source.cu and complaints(build(source).log) == []
    for seed, completion in enumerate(("early", "late", "random")):
        with og.simulator(each.arch, sms=1 + seed, seed=seed, completion=completion):
            assert fault_of(each, CPU, seed) is None


SLOPES, IDS, BUCKETS = torch.ones(8), torch.ones(2, 9).long(), torch.ones(9).long()
TABLE, BIAS = torch.ones(32, 8).bfloat16(), torch.ones(8, 9, 9).bfloat16()
MODS = {
    "alibi": {"score_mod": lambda s, b, h, q, k: s + SLOPES[h] * (k - q)},
    "documents": {"mask_mod": lambda b, h, q, k: IDS[b, q] == IDS[b, k]},
    "buckets": {"score_mod": lambda s, b, h, q, k: s + TABLE[BUCKETS[k - q + 40], h]},
    "clamped": {"score_mod": lambda s, b, h, q, k: s + TABLE[(k - q).clamp(-16, 15) + 16, h]},
    "bias": {"score_mod": lambda s, b, h, q, k: s + BIAS[h, q, k]},
}
CROWDED = f"causal=true softcap=9 key_mask=true {DROPOUT}"
# The operator, the GPU, the head size, the mods and the options.
WITH_TABLES = [
    ("flash_attn", "sm_100a", 128, "buckets", "causal=true key_mask=true"),
    ("flash_attn_backward", "sm_100a", 128, "buckets", "causal=true"),
    ("flash_attn", "sm_100a", 128, "alibi documents", "softcap=9"),
    ("flash_attn", "sm_100a", 128, "alibi documents", CROWDED),
    ("flash_attn", "sm_100a", 128, "bias", CROWDED),
    ("flash_attn", "sm_100a", 64, "clamped", "causal=true"),
    ("flash_attn", "sm_103a", 64, "buckets documents", f"causal=true {DROPOUT}"),
    ("flash_attn", "sm_103a", 64, "buckets", "softcap=9"),
    ("flash_attn_varlen", "sm_100a", 128, "buckets documents", CROWDED),
    ("flash_attn_backward", "sm_100a", 64, "clamped", "softcap=9"),
    ("flash_attn_backward", "sm_103a", 64, "buckets documents", "causal=true key_mask=true"),
    ("flash_attn_varlen_backward", "sm_100a", 128, "alibi documents", CROWDED),
]


@pytest.mark.parametrize("each", sampled(WITH_TABLES, WITH_TABLES[:2]), ids=lambda each: " ".join(map(str, each)))
def test_mods_that_read_tensors_do_not_spill(each):
    """At a size that gets two tiles, whose warps hold the most scores."""
    name, arch, head_dim, names, options = each
    functions = {kind: mod for chosen in names.split() for kind, mod in MODS[chosen].items()}
    op, _ = OPS[name].for_arguments({"q": torch.zeros(1), **functions})
    plain = row(name, "bf16", f"8192x8192x32x8x{head_dim}x2", options, arch=arch)
    modded = plain._replace(op=op, shape=(*plain.shape, *[8192] * (len(op.sizes) - len(plain.shape))))
    assert modded.config.held_rows == (128 if "backward" in name else 256)
    assert complaints(build(jit_source(op, modded.call(), modded.config)).log) == []


@pytest.fixture
def device(monkeypatch):
    """Calls this small would never get two tiles by themselves."""
    ranked = BlackwellFlash.candidates

    def candidates(self, problem, gpu):
        forward = BlackwellFlashConfig(held_rows=256, key_step=128, stages=2, persistent=True, polynomial=2)
        return ranked(self, problem, gpu) if self.backward else [forward]

    monkeypatch.setattr(BlackwellFlash, "candidates", candidates)
    torch.manual_seed(0)
    with og.simulator("sm_100a"):
        yield CPU


@pytest.mark.parametrize(
    "test",
    [
        plain.test_queries_that_see_no_key_give_zeros_and_no_gradient,
        plain.test_no_real_score_is_so_low_that_masked_keys_outweigh_it,
        plain.test_huge_scores_give_the_best_keys_value_or_nan,
        plain.test_views_need_no_copy,
        plain.test_a_packed_sequence_is_as_if_alone_among_nans,
        plain.test_no_bounds_lead_outside_the_tensors,
        options.test_nan_in_padding_and_in_hidden_keys_reaches_nothing,
        options.test_nan_in_queries_that_pad_on_the_right_reaches_no_gradient,
        holes.test_long_holes_under_a_window,
        mods.test_both_mods_forward_and_backward,
        *(
            pytest.param(test, marks=pytest.mark.exhaustive)
            for test in (
                options.test_the_backward_pass_drops_the_same_weights,
                options.test_packed_gradients_are_those_of_each_sequence_alone_among_nans,
                mods.test_packed_mods_count_from_the_start_of_each_sequence,
                mods.test_mods_beside_all_other_options,
                holes.test_each_packed_sequence_has_its_own_holes,
            )
        ),
    ],
    ids=lambda test: test.__name__.removeprefix("test_"),
)
def test_what_hoppers_kernels_promise(device, test):
    test(device, portable=False)


def test_all_options_together(device):
    options.test_all_options_together(device, portable=False, more={})


def test_errors_are_within_twice_those_of_torchs_own_16_bit_attention(device):
    plain.assert_within_twice_torchs_error(random_leaves(400, 400, device, batch=(1,)))


def test_scores_that_rise_by_less_or_more_than_a_peaks_slack(device):
    """From one step to the next, the rows' scores rise by anything from -20 to 20 in base 2. f16 ends at 2^16."""
    q, k, v = random_leaves(300, 900, device, batch=(1,))
    q[..., 0] = torch.linspace(-20, 20, 300)[:, None] * 32**0.5 * 0.693
    k[..., 0] = torch.arange(900)[:, None] // 128
    out, lse = og.flash_attn(q, k, v, causal=True, with_lse=True)
    expected, expected_lse = plain_attention(q.double(), k.double(), v.double(), causal=True)
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=2**-9)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=2**-21, atol=1e-5)


def test_a_lone_key_counts_for_nothing_when_hidden_and_spreads_its_nan_when_seen(device):
    """In every column, so both by the polynomial and not."""
    q, k, v = random_leaves(128, 128, device, batch=(1,))
    v[:, 1:] = 6e4
    assert torch.equal(og.flash_attn(q, k, v, causal=True, with_lse=True)[0][0, 0], v[0, 0].expand(2, 32))
    for key in range(0, 16, 3):
        spoiled = k.index_fill(1, torch.tensor([key]), torch.nan)
        out, _ = og.flash_attn(q, spoiled, v, causal=True, with_lse=True)
        assert out[:, key:].isnan().all() and not out[:, :key].isnan().any()


def test_gradients_do_not_depend_on_the_order_in_which_warps_run(device):
    qkv, results = random_leaves(300, 300, device, batch=(1,)), []
    for seed in range(2):
        with og.simulator("sm_100a", seed=seed, sms=1 + seed):
            forward = og.flash_attn(*qkv, causal=True, with_lse=True)
            results.append([*forward, *og.flash_attn_backward(qkv[0], *qkv, *forward, causal=True)])
    assert all(map(torch.equal, *results))


# The kernel, a piece of its text, what replaces that, and how it shows.
FAULTS = {
    "scores overwritten unread": (FORWARD, "wait_and_fence(scores_empty, score_ring.parity ^ 1);", "", "race"),
    "dropped wait for tcgen05.st": (FORWARD, "tcgen05.wait::st.sync.aligned;", "", "race"),
    "sums never rescaled": (FORWARD, "softmax.rescale(sums);", "", "wrong"),
    "statistics overwritten unfenced": (BACKWARD, "      hand_over_to_tma();\n", "", "missing-fence"),
}


@pytest.mark.parametrize("fault", sampled(FAULTS))
def test_a_planted_fault_is_caught(fault):
    each, old, new, symptom = FAULTS[fault]
    call = each.call()
    source = jit_source(each.op, call, each.config)
    assert old in source.cu
    edited = dataclasses.replace(source, cu=source.cu.replace(old, new))
    try:
        with og.simulator(each.arch, sms=1, completion="late"):
            plan = load_plan(edited, JIT_ENTRY, each.op, call, CPU)
            verdict = Trial(each.op, call, CPU).fault_of(functools.partial(plan.run, call))
    except SimulationError as error:
        verdict = error.kind
    assert symptom in verdict


@pytest.mark.parametrize(
    "each, message",
    [
        (
            case("flash_attn", shape="9x9x1x1x160x1", knobs="held_rows=256 key_step=32 stages=2"),
            "held_rows must be 128 for values of more than 128",
        ),
        (FORWARD._replace(knobs="held_rows=256 key_step=128 stages=4"), "bytes of shared memory"),
        (FORWARD._replace(knobs="held_rows=64 key_step=64 stages=2"), r"held_rows must be one of \[128, 256\]"),
        (BACKWARD._replace(options="softcap=3"), "a query_step above 64 does not fit in registers"),
    ],
)
def test_a_config_that_cannot_run_names_its_cause(each, message):
    with pytest.raises(ValueError, match=message):
        each.config  # noqa: B018


@pytest.mark.parametrize("name", ["flash_attn", "flash_attn_varlen_backward"])
def test_a_config_that_was_stored_for_the_portable_kernel_is_kept_and_passed_over(name, store):
    old, new, gpu = case(name, options="portable=true"), case(name), typical_gpu("sm_100a")
    entry = make_entry(old.op, old.call().problem, gpu, old.config, 1.0)
    assert parse_entry(entry, OPS)[2] == old.config
    del entry["problem"]["portable"]
    store.parent.mkdir()
    store.write_text(json.dumps({"version": 1, "entries": [entry]}))
    assert parse_entry(entry, OPS) is None
    assert untuned_config(new.op, new.call().problem, gpu) == new.config

"""The models against the recurrence, token by token in float64. The simulated tests share one kernel of each."""

import functools
import math

import pytest
import torch
from torch.nn.functional import normalize

import opengemm as og
from opengemm.codegen.render import JIT_ENTRY, jit_source
from opengemm.codegen.source import Source
from opengemm.ops.delta_rule.formulas import recurrence
from opengemm.runtime.plan import load_plan
from opengemm.verify.trial import Trial
from tests.declared_cases import row

MODELS = pytest.mark.parametrize("model", [og.gated_delta_rule, og.kda], ids=["gdn", "kda"])


def random_inputs(model, bounds, device, heads=(1, 2), dims=(16, 32), dtype=torch.float16):
    normal, uniform = (functools.partial(draw, device=device) for draw in (torch.randn, torch.rand))
    keys, per_head = (1, bounds[-1], heads[0], dims[0]), (1, bounds[-1], heads[1])
    return {
        "q": normalize(normal(keys), dim=-1).to(dtype),
        "k": normalize(normal(keys), dim=-1).to(dtype),
        "v": normal(*per_head, dims[1]).to(dtype),
        "g": -uniform(*per_head, *dims[: model is og.kda]) / 32,
        "beta": uniform(per_head).to(dtype),
        "initial_state": normal(len(bounds) - 1, heads[1], *dims) / 2,
        "cu_seqlens": torch.tensor(bounds, device=device),
    }


def assert_near(result, expected, dtype, roundings=7):
    """One rounding's relative error has a root mean square of 0.21 eps, and those of several add as squares. Twice
    their sum leaves room for what is small to be unlucky.
    """
    error = (result.double() - expected).norm() / expected.norm()
    assert error <= 2 * 0.21 * torch.finfo(dtype).eps * math.sqrt(roundings)


def assert_follows_the_recurrence(model, inputs, **bound):
    wide = {name: each.double() if each.is_floating_point() else each for name, each in inputs.items()}
    expected = recurrence(**wide, scale=inputs["k"].shape[-1] ** -0.5)
    for result, wanted in zip(model(**inputs, output_final_state=True), expected, strict=True):
        assert_near(result, wanted, inputs["k"].dtype, **bound)


def test_known_answer(device):
    """With one key and beta = 1/2, its row of the state goes from s to s / 4 + v / 2 at each token."""
    inputs = random_inputs(og.gated_delta_rule, [0, 3], device)
    inputs["q"][:] = inputs["k"][:] = torch.eye(16)[5]
    inputs["v"][0] = torch.tensor([4.0, 6.0, -2.0])[:, None, None]
    inputs["g"][:], inputs["beta"][:], inputs["initial_state"][:] = math.log(0.5), 0.5, 8
    out, state = og.gated_delta_rule(**inputs, scale=3, output_final_state=True)
    assert out.permute(0, 2, 3, 1).reshape(-1, 3).unique(dim=0).tolist() == [[12, 12, 0]]
    torch.testing.assert_close(state.cpu(), (1 - torch.eye(16)[5, :, None]).expand(1, 2, 16, 32), rtol=0, atol=1e-5)


@MODELS
def test_whole_short_and_empty_sequences(device, model):
    """The first is long enough to go round the ring of stages."""
    assert_follows_the_recurrence(model, random_inputs(model, [0, 0, 200, 200, 264, 265], device))


@MODELS
def test_very_negative_gates(device, model):
    inputs = random_inputs(model, [0, 70], device)
    chance = torch.rand_like(inputs["g"])
    for share, gate in ((0.3, -3), (0.15, -100), (0.05, -1e30), (0.02, -math.inf)):
        inputs["g"][chance < share] = gate
    assert_follows_the_recurrence(model, inputs)


@MODELS
def test_a_gate_that_is_no_logarithm_gives_nan(device, model):
    inputs = random_inputs(model, [0, 9], device)
    out, state = model(**{**inputs, "g": inputs["g"].exp()}, output_final_state=True)
    assert out.isnan().all() and state.isnan().all()


def test_a_closed_gate_does_not_drown_the_later_sums(device):
    g = torch.tensor([-1e30, -0.25, -math.inf], device=device).view(1, 3, 1)
    assert og.delta_cumsum(g).flatten().tolist() == [-40, -40.25, -80.25]
    assert og.delta_cumsum(-g).isnan().all()
    assert torch.equal(og.delta_cumsum(g, exact=True), g.cumsum(1))


def test_nearly_equal_keys_that_are_never_forgotten(device):
    """Here powers of L are huge. An output is then a sum of 64 terms as large as itself, each with its own errors."""
    inputs = random_inputs(og.gated_delta_rule, [0, 100], device)
    inputs["q"] = inputs["k"] = normalize(1 + inputs["k"].float() / 4, dim=-1).half()
    inputs["g"][:], inputs["beta"][:] = 0, 1
    assert_follows_the_recurrence(og.gated_delta_rule, inputs, roundings=7 * 64)


def test_a_nan_sequence_spoils_no_other_and_the_state_may_be_updated_in_place(device):
    inputs = random_inputs(og.gated_delta_rule, [0, 21, 30], device)
    clean, clean_state = og.gated_delta_rule(**inputs, output_final_state=True)
    for name in ("q", "k", "v", "g", "beta"):
        inputs[name][:, 21:] = torch.nan
    out, state = og.gated_delta_rule(**inputs, final_state=inputs["initial_state"])
    assert state is inputs["initial_state"] and state[1].isnan().all()
    assert torch.equal(out[:, :21], clean[:, :21]) and torch.equal(state[0], clean_state[0])


def test_no_tokens_leave_the_state_as_it_was(device):
    inputs = random_inputs(og.kda, [0, 0], device)
    out, state = og.kda(**inputs, output_final_state=True)
    assert out.shape == (1, 0, 2, 32) and torch.equal(state, inputs["initial_state"])
    assert og.kda(**inputs)[1] is None


def test_the_check_notices_a_block_missing_from_the_solve():
    case = row("gated_delta_rule", "bf16", "64x1x1x16x16x1x0")
    call = case.call()
    source = jit_source(case.op, call, case.config)
    wrong = source.cu.replace("for (int j = 0; j < t; ++j) add_product", "for (int j = t == 3; j < t; ++j) add_product")
    assert wrong != source.cu
    with og.simulator(case.arch):
        plan = load_plan(Source(wrong, case.arch), JIT_ENTRY, case.op, call, torch.device("cpu"))
        assert "are wrong" in Trial(case.op, call, torch.device("cpu")).fault_of(functools.partial(plan.run, call))


@pytest.mark.parametrize(
    ("sizes", "changes", "error", "message"),
    [
        ({"dims": (24, 32)}, {}, ValueError, "key_dim must be a multiple of 16 up to 128, got 24"),
        ({"dims": (256, 32)}, {}, ValueError, "key_dim must be a multiple of 16 up to 128, got 256"),
        ({"dims": (16, 512)}, {}, ValueError, "value_dim must be a multiple of 16 up to 256"),
        ({"heads": (2, 3)}, {}, ValueError, "3 heads of values cannot share 2"),
        ({"dtype": torch.float32}, {}, TypeError, "q must be f16 or bf16"),
        ({}, {"g": torch.zeros(1, 8, 2)}, ValueError, r"g is \[1, 8, 2\], and must be"),
        ({}, {"cu_seqlens": torch.tensor([0, 4, 8])}, ValueError, r"initial_state is \[1, 2, 16, 32\], and must be"),
        ({}, {"cu_seqlens": torch.tensor([0]), "initial_state": None}, ValueError, "it has 1 values"),
        ({}, {"cu_seqlens": torch.tensor([0.0, 8.0])}, TypeError, "cu_seqlens must be s32 or s64"),
        ({}, {"scale": math.nan}, ValueError, "scale must be a finite number"),
    ],
)
def test_refuses_what_it_would_get_wrong(sizes, changes, error, message):
    with og.simulator("sm_90a"), pytest.raises(error, match=message):
        og.kda(**{**random_inputs(og.kda, [0, 8], "cpu", **sizes), **changes})


def test_emits_from_meta_tensors_with_the_default_scale():
    inputs = random_inputs(og.kda, [0, 8192], "meta", heads=(16, 16), dims=(64, 128))
    source, _ = og.emit("kda", **inputs, arch="sm_90a", file=False)
    assert "constexpr float scale = 0.125;" in source
    assert max(map(len, source.partition("#include")[2].splitlines())) <= 120


@pytest.mark.gpu
@MODELS
def test_a_graph_follows_new_bounds(model):
    inputs = random_inputs(model, [0, 100, 200, 300], "cuda")
    model(**inputs, output_final_state=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = model(**inputs, output_final_state=True)
    inputs["cu_seqlens"].copy_(torch.tensor([0, 1, 1, 300]))
    graph.replay()
    assert all(map(torch.equal, results, model(**inputs, output_final_state=True)))


@pytest.mark.gpu
def test_more_sequences_than_a_grid_has_rows():
    inputs = random_inputs(og.kda, list(range(70002)), "cuda")
    out, _ = og.kda(**inputs)
    as_batch = {name: each.double() for name, each in inputs.items() if name != "cu_seqlens"}
    as_batch.update({name: as_batch[name].transpose(0, 1) for name in ("q", "k", "v", "g", "beta")})
    assert_near(out.transpose(0, 1), recurrence(**as_batch, scale=0.25)[0], torch.float16)

"""An id from data names nothing if it is negative, and is loud if it is past the end."""

import itertools
import math
import subprocess
import sys

import pytest
import torch

import opengemm as og
from opengemm import sim
from opengemm.codegen.render import jit_source
from opengemm.sim.host.build import build
from tests.declared_cases import row
from tests.families.test_delta_rule import random_inputs


def ints(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


def assert_is(result, expected):
    torch.testing.assert_close(result.float().cpu(), torch.tensor(expected).float(), equal_nan=True)


def test_gathers(device):
    table, ids = torch.full((4, 264), 3.0, device=device).bfloat16(), ints(-1, 2, 4, 99999, device=device)
    expected = [[0] * 264, [3] * 264, [math.nan] * 264, [math.nan] * 264]
    assert_is(og.embedding_lookup(table, ids), expected)
    assert_is(og.embedding_lookup(table[:0], ids)[:, 0], [0, math.nan, math.nan, math.nan])
    assert_is(og.permute(table, ids, 1), expected)
    assert_is(og.permute(table, ids, 1, skip_invalid=True)[:, 0], [0, 3, 0, 0])
    assert_is(og.csr_gather(table[0, :4], ids, table[0, :4]), [0, 9, math.nan, math.nan])
    assert_is(og.embedding_backward(table, ints(-1, 2, 2, -7, device=device), 3)[:, 0], [0, 0, 6])


def test_a_pair_that_is_listed_twice(device):
    rows, weights = torch.ones(3, 8, device=device), torch.ones(3, 1, device=device)
    assert_is(og.unpermute(rows, ints(0, 2, 2, device=device), weights)[:, 0], [1, 0, math.nan])
    assert_is(og.unpermute(rows, ints(0, 2, 3, device=device), weights, skip_invalid=True)[:, 0], [1, 0, 1])


def test_rope_positions(device):
    q, cos = torch.ones(5, 1, 2, device=device), torch.full((4, 1), 2.0, device=device)
    positions = torch.tensor([-2, -1, 2, 3, 2**63 - 1], device=device)
    turned = og.rope(q, None, cos, 0 * cos, positions, offset=1)
    assert_is(turned[:, 0], [[1, 1], [2, 2], [2, 2], [math.nan] * 2, [math.nan] * 2])


ASSERTING = {
    "embedding_backward": lambda bad: og.embedding_backward(ones(2, 264), ints(-1, 10 + bad), 11),
    "an integer table": lambda bad: og.embedding_lookup(torch.ones(3, 4).int(), ints(2 + bad)),
    "reshape_and_cache": lambda bad: og.reshape_and_cache_(
        ones(5, 3, 4, 64), ones(5, 3, 4, 64), ones(2, 3, 64), ones(2, 3, 64), ints(-1, 19 + bad)
    ),
    "kv_cache_scatter": lambda bad: og.kv_cache_scatter_(
        ones(2, 3, 5, 64), ones(2, 3, 64), ints(-9, 3 + bad), position=1
    ),
    "unpermute": lambda bad: og.unpermute(torch.ones(3, 8), ints(0, -1, 2 + bad), torch.ones(3, 1)),
    "cast": lambda bad: og.cast(torch.tensor([1, math.inf if bad else 1e30]), "s8"),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ASSERTING)
def test_what_has_no_nan_to_show_is_a_device_assert(name):
    with og.simulator("sm_90a"):
        ASSERTING[name](0)
        with pytest.raises(sim.SimulationError, match="assertion failed"):
            ASSERTING[name](1)


def test_a_device_assert_stays_in_a_release_build():
    case = row("reshape_and_cache", "bf16")
    source = jit_source(case.op, case.call(), case.config)
    assert "__assertfail," in build(source, ["-DNDEBUG"]).ptx


@pytest.mark.gpu
def test_a_gpu_reports_the_assert():
    program = (
        "import torch, opengemm as og\n"
        "og.embedding_backward(torch.ones(1, 8).cuda(), torch.tensor([3]).cuda(), 3)\n"
        "torch.cuda.synchronize()"
    )
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "device-side assert" in ran.stderr
    assert "an index is past the end" in ran.stdout + ran.stderr


BAD_BOUNDS = [[0, 9, 20, 21], [0, 20, 9, 20], [-1, 0, 9, 20], [0, 9, 20, 0], [0, 9, 20, 2**31 - 1]]


def stages(inputs, **room):
    """The results of every stage that have a row for each token, and the states."""
    k, beta, packing = inputs["k"], inputs["beta"], {"cu_seqlens": inputs["cu_seqlens"]}
    gates = og.delta_cumsum(inputs["g"], **packing)
    products = og.delta_kkt(k, beta, gates, **packing)
    inverse = og.tri_inv(products, packed=True, **packing)
    w, u = og.delta_wy(k, inputs["v"], beta, gates, inverse, **packing)
    states, v_new, _ = og.delta_states(k, w, u, gates, **packing, **room)
    out = og.delta_outputs(inputs["q"], k, v_new, states, gates, **packing)
    return [gates, products, inverse, w, u, v_new, out], states


@pytest.mark.parametrize("bounds", BAD_BOUNDS, ids=str)
def test_bounds_that_fall_or_leave_the_tokens_give_nan(device, bounds):
    inputs = random_inputs(og.gated_delta_rule, [0, 0, 0, 20], device)
    inputs["cu_seqlens"] = torch.tensor(bounds, device=device)
    results = [*og.gated_delta_rule(**inputs, output_final_state=True)]
    q, good = inputs["v"][0], ints(0, 5, 9, 20, device=device)
    for pair in itertools.permutations([good, ints(*bounds, device=device)]):
        results += og.flash_attn_varlen(q, q, q, *pair, with_lse=True)
    assert all(each.isnan().all() for each in results)


@pytest.mark.exhaustive
def test_the_stages_give_nan_for_bad_bounds_and_for_too_few_chunks(device):
    inputs = random_inputs(og.gated_delta_rule, [0, 9, 20], device)
    assert stages(inputs, chunks=2)[0][-1].isfinite().all()
    by_token, states = stages(inputs, chunks=1)
    assert states.isnan().all() and by_token[-1].isnan().all()
    lost = og.delta_outputs(
        inputs["q"], inputs["k"], inputs["v"], states.nan_to_num(), by_token[0], cu_seqlens=inputs["cu_seqlens"]
    )
    assert lost.isnan().all()
    inputs["cu_seqlens"][-1] += 1
    assert all(each.isnan().all() for each in stages(inputs)[0])


def test_tokens_in_no_sequence_are_zeros_and_a_given_result_keeps_them(device, monkeypatch):
    inputs = random_inputs(og.gated_delta_rule, [3, 9, 20], device)
    inputs["cu_seqlens"][-1] = 15
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True)  # new memory is then NaN
    try:
        out, _ = og.gated_delta_rule(**inputs, final_state=torch.empty_like(inputs["initial_state"]))
        results = [out, *stages(inputs)[0]]
    finally:
        torch.use_deterministic_algorithms(False)
    for result in results:
        assert result[0, 3:15].any() and result.isfinite().all()
        assert not result[0, :3].any() and not result[0, 15:].any()
    given, _ = og.gated_delta_rule(**inputs, output_final_state=True, out=torch.full_like(out, 7))
    assert torch.equal(given[0, 3:15], out[0, 3:15]) and (given[0, :3] == 7).all() and (given[0, 15:] == 7).all()

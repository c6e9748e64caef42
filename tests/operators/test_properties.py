"""Shapes, strides, formats and legal configs that Hypothesis draws, in the simulator."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opengemm as og
from opengemm.ops.gemm.op import GEMM
from opengemm.runtime.plan import build_plan
from opengemm.spec.gpu import typical_gpu
from opengemm.verify.trial import Trial
from tests.declared_cases import PLAIN
from tests.exact import assert_same, integers, product
from tests.operators.test_gemm import K, N, surrounded

CPU = torch.device("cpu")


def assert_right(op, call, data, most_candidates):
    candidates = op.kernel_for(call.problem).candidates(call.problem, typical_gpu(call.problem.arch))
    config, seed = data.draw(st.sampled_from(candidates[:most_candidates])), data.draw(st.integers(0, 99))
    with og.simulator(call.problem.arch, seed=seed, sms=8):
        plan = build_plan(op, call, config, CPU)
        assert Trial(op, call, CPU, seed).fault_of(functools.partial(plan.run, call)) is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a"])
@settings(max_examples=4)  # each is compiled
@given(data=st.data())
def test_any_format_and_shape_with_any_of_the_tuners_configs(arch, data):
    dtype = data.draw(st.sampled_from([*og.DTYPES, "bf16xint4", "bf16xnvfp4", "f16xmxfp4"]))
    m, n, k = (data.draw(st.integers(1, most)) for most in (70, 150, 600))
    k += -k % 32 * (dtype not in ("bf16", "f16", "tf32", "s8", "u8", "e4m3", "e5m2"))
    assert_right(GEMM, GEMM.call_for(arch, dtype, (m, n, k)), data, 32)


@settings(max_examples=25)
@given(st.integers(9, 16), st.lists(st.integers(0, 3), min_size=6, max_size=6), st.sampled_from([8, 1]))
def test_any_offsets_and_row_strides(m, gaps, unit):
    """B stays aligned, so that the layouts fall into few kernels."""
    a, b = integers(m, K), integers(N, K)
    spread_a, _ = surrounded(a, unit * gaps[0], (K + unit * gaps[1], 1))
    spread_b, _ = surrounded(b, 8 * gaps[2], (K + 8 * gaps[3], 1))
    out, buffer = surrounded(torch.zeros(m, N), unit * gaps[4], (N + unit * gaps[5], 1))
    with og.simulator("sm_90a"):
        og.gemm(spread_a, spread_b, out=out)
    assert_same(out, product(a, b))
    assert buffer.isnan().sum() == buffer.numel() - out.numel()


@pytest.mark.exhaustive
@settings(max_examples=12)
@given(st.sampled_from(PLAIN), st.data())
def test_any_other_operator_with_any_number_of_rows_and_any_of_the_tuners_configs(case, data):
    rows = data.draw(st.integers(1, case.shape[0]))
    assert_right(case.op, case.op.typical_call(case.call().problem, rows), data, 8)

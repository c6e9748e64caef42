"""Every row of the table, in the simulator and on the GPU."""

import dataclasses
import functools

import pytest
import torch

import opengemm as og
from opengemm.codegen.render import JIT_ENTRY, jit_source
from opengemm.runtime.plan import build_plan, load_plan
from opengemm.sim import SimulationError
from opengemm.verify.trial import Trial
from tests.cases import HOPPER_CASES, gemm, name_of
from tests.exact import assert_same, exact_tensors
from tests.sampling import sampled

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
GEMMS = [case for case in HOPPER_CASES if case.op.name == "gemm"]


def fault_of(case, rows, device):
    call = case.call(rows)
    plan = build_plan(case.op, call, case.config, device)
    return Trial(case.op, call, device).fault_of(functools.partial(plan.run, call))


def exact_result(case, rows, device):
    call = case.call(rows)
    tensors, expected = exact_tensors(case, call, device)
    build_plan(case.op, call, case.config, device).run(call, tensors)
    assert_same(tensors["out"], expected)
    return tensors["out"].cpu()


@pytest.mark.parametrize("case", sampled(HOPPER_CASES), ids=name_of)
def test_right_in_the_simulator_under_both_completion_orders(case):
    # As few SMs as one cluster needs, so that every CTA takes several tiles.
    knobs = ("cluster_m", "cluster_n", "split_k")
    sms = functools.reduce(int.__mul__, (getattr(case.config, knob, 1) for knob in knobs))
    many_rows = min(2 * getattr(case.config, "block_m", 8), 256) + 8
    for completion, rows in (("early", 13), ("late", many_rows)):
        with og.simulator("sm_90a", completion=completion, sms=sms):
            assert fault_of(case, rows, CPU) is None


@pytest.mark.gpu
@pytest.mark.parametrize("case", HOPPER_CASES, ids=name_of)
def test_right_on_the_gpu(case):
    for rows in (1, 77, 304, 20001):
        assert fault_of(case, rows, GPU) is None


@pytest.mark.gpu
@pytest.mark.parametrize("case", GEMMS, ids=name_of)
def test_exact_on_the_gpu(case):
    for rows in (3, 136, 20000):
        exact_result(case, rows, GPU)


@pytest.mark.gpu
@pytest.mark.parametrize("case", GEMMS, ids=name_of)
def test_simulator_and_gpu_give_the_same_bits(case):
    with og.simulator("sm_90a", sms=8):
        simulated = exact_result(case, 77, CPU)
    measured = exact_result(case, 77, GPU)
    assert torch.equal(simulated.contiguous().view(torch.uint8), measured.contiguous().view(torch.uint8))


def test_a_stage_that_threads_read_is_not_released_without_a_fence():
    """Without it, a Hopper gives a wrong result about once in a hundred calls beside other work."""
    case = gemm("bf16xint4", 64, 1024, "block_m=8 block_n=64 stages=2 multipliers=1 swap_ab=true fused_decode=true")
    call = case.call(8)
    source = jit_source(case.op, call, case.config)
    unfenced = dataclasses.replace(source, cu=source.cu.replace("      hand_over_to_tma();", "      __syncwarp();"))
    with og.simulator("sm_90a"), pytest.raises(SimulationError, match=r"missing-fence.*may still be in flight"):
        Trial(case.op, call, CPU).fault_of(
            functools.partial(load_plan(unfenced, JIT_ENTRY, case.op, call, CPU).run, call)
        )

"""The calls and inputs on which `opengemm check` runs a general entry."""

import functools

import pytest
import torch

import opengemm as og
from opengemm.ops.edge_cases import edge_calls, edge_inputs
from opengemm.runtime.plan import build_plan
from opengemm.verify.trial import Trial
from tests.cases import grouped, name_of
from tests.declared_cases import PLAIN, row
from tests.sampling import sampled

CPU = torch.device("cpu")


@pytest.mark.parametrize("case", sampled(PLAIN), ids=name_of)
def test_unedited_kernels_are_right_on_them(case):
    with og.simulator(case.arch):
        plan = build_plan(case.op, case.call(), case.config, CPU)
        for call in edge_calls(case.op, case.call()):
            trial = Trial(case.op, call, CPU, inputs=functools.partial(edge_inputs, case.op))
            assert trial.fault_of(functools.partial(plan.run, call)) is None


def inputs_of(case, number=0):
    return edge_inputs(case.op, edge_calls(case.op, case.call())[number], torch.Generator().manual_seed(0))


def test_there_are_idle_groups_empty_sequences_and_negative_ids():
    sizes = inputs_of(grouped("bf16", 64, 64, 128))["offsets"].diff().tolist()
    assert [size > 0 for size in sizes] == [False, True, False, True, True, True, False]
    paged = inputs_of(row("paged_attn_decode"), 1)
    assert {0, 1} < set(paged["seq_lens"].tolist()) and -1 in paged["block_tables"][0]
    assert 0 in inputs_of(row("flash_attn_varlen"))["cu_seqlens_q"].diff()
    assert -1 in inputs_of(row("embedding_lookup", shape="1x8x4"))["indices"]

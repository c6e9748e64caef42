"""Each shipped config is within the tolerance at the size that it was tuned for."""

import functools

import pytest
import torch

from opengemm.runtime.plan import build_plan
from opengemm.verify.trial import Trial
from opengemm.workloads.warming import wanted_by_shipped_configs


def name_of(wanted):
    return f"{wanted.op.name} {wanted.op.label(wanted.op.typical_call(wanted.problem))}"


@pytest.mark.parametrize("wanted", wanted_by_shipped_configs("sm_90a"), ids=name_of)
def test_right_at_its_own_size(wanted):
    call = wanted.op.typical_call(wanted.problem)
    plan = build_plan(wanted.op, call, wanted.config)
    assert Trial(wanted.op, call, torch.device("cuda", 0)).fault_of(functools.partial(plan.run, call)) is None

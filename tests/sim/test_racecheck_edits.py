"""Racecheck runs edited kernels. An edit that misses one arrival would hang the GPU."""

import functools
import re

import pytest
import torch

import opengemm as og
from opengemm.codegen.render import JIT_ENTRY, jit_source
from opengemm.runtime.plan import load_plan
from opengemm.verify.trial import Trial
from tests.gpu.launching import rows, source_for

CPU = torch.device("cpu")


@pytest.mark.exhaustive
def test_each_way_to_use_barriers_is_right_once_edited():
    edited = {}
    for case, call in rows():
        source = source_for("racecheck", case, call)
        if source != jit_source(case.op, call, case.config):
            barriers = tuple(re.findall(r".*\.(?:arrive|init)\(.*", source.cu))
            edited.setdefault(barriers, (case, call, source))
    assert edited
    with og.simulator("sm_90a"):
        for case, call, source in edited.values():
            run = functools.partial(load_plan(source, JIT_ENTRY, case.op, call, CPU).run, call)
            assert Trial(case.op, call, CPU).fault_of(run) is None, case.name

"""Each kernel of a function by itself, with configs from all over its list of candidates, as the tuner checks them."""

import functools
import random

import pytest
import torch
from torch.nn import functional

import opengemm as og
from opengemm.fusion.exporting import launches_of
from opengemm.fusion.specialising import Specialiser
from opengemm.runtime.plan import build_plan
from opengemm.runtime.simulation import gpu_behind
from opengemm.verify.trial import Trial
from tests.fusion.conftest import meta
from tests.sampling import sampled


def residual(x, weight, bias, other):
    return functional.linear(x, weight, bias).tanh() * other[..., 8:] + other[..., :-8].float()


def halves(x, weight):
    both = functional.linear(x, weight)
    return functional.glu(both), both


def below_zero(x, weight):
    """Every value is far below 0, so a lane past the edge would win a max and swamp a logsumexp."""
    logits = functional.linear(x, weight) - 50
    return logits.logsumexp(-1), logits.amax(-1)


def normalised(x, weight):
    return functional.layer_norm(x - 50, weight.shape, weight).logsumexp(-1), (x - 50).amax(-1)


def by_column(x, y):
    return (x * y).tanh(), (x - 50).amax(0), y.mean()


CASES = {
    "residual": (residual, [(700, 136), (328, 136), (328,), (700, 336)]),
    "residual_few_rows": (residual, [(5, 1024), (200, 1024), (200,), (5, 208)]),
    "residual_batched": (lambda x, y, other: torch.bmm(x, y).relu() + other, [(3, 70, 64), (3, 64, 72), (3, 70, 72)]),
    "halves": (halves, [(300, 72), (400, 72)]),
    "below_zero": (below_zero, [(300, 72), (320, 72)]),
    "normalised": (normalised, [(37, 1000), (1000,)]),
    "normalised_long": (normalised, [(3, 9001), (9001,)]),
    "by_column": (by_column, [(300, 1048), (300, 1)]),
}


def _run(name, device, choose):
    function, shapes = CASES[name]
    gpu = gpu_behind(device)
    has_gradient = function in (normalised, by_column)
    launches = launches_of(Specialiser(function), [meta(*x) for x in shapes], {}, gpu.arch, has_gradient)
    for _, op, call, *_ in launches[: None if has_gradient else 1]:
        trial = Trial(op, call, device)
        for config in choose(op.kernel_for(call.problem).candidates(call.problem, gpu)):
            plan = build_plan(op, call, config, device)
            assert trial.fault_of(functools.partial(plan.run, call)) is None, (op.label(call), config)


ROWS = [
    (name, arch, place)
    for name in CASES
    for arch, count in (("sm_90a", 4), ("sm_100a", 2), ("sm_80", 1))
    for place in range(count)
]


@pytest.mark.parametrize("row", sampled(ROWS, always=[("residual", "sm_90a", 0)]), ids=str)
def test_a_config_is_right_in_the_simulator(row):
    name, arch, place = row
    with og.simulator(arch):
        _run(name, torch.device("cpu"), lambda configs: [random.Random(place).choice(configs) if place else configs[0]])


@pytest.mark.parametrize("arch", ["sm_90a", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_staged_inputs_are_right_in_ping_pong(arch):
    def choose(configs):
        knobs = {"block_m": 64, "block_n": 64, "stages": 4, "alternate": True, "cluster_m": 2, "stages_inputs": True}
        return [type(configs[0])(**knobs)]

    with og.simulator("sm_90a"):
        _run("residual", torch.device("cuda:0" if arch == "gpu" else "cpu"), choose)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_configs_are_right_on_the_gpu(name):
    _run(name, torch.device("cuda", 0), lambda configs: random.Random(0).sample(configs, min(len(configs), 5)))

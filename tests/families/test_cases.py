"""Every row of the table, through its public function, element by element against float64."""

import dataclasses

import pytest
import torch

import opengemm as og
from opengemm.verify.trial import Trial
from tests.cases import name_of
from tests.declared_cases import DECLARED_CASES, PLAIN, row
from tests.sampling import sampled


def through_function(case, call):
    def launch(tensors):
        optional = {tensor.name: None for tensor in case.op.tensors if tensor.optional}
        case.op.function(**{**optional, **tensors}, **case.op.options_of(call), config=dataclasses.asdict(case.config))

    return launch


def fault_of(case, device, seed=0):
    call = case.call()
    return Trial(case.op, call, device, seed).fault_of(through_function(case, call))


@pytest.mark.parametrize("case", sampled(DECLARED_CASES, PLAIN), ids=name_of)
def test_right_in_the_simulator(case):
    with og.simulator(case.arch, sms=8):
        assert fault_of(case, torch.device("cpu")) is None


@pytest.mark.gpu
@pytest.mark.parametrize("case", DECLARED_CASES, ids=name_of)
def test_right_on_the_gpu(case):
    for seed in range(3):
        assert fault_of(case._replace(arch="sm_90a"), torch.device("cuda", 0), seed) is None


@pytest.mark.parametrize("case", PLAIN, ids=name_of)
def test_the_check_would_notice_one_wrong_element_in_any_output(case):
    call = case.call()
    trial = Trial(case.op, call, torch.device("cpu"))
    steps = 4 if case.op.name in ("gated_delta_rule", "kda") else 2  # their ten or so roundings can reach 2
    for name in [name for name in case.op.outputs if name in trial.tensors]:

        def spoil(tensors, name=name):
            through_function(case, call)(tensors)
            values = tensors[name].view(-1)
            if values.itemsize == 1 or not values.is_floating_point():
                values.view(torch.uint8)[0] ^= 1
            else:
                values[values.abs().argmax()] *= 1 + max(steps * torch.finfo(values.dtype).eps, 1e-4)

        with og.simulator(case.arch):
            assert trial.fault_of(spoil).startswith(f"1 of {trial.tensors[name].numel()} elements of {name} are wrong")


@pytest.mark.parametrize("case", [case for case in PLAIN if case.op.torch_way], ids=name_of)
def test_the_benchmarks_peer_does_the_same_work(case):
    case = row(case.op.name, "f32", options="top_k=1" * (case.op.name == "sample"))
    call = case.call()
    inputs = case.op.random_inputs(call, torch.Generator().manual_seed(0))
    for name in inputs.keys() & {"indices", "sorted_ids"}:  # torch's own operators take no bad index
        inputs[name] = inputs[name].abs() % 6 if name == "indices" else torch.randperm(len(inputs[name])).int()
    tensors = {name: inputs.get(name, torch.empty(layout.shape)) for name, layout in case.op.layouts(call).items()}
    # Attention has no f32 kernel, but its peer does.
    tensors = {name: each.float() if each.dtype == torch.bfloat16 else each for name, each in tensors.items()}
    expected = case.op.reference(call, tensors)
    for result, wanted in zip(case.op.peer(call)(tensors), expected.values(), strict=True):
        torch.testing.assert_close(result.double(), wanted.double(), rtol=1e-4, atol=1e-4)

"""Launching on a GPU that is not the current one, with CUDA mocked, since one GPU cannot show it."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from opengemm.dispatch import eager
from opengemm.ops.gemm.op import GEMM
from opengemm.runtime import plan
from opengemm.runtime.plan import LaunchError, Plan


@pytest.fixture
def cuda(monkeypatch):
    state = SimpleNamespace(device=0)

    @contextlib.contextmanager
    def device(index):
        previous, state.device = state.device, index
        yield
        state.device = previous

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(plan, "current_stream", lambda index: f"stream of {index}")
    monkeypatch.setattr(eager, "current_device", lambda: state.device)
    return state


def test_allocation_and_launch_happen_on_the_tensors_device(cuda, monkeypatch):
    events, tensor = [], torch.zeros(1)
    recording = Plan(None, "entry", lambda *arguments: events.append((cuda.device, arguments[-1])), None, True)
    output = eager._Output(8, 2, lambda: events.append((cuda.device, "allocate")) or tensor, False)
    recipe = eager._Recipe(recording, torch.device("cuda", 1), 1, (), [], (output,), None, None)
    monkeypatch.setattr(eager, "_prepare", lambda *_: recipe)

    eager.launch(GEMM, (tensor, tensor, *[None] * 7), (), None)
    elsewhere = SimpleNamespace(device=torch.device("cuda", 2), data_ptr=lambda: 0)
    recording.run(SimpleNamespace(scalars={}), {"x": elsewhere})
    assert events == [(1, "allocate"), (1, "stream of 1"), (2, "stream of 2")] and cuda.device == 0


def test_a_failed_launch_raises(cuda):
    with pytest.raises(LaunchError, match="CUDA error 9"):
        Plan(None, "entry", lambda *_: 9, None, True).launch(torch.device("cuda", 0), [], [])

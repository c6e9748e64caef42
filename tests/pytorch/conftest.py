import dataclasses
import os
import zlib

import pytest
import torch

import opengemm as og
from opengemm.compat.kernel_set.calling import bytes_at
from opengemm.dispatch import eager
from tests.families.conftest import device_fixture

device = pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), "sm_90a"])(device_fixture)


@pytest.fixture(autouse=True)
def fresh_compiler(tmp_path_factory, monkeypatch):
    """Torch's caches know nothing of our formulas, and would serve those of an earlier checkout."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


def tensors_at(layouts, addresses):
    return {
        name: bytes_at(address, layout.span, torch.device("cpu")).view(layout.dtype).as_strided(*layout[:2])
        if layout.numel
        else torch.empty(layout.shape, dtype=layout.dtype)
        for (name, layout), address in zip(layouts.items(), addresses, strict=True)
    }


class Recorder:
    """Stands in for a kernel. What it writes depends on the call and on every input, as a kernel's results do."""

    def __init__(self, op, call, config, log):
        self.op, self.call, self.config, self.log = op, call, config, log

    def launch(self, device, addresses, scalars):
        self.log.append((self.op.name, self.call, self.config))
        digest, outputs = zlib.crc32(repr((self.call.problem, scalars)).encode()), []
        for name, tensor in tensors_at(self.op.layouts(self.call), addresses).items():
            tensor = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
            if name in self.op.outputs:
                outputs.append(tensor)
            if name not in self.op.outputs or self.op.updates(self.call, name):
                digest = zlib.crc32(tensor.double().contiguous().numpy().tobytes(), digest)
        for index, tensor in enumerate(outputs):
            tensor.fill_(1 + (digest + index) % 97)

    def zeroing(self):
        return self


@pytest.fixture
def launches(monkeypatch):
    """For what does not depend on a kernel's arithmetic: calls are validated and listed, and nothing is compiled."""
    log = []
    monkeypatch.setattr(eager, "plan_for", lambda op, call, *rest: (Recorder(op, call, rest[-1], log), False))
    with og.simulator("sm_90a"):
        yield log


class Reference:
    """Stands in for a kernel with the formula that the kernel's own tests hold it to."""

    def __init__(self, op, call):
        self.op, self.call = op, call

    def launch(self, device, addresses, scalars):
        tensors = tensors_at(self.op.layouts(self.call), addresses)
        others = dict(zip(self.call.others, scalars[len(self.call.sizes) :], strict=True))
        for name, result in self.op.reference(dataclasses.replace(self.call, others=others), tensors).items():
            is_codes = result.dtype == torch.uint8
            (tensors[name].view(torch.uint8) if is_codes else tensors[name]).copy_(result)

    def zeroing(self):
        return self


@pytest.fixture
def references(monkeypatch):
    monkeypatch.setattr(eager, "plan_for", lambda op, call, *_: (Reference(op, call), False))
    with og.simulator("sm_90a"):
        yield


# Simulating these would compile some sixty kernels, so it is done only on request.
_WITHOUT_GPU = "sm_90a" if os.environ.get("OPENGEMM_TEST_SIMULATE") else "references"


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), _WITHOUT_GPU])
def quick_device(request, monkeypatch):
    """A GPU, and then the CPU with the references for kernels. A model builds only the kernels that a test runs."""
    monkeypatch.setattr("opengemm.nn.acceleration.build_kernels", lambda *_: None)
    monkeypatch.setattr("opengemm.tuning.ahead.serve_models", lambda: None)
    if request.param == "references":
        request.getfixturevalue("references")
        yield torch.device("cpu")
    else:
        yield from device_fixture(request)

"""run_kernel on the files of operators other than GEMM."""

import pytest
import torch

import opengemm as og
from opengemm.dispatch.emitted import EmittedKernel
from opengemm.ops.registry import OPS
from tests.cases import name_of
from tests.pytorch.calls import EVERY_OPERATOR, assert_same, flat
from tests.pytorch.conftest import Recorder


class FileRecorder(Recorder):
    def run(self, call, tensors):
        self.launch(None, [x.data_ptr() for x in tensors.values()], tuple(call.scalars.values()))


@pytest.fixture
def recorded_files(launches, monkeypatch):
    monkeypatch.setattr(EmittedKernel, "plan", lambda file, call, _: FileRecorder(file.manifest.op, call, 0, launches))


@pytest.mark.parametrize("example", [x for x in EVERY_OPERATOR if x.function.__name__.strip("_") in OPS], ids=name_of)
def test_a_file_takes_its_operators_tensors(example, recorded_files, tmp_path):
    options = {name: value for name, value in example.options.items() if name != "gate_layout"}
    og.emit(example.function.__name__, **example.inputs(), **options, file=tmp_path / "k.cu", arch="sm_90a")
    results, expected = flat(og.run_kernel(tmp_path / "k.cu", **example.inputs())), flat(example(example.inputs()))
    assert_same(results[: len(expected)], expected)  # an optimiser's own function returns only its parameter


def test_options_are_the_files_unless_they_are_given(recorded_files, tmp_path):
    x, weight, file = torch.randn(2, 4, 64), torch.randn(64), tmp_path / "k.cu"
    og.emit("rms_norm", x, weight, 0.5, file=file, arch="sm_90a")
    assert_same(og.run_kernel(file, x, weight), og.rms_norm(x, weight, 0.5))
    assert_same(og.run_kernel(file, x, weight.requires_grad_(), 0.25), og.rms_norm(x, weight, 0.25))
    assert_same(
        torch.compile(lambda x: og.run_kernel(file, x, weight), backend="eager")(x), og.rms_norm(x, weight, 0.5)
    )


def test_nothing_that_is_given_is_ignored(recorded_files, tmp_path):
    a, file = torch.ones(8, 64).bfloat16(), tmp_path / "k.cu"
    og.emit_kernel(a, a, file=file, arch="sm_90a")
    for message, named in (
        ("takes a, b, out, and was given a, b, c, out", {"c": torch.ones(8, 8)}),
        ("these tensors and options need", {"activation": "relu"}),
        ("unexpected keyword argument 'causal'", {"causal": True}),
        ("takes no config", {"config": {}}),
    ):
        with pytest.raises(ValueError, match=message):
            og.run_kernel(file, a, a, **named)


def test_an_emitted_attention_runs(device, tmp_path):
    q, k, v = torch.randn(3, 1, 24, 2, 32, device=device).bfloat16()
    og.emit("flash_attn", q, k, v, causal=True, file=tmp_path / "k.cu", arch="sm_90a")
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2).double() for x in (q, k, v)), is_causal=True
    )
    result = og.run_kernel(tmp_path / "k.cu", q, k, v)
    torch.testing.assert_close(result.double(), expected.transpose(1, 2), rtol=2**-8, atol=2**-6)

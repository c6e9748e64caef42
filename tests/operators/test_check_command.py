"""`opengemm check` on a machine without a GPU."""

import pytest
import torch

import opengemm as og
from opengemm.cli import main


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_it_simulates_blackwell_and_says_so(capsys):
    assert main(["check", "--dtype", "nvfp4", "--shape", "77", "33", "128", "--emit"]) == 0
    assert capsys.readouterr().out == "ok   gemm nvfp4 77x33x128 -> bf16 in the sm_100a simulator, not on a GPU\n"


@pytest.mark.exhaustive
def test_a_files_edits_count(tmp_path, capsys):
    path = tmp_path / "k.cu"
    source, _ = og.emit_kernel(atype="bf16", m=1000, n=64, k=128, arch="sm_90a", file=path)
    assert main(["check", str(path)]) == 0
    assert "The fixed entry is right" in capsys.readouterr().out

    for edit, finding in (
        (("kK = 128", "kK = 120"), "elements of out are wrong"),
        (("(x.rows + y.rows) * kStepBytes)", "(x.rows + y.rows) * kStepBytes + 16)"), "deadlock"),
        (("namespace {", "namespace { nonsense"), "nvcc failed on k.cu"),
    ):
        path.write_text(source.replace(*edit))
        assert main(["check", "--file", str(path)]) == 1
        output = capsys.readouterr().out
        assert output.startswith("INCORRECT") and finding in output


def test_what_is_too_large_to_simulate_is_not_called_correct(capsys):
    assert main(["check", "--arch", "sm_90a", "--shape", "64", "65536", "65536"]) == 2
    output = capsys.readouterr().out
    assert output.startswith("skipped") and "--timeout" in output


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "flags, label",
    [
        ("--shape 8 32 64 --layout tn --batch 2 --alpha 0.1 --beta -2", "batch of 2, layout tn, alpha, c"),
        ("--op grouped_gemm --dtype e4m3 --shape 40 32 256 3 --scales block --activation swiglu", "3 groups, block"),
        ("--dtype f16xint4z_g64 --shape 8 32 128 --bias --batch-invariant", "row scale_b, bias, batch_invariant"),
    ],
)
def test_features_go_through_an_emitted_file(capsys, flags, label):
    assert main(["check", "--arch", "sm_80", "--emit", *flags.split()]) == 0
    assert label in capsys.readouterr().out

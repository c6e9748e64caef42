"""The tuner and the commands that time, on a real GPU."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opengemm as og
from opengemm.cli import main
from opengemm.dispatch import eager
from opengemm.spec.gpu import gpu_of
from opengemm.tuning import selection
from opengemm.tuning.sweep import sweep
from opengemm.tuning.tuner import TuningError
from tests.conftest import ROOT
from tests.exact import assert_same, integers, product
from tests.toy import Add

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def autotune(store, monkeypatch):
    monkeypatch.delenv("OPENGEMM_AUTOTUNE")
    monkeypatch.setenv("MAX_JOBS", "4")


def entries(store):
    return json.loads(store.read_text())["entries"]


def add(op, count=1000):
    total = torch.full((count,), 3.0, device=GPU)
    return eager.launch(op, (torch.full_like(total, 2.0), total), (), None)


def test_first_call_tunes_once_and_the_bucket_then_needs_nothing(store, capsys, monkeypatch):
    b = integers(640, 320, device=GPU)
    generator_state = torch.cuda.get_rng_state()
    with torch.inference_mode():
        a = integers(33, 320, device=GPU)
        assert_same(og.gemm(a, b), product(a, b))
    assert torch.equal(torch.cuda.get_rng_state(), generator_state)
    (entry,) = entries(store)
    assert (entry["problem"]["m"], entry["gpu"]) == (64, torch.cuda.get_device_name())
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("[opengemm] tuned gemm bf16 64x640x320")

    monkeypatch.delattr(eager, "build_plan")
    monkeypatch.delattr(eager, "tuned_config")
    for m in (47, 63, 64):
        a = integers(m, 320, device=GPU)
        assert_same(og.gemm(a, b), product(a, b))


def test_nothing_is_tuned_during_capture_and_the_next_eager_call_tunes(store):
    a, b, graph = integers(60, 320, device=GPU), integers(640, 320, device=GPU), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = og.gemm(a, b)
    assert not store.exists()
    og.gemm(a, b)
    assert len(entries(store)) == 1
    graph.replay()
    assert_same(result, product(a, b))


def test_wrong_candidates_lose_and_an_in_place_operator_acts_once(store, capsys):
    flaws = ("idles", "skips_tail", "overruns", "changes_input", "unlaunchable", "miscompiles")
    assert add(Add(*flaws, "none")).unique().tolist() == [5]
    assert entries(store)[0]["config"] == {}
    assert "6 rejected" in capsys.readouterr().err


def test_no_right_candidate_is_an_error_and_stores_nothing(store):
    with pytest.raises(TuningError, match="5 of 1024 elements of total are wrong"):
        add(Add("skips_tail"))
    assert not store.exists()


def test_threads_tune_each_problem_once(store, capsys):
    op = Add()
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda count: add(op, count), (10, 100, 1000) * 2))
    assert all(result.unique().tolist() == [5] for result in results)
    assert len(entries(store)) == capsys.readouterr().err.count("tuned add") == 3


def test_an_unwritable_store_costs_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPENGEMM_CONFIGS", str(tmp_path / "file" / "folder"))
    with pytest.warns(UserWarning, match="OPENGEMM_CONFIGS"):
        assert add(Add()).unique().tolist() == [5]


def test_too_little_memory_to_tune_costs_a_warning(store, monkeypatch):
    monkeypatch.setattr(selection, "GpuJudge", lambda *_: torch.empty(2**40, device=GPU))
    with pytest.warns(UserWarning, match="too little free GPU memory"):
        assert add(Add()).unique().tolist() == [5]
    assert not store.exists()


def test_a_sweep_survives_kernels_that_hang_and_fault(store):
    op = Add("hangs", "faults", "none")
    outcome = sweep(op, [op.call_for("sm_90a", "f32", [1000]).problem], gpu_of(GPU), GPU, candidates=3, timeout=5)
    rejections = " ".join(verdict for verdict in outcome.verdicts.values() if isinstance(verdict, str))
    assert "hung" in rejections and "launch failure" in rejections
    assert entries(store)[0]["config"] == {}


def test_tune_then_bench_then_resume(store, tmp_path, capsys):
    problem, output = ["--dtype", "bf16", "--shape", "64", "640", "320"], tmp_path / "perf.json"
    assert main(["tune", *problem, "--candidates", "3"]) == 0
    assert len(entries(store)) == 1
    assert main(["bench", *problem, "--quick", "--output", str(output)]) == 0
    first = json.loads(output.read_text())
    (row,) = first["rows"]
    assert (row["status"], row["m"], row["note"], first["aborted"]) == ("ok", 64, "", False)
    assert row["speedup"] > 0 and row["cublas_us"] > 0
    assert main(["bench", *problem, "--shape", "60x640x320", "--quick", "--output", str(output), "--resume"]) == 0
    assert json.loads(output.read_text())["rows"][0] == row
    assert "60x640x320" in capsys.readouterr().out


def test_bench_against_other_peers_keeps_a_row_for_each(tmp_path):
    output = tmp_path / "perf.json"
    for peer in ("bf16", "plain"):
        flags = f"--dtype bf16xint4 --shape 8 256 512 --bias --quick --against {peer}".split()
        assert main(["bench", *flags, "--output", str(output)]) == 0
    rows = json.loads(output.read_text())["rows"]
    assert [(row["problem"].split()[-1], row["status"]) for row in rows] == [("bf16", "ok"), ("plain", "ok")]


def test_report_holds_every_candidates_verdict(tmp_path):
    output = tmp_path / "report.json"
    flags = ["--dtype", "e4m3", "u8", "--shape", "64x640x320", "--candidates", "2", "--output", str(output)]
    assert main(["report", *flags]) == 0
    report = json.loads(output.read_text())
    assert [row["status"] for row in report["rows"]] == ["ok", "no_baseline"]
    assert len(report["candidates"]) == 4


def test_run_kernel_script_checks_and_times_an_edited_file(tmp_path):
    source, _ = og.emit_kernel(atype="f16", m=64, n=640, k=320, file=tmp_path / "k")
    command = [sys.executable, ROOT / "scripts" / "run_kernel.py", tmp_path / "k.cu"]
    right = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    assert (right.returncode, right.stdout.split()[0]) == (0, "CORRECT")
    assert "TFLOP/s" in right.stdout
    (tmp_path / "k.cu").write_text(source.replace("kK = 320", "kK = 312"))
    assert main(["check", str(tmp_path / "k.cu")]) == 1

"""Pictures of benchmarks. The times here are made up."""

import json
import statistics
import sys

import pytest
import torch

from opengemm.cli import bench, pictures, requests
from opengemm.cli.results import make_row, read_results
from opengemm.ops.gemm.op import GEMM
from opengemm.spec.gpu import typical_gpu
from opengemm.verify.bench import Measurement
from tests.commands import ask
from tests.conftest import ROOT


def row(shape, measurement, against="torch"):
    return make_row(GEMM, GEMM.call_for("sm_90a", "bf16", shape), measurement, "", against)


def test_bars_and_points_are_where_the_rows_say():
    large, small = (
        row((1000,) * 3, Measurement("ok", 4.0, 6.0, 1.5)),
        row((1, 1000, 1000), Measurement("ok", 2, 1, 0.5)),
    )
    above, below = pictures.figure_of([large, row((8, 8, 8), Measurement("incorrect")), small], "a GPU").axes
    assert [(bar.get_center()[0], bar.get_y() + bar.get_height()) for bar in above.patches] == [(0, 1.5), (2, 0.5)]
    assert [label.get_text() for label in above.get_xticklabels()] == ["1000x1000x1000", "8x8x8", "1x1000x1000"]
    assert " incorrect" in [text.get_text() for text in above.texts]
    ours, theirs = (points.get_offsets().flatten().tolist() for points in below.collections)
    assert ours == pytest.approx([250, 500, 2 / 2.006, 1]) and theirs[1::2] == pytest.approx([500 / 1.5, 2])
    assert "2.01 TB/s" in below.get_title()


def test_a_peer_in_another_format_stays_off_the_roofline():
    _, below = pictures.figure_of([row((1000,) * 3, Measurement("ok", 4.0, 2.0, 0.5), "bf16")], "a GPU").axes
    assert len(below.collections) == 1 and "2.00 TB/s" in below.get_title()


def test_bench_draws_and_its_file_can_be_drawn_again(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENGEMM_FROZEN", "1")
    monkeypatch.setattr(requests, "required_gpu", lambda _: (torch.device("cpu"), typical_gpu("sm_90a")))
    monkeypatch.setattr(bench, "gpu_of", lambda _: typical_gpu("sm_90a"))
    monkeypatch.setattr(bench, "build_plan", lambda *_: None)
    monkeypatch.setattr(bench, "measure", lambda *_: Measurement("ok", 4.0, 6.0, 1.5))
    flags = ["--shape 64 64 64 --output perf.json --plot out/perf.png", "--config block_m=128,block_n=64,stages=2"]
    answer = ask(capfd, "bench", *flags)
    assert (tmp_path / answer["plot"]).read_bytes().startswith(b"\x89PNG")
    assert answer["rows"] == json.loads((tmp_path / answer["output"]).read_text())["rows"]
    assert ask(capfd, "plot perf.json perf.svg")["ok"] and "geomean 1.50" in (tmp_path / "perf.svg").read_text()

    monkeypatch.setattr(bench, "measure", lambda *_: Measurement("incorrect"))
    answer = ask(capfd, "bench", *flags)
    assert (answer["exit_code"], answer["plot"]) == (1, None)
    assert "nothing to draw" in ask(capfd, "plot perf.json perf.svg")["error"]["message"]


def test_a_missing_matplotlib_is_named_before_the_benchmark(capfd, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in ask(capfd, "bench --shape 8 8 8 --plot p.png")["error"]["message"]


def test_the_readmes_picture_is_drawn_from_the_figures_that_it_states():
    speedups = [row["speedup"] for row in read_results(ROOT / "docs" / "bf16-h200.json")[1].values()]
    figures = f"| {statistics.geometric_mean(speedups):.2f}x, {min(speedups):.2f}x |"
    assert f"{len(speedups)} square and LLM shapes: geomean, and lowest {figures}" in (ROOT / "README.md").read_text()

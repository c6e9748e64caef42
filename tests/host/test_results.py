"""Results files: what saving them again keeps, and what a report must not tell."""

import getpass
import json
import socket

import pytest
import torch

from opengemm.cli import main, report, requests, results
from opengemm.cli.results import ResultsFile
from opengemm.spec.gpu import Gpu
from opengemm.tuning.sweep import Outcome

H100 = Gpu("H100", "sm_90a", 132)


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    monkeypatch.setattr(results, "can_compile", lambda _: False)


def row(problem, speedup, **more):
    return {"problem": problem, "status": "ok", "speedup": speedup, **more}


def test_saving_again_keeps_what_we_do_not_know(tmp_path):
    path, rows = tmp_path / "perf.json", [row("a", 1.0, run=1), row("a", 2.0, run=2), row("b", 1.0, tag="x")]
    mine = {"env": {"gpu": "H100", "rack": 7}, "rows": rows, "summary": {"verdict": "fine"}, "ticket": [1.0]}
    path.write_text(json.dumps(mine))
    file = ResultsFile(path, H100)
    file.rows |= {"a": row("a", 4.0), "c": row("c", 4.0)}
    file.save(aborted=False)
    saved = json.loads(path.read_text())
    assert saved["rows"] == [rows[0], row("a", 4.0, run=2), rows[2], row("c", 4.0)]
    assert (saved["env"]["rack"], saved["env"]["sms"], saved["summary"]["verdict"]) == (7, 132, "fine")
    assert saved["ticket"] == [1.0] and saved["summary"]["geomean_speedup"] == pytest.approx(2)


def test_two_runs_with_one_file_keep_each_others_rows(tmp_path):
    path = tmp_path / "perf.json"
    path.write_text(json.dumps({"env": {"gpu": "H100"}, "rows": [row("a", 1.0)]}))
    first, second = ResultsFile(path, H100), ResultsFile(path, H100)
    first.rows |= {"a": row("a", 2.0), "b": row("b", 3.0)}
    second.rows["c"] = row("c", 4.0)
    for file in (first, second, first):
        file.save(aborted=False)
    assert json.loads(path.read_text())["rows"] == [row("a", 2.0), row("b", 3.0), row("c", 4.0)]


def test_a_report_names_no_path_user_or_machine(tmp_path, monkeypatch):
    home, output = tmp_path / "Jo Quux (work)", tmp_path / "report.json"
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setattr(getpass, "getuser", lambda: "jquux")
    monkeypatch.setattr(socket, "gethostname", lambda: "node17.lab.example")
    message = (
        f"nvcc failed in {home}\n/opt/secret tools/bin/nvcc -I../secret/include -o tmp_jquux.o\n"
        f"{home}/secret/k.cu(12): error: 'x' is undefined\nNODE17: cannot open '/secret/a b/c' on node17.lab.example"
        "\nPATH=/usr/bin:/opt/secret/bin in /runs/10:00/secret/k.cu,/secret"
    )
    earlier = row(str(home / "secret.cu"), None, note=message, faults=[{"message": message}])
    output.write_text(json.dumps({"env": {"gpu": "H100"}, "rows": [earlier]}))
    monkeypatch.setattr(requests, "required_gpu", lambda _: (torch.device("cpu"), H100))
    monkeypatch.setattr(report, "sweep", lambda _, problems, *__: Outcome({problems[0]: message}, {"k": message}, {}))
    monkeypatch.setattr(report, "bench_calls", lambda *_, **__: [])
    assert main(["report", "--dtype", "bf16", "--shape", "8x8x8", "--output", str(output)]) == 1
    text = output.read_text().lower()
    assert [word for word in ("/", "quux", "work", "secret", "node17", "example") if word in text] == []
    assert text.count("<path>(12): error: 'x' is undefined") == 4

"""Sweeps, with a judge that misbehaves as kernels do but needs no GPU."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from opengemm.spec.gpu import typical_gpu
from opengemm.tuning import sweep as sweep_module
from opengemm.tuning.store import stored_config
from opengemm.tuning.sweep import sweep
from tests.toy import Add, AddConfig

GPU = typical_gpu("sm_90a")


class ScriptedJudge:
    def __init__(self, op, problem, device):
        self.count = problem.count

    def examine(self, config):
        with open(os.environ["JUDGE_LOG"], "a") as log:
            print(self.count, config.flaw, file=log)
        if config.flaw == "hangs":
            time.sleep(600)
        if config.flaw == "faults":
            os._exit(1)
        return {"idles": "wrong", "slow": 9.0, "none": 5.0}[config.flaw]

    def playoff(self, configs):
        return [{"slow": 9.0, "none": 5.0}[config.flaw] for config in configs]


@pytest.fixture(autouse=True)
def examined(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_LOG", str(tmp_path / "log"))
    return lambda: sorted(Path(os.environ["JUDGE_LOG"]).read_text().splitlines())


def problems(op, *counts):
    return [op.call_for("sm_90a", "f32", [count]).problem for count in counts]


def run(op, *counts):
    return sweep(op, problems(op, *counts), GPU, torch.device("cpu"), 8, timeout=3, make_judge=ScriptedJudge)


@pytest.mark.exhaustive
def test_a_candidate_that_hangs_or_crashes_costs_only_itself(capsys):
    op = Add("hangs", "faults", "idles", "miscompiles", "slow", "none")
    outcome = run(op, 8)
    assert outcome.failures == {} and stored_config(op, *problems(op, 8), GPU) == AddConfig("none")
    assert set(outcome.verdicts.values()) == {"it hung for 3 s", "it crashed its process", "wrong", 9.0, 5.0}
    (line,) = capsys.readouterr().err.splitlines()
    assert "6 candidates" in line and "4 rejected" in line


def test_a_problem_with_no_right_candidate_is_reported_and_not_stored(store):
    op = Add("idles")
    (failure,) = run(op, 8).failures.values()
    assert "none of the 1 candidates" in failure and not store.exists()


def test_an_interrupted_sweep_resumes_and_a_finished_one_starts_afresh(examined, monkeypatch):
    op, store_config = Add("slow", "none"), sweep_module.store_config

    def interrupt_the_second(op, problem, *rest):
        if problem.count == 16:
            raise KeyboardInterrupt
        store_config(op, problem, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sweep_module, "store_config", interrupt_the_second)
        run(op, 8, 16, 32)
    run(op, 8, 16, 32)
    assert [stored_config(op, problem, GPU) for problem in problems(op, 8, 16, 32)] == [AddConfig("none")] * 3
    assert examined() == sorted(f"{count} {flaw}" for count in (8, 16, 32) for flaw in ("slow", "none"))
    run(op, 8, 16, 32)
    assert len(examined()) == 12


KILLED_SWEEP = """
import os, signal
from opengemm.tuning import sweep
from tests.nvcc.test_sweep import Add, run
record = sweep.Journal.record_verdict
def record_or_die(journal, *verdict):
    record(journal, *verdict)
    if len(journal.verdicts) == 3:
        with open(journal.path, "a") as file:
            file.write('\\n{"a line that is cut sh')
        os.kill(os.getpid(), signal.SIGKILL)
sweep.Journal.record_verdict = record_or_die
run(Add("slow", "none"), 8, 16)
"""


@pytest.mark.exhaustive
def test_a_killed_sweep_leaves_no_worker_and_resumes(examined):
    # The worker shares stderr, so this would not return while it lived.
    killed = subprocess.run([sys.executable, "-c", KILLED_SWEEP], stderr=subprocess.PIPE, timeout=300)
    op = Add("slow", "none")
    assert killed.returncode == -9 and stored_config(op, *problems(op, 16), GPU) is None
    run(op, 8, 16)
    assert [stored_config(op, problem, GPU) for problem in problems(op, 8, 16)] == [AddConfig("none")] * 2
    assert examined() == ["16 none", "16 slow", "8 none", "8 slow"]

"""Sweeps under torchrun. Every store here listens on 127.0.0.1 alone."""

import itertools
import json
import subprocess
import sys
import time

import pytest
import torch

from opengemm.build.cache import FrozenError
from opengemm.spec.gpu import typical_gpu
from opengemm.tuning import ranks
from opengemm.tuning.farm import farm_sweep
from opengemm.tuning.ranks import Board, Rank, current_rank
from opengemm.tuning.sweep import sweep
from tests.commands import parse_answer
from tests.nvcc.farm import COUNTS, LoggingJudge, loopback_store
from tests.toy import Add


def torchrun(restarts):
    words = ["torchrun", str(restarts), "--json", *(f"--shape={count}" for count in COUNTS)]
    return subprocess.run(
        [sys.executable, "-m", "tests.nvcc.farm", *words], stdout=subprocess.PIPE, text=True, timeout=600
    )


@pytest.mark.exhaustive
def test_two_ranks_share_a_sweep_survive_two_losses_and_end_with_one_store(tmp_path, store, monkeypatch):
    monkeypatch.setenv("JUDGE_LOG", str(tmp_path / "log"))
    monkeypatch.setenv("JUDGE_RANKS", "2")
    # torchrun restarts the ranks after the first loss, and gives up after the second.
    abandoned, finished = torchrun(restarts=1), torchrun(restarts=0)
    assert (abandoned.returncode, abandoned.stdout) == (1, "")
    answer = parse_answer(finished.stdout, finished.returncode)
    assert (answer["ok"], answer["ranks"], [each["kernel_us"] for each in answer["results"]]) == (True, 2, COUNTS)

    examined = [tuple(map(int, line.split())) for line in (tmp_path / "log").read_text().splitlines()]
    assert sorted(count for count, _ in examined) == [*COUNTS, 128, 128]  # only what was lost is done again
    assert {rank for _, rank in examined[:4]} == {0, 1}
    for folder in (store.parent / "0", store.parent / "1"):
        entries = json.loads((folder / store.name).read_text())["entries"]
        assert sorted(entry["problem"]["count"] for entry in entries) == COUNTS
        assert list(folder.glob(".sweep-*")) == []


@pytest.fixture
def board_of(monkeypatch):
    """Ranks of one job, in this process."""
    store = loopback_store()
    settings = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "RANK": 0, "WORLD_SIZE": 2}
    for name, value in {**settings, "TORCHELASTIC_USE_AGENT_STORE": True}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(ranks, "_boards", itertools.repeat(0))
    monkeypatch.setattr(ranks, "LEASE_SECONDS", 1.0)
    yield lambda number: Board(Rank(number, 2, 0, 1))


@pytest.mark.exhaustive
def test_the_task_of_a_silent_rank_is_taken_over_with_no_restart(board_of, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_LOG", str(tmp_path / "log"))
    monkeypatch.setenv("JUDGE_RANKS", "1")
    assert board_of(1).claim(0)
    op = Add()
    problem = op.call_for("sm_90a", "f32", [8]).problem
    outcome = farm_sweep(current_rank(), op, [problem], typical_gpu("sm_90a"), torch.device("cpu"), 1, 60, LoggingJudge)
    assert outcome.winners[problem]["measured"]["us"] == 8


def test_a_slow_rank_keeps_its_task_until_it_leaves(board_of):
    slow, other = board_of(1), board_of(0)
    with slow.attending():
        assert slow.claim(0) and not other.claim(0)
        time.sleep(2 * ranks.LEASE_SECONDS)
        assert not other.claim(0)
    assert other.claim(0)


def test_ranks_with_other_work_are_refused(board_of):
    board_of(1).agree("7 problems of relu")
    with pytest.raises(ValueError, match=r"rank 0 has 0 problems of add.*another has 7 problems of relu"):
        farm_sweep(current_rank(), Add(), [], typical_gpu("sm_90a"), torch.device("cpu"), 1, 60)


def test_a_frozen_machine_does_not_sweep(monkeypatch):
    monkeypatch.setenv("OPENGEMM_FROZEN", "1")
    with pytest.raises(FrozenError, match="forbids tuning"):
        sweep(Add(), [], typical_gpu("sm_90a"), torch.device("cpu"), 1, 60)

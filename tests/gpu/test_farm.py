"""A real sweep under torchrun, by two ranks that share the GPU."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.conftest import ROOT

WIDTHS = [256 * count for count in range(1, 7)]
LAUNCHER = "import sys; from tests.nvcc.farm import run_two_ranks; run_two_ranks(*sys.argv[1:])"


def stored(store):
    return json.loads(store.read_text())["entries"] if store.exists() else []


def children_of(parent):
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):  # it has ended meanwhile
            if f"\nPPid:\t{parent}\n" in status.read_text():
                yield int(status.parent.name)


def test_a_sweep_ends_whole_although_a_rank_is_killed(store):
    words = [ROOT / "scripts" / "tune.py", "--dtype=bf16", "--candidates=3", *(f"--shape=64x{n}x320" for n in WIDTHS)]
    with subprocess.Popen([sys.executable, "-c", LAUNCHER, "1", *words]) as job:
        while not stored(store) and job.poll() is None:
            time.sleep(0.05)
        os.kill(max(children_of(job.pid)), signal.SIGKILL)
        assert len(stored(store)) < len(WIDTHS)
    assert job.returncode == 0 and sorted(entry["problem"]["n"] for entry in stored(store)) == WIDTHS

"""A real sweep under torchrun, by two ranks that share the GPU."""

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


def test_a_sweep_ends_whole_although_a_rank_is_killed(store):
    words = [ROOT / "scripts" / "tune.py", "--dtype=bf16", "--candidates=3", *(f"--shape=64x{n}x320" for n in WIDTHS)]
    with subprocess.Popen([sys.executable, "-c", LAUNCHER, "1", *words]) as job:
        while not stored(store) and job.poll() is None:
            time.sleep(0.05)
        *_, rank = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        os.kill(int(rank), signal.SIGKILL)
        assert len(stored(store)) < len(WIDTHS)
    assert job.returncode == 0 and sorted(entry["problem"]["n"] for entry in stored(store)) == WIDTHS

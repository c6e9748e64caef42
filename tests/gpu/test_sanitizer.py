"""Every row of the tables under NVIDIA's compute-sanitizer."""

import os
import shutil
import subprocess
import sys

import pytest

SHARES = 4


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_it_finds_nothing(tool, share):
    program = [sys.executable, "-m", "tests.gpu.launching", tool, str(share), str(SHARES)]
    run = subprocess.run(
        ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--show-backtrace", "device", *program],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # or a stray access would land in torch's pool
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert run.returncode == 0 and "launched them all" in run.stdout, run.stdout

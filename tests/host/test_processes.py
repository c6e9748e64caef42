"""Starting a program while another thread forks."""

import re
import subprocess
import sys

import pytest

from opengemm import processes
from tests.conftest import ROOT

# The fork comes at the worst moment: the program has started, and its pipes' far ends are still open here.
FORK_DURING_A_START = """
import os, subprocess, threading, time
from opengemm import processes
started, execute = threading.Event(), subprocess.Popen._execute_child
def slowly(*arguments):
    started.set()
    time.sleep(0.3)
    execute(*arguments)
subprocess.Popen._execute_child = slowly
thread = threading.Thread(target=processes.run, args=[["true"]], daemon=True)
thread.start()
started.wait()
reading, writing = os.pipe()
if (child := os.fork()) == 0:
    os.read(reading, 1)
    os._exit(processes.run(["sh", "-c", "exit 7"]).returncode)
thread.join(20)
print(thread.is_alive())
os.write(writing, b"x")
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_forked_child_keeps_no_thread_waiting_and_can_start_programs():
    assert subprocess.check_output([sys.executable, "-c", FORK_DURING_A_START], text=True).split() == ["False", "7"]


def test_a_program_that_runs_too_long_is_ended():
    with pytest.raises(subprocess.TimeoutExpired):
        processes.run(["sleep", "1000"], timeout=0.05)


def test_the_package_starts_no_program_in_another_way():
    for path in (ROOT / "opengemm").rglob("*.py"):
        text = path.read_text()
        assert not re.search(r"subprocess\.(run|call|check_\w+)\(", text), path
        assert "subprocess.Popen(" not in text or "forks_held_back()" in text, path

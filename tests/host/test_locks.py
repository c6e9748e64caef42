"""Writers of one file take turns, whatever they call it, and nobody waits for ever."""

import errno
import fcntl
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from opengemm.files import locks, writing


@pytest.fixture
def without_flock(monkeypatch):
    def missing(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", missing)


def count_through(names):
    def add_one(path):
        with locks.guarded(path):
            count = int(path.read_text())
            time.sleep(0.002)
            writing.write_guarded(path, str(count + 1).encode())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, names * 10))
    return [int(name.read_text()) for name in names]


@pytest.mark.parametrize("kind", ["symbolic", "hard", "folder"])
def test_every_name_of_a_file_has_the_same_lock(tmp_path, kind):
    real, other = tmp_path / "real" / "count", tmp_path / "other"
    real.parent.mkdir()
    real.write_text("000")
    if kind == "hard":
        other.hardlink_to(real)
    else:
        other.symlink_to(real.parent if kind == "folder" else real)
    assert count_through([real, other / real.name if kind == "folder" else other]) == [20, 20]


def test_without_flock_writers_still_take_turns_and_outlast_a_dead_one(tmp_path, without_flock, monkeypatch):
    (tmp_path / "count").write_text("0")
    assert count_through([tmp_path / "count"] * 2) == [20, 20]
    monkeypatch.setattr(locks, "_DEAD_AFTER_SECONDS", 0.1)
    (tmp_path / ".count.held").mkdir()
    with locks.locked(tmp_path / ".count.lock"), locks.guarded(tmp_path / "count"):
        pass
    assert not (tmp_path / ".count.held").exists()


def test_a_holder_that_never_lets_go_costs_a_wait_and_no_data(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_LONGEST_WAIT_SECONDS", 0.1)
    store, refusal = tmp_path / "store", pytest.raises(TimeoutError, match=r"has held .*\.store\.lock")
    with locks.guarded(store), locks.locked(tmp_path / ".store.lock"), refusal, locks.guarded(store):
        pytest.fail("there were two writers")


def test_a_forked_child_does_not_keep_its_dead_parents_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_LONGEST_WAIT_SECONDS", 30)
    program = """
import os, pathlib, sys
from opengemm.files.locks import guarded
with guarded(pathlib.Path(sys.argv[1])):
    if os.fork() == 0:
        sys.stdin.read()
    os._exit(0)
"""
    command = [sys.executable, "-c", program, tmp_path / "store"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as parent:
        assert parent.wait() == 0
        with locks.guarded(tmp_path / "store"):
            pass


def test_a_partial_file_is_not_cleared_while_it_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: writing.clear_partial_files(tmp_path))
    writing.write_atomically(tmp_path / "file", b"whole")
    assert (tmp_path / "file").read_bytes() == b"whole"

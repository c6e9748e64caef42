"""Full disks, killed writers, read-only homes and files that are not what they should be."""

import contextlib
import dataclasses
import errno
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opengemm as og
from opengemm.build import cache
from opengemm.build.toolchain import Toolchain
from opengemm.codegen.source import Source
from opengemm.files import reading
from opengemm.tuning import store as store_module
from tests.commands import ask
from tests.host.test_store import FIRST, PROBLEM, SECOND, lookup, save

WRITERS = """
import dataclasses, os, signal
from concurrent.futures import ThreadPoolExecutor
from tests.host.test_store import PROBLEM, save
def write(first):
    problems = [dataclasses.replace(PROBLEM, n=8 * n) for n in range(first, first + 20)]
    list(ThreadPoolExecutor(4).map(lambda problem: save(problem=problem), problems))
def killed(_):
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)  # with the lock held, and the new file written
    write(500)
for work, first in [(killed, 0), (write, 1), (write, 21), (killed, 0), (write, 41), (write, 61)]:
    if os.fork() == 0:
        work(first)
        os._exit(0)
print(sorted(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(6)))
"""


def test_four_processes_of_four_threads_share_a_store_with_two_that_are_killed():
    save(SECOND, problem=dataclasses.replace(PROBLEM, n=8000))
    assert subprocess.check_output([sys.executable, "-c", WRITERS], text=True, timeout=300) == "[-9, -9, 0, 0, 0, 0]\n"
    assert [lookup(problem=dataclasses.replace(PROBLEM, n=8 * n)) for n in (*range(1, 81), 1000)] == [FIRST] * 80 + [
        SECOND
    ]


@contextlib.contextmanager
def room_for(size):
    """Writes beyond this size are cut short and then fail, as on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_is_named_and_spoils_no_store_or_pair(store):
    save()
    og.emit_kernel(atype="bf16", m=8, n=8, k=8, file=store.parent / "k")
    before = {path: path.read_bytes() for path in store.parent.iterdir()}
    with pytest.raises(OSError, match=r"tuned_configs\.json"), room_for(100):
        save(SECOND)
    with pytest.raises(OSError, match=r"k\.cu"), room_for(100):
        og.emit_kernel(atype="f16", m=8, n=8, k=8, file=store.parent / "k")
    assert {path: path.read_bytes() for path in store.parent.iterdir()} == before


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(cache, "find_toolchain", lambda _: Toolchain(Path("nvcc"), (13, 0), ""))


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_full_or_read_only_home_costs_one_warning(number, no_compiler, tmp_path, monkeypatch):
    """Root may write anywhere, so the refusal is staged."""
    for name in ("OPENGEMM_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    replace = os.replace

    def refusing(source, target):
        if Path(target).is_relative_to(tmp_path):
            raise OSError(number, os.strerror(number))
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)
    with pytest.warns(og.OpenGemmWarning, match=os.strerror(number)) as caught:
        for text in ("a", "b"):
            assert cache.cached(Source(text, "sm_90a"), ".so", lambda source, _: source.cu.encode()).read_text() == text
    assert len(caught) == 1 and not [*tmp_path.rglob("*.so"), *tmp_path.rglob("*.partial")]


def test_a_stale_handle_on_a_network_disk_costs_only_a_build(no_compiler, tmp_path, monkeypatch):
    def stale(_):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setenv("OPENGEMM_CACHE", str(tmp_path))
    cache.cached(Source("", "sm_90a"), ".so", lambda *_: b"theirs")
    monkeypatch.setattr(Path, "read_bytes", stale)
    assert cache.cached(Source("", "sm_90a"), ".so", lambda *_: b"ours").read_text() == "ours"


@pytest.mark.parametrize("command", ["emit --suite", "warm --arch sm_90a", "check", "merge", "plot {} out.png"])
@pytest.mark.parametrize("suffix", [".json", ".cu"])
def test_a_huge_file_is_refused_without_being_read_whole(command, suffix, tmp_path, capfd):
    with open(huge := tmp_path / f"checkpoint{suffix}", "wb") as file:
        file.truncate(2**40)
    error = ask(capfd, command.format(huge) if "{}" in command else f"{command} {huge}")["error"]
    assert error["kind"] == "bad_input" and "beyond the 64 MiB" in error["message"]


def test_a_store_is_never_written_beyond_what_can_be_read(store, monkeypatch):
    save()
    monkeypatch.setattr(reading, "LARGEST_FILE", store.stat().st_size + 10)
    with pytest.raises(ValueError, match="beyond the"):
        save(problem=dataclasses.replace(PROBLEM, n=8))
    assert lookup() == FIRST


def test_a_store_is_parsed_once_however_many_problems_are_looked_up(monkeypatch):
    save()
    lookup(problem=dataclasses.replace(PROBLEM, n=8))  # a miss, so the shipped store is read too
    monkeypatch.delattr(store_module, "_read")
    found = [lookup(problem=dataclasses.replace(PROBLEM, n=n)) for n in range(8, 800, 8)]
    assert found.count(FIRST) == 1 and found.count(None) == len(found) - 1


@pytest.mark.parametrize(
    "old, new",
    [
        ("arch=sm_90a", "arch=sm_90a;touch"),
        ("arch=sm_90a", "arch=sm_90a -Xcompiler=-evil"),
        ("dtype=bf16", "dtype=${7*7}"),
        ("dtype=bf16", "dtype=evil"),
        ("out=f32", "out=evil"),
        ("out=f32", "out=f32 activation=evil"),
        ("entry=mm", "entry=$(mm)"),
        ("op=gemm", "op=os.system"),
        (" n=8", " n=-8"),
        (" n=8", " n=99999999999"),
        ("a_row_stride=8", "a_row_stride=1e999"),
    ],
)
def test_a_head_is_validated_before_anything_is_built(old, new, tmp_path, monkeypatch):
    source, _ = og.emit_kernel(atype="bf16", m=8, n=8, k=8, arch="sm_90a", file=False)
    assert old in source
    (tmp_path / "k.cu").write_text(source.replace(old, new))
    monkeypatch.delattr(cache, "find_toolchain")
    x = torch.ones(8, 8).bfloat16()
    with pytest.raises(ValueError, match=r"the head of .* is damaged"), og.simulator("sm_90a"):
        og.run_kernel(tmp_path / "k.cu", x, x)

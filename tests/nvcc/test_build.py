"""The build cache and the search for a compiler, under races, kills and broken machines."""

import ctypes
import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from opengemm.build import cache, toolchain
from opengemm.build.cache import build_library, parallel_builds
from opengemm.build.compiler import BuildError
from opengemm.build.toolchain import ToolchainError, find_toolchain
from opengemm.codegen.source import Source

BUILDER = """
import ctypes, sys
from concurrent.futures import ThreadPoolExecutor
from opengemm.build.cache import build_library
from tests.nvcc.test_build import answering
def answer(value):
    return ctypes.CDLL(str(build_library(answering(value)))).answer()
print(*ThreadPoolExecutor(4).map(answer, sys.argv[1:]))
"""


def answering(value):
    return Source(f'extern "C" __attribute__((visibility("default"))) int answer() {{ return {value}; }}\n', "sm_90a")


def answer_of(source):
    return ctypes.CDLL(str(build_library(source))).answer()


def start_builder(*values):
    command = [sys.executable, "-c", BUILDER, *map(str, values)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture(autouse=True)
def compiles(tmp_path, monkeypatch):
    """An empty cache, and an nvcc that counts its builds. Calling the fixture gives the count."""
    log, real = tmp_path / "log", find_toolchain("sm_90a").nvcc
    log.touch()
    body = f'case "$*" in *-shared*) echo >> "{log}";; esac\nexec "{real}" "$@"'
    monkeypatch.setenv("OPENGEMM_NVCC", script(tmp_path / "nvcc", body))
    monkeypatch.setenv("OPENGEMM_CACHE", str(tmp_path / "cache"))
    return lambda: len(log.read_text())


@pytest.mark.exhaustive
def test_four_processes_of_four_threads_compile_each_source_once(compiles):
    builders = [start_builder(1, 2, 1, 2) for _ in range(4)]
    assert [builder.communicate()[0] for builder in builders] == ["1 2 1 2\n"] * 4
    assert compiles() == 2


@pytest.mark.exhaustive
def test_a_killed_build_does_not_block_the_next(compiles):
    builder = start_builder(3)
    while compiles() == 0 and builder.poll() is None:
        time.sleep(0.01)
    os.killpg(builder.pid, signal.SIGKILL)
    assert builder.wait() == -signal.SIGKILL
    assert start_builder(3).communicate(timeout=300)[0] == "3\n"


def test_the_key_is_content_and_compiler_not_path_or_time(compiles, tmp_path, monkeypatch):
    (tmp_path / "k.cu").write_text('#include "value.cuh"\n' + answering("VALUE").cu)
    for value in (4, 5):
        (tmp_path / "value.cuh").write_text(f"#ifndef VALUE\n#define VALUE {value}\n#endif\n")
        os.utime(tmp_path / "value.cuh", (0, 0))
        source = Source.from_file(tmp_path / "k.cu", "sm_90a")
        assert answer_of(source) == value

    monkeypatch.setenv("OPENGEMM_CACHE", str(shutil.copytree(tmp_path / "cache", tmp_path / "copy")))
    before = sorted((path, path.stat().st_mtime_ns) for path in (tmp_path / "copy").rglob("*"))
    assert answer_of(source) == 5
    with monkeypatch.context() as without_compiler:
        without_compiler.setenv("OPENGEMM_NVCC", "/nowhere/nvcc")
        assert answer_of(source) == 5
    assert sorted((path, path.stat().st_mtime_ns) for path in (tmp_path / "copy").rglob("*")) == before
    assert compiles() == 2

    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-DVALUE=6")
    assert answer_of(source) == 6


def test_a_truncated_library_is_built_again_even_without_locks(compiles, monkeypatch):
    def no_locks(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    os.truncate(build_library(answering(7)), 2000)
    assert (answer_of(answering(7)), compiles()) == (7, 2)


def test_an_unwritable_cache_costs_one_warning(compiles, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENGEMM_CACHE", str(tmp_path / "log" / "below a file"))
    with pytest.warns(UserWarning, match="OPENGEMM_CACHE") as caught:
        assert answer_of(answering(8)) == answer_of(answering(8)) == 8
    assert (len(caught), compiles()) == (1, 1)


def test_an_error_in_the_source_is_the_sources():
    with pytest.raises(BuildError, match=r"kernel\.cu\(1\).*nonsense"):
        build_library(answering("nonsense"))


def test_a_toolkit_that_compiles_nothing_is_named_with_the_cure(tmp_path, monkeypatch):
    real = find_toolchain("sm_90a").nvcc
    body = f'case "$*" in *.cu*) echo "ptxas fatal: Unsupported .version 9.5"; exit 1;; esac\nexec "{real}" "$@"'
    monkeypatch.setenv("OPENGEMM_NVCC", script(tmp_path / "mismatched", body))
    with pytest.raises(ToolchainError, match=r"(?s)even an empty kernel.*Unsupported .version.*cuda-toolkit\[nvcc"):
        build_library(answering(9))


def test_an_old_compiler_is_refused_early(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "OPENGEMM_NVCC", script(tmp_path / "old", "echo 'Cuda compilation tools, release 12.2, V12.2.1'")
    )
    with pytest.raises(ToolchainError, match=r"old is CUDA 12\.2, and sm_100a needs 12\.8"):
        find_toolchain("sm_100a")


def test_no_compiler_lists_the_places_searched(monkeypatch):
    monkeypatch.delenv("OPENGEMM_NVCC")
    monkeypatch.setattr(toolchain, "_identify", lambda _: None)
    with pytest.raises(ToolchainError, match=r"\$CUDA_HOME.*\$PATH.*wheels.*/usr/local/cuda.*pip install"):
        build_library(answering(10))


def test_parallel_builds_are_bounded_by_memory(monkeypatch):
    monkeypatch.delenv("MAX_JOBS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    monkeypatch.setattr(cache.Path, "read_text", lambda _: str(6 * 2**30))
    assert parallel_builds() == 6


def test_builders_that_race_without_locks_each_get_a_whole_library(compiles, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer_of, [answering(11)] * 3)) == [11] * 3
    assert compiles() == 3 and answer_of(answering(11)) == 11 and compiles() == 3


def test_a_compiler_that_was_killed_is_not_held_against_the_source(tmp_path, monkeypatch):
    real, spared = os.environ["OPENGEMM_NVCC"], tmp_path / "spared"
    body = f'case "$*" in *-shared*) [ -e "{spared}" ] || kill -9 $$;; esac\nexec "{real}" "$@"'
    monkeypatch.setenv("OPENGEMM_NVCC", script(tmp_path / "mortal", body))
    with pytest.raises(ToolchainError, match="ended with -9"):
        build_library(answering(12))
    spared.touch()
    assert answer_of(answering(12)) == 12


@pytest.mark.exhaustive
def test_a_child_that_is_forked_during_a_build_gets_the_library(compiles):
    program = """
import os, pathlib, sys, threading, time
from tests.nvcc.test_build import answer_of, answering
threading.Thread(target=answer_of, args=[answering(14)]).start()
while not pathlib.Path(sys.argv[1]).read_text():
    time.sleep(0.01)
if (child := os.fork()) == 0:
    os._exit(answer_of(answering(14)))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    log = Path(os.environ["OPENGEMM_NVCC"]).with_name("log")
    assert subprocess.check_output([sys.executable, "-c", program, log], text=True, timeout=200) == "14\n"
    assert compiles() == 1


@pytest.fixture
def cuda_torch(tmp_path, monkeypatch):
    """Lets cpp_extension build, also under a CPU-only torch. Gives the calls of `load`."""
    from torch.utils import cpp_extension

    monkeypatch.delenv("OPENGEMM_NVCC")
    found = find_toolchain("sm_90a")
    if not found.runtime.with_name("libcudart.so").exists():
        pytest.skip("cpp_extension cannot link with NVIDIA's wheels")
    for name in ("c10_cuda", "torch_cuda"):
        subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", tmp_path / f"lib{name}.so"], check=True)
    monkeypatch.setenv("LIBRARY_PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("OPENGEMM_NVCC", str(found.root / "bin" / "nvcc"))
    for name in ("CC", "CXX", "PYTORCH_NVCC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.version, "cuda", "{}.{}".format(*found.release))
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(found.root))
    monkeypatch.setattr(cpp_extension, "load", load := mock.Mock(wraps=cpp_extension.load))
    return load.call_args_list


def test_torch_builds_unless_it_would_run_other_compilers_than_the_keys(cuda_torch, monkeypatch):
    assert (answer_of(answering(13)), len(cuda_torch)) == (13, 1)
    with pytest.raises(BuildError, match=r"kernel\.cu\(1\).*nonsense"):
        build_library(answering("nonsense"))
    for value, (name, setting) in enumerate({"CC": "gcc -pthread", "CXX": "false", "PYTORCH_NVCC": "false"}.items()):
        with monkeypatch.context() as patch:
            patch.setenv(name, setting)
            assert (answer_of(answering(value)), len(cuda_torch)) == (value, 2)

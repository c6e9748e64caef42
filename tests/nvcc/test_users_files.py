"""Building a user's file: its paths stay text, its headers are in the key, and an interrupted build leaves nothing."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import numpy as np
import pytest
import torch

import opengemm as og
from opengemm import sim
from opengemm.build.compiler import BuildError
from opengemm.build.loader import load_library
from opengemm.build.toolchain import ToolchainError, find_toolchain
from opengemm.codegen.source import Source
from tests.commands import ask
from tests.nvcc.test_build import answering, script


def answer_of(path):
    return load_library(Source.from_file(path, "sm_90a")).answer()


def test_no_path_reaches_a_shell_and_messages_name_the_users_file(tmp_path, monkeypatch):
    monkeypatch.setenv("WITNESS", str(tmp_path / "witness"))
    odd = "é $(touch $WITNESS)`touch $WITNESS`$LIB,\"'"
    (folder := tmp_path / odd).mkdir()
    (folder / "include").mkdir()
    (folder / "include" / "store.h").write_text("__device__ void store(int* p) { p[9] = 1; }\n")
    for name in ("OPENGEMM_CACHE", "TMPDIR"):
        monkeypatch.setenv(name, str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.chdir(folder)
    path = folder / f"{odd[:-2]}.cu"
    path.write_text(answering(1).cu)
    assert answer_of(path) == 1
    path.write_text("\nnonsense\n")
    with pytest.raises(BuildError) as refusal:
        answer_of(path)
    assert f"\n{path.name}(2): error" in str(refusal.value)
    path.write_text(
        "#include <store.h>\n__global__ void kernel(int* p) { store(p); }\n"
        'extern "C" void run(int* p) { kernel<<<1, 1>>>(p); }\n'
    )
    with pytest.raises(sim.SimulationError) as fault:
        sim.load(path, "sm_90a", include=[folder / "include"]).run(np.zeros(1, np.int32))
    assert f"at store.h:1 (from {path.name}:2)" in str(fault.value)
    assert not (tmp_path / "witness").exists()


def test_every_header_that_is_read_is_in_the_key(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENGEMM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CPATH", str(tmp_path / "on the path"))
    names = {"A": "absolute.h", "B": "on the path/found.h", "C": "moved/above.h", "D": "moved/pair/by macro.h"}
    for macro, name in names.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"#define {macro} 0\n")
    path = tmp_path / "moved" / "pair" / "k.cpp"  # as C++, which compiles sooner
    path.with_name("all.h").write_text(
        f'#include "{tmp_path}/absolute.h"\n#include <found.h>\n#include "../above.h"\n'
        '#define NAME "by macro.h"\n#include NAME\n'
    )
    path.write_text('#include "all.h"\n' + answering("A + B + C + D").cu)
    assert answer_of(path) == 0
    for count, (macro, name) in enumerate(names.items(), 1):
        (tmp_path / name).write_text(f"#define {macro} 1\n")
        assert answer_of(path) == count

    monkeypatch.setenv("OPENGEMM_CACHE", str(shutil.copytree(tmp_path / "cache", tmp_path / "copy")))
    monkeypatch.setenv("OPENGEMM_NVCC", "/nowhere/nvcc")
    assert answer_of((tmp_path / "moved").rename(tmp_path / "elsewhere") / "pair" / path.name) == 4


def test_a_header_above_the_file_is_never_taken_from_the_temporary_folder(tmp_path, monkeypatch):
    temporary, path = tmp_path / "temporary", tmp_path / "project" / "kernels" / "k.cpp"
    for folder, value in ((temporary, 1), (path.parents[1], 2)):
        (folder / "kernels").mkdir(parents=True)
        (folder / "common.h").write_text(f"#define VALUE {value}\n")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setenv("OPENGEMM_CACHE", str(tmp_path / "cache"))
    path.write_text('#include "../common.h"\n' + answering("VALUE").cu)
    assert answer_of(path) == 2


def test_one_process_sees_a_header_change_between_two_runs(tmp_path):
    x = torch.ones(8, 8).bfloat16()
    source, _ = og.emit_kernel(x, x, arch="sm_80", file=tmp_path / "k")
    (tmp_path / "k.cu").write_text(f'{source}#include "{tmp_path}/mine.h"\n')
    (tmp_path / "mine.h").touch()
    with og.simulator("sm_80"):
        assert og.run_kernel(tmp_path / "k.cu", x, x).unique().tolist() == [8]
        (tmp_path / "mine.h").write_text("#error changed\n")
        with pytest.raises(BuildError, match="changed"):
            og.run_kernel(tmp_path / "k.cu", x, x)


@pytest.mark.parametrize(
    "failure",
    [
        "kill -9 $$",
        "echo \"nvcc error   : 'cicc' died due to signal 9 (Kill signal)\"; exit 9",
        "echo 'cc1plus: fatal error: error writing to k.s: No space left on device'; exit 1",
        "echo 'g++: No such file or directory'; exit 1",
    ],
)
def test_a_toolchains_failure_is_not_the_files(tmp_path, monkeypatch, capfd, failure):
    body = f'case "$*" in *opengemm_source*) {failure};; esac\nexec "{find_toolchain().nvcc}" "$@"'
    monkeypatch.setenv("OPENGEMM_NVCC", script(tmp_path / "nvcc", body))
    monkeypatch.setenv("OPENGEMM_CACHE", str(tmp_path / "cache"))
    ask(capfd, "emit --shape 8 8 8 --arch sm_80 --file", tmp_path / "k")
    answer = ask(capfd, "build", tmp_path / "k.cu")
    assert (answer["exit_code"], answer["error"]["kind"]) == (2, "toolchain")
    with pytest.raises(ToolchainError):
        sim.load(tmp_path / "k.cu", "sm_80")


@pytest.mark.exhaustive
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
def test_an_interrupted_build_leaves_no_file_and_no_compiler(tmp_path, ending):
    """The compiler waits for ever on a header that is a pipe."""
    (temporary := tmp_path / "temporary").mkdir()
    os.mkfifo(pipe := tmp_path / "pipe.h")
    (tmp_path / "k.cu").write_text('#include "pipe.h"\n')
    program = """
import signal, sys, opengemm.sim
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits it as ignored
opengemm.sim.load(*sys.argv[1:])
"""
    environment = {**os.environ, "TMPDIR": str(temporary), "OPENGEMM_CACHE": str(tmp_path / "cache")}
    builder = subprocess.Popen([sys.executable, "-c", program, tmp_path / "k.cu", "sm_90a"], env=environment)
    with open(pipe, "wb", buffering=0) as writer:
        assert list(temporary.glob("opengemm-*"))
        builder.send_signal(ending)
        builder.wait()
        deadline = time.monotonic() + 60
        while (left := [*temporary.glob("opengemm-*"), *temporary.glob("tmpxft*")]) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert left == []
        with pytest.raises(BrokenPipeError):
            writer.write(b"\n")

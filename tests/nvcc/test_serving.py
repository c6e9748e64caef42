"""Warming a cache, moving it, and serving from it. Libraries load without a GPU; only launching needs one."""

import json
import os
import shutil
import subprocess
import sys
import warnings

import pytest
import torch

import opengemm as og
from opengemm.build import loader
from opengemm.build.cache import FrozenError
from opengemm.build.toolchain import ToolchainError
from opengemm.ops.gemm.op import GEMM
from opengemm.runtime.plan import build_plan
from opengemm.spec.gpu import Gpu
from opengemm.tuning import selection, store
from tests.commands import ask

N, K, MOST_ROWS = 64, 64, 1536
H100 = Gpu("H100", "sm_90a", 132)


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warmed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENGEMM_CACHE", str(folder))
        patch.setenv("OPENGEMM_CONFIGS", str(folder))
        kernels = og.warm([(N, K)], arch="sm_90a", out_dtype="bf16", max_m=MOST_ROWS)
    assert len(kernels) == 11 and {kernel.library for kernel in kernels} == set(folder.glob("*/*.so"))
    return folder


@pytest.fixture
def server(warmed, tmp_path, monkeypatch):
    """A copy of the cache, on a machine with no compiler. Nothing in it may change."""
    copy = shutil.copytree(warmed, tmp_path / "copy")
    for path in (copy, *copy.rglob("*")):
        path.chmod(0o555)
    monkeypatch.setenv("OPENGEMM_CACHE", str(copy))
    monkeypatch.setenv("OPENGEMM_NVCC", "/nowhere/nvcc")
    monkeypatch.delenv("OPENGEMM_AUTOTUNE")
    before = sorted((path, path.stat().st_mtime_ns) for path in copy.rglob("*"))
    yield copy
    assert sorted((path, path.stat().st_mtime_ns) for path in copy.rglob("*")) == before


def call_of(m, n=N):
    return GEMM.call_for("sm_90a", "bf16", (m, n, K), out_dtype="bf16")


def serve(monkeypatch, call, gpu=H100):
    """What a first call does, up to the launch."""
    monkeypatch.setattr(selection, "gpu_of", lambda _: gpu)
    return build_plan(GEMM, call, selection.tuned_config(GEMM, call.problem, torch.device("cuda", 0)))


@pytest.mark.parametrize("frozen", ["0", "1"])
@pytest.mark.parametrize("gpu", [H100, Gpu("a slice of an H100", "sm_90a", 16)], ids=["whole", "slice"])
def test_a_copy_serves_every_m_with_no_compiler_whatever_the_sm_count(server, monkeypatch, frozen, gpu):
    monkeypatch.setenv("OPENGEMM_FROZEN", frozen)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for m in (1, 9, 64, 65, 500, 1025, MOST_ROWS):
            assert serve(monkeypatch, call_of(m), gpu).library._name.startswith(str(server))


def test_frozen_names_the_missing_kernel_although_there_is_a_compiler(server, monkeypatch, capfd, tmp_path):
    monkeypatch.delenv("OPENGEMM_NVCC")
    monkeypatch.setenv("OPENGEMM_FROZEN", "1")
    with pytest.raises(FrozenError, match=r"no kernel for gemm bf16 5x72x64 -> bf16 with block_m=.*opengemm warm"):
        serve(monkeypatch, call_of(5, 72))
    with og.simulator("sm_90a"), pytest.raises(FrozenError, match="no kernel for relu f32 8"):
        og.relu(torch.ones(8))

    (tmp_path / "shapes").write_text(f"{N} {K}")
    verify = f"warm {tmp_path / 'shapes'} --arch sm_90a --out-dtype bf16 --max-m"
    assert ask(capfd, verify, MOST_ROWS)["libraries"] == len(list(server.glob("*/*.so")))
    error = ask(capfd, verify, 3072)["error"]
    assert error["kind"] == "frozen" and "gemm bf16 3072x64x64 -> bf16" in error["message"]
    assert ask(capfd, f"emit --shape 8 8 8 --ptx --file {tmp_path}")["error"]["kind"] == "frozen"


def test_a_stored_config_that_was_not_built_gives_way_to_one_that_was(server, monkeypatch):
    call = call_of(8)
    store.store_config(GEMM, call.problem, H100, GEMM.kernel_for(call.problem).candidates(call.problem, H100)[-1], 1)
    with pytest.warns(UserWarning, match="the build cache lacks gemm bf16 8x64x64"):
        assert serve(monkeypatch, call).library._name.startswith(str(server))


def test_prebuild_builds_the_shipped_configs(tmp_path, monkeypatch):
    first = json.loads(store.SHIPPED.read_text())["entries"][0]
    monkeypatch.setattr(store, "SHIPPED", tmp_path / "shipped.json")
    store.SHIPPED.write_text(json.dumps({"version": 1, "entries": [first]}))
    assert og.prebuild("sm_80") == []
    (kernel,) = og.prebuild("sm_90a")
    monkeypatch.setenv("OPENGEMM_FROZEN", "1")
    call = GEMM.call_for("sm_90a", "bf16", [first["problem"][size] for size in "mnk"])
    assert serve(monkeypatch, call).library._name == str(kernel.library)


def test_warming_a_cache_that_cannot_be_written_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPENGEMM_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr("opengemm.build.cache.compile_library", lambda *_: b"a library")
    with pytest.raises(OSError, match="cannot use the build cache"), pytest.warns(UserWarning):
        og.warm([(8, 8)], arch="sm_80", out_dtype="f16", max_m=1)


def test_a_runtime_that_the_machine_lacks_is_taken_from_a_wheel_or_named(tmp_path, monkeypatch):
    runtime = tmp_path / "nvidia" / "cu99" / "lib" / "libcudart.so.99"
    runtime.parent.mkdir(parents=True)
    for text, flags in (
        ("int inner(void) { return 7; }", ["-o", runtime, f"-Wl,-soname,{runtime.name}"]),
        ("int inner(void); int outer(void) { return inner(); }", ["-o", tmp_path / "kernel.so", "-xnone", runtime]),
    ):
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", *flags], input=text, text=True, check=True)
    with pytest.raises(ToolchainError, match=r"no libcudart\.so\.99.*pip install"):
        loader.open_library(tmp_path / "kernel.so")
    monkeypatch.syspath_prepend(tmp_path)
    assert loader.open_library(tmp_path / "kernel.so").outer() == 7


@pytest.mark.gpu
def test_a_warmed_product_and_an_operator_that_ran_once_serve_frozen(warmed, tmp_path):
    program = f"""
import sys, torch, opengemm as og
x, weight = (torch.randint(-2, 3, (rows, {K}), device="cuda").bfloat16() for rows in ({MOST_ROWS}, {N}))
assert torch.equal(og.relu(x), x.relu())
for m in map(int, sys.argv[1:]):
    assert torch.equal(og.linear(x[:m], weight), x[:m] @ weight.T)
"""
    first = {**os.environ, "OPENGEMM_CACHE": str(shutil.copytree(warmed, tmp_path / "a")), "OPENGEMM_AUTOTUNE": "1"}
    subprocess.run([sys.executable, "-c", program], env=first, check=True)
    moved = {"OPENGEMM_CACHE": str((tmp_path / "a").rename(tmp_path / "b")), "OPENGEMM_NVCC": "/nowhere/nvcc"}
    frozen = {**first, **moved, "OPENGEMM_FROZEN": "1"}
    subprocess.run([sys.executable, "-c", program, "1", "100", str(MOST_ROWS)], env=frozen, check=True)

"""Which compiler is chosen or advised, and which cached files serve which machine. No real compiler runs."""

import platform

import pytest
import torch

import opengemm as og
from opengemm.build import cache, loader, toolchain
from opengemm.build.toolchain import ToolchainError, find_toolchain, install_advice
from opengemm.codegen.source import Source

SOURCE = Source("", "sm_90a")


def program(path, banner):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{banner}'\n")
    path.chmod(0o755)
    return path


def nvcc(folder, release):
    return program(folder / release / "nvcc", f"Cuda compilation tools, release {release}, V{release}.1")


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENGEMM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OPENGEMM_NVCC", str(nvcc(tmp_path, "13.0")))

    def become(driver=None, torch_cuda=None, cpu="x86_64", libc="2.35"):
        for module in (toolchain, loader):
            monkeypatch.setattr(module, "driver_release", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(platform, "machine", lambda: cpu)
        monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", libc))

    become()
    return become


def fetched(product):
    return cache.cached(SOURCE, ".so", lambda *_: product).read_bytes()


@pytest.mark.parametrize(
    "arch, too_old, oldest",
    [("sm_100a", "12.6", "12.8"), ("sm_103a", "12.8", "12.9"), ("sm_88", "12.9", "13.0"), ("sm_110", "12.9", "13.0")],
)
def test_the_oldest_release_for_an_architecture(tmp_path, monkeypatch, arch, too_old, oldest):
    monkeypatch.setenv("OPENGEMM_NVCC", str(nvcc(tmp_path, oldest)))
    assert find_toolchain(arch).nvcc.parent.name == oldest
    monkeypatch.setenv("OPENGEMM_NVCC", str(nvcc(tmp_path, too_old)))
    with pytest.raises(ToolchainError, match=f"{arch} needs {oldest}"):
        find_toolchain(arch)


@pytest.mark.parametrize(
    "first, driver, torch_cuda, chosen",
    [
        ("$PATH", None, None, 13),
        ("$PATH", (13, 0), "13.0", 13),
        ("$PATH", (13, 0), "12.8", 12),
        ("$CUDA_HOME", (13, 0), "12.8", 13),
        ("$CUDA_HOME", (12, 4), "12.8", 12),
    ],
)
def test_the_compiler_suits_the_driver_and_torch(machine, tmp_path, monkeypatch, first, driver, torch_cuda, chosen):
    machine(driver, torch_cuda)
    places = {first: nvcc(tmp_path, "13.1"), "later": nvcc(tmp_path, "12.8")}
    monkeypatch.setattr(toolchain, "_places", lambda: places)
    assert find_toolchain("sm_100a").release[0] == chosen


@pytest.mark.parametrize(
    "driver, torch_cuda, advice",
    [(None, None, "pip"), ((13, 0), "13.0", "pip"), ((12, 8), None, "conda"), (None, "12.8", "conda")],
)
def test_the_advice_suits_them_too(machine, driver, torch_cuda, advice):
    machine(driver, torch_cuda)
    assert [tool for tool in ("pip", "conda") if f"{tool} install" in install_advice("sm_90a")] == [advice]


def test_a_library_that_the_driver_cannot_run_is_refused_with_the_cure(machine):
    machine((12, 8), "12.8")
    fetched(b"needs libcudart.so.13")
    with pytest.raises(ToolchainError, match=r"built with CUDA 13.*driver for CUDA 12\.8.*conda install"):
        loader.load_library(SOURCE)


def test_a_toolkit_whose_own_path_a_shell_would_act_on_is_not_run(tmp_path, monkeypatch):
    found = program(tmp_path / "$(touch x)" / "nvcc", "release 13.0")
    found.with_name("nvcc.profile").touch()
    monkeypatch.setenv("OPENGEMM_NVCC", str(found))
    with pytest.raises(ToolchainError, match="through a shell"):
        find_toolchain("sm_90a")


@pytest.mark.parametrize("name", ["NVCC_PREPEND_FLAGS", "NVCC_CCBIN", "CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"])
def test_what_the_compiler_reads_from_the_environment_is_in_the_key(monkeypatch, name):
    fetched(b"first")
    monkeypatch.setenv(name, "other")
    assert fetched(b"second") == b"second"


def test_another_host_compiler_builds_again_but_a_newer_system_takes_what_was_built(machine, tmp_path, monkeypatch):
    fetched(b"first")
    monkeypatch.setenv("PATH", str(program(tmp_path / "bin" / "gcc", "gcc 99").parent), prepend=":")
    machine(libc="2.39")
    assert fetched(b"second") == b"first"
    machine()
    assert fetched(b"second") == b"second"


@pytest.mark.parametrize("other", [{"cpu": "aarch64"}, {"libc": "2.4"}], ids=str)
def test_a_library_is_not_given_to_a_machine_that_cannot_load_it(machine, monkeypatch, other):
    fetched(b"needs GLIBC_2.34")
    machine(**other)
    monkeypatch.setenv("OPENGEMM_FROZEN", "1")
    with pytest.raises(og.FrozenError, match=next(iter(other.values()))):
        fetched(b"")
    monkeypatch.delenv("OPENGEMM_FROZEN")
    assert fetched(b"its own") == b"its own"
    assert len(list(cache.cache_folder().glob("*/*.so"))) == 2


def test_an_older_system_with_no_compiler_takes_a_library_that_it_can_load(machine, monkeypatch):
    fetched(b"needs GLIBC_2.2.5")
    machine(libc="2.28")
    monkeypatch.setenv("OPENGEMM_NVCC", "/nowhere/nvcc")
    assert fetched(b"") == b"needs GLIBC_2.2.5"

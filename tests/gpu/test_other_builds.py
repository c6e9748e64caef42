"""An emitted Hopper pair, built as CMake and torch's extensions would build it."""

import ctypes
import subprocess

import pytest
import torch

import opengemm as og
from opengemm.build.toolchain import find_toolchain
from tests.exact import assert_same, integers, product


def built_entry(folder, targets, a, b):
    og.emit_kernel(a, b, file=folder / "k", name="product")
    flags = ["-std=c++20", *targets.split(), "-cudart=shared", "-shared", "-Xcompiler=-fPIC"]
    subprocess.run([find_toolchain("sm_90a").nvcc, *flags, "k.cu", "-o", "k.so"], cwd=folder, check=True)
    entry = ctypes.CDLL(str(folder / "k.so")).product
    return lambda out: entry(*(ctypes.c_void_p(each.data_ptr()) for each in (a, b, out)), None)


@pytest.mark.parametrize(
    "targets",
    [
        "-arch=sm_90a",
        "-gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90a,code=sm_90a -gencode=arch=compute_90,code=sm_90",
    ],
)
def test_it_runs_if_sm_90a_is_among_the_targets(tmp_path, targets):
    a, b = integers(24, 512, device="cuda"), integers(256, 512, device="cuda")
    out = torch.empty(24, 256, device="cuda")
    assert built_entry(tmp_path, targets, a, b)(out) == 0
    assert_same(out, product(a, b))


@pytest.mark.parametrize("targets, m", [("-arch=sm_90", 24), ("-arch=sm_80", 4096), ("-arch=sm_100a", 24)])
def test_it_is_refused_if_not_and_torch_goes_on(tmp_path, targets, m):
    a, b = integers(m, 512, device="cuda"), integers(256, 512, device="cuda")
    out = torch.zeros(m, 256, device="cuda")
    assert built_entry(tmp_path, targets, a, b)(out) != 0
    assert (out + 1).unique().tolist() == [1]  # torch asks for CUDA's last error after each of its launches

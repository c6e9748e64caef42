"""Every kernel compiles cleanly, and emitted pairs work the way that their heads say."""

import re
import shlex
import shutil
import subprocess

import pytest

import opengemm as og
from opengemm.build.toolchain import find_toolchain
from opengemm.cli import main
from opengemm.codegen.render import jit_source
from opengemm.codegen.source import Source
from opengemm.sim.host.build import build
from tests.blackwell_cases import BLACKWELL_CASES
from tests.cases import HOPPER_CASES, case, name_of
from tests.conftest import ROOT
from tests.declared_cases import DECLARED_CASES, PLAIN, row
from tests.feature_cases import FEATURE_CASES
from tests.sampling import sampled

RARE_ARCHS = ("sm_87", "sm_88", "sm_110", "sm_121")
OTHER_CASES = [case("gemm", "bf16", (4096, 4096, 4096), arch=arch) for arch in RARE_ARCHS]
OTHER_CASES += [row("rms_norm", "f16", "256x40000", arch=arch) for arch in RARE_ARCHS]


def complaints(log):
    """Warnings, spills, local memory, and ptxas's notes that it serialised wgmma or ignored setmaxnreg."""
    assert "bytes spill stores" in log
    complaint = r"warning|Performance Loss|warpgroup\.wait is injected|\b[1-9]\d* bytes (spill|stack)"
    return [line for line in log.splitlines() if re.search(complaint, line)]


@pytest.mark.parametrize(
    "each", sampled(HOPPER_CASES + BLACKWELL_CASES + FEATURE_CASES + DECLARED_CASES + OTHER_CASES, PLAIN), ids=name_of
)
def test_no_warnings_and_no_spills(each):
    """The simulator's build has the same code, and other tests need that anyway."""
    assert complaints(build(jit_source(each.op, each.call(), each.config)).log) == []


def test_a_spill_would_be_noticed():
    each = row("rms_norm", "f32", "256x1001", knobs="row_threads=32")
    source = jit_source(each.op, each.call(), each.config)
    starved = source.cu.replace("__launch_bounds__(kBlockThreads)", "__maxnreg__(24)")
    assert any("spill" in line for line in complaints(build(Source(starved, source.arch)).log))


def test_split_k_keeps_a_wgmma_in_flight_and_a_wait_would_be_noticed():
    each = case("gemm", "bf16", (128, 2112, 7168), "block_m=64 block_n=80 stages=12 split_k=2 multipliers=1")
    source = jit_source(each.op, each.call(), each.config)
    assert complaints(build(source).log) == []
    as_bits = re.sub(r'"f"\((words\[\d\])\)', r'"r"(__float_as_uint(\1))', source.cu)
    assert any("is injected" in line for line in complaints(build(Source(as_bits, source.arch)).log))


@pytest.mark.parametrize("path", sampled(sorted((ROOT / "emitted").glob("*.cu"))), ids=lambda path: path.name)
def test_shipped_pairs_compile_with_all_warnings_on(path):
    arch = re.search(r"arch=(sm_\w+)", path.read_text())[1]
    assert complaints(build(Source.from_file(path, arch), ["-Xcompiler=-Wall,-Wextra"]).log) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "op, shape, arch, config, own_targets",
    [
        ("gemm", "64x64x67", "sm_90a", "", ["90a"]),
        ("gemm", "64x64x64", "sm_100a", "", ["100a"]),
        ("flash_attn", "64x64x2x2x64x1", "sm_90a", "", ["90a"]),
        ("rms_norm", "8x40000", "sm_90a", "row_threads=512 ctas=2", ["90", "90a", "100a"]),
    ],
)
def test_a_pair_builds_among_other_targets_whose_kernels_cannot_be_launched(
    op, shape, arch, config, own_targets, tmp_path
):
    knobs = ["--config", config] if config else []
    assert main(["emit", "--op", op, "--shape", shape, "--arch", arch, "--file", str(tmp_path / "k"), *knobs]) == 0
    targets = ["80", "90", "90a", "100a"]
    flags = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in targets]
    command = [find_toolchain("sm_100a").nvcc, "-std=c++20", *flags, "--keep", "-c", "k.cu"]
    built = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (built.returncode, built.stdout, built.stderr) == (0, "", "")
    for number in targets:
        ptx = (tmp_path / f"k.compute_{number}.ptx").read_text()
        one_thread = len(re.findall(r"\.maxntid 1\b", ptx))
        assert ".entry" in ptx and one_thread == (0 if number in own_targets else ptx.count(".entry"))


def test_plain_nvcc_refuses_halves_of_two_pairs(tmp_path):
    source, _ = og.emit_kernel(atype="bf16", m=8, n=64, k=64, arch="sm_80", file=tmp_path / "k", name="product")
    og.emit_kernel(atype="bf16", m=8, n=64, k=128, arch="sm_80", file=tmp_path / "k", name="product")
    (tmp_path / "k.cu").write_text(source)
    built = subprocess.run([find_toolchain("sm_80").nvcc, "-c", "k.cu"], cwd=tmp_path, capture_output=True, text=True)
    assert built.returncode and "emitted for different kernels" in built.stderr


def test_two_pairs_build_by_their_own_line_and_link_into_a_c_program(tmp_path):
    toolchain = find_toolchain("sm_90a")
    for stem, m, k in (("first", 8, 64), ("second", 16, 67)):
        source, _ = og.emit_kernel(atype="bf16", m=m, n=64, k=k, arch="sm_90a", file=tmp_path / stem)
        _, *flags = shlex.split(source.splitlines()[1].removeprefix("// Build: "))
        command = [toolchain.nvcc, *flags, f"-L{toolchain.runtime.parent}"]  # NVIDIA's wheels need the folder named
        built = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (built.returncode, built.stdout, built.stderr) == (0, "", "")

    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", tmp_path / "libfirst.so"], text=True)
    assert symbols.split() == ["mm_bf16_8_64_64", "mm_bf16_8_64_64_general"]
    shutil.copy(ROOT / "tests" / "nvcc" / "two_pairs.c", tmp_path)
    link = "cc -std=c99 -Wall -Wextra -pedantic -Werror two_pairs.c -L. -lfirst -lsecond -Wl,-rpath,. -o program"
    subprocess.run(link.split(), cwd=tmp_path, check=True)
    assert subprocess.check_output(["./program"], cwd=tmp_path, text=True) == "0 1 20480\n"

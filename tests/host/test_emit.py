import importlib.util
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import opengemm as og
from opengemm.codegen.manifest import read_manifest
from opengemm.ops.gemm.op import GEMM
from opengemm.ops.registry import OPS
from tests.conftest import ROOT
from tests.released import FOLDER

SMALL = {"atype": "bf16", "m": 8, "n": 16, "k": 64, "arch": "sm_90a"}
A, B = torch.zeros(8, 64, dtype=torch.bfloat16), torch.zeros(16, 64, dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty working directory, on a machine without a compiler."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENGEMM_NVCC", "/nowhere/nvcc")
    return tmp_path


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_names_the_pair_and_returns_its_text(folder):
    texts = og.emit_kernel(**SMALL)
    assert files(folder) == ["bf16_bf16_f32_8_16_64.cu", "bf16_bf16_f32_8_16_64.cuh"]
    assert texts == tuple((folder / name).read_text() for name in files(folder))
    assert "int mm_bf16_8_16_64(const void* a, const void* b, void* out, struct CUstream_st* stream);" in texts[1]


def test_tensors_sizes_and_the_general_function_agree(folder):
    by_sizes = og.emit_kernel(**{**SMALL, "m": np.int64(8), "k": 64.0}, file=False)
    assert by_sizes == og.emit_kernel(A.to("meta"), B.to("meta"), arch="H100", file=False)
    assert by_sizes == og.emit("gemm", A, b=B, arch="sm_90", file=False)
    assert files(folder) == []


def test_the_default_architecture():
    local = "sm_90a" if torch.cuda.is_available() else "sm_100a"
    assert f"for {local}." in og.emit_kernel(A, B, file=False)[0].splitlines()[0]


def test_what_file_may_be(folder):
    for file in ("llama3.1_qkv", "llama3.1_out", "out/", "with space/k.cu", folder / "header.cuh"):
        og.emit_kernel(**SMALL, file=file)
    stems = ["header", "llama3.1_out", "llama3.1_qkv", "out/bf16_bf16_f32_8_16_64", "with space/k"]
    assert files(folder) == [stem + suffix for stem in stems for suffix in (".cu", ".cuh")]


@pytest.mark.parametrize("text", ["// my life's work\n", "// opengemm: tile=128 was best\n"])
@pytest.mark.parametrize("foreign", ["mine.cu", "mine.cuh"])
def test_a_foreign_file_is_replaced_only_on_request_and_even_then_kept(folder, foreign, text):
    (folder / foreign).write_text(text)
    (folder / foreign).chmod(0o600)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        og.emit_kernel(**SMALL, file="mine")
    assert files(folder) == [foreign] and (folder / foreign).read_text() == text
    assert og.emit_kernel(**SMALL, file="mine", overwrite=True)[0] == (folder / "mine.cu").read_text()
    copy = folder / f"{foreign}.edited-1"
    assert (copy.read_text(), copy.stat().st_mode & 0o777) == (text, 0o600)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("old, new", [(b"\n", b"\r\n"), (b"namespace", b"/* \xe9 */ namespace"), (b"sum=", b"sum=0")])
def test_no_byte_of_an_edit_is_lost(folder, old, new, overwrite):
    edited = og.emit_kernel(**SMALL, file="k")[0].encode().replace(old, new)
    (folder / "k.cu").write_bytes(edited)
    og.emit_kernel(**SMALL, file="k", overwrite=overwrite)
    assert (folder / "k.cu.edited-1").read_bytes() == edited


def test_an_emit_that_was_killed_is_noticed_and_the_next_clears_up(folder):
    og.emit_kernel(**SMALL, file="k")
    program = f"""
import os, opengemm as og
replace = os.replace
os.replace = lambda old, new: os.kill(os.getpid(), 9) if new.suffix == ".cu" else replace(old, new)
og.emit_kernel(**{SMALL}, alpha=2.0, file="k")
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9 and len(files(folder)) == 3
    with pytest.raises(ValueError, match=r"k\.cu and its header k\.cuh were emitted for different kernels"):
        og.run_kernel("k.cu", A, B)
    og.emit_kernel(**SMALL, file="k")
    assert files(folder) == ["k.cu", "k.cuh"]


def test_halves_belong_together_through_edits_and_not_across_configs(folder):
    stages = [{"block_m": 128, "block_n": 64, "stages": count} for count in (2, 3)]
    other_header = og.emit_kernel(**SMALL, config=stages[0], file="k")[1]
    source, header = og.emit_kernel(**SMALL, config=stages[1], file="k")
    (folder / "k.cu").write_text(source.replace("stages=3", "stages=4, I think"))
    (folder / "k.cuh").write_text(header + "int mine(void);\n")
    assert read_manifest(folder / "k.cu", OPS).entry == "mm_bf16_8_16_64"
    released = (FOLDER / "0.1.0" / "product.cuh").read_text()
    for text in (other_header, released):
        (folder / "k.cuh").write_text(text)
        with pytest.raises(ValueError, match="different kernels"):
            read_manifest(folder / "k.cu", OPS)


def test_a_released_pair_is_tied_too_and_is_known_as_unedited(folder):
    for name in ("product.cu", "product.cuh"):
        shutil.copy(FOLDER / "0.1.0" / name, folder)
    assert read_manifest(folder / "product.cu", OPS).op is GEMM
    shutil.copy(FOLDER / "0.1.0" / "norm.cuh", folder / "product.cuh")
    with pytest.raises(ValueError, match="different kernels"):
        read_manifest(folder / "product.cu", OPS)
    og.emit_kernel(**SMALL, file="product")
    assert files(folder) == ["product.cu", "product.cuh"]


TAKEN = """int class xor restrict main printf open y1 half dim3 max threadIdx size_t std NULL errno linux cudaMalloc
cuInit __mine _Mine launch RETURN_IF_FAILED"""


@pytest.mark.parametrize("name", TAKEN.split())
def test_a_name_that_would_not_compile_or_link_is_refused(folder, name):
    with pytest.raises(ValueError, match=f"'{name}' is taken by"):
        og.emit_kernel(**SMALL, name=name)
    assert files(folder) == []


@pytest.mark.parametrize("name", ["gemm", "GEMM", "matmul", "linear", "out", "cuda_gemm", "_mine", "gemm_kernel"])
def test_a_free_name_is_taken(name):
    assert f"int {name}(const void* a" in og.emit_kernel(**SMALL, name=name, file=False)[1]


def test_emitting_again_keeps_a_copy_of_edits_only(folder):
    og.emit_kernel(**SMALL, file="k")
    source, _ = og.emit_kernel(**{**SMALL, "n": 32}, file="k")
    assert files(folder) == ["k.cu", "k.cuh"]
    (folder / "k.cu").write_text(source + "// an idea\n")
    og.emit_kernel(**SMALL, file="k")
    assert (folder / "k.cu.edited-1").read_text() == source + "// an idea\n"


@pytest.mark.parametrize("stem", ["a\n#error evil", 'a"b', "${1 + 1} {{x}} $(true)", "it's", "ends\\", "a*"])
def test_odd_file_names_stay_text(stem):
    plain, odd = (og.emit_kernel(**SMALL, file=name)[0].splitlines() for name in ("k", stem))
    assert [line for line in odd[2:] if line not in plain and "checksum" not in line] in (
        [],
        [f'#include "{stem}.cuh"'],
    )
    assert shlex.split(odd[1])[-3] in (f"{stem}.cu", "FILE.cu")


@pytest.mark.parametrize(
    "arguments, message",
    [
        *(({"m": bad}, "m must be an integer") for bad in (1.5, -4, True, "8", float("nan"))),
        ({"k": 2**40}, "k must be an integer from 0 to"),
        ({"n": None}, "n missing"),
        ({"n": 0}, "no kernel to emit"),
        ({"atype": "e3m2", "k": 6}, "multiple of 4"),
        ({"arch": "pentium"}, "arch='pentium'"),
        ({"arch": "sm_75"}, "no kernel for sm_75"),
        ({"atype": "e4m3", "btype": "e2m1", "sftype": "ue8m0"}, "no block-scaled format has a in e4m3, b in e2m1"),
        ({"dtype": "f64"}, "must be one of f32"),
        ({"name": "f(); //"}, "name becomes a C function"),
        ({"file": 3}, "file must be a path"),
        ({"a": A, "b": B, "m": 9}, "m=9, but the operands have m=8"),
    ],
)
def test_refusals_write_nothing(folder, arguments, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        og.emit_kernel(**{**SMALL, **arguments})
    assert files(folder) == []


@pytest.mark.parametrize(
    "edit, a, message",
    [
        (("// opengemm:", "// mine:"), A, "was not emitted by opengemm"),
        (("version=1", "version=2"), A, "version=2"),
        (("arch=sm_90a", "arch=sm_90a;rm"), A, "arch must be a plain name"),
        (("entry=mm_", "entry=$mm_"), A, "not a C name"),
        (("call: m=8", "call: m=-8"), A, "m must be an integer"),
        (("", ""), A[:4], r"a must be \[8, 64\], got \[4, 64\]"),
        (("", ""), A.half(), "was emitted for bf16 8x16x64.*float16"),
        (("", ""), A.T.contiguous().T, r"This a has strides \[1, 8\]"),
    ],
)
def test_run_kernel_refuses_what_does_not_fit(folder, edit, a, message):
    (folder / "k.cu").write_text(og.emit_kernel(**SMALL, file="k")[0].replace(*edit))
    with pytest.raises(ValueError, match=message):
        og.run_kernel("k.cu", a, B)


def test_the_shipped_pairs_are_what_the_templates_give(folder):
    spec = importlib.util.spec_from_file_location("emit_examples", ROOT / "scripts" / "emit_examples.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    script.emit_examples(folder)
    assert files(folder) == sorted(os.listdir(ROOT / "emitted"))
    for name in files(folder):
        text = (folder / name).read_text()
        assert text == (ROOT / "emitted" / name).read_text(), "run scripts/emit_examples.py"
        assert [line for line in text.splitlines()[7:] if len(line) > 120 or "//#" in line] == []


def test_kernels_that_compute_different_things_have_different_names():
    options = [{}, {"layout": "nn"}, {"layout": "tn"}, {"alpha": 2.0}, {"column_major": True}]
    calls = [GEMM.call_for("sm_90a", "bf16", (64, 64, 128), **each) for each in options]
    calls += [GEMM.call_for("sm_90a", f"bf16x{b}", (64, 64, 128)) for b in ("int4", "int4_g64", "int4z", "mxfp4")]
    assert len(set(map(GEMM.file_stem, calls))) == len(set(map(GEMM.entry_name, calls))) == len(calls)

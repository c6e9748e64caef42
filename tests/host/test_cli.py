import os
import subprocess
import sys

import pytest
import torch

from opengemm.cli import main
from opengemm.spec.fields import parse_fields
from opengemm.workloads.shape_files import read_suite
from opengemm.workloads.shapes import parse_shape
from opengemm.workloads.suites import SUITES
from tests.conftest import ROOT

MNK = ("m", "n", "k")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_suites():
    assert [len(set(SUITES[name])) for name in ("square", "llm", "decode", "odd", "sweep")] == [5, 48, 24, 5, 68]


@pytest.mark.parametrize(
    "text, encoding",
    [
        ("1 2 3\n40 50 60", "utf-8"),
        ("1x2x3\r\n\r\n40 X 50 \N{MULTIPLICATION SIGN} 60\r\n", "utf-8-sig"),
        ("# mine\nM,N,K\n1,2,3 # small\n,,\n40.0,50,60,\n", "cp1252"),
        ('"k";"m";"n"\n"3";"1";"2"\n60\t40\t50\n', "utf-8"),
        ('layer,K,N,M,note\nqkv,3,2,1,\n"up, gate",60,50,40,x 7\nTotal,63,52,41,\n', "utf-8"),
        ("(1, 2, 3),\n[40, 50, 60] // large", "utf-8"),
    ],
)
def test_shapes_files_as_people_write_them(tmp_path, text, encoding):
    (tmp_path / "shapes").write_bytes(text.encode(encoding))
    assert read_suite("shapes", MNK) == [(1, 2, 3), (40, 50, 60)]


@pytest.mark.parametrize(
    "line",
    ["1 2", "1,024,2,3", "4,096,128", "14,336 128", "4.096 2 3", "4.000 2 3", "-1 2 3", "big ones", "#DIV/0!,2,3"],
)
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "shapes").write_text(f"1 2 3\n{line}\n")
    with pytest.raises(ValueError, match="shapes, line 2: expected 3 whole numbers"):
        read_suite("shapes", MNK)


def test_emit_a_suite_in_several_formats():
    assert main(["emit", "--arch", "sm_90a", "--dtype", "bf16", "int8", "--suite", "odd", "--file", "kernels"]) == 0
    assert len(os.listdir("kernels")) == 2 * 5 * 2 and "s8_s8_s32_77_33_128.cu" in os.listdir("kernels")


def test_the_config_line_of_a_file_can_be_passed_back(tmp_path):
    config = "block_m=16 block_n=64 stages=7 swap_ab=true split_k=2 multipliers=1"
    assert main(["emit", "--arch", "sm_90a", "--shape", "16x512x512", "--config", config, "--file", "k.cu"]) == 0
    assert f"// config: {config}\n" in (tmp_path / "k.cu").read_text()


@pytest.mark.parametrize(
    "words, message",
    [
        ("emit", "give --shape M N K"),
        ("emit --shape 1 2", "expected 3 whole numbers"),
        ("emit --shape 8 8 8 --dtype fp8", "e4m3 or e5m2"),
        ("emit --suite cubes", "neither a file nor one of square"),
        ("emit --suite odd --file k.cu", "must be a folder"),
        ("emit --op rms_norm --shape 8 8 --fast-accum", "is for gemm"),
        ("check missing.cu", "names no .cu file"),
        ("check k.cu --dtype bf16", "drop --dtype"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(capsys, words, message):
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and os.listdir() == []


@pytest.mark.parametrize("command", ["tune", "bench", "report"])
def test_timing_without_a_gpu_is_refused(capsys, monkeypatch, command):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main([command, "--shape", "8", "8", "8"]) == 2
    assert "timing needs a GPU" in capsys.readouterr().err


@pytest.mark.parametrize("program", [["-m", "opengemm", "emit"], [ROOT / "scripts" / "emit_kernel.py"]])
def test_entry_points(program):
    subprocess.run([sys.executable, *program, "--dtype", "e4m3", "--shape", "8", "16", "32"], check=True)
    assert sorted(os.listdir()) == ["e4m3_e4m3_f32_8_16_32.cu", "e4m3_e4m3_f32_8_16_32.cuh"]


def test_commas_alone_separate_sizes_of_three_digits():
    assert parse_shape("(14,336,128)", MNK) == parse_shape("14, 336, 128", MNK) == (14, 336, 128)


def test_no_format_is_refused(capsys):
    assert main(["emit", "--dtype", ",", "--shape", "8x8x8"]) == 2
    assert "names no format" in capsys.readouterr().err


def test_numbers_as_python_takes_them():
    assert parse_fields("a=1E-5 b=.5 c=+2. d=e5") == {"a": 1e-5, "b": 0.5, "c": 2.0, "d": "e5"}

"""Declared operators as files, and on the command line."""

import re
from pathlib import Path

import pytest
import torch

import opengemm as og
from opengemm.cli import main
from opengemm.dispatch.emit import emit_pair
from opengemm.dispatch.emitted import EmittedKernel
from opengemm.ops.registry import OPS
from opengemm.spec.gpu import typical_gpu
from tests.cases import name_of
from tests.commands import ask
from tests.declared_cases import DECLARED_CASES


@pytest.mark.parametrize("case", DECLARED_CASES, ids=name_of)
def test_a_pair_is_readable_and_says_what_it_computes(case, tmp_path):
    call = case.call()
    for text in emit_pair(case.op, call, typical_gpu(case.arch), tmp_path / "pair", case.config):
        assert [
            line for line in text.split("\n\n", 1)[1].splitlines() if len(line) > 120 or line != line.rstrip()
        ] == []
    assert EmittedKernel.read(tmp_path / "pair", OPS).manifest.call == call


def test_emit_takes_the_functions_own_arguments():
    x = torch.empty(4, 8, 64, device="meta")
    header = og.emit("axpby", x, 2.5, x, beta=-1, file=False)[1]
    assert ("alpha = 2.5" in header, "beta = -1" in header, "count = 2048" in header) == (True, True, True)
    assert "adamw_f32_2048(" in og.emit("adamw_", x, x, x, x, 0.1, 1, file=False)[1]
    with pytest.raises(TypeError, match="softmax: got an unexpected keyword argument 'dim'"):
        og.emit("softmax", x, dim=0)
    with pytest.raises(ValueError, match="it runs gemm and cross_entropy"):
        og.emit("fused_linear_cross_entropy", x, x[0], x[..., 0])


def test_ptx_moves_sixteen_bytes_at_a_time(tmp_path, capsys):
    assert main(f"emit --op swiglu --shape 4096 4096 --arch sm_80 --ptx --file {tmp_path}".split()) == 0
    ptx = Path(capsys.readouterr().out.split()[2]).read_text()
    assert ".target sm_80" in ptx
    assert re.search(r"ld\.global(\.nc)?\.v4\.[bu]32", ptx)
    assert "st.global.v4.b32" in ptx


def test_check_runs_a_file_as_it_was_edited(tmp_path, capsys):
    path = tmp_path / "norm.cu"
    assert main(f"emit --op layer_norm --shape 999 264 --set bias=f32 eps=0.5 --arch sm_80 --file {path}".split()) == 0
    assert "eps = 0.5" in path.with_suffix(".cuh").read_text()
    assert main(["check", str(path)]) == 0
    path.write_text(path.read_text().replace("args.eps", "0.4f"))
    assert main(["check", str(path)]) == 1
    assert re.search(r"(?s)\nCORRECT .* general entry.* is right\nINCORRECT", capsys.readouterr().out)


def test_the_general_entrys_other_size_has_whole_vectors(tmp_path, capfd):
    ask(capfd, "emit --op transpose --shape 64 40 1 --arch sm_80 --file", tmp_path / "k.cu")
    (result,) = ask(capfd, "check", tmp_path / "k.cu")["results"]
    assert [run["shape"][0] for run in result["runs"] if run["status"] == "ok"] == [64, 80, 8, 0, 8, 8]


def test_check_through_the_fixed_entry_with_a_workspace(capsys):
    assert main(["check", "--op", "prefix_sum", "--arch", "sm_80", "--emit"]) == 0
    assert capsys.readouterr().out.startswith("ok   prefix_sum bf16 5000x2")


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--op softmax", "give --shape ROWS COLS"),
        ("--op softmax --shape 4 8 --set heat=2", "softmax has no option 'heat'; it has temperature"),
        ("--op softmax --shape 4 8 --dtype s8", "dtype must be f32, f16 or bf16"),
        ("--op softmax --shape 4 8 --bias", "--bias is for gemm"),
        ("--op softmx --shape 4 8", "the operator must be one of"),
    ],
)
def test_bad_flags(flags, message, capsys, tmp_path):
    assert main(["emit", *flags.split(), "--file", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err

"""An operator that is declared outside the package. Each runs in a process of its own, which it changes for good."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

import opengemm as og
from opengemm.codegen.render import jit_source
from opengemm.declare import Gradient, Input, MapKernel, Operator, Output, run
from opengemm.ops.registry import OPS
from opengemm.spec.gpu import typical_gpu
from opengemm.tuning.selection import untuned_config
from tests.commands import ask, parse_answer
from tests.conftest import ROOT

IMPORT = "--import normalize.py"


@pytest.fixture(autouse=True)
def in_a_copy_of_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "own_operator", tmp_path / "my kernels"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")


def command(line):
    done = subprocess.run([sys.executable, "-m", "opengemm", *line.split(), "--json"], stdout=subprocess.PIPE)
    return parse_answer(done.stdout, done.returncode)


def test_it_takes_part_in_autograd_compiling_and_emitting():
    program = """
import runpy, torch, opengemm as og
normalize = runpy.run_path("normalize.py", run_name="__main__")["normalize"]
x = torch.randn(4, 128, requires_grad=True)
with og.simulator("sm_90a"):
    results = normalize(x), torch.compile(normalize, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y[:, 0].sum(), x)) for y in results], rtol=0, atol=0)
    og.emit("normalize", x, file="k.cu", arch="sm_90a")
    assert torch.equal(og.run_kernel("k.cu", x.detach()), results[0])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).startswith("The result and the gradient")


def test_the_command_checks_its_emitted_file_and_says_how_to_load_it(capfd):
    assert command(f"emit {IMPORT} --op normalize_backward --shape 24 128 --arch sm_80 --file k")["ok"]
    assert command(f"check {IMPORT} k.cu")["ok"]
    assert "--import" in ask(capfd, "check k.cu")["error"]["message"]
    assert "--import" in ask(capfd, "check --op normalize")["error"]["message"]


@pytest.mark.gpu
def test_it_is_tuned_and_timed(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENGEMM_CONFIGS", str(tmp_path))
    assert command(f"tune {IMPORT} --op normalize --shape 4096 128")["ok"]
    (store,) = tmp_path.glob("*.json")
    assert [entry["op"] for entry in json.loads(store.read_text())["entries"]] == ["normalize"]
    assert command(f"bench {IMPORT} --op normalize --shape 4096 128")["rows"][0]["kernel_us"] > 0


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [("gone.py", None, "not a file"), ("broken.py", "1 / 0", "ZeroDivisionError"), ("json.py", "", "another module")],
)
def test_a_file_that_cannot_be_imported(name, text, cause, capfd, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    if text is not None:
        with open(name, "w") as file:
            file.write(text)
    answer = ask(capfd, f"list --import {name}")
    assert answer["exit_code"] == 2 and cause in answer["error"]["message"]


def declared(name="twice", inputs="x", **more):
    def function(x, out=None):
        return run(op, (x, out), ())

    function.__name__ = name
    tensors = [Input(inputs, "*rows cols"), Output("out", "*rows cols")]
    op = Operator(function, tensors=tensors, kernels=[MapKernel("k.j2")], formula=lambda v: 2 * v.x, **more)
    return op


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([declared("silu")], "an operator named silu already"),
        ([declared("linear")], "an operator named linear already"),
        ([declared("<lambda>")], "must suit C too"),
        ([declared(inputs="y")], "no parameter of that name"),
        ([declared(templates="nowhere")], "not a folder"),
        ([declared(), Gradient(dict, saves="y")], "saves y"),
        ([declared(), dict], "gradient must be"),
        ([print], "op must be"),
    ],
)
def test_a_bad_declaration_is_refused_and_changes_nothing(arguments, cause):
    before = dict(OPS)
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=cause):
        og.register(*arguments)
    assert before == OPS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("${size.col}", "k.j2, line 2: .*'col'"),
        ("//% iff x", "k.j2, line 2: .*'iff'"),
        ('//% include "gone"', "'gone'"),
    ],
)
def test_a_fault_in_a_template_is_placed(line, cause, tmp_path):
    (tmp_path / "k.j2").write_text(f"// first\n{line}\n")
    with pytest.raises(ValueError, match=cause):
        text_of(declared(templates=tmp_path))


def test_a_value_in_a_template_keeps_its_sign(tmp_path):
    (tmp_path / "k.j2").write_text("x * ${-1}\n")
    assert "x * -1" in text_of(declared(templates=tmp_path))


def text_of(op):
    call = op.call_for("sm_80", "f32", (8, 8))
    return jit_source(op, call, untuned_config(op, call.problem, typical_gpu("sm_80"))).cu


def test_no_gradient_is_lost_for_want_of_registering():
    with pytest.raises(RuntimeError, match=r"og\.register"):
        declared().function(torch.ones(2, 8, requires_grad=True))

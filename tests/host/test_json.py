"""`--json`, and the commands that need no compiler."""

import dataclasses

import pytest
import torch

from opengemm.cli import cache, main
from opengemm.ops.gemm.op import GEMM
from opengemm.ops.registry import OPS
from opengemm.spec.fields import parse_fields
from opengemm.spec.gpu import typical_gpu
from opengemm.spec.knobs import describe_knobs
from tests.commands import ask


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("OPENGEMM_NVCC", "/nowhere/nvcc")
    monkeypatch.setenv("OPENGEMM_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    "words, kind, message",
    [
        ("", "usage", "required: command"),
        ("compile", "usage", "invalid choice"),
        ("emit --shapes", "usage", "unrecognized arguments"),
        ("list --op softmx", "bad_input", "the operator must be one of"),
        ("list --shape 0 8 8", "bad_input", "is empty"),
        ("emit --shape 8 8 8 --arch sm_70", "unsupported", "no kernel for sm_70"),
        ("build --shape 8 8 8", "toolchain", "no CUDA compiler"),
        ("check missing.cu", "file", "names no .cu file"),
        ("check k.cu --timeout 0", "bad_input", "--timeout must be"),
        ("build --shape 8 8 8 --timeout 5", "bad_input", "--timeout is for an emitted FILE"),
        ("check --shape 8 8 8 --reference a.py:f", "bad_input", "--reference is for an emitted FILE"),
        ("check --shape 8 8 8 --seed -1", "bad_input", "--seed must be"),
        ("bench --shape 8 8 8", "no_gpu", "timing needs a GPU"),
        ("bench --shape 8 8 8 --plot out.bmp", "bad_input", "must end in .png"),
        ("tune --shape 8 8 8", "no_gpu", "timing needs a GPU"),
        ("report", "no_gpu", "timing needs a GPU"),
        ("doctor --arch fast", "bad_input", "not a GPU architecture"),
        ("cache --all", "bad_input", "are for `opengemm cache prune`"),
        ("cache prune --max-size 1,5G", "bad_input", "such as 500M"),
        ("cache prune --older-than nan", "bad_input", "number of days"),
        ("merge missing.json", "file", "missing.json"),
        ("warm llm", "bad_input", "--arch sm_90a"),
        ("warm missing.txt --arch sm_90a", "file", "neither a file"),
        ("warm llm --arch sm_90a --tp 2", "bad_input", "for a model's config"),
        ("warm --shipped --dtype f16", "bad_input", "takes only --arch"),
    ],
)
def test_an_error_is_one_object_that_names_its_kind(capfd, words, kind, message):
    answer = ask(capfd, words)
    assert (answer["exit_code"], answer["error"]["kind"]) == (2, kind)
    assert message in answer["error"]["message"]


@pytest.mark.parametrize("error, kind, code", [(KeyError("x"), "internal", 2), (KeyboardInterrupt, "interrupted", 130)])
def test_so_are_a_bug_and_an_interruption(capfd, monkeypatch, error, kind, code):
    def fail(_):
        print("half a table")
        raise error

    monkeypatch.setattr(cache, "run", fail)
    answer = ask(capfd, "cache")
    assert (answer["exit_code"], answer["error"]["kind"]) == (code, kind)


def test_emit_names_what_it_wrote(capfd, tmp_path):
    (result,) = ask(capfd, "emit --arch sm_90a --shape 16 64 128 --file k")["results"]
    assert f"// config: {result['config']}\n" in (tmp_path / result["file"]).read_text()
    assert f"{result['entry']}(" in (tmp_path / result["header"]).read_text()


def test_everything_listed_can_be_named(capfd):
    answer = ask(capfd, "list")
    assert [each["name"] for each in answer["operators"]] == list(OPS)
    for each in answer["formats"]:
        assert GEMM.call_for("sm_90a", each["name"], (8, 8, 128)).problem.out == each["out"]
    assert main(["list"]) == 0 and "rms_norm " in capfd.readouterr().out


def test_the_knobs_values_are_the_ones_that_the_kernel_takes(capfd):
    (problem,) = ask(capfd, "list --arch sm_90a --shape 512 512 512")["problems"]
    knobs = {knob["name"]: knob for knob in problem["knobs"]}
    assert (knobs["block_n"]["values"], knobs["multipliers"]["values"]) == (list(range(8, 257, 8)), [1, 2, 3])
    assert knobs["fused_decode"]["values"] == [False]
    listed = GEMM.call_for("sm_90a", "bf16", problem["shape"]).problem
    kernel = GEMM.kernel_for(listed)
    config = kernel.parse_config(listed, parse_fields(problem["config"]))
    for name, knob in knobs.items():
        legal = [n for n in range(300) if not kernel.config_refusal(listed, dataclasses.replace(config, **{name: n}))]
        assert knob["values_alone"] == (legal if knob["type"] == "int" else sorted({bool(n) for n in legal}))


def test_a_knob_that_takes_any_number_has_a_range():
    problem = OPS["rms_norm_backward"].call_for("sm_80", "bf16", (64, 256)).problem
    kernel = problem.op.kernel_for(problem)
    first, *others = kernel.candidates(problem, typical_gpu("sm_80"))
    threads, ctas, teams = describe_knobs(kernel, problem, first, others)
    assert (threads.values, ctas.values, teams.range) == ([2**n for n in range(11)], [1], [1, 2**20])

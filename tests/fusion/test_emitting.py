"""A fused function as a standalone pair, and on the command line."""

import re

import pytest
import torch
from torch.nn import functional

import opengemm as og
from tests.commands import ask
from tests.fusion.conftest import meta
from tests.fusion.models import MODULES
from tests.sampling import sampled

FILE = """
import torch
from torch import nn
from torch.nn import functional as F

def norm(x, weight, eps=1e-6):
    inverse_rms = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
    return (x * inverse_rms * weight).to(x.dtype)

def loss(logits, labels):
    return F.cross_entropy(logits, labels)

def convolved(x):
    return F.conv1d(x, x)

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, 96)

    def forward(self, x):
        return F.dropout(self.linear(x), 0.5, self.training).tanh() * 2

def get_init_inputs():
    return [64]

def get_inputs():
    return [torch.rand(40, 64)]
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(FILE)


def gated(x, weight, residual, scale):
    gate = functional.linear(x, weight).sigmoid()
    mixed = gate * residual * scale
    return mixed.softmax(-1)


ARGUMENTS = meta(40, 64), meta(96, 64), meta(40, 96), 1.5


def test_the_pair_has_one_entry_with_the_users_names():
    source, header = og.fuse(gated).emit(*ARGUMENTS, file=False, arch="sm_90a", name="gated")
    entry = "(const void* x, const void* weight, const void* residual, void* out, int64_t rows, float scale,"
    assert entry in " ".join(header.split())
    assert "const float gate = sigmoid(" in source and "const float mixed = gate * residual[i] * args.scale;" in source
    assert source.count("struct Launch {") == 1 and max(map(len, source.splitlines()[2:])) <= 120


def test_an_emitted_pair_runs_and_is_checked_alone(capfd, tmp_path):
    og.fuse(gated).emit(*ARGUMENTS, file="gated", arch="sm_90a")
    args = [torch.randn(x.shape).bfloat16() for x in ARGUMENTS[:3]]
    with og.simulator("sm_90a"):
        torch.testing.assert_close(
            og.run_kernel("gated.cu", *args, 0.5), gated(*(x.float() for x in args), 0.5).bfloat16()
        )
        with pytest.raises(ValueError, match="weight must be"):
            og.run_kernel("gated.cu", args[0], args[1][:, :32], args[2])
    (result,) = ask(capfd, "check gated.cu")["results"]
    assert result["status"] == "ok" and [run["shape"][0] for run in result["runs"]] == [40, 77, 1]
    assert len(ask(capfd, "build gated.cu")["results"][0]["kernels"]) == 1

    source = tmp_path / "gated.cu"
    source.write_text(
        source.read_text().replace("gate * residual[i] * args.scale", "gate * residual[i] * args.scale * 1.05f")
    )
    assert ask(capfd, "check gated.cu")["results"][0]["status"] == "incorrect"


@pytest.mark.parametrize(
    ("old", "new"),
    [("= sigmoid(", "= tanh("), ("step: gate =", "step: gate"), ("// step:", "//"), ("step: x =", "step: int =")],
)
def test_a_changed_definition_is_refused(old, new, capfd, tmp_path):
    source, _ = og.fuse(gated).emit(*ARGUMENTS, file="gated", arch="sm_90a")
    (tmp_path / "gated.cu").write_text(source.replace(old, new))
    assert "is damaged" in ask(capfd, "check gated.cu")["error"]["message"]


@pytest.mark.parametrize("name", sampled(MODULES, always=("GroupNormHardtanh",)))
def test_a_pair_with_the_gradient_builds_cleanly_and_is_right(name, capfd):
    module, args = MODULES[name][0]()
    args = [x.bfloat16() if x.is_floating_point() else x for x in args]
    og.fuse(module.bfloat16()).emit(
        *args, file="both", arch=("sm_90a", "sm_100a", "sm_80")[len(name) % 3], gradient=True
    )
    assert ask(capfd, "check both.cu")["ok"]
    assert ask(capfd, "build both.cu")["results"][0]["warnings"] == []


@pytest.mark.parametrize(
    ("function", "is_general"),
    [
        (lambda x: x.mean(), True),
        (lambda x: x.view(len(x), 4, -1).sum(-1), True),
        (lambda x: x.sum(0) / len(x), False),
        (lambda x: x + 1 if len(x) < 1000 else x - 1, False),
        (lambda x: x.view(40, 4, 16) * 2, False),
    ],
)
def test_rows_are_run_time_unless_python_uses_their_number(function, is_general):
    _, header = og.fuse(function).emit(meta(40, 64), file=False)
    assert ("int64_t rows" in header) == is_general


def test_any_names_become_c_names(capfd):
    def launch(int, EOF, stream, größe):
        float = int * EOF
        gelu = functional.gelu(float) + stream
        row = gelu.sum(-1, keepdim=True)
        return {"*/ new\n": row * größe, "int": gelu}

    source, _ = og.fuse(launch).emit(*[meta(5, 8)] * 3, 2.0, file="names", arch="sm_80")
    assert re.search(r"const float float_value = int_value\[i\] \* eof\[i\];", source)
    assert ask(capfd, "check names.cu")["ok"]


@pytest.mark.parametrize(
    "words",
    [
        "mine.py:norm --shape 19 100 --shape 100 --set eps=1e-3 --gradient",
        "mine.py:loss --shape 19x100 --shape 19 --dtype f32 s64 --emit",
        "mine.py:Model --dtype f16",
    ],
)
def test_check_holds_the_kernels_to_the_function(words, capfd):
    assert ask(capfd, "check --function", words)["results"][0]["status"] == "ok"


def test_check_shows_a_fault_of_the_tracer(capfd, monkeypatch):
    from opengemm.fusion.aten import RULES

    monkeypatch.setitem(RULES, "rsqrt", RULES["sqrt"])
    assert ask(capfd, "check --function mine.py:norm --shape 19 100 --shape 100")["exit_code"] == 1


def test_the_command_emits_a_function(capfd, tmp_path):
    (result,) = ask(capfd, "emit --function mine.py:norm --shape 8 64 --shape 64 --arch sm_90a")["results"]
    assert result["entry"] == "norm_bf16_8x64" and "inverse_rms" in (tmp_path / result["file"]).read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mine.py --shape 4", "a Python file and a name"),
        ("other.py:norm --shape 4", "not a file"),
        ("mine.py:absent --shape 4", "no function or module absent"),
        ("mine.py:norm --shape 4 4", "missing a required argument: 'weight'"),
        ("mine.py:norm --shape 4 4 --shape 4 --dtype f32 f32 f32", "one for each of the 2 shapes"),
        ("mine.py:norm --shape 4 4 --shape 4 --suite llm", "drop --suite"),
        ("mine.py:convolved --shape 4 4 4", 'no convolution is generated\n  File "mine.py", line 14'),
    ],
)
def test_bad_requests_name_their_cause(words, message, capfd):
    assert message in ask(capfd, "emit --function", words)["error"]["message"]


@pytest.mark.gpu
def test_the_command_tunes_and_times_a_function(capfd, store):
    words = "--function mine.py:Model --dtype bf16 --gradient"
    tuned = ask(capfd, "tune", words, "--candidates 2")
    assert tuned["ok"] and all(result["config"] for result in tuned["results"]) and "fused_gemm" in store.read_text()
    assert ask(capfd, "bench", words, "--quick")["rows"][0]["speedup"] > 0
    assert ask(capfd, "emit", words, "--file model")["ok"] and ask(capfd, "bench model.cu --quick")["ok"]

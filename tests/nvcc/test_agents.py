"""The loop of emitting, editing, building, checking and timing."""

import re

import pytest
import torch

from opengemm.build import toolchain
from opengemm.cli import doctor, main, requests
from opengemm.spec.gpu import typical_gpu
from tests.commands import ask
from tests.conftest import ROOT

# In the host code, which the simulator runs as it is. Here tensors are in host memory.
MISDEEDS = """
  const char* misdeed = getenv("MISDEED");
  puts("this is not JSON");
  if (*misdeed == 'h') for (volatile bool again = true; again;) {}
  if (*misdeed == 'c') raise(SIGSEGV);
  if (*misdeed == 'w') {
    const int status = mm_bf16_77_16_64_general(a, b, out, 70, a_row_stride, b_row_stride, out_row_stride, stream);
    static_cast<float*>(out)[77 * 16] = 0;
    static_cast<char*>(const_cast<void*>(b))[3] ^= 1;
    return status;
  }
  return cleared(launch("""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(requests, "required_gpu", lambda _: (torch.device("cpu"), typical_gpu("sm_90a")))


@pytest.fixture
def misbehaving(no_gpu, tmp_path):
    config = "block_m=64 block_n=8 stages=2 multipliers=1"
    main(["emit", "--arch", "sm_90a", "--shape", "77x16x64", "--config", config, "--file", "k"])
    head, _, tail = (tmp_path / "k.cu").read_text().rpartition("  return cleared(launch(")
    headers = "".join(f"#include <{name}.h>\n" for name in ("signal", "stdio", "stdlib"))
    (tmp_path / "k.cu").write_text(head.replace("#include", f"{headers}#include", 1) + MISDEEDS + tail)


def follow_the_prompt(capfd):
    prompt = re.search(r"## For an agent\n.*?```text\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    commands = re.findall(r"^ +opengemm (.*) --json$", prompt, re.MULTILINE)
    assert len(commands) == prompt.count("opengemm ")
    return {command.split()[0]: ask(capfd, command) for command in commands}


def test_the_readmes_prompt_without_a_gpu(capfd, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    answers = follow_the_prompt(capfd)
    assert {name: answer["error"]["kind"] for name, answer in answers.items() if not answer["ok"]} == {
        "tune": "no_gpu",
        "bench": "no_gpu",
    }
    assert answers["list"]["problems"][0]["config"] == answers["emit"]["results"][0]["config"]
    assert answers["check"]["results"][0]["ran_on"] == "simulator"

    (kernel,) = answers["build"]["results"][0]["kernels"]
    knobs = {knob["name"]: knob["value"] for knob in answers["list"]["problems"][0]["knobs"]}
    stages_bytes = knobs["stages"] * 128 * (knobs["block_m"] + knobs["block_n"])
    assert stages_bytes < kernel["dynamic_shared_bytes"] <= 227 * 1024
    assert kernel["spill_store_bytes"] == 0 and 16 < kernel["registers"] < 256


@pytest.mark.gpu
def test_the_readmes_prompt_on_a_gpu(capfd):
    answers = follow_the_prompt(capfd)
    assert [name for name, answer in answers.items() if not answer["ok"]] == []
    assert answers["tune"]["results"][0]["config"] == answers["emit"]["results"][0]["config"]
    assert answers["bench"]["rows"][0]["kernel_us"] > 0


@pytest.mark.gpu
def test_a_file_that_ignores_its_stream_gets_no_time(capfd, tmp_path):
    ask(capfd, "emit --shape 64 256 512 --file k")
    head, _, tail = (tmp_path / "k.cu").read_text().rpartition("  return cleared(launch(")
    (tmp_path / "k.cu").write_text(f"{head}  stream = nullptr;\n  return cleared(launch({tail}")
    answer = ask(capfd, "bench k.cu --quick")
    assert (answer["error"], answer["exit_code"]) == (None, 1)
    assert [row["kernel_us"] for row in answer["rows"]] == [None]


@pytest.mark.exhaustive
@pytest.mark.usefixtures("misbehaving")
def test_each_misdeed_of_an_edited_file_is_named_and_each_run_has_new_inputs(capfd, monkeypatch):
    monkeypatch.setenv("MISDEED", "writes")
    checked, timed = ask(capfd, "check k.cu"), ask(capfd, "bench k.cu")
    again = ask(capfd, "check k.cu --seed", timed["seed"])
    assert (checked["exit_code"], timed["exit_code"], timed["rows"][0]["kernel_us"]) == (1, 1, None)
    faults = checked["results"][0]["faults"]
    assert faults != timed["rows"][0]["faults"] == again["results"][0]["faults"]
    assert [(fault["kind"], fault["tensor"]) for fault in faults] == [
        ("changed_input", "b"),
        ("wrong_values", "out"),
        ("wrote_outside", "out"),
    ]
    where = faults[1]["where"]
    assert (where["ranges"], where["unwritten"]) == ([[[70, 76]], [[0, 15]]], 7 * 16)
    assert where["tiles"]["indices"] == [[1, 0], [1, 1]]


@pytest.mark.exhaustive
@pytest.mark.usefixtures("misbehaving")
@pytest.mark.parametrize(
    "command, misdeed, kind, message",
    [
        ("check k.cu --timeout 1", "hangs", "timeout", "hung for 1 s"),
        ("bench k.cu", "crashes", "crash", "Segmentation fault"),
    ],
)
def test_a_file_that_hangs_or_crashes_still_gets_an_answer(capfd, monkeypatch, command, misdeed, kind, message):
    monkeypatch.setenv("MISDEED", misdeed)
    answer = ask(capfd, command)
    (fault,) = (answer.get("results") or answer["rows"])[0]["faults"]
    assert (answer["exit_code"], fault["kind"]) == (1, kind) and message in fault["message"]


@pytest.mark.usefixtures("no_gpu")
def test_build_reports_spills_warnings_refused_launches_and_compiler_errors(capfd, tmp_path):
    ask(capfd, "emit --op rms_norm --dtype f32 --shape 256 1001 --config row_threads=32 --arch sm_80 --file k")
    source = (tmp_path / "k.cu").read_text().replace("__launch_bounds__(kBlockThreads)", "__maxnreg__(24)")
    (tmp_path / "k.cu").write_text(
        source.replace("unsigned count = 0;", "int idle; idle = 1; unsigned count = 0, threads = 2048;")
    )
    (result,) = ask(capfd, "build k.cu")["results"]
    (kernel,), (fault,) = result["kernels"], result["faults"]
    assert kernel["registers"] == 24 and kernel["spill_store_bytes"] > 0 and kernel["spill_load_bytes"] > 0
    assert any('"idle"' in warning for warning in result["warnings"]) and "the block is (2048" in fault["message"]

    (tmp_path / "k.cu").write_text(source + "nonsense")
    answer = ask(capfd, "build k.cu")
    assert answer["exit_code"] == 1 and "nonsense" in answer["results"][0]["faults"][0]["message"]


@pytest.mark.usefixtures("no_gpu")
def test_the_doctor_notices_a_driver_that_is_older_than_the_compiler(capfd, monkeypatch):
    for module in (doctor, toolchain):
        monkeypatch.setattr(module, "driver_release", lambda: (12, 8))
    (problem,) = [each for each in ask(capfd, "doctor")["findings"] if each["status"] == "problem"]
    assert problem["name"] == "driver" and "CUDA 12" in problem["cure"]

"""`opengemm estimate`, as an agent and a person use it."""

import json

import pytest

from opengemm.cli import main
from tests.commands import ask
from tests.released.test_json_fields import pretend_to_have_a_gpu

PRODUCT = "--arch sm_90a --shape 2048 2048 2048 --config block_m=128,block_n=128,stages=6,cluster_n=2,alternate=true"


def result_of(capfd, *words):
    (result,) = ask(capfd, "estimate", *words)["results"]
    return result


def test_a_product_is_bound_by_the_tensor_cores_and_its_timeline_agrees(capfd, tmp_path):
    result = result_of(capfd, PRODUCT, "--timeline", tmp_path / "timeline.json")
    (launch,) = result["launches"]
    assert (result["gpu"], result["bound"]["kind"], result["warnings"]) == ("H200", "tensor", [])
    roles = {tuple(role["does"]): role for role in launch["roles"]}
    assert (roles["loads",]["warps"], roles["multiplies", "stores"]["warps"]) == ([0], list(range(4, 12)))
    assert "stage_empty" in roles["loads",]["waits"][0]["source"]

    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    threads = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    mmas = [event for event in events if event["ph"] == "X" and event["tid"] == threads["tensor cores"]]
    assert len(mmas) == 2 * 2 * 2048 // 16  # two tiles of two slabs
    assert sum(event["dur"] for event in mmas) == pytest.approx(
        launch["busy"]["tensor"] * result["estimate_us"], rel=0.1
    )
    assert max(event["ts"] + event["dur"] for event in mmas) < result["estimate_us"]


def test_a_file_gets_its_problems_estimate_and_a_broken_one_gets_a_fault(capfd, tmp_path):
    path = tmp_path / "k.cu"
    ask(capfd, "emit", PRODUCT, "--file", path)
    assert result_of(capfd, path)["estimate_us"] == result_of(capfd, PRODUCT)["estimate_us"]
    path.write_text(path.read_text().replace("wait(ring.parity ^ 1);  //", "wait(ring.parity);  //"))
    answer = ask(capfd, "estimate", path)
    (result,) = answer["results"]
    assert (answer["exit_code"], result["estimate_us"], result["faults"][0]["kind"]) == (1, None, "simulator")
    assert "deadlock" in result["message"]


def test_every_answer_for_blackwell_says_that_no_b200_has_confirmed_it(capfd):
    words = "--arch sm_100a --shape 4096 4096 4096"
    result = result_of(capfd, words)
    assert "No B200 has confirmed" in result["basis"]
    (launch,) = result["launches"]
    peak_tflops = 148 * 8192 * launch["clock_ghz"] / 1000
    assert 0.7 * peak_tflops < result["estimate_tflops"] < peak_tflops
    assert main(["estimate", *words.split()]) == 0
    assert result["basis"] in capfd.readouterr().out


def test_a_call_of_several_kernels_adds_them_up(capfd):
    result = result_of(capfd, "--arch sm_90a --op rms_norm_backward --shape 4096 1024")
    assert len(result["launches"]) == 2
    assert result["estimate_us"] == pytest.approx(sum(launch["estimate_us"] for launch in result["launches"]))


def test_running_out_of_time_is_no_fault_of_the_kernel(capfd):
    answer = ask(capfd, "estimate", PRODUCT, "--timeout 1e-6")
    (result,) = answer["results"]
    assert (answer["exit_code"], result["status"], result["faults"]) == (2, "skipped", [])
    assert "--timeout" in result["message"]


@pytest.mark.parametrize(
    ("words", "kind", "message"),
    [
        ("--arch sm_80 --shape 8 8 8", "unsupported", "no table of rates for sm_80"),
        ("--op rms_norm", "bad_input", "give --shape"),
        ("--shape 0 8 8", "bad_input", "is empty"),
        ("--shape 8 8 8 --timeline k.cu", "bad_input", "must name a .json file"),
        ("--shape 8 8 8 --shape 16 8 8 --timeline t.json", "bad_input", "of one problem"),
    ],
)
def test_bad_input_is_named(capfd, words, kind, message):
    error = ask(capfd, "estimate", words)["error"]
    assert error["kind"] == kind
    assert message in error["message"]


def test_a_report_has_the_estimate_beside_each_time(capfd, tmp_path, monkeypatch):
    pretend_to_have_a_gpu(monkeypatch)
    ask(capfd, "report --dtype bf16 --shape 16 16 64 --output", tmp_path / "report.json")
    (row,) = json.loads((tmp_path / "report.json").read_text())["rows"]
    config = row["config"].replace(" ", ",")
    assert row["estimate_us"] == result_of(capfd, "--arch sm_90a --shape 16 16 64 --config", config)["estimate_us"]

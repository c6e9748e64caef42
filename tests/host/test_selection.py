"""Which config a call gets, and which of torch's settings reach the tuner. The GPU is a stand-in."""

import contextlib
import json
from concurrent.futures import Future

import pytest
import torch

from opengemm.ops.gemm.op import GEMM
from opengemm.runtime.torch_cuda import f32_format
from opengemm.spec.gpu import Gpu
from opengemm.tuning import selection
from opengemm.tuning.store import store_config, stored_config
from opengemm.tuning.tuner import TuningError
from opengemm.verify.timing import has_gaps
from opengemm.verify.trial import Trial
from tests.declared_cases import DECLARED_CASES
from tests.feature_cases import FEATURE_CASES

H100, CPU = Gpu("H100", "sm_90a", 132), torch.device("cpu")
PROBLEM = GEMM.call_for("sm_90a", "bf16", (100, 200, 304)).problem
FAVOURITE, SECOND, THIRD = GEMM.kernel_for(PROBLEM).candidates(PROBLEM, H100)[:3]


class ScriptedJudge:
    is_disturbed = False

    def __init__(self, op, problem, device):
        assert torch.ones(1).device == CPU and not (
            torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu")
        )

    def examine(self, config):
        return {FAVOURITE: "wrong", SECOND: 5.0, THIRD: 6.0}[config]

    def playoff(self, configs):
        return None if self.is_disturbed else [{SECOND: 5.0, THIRD: 4.0}[config] for config in configs]


@pytest.fixture
def choose(store, monkeypatch):
    builds = {config: Future() for config in (FAVOURITE, SECOND, THIRD)}
    for build in builds.values():
        build.set_result(None)
    monkeypatch.delenv("OPENGEMM_AUTOTUNE")
    monkeypatch.setattr(selection, "gpu_of", lambda _: H100)
    monkeypatch.setattr(selection, "can_compile", lambda _: True)
    monkeypatch.setattr(selection, "start_builds", lambda *_: builds)
    monkeypatch.setattr(selection, "GpuJudge", ScriptedJudge)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    for name in ("is_current_stream_capturing", "current_stream", "set_stream", "set_device"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    yield lambda: selection.tuned_config(GEMM, PROBLEM, CPU)
    torch.use_deterministic_algorithms(False)


def test_the_callers_modes_do_not_reach_the_judge(choose):
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        assert choose() == stored_config(GEMM, PROBLEM, H100) == THIRD


def test_a_lone_candidate_is_not_timed(choose, store, monkeypatch):
    monkeypatch.setattr(selection, "_candidates", lambda *_: [FAVOURITE])
    assert choose() == FAVOURITE and not store.exists()


def test_a_lone_candidate_of_a_users_own_templates_is_checked(choose, monkeypatch, tmp_path):
    (build := Future()).set_result(None)
    monkeypatch.setattr(selection, "_candidates", lambda *_: [FAVOURITE])
    monkeypatch.setattr(selection, "start_builds", lambda *_: {FAVOURITE: build})
    monkeypatch.setattr(GEMM, "templates", tmp_path)
    with pytest.raises(TuningError, match="wrong"):
        choose()


def test_a_deterministic_run_takes_no_config_that_was_timed_here(choose, store):
    torch.use_deterministic_algorithms(True)
    assert choose() == FAVOURITE and not store.exists()
    torch.use_deterministic_algorithms(False)
    assert choose() == THIRD
    torch.use_deterministic_algorithms(True)
    assert choose() == FAVOURITE

    store_config(GEMM, PROBLEM, H100, SECOND, 1.0)
    by_hand = json.loads(store.read_text())
    del by_hand["entries"][0]["measured"]
    store.write_text(json.dumps(by_hand))
    assert choose() == SECOND


def test_a_disturbed_tuning_gives_a_config_that_passed_and_stores_nothing(choose, store, monkeypatch):
    monkeypatch.setattr(ScriptedJudge, "is_disturbed", True)
    with pytest.warns(UserWarning, match="another job used the GPU"):
        assert choose() == choose() == SECOND
    assert not store.exists()


def test_another_process_makes_gaps_and_a_changing_clock_does_not():
    assert has_gaps(([100.0] * 20 + [2200.0]) * 3)
    assert not has_gaps([100.0] * 40 + [180.0] * 24)
    assert not has_gaps([180.0] * 24 + [100.0] * 39 + [600.0])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_trials_do_not_depend_on_torchs_default_device_and_type(dtype):
    def made(case):
        trial = Trial(case.op, case.call(), CPU)
        tensors = {**trial.tensors, **{f"expected {name}": each for name, each in trial._expected.items()}}
        return {name: (each.dtype, each.flatten().contiguous().view(torch.uint8)) for name, each in tensors.items()}

    kinds = {(case.op, case.call().problem.dtype): case for case in (*FEATURE_CASES, *DECLARED_CASES)}
    for case in kinds.values():
        usual = made(case)
        torch.set_default_dtype(dtype)
        try:
            with torch.device("meta"):
                other = made(case)
        finally:
            torch.set_default_dtype(torch.float32)
        for name, (kind, data) in usual.items():
            assert other[name][0] == kind and torch.equal(other[name][1], data), (case.name, name)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has one spelling")
@pytest.mark.parametrize("name, on", [("fp32_precision", "tf32"), ("allow_tf32", True)])
@pytest.mark.parametrize("dtype", ["f32", "tf32"])
def test_the_peer_multiplies_in_its_format_under_either_of_torchs_spellings(name, on, dtype, monkeypatch):
    settings, seen = torch.backends.cuda.matmul, []
    monkeypatch.setattr(torch, "mm", lambda *_, out: seen.append(f32_format()))
    setattr(settings, name, on)
    try:
        GEMM.peer(GEMM.call_for("sm_90a", dtype, (8, 8, 8)))(dict.fromkeys(("a", "b", "out"), torch.ones(8, 8)))
        assert (seen, getattr(settings, name)) == ([dtype], on)
    finally:
        settings.allow_tf32, settings.fp32_precision = False, "none"

"""Fields of `--json` may be added, and none is removed. The commands really run; only a GPU's timings are made up."""

from types import SimpleNamespace

import torch

from opengemm.cli import bench, report, requests, tune
from opengemm.spec.gpu import typical_gpu
from opengemm.verify.bench import Measurement
from tests.commands import ask
from tests.released import FOLDER, STORES

PINNED = FOLDER / "json_fields.txt"
PRODUCT = "--shape 16 16 64"
KNOBS = "--config block_m=64,block_n=8,stages=2,multipliers=1"


def paths_in(value, path):
    """Such as `check.results.faults.kind`."""
    if isinstance(value, list):
        return {found for each in value for found in paths_in(each, path)}
    fields = value.items() if isinstance(value, dict) else ()
    return {found for name, each in fields for found in (f"{path}.{name}", *paths_in(each, f"{path}.{name}"))}


def pretend_to_have_a_gpu(monkeypatch):
    def sweep(op, problems, gpu, *_):
        winners = {problem: {"config": {"block_m": 64}, "measured": {"us": 1.0}} for problem in problems}
        return SimpleNamespace(winners=winners, failures={}, verdicts={})

    gpu = typical_gpu("sm_90a")
    monkeypatch.setattr(requests, "required_gpu", lambda *_: (torch.device("cpu"), gpu))
    monkeypatch.setattr(bench, "gpu_of", lambda _: gpu)
    monkeypatch.setattr(
        bench, "usual_config", lambda op, problem, _: op.kernel_for(problem).candidates(problem, gpu)[0]
    )
    monkeypatch.setattr(bench, "build_plan", lambda *_: None)
    monkeypatch.setattr(bench, "measure", lambda *_: Measurement("ok", 4.0, 6.0, 1.5))
    monkeypatch.setattr(tune, "sweep", sweep)
    monkeypatch.setattr(report, "sweep", sweep)


def test_every_pinned_field_is_still_given_and_every_given_one_is_pinned(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    answers = [ask(capfd, f"emit --arch sm_90a {PRODUCT} {KNOBS} --file k")]
    (tmp_path / "k.cu").write_text((tmp_path / "k.cu").read_text().replace("int kK = 64;", "int kK = 32;"))
    (tmp_path / "shapes.txt").write_text("64 64\n")
    for command in (
        "list",
        f"list --arch sm_90a {PRODUCT}",
        "list --arch sm_80 --op rms_norm_backward",
        "build k.cu",
        "check k.cu",
        "estimate k.cu",
        "check missing.cu",
        "doctor",
        "cache",
        f"merge {STORES[0]}",
        "warm shapes.txt --arch sm_90a --max-m 8 --dry-run",
    ):
        answers.append(ask(capfd, command))
    pretend_to_have_a_gpu(monkeypatch)
    for command in (
        f"bench {PRODUCT} --output perf.json",
        "plot perf.json perf.svg",
        f"tune {PRODUCT}",
        f"report {PRODUCT} --dtype bf16",
    ):
        answers.append(ask(capfd, command))

    given = {path for answer in answers for path in paths_in(answer, answer["command"])}
    pinned = set(PINNED.read_text().split())
    assert sorted(pinned - given) == [], "a release promised these"
    assert sorted(given - pinned) == [], f"if these are meant to stay, add them to {PINNED.name}"

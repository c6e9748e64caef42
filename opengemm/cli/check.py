"""Run kernels on random inputs against a float64 reference: on the GPU if it fits, else in the simulator."""

import argparse
import contextlib
import functools
import math
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from opengemm.build.toolchain import ToolchainError
from opengemm.cli import requests
from opengemm.cli.answer import Answer
from opengemm.cli.functions import add_function_flags, requested_function
from opengemm.cli.isolated import KERNEL_ERRORS, LoadedFile, TransparentWorker, as_fault, tile_of
from opengemm.cli.user_reference import UserReference
from opengemm.codegen.manifest import recorded_knobs
from opengemm.dispatch.emit import emit_pair, pair_paths, target_gpu
from opengemm.dispatch.emitted import EmittedKernel
from opengemm.files.reading import read_text
from opengemm.ops.edge_cases import edge_calls, edge_inputs, stray_offsets
from opengemm.ops.fused.program import Program
from opengemm.ops.registry import OF_FILES, find_op
from opengemm.runtime.plan import build_plan
from opengemm.runtime.simulation import simulator
from opengemm.sim import Settings, UnsupportedError, WorkLimitError
from opengemm.spec.fields import to_fields
from opengemm.spec.gpu import Gpu, gpu_of, local_device
from opengemm.spec.kernel import Config
from opengemm.spec.op import Op
from opengemm.spec.problem import Call
from opengemm.tuning.selection import tuned_config, untuned_config, usual_config
from opengemm.verify.faults import Fault
from opengemm.verify.trial import Inputs, Trial, in_words
from opengemm.verify.worker import WorkerHung, WorkerKilled

_TIMEOUT_SECONDS = {"cuda": 60, "cpu": 600}
# Round figures for the simulator with its reference, which only decide whether to start.
_FLOPS_A_SECOND, _ELEMENTS_A_SECOND, _BYTES_AN_ELEMENT = 2e10, 5e6, 16
_ZEROING = "_general_zeroing"
_FILE_WORDS = {"ok": "CORRECT", "incorrect": "INCORRECT", "skipped": "NOT CHECKED"}

Result = dict[str, Any]


class Outcome(NamedTuple):
    status: str
    detail: str = ""
    faults: tuple[Fault, ...] = ()


@dataclass(frozen=True)
class Venue:
    """Where kernels of one architecture run, and for how long."""

    arch: str
    device: torch.device
    seconds: float
    seed: int

    @classmethod
    def of(cls, arch: str, timeout: float | None, seed: int) -> "Venue":
        gpu = local_device()
        device = gpu if gpu and gpu_of(gpu).arch == arch else torch.device("cpu")
        return cls(arch, device, timeout or _TIMEOUT_SECONDS[device.type], seed)

    @property
    def is_simulated(self) -> bool:
        return self.device.type == "cpu"

    @property
    def name(self) -> str:
        return "simulator" if self.is_simulated else gpu_of(self.device).name

    def __str__(self) -> str:
        return f"in the {self.arch} simulator, not on a GPU" if self.is_simulated else f"on {self.name}"

    def settings(self, with_all_sms: bool) -> dict[str, Any]:
        """The simulator gives up a little before the worker is stopped, so that only host code can hang."""
        patience = max(1.0, self.seconds / _TIMEOUT_SECONDS["cpu"])
        limits = {
            "time_limit": 0.9 * self.seconds,
            "work_limit": 2**62,
            "loop_limit": int(patience * Settings.loop_limit),
        }
        return {"seed": self.seed, "sms": None if with_all_sms else Settings.sms, **limits}

    def refusal(self, op: Op[Any], call: Call[Any]) -> str | None:
        if not self.is_simulated:
            return None
        elements = sum(layout.numel for layout in op.layouts(call).values())
        seconds = op.flops(call) / _FLOPS_A_SECOND + elements / _ELEMENTS_A_SECOND
        needed, memory = elements * _BYTES_AN_ELEMENT, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        reasons = {
            f"it would take about {seconds:.0f} s, and the limit is {self.seconds:g}; "
            f"--timeout {math.ceil(2 * seconds)} would allow that": seconds > self.seconds,
            f"it needs about {needed >> 30} GiB of memory, and this machine has {memory >> 30}; "
            "use a GPU or a smaller --shape": needed > memory,
        }
        return ". Also, ".join(reason for reason, applies in reasons.items() if applies) or None

    def outcome(self, op: Op[Any], call: Call[Any], find_faults: Callable[[], list[Fault]]) -> Outcome:
        if reason := self.refusal(op, call):
            return Outcome("skipped", reason)
        try:
            faults = find_faults()
        except WorkLimitError as error:
            return Outcome("skipped", f"{error.finding}; raise --timeout, which is {self.seconds:g}")
        except UnsupportedError as error:
            return Outcome("skipped", f"{error}\nOnly a GPU that is {self.arch} can check that")
        except (MemoryError, torch.OutOfMemoryError, WorkerKilled):
            return Outcome("skipped", "there was not enough memory; use a smaller --shape")
        except KERNEL_ERRORS as error:
            faults = [as_fault(error)]
        return Outcome("incorrect", in_words(faults), tuple(faults)) if faults else Outcome("ok")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    requests.add_file_flags(parser, "60, or 600 in the simulator")
    requests.add_seed_flag(parser)
    requests.add_problem_flags(parser, "bf16")
    requests.add_config_flag(parser)
    add_function_flags(parser)
    parser.add_argument("--emit", action="store_true", help="go through an emitted file and its fixed-shape entry")
    parser.add_argument("--reference", metavar="FILE.py:FUNCTION", help="a torch function that says what FILE computes")


def run(arguments: argparse.Namespace) -> Answer:
    function = requested_function(arguments)
    kernel = requests.requested_file(arguments, times_calls=True)
    seed, results, statuses = requests.requested_seed(arguments, kernel), [], []
    if kernel:
        reference = UserReference.named(arguments.reference) if arguments.reference else None
        result = _check_file(kernel, Venue.of(kernel.manifest.call.problem.arch, arguments.timeout, seed), reference)
        again = f" (--seed {seed} repeats this run)" if result["status"] == "incorrect" else ""
        print(f"{_FILE_WORDS[result['status']]} {kernel.path}: {result['message']}{again}")
        results, statuses = [result], [result["status"]]
    elif arguments.reference:
        raise ValueError("--reference is for an emitted FILE")
    else:
        op, gpu = find_op(arguments.op), target_gpu(arguments.arch, {})
        venue = Venue.of(gpu.arch, arguments.timeout, seed)
        if function:
            choose = None if venue.is_simulated else functools.partial(usual_config, device=venue.device)
            op, *calls = function.program(gpu.arch, choose)
        for call in calls if function else requests.requested_calls(arguments, gpu.arch, "smoke"):
            result = _check_call(op, call, gpu, requests.requested_config(arguments, op, call), venue, arguments.emit)
            print(f"{result['status'].replace('incorrect', 'FAIL'):<4} {result['message']}", flush=True)
            results.append(result)
            statuses += [result["status"]] if op.has_work(call) else []
    exit_code = 1 if "incorrect" in statuses else 0 if set(statuses) == {"ok"} else 2
    return Answer(exit_code, {"seed": seed, "results": results})


class Run(NamedTuple):
    """Of one of a file's entries."""

    suffix: str  # of its name
    call: Call[Any]
    inputs: Inputs | None = None


def _runs_of(kernel: EmittedKernel, has_reference: bool) -> list[Run]:
    op, emitted, entry = kernel.manifest.op, kernel.manifest.call, kernel.manifest.entry
    calls = edge_calls(op, emitted)
    if has_reference:  # a user's function need not know the special cases
        return [Run("", emitted), *(Run("_general", call) for call in calls[:1])]
    runs = [Run("", emitted), *(Run("_general", call, functools.partial(edge_inputs, op)) for call in calls)]
    if f"{entry}{_ZEROING}" in read_text(kernel.path):
        runs += [Run(_ZEROING, calls[0], inputs) for inputs in stray_offsets(op, calls[0])]
    return runs


def _check_file(kernel: EmittedKernel, venue: Venue, reference: UserReference | None) -> Result:
    """The fixed entry runs on all of a GPU's SMs. The general one gets few, so that its persistent loops wrap."""
    op, emitted, entry = kernel.manifest.op, kernel.manifest.call, kernel.manifest.entry
    outcomes: list[tuple[Run, Outcome]] = []
    with contextlib.closing(TransparentWorker(venue.device)) as worker:

        def find_faults(run: Run) -> list[Fault]:
            tile, settings = tile_of(run.call, recorded_knobs(kernel.path)), venue.settings(with_all_sms=not run.suffix)
            try:
                worker.hold(LoadedFile, kernel, run.call, venue.device, tile, settings, run.suffix == _ZEROING)
            except WorkerHung as error:
                raise ToolchainError(f"{kernel.path} was not built and loaded in time: {error}") from None
            worker.ask("prepare", venue.seed, reference, run.inputs, seconds=None)
            worker.ask("launch", seconds=venue.seconds)
            return list(worker.ask("faults", seconds=None))

        for run in _runs_of(kernel, reference is not None):
            outcomes.append((run, venue.outcome(op, run.call, functools.partial(find_faults, run))))
            if outcomes[-1][1].faults:
                break
    sentences, runs = [f"{op.name} {op.label(emitted)} {venue}" + (f", against {reference}" if reference else "")], []
    for (suffix, call, _), outcome in outcomes:
        which = f"The {suffix.rpartition('_')[2]} entry, at {op.label(call)}," if suffix else "The fixed entry"
        verdict = {"ok": "is right", "incorrect": "is wrong: ", "skipped": "was not checked: "}[outcome.status]
        sentences.append(f"{which} {verdict}{outcome.detail}")
        runs.append({"entry": entry + suffix, "shape": op.shape_of(call), "status": outcome.status})
    worst, outcome = min(outcomes, key=lambda each: ("incorrect", "skipped", "ok").index(each[1].status))
    result = _result(op, emitted, outcome, ". ".join(sentences), venue, worst.call)
    return {**result, "file": kernel.path, "runs": runs}


def _check_call(op: Op[Any], call: Call[Any], gpu: Gpu, config: Config | None, venue: Venue, emits: bool) -> Result:
    """With the config that a call would get, unless one is given."""
    if not op.has_work(call):
        return _result(op, call, Outcome("skipped"), f"{op.label(call)} is empty, so no kernel runs", venue, call)
    if config is None and not venue.is_simulated and not isinstance(op, Program):  # whose kernels have their configs
        config = tuned_config(op, call.problem, venue.device)
    chosen = config or untuned_config(op, call.problem, gpu)

    def find_faults() -> list[Fault]:
        with contextlib.ExitStack() as stack:
            if venue.is_simulated:
                stack.enter_context(simulator(gpu.arch, **venue.settings(with_all_sms=False)))
            if emits:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="opengemm-"))
                emit_pair(op, call, gpu, folder, chosen)
                plan = EmittedKernel.read(pair_paths(op, call, folder)[0], OF_FILES).plan(call, venue.device)
            else:
                plan = build_plan(op, call, chosen, venue.device)
            trial = Trial(op, call, venue.device, venue.seed)
            return trial.faults_of(functools.partial(plan.run, call), tile_of(call, to_fields(chosen)))

    outcome = venue.outcome(op, call, find_faults)
    message = f"{op.name} {op.label(call)} {venue}" + (f": {outcome.detail}" if outcome.detail else "")
    return {**_result(op, call, outcome, message, venue, call), "config": str(chosen)}


def _result(op: Op[Any], call: Call[Any], outcome: Outcome, message: str, venue: Venue, checked: Call[Any]) -> Result:
    has_run = outcome.status != "skipped"
    return {
        **requests.call_fields(op, call),
        "status": outcome.status,
        "message": message,
        "file": None,
        "config": None,
        "ran_on": venue.name if has_run else None,
        "checked_shape": op.shape_of(checked) if has_run else None,
        "runs": None,
        "faults": [fault._asdict() for fault in outcome.faults],
    }

"""Run kernels on random inputs against a float64 reference: on the GPU if it fits, else in the simulator."""

import argparse
import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opengemm.cli import requests
from opengemm.cli.answer import Answer
from opengemm.cli.isolated import KERNEL_ERRORS, LoadedFile, as_fault, isolated, tile_of
from opengemm.core.emit import emit_pair, pair_paths, target_gpu
from opengemm.core.emitted import EmittedKernel
from opengemm.core.faults import Fault
from opengemm.core.fields import to_fields
from opengemm.core.gpu import Gpu, gpu_of, local_device
from opengemm.core.manifest import recorded_knobs
from opengemm.core.op import Call, Config, Op
from opengemm.core.plan import build_plan
from opengemm.core.selection import tuned_config, untuned_config
from opengemm.core.simulation import simulator
from opengemm.core.trial import Trial, in_words
from opengemm.ops.registry import OPS, find_op
from opengemm.sim import UnsupportedError, WorkLimitError

_SIMULATED_ELEMENTS = 2**27  # beyond this, even drawing the inputs would take long
_TIMEOUT_SECONDS = {"cuda": 60, "cpu": 600}
_FILE_WORDS = {"ok": "CORRECT", "incorrect": "INCORRECT", "skipped": "NOT CHECKED"}

Result = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    requests.add_file_flags(parser, "60, or 600 in the simulator")
    requests.add_seed_flag(parser)
    requests.add_problem_flags(parser, "bf16")
    requests.add_config_flag(parser)
    parser.add_argument("--emit", action="store_true", help="go through an emitted file and its fixed-shape entry")


def run(arguments: argparse.Namespace) -> Answer:
    kernel = requests.requested_file(arguments)
    seed, results = requests.requested_seed(arguments, kernel), []
    if kernel:
        result = _check_file(kernel, seed, arguments.timeout)
        again = f" (--seed {seed} repeats these inputs)" if result["status"] == "incorrect" else ""
        print(f"{_FILE_WORDS[result['status']]} {kernel.path}: {result['message']}{again}")
        results.append(result)
    else:
        op, gpu = find_op(arguments.op), target_gpu(arguments.arch, {})
        for call in requests.requested_calls(arguments, gpu.arch, "smoke"):
            result = _check_call(op, call, gpu, requests.requested_config(arguments, op, call), seed, arguments.emit)
            print(f"{result['status'].replace('incorrect', 'FAIL'):<4} {result['message']}", flush=True)
            results.append(result)
    statuses = [result["status"] for result in results]
    return Answer(1 if "incorrect" in statuses else 0 if "ok" in statuses else 2, {"seed": seed, "results": results})


def _check_file(kernel: EmittedKernel, seed: int, timeout: float | None) -> Result:
    op, emitted = kernel.manifest.op, kernel.manifest.call

    def find_faults(call: Call[Any]) -> list[Fault]:
        with isolated(device, LoadedFile, kernel, call, device, tile_of(call, recorded_knobs(kernel.path))) as worker:
            return list(worker.ask("check", seed, seconds=timeout or _TIMEOUT_SECONDS[device.type]))

    with _device_for(emitted.problem.arch) as device:
        result = _check(op, emitted, device, find_faults)
    if result["status"] == "ok" and result["checked_shape"] != result["shape"]:
        result["message"] += f". That ran {kernel.manifest.entry}_general, and left the fixed-shape entry unchecked"
    return {**result, "file": kernel.path}


def _check_call(op: Op[Any], call: Call[Any], gpu: Gpu, config: Config | None, seed: int, through_file: bool) -> Result:
    """With the config that a call would get, unless one is given."""
    if not op.has_work(call):
        return _result(op, call, "skipped", f"{op.label(call)} is empty, so no kernel runs")
    with _device_for(gpu.arch) as device, tempfile.TemporaryDirectory(prefix="opengemm-") as folder:
        if config is None and device.type == "cuda":
            config = tuned_config(op, call.problem, device)
        chosen = config or untuned_config(op, call.problem, gpu)
        plan_for: Callable[..., Any] = functools.partial(build_plan, op, config=chosen)
        if through_file:
            emit_pair(op, call, gpu, folder, chosen)
            plan_for = EmittedKernel.read(pair_paths(op, call, folder)[0], OPS).plan

        def find_faults(each: Call[Any]) -> list[Fault]:
            launch = functools.partial(plan_for(each, device=device).run, each)
            return Trial(op, each, device, seed).faults_of(launch, tile_of(each, to_fields(chosen)))

        return {**_check(op, call, device, find_faults), "config": str(chosen)}


@contextlib.contextmanager
def _device_for(arch: str) -> Iterator[torch.device]:
    device = local_device()
    if device and gpu_of(device).arch == arch:
        yield device
    else:
        with simulator(arch):
            yield torch.device("cpu")


def _check(
    op: Op[Any], call: Call[Any], device: torch.device, find_faults: Callable[[Call[Any]], list[Fault]]
) -> Result:
    simulated, checked = device.type == "cpu", call
    where = f"in the {call.problem.arch} simulator, not on a GPU" if simulated else f"on {gpu_of(device).name}"
    text = f"{op.name} {op.label(call)} {where}"
    if simulated and (rows := op.quick_rows(call)) < op.shape_of(call)[0]:
        checked = op.typical_call(call.problem, rows)
        text += f", at {op.size_names[0].upper()}={op.shape_of(checked)[0]} to be quick"
    elements = sum(layout.numel for layout in op.layouts(checked).values())
    if simulated and elements > _SIMULATED_ELEMENTS:
        limit = f"its tensors have {elements} elements, and the limit is {_SIMULATED_ELEMENTS}"
        return _result(op, call, "skipped", f"{text}: {limit}")
    try:
        faults = find_faults(checked)
    except (WorkLimitError, UnsupportedError) as error:
        return _result(op, call, "skipped", f"{text}: {error}")
    except KERNEL_ERRORS as error:
        faults = [as_fault(error)]
    return {
        **_result(op, call, "incorrect" if faults else "ok", f"{text}: {in_words(faults)}" if faults else text),
        "ran_on": "simulator" if simulated else gpu_of(device).name,
        "checked_shape": op.shape_of(checked),
        "faults": [fault._asdict() for fault in faults],
    }


def _result(op: Op[Any], call: Call[Any], status: str, message: str) -> Result:
    unset = dict.fromkeys(("file", "config", "ran_on", "checked_shape"))
    return {**requests.call_fields(op, call), "status": status, "message": message, **unset, "faults": []}

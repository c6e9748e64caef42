"""Estimate a kernel's time from its simulated instructions, and say what bounds it. Needs no GPU."""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from opengemm.cli import requests
from opengemm.cli.answer import Answer
from opengemm.cli.isolated import KERNEL_ERRORS, as_fault, isolated
from opengemm.codegen.source import Source
from opengemm.dispatch.emit import target_gpu
from opengemm.dispatch.emitted import EmittedKernel
from opengemm.estimate.estimator import Estimate, Estimator, LaunchEstimate
from opengemm.estimate.recording import Entry
from opengemm.estimate.tables import table_for
from opengemm.files.writing import write_atomically
from opengemm.ops.registry import find_op
from opengemm.sim import UnsupportedError, WorkLimitError
from opengemm.spec.op import Op
from opengemm.spec.problem import Call
from opengemm.tuning.selection import untuned_config

_TIMEOUT_SECONDS = 120
_WAITS_SHOWN = 3
_IN_WORDS = {
    "tensor": "the tensor cores",
    "dram": "DRAM",
    "l2": "L2",
    "shared": "shared memory",
    "issue": "instruction issue",
    "barrier": "a barrier",
    "memory": "the latency of global memory",
    "launch": "its launch",
}

Result = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    requests.add_file_flags(parser, str(_TIMEOUT_SECONDS))
    requests.add_problem_flags(parser, "bf16")
    requests.add_config_flag(parser)
    parser.add_argument("--timeline", type=Path, metavar="FILE.json", help="write one SM's timeline, for Perfetto")


def run(arguments: argparse.Namespace) -> Answer:
    kernel = requests.requested_file(arguments, times_calls=True)
    seconds, timeline = arguments.timeout or _TIMEOUT_SECONDS, arguments.timeline
    if timeline and (timeline.suffix != ".json" or not timeline.parent.is_dir()):
        raise ValueError(f"--timeline must name a .json file in a folder that exists, got {timeline}")
    results = [_estimate_file(kernel, seconds, timeline)] if kernel else _estimate_calls(arguments, seconds)
    print(f"These are estimates, not measurements. {results[0]['basis']}")
    statuses = {result["status"] for result in results}
    return Answer(1 if "error" in statuses else 2 * ("skipped" in statuses), {"results": results})


def _estimate_file(kernel: EmittedKernel, seconds: float, timeline: Path | None) -> Result:
    op, call = kernel.manifest.op, kernel.manifest.call
    entry = Entry(Source.from_file(kernel.path, call.problem.arch), kernel.manifest.entry, op, call, False)

    def estimate() -> Estimate:
        with isolated(torch.device("cpu"), Estimator, entry) as worker:
            # The simulator gives up before the worker is stopped, so that only host code can hang.
            return worker.ask("estimate", seconds, bool(timeline), seconds=2 * seconds + 5)

    return {**_result(op, call, estimate, str(kernel.path), timeline), "file": kernel.path, "config": None}


def _estimate_calls(arguments: argparse.Namespace, seconds: float) -> list[Result]:
    op, gpu, results = find_op(arguments.op), target_gpu(arguments.arch, {}), []
    calls, timeline = requests.requested_calls(arguments, gpu.arch, None), arguments.timeline
    if timeline and len(calls) > 1:
        raise ValueError(f"--timeline is of one problem, and these flags name {len(calls)}")

    def estimate(entry: Entry) -> Estimate:
        return Estimator(entry).estimate(seconds, bool(timeline))

    for call in calls:
        requests.refuse_empty(op, call)
        config = requests.requested_config(arguments, op, call) or untuned_config(op, call.problem, gpu)
        entry, title = Entry.of(op, call, config), f"{op.name} {op.label(call)} with {config}"
        result = _result(op, call, functools.partial(estimate, entry), title, timeline)
        results.append({**result, "file": None, "config": str(config)})
    return results


def _result(
    op: Op[Any], call: Call[Any], estimate: Callable[[], Estimate], title: str, timeline: Path | None
) -> Result:
    table = table_for(call.problem.arch)
    result: Result = {**requests.call_fields(op, call), "gpu": table.gpu, "basis": table.basis, "status": "ok"}
    result |= dict.fromkeys(["estimate_us", "estimate_tflops", "bound", "timeline", "message"])
    result |= {"launches": [], "warnings": [], "faults": []}
    try:
        found = estimate()
    except WorkLimitError:
        result |= {"status": "skipped", "message": "the simulator ran out of time; raise --timeout"}
    except UnsupportedError as error:
        result |= {"status": "skipped", "message": str(error)}
    except KERNEL_ERRORS as error:
        fault = as_fault(error)
        result |= {"status": "error", "message": fault.message, "faults": [fault._asdict()]}
    else:
        if found.launches:
            return result | _figures(op.flops(call), found, f"{title}, on {table.gpu}", timeline)
        result |= {"status": "skipped", "message": "it launches no kernel"}
    print(f"{'FAIL' if result['faults'] else 'skipped'} {title}: {result['message']}")
    return result


def _figures(flops: int, found: Estimate, title: str, timeline: Path | None) -> Result:
    tflops = round(flops / found.microseconds / 1e6, 3)
    print(f"{title}: about {found.microseconds:.1f} us" + f", {tflops:.0f} TFLOP/s" * (tflops >= 10))
    for line in (*(line for launch in found.launches for line in _in_words(launch)), *found.warnings):
        print(f"  {line}")
    if timeline:
        write_atomically(timeline, json.dumps({"traceEvents": found.events, "displayTimeUnit": "ns"}).encode())
        print(f"  Open {timeline} in ui.perfetto.dev")
    return {
        "estimate_us": found.microseconds,
        "estimate_tflops": tflops,
        "bound": found.longest.bound._asdict(),
        "launches": _plain(found.launches),
        "warnings": found.warnings,
        "timeline": timeline,
    }


def _plain(value: Any) -> Any:
    """With dicts for named tuples."""
    if hasattr(value, "_asdict"):
        return {name: _plain(field) for name, field in value._asdict().items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _in_words(launch: LaunchEstimate) -> list[str]:
    bound = launch.bound
    lines = [
        f"{launch.name}: {launch.estimate_us:.1f} us at {launch.clock_ghz:.2f} GHz, bound by {_IN_WORDS[bound.kind]}"
        + f" at {bound.place}" * bool(bound.place),
        "  busy: " + ", ".join(f"{unit} {share:.0%}" for unit, share in launch.busy.items()),
    ]
    for role in (role for role in launch.roles if role.does):
        first, last = role.warps[0], role.warps[-1]
        warps = f"{first}-{last}" if last - first == len(role.warps) - 1 > 0 else ",".join(map(str, role.warps))
        lines.append(f"  warp {warps} ({', '.join(role.does)}) waits for {role.waiting:.0%} of its time")
        lines += [f"    {wait.share:4.0%}  {wait.source}  {wait.place}" for wait in role.waits[:_WAITS_SHOWN]]
    return lines

"""Check, tune and time every format on this GPU, and write one file that tells how it went."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

from opengemm.build.toolchain import ToolchainError
from opengemm.cli import requests, tune
from opengemm.cli.anonymity import anonymous_results
from opengemm.cli.answer import Answer
from opengemm.cli.bench import bench_calls
from opengemm.cli.results import ResultsFile, Row, default_path, summarise
from opengemm.estimate.estimator import Estimator
from opengemm.estimate.recording import Entry
from opengemm.estimate.tables import TABLES
from opengemm.ops.registry import find_op
from opengemm.sim import SimulationError
from opengemm.spec.fields import parse_fields
from opengemm.spec.op import Op
from opengemm.spec.problem import Call
from opengemm.tuning.sweep import sweep

# Ragged, decode, middling and large.
_SHAPES = [["300x520x768"], ["16x4096x4096"], ["512x4096x4096"], ["4096x4096x4096"]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    requests.add_problem_flags(parser, "all")
    parser.add_argument("--candidates", type=int, default=24, help="configs per shape (default: %(default)s)")
    parser.add_argument("--output", type=Path, help="the JSON file (default: results/report_<gpu>_<date>.json)")


def _estimate(op: Op[Any], call: Call[Any], row: Row) -> Row:
    """Beside a time, it shows which of the table's rates is wrong. A report is worth sending without it."""
    if row["kernel_us"] and call.problem.arch in TABLES:
        config = op.kernel_for(call.problem).parse_config(call.problem, parse_fields(row["config"]))
        with contextlib.suppress(SimulationError, ToolchainError):
            found = Estimator(Entry.of(op, call, config)).estimate()
            longest = found.longest
            return {
                "estimate_us": found.microseconds,
                "estimate_bound": longest.bound.kind,
                "estimate_ghz": longest.clock_ghz,
            }
    return dict.fromkeys(["estimate_us", "estimate_bound", "estimate_ghz"])


def run(arguments: argparse.Namespace) -> Answer:
    op, (device, gpu) = find_op(arguments.op), requests.required_gpu(arguments)
    if not (arguments.shape or arguments.suite):
        arguments.shape = _SHAPES
    calls = [call for call in requests.requested_calls(arguments, gpu.arch, None) if op.flops(call)]
    results = ResultsFile(arguments.output or default_path("report", gpu), gpu, anonymous_results)

    # The sweep checks every candidate in a worker process, so it survives kernels that have never met this GPU.
    outcome = sweep(op, [call.problem for call in calls], gpu, device, arguments.candidates, tune.TIMEOUT_SECONDS)
    results.more = {"failures": list(outcome.failures.values()), "candidates": outcome.verdicts}
    results.save(aborted=True)
    passed = [(call, None) for call in calls if call.problem not in outcome.failures]
    rows = bench_calls(op, passed, device, results, quick=False, resume=False)

    for row, (call, _) in zip(rows, passed, strict=True):
        row |= _estimate(op, call, row)
    results.save(aborted=False)

    rejected = sum(isinstance(verdict, str) for verdict in outcome.verdicts.values())
    print(f"{rejected} of {len(outcome.verdicts)} candidates were rejected. Please send {results.path} to the project.")
    summary = summarise(rows)
    failed = rejected or outcome.failures or summary["failed"]
    fields = {"env": results.environment, "rows": rows, "summary": summary, "output": results.path}
    return Answer(int(bool(failed)), {**fields, **results.more})

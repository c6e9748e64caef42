"""Tune afresh and store the winners. After an interruption, the same command resumes. It may be started by torchrun."""

import argparse
import functools
from typing import Any

from opengemm.cli import requests
from opengemm.cli.answer import Answer
from opengemm.cli.functions import add_function_flags, requested_function
from opengemm.ops.registry import find_op
from opengemm.spec.fields import format_fields
from opengemm.spec.op import Op
from opengemm.spec.problem import Problem
from opengemm.tuning.farm import farm_sweep
from opengemm.tuning.judge import GpuJudge
from opengemm.tuning.ranks import current_rank
from opengemm.tuning.store import user_store
from opengemm.tuning.sweep import Outcome, sweep

CANDIDATES = 64
TIMEOUT_SECONDS = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    requests.add_problem_flags(parser, "bf16")
    add_function_flags(parser)
    parser.add_argument("--all", action="store_true", help="the same as --suite sweep")
    parser.add_argument("--candidates", type=int, default=CANDIDATES, help="configs per shape (default: %(default)s)")
    parser.add_argument(
        "--timeout", type=float, default=TIMEOUT_SECONDS, help="seconds per config (default: %(default)s)"
    )


def run(arguments: argparse.Namespace) -> Answer | None:
    if arguments.candidates < 1 or not 0 < arguments.timeout < 1e6:
        raise ValueError("--candidates and --timeout must be positive")
    if arguments.all:
        arguments.suite = [*(arguments.suite or []), "sweep"]
    op, rank, function = find_op(arguments.op), current_rank(), requested_function(arguments)
    if function and rank:
        raise ValueError("--function is tuned by one process; start it without torchrun")
    device, gpu = requests.required_gpu(arguments, rank.local_number if rank else None)
    if function:
        work = [(launch.op, [launch.call.problem]) for launch in function.launches(gpu.arch)]
    else:
        calls = [call for call in requests.requested_calls(arguments, gpu.arch, None) if op.flops(call)]
        work = [(op, list(dict.fromkeys(call.problem for call in calls)))]
    tune = functools.partial(farm_sweep, rank) if rank else sweep
    outcomes = [tune(*each, gpu, device, arguments.candidates, arguments.timeout, GpuJudge) for each in work]
    if rank and rank.number:
        return None
    failures = [failure for outcome in outcomes for failure in outcome.failures.values()]
    for failure in failures:
        print(f"FAIL {failure}")
    print(f"{sum(len(outcome.winners) for outcome in outcomes)} configs stored in {user_store()}")
    results = [
        _result(op, x, outcome) for (op, problems), outcome in zip(work, outcomes, strict=True) for x in problems
    ]
    fields = {"gpu": gpu.name, "store": user_store(), "ranks": rank.total if rank else 1, "results": results}
    return Answer(1 if failures else 0, fields)


def _result(op: Op[Any], problem: Problem, outcome: Outcome) -> dict[str, Any]:
    entry = outcome.winners.get(problem)
    return {
        **requests.call_fields(op, op.typical_call(problem)),
        "status": "ok" if entry else "error",
        "config": entry and format_fields(entry["config"]),
        "kernel_us": entry and entry["measured"]["us"],
        "message": outcome.failures.get(problem),
    }

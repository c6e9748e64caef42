#!/usr/bin/env python3
"""Runs the microbenchmarks behind Hopper's table of rates, and times the kernels that estimates are judged on."""

import argparse
import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import estimate_suite
import microbenchmarks

from opengemm.build.cache import build_library
from opengemm.cli.results import environment
from opengemm.spec.gpu import gpu_of, local_device
from opengemm.verify.worker import Worker, WorkerLost

_SECONDS_EACH = 10
_MOST_FAILURES = 3  # of one part, since each costs a new process


def _ask_each(
    worker: Worker, make: Callable[[], object], method: str, questions: list[Any], answers: list[Any]
) -> None:
    """Appends each answer, or why there is none."""
    failures = 0
    for index, question in enumerate(questions):
        try:
            if index == 0 or not worker.is_running:
                worker.hold(make)
            answers.append(worker.ask(method, question, seconds=_SECONDS_EACH))
        except WorkerLost as error:
            print(f"{question}: {error}")
            answers.append(str(error))
            if (failures := failures + 1) == _MOST_FAILURES:
                return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, nargs="?", help="the JSON file; without one, it only compiles")
    parser.add_argument("--suite", nargs="*", default=[], choices=["edits", *estimate_suite.SUITES])
    arguments = parser.parse_args()
    rows = [(suite, case) for suite in arguments.suite for case in estimate_suite.cases_of(suite)]
    cases = [case for _, case in rows]
    for source in (microbenchmarks.source(), *(case.source for case in cases)):
        build_library(source)
    if arguments.output is None:
        return
    device = local_device()
    if device is None or (gpu := gpu_of(device)).arch != estimate_suite.ARCH:
        parser.error("measuring needs a Hopper GPU")
    benchmarks, document = microbenchmarks.benchmarks(gpu.sms), {"env": environment(gpu)}
    parts = {
        "benchmarks": (microbenchmarks.Runner, "measure", list(benchmarks.values())),
        "usable_sms": (microbenchmarks.Runner, "usable_sms", list(range(1, 9))),
        "kernels": (estimate_suite.Timer, "time", cases),
    }
    with contextlib.closing(Worker(device)) as worker:
        for part, (make, method, questions) in parts.items():
            answers: list[Any] = []
            _ask_each(worker, make, method, questions, answers)
            if part == "kernels":
                timed = zip(rows, answers, strict=False)
                document[part] = [{"suite": suite, **case._asdict(), "measured": one} for (suite, case), one in timed]
            else:
                document[part] = dict(zip(benchmarks if part == "benchmarks" else questions, answers, strict=False))
            arguments.output.write_text(json.dumps(document, indent=1))
            print(f"{part}: {sum(not isinstance(answer, str) for answer in answers)} of {len(questions)}", flush=True)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Compares estimates with measured times: those of measure_for_estimates.py, or of the candidates of some problems.
Needs no GPU."""

import argparse
import collections
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from estimate_suite import Case

from opengemm.estimate.estimator import Estimator

_FAMILIES = {"gemm": "GEMM", "attn": "Attention", "": "Row kernels"}  # by a part of the operator's name

Times = dict[Case, tuple[float, float]]  # measured, and estimated


def _groups_of(case: Case) -> tuple[str, str]:
    return next(family for part, family in _FAMILIES.items() if part in case.op), "All"


def _measurements(document: dict[str, Any]) -> Iterator[tuple[str, Case, float]]:
    """Each with its suite."""
    for row in document.get("kernels", ()):
        suite, measured = row.pop("suite"), row.pop("measured")
        case = Case(**row | {"shape": tuple(row["shape"])})
        if isinstance(measured, str):
            print(f"{case} was not timed: {measured}")
        else:
            yield suite, case, measured["us"]
    for row in document.get("problems", ()):
        for config, microseconds in row["us"].items():
            yield row["suite"], Case(row["op"], row["dtype"], tuple(row["shape"]), row["options"], config), microseconds


def _print_errors(times: Times) -> None:
    errors = collections.defaultdict(list)
    for case, (measured, estimated) in times.items():
        for group in _groups_of(case):
            errors[group].append(abs(estimated / measured - 1))
    print("\n| Kernels | Count | Median error | Within 25 % | Worst |\n|---|--:|--:|--:|--:|")
    for group in (group for group in (*_FAMILIES.values(), "All") if group in errors):
        own = errors[group]
        within = sum(error <= 0.25 for error in own) / len(own)
        print(f"| {group} | {len(own)} | {statistics.median(own):.1%} | {within:.0%} | {max(own):.0%} |")


def _print_choices(times: Times) -> None:
    """How much of the fastest config's speed the one has that is estimated fastest."""
    problems, shares = collections.defaultdict(list), collections.defaultdict(list)
    for case, pair in times.items():
        problems[case._replace(config="")].append(pair)
    for problem, pairs in problems.items():
        for group in _groups_of(problem):
            shares[group].append(min(pairs)[0] / min(pairs, key=lambda pair: pair[1])[0])
    print("\n| First choices | Problems | Geomean | Lowest |\n|---|--:|--:|--:|")
    for group in (group for group in (*_FAMILIES.values(), "All") if group in shares):
        own = shares[group]
        print(f"| {group} | {len(own)} | {statistics.geometric_mean(own):.3f} | {min(own):.2f} |")


def _print_edits(times: Times) -> None:
    print("\n| Edit | Measured | Estimated |\n|---|--:|--:|")
    for case, after in times.items():
        if case.edit and (before := times.get(case._replace(edit=""))):
            print(f"| {case.edit} | {after[0] / before[0]:.2f} | {after[1] / before[1]:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measured", type=Path, help="the JSON file")
    suites: dict[str, Times] = collections.defaultdict(dict)
    longest = 0.0
    for suite, case, measured in _measurements(json.loads(parser.parse_args().measured.read_text())):
        estimator, began = Estimator(case.entry), time.process_time()
        estimated = estimator.estimate().microseconds
        longest, suites[suite][case] = max(longest, time.process_time() - began), (measured, estimated)
        print(f"{measured:8.1f} {estimated:8.1f} {estimated / measured - 1:+5.0%} ", *filter(None, case), flush=True)
    if "development" in suites and "held_out" in suites:
        suites["both"] = suites["development"] | suites["held_out"]
    for suite, times in suites.items():
        print(f"\n## {suite}")
        for show in (_print_edits,) if suite == "edits" else (_print_errors, _print_choices):
            show(times)
    print(f"\nThe slowest estimate took {longest:.1f} s")


if __name__ == "__main__":
    main()

"""The estimator against what was measured on an H200."""

import functools
import json
import runpy

import pytest

from opengemm.estimate.estimator import Estimator
from tests.conftest import ROOT

SUITE = runpy.run_path(str(ROOT / "scripts" / "estimate_suite.py"))
MEASURED = json.loads((ROOT / "docs" / "estimates-h200.json").read_text())


def measured_us(case):
    fields = {**case._asdict(), "shape": list(case.shape), "suite": "edits"}
    (row,) = (row for row in MEASURED["kernels"] if fields.items() <= row.items())
    return row["measured"]["us"]


@functools.cache
def estimated_us(case):
    return Estimator(case.entry).estimate().microseconds


@pytest.mark.parametrize("edit", SUITE["EDITS"])
def test_an_edit_moves_the_estimate_as_it_moved_the_time(edit):
    before = SUITE["EDITS"][edit][0]
    after = before._replace(edit=edit)
    measured, estimated = (
        microseconds(after) / microseconds(before) - 1 for microseconds in (measured_us, estimated_us)
    )
    assert abs(measured) > 0.05
    assert estimated * measured > 0


def test_hoppers_table_is_what_the_microbenchmarks_give(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    fitted = runpy.run_path(str(ROOT / "scripts" / "fit_rates.py"))["table_from"](MEASURED | {"kernels": None})
    assert fitted == json.loads((ROOT / "opengemm" / "estimate" / "h200.json").read_text())

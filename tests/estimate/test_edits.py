"""Edits of a kernel's text move its estimate the way that they moved its time on an H200."""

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
    measured, estimated = (microseconds(after) / microseconds(before) - 1 for microseconds in (measured_us, estimated_us))
    assert min(abs(measured), abs(estimated)) > 0.02
    assert (estimated > 0) == (measured > 0)

"""Pruning a template changes only how long Jinja takes."""

from opengemm.codegen import render
from opengemm.codegen.pruning import pruned
from tests.blackwell_cases import BLACKWELL_CASES
from tests.cases import HOPPER_CASES
from tests.feature_cases import FEATURE_CASES


def test_flags_are_decided_and_other_conditions_are_left():
    template = "//% if off\na\n//% elif x > 1\nb\n//%  if not on.flag\nc\n//%  else\nd\n//%  endif\n//% endif\ne\n"
    assert pruned(template, {"off": 0, "on": {"flag": 1}}) == "//% if x > 1\nb\nd\n//% endif\ne\n"


def test_every_case_renders_as_it_would_unpruned(monkeypatch):
    cases = HOPPER_CASES + BLACKWELL_CASES + FEATURE_CASES
    sources = [render.jit_source(case.op, case.call(), case.config).cu for case in cases]
    monkeypatch.setattr(render, "pruned", lambda template, _: template)
    assert [render.jit_source(case.op, case.call(), case.config).cu for case in cases] == sources

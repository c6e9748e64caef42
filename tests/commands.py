"""Runs the command line as a program that reads its JSON would."""

import json
import re

import pytest

from opengemm.cli import main
from tests.conftest import ROOT

DOCUMENTED_FIELDS = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "json.md").read_text()))


def fields_of(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return {*(value if isinstance(value, dict) else ()), *(name for child in children for name in fields_of(child))}


def parse_answer(stdout, exit_code):
    """All of stdout must be one object of strict JSON, with only documented fields."""
    answer = json.loads(stdout, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))
    assert (answer["exit_code"], answer["ok"]) == (exit_code, exit_code == 0)
    assert fields_of(answer) <= DOCUMENTED_FIELDS
    return answer


def ask(capfd, *words):
    capfd.readouterr()
    exit_code = main([*(piece for word in words for piece in str(word).split()), "--json"])
    return parse_answer(capfd.readouterr().out, exit_code)

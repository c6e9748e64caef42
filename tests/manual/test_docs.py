"""The README and the docs: their examples run, their commands parse and their links lead somewhere."""

import argparse
import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest

from opengemm import cli
from opengemm.ops.registry import OPS
from tests.commands import ask
from tests.conftest import ROOT

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != "extending.md"])
def test_a_pages_examples_run_in_order(page, quick_device):
    program = "\n".join(blocks(page, "python")).replace('"cuda"', f'"{quick_device.type}"')
    exec(compile(program, page, "exec"), names := {})
    assert names.keys() & {"og", "ks"}


def test_an_operator_can_be_added_as_the_docs_say(tmp_path):
    (module,), (template, *_) = blocks("extending.md", "python"), blocks("extending.md", "cpp")
    (tmp_path / "softsign.cuh.j2").write_text(template)
    (tmp_path / "softsign.py").write_text(f"""{module}
import torch
with og.simulator("sm_80"):
    print(softsign(torch.tensor([-3.0, 0, 1])).tolist())
""")
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    assert subprocess.check_output([sys.executable, "softsign.py"], text=True, env=environment) == "[-0.75, 0.0, 0.5]\n"


@pytest.mark.exhaustive
def test_the_command_lines_example_runs(capfd):
    (example,) = (block for block in blocks("commands.md", "sh") if block.startswith("opengemm"))
    answers = [ask(capfd, line.removeprefix("opengemm ")) for line in example.splitlines()]
    assert [answer["exit_code"] for answer in answers] == [0] * len(answers)


@pytest.mark.parametrize("page", PAGES)
def test_every_command_parses(page):
    parser = cli._parser(argparse.ArgumentParser)
    for line in re.findall(r"(?:^|[ `])opengemm ([a-z]+ +-[^`\n]*)", PAGES[page].read_text(), re.M):
        assert parser.parse_args(shlex.split(line, comments=True)).command == line.split()[0]


def anchors(path):
    prose = re.sub(r"```.*?```", "", path.read_text(), flags=re.S)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_one_place(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", PAGES[page].read_text()):
        path = PAGES[page].parent / (target or page)
        assert path.exists() and (not anchor or anchors(path).count(anchor) == 1), f"{target}#{anchor}"


def test_the_list_of_operators_is_whole_and_current():
    page = PAGES["operators.md"].read_text()
    script = runpy.run_path(str(ROOT / "scripts" / "write_operators_page.py"))
    assert script["regenerated"](page) == page, "run scripts/write_operators_page.py"
    listed = {name.rstrip("_") for name in re.findall(r"^- `og\.(\w+)", page, re.M)}
    assert OPS.keys() - listed == {"gemm", "grouped_gemm", "gemm_dynamic_k"}
    assert listed - OPS.keys() == {"fused_linear_cross_entropy", "global_grad_norm"}

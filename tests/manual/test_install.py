"""Each way of installing brings all that a kernel needs."""

import json
import os
import shutil
import subprocess
import sys
import venv

import pytest
import torch

from tests.conftest import ROOT

pytestmark = pytest.mark.exhaustive


def run(*command, **options):
    return subprocess.check_output([*map(str, command)], text=True, **options)


def assert_it_checks_a_product(prefix, environment):
    command = [prefix / "bin" / "opengemm", "check", "--dtype", "bf16", "--shape", 128, 128, 128, "--json"]
    answer = run(*command, cwd=prefix / "bin", env=environment)
    assert [result["status"] for result in json.loads(answer)["results"]] == ["ok"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    checkout = tmp_path_factory.mktemp("install") / "checkout"
    leftovers = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "dist")
    shutil.copytree(ROOT, checkout, symlinks=True, ignore=leftovers)
    run("git", "init", "--quiet", cwd=checkout)
    run("git", "add", ".", cwd=checkout)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "All", cwd=checkout)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=checkout)
    wheel, sdist = (next(checkout.glob(f"dist/*.{suffix}")) for suffix in ("whl", "tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{checkout.as_uri()}"}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_it_installs_whole_and_checks_a_product(kind, sources, tmp_path):
    """With this environment's dependencies."""
    flags = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *flags, "--target", tmp_path, sources[kind])

    def files_in(folder):
        paths = (path for path in (folder / "opengemm").rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {path.relative_to(folder) for path in paths}

    assert files_in(tmp_path) == files_in(ROOT)
    assert_it_checks_a_product(tmp_path, os.environ | {"PYTHONPATH": str(tmp_path)})


@pytest.mark.skipif(not os.environ.get("OPENGEMM_TEST_DOWNLOADS"), reason="downloads a torch, of several gigabytes")
@pytest.mark.parametrize("requirement", ["torch", f"torch=={torch.__version__.partition('+')[0]}"])
def test_a_clean_environment_needs_only_nvidias_compiler_wheels(requirement, sources, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")  # or pip would find the checkout, and install nothing
    venv.create(tmp_path, with_pip=True)
    run(tmp_path / "bin" / "pip", "install", "--quiet", "--no-compile", requirement, f"{sources['wheel']}[nvcc]")
    bare = {"PATH": os.defpath, "HOME": str(tmp_path)}
    assert_it_checks_a_product(tmp_path, bare)
    findings = json.loads(run(tmp_path / "bin" / "opengemm", "doctor", "--json", env=bare))["findings"]
    assert any(each["name"] == "compiler" and str(tmp_path) in each["detail"] for each in findings)

"""Each way of installing brings all that a kernel needs. The dependencies are this environment's."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.exhaustive


def run(*command, **options):
    return subprocess.check_output([*map(str, command)], text=True, **options)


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
    flags = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *flags, "--target", tmp_path, sources[kind])

    def files_in(folder):
        paths = (path for path in (folder / "opengemm").rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {path.relative_to(folder) for path in paths}

    assert files_in(tmp_path) == files_in(ROOT)
    command = [tmp_path / "bin" / "opengemm", "check", "--dtype", "bf16", "--shape", 128, 128, 128, "--json"]
    answer = run(*command, cwd=tmp_path / "bin", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert [result["status"] for result in json.loads(answer)["results"]] == ["ok"]

"""Programs written against a release keep working, and what was stored with one still opens."""

import inspect
import shutil

import pytest
import torch

import opengemm as og
from opengemm.ops.registry import OPS
from opengemm.spec.fields import to_fields
from opengemm.spec.gpu import Gpu
from opengemm.tuning.store import parse_entry, read_entries, stored_config
from tests.commands import ask
from tests.released import FOLDER, STORES, interface


def test_the_interface_is_all_that_was_pinned_and_all_of_it_is_pinned():
    pinned, now = interface.pinned(), interface.facts()
    assert sorted(pinned - now) == [], "a release promised these"
    assert sorted(now - pinned) == [], "if these are meant to be public, run: python -m tests.released.interface"


def test_an_editor_finds_each_public_name_with_its_types_and_docstring():
    imports = inspect.getsource(og).partition("__all__")[0].replace(",", " ").split()
    assert set(og.__all__) <= set(imports)  # an editor runs nothing, so it sees only these
    for name, value in interface.public_objects(og):
        assert value.__doc__, name
        if inspect.isfunction(value):
            signature = inspect.signature(value)
            assert signature.empty not in [
                signature.return_annotation,
                *(p.annotation for p in signature.parameters.values()),
            ]


@pytest.mark.parametrize("path", STORES, ids=lambda path: path.parent.name)
def test_every_entry_of_a_released_store_is_found_as_it_was_stored(path, store):
    store.parent.mkdir()
    shutil.copy(path, store)
    for entry in read_entries(path):
        op, problem, _ = parse_entry(entry, OPS)
        assert to_fields(problem) == entry["problem"]
        assert to_fields(stored_config(op, problem, Gpu(entry["gpu"], problem.arch, entry["sms"]))) == entry["config"]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/*.cu")), ids=lambda path: "/".join(path.parts[-2:]))
def test_a_released_pair_still_runs(path, capfd):
    assert [result["status"] for result in ask(capfd, "check", path)["results"]] == ["ok"]


def test_a_released_product_still_runs_from_python():
    x = torch.ones(16, 64, dtype=torch.bfloat16)
    with og.simulator("sm_90a"):
        assert og.run_kernel(FOLDER / "0.1.0" / "product.cu", x, x).unique().tolist() == [64]

"""Whole models, as each format's own library quantises them. Each runs where that library is installed."""

import importlib.metadata

import pytest

import opengemm as og

pytest.importorskip("transformers")
from tests.checkpoints.samples import assert_same_values
from tests.checkpoints.writers import WRITERS, llama, write


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", WRITERS)
def test_every_layer_has_the_values_that_its_library_gives(kind, tmp_path):
    if not any(importlib.metadata.distributions(name=WRITERS[kind][0])):
        pytest.skip(f"needs {WRITERS[kind][0]}")
    values = write(kind, llama(256), tmp_path)
    model = og.nn.from_pretrained(tmp_path, device="cpu")
    assert len(values) == 7
    for name, theirs in values.items():
        assert_same_values(kind, model.get_submodule(name).weight.dequantize(), theirs)

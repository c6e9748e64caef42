"""The configs of traced functions and the checkpoints that a release wrote, and its pairs as Python runs them."""

import shutil

import pytest
import torch
import transformers

import opengemm as og
from opengemm.spec.fields import to_fields
from opengemm.tuning.store import read_entries, stored_config
from tests.commands import ask
from tests.released import FOLDER, stored


def each_released(pattern):
    paths = sorted(FOLDER.glob(f"*/{pattern}"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(FOLDER)))


@each_released("traced_configs.json")
def test_the_same_functions_find_every_config_of_theirs(path, store):
    store.parent.mkdir()
    shutil.copy(path, store)
    found = [stored_config(op, problem, stored.GPU) for problem, op in stored.traced_problems().items()]
    assert [to_fields(config) for config in found if config] == [entry["config"] for entry in read_entries(path)]


@each_released("traced_configs.json")
def test_a_merge_keeps_them_and_calls_none_unused(path, capfd, store):
    answer = ask(capfd, "merge", path)
    assert (answer["unusable"], answer["invalid"]) == (0, [])
    assert read_entries(store) == read_entries(path)


@each_released("attention.cu")
def test_a_pair_takes_the_mods_that_it_was_emitted_for(path):
    arguments, mods = stored.attention_arguments(), stored.mods()
    with og.simulator("sm_90a"):
        torch.testing.assert_close(og.run_kernel(path, *arguments, **mods), og.flash_attn(*arguments, **mods))


@each_released("*/values.pt")
def test_a_checkpoint_loads_with_its_values(path):
    plain = transformers.AutoModelForCausalLM.from_pretrained(path.parent)
    for model in (plain, og.nn.from_pretrained(path.parent, device="cpu")):
        assert model.model.layers[0].self_attn.q_proj.format == stored.CHECKPOINTS[path.parent.name]
        torch.testing.assert_close(og.nn.dequantize(model).state_dict(), torch.load(path), rtol=0, atol=0)

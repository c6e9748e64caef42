"""A model that holds codes goes through `save_pretrained` and transformers' own `from_pretrained`."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

import opengemm as og
from tests.checkpoints.samples import checkpoint
from tests.checkpoints.writers import llama, set_config
from tests.conftest import ROOT
from tests.pytorch.families import CAUSAL, SEQ2SEQ, tiny, tokens
from tests.pytorch.test_swapping import swap


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "family, format, options",
    [
        ("llama", "int4", {}),
        ("llama", "int4", {"group_size": 48, "zero_points": True, "skip": "*.q_proj"}),
        ("llama", "fp8_frozen", {}),
        ("gpt_neox", "mxfp4", {}),
        ("gpt2", "e4m3", {}),
        ("t5", "nvfp4", {}),
    ],
)
def test_codes_come_back_as_they_were(family, format, options, tmp_path):
    kind = SEQ2SEQ if family == "t5" else CAUSAL
    swap(model := tiny(family, kind), format, **options)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_same_state(kind.from_pretrained(tmp_path), model)
    assert_same_state(og.nn.from_pretrained(tmp_path, device="cpu"), model)


def test_a_loaded_model_runs_and_can_be_accelerated_and_saved_again(tmp_path, quick_device):
    model, ids = og.nn.accelerate(llama().to(quick_device), "int4"), tokens(1, 5, quick_device)
    model.save_pretrained(tmp_path / "first")
    loaded = og.nn.accelerate(CAUSAL.from_pretrained(tmp_path / "first").to(quick_device), "int4")
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    loaded.save_pretrained(tmp_path / "second")
    assert_same_state(CAUSAL.from_pretrained(tmp_path / "second").to(quick_device), model)


@pytest.mark.parametrize("kind", ["gptq_act_order", "fp8_blocks", "modelopt_nvfp4"])
def test_another_librarys_codes_are_saved_as_ours(kind, tmp_path):
    checkpoint(kind, tmp_path / "theirs")
    (model := og.nn.from_pretrained(tmp_path / "theirs", device="cpu")).save_pretrained(tmp_path / "ours")
    loaded = CAUSAL.from_pretrained(tmp_path / "ours")
    assert_same_state(loaded, model)
    torch.testing.assert_close(*(og.nn.dequantize(each).state_dict() for each in (loaded, model)), rtol=0, atol=0)


def test_an_included_head_is_tied_again(tmp_path):
    swap(model := llama(tie_word_embeddings=True), "int4", include="lm_head")
    model.save_pretrained(tmp_path)
    assert_same_state(loaded := CAUSAL.from_pretrained(tmp_path), model)
    assert og.nn.dequantize(loaded).lm_head.weight is loaded.model.embed_tokens.weight


def test_a_dequantised_model_is_saved_as_a_plain_one(tmp_path):
    swap(model := llama(), "int4")
    og.nn.dequantize(model).save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


def test_codes_of_another_size_are_refused(tmp_path):
    swap(model := llama(), "int4")
    model.save_pretrained(tmp_path)
    set_config(tmp_path, intermediate_size=128)
    with pytest.raises(ValueError, match=r"proj.weight: the checkpoint's codes are .* its config asks for"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "imports",
    [
        "import opengemm; assert 'transformers' not in sys.modules; import transformers",
        pytest.param("import transformers.modeling_utils, opengemm", marks=pytest.mark.exhaustive),
        pytest.param("import opengemm.nn.checkpoints.quantizer, transformers", marks=pytest.mark.exhaustive),
    ],
)
def test_importing_opengemm_is_all_that_transformers_needs(imports, tmp_path):
    swap(model := llama(), "int4")
    model.save_pretrained(tmp_path)
    loaded = f"transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})"
    program = f"import sys; {imports}; print({loaded}.model.layers[0].mlp.up_proj.format)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    assert subprocess.check_output([sys.executable, "-c", program], text=True, env=environment) == "int4\n"

"""Quantised models of `transformers`, with `peft`."""

import copy

import pytest
import torch

import opengemm as og
from tests.pytorch.test_llama import WIDTH, llama, transformers
from tests.pytorch.test_quantized_weight import error_of
from tests.pytorch.test_swapping import coded, swap

peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")

TOKENS = torch.arange(16).view(2, 8)


def with_values_of(model, floats):
    """`floats`, given the values of the model's codes."""
    with torch.no_grad():
        for name in coded(model):
            floats.get_submodule(name).weight.copy_(model.get_submodule(name).weight.dequantize())
    return floats


def tiny(family, **sizes):
    config = transformers.AutoConfig.for_model(family, vocab_size=96, hidden_size=WIDTH, num_hidden_layers=1, **sizes)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return kind.from_config(config).eval()


FAMILIES = {
    "gpt2": {"num_attention_heads": 2},
    "mamba": {"state_size": 4},
    "t5": {"d_ff": 64, "num_heads": 2, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    "qwen3_moe": {"num_attention_heads": 4, "num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
}


@torch.no_grad()
@pytest.mark.parametrize("format, error", [("int4", 0.01), ("fp8_frozen", 0.08)])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_f32_model_gives_the_logits_of_its_values(family, format, error, references):
    original = tiny(family, **FAMILIES[family])
    report = swap(model := copy.deepcopy(original), format)
    assert "output heads, unless named in include=: lm_head" in report and len(coded(model)) >= 4
    assert family != "qwen3_moe" or "stacked experts: model.layers.0.mlp.experts" in report
    model.tie_weights(), model.init_weights()
    got, wanted = (each(TOKENS, labels=TOKENS).logits for each in (model, with_values_of(model, original)))
    assert error_of(got, wanted) < error


@torch.no_grad()
@pytest.mark.parametrize("include", [(), "lm_head"])
def test_a_tied_head_is_tied_and_resized_again(include, references):
    swap(model := tiny("gpt2", **FAMILIES["gpt2"]), "e4m3", include=include)
    before = model(TOKENS).logits
    model.tie_weights()
    assert torch.equal(model(TOKENS).logits, before) and ("lm_head" in coded(model)) == bool(include)
    model.resize_token_embeddings(100)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert error_of(model(TOKENS).logits[..., :96], before) < 0.04


@pytest.mark.parametrize("format", ["fp8_frozen", "e4m3", "int4"])
def test_a_saved_model_is_refused_as_floats_and_loads_once_swapped(format, tmp_path):
    swap(model := llama("cpu", layers=1), format)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):  # as it is without opengemm
        type(model).from_pretrained(tmp_path, config=llama("cpu", layers=1).config)
    swap(restored := type(model)(model.config), format)
    safetensors.load_model(restored, tmp_path / "model.safetensors")
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)
    og.nn.dequantize(model).save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("family, format, use_dora", [("llama", "e4m3", False), ("gpt2", "int4", True)])
def test_an_adapter_trains_over_codes_and_merges_only_into_floats(family, format, use_dora, safe_merge, references):
    original = llama("cpu", layers=1) if family == "llama" else tiny(family, **FAMILIES[family])
    swap(base := copy.deepcopy(original), format)
    config, models = peft.LoraConfig(target_modules="all-linear", use_dora=use_dora, init_lora_weights=False), []
    for each in (with_values_of(base, original), base):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(each, copy.deepcopy(config)).eval())
        models[-1](TOKENS, labels=TOKENS).loss.backward()
    wanted, got = (torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]) for each in models)
    assert error_of(got, wanted) < 0.03

    model, logits = models[1], models[0](TOKENS).logits
    with pytest.raises(RuntimeError, match=r"opengemm refuses .* of \S+\.0\..*og\.nn\.dequantize"):
        model.merge_adapter(safe_merge=safe_merge)
    og.nn.dequantize(model).merge_adapter(safe_merge=safe_merge)
    model.unmerge_adapter()
    assert error_of(model.merge_and_unload(safe_merge=safe_merge)(TOKENS).logits, logits) < 1e-4


def test_adapters_stay_trainable():
    model = peft.get_peft_model(llama("cpu", layers=1), peft.LoraConfig(modules_to_save=["up_proj"]))
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert "adapters" in swap(model, "int4") and len(coded(model)) == 7
    assert [name for name, parameter in model.named_parameters() if parameter.requires_grad] == trainable

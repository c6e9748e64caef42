"""int4 is fitted to the inputs that random tokens give a model's layers."""

import copy
import pydoc_data.topics

import pytest
import torch

import opengemm as og
from tests.pytorch.test_llama import transformers
from tests.pytorch.test_quantized_models import FAMILIES, tiny, with_values_of
from tests.pytorch.test_quantized_weight import error_of
from tests.pytorch.test_swapping import coded, swap

LOUD = 7


def with_a_loud_channel(family, **sizes):
    model = tiny(family, **FAMILIES.get(family, {"num_attention_heads": 2, "intermediate_size": 64}), **sizes)
    for name, parameter in model.named_parameters():
        if name.endswith("weight") and parameter.ndim == 1:
            parameter.data[LOUD] = 50
    return model


def error_at_the_loud_channel(model, original, name):
    got, wanted = (each.get_submodule(name).weight.float() for each in (model, original))
    return error_of(
        *(each.select(int(isinstance(original.get_submodule(name), torch.nn.Linear)), LOUD) for each in (got, wanted))
    )


@torch.no_grad()
@pytest.mark.parametrize(
    "family, sizes, name",
    [
        ("llama", {}, "model.layers.0.mlp.up_proj"),
        ("gpt2", {"n_positions": 40}, "transformer.h.0.attn.c_attn"),
        ("roberta", {"max_position_embeddings": 66}, "roberta.encoder.layer.0.intermediate.dense"),
        ("t5", {}, "decoder.block.0.layer.1.EncDecAttention.k"),
    ],
)
def test_a_loud_channel_gets_exact_weights(family, sizes, name):
    original = with_a_loud_channel(family, **sizes)
    swap(torch.nn.ModuleList([model := copy.deepcopy(original)]), "int4")
    assert error_at_the_loud_channel(model, original, name) < 0.025
    model.get_submodule(name).weight.copy_(original.get_submodule(name).weight)
    assert error_at_the_loud_channel(model, original, name) > 0.07


def test_it_leaves_no_trace_and_gives_the_same_codes_each_time():
    models = [tiny("gpt2", **FAMILIES["gpt2"]).train()]
    models[0].transformer.drop.eval()
    models.append(copy.deepcopy(models[0]))
    modes = [each.training for each in models[0].modules()]
    for seed, model in enumerate(models):
        state = torch.manual_seed(seed).get_state()
        swap(model, "int4")
        assert torch.equal(state, torch.get_rng_state()) and modes == [each.training for each in model.modules()]
        assert not any(each._forward_pre_hooks for each in model.modules())
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_a_model_that_needs_more_than_tokens_is_rounded_with_a_warning():
    model = with_a_loud_channel("llama")
    layer = model.model.layers[0].mlp.up_proj
    nearest = og.prepare_weight(layer.weight).dequantize()
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: {}["pixels"])
    with pytest.warns(og.OpenGemmWarning, match="3 layers are rounded to the nearest.*KeyError: 'pixels'"):
        og.nn.swap_modules(model, "int4", skip="lm_head")
    assert torch.equal(layer.weight.dequantize(), nearest)


@pytest.mark.exhaustive
@torch.no_grad()
def test_a_pretrained_model_stays_good_in_the_default_int4():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = pydoc_data.topics.topics["specialnames"][:8000]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :768]
    before = original(tokens, labels=tokens).loss.exp()
    swap(model := copy.deepcopy(original), "int4")
    assert len(coded(model)) == 7 * original.config.num_hidden_layers
    assert sum(each.nbytes for each in model.buffers()) * 8 / (30 * 576 * 6144) < 4.4
    assert with_values_of(model, original)(tokens, labels=tokens).loss.exp() < 1.3 * before

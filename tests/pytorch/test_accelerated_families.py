"""Accelerated models of many families give the stock models' results."""

import copy
import pickle

import pytest
import torch
import transformers

import opengemm as og
from opengemm.messages import OpenGemmWarning
from opengemm.nn.hugging_face.step import idle_steps
from tests.pytorch.families import PLAIN, SEQ2SEQ, Trio, gradients, padded, tiny, tokens

pytestmark = pytest.mark.filterwarnings("error::opengemm.messages.OpenGemmWarning")

WINDOW = {"sliding_window": 4}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
# Rounding may change a token's choice among experts, which would hide all else. So each token takes them all.
EVERY_EXPERT = {"num_experts_per_tok": 4}
DENSE = {
    **{x: {} for x in ("llama", "gpt2", "phi3", "qwen2", "qwen3", "olmo2", "granite", "cohere", "gpt_neox", "phi")},
    **dict.fromkeys(("gemma2", "gemma3_text", "mistral", "starcoder2"), WINDOW),
    "opt": {"word_embed_proj_dim": 128},
}
SPARSE = {
    **dict.fromkeys(("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe"), EVERY_EXPERT),
    "gpt_oss": EVERY_EXPERT | WINDOW,
    "deepseek_v3": EVERY_EXPERT
    | LATENT
    | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "num_key_value_heads": 4, "head_dim": 16},
}
QUICK = ("llama", "gpt2", "gemma3_text", "gpt_oss", "bert", "t5", "vit", "mixtral")


def cases(families):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.exhaustive) for name in families]


@pytest.mark.parametrize("family", cases(DENSE | SPARSE))
def test_a_decoder_agrees_whatever_the_padding(family, quick_device, capsys):
    trio = Trio(tiny(family, **(DENSE | SPARSE)[family]), quick_device)
    log = capsys.readouterr().err
    assert "x attention" in log and ("x experts" in log) == (family in SPARSE)
    assert {k: x.shape for k, x in trio.ours.state_dict().items()} == {
        k: x.shape for k, x in trio.stock.state_dict().items()
    }
    left, right = (padded(side, device=quick_device) for side in ("left", "right"))
    with torch.no_grad():
        trio.assert_agree(lambda model: model(tokens(2, 9, quick_device)).logits)
        trio.assert_agree(lambda model: model(**left).logits[left["attention_mask"] == 1])
    labels = right["input_ids"].masked_fill(right["attention_mask"] == 0, -100)
    trio.assert_agree(lambda model: gradients(model, model(**right, labels=labels).loss))
    trio.assert_generation_agrees(left, new=4)
    assert idle_steps[trio.ours]._steps[0][1].operations


@pytest.mark.parametrize("family", cases(("bert", "roberta", "distilbert", "modernbert", "electra")))
def test_an_encoder_agrees_on_a_padded_batch(family, quick_device, capsys):
    changes = {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2} if family == "modernbert" else {}
    trio = Trio(tiny(family, transformers.AutoModelForMaskedLM, **changes), quick_device)
    assert "x attention" in capsys.readouterr().err
    inputs = padded("right", device=quick_device)
    seen = inputs["attention_mask"] == 1
    trio.assert_agree(lambda model: model(**inputs).logits[seen])
    labels = inputs["input_ids"].masked_fill(~seen, -100)

    def results(model):
        outputs = model(**inputs, labels=labels)
        found = gradients(model, outputs.loss)
        if outputs.loss.dtype != torch.float32:  # the model's own sum in bf16, whose rounding dwarfs the logits' error
            found["loss"] = torch.nn.functional.cross_entropy(outputs.logits.float().mT, labels)
        return found

    trio.assert_agree(results)


@pytest.mark.parametrize("family", cases(("t5", "bart")))
@torch.no_grad()
def test_an_encoder_decoder_agrees(family, quick_device):
    trio = Trio(tiny(family, SEQ2SEQ, decoder_start_token_id=1), quick_device)
    inputs, targets = padded("right", device=quick_device), tokens(3, 5, quick_device)
    trio.assert_agree(lambda model: model(**inputs, decoder_input_ids=targets).logits)
    made = trio.ours.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    trio.assert_agree(
        lambda model: (
            torch.stack(made.logits, 1)
            if model is trio.ours
            else model(**inputs, decoder_input_ids=made.sequences[:, :-1]).logits.float()
        )
    )


@pytest.mark.parametrize("family", cases(("vit", "dinov2", "clip_vision_model")))
@torch.no_grad()
def test_a_vision_model_agrees(family, quick_device):
    trio, pixels = Trio(tiny(family, PLAIN), quick_device), torch.randn(2, 3, 32, 32, device=quick_device)
    trio.assert_agree(lambda model: model(pixels.to(model.dtype)).last_hidden_state)


def test_torchs_own_transformer_agrees(quick_device):
    layer = torch.nn.TransformerEncoderLayer(128, 4, 256, dropout=0.0, activation="gelu", batch_first=True)
    trio = Trio(torch.nn.TransformerEncoder(layer, 2).bfloat16(), quick_device)
    x, hidden = (
        torch.randn(3, 12, 128, device=quick_device),
        padded("right", device=quick_device)["attention_mask"] == 0,
    )

    def results(model):
        y = model(x.to(model.layers[0].linear1.weight.dtype), src_key_padding_mask=hidden)[~hidden]
        return gradients(model, (y * x[~hidden]).sum()) | {"loss": y}

    trio.assert_agree(results)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_experts_run_our_kernels_and_stay_stock_where_they_cannot(implementation, quick_device, monkeypatch):
    calls, stock = [], tiny("mixtral", num_hidden_layers=1).to(quick_device)
    stock.set_experts_implementation(implementation)
    monkeypatch.setattr("opengemm.nn.hugging_face.experts.moe", lambda *x, **y: calls.append(y) or og.moe(*x, **y))
    trio = Trio(stock, quick_device)
    trio.ours = pickle.loads(pickle.dumps(trio.ours))
    x, (weights, indices) = torch.randn(9, 128, device=quick_device), torch.rand(9, 4, device=quick_device).topk(2)

    def routed(model):
        return model.model.layers[0].mlp.experts(x.to(model.dtype), indices, weights)

    trio.assert_agree(routed)
    assert [each["activation"] for each in calls] == ["swiglu"]
    with pytest.warns(OpenGemmWarning, match="torch runs experts that are not in bf16 or f16"):
        assert torch.equal(routed(trio.ours.float()), routed(trio.exact))


def test_experts_with_another_activation_are_left_and_listed(quick_device, capsys):
    stock = tiny("mixtral", num_hidden_layers=1, hidden_act="mish").to(quick_device)
    ours, x = og.nn.accelerate(copy.deepcopy(stock)), torch.randn(1, 5, 128, device=quick_device).bfloat16()
    assert "og.moe lacks: model.layers.0.mlp.experts" in capsys.readouterr().err
    torch.testing.assert_close(ours.model.layers[0].mlp(x), stock.model.layers[0].mlp(x), rtol=0, atol=0)


def test_attention_weights_are_given_where_only_hooks_ask_for_them(quick_device):
    trio, ids = Trio(tiny("stablelm", attn_implementation="eager"), quick_device), tokens(1, 5, quick_device)
    with pytest.warns(og.OpenGemmWarning, match="weights are asked for"):
        trio.assert_agree(lambda model: torch.stack(model(ids, output_attentions=True).attentions))


@torch.no_grad()
def test_a_speech_model_with_no_cache_keeps_its_own_generate(quick_device, capsys):
    encoder = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.ParakeetForCTC(transformers.ParakeetCTCConfig(encoder_config=encoder))
    trio, features = Trio(model.bfloat16().eval(), quick_device), torch.randn(1, 40, 80, device=quick_device)
    assert "describes no cache" in capsys.readouterr().err
    trio.assert_agree(lambda model: model(features.to(model.dtype)).logits)
    assert trio.ours.generate(input_features=features.bfloat16()).shape == (1, 5)

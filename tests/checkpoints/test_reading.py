"""Checkpoints of other libraries."""

import json
import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import opengemm as og
from opengemm.nn.checkpoints.files import Files
from opengemm.nn.swapping import Swap
from tests.checkpoints.samples import assert_runs_as, assert_same_values, checkpoint, kept_layer, stock_with_values_of
from tests.checkpoints.writers import KEPT_LAYER, KEPT_ROWS, WRITERS, llama, save, set_config
from tests.pytorch.families import tiny, tokens


def load(folder, **options):
    return og.nn.from_pretrained(folder, **{"device": "cpu"} | options)


def values_of(model, name=KEPT_LAYER):
    return model.get_submodule(name).weight.dequantize().cpu()


@pytest.fixture
def complaints(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    return lambda: [each.message for each in caplog.records if each.levelno >= logging.WARNING]


@pytest.mark.parametrize("kind", WRITERS)
def test_a_librarys_codes_keep_their_values_and_run(kind, tmp_path, quick_device, complaints):
    floats = checkpoint(kind, tmp_path)
    model = load(tmp_path, device=quick_device)
    assert not complaints()
    assert_same_values(kind, values_of(model)[KEPT_ROWS], kept_layer(kind)[1])
    layer = model.get_submodule(KEPT_LAYER)
    assert layer.weight_codes.nbytes == layer.weight.numel() // (1 if "fp8" in kind else 2)
    assert torch.equal(model.lm_head.weight.cpu(), floats.lm_head.weight) and not model.training
    stock = stock_with_values_of(model, floats)
    assert_runs_as(model, stock, tokens(2, 5, quick_device), 0.05 if "fp8" in kind else 0.02)


@pytest.mark.parametrize("kind", ["gptq_act_order", "fp8_blocks"])
def test_such_a_layer_has_a_gradient_and_takes_new_floats(kind, tmp_path, quick_device):
    checkpoint(kind, tmp_path)
    layer = load(tmp_path, device=quick_device).get_submodule(KEPT_LAYER)
    x = torch.randn(3, layer.in_features, dtype=layer.weight.dtype, device=quick_device, requires_grad=True)
    layer(x).sum().backward()
    wanted = layer.weight.dequantize().sum(0)
    assert (x.grad[0] - wanted).norm() < 0.01 * wanted.norm()
    new = torch.randn_like(layer.weight)
    layer.load_state_dict({"weight": new})
    assert (layer.weight - new).norm() < 0.1 * new.norm()
    with pytest.raises(ValueError, match=r"x is \[3, 300\]"):
        layer(x.new_zeros(3, 300))


@pytest.mark.parametrize("kind", ["gptq_act_order", "fp8_blocks"])
def test_such_a_layer_compiles_whole(kind, tmp_path, quick_device):
    checkpoint(kind, tmp_path)
    layer = load(tmp_path, device=quick_device).get_submodule(KEPT_LAYER)
    x = torch.randn(3, layer.in_features, dtype=layer.weight.dtype, device=quick_device)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_an_adapter_trains_over_a_checkpoints_codes(tmp_path, quick_device):
    peft = pytest.importorskip("peft")
    floats, gradients, ids = checkpoint("gptq_act_order", tmp_path), [], tokens(1, 6, quick_device)
    for base in (model := load(tmp_path, device=quick_device), stock_with_values_of(model, floats).float()):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        adapted(ids, labels=ids).loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in adapted.parameters() if each.requires_grad]))
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()


def test_codes_in_another_order_are_refused_as_a_state_dict(tmp_path):
    checkpoint("gptq_act_order", tmp_path)
    model = load(tmp_path)
    state = model.state_dict()
    state[f"{KEPT_LAYER}.weight_order"] = state[f"{KEPT_LAYER}.weight_order"].flip(0)
    with pytest.raises(RuntimeError, match="another order"):
        model.load_state_dict(state)


def test_gptqs_second_version_stores_zeros_as_they_are(tmp_path):
    tensors, values, _ = kept_layer("gptq_act_order")
    checkpoint("gptq_act_order", tmp_path, {"qzeros": tensors["qzeros"] + 0x11111111}, checkpoint_format="gptq_v2")
    assert torch.equal(values_of(load(tmp_path))[KEPT_ROWS], values.float())


def test_compressed_tensors_may_scatter_its_groups(tmp_path):
    groups = torch.arange(256, dtype=torch.int32) % 2
    checkpoint("compressed_w4a16", tmp_path, {"weight_g_idx": groups})
    tensors = kept_layer("compressed_w4a16")[0]
    codes = (tensors["weight_packed"][..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
    assert torch.equal(values_of(load(tmp_path)), (codes * tensors["weight_scale"][:, groups]).float())


def test_a_layers_tensors_may_lie_in_different_shards(tmp_path):
    checkpoint("awq", tmp_path)
    whole = values_of(load(tmp_path))
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    (tmp_path / "model.safetensors").unlink()
    files = {name: f"model-0000{1 + place % 3}-of-00003.safetensors" for place, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: each for name, each in tensors.items() if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    assert torch.equal(values_of(load(tmp_path)), whole)


def test_a_quantised_weight_never_exists_as_floats(tmp_path, monkeypatch):
    checkpoint("gptq", tmp_path)
    seen, read = [], Files.tensors_of
    monkeypatch.setattr(transformers.LlamaForCausalLM, "tie_weights", lambda model, **_: seen.append(model))

    def watched(*arguments):
        assert seen[-1].get_submodule(KEPT_LAYER).weight.is_meta
        return read(*arguments)

    monkeypatch.setattr(Files, "tensors_of", watched)
    assert not any(each.is_meta for each in load(tmp_path).state_dict().values())


@pytest.mark.parametrize("kind, file", [("gptq", "quantize_config.json"), ("modelopt_nvfp4", "hf_quant_config.json")])
def test_an_older_checkpoint_has_its_settings_in_another_file(kind, file, tmp_path):
    checkpoint(kind, tmp_path, {"bias": torch.zeros(128)})
    set_config(tmp_path, quantization_config=None, dtype="float32")
    settings = {"bits": 4, "group_size": 128} if kind == "gptq" else {"quantization": {"quant_algo": "NVFP4"}}
    (tmp_path / file).write_text(json.dumps(settings))
    model = load(tmp_path)
    assert_same_values(kind, values_of(model)[KEPT_ROWS], kept_layer(kind)[1])
    assert model.dtype == (torch.float16 if kind == "gptq" else torch.bfloat16)


def test_a_transposed_layer_under_an_older_name(tmp_path, quick_device):
    tensors, values, config = kept_layer("gptq_act_order")
    floats = tiny("gpt2").half()
    save(tmp_path, floats.transformer, {"h.0.mlp.c_proj": tensors}, config["quantization_config"])
    model = load(tmp_path, device=quick_device, model_class=transformers.AutoModelForCausalLM)
    assert torch.equal(values_of(model, "transformer.h.0.mlp.c_proj").T[KEPT_ROWS], values.float())
    assert_runs_as(model, stock_with_values_of(model, floats), tokens(1, 4, quick_device))


def test_a_head_with_codes_of_its_own_is_untied(tmp_path):
    tensors, values, config = kept_layer("awq")
    floats = llama(256).half()
    save(tmp_path, floats, {"lm_head": tensors}, config["quantization_config"])
    set_config(tmp_path, tie_word_embeddings=True)
    (model := load(tmp_path)).tie_weights()
    assert torch.equal(values_of(model, "lm_head")[KEPT_ROWS], values.float())
    assert torch.equal(model.model.embed_tokens.weight, floats.model.embed_tokens.weight)


def test_an_embedding_gets_the_values_of_its_codes(tmp_path):
    tensors, values, config = kept_layer("compressed_w4a16")
    replaced = dict.fromkeys(("model.embed_tokens", "lm_head"), tensors)
    save(tmp_path, llama(256), replaced, config["quantization_config"])
    with pytest.warns(og.OpenGemmWarning, match="as floats.*Embedding: model.embed_tokens"):
        assert torch.equal(load(tmp_path).model.embed_tokens.weight[KEPT_ROWS], values)


def scheme(**weights):
    return {"config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    "kind, tensors, config, words",
    [
        ("gptq", {}, {"quant_method": "bitsandbytes"}, "a checkpoint of bitsandbytes"),
        ("gptq", {}, {"bits": 3}, "3-bit GPTQ"),
        ("gptq", {}, {"checkpoint_format": "marlin"}, "GPTQ in the marlin layout"),
        ("gptq", {"qweight": torch.zeros(64, 128, dtype=torch.int32)}, {}, r"down_proj.*4 bits take \[32, 128\]"),
        ("gptq", {"g_idx": torch.arange(256) // 200}, {}, "g_idx that does not put 128 columns"),
        ("awq", {}, {"version": "gemv"}, "AWQ in the gemv layout"),
        ("compressed_w4a16", {}, scheme(type="int", num_bits=8), "of int8 in pack-quantized"),
        ("compressed_w4a16", {}, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "in sparse-24-bitmask"),
        (
            "compressed_w4a16",
            {},
            {"transform_config": {"config_groups": {"R": {"type": "hadamard", "apply": [{"location": "input"}]}}}},
            "hadamard transforms",
        ),
        ("compressed_fp8", {"weight": torch.zeros(128, 256, dtype=torch.int8)}, {}, "weight is torch.int8"),
        ("fp8_blocks", {}, {"weight_block_size": [64, 64]}, "blocks of 64x64"),
        ("modelopt_nvfp4", {}, {"quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
        ("modelopt_nvfp4", {"pre_quant_scale": torch.ones(256)}, {}, "that has .*pre_quant_scale"),
    ],
)
def test_what_we_cannot_run_is_refused_by_name(kind, tensors, config, words, tmp_path):
    checkpoint(kind, tmp_path, tensors, **config)
    with pytest.raises(NotImplementedError, match=words):
        load(tmp_path)


def test_a_checkpoint_that_contradicts_itself_or_the_call_is_refused(tmp_path):
    checkpoint("gptq", tmp_path, {"bias": torch.ones(128)})
    with pytest.raises(ValueError, match="gives that layer no bias"):
        load(tmp_path)
    checkpoint("gptq", tmp_path)
    with pytest.raises(ValueError, match=r"format='int4' is for a checkpoint of floats.*gptq"):
        load(tmp_path, format="int4")
    with pytest.raises(TypeError, match="no device_map: pass device="):
        load(tmp_path, device_map="auto")
    with pytest.raises((ValueError, RuntimeError), match=r"config says \[64, 128\]|mismatched"):  # ours, or theirs
        load(tmp_path, vocab_size=64)
    set_config(tmp_path, architectures=None)
    with pytest.raises(ValueError, match="pass model_class="):
        load(tmp_path)
    save(tmp_path, llama(), {}, {"quant_method": "awq"})
    with pytest.raises(ValueError, match="says awq, but the files have no such codes"):
        load(tmp_path)


@pytest.mark.parametrize("format", [None, "int4"])
def test_floats_load_as_if_accelerated_afterwards(format, tmp_path, quick_device):
    llama().save_pretrained(tmp_path)
    options = {"format": format, "skip": "*.q_proj"}
    wanted = og.nn.accelerate(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(quick_device), **options)
    model = load(tmp_path, device=quick_device, attn_implementation="eager", **options)
    assert model.state_dict().keys() == wanted.state_dict().keys()
    assert all(each.device.type == quick_device.type for each in model.state_dict().values())
    assert_runs_as(model, stock_with_values_of(wanted, llama()), tokens(1, 4, quick_device), 0.1 if format else 0.02)


@pytest.mark.gpu
def test_the_floats_are_never_all_on_the_gpu():
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, dtype=torch.bfloat16) for _ in range(96)))
    floats, before = sum(each.nbytes for each in model.parameters()), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    Swap(model, ("int4", None, False), (), (), torch.device("cuda")).apply()
    assert all(each.is_cuda for each in model.state_dict().values())
    assert torch.cuda.max_memory_allocated() - before < 0.6 * floats


@pytest.mark.exhaustive
def test_a_name_on_the_hub_will_do():
    model = load("openai-community/gpt2", format="e4m3")
    original = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    name = "transformer.h.11.mlp.c_fc"
    wanted = og.prepare_weight(original.get_submodule(name).weight.T, "e4m3").dequantize().T
    assert torch.equal(values_of(model, name), wanted)

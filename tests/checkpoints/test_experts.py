"""Mixtures of experts whose stacks are codes."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import opengemm as og
from tests.checkpoints.samples import assert_runs_as, assert_same_values, kept_layer, stock_with_values_of
from tests.checkpoints.test_reading import complaints, load  # noqa: F401
from tests.checkpoints.test_saving import assert_same_state
from tests.checkpoints.writers import KEPT_ROWS, save, set_config
from tests.pytorch.families import CAUSAL, tiny, tokens

EXPERTS = "model.layers.0.mlp.experts"


def sparse(family, count=4, **changes):
    """Each token takes every expert, since rounding could change its choice."""
    counts = dict.fromkeys(("num_local_experts", "num_experts_per_tok"), count)
    return tiny(family, num_hidden_layers=1, **counts | changes)


def twice_as_tall(kind, tensors, gain):
    """A library's layer under itself, so that it is square. `gain` tells the experts' matrices apart."""
    axis = int(kind in ("gptq", "awq", "gptq_act_order"))
    tall = {
        name: x if x.numel() == 1 or name == "g_idx" or "block" in kind else torch.cat([x, x], axis)
        for name, x in tensors.items()
    }
    scale = next(name for name in ("weight_scale_2", "weight_scale_inv", "weight_scale", "scales") if name in tall)
    return tall | {scale: tall[scale] * gain}


def gain_of(expert, place):
    return 2.0 ** -(expert % 3 + place)


def with_experts(kind, family, folder, count):
    tensors, _, config = kept_layer(kind)
    floats = sparse(family, count, hidden_size=256).to(getattr(torch, config["dtype"]))
    block, names = ("block_sparse_moe", "w1 w3 w2") if family == "mixtral" else ("mlp", "gate_proj up_proj down_proj")
    replaced = {
        f"model.layers.0.{block}.experts.{expert}.{name}": twice_as_tall(kind, tensors, gain_of(expert, place))
        for expert in range(count)
        for place, name in enumerate(names.split())
    }
    save(folder, floats, replaced, config["quantization_config"])
    return floats


@pytest.mark.parametrize(
    "kind, family, count",
    [
        ("awq", "mixtral", 11),
        ("gptq", "qwen3_moe", 2),
        ("fp8_blocks", "qwen3_moe", 2),
        ("compressed_fp8", "mixtral", 2),
        ("modelopt_nvfp4", "qwen3_moe", 3),
    ],
)
def test_a_checkpoints_experts_are_stacked(kind, family, count, tmp_path, quick_device, complaints):  # noqa: F811
    floats, values = with_experts(kind, family, tmp_path, count), kept_layer(kind)[1]
    model = load(tmp_path, device=quick_device)
    experts = model.get_submodule(EXPERTS)
    assert not complaints() and not [*experts.parameters()]
    stacks = *experts.gate_up_proj.dequantize().cpu().chunk(2, 1), experts.down_proj.dequantize().cpu()
    for place, stack in enumerate(stacks):
        for expert, matrix in enumerate(stack):
            assert_same_values(kind, matrix[KEPT_ROWS][: len(values)] / gain_of(expert, place), values)
    assert_runs_as(model, stock_with_values_of(model, floats), tokens(1, 5, quick_device), 0.03)
    model.save_pretrained(tmp_path / "ours")
    assert_same_state(CAUSAL.from_pretrained(tmp_path / "ours").to(quick_device), model)


def test_experts_with_act_order_are_refused(tmp_path):
    with_experts("gptq_act_order", "mixtral", tmp_path, 2)
    with pytest.raises(NotImplementedError, match=r"mlp.experts.* experts with act-order"):
        load(tmp_path)


def test_stacks_of_mxfp4_have_the_values_that_transformers_gives_them(tmp_path, quick_device, complaints):  # noqa: F811
    (floats := sparse("gpt_oss")).save_pretrained(tmp_path)
    tensors, wanted = load_file(tmp_path / "model.safetensors"), {}
    for name in ("gate_up_proj", "down_proj"):
        count, k, n = tensors.pop(f"{EXPERTS}.{name}").shape
        blocks = tensors[f"{EXPERTS}.{name}_blocks"] = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{EXPERTS}.{name}_scales"] = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
        wanted[name] = convert_moe_packed_tensors(blocks, scales)
    save_file({name: each.clone() for name, each in tensors.items()}, tmp_path / "model.safetensors")
    set_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    model = load(tmp_path, device=quick_device)
    assert not complaints()
    for name, values in wanted.items():
        assert torch.equal(getattr(model.get_submodule(EXPERTS), name).dequantize().cpu(), values.float())
    assert_runs_as(model, stock_with_values_of(model, floats), tokens(2, 3, quick_device))


@pytest.mark.parametrize(
    "family, format, error", [("mixtral", "int4", 0.02), ("gpt_oss", "nvfp4", 0.02), ("qwen3_moe", "fp8_frozen", 0.1)]
)
def test_accelerate_quantises_experts_and_trains_through_them(family, format, error, quick_device, capsys):
    floats = sparse(family).to(quick_device)
    model = og.nn.accelerate(copy.deepcopy(floats), format)
    assert f"1 x experts in {format}" in capsys.readouterr().err
    ours, theirs = model.get_submodule(EXPERTS), stock_with_values_of(model, floats).get_submodule(EXPERTS).float()
    original = floats.get_submodule(EXPERTS).down_proj
    assert 0 < (ours.down_proj - original).norm() < 0.12 * original.norm()
    x, (weights, indices) = torch.randn(9, 128, device=quick_device), torch.rand(9, 4, device=quick_device).topk(2)
    results = []
    for experts in (ours, theirs):
        leaves = x.clone().requires_grad_(), weights.clone().requires_grad_()
        y = experts(leaves[0], indices, leaves[1])
        biases = [each for name, each in sorted(experts.named_parameters()) if name.endswith("bias")]
        results.append([y, *torch.autograd.grad(y, [*leaves, *biases], x)])
    for got, wanted in zip(*results, strict=True):
        assert (got - wanted).norm() < error * wanted.norm()


@pytest.mark.parametrize("family, format", [("mixtral", "e4m3"), ("gpt_oss", "int4")])
def test_coded_experts_are_saved_converted_and_given_back_their_floats(family, format, tmp_path):
    (floats := sparse(family)).save_pretrained(tmp_path / "floats")
    model = load(tmp_path / "floats", format=format)
    model.save_pretrained(tmp_path / "codes")
    assert_same_state(loaded := CAUSAL.from_pretrained(tmp_path / "codes"), model)
    assert_same_state(pickle.loads(pickle.dumps(model)).float().bfloat16(), model)
    with pytest.raises(ValueError, match=f"experts holds {format} codes"):
        og.nn.accelerate(loaded, "mxfp4", skip="*.self_attn")

    experts, original = loaded.get_submodule(EXPERTS), floats.get_submodule(EXPERTS)
    with pytest.raises(RuntimeError, match=f"refuses assignment on the weight of {EXPERTS}"):
        experts.down_proj = original.down_proj
    experts.load_state_dict({name: -each for name, each in original.state_dict().items()})
    assert (experts.down_proj + original.down_proj).norm() < 0.12 * original.down_proj.norm()
    loaded.load_state_dict(model.state_dict())

    og.nn.dequantize(loaded).save_pretrained(tmp_path / "plain")
    assert (
        load_file(tmp_path / "plain/model.safetensors").keys()
        == load_file(tmp_path / "floats/model.safetensors").keys()
    )
    assert_same_state(CAUSAL.from_pretrained(tmp_path / "plain"), stock_with_values_of(model, floats))


def test_generate_runs_on_coded_experts(quick_device):
    model, ids = og.nn.accelerate(sparse("mixtral").to(quick_device), "int4"), tokens(2, 4, quick_device)
    stepped, looped = (model.generate(ids, max_new_tokens=4, disable_compile=each) for each in (False, True))
    assert stepped.shape == (2, 8) and torch.equal(stepped, looped)


@pytest.mark.parametrize("format", ["int4", "mxfp4", "e4m3"])
def test_experts_prepared_together_have_the_bytes_of_each_alone(format):
    stack, options = torch.randn(4, 128, 96), {"importance": torch.rand(96)} if format == "int4" else {}
    whole, alone = og.prepare_weight(stack, format, **options), [og.prepare_weight(x, format, **options) for x in stack]
    for name in ("data", "factors", *["scales"] * (format != "e4m3")):
        joined = torch.cat([getattr(each, name).flatten().view(torch.uint8) for each in alone])
        assert torch.equal(getattr(whole, name).flatten().view(torch.uint8), joined)


def test_experts_that_have_no_place_are_refused_rather_than_left_random(tmp_path):
    with_experts("awq", "qwen3_moe", tmp_path, 2)
    tensors = load_file(tmp_path / "model.safetensors")
    renamed = {name.replace("down_proj", "out_proj"): each.clone() for name, each in tensors.items()}
    save_file(renamed, tmp_path / "model.safetensors")
    with pytest.raises(NotImplementedError, match=r"experts.0.out_proj.weight, since transformers does not say"):
        load(tmp_path)

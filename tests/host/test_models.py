"""Which products `warm` finds in a model's config or a file of shapes."""

import json
import sys

import pytest
import torch

import opengemm as og
from opengemm.dispatch import eager
from opengemm.ops.gemm.op import Gemm
from opengemm.workloads.known_models import MODEL_TYPES, known_layers
from opengemm.workloads.meta_models import meta_layers
from opengemm.workloads.model_config import ModelConfig
from opengemm.workloads.problems import problems_of
from opengemm.workloads.warming import wanted_for

transformers = pytest.importorskip("transformers")

LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}
SMALL = {**LLAMA_3_8B, "hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 8, "vocab_size": 72}


def problems(source, ranks=1, dtype=None, projections="both", max_m=None, **options):
    found = problems_of(source, "sm_90a", ranks, dtype, max_m, projections, **options)
    return {problem for op, problem in found if isinstance(op, Gemm)}


def shapes(*arguments, **options):
    return {(problem.n, problem.k) for problem in problems(*arguments, max_m=1, **options)}


@pytest.fixture(params=["asked", "absent"])
def with_or_without_transformers(request, monkeypatch):
    if request.param == "absent":
        monkeypatch.setitem(sys.modules, "transformers", None)


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_the_known_layers_are_those_of_transformers_own_model(kind):
    config = ModelConfig(transformers.AutoConfig.for_model(kind, num_hidden_layers=4).to_dict(), "")
    ours, theirs = known_layers(config), meta_layers(config)
    assert {(each.leaf, *each[1:]) for each in ours.weights} == {(each.leaf, *each[1:]) for each in theirs.weights}
    assert ours.norm_widths == theirs.norm_widths


@pytest.mark.parametrize(
    "kind, expected",
    [
        ("gpt_oss", {(5760, 2880, 128, True), (2880, 2880, 128, True), (128, 2880, 0, True), (4096, 2880, 0, True)}),
        ("qwen3_next", {(12288, 2048, 0, False), (64, 2048, 0, False), (8192, 2048, 0, False), (1, 2048, 0, False)}),
        ("llama4_text", {(16384, 5120, 16, False), (5120, 8192, 16, False)}),
        ("glm4", {(2 * 13696, 4096, 0, False), (256, 4096, 0, True), (4096, 4096, 0, False)}),
        ("t5", {(2048, 512, 0, False), (32128, 512, 0, False)}),
    ],
)
def test_any_other_model_is_asked(kind, expected):
    weights = meta_layers(ModelConfig({"model_type": kind}, "")).weights
    assert expected <= {(each.n, each.k, each.experts, each.bias) for each in weights}


def test_ranks_share_other_layers_as_the_models_own_plan_says():
    neox = {"model_type": "gpt_neox", "num_hidden_layers": 1, "hidden_size": 512, "intermediate_size": 640}
    assert shapes(neox, 4) == {(384, 512), (512, 128), (160, 512), (512, 160), (50432 // 4, 512)}
    with pytest.raises(ValueError, match="does not say how ranks share"):
        shapes({"model_type": "falcon", "num_hidden_layers": 1}, 2)


def test_a_text_config_takes_the_models_defaults():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 2}
    assert shapes({"model_type": "gemma3", "text_config": text}, projections="separate") == {
        (2048, 2560), (1024, 2560), (2560, 2048), (10240, 2560), (2560, 10240), (262208, 2560)
    }  # fmt: skip


def test_nothing_that_a_config_names_is_fetched_or_run(tmp_path):
    (tmp_path / "modeling.py").write_text("raise SystemExit")
    remote = {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}, "attn_implementation": "nobody/nothing"}
    (tmp_path / "config.json").write_text(json.dumps({**SMALL, **remote, "model_type": "olmo"}))
    assert shapes(tmp_path) == shapes(SMALL)
    (tmp_path / "config.json").write_text(json.dumps({**SMALL, **remote, "model_type": "novel"}))
    with pytest.raises(ValueError, match=r"of type novel, are unknown: transformers .* has no such type"):
        shapes(tmp_path)


@pytest.mark.parametrize("saved", ["bfloat16", "float32"])
@pytest.mark.parametrize("kind, format, dtype", [("llama", None, None), ("qwen3", "int4", "int4"), ("gpt2", None, None),
                                                 ("llama", "fp8", "e4m3")])  # fmt: skip
@pytest.mark.filterwarnings("ignore:swap_modules left")
def test_every_kernel_of_a_swapped_model_is_covered(kind, format, dtype, saved, monkeypatch):
    met = set()
    monkeypatch.setattr(eager, "plan_for", lambda op, call, *_: (met.add((op, call.problem)), False))
    config = transformers.AutoConfig.for_model(
        **{**SMALL, "model_type": kind, "torch_dtype": saved}, num_hidden_layers=1
    )
    model = og.nn.swap_modules(transformers.AutoModelForCausalLM.from_config(config).eval(), format)
    with og.simulator("sm_90a"), torch.no_grad():
        for tokens in (1, 30):
            model(torch.zeros(1, tokens, dtype=torch.int64))
    assert len(met) > 1 and met <= set(problems_of(config, "sm_90a", 1, dtype, 30, "separate"))


@pytest.mark.usefixtures("with_or_without_transformers")
def test_ranks_share_heads_columns_and_the_vocabulary():
    assert shapes(LLAMA_3_8B, projections="fused") == {
        (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)
    }  # fmt: skip
    assert shapes(LLAMA_3_8B, 4, projections="separate") == {
        (1024, 4096), (256, 4096), (4096, 1024), (3584, 4096), (4096, 3584), (32064, 4096)
    }  # fmt: skip
    assert {(256 + 2 * 128, 4096), (8017, 4096), (8002, 4096)} < shapes({**LLAMA_3_8B, "vocab_size": 128257}, 16)


@pytest.mark.parametrize("dtype", ["bf16", "int4", "bf16xnvfp4", "bf16xe4m3", "e4m3"])
def test_every_m_of_a_real_call_is_covered(dtype, monkeypatch):
    met = set()
    monkeypatch.setattr(eager, "plan_for", lambda op, call, *_: (met.add(call.problem), False))
    weight, warmed = torch.ones(72, 256).bfloat16(), problems(SMALL, dtype=dtype)
    if dtype not in ("bf16", "e4m3"):
        weight = og.prepare_weight(weight, dtype.removeprefix("bf16x"))
    with og.simulator("sm_90a"):
        for m in (1, 2, 8, 9, 31, 33, 65, 129, 257, 385, 513, 769, 1025, 1537, 2049, 3073, 4097, 6145, 8193, 20000):
            x = torch.empty(m, 256, dtype=torch.bfloat16)
            if dtype == "e4m3":
                a, b = (each.to(torch.float8_e4m3fn) for each in (x, weight))
                og.gemm(a, b, scale_a=torch.ones(m, 1), scale_b=torch.ones(72, 1), out_dtype="bf16")
            else:
                og.linear(x[None], weight)
    assert len(met) == 17 and met <= warmed


def test_warm_reads_its_shapes_once():
    once, listed = (wanted_for(kind([(256, 512)]), 1, "bf16", "sm_90a", 8, "both") for kind in (iter, list))
    assert once and once == listed


def test_every_number_of_routed_rows_is_covered(monkeypatch):
    met = set()
    monkeypatch.setattr(eager, "plan_for", lambda op, call, *_: (met.add(call.problem), False))
    experts, offsets = torch.ones(6, 768, 256).bfloat16(), torch.zeros(7, dtype=torch.int32)
    with og.simulator("sm_90a"):
        for m in (1, 2, 3, 5, 49, 1000, 5000):
            og.grouped_gemm(
                torch.empty(m, 256).bfloat16(),
                experts,
                offsets,
                out_dtype="bf16",
                activation="swiglu",
                gate_layout="interleaved",
            )
    assert len(met) == 7 and met <= problems({**SMALL, "model_type": "mixtral", "num_local_experts": 6})


def test_a_config_is_read_from_a_file_a_folder_an_object_or_a_multimodal_model(tmp_path):
    (tmp_path / "config.json").write_bytes(json.dumps(SMALL, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "blob").write_text(json.dumps({"model_type": "llava", "vocab_size": 5, "text_config": SMALL}))
    sources = [tmp_path, tmp_path / "config.json", str(tmp_path / "blob"), transformers.AutoConfig.for_model(**SMALL)]
    assert [problems(source, max_m=8) for source in sources] == [problems(SMALL, max_m=8)] * 4


def test_a_quantised_model_also_gets_its_head_in_sixteen_bits():
    found = problems({**SMALL, "torch_dtype": "float16"}, dtype="int4z_g64", max_m=1)
    assert {(each.dtype, each.n == 72) for each in found} == {
        ("f16xint4z_g64", False),
        ("f16xint4z_g64", True),
        ("f16", True),
    }


@pytest.mark.usefixtures("with_or_without_transformers")
@pytest.mark.parametrize(
    "change, ranks, message",
    [
        ({"intermediate_size": None}, 1, "has no intermediate_size"),
        ({"model_type": None}, 1, "has no model_type"),
        ({"model_type": "novel"}, 1, "of type novel, are unknown"),
        ({"hidden_size": "4,096"}, 1, "hidden_size must be an integer"),
        ({"num_attention_heads": 0}, 1, "num_attention_heads must be an integer from 1"),
        ({"num_hidden_layers": 10**9}, 1, "num_hidden_layers must be an integer from 0 to 4096"),
        ({"text_config": {"num_experts": 10**9}}, 1, "num_experts must be an integer from 0 to 4096"),
        ({"vocab_size": 10**12}, 1, "must be an integer from . to 1073741824"),
        ({"quantization_config": {"bits": 4}}, 1, "name its format"),
        ({}, 3, "32 attention heads, which 3 ranks cannot share"),
        ({}, 0, "tensor_parallel must be"),
    ],
)
def test_a_config_that_leaves_doubt_is_refused(change, ranks, message):
    with pytest.raises((ValueError, TypeError), match=message):
        problems({**LLAMA_3_8B, **change}, ranks)


def test_without_transformers_a_models_defaults_are_not_guessed(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match=r"has no head_dim.*transformers is not installed"):
        problems({**LLAMA_3_8B, "model_type": "gemma2"})


@pytest.mark.parametrize(
    "text",
    ["# N K\n64 128\n32x256", "1 64 128\n9 32 256", "layer,K,N\nq,128,64\nup,256,32", "K;M;N\n128;1;64\n256;2;32"],
)
def test_shapes_come_with_or_without_m(tmp_path, text):
    (tmp_path / "shapes.csv").write_text(text)
    found = problems(tmp_path / "shapes.csv")
    assert found == problems([(64, 128), (5, 32, 256)]) and len(found) == 2 * 17 * len(("f32", "bf16"))


def compressed(inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


FP8 = {"num_bits": 8, "type": "float"}
BY_128 = {"strategy": "group", "group_size": 128}


@pytest.mark.parametrize(
    ("dtype", "fields", "expected"),
    [
        ("int4", {"quant_method": "awq", "group_size": 64, "zero_point": True}, "bf16xint4z_g64 none row"),
        ("int4", {"quant_method": "gptq", "group_size": 32, "sym": True}, "bf16xint4_g32 none row"),
        ("int4", {"quant_method": "gptq", "group_size": -1}, "bf16xint4_g256 none row"),
        ("int4_g128", {"group_size": 32, "sym": False}, "bf16xint4_g128 none row"),
        ("int4", compressed(num_bits=4, strategy="group", group_size=32, symmetric=True), "bf16xint4_g32 none row"),
        ("bf16xint4", compressed(num_bits=4, strategy="channel", symmetric=False), "bf16xint4z_g256 none row"),
        ("e4m3", {"quant_method": "fp8", "weight_block_size": [128, 128]}, "e4m3 block block"),
        ("e4m3", compressed(BY_128, **FP8, strategy="block", block_structure=[128, 128]), "e4m3 block block"),
        ("e4m3", compressed({"strategy": "token"}, **FP8, strategy="channel"), "e4m3 row row"),
        ("s8", compressed({"strategy": "tensor"}, num_bits=8, strategy="channel"), "s8 tensor row"),
    ],
)
def test_a_quantised_models_own_groups_and_blocks_are_used(dtype, fields, expected):
    found = problems({**LLAMA_3_8B, "num_hidden_layers": 1, "quantization_config": fields}, dtype=dtype, max_m=16)
    narrow = [each for each in found if each.dtype != "bf16" and each.m == 16]
    assert {f"{each.dtype} {each.scale_a} {each.scale_b}" for each in narrow} == {expected}


def test_a_factor_for_all_inputs_with_one_for_each_weight_row_is_a_real_calls_problem(monkeypatch):
    met = set()
    monkeypatch.setattr(eager, "plan_for", lambda op, call, *_: (met.add(call.problem), False))
    a, b = (torch.ones(rows, 256).to(torch.float8_e4m3fn) for rows in (9, 72))
    with og.simulator("sm_90a"):
        og.gemm(a, b, scale_a=torch.ones(()), scale_b=torch.ones(72, 1), out_dtype="bf16")
    fields = compressed({"strategy": "tensor"}, **FP8, strategy="channel")
    assert len(met) == 1 and met <= problems({**SMALL, "quantization_config": fields}, dtype="e4m3", max_m=9)


def test_layers_that_a_checkpoint_left_unquantised_are_also_built_wide():
    fields = {**compressed(num_bits=4, group_size=32), "ignore": ["re:.*down_proj$"]}
    found = problems({**SMALL, "quantization_config": fields}, dtype="int4", max_m=1)
    assert {(each.n, each.k) for each in found if each.dtype == "bf16"} == {(256, 384), (72, 256)}


def test_blocks_that_no_kernel_takes_are_refused():
    with pytest.raises(ValueError, match=r"weight_block_size is \[64, 64\]"):
        problems({**SMALL, "quantization_config": {"weight_block_size": [64, 64]}}, dtype="e4m3")

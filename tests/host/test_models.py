"""Which products `warm` finds in a model's config or a file of shapes."""

import json

import pytest
import torch

import opengemm as og
from opengemm.core import dispatch
from opengemm.workloads.model_config import ModelConfig
from opengemm.workloads.models import MODEL_TYPES, model_weights
from opengemm.workloads.problems import problems_of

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
    return {problem for _, problem in problems_of(source, "sm_90a", ranks, dtype, max_m, projections, **options)}


def shapes(*arguments, **options):
    return {(problem.n, problem.k) for problem in problems(*arguments, max_m=1, **options)}


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_the_weights_are_those_of_transformers_own_model(kind):
    more = {"num_hidden_layers": 4, "n_layer": 1} if kind == "gpt2" else {"num_hidden_layers": 4}
    config = transformers.AutoConfig.for_model(kind, **more)
    with torch.device("meta"):
        parameters = dict(
            transformers.AutoModelForCausalLM.from_config(config).named_parameters(remove_duplicate=False)
        )
    theirs = set()
    for name, weight in parameters.items():
        if weight.ndim > 1 and not any(word in name for word in ("embed_tokens", "wte", "wpe")):
            *experts, n, k = weight.T.shape if kind == "gpt2" and "lm_head" not in name else weight.shape
            theirs.add((n, k, name.endswith("weight") and name.replace("weight", "bias") in parameters, sum(experts)))
    separate, fused = (
        {(each.n, each.k, each.bias, each.experts) for each in model_weights(ModelConfig(config.to_dict(), ""), 1, how)}
        for how in ("separate", "fused")
    )
    # There, only the experts' gate and up projections are fused.
    assert theirs == {each for each in separate if not each[3]} | {each for each in fused if each[3]}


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
    monkeypatch.setattr(dispatch, "_plan_for", lambda op, call, *_: (met.add(call.problem), False))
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


def test_every_number_of_routed_rows_is_covered(monkeypatch):
    met = set()
    monkeypatch.setattr(dispatch, "_plan_for", lambda op, call, *_: (met.add(call.problem), False))
    experts, offsets = torch.ones(6, 768, 256).bfloat16(), torch.zeros(7, dtype=torch.int32)
    with og.simulator("sm_90a"):
        for m in (1, 5, 49, 1000, 5000):
            og.grouped_gemm(torch.empty(m, 256).bfloat16(), experts, offsets, out_dtype="bf16", activation="swiglu")
    assert len(met) == 4 and met <= problems({**SMALL, "model_type": "mixtral", "num_local_experts": 6})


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


@pytest.mark.parametrize(
    "change, ranks, message",
    [
        ({"intermediate_size": None}, 1, "has no intermediate_size"),
        ({"model_type": "gemma2"}, 1, "has no head_dim"),
        ({"hidden_size": "4,096"}, 1, "hidden_size must be an integer"),
        ({"num_attention_heads": 0}, 1, "num_attention_heads must be an integer from 1"),
        ({"quantization_config": {"bits": 4}}, 1, "name its format"),
        ({}, 3, "32 attention heads, which 3 ranks cannot share"),
        ({}, 0, "tensor_parallel must be"),
    ],
)
def test_a_config_that_leaves_doubt_is_refused(change, ranks, message):
    with pytest.raises((ValueError, TypeError), match=message):
        problems({**LLAMA_3_8B, **change}, ranks)


def test_an_unknown_type_of_model_costs_a_warning():
    with pytest.warns(UserWarning, match="of type novel.*like Llama's"):
        assert shapes({**SMALL, "model_type": "novel"}) == shapes(SMALL)


@pytest.mark.parametrize(
    "text",
    ["# N K\n64 128\n32x256", "1 64 128\n9 32 256", "layer,K,N\nq,128,64\nup,256,32", "K;M;N\n128;1;64\n256;2;32"],
)
def test_shapes_come_with_or_without_m(tmp_path, text):
    (tmp_path / "shapes.csv").write_text(text)
    found = problems(tmp_path / "shapes.csv")
    assert found == problems([(64, 128), (5, 32, 256)]) and len(found) == 2 * 17 * len(("f32", "bf16"))


@pytest.mark.parametrize(
    ("dtype", "fields", "expected"),
    [
        ("int4", {"quant_method": "awq", "group_size": 64, "zero_point": True}, ("bf16xint4z_g64", "row")),
        ("int4", {"quant_method": "gptq", "group_size": 32, "sym": True}, ("bf16xint4_g32", "row")),
        ("int4_g128", {"group_size": 32, "sym": False}, ("bf16xint4_g128", "row")),
        ("e4m3", {"quant_method": "fp8", "weight_block_size": [128, 128]}, ("e4m3", "block")),
    ],
)
def test_a_quantised_models_own_groups_and_blocks_are_used(dtype, fields, expected):
    found = problems({**LLAMA_3_8B, "quantization_config": fields}, dtype=dtype, max_m=8)
    assert {(problem.dtype, problem.scale_b) for problem in found if problem.dtype != "bf16"} == {expected}

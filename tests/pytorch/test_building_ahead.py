"""`accelerate` and `warm` find every kernel that a model will need. Nothing is compiled here."""

import json

import peft
import pytest
import torch

import opengemm as og
from opengemm.build.cache import cache_folder
from opengemm.codegen.render import jit_source
from opengemm.dispatch.rehearsal import rehearsing
from opengemm.nn import building
from opengemm.nn.rehearsing import rehearse
from opengemm.spec.gpu import typical_gpu
from opengemm.spec.problem import BUCKETS
from opengemm.tuning import ahead
from opengemm.tuning.selection import untuned_config
from opengemm.workloads.warming import wanted_for
from tests.pytorch.families import padded, tiny, tokens

pytestmark = pytest.mark.filterwarnings("error::opengemm.messages.OpenGemmWarning")
GPU, CPU = typical_gpu("sm_90a"), torch.device("cpu")


@pytest.fixture
def built(monkeypatch, tmp_path):
    """The digests of the sources that are sent to the compiler."""
    digests = []

    def build(sources):
        for source in sources:
            digests.append(source.digest)
            (cache_folder() / source.digest).mkdir(parents=True, exist_ok=True)
            (cache_folder() / source.digest / "library.so").touch()

    monkeypatch.setenv("OPENGEMM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(ahead, "build_bundle", build)
    with og.simulator("sm_90a"):
        yield digests


def missed(model, digests, training):
    """The calls of some uses of a model whose kernels are not among `digests`."""
    with og.simulator("sm_90a"), rehearsing() as uses:
        model.generate(tokens(1, 300), max_new_tokens=3)
        model.generate(tokens(1, 1), max_new_tokens=3, do_sample=True, top_p=0.9, repetition_penalty=1.1)
        model.generate(**padded("left", 70), max_new_tokens=3)
        model.generate(tokens(70, 3), max_new_tokens=3, do_sample=True)
        model.generate(tokens(2, 20), max_new_tokens=3, num_beams=2)
        for inputs in (padded("right", 100), {"input_ids": tokens(1, 33)}) if training else ():
            model.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert len(uses.calls) > 20
    sources = {x: jit_source(op, call, untuned_config(op, x, GPU)) for (x, _), (op, call) in uses.calls.items()}
    return [problem for problem, source in sources.items() if source.digest not in digests]


@pytest.mark.parametrize(
    ("family", "training"),
    [
        ("llama", True),
        *(pytest.param(x, True, marks=pytest.mark.exhaustive) for x in ("gpt2", "gemma3_text", "mixtral")),
    ],
)
def test_no_length_or_batch_needs_another_kernel(family, training, built):
    model = og.nn.accelerate(tiny(family, num_hidden_layers=1))
    building.build_kernels(model, CPU, GPU, training, tune=False)
    assert missed(model, built, training) == []


@pytest.mark.parametrize(
    ("family", "format", "training"),
    [
        ("qwen3", "int4", False),
        pytest.param("qwen3_moe", None, True, marks=pytest.mark.exhaustive),
        pytest.param("qwen3_moe", "int4", False, marks=pytest.mark.exhaustive),
    ],
)
def test_warm_finds_them_from_the_config(family, format, training):
    model = og.nn.accelerate(tiny(family, num_hidden_layers=1), format)
    wanted = wanted_for(model.config, 1, format, "sm_90a", None, "both", training)
    assert missed(model, {each.source().digest for each in wanted}, training) == []


def test_packed_rows_are_foreseen_for_training_and_by_warm(built):
    model, positions = og.nn.accelerate(tiny("llama", num_hidden_layers=1)), torch.arange(40)[None] % 25
    with rehearsing() as uses, torch.no_grad():
        model(tokens(1, 40), position_ids=positions, use_cache=False)
    ((op, call),) = (each for each in uses.calls.values() if each[0].name == "flash_attn_varlen")
    digest = jit_source(op, call, untuned_config(op, call.problem, GPU)).digest
    assert digest in {each.source().digest for each in wanted_for(model.config, 1, None, "sm_90a", None, "both")}
    for training in (False, True):
        building.build_kernels(model, CPU, GPU, training, tune=False)
        assert (digest in built) == training


@pytest.mark.exhaustive
def test_an_adapters_kernels_are_found_too(built):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = og.nn.accelerate(peft.get_peft_model(tiny("llama", num_hidden_layers=1), config)).eval()
    building.build_kernels(model, CPU, GPU, training=True, tune=False)
    assert missed(model, built, training=True) == []


def test_a_later_process_looks_for_them_only_if_one_is_gone(built):
    def build(width):
        built.clear()
        model = og.nn.accelerate(torch.nn.Sequential(torch.nn.Linear(width, 64), torch.nn.LayerNorm(64)).bfloat16())
        building.build_kernels(model, CPU, GPU, training=False, tune=False)
        return list(built)

    first = build(128)
    assert first and not build(128) and build(256)
    (cache_folder() / first[0] / "library.so").unlink()
    assert sorted(build(128)) == sorted(first)


def test_a_first_call_that_was_not_foreseen_builds_every_size_and_never_tunes(built):
    with rehearsing() as rehearsal:
        og.linear(torch.ones(3, 256).bfloat16(), torch.ones(512, 256).bfloat16())
    ((op, call),) = rehearsal.calls.values()
    assert ahead.config_built_ahead(op, call, GPU) is None and not built
    og.nn.accelerate(torch.nn.Linear(8, 8))
    assert ahead.config_built_ahead(op, call, GPU) == untuned_config(op, call.problem, GPU)
    assert set(built) == {
        each.source().digest for each in wanted_for([(512, 256)], 1, None, "sm_90a", None, "both", out_dtype="bf16")
    }


def test_finding_them_leaves_the_model_as_it_was():
    model, seen = og.nn.accelerate(tiny("gpt2", num_hidden_layers=1)).train(), []
    model.transformer.h[0].register_forward_hook(lambda *given: seen.append(given))
    saved, random = {name: x.clone() for name, x in model.state_dict().items()}, torch.get_rng_state()
    with og.simulator("sm_90a"):
        assert list(rehearse(model, CPU, training=True, packs=True))
    torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)
    assert model.training and not seen and model.transformer.h[0]._forward_hooks
    assert torch.equal(torch.get_rng_state(), random) and all(x.grad is None for x in model.parameters())


def test_tuning_needs_a_gpu_and_training_a_model():
    with pytest.raises(ValueError, match="move the model there first"):
        og.nn.accelerate(torch.nn.Linear(8, 8), tune=True)
    with pytest.raises(ValueError, match="training is for a model's config"):
        og.warm([(64, 256)], arch="sm_90a", training=True)


@pytest.mark.gpu
def test_a_warmed_model_generates_frozen(monkeypatch):
    model = tiny("llama", num_hidden_layers=1)
    og.warm(model.config)
    monkeypatch.setenv("OPENGEMM_FROZEN", "1")
    og.nn.accelerate(model.cuda())
    for batch, length in ((1, 5), (3, 200)):
        made = model.generate(tokens(batch, length, "cuda"), min_new_tokens=4, max_new_tokens=4)
        assert made.shape == (batch, length + 4)


@pytest.mark.gpu
def test_nothing_is_compiled_after_accelerate(monkeypatch):
    monkeypatch.delenv("OPENGEMM_AUTOTUNE")
    model = og.nn.accelerate(tiny("llama", num_hidden_layers=1).cuda())
    for compiler in ("opengemm.build.cache.compile_library", "opengemm.build.bundles.compile_directly"):
        monkeypatch.setattr(compiler, lambda source, _: pytest.fail(f"built {source.name}"))
    for inputs in ({"input_ids": tokens(1, 300, "cuda")}, padded("left", 70, "cuda")):
        made = model.generate(**inputs, min_new_tokens=4, max_new_tokens=4)
        assert made.shape[1] == inputs["input_ids"].shape[1] + 4


@pytest.mark.gpu
def test_tuning_on_request_stores_a_config_for_every_size(store, monkeypatch):
    monkeypatch.setenv("OPENGEMM_AUTOTUNE", "1")
    monkeypatch.setattr("opengemm.tuning.selection._MOST_CANDIDATES", 2)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128, bias=False)).to("cuda", torch.bfloat16).eval()
    og.nn.accelerate(model, tune=True)
    assert sorted(entry["problem"]["m"] for entry in json.loads(store.read_text())["entries"]) == list(BUCKETS)

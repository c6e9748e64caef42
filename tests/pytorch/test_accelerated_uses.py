"""An accelerated model stays its user's: what worked with the stock model works with it."""

import copy
import pickle

import peft
import pytest
import torch
import transformers

import opengemm as og
from opengemm.nn.hugging_face.step import idle_steps
from opengemm.nn.mlp import FusedMlp
from opengemm.nn.norm import LayerNorm
from tests.pytorch.families import Trio, given, gradients, padded, tiny, tokens

pytestmark = pytest.mark.filterwarnings("error::opengemm.messages.OpenGemmWarning")


@pytest.fixture
def trio(quick_device):
    return Trio(tiny("llama"), quick_device)


def trained(model, device, **others):
    ids = tokens(2, 9, device)
    return gradients(model, model(input_ids=ids, labels=ids, **others).loss)


@pytest.mark.parametrize("window", [None, 3])
def test_packed_sequences_do_not_see_each_other(window, quick_device):
    trio, ids = Trio(tiny("mistral", sliding_window=window), quick_device), tokens(1, 14, quick_device)
    lengths = [5, 1, 8]
    positions = torch.cat([torch.arange(each) for each in lengths])[None].to(quick_device)

    def results(model):
        if model is trio.ours:
            logits = model(ids, position_ids=positions, use_cache=False).logits
        else:
            logits = torch.cat([model(each).logits for each in ids.split(lengths, 1)], 1)
        return gradients(model, logits.float().square().mean()) | {"logits": logits}

    trio.assert_agree(results)


@pytest.mark.parametrize("kind", ["dynamic", "whole", "static"])
@torch.no_grad()
def test_any_cache_serves_chunks_and_single_tokens_past_a_window(kind, quick_device):
    trio = Trio(tiny("gemma2", sliding_window=4), quick_device)
    ids, mask = padded("left", 12, quick_device).values()

    def logits(model):
        cache = {
            "dynamic": lambda: transformers.DynamicCache(config=model.config),
            "whole": transformers.DynamicCache,
            "static": lambda: transformers.StaticCache(config=model.config, max_cache_len=20),
        }[kind]()
        spans = (0, 3), (3, 4), (4, 10), (10, 11), (11, 12)
        steps = [model(ids[:, a:b], attention_mask=mask[:, :b], **given(cache)).logits for a, b in spans]
        return torch.cat(steps, 1)[mask == 1]

    trio.assert_agree(logits)


@torch.no_grad()
def test_a_mask_of_the_users_own_is_followed(trio, quick_device):
    mask = ((torch.rand(2, 1, 9, 9) < 0.5) | torch.eye(9, dtype=torch.bool)).to(quick_device)
    trio.assert_agree(lambda model: model(tokens(2, 9, quick_device), attention_mask=mask).logits)


def test_it_saves_loads_and_pickles_as_the_stock_model(trio, quick_device, tmp_path):
    ids = tokens(1, 5, quick_device)
    trio.ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(quick_device)
    torch.testing.assert_close(loaded.state_dict(), trio.stock.state_dict(), rtol=0, atol=0)
    assert type(loaded) is type(trio.stock) and "opengemm" not in (tmp_path / "config.json").read_text()
    assert torch.equal(pickle.loads(pickle.dumps(trio.ours))(ids).logits, trio.ours(ids).logits)

    other = {name: each.flip(-1) for name, each in trio.stock.state_dict().items()}
    for model in (trio.exact, trio.stock, trio.ours):
        model.load_state_dict(other)
    trio.assert_agree(lambda model: model(ids).logits)


def test_another_model_of_the_same_config_is_not_changed(quick_device):
    first, ids = tiny("llama").to(quick_device), tokens(2, 7, quick_device)
    second = type(first)(first.config).to(quick_device, torch.bfloat16)
    before = second(ids).logits
    og.nn.accelerate(first)
    assert torch.equal(second(ids).logits, before)


def test_swapping_is_its_first_step_and_a_second_call_changes_nothing(trio, quick_device):
    ids, swapped = tokens(1, 5, quick_device), og.nn.swap_modules(copy.deepcopy(trio.stock))
    changed = {name for name, x in swapped.named_modules() if type(x) is not type(trio.stock.get_submodule(name))}
    assert len(changed) == 20 and all(
        type(swapped.get_submodule(x)) is type(trio.ours.get_submodule(x)) for x in changed
    )
    og.nn.accelerate(og.nn.accelerate(swapped))
    assert [*map(type, swapped.modules())] == [*map(type, trio.ours.modules())]
    assert torch.equal(swapped(ids).logits, trio.ours(ids).logits)


def test_what_is_skipped_is_not_touched(quick_device):
    stock = tiny("llama").to(quick_device)
    ours = og.nn.accelerate(copy.deepcopy(stock), skip="model.layers.0")
    assert [*map(type, ours.model.layers[0].modules())] == [*map(type, stock.model.layers[0].modules())]
    inputs = padded("right", device=quick_device) | {"output_hidden_states": True}
    assert torch.equal(ours(**inputs).hidden_states[1], stock(**inputs).hidden_states[1])


@pytest.mark.parametrize("name", ["mlp.act_fn", "mlp.up_proj", "mlp", "self_attn.k_proj", "input_layernorm"])
def test_hooks_see_and_change_values(name, trio, quick_device):
    def results(model):
        module, seen = model.model.layers[0].get_submodule(name), {}
        module.register_forward_pre_hook(lambda _, inputs: seen.update(input=inputs[0]))
        module.register_forward_hook(lambda _, inputs, output: output.flip(-1))
        module.register_full_backward_hook(lambda _, of_inputs, of_outputs: seen.update(gradient=of_outputs[0]))
        return trained(model, quick_device) | seen

    trio.assert_agree(results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_gives_the_same_gradients(reentrant, trio, quick_device):
    wanted, runs = trained(trio.ours.train(), quick_device), []
    trio.ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    trio.ours.model.layers[0].input_layernorm.register_forward_hook(lambda *_: runs.append(1))
    torch.testing.assert_close(trained(trio.ours, quick_device), wanted, rtol=0, atol=0)
    assert len(runs) == 2


@pytest.mark.parametrize("family", ["llama", "gpt2", pytest.param("mixtral", marks=pytest.mark.exhaustive)])
def test_an_f32_model_trains_and_generates_under_autocast(family, quick_device):
    changes = {"num_experts_per_tok": 4} if family == "mixtral" else {}
    trio = Trio(tiny(family, **changes).float(), quick_device)

    def results(model):
        with torch.autocast(quick_device.type, torch.bfloat16, enabled=model is not trio.exact):
            outputs = model(tokens(2, 9, quick_device), labels=tokens(2, 9, quick_device))
        return gradients(model, outputs.loss) | {"logits": outputs.logits}

    trio.assert_agree(results)
    inputs, options = padded("left", device=quick_device), {"output_logits": True, "return_dict_in_generate": True}
    with torch.autocast(quick_device.type, torch.bfloat16):
        made = trio.ours.generate(**inputs, **options, max_new_tokens=3, min_new_tokens=3)

    @torch.no_grad()
    def logits(model):
        with torch.autocast(quick_device.type, torch.bfloat16, enabled=model is not trio.exact):
            return model(made.sequences[:1, :-1]).logits[0, -3:].float()

    trio.assert_agree(lambda model: torch.stack(made.logits, 1)[0] if model is trio.ours else logits(model))


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("gpt2", "mixtral"))]
)
def test_it_compiles_to_one_graph_of_our_operators(family, quick_device):
    changes = {"num_experts_per_tok": 4} if family == "mixtral" else {}
    trio, graphs = Trio(tiny(family, num_hidden_layers=1, **changes), quick_device), []
    inputs = padded("right", device=quick_device)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)

    def backend(graph, examples):
        graphs.append("".join(each.code for each in graph.modules() if isinstance(each, torch.fx.GraphModule)))
        return torch._dynamo.lookup_backend("inductor" if quick_device.type == "cuda" else "aot_eager")(graph, examples)

    trio.ours.compile(backend=backend, fullgraph=True)
    trio.assert_agree(lambda model: gradients(model, model(**inputs, labels=labels, use_cache=False).loss))
    (graph,) = graphs
    assert all(f"opengemm.{name}" in graph for name in ("gemm", "flash_attn", "cross_entropy"))


def test_trainer_moves_the_weights_as_for_the_stock_model(quick_device, tmp_path):
    trio = Trio(tiny("llama", num_hidden_layers=1).float(), quick_device)
    ids, mask = padded("right").values()
    rows = [
        {"input_ids": x, "attention_mask": y, "labels": x.masked_fill(y == 0, -100)}
        for x, y in zip(ids, mask, strict=True)
    ]

    def results(model):
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2}
        options |= {"optim": "sgd", "learning_rate": 0.1, "save_steps": 2, "report_to": [], "disable_tqdm": True}
        options |= {"use_cpu": quick_device.type == "cpu", "bf16": model is not trio.exact}
        trainer = transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows * 2
        )
        loss = trainer.train().training_loss
        trainer.accelerator.state._reset_state(True)
        return {"loss": torch.tensor(loss), "change": torch.nn.utils.parameters_to_vector(model.parameters()) - before}

    trio.assert_agree(results)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2").to(quick_device)
    torch.testing.assert_close(saved.state_dict(), trio.ours.state_dict(), rtol=0, atol=0)


def with_lora(model, **options):
    """Every model gets the same adapter."""
    torch.manual_seed(1)
    transposed = model.config.model_type == "gpt2"
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=24, fan_in_fan_out=transposed, **options
    )
    model = peft.get_peft_model(model, config)
    for place, each in enumerate(x for x in model.parameters() if x.requires_grad):
        each.data.copy_(0.05 * torch.randn(each.shape, generator=torch.Generator().manual_seed(place)))
    return model


@pytest.mark.parametrize(
    ("family", "format", "is_first"),
    [
        ("llama", None, True),
        ("llama", "int4", False),
        ("llama", None, False),
        ("gpt2", None, False),
        ("llama", "int4", True),
    ],
)
def test_lora_trains_generates_and_merges(family, format, is_first, quick_device):
    stock = tiny(family, num_hidden_layers=1).to(quick_device)
    if is_first:
        ours = og.nn.accelerate(with_lora(copy.deepcopy(stock)), format)
        values = og.nn.dequantize(copy.deepcopy(ours)).unload()
    else:
        ours = og.nn.accelerate(copy.deepcopy(stock), format)
        values, ours = og.nn.dequantize(copy.deepcopy(ours)), with_lora(ours)
    assert any(isinstance(each, FusedMlp) for each in ours.modules())
    stock.load_state_dict(values.state_dict())
    trio = Trio(with_lora(stock).eval(), quick_device)
    trio.ours = ours.eval()
    trio.assert_agree(lambda model: trained(model, quick_device))
    trio.assert_generation_agrees(padded("left", device=quick_device), new=3)
    assert idle_steps[ours.get_base_model()]._steps[0][1].operations
    with ours.disable_adapter(), trio.stock.disable_adapter(), trio.exact.disable_adapter():
        trio.assert_generation_agrees(padded("left", device=quick_device), new=3)

    if format:
        with pytest.raises(RuntimeError, match=r"call og.nn.dequantize\(model\) first"):
            copy.deepcopy(ours).merge_and_unload()
    trio.ours, trio.stock = og.nn.dequantize(ours).merge_and_unload(), trio.stock.merge_and_unload()
    trio.assert_generation_agrees(padded("left", device=quick_device), new=3)


@pytest.mark.parametrize("options", [{"r": 4}, {"use_dora": True}, {"lora_dropout": 1.0}], ids=str)
def test_only_plain_lora_is_added_inside_a_product(options, quick_device, monkeypatch):
    trio, sums = Trio(with_lora(tiny("llama", num_hidden_layers=1), **options).train(), quick_device), []
    monkeypatch.setattr("opengemm.nn.lora.gemm", lambda *x, **y: sums.append("c" in y) or og.gemm(*x, **y))
    trio.assert_agree(lambda model: trained(model, quick_device))
    assert sum(sums) == (0 if "use_dora" in options else 7)


def test_an_encoders_residual_sums_go_into_its_norms_unless_a_hook_would_miss_them(quick_device, monkeypatch):
    trio, seen = Trio(tiny("bert", num_hidden_layers=1), quick_device), []
    inputs, forward = padded("right", device=quick_device), LayerNorm.forward
    monkeypatch.setattr(LayerNorm, "forward", lambda self, x: seen.append(self) or forward(self, x))
    norms = [each for each in trio.ours.modules() if isinstance(each, LayerNorm)]
    with torch.no_grad():
        trio.assert_agree(lambda model: model(**inputs)[0][inputs["attention_mask"] == 1])
        assert len(set(norms) - set(seen)) == 2
        for each in norms:
            each.register_forward_hook(lambda *_: None)
        trio.ours(**inputs)
    assert set(norms) == set(seen)

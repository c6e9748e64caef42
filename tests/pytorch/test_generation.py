"""`generate` of an accelerated model. Without a GPU, a step replays its recorded operators, as a graph would."""

import copy
import gc
import threading
import weakref

import pytest
import tokenizers
import torch
import transformers

import opengemm as og
from opengemm.messages import OpenGemmWarning
from opengemm.nn.hugging_face.step import idle_steps
from tests.checkpoints.writers import save
from tests.pytorch.families import VOCAB, Trio, given, padded, tiny, tokens

pytestmark = pytest.mark.filterwarnings(
    "error::opengemm.messages.OpenGemmWarning", "ignore:torch runs attention in f32"
)


@pytest.fixture
def forwards(monkeypatch):
    """The shape of the tokens, each time that a model's Python runs."""
    seen, forward = [], torch.nn.Embedding.forward
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, ids: seen.append(ids.shape) or forward(self, ids))
    return seen


@pytest.fixture
def pair(quick_device):
    """A stock model and an accelerated one, in f32, where no rounding is likely to change a token."""
    stock = tiny("llama").float().to(quick_device)
    return stock, og.nn.accelerate(copy.deepcopy(stock))


def assert_same_tokens(pair, **options):
    inputs = {} if "input_ids" in options else padded("left", device=pair[0].device)
    wanted, got = (model.generate(**inputs | {"max_new_tokens": 8} | options) for model in pair)
    assert got.tolist() == wanted.tolist()
    return got


def words():
    """A tokenizer that has a word for each token."""
    names = ["<pad>", "<s>", "</s>", *(f"w{number}." for number in range(3, VOCAB))]
    letters = "abcdef"  # transformers spells these to find out how tokens are joined
    names[3 : 3 + len(letters)] = letters
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(names, range(VOCAB), strict=True)), []))
    backend.add_tokens(names)
    backend.decoder = tokenizers.decoders.Fuse()
    specials = {"pad_token": "<pad>", "eos_token": "</s>", "padding_side": "left"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **specials)


def test_only_the_prompt_runs_in_python_once_a_step_is_captured(quick_device, forwards):
    model = og.nn.accelerate(tiny("llama").to(quick_device))
    model.generate(tokens(2, 5, quick_device), min_new_tokens=2, max_new_tokens=2)
    forwards.clear()
    assert model.generate(tokens(2, 9, quick_device), min_new_tokens=6, max_new_tokens=6).shape == (2, 15)
    assert forwards == [(2, 9)]


@pytest.mark.parametrize("format", [None, "int4", "mxfp4", "nvfp4", "e4m3"])
def test_a_step_joins_projections_and_merges_norms_and_gates(format, quick_device):
    stock = tiny("qwen2", num_key_value_heads=4).to(quick_device)
    model = og.nn.accelerate(copy.deepcopy(stock), format)
    trio = Trio(og.nn.dequantize(copy.deepcopy(model)) if format else stock, quick_device)
    saved = copy.deepcopy(model.state_dict())
    trio.assert_generation_agrees(padded("left", device=quick_device), model)

    ((_, step),) = idle_steps[model]._steps
    names = [each.function.__name__.partition(".")[0] for each in step.operations]
    assert names.count("gemm") + names.count("_gemm_as") == 2 * 4 + 1
    assert (names.count("rms_norm_residual"), names.count("attn_decode"), names.count("swiglu")) == (4, 2, 0)
    torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)
    addresses = [each.data_ptr() for each in model.state_dict().values()]
    model.generate(tokens(1, 3, quick_device), max_new_tokens=2)
    assert addresses == [each.data_ptr() for each in model.state_dict().values()]


def logits_of_steps(model, ids, **options):
    options |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(ids, sequence_bias=[[[5], 1e4]], **options).logits[1:])


def with_block_factors(stock, folder):
    layers = {
        name: dict(
            zip(("weight", "weight_scale_inv"), og.quantize(each.weight.detach(), "e4m3", scale="128x128"), strict=True)
        )
        for name, each in stock.named_modules()
        if name.endswith("_proj")
    }
    save(
        folder, stock, layers, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    )
    return folder


@pytest.mark.parametrize("format, rounding", [("nvfp4", 2**-6), ("blocks", 2**-4)])  # the second rounds inputs to fp8
def test_joined_layers_follow_factors_that_are_not_by_row(format, rounding, quick_device, tmp_path):
    stock, ids = tiny("llama", num_key_value_heads=4), tokens(1, 5, quick_device)
    if format == "blocks":
        model = og.nn.from_pretrained(with_block_factors(stock, tmp_path), device=quick_device)
    else:
        model = og.nn.accelerate(stock.to(quick_device), format)
    before, state = logits_of_steps(model, ids), model.state_dict()
    ((_, step),) = idle_steps[model]._steps
    assert sorted(map(len, step.siblings)) == [2, 2, 3, 3]

    changed = {
        name: x * 4 for name, x in state.items() if name.endswith(("v_proj.weight_factors", "up_proj.weight_factors"))
    }
    model.load_state_dict(state | changed)
    after, apart = logits_of_steps(model, ids), logits_of_steps(model, ids, disable_compile=True)
    assert idle_steps[model]._steps[0][1] is step
    assert (after - apart).norm() < rounding * apart.norm()
    assert torch.equal(after, logits_of_steps(copy.deepcopy(model), ids)) and not torch.equal(after, before)


def test_weights_that_were_joined_still_save_load_and_train(quick_device, tmp_path):
    model, ids = og.nn.accelerate(tiny("llama").to(quick_device)), tokens(1, 5, quick_device)
    with torch.inference_mode():
        before = model.generate(ids, max_new_tokens=6)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(quick_device)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    after = model.generate(ids, max_new_tokens=6)
    assert torch.equal(after, copy.deepcopy(model).generate(ids, max_new_tokens=6)) and not torch.equal(after, before)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": list(range(0, VOCAB, 2))},
        {"eos_token_id": list(range(0, VOCAB, 3))},
        {"eos_token_id": list(range(0, VOCAB, 2)), "min_new_tokens": 3},
        {"eos_token_id": list(range(0, VOCAB, 2)), "min_length": 16},
        {"eos_token_id": None},
        {"max_new_tokens": 1},
        {"do_sample": True, "top_k": 1},
        {"do_sample": True, "top_p": 1e-4, "temperature": 2.0},
        {"do_sample": True, "min_p": 0.9999},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 5},
        {"num_beams": 2},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_tokens_are_the_stock_models(options, pair):
    for _ in range(2):  # with a new step, and with one that is used again
        assert_same_tokens(pair, **options)


def test_a_step_follows_new_settings_with_no_new_capture(pair, forwards):
    assert_same_tokens(pair, repetition_penalty=1.1)
    forwards.clear()
    inputs = {**padded("left", 9, pair[0].device), "max_new_tokens": 8, "pad_token_id": 5}
    options = {"repetition_penalty": 0.5, "eos_token_id": list(range(0, VOCAB, 4))}
    got = pair[1].generate(**inputs, **options)
    assert len(forwards) == 1 and got.tolist() == pair[0].generate(**inputs, **options).tolist()


def test_samples_have_the_stock_distribution_and_follow_the_seed(pair):
    stock, ours = pair
    for model in pair:  # every position now has the same scores
        model.lm_head.weight.data.zero_()
        model.lm_head.bias = torch.nn.Parameter(torch.arange(VOCAB, device=model.device) / 4)
    options = {"do_sample": True, "temperature": 0.6, "top_k": 8, "top_p": 0.8, "max_new_tokens": 12}
    ids, drawn = tokens(20, 2, stock.device), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        drawn.append(ours.generate(ids, **options)[:, 2:])
    assert torch.equal(drawn[0], drawn[1]) and not torch.equal(drawn[0], drawn[2])
    chances = stock.generate(ids[:1], **options, return_dict_in_generate=True, output_scores=True).scores[0][0]
    wanted, counts = 240 * chances.softmax(0), drawn[0].flatten().bincount(minlength=VOCAB)
    assert ((counts - wanted).abs() <= 4 * wanted.sqrt()).all()
    assert len(drawn[0].unique(dim=0)) == 20 and drawn[0].unique(dim=1).shape[1] == 12  # each draws afresh


def test_scores_logits_and_the_cache_are_returned(pair):
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, "max_new_tokens": 4}
    inputs = padded("left", device=pair[0].device)
    wanted, got = (model.generate(**inputs, **options, repetition_penalty=1.3) for model in pair)
    assert got.keys() == wanted.keys()
    for name in ("sequences", "scores", "logits"):
        torch.testing.assert_close(got[name], wanted[name], rtol=1e-4, atol=1e-4)
    caches = [each[list(each)[-1]].layers[1].keys[0] for each in (got, wanted)]
    torch.testing.assert_close(*caches, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("window", [None, 4])
def test_a_conversation_goes_on_in_the_users_cache(window, quick_device):
    stock = tiny("mistral", sliding_window=window).float().to(quick_device)
    results = []
    for model in (stock, og.nn.accelerate(copy.deepcopy(stock))):
        ids, cache = tokens(1, 6, quick_device), transformers.DynamicCache(config=model.config)
        for turn in (3, 4):
            ids = model.generate(torch.cat([ids, tokens(1, turn, quick_device)], 1), max_new_tokens=5, **given(cache))
        results.append((ids.tolist(), cache.get_seq_length()))
    assert results[0] == results[1]


def test_the_cache_grows_when_it_has_to(pair, monkeypatch):
    monkeypatch.setattr("opengemm.nn.hugging_face.generation._ROOM", 4)
    assert assert_same_tokens(pair, max_new_tokens=24, eos_token_id=None, repetition_penalty=1.2).shape[1] == 36


def test_embeddings_may_be_the_prompt(pair):
    embedded = pair[0].get_input_embeddings()(tokens(2, 5, pair[0].device)).detach()
    assert assert_same_tokens(pair, input_ids=None, inputs_embeds=embedded).shape == (2, 8)


def test_a_users_processors_criteria_and_streamer_see_what_they_would_have(pair, forwards):
    class Streamer(list):
        def put(self, ids):
            self.append(ids.tolist())

        def end(self):
            self.append("end")

    def watched(model, is_watched):
        log = Streamer()

        def processor(ids, scores):
            log.put(ids)
            return scores.roll(ids.shape[1], 1)

        def criterion(ids, scores):
            log.put(ids)
            return ids[:, -1] % 3 == 0

        others = {"logits_processor": [processor], "stopping_criteria": [criterion]} if is_watched else {}
        ends = {"eos_token_id": list(range(0, VOCAB, 3)), "max_new_tokens": 30}
        model.generate(**padded("left", device=model.device), streamer=log, **others, **ends)
        return log

    for is_watched in (False, True):
        assert watched(pair[1], is_watched) == watched(pair[0], is_watched)
    forwards.clear()
    assert len(watched(pair[1], True)) > 6 and len(forwards) == 1


def test_stop_strings_and_pipelines(pair):
    tokenizer, ids = words(), tokens(1, 4, pair[0].device)
    stop = tokenizer.decode(pair[0].generate(ids, max_new_tokens=3)[0, -2:])
    assert assert_same_tokens(pair, input_ids=ids, stop_strings=stop, tokenizer=tokenizer).shape[1] <= 7
    pipelines = (transformers.pipeline("text-generation", x, tokenizer=tokenizer, device=x.device) for x in pair)
    wanted, got = (
        each(["w20.w21.w22.", "w50."], batch_size=2, max_new_tokens=5, do_sample=False) for each in pipelines
    )
    assert got == wanted and idle_steps[pair[1]]._steps


def test_a_step_is_made_again_when_the_model_changes(pair):
    before = assert_same_tokens(pair)
    for model in pair:
        model.model.layers[0].self_attn.scaling *= 8
    scaled = assert_same_tokens(pair)
    for model in pair:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    assert before.tolist() != scaled.tolist() != assert_same_tokens(pair).tolist()


def test_hooks_run_at_every_step_of_transformers_own_loop(pair):
    assert_same_tokens(pair)
    for model in pair:
        model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: -output)
    with pytest.warns(OpenGemmWarning, match="own loop, since a captured step would not run the model's hooks"):
        assert_same_tokens(pair)


def test_a_step_that_asks_the_host_is_not_captured(quick_device):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock = tiny("llama", rope_parameters=rope, max_position_embeddings=14).float().to(quick_device)
    pair = stock, og.nn.accelerate(copy.deepcopy(stock))
    with pytest.warns(OpenGemmWarning, match="not captured, since .* needs the host"):
        assert_same_tokens(pair)


def test_a_model_that_cannot_take_our_cache_takes_transformers_own_loop(quick_device):
    stock = tiny("gpt_neox_japanese").float().to(quick_device)  # which asks for a view of its keys, head by head
    with pytest.warns(OpenGemmWarning, match="step fails on a static cache: RuntimeError"):
        assert_same_tokens((stock, og.nn.accelerate(copy.deepcopy(stock))))


def test_an_assistant_and_a_call_with_no_cache_take_transformers_own_loop(pair):
    with pytest.warns(OpenGemmWarning, match="has no cache"):
        assert_same_tokens(pair, use_cache=False)
    with pytest.warns(OpenGemmWarning, match="assists another"):
        assert_same_tokens(pair, input_ids=tokens(1, 4, pair[0].device), assistant_model=copy.deepcopy(pair[1]))


def test_a_model_that_has_generated_can_be_freed(quick_device):
    model = og.nn.accelerate(tiny("llama").to(quick_device))
    model.generate(tokens(1, 4, quick_device), max_new_tokens=3)
    alive = [weakref.ref(model), weakref.ref(idle_steps[model]._steps[0][1].cache)]
    del model
    gc.collect()
    assert [each() for each in alive] == [None, None]


@pytest.mark.gpu
def test_a_step_is_one_cuda_graph_and_threads_may_share_a_model(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    model, options = og.nn.accelerate(tiny("llama").cuda()), {"max_new_tokens": 20, "min_new_tokens": 20}
    prompts, results = [tokens(2, length, "cuda") for length in range(3, 7)], {}
    wanted = {ids: model.generate(ids, **options).tolist() for ids in prompts}
    assert len(replays) == 4 * 19 and len(set(replays)) == 1

    def serve(ids):
        results[ids] = model.generate(ids, **options).tolist()

    threads = [threading.Thread(target=serve, args=(ids,)) for ids in prompts]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert results == wanted

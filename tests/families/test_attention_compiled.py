"""Attention with mods under torch.compile."""

import functools

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import opengemm as og
from opengemm.fusion import attention_mods, compiled_mods
from opengemm.ops.attention.flash import FLASH_ATTN
from opengemm.ops.attention.mods import MASKED, MODDED, SLOPE
from tests.families.plain_attention import random_leaves, with_gradients
from tests.families.test_attention_mods import SIZES, spellings
from tests.sampling import sampled


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def counting_graphs(function, **settings):
    """The compiled function, and a list that gets each forward graph."""
    graphs = []

    def forward(graph, _):
        graphs.append(graph)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=forward, bw_compiler=lambda graph, _: make_boxed_func(graph))
    return torch.compile(function, backend=backend, fullgraph=True, **settings), graphs


def alibi_and_documents(device, length):
    """A partial's tensors get the names that they get under dynamo, so both ways share their kernels."""
    slopes, ids = torch.rand(2, device=device) / 9, (torch.rand(length, device=device) < 0.05).cumsum(0)
    return {
        "score_mod": functools.partial(lambda slopes, score, b, h, q, k: score + slopes[h] * (k - q), slopes),
        "mask_mod": functools.partial(lambda ids, b, h, q, k: ids[q] == ids[k], ids),
    }


def assert_as_eager(compiled, function, leaves):
    assert all(map(torch.equal, *(with_gradients(each, leaves, leaves[0]) for each in (compiled, function))))


@pytest.mark.parametrize("number", sampled(range(len(spellings())), always=[12]))
def test_each_spelling_gives_the_mod_that_it_gives_without_dynamo(number, monkeypatch):
    mods, q, found = spellings()[number], torch.zeros(2, 9, 4, 32).half(), []

    def only_trace(*arguments):
        found.append(attention_mods.trace_mods(*arguments))
        raise InterruptedError

    monkeypatch.setattr(compiled_mods, "trace_mods", only_trace)
    with pytest.raises(InterruptedError):
        torch.compile(lambda q: og.flash_attn(q, q, q, **mods), backend="eager", fullgraph=True)(q)
    found.append(attention_mods.trace_mods(FLASH_ATTN, {"q": q, **mods}))
    places = [torch.arange(size).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(SIZES)]
    scores = torch.randn(SIZES, dtype=torch.float64)
    for name in (MASKED,) if "mask_mod" in mods else (MODDED, SLOPE):
        assert torch.equal(*(op.mods.evaluated(name, scores, places, tables) for op, tables in found))


def test_one_graph_serves_new_tables_of_any_length_forward_and_backward(device):
    def attend(q, k, v, mods):
        return 2 * og.flash_attn(q, k, v, **mods)

    compiled, graphs = counting_graphs(attend, dynamic=True)
    for length in (77, 90):
        mods = alibi_and_documents(device, length)
        both = (functools.partial(each, mods=mods) for each in (compiled, attend))
        assert_as_eager(*both, random_leaves(length, length, device))
    assert len(graphs) == 1


@pytest.mark.exhaustive
def test_numbers_and_sizes_that_a_mod_computes_with_are_followed(device):
    def attend(q, k, v, factor, bias, shift):
        return og.flash_attn(q, k, v, score_mod=lambda s, b, h, q, k: factor * s + bias[-2:][(k + shift) // 9 % 2])

    compiled, leaves = counting_graphs(attend)[0], random_leaves(20, 20, device)
    for factor, length, shift in (2.0, 5, 2), (0.5, 6, 3), (0.5, 7, 3), (0.25, 7, 4):
        rest = factor, torch.randn(length, device=device), shift
        assert torch.equal(compiled(*leaves, *rest), attend(*leaves, *rest))


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_checkpointed_packed_call_with_mods_and_options(device, backend):
    bounds, slopes = torch.tensor([0, 30, 77], device=device).int(), torch.rand(2, device=device)

    def attend(q, k, v):
        options = {"window_size": (9, 0), "softcap": 2.0, "score_mod": lambda s, b, h, q, k: s + slopes[h] * (k - q)}
        return og.flash_attn_varlen(q, k, v, bounds, bounds, **options)

    compiled = torch.compile(lambda *x: checkpoint(attend, *x, use_reentrant=False), backend=backend, fullgraph=True)
    assert_as_eager(compiled, attend, random_leaves(77, 77, device, batch=()))


@pytest.mark.exhaustive
def test_a_given_output_is_written(device):
    leaves, mods = random_leaves(77, 77, device), alibi_and_documents(device, 77)
    out = torch.zeros_like(leaves[0])
    counting_graphs(lambda *x: og.flash_attn(*x, out=out, **mods))[0](*leaves)
    assert torch.equal(out, og.flash_attn(*leaves, **mods))


@pytest.mark.exhaustive
def test_a_mod_that_dynamo_cannot_follow_breaks_the_graph_and_still_runs(device):
    def alibi(slopes, score, b, h, q, k):
        torch._dynamo.graph_break()
        return score + slopes[h] * (k - q)

    mods = {**alibi_and_documents(device, 77), "score_mod": functools.partial(alibi, torch.rand(2, device=device))}
    attend = functools.partial(og.flash_attn, **mods)
    assert_as_eager(torch.compile(attend, backend="aot_eager"), attend, random_leaves(77, 77, device))


@pytest.mark.exhaustive
def test_layers_with_their_own_tables_share_an_operator_under_autocast(device):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.slopes = torch.nn.Buffer(torch.rand(2, device=device))

        def forward(self, x):
            with torch.autocast(device.type, torch.float16):
                return og.flash_attn(x, x, x, score_mod=lambda s, b, h, q, k: s + self.slopes[h] * (k - q)).float()

    model, x = torch.nn.Sequential(Layer(), Layer()), torch.randn(2, 20, 2, 32, device=device)
    compiled, graphs = counting_graphs(model)
    assert torch.equal(compiled(x), model(x))
    first, second = (node.target for node in graphs[0].graph.nodes if "flash_attn" in str(node.target))
    assert first is second


@pytest.mark.parametrize(
    "message, mod",
    [
        ("branch on data", lambda s, b, h, q, k: s if q > k else -s),
        ("sum: a mod works on one score", lambda s, b, h, q, k: (s * torch.ones(3)).sum()),
        ("score_mod must return a number", lambda s, b, h, q, k: q > k),
    ],
)
def test_what_cannot_be_a_mod_still_names_its_cause(message, mod):
    q = torch.zeros(1, 4, 1, 32).half()
    with pytest.raises(Exception, match=message):
        torch.compile(lambda q: og.flash_attn(q, q, q, score_mod=mod), backend="aot_eager")(q)

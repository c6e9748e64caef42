"""Paged and latent decode, on caches whose unused parts hold NaN."""

import pytest
import torch

import opengemm as og

BLOCK = 16
BOTH = pytest.mark.parametrize("latent", [False, True], ids=["paged", "mla"])


class Cache:
    """One sequence's tokens, in the blocks that `pages` names. The sizes are those of the case table's kernels."""

    def __init__(self, latent, length, pages, device):
        self.latent, self.device = latent, device
        heads, kv_heads, width = (16, 1, 576) if latent else (6, 2, 64)
        self.q = torch.randn(1, heads, width, device=device).bfloat16()
        self.tokens = torch.randn(2, length, kv_heads, width, device=device).bfloat16()
        self.block = 64 if latent else BLOCK
        slots = torch.full((2, max(pages) + 2, self.block, kv_heads, width), torch.nan, device=device).bfloat16()
        position = torch.arange(length)
        slots[:, torch.tensor(pages)[position // self.block], position % self.block] = self.tokens
        self.keys, self.values = slots.transpose(2, 3)

    def decode(self, tables, lengths):
        tables, lengths = (torch.as_tensor(each, dtype=torch.int32, device=self.device) for each in (tables, lengths))
        q = self.q.expand(len(lengths), *self.q.shape[1:])
        if self.latent:
            return og.mla_decode(q[..., :512], q[..., 512:], self.keys[:, 0], tables, lengths)
        return og.paged_attn_decode(q, self.keys, self.values, tables, lengths)

    def emptied(self):
        self.keys, self.values = self.keys[:0], self.values[:0]
        return self

    def assert_attends_to(self, out, tokens):
        keys, values = self.tokens[:, tokens].double().transpose(1, 2)
        values = keys[..., :512] if self.latent else values
        attend = torch.nn.functional.scaled_dot_product_attention
        expected = attend(self.q[0, :, None].double(), keys, values, enable_gqa=True)[:, 0]
        theirs = attend(self.q[0, :, None], keys.bfloat16(), values.bfloat16(), enable_gqa=True)[:, 0]
        assert (out - expected).norm() <= 2 * (theirs - expected).norm()


@BOTH
def test_unused_slots_and_empty_splits_change_nothing(device, latent):
    cache = Cache(latent, 21, [2, 0], device)
    out = cache.decode([[2, 0, *[1] * 14]] * 3, [21, 0, -5])
    cache.assert_attends_to(out[0], slice(21))
    assert not out[1:].any()


@BOTH
def test_negative_pages_are_skipped_and_what_is_past_the_end_gives_nan(device, latent):
    cache = Cache(latent, 64 if latent else BLOCK, [2], device)
    end, whole = len(cache.keys), 3 * cache.block
    tables = [[-1, 2, -(2**31)], [2, end, end], [-1, -1, -1], [2, 2, end], [2, 2, 2], [99999, 2, 2]]
    out = cache.decode(tables, [whole, cache.block, whole, whole, whole + 1, 1])
    for each in out[:2]:
        cache.assert_attends_to(each, slice(None))
    assert not out[2].any() and out[3:].isnan().all()
    for out in cache.decode([[], []], [0, 1]), cache.emptied().decode([[0], [0]], [0, 1]):
        assert not out[0].any() and out[1].isnan().all()


@BOTH
def test_each_of_a_few_queries_sees_the_tokens_up_to_its_own(device, latent):
    cache = Cache(latent, 66, [2, 0, 5, 1, 3], device)
    cache.q = queries = torch.randn(1, 3, *cache.q.shape[1:], device=device).bfloat16()
    out = cache.decode([[2, 0, 5, 1, 3]] * 2, [66, 2])
    assert out.shape[:3] == (2, *queries.shape[1:3]) and not out[1, 0].any()
    for seq, query, seen in (0, 0, 64), (0, 1, 65), (0, 2, 66), (1, 1, 1), (1, 2, 2):
        cache.q = queries[:, query]
        cache.assert_attends_to(out[seq, query], slice(seen))


def test_a_compiled_call_follows_the_number_of_queries(device):
    cache = Cache(False, 21, [2, 0], device)
    rest = cache.keys, cache.values, *(torch.tensor(each, device=device).int() for each in ([[2, 0]], [21]))
    compiled = torch.compile(lambda q: 2 * og.paged_attn_decode(q, *rest), backend="aot_eager", fullgraph=True)
    for shape in (1, 6, 64), (1, 3, 6, 64), (1, 2, 6, 64):
        q = torch.randn(shape, device=device).bfloat16()
        assert torch.equal(compiled(q), 2 * og.paged_attn_decode(q, *rest))


@pytest.mark.parametrize("queries, message", [(65, "up to 64 queries, got 65"), (0, "queries to be 1 or more")])
def test_too_many_queries_or_none_are_refused(queries, message):
    cache = Cache(False, 21, [2, 0], "cpu")
    cache.q = torch.zeros(1, queries, 6, 64).bfloat16()
    with og.simulator("sm_90a"), pytest.raises(ValueError, match=message):
        cache.decode([[2, 0]], [21])


def test_huge_scores_pick_the_best_key(device):
    cache = Cache(False, 21, [2, 0], device)
    cache.q *= 2.0**40
    cache.assert_attends_to(cache.decode([[2, 0]], [21])[0], slice(21))


def test_splits_merge_in_one_order():
    cache, results = Cache(False, 300, list(range(19)), "cpu"), []
    for seed in range(3):
        with og.simulator("sm_90a", seed=seed):
            results.append(cache.decode([list(range(19))], [300]))
    assert all(torch.equal(results[0], each) for each in results)
    cache.assert_attends_to(results[0][0], slice(None))


@pytest.mark.gpu
@BOTH
def test_a_graph_stays_right_as_the_length_grows(latent):
    pages = torch.randperm(512).tolist()
    cache = Cache(latent, 8000, pages, "cuda")
    tables, lengths = (torch.tensor(each, dtype=torch.int32, device="cuda") for each in ([pages], [1]))
    cache.decode(tables, lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = cache.decode(tables, lengths)
    for length in (2, 17, 1000, 8000):
        lengths.fill_(length)
        graph.replay()
        cache.assert_attends_to(out[0], slice(length))


@pytest.mark.parametrize(
    "rank, rope_dim, width, message",
    [
        (48, 16, 64, "q_nope must be a multiple of 32, from 32 to 1024; got 48"),
        (512, 256, 768, "q_pe must be a multiple of 8, from 8 to 128; got 256"),
        (64, 16, 64, r"kv_cache is \[1, 4, 64\], and must be"),
    ],
)
def test_unsupported_latent_sizes_are_refused(rank, rope_dim, width, message):
    tensors = (torch.zeros(1, rows, cols).half() for rows, cols in ((2, rank), (2, rope_dim), (4, width)))
    with og.simulator("sm_90a"), pytest.raises(ValueError, match=message):
        og.mla_decode(*tensors, torch.zeros(1, 1).int(), torch.ones(1).int())

#!/usr/bin/env python3
"""Times attention as models use it: short sequences, training, packed batches, and masks and mods."""

import argparse
import functools
import itertools
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from benchmark_fused import step
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import opengemm as og
from opengemm.verify.timing import Replay, capture, interleave

TOKENS, HEADS, SETS = 16384, 16, 2


class Row(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of q, k and v
    ours: Callable[..., Tensor]
    peer: Callable[..., Tensor]
    trains: bool = True


def with_heads_first(function: Callable[..., Tensor], **options: Any) -> Callable[..., Tensor]:
    return lambda *qkv: function(*(each.transpose(1, 2) for each in qkv), **options).transpose(1, 2)


def against_cudnn(lengths: Sequence[int], head_dims: Sequence[int], trains: bool) -> Iterator[Row]:
    cudnn = sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(functional.scaled_dot_product_attention)
    for length, head_dim, causal in itertools.product(lengths, head_dims, (False, True)):
        name, shape = f"{length} x {head_dim}{', causal' * causal}", (TOKENS // length, length, HEADS, head_dim)
        ours = functools.partial(og.flash_attn, causal=causal)
        yield Row(name, shape, ours, with_heads_first(cudnn, is_causal=causal), trains)


def mixed_starts(tokens: int, sequences: int) -> list[int]:
    return [0, *sorted(random.Random(sequences).sample(range(1, tokens), sequences - 1)), tokens]


def packed() -> Iterator[Row]:
    for sequences, head_dim in itertools.product((5, 23, 90), (64, 128)):
        starts = mixed_starts(TOKENS, sequences)
        bounds = torch.tensor(starts, dtype=torch.int32, device="cuda")
        longest = max(end - start for start, end in itertools.pairwise(starts))
        ours = functools.partial(og.flash_attn_varlen, cu_seqlens_q=bounds, cu_seqlens_k=bounds, causal=True)
        sizes = {"cu_seq_q": bounds, "cu_seq_k": bounds, "max_q": longest, "max_k": longest}
        peer = functools.partial(varlen_attn, **sizes, window_size=(-1, 0))
        yield Row(f"{sequences} sequences x {head_dim}", (TOKENS, HEADS, head_dim), ours, peer)


def variants(length: int) -> Iterator[Row]:
    slopes = torch.exp2(-8 * torch.arange(1, HEADS + 1, device="cuda") / HEADS)
    documents = torch.bucketize(torch.arange(length), torch.tensor(mixed_starts(length, 7)), right=True).cuda()

    def causal(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return k <= q

    def in_document(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (documents[q] == documents[k])

    def alibi(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return score + slopes[h] * (k - q)

    for name, options, score_mod, mask_mod in (
        ("window", {"window_size": (1023, 0)}, None, lambda b, h, q, k: (k <= q) & (q - k < 1024)),
        ("cap", {"softcap": 50.0}, lambda score, b, h, q, k: 50 * torch.tanh(score / 50), causal),
        ("ALiBi", {"score_mod": alibi}, alibi, causal),
        ("documents", {"mask_mod": in_document}, None, in_document),
    ):
        torch.compiler.reset()
        mask, flex = create_block_mask(mask_mod, None, None, length, length), torch.compile(flex_attention)
        ours = functools.partial(og.flash_attn, causal=True, **options)
        peer = with_heads_first(flex, score_mod=score_mod, block_mask=mask)
        yield Row(f"{name}, {length}", (TOKENS // length, length, HEADS, 128), ours, peer)


TABLES: dict[str, Callable[[], Iterator[Row]]] = {
    "short": lambda: against_cudnn((128, 197, 384, 600, 1024, 1500, 2300, 4096), (64, 128), trains=False),
    "training": lambda: against_cudnn((4096, 5000, 8192, 16384), (128,), trains=True),
    "packed": packed,
    "variants": lambda: itertools.chain(variants(3000), variants(8192)),
}


def speedup_of(row: Row) -> float:
    device = torch.device("cuda", 0)
    noise = functools.partial(torch.randn, row.shape, dtype=torch.bfloat16, device=device)
    sets = [[noise(requires_grad=row.trains) for _ in "qkv"] for _ in range(SETS)]
    grads = [noise()] * row.trains
    runs = [functools.partial(step, each, grads) for each in (row.ours, row.peer)]
    for found, wanted in zip(*(run(sets[0]) for run in runs), strict=True):
        if not (found - wanted).float().norm() <= 2**-6 * wanted.float().norm():
            raise ValueError(f"{row.name}: our result and the peer's differ")
    ours, theirs = interleave(device, [Replay(capture(device, run, sets), SETS) for run in runs], 12, 8000)
    speedup = statistics.median(other / own for own, other in zip(ours, theirs, strict=True))
    print(f"{row.name:<24}{statistics.median(ours):9.1f}{statistics.median(theirs):9.1f}{speedup:7.3f}", flush=True)
    return speedup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    tables = parser.parse_args().tables
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: our microseconds, the peer's, and the speed-up")
    for name in tables:
        speedups = list(map(speedup_of, TABLES[name]()))
        print(f"{name}: geomean {statistics.geometric_mean(speedups):.3f}, lowest {min(speedups):.3f}\n", flush=True)


if __name__ == "__main__":
    main()

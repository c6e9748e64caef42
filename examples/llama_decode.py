#!/usr/bin/env python3
"""One decode step of a Llama, made only of opengemm's operators and captured in one CUDA graph.

    python examples/llama_decode.py          # a tiny model, checked against torch; simulated if there is no GPU
    python examples/llama_decode.py --time   # Llama-3-8B's sizes, beside eager and compiled torch; needs 30 GB

The weights are random, so the tokens mean nothing.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import opengemm as og

PAGE, EPS, THETA = 16, 1e-5, 500000.0


class Sizes(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    inner: int
    vocab: int


LLAMA_3_8B = Sizes(layers=32, width=4096, heads=32, kv_heads=8, head_dim=128, inner=14336, vocab=128256)
TINY = Sizes(layers=2, width=64, heads=2, kv_heads=1, head_dim=32, inner=64, vocab=128)


class Layer(NamedTuple):
    qkv: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor  # the rows of the two alternate, as `og.interleave` gives them
    down: Tensor
    next_norm: Tensor  # the next layer's first norm, or the model's last


class Weights:
    def __init__(self, sizes: Sizes, device: str) -> None:
        def matrix(rows: int, cols: int) -> Tensor:
            return torch.empty(rows, cols, device=device, dtype=torch.bfloat16).normal_(std=cols**-0.5)

        def norm() -> Tensor:
            return torch.empty(sizes.width, device=device, dtype=torch.bfloat16).uniform_(0.5, 1.5)

        _, width, heads, kv_heads, head_dim, inner, vocab = self.sizes = sizes
        self.embedding, self.first_norm, self.head = matrix(vocab, width), norm(), matrix(vocab, width)
        attention = ((heads + 2 * kv_heads) * head_dim, width), (width, heads * head_dim)
        self.layers = [
            Layer(
                *(matrix(*each) for each in attention), norm(), matrix(2 * inner, width), matrix(width, inner), norm()
            )
            for _ in range(sizes.layers)
        ]

    def split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Views of [batch, heads, head_dim]."""
        sizes = self.sizes
        return qkv.unflatten(1, (-1, sizes.head_dim)).split([sizes.heads, sizes.kv_heads, sizes.kv_heads], 1)


class Decoder:
    """All that changes between steps is on the device, so one captured graph serves every step."""

    def __init__(self, weights: Weights, batch: int, length: int) -> None:
        self.weights, sizes, device = weights, weights.sizes, weights.head.device
        pages = -(-length // PAGE)
        self.caches = weights.head.new_zeros(sizes.layers, 2, batch * pages, sizes.kv_heads, PAGE, sizes.head_dim)
        self.tables = torch.arange(batch * pages, device=device, dtype=torch.int32).view(batch, pages)
        self.tokens = torch.zeros(batch, device=device, dtype=torch.int32)
        # Each sequence's position, its length with the new token, and that token's slot in the cache.
        self.cursors = torch.stack([self.tokens, self.tokens + 1, self.tables[:, 0] * PAGE])

    def step(self) -> Tensor:
        """Returns the logits, and replaces the tokens with the likeliest next ones."""
        weights, (positions, lengths, slots) = self.weights, self.cursors
        residual = og.embedding_lookup(weights.embedding, self.tokens)
        x = og.rms_norm(residual, weights.first_norm, EPS)
        for layer, (keys, values) in zip(weights.layers, self.caches, strict=True):
            q, k, v = weights.split(og.linear(x, layer.qkv))
            q, k = og.rope(q, k, positions=positions, theta=THETA)
            og.reshape_and_cache_(keys, values, k, v, slots)
            mixed = og.paged_attn_decode(q, keys, values, self.tables, lengths)
            x, residual = og.rms_norm_residual(og.linear(mixed.flatten(1), layer.output), residual, layer.mlp_norm, EPS)
            hidden = og.linear(x, layer.gate_up, activation="swiglu", gate_layout="interleaved")
            x, residual = og.rms_norm_residual(og.linear(hidden, layer.down), residual, layer.next_norm, EPS)
        logits = og.linear(x, weights.head)
        og.argmax(logits, out=self.tokens)
        return logits


class TorchDecoder:
    """The same step in torch, with a static cache."""

    def __init__(self, weights: Weights, batch: int, length: int) -> None:
        self.weights, sizes, device = weights, weights.sizes, weights.head.device
        shape = batch, sizes.kv_heads, length, sizes.head_dim
        self.caches = [(weights.head.new_zeros(shape), weights.head.new_zeros(shape)) for _ in weights.layers]
        self.tokens = torch.zeros(batch, device=device, dtype=torch.int64)
        self.cursors = torch.zeros(1, device=device, dtype=torch.int64)  # the position
        self.places = torch.arange(length, device=device)
        frequencies = THETA ** (-torch.arange(0, sizes.head_dim, 2, device=device) / sizes.head_dim)
        angles = self.places[:, None] * frequencies
        self.cos, self.sin = angles.cos().bfloat16(), angles.sin().bfloat16()

    def step(self) -> Tensor:
        weights, sizes, position = self.weights, self.weights.sizes, self.cursors
        cos, sin, seen = self.cos[position], self.sin[position], (self.places <= position).view(1, 1, 1, -1)

        def turned(x: Tensor) -> Tensor:
            a, b = x.chunk(2, -1)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

        residual = functional.embedding(self.tokens, weights.embedding)
        x = functional.rms_norm(residual, (sizes.width,), weights.first_norm, EPS)
        for layer, (keys, values) in zip(weights.layers, self.caches, strict=True):
            q, k, v = weights.split(functional.linear(x, layer.qkv))
            keys[:, :, position], values[:, :, position] = turned(k)[:, :, None], v[:, :, None]
            # The heads that share keys go in as several queries, so that the cache is read once.
            groups = turned(q).unflatten(1, (sizes.kv_heads, -1))
            mixed = functional.scaled_dot_product_attention(groups, keys, values, seen)
            residual = residual + functional.linear(mixed.flatten(1), layer.output)
            both = functional.linear(functional.rms_norm(residual, (sizes.width,), layer.mlp_norm, EPS), layer.gate_up)
            residual = residual + functional.linear(functional.silu(both[:, 0::2]) * both[:, 1::2], layer.down)
            x = functional.rms_norm(residual, (sizes.width,), layer.next_norm, EPS)
        logits = functional.linear(x, weights.head)
        self.tokens.copy_(logits.argmax(1))
        return logits


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Runs the step once first, since kernels cannot be tuned during a capture."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


def largest_error(weights: Weights, batch: int, steps: int) -> float:
    """Of our logits against torch's, as a share of their norm. Both are fed the same tokens."""
    ours, theirs = Decoder(weights, batch, steps), TorchDecoder(weights, batch, steps)
    step, errors = captured(ours.step) if ours.tokens.is_cuda else ours.step, []
    ours.tokens.random_(weights.sizes.vocab)
    for _ in range(steps):
        theirs.tokens.copy_(ours.tokens)
        logits, expected = step().float(), theirs.step().float()
        errors.append((logits - expected).norm() / expected.norm())
        ours.cursors += 1
        theirs.cursors += 1
    return float(torch.stack(errors).max())


def milliseconds(steps: list[Callable[[], Tensor]], rounds: int = 7, repeats: int = 20) -> list[float]:
    """The median of each. They take turns, so that the GPU's clocks treat them alike."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds):
        for step, samples in zip(steps, times, strict=True):
            step()
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(repeats):
                step()
            torch.cuda.synchronize()
            samples.append((time.perf_counter() - started) / repeats * 1e3)
    return [statistics.median(samples) for samples in times]


def time_batch(weights: Weights, batch: int, context: int) -> None:
    ours, theirs = Decoder(weights, batch, context), TorchDecoder(weights, batch, context)
    for decoder in (ours, theirs):
        decoder.cursors += context - 1  # both then read their whole cache
    compiled = torch.compile(theirs.step, fullgraph=True, dynamic=False)
    times = milliseconds([captured(ours.step), theirs.step, captured(compiled)])
    print(f"| {batch} | {' | '.join(f'{each:.3f}' for each in times)} | {times[2] / times[0]:.2f}x |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--time", action="store_true", help="time Llama-3-8B's sizes")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32], help="the batches to time")
    parser.add_argument("--context", type=int, default=1024, help="the tokens of each sequence when timing")
    parser.add_argument("--layers", type=int, default=LLAMA_3_8B.layers, help="the layers when timing")
    options, has_gpu = parser.parse_args(), torch.cuda.is_available()
    if options.time and not has_gpu:
        parser.error("--time needs a GPU")
    if min(*options.batch, options.context, options.layers) < 1:
        parser.error("--batch, --context and --layers must be 1 or more")
    torch.manual_seed(0)

    if not options.time:
        with contextlib.nullcontext() if has_gpu else og.simulator("sm_90a"):
            error = largest_error(Weights(TINY, "cuda" if has_gpu else "cpu"), batch=2, steps=3)
        print(f"{'In a CUDA graph' if has_gpu else 'Simulated'}: the logits are within {error:.2%} of torch's")
        raise SystemExit(0 if error < 0.03 else "that is more than bf16's rounding explains")

    weights = Weights(LLAMA_3_8B._replace(layers=options.layers), "cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bf16, {options.layers} layers")
    print(f"The logits are within {largest_error(weights, options.batch[0], steps=3):.2%} of torch's")
    print(f"Milliseconds a token, with {options.context} tokens in the cache:\n")
    print("| Batch | opengemm, in a graph | Eager torch | Compiled torch, in a graph | Speed-up over compiled |")
    print("|--:|--:|--:|--:|--:|")
    for batch in options.batch:
        time_batch(weights, batch, options.context)


if __name__ == "__main__":
    main()

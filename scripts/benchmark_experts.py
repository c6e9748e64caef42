#!/usr/bin/env python3
"""Times og.moe: training against a layer on torch._grouped_mm, and a few tokens against the rate of reading."""

import argparse
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from benchmark_fused import step
from torch import Tensor
from torch.nn import functional

import opengemm as og
from opengemm.verify.timing import Replay, capture, interleave

DEVICE = torch.device("cuda", 0)
ROUTINGS = 16  # taken in turn, so that the chosen experts do not stay in L2
PROBE_BYTES = 2**31


class Layer(NamedTuple):
    hidden: int
    inner: int
    experts: int
    top_k: int

    def __str__(self) -> str:
        return f"{self.hidden} x {self.inner}, {self.top_k} of {self.experts}"

    def stacks(self) -> list[Tensor]:
        shapes = (self.experts, 2 * self.inner, self.hidden), (self.experts, self.hidden, self.inner)
        return [noise(*shape).mul_(shape[-1] ** -0.5) for shape in shapes]

    def routing(self, tokens: int) -> tuple[Tensor, Tensor]:
        scores, indices = torch.randn(tokens, self.experts, device=DEVICE).topk(self.top_k)
        return indices, scores.softmax(-1)


TRAINED = (
    (8192, Layer(2048, 1408, 64, 6)),
    (5000, Layer(2048, 768, 128, 8)),
    (24576, Layer(1536, 256, 128, 8)),
    (13000, Layer(2048, 512, 256, 8)),
    (32768, Layer(4096, 1024, 128, 8)),  # SonicMoE's largest
)
SERVED = (Layer(2048, 768, 128, 8), Layer(4096, 1536, 128, 8))


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def on_grouped_mm(x: Tensor, gate_up: Tensor, down: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    experts, order = indices.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // indices.shape[1]], gate_up.mT, offs=ends).chunk(2, -1)
    rows = torch._grouped_mm(functional.silu(gate) * up, down.mT, offs=ends)
    return (rows[order.argsort()].view(*indices.shape, -1) * weights.to(x.dtype)[..., None]).sum(1)


def check(found: Sequence[Tensor], wanted: Sequence[Tensor], layer: Layer) -> None:
    for ours, theirs in zip(found, wanted, strict=True):
        if not (ours - theirs).norm(dtype=torch.float32) <= 2**-6 * theirs.norm(dtype=torch.float32):
            raise ValueError(f"{layer}: our result and the peer's differ")


def microseconds(runs: Sequence[Callable[[Any], object]], sets: Sequence[Any]) -> list[float]:
    replays = [Replay(capture(DEVICE, run, sets), len(sets)) for run in runs]
    return [statistics.median(times) for times in interleave(DEVICE, replays, 8, 8000)]


def training() -> None:
    print("Forward and backward: our microseconds, the peer's, the speed-up, and our TFLOP/s")
    for tokens, layer in TRAINED:
        indices, weights = layer.routing(tokens)
        x, gate_up, down, weights = (
            each.requires_grad_() for each in (noise(tokens, layer.hidden), *layer.stacks(), weights)
        )
        args, grad = [x, gate_up, down, indices, weights], noise(tokens, layer.hidden)
        runs = [functools.partial(step, function, [grad]) for function in (og.moe, on_grouped_mm)]
        check(runs[0](args), runs[1](args), layer)
        ours, theirs = microseconds(runs, [args])
        rate = 18 * tokens * layer.top_k * layer.hidden * layer.inner / ours / 1e6
        print(f"{tokens:>6} tokens, {layer!s:<24}{ours:9.0f}{theirs:9.0f}{theirs / ours:7.2f}{rate:6.0f}", flush=True)


def bytes_of(stack: Any) -> int:
    return stack.nbytes if isinstance(stack, Tensor) else stack.data.nbytes + stack.scales.nbytes


def serving(formats: Sequence[str]) -> None:
    [probe] = microseconds([torch.sum], [noise(PROBE_BYTES // 2)])
    print(f"Forward: our microseconds, and our share of the {PROBE_BYTES / probe / 1e3:.0f} GB/s at which a sum reads")
    for layer in SERVED:
        floats = layer.stacks()
        for name in formats:
            stacks = floats if name == "bf16" else [og.prepare_weight(each, name) for each in floats]
            values = floats if name == "bf16" else [each.dequantize().bfloat16() for each in stacks]
            for tokens in (1, 3, 8, 23, 64):
                x, routings = noise(tokens, layer.hidden), [layer.routing(tokens) for _ in range(ROUTINGS)]
                run = functools.partial(og.moe, x, *stacks)
                check([run(*routings[0])], [on_grouped_mm(x, *values, *routings[0])], layer)
                [ours] = microseconds([lambda routing, run=run: run(*routing)], routings)
                chosen = statistics.mean(len(indices.unique()) for indices, _ in routings) / layer.experts
                share = chosen * sum(map(bytes_of, stacks)) / ours / (PROBE_BYTES / probe)
                print(f"{tokens:>3} tokens, {layer!s:<24}{name:<6}{ours:9.1f}{share:6.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=["training", "serving"], default=["training", "serving"])
    parser.add_argument("--formats", nargs="+", choices=["bf16", "int4", "mxfp4", "nvfp4"], default=["bf16", "int4"])
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    if "training" in arguments.tables:
        training()
    if "serving" in arguments.tables:
        serving(arguments.formats)


if __name__ == "__main__":
    main()

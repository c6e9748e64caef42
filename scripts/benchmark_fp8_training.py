#!/usr/bin/env python3
"""Times a linear layer forward and backward in format="fp8_training", with all its rounding, against torch in bf16."""

import functools
import statistics

import torch
from benchmark_fused import step

import opengemm as og
from opengemm.verify.timing import Replay, capture, interleave

SHAPES = ((16384, 8192, 8192), (8192, 28672, 4096), (8192, 4096, 14336), (5000, 6144, 4096), (2300, 2048, 2048))


def speedup_at(tokens: int, outputs: int, inputs: int) -> float:
    device = torch.device("cuda", 0)
    x, weight, grad = (
        torch.randn(shape, dtype=torch.bfloat16, device=device)
        for shape in ((tokens, inputs), (outputs, inputs), (tokens, outputs))
    )
    args = [x.requires_grad_(), weight.requires_grad_()]
    layer = og.nn.Linear(inputs, outputs, bias=False, device="meta", format="fp8_training")
    functions = (lambda x, w: torch.func.functional_call(layer, {"weight": w}, x), torch.nn.functional.linear)
    runs = [functools.partial(step, function, [grad]) for function in functions]
    for found, wanted in zip(runs[0](args), runs[1](args), strict=True):
        if not (found - wanted).float().norm() <= 2**-4 * wanted.float().norm():  # two roundings to three bits
            raise ValueError("our result and torch's differ by more than fp8 explains")
    ours, theirs = interleave(device, [Replay(capture(device, run, [args]), 1) for run in runs], 10, 8000)
    return statistics.median(other / own for own, other in zip(ours, theirs, strict=True))


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: tokens x outputs x inputs, and the speed-up")
    for shape in SHAPES:
        print(f"{'x'.join(map(str, shape)):<20}{speedup_at(*shape):6.2f}", flush=True)


if __name__ == "__main__":
    main()

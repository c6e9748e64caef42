#!/usr/bin/env python3
"""Measures what calls cost on the host: a first call, a later process, an emit, a warm call and a training step.

Give `products` or `fused_functions` for only that part.
"""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

import opengemm as og

UNTUNED_SHAPE = (700, 5120, 3584)  # in no shipped store


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def first_result() -> float:
    m, n, k = UNTUNED_SHAPE
    a, b = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
    torch.cuda.synchronize()
    return seconds(lambda: (og.gemm(a, b), torch.cuda.synchronize()))


def first_emit() -> float:
    return seconds(lambda: og.emit_kernel(atype="bf16", m=700, n=5120, k=3584, arch="sm_90a", file=False))


def block(width: int) -> torch.nn.Module:
    """Two products and a row kernel."""
    nn = torch.nn
    layers = nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width), nn.Tanh(), nn.LayerNorm(width)
    return nn.Sequential(*layers).to("cuda", torch.bfloat16)


def first_fused_call() -> float:
    module, x = block(2048), torch.randn(700, 2048, device="cuda", dtype=torch.bfloat16)
    with torch.no_grad():
        return seconds(lambda: (og.fuse(module)(x), torch.cuda.synchronize()))


def first_fused_step() -> float:
    module, x = block(2048), torch.randn(700, 2048, device="cuda", dtype=torch.bfloat16)
    return seconds(lambda: (og.fuse(module)(x).backward(x), torch.cuda.synchronize()))


def fused_calls() -> None:
    def norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    def sides(function: Callable[..., object], call: Callable[..., object]) -> dict[str, Callable[[], object]]:
        forms = {"og.fuse": og.fuse(function), "torch.compile": torch.compile(function)}
        return {name: functools.partial(call, form) for name, form in forms.items()}

    module, x = block(256), torch.randn(64, 256, device="cuda", dtype=torch.bfloat16)
    weight, fused = x[0].clone(), og.fuse(module)
    with torch.no_grad():
        in_turns("A fused norm", sides(norm, lambda form: form(x, weight, 1e-6)), 100)
        in_turns("A fused block", sides(module, lambda form: form(x)), 50)
        times = [seconds(functools.partial(fused, x[:rows])) for rows in range(40, 60)]
    print(f"The block at a new number of rows: {1000 * statistics.median(times):.0f} ms")
    in_turns(
        "The block, forward and backward", sides(module, lambda form: (form(x).backward(x), module.zero_grad())), 20
    )


def in_new_process(function: Callable[[], float], **environment: str) -> float:
    command = [sys.executable, __file__, function.__name__]
    return float(subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True).stdout)


def in_turns(what: str, sides: dict[str, Callable[[], object]], calls: int) -> None:
    """The work is small enough that the GPU keeps up, so a loop's time is the host's."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(41):
        for name, call in sides.items():
            torch.cuda.synchronize()
            times[name].append(seconds(lambda call=call: [call() is None for _ in range(calls)]) / calls * 1e6)
    print(f"{what}:", ", ".join(f"{name} {statistics.median(times[name]):.1f} us" for name in sides))


def warm_calls() -> None:
    a, b = (torch.randn(rows, 256, device="cuda", dtype=torch.bfloat16) for rows in (64, 256))
    b_transposed = b.T
    sides = {"og.gemm": lambda: og.gemm(a, b, out_dtype=torch.bfloat16), "torch.mm": lambda: torch.mm(a, b_transposed)}
    in_turns("A warm call", sides, 200)


def training_step(linear: type[torch.nn.Module], rows: tuple[int, ...]) -> Callable[[], None]:
    model = torch.nn.Sequential(*(linear(256, 256, device="cuda", dtype=torch.bfloat16) for _ in range(8)))
    x, upstream = torch.randn(2, *rows, 256, device="cuda", dtype=torch.bfloat16)

    def step() -> None:
        model(x).backward(upstream)
        model.zero_grad()

    return step


def training_steps() -> None:
    for rows in ((64,), (4, 25)):
        sides = {"opengemm": training_step(og.nn.Linear, rows), "torch": training_step(torch.nn.Linear, rows)}
        in_turns(f"Eight linear layers, forward and backward, on {list(rows)} tokens", sides, 10)


def products() -> None:
    with tempfile.TemporaryDirectory() as folder:
        empty = {"OPENGEMM_CACHE": folder, "OPENGEMM_CONFIGS": folder, "OPENGEMM_AUTOTUNE": "1"}
        print(f"First call, compiling and tuning: {in_new_process(first_result, **empty):.1f} s")
        print(f"First result of a later process: {in_new_process(first_result, **empty):.2f} s")
    print(f"First emit of a process: {in_new_process(first_emit):.3f} s")
    print(f"Later emits: {statistics.median(first_emit() for _ in range(9)):.3f} s")
    warm_calls()
    training_steps()


def fused_functions() -> None:
    for what, function in (("call", first_fused_call), ("forward and backward pass", first_fused_step)):
        with tempfile.TemporaryDirectory() as folder:
            empty = {"OPENGEMM_CACHE": folder, "OPENGEMM_CONFIGS": folder, "OPENGEMM_AUTOTUNE": "0"}
            first, later = (in_new_process(function, **empty) for _ in range(2))
        print(f"First {what} of a fused block, untuned: {first:.1f} s; in a later process: {later:.1f} s")
    os.environ["OPENGEMM_AUTOTUNE"] = "0"
    fused_calls()


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, {len(os.sched_getaffinity(0))} cores", file=sys.stderr)
    for name in sys.argv[1:] or ("products", "fused_functions"):
        if (result := globals()[name]()) is not None:
            print(result)

#!/usr/bin/env python3
"""Times og.fuse on the functions of fused_suite.py: against torch.compile, or against our own operators."""

import argparse
import functools
import statistics
from collections.abc import Callable, Sequence

import torch
from fused_suite import BUILT_IN, SUITE, Case, arguments
from torch import Tensor
from torch.utils._pytree import tree_leaves

import opengemm as og
from opengemm.verify.timing import Replay, capture, interleave

_SETS = 4  # of inputs, which together are larger than the L2


def step(function: Callable[..., object], grads: Sequence[Tensor], args: Sequence[Tensor]) -> list[Tensor]:
    """The results and, if there are `grads`, the arguments' gradients."""
    results = tree_leaves(function(*args))
    wanted = [each for each in args if each.requires_grad]
    return [*(each.detach() for each in results), *(torch.autograd.grad(results, wanted, grads) if grads else ())]


def microseconds(
    case: Case, rows: int, trains: bool, peers: Sequence[str | Callable[..., object]]
) -> list[list[float]]:
    """For each round: ours, and then each peer's. A name is a mode of torch.compile."""
    device, sets = torch.device("cuda", 0), [arguments(case, rows, "cuda", trains) for _ in range(_SETS)]
    with torch.no_grad():
        grads = [torch.randn_like(each) for each in tree_leaves(case.function(*sets[0]))] if trains else []
    wide = [x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in sets[0]]
    truth, replays, errors = step(case.function, [each.float() for each in grads], wide), [], []
    for peer in (og.fuse(case.function), *peers):
        torch.compiler.reset()
        function = torch.compile(case.function, mode=peer, dynamic=False) if isinstance(peer, str) else peer
        run = functools.partial(step, function, grads)
        errors.append(
            [float((found - true).norm() / true.norm()) for found, true in zip(run(sets[0]), truth, strict=True)]
        )
        replays.append(Replay(capture(device, run, sets), _SETS))
    if not all(ours <= 2 * theirs + 2**-9 for ours, theirs, *_ in zip(*errors, strict=True)):
        raise ValueError(f"it is wrong: against f32, its errors are {errors[0]}, and its peer's {errors[1]}")
    return interleave(device, replays, rounds=12, window_us=8000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="functions of the suite (default: all)")
    parser.add_argument("--rows", type=int, nargs="+", default=[8192], help="numbers of tokens, each a multiple of 4")
    parser.add_argument(
        "--modes", nargs="+", default=["default", "max-autotune-no-cudagraphs"], help="the faster counts"
    )
    parser.add_argument("--built-in", action="store_true", help="time the functions that equal one of our operators")
    options = parser.parse_args()
    rivals = BUILT_IN if options.built_in else {name: (case, *options.modes) for name, case in SUITE.items()}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: our microseconds, each peer's, and the speed-up")
    for rows in options.rows:
        for trains in (False,) if options.built_in else (False, True):
            speedups = []
            for name in options.names or rivals:
                case, *peers = rivals[name]
                ours, *theirs = microseconds(case, rows, trains, peers)
                best = min(theirs, key=statistics.median)
                speedups.append(statistics.median(other / own for own, other in zip(ours, best, strict=True)))
                times = " ".join(f"{statistics.median(each):8.1f}" for each in (ours, *theirs))
                print(f"{name:<18}{times} {speedups[-1]:6.3f}", flush=True)
            what = f"{rows} rows, forward{' and backward' * trains}"
            print(
                f"{what}: geomean {statistics.geometric_mean(speedups):.3f}, lowest {min(speedups):.3f}\n", flush=True
            )


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Says how far the default configs of sm_100a's GEMM are from the best that the estimate finds. Needs no GPU."""

import argparse
import collections
import dataclasses
import statistics
from collections.abc import Iterator
from typing import Any

from opengemm.estimate.estimator import Estimator
from opengemm.estimate.recording import Entry
from opengemm.ops.gemm.op import GEMM
from opengemm.ops.gemm.tensors import GemmCall
from opengemm.spec.fields import parse_fields
from opengemm.spec.gpu import typical_gpu

_ARCH = "sm_100a"
_OF_BUCKET, _OF_OWN_SIZE, _KINDS = 7, 2, 5
FORMATS = {
    "bf16": ("bf16", ""),
    "e4m3": ("e4m3", ""),
    "e4m3 with blocks": ("e4m3", "scales=block"),
    "mxfp8": ("mxfp8", ""),
    "nvfp4": ("nvfp4", ""),
    "int4 weights": ("bf16xint4", ""),
}
# Each format has each shape. The cost formula was corrected on the first suite only.
SUITES = {
    "development": [
        *((m, 4096, 7168) for m in (1, 48, 200, 1100)),
        *((m, 14336, 4096) for m in (24, 128, 600)),
        (2500, 3072, 1024),
        (4096, 4096, 4096),
    ],
    "held_out": [
        *((m, 6144, 5120) for m in (4, 100, 420, 1700)),
        *((m, 2560, 9728) for m in (32, 900)),
        (256, 18944, 3584),
        (5000, 5120, 2048),
        (8192, 2048, 3072),
    ],
}


def rivals(call: GemmCall) -> Iterator[Any]:
    """The default comes first. Then the leading candidates of the call's bucket and of its own M, and, since the
    formula may misjudge a whole kind of config, the first of each of the leading kinds."""
    kernel, gpu = GEMM.kernel_for(call.problem), typical_gpu(_ARCH)
    own = kernel.candidates(dataclasses.replace(call.problem, m=call.sizes["m"]), gpu)
    yield from kernel.candidates(call.problem, gpu)[:_OF_BUCKET]
    yield from own[:_OF_OWN_SIZE]
    kinds: dict[object, Any] = {}
    for config in own:
        cluster = config.cluster_m * config.cluster_n
        kind = config.swap_ab, getattr(config, "pair", False), getattr(config, "fused_decode", False)
        kinds.setdefault((*kind, cluster, config.split_k > 1), config)
    yield from list(kinds.values())[:_KINDS]


def share_of_best(name: str, shape: tuple[int, int, int]) -> float | None:
    """None if another kernel serves it."""
    dtype, options = FORMATS[name]
    call = GEMM.call_for(_ARCH, dtype, shape, out_dtype="bf16", **parse_fields(options))
    if call.problem.family != "sm100":
        return None
    configs = dict.fromkeys(rivals(call))
    times = {config: Estimator(Entry.of(GEMM, call, config)).estimate().microseconds for config in configs}
    share = min(times.values()) / next(iter(times.values()))
    print(f"{name} {'x'.join(map(str, shape))}: {share:.3f}")
    print(*(f"{time:10.2f}  {config}" for config, time in times.items()), sep="\n", flush=True)
    return share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--formats", nargs="+", default=list(FORMATS), choices=FORMATS)
    arguments = parser.parse_args()
    shares = collections.defaultdict(list)
    for name in arguments.formats:
        for shape in SUITES[arguments.suite]:
            if share := share_of_best(name, shape):
                shares[name].append(share)
    print("\n| Format | Problems | Geomean | Lowest |\n|---|--:|--:|--:|")
    shares["All"] = [share for own in shares.values() for share in own]
    for name, own in shares.items():
        print(f"| {name} | {len(own)} | {statistics.geometric_mean(own):.3f} | {min(own):.2f} |")


if __name__ == "__main__":
    main()

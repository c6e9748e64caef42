"""One table of kernels. Each row is compiled, run in the simulator and, if there is one, on the GPU."""

import dataclasses
from typing import NamedTuple

from opengemm.ops.registry import OPS
from opengemm.spec.fields import parse_fields
from opengemm.spec.gpu import typical_gpu
from opengemm.spec.kernel import Config
from opengemm.spec.op import Op
from opengemm.spec.problem import Problem


class Case(NamedTuple):
    op: Op
    problem: Problem
    config: Config
    name: str

    def call(self, rows=None):
        return self.op.typical_call(self.problem, rows)


def case(op_name, dtype, shape, config="", arch="sm_90a", **options):
    """With no config, the cost model's. Options that are fields of the problem are forced into it."""
    op = OPS[op_name]
    forced = {name: options.pop(name) for name in ("repack_a", "repack_b") if name in options}
    problem = dataclasses.replace(op.call_for(arch, dtype, shape, **options).problem, **forced)
    kernel = op.kernel_for(problem)
    chosen = (
        kernel.parse_config(problem, parse_fields(config))
        if config
        else kernel.candidates(problem, typical_gpu(arch))[0]
    )
    words = [op_name, arch, dtype, "x".join(map(str, shape)), *(f"{k}={v}" for k, v in {**options, **forced}.items())]
    return Case(op, problem, chosen, "-".join([*words, *config.split()]).replace("=", ":"))


def grouped(dtype, n, k, groups, config="", m=256, **options):
    return case("grouped_gemm", dtype, (m, n, k, groups), config, **options)


def dynamic_k(dtype, n, config="", m=256, **options):
    return case("gemm_dynamic_k", dtype, (m, n, 1024), config, **options)


def gemm(dtype, n, k, config="", m=256, **options):
    return case("gemm", dtype, (m, n, k), config, **options)


SWAP = "swap_ab=true multipliers=1"

HOPPER_CASES = [
    # Tiles, teams and multicast
    gemm("bf16", 520, 328, "block_m=128 block_n=256 stages=4 cluster_m=2"),
    gemm("bf16", 520, 328, "block_m=256 block_n=192 stages=3 cluster_n=2", out_dtype="bf16"),
    gemm("bf16", 520, 328, "block_m=128 block_n=112 stages=2 cluster_m=2 cluster_n=2", out_dtype="f16"),
    gemm("f16", 520, 328, "block_m=64 block_n=40 stages=5 multipliers=1", out_dtype="f16"),
    gemm("f16", 520, 328, "block_m=128 block_n=160 stages=4 alternate=true", out_dtype="bf16"),
    gemm("bf16", 520, 328, "block_m=64 block_n=256 stages=4 alternate=true cluster_m=2"),
    gemm("bf16", 520, 8, "block_m=64 block_n=8 stages=3 alternate=true"),
    # Swapped operands and split-K
    gemm("bf16", 200, 1096, f"block_m=8 block_n=64 stages=4 {SWAP} stream_b=true prefetch=8"),
    gemm("bf16", 200, 1096, f"block_m=16 block_n=64 stages=4 {SWAP} split_k=8", out_dtype="bf16"),
    gemm(
        "f16",
        200,
        1096,
        "block_m=64 block_n=128 stages=3 swap_ab=true split_k=3 cluster_n=2 prefetch=32",
        out_dtype="f16",
    ),
    gemm("bf16", 200, 1096, "block_m=128 block_n=128 stages=4 split_k=2 cluster_m=2 prefetch=2", out_dtype="bf16"),
    gemm("bf16", 200, 1096, "block_m=128 block_n=256 stages=4 split_k=4"),
    # Formats
    gemm("tf32", 264, 164, "block_m=128 block_n=256 stages=4 cluster_m=2"),
    gemm("s8", 264, 656, "block_m=128 block_n=256 stages=4 cluster_n=2"),
    gemm("u8", 264, 656, f"block_m=24 block_n=64 stages=3 {SWAP} split_k=2"),
    gemm("s8xu8", 264, 656, f"block_m=48 block_n=128 stages=3 {SWAP}", out_dtype="f32"),
    gemm("u8xs8", 264, 656, "block_m=128 block_n=64 stages=3", out_dtype="bf16"),
    gemm("e4m3", 264, 656, "block_m=256 block_n=128 stages=4 cluster_n=2", out_dtype="bf16"),
    gemm("e4m3", 264, 656, "block_m=128 block_n=256 stages=4", fast_accum=True),
    gemm("e5m2", 264, 656, "block_m=64 block_n=128 stages=3 alternate=true"),
    gemm("e4m3xe5m2", 264, 656, f"block_m=32 block_n=64 stages=4 {SWAP} split_k=2"),
    gemm("e5m2xe4m3", 264, 656, "block_m=128 block_n=192 stages=4 cluster_m=2"),
    # Unaligned rows and column-major results
    gemm("bf16", 257, 331, "block_m=128 block_n=256 stages=4 cluster_m=2", out_dtype="bf16"),
    gemm("s8", 33, 131, "block_m=64 block_n=48 stages=2 multipliers=1"),
    gemm("tf32", 72, 64, "block_m=128 block_n=80 stages=3 prefetch=1", repack_b=True),
    gemm("e4m3", 72, 256, f"block_m=16 block_n=64 stages=3 {SWAP}", repack_a=True),
    gemm("bf16", 264, 136, "block_m=256 block_n=128 stages=4 swap_ab=true cluster_n=2", column_major=True),
    gemm("f16", 264, 136, "block_m=64 block_n=64 stages=3 multipliers=1", column_major=True, out_dtype="f16"),
    # The portable kernel, which also shows that the simulator's mma.sync is the hardware's
    gemm("bf16", 136, 136, "block_m=64 block_n=128 stages=3", portable=True, layout="nn"),
    gemm("f16", 72, 136, "block_m=64 block_n=32 stages=2 swap_ab=true split_k=2", portable=True, out_dtype="f16"),
    gemm("tf32", 72, 68, "block_m=64 block_n=64 stages=3", portable=True),
    gemm("u8xs8", 72, 272, "block_m=64 block_n=64 stages=3", portable=True),
    # The cost model's own choices
    gemm("bf16", 8, 1, m=1),
    gemm("bf16", 1, 4096, m=16),
]


def name_of(each):
    return each.name

"""The widths that the launcher gives its tiles, for the cost model. gemm/widths.cuh.j2 makes the same choice."""

from collections.abc import Iterator
from dataclasses import replace

from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.sm90.knobs import MOST_WIDTH_TRIES, OVERHEAD_COLS, WIDTH_STEP, HopperConfig, narrowest, widths
from opengemm.ops.gemm.tiling import Tiling, patch_count

Cut = tuple[int, int, int]  # rounds, patches, and the mean width in the cluster that finishes last


def as_launched(problem: GemmProblem, config: HopperConfig, resident: int) -> tuple[HopperConfig, int]:
    """The config with the tiles and stages that `resident` clusters get, and its patches."""
    if config.widths == 1:
        return config, patch_count(problem, config.block_m * config.cluster_m, config.block_n * config.cluster_n)
    cuts = (_cuts_of_m if config.swap_ab else _cuts_of_n)(problem, config, resident)
    _, patches, width = min(cuts, key=lambda cut: cut[0] * (cut[2] + OVERHEAD_COLS))
    block_m, block_n = (width, config.block_n) if config.swap_ab else (config.block_m, width)
    stages = _stages(problem, config, widest=width + -width % WIDTH_STEP)
    return replace(config, block_m=block_m, block_n=block_n, stages=stages), patches


def _stages(problem: GemmProblem, config: HopperConfig, widest: int) -> int:
    if config.fused_decode or (problem.transposed_a if config.swap_ab else problem.transposed_b):
        return config.stages
    rows, cols, _, _ = Tiling.of(config)
    return config.stages * (rows + cols) // (rows + widest)


def _cuts_of_n(problem: GemmProblem, config: HopperConfig, resident: int) -> Iterator[Cut]:
    for width in widths(config):
        patches = patch_count(problem, config.block_m * config.cluster_m, width * config.cluster_n)
        yield -(-patches // resident), patches, width


def _cuts_of_m(problem: GemmProblem, config: HopperConfig, resident: int) -> Iterator[Cut]:
    down, steps = -(-problem.n // (config.block_n * config.cluster_n)), -(-problem.m // WIDTH_STEP)
    fewest, least = -(-problem.m // (config.block_m * config.cluster_m)), narrowest(config)
    for across in range(fewest, fewest + MOST_WIDTH_TRIES):
        tiles = across * config.cluster_m
        most = -(-steps // tiles)
        if most * WIDTH_STEP <= least:
            patches = down * -(-problem.m // (least * config.cluster_m))
            yield -(-patches // resident), patches, least
            return
        rounds, wide = -(-down * across // resident), -(-(steps - tiles * (most - 1)) // config.cluster_m)
        wide_rounds = -(-wide * rounds // across)
        yield rounds, down * across, (most - 1) * WIDTH_STEP + wide_rounds * WIDTH_STEP // rounds

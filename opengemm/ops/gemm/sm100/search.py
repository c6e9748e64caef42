"""The Blackwell configs worth trying for a problem."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from opengemm.ops.gemm.decoding import sparing_memory
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.sm100.cost import cycles_in_bucket, estimated_cycles, rounds_of
from opengemm.ops.gemm.sm100.knobs import (
    BARRIER_BYTES,
    LARGEST_CLUSTER,
    MOST_STAGES,
    NARROWEST,
    BlackwellConfig,
    col_multiple,
    config_refusal,
    k_steps,
    stage_bytes,
    step_k,
    width_step,
)
from opengemm.ops.gemm.tiling import SHARED_BYTES, STRIP_ROWS, Tiling, piece_bytes, prefetch_steps, stores_by_tma

_RANKED_AGAIN = 24  # of the best at the end of a bucket, for the rest of it
_VARIED = 4  # how many of the best shapes are also offered with other knobs
_ROUNDS_WORTH_STEALING = 2
_PREFETCHED_KIB = 64  # of each SM, which serves an H200 best


class Shape(NamedTuple):
    """The knobs that the model ranks, as the tensor cores see them."""

    rows: int
    cols: int
    pair: bool
    patch_rows: int
    patch_cols: int
    split_k: int


def _shapes() -> Iterator[Shape]:
    """Fine widths fill the last round of tiles. Split-K does that by itself, and large patches cannot."""
    for cols in (8, *range(16, 257, 16)):
        teams = [(64, False, 1, 1), (128, False, 1, 1), (128, True, 2, 1)]
        power_of_two = cols & (cols - 1) == 0
        if power_of_two:
            splits = (2, 4) if cols == 256 else (2, 3, 4, 8)
            yield from (Shape(rows, cols, pair, down, 1, split) for rows, pair, down, _ in teams for split in splits)
        if power_of_two or cols == 192:
            teams += [(rows, False, *patch) for rows in (64, 128) for patch in ((2, 1), (1, 2))]
        if cols in (128, 192, 256):
            teams += [(128, True, *patch) for patch in ((2, 2), (4, 1), (4, 2))]
        yield from (Shape(rows, cols, pair, down, across, 1) for rows, pair, down, across in teams)


SHAPES = tuple(
    shape
    for shape in _shapes()
    if shape.cols >= 8 * shape.patch_rows and shape.patch_rows * shape.split_k <= LARGEST_CLUSTER
)


def ranked_configs(problem: GemmProblem, sms: int) -> list[BlackwellConfig]:
    configs = [config for config in _configs(problem, sms) if config_refusal(problem, config) is None]
    configs = sparing_memory(problem, configs)
    configs.sort(key=lambda config: estimated_cycles(problem, config, sms))
    leading = [_with_widths(problem, config) for config in configs[:_RANKED_AGAIN]]
    configs[:_RANKED_AGAIN] = sorted(leading, key=lambda config: cycles_in_bucket(problem, config, sms))
    # The model cannot tell what the other knobs are worth, so the tuner meets them early.
    varied = [other for config in configs[:_VARIED] for other in _variants(problem, config)]
    legal = [config for config in varied if config_refusal(problem, config) is None]
    return [*configs[:_VARIED], *legal, *configs[_VARIED:]]


def _configs(problem: GemmProblem, sms: int) -> Iterator[BlackwellConfig]:
    entry = problem.mma_format
    for swap, fused in [(False, False), (True, False), *[(True, True)] * ("b" in problem.decoded)]:
        d_rows, d_cols = (problem.n, problem.m) if swap else (problem.m, problem.n)
        for shape in SHAPES:
            rows, cols, pair, patch_rows, patch_cols, split_k = shape
            down, across = -(-d_rows // rows), -(-d_cols // cols)
            tiles = max(problem.batch, 1) * down * across
            if patch_rows > down or patch_cols > across or (rows == 64 and (entry.scale or tiles > 2 * sms)):
                continue
            if split_k > 1 and (tiles * split_k > sms or split_k > k_steps(problem, fused)):
                continue
            multiple = col_multiple(entry, cols, pair)
            if problem.transposed_a if swap else problem.transposed_b:
                multiple = step_k(entry) * (2 if pair else 1)
            elif problem.is_gated and not swap:
                multiple = max(multiple, 16)
            if problem.traced and not swap:
                multiple = math.lcm(multiple, problem.traced.part_cols)
            if cols % multiple or cols - d_cols >= max(multiple, cols // 2):
                continue
            storers = _storers(problem, shape, swap, fused)
            block_m, block_n = (cols, rows) if swap else (rows, cols)
            cluster_m, cluster_n = (patch_cols, patch_rows) if swap else (patch_rows, patch_cols)
            stream_b = problem.m <= block_m and not pair and problem.m < problem.n
            stages = most_stages(problem, shape, swap, storers, fused)
            tile = (block_m, block_n, stages, swap, split_k, cluster_m, cluster_n)
            config = BlackwellConfig(*tile, pair=pair, storers=storers, stream_b=stream_b, fused_decode=fused)
            # With fixed shares, a collective that holds a few SMs would make their shares wait for a second turn.
            steals = rounds_of(problem, config, sms)[0] >= _ROUNDS_WORTH_STEALING
            yield replace(config, launch_control=steals and not (fused or problem.grouped or problem.gathers))


def _storers(problem: GemmProblem, shape: Shape, swap: bool, fused: bool) -> int:
    """Eight finish a tile sooner than four, but each has fewer registers."""
    if shape.rows < 128 or shape.split_k > 1 or fused:
        return 4
    if problem.has_block_factors:  # they sum every step
        return 4 if swap else 8
    if problem.mma_format.scale and shape.cols == 256:  # the tensor cores wait until the accumulator is read
        return 8
    has_vectors = "row" in (problem.scale_a, problem.scale_b) or problem.pre_activation
    may_spill = problem.traced or problem.gathers or (has_vectors and shape.cols > 192)
    return 4 if may_spill or shape.cols < 64 else 8


def most_stages(problem: GemmProblem, shape: Shape, swap: bool, storers: int, fused: bool = False) -> int:
    """Leaves each storer two piece buffers."""
    pieces = 2 * storers * STRIP_ROWS * piece_bytes(problem, shape.cols) if stores_by_tma(problem, swap) else 0
    stage = stage_bytes(problem, shape.rows, shape.cols, shape.pair, fused)
    return min(MOST_STAGES, (SHARED_BYTES - BARRIER_BYTES - pieces) // stage)


def _with_widths(problem: GemmProblem, config: BlackwellConfig) -> BlackwellConfig:
    """Down to half of its own. With fewer rows than at the bucket's end, narrower tiles fill the last round."""
    cols = Tiling.of(config).cols
    narrowing = replace(config, widths=(cols - max(cols // 2, NARROWEST)) // width_step(problem, config) + 1)
    gains = config.swap_ab or problem.m > config.block_m * config.cluster_m
    return narrowing if gains and config_refusal(problem, narrowing) is None else config


def _variants(problem: GemmProblem, config: BlackwellConfig) -> Iterator[BlackwellConfig]:
    if config.launch_control:
        yield replace(config, launch_control=False)
    if config.stream_b:
        yield replace(config, stream_b=False)
        yield replace(config, prefetch=prefetch_steps(config, _PREFETCHED_KIB))
    if Tiling.of(config).cols >= 128:
        yield replace(config, storers=8 if config.storers == 4 else 4)
        if stores_by_tma(problem, config.swap_ab):
            yield replace(config, stages=config.stages - 1)  # which leaves room for more piece buffers

"""The Hopper configs worth trying for a problem."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from opengemm.ops.gemm.decoding import MOST_FUSED_ROWS, sparing_memory
from opengemm.ops.gemm.operands import uses_workspace
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.sm90.cost import cycles_inside_bucket, estimated_cycles, varies_with_m
from opengemm.ops.gemm.sm90.knobs import (
    MOST_WIDTHS,
    NARROWEST,
    WIDTH_STEP,
    HopperConfig,
    config_refusal,
    k_steps,
    most_stages,
    promotes,
)
from opengemm.ops.gemm.tiling import Tiling, patch_count, prefetch_steps, problem_refusal, stores_by_tma

_WIDTHS = (*range(8, 64, 8), *range(64, 257, 16))
_TEAMS = (
    (64, 1, False),
    (128, 2, False),
    (256, 2, False),
    (192, 3, False),
    (64, 2, True),
    (128, 2, True),
)  # rows, multipliers, alternate
_FUSED_TEAMS = (
    *((rows, multipliers, False) for rows, multipliers in ((64, 1), (128, 1), (128, 2), (256, 2), (256, 4))),
    *((rows, multipliers, True) for rows in (64, 128) for multipliers in (2, 4)),
)
_WGMMA_TEAMS = ((64, 1), (128, 2), (192, 3), (256, 2))  # rows, multipliers
_FEWEST_WGMMA_COLS = 24
_TURNED_WIDTHS = (96, 128, 160, 192, 224, 256)
_MULTICASTS = ((2, 1), (1, 2), (2, 2))
_SPLITS = (2, 3, 4, 8)
_TILES_KEPT = 16  # only the likeliest tiles are tried with multicast, fewer stages and other depths of prefetch
_PREFETCHED_KIB = (32, 64)
_FUSED_PREFETCHED_KIB = (16, 32)
_MOST_ROWS_TO_PREFETCH = 1024  # beyond these, the gap between two kernels is lost in the rest
_TILES_SAMPLED, _FEW_SAMPLES = 48, 2  # tiles that are also ranked inside their bucket, and at how many values of M
_VARYING_TILES_KEPT, _SAMPLES = 10, 5
_WEIGHT_INSIDE, _TOLERATED_INSIDE = 0.75, 1.02
_SAME_TILE_PENALTY = 0.025  # the model errs alike for configs of one tile, so other tiles go before its third or fourth


@functools.lru_cache(maxsize=1024)  # a model's first call at each size would else wait for it again
def ranked_configs(problem: GemmProblem, sms: int) -> tuple[HopperConfig, ...]:
    varies = varies_with_m(problem)
    at_end = functools.cache(lambda config: estimated_cycles(problem, config, sms))
    inside = functools.cache(lambda config, samples: cycles_inside_bucket(problem, config, sms, samples))

    def cycles(config: HopperConfig, samples: int) -> float:
        """The bucket's end counts extra, since round sizes are the commonest."""
        if not varies:
            return at_end(config)
        bare = replace(config, prefetch=0) if config.prefetch else config
        return at_end(config) * (inside(bare, samples) / at_end(bare)) ** _WEIGHT_INSIDE

    def valid(configs: Iterable[HopperConfig]) -> list[HopperConfig]:
        return [config for config in configs if config_refusal(problem, config) is None]

    tiles = sparing_memory(problem, valid(_tiles(problem, sms)))
    tiles = sorted(tiles, key=at_end)[:_TILES_SAMPLED]
    if varies:
        tiles = sorted((_with_widths(problem, tile) for tile in tiles), key=lambda tile: cycles(tile, _FEW_SAMPLES))
    ranked = {}
    for tile in tiles[: _VARYING_TILES_KEPT if varies else _TILES_KEPT]:
        family = valid(_with_prefetch(problem, [tile, *_variants(problem, tile)], sms))
        for place, config in enumerate(sorted(family, key=lambda config: cycles(config, _SAMPLES))):
            ranked[config] = cycles(config, _SAMPLES) * (1 + _SAME_TILE_PENALTY * place)
    configs = sorted(ranked, key=ranked.__getitem__)
    if not varies:
        return tuple(_with_widths(problem, config) for config in configs)
    # The tuner times a config at its bucket's end, so it gets only those that suit the rest of the bucket too.
    shares = {config: cycles(config, _SAMPLES) / at_end(config) for config in configs}
    return tuple(config for config in configs if shares[config] <= _TOLERATED_INSIDE * shares[configs[0]])


def _tiles(problem: GemmProblem, sms: int) -> Iterator[HopperConfig]:
    for tile in (*_plain_tiles(problem), *_fused_tiles(problem), *_turned_tiles(problem)):
        tiles = patch_count(problem, tile.block_m, tile.block_n)
        if tile.alternate and not tile.fused_decode and tiles <= sms:
            continue
        tile = replace(tile, stages=most_stages(problem, tile), stream_b=problem.m <= tile.block_m)
        # Decoding gains from CTAs that share an SM.
        for ctas in (1, 2, 3) if tile.fused_decode and not tile.wgmma else (1,):
            turns = tile.multipliers if tile.alternate and tile.fused_decode else 1
            shallow = replace(tile, stages=tile.stages // ctas // turns * turns)
            if ctas == 1 or shallow.stages >= 3:
                splits = range(2, 9) if tile.fused_decode else _SPLITS
                yield shallow
                yield from (replace(shallow, split_k=split) for split in splits if tiles * split <= ctas * sms)


def _plain_tiles(problem: GemmProblem) -> Iterator[HopperConfig]:
    for swap_ab in (False, True):
        d_rows, d_cols = (problem.n, problem.m) if swap_ab else (problem.m, problem.n)
        if d_cols > 256 and (stores_by_tma(problem, not swap_ab) or (problem.traced and swap_ab)):
            continue  # it would give up wide stores for nothing
        # Of the widths that need equally many tiles, the narrowest. Groups vary in size, up to twice their average.
        d_cols *= 2 if swap_ab and problem.grouped else 1
        widths = {-(-d_cols // width): width for width in reversed(_widths(problem, swap_ab))}.values()
        for rows, multipliers, alternate in _TEAMS:
            # A third warpgroup keeps the tensor cores busy while two promote; alternating ones would leave them idle.
            suits = not alternate if promotes(problem) else multipliers < 3
            if suits and rows < 2 * max(d_rows, 64):
                for block_m, block_n in ((cols, rows) if swap_ab else (rows, cols) for cols in widths):
                    yield HopperConfig(block_m, block_n, 0, swap_ab, multipliers=multipliers, alternate=alternate)


def _widths(problem: GemmProblem, swap_ab: bool) -> list[int]:
    """Those that the problem's features allow."""
    tiles = (HopperConfig(width, 64, 0, True) if swap_ab else HopperConfig(64, width, 0) for width in _WIDTHS)
    return [Tiling.of(tile).cols for tile in tiles if problem_refusal(problem, tile) is None]


def _fused_tiles(problem: GemmProblem) -> Iterator[HopperConfig]:
    if "b" in problem.decoded:
        for block_m, (block_n, count, alternate) in itertools.product((8, 16, 32, MOST_FUSED_ROWS), _FUSED_TEAMS):
            if block_m < 2 * problem.m:
                yield HopperConfig(block_m, block_n, 0, True, multipliers=count, alternate=alternate, fused_decode=True)
        rows = problem.m * (2 if problem.grouped else 1)
        widths = {-(-rows // width): width for width in reversed(_WIDTHS)}.values()
        for block_m, (block_n, count) in itertools.product(widths, _WGMMA_TEAMS):
            if block_m >= _FEWEST_WGMMA_COLS:
                yield HopperConfig(block_m, block_n, 0, True, multipliers=count, fused_decode=True, wgmma=True)


def _turned_tiles(problem: GemmProblem) -> Iterator[HopperConfig]:
    """Swapped tiles that TMA stores. With their widths they cover any M in steps of 16 rows."""
    if not varies_with_m(problem) or promotes(problem):
        return
    tiles = [HopperConfig(0, rows, 0, True, multipliers=count, alternate=turns) for rows, count, turns in _TEAMS]
    if "b" in problem.decoded:
        tiles += [
            HopperConfig(0, rows, 0, True, multipliers=count, fused_decode=True, wgmma=True)
            for rows, count in _WGMMA_TEAMS
        ]
    for block_m, tile in itertools.product(_TURNED_WIDTHS, tiles):
        tile = replace(tile, block_m=block_m, tma_store=True)
        spills = tile.wgmma and tile.block_n == 256 and problem.c != "none"
        if most_stages(problem, tile) > 2 and not spills:
            yield _with_widths(problem, tile)


def _variants(problem: GemmProblem, tile: HopperConfig) -> Iterator[HopperConfig]:
    for cluster_m, cluster_n in _MULTICASTS:
        if (cluster_m - 1) * tile.block_m < problem.m and (cluster_n - 1) * tile.block_n < problem.n:
            yield replace(tile, cluster_m=cluster_m, cluster_n=cluster_n)
    if tile.stages >= 12 and not tile.fused_decode:
        # In half the shared memory, the next kernel's CTA can start beside this one.
        yield replace(tile, stages=tile.stages // 2 - 1)


def _with_widths(problem: GemmProblem, config: HopperConfig) -> HopperConfig:
    """A config is timed at the end of its bucket. With fewer rows of tiles, narrower ones fill the last round."""
    cols = Tiling.of(config).cols
    gains = (config.wgmma or cols > 64) if config.swap_ab else (problem.m > config.block_m or problem.transposed_b)
    gains &= config.swap_ab or problem.activation in ("none", "relu")  # a test of the width slows a long epilogue
    count = min((cols - max(cols // 2, NARROWEST)) // WIDTH_STEP + 1, MOST_WIDTHS) if gains else 1
    if count == config.widths:
        return config
    narrowing = replace(config, widths=count)
    return narrowing if config_refusal(problem, narrowing) is None else config


def _with_prefetch(problem: GemmProblem, configs: Iterable[HopperConfig], sms: int) -> Iterator[HopperConfig]:
    for config in configs:
        yield config
        if config.wgmma and patch_count(problem, config.block_m, config.block_n) > sms:
            continue  # over several rounds it only loses
        # Where a copy into the workspace goes first, the previous kernel is that.
        if problem.m <= _MOST_ROWS_TO_PREFETCH and not uses_workspace(problem, config.fused_decode):
            sizes = _FUSED_PREFETCHED_KIB if config.fused_decode else _PREFETCHED_KIB
            most = -(-k_steps(problem, config) // config.split_k)
            depths = {min(prefetch_steps(config, kib), most) for kib in sizes}
            yield from (replace(config, prefetch=steps) for steps in sorted(depths))

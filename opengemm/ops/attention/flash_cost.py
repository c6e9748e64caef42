"""Roughly the time of one of flash attention's scores, relative to the tensor cores' own. It only ranks configs."""

import functools
import statistics
from typing import Any

from opengemm.ops.attention.flash_config import FlashConfig, tile_cols
from opengemm.ops.attention.modded import TUNED_TOKENS
from opengemm.spec.gpu import Gpu

LONGEST_SHORT = 1024  # a sequence whose tiles' edges and first loads take much of their time
_LONGEST_RAGGED = 8192  # beyond it, edges no longer tell tiles apart
_SHARES_OF_BUCKET = (1, 1, 0.77, 0.59, 0.5, 0.375)  # round lengths are the most common
_ROWS_THAT_REPAY_SUMS = 512
_MOST_RESIDENT = 4


def for_idle_sms(problem: Any, config: FlashConfig, gpu: Gpu, is_packed: bool) -> float:
    tiles = -(-problem.queries // config.held_rows)
    batch = 1 if is_packed else max(TUNED_TOKENS // problem.queries, 1)
    return float(max(gpu.sms / (problem.heads * tiles * batch), 1) ** 0.5)


def of_passes(problem: Any, config: FlashConfig, by_wgmma: bool, resident: int) -> float:
    """Of any backward kernel, and of the portable forward one. An SM has room for `resident` CTAs."""
    steps, length = filter(None, (config.key_step, config.query_step)), problem.queries
    latency = 48 if by_wgmma else 16  # in rows that take as long
    per_step = statistics.mean(latency / step + (1 + problem.causal) * step / 2 / length for step in steps)
    traffic = 32 / config.held_rows + (0 if by_wgmma else 8 / config.strip_rows)
    idle_warps = max(8 - min(resident, _MOST_RESIDENT) * config.held_rows / config.strip_rows, 0) / 16
    padding = -length % config.held_rows / length if length <= LONGEST_SHORT else 0
    # The one pass spares two products, and has to clear and round its sums.
    of_sums = config.one_pass * (_ROWS_THAT_REPAY_SUMS / length - 1) / 3
    return float(1 + per_step + traffic + (config.stages + 1) / 100 + idle_warps + padding / 2 + of_sums)


def of_hoppers_forward(problem: Any, config: FlashConfig) -> float:
    """Over the lengths of a bucket. The constants follow times on an H200."""
    rows, step = config.held_rows // config.packed_heads, config.key_step
    between_tiles = 32 if config.held_stages > 1 else 80  # in keys that take as long
    lengths = (max(round(share * min(problem.queries, _LONGEST_RAGGED)), 1) for share in _SHARES_OF_BUCKET)
    waste = statistics.geometric_mean(_waste(length, rows, step, between_tiles, problem.causal) for length in lengths)
    # Small heads are bound by the softmax, which more warpgroups hide better.
    warpgroups = {64: 1.4, 128: 1, 192: 0.9 if tile_cols(problem) <= 64 else 1}[config.held_rows]
    buffers = (-1 if problem.queries <= LONGEST_SHORT else 1) * config.stages / 500
    per_step = 24 / step + (8192 / (max(config.held_rows, 128) * step)) ** 3 / 4  # latency shows in small ones
    return waste * warpgroups * (1 + per_step + 32 / config.held_rows + buffers + config.packed_heads / 500)


@functools.cache
def _waste(length: int, rows: int, step: int, between_tiles: int, is_causal: bool) -> float:
    """The scores of whole tiles, over those that are needed."""
    ends = (min(first + rows, length) if is_causal else length for first in range(0, length, rows))
    return sum(end + -end % step + between_tiles for end in ends) * rows * (1 + is_causal) / length**2

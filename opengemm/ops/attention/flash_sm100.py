"""Flash attention on tcgen05: its knobs, what limits them, and its templates' values."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from opengemm.ops.attention.flash_config import FlashConfig, tile_cols, value_cols
from opengemm.ops.attention.flash_kernels import FlashKernel
from opengemm.ops.attention.modded import TUNED_TOKENS
from opengemm.ops.attention.mods import MODDED
from opengemm.spec.gpu import Gpu

_ARCHS = ("sm_100a", "sm_103a")
_TILE_ROWS = 128  # of one MMA
_TMEM_COLS = 512
_WIDEST_FOR_TWO_TILES = 128  # of the values; a warp reads its 32 rows of sums into registers at once
_REGISTERS = (40, 232)  # of a thread that loads or multiplies, and of one that weighs
_BARRIER_BYTES = 512

# An SM's rates for each cycle, from data sheets, and guesses at its fixed costs.
_PRODUCTS, _SHARED_BYTES = 4096, 128
_EXPONENTIALS = {"sm_100a": 16, "sm_103a": 32}
_WEIGHTS, _POLYNOMIALS = 32, 16  # all other work on a score; and an exponential that a polynomial computes
_STEP_CYCLES, _TMEM_CYCLES, _TILE_CYCLES = 100, 500, 2000


@dataclass(frozen=True)
class BlackwellFlashConfig(FlashConfig):
    polynomial: int = 0  # of every 8 exponentials, so many are computed by a polynomial


class _Pass(NamedTuple):
    """One kernel's work on a step, in columns of a head."""

    step: int
    dots: int  # summed over, from two tiles in shared memory
    sums: int  # added to, from an operand in TMEM


@dataclass(eq=False, kw_only=True)
class BlackwellFlash(FlashKernel):
    config_type = BlackwellFlashConfig

    hopper: bool = False

    def candidates(self, problem: Any, gpu: Gpu) -> list[FlashConfig]:
        costs = self._costs(problem, gpu, is_persistent=not self.varlen)
        ranked = sorted(costs, key=costs.__getitem__)
        by_tile: dict[tuple[int, int, int], FlashConfig] = {}
        for each in ranked:
            by_tile.setdefault((each.held_rows, each.key_step, each.query_step), each)
        best = ranked[0]
        # No Blackwell has confirmed the model, so the tuner also gets the favourite with each small knob changed.
        varied = [
            dataclasses.replace(best, **{name: value})
            for name in ("polynomial", "persistent", "held_stages")
            for value in self._knobs()[name]
        ]
        chosen = dict.fromkeys([*list(by_tile.values())[:4], *varied])
        return [each for each in chosen if not self._misfit(problem, each)]

    def context(self, problem: Any, config: FlashConfig) -> dict[str, Any]:
        context = super().context(problem, config)
        return {
            **context,
            "includes": ["cuda.h", *context["includes"]],
            "blackwell": True,
            "strips": config.held_rows // _TILE_ROWS,
            "splits_key_pass": len(self._passes(problem, config)) > 2,
            "registers": _REGISTERS,
        }

    def _knobs(self) -> dict[str, tuple[Any, ...]]:
        return {
            **super()._knobs(),
            "held_rows": (128,) if self.backward else (128, 256),
            "key_step": (32, 64, 96, 128),
            "query_step": (32, 64, 128) if self.backward else (0,),
            "strip_rows": (16,),  # held_rows decides
            "persistent": (False, True),
            "held_stages": (1,) if self.backward else (1, 2),
            "packed_heads": (1,) if self.backward else (1, 2, 4, 8),
            "polynomial": (0,) if self.backward else (0, 1, 2, 3, 4),
        }

    def _register_misfit(self, problem: Any, config: FlashConfig) -> str | None:
        if config.held_rows > _TILE_ROWS and value_cols(problem) > _WIDEST_FOR_TWO_TILES:
            return f"held_rows must be {_TILE_ROWS} for values of more than {_WIDEST_FOR_TWO_TILES} columns"
        mods = problem.op.mods
        is_crowded = mods is not None and (mods.looks_up_each_score or problem.dropout_p or problem.softcap)
        if is_crowded and config.held_rows > _TILE_ROWS and config.key_step > 96:
            return "with this mod and these options, two tiles' key_step above 96 does not fit in registers"
        # These read both dot products before they weigh either.
        holds_more = problem.softcap or problem.dropout_p or (mods is not None and MODDED in mods.results)
        if config.query_step > 64 and holds_more:
            return "with a cap, dropout or a score_mod, a query_step above 64 does not fit in registers"
        return None

    def _passes(self, problem: Any, config: FlashConfig) -> list[_Pass]:
        first, second = tile_cols(problem), value_cols(problem)
        if not self.backward:
            return [_Pass(config.key_step, first, second)]
        of_queries, step = _Pass(config.key_step, first + second, first), config.query_step
        if first + second + 2 * step <= _TMEM_COLS:  # the sums, two operands of half a step each, and the dots
            return [of_queries, _Pass(step, first + second, first + second)]
        return [of_queries, _Pass(step, first, second), _Pass(step, first + second, first)]

    def _shared_bytes(self, problem: Any, config: FlashConfig) -> int:
        first, second = 2 * tile_cols(problem), 2 * value_cols(problem)
        step = max(config.key_step, config.query_step)
        held = config.held_stages * config.held_rows * (first + self.backward * second)
        streamed = step * (config.stages * first + (config.stages - self.backward) * second)
        statistics = self.backward * 2 * 8 * step
        return held + streamed + statistics + _BARRIER_BYTES

    def _cost(self, problem: Any, config: Any, gpu: Gpu) -> float:
        """Roughly the cycles of a call. It only ranks candidates."""
        length, rows = problem.queries, config.held_rows // config.packed_heads
        tile = _TILE_CYCLES / config.held_stages
        for each in self._passes(problem, config):
            steps = (length + max(rows, each.step)) / 2 / each.step if problem.causal else math.ceil(length / each.step)
            tile += steps * self._step_cycles(problem, config, each)
        tiles = math.ceil(length / rows) * problem.heads / config.packed_heads * max(TUNED_TOKENS // length, 1)
        # The backward pass uses a tile for two steps, so it needs a third stage to load ahead.
        stalls = 1.3 if config.stages < 2 + self.backward else 1 + abs(config.stages - 3) / 1000
        return float(tile * stalls * max(tiles / gpu.sms, 1 + problem.causal))

    def _step_cycles(self, problem: Any, config: Any, work: _Pass) -> float:
        tiles, scores = config.held_rows // _TILE_ROWS, config.held_rows * work.step
        loaded = work.step * (tile_cols(problem) + value_cols(problem))
        read = tiles * ((_TILE_ROWS + work.step) * work.dots + work.step * work.sums)
        share = config.polynomial / 8
        weighing = scores * max((1 - share) / _EXPONENTIALS[problem.arch], 1 / _WEIGHTS + share / _POLYNOMIALS)
        # With one tile, all warps wait for TMEM at the same time.
        weighing += _TMEM_CYCLES / tiles
        multiplying = max(scores * (work.dots + work.sums) / _PRODUCTS, 2 * (read + loaded) / _SHARED_BYTES)
        return float(max(weighing, multiplying) + weighing / 100 + _STEP_CYCLES)  # of equals, the one with slack


def blackwell_flash(backward: bool, varlen: bool) -> BlackwellFlash:
    return BlackwellFlash(
        "attention/backward.cuh.j2" if backward else "attention/forward.sm100.cuh.j2",
        name="attention/backward.sm100" if backward else "attention/forward.sm100",
        backward=backward,
        varlen=varlen,
        serves=lambda problem: problem.arch in _ARCHS and not problem.portable,
    )

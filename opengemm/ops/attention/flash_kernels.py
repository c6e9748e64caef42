"""The knobs of the flash attention kernels, what limits them, and their templates' values."""

import dataclasses
import functools
import itertools
import math
import statistics
from dataclasses import dataclass
from typing import Any

from opengemm.ops.attention.modded import TUNED_TOKENS
from opengemm.ops.attention.mods import MASKED, NO_MODS
from opengemm.ops.declared.kernels import Skeleton
from opengemm.spec.gpu import SHARED_KIB, Gpu
from opengemm.spec.kernel import Config

_WIDEST_TOGETHER = 128  # a head size; beyond it, the gradients of keys and values are made one after the other
_STEPS = tuple(range(16, 193, 16))
_POWERS = (16, 32, 64, 128)  # the backward pass pads its statistics to the last
_HOPPER_REGISTERS = {128: (40, 232), 192: (32, 160)}  # of a producer's thread and a consumer's, by held rows
_PART_COLS = 64  # of dQ, which a warpgroup multiplies in the one pass
_OTHER_REGISTERS = 34  # of a thread, beside its strips
_LONGEST_SHORT = 1024  # a sequence whose tiles' edges and first loads take much of their time
_LONGEST_RAGGED = 8192  # beyond it, edges no longer tell tiles apart
_SHARES_OF_BUCKET = (1, 1, 0.77, 0.59, 0.5, 0.375)  # round lengths are the most common
_TOLERATED = 1.06
_ROWS_THAT_REPAY_SUMS = 512


@dataclass(frozen=True)
class FlashConfig(Config):
    held_rows: int  # of a CTA: queries, or keys in the pass for their gradients
    key_step: int  # keys that pass by at a time
    stages: int
    query_step: int = 0  # the same, in the pass for the keys' gradients
    strip_rows: int = 16  # of a warp
    persistent: bool = False
    held_stages: int = 1  # with 2, a CTA's next tile is loaded while it works on this one
    packed_heads: int = 1  # of one group, among which a tile's rows are shared
    one_pass: bool = False  # the pass for the keys' gradients also adds up the queries'

    @property
    def is_repeatable(self) -> bool:
        return not self.one_pass


@dataclass(eq=False, kw_only=True)
class FlashKernel(Skeleton):
    config_type = FlashConfig

    hopper: bool
    backward: bool
    varlen: bool

    def candidates(self, problem: Any, gpu: Gpu) -> list[FlashConfig]:
        knobs = self._knobs()
        every = (FlashConfig(**dict(zip(knobs, each, strict=True))) for each in itertools.product(*knobs.values()))
        # Packed sequences and a mask's tiles differ in cost, which the GPU's own scheduler evens out.
        is_persistent = self.hopper and not (self.varlen or _has_mask_mod(problem))
        fitting = (each for each in every if each.persistent == is_persistent)
        costs = {each: self._cost(problem, each, gpu) for each in fitting if not self._misfit(problem, each)}
        ranked = sorted(costs, key=costs.__getitem__)
        if self.hopper and not self.backward and problem.queries <= _LONGEST_SHORT:
            # The tuner times a bucket's end, where a tile that suits no shorter length may win.
            ranked = [each for each in ranked if costs[each] <= _TOLERATED * costs[ranked[0]]]
        # The model is rough, so the tuner gets unlike tiles and not one tile's near twins.
        by_tile: dict[tuple[int, int], dict[object, FlashConfig]] = {}
        for each in ranked:
            steps = each.key_step, each.query_step, each.one_pass, 0 if self.hopper else each.stages
            by_tile.setdefault((each.held_rows, each.strip_rows), {}).setdefault(steps, each)
        firsts = (each for alike in by_tile.values() for each in list(alike.values())[:3])
        chosen = sorted(firsts, key=ranked.index)[:7]
        return chosen + [dataclasses.replace(chosen[0], persistent=not chosen[0].persistent)] * self.hopper

    def config_refusal(self, problem: Any, config: FlashConfig) -> str | None:
        for name, allowed in self._knobs().items():
            if getattr(config, name) not in allowed:
                return f"{name} must be one of {list(allowed)}"
        return self._misfit(problem, config)

    def needs_workspace(self, problem: Any, config: FlashConfig) -> bool:
        return self.backward or problem.key_mask != "none" or _has_mask_mod(problem)

    def context(self, problem: Any, config: FlashConfig) -> dict[str, Any]:
        context = super().context(problem, config)
        tile_cols = sorted({_value_cols(problem), _tile_cols(problem)})
        return {
            **context,
            **tensor_core_values(problem),
            "includes": ["cuda.h"] * self.hopper + context["includes"],
            "backward": self.backward,
            "varlen": self.varlen,
            "count": "bounds" if self.varlen else "batch",  # the size that counts the sequences
            "hopper": self.hopper,
            "blackwell": False,
            "mods": NO_MODS if problem.op.mods is None else problem.op.mods.context(self.backward),
            "tile_cols": tile_cols,
            "parts": 1 + (_tile_cols(problem) > _PART_COLS),
            "part_cols": min(_tile_cols(problem), _PART_COLS),
            "strips": config.strip_rows // 16,
            "splits_key_pass": _tile_cols(problem) > _WIDEST_TOGETHER,
            "panel_cols": 32 if any(cols % 64 for cols in tile_cols) else 64,
            "steps_of_dots": sorted({config.key_step, config.query_step} - {0}),
            "registers": _HOPPER_REGISTERS.get(config.held_rows),
            "takes_turns": config.held_rows > 64,
        }

    def _knobs(self) -> dict[str, tuple[Any, ...]]:
        return {
            "held_rows": (64, 128, 192)[: 3 - self.backward] if self.hopper else _POWERS,
            "key_step": _STEPS[1:] if self.hopper and not self.backward else _POWERS,
            "stages": (2, 3, 4),
            "query_step": _POWERS if self.backward else (0,),
            "strip_rows": (16,) if self.hopper or self.backward else (16, 32),
            "persistent": (False, True)[: 1 + self.hopper],
            "held_stages": (1, 2) if self.hopper and not self.backward else (1,),
            "packed_heads": (1, 2, 3, 4, 8) if self.hopper and not self.backward else (1,),
            "one_pass": (False, True)[: 1 + (self.hopper and self.backward)],
        }

    def _misfit(self, problem: Any, config: FlashConfig) -> str | None:
        if config.strip_rows > config.held_rows:
            return "strip_rows may not exceed held_rows"
        if problem.heads // problem.kv_heads % config.packed_heads or config.held_rows % (16 * config.packed_heads):
            return "packed_heads must divide the heads of a group, and leave each a multiple of 16 rows"
        if config.packed_heads > 1 and _has_mask_mod(problem):
            return "heads cannot be packed under a mask_mod"
        step = 64 if _tile_cols(problem) > _PART_COLS else 128
        is_one_pass_tile = (config.held_rows, config.key_step, config.query_step) == (128, step, step)
        if config.one_pass and (not is_one_pass_tile or _tile_cols(problem) > _WIDEST_TOGETHER):
            return f"one_pass needs heads of up to {_WIDEST_TOGETHER}, held_rows=128, and both steps of {step}"
        if (size := self._shared_bytes(problem, config)) > SHARED_KIB[problem.arch] * 1024:
            return f"it needs {size} bytes of shared memory, and {problem.arch} has {SHARED_KIB[problem.arch]} KiB"
        return self._register_misfit(problem, config)

    def _register_misfit(self, problem: Any, config: FlashConfig) -> str | None:
        if self._strip_registers(problem, config) + _OTHER_REGISTERS > self._usable_registers(problem, config):
            return "its strips do not fit in registers"
        return None

    def _usable_registers(self, problem: Any, config: FlashConfig) -> float:
        if self.hopper:
            return _HOPPER_REGISTERS.get(config.held_rows, (0, 255))[1]
        # Without wgmma and TMA, operands take registers too, and so do the addresses of a thread's copies.
        threads = 32 * config.held_rows // config.strip_rows
        for_key_mask = 24 * (problem.key_mask != "none")  # which each of those copies asks
        return (
            240 - for_key_mask - 1.5 * (2 * max(config.key_step, config.query_step) * _tile_cols(problem) / 8 / threads)
        )

    def _strip_registers(self, problem: Any, config: FlashConfig) -> float:
        sums = _tile_cols(problem) / 2
        if not self.backward:
            return (
                config.strip_rows / 16 * (_value_cols(problem) / 2 + config.key_step * (0.75 if self.hopper else 0.5))
            )
        return max(sums + config.key_step, sums * (1 + (_tile_cols(problem) <= _WIDEST_TOGETHER)) + config.query_step)

    def _shared_bytes(self, problem: Any, config: FlashConfig) -> int:
        first, second = (2 * cols + (0 if self.hopper else 16) for cols in (_tile_cols(problem), _value_cols(problem)))
        held = config.held_stages * config.held_rows * (first + self.backward * second)
        # On Hopper, a stage's statistics and a pipe's barriers are each padded to 1 KiB.
        statistics = self.backward * (1024 if self.hopper else 8 * config.query_step)
        barriers = self.hopper * (3 - self.backward) * 1024
        stage = max(config.key_step, config.query_step) * (first + second) + statistics
        exchange = config.held_rows * 2 * (config.query_step + 2 * min(_tile_cols(problem), _PART_COLS)) + 1024
        return held + config.stages * stage + barriers + config.one_pass * exchange

    def _cost(self, problem: Any, config: FlashConfig, gpu: Gpu) -> float:
        """Roughly the time of a score, relative to the tensor cores' own. It only ranks candidates."""
        tiles = -(-problem.queries // config.held_rows)
        batch = 1 if self.varlen else max(TUNED_TOKENS // problem.queries, 1)
        idle_sms = max(gpu.sms / (problem.heads * tiles * batch), 1)
        per_score = _hopper_forward_cost(problem, config) if self.hopper and not self.backward else None
        return float((per_score or self._cost_of_passes(problem, config)) * idle_sms**0.5)

    def _cost_of_passes(self, problem: Any, config: FlashConfig) -> float:
        steps = [config.key_step, *[config.query_step] * self.backward]
        length = problem.queries
        latency = 48 if self.hopper else 16  # in rows that take as long
        per_step = statistics.mean(latency / step + (1 + problem.causal) * step / 2 / length for step in steps)
        traffic = 32 / config.held_rows + (0 if self.hopper else 8 / config.strip_rows)
        resident = min(SHARED_KIB[problem.arch] * 1024 // self._shared_bytes(problem, config), 1 if self.hopper else 4)
        idle_warps = max(8 - resident * config.held_rows / config.strip_rows, 0) / 16
        padding = -length % config.held_rows / length if length <= _LONGEST_SHORT else 0
        # The one pass spares two products, and has to clear and round its sums.
        of_sums = config.one_pass * (_ROWS_THAT_REPAY_SUMS / length - 1) / 3
        return float(1 + per_step + traffic + (config.stages + 1) / 100 + idle_warps + padding / 2 + of_sums)


def _hopper_forward_cost(problem: Any, config: FlashConfig) -> float:
    """Over the lengths of a bucket. The constants follow times on an H200."""
    rows, step = config.held_rows // config.packed_heads, config.key_step
    between_tiles = 32 if config.held_stages > 1 else 80  # in keys that take as long
    lengths = (max(round(share * min(problem.queries, _LONGEST_RAGGED)), 1) for share in _SHARES_OF_BUCKET)
    waste = statistics.geometric_mean(_waste(length, rows, step, between_tiles, problem.causal) for length in lengths)
    # Small heads are bound by the softmax, which more warpgroups hide better.
    warpgroups = {64: 1.4, 128: 1, 192: 0.9 if _tile_cols(problem) <= 64 else 1}[config.held_rows]
    buffers = (-1 if problem.queries <= _LONGEST_SHORT else 1) * config.stages / 500
    per_step = 24 / step + (8192 / (max(config.held_rows, 128) * step)) ** 3 / 4  # latency shows in small ones
    return waste * warpgroups * (1 + per_step + 32 / config.held_rows + buffers + config.packed_heads / 500)


@functools.cache
def _waste(length: int, rows: int, step: int, between_tiles: int, is_causal: bool) -> float:
    """The scores of whole tiles, over those that are needed."""
    ends = (min(first + rows, length) if is_causal else length for first in range(0, length, rows))
    return sum(end + -end % step + between_tiles for end in ends) * rows * (1 + is_causal) / length**2


def _has_mask_mod(problem: Any) -> bool:
    return problem.op.mods is not None and MASKED in problem.op.mods.results


def _tile_cols(problem: Any) -> int:
    """A head is padded with zeros to whole panels."""
    return 32 * math.ceil(problem.head_dim / 32)


def _value_cols(problem: Any) -> int:
    return 32 * math.ceil((problem.value_dim or problem.head_dim) / 32)


def padded_sizes(problem: Any) -> tuple[int, int]:
    return _tile_cols(problem), _value_cols(problem)


def tensor_core_values(problem: Any) -> dict[str, Any]:
    return {
        "scalar_access": True,  # it has no use for the skeletons' vectors
        "dynamic_shared": True,
    }


def flash_kernels(backward: bool, varlen: bool) -> list[FlashKernel]:
    def kernel(hopper: bool, **more: Any) -> FlashKernel:
        body = "backward" if backward else "forward.sm90" if hopper else "forward.portable"
        return FlashKernel(
            f"attention/{body}.cuh.j2",
            name="attention/backward" if backward else "attention/forward",
            hopper=hopper,
            backward=backward,
            varlen=varlen,
            **more,
        )

    return [kernel(True, serves=lambda problem: problem.arch == "sm_90a" and not problem.portable), kernel(False)]

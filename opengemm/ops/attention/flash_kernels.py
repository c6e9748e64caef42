"""What limits the flash attention kernels' knobs, and their templates' values."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

from opengemm.ops.attention import flash_cost
from opengemm.ops.attention.flash_config import FlashConfig, tile_cols, value_cols
from opengemm.ops.attention.mods import MASKED, NO_MODS
from opengemm.ops.declared.kernels import Skeleton
from opengemm.spec.gpu import SHARED_KIB, Gpu

_WIDEST_TOGETHER = 128  # a head size; beyond it, the gradients of keys and values are made one after the other
_STEPS = tuple(range(16, 193, 16))
_POWERS = (16, 32, 64, 128)  # the backward pass pads its statistics to the last
_HOPPER_REGISTERS = {128: (40, 232), 192: (32, 160)}  # of a producer's thread and a consumer's, by held rows
_PART_COLS = 64  # of dQ, which a warpgroup multiplies in the one pass
_OTHER_REGISTERS = 34  # of a thread, beside its strips
_COST_OF_SPILLS = 1.1  # a guess: enough to settle a near tie, too little to give up the one pass
_TOLERATED = 1.06  # times the favourite's cost


@dataclass(eq=False, kw_only=True)
class FlashKernel(Skeleton):
    config_type = FlashConfig

    hopper: bool
    backward: bool
    varlen: bool

    def candidates(self, problem: Any, gpu: Gpu) -> list[FlashConfig]:
        # Packed sequences and a mask's tiles differ in cost, which the GPU's own scheduler evens out.
        is_persistent = self.hopper and not (self.varlen or _has_mask_mod(problem))
        costs = self._costs(problem, gpu, is_persistent)
        ranked = sorted(costs, key=costs.__getitem__)
        if self.hopper and not self.backward and problem.queries <= flash_cost.LONGEST_SHORT:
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
        widths = sorted({value_cols(problem), tile_cols(problem)})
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
            "tile_cols": widths,
            "parts": 1 + (tile_cols(problem) > _PART_COLS),
            "part_cols": min(tile_cols(problem), _PART_COLS),
            "strips": config.strip_rows // 16,
            "splits_key_pass": tile_cols(problem) > _WIDEST_TOGETHER,
            "panel_cols": 32 if any(cols % 64 for cols in widths) else 64,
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

    def _costs(self, problem: Any, gpu: Gpu, is_persistent: bool) -> dict[FlashConfig, float]:
        """Of every config that fits."""
        knobs = {**self._knobs(), "persistent": (is_persistent,)}
        every = (self.config_type(**dict(zip(knobs, each, strict=True))) for each in itertools.product(*knobs.values()))
        return {each: self._cost(problem, each, gpu) for each in every if not self._misfit(problem, each)}

    def _misfit(self, problem: Any, config: FlashConfig) -> str | None:
        if config.strip_rows > config.held_rows:
            return "strip_rows may not exceed held_rows"
        if problem.heads // problem.kv_heads % config.packed_heads or config.held_rows % (16 * config.packed_heads):
            return "packed_heads must divide the heads of a group, and leave each a multiple of 16 rows"
        if config.packed_heads > 1 and _has_mask_mod(problem):
            return "heads cannot be packed under a mask_mod"
        step = 64 if tile_cols(problem) > _PART_COLS else 128
        is_one_pass_tile = (config.held_rows, config.key_step, config.query_step) == (128, step, step)
        if config.one_pass and (not is_one_pass_tile or tile_cols(problem) > _WIDEST_TOGETHER):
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
            240 - for_key_mask - 1.5 * (2 * max(config.key_step, config.query_step) * tile_cols(problem) / 8 / threads)
        )

    def _strip_registers(self, problem: Any, config: FlashConfig) -> float:
        sums = tile_cols(problem) / 2
        if not self.backward:
            return config.strip_rows / 16 * (value_cols(problem) / 2 + config.key_step * (0.75 if self.hopper else 0.5))
        return max(sums + config.key_step, sums * (1 + (tile_cols(problem) <= _WIDEST_TOGETHER)) + config.query_step)

    def _shared_bytes(self, problem: Any, config: FlashConfig) -> int:
        first, second = (2 * cols + (0 if self.hopper else 16) for cols in (tile_cols(problem), value_cols(problem)))
        held = config.held_stages * config.held_rows * (first + self.backward * second)
        # On Hopper, a stage's statistics and a pipe's barriers are each padded to 1 KiB.
        statistics = self.backward * (1024 if self.hopper else 8 * config.query_step)
        barriers = self.hopper * (3 - self.backward) * 1024
        stage = max(config.key_step, config.query_step) * (first + second) + statistics
        exchange = config.held_rows * 2 * (config.query_step + 2 * min(tile_cols(problem), _PART_COLS)) + 1024
        return held + config.stages * stage + barriers + config.one_pass * exchange

    def _cost(self, problem: Any, config: FlashConfig, gpu: Gpu) -> float:
        if self.hopper and not self.backward:
            per_score = flash_cost.of_hoppers_forward(problem, config)
        else:
            resident = 1 if self.hopper else SHARED_KIB[problem.arch] * 1024 // self._shared_bytes(problem, config)
            per_score = flash_cost.of_passes(problem, config, self.hopper, resident)
        if self._dropout_spills(problem, config):
            per_score *= _COST_OF_SPILLS
        return per_score * flash_cost.for_idle_sms(problem, config, gpu, self.varlen)

    def _dropout_spills(self, problem: Any, config: FlashConfig) -> bool:
        if not (self.hopper and self.backward and problem.dropout_p):
            return False
        hashes = config.query_step / 4  # one for each of a lane's columns
        needed = self._strip_registers(problem, config) + _OTHER_REGISTERS + hashes
        return needed > self._usable_registers(problem, config)


def _has_mask_mod(problem: Any) -> bool:
    return problem.op.mods is not None and MASKED in problem.op.mods.results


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

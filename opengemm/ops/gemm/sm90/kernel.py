"""The Hopper GEMM kernel: TMA, wgmma and warp specialisation."""

from typing import Any, NamedTuple

from opengemm.ops.gemm.context import shared_context
from opengemm.ops.gemm.operands import uses_workspace
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.sm90 import knobs, search
from opengemm.ops.gemm.sm90.knobs import HopperConfig
from opengemm.ops.gemm.tiling import Tiling
from opengemm.spec.gpu import Gpu
from opengemm.spec.kernel import Kernel

# 384 threads start with 168 registers each. Beyond this many accumulators, that is too few.
_ACCUMULATORS_AT_LAUNCH = 104
_EPILOGUE_REGISTERS = 48
_DECODED_OPERAND_REGISTERS = 48
_STEPS_THAT_HIDE_AN_EPILOGUE = 16
_NARROWING = {
    "narrows": True,
    "width_step": knobs.WIDTH_STEP,
    "overhead_cols": knobs.OVERHEAD_COLS,
    "most_width_tries": knobs.MOST_WIDTH_TRIES,
}


class Registers(NamedTuple):
    """Of a thread."""

    producer: int
    consumer: int
    at_launch: int


_REGISTERS = {2: Registers(40, 232, 168), 3: Registers(32, 160, 128)}  # by the number of consumers
_GATHERING = Registers(56, 224, 168)  # a spill would wait behind the copies


class HopperGemm(Kernel[GemmProblem, HopperConfig]):
    name = "gemm.sm90"
    archs = ("sm_90a",)
    revision = 1
    config_type = HopperConfig

    def refusal(self, problem: GemmProblem) -> str | None:
        return None if problem.family == "sm90" else "the portable kernel serves this"

    def candidates(self, problem: GemmProblem, gpu: Gpu) -> list[HopperConfig]:
        return list(search.ranked_configs(problem, gpu.sms))

    def config_refusal(self, problem: GemmProblem, config: HopperConfig) -> str | None:
        return knobs.config_refusal(problem, config)

    def needs_workspace(self, problem: GemmProblem, config: HopperConfig) -> bool:
        return uses_workspace(problem, config.fused_decode)

    def template(self, problem: GemmProblem, config: HopperConfig) -> str:
        return "gemm/sm90_decode.cu.j2" if config.fused_decode else "gemm/sm90.cu.j2"

    def context(self, problem: GemmProblem, config: HopperConfig) -> dict[str, Any]:
        plays_ping_pong = config.alternate and not config.fused_decode
        is_long = knobs.k_steps(problem, config) >= _STEPS_THAT_HIDE_AN_EPILOGUE
        has_plain_rows = not (config.swap_ab or problem.grouped or problem.dynamic_k)
        return {
            **shared_context(
                problem, config, config.fused_decode, knobs.piece_buffers(problem, config), config.tma_store
            ),
            "is_clustered": Tiling.of(config).shares or config.split_k > 1,
            "is_persistent": config.split_k == 1,
            # The other activations wait for their divisions, which leaves gaps enough.
            "paces_epilogue": plays_ping_pong
            and problem.activation == "gelu"
            and is_long
            and not problem.pre_activation,
            "widths": knobs.widths(config),
            **(_NARROWING if config.widths > 1 else {}),
            "mixes_widths": config.widths > 1 and config.swap_ab,
            **({"tma_rank": 3} if config.widths > 1 and not config.swap_ab else {}),  # for d_by_tiles
            "gather_warps": knobs.gather_warps(problem, config),
            "own_groups": knobs.own_groups(problem, config),
            "sends_factors": problem.scale_a == "block" and has_plain_rows,
            "promotes": knobs.promotes(problem),
            "defers_store": knobs.defers_store(problem, config),
            "step_k": knobs.step_k(problem, config),
            "resident_ctas": knobs.resident_ctas(problem, config),
            "registers": _moved_registers(problem, config),
        }


def _moved_registers(problem: GemmProblem, config: HopperConfig) -> Registers | None:
    if config.fused_decode and not config.wgmma:
        return None
    needed = knobs.accumulator_registers(problem, config) + _EPILOGUE_REGISTERS * problem.has_epilogue
    needed += _DECODED_OPERAND_REGISTERS * config.wgmma
    if config.multipliers != 2:
        return _REGISTERS.get(config.multipliers)
    moved = _GATHERING if problem.gathers else _REGISTERS[2]
    return moved if needed > _ACCUMULATORS_AT_LAUNCH else None

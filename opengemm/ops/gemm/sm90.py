"""The Hopper GEMM kernel: TMA, wgmma and warp specialisation."""

from typing import Any

from opengemm.ops.gemm import sm90_config, sm90_search
from opengemm.ops.gemm.context import shared_context
from opengemm.ops.gemm.operands import uses_workspace
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.sm90_config import HopperConfig
from opengemm.ops.gemm.tiling import Tiling
from opengemm.spec.gpu import Gpu
from opengemm.spec.kernel import Kernel

# 384 threads start with 168 registers each. Beyond this many accumulators, that is too few.
_ACCUMULATORS_AT_LAUNCH = 104
_EPILOGUE_REGISTERS = 48
_STEPS_THAT_HIDE_AN_EPILOGUE = 16
_REGISTERS = {2: (40, 232, 168), 3: (32, 160, 128)}  # by multipliers: the loader's, each of theirs, and at launch


class HopperGemm(Kernel[GemmProblem, HopperConfig]):
    name = "gemm.sm90"
    template = "gemm/gemm.sm90.cu.j2"
    archs = ("sm_90a",)
    revision = 1
    config_type = HopperConfig

    def refusal(self, problem: GemmProblem) -> str | None:
        return None if problem.family == "sm90" else "the portable kernel serves this"

    def candidates(self, problem: GemmProblem, gpu: Gpu) -> list[HopperConfig]:
        return sm90_search.ranked_configs(problem, gpu.sms)

    def config_refusal(self, problem: GemmProblem, config: HopperConfig) -> str | None:
        return sm90_config.config_refusal(problem, config)

    def needs_workspace(self, problem: GemmProblem, config: HopperConfig) -> bool:
        return uses_workspace(problem, config.fused_decode)

    def context(self, problem: GemmProblem, config: HopperConfig) -> dict[str, Any]:
        entry, tiling = problem.mma_format, Tiling.of(config)
        values = shared_context(problem, config, config.fused_decode, sm90_config.piece_buffers(problem, config))
        for side, sharers, receivers in zip(
            values["sides"], (tiling.patch_cols, tiling.patch_rows), (", same_row", ", same_col"), strict=True
        ):
            alone = "tma_stream" if config.stream_b and side["operand"] == "b" else "tma_load"
            side.update(load="tma_multicast" if sharers > 1 else alone, receivers=receivers * (sharers > 1))
            side.update(advance=" / kInputBytes * kStepBytes" * side["transposed"])
        loads = {side["load"] for side in values["sides"]}
        shares = "tma_multicast" in loads
        basics = {
            "common/basics.cuh": True,
            "common/dependent_launch.cuh": not config.prefetch,
            "common/late_dependent_launch.cuh": config.prefetch,
            "common/shared_address.cuh": True,
            "common/mbarrier.cuh": True,
            "common/skip_slots.cuh": config.alternate or problem.has_block_factors,
            "common/cluster.cuh": shares or config.split_k > 1,
            "common/local_arrive.cuh": not shares or problem.has_block_factors,
            "common/remote_arrive.cuh": shares,
        }
        loop = "_coded" if config.fused_decode else "_promoted" if sm90_config.promotes(problem) else ""
        alternates = config.alternate and not config.fused_decode
        is_long = sm90_config.k_steps(problem, config) >= _STEPS_THAT_HIDE_AN_EPILOGUE
        return {
            **values,
            "shares": shares,
            "needs_no_cluster": not shares and config.split_k == 1,
            "alternates_tiles": alternates,
            # The other activations wait for their divisions, which leaves gaps enough.
            "paces_epilogue": alternates and problem.activation == "gelu" and is_long,
            "basic_parts": [part for part, needed in basics.items() if needed],
            "main_loop": f"gemm/sum{loop}.sm90.cuh.j2",
            "step_k": sm90_config.step_k(problem, config),
            "box_cols": "kStepCodeBytes" if config.fused_decode else "kStepK",
            "tma_plain_load": "tma_load" in loads,
            "tma_streaming_load": "tma_stream" in loads,
            "tma_multicast_load": shares,
            "input_map_type": f"CU_TENSOR_MAP_DATA_TYPE_{'TFLOAT32' if entry.bits == 32 else f'UINT{entry.bits}'}",
            "resident_ctas": sm90_config.resident_ctas(problem, config),
            **_register_values(problem, config),
            "wgmma": _wgmma(problem, config, [side["transposed"] for side in values["sides"]]),
        }


def _register_values(problem: GemmProblem, config: HopperConfig) -> dict[str, Any]:
    count, accumulators = config.multipliers, sm90_config.accumulator_registers(problem, config)
    accumulators += _EPILOGUE_REGISTERS * problem.has_epilogue
    if config.fused_decode or count == 1 or (count == 2 and accumulators <= _ACCUMULATORS_AT_LAUNCH):
        return {"moves_registers": None}
    loader, multiplier, at_launch = _REGISTERS[count]
    return {
        "moves_registers": (loader, multiplier),
        "register_sum": f"{loader} + {count} * {multiplier} = {count + 1} * {at_launch}",
    }


def _wgmma(problem: GemmProblem, config: HopperConfig, transposed: list[bool]) -> dict[str, Any]:
    entry, cols = problem.mma_format, Tiling.of(config).cols
    x, y = (entry.b, entry.a) if config.swap_ab else (entry.a, entry.b)
    accumulator = "s32" if x.is_integer else "f32"
    # Floats take a sign for each operand, and 16-bit floats also whether each is transposed.
    modifiers = [] if x.is_integer else [1, 1, *(transposed if x.bits == 16 else [])]
    return {
        "shape_and_types": f"m64n{cols}k{256 // x.bits}.{accumulator}.{x.name}.{y.name}",
        "registers": cols // 2,
        "constraint": "r" if x.is_integer else "f",
        "modifiers": "".join(f", {modifier:d}" for modifier in modifiers),
    }

"""The portable kernel's knobs, and what the hardware allows of them."""

from dataclasses import dataclass

from opengemm.ops.gemm import decoding
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.tiling import STEP_BYTES, Tiling, WarpsConfig, problem_refusal, warp_share
from opengemm.spec.gpu import SHARED_KIB

MOST_STAGES = 16
_TEMPORARIES = 24  # what decoding takes beside them, and what block factors do
_MOST_REGISTERS = 192  # for sums and operands; the rest hold addresses


@dataclass(frozen=True)
class PortableConfig(WarpsConfig):
    fused_decode: bool = False  # B's codes are decoded in registers, not in a pass of their own
    short_tiles: bool = False  # a launch may use three quarters of block_m, if that fills the SMs better


def step_k(problem: GemmProblem, config: PortableConfig) -> int:
    return decoding.fused_step_k(problem) if config.fused_decode else 8 * STEP_BYTES // problem.mma_format.bits


def stage_bytes(problem: GemmProblem, config: PortableConfig) -> int:
    if config.fused_decode:
        return decoding.fused_stage_bytes(problem, config.block_m, config.block_n)
    return (config.block_m + config.block_n) * STEP_BYTES


def registers(problem: GemmProblem, config: PortableConfig) -> int:
    """A thread's sums, and the operands of two parts of a step."""
    rows, cols = warp_share(config)
    operands = rows + 2 * cols if config.fused_decode or problem.mma_format.name == "f32" else (rows + cols) // 2
    if config.fused_decode and problem.format.is_weight_only and not problem.gathers:
        operands -= cols  # ptxas refills A's registers as they come free
        if problem.grouped and problem.format.b.bits == 8:
            operands += cols // 4  # or the widest tile would spill
    sums, temporaries = rows * cols // 32, _TEMPORARIES * (config.fused_decode + problem.has_block_factors)
    warps = config.warps_m * config.warps_n * config.split_k
    gathered_rows = -(-config.block_m // (4 * warps)) * (problem.gathers and problem.grouped)
    return sums * (2 if problem.has_block_factors else 1) + operands + temporaries + gathered_rows


def config_refusal(problem: GemmProblem, config: PortableConfig) -> str | None:
    if config.split_k not in (1, 2, 4):
        return "split_k must be 1, 2 or 4"
    if config.fused_decode and config.split_k * 64 > step_k(problem, config):
        return f"with fused_decode, a step of {problem.dtype} has too few parts for split_k={config.split_k}"
    if min(config.warps_m, config.warps_n) < 1 or config.warps_m * config.warps_n * config.split_k not in (2, 4, 6, 8):
        return "warps_m * warps_n * split_k must be 2, 4, 6 or 8"  # beyond 8, threads would have too few registers
    for name, size, warps in (("m", config.block_m, config.warps_m), ("n", config.block_n, config.warps_n)):
        if not 0 < size <= 256 or size % (16 * warps):
            return f"block_{name} must be a multiple of {16 * warps} (16 per warp), up to 256"
    if reason := problem_refusal(problem, config) or (config.fused_decode and decoding.fusion_refusal(problem, config)):
        return reason
    if problem.traced and not config.swap_ab and warp_share(config)[1] % problem.traced.part_cols:
        return f"these traced steps need a multiple of {problem.traced.part_cols} columns for each warp"
    if config.short_tiles and (reason := _short_tiles_refusal(problem, config)):
        return reason
    if registers(problem, config) > _MOST_REGISTERS:
        return (
            f"a thread would hold {registers(problem, config)} sums and operands, and more than {_MOST_REGISTERS} spill"
        )
    if not 2 <= config.stages <= MOST_STAGES:
        return f"stages must be from 2 to {MOST_STAGES}"
    ring_bytes, limit = config.stages * stage_bytes(problem, config), SHARED_KIB[problem.arch] * 1024
    if ring_bytes > limit:
        return f"{ring_bytes} bytes of stages exceed the {limit} bytes of shared memory that {problem.arch} has"
    tiling = Tiling.of(config)
    if (config.split_k - 1) * tiling.rows * tiling.cols * 4 > ring_bytes:
        return "split_k's partial sums do not fit in the stages"
    return None


def _short_tiles_refusal(problem: GemmProblem, config: PortableConfig) -> str | None:
    if config.block_m % (64 * config.warps_m) or config.swap_ab != config.fused_decode:
        return "short_tiles needs a block_m that is a multiple of 64 per warp, and takes swap_ab only with fused_decode"
    if problem.grouped or problem.gathers or problem.traced:
        return "short_tiles takes no groups of rows, gather or traced steps"
    return None

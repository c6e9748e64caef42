"""The sm_120 kernel's knobs, and what the hardware allows of them."""

from dataclasses import dataclass

from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.tiling import (
    ATOM_BYTES,
    ATOM_ROWS,
    STRIP_ROWS,
    WarpsConfig,
    out_bytes,
    piece_bytes,
    problem_refusal,
    stores_by_tma,
    warp_share,
)
from opengemm.spec.gpu import SHARED_KIB

STEP_BYTES = 64  # with 128, only two stages of the largest tile would fit
MOST_STAGES = 32
_BARRIER_BYTES = 1024
_SIDES = (16, 32, 64, 128, 256)  # a tile must not straddle atoms of scales
_MOST_SUMS = 64  # nine warps have 168 registers a thread


@dataclass(frozen=True)
class Sm120Config(WarpsConfig):
    stream_b: bool = False  # B is read once, so L2 may evict it first


def step_k(problem: GemmProblem) -> int:
    return 8 * STEP_BYTES // problem.format.bits


def stage_bytes(problem: GemmProblem, config: Sm120Config) -> int:
    atoms = -(-problem.format.scale_columns(step_k(problem)) // 4)
    sides = config.block_m, config.block_n
    return sum(side * STEP_BYTES + -(-side // ATOM_ROWS) * atoms * ATOM_BYTES for side in sides)


def _one_piece_each(problem: GemmProblem, config: Sm120Config) -> int:
    return config.warps_m * config.warps_n * STRIP_ROWS * piece_bytes(problem, warp_share(config)[1])


def most_stages(problem: GemmProblem, config: Sm120Config) -> int:
    pieces = _one_piece_each(problem, config) * stores_by_tma(problem, config.swap_ab)
    return min((SHARED_KIB[problem.arch] * 1024 - _BARRIER_BYTES - pieces) // stage_bytes(problem, config), MOST_STAGES)


def piece_buffers(problem: GemmProblem, config: Sm120Config) -> int:
    """Per warp: as many as fit beside the stages, up to its whole share of a tile."""
    free = SHARED_KIB[problem.arch] * 1024 - _BARRIER_BYTES - config.stages * stage_bytes(problem, config)
    return min(out_bytes(problem, config.block_m * config.block_n), free) // _one_piece_each(problem, config)


def config_refusal(problem: GemmProblem, config: Sm120Config) -> str | None:
    if config.split_k != 1:
        return "split_k must be 1"
    if min(config.warps_m, config.warps_n) < 1 or config.warps_m * config.warps_n > 8:
        return "warps_m * warps_n must be from 1 to 8"
    for name, side, warps in (("m", config.block_m, config.warps_m), ("n", config.block_n, config.warps_n)):
        if side not in _SIDES or side % (16 * warps):
            return f"block_{name} must be a power of two up to 256, with a multiple of 16 for each of warps_{name}"
    rows, cols = warp_share(config)
    most = _MOST_SUMS // 2 if problem.has_block_factors or problem.c != "none" else _MOST_SUMS
    if rows * cols // 32 > most:
        return f"a thread would hold {rows * cols // 32} sums, and here more than {most} spill"
    if problem.traced and not config.swap_ab and cols % problem.traced.part_cols:
        return f"these traced steps need a multiple of {problem.traced.part_cols} columns for each warp"
    if not 2 <= config.stages <= most_stages(problem, config):
        return f"stages must be from 2 to {most_stages(problem, config)}, which fill shared memory"
    return problem_refusal(problem, config)

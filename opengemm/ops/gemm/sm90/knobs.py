"""The Hopper kernel's knobs, and what the hardware allows of them."""

from dataclasses import dataclass

from opengemm.ops.gemm import decoding, group_tables
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.tiling import (
    SHARED_BYTES,
    SLAB_ROWS,
    STEP_BYTES,
    STRIP_ROWS,
    ClusterConfig,
    Tiling,
    out_bytes,
    piece_bytes,
    problem_refusal,
    stores_by_tma,
)

_MOST_STAGES = 32
_WIDEST_PIECE_BYTES = 2048
BARRIER_BYTES = 1024
_MOST_ACCUMULATORS = 192  # of a multiplier's 232 registers
_MOST_ACCUMULATORS_BESIDE_ADDRESSES = 128  # direct stores, split-K and an epilogue keep more addresses in registers
_MOST_ACCUMULATORS_OF_THREE = 128  # of 160 registers
_FACTOR_WARPS = 3
_DECODING_REGISTERS = 68
WIDTH_STEP, NARROWEST, MOST_WIDTHS = 16, 32, 8
OVERHEAD_COLS = 32  # what a tile costs beside its MMAs, by the cost model
MOST_WIDTH_TRIES = 16  # numbers of tiles along M that a launch compares


@dataclass(frozen=True)
class HopperConfig(ClusterConfig):
    multipliers: int = 2  # warpgroups that issue wgmma
    alternate: bool = False  # they take whole tiles in turn, instead of half of each; with fused_decode, steps of K
    stream_b: bool = False  # B is read once, so L2 may evict it first
    fused_decode: bool = False  # B's codes are decoded in registers, not in a pass of their own
    wgmma: bool = False  # with fused_decode: those registers go to wgmma, which suits more rows than mma.sync does
    widths: int = 1  # of a tile, from its columns down, among which each launch chooses
    tma_store: bool = False  # with swap_ab: results are transposed in shared memory, so that TMA can store them


def promotes(problem: GemmProblem) -> bool:
    """Whether each step's sum is moved from the tensor cores' accumulator into f32 registers."""
    return problem.format.is_fp8 and not problem.fast_accum


def step_k(problem: GemmProblem, config: HopperConfig) -> int:
    if config.fused_decode:
        return decoding.fused_step_k(problem, config.wgmma)
    return 8 * STEP_BYTES // problem.mma_format.bits


def k_steps(problem: GemmProblem, config: HopperConfig) -> int:
    return -(-problem.k // step_k(problem, config))


def widths(config: HopperConfig) -> list[int]:
    return list(range(Tiling.of(config).cols, narrowest(config) - 1, -WIDTH_STEP))


def narrowest(config: HopperConfig) -> int:
    return (config.block_m if config.swap_ab else config.block_n) - WIDTH_STEP * (config.widths - 1)


def sends_pieces(problem: GemmProblem, config: HopperConfig) -> bool:
    """Whether TMA stores the result."""
    return config.tma_store or stores_by_tma(problem, config.swap_ab)


def tile_warps(config: HopperConfig) -> int:
    return 4 if config.alternate else 4 * config.multipliers


def gather_warps(problem: GemmProblem, config: HopperConfig) -> int:
    return (2 if config.fused_decode and not config.wgmma else 3) * problem.gathers


def sum_registers(config: HopperConfig) -> int:
    tiling = Tiling.of(config)
    return tiling.rows // (STRIP_ROWS * tile_warps(config)) * tiling.cols // 2


def accumulator_registers(problem: GemmProblem, config: HopperConfig) -> int:
    """The sums, and what the main loop needs beside them."""
    cols = Tiling.of(config).cols
    factors = cols // 4 if problem.has_block_factors and config.swap_ab else 0
    return sum_registers(config) + promotes(problem) * cols // 2 + factors


def defers_store(problem: GemmProblem, config: HopperConfig) -> bool:
    """Whether a tile is stored during the next one's first step, whose own sums then take registers too."""
    if not promotes(problem) or config.split_k > 1 or config.alternate or problem.traced:
        return False
    is_light = (problem.out_order, problem.activation, problem.c) == ("row", "none", "none") and not problem.batch
    has_room = config.multipliers < 3 and accumulator_registers(problem, config) <= _MOST_ACCUMULATORS_BESIDE_ADDRESSES
    return sends_pieces(problem, config) and (is_light or has_room)


def stage_bytes(problem: GemmProblem, config: HopperConfig) -> int:
    if config.fused_decode:
        return decoding.fused_stage_bytes(problem, config.block_m, config.block_n, config.wgmma)
    factor_bytes = 4 * config.block_m * problem.factor_sets * problem.has_block_factors
    return (config.block_m + config.block_n) * STEP_BYTES + factor_bytes


def most_stages(problem: GemmProblem, config: HopperConfig) -> int:
    """As many as leave room to send the result out."""
    tile_bytes = out_bytes(problem, config.block_m * config.block_n)
    one_each = 4 * max(config.multipliers, 2) * _WIDEST_PIECE_BYTES
    staging = min(tile_bytes, one_each) if sends_pieces(problem, config) else 0
    return min(_MOST_STAGES, (SHARED_BYTES - BARRIER_BYTES - staging) // stage_bytes(problem, config))


def _piece_size(problem: GemmProblem, config: HopperConfig) -> int:
    return STRIP_ROWS * piece_bytes(problem, SLAB_ROWS if config.tma_store else Tiling.of(config).cols)


def piece_buffers(problem: GemmProblem, config: HopperConfig) -> int:
    """Per warp: as many as fit beside the stages, up to its whole share of a tile."""
    tiling = Tiling.of(config)
    piece = _piece_size(problem, config)
    whole_share = -(-out_bytes(problem, tiling.rows * tiling.cols) // (tile_warps(config) * piece))
    free = SHARED_BYTES - BARRIER_BYTES - config.stages * stage_bytes(problem, config)
    return min(whole_share, group_tables.buffers_in(problem, free, 4 * config.multipliers * piece))


def resident_ctas(problem: GemmProblem, config: HopperConfig) -> int:
    """How many the compiler should leave registers for on an SM. Decoding needs many warps to hide its latency."""
    if not config.fused_decode or config.wgmma:
        return 1
    registers = (32 + 32 * gather_warps(problem, config) + 128 * config.multipliers) * (
        _DECODING_REGISTERS + 2 * sum_registers(config)
    )
    return max(1, min(65536 // registers, SHARED_BYTES // (config.stages * stage_bytes(problem, config) + 2048)))


def own_groups(problem: GemmProblem, config: HopperConfig) -> int:
    used = config.stages * stage_bytes(problem, config) + BARRIER_BYTES
    if sends_pieces(problem, config):
        used += 4 * config.multipliers * piece_buffers(problem, config) * _piece_size(problem, config)
    return group_tables.own_groups(problem, used)


def config_refusal(problem: GemmProblem, config: HopperConfig) -> str | None:
    return (
        _tile_refusal(problem, config)
        or problem_refusal(problem, config)
        or (_fusion_refusal(problem, config) if config.fused_decode or config.wgmma else None)
        or (_widths_refusal(problem, config) if config.widths != 1 else None)
        or (_tma_store_refusal(problem, config) if config.tma_store else None)
        or _room_refusal(problem, config)
    )


def _tile_refusal(problem: GemmProblem, config: HopperConfig) -> str | None:
    tiling = Tiling.of(config)
    rows, cols = ("block_n", "block_m") if config.swap_ab else ("block_m", "block_n")
    if config.multipliers not in (1, 2, 4 if config.fused_decode and not config.wgmma else 3):
        return "multipliers must be 1, 2 or 3; with fused_decode but not wgmma, 1, 2 or 4"
    # ptxas wants an MMA's operands to fit the 128 registers that three consumers start with.
    if config.multipliers == 3 and (tiling.cols > (192 if config.tma_store else 128) or problem.gathers):
        return f"multipliers=3 leaves registers for a {cols} up to 128, or 192 with tma_store, and for no gather"
    if config.multipliers == 3 and config.split_k > 1 and not config.swap_ab:
        return "multipliers=3 needs swap_ab=true or split_k=1"
    if config.alternate and not config.fused_decode and (config.multipliers != 2 or config.split_k != 1):
        return "alternate needs multipliers=2 and split_k=1"
    if not 0 < tiling.rows <= 256 or tiling.rows % (16 * tile_warps(config)):
        return f"{rows} must be a multiple of {16 * tile_warps(config)} (64 per warpgroup on a tile), up to 256"
    col_multiple = 16 if problem.format.a.is_integer and tiling.cols > 32 else 8
    if not 0 < tiling.cols <= 256 or tiling.cols % col_multiple:
        return f"{cols} must be a multiple of {col_multiple}, up to 256"
    if not 0 < config.cluster_m * config.cluster_n * config.split_k <= 8:
        return "cluster_m * cluster_n * split_k must be from 1 to 8"
    if config.block_m % (8 * config.cluster_n) or config.block_n % (8 * config.cluster_m):
        return "a multicast slice (block_m / cluster_n, block_n / cluster_m) must be a multiple of 8 rows"
    if config.split_k > k_steps(problem, config):
        return f"split_k is more than K's {k_steps(problem, config)} steps of {step_k(problem, config)} values"
    fewest_stages = _FACTOR_WARPS if problem.has_block_factors else 2
    if not fewest_stages <= config.stages <= _MOST_STAGES:
        return f"stages must be from {fewest_stages} to {_MOST_STAGES}"
    return None


def _fusion_refusal(problem: GemmProblem, config: HopperConfig) -> str | None:
    if config.wgmma and (not config.fused_decode or config.alternate):
        return "wgmma needs fused_decode=true and alternate=false"
    if config.cluster_m * config.cluster_n > 1:
        return "fused_decode takes no cluster_m or cluster_n"
    if config.alternate and (min(config.multipliers, config.split_k) == 1 or config.stages % config.multipliers):
        return "with fused_decode, alternate needs multipliers and split_k above 1, and stages that the first divides"
    if config.block_n > 32 * tile_warps(config):
        return f"fused_decode needs a block_n of at most 128 per multiplier on a tile, so {32 * tile_warps(config)}"
    if config.wgmma:
        if sum_registers(config) > _MOST_ACCUMULATORS_BESIDE_ADDRESSES:
            return f"with fused_decode, more than {_MOST_ACCUMULATORS_BESIDE_ADDRESSES} accumulators spill"
        return decoding.fusion_refusal(problem, config, most_rows=128 if problem.gathers else 256)
    if config.multipliers == 4 and config.block_m > 16:
        return "fused_decode with 4 multipliers needs a block_m of at most 16"
    if config.multipliers > 1 and sum_registers(config) > 32:
        return "with fused_decode and several multipliers, more than 32 accumulators spill"
    return decoding.fusion_refusal(problem, config)


def _widths_refusal(problem: GemmProblem, config: HopperConfig) -> str | None:
    tiling = Tiling.of(config)
    if not 1 <= config.widths <= MOST_WIDTHS or narrowest(config) < NARROWEST or tiling.cols % WIDTH_STEP:
        return f"widths must be from 1 to {MOST_WIDTHS}, and each a multiple of {WIDTH_STEP} from {NARROWEST} up"
    if problem.batch or problem.traced or promotes(problem) or (problem.is_gated and not config.swap_ab):
        return "widths takes no batch, groups or traced steps; fp8 only with fast_accum, and a gate only with swap_ab"
    if config.fused_decode and not config.wgmma:
        return "with fused_decode, widths needs wgmma"
    if problem.out_order == "col" or (not config.swap_ab and config.block_n > problem.n):
        return "widths takes no column-major result, and no block_n above N"
    return "with widths, at most two CTAs share a tile's columns" if tiling.patch_rows > 2 else None


def _tma_store_refusal(problem: GemmProblem, config: HopperConfig) -> str | None:
    if not config.swap_ab or config.split_k > 1 or config.block_m % STRIP_ROWS:
        return f"tma_store needs swap_ab=true, split_k=1 and a block_m that is a multiple of {STRIP_ROWS}"
    if config.fused_decode and not config.wgmma:
        return "with fused_decode, tma_store needs wgmma"
    if problem.out_order != "row" or problem.grouped or problem.traced:
        return "tma_store needs a result whose rows are contiguous and aligned, and takes no groups or traced steps"
    return None


def _room_refusal(problem: GemmProblem, config: HopperConfig) -> str | None:
    tiling, by_tma = Tiling.of(config), sends_pieces(problem, config)
    lean = by_tma and problem.out_order == "row" and config.split_k == 1 and not (problem.grouped or problem.gathers)
    limits = [
        (accumulator_registers(problem, config), _MOST_ACCUMULATORS if lean else _MOST_ACCUMULATORS_BESIDE_ADDRESSES)
    ]
    if problem.has_epilogue:
        limits.append((sum_registers(config), _MOST_ACCUMULATORS_BESIDE_ADDRESSES))
    if config.multipliers == 3:
        limits.append((accumulator_registers(problem, config), _MOST_ACCUMULATORS_OF_THREE))
    for registers, limit in limits:
        if registers > limit:
            return f"a thread would hold {registers} accumulators, and more than {limit} spill"
    ring_bytes = config.stages * stage_bytes(problem, config)
    if ring_bytes + BARRIER_BYTES > SHARED_BYTES or (by_tma and piece_buffers(problem, config) < 1):
        return f"{ring_bytes} bytes of stages leave too little of the {SHARED_BYTES} bytes of shared memory"
    if config.split_k > 1:
        warps = tile_warps(config)
        parts = config.split_k * 4 * config.multipliers // warps
        partial_bytes = -(-warps // config.split_k) * parts * tiling.rows * tiling.cols * 4 // warps
        operand_bytes = stage_bytes(problem, config) if config.wgmma else (config.block_m + config.block_n) * STEP_BYTES
        if partial_bytes > config.stages * operand_bytes:
            return f"split_k's {partial_bytes} bytes of partial sums do not fit in the stages"
    return None

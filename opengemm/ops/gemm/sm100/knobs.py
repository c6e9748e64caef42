"""The Blackwell kernel's knobs, and what the hardware allows of them."""

import math
from dataclasses import dataclass

from opengemm.formats.table import Format
from opengemm.ops.gemm import decoding, group_tables
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.tiling import (
    ATOM_BYTES,
    ATOM_ROWS,
    SHARED_BYTES,
    STEP_BYTES,
    STRIP_ROWS,
    ClusterConfig,
    Tiling,
    out_bytes,
    piece_bytes,
    problem_refusal,
    stores_by_tma,
)

MOST_STAGES = 32
LARGEST_CLUSTER = 8
BARRIER_BYTES = 1024
NARROWEST = 32
OVERHEAD_COLS = 32  # what a tile costs beside its MMAs, by the cost model
_ATOM_BLOCKS = 4
_TMEM_COLS = 512
_MOST_SUMMED_REGISTERS = {4: 192, 8: 128}  # by the number of storers


@dataclass(frozen=True)
class BlackwellConfig(ClusterConfig):
    """`block_m` by `block_n` is one CTA's tile. A 256x256 MMA is block_m=128 block_n=256 cluster_m=2 pair=true."""

    pair: bool = False  # two CTAs issue each MMA together, each holding half of the narrow operand
    storers: int = 4  # warps that copy tiles from tensor memory to C
    launch_control: bool = False  # clusters take over those that have not started, instead of a fixed share
    stream_b: bool = False  # B is read once, so L2 may evict it first
    fused_decode: bool = False  # warps decode B's codes into tensor memory, not in a pass of their own
    widths: int = 1  # of a tile, from its columns down, among which each launch chooses


def step_k(entry: Format) -> int:
    """The values in one stage's row. Without scales, a 4- or 6-bit value takes up a whole byte there."""
    return 8 * STEP_BYTES // (entry.bits if entry.scale else max(entry.bits, 8))


def values_in_step(problem: GemmProblem, fused: bool) -> int:
    return decoding.fused_step_k(problem, by_wgmma=True) if fused else step_k(problem.mma_format)


def k_steps(problem: GemmProblem, fused: bool) -> int:
    return -(-problem.k // values_in_step(problem, fused))


def accumulators(problem: GemmProblem, config: BlackwellConfig) -> int:
    """Two of 256 columns would leave no tensor memory for scales, and split-K gives a CTA only one tile."""
    if config.split_k > 1 or (problem.mma_format.scale and Tiling.of(config).cols > 192):
        return 1
    return min(4, _TMEM_COLS // -(-Tiling.of(config).cols // 32) // 32) if problem.has_block_factors else 2


def staggers(problem: GemmProblem, config: BlackwellConfig) -> bool:
    """Whether the one accumulator takes turns at two places. That needs each storer to hold all of its part."""
    return accumulators(problem, config) == 1 and config.storers == 8


def gather_warps(problem: GemmProblem, config: BlackwellConfig) -> int:
    """Beyond twelve warps in all, the storers would have too few registers; for the widest tiles, beyond eight."""
    return (2 if Tiling.of(config).cols > 192 or config.storers > 4 or config.fused_decode else 5) * problem.gathers


def operand_bytes(rows: int, cols: int, pair: bool) -> int:
    """Of one stage."""
    return (rows + (cols // 2 if pair else cols)) * STEP_BYTES


def scale_bytes(entry: Format, cols: int) -> int:
    """Of one stage."""
    if entry.scale is None:
        return 0
    return step_k(entry) // (entry.block * _ATOM_BLOCKS) * (1 - (-cols // ATOM_ROWS)) * ATOM_BYTES


def stage_bytes(problem: GemmProblem, rows: int, cols: int, pair: bool, fused: bool) -> int:
    if fused:
        return decoding.fused_stage_bytes(problem, cols // 2 if pair else cols, rows, by_wgmma=True)
    return operand_bytes(rows, cols, pair) + scale_bytes(problem.mma_format, cols)


def ring_bytes(problem: GemmProblem, config: BlackwellConfig) -> int:
    rows, cols, _, _ = Tiling.of(config)
    return config.stages * stage_bytes(problem, rows, cols, config.pair, config.fused_decode)


def piece_buffers(problem: GemmProblem, config: BlackwellConfig) -> int:
    """Per storer: as many as fit beside the stages, up to its whole share of a tile."""
    rows, cols, _, _ = Tiling.of(config)
    one_each = config.storers * STRIP_ROWS * piece_bytes(problem, cols)
    free = SHARED_BYTES - BARRIER_BYTES - ring_bytes(problem, config)
    return min(out_bytes(problem, rows * cols) // one_each, group_tables.buffers_in(problem, free, one_each))


def ballast_kib(problem: GemmProblem, config: BlackwellConfig) -> int:
    """Unused shared memory that keeps a second CTA off the SM.

    Two clusters that each got the tensor memory of some of the same SMs would wait for each other for ever.
    """
    return max(0, SHARED_BYTES // 2048 + 1 - _buffer_bytes(problem, config) // 1024)


def own_groups(problem: GemmProblem, config: BlackwellConfig) -> int:
    used = _buffer_bytes(problem, config) + 1024 * ballast_kib(problem, config) + BARRIER_BYTES
    return group_tables.own_groups(problem, used)


def _buffer_bytes(problem: GemmProblem, config: BlackwellConfig) -> int:
    """Of the stages and the pieces."""
    if not stores_by_tma(problem, config.swap_ab):
        return ring_bytes(problem, config)
    width = piece_bytes(problem, Tiling.of(config).cols)
    return ring_bytes(problem, config) + piece_buffers(problem, config) * config.storers * STRIP_ROWS * width


def col_multiple(entry: Format, cols: int, pair: bool) -> int:
    """What the MMA asks of a tile's narrow side. With scales, a tile must start at the start or middle of an atom."""
    if entry.scale:
        return 64
    if entry.a.is_integer:
        return 32 if pair else 16 if cols > 8 else 8
    return 16 if pair else 8


def width_step(problem: GemmProblem, config: BlackwellConfig) -> int:
    """From one width to the next. Each must suit the MMA, and the CTAs that load a slice of it."""
    tiling = Tiling.of(config)
    return math.lcm(16, col_multiple(problem.mma_format, tiling.cols, config.pair), 8 * tiling.patch_rows)


def widths(problem: GemmProblem, config: BlackwellConfig) -> range:
    cols, step = Tiling.of(config).cols, width_step(problem, config)
    return range(cols, cols - step * config.widths, -step)


def config_refusal(problem: GemmProblem, config: BlackwellConfig) -> str | None:
    return (
        _tile_refusal(problem, config)
        or problem_refusal(problem, config, config.pair)
        or _knob_refusal(problem, config)
        or (_fusion_refusal(problem, config) if config.fused_decode else None)
        or (_widths_refusal(problem, config) if config.widths != 1 else None)
        or _memory_refusal(problem, config)
    )


def _tile_refusal(problem: GemmProblem, config: BlackwellConfig) -> str | None:
    entry, tiling = problem.mma_format, Tiling.of(config)
    down, across = "nm" if config.swap_ab else "mn"
    if tiling.rows not in (64, 128):
        return f"block_{down} must be 64 or 128; for 256 rows, use block_{down}=128 cluster_{down}=2 pair=true"
    if tiling.rows == 64 and (entry.scale or config.pair or config.storers == 8):
        return f"block_{down} must be 128 with block scales, pair=true or storers=8"
    multiple = col_multiple(entry, tiling.cols, config.pair)
    if not 0 < tiling.cols <= 256 or tiling.cols % multiple:
        return f"block_{across} must be a multiple of {multiple}, up to 256"
    if not 0 < config.cluster_m * config.cluster_n * config.split_k <= LARGEST_CLUSTER:
        return f"cluster_m * cluster_n * split_k must be from 1 to {LARGEST_CLUSTER}"
    if config.pair and tiling.patch_rows % 2:
        return f"pair needs an even cluster_{down}"
    if config.block_m % (8 * config.cluster_n) or config.block_n % (8 * config.cluster_m):
        return "a multicast slice (block_m / cluster_n, block_n / cluster_m) must be a multiple of 8 rows"
    return None


def _knob_refusal(problem: GemmProblem, config: BlackwellConfig) -> str | None:
    if config.storers not in (4, 8):
        return "storers must be 4 or 8"
    if not 2 <= config.stages <= MOST_STAGES:
        return f"stages must be from 2 to {MOST_STAGES}"
    if config.split_k > (steps := k_steps(problem, config.fused_decode)):
        return f"split_k is more than K's {steps} steps of {values_in_step(problem, config.fused_decode)} values"
    if config.split_k > 1 and (config.launch_control or config.storers == 8):
        return "launch_control and storers=8 need split_k=1"
    if problem.grouped and (config.launch_control or config.split_k > 1):
        return "launch_control and split_k need to know the number of tiles, and with groups only the GPU does"
    if problem.gathers and config.launch_control:
        return "the warps that gather a do not follow launch_control"
    if problem.c != "none" and Tiling.of(config).cols > 192:
        return "beside the sums of more than 192 columns, a storer has too few registers to read c"
    if problem.has_block_factors:
        rows, cols, _, _ = Tiling.of(config)
        registers = (rows // (STRIP_ROWS * config.storers) + 1) * cols // 2 + config.swap_ab * cols // 4
        if config.split_k > 1 or registers > _MOST_SUMMED_REGISTERS[config.storers]:
            return f"with block factors, storers add up the steps: that needs split_k=1, and here {registers} registers"
    if config.stream_b and (config.pair or config.cluster_m > 1):
        return "stream_b needs cluster_m=1 and pair=false"
    return None


def _fusion_refusal(problem: GemmProblem, config: BlackwellConfig) -> str | None:
    if config.block_n != 128 or config.storers > 4 or config.launch_control:
        return "fused_decode needs block_n=128 and storers=4, and takes no launch_control"
    if config.cluster_m * config.cluster_n > 1 + config.pair or (config.pair and config.prefetch):
        return "fused_decode takes no cluster but one pair, and that no prefetch"
    if problem.has_block_factors or problem.transposed_a:
        return "fused_decode takes no block factors, and no transposed a"
    return decoding.fusion_refusal(problem, config, _most_fused_rows(problem, config))


def _most_fused_rows(problem: GemmProblem, config: BlackwellConfig) -> int:
    """Wider tiles would leave too few slots or, without a pair, too few stages. Some storers would spill, too."""
    is_plain = problem.c == "none" and not (problem.grouped or problem.traced)
    return 160 if config.pair and is_plain else 128


def _widths_refusal(problem: GemmProblem, config: BlackwellConfig) -> str | None:
    step = width_step(problem, config)
    if config.widths < 1 or widths(problem, config)[-1] < NARROWEST or Tiling.of(config).cols % step:
        return f"widths must be at least 1, and each a multiple of {step} from {NARROWEST} up"
    if problem.batch or problem.traced or problem.has_block_factors or (problem.is_gated and not config.swap_ab):
        return "widths takes no batch, groups, traced steps or block factors, and a gate only with swap_ab"
    if problem.gathers or (problem.transposed_a if config.swap_ab else problem.transposed_b):
        return f"widths takes no gather, and no transposed {'a' if config.swap_ab else 'b'}"
    if problem.out_order == "col" or (not config.swap_ab and config.block_n > problem.n):
        return "widths takes no column-major result, and no block_n above N"
    return None


def _memory_refusal(problem: GemmProblem, config: BlackwellConfig) -> str | None:
    ring = ring_bytes(problem, config)
    if ring + BARRIER_BYTES > SHARED_BYTES or (
        stores_by_tma(problem, config.swap_ab) and piece_buffers(problem, config) < 1
    ):
        return f"{ring} bytes of stages leave too little of the {SHARED_BYTES} bytes of shared memory"
    if config.split_k > 1:
        rows, cols, _, _ = Tiling.of(config)
        partial_bytes = -(-rows // (STRIP_ROWS * config.split_k)) * config.split_k * STRIP_ROWS * cols * 4
        if partial_bytes > (ring if config.fused_decode else config.stages * operand_bytes(rows, cols, config.pair)):
            return f"split_k's {partial_bytes} bytes of partial sums do not fit in the stages"
    return None

"""How tiles cover C, which is the same in every kernel."""

from dataclasses import dataclass
from typing import NamedTuple

from opengemm.formats.quantization import SCALE_BLOCK
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.spec.kernel import Config

SHARED_BYTES = 227 * 1024  # the most that one CTA can have
STEP_BYTES = 128  # of each operand row, per stage
STRIP_ROWS = 16  # a warp holds sums in strips of this many rows
SLAB_ROWS = 4 * STRIP_ROWS  # a warpgroup's
ATOM_ROWS = 128
ATOM_BYTES = 512  # four bytes of scales for each of its rows
MOST_PREFETCHED_STEPS = 32
BAND_ROWS = 2048  # about the side of the square that one round of large tiles covers


@dataclass(frozen=True)
class TiledConfig(Config):
    block_m: int
    block_n: int
    stages: int
    swap_ab: bool = False  # multiply B by A^T, so that M is the tensor cores' narrow dimension
    split_k: int = 1  # CTAs of a cluster, or warps of a CTA, that share a tile, each taking part of K


@dataclass(frozen=True)
class ClusterConfig(TiledConfig):
    cluster_m: int = 1  # CTAs along M that share each tile of B by multicast
    cluster_n: int = 1
    prefetch: int = 0  # steps of B that L2 fetches while the previous kernel ends


@dataclass(frozen=True)
class WarpsConfig(TiledConfig):
    warps_m: int = 2  # warps that share out the tile
    warps_n: int = 2


def warp_share(config: WarpsConfig) -> tuple[int, int]:
    """Its rows and columns of D."""
    share = config.block_m // config.warps_m, config.block_n // config.warps_n
    return (share[1], share[0]) if config.swap_ab else share


class Tiling(NamedTuple):
    """A config seen from the tensor cores, whose result D is C, or its transpose under `swap_ab`."""

    rows: int
    cols: int
    patch_rows: int
    patch_cols: int

    @classmethod
    def of(cls, config: TiledConfig) -> "Tiling":
        down, across = (config.cluster_m, config.cluster_n) if isinstance(config, ClusterConfig) else (1, 1)
        if config.swap_ab:
            return cls(config.block_n, config.block_m, across, down)
        return cls(config.block_m, config.block_n, down, across)

    @property
    def shares(self) -> bool:
        """Whether several CTAs need the same loads."""
        return self.patch_rows * self.patch_cols > 1

    @property
    def band(self) -> int:
        return max(1, BAND_ROWS // (self.rows * self.patch_rows))


def patch_count(problem: GemmProblem, patch_m: int, patch_n: int) -> int:
    """In a typical call. Ragged groups leave half a patch empty, on average."""
    down = problem.m / patch_m + 0.5 if problem.grouped else -(-problem.m // patch_m)
    return round(max(problem.batch, 1) * max(down, 1)) * -(-problem.n // patch_n)


def input_bytes(problem: GemmProblem, as_stored: bool) -> float:
    """Of a typical call: as the caller has them, or as the tensor cores take them."""
    entry = problem.format if as_stored else problem.mma_format
    rows_a, rows_b = problem.m * problem.matrices("a"), problem.n * problem.matrices("b")
    return (rows_a * entry.a.bits + rows_b * entry.b.bits) * problem.k / 8


def prefetch_steps(config: TiledConfig, kib: int) -> int:
    """Those that hold about so much of a tile's B."""
    return min(max(round(1024 * kib / (config.block_n * STEP_BYTES)), 1), MOST_PREFETCHED_STEPS)


def stores_by_tma(problem: GemmProblem, swap_ab: bool) -> bool:
    """Whether D's rows are contiguous in memory, and each thread has neighbours along them."""
    return problem.out_order == ("col" if swap_ab else "row") and not (swap_ab and problem.is_gated)


def stores_row_pairs(problem: GemmProblem, config: TiledConfig) -> bool:
    """Whether a transposed D has enough results for wider stores to repay the shuffles. Those of a gate, and 32-bit
    ones, gain nothing."""
    is_wide = config.swap_ab and config.block_m > 32
    return is_wide and problem.out_order == "row" and problem.out_element.bits == 16 and not problem.is_gated


def piece_bytes(problem: GemmProblem, tile_cols: int) -> int:
    """The widest swizzle that divides a tile's row of results."""
    return next((width for width in (128, 64, 32) if out_bytes(problem, tile_cols) % width == 0), 16)


def out_bytes(problem: GemmProblem, sums: int) -> int:
    return sums * problem.out_element.bits // (16 if problem.is_gated else 8)


def problem_refusal(problem: GemmProblem, config: TiledConfig, pair: bool = False) -> str | None:
    """What the problem's features ask of a config. In a `pair`, each of two CTAs holds half of Y."""
    if problem.batch_invariant and config.split_k > 1:
        return "batch_invariant needs split_k=1, which has one order of summation"
    if problem.gathers and isinstance(config, ClusterConfig) and config.cluster_n > 1:
        return "threads gather a, and only TMA can share it, so cluster_n must be 1"
    if isinstance(config, ClusterConfig) and config.prefetch:
        if not 0 < config.prefetch <= MOST_PREFETCHED_STEPS:
            return f"prefetch must be from 0 to {MOST_PREFETCHED_STEPS}"
        if problem.grouped or problem.transposed_b:
            return "prefetch takes no groups, and no transposed b"
    if problem.scale_b == "block" and SCALE_BLOCK % config.block_n:
        return f"block_n must divide {SCALE_BLOCK}, so that a tile has one factor of B at a time"
    if problem.factor_sets > 1 and problem.n % config.block_n:
        return "with halves, block_n must divide N, so that a tile's ups lie within one block of factors"
    if problem.is_gated and config.block_n % 16:
        return "a gated activation needs a block_n that is a multiple of 16"
    if problem.traced and config.swap_ab and not problem.traced.may_swap:
        return "these traced steps need the sums of a row together, so swap_ab must be false"
    if problem.traced and not config.swap_ab and config.block_n % problem.traced.part_cols:
        return f"these traced steps need a block_n that is a multiple of {problem.traced.part_cols}"
    tiling, square = Tiling.of(config), 8 * STEP_BYTES // problem.format.bits
    x, y = ("b", "a") if config.swap_ab else ("a", "b")
    for name, size, multiple, sharers in (
        (x, tiling.rows, square, tiling.patch_cols),
        (y, tiling.cols, square * (2 if pair else 1), tiling.patch_rows),
    ):
        if getattr(problem, f"transposed_{name}") and (size % multiple or square % sharers):
            block, cluster = ("block_m", "cluster_n") if name == "a" else ("block_n", "cluster_m")
            return f"{name} is transposed, so {block} must be a multiple of {multiple}, and {cluster} a power of two"
    return None

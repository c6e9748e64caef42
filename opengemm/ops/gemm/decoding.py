"""Formats that a GPU's tensor cores do not take: how kernels turn them into 16-bit floats."""

from typing import NamedTuple, Protocol, TypeVar

from opengemm.formats.elements import Element
from opengemm.formats.weights import has_spread_bits, prescaled_bits
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.tiling import ATOM_BYTES, ATOM_ROWS, STEP_BYTES, TiledConfig

MOST_FUSED_ROWS = 64  # of A in a tile that mma.sync multiplies
_PASS_LAUNCH = 4000  # cycles
_SMALLEST_FUSED_BLOCK = 32  # of int4, whose scales would otherwise take as much room in a stage as the codes


class _MayFuse(Protocol):
    @property
    def fused_decode(self) -> bool: ...


_Config = TypeVar("_Config", bound=_MayFuse)


def sparing_memory(problem: GemmProblem, configs: list[_Config]) -> list[_Config]:
    """A weight is quantised to save memory, which a decoded copy would take back. So it gets fused configs, if any."""
    if not problem.format.is_weight_only:
        return configs
    return [config for config in configs if config.fused_decode] or configs


def decoded_first(problem: GemmProblem, fused: bool) -> list[str]:
    """The operands that a pass of their own decodes."""
    return [name for name in problem.decoded if not (fused and name == "b")]


def fused_step_k(problem: GemmProblem, by_wgmma: bool = False) -> int:
    """The values in a stage's row of B. Six-bit ones fill three quarters of it. The many rows of A that wgmma takes
    leave no room for a longer step."""
    return 2 * STEP_BYTES if problem.format.b.bits == 4 and not by_wgmma else STEP_BYTES


def scale_bands(problem: GemmProblem, block_n: int) -> int:
    """The rows of atoms that hold a tile's scales."""
    return 2 if problem.halves else -(-block_n // ATOM_ROWS)


def fused_stage_bytes(problem: GemmProblem, block_m: int, block_n: int, by_wgmma: bool = False) -> int:
    values = fused_step_k(problem, by_wgmma)
    atoms = problem.format.scale_columns(values) // 4 * scale_bands(problem, block_n)
    code_bytes = values // 2 if problem.format.b.bits == 4 else values
    return -(-(block_n * code_bytes + block_m * 2 * values + atoms * ATOM_BYTES) // 1024) * 1024


def has_plain_bytes(problem: GemmProblem) -> bool:
    """Whether all codes are fp8 without scales, which have a short way of decoding."""
    return problem.format.scale is None and all(problem.format.element(name).bits == 8 for name in problem.decoded)


def instructions_per_value(problem: GemmProblem) -> float:
    """Roughly what decoding B takes, for the cost models."""
    entry = problem.format
    if entry.is_weight_only and entry.b.bits == 4:
        return {"int4": 1.8, "int4z": 2.3, "e2m1": 2.5 if has_spread_bits(entry) else 3.0}[entry.b.name]
    if has_plain_bytes(problem):
        return 3.0
    return 4.0 + (entry.scale is not None) + (entry.b.bits > 4)


def pass_cycles(problem: GemmProblem, fused: bool, dram_bytes: float) -> float:
    """Roughly what decoding into the workspace takes, at `dram_bytes` a cycle."""
    rows = {"a": problem.m * problem.matrices("a"), "b": problem.n * problem.matrices("b")}
    names = decoded_first(problem, fused)
    return sum(_PASS_LAUNCH + rows[name] * problem.k * 2.5 / dram_bytes for name in names)


def fusion_refusal(problem: GemmProblem, config: TiledConfig, most_rows: int = MOST_FUSED_ROWS) -> str | None:
    entry = problem.format
    if "b" not in problem.decoded:
        return f"fused_decode is for formats that the tensor cores do not take, and they take {entry.name}"
    if entry.scale and entry.scale.bits > 8 and entry.block < _SMALLEST_FUSED_BLOCK:
        return f"fused_decode needs groups that are a multiple of {_SMALLEST_FUSED_BLOCK}"
    if not config.swap_ab or config.block_m > most_rows or config.block_n not in (32, 64, 128, 192, 256):
        return f"fused_decode needs swap_ab=true, block_m up to {most_rows}, and block_n of 32, 64, 128, 192 or 256"
    if problem.halves and entry.scale and (problem.n % config.block_n or config.block_n == 192):
        return "with halves, fused_decode needs a block_n that divides N, and not 192, so that its ups share an atom"
    return None


class Decoding(NamedTuple):
    """What decode.cuh.j2 reads."""

    wide: str  # the type that codes become
    codes: dict[str, Element]  # of "A", "B" or both
    widths: list[int]
    integers: bool
    plain_bytes: bool
    has_nan: bool
    scale: str | None
    prescaled_bits: tuple[int, int]
    block: int
    shuffled: bool
    spread: bool

    @classmethod
    def of(cls, problem: GemmProblem) -> "Decoding":
        entry, scale = problem.format, problem.format.scale.name if problem.format.scale else None
        codes = {name.upper(): entry.element(name) for name in problem.decoded}
        widths = sorted({element.bits for element in codes.values()})
        return cls(
            wide=problem.mma_format.name,
            codes=codes,
            widths=widths,
            integers=entry.b.name.startswith("int4"),
            plain_bytes=has_plain_bytes(problem),
            has_nan=8 in widths or scale == "ue4m3",
            scale=scale,
            prescaled_bits=prescaled_bits(entry),
            block=entry.block,
            shuffled=entry.is_weight_only,
            spread=has_spread_bits(entry),
        )

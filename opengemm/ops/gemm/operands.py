"""How a GEMM's launcher finds A and B, and the copies that it makes of them in the workspace."""

from typing import NamedTuple

from opengemm.formats.elements import Element
from opengemm.formats.table import CHUNK
from opengemm.ops.gemm.decoding import decoded_first
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.tiling import STEP_BYTES

_MMA_BYTES = 32  # along K


class Operand(NamedTuple):
    name: str  # "a" or "b"
    element: Element  # as the tensor cores get it
    is_transposed: bool
    is_stack: bool  # each product has its own matrix
    is_paired: bool  # the rows of its two halves are taken in turn
    is_gathered: bool
    is_repacked: bool
    is_decoded_first: bool
    has_edge: bool  # a box can be cut to the last rows only if boxes start at multiples of their height
    unit_bytes: int  # of what its strides count
    stored_columns: int
    columns: int  # that are read of a row, with the zeros that repacking adds
    pitch: int  # bytes in a repacked row

    @classmethod
    def of(cls, problem: GemmProblem, name: str, fused: bool) -> "Operand":
        stored, is_transposed = problem.format.element(name), getattr(problem, f"transposed_{name}")
        # A map that spreads narrow values over bytes counts values, and has whole steps of them.
        is_spread = stored.is_packed and not problem.format.scale and name not in problem.decoded
        multiple = CHUNK if name in problem.decoded else STEP_BYTES if is_spread else 1
        padded_k = -(-problem.k // multiple) * multiple
        return cls(
            name=name,
            element=problem.mma_format.element(name),
            is_transposed=is_transposed,
            is_stack=problem.batch > 0 and not getattr(problem, f"shared_{name}"),
            is_paired=problem.takes_halves and name == "b",
            is_gathered=problem.gathers and name == "a" and (problem.grouped or problem.dynamic_k),
            is_repacked=getattr(problem, f"repack_{name}"),
            is_decoded_first=name in decoded_first(problem, fused),
            has_edge=not is_transposed and not {"a": problem.grouped, "b": problem.takes_halves}[name],
            unit_bytes=stored.dtype.itemsize,
            stored_columns=problem.format.columns(name, problem.k),
            columns=padded_k if is_spread else stored.columns(padded_k),
            pitch=-(-stored.columns(padded_k) * stored.dtype.itemsize // STEP_BYTES) * STEP_BYTES,
        )


def copies_scales(problem: GemmProblem) -> bool:
    """Where the tensor cores take block scales: to pair B's halves, or to clear the padding if K ends inside an MMA."""
    entry = problem.mma_format
    return entry.scale is not None and (problem.halves or problem.k % (8 * _MMA_BYTES // entry.bits) != 0)


def uses_workspace(problem: GemmProblem, fused: bool) -> bool:
    copies = problem.repack_a or problem.repack_b or copies_scales(problem)
    return copies or problem.grouped or bool(decoded_first(problem, fused))

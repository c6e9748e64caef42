"""The values for the templates that all GEMM kernels share."""

from typing import Any, NamedTuple

from opengemm.ops.gemm import wording
from opengemm.ops.gemm.decoding import Decoding
from opengemm.ops.gemm.epilogue import Epilogue, Input, Step
from opengemm.ops.gemm.epilogue_arguments import GATE_CONSTANTS
from opengemm.ops.gemm.operands import Operand, copies_scales
from opengemm.ops.gemm.problem import GATED, GemmProblem
from opengemm.ops.gemm.tensors import AXES, slots
from opengemm.ops.gemm.tiling import (
    SLAB_ROWS,
    STEP_BYTES,
    TiledConfig,
    Tiling,
    piece_bytes,
    stores_by_tma,
    stores_row_pairs,
)


class Store(NamedTuple):
    """How results reach memory: by TMA, directly from threads, or by whichever suits a strip."""

    by_tma: bool
    turns: bool  # D is transposed in shared memory on its way to TMA
    is_direct: bool
    by_pairs: bool  # a thread's direct stores take two neighbours each
    by_row_pairs: bool  # the same where D is transposed, after an exchange between lanes
    checks_alignment: bool  # only the launcher can tell whether TMA can write them
    is_stack: bool
    unit_axis: str | None  # "row" or "col": which of D's strides is 1
    strides: list[str]  # the C entry's parameters for the others, the outermost first
    piece_bytes: int
    buffers: int | None


def shared_context(
    problem: GemmProblem,
    config: TiledConfig,
    fused: bool = False,
    piece_buffers: int | None = None,
    turns: bool = False,
) -> dict[str, Any]:
    """`fused` is whether B is decoded in the kernel. `piece_buffers` is None in a kernel that has no TMA."""
    a, b = (Operand.of(problem, name, fused) for name in "ab")
    has_tma, epilogue = piece_buffers is not None, epilogue_of(problem)
    block_factors = [_input(problem, name) for name in ("scale_a", "scale_b") if getattr(problem, name) == "block"]
    return {
        "purpose": wording.purpose(problem),
        "formula": wording.formula(problem),
        "includes": [
            *["cuda.h"] * has_tma,
            "cuda_runtime.h",
            "stdint.h",
            *["string.h"] * (a.is_repacked or b.is_repacked),
        ],
        "groups_along_k": problem.grouped_k and problem.dynamic_k,
        "tma_rank": 2 + (problem.batch > 0) + problem.takes_halves,
        "tiling": Tiling.of(config),
        "a": a,
        "b": b,
        "x": b if config.swap_ab else a,
        "y": a if config.swap_ab else b,
        # The operands that TMA loads.
        "boxed": ["x", "y"] if not problem.gathers else ["x"] if config.swap_ab else ["y"],
        "decode": Decoding.of(problem) if problem.decoded else None,
        "decodes_in_registers": fused,
        "copies_scales": copies_scales(problem),
        "epilogue": epilogue,
        "inputs": [*block_factors, *epilogue.inputs],
        "store": _store(problem, config, piece_buffers, turns),
        # A kernel may change these.
        "is_persistent": False,
        "narrows": False,
        "mixes_widths": False,
        "shortens": False,
        "step_bytes": STEP_BYTES,
        "own_groups": 0,
        "sends_factors": False,
        "paces_epilogue": False,
        "prefetched": (),
        "staged": (),
    }


def epilogue_of(problem: GemmProblem) -> Epilogue:
    steps = []
    if problem.scale_a in ("tensor", "row"):
        steps.append(Step(adds=False, input=_input(problem, "scale_a", by_row=problem.scale_a == "row")))
    if problem.scale_b in ("tensor", "row"):
        factors = _input(problem, "scale_b", by_col=problem.scale_b == "row")
        matrix, row, _ = factors.strides  # B's rows are C's columns
        steps.append(Step(adds=False, input=factors._replace(strides=(matrix, None, row))))
    if problem.alpha:
        steps.append(Step(adds=False, scalar="alpha"))
    if problem.c != "none":
        steps.append(Step(adds=True, input=_input(problem, "c", problem.c, by_row=True, by_col=True), scalar="beta"))
    if problem.bias != "none":
        steps.append(Step(adds=True, input=_input(problem, "bias", problem.bias, by_col=True)))
    function = None if problem.activation == "none" else GATED.get(problem.activation, problem.activation)
    constants = tuple(GATE_CONSTANTS.parts) * problem.gate_constants
    return Epilogue(tuple(steps), function, problem.is_gated, constants)


def _input(problem: GemmProblem, name: str, dtype: str = "f32", by_row: bool = False, by_col: bool = False) -> Input:
    slot = slots(problem, {"m": 1, "batch": 1, "tokens": 1})[name]
    strides = [f"{name}_{axis}_stride" if axis in slot.sizes and axis not in slot.fixed else None for axis in AXES]
    return Input(name, dtype, by_row, by_col, tuple(strides))


def _store(problem: GemmProblem, config: TiledConfig, piece_buffers: int | None, turns: bool) -> Store:
    contiguous = stores_by_tma(problem, config.swap_ab)
    by_tma = turns or (contiguous and piece_buffers is not None)
    is_stack = problem.batch > 0 and not problem.grouped
    axes_of_c = dict(zip(("row", "col"), ("col", "row") if config.swap_ab else ("row", "col"), strict=True))
    unit_of_c = {"row": "col", "col": "row"}.get(problem.out_order)
    return Store(
        by_tma=by_tma,
        turns=turns,
        is_direct=(not by_tma and not problem.traced) or problem.out_order == "col" or problem.grouped,
        by_pairs=contiguous and not by_tma and problem.out_order == "row" and not problem.is_gated,
        by_row_pairs=stores_row_pairs(problem, config),
        checks_alignment=by_tma and problem.out_order == "col",
        is_stack=is_stack,
        unit_axis=next((axis for axis, of_c in axes_of_c.items() if of_c == unit_of_c), None),
        strides=[f"out_{axis}_stride" for axis in (*["batch"] * is_stack, *axes_of_c.values()) if axis != unit_of_c],
        piece_bytes=piece_bytes(problem, SLAB_ROWS if turns else Tiling.of(config).cols),
        buffers=piece_buffers,
    )

"""The three GEMM kernels with traced steps in their epilogue, and the values that their templates then need."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from opengemm.expr.functions import FUNCTIONS
from opengemm.expr.index import Index
from opengemm.expr.printer import C_TYPES
from opengemm.expr.sizes import is_fixed
from opengemm.ops.fused import epilogues
from opengemm.ops.fused.accesses import Run, loaded_runs
from opengemm.ops.fused.body import Body
from opengemm.ops.fused.code import Code, includes
from opengemm.ops.gemm.epilogue import Traced
from opengemm.ops.gemm.portable.kernel import PortableGemm
from opengemm.ops.gemm.sm90 import knobs
from opengemm.ops.gemm.sm90.kernel import HopperGemm
from opengemm.ops.gemm.sm90.knobs import HopperConfig
from opengemm.ops.gemm.sm100.kernel import BlackwellGemm
from opengemm.ops.gemm.sm120.kernel import Sm120Gemm
from opengemm.ops.gemm.tiling import SHARED_BYTES
from opengemm.spec.gpu import Gpu

_REGISTERS_AHEAD = {"sm90": 48, "sm100": 32, "sm120": 16, "portable": 16}  # for the loads of the turns to come
_EXCHANGE_INSTRUCTIONS = 4
_FEWEST_STAGES = 4  # beside staged inputs


def _vector(body: Body, swaps: bool) -> int:
    return 1 if swaps or any(cols % epilogues.VECTOR for cols in body.widths) else epilogues.VECTOR


def _part_cols(body: Body, vector: int) -> int:
    return 1 if vector == 1 else epilogues.run_width(body)


def _part_registers(body: Body, vector: int) -> float:
    """That the loads of one part take in a lane."""
    assert body.product
    cols = _part_cols(body, vector) if epilogues.is_in_parts(body) else body.product.cols
    slots = _part_cols(body, vector) / cols / (4 * vector if vector > 1 else 1)
    singles = sum(not node.shape for node in body.of_kind("load"))
    return singles + sum(run.registers(vector) * run.cols * slots for run in loaded_runs(body, vector))


def facts_of(body: Body) -> Traced:
    assert body.product
    vector, cols = _vector(body, swaps=False), body.product.cols / body.space.parts
    moved = [(run.buffer, run.cols * run.step) for run in loaded_runs(body, vector) if run.is_by_row]
    moved += [(store.buffer, max(store.cols, 16)) for store in body.stores]
    work = sum(FUNCTIONS[node.op].instructions * math.prod(node.shape) for node in body.nodes if node.op in FUNCTIONS)
    work += sum((6 if node.attrs[0] == "exp_sum" else 1) * node.attrs[1] for node in body.of_kind("across"))
    return Traced(
        part_cols=_part_cols(body, vector),
        may_swap=epilogues.is_elementwise(body),
        bytes_moved=sum(buffer.dtype.itemsize * count for buffer, count in moved) / cols,
        instructions=work / cols + _EXCHANGE_INSTRUCTIONS,
        registers=_part_registers(body, vector),
    )


class _WithSteps:
    """Adds the traced code to a GEMM kernel's values."""

    def context(self, problem: Any, config: Any) -> dict[str, Any]:
        context, body = super().context(problem, config), problem.body  # type: ignore[misc]
        vector, steps = _vector(body, config.swap_ab), {epilogues.step_of(node) for node in body.of_kind("sum")}
        staged = _stageable(body) if getattr(config, "stages_inputs", False) else []
        printer = Code(body, vector, keeps=lambda run: True, staged=staged)
        code = printer.context()
        tiles = [x for x in loaded_runs(body, vector) if x.is_by_row and x.step and vector > 1 and x not in staged]
        return {
            **context,
            "purpose": f"A product in {problem.dtype} with {problem.n} columns, and the steps after it.",
            "formula": "the product, with its factors",
            "includes": sorted({*context["includes"], *includes(code)}),
            "code": code,
            "steps": body.summary,
            "is_epilogue": True,
            "is_in_parts": epilogues.is_in_parts(body),
            "part_cols": _part_cols(body, vector),
            "takes_singles": 1 in steps or not steps,
            "takes_pairs": 2 in steps,
            "ahead": min(max(int(_REGISTERS_AHEAD[problem.family] / max(_part_registers(body, vector), 1)), 1), 16),
            "staged": [_staged(run, printer.field_of(run)) for run in staged],
            "prefetched": [_prefetched(body, run) for run in tiles if _is_prefetched(body, run)],
        }


def _is_prefetched(body: Body, run: Run) -> bool:
    """Those that are as large as the product. Smaller ones are shared, and soon in L2."""
    assert body.product
    whole_rows = [digit.size for digit, _ in run.start.along("row")] == [body.space.rows]
    return whole_rows and (body.space.parts == 1 or bool(run.start.along("part")))


def _prefetched(body: Body, run: Run) -> dict[str, Any]:
    assert body.product
    width = body.product.cols // body.space.parts
    index = run.start.spelled(body.space.extents(run.cols), {}, "args.")
    return {"name": run.buffer.name, "step": max(width // run.cols, 1), "index": index}


def _stageable(body: Body) -> list[Run]:
    """The inputs that TMA can load as tiles: matrices with an element for each sum."""
    assert body.product
    cols, found = body.product.cols, []
    if epilogues.is_elementwise(body) and _vector(body, swaps=False) > 1:
        for run in loaded_runs(body, epilogues.VECTOR):
            pitch = next((weight for _, weight in run.start.along("row")), 0)
            is_matrix = (
                run.start == Index.over("row", body.space.rows) * pitch + Index.over("col", cols) + run.start.offset
            )
            found += [run] * (is_matrix and is_fixed(pitch) and pitch >= cols and run.buffer.dtype.itemsize in (2, 4))
    return found


def _staged(run: Run, name: str) -> dict[str, Any]:
    ((_, pitch),), dtype = run.start.along("row"), run.buffer.dtype
    place = {"buffer": run.buffer.name, "offset": run.start.offset, "pitch": pitch}
    return {"name": name, "type": C_TYPES[dtype], "bytes": dtype.itemsize, **place}


@dataclass(frozen=True)
class StagingConfig(HopperConfig):
    stages_inputs: bool = False  # the producer loads the epilogue's tiles into shared memory, by TMA


class _Hopper(_WithSteps, HopperGemm):
    config_type = StagingConfig

    def candidates(self, problem: Any, gpu: Gpu) -> list[Any]:
        found = []
        for plain in super().candidates(problem, gpu):
            staging = StagingConfig(**vars(plain), stages_inputs=True)
            staging = dataclasses.replace(staging, stages=min(plain.stages, self._most_stages(problem, staging)))
            found += [staging] * (staging.stages >= _FEWEST_STAGES and not self.config_refusal(problem, staging))
            found.append(StagingConfig(**vars(plain)))
        return found

    def _most_stages(self, problem: Any, config: StagingConfig) -> int:
        staged = config.block_m * config.block_n * sum(x.buffer.dtype.itemsize for x in _stageable(problem.body))
        return (SHARED_BYTES - knobs.BARRIER_BYTES - staged) // knobs.stage_bytes(problem, config)

    def config_refusal(self, problem: Any, config: Any) -> str | None:
        if config.stages_inputs:
            if not _stageable(problem.body) or config.swap_ab or config.split_k > 1 or problem.has_block_factors:
                return "stages_inputs needs an input as large as the product, and no swap_ab, split_k or block factors"
            if config.stages > self._most_stages(problem, config):
                return "the stages leave too little shared memory for the staged inputs"
        return super().config_refusal(problem, config)


class _Blackwell(_WithSteps, BlackwellGemm): ...


class _Sm120(_WithSteps, Sm120Gemm): ...


class _Portable(_WithSteps, PortableGemm): ...


KERNELS = (_Hopper(), _Blackwell(), _Sm120(), _Portable())

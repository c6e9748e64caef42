"""The Blackwell GEMM kernel: TMA, tcgen05 and tensor memory."""

import math
from typing import Any, NamedTuple

from opengemm.formats.table import Format
from opengemm.ops.gemm.context import shared_context
from opengemm.ops.gemm.operands import uses_workspace
from opengemm.ops.gemm.problem import BLACKWELL_ARCHS, GemmProblem
from opengemm.ops.gemm.sm100 import knobs, search
from opengemm.ops.gemm.sm100.knobs import BlackwellConfig
from opengemm.ops.gemm.tiling import Tiling
from opengemm.spec.gpu import Gpu
from opengemm.spec.kernel import Kernel

_DENSE_KINDS = {"f16": "f16", "bf16": "f16", "tf32": "tf32", "u8": "i8", "s8": "i8"}
_SCALED_KINDS = {"mxfp8": ("mxf8f6f4", 1), "mxfp4": ("mxf4", 2), "nvfp4": ("mxf4nvf4", 4)}
# As the instruction descriptor spells them.
_TYPE_CODES = {"f16": 0, "bf16": 1, "tf32": 2, "u8": 0, "s8": 1, "e4m3": 0, "e5m2": 1, "e2m3": 3, "e3m2": 4, "e2m1": 5}
_SCALED_E2M1_CODE = 1
_SCALE_CODES = {"ue4m3": 0, "ue8m0": 1}


class Mma(NamedTuple):
    kind: str
    scales: int  # that a row has in one MMA
    x_type: int
    y_type: int
    scale_type: int | None


class BlackwellGemm(Kernel[GemmProblem, BlackwellConfig]):
    name = "gemm.sm100"
    archs = BLACKWELL_ARCHS
    revision = 1
    config_type = BlackwellConfig

    def refusal(self, problem: GemmProblem) -> str | None:
        return None if problem.family == "sm100" else "the portable kernel serves this"

    def candidates(self, problem: GemmProblem, gpu: Gpu) -> list[BlackwellConfig]:
        return search.ranked_configs(problem, gpu.sms)

    def config_refusal(self, problem: GemmProblem, config: BlackwellConfig) -> str | None:
        return knobs.config_refusal(problem, config)

    def needs_workspace(self, problem: GemmProblem, config: BlackwellConfig) -> bool:
        return uses_workspace(problem, config.fused_decode)

    def template(self, problem: GemmProblem, config: BlackwellConfig) -> str:
        return "gemm/sm100.cu.j2"

    def context(self, problem: GemmProblem, config: BlackwellConfig) -> dict[str, Any]:
        tiling = Tiling.of(config)
        is_persistent = config.split_k == 1 and not config.launch_control
        return {
            **shared_context(problem, config, config.fused_decode, knobs.piece_buffers(problem, config)),
            "is_clustered": tiling.shares or not is_persistent,
            "is_persistent": is_persistent,
            "mma": _mma(problem.mma_format, config.swap_ab),
            "gather_warps": knobs.gather_warps(problem, config),
            "step_k": knobs.values_in_step(problem, config.fused_decode),
            "accumulators": knobs.accumulators(problem, config),
            "staggers": knobs.staggers(problem, config),
            "load_cols": math.gcd(tiling.cols, 32),
            "own_groups": knobs.own_groups(problem, config),
            "ballast_kib": knobs.ballast_kib(problem, config),
            **(_narrowing(problem, config) if config.widths > 1 else {}),
        }


def _narrowing(problem: GemmProblem, config: BlackwellConfig) -> dict[str, Any]:
    values = {"narrows": True, "width_step": knobs.width_step(problem, config), "overhead_cols": knobs.OVERHEAD_COLS}
    return values if config.swap_ab else {**values, "tma_rank": 3}  # for d_by_tiles


def _mma(entry: Format, swap_ab: bool) -> Mma:
    x, y = (entry.b, entry.a) if swap_ab else (entry.a, entry.b)
    if entry.scale is None:
        return Mma(_DENSE_KINDS.get(x.name, "f8f6f4"), 0, _TYPE_CODES[x.name], _TYPE_CODES[y.name], None)
    kind, scales = _SCALED_KINDS[entry.name]
    x_type, y_type = (_SCALED_E2M1_CODE if each.is_packed else _TYPE_CODES[each.name] for each in (x, y))
    return Mma(kind, scales, x_type, y_type, _SCALE_CODES[entry.scale.name])

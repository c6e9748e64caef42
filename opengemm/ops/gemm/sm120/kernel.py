"""The sm_120 GEMM kernel: TMA, and block-scaled mma.sync."""

from typing import Any

from opengemm.ops.gemm.context import shared_context
from opengemm.ops.gemm.operands import uses_workspace
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.sm120 import knobs, search
from opengemm.ops.gemm.sm120.knobs import Sm120Config
from opengemm.ops.gemm.tiling import piece_bytes, warp_share
from opengemm.spec.gpu import SM120_ARCHS, Gpu
from opengemm.spec.kernel import Kernel


class Sm120Gemm(Kernel[GemmProblem, Sm120Config]):
    name = "gemm.sm120"
    archs = SM120_ARCHS
    revision = 1
    config_type = Sm120Config

    def refusal(self, problem: GemmProblem) -> str | None:
        return None if problem.family == "sm120" else "the portable kernel serves this"

    def candidates(self, problem: GemmProblem, gpu: Gpu) -> list[Sm120Config]:
        return search.ranked_configs(problem, gpu.sms)

    def config_refusal(self, problem: GemmProblem, config: Sm120Config) -> str | None:
        return knobs.config_refusal(problem, config)

    def needs_workspace(self, problem: GemmProblem, config: Sm120Config) -> bool:
        return uses_workspace(problem, fused=False)

    def template(self, problem: GemmProblem, config: Sm120Config) -> str:
        return "gemm/sm120.cu.j2"

    def context(self, problem: GemmProblem, config: Sm120Config) -> dict[str, Any]:
        context = shared_context(problem, config, piece_buffers=knobs.piece_buffers(problem, config))
        warp_rows, warp_cols = warp_share(config)
        return {
            **context,
            "store": context["store"]._replace(piece_bytes=piece_bytes(problem, warp_cols)),
            "is_clustered": False,
            "is_persistent": True,
            "warp_rows": warp_rows,
            "warp_cols": warp_cols,
            "step_bytes": knobs.STEP_BYTES,
            "step_k": knobs.step_k(problem),
            "mma_scales": max(problem.format.scale_columns(knobs.step_k(problem) // 2), 1),
        }

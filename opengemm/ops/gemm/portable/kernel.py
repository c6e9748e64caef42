"""The portable GEMM kernel: cp.async and mma.sync, for every GPU from Ampere on."""

from typing import Any

from opengemm.ops.gemm.context import shared_context
from opengemm.ops.gemm.operands import uses_workspace
from opengemm.ops.gemm.portable import knobs, search
from opengemm.ops.gemm.portable.knobs import PortableConfig
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.tiling import warp_share
from opengemm.spec.gpu import SHARED_KIB, Gpu
from opengemm.spec.kernel import Kernel


class PortableGemm(Kernel[GemmProblem, PortableConfig]):
    name = "gemm.portable"
    archs = tuple(SHARED_KIB)
    revision = 1
    config_type = PortableConfig

    def candidates(self, problem: GemmProblem, gpu: Gpu) -> list[PortableConfig]:
        return search.ranked_configs(problem, gpu.sms)

    def config_refusal(self, problem: GemmProblem, config: PortableConfig) -> str | None:
        return knobs.config_refusal(problem, config)

    def needs_workspace(self, problem: GemmProblem, config: PortableConfig) -> bool:
        return uses_workspace(problem, config.fused_decode)

    def template(self, problem: GemmProblem, config: PortableConfig) -> str:
        return "gemm/portable.cu.j2"

    def context(self, problem: GemmProblem, config: PortableConfig) -> dict[str, Any]:
        warp_rows, warp_cols = warp_share(config)
        return {
            **shared_context(problem, config, config.fused_decode),
            "warp_rows": warp_rows,
            "warp_cols": warp_cols,
            "shortens": config.short_tiles,
            "step_k": knobs.step_k(problem, config),
            "shared_kib": SHARED_KIB[problem.arch],
            "whole_steps": _has_whole_steps(problem, config),
        }


def _has_whole_steps(problem: GemmProblem, config: PortableConfig) -> bool:
    """Whether no copy can reach beyond the end of a row. A step of six-bit codes reads into the next."""
    reads_ahead = config.fused_decode and problem.format.b.bits == 6
    is_transposed = problem.transposed_a or problem.transposed_b
    return problem.k % knobs.step_k(problem, config) == 0 and not (reads_ahead or is_transposed or problem.dynamic_k)

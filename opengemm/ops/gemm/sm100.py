"""The Blackwell GEMM kernel: TMA, tcgen05 and tensor memory."""

import math
from typing import Any

from opengemm.formats.elements import Element
from opengemm.formats.table import Format
from opengemm.ops.gemm import sm100_config, sm100_search
from opengemm.ops.gemm.context import shared_context
from opengemm.ops.gemm.operands import Workspace, uses_workspace
from opengemm.ops.gemm.problem import BLACKWELL_ARCHS, GemmProblem
from opengemm.ops.gemm.sm100_config import BlackwellConfig
from opengemm.ops.gemm.tiling import ATOM_ROWS, Tiling
from opengemm.spec.gpu import Gpu
from opengemm.spec.kernel import Kernel

_DENSE_KINDS = {"f16": "f16", "bf16": "f16", "tf32": "tf32", "u8": "i8", "s8": "i8"}
# With the scales that a row has in one MMA. The other spelling of those, .block16, needs nvcc 12.9.
_SCALED_KINDS = {"mxfp8": ("mxf8f6f4", 1), "mxfp4": ("mxf4", 2), "nvfp4": ("mxf4nvf4", 4)}
# As the instruction descriptor spells them.
_TYPE_CODES = {"f16": 0, "bf16": 1, "tf32": 2, "u8": 0, "s8": 1, "e4m3": 0, "e5m2": 1, "e2m3": 3, "e3m2": 4, "e2m1": 5}
_SCALED_E2M1_CODE = 1
_SCALE_CODES = {"ue4m3": 0, "ue8m0": 1}
_MAP_TYPES = {32: "TFLOAT32", 16: "UINT16", 8: "UINT8", 6: "16U6_ALIGN16B", 4: "16U4_ALIGN16B"}


class BlackwellGemm(Kernel[GemmProblem, BlackwellConfig]):
    name = "gemm.sm100"
    template = "gemm/gemm.sm100.cu.j2"
    archs = BLACKWELL_ARCHS
    revision = 1
    config_type = BlackwellConfig

    def refusal(self, problem: GemmProblem) -> str | None:
        return None if problem.family == "sm100" else "the portable kernel serves this"

    def candidates(self, problem: GemmProblem, gpu: Gpu) -> list[BlackwellConfig]:
        return sm100_search.ranked_configs(problem, gpu.sms)

    def config_refusal(self, problem: GemmProblem, config: BlackwellConfig) -> str | None:
        return sm100_config.config_refusal(problem, config)

    def needs_workspace(self, problem: GemmProblem, config: BlackwellConfig) -> bool:
        return uses_workspace(problem, fused=False) or sm100_config.reads_scale_padding(problem)

    def context(self, problem: GemmProblem, config: BlackwellConfig) -> dict[str, Any]:
        values = shared_context(problem, config, piece_buffers=sm100_config.piece_buffers(problem, config))
        values.update(_team_values(config))
        values.update(_mma_values(problem, config))
        values.update(_operand_values(problem, config, *values["sides"]))
        if problem.mma_format.scale:
            values.update(_scale_values(problem, config, values["workspace"]))
        maps = [member.split()[1].rstrip(";") for member in values["members"] if member.startswith("CUtensorMap")]
        values["prefetched_maps"] = [name for name in maps if name != "d" or not values["store"]["checks_alignment"]]
        values["ballast_kib"] = sm100_config.ballast_kib(problem, config)
        return values


def _team_values(config: BlackwellConfig) -> dict[str, Any]:
    """How the CTAs of a cluster work together, and the helpers that this takes."""
    split, shares = config.split_k > 1, config.cluster_m * config.cluster_n > 1
    clustered = split or shares or config.launch_control
    basics = {
        "common/basics.cuh": True,
        "common/dependent_launch.cuh": not config.prefetch,
        "common/late_dependent_launch.cuh": config.prefetch,
        "common/shared_address.cuh": True,
        "common/mbarrier.cuh": True,
        "common/local_arrive.cuh": not clustered,
        "common/cluster.cuh": clustered,
        "gemm/cluster_arrive.sm100.cuh": clustered and not split,
        "gemm/cluster_wait.sm100.cuh": clustered,
    }
    return {
        "pair": config.pair,
        "split": split,
        "shares": shares,
        "clustered": clustered,
        "steals_patches": config.launch_control,
        "basic_parts": [part for part, needed in basics.items() if needed],
        "persistent": not split and not config.launch_control,
    }


def _mma_values(problem: GemmProblem, config: BlackwellConfig) -> dict[str, Any]:
    entry, ctas = problem.mma_format, 2 if config.pair else 1
    scaled_kind = entry.scale and "{}.block_scale.scale_vec::{}X".format(*_SCALED_KINDS[entry.name])
    return {
        "kind": scaled_kind or _DENSE_KINDS.get(entry.a.name, "f8f6f4"),
        "mma_ctas": ctas,
        "cta_group": f"cta_group::{ctas}",
        "step_k": sm100_config.step_k(entry),
        "box_cols": "kBoxCols",
        "accumulators": sm100_config.accumulators(problem, config),
        "load_registers": math.gcd(Tiling.of(config).cols, 32) // 2,
        "scaled": entry.scale is not None,
        "starts_mid_atom": entry.scale is not None and Tiling.of(config).cols % ATOM_ROWS != 0,
    }


def _operand_values(
    problem: GemmProblem, config: BlackwellConfig, x: dict[str, Any], y: dict[str, Any]
) -> dict[str, Any]:
    """How TMA reads X and Y."""
    entry, tiling = problem.mma_format, Tiling.of(config)
    for side in (x, y):
        load = "tma_stream" if config.stream_b and side["operand"] == "b" else "tma_load"
        side.update(_describe(entry, entry.element(side["operand"]), load))
        side.update(advance="kMmaK * kStepBytes" if side["transposed"] else "kMmaBytes")
    if config.pair:
        y.update(first="y_first", held="kTileCols / 2")
    if tiling.patch_cols > 1:
        x.update(load="tma_multicast", receivers=", work.same_row")
        x.update(load_scales="tma_multicast", scale_receivers=", work.same_row")
    if tiling.patch_rows > 1:  # the CTAs of a pair need different halves of Y, but all of its scales
        y.update(load_scales="tma_multicast", scale_receivers=", work.same_col")
    if tiling.patch_rows > (2 if config.pair else 1):
        y.update(load="tma_multicast", receivers=", same_half" if config.pair else ", work.same_col")
    loads = {x["load"], y["load"], *((x["load_scales"], y["load_scales"]) if entry.scale else ())}
    pair_parts = {"tma_load": "gemm/pair_load.sm100.cuh.j2", "tma_multicast": "gemm/pair_multicast.sm100.cuh.j2"}
    return {
        "x": x,
        "y": y,
        "transposed_bits": " | kTransposedX" * x["transposed"] + " | kTransposedY" * y["transposed"],
        "spreads": entry.scale is None and (entry.a.is_packed or entry.b.is_packed),
        "tma_plain_load": "tma_load" in loads and not config.pair,
        "tma_multicast_load": "tma_multicast" in loads and not config.pair,
        "tma_streaming_load": config.stream_b,
        "pair_load_parts": [part for load, part in pair_parts.items() if config.pair and load in loads],
    }


def _describe(entry: Format, element: Element, load: str) -> dict[str, Any]:
    """An operand that no other CTA shares."""
    moved_as_bytes = entry.scale is not None and element.is_packed
    return {
        "element": element.name,
        "bits": element.bits,
        "code": _SCALED_E2M1_CODE if moved_as_bytes else _TYPE_CODES[element.name],
        "map_type": _MAP_TYPES[8 if moved_as_bytes else element.bits],
        "load": load,
        "receivers": "",
        "load_scales": "tma_load",
        "scale_receivers": "",
    }


def _scale_values(problem: GemmProblem, config: BlackwellConfig, workspace: Workspace) -> dict[str, Any]:
    assert problem.mma_format.scale is not None
    values: dict[str, Any] = {
        "scale_code": _SCALE_CODES[problem.mma_format.scale.name],
        "extra_inputs": ", sfb, sfa" if config.swap_ab else ", sfa, sfb",
    }
    if sm100_config.reads_scale_padding(problem):
        values["scale_copies"] = workspace.take("scale_bytes(m) + scale_bytes(kN)")
    return values

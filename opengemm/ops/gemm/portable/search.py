"""The portable configs worth trying for a problem, and a model that ranks them."""

from collections.abc import Iterator
from dataclasses import replace

from opengemm.ops.gemm import decoding
from opengemm.ops.gemm.portable.knobs import (
    MOST_STAGES,
    SHARED_KIB,
    PortableConfig,
    config_refusal,
    registers,
    stage_bytes,
    step_k,
)
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.tiling import Tiling, input_bytes, patch_count, warp_share

# Rows and columns of D, and the warps along each.
_TILES = (
    (128, 256, 2, 4),
    (256, 128, 4, 2),
    (128, 128, 2, 2),
    (128, 128, 2, 4),
    (128, 64, 2, 2),
    (128, 64, 4, 2),
    (64, 128, 2, 2),
    (64, 64, 2, 2),
    (64, 64, 4, 1),
    (128, 32, 4, 1),
    (64, 32, 2, 1),
    (32, 32, 2, 1),
    (128, 16, 4, 1),
    (64, 16, 2, 1),
    (64, 16, 4, 1),
    (32, 16, 2, 1),
)
# In these a decoded value serves more rows of A, or A's are read less often.
_FUSED_TILES = ((256, 64, 4, 2), (256, 64, 8, 1), (128, 64, 4, 1), (128, 48, 4, 1), (128, 32, 2, 1))

# Cycles, and bytes per cycle of one SM: round figures from the A100's data sheet.
_MMA_CYCLES = 8  # for one of an SM's four tensor cores
_FMA_CYCLES = 64  # for the same 16 x 8 x 8 products in f32
_SHARED_BYTES_PER_CYCLE = 128
_L2_BYTES = 36
_DRAM_BYTES = 13
_LOAD_LATENCY = 900
_PER_STEP = 100  # at the barrier, unless another CTA has work
_STORE_BYTES = 16
_REGISTERS_BESIDE = 40
_MOST_ROUNDS_TO_SHORTEN = 8


def ranked_configs(problem: GemmProblem, sms: int) -> list[PortableConfig]:
    configs = [config for config in dict.fromkeys(_configs(problem)) if config_refusal(problem, config) is None]
    configs = decoding.sparing_memory(problem, configs)
    configs.sort(key=lambda config: _estimated_cycles(problem, config, sms))
    return [_with_short_tiles(problem, config, sms) for config in configs]


def _with_short_tiles(problem: GemmProblem, config: PortableConfig, sms: int) -> PortableConfig:
    """They are a second kernel to compile, which only a product of few tiles repays."""
    shortening = replace(config, short_tiles=True)
    gains = patch_count(problem, config.block_m, config.block_n) <= _MOST_ROUNDS_TO_SHORTEN * sms
    return shortening if gains and config_refusal(problem, shortening) is None else config


def _configs(problem: GemmProblem) -> Iterator[PortableConfig]:
    shared_bytes = SHARED_KIB[problem.arch] * 1024
    for rows, cols, down, across in (*_TILES, *_FUSED_TILES):
        plain = PortableConfig(rows, cols, 0, warps_m=down, warps_n=across)
        swapped = PortableConfig(cols, rows, 0, swap_ab=True, warps_m=across, warps_n=down)
        tiles = [plain, swapped] if problem.m <= 256 or problem.out_order == "col" else [plain]
        tiles = tiles if (rows, cols, down, across) in _TILES else []
        if "b" in problem.decoded and cols // across <= 2 * (rows // down):  # or reading A would take the time
            tiles.append(replace(swapped, fused_decode=True))
        for tile in tiles:
            for ctas in (1, 2, 4):  # that an SM holds at once
                stages = min((shared_bytes // ctas - 1024 * (ctas > 1)) // stage_bytes(problem, tile), MOST_STAGES)
                splits = (1, 2, 4) if rows * cols <= 2048 else (1,)
                yield from (replace(tile, stages=stages, split_k=split) for split in splits)


def _estimated_cycles(problem: GemmProblem, config: PortableConfig, sms: int) -> float:
    (rows, cols, _, _), (warp_rows, warp_cols) = Tiling.of(config), warp_share(config)
    warps, stage, k = (
        config.warps_m * config.warps_n * config.split_k,
        stage_bytes(problem, config),
        step_k(problem, config),
    )
    tiles_per_sm = -(-patch_count(problem, config.block_m, config.block_n) // sms)
    by_registers = 65536 // (32 * warps * (registers(problem, config) + _REGISTERS_BESIDE))
    together = max(1, min(tiles_per_sm, SHARED_KIB[problem.arch] * 1024 // (config.stages * stage), by_registers))

    row_bytes = k * problem.mma_format.bits // 8
    per_mma = _FMA_CYCLES if problem.mma_format.name == "f32" else _MMA_CYCLES
    arithmetic = rows * cols / 128 * row_bytes / 32 * per_mma
    x_reads, y_reads = rows * cols / warp_cols, cols * rows / warp_rows
    if config.fused_decode:
        arithmetic += 1.5 * x_reads * k * decoding.instructions_per_value(problem) / 32
        x_reads *= problem.format.b.bits / 16
    step = max(
        arithmetic / min(4, warps * together),
        (stage + (x_reads + y_reads) * row_bytes) / _SHARED_BYTES_PER_CYCLE,
        stage / _L2_BYTES,
        _LOAD_LATENCY / (max(config.stages - 2, 0.5) * together),
    )
    store = rows * cols * problem.out_element.bits / 8 / _STORE_BYTES + _LOAD_LATENCY
    tile = -(-problem.k // k) * (step + (_PER_STEP + step / 10) / together) + store / together
    dram = input_bytes(problem, as_stored=config.fused_decode) / (_DRAM_BYTES * sms)
    passes = decoding.pass_cycles(problem, config.fused_decode, _DRAM_BYTES * sms)
    return float(((tiles_per_sm * tile) ** 4 + dram**4) ** 0.25 + passes)

"""The sm_120 configs worth trying for a problem, and a model that ranks them."""

from collections.abc import Iterator
from dataclasses import replace

from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.sm120.knobs import STEP_BYTES, Sm120Config, config_refusal, most_stages, stage_bytes, step_k
from opengemm.ops.gemm.tiling import input_bytes, patch_count, stores_by_tma, warp_share

# Rows and columns of D, and the warps along each.
_TILES = (
    (128, 128, 4, 2),
    (128, 128, 2, 4),
    (128, 128, 8, 1),
    (128, 64, 4, 2),
    (64, 128, 2, 4),
    (64, 64, 2, 2),
    (64, 64, 4, 2),
    (128, 32, 8, 1),
    (64, 32, 4, 1),
    (128, 16, 8, 1),
    (64, 16, 4, 1),
    (32, 16, 2, 1),
)

# Cycles, and bytes per cycle of one SM. The first two are an RTX 5090's published rates, and the others round guesses.
_MMA_CYCLES = 16  # for one of an SM's four tensor cores
_DRAM_BYTES = 3.6
_SHARED_BYTES_PER_CYCLE = 128
_L2_BYTES = 20
_LOAD_LATENCY = 1200
_PER_STEP = 60
_TMA_STORE_BYTES, _DIRECT_STORE_BYTES = 16, 6


def ranked_configs(problem: GemmProblem, sms: int) -> list[Sm120Config]:
    configs = [config for config in _configs(problem) if config_refusal(problem, config) is None]
    return sorted(configs, key=lambda config: _estimated_cycles(problem, config, sms))


def _configs(problem: GemmProblem) -> Iterator[Sm120Config]:
    for rows, cols, down, across in _TILES:
        tiles = [Sm120Config(rows, cols, 0, warps_m=down, warps_n=across)]
        if problem.m <= 256 or problem.out_order == "col":
            tiles.append(Sm120Config(cols, rows, 0, swap_ab=True, warps_m=across, warps_n=down))
        for tile in tiles:
            yield replace(tile, stages=most_stages(problem, tile), stream_b=problem.m <= tile.block_m)


def _estimated_cycles(problem: GemmProblem, config: Sm120Config, sms: int) -> float:
    (rows, cols), warps = warp_share(config), config.warps_m * config.warps_n
    stage, sums = stage_bytes(problem, config), config.block_m * config.block_n
    step = _PER_STEP / -(-warps // 4) + max(
        sums / 128 * STEP_BYTES / 32 * _MMA_CYCLES / min(warps, 4),
        (stage + warps * (rows + cols) * STEP_BYTES) / _SHARED_BYTES_PER_CYCLE,
        stage / _L2_BYTES,
        _LOAD_LATENCY / (config.stages - 1),
    )
    rate = _TMA_STORE_BYTES if stores_by_tma(problem, config.swap_ab) else _DIRECT_STORE_BYTES
    store = min(problem.m, config.block_m) * config.block_n * problem.out_element.bits / 8 / rate
    rounds = -(-patch_count(problem, config.block_m, config.block_n) // sms)
    dram = input_bytes(problem, as_stored=True) / (_DRAM_BYTES * sms)
    return float(((rounds * (-(-problem.k // step_k(problem)) * step + store)) ** 4 + dram**4) ** 0.25)

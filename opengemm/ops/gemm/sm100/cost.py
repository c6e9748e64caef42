"""A model of the Blackwell kernel's time. It only has to rank the configs of one problem."""

import statistics
from dataclasses import replace
from typing import NamedTuple

from opengemm.estimate.tables import B200
from opengemm.ops.gemm import decoding
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.sm100 import knobs
from opengemm.ops.gemm.sm100.knobs import BlackwellConfig
from opengemm.ops.gemm.tiling import (
    ATOM_BYTES,
    STEP_BYTES,
    Tiling,
    input_bytes,
    patch_count,
    piece_bytes,
    stores_by_tma,
)
from opengemm.spec.problem import bucket_before

# Cycles, and bytes per cycle. They are the estimator's, or were fitted to rank as it does on the development suite of
# scripts/judge_defaults.py. No B200 has confirmed any.
_BUSY_GHZ = 1.6
_DRAM_BYTES, _L2_BYTES = (1000 * tbps / _BUSY_GHZ for tbps in (B200.dram_tbps, B200.l2_read_tbps))
_SHARED_BYTES_PER_CYCLE = 128
_DIRECT_STORE_BYTES = 15
_STORER_BYTES = 2.3  # of direct stores
_DIRECT_STORE_DRAG = 0.1  # the share of their time that the next tile loses
_PER_PIECE = 350  # of a storer
_REDUCTION_BYTES = 20
_LOAD_LATENCY = 1750
_START = 3400  # from the end of the previous kernel to the first MMA
_EPILOGUE = 1700  # of each tile, beside its stores
_HAND_OVER = 750  # of the only accumulator, from multiplier to storers and back
_CLUSTER_LAUNCH = 150
_REDUCTION = 200
_QUICKEST_STEP = 160  # one thread waits, issues four MMAs and commits
_QUICKEST_SCALED_STEP = 260
_DECODE_CYCLES = 0.0145  # of an SM, for each instruction that decodes a value
_DECODE_STALL = 75  # of the tensor cores, in each step, unless a pair halves the traffic of Y
_SUMMING_STEP = 55  # with block factors: what the storers take for a step, and for each of its sums
_SUM_CYCLES = 0.019
_SWAPPED_SUM_CYCLES = 0.069
_STEP_SHARPNESS = 16
_DRAM_SHARPNESS = 14


class Step(NamedTuple):
    """One step of K, in one SM."""

    cycles: float
    products: float  # the cycles that its MMAs take
    l2_bytes: float


def rounds_of(problem: GemmProblem, config: BlackwellConfig, sms: int) -> tuple[int, float]:
    """How many patches the busiest cluster takes, and how many SMs are at work on average."""
    cluster = config.cluster_m * config.cluster_n * config.split_k
    patches = patch_count(problem, config.block_m * config.cluster_m, config.block_n * config.cluster_n)
    usable = sms * B200.usable_sms[min(cluster, knobs.LARGEST_CLUSTER) - 1] // B200.usable_sms[0]
    rounds = -(-patches // max(1, usable // cluster))
    return rounds, patches * cluster / rounds


def cycles_in_bucket(problem: GemmProblem, config: BlackwellConfig, sms: int) -> float:
    """The mean over the values of M that share a config. The problem's own, the bucket's end, counts twice."""
    start = bucket_before(problem.m)
    sizes = (problem.m - (problem.m - start) * sixths // 6 for sixths in (0, 0, 1, 3, 5))
    return statistics.geometric_mean(estimated_cycles(replace(problem, m=m), config, sms) for m in sizes)


def _as_launched(problem: GemmProblem, config: BlackwellConfig, sms: int) -> BlackwellConfig:
    """With the width that the launcher would choose."""
    narrowed = (
        replace(config, block_m=width) if config.swap_ab else replace(config, block_n=width)
        for width in knobs.widths(problem, config)
    )
    return min(narrowed, key=lambda x: rounds_of(problem, x, sms)[0] * (Tiling.of(x).cols + knobs.OVERHEAD_COLS))


def estimated_cycles(problem: GemmProblem, config: BlackwellConfig, sms: int) -> float:
    """At the usual clock of a busy GPU. A config that does more work draws more power, and so gets a slower one."""
    launched = _as_launched(problem, config, sms) if config.widths > 1 else config
    rounds, busy_sms = rounds_of(problem, launched, sms)
    steps = -(-knobs.k_steps(problem, config.fused_decode) // config.split_k)
    step, store = _step(problem, launched, busy_sms), _store_cycles(problem, launched, Tiling.of(config).cols)
    multiply = steps * step.cycles + (0 if _stores_pieces(problem, config) else _DIRECT_STORE_DRAG * store)
    if knobs.accumulators(problem, config) == 1:
        # Four storers hold on to the accumulator until they have stored half of it; eight read it in one go.
        tile = max(multiply + _HAND_OVER + (store / 2 if config.storers == 4 else 0), store)
    else:
        tile = multiply + store if problem.has_block_factors else max(multiply, store)
    dram = input_bytes(problem, as_stored=config.fused_decode) / _DRAM_BYTES
    is_cluster = config.cluster_m * config.cluster_n * config.split_k > 1
    cycles = _soft_max(_DRAM_SHARPNESS, (rounds - 1) * tile + multiply, dram)
    cycles += _START + is_cluster * _CLUSTER_LAUNCH + store
    steps_a_cycle, at_top = rounds * steps * busy_sms / cycles, B200.top_ghz / _BUSY_GHZ
    tensor, l2 = steps_a_cycle * step.products / sms, steps_a_cycle * step.l2_bytes / _L2_BYTES
    ghz = B200.sustained_ghz(tensor, l2 * at_top, dram / cycles * at_top)
    return cycles * _BUSY_GHZ / ghz + decoding.pass_cycles(problem, config.fused_decode, _DRAM_BYTES)


def _step(problem: GemmProblem, config: BlackwellConfig, busy_sms: float) -> Step:
    fused = config.fused_decode
    entry, values = problem.format if fused else problem.mma_format, knobs.values_in_step(problem, fused)
    rows, cols, patch_rows, patch_cols = Tiling.of(config)
    real_m, real_n = min(problem.m, config.block_m), min(problem.n, config.block_n)
    real_rows, real_cols = (real_n, real_m) if config.swap_ab else (real_m, real_n)
    x, y = (entry.b, entry.a) if config.swap_ab else (entry.a, entry.b)
    scales = knobs.scale_bytes(problem.mma_format, cols)
    x_bytes, y_bytes = real_rows * x.bits * values / 8, real_cols * y.bits * values / 8 / (1 + config.pair)
    y_sharers = patch_rows // (1 + config.pair)
    # Neighbouring clusters lie one above the other, and L2 answers both at once unless Y is multicast already.
    l2_bytes = x_bytes / patch_cols + y_bytes / max(y_sharers, 2) + scales / patch_rows
    link = _link_cycles(x_bytes, patch_cols) + _link_cycles(y_bytes, y_sharers) + _link_cycles(scales, patch_rows)
    products = (values // 16 if fused else STEP_BYTES // 32) * cols * B200.sm.mma_column  # 64 rows take as long as 128
    sums = rows * cols * (_SWAPPED_SUM_CYCLES if config.swap_ab else _SUM_CYCLES)
    cycles = _soft_max(
        _STEP_SHARPNESS,
        _QUICKEST_SCALED_STEP if scales else _QUICKEST_STEP,
        products + scales / ATOM_BYTES * B200.sm.tensor_copy + (fused and not config.pair) * _DECODE_STALL,
        fused * rows * values * decoding.instructions_per_value(problem) * _DECODE_CYCLES,
        problem.has_block_factors * (_SUMMING_STEP + sums),
        knobs.stage_bytes(problem, rows, cols, config.pair, fused) / _SHARED_BYTES_PER_CYCLE,
        link,
        l2_bytes * busy_sms / _L2_BYTES,
        _LOAD_LATENCY / (config.stages - 1),
    )
    return Step(cycles, products * rows / 128, l2_bytes)


def _link_cycles(size: float, sharers: int) -> float:
    return size / (B200.sm.sm_multicast_bytes if sharers > 1 else B200.sm.sm_read_bytes)


def _stores_pieces(problem: GemmProblem, config: BlackwellConfig) -> bool:
    return stores_by_tma(problem, config.swap_ab) or bool(problem.traced and not config.swap_ab)


def _store_cycles(problem: GemmProblem, config: BlackwellConfig, widest: int) -> float:
    elements = min(problem.m, config.block_m) * min(problem.n, config.block_n) / config.split_k
    rate = min(_DIRECT_STORE_BYTES, config.storers * _STORER_BYTES)
    if _stores_pieces(problem, config):
        width = piece_bytes(problem, widest)
        rate = min(B200.sm.sm_write_bytes, width / B200.sm.sm_write_line, config.storers * 16 * width / _PER_PIECE)
    reduction = _REDUCTION + config.block_m * config.block_n * 4 / _REDUCTION_BYTES if config.split_k > 1 else 0
    return _EPILOGUE + elements * problem.out_element.bits / 8 / rate + reduction


def _soft_max(sharpness: int, *limits: float) -> float:
    """Limits that are close to each other do not overlap perfectly."""
    return float(sum([limit**sharpness for limit in limits]) ** (1 / sharpness))

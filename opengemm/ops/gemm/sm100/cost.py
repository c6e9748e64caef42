"""A model of the Blackwell kernel's time. It only has to rank the configs of one problem."""

import statistics
from dataclasses import replace

from opengemm.estimate.tables import B200
from opengemm.ops.gemm import decoding
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.sm100 import knobs
from opengemm.ops.gemm.sm100.knobs import BlackwellConfig
from opengemm.ops.gemm.tiling import (
    STEP_BYTES,
    Tiling,
    input_bytes,
    patch_count,
    piece_bytes,
    stores_by_tma,
)
from opengemm.spec.problem import BUCKETS

# Cycles, and bytes per cycle. They are the estimator's, or were chosen to rank as it does. No B200 has confirmed any.
_BUSY_GHZ = 1.6
_DRAM_BYTES, _L2_BYTES = (1000 * tbps / _BUSY_GHZ for tbps in (B200.dram_tbps, B200.l2_read_tbps))
_SHARED_BYTES_PER_CYCLE = 128
_DIRECT_STORE_BYTES = 8
_PER_PIECE = 100  # of a storer
_REDUCTION_BYTES = 20
_LOAD_LATENCY = 1500
_QUEUEING = 2500  # what a busy DRAM adds to that
_DRAM_BOUND_ROWS = 128
_EPILOGUE = 200
_HAND_OVER = 400  # of the only accumulator, from multiplier to storers and back
_CLUSTER_LAUNCH = 600
_REDUCTION = 400
_PER_STEP = 20
_QUICKEST_STEP = 200  # one thread waits, issues four MMAs and commits
_DECODE_CYCLES = 0.012  # of an SM, for each instruction that decodes a value


def rounds_of(problem: GemmProblem, config: BlackwellConfig, sms: int) -> tuple[int, float]:
    """How many patches the busiest cluster takes, and how many SMs are at work on average."""
    cluster = config.cluster_m * config.cluster_n * config.split_k
    patches = patch_count(problem, config.block_m * config.cluster_m, config.block_n * config.cluster_n)
    usable = sms * B200.usable_sms[min(cluster, knobs.LARGEST_CLUSTER) - 1] // B200.usable_sms[0]
    rounds = -(-patches // max(1, usable // cluster))
    return rounds, patches * cluster / rounds


def cycles_in_bucket(problem: GemmProblem, config: BlackwellConfig, sms: int) -> float:
    """The mean over the values of M that share a config. The problem's own, the bucket's end, counts twice."""
    start = max((top for top in BUCKETS if top < problem.m), default=0)
    sizes = (problem.m - (problem.m - start) * sixths // 6 for sixths in (0, 0, 1, 3, 5))
    problems = (replace(problem, m=m) for m in sizes)
    return statistics.geometric_mean(estimated_cycles(each, as_launched(each, config, sms), sms) for each in problems)


def as_launched(problem: GemmProblem, config: BlackwellConfig, sms: int) -> BlackwellConfig:
    """With the width that the launcher would choose."""
    narrowed = (
        replace(config, block_m=width) if config.swap_ab else replace(config, block_n=width)
        for width in knobs.widths(problem, config)
    )
    return min(narrowed, key=lambda x: rounds_of(problem, x, sms)[0] * (Tiling.of(x).cols + knobs.OVERHEAD_COLS))


def estimated_cycles(problem: GemmProblem, config: BlackwellConfig, sms: int) -> float:
    rounds, busy_sms = rounds_of(problem, config, sms)
    multiply = -(-knobs.k_steps(problem, config.fused_decode) // config.split_k) * _step_cycles(
        problem, config, busy_sms
    )
    store = _store_cycles(problem, config)
    if knobs.accumulators(problem, config) > 1:
        tile = max(multiply, store)
    else:  # four storers hold on to the accumulator until they have stored half of it; eight read it in one go
        tile = max(multiply + _HAND_OVER + (store / 2 if config.storers == 4 else 0), store)
    dram = input_bytes(problem, as_stored=config.fused_decode) / _DRAM_BYTES
    body = _soft_max(6, (rounds - 1) * tile + multiply, dram)
    body += decoding.pass_cycles(problem, config.fused_decode, _DRAM_BYTES)
    is_cluster = config.cluster_m * config.cluster_n * config.split_k > 1
    return is_cluster * _CLUSTER_LAUNCH + _LOAD_LATENCY + body + store


def _step_cycles(problem: GemmProblem, config: BlackwellConfig, busy_sms: float) -> float:
    fused = config.fused_decode
    entry, values = problem.format if fused else problem.mma_format, knobs.values_in_step(problem, fused)
    rows, cols, _, _ = Tiling.of(config)
    scales = knobs.scale_bytes(problem.mma_format, cols)
    real_m, real_n = min(problem.m, config.block_m), min(problem.n, config.block_n)
    bits_from_l2 = real_m / config.cluster_n * entry.a.bits + real_n / config.cluster_m * entry.b.bits
    real_rows, real_cols = (real_n, real_m) if config.swap_ab else (real_m, real_n)
    latency = _LOAD_LATENCY + (_QUEUEING if min(problem.m, problem.n) <= _DRAM_BOUND_ROWS else 0)
    mmas = values // 16 if fused else STEP_BYTES // 32
    return _soft_max(
        12,
        _QUICKEST_STEP,
        mmas * cols * B200.sm.mma_column + scales / _SHARED_BYTES_PER_CYCLE + _PER_STEP,  # 64 rows take as long as 128
        fused * rows * values * decoding.instructions_per_value(problem) * _DECODE_CYCLES,
        knobs.stage_bytes(problem, rows, cols, config.pair, fused) / _SHARED_BYTES_PER_CYCLE,
        knobs.stage_bytes(problem, real_rows, real_cols, config.pair, fused) / B200.sm.sm_read_bytes,
        (bits_from_l2 * values / 8 + scales) * busy_sms / _L2_BYTES,
        latency / (config.stages - 1),
    )


def _store_cycles(problem: GemmProblem, config: BlackwellConfig) -> float:
    elements = min(problem.m, config.block_m) * min(problem.n, config.block_n) / config.split_k
    rate: float = _DIRECT_STORE_BYTES
    if stores_by_tma(problem, config.swap_ab) or (problem.traced and not config.swap_ab):
        width = piece_bytes(problem, Tiling.of(config).cols)
        rate = min(B200.sm.sm_write_bytes, width / B200.sm.sm_write_line, config.storers * 16 * width / _PER_PIECE)
    reduction = _REDUCTION + config.block_m * config.block_n * 4 / _REDUCTION_BYTES if config.split_k > 1 else 0
    return _EPILOGUE + elements * problem.out_element.bits / 8 / rate + reduction


def _soft_max(sharpness: int, *limits: float) -> float:
    """Limits that are close to each other do not overlap perfectly."""
    return float(sum([limit**sharpness for limit in limits]) ** (1 / sharpness))

"""A model of the Blackwell kernel's time. It only has to rank the configs of one problem."""

from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.sm100.knobs import BlackwellConfig, accumulators, k_steps, operand_bytes, scale_bytes, step_k
from opengemm.ops.gemm.tiling import Tiling, input_bytes, patch_count, stores_by_tma

# Cycles, and bytes per cycle. The first three follow from the B200's data sheets, and the others are round guesses.
# None was measured on Blackwell.
_MMA_CYCLES_PER_COLUMN = 2  # per step: 2.25 PFLOP/s of bf16 is 8192 a cycle for each of 148 SMs at 1.85 GHz
_DRAM_BYTES = 3900  # nine tenths of 8 TB/s
_SHARED_BYTES_PER_CYCLE = 128
_L2_BYTES = 11000  # to all SMs together
_SM_LOAD_BYTES = 80
_TMA_STORE_BYTES = 32
_DIRECT_STORE_BYTES = 8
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
_LOST_PER_CLUSTER_CTA = 0.025  # of the SMs, beyond pairs: a cluster lies within one GPC, and GPCs differ in size


def rounds_of(problem: GemmProblem, config: BlackwellConfig, sms: int) -> tuple[int, float]:
    """How many patches the busiest cluster takes, and how many SMs are at work on average."""
    cluster = config.cluster_m * config.cluster_n * config.split_k
    patches = patch_count(problem, config.block_m * config.cluster_m, config.block_n * config.cluster_n)
    usable = sms if cluster <= 2 else int(sms * (1 - _LOST_PER_CLUSTER_CTA * cluster))
    rounds = -(-patches // max(1, usable // cluster))
    return rounds, patches * cluster / rounds


def estimated_cycles(problem: GemmProblem, config: BlackwellConfig, sms: int) -> float:
    rounds, busy_sms = rounds_of(problem, config, sms)
    multiply = -(-k_steps(problem) // config.split_k) * _step_cycles(problem, config, busy_sms)
    store = _store_cycles(problem, config)
    if accumulators(problem, config) == 2:
        tile = max(multiply, store)
    else:  # four storers hold on to the accumulator until they have stored half of it; eight read it in one go
        tile = max(multiply + _HAND_OVER + (store / 2 if config.storers == 4 else 0), store)
    dram = input_bytes(problem, as_stored=False) / _DRAM_BYTES
    body = _soft_max(6, (rounds - 1) * tile + multiply, dram)
    is_cluster = config.cluster_m * config.cluster_n * config.split_k > 1
    return is_cluster * _CLUSTER_LAUNCH + _LOAD_LATENCY + body + store


def _step_cycles(problem: GemmProblem, config: BlackwellConfig, busy_sms: float) -> float:
    entry = problem.mma_format
    rows, cols, _, _ = Tiling.of(config)
    scales = scale_bytes(entry, cols)
    stage = operand_bytes(rows, cols, config.pair) + scales
    real_m, real_n = min(problem.m, config.block_m), min(problem.n, config.block_n)
    bits_from_l2 = real_m / config.cluster_n * entry.a.bits + real_n / config.cluster_m * entry.b.bits
    real_rows, real_cols = (real_n, real_m) if config.swap_ab else (real_m, real_n)
    latency = _LOAD_LATENCY + (_QUEUEING if min(problem.m, problem.n) <= _DRAM_BOUND_ROWS else 0)
    return _soft_max(
        12,
        _QUICKEST_STEP,
        _MMA_CYCLES_PER_COLUMN * cols + scales / _SHARED_BYTES_PER_CYCLE + _PER_STEP,  # 64 rows take as long as 128
        stage / _SHARED_BYTES_PER_CYCLE,
        (operand_bytes(real_rows, real_cols, config.pair) + scales) / _SM_LOAD_BYTES,
        (bits_from_l2 * step_k(entry) / 8 + scales) * busy_sms / _L2_BYTES,
        latency / (config.stages - 1),
    )


def _store_cycles(problem: GemmProblem, config: BlackwellConfig) -> float:
    elements = min(problem.m, config.block_m) * min(problem.n, config.block_n) / config.split_k
    rate = (
        _TMA_STORE_BYTES
        if stores_by_tma(problem, config.swap_ab) or (problem.traced and not config.swap_ab)
        else _DIRECT_STORE_BYTES
    )
    reduction = _REDUCTION + config.block_m * config.block_n * 4 / _REDUCTION_BYTES if config.split_k > 1 else 0
    return _EPILOGUE + elements * problem.out_element.bits / 8 / rate + reduction


def _soft_max(sharpness: int, *limits: float) -> float:
    """Limits that are close to each other do not overlap perfectly."""
    return float(sum([limit**sharpness for limit in limits]) ** (1 / sharpness))

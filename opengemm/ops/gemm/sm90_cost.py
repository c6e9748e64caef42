"""A model of the Hopper kernel's time. It only has to rank the configs of one problem."""

from typing import NamedTuple

from opengemm.ops.gemm import decoding
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.sm90_config import HopperConfig, k_steps, promotes, resident_ctas, stage_bytes, step_k
from opengemm.ops.gemm.tiling import SHARED_BYTES, STEP_BYTES, Tiling, input_bytes, patch_count, stores_by_tma


class Rates(NamedTuple):
    """In SM cycles and bytes. Fitted to configs timed on an H200, by least squares of log time within each problem."""

    launch: float = 2750
    late_start: float = 716  # when a CTA leaves no room for the next kernel's to set up beside it
    prefetch_gain: float = 1700  # of `_FULL_PREFETCH` bytes for each SM
    prefetch_stall: float = 2500  # if all of B were prefetched, since the first loads queue behind that
    doubling_up: float = 0.05  # of DRAM's time, where half-size CTAs start late, and take the first SMs that are free
    idle_sms: float = 0.3  # of DRAM's time, if all were idle: the next kernel starts on them, and fills GPCs unevenly
    cluster_launch: float = 227
    barrier_per_step: float = 38.9
    lone_warpgroup_per_step: float = 4.5  # with nobody else to issue MMAs while it waits
    promotion_per_register: float = 0.611
    shared_bytes: float = 167  # per cycle, as are the following
    sm_load_bytes: float = 77.1
    l2_bytes: float = 14300
    dram_bytes: float = 2480
    tma_store_bytes: float = 14.6
    direct_store_bytes: float = 2.53
    transposed_store_bytes: float = 7.0  # few of the timings depend on it, so it is held near an H100's
    reduction_bytes: float = 47.9
    load_latency: float = 1400
    epilogue: float = 156
    reduction: float = 34.1
    energy_per_l2_byte: float = 0.00146  # large products are power-bound, so traffic costs time even when hidden
    second_read: float = 0.328  # of DRAM's time, where several clusters read the same tile of B
    unstreamed: float = 0.0108  # of DRAM's time, where B crowds A out of L2
    per_round: float = 154
    step_sharpness: float = 15.7  # how well the parts of a step overlap
    dram_sharpness: float = 2.4


RATES = Rates()
_FULL_PREFETCH = 64 * 1024
# SMs, by the size of a cluster. It lies within one GPC, so larger ones leave some SMs of each unused.
_USABLE_OF_132 = {1: 132, 2: 132, 3: 117, 4: 120, 5: 110, 6: 102, 7: 105, 8: 120}
# Not fitted: cycles of an SM for each element that the epilogue finishes, and for each instruction that decodes.
_INPUT_CYCLES, _ACTIVATION_CYCLES = 0.04, 0.12
_DECODE_CYCLES = 0.0105
_MMA_SYNC_CYCLES = 1 / 1365  # per product; it does not overlap decoding
_CROWDING = 1.25  # CTAs that start early take whatever room is free, and double up although other SMs have none
_LONE_WARP = 1.25  # with one warp to a scheduler, latency shows
_SCHEDULER_LOAD = {1: 1, 2: 1.04, 4: 1.12}  # by multipliers: each fetches its own copy of A's values


def estimated_cycles(problem: GemmProblem, config: HopperConfig, sms: int, rates: Rates = RATES) -> float:
    m, (rows, cols, _, _) = problem.m, Tiling.of(config)
    cluster = config.cluster_m * config.cluster_n * config.split_k
    patches = patch_count(problem, config.block_m * config.cluster_m, config.block_n * config.cluster_n)
    usable = sms * _USABLE_OF_132[cluster] // 132
    together = resident_ctas(problem, config)  # such CTAs share an SM's time, but pack GPCs better
    rounds = -(-patches * together // max(1, usable * together // cluster))
    busy_sms = patches * cluster / rounds
    real_m = min(m, config.block_m)

    slabs = rows // 64
    tensor_cores = slabs * 2 * cols + rates.barrier_per_step
    takes_turns = config.multipliers == 1 or config.alternate
    if takes_turns:
        tensor_cores += rates.lone_warpgroup_per_step
    if promotes(problem):
        tensor_cores += (
            slabs * cols / 2 * rates.promotion_per_register * (4 if takes_turns else 1.5 - config.multipliers / 4)
        )
    if config.fused_decode:
        values = rows * step_k(problem, config)
        per_value = decoding.instructions_per_value(problem) * _DECODE_CYCLES + cols * _MMA_SYNC_CYCLES
        is_alone = config.multipliers == 1 and min(rounds, together) == 1
        tensor_cores = (
            values * per_value * (_LONE_WARP if is_alone else _SCHEDULER_LOAD[config.multipliers])
            + rates.barrier_per_step
        )
        real_m *= step_k(problem, config) // 64  # its rows in a stage
    stages_in_use = config.multipliers if config.fused_decode and config.alternate else 1
    l2_bytes = (real_m / config.cluster_n + config.block_n / config.cluster_m) * STEP_BYTES
    step = _overlapped(
        rates.step_sharpness,
        tensor_cores,
        (slabs * (64 + cols) * STEP_BYTES + stage_bytes(problem, config)) / rates.shared_bytes,
        (real_m + config.block_n) * STEP_BYTES / rates.sm_load_bytes,
        l2_bytes * busy_sms / rates.l2_bytes,
        rates.load_latency / max(config.stages - stages_in_use, 0.5),
    )
    steps = -(-k_steps(problem, config) // config.split_k)
    main_loop = steps * (step + l2_bytes * rates.energy_per_l2_byte)

    out_bytes = min(m, config.block_m) * config.block_n * problem.out_element.bits / 8
    by_tma = stores_by_tma(problem, config.swap_ab)
    thread_store_bytes = rates.transposed_store_bytes if config.swap_ab else rates.direct_store_bytes
    epilogue = rates.epilogue + out_bytes / (rates.tma_store_bytes if by_tma else thread_store_bytes)
    if problem.has_epilogue:
        epilogue += rows * cols * (_INPUT_CYCLES + _ACTIVATION_CYCLES * (problem.activation not in ("none", "relu")))
    if config.split_k > 1:
        epilogue += rates.reduction + rows * cols * 4 / rates.reduction_bytes
    tile = max(main_loop, epilogue) if config.alternate and config.split_k == 1 else main_loop + epilogue
    dram = input_bytes(problem, as_stored=config.fused_decode) / rates.dram_bytes
    dram *= 1 + rates.second_read * (m > config.block_m * config.cluster_m) + rates.unstreamed * (not config.stream_b)
    fills_sm = config.stages * stage_bytes(problem, config) > SHARED_BYTES / 2
    dram *= 1 + (rates.idle_sms * max(1 - busy_sms / sms, 0) if fills_sm else rates.doubling_up * bool(config.prefetch))
    body = _overlapped(rates.dram_sharpness, (rounds - 1) * (tile + rates.per_round) + main_loop, dram)
    if together > 1 and patches * cluster <= sms:
        body *= _CROWDING
    body += decoding.pass_cycles(problem, config.fused_decode, rates.dram_bytes)
    start = rates.launch + rates.cluster_launch * (cluster > 1) + rates.late_start * fills_sm
    prefetched = config.prefetch * config.block_n // config.cluster_m * STEP_BYTES * busy_sms / sms
    start -= rates.prefetch_gain * min(prefetched / _FULL_PREFETCH, 1) ** 0.5 * dram / body
    start += rates.prefetch_stall * config.prefetch / (rounds * steps)
    return start + body + epilogue


def _overlapped(sharpness: float, *times: float) -> float:
    """The longest of these, and more the closer the others come to it."""
    return float(sum([time**sharpness for time in times]) ** (1 / sharpness))

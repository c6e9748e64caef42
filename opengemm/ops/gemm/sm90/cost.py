"""A model of the Hopper kernel's time. It only has to rank the configs of one problem."""

import functools
import math
import statistics
from dataclasses import replace
from typing import NamedTuple

from opengemm.ops.gemm import decoding
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.sm90.knobs import (
    HopperConfig,
    k_steps,
    promotes,
    resident_ctas,
    sends_pieces,
    stage_bytes,
    step_k,
)
from opengemm.ops.gemm.sm90.widths import as_launched
from opengemm.ops.gemm.tiling import (
    SHARED_BYTES,
    STEP_BYTES,
    Tiling,
    input_bytes,
    stores_row_pairs,
)
from opengemm.spec.problem import bucket_before


class Rates(NamedTuple):
    """In SM cycles and bytes. Fitted to configs timed on an H200, by least squares of log time within each problem."""

    launch: float = 3340
    late_start: float = 489  # when a CTA leaves no room for the next kernel's to set up beside it
    prefetch_gain: float = 1030  # of `_FULL_PREFETCH` bytes for each SM
    prefetch_stall: float = 797  # if all of B were prefetched, since the first loads queue behind that
    doubling_up: float = 0.139  # of DRAM's time, where half-size CTAs start late, and take the first SMs that are free
    idle_sms: float = 0.301  # of DRAM's time, if all were idle: the next kernel starts on them, and fills GPCs unevenly
    cluster_launch: float = 60.1
    multicast_launch: float = 303
    barrier_per_step: float = 61.1
    lone_warpgroup_per_step: float = 2.39  # with nobody else to issue MMAs while it waits
    promotion_per_register: float = 0.662
    shared_bytes: float = 159  # per cycle, as are the following
    sm_load_bytes: float = 69.8
    l2_bytes: float = 14300
    dram_bytes: float = 2480
    tma_store_bytes: float = 15.1
    direct_store_bytes: float = 2.53
    transposed_stores: float = 3.86  # values
    reduction_bytes: float = 20.6
    load_latency: float = 1640
    epilogue: float = 103
    reduction: float = 17.2
    energy_per_l2_byte: float = 0.00162  # large products are power-bound, so traffic costs time even when hidden
    second_read: float = 0.382  # of DRAM's time, where several clusters read the same tile
    unstreamed: float = 0.00308  # of DRAM's time, where B crowds A out of L2
    per_round: float = 212
    step_sharpness: float = 21.8  # how well the parts of a step overlap
    dram_sharpness: float = 3.83


RATES = Rates()
_FULL_PREFETCH = 64 * 1024
_FEW_ROWS = 128  # up to these, reading B takes the time
_MIDDLING_ROWS = 1024
_FIRST_SAMPLE = 0.3  # of the distance between two: a bucket's start is where configs are worst
# SMs, by the size of a cluster. It lies within one GPC, so larger ones leave some SMs of each unused.
_USABLE_OF_132 = {1: 132, 2: 132, 3: 117, 4: 120, 5: 110, 6: 102, 7: 105, 8: 120}
# Not fitted: cycles of an SM for each element that the epilogue finishes, and for each instruction that decodes.
_INPUT_CYCLES, _ACTIVATION_CYCLES = 0.04, 0.12
_DECODE_CYCLES = _INSTRUCTION_CYCLES = 0.0105
_DECODE_CYCLES_BESIDE_WGMMA = 0.017  # from the time of a step of int4, on an H200
# From ragged products on an H200: how much longer these take than the rates say.
_UNBUFFERED = 1.75  # a large tile's direct stores, which hold up the next tile
_TURNED_BY_SLABS = {(2, 2): 1.025, (3, 1): 1.01}  # swapped tiles that TMA stores, by multipliers and slabs of each
# These four hold where the time `varies_with_m`.
_SPLIT = 1.07
_LONE_BY_CLUSTER_N = (1.06, 1.2)  # a tile of 64 rows of A, unshared and shared
_NARROW_PIECES = 1.03  # of an odd number of 16 columns
_PROMOTED_BY_SLABS = {(2, 1): 0.97}
_GATHER_CYCLES, _GATHER_STALL = 7, 170  # for 128 bytes, and for a step whose tokens are gathered; on an H200
_MMA_SYNC_CYCLES = 1 / 1365  # per product; it does not overlap decoding
_CROWDING = 1.25  # CTAs that start early take whatever room is free, and double up although other SMs have none
_LONE_WARP = 1.25  # with one warp to a scheduler, latency shows
_DECODE_SHARPNESS = {1: 1, 2: 1.5, 3: 1.7}  # by multipliers: how well decoding hides behind wgmma
_SCHEDULER_LOAD = {1: 1, 2: 1.04, 4: 1.12}  # by multipliers: each fetches its own copy of A's values


def estimated_cycles(problem: GemmProblem, config: HopperConfig, sms: int, rates: Rates = RATES) -> float:
    cluster = config.cluster_m * config.cluster_n * config.split_k
    usable = sms * _USABLE_OF_132[cluster] // 132
    fills_sm = config.stages * stage_bytes(problem, config) > SHARED_BYTES / 2
    config, patches = as_launched(problem, config, max(usable // cluster, 1))
    together = resident_ctas(problem, config)  # such CTAs share an SM's time, but pack GPCs better
    rounds = -(-patches * together // max(1, usable * together // cluster))
    busy_sms = patches * cluster / rounds

    steps = -(-k_steps(problem, config) // config.split_k)
    main_loop = steps * _step(problem, config, rates, busy_sms, min(rounds, together))
    epilogue = _epilogue(problem, config, rates)
    tile = max(main_loop, epilogue) if config.alternate and config.split_k == 1 else main_loop + epilogue
    dram = _dram(problem, config, rates)
    dram *= 1 + (rates.idle_sms * max(1 - busy_sms / sms, 0) if fills_sm else rates.doubling_up * bool(config.prefetch))
    body = _overlapped(rates.dram_sharpness, (rounds - 1) * (tile + rates.per_round) + main_loop, dram)
    if together > 1 and patches * cluster <= sms:
        body *= _CROWDING
    body *= _excess(problem, config)
    body += decoding.pass_cycles(problem, config.fused_decode, rates.dram_bytes)

    start = rates.launch + rates.cluster_launch * (cluster > 1) + rates.multicast_launch * (cluster > config.split_k)
    start += rates.late_start * fills_sm + rates.prefetch_stall * config.prefetch / (rounds * steps)
    prefetched = config.prefetch * config.block_n // config.cluster_m * STEP_BYTES * busy_sms / sms
    start -= rates.prefetch_gain * min(prefetched / _FULL_PREFETCH, 1) ** 0.5 * dram / body
    return start + body + epilogue


def varies_with_m(problem: GemmProblem) -> bool:
    """Whether the time depends on where M lies in its bucket."""
    return problem.m > _FEW_ROWS and not (problem.batch or problem.dynamic_k)


def cycles_inside_bucket(problem: GemmProblem, config: HopperConfig, sms: int, samples: int) -> float:
    """Its mean time at values of M that are spread over the problem's bucket, and are no round numbers."""
    return statistics.geometric_mean(estimated_cycles(each, config, sms) for each in _inside_bucket(problem, samples))


@functools.lru_cache(maxsize=8)
def _inside_bucket(problem: GemmProblem, samples: int) -> list[GemmProblem]:
    start = bucket_before(problem.m)
    places = ((sample + _FIRST_SAMPLE) / samples for sample in range(samples))
    return [replace(problem, m=start + math.ceil((problem.m - start) * place)) for place in places]


def _excess(problem: GemmProblem, config: HopperConfig) -> float:
    if config.fused_decode or config.alternate:
        return 1
    slabs = config.multipliers, Tiling.of(config).rows // 64 // config.multipliers
    if config.tma_store:
        return _TURNED_BY_SLABS.get(slabs, 1)
    if not varies_with_m(problem):
        return 1
    excess = _SPLIT if config.split_k > 1 else 1
    if config.swap_ab:
        return excess
    if promotes(problem):
        excess *= _PROMOTED_BY_SLABS.get(slabs, 1)
    elif config.multipliers == 1:
        excess *= _LONE_BY_CLUSTER_N[config.cluster_n > 1]
    return excess * (_NARROW_PIECES if config.block_n % 32 else 1)


def _step(problem: GemmProblem, config: HopperConfig, rates: Rates, busy_sms: float, ctas_per_sm: int) -> float:
    rows, cols, _, _ = Tiling.of(config)
    slabs, rows_of_a, stages_in_use = rows // 64, min(problem.m, config.block_m), 1
    b_bytes, shared_bytes = config.block_n * STEP_BYTES, slabs * (64 + cols) * STEP_BYTES
    if config.wgmma:
        values = step_k(problem, config)
        decode = rows * values * decoding.instructions_per_value(problem) * _DECODE_CYCLES_BESIDE_WGMMA
        decode *= _LONE_WARP if config.multipliers == 1 else 1
        tensor_cores = _overlapped(_DECODE_SHARPNESS[config.multipliers], slabs * cols * values / 32, decode)
        rows_of_a *= values // 64
        b_bytes = rows * values * problem.format.b.bits // 8
        shared_bytes = b_bytes + slabs * cols * values * 2
    elif config.fused_decode:
        per_value = decoding.instructions_per_value(problem) * _DECODE_CYCLES + cols * _MMA_SYNC_CYCLES
        per_value *= _LONE_WARP if config.multipliers == ctas_per_sm == 1 else _SCHEDULER_LOAD[config.multipliers]
        tensor_cores = rows * step_k(problem, config) * per_value
        rows_of_a *= step_k(problem, config) // 64
        stages_in_use = config.multipliers if config.alternate else 1
    else:
        takes_turns = config.multipliers == 1 or config.alternate
        tensor_cores = slabs * 2 * cols + rates.lone_warpgroup_per_step * takes_turns
        tensor_cores += _GATHER_STALL * problem.gathers
        if promotes(problem):
            exposed = 4 if takes_turns else 1.5 - config.multipliers / 4
            tensor_cores += slabs * cols / 2 * rates.promotion_per_register * exposed
    l2_bytes = rows_of_a * STEP_BYTES / _sharers_of_a(problem, config) + b_bytes / config.cluster_m
    return l2_bytes * rates.energy_per_l2_byte + _overlapped(
        rates.step_sharpness,
        tensor_cores + rates.barrier_per_step,
        (shared_bytes + stage_bytes(problem, config)) / rates.shared_bytes,
        (rows_of_a * STEP_BYTES + b_bytes) / rates.sm_load_bytes,
        l2_bytes * busy_sms / rates.l2_bytes,
        rows_of_a * _GATHER_CYCLES * problem.gathers,
        rates.load_latency / max(config.stages - stages_in_use, 0.5),
    )


def _sharers_of_a(problem: GemmProblem, config: HopperConfig) -> int:
    """With few rows of tiles, many CTAs read the same A at once. On an H200 that is no slower than multicasting it."""
    is_middling = varies_with_m(problem) and problem.m <= _MIDDLING_ROWS
    return 2 if is_middling and not (problem.grouped or config.fused_decode) else config.cluster_n


def _epilogue(problem: GemmProblem, config: HopperConfig, rates: Rates) -> float:
    sums, results = config.block_m * config.block_n, min(problem.m, config.block_m) * config.block_n
    result_bytes = results * problem.out_element.bits / 8
    if problem.traced:
        moved = results * problem.traced.bytes_moved
        cycles = moved / 2 / rates.transposed_stores if config.swap_ab else moved / rates.tma_store_bytes
        cycles += sums * problem.traced.instructions * _INSTRUCTION_CYCLES
    elif sends_pieces(problem, config):
        cycles = result_bytes / rates.tma_store_bytes
    elif stores_row_pairs(problem, config):
        is_unbuffered = problem.m > _FEW_ROWS and config.split_k == 1
        cycles = results / 2 / rates.transposed_stores * (_UNBUFFERED if is_unbuffered else 1)
    else:
        cycles = results / rates.transposed_stores if config.swap_ab else result_bytes / rates.direct_store_bytes
    if problem.has_epilogue:
        cycles += sums * (_INPUT_CYCLES + _ACTIVATION_CYCLES * (problem.activation not in ("none", "relu")))
    if config.split_k > 1:
        cycles += rates.reduction + sums * 4 / rates.reduction_bytes
    return rates.epilogue + cycles


def _dram(problem: GemmProblem, config: HopperConfig, rates: Rates) -> float:
    m, n = problem.m, problem.n
    rows_read_again = m * (n > config.block_n * config.cluster_n) + n * (m > config.block_m * config.cluster_m)
    waste = rates.second_read * rows_read_again / (m + n) + rates.unstreamed * (not config.stream_b)
    return input_bytes(problem, as_stored=config.fused_decode) / rates.dram_bytes * (1 + waste)


def _overlapped(sharpness: float, *times: float) -> float:
    """The longest of these, and more the closer the others come to it."""
    return float(sum([time**sharpness for time in times]) ** (1 / sharpness))

"""What a table says of a GPU. Times are in cycles of an SM, and rates in bytes a cycle, unless the name differs."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

_LEAST_MEASURED_LOAD = 0.6  # of the tensor cores, in the microbenchmarks of power


class Unit(NamedTuple):
    latency: float
    interval: float  # between two warps' instructions on one scheduler


@dataclass(frozen=True)
class SmRates:
    """In the order of sim/timing/rates.h."""

    single: Unit
    half: Unit
    logic: Unit
    multiply: Unit  # of integers
    special: Unit  # ex2 and the like
    pack: Unit  # a conversion to a narrower float
    convert: Unit
    double: Unit
    float_division: Unit
    integer_division: Unit
    warp_mma: Unit
    shuffle: Unit
    branch: float  # one that is taken
    phase_test: float  # a wait on an mbarrier that passes at once
    phase_wake: float  # from an arrival to the end of the wait
    remote: float  # more, to another SM of the cluster
    named_barrier: float
    cluster_barrier: float
    proxy_fence: float
    fence: float
    shared_latency: float
    shared_interval: float
    l1_latency: float
    l2_latency: float
    dram_latency: float
    dram_spread: float  # more for each doubling of a request's lines, since it waits for its slowest
    dram_queueing: float  # more, when DRAM is busy for half of the time
    sm_read_bytes: float
    sm_multicast_bytes: float
    sm_write_bytes: float
    sm_read_line: float  # the least for any part of a 128-byte line
    sm_write_line: float
    tma_issue: float
    tma_latency: float  # beyond a plain load's
    tma_store: float  # what a store takes of its warp's time, with its commit and wait
    tma_shared_share: float  # of a cycle of shared memory, that 128 bytes of a copy take
    mma_column: float  # of a wgmma, or of a tcgen05.mma of 128 rows
    mma_least: float
    mma_latency: float  # from its last column until a waiting warp goes on
    mma_queue: float  # MMAs that a warp can issue before the first has started
    beside_mma: float  # more, for arithmetic on data while a wgmma runs on its scheduler
    mma_delay: float  # and by how much that instruction holds the wgmma up
    cta_interval: float  # between two CTAs' starts on one SM
    dependent_cta_interval: float
    cta_start: float  # from a CTA's end to the start of the next in its place
    # Only where there is tensor memory.
    mma_pair_latency: float = 0
    tensor_copy: float = 0  # tcgen05.cp
    tensor_latency: float = 0  # of tcgen05.ld and .st
    tensor_register: float = 0  # and their time for each register

    def numbers(self) -> list[float]:
        values = (getattr(self, field.name) for field in dataclasses.fields(self))
        return [number for value in values for number in (value if isinstance(value, Unit) else [value])]


class Power(NamedTuple):
    """A busy GPU is limited by power. Its nanoseconds a cycle are `base`, and the others times those units' loads."""

    base: float
    tensor: float
    l2: float
    dram: float


@dataclass(frozen=True)
class Table:
    gpu: str
    basis: str  # what the numbers rest on, which every answer repeats
    usable_sms: tuple[int, ...]  # by clusters of 1 to 8 CTAs
    top_ghz: float
    power: Power
    dram_tbps: float
    dram_copy_tbps: float  # with as many writes as reads
    l2_read_tbps: float  # when no two SMs read the same
    l2_write_tbps: float
    launch_us: float  # from a kernel's end to the start of the next
    dependent_launch_us: float  # the same, to the end of griddepcontrol.wait
    cluster_launch_us: float  # more
    sm: SmRates

    def sustained_ghz(self, tensor: float, l2: float, dram: float) -> float:
        """Under those loads. Without the tensor cores a GPU stays within its power, and little use of them is between
        the two. The loads of L2 and DRAM are as they would be if the SMs did the same at their top clock."""
        busy_ghz = 1 / (self.power.base + self.power.tensor * tensor + self.power.l2 * l2 + self.power.dram * dram)
        return self.top_ghz - max(0, self.top_ghz - busy_ghz) * min(1, tensor / _LEAST_MEASURED_LOAD)

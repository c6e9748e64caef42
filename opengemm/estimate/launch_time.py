"""The time of one launch, from the recording of its sample."""

import math
from typing import NamedTuple

from opengemm.estimate.rates import Table
from opengemm.sim.host.tracing import BufferCost, Recording, Timing, Traffic

_CLOCK_TOLERANCE = 0.002
_MOST_CLOCKS = 6  # that are tried after the top one
_KEPT_SHARE = 0.4  # of L2, that a workspace can take and never reach DRAM: each half of L2 holds its own copy


class LaunchTime(NamedTuple):
    recording: Recording
    timing: Timing
    ghz: float
    start: float  # the cycles that pass before the kernel can use global memory
    repeats: float  # how often the sample fits into the work of its SMs

    @property
    def cycles(self) -> float:
        return self.start + (self.timing.cycles - self.start) * self.repeats

    @property
    def microseconds(self) -> float:
        return self.cycles / self.ghz / 1000

    def load(self, unit: str) -> float:
        """The share of the time for which it is busy."""
        return self.timing.busy[unit] * self.repeats / self.cycles


def time_launch(recording: Recording, table: Table, most_intervals: int) -> LaunchTime:
    found = _at_clock(recording, table, table.top_ghz, most_intervals)
    # L2 and DRAM keep their speed when the SMs slow down, which changes who waits for whom, and so the loads.
    for _ in range(_MOST_CLOCKS):
        ghz = _sustained_ghz(found, table)
        if abs(ghz / found.ghz - 1) < _CLOCK_TOLERANCE:
            break
        found = _at_clock(recording, table, ghz, most_intervals)
    return found


def _sustained_ghz(found: LaunchTime, table: Table) -> float:
    recording, at_top = found.recording, table.top_ghz / found.ghz
    active = min(1, _sites_at_work(recording) * math.prod(recording.launch.cluster) / table.usable_sms[0])
    l2_bytes = sum(each.read * _served(each) + each.written for each in recording.traffic) * _all_to_sample(recording)
    tensor = active * found.timing.products * found.repeats / found.cycles
    l2 = l2_bytes / found.microseconds / 1e6 / table.l2_read_tbps
    return table.sustained_ghz(tensor, l2 * at_top, found.load("dram") * at_top)


def _served(traffic: Traffic) -> float:
    """The share of the reads that L2 serves. Two neighbouring SMs that ask for the same bytes get one answer."""
    return 1 - traffic.common / 2


def _clusters(recording: Recording) -> int:
    return math.prod(recording.launch.grid) // math.prod(recording.launch.cluster)


def _waves(recording: Recording) -> int:
    return -(-_clusters(recording) // recording.launch.sites)


def _sites_at_work(recording: Recording) -> float:
    return _clusters(recording) / _waves(recording)


def _all_to_sample(recording: Recording) -> float:
    return _clusters(recording) / recording.clusters


def _at_clock(recording: Recording, table: Table, ghz: float, intervals: int) -> LaunchTime:
    launch, sites = recording.launch, _sites_at_work(recording)
    gap_us = table.dependent_launch_us if launch.overlaps else table.launch_us
    start = (gap_us + launch.has_clusters * table.cluster_launch_us) * ghz * 1000
    timing = recording.replay(
        table.sm.numbers(),
        _costs(recording, table, ghz),
        cycles_per_ns=ghz,
        l2_write_bytes=1000 * table.l2_write_tbps / ghz / sites,
        previous_kernel_ends=start,
        first_start=table.sm.cta_start * (launch.clusters_per_site == 1) if launch.overlaps else start,
        most_intervals=intervals,
    )
    return LaunchTime(recording, timing, ghz, start, _waves(recording) / recording.clusters)


def _costs(recording: Recording, table: Table, ghz: float) -> list[BufferCost]:
    """Each byte of a buffer comes from DRAM, or goes to it, at most once. L2 serves all further uses."""
    scale, sites = _all_to_sample(recording), _sites_at_work(recording)
    sizes = [
        0 if each.is_workspace and each.size <= _KEPT_SHARE * recording.l2_bytes else each.size
        for each in recording.traffic
    ]
    reads, writes = (
        [min(1, size / max(1, scale * getattr(each, way))) for each, size in zip(recording.traffic, sizes, strict=True)]
        for way in ("read", "written")
    )
    read = sum(each.read * share for each, share in zip(recording.traffic, reads, strict=True))
    written = sum(each.written * share for each, share in zip(recording.traffic, writes, strict=True))
    rates = (table.dram_tbps, table.dram_copy_tbps, table.l2_read_tbps)
    each_byte, in_a_copy, from_l2 = (sites * ghz / 1000 / tbps for tbps in rates)
    # L2 writes a line back when it needs the room, so every new line pays its part of that.
    eviction = (each_byte * written + 2 * (in_a_copy - each_byte) * min(read, written)) / max(1, read + written)
    return [
        BufferCost(missed * (each_byte + eviction), fresh * eviction, _served(each) * from_l2)
        for each, missed, fresh in zip(recording.traffic, reads, writes, strict=True)
    ]

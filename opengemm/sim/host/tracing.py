"""A stand-in runtime that runs a sample of each launch, and keeps a recording that can be timed."""

import contextlib
import ctypes
import dataclasses
import math
import statistics
import weakref
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_double, c_int64
from typing import NamedTuple

import numpy as np

from opengemm.build.resources import kernel_name
from opengemm.sim.errors import SimulationError, UnsupportedError
from opengemm.sim.host.build import Build
from opengemm.sim.host.device import Launch
from opengemm.sim.host.grid import Grid
from opengemm.sim.host.interpreter import fields, interpreter
from opengemm.sim.host.memory import Array, GlobalMemory, Memory, Origins
from opengemm.sim.host.runtime import Runtime
from opengemm.sim.ptx.lowering import Program
from opengemm.sim.settings import Settings

TENSOR_TRACK, COPY_TRACK = -1, -2
UNITS = ("tensor", "dram", "l2", "shared", "issue")
_PLACES = (0, 0.618, 0.999, 0.236, 0.854, 0.472)  # among the SMs
_FIRST_CTAS = -1
_ALIKE = 1.02
_READ_AGAIN = 1.5  # times, on average
_ENOUGH_INSTRUCTIONS = 5_000_000  # after which no further place is tried


# These are laid out as in timing/.
class _Sample(ctypes.Structure):
    _fields_ = (*fields(c_int64, "clusters instructions shares_by_atomics"), ("traffic", POINTER(c_double * 2)))


class _Conditions(ctypes.Structure):
    _fields_ = (
        *fields(c_double, "cycles_per_ns l2_write_bytes previous_kernel_ends first_start"),
        ("buffers", POINTER(c_double * 3)),
        ("most_intervals", c_int64),
    )


class _Interval(ctypes.Structure):
    _fields_ = (*fields(c_int64, "track op"), *fields(c_double, "start end"))


class _Timing(ctypes.Structure):
    _fields_ = (
        *fields(c_double, " ".join(["cycles", "products", *UNITS])),
        *fields(POINTER(c_double), "stalls lifetimes"),
        ("intervals", POINTER(_Interval)),
        ("interval_count", c_int64),
    )


class Place(NamedTuple):
    among_sms: float  # from 0 to 1
    is_neighbour: bool = False  # only the cluster that starts beside the first one there


class Traffic(NamedTuple):
    """Between the sampled SMs and one buffer, in bytes."""

    size: int
    is_workspace: bool
    read: float
    written: float
    common: float = 0  # the share of the reads that the neighbouring cluster makes too


class BufferCost(NamedTuple):
    read: float  # cycles of the sample's share of DRAM, for each byte
    written: float
    served: float  # and of L2, for each that is read


class Timing(NamedTuple):
    """Of the first SM, in cycles."""

    cycles: float
    products: float  # what its MMAs would take at the full rate
    busy: dict[str, float]  # each of UNITS
    runs: Array  # by warp of a CTA and instruction, over all CTAs. Plain arithmetic is not counted
    stalls: Array  # likewise
    lifetimes: Array  # by warp
    intervals: list[tuple[int, int, float, float]]  # track, instruction, start, end


class Recording(Grid):
    """Once it has run, it knows what `clusters` of the launch did."""

    def __init__(
        self, program: Program, launch: Launch, settings: Settings, origins: Origins, l2_bytes: int, place: Place
    ) -> None:
        super().__init__(program, launch, settings, origins)
        self.program, self.launch, self.place = program, launch, place
        self.l2_bytes = l2_bytes
        self.waits_for_other_sms = place.among_sms == _FIRST_CTAS

    @property
    def name(self) -> str:
        return kernel_name(self.program.kernel.name)

    def _prepare(self, run: int) -> None:
        self._recording = interpreter().opengemm_record(run, *self.place)
        if not self._recording:
            raise MemoryError("the simulator has run out of memory")
        weakref.finalize(self, interpreter().opengemm_discard, self._recording)

    def run(self, memory: GlobalMemory, parameters: Memory, variables: Sequence[int], call_began: float) -> None:
        super().run(memory, parameters, variables, call_began)
        sample = _Sample()
        interpreter().opengemm_describe(self._recording, ctypes.byref(sample))
        self.clusters, self.instructions = sample.clusters, sample.instructions
        self.shares_by_atomics = bool(sample.shares_by_atomics)
        self.traffic = [
            Traffic(one.size, one.poison is not None, *sample.traffic[at]) for at, one in enumerate(memory.buffers)
        ]

    @property
    def may_share_reads(self) -> bool:
        clusters = math.prod(self.launch.grid) // math.prod(self.launch.cluster)
        reads_again = any(each.read * clusters / self.clusters > _READ_AGAIN * each.size for each in self.traffic)
        return reads_again and clusters > 1 and not self.waits_for_other_sms

    def compare_reads(self, neighbour: "Recording") -> None:
        shares = (c_double * len(self.traffic))()
        interpreter().opengemm_compare_reads(self._recording, neighbour._recording, shares)
        self.traffic = [each._replace(common=share) for each, share in zip(self.traffic, shares, strict=True)]

    def replay(self, rates: Sequence[float], costs: Sequence[BufferCost], **conditions: float) -> Timing:
        """`rates` are as timing/rates.h lists them, and there is a cost for each of `traffic`."""
        buffers = (c_double * 3 * len(costs))(*((c_double * 3)(*cost) for cost in costs))
        given, timing = _Conditions(**conditions, buffers=buffers), _Timing()
        numbers = (c_double * len(rates))(*rates)
        if problem := interpreter().opengemm_replay(self._recording, numbers, *map(ctypes.byref, (given, timing))):
            raise SimulationError("unsupported", problem.decode())
        warps = -(-int(np.prod(self.launch.block)) // 32)
        stalls = np.ctypeslib.as_array(timing.stalls, (warps, len(self.program.statements), 2)).copy()
        return Timing(
            timing.cycles,
            timing.products,
            {unit: getattr(timing, unit) for unit in UNITS},
            stalls[..., 0],
            stalls[..., 1],
            np.array(timing.lifetimes[:warps]),
            [(one.track, one.op, one.start, one.end) for one in timing.intervals[: timing.interval_count]],
        )


def _clear_workspace(buffer: Memory) -> None:
    """It holds zeros in place of poison, since the CTAs that would have written most of it do not run."""
    if buffer.poison is not None:
        buffer.data.fill(0)
        buffer.poison.fill(0)


class TracingRuntime(Runtime):
    def __init__(self, build: Build, arch: str, usable_sms: tuple[int, ...], time_limit: float | None) -> None:
        settings = Settings(completion="early", sms=usable_sms[0], strict=False, time_limit=time_limit)
        super().__init__(build, arch, dataclasses.replace(settings, work_limit=2**62))
        self._device = dataclasses.replace(self._device, usable_sms=usable_sms)
        self.recordings: list[Recording] = []

    @contextlib.contextmanager
    def calling(self, buffers: list[Memory]) -> Iterator[None]:
        for buffer in buffers:
            _clear_workspace(buffer)
        with super().calling(buffers):
            yield

    def allocate(self, size: int) -> int:
        address = super().allocate(size)
        if address > 0:
            _clear_workspace(self._allocations[address])
        return address

    def _run(self, program: Program, launch: Launch, parameters: Memory, variables: Sequence[int]) -> None:
        """SMs may get unlike work, so it tries several. If all CTAs start at once, the busiest SM decides the time.
        Otherwise the hardware evens their work out, and the most usual one does."""

        def record(among_sms: float, is_neighbour: bool = False) -> Recording:
            place = Place(among_sms, is_neighbour)
            recording = Recording(program, launch, self._settings, self._origins, self._device.l2_bytes, place)
            recording.run(self._memory, parameters, variables, self._began)
            return recording

        clusters = math.prod(launch.grid) // math.prod(launch.cluster)
        starts_at_once = clusters <= launch.sites * launch.clusters_per_site
        try:
            tried = [record(_PLACES[0])]
            for place in _PLACES[1:clusters]:
                counts = [each.instructions for each in tried]
                are_alike = len(tried) > (2 if starts_at_once else 1) and max(counts) < _ALIKE * min(counts)
                if not are_alike and sum(counts) < _ENOUGH_INSTRUCTIONS:
                    tried.append(record(place))
        except UnsupportedError:  # perhaps they wait for earlier CTAs, as in a scan
            tried = [record(_FIRST_CTAS)]
        counts = [each.instructions / (1 if starts_at_once else each.clusters) for each in tried]
        wanted = max(counts) if starts_at_once else statistics.mean(counts)
        chosen = min(zip(counts, tried, strict=True), key=lambda pair: abs(pair[0] - wanted))[1]
        if chosen.may_share_reads:
            chosen.compare_reads(record(chosen.place.among_sms, is_neighbour=True))
        self.recordings.append(chosen)

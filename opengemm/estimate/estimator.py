"""An estimate of one call, launch by launch."""

import re
from typing import NamedTuple

from opengemm.estimate.launch_time import LaunchTime, time_launch
from opengemm.estimate.recording import Entry, record
from opengemm.estimate.tables import table_for
from opengemm.estimate.timeline import MOST_INTERVALS, Event, events_of
from opengemm.estimate.waits import Bound, Listing, Role, bound_of, roles_of
from opengemm.sim.host.build import build
from opengemm.sim.host.interpreter import interpreter
from opengemm.sim.host.tracing import UNITS


class LaunchEstimate(NamedTuple):
    name: str
    estimate_us: float
    clock_ghz: float
    busy: dict[str, float]  # the share of the time, for each unit
    bound: Bound
    roles: list[Role]


class Estimate(NamedTuple):
    launches: list[LaunchEstimate]
    warnings: list[str]
    events: list[Event]

    @property
    def microseconds(self) -> float:
        return round(sum(launch.estimate_us for launch in self.launches), 3)

    @property
    def longest(self) -> LaunchEstimate:
        return max(self.launches, key=lambda launch: launch.estimate_us)


class Estimator:
    """Making one compiles. It can live in a worker, since only `estimate` runs the entry."""

    def __init__(self, entry: Entry) -> None:
        self._entry, self._table = entry, table_for(entry.source.arch)
        self._build = build(entry.source)
        interpreter()

    def estimate(self, seconds: float | None = None, with_events: bool = False) -> Estimate:
        listing, found = Listing(self._entry.source), Estimate([], _losses_in_ptxas(self._build.log), [])
        for number, recording in enumerate(record(self._entry, self._build, self._table.usable_sms, seconds), 1):
            launch = time_launch(recording, self._table, MOST_INTERVALS * with_events)
            roles = roles_of(launch, listing)
            if with_events:
                found.events.extend(events_of(launch, roles, listing, number, found.microseconds))
            if recording.shares_by_atomics:
                found.warnings.append(
                    f"{recording.name} reads atomics in global memory, and only a few of its CTAs were run. If that "
                    "is how they share out work, those took all of it, and the estimate is far too long"
                )
            if recording.waits_for_other_sms:
                found.warnings.append(
                    f"the CTAs of {recording.name} wait for each other, which the estimate leaves out"
                )
            found.launches.append(_summary(launch, roles))
        return found


def _summary(launch: LaunchTime, roles: list[Role]) -> LaunchEstimate:
    busy = {unit: round(launch.load(unit), 3) for unit in UNITS}
    figures = round(launch.microseconds, 3), round(launch.ghz, 3)
    return LaunchEstimate(launch.recording.name, *figures, busy, bound_of(launch, roles), roles)


def _losses_in_ptxas(log: str) -> list[str]:
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    losses = [f"ptxas spills {spilled} bytes of registers"] * bool(spilled)
    losses += ["ptxas makes each wgmma wait for the last"] * bool(re.search(r"wgmma.*serialized", log))
    return [f"{loss}, which the estimate leaves out: the kernel is slower than this" for loss in losses]

"""What the warps of a launch wait for, and what bounds it."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opengemm.codegen.source import Source
from opengemm.estimate.launch_time import LaunchTime
from opengemm.sim.errors import describe_place
from opengemm.sim.host.tracing import UNITS
from opengemm.sim.ptx.parser import Statement

_SATURATED = 0.7  # a unit that is this busy bounds the kernel
_ALIKE = 0.7  # the share of their instructions that two warps of one role have in common
_LEAST_WAIT = 0.01

# Both are by how an opcode starts, and the first match wins.
_CAUSES = {
    "barrier": ("mbarrier", "bar", "fence", "membar", "nanosleep"),
    "tensor": ("wgmma", "mma", "tcgen05"),
    "launch": ("griddepcontrol",),
    "shared": ("ld.shared", "st.shared", "ldmatrix", "stmatrix", "st.async"),
    "memory": ("",),
}
_ACTIVITIES = {
    "multiplies": ("wgmma.mma_async", "mma", "tcgen05.mma"),
    "reads tensor memory": ("tcgen05.ld",),
    "stores": (
        "st.global",
        "cp.reduce",
        *(f"cp.async.bulk{form}.global" for form in ("", *(f".tensor.{n}d" for n in "12345"))),
    ),
    "": ("cp.async.bulk.prefetch", "cp.async.bulk.commit", "cp.async.bulk.wait"),
    "loads": ("ld.global", "cp.async.ca", "cp.async.cg", "cp.async.bulk"),
}


class Wait(NamedTuple):
    on: str  # a key of _CAUSES
    share: float  # of the warps' time
    place: str
    source: str


class Role(NamedTuple):
    warps: list[int]
    does: list[str]
    waiting: float  # the share of its time
    waits: list[Wait]


class Bound(NamedTuple):
    kind: str  # one of UNITS, or else the cause of a wait
    share: float
    place: str | None = None
    source: str | None = None


def _kind(statement: Statement, kinds: dict[str, tuple[str, ...]]) -> str:
    return next((kind for kind, starts in kinds.items() if statement.opcode.startswith(starts)), "")


class Listing:
    """Words for the instructions of a source."""

    def __init__(self, source: Source) -> None:
        self._name, self._lines = source.name, source.cu.split("\n")

    def text(self, statement: Statement) -> str:
        """The line that an instruction came from. Past inline PTX, and a helper for any barrier, it is the caller's."""
        lines = [
            self._lines[n - 1].strip() for file, n in statement.place if file == self._name and n <= len(self._lines)
        ]
        telling = (line for line in lines if '"' not in line and not line.startswith("barrier."))
        return next(telling, statement.opcode).partition("  //")[0]


def roles_of(launch: LaunchTime, listing: Listing) -> list[Role]:
    runs, teams = launch.timing.runs, list[list[int]]()
    mixes = runs / np.maximum(runs.sum(1, keepdims=True), 1)
    for warp, mix in enumerate(mixes):
        team = next((team for team in teams if np.minimum(mixes[team[0]], mix).sum() >= _ALIKE), None)
        if team is None:
            teams.append(team := [])
        team.append(warp)
    return [_role(launch, team, listing) for team in teams]


def _role(launch: LaunchTime, warps: list[int], listing: Listing) -> Role:
    timing, statements = launch.timing, launch.recording.program.statements
    stalls = timing.stalls[warps].sum(0) / max(1, timing.lifetimes[warps].sum())
    shares: dict[tuple[str, str, str], float] = collections.defaultdict(float)
    for op in np.flatnonzero(stalls):
        statement = statements[op]
        shares[_kind(statement, _CAUSES), describe_place(statement.place), listing.text(statement)] += float(stalls[op])
    waits = [Wait(on, round(share, 3), *where) for (on, *where), share in shares.items() if share >= _LEAST_WAIT]
    done = {_kind(statements[op], _ACTIVITIES) for op in np.flatnonzero(timing.runs[warps].sum(0))}
    return Role(warps, sorted(done - {""}), round(float(stalls.sum()), 3), sorted(waits, key=lambda wait: -wait.share))


def bound_of(launch: LaunchTime, roles: Sequence[Role]) -> Bound:
    """The busiest unit. If none is near its limit, the longest wait of the warps that do the main work."""
    busiest = max(UNITS, key=launch.load)
    main = max(roles, key=lambda role: ("multiplies" in role.does, launch.timing.runs[role.warps].sum()))
    if launch.load(busiest) >= _SATURATED:
        return Bound(busiest, round(launch.load(busiest), 3))
    if (starting := launch.start / launch.cycles) >= 0.5:
        return Bound("launch", round(starting, 3))
    if main.waiting < 0.5 or not main.waits:
        return Bound("issue", round(1 - main.waiting, 3))
    return Bound(*main.waits[0])

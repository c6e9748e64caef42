"""Happens-before: vector clocks, and the history of a memory that each new access is checked against.

An *agent* is anything whose progress can be observed: a warp, an mbarrier (its phases), or a queue of asynchronous
work. Each access is stamped with an agent and an epoch, and is ordered before whoever has learnt of that epoch.
An asynchronous access carries the stamp of its completion, so it owns its memory until that has been *observed*,
however early it really ended. No verdict depends on the schedule having been unlucky.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from opengemm.sim.errors import SimulationError, describe_place
from opengemm.sim.ptx.program import Op
from opengemm.sim.values import Array

if TYPE_CHECKING:
    from opengemm.sim.machine.warp import Warp

# A clock has a column for each agent, and these rows. It is never changed in place.
Clock = Array
DONE = 0  # the latest epoch known to be over
VISIBLE = 1  # ... whose writes have also been released to this thread
FENCED = 2  # ... and have passed a proxy fence, so that TMA and the tensor cores see them
NOTHING_KNOWN: Clock = np.zeros((3, 64), np.int32)
UNFINISHED = 2**31 - 1  # the epoch of work that has not yet signalled its mbarrier
_PAGE = 1024


def _widen(clock: Clock, agents: int) -> Clock:
    wide = np.zeros((3, max(clock.shape[1], -(-agents // 64) * 64)), np.int32)
    wide[:, : clock.shape[1]] = clock
    return wide


def _combine(operation: Any, a: Clock, b: Clock) -> Clock:
    if a is b:
        return a
    if a.size != b.size:
        a, b = (_widen(a, b.shape[1]), b) if a.size < b.size else (a, _widen(b, a.shape[1]))
    return operation(a, b)


def join(a: Clock, b: Clock) -> Clock:
    """What either knows."""
    return _combine(np.maximum, a, b)


def common(a: Clock, b: Clock) -> Clock:
    """What both know."""
    return _combine(np.minimum, a, b)


def advance(clock: Clock, agent: int, epoch: int) -> Clock:
    later = clock.copy() if agent < clock.shape[1] else _widen(clock, agent + 1)
    if epoch > later.item(VISIBLE, agent):
        later[VISIBLE, agent] = epoch
        later[DONE, agent] = max(epoch, later.item(DONE, agent))
    return later


def knows(clock: Clock, agent: int, epoch: int, row: int = DONE) -> bool:
    return agent < clock.shape[1] and epoch <= clock.item(row, agent)


def with_row(clock: Clock, row: int, source: Clock, source_row: int) -> Clock:
    changed = _widen(clock, source.shape[1])
    changed[row] = 0
    changed[row, : source.shape[1]] = source[source_row]
    return changed


@dataclass(slots=True, eq=False)
class Access:
    what: str  # "a store", "a TMA load"
    warp: "Warp"
    op: Op
    agent: int
    epoch: int
    writes: bool
    stream: int | None = None  # accesses of one stream are in order without any wait
    asynchronous: bool = False
    async_proxy: bool = False
    atomic: bool = False  # atomic and volatile accesses do not race with each other
    further_check: "Callable[[Access], None] | None" = None  # for each earlier access that conflicts

    def describe(self) -> str:
        return f"{self.what} at {describe_place(self.op.place)} by {self.warp.name}"

    def precedes(self, clock: Clock, row: int = DONE) -> bool:
        return knows(clock, self.agent, self.epoch, row)


def _agents_to_check(pages: list[dict[Any, Access]], access: Access, clock: Clock) -> list[int]:
    agents = set()
    for earlier in pages[0].values() if len(pages) == 1 else {one for page in pages for one in page.values()}:
        if earlier.stream is None or earlier.stream != access.stream:
            row = DONE if earlier.async_proxy else FENCED if access.async_proxy else VISIBLE if earlier.writes else DONE
            if access.further_check or not knows(clock, earlier.agent, earlier.epoch, row):
                agents.add(earlier.agent)
    return sorted(agents)


def _distinct(indices: Array) -> list[int]:
    if indices.size > 64:
        return sorted({*indices[1:][indices[1:] != indices[:-1]].tolist(), indices.item(0)} - {0})
    return sorted(set(indices.tolist()) - {0})


class History:
    """For each unit of one memory, its last write and each agent's last read."""

    def __init__(self, name: str, size: int, unit: int, strict: bool) -> None:
        self._name = name
        self._unit = unit
        self._strict = strict
        self._accesses: list[Any] = [None]  # the tables hold indices into this
        self._writes = np.zeros(size // unit, np.int32)
        self._reads: dict[int, Array] = {}
        # Each agent's latest write and read in each page. They nearly always show that the tables need no search.
        self._page_writes: list[dict[Any, Access]] = [{} for _ in range(size // _PAGE)]
        self._page_reads: list[dict[Any, Access]] = [{} for _ in range(size // _PAGE)]

    def last_write(self, offset: int) -> Access | None:
        return self._accesses[self._writes.item(offset // self._unit)]

    def record(
        self, access: Access, clock: Clock, start: int, end: int, offsets: Array | None = None, size: int = 0
    ) -> None:
        """Checks and notes an access of all from `start` to `end`, or of `size` bytes at each of `offsets` within."""
        size = end - start if offsets is None else size
        if size < self._unit:
            self._refine(size)
        where = slice(start // self._unit, end // self._unit) if offsets is None else offsets // size
        cell = "V4" if offsets is None else f"V{4 * size // self._unit}"  # the entries of one offset, as one element
        pages = slice(start // _PAGE, (end - 1) // _PAGE + 1)
        suspects = [self._writes] if _agents_to_check(self._page_writes[pages], access, clock) else []
        if access.writes:
            suspects += [self._reads[one] for one in _agents_to_check(self._page_reads[pages], access, clock)]
        for table in suspects:
            for index in _distinct(table.view(cell)[where].view(np.int32)):
                self._check(self._accesses[index], access, clock)

        if not access.writes and access.agent not in self._reads:
            self._reads[access.agent] = np.zeros(self._writes.size, np.int32)
        table = self._writes if access.writes else self._reads[access.agent]
        if offsets is None:
            table[where] = len(self._accesses)
        else:
            table.view(cell)[where] = len(self._accesses).to_bytes(4, "little") * (size // self._unit)
        self._accesses.append(access)
        key = (access.agent, start) if access.epoch == UNFINISHED else access.agent  # those may end in any order
        for page in (self._page_writes if access.writes else self._page_reads)[pages]:
            page[key] = access

    def _refine(self, unit: int) -> None:
        """Units start large, for speed, and shrink when a smaller access needs it."""
        self._writes = self._writes.repeat(self._unit // unit)
        self._reads = {agent: table.repeat(self._unit // unit) for agent, table in self._reads.items()}
        self._unit = unit

    def _check(self, earlier: Access, access: Access, clock: Clock) -> None:
        if (earlier.stream is not None and earlier.stream == access.stream) or (earlier.atomic and access.atomic):
            return
        if not earlier.precedes(clock):
            reason = "this thread has not seen it complete" if earlier.asynchronous else "no barrier orders the two"
            raise SimulationError("race", self._explain(earlier, access, reason))
        if earlier.writes and not earlier.async_proxy:
            if not earlier.precedes(clock, VISIBLE):
                reason = "only a .relaxed arrival, with no fence before it, orders the two"
                raise SimulationError("missing-fence", self._explain(earlier, access, reason))
            if access.async_proxy and (self._strict or not access.writes) and not earlier.precedes(clock, FENCED):
                reason = "no proxy fence (fence.proxy.async) comes between the two"
                raise SimulationError("missing-fence", self._explain(earlier, access, reason))
        if access.further_check:
            access.further_check(earlier)
        elif self._strict and access.async_proxy and not earlier.asynchronous and not earlier.precedes(clock, FENCED):
            reason = "no proxy fence (fence.proxy.async) comes between the two, so the read may still be in flight"
            raise SimulationError("missing-fence", self._explain(earlier, access, reason))

    def _explain(self, earlier: Access, access: Access, reason: str) -> str:
        verbs = ("reads", "writes")
        return (
            f"{access.what} {verbs[access.writes]} {self._name} that {earlier.describe()} "
            f"{verbs[earlier.writes]}, and {reason}"
        )

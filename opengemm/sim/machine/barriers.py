"""The state of mbarriers, and of the barriers that count warps."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from opengemm.sim.errors import SimulationError, describe_place
from opengemm.sim.machine.ordering import NOTHING_KNOWN, Access, Clock, advance, join
from opengemm.sim.machine.warp import Wait, wake

if TYPE_CHECKING:
    from opengemm.sim.machine.cluster import Cta

_LARGEST_COUNT = 2**20 - 1


class Mbarrier:
    def __init__(self, cta: "Cta", offset: int, count: int, init: Access) -> None:
        if not 1 <= count <= _LARGEST_COUNT:
            raise SimulationError("barrier", f"an mbarrier's count must be 1 to {_LARGEST_COUNT}, not {count}")
        self.cta = cta
        self.offset = offset
        self.init = init
        self.agent = cta.cluster.new_agent()
        self.expected = self.pending = count
        self.bytes_pending = 0
        self.phase = 0
        self.phases_seen = 0
        self.completed: Clock = NOTHING_KNOWN  # what a successful wait learns
        self.waits: list[Wait] = []
        self._arrived: Clock = NOTHING_KNOWN

    @property
    def name(self) -> str:
        place = describe_place(self.init.op.place)
        return f"the mbarrier at {self.offset:#x} of CTA {self.cta.id}, initialised at {place}"

    def describe(self) -> str:
        return (
            f"{self.name}: phase {self.phase} lacks {self.pending} of {self.expected} arrivals "
            f"and {self.bytes_pending} bytes"
        )

    def arrive(self, count: int, clock: Clock) -> None:
        if count > self.pending:
            raise SimulationError("barrier", f"{count} arrival(s) too many for {self.describe()}")
        if self.phases_seen < self.phase and self.cta.cluster.grid.settings.strict:
            raise SimulationError(
                "barrier",
                f"an arrival starts phase {self.phase} of {self.name}, before any wait has seen phase "
                f"{self.phase - 1} complete. Its count may be too low, or a wait missing",
            )
        self.pending -= count
        self._note(clock)

    def expect(self, size: int) -> None:
        self.bytes_pending += size
        if abs(self.bytes_pending) > _LARGEST_COUNT:
            raise SimulationError("barrier", f"the byte count overflows in {self.describe()}")

    def deliver(self, size: int, clock: Clock, accesses: list[Access]) -> None:
        """Ends asynchronous `accesses`: whoever sees this phase complete is ordered after them."""
        self.cta.check_running("an asynchronous operation")
        for access in accesses:
            access.epoch = self.phase + 1
        self.expect(-size)
        self._note(clock)

    def _note(self, clock: Clock) -> None:
        self._arrived = join(self._arrived, clock)
        self.cta.cluster.grid.progress += 1
        if self.pending == 0 and self.bytes_pending == 0:
            self.phase += 1
            self.pending = self.expected
            self.completed = advance(self._arrived, self.agent, self.phase)
            wake(self.waits)


class Round:
    """One use of a named barrier or of the cluster barrier."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads  # None for all that have not exited
        self.warps: list[int] = []  # the agents that have arrived
        self.clock: Clock = NOTHING_KNOWN
        self.is_complete = False
        self.waits: list[Wait] = []
        self.on_completion: list[Callable[[], None]] = []
        self.true_votes = self.votes = 0
        self.aligned_wait: object = None  # the instruction, which all that wait must share

    def arrive(self, agent: int, clock: Clock) -> None:
        self.warps.append(agent)
        self.clock = join(self.clock, clock)

    def complete(self, clock: Clock = NOTHING_KNOWN) -> None:
        self.is_complete = True
        self.clock = join(self.clock, clock)
        for action in self.on_completion:
            action()
        wake(self.waits)

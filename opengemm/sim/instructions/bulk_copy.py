"""Asynchronous copies of plain bytes, the groups that stores are waited for in, and what tensor copies share with them.

A copy into shared memory moves its bytes when issued and signals later: the history makes sure that nobody looks
between the two. A copy to global memory, which has no history, really writes late.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opengemm.sim.errors import SimulationError
from opengemm.sim.instructions.atomics import REDUCTIONS, reduce_bytes
from opengemm.sim.instructions.table import instruction
from opengemm.sim.machine.addresses import check_alignment, global_buffer, shared_target
from opengemm.sim.machine.cluster import Cta
from opengemm.sim.machine.memory import Memory
from opengemm.sim.machine.ordering import NOTHING_KNOWN, UNFINISHED, Access, advance
from opengemm.sim.machine.warp import Group, Warp
from opengemm.sim.ptx.decoder import Decoder
from opengemm.sim.ptx.program import Run
from opengemm.sim.values import Array, Value, in_lane, indices_of

CHUNK = 16


class StoreQueue:
    """One thread's bulk stores, numbered from 1."""

    def __init__(self, warp: Warp) -> None:
        self.agent = warp.cluster.new_agent()
        self.issued = 0
        self.groups: list[int] = []  # the last store of each
        self.unwritten: dict[int, Callable[[], None]] = {}

    def write(self, number: int) -> None:
        if number in self.unwritten:
            self.unwritten.pop(number)()


@dataclass(frozen=True)
class Footprint:
    """The shared memory of one copy: `size` bytes from `start`, in the order of the 16-byte `chunks`."""

    start: int
    size: int
    chunks: Array
    is_dense: bool = True  # False when the swizzle throws chunks outside that range

    def record(self, cta: Cta, access: Access, clock: Array) -> None:
        start, end = self.start, self.start + self.size
        if not self.is_dense:
            start, end = int(self.chunks.min()), int(self.chunks.max()) + CHUNK
        cta.check_bounds(start, end, access.what)
        cta.history.record(access, clock, start, end, None if self.is_dense else self.chunks, CHUNK)
        access.warp.grid.work += 50 + self.size // 256


def each_thread(group: Group) -> list[int]:
    return indices_of(group.active).tolist()


def deliver_to_shared(
    warp: Warp,
    lane: int,
    what: str,
    destinations: list[tuple[Cta, Cta]],
    footprint: Footprint,
    signal: int,
    rows: Array,
    tags: Array | None,
    counted: int,
) -> None:
    """For each (CTA written, CTA signalled), stores the chunks and credits `counted` bytes to the mbarrier."""
    known, clock = warp.clock(1 << lane), warp.release(1 << lane)
    for cta, signalled in destinations:
        barrier = signalled.mbarrier(signal, warp, clock)
        access = Access(what, warp, warp.op, barrier.agent, UNFINISHED, True, asynchronous=True, async_proxy=True)
        cta.visit(access, known)
        footprint.record(cta, access, clock)
        cta.shared.write(footprint.chunks, rows, tags, warp.grid.origins)
        warp.grid.later(warp, functools.partial(barrier.deliver, counted, clock, [access]))


def _require_shared_write(warp: Warp, earlier: Access) -> None:
    if earlier in warp.unshared_writes:
        problem = f"one lane sends what the others wrote in {earlier.describe()}, with no __syncwarp between the two"
        raise SimulationError("race", problem)


def read_for_store(group: Group, lane: int, what: str, footprint: Footprint) -> tuple[Array, Array | None]:
    """Takes the bytes of a store to global memory. The buffer is busy until a wait_group covers the store."""
    warp = group.warp
    queue = warp.state(StoreQueue, 1 << lane)
    queue.issued += 1
    access = Access(what, warp, warp.op, queue.agent, queue.issued, False, asynchronous=True, async_proxy=True)
    if warp.unshared_writes and group.active == 1 << lane and warp.grid.settings.strict:
        access.further_check = functools.partial(_require_shared_write, warp)
    warp.cta.visit(access, warp.clock(1 << lane))
    footprint.record(warp.cta, access, warp.release(1 << lane))
    rows, tags = warp.cta.shared.read(footprint.chunks, CHUNK)
    return rows, name_poison(warp, warp.cta.shared, tags)


def name_poison(warp: Warp, memory: Memory, tags: Array | None) -> Array | None:
    if tags is None or not tags.any():
        return None
    return (tags != 0) * np.uint8(warp.grid.origins.after_read(tags, memory, warp.op.place))


def store_later(
    warp: Warp,
    lane: int,
    buffer: Memory,
    view: Callable[[Array], Array],
    data: Array,
    tags: Array | None,
    reduction: tuple[str, str] | None,
) -> None:
    """`view` picks the destination out of an array with one element for each byte of `buffer`."""
    buffer.admit(tags, data.size, warp.grid.origins)

    def write() -> None:
        target = view(buffer.data)
        target[...] = reduce_bytes(*reduction, target, data) if reduction else data
        if buffer.poison is not None:
            kept = view(buffer.poison) if reduction else 0
            view(buffer.poison)[...] = np.maximum(kept, 0 if tags is None else tags)

    queue = warp.state(StoreQueue, 1 << lane)
    queue.unwritten[queue.issued] = write
    warp.grid.later(warp, functools.partial(queue.write, queue.issued))


@instruction("cp.async.bulk.prefetch")
def bulk_prefetch(d: Decoder) -> Run:
    """It changes nothing that a kernel can see, so it may precede griddepcontrol.wait."""
    d.skip("L2", "global", "L2::cache_hint")
    source, size_slot, what = d.address(d.operands[0]), d.source(d.operands[1]), "a bulk prefetch"

    def run(group: Group, slots: list[Value]) -> None:
        for lane in each_thread(group):
            origin, size = in_lane(source(slots), lane), in_lane(slots[size_slot], lane)
            check_alignment(origin, CHUNK, f"the source of {what}")
            check_alignment(size, CHUNK, f"the size of {what}")
            if size:
                group.warp.grid.memory.find(origin, size, what)

    return run


@instruction("cp.async.bulk", "cp.reduce.async.bulk")
def bulk_copy(d: Decoder) -> Run:
    d.skip("L2::cache_hint", "noftz")
    to, of = d.need("shared::cluster", "shared::cta", "global"), d.need("shared::cta", "global")
    d.need("bulk_group" if to == "global" else "mbarrier::complete_tx::bytes")
    reduction = (d.need(*REDUCTIONS), d.need_type()) if "reduce" in d.name and to == "global" else None
    target, source, size_slot = d.address(d.operands[0]), d.address(d.operands[1]), d.source(d.operands[2])
    signal = target if to == "global" else d.address(d.operands[3])
    mask = d.source(d.operands[4], "b16") if d.take("multicast::cluster") else None
    what = "a bulk copy"

    def run(group: Group, slots: list[Value]) -> None:
        warp = group.warp
        for lane in each_thread(group):
            where, origin, size = (in_lane(x, lane) for x in (target(slots), source(slots), slots[size_slot]))
            for number, name in ((where, "destination"), (origin, "source"), (size, "size")):
                check_alignment(number, CHUNK, f"the {name} of {what}")
            if size == 0:
                continue
            if to == "global":
                rows, tags = read_for_store(group, lane, what, _plain(shared_target(warp, origin, of, what)[1], size))
                buffer = global_buffer(warp, 1 << lane, where, size, what)
                store_later(warp, lane, buffer, _span(where - buffer.address, size), rows, tags, reduction)
                continue
            cta, start = shared_target(warp, where, to, what)
            signalled, offset = shared_target(warp, in_lane(signal(slots), lane), to, "an mbarrier")
            if mask is None and signalled is not cta:
                raise SimulationError("barrier", f"{what} writes to CTA {cta.id}, and signals CTA {signalled.id}")
            if of == "global":
                memory = global_buffer(warp, 1 << lane, origin, size, what)
                chunks = _plain(origin - memory.address, size).chunks
            else:
                memory, read = warp.cta.shared, _plain(shared_target(warp, origin, of, what)[1], size)
                chunks = read.chunks
                _hold_source(warp, lane, what, read, cta, offset)
            rows, tags = memory.read(chunks, CHUNK)
            ctas = [cta] if mask is None else warp.cluster.ctas_in(in_lane(slots[mask], lane))
            tags = name_poison(warp, memory, tags)
            deliver_to_shared(warp, lane, what, [(c, c) for c in ctas], _plain(start, size), offset, rows, tags, size)

    return run


def _plain(start: int, size: int) -> Footprint:
    return Footprint(start, size, np.arange(start, start + min(size, 1 << 20), CHUNK))


def _span(start: int, size: int) -> Callable[[Array], Array]:
    return lambda array: array[start : start + size].reshape(-1, CHUNK)


def _hold_source(warp: Warp, lane: int, what: str, footprint: Footprint, destination: Cta, signal: int) -> None:
    """The source of a copy between CTAs is busy until the destination's mbarrier has been seen to complete."""
    known, clock = warp.clock(1 << lane), warp.release(1 << lane)
    barrier = destination.mbarrier(signal, warp, clock)
    access = Access(what, warp, warp.op, barrier.agent, barrier.phase + 1, False, asynchronous=True, async_proxy=True)
    warp.cta.visit(access, known)
    footprint.record(warp.cta, access, clock)


@instruction("cp.async.bulk.commit_group")
def commit_stores(d: Decoder) -> Run:
    def run(group: Group, slots: list[Value]) -> None:
        for _, queue in group.warp.lane_states(StoreQueue, group.active):
            queue.groups.append(queue.issued)

    return run


@instruction("cp.async.bulk.wait_group")
def wait_for_stores(d: Decoder) -> Run:
    only_reads, allowed = d.take("read"), d.integer(d.operands[0])

    def run(group: Group, slots: list[Value]) -> None:
        for lane, queue in group.warp.lane_states(StoreQueue, group.active):
            if len(queue.groups) > allowed:
                last = queue.groups[-1 - allowed]
                group.warp.acquire(lane, advance(NOTHING_KNOWN, queue.agent, last))
                for number in [] if only_reads else [one for one in queue.unwritten if one <= last]:
                    queue.write(number)

    return run

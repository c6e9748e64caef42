"""Barriers of a warp, a CTA and a cluster, and fences."""

import functools
import operator
from typing import Any

from opengemm.sim.errors import SimulationError
from opengemm.sim.instructions.load_store import SCOPES
from opengemm.sim.instructions.table import instruction
from opengemm.sim.instructions.warp_exchange import members_of
from opengemm.sim.machine.barriers import Round
from opengemm.sim.machine.ordering import FENCED, VISIBLE, with_row
from opengemm.sim.machine.warp import Group, Warp
from opengemm.sim.ptx.decoder import Decoder
from opengemm.sim.ptx.program import Run
from opengemm.sim.values import ALL_LANES, Value


@instruction("bar.warp.sync")
def synchronise_warp(d: Decoder) -> Run:
    mask = d.source(d.operands[0])
    d.op.splits = True

    def run(group: Group, slots: list[Value]) -> bool:
        members = functools.reduce(operator.or_, members_of(group, slots[mask]))
        return group.meet(members, ("warp", members)) != [group]

    return run


@instruction("bar", "barrier")
def named_barrier(d: Decoder) -> Run:
    is_aligned = bool(d.take("aligned")) or d.name == "bar"
    d.skip("cta", "u32", "pred")
    mode = d.need("sync", "arrive", "red")
    reduction = d.need("popc", "and", "or") if mode == "red" else None
    target = d.target(d.operands.pop(0) if reduction else "_")
    vote, flip = d.predicate(d.operands.pop() if reduction else "0")
    number_slot, threads_slot = (d.source(operand) for operand in (*d.operands, "0")[:2])
    d.op.splits = True

    def run(group: Group, slots: list[Value]) -> bool:
        warp, cta = group.warp, group.warp.cta
        number = group.uniform(slots[number_slot], "the barrier's number")
        threads = group.uniform(slots[threads_slot], "the thread count") or None
        if number > 15 or (threads or 0) % 32:
            raise SimulationError("barrier", f"barriers are 0 to 15 and count whole warps, not {number} and {threads}")
        groups = group.meet(ALL_LANES, ("cta", number))
        if groups is None:
            return True
        barrier = cta.named_barriers.setdefault(number, Round(threads))
        if (barrier.threads or 32 * len(cta.warps)) != (threads or 32 * len(cta.warps)):
            counts = f"{threads or 'all'} threads here, and {barrier.threads or 'all'} in a warp that came earlier"
            raise SimulationError("barrier", f"barrier {number} counts {counts}")
        if is_aligned and mode != "arrive":
            barrier.aligned_wait = barrier.aligned_wait or run
            if barrier.aligned_wait is not run:
                raise SimulationError(
                    "barrier", f"warps wait at two instructions for barrier {number}, which is aligned"
                )
        barrier.arrive(warp.agent, warp.release(ALL_LANES))
        barrier.votes += warp.alive.bit_count()
        barrier.true_votes += sum(((one.slots[vote] ^ flip) & one.lanes).bit_count() for one in groups)

        def reason() -> str:
            return f"barrier {number}: {32 * len(barrier.warps)} of {threads or 32 * cta.warps_alive} threads have come"

        def leave() -> None:
            warp.acquire(ALL_LANES, barrier.clock)
            answers = {"and": barrier.true_votes == barrier.votes, "or": barrier.true_votes > 0}
            for one in groups:
                one.slots[target] = ALL_LANES * answers[reduction] if reduction in answers else barrier.true_votes

        if mode != "arrive":
            barrier.waits += [one.block(reason) for one in groups]
            barrier.on_completion.append(leave)
        cta.check_named_barrier(number)
        return True

    return run


class _ClusterArrival:
    def __init__(self, warp: Warp) -> None:
        self.round: Any = None  # the one that it has arrived at, and not yet waited for


@instruction("barrier.cluster.arrive")
def arrive_at_cluster_barrier(d: Decoder) -> Run:
    relaxed = d.take("relaxed", "release") == "relaxed"
    d.skip("aligned")
    d.op.splits = True

    def run(group: Group, slots: list[Value]) -> bool:
        warp = group.warp
        if group.meet(ALL_LANES, "cluster arrival") is not None:
            arrival = warp.state(_ClusterArrival)
            if arrival.round:
                raise SimulationError("barrier", "a warp arrives at the cluster barrier twice, with no wait between")
            arrival.round = warp.cluster.barrier
            arrival.round.arrive(warp.agent, warp.release(ALL_LANES, relaxed))
            warp.cluster.check_barrier()
        return True

    return run


@instruction("barrier.cluster.wait")
def wait_at_cluster_barrier(d: Decoder) -> Run:
    d.skip("aligned", "acquire")
    d.op.splits = True

    def run(group: Group, slots: list[Value]) -> bool:
        warp = group.warp
        arrival = warp.state(_ClusterArrival)

        def reason() -> str:
            missing = warp.cluster.missing_at_barrier()
            return f"the cluster barrier, which lacks {len(missing)} warp(s), such as {missing[0].name}"

        if not (arrival.round and arrival.round.is_complete):
            (arrival.round or warp.cluster.barrier).waits.append(group.block(reason, retry=True))
        elif group.meet(ALL_LANES, "cluster wait") is not None:
            warp.acquire(ALL_LANES, arrival.round.clock)
            arrival.round = None
        return True

    return run


@instruction("fence", "membar")
def fence(d: Decoder) -> Run:
    d.skip("gl", "sc", "acq_rel", "release", "mbarrier_init", "sync_restrict::shared::cta", *SCOPES)
    if d.take("acquire"):
        return d.nothing()  # every wait here acquires

    def run(group: Group, slots: list[Value]) -> None:
        group.warp.at_last_fence = group.warp.release(group.active)

    return run


@instruction("fence.proxy")
def proxy_fence(d: Decoder) -> Run:
    if d.need("async", "async::generic", "alias", "tensormap::generic")[:5] != "async" or d.take("global"):
        return d.nothing()  # only shared memory has a history to order
    d.skip("shared::cta", "shared::cluster", "acquire", "release", "cluster")
    d.skip("sync_restrict::shared::cta", "sync_restrict::shared::cluster")

    def run(group: Group, slots: list[Value]) -> None:
        known = group.warp.release(group.active)
        group.warp.acquire(group.active, with_row(known, FENCED, known, VISIBLE))

    return run

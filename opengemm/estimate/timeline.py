"""The first SM's sample as trace events, which ui.perfetto.dev opens."""

from collections.abc import Iterator, Sequence
from typing import Any

from opengemm.estimate.launch_time import LaunchTime
from opengemm.estimate.waits import Listing, Role
from opengemm.sim.errors import describe_place
from opengemm.sim.host.tracing import COPY_TRACK, TENSOR_TRACK

MOST_INTERVALS = 100_000  # of each launch; a longer one is cut off

Event = dict[str, Any]


def events_of(
    launch: LaunchTime, roles: Sequence[Role], listing: Listing, process: int, start_us: float
) -> Iterator[Event]:
    """A launch is a process. Its threads are the tensor cores and each warp, whose slices are its waits."""
    statements, per_us = launch.recording.program.statements, launch.ghz * 1000
    role_of = {warp: role for role in roles for warp in role.warps}
    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": f"{launch.recording.name} (estimated)"}}
    for track in sorted({track for track, *_ in launch.timing.intervals} - {COPY_TRACK}):
        seat, warp = divmod(track, len(role_of))
        name = (
            "tensor cores"
            if track == TENSOR_TRACK
            else f"CTA {seat}, warp {warp}: {', '.join(role_of[warp].does) or 'idle'}"
        )
        yield {"ph": "M", "pid": process, "tid": _thread(track), "name": "thread_name", "args": {"name": name}}
    for number, (track, op, start, end) in enumerate(launch.timing.intervals):
        about = {"pid": process, "tid": _thread(track), "name": listing.text(statements[op])}
        first = {**about, "ts": start_us + start / per_us, "args": {"place": describe_place(statements[op].place)}}
        if track == COPY_TRACK:  # they overlap
            yield {**first, "ph": "b", "cat": "copy", "id": number, "name": "TMA"}
            yield {**about, "ph": "e", "cat": "copy", "id": number, "name": "TMA", "ts": start_us + end / per_us}
        else:
            yield {**first, "ph": "X", "dur": (end - start) / per_us}


def _thread(track: int) -> int:
    return track - COPY_TRACK + 1

"""Measures a kernel against its operator's peer, on the same tensors, after checking both."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from opengemm.runtime.plan import Plan
from opengemm.spec.op import Op, Tensors
from opengemm.spec.problem import Call
from opengemm.verify.faults import Fault, Tile
from opengemm.verify.timing import Stopwatch, capture, interleave, is_disturbed
from opengemm.verify.trial import Trial, in_words


@dataclass(frozen=True)
class Measurement:
    status: str  # ok, no_baseline, incorrect or error
    kernel_us: float | None = None
    peer_us: float | None = None
    speedup: float | None = None  # the median, over the rounds, of the peer's time over ours
    note: str = ""
    faults: Sequence[Fault] = ()


class Rival(NamedTuple):
    """The other side of a benchmark. Its call may differ from ours, as when narrow weights race against bf16."""

    op: Op[Any]
    call: Call[Any]
    launch: Callable[[Tensors], object] | None


def measure(
    op: Op[Any],
    call: Call[Any],
    plan: Plan,
    device: torch.device,
    quick: bool = False,
    rival: Rival | None = None,
    seed: int = 0,
    tile: Tile | None = None,
) -> Measurement:
    trial = Trial(op, call, device, seed)
    ours = functools.partial(plan.run, call)
    if faults := trial.faults_of(ours, tile):
        return Measurement("incorrect", note=in_words(faults), faults=faults)

    their_op, their_call, peer = rival or Rival(op, call, op.peer(call))
    their_trial = trial if their_call == call else Trial(their_op, their_call, device)
    note = "the peer has no such operation"
    if peer is not None:
        try:
            fault = their_trial.fault_of(peer)
            note = f"the peer is outside our tolerance: {fault}" if fault else ""
        except RuntimeError as error:
            peer, note = None, f"torch refuses it: {str(error).splitlines()[0]}"

    most_copies = 256 if quick else 4096
    stopwatch = Stopwatch(op, call, trial.tensors, most_copies)
    theirs = stopwatch if their_trial is trial else Stopwatch(their_op, their_call, their_trial.tensors, most_copies)
    replays = [stopwatch.record(ours), *([] if peer is None else [theirs.record(peer)])]
    times = interleave(device, replays, rounds=6 if quick else 20, window_us=2000 if quick else 4000)
    if is_disturbed(device):
        note = "; ".join(filter(None, ["another job used the GPU, so these times are too long", note]))
    kernel_us = statistics.median(times[0])
    if peer is None:
        return Measurement("no_baseline", kernel_us, note=note)
    speedup = statistics.median(other / mine for mine, other in zip(*times, strict=True))
    return Measurement("ok", kernel_us, statistics.median(times[1]), speedup, note)


def faults_in_graph(
    op: Op[Any], call: Call[Any], plan: Plan, device: torch.device, seed: int, tile: Tile | None = None
) -> list[Fault]:
    """Only what a graph replays is timed. This catches work on another stream, and answers kept from earlier calls."""
    trial = Trial(op, call, device, seed)
    graph = capture(device, functools.partial(plan.run, call), [trial.tensors])
    torch.cuda.synchronize(device)
    trial.reset()
    return trial.faults_of(lambda _: graph.replay(), tile)

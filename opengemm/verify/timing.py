"""Times launches as CUDA-graph replays, over inputs that do not stay in L2, in interleaved windows."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opengemm.environment import switch
from opengemm.spec.op import Op, Tensors
from opengemm.spec.problem import Call

# Twice the L2 defeats LRU; twice that again leaves little to a kernel that steers eviction.
_L2_MULTIPLE = 4
_GRAPH_US = 500  # long enough to hide the gap between two replays
# The driver gives each busy process about 2 ms at a time. The probe's steps are far shorter, and together far longer.
_PROBE_STEPS, _CYCLES_A_STEP = 64, 200_000
_MOST_TIME_LOST = 0.2


@dataclass(frozen=True)
class Replay:
    graph: torch.cuda.CUDAGraph
    calls: int


class Stopwatch:
    """Holds the copies of one call's tensors that its replays rotate through."""

    def __init__(self, op: Op[Any], call: Call[Any], tensors: Tensors, most_copies: int) -> None:
        self._device = next(iter(tensors.values())).device
        layouts = op.layouts(call)
        to_exceed = _L2_MULTIPLE * torch.cuda.get_device_properties(self._device).L2_cache_size
        output_bytes = sum(layout.span for name, layout in layouts.items() if name in op.outputs)
        input_bytes = sum(layout.span for layout in layouts.values()) - output_bytes
        sets = min(most_copies, to_exceed // max(input_bytes, 1) + 2)
        copies = {
            name: _copies(
                tensor, layouts[name].span, min(sets, to_exceed // output_bytes + 1 if name in op.outputs else sets)
            )
            for name, tensor in tensors.items()
        }
        self._sets = [{name: each[index % len(each)] for name, each in copies.items()} for index in range(sets)]
        rough_us = max(2.0, op.flops(call) / 1e9, (input_bytes + output_bytes) / 4e6)
        self._laps = math.ceil(_GRAPH_US / (rough_us * sets))

    def record(self, launch: Callable[[Tensors], object]) -> Replay:
        graph = capture(self._device, launch, self._sets * self._laps)
        return Replay(graph, len(self._sets) * self._laps)


def interleave(device: torch.device, replays: Sequence[Replay], rounds: int, window_us: float) -> list[list[float]]:
    """Microseconds per call, for each replay and round. Taking turns gives all the same clocks and heat."""
    with torch.cuda.device(device):
        for replay in replays:
            replay.graph.replay()  # the first replay uploads the graph
        probes = [_window(replay, 1) for replay in replays]
        repeats = [math.ceil(window_us / _elapsed_us(*probe)) for probe in probes]
        windows: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in replays]
        order = list(range(len(replays)))
        for _ in range(rounds):
            for index in order:
                windows[index].append(_window(replays[index], repeats[index]))
            order.reverse()
        return [
            [_elapsed_us(*window) / (repeats[index] * replay.calls) for window in windows[index]]
            for index, replay in enumerate(replays)
        ]


def is_disturbed(device: torch.device) -> bool:
    """Whether another process is taking turns on the GPU: of many equal, short waits, some then take far longer."""
    if switch("OPENGEMM_SHARED_GPU", default=False):
        return False
    with torch.cuda.device(device):
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_PROBE_STEPS + 1)]
        marks[0].record()
        steps = []
        for start, end in itertools.pairwise(marks):
            torch.cuda._sleep(_CYCLES_A_STEP)
            end.record()
            if not start.query():  # else the GPU may have waited for this thread, which is no other process's doing
                steps.append((start, end))
        return has_gaps([_elapsed_us(*step) for step in steps])


def has_gaps(steps_us: Sequence[float]) -> bool:
    """A changing clock stretches neighbouring steps alike, and by less than twice. So it makes no gap."""
    if len(steps_us) < _PROBE_STEPS // 2:
        return False
    usual = statistics.median(steps_us)
    return sum(step - usual for step in steps_us if step > 2 * usual) > _MOST_TIME_LOST * sum(steps_us)


def capture(device: torch.device, launch: Callable[[Tensors], object], sets: Sequence[Tensors]) -> torch.cuda.CUDAGraph:
    """A graph of one launch on each set of tensors."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        launch(sets[0])  # whatever it sets up lazily, it does outside the capture
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for tensors in sets:
                launch(tensors)
        finally:
            graph.capture_end()
    stream.synchronize()
    return graph


_streams: dict[torch.device, torch.cuda.Stream] = {}


def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    # One per device, since torch keeps a cuBLAS workspace for every stream that it has seen.
    if device not in _streams:
        _streams[device] = torch.cuda.Stream(device)
    return _streams[device]


def _copies(tensor: torch.Tensor, span: int, count: int) -> list[torch.Tensor]:
    if span == 0:
        return [tensor]
    start = tensor.storage_offset() * tensor.itemsize
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    block = whole.new_empty(count, -(-span // 512) * 512)
    block[:, :span] = whole[start : start + span]
    return [row.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()) for row in block]


def _window(replay: Replay, repeats: int) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        replay.graph.replay()
    end.record()
    return start, end


def _elapsed_us(start: torch.cuda.Event, end: torch.cuda.Event) -> float:
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000

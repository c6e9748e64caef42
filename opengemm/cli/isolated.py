"""Runs an emitted file in a process of its own: after an edit, it may hang, crash or print."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from opengemm.build.compiler import BuildError
from opengemm.cli.rivals import RIVALS
from opengemm.dispatch.emitted import EmittedKernel
from opengemm.runtime.plan import LaunchError
from opengemm.runtime.simulation import simulator
from opengemm.sim import SimulationError
from opengemm.spec.problem import Call
from opengemm.verify.bench import Measurement, faults_in_graph, measure
from opengemm.verify.faults import Fault, Tile
from opengemm.verify.trial import Inputs, Reference, Trial, in_words
from opengemm.verify.worker import Worker, WorkerCrashed, WorkerHung, WorkerRaised

_FAULT_KINDS: dict[type[Exception], str] = {
    BuildError: "build",
    LaunchError: "launch",
    torch.AcceleratorError: "launch",
    SimulationError: "simulator",
    WorkerHung: "timeout",
    WorkerCrashed: "crash",
}
KERNEL_ERRORS = tuple(_FAULT_KINDS)  # for which the kernel is to blame


def as_fault(error: Exception) -> Fault:
    message = str(error)
    if isinstance(error, WorkerHung):
        message += " and was stopped; if it is only slow, raise --timeout"
    if isinstance(error, SimulationError):
        message = message.replace("raise loop_limit", "raise --timeout above 600")
    if isinstance(error, WorkerCrashed):
        message += f" ({error.cause})"
    return Fault(next(kind for error_type, kind in _FAULT_KINDS.items() if isinstance(error, error_type)), message)


def tile_of(call: Call[Any], knobs: Mapping[str, Any]) -> Tile | None:
    rows, columns = knobs.get("block_m"), knobs.get("block_n")
    if type(rows) is not int or type(columns) is not int or not (0 < rows <= 1024 and 1 < columns <= 1024):
        return None
    if getattr(call.problem, "grouped", False):  # its tiles start anew with each group
        return None
    return rows, columns // 2 if getattr(call.problem, "is_gated", False) else columns


class TransparentWorker(Worker):
    """What its object raises is raised here."""

    def _exchange(self, request: object, arguments: tuple[Any, ...], seconds: float | None) -> Any:
        try:
            return super()._exchange(request, arguments, seconds)
        except WorkerRaised as raised:
            raise raised.error from None


@contextlib.contextmanager
def isolated(device: torch.device, make: Callable[..., object], *arguments: Any) -> Iterator[Worker]:
    with contextlib.closing(TransparentWorker(device)) as worker:
        worker.hold(make, *arguments)
        yield worker


class LoadedFile:
    """Lives in the worker."""

    def __init__(
        self,
        kernel: EmittedKernel,
        call: Call[Any],
        device: torch.device,
        tile: Tile | None,
        settings: Mapping[str, Any] | None = None,
        zeroes_gaps: bool = False,
    ) -> None:
        self._op, self._call, self._device, self._tile = kernel.manifest.op, call, device, tile
        with simulator(call.problem.arch, **settings or {}) if device.type == "cpu" else contextlib.nullcontext():
            plan = kernel.plan(call, device)
        self._plan = plan.zeroing() if zeroes_gaps else plan

    # A check has three steps, since only the second runs the file, and only that has a time limit.

    def prepare(self, seed: int, reference: Reference | None, inputs: Inputs | None) -> None:
        self._trial = Trial(self._op, self._call, self._device, seed, reference, inputs)

    def launch(self) -> None:
        self._plan.run(self._call, self._trial.tensors)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def faults(self) -> list[Fault]:
        return self._trial.faults(self._tile)

    def measure(self, seed: int, quick: bool, against: str) -> Measurement:
        op, call, device = self._op, self._call, self._device
        measurement = measure(op, call, self._plan, device, quick, RIVALS[against](op, call, device), seed, self._tile)
        if measurement.faults or not (faults := faults_in_graph(op, call, self._plan, device, seed + 1, self._tile)):
            return measurement
        cause = "replayed from a CUDA graph on new inputs (does it launch on the stream that it is given?)"
        return Measurement("incorrect", note=f"{cause}, {in_words(faults)}", faults=faults)

"""One launch: hands it to the interpreter, and watches that it stays within the work limit."""

import ctypes
import math
import time
from collections.abc import Sequence
from typing import Any

from opengemm.sim.errors import SimulationError, UnsupportedError, WorkLimitError
from opengemm.sim.host.device import Launch
from opengemm.sim.host.interpreter import NativeBuffer, NativeLaunch, Report, interpreter
from opengemm.sim.host.memory import GlobalMemory, Memory, Origins
from opengemm.sim.ptx.lowering import Program
from opengemm.sim.settings import COMPLETIONS, Settings

_STEPS_TO_START_A_WARP = 50
_STEPS_BETWEEN_REVIEWS = 1_000_000  # Python sees Ctrl-C only between them


class Grid:
    def __init__(self, program: Program, launch: Launch, settings: Settings, origins: Origins) -> None:
        self._program = program
        self._launch = launch
        self._settings = settings
        self._origins = origins
        self._clusters = math.prod(launch.grid) // math.prod(launch.cluster)
        self._work_at_first_output = 0

    def run(self, memory: GlobalMemory, parameters: Memory, variables: Sequence[int], call_began: float) -> None:
        deadline = call_began + (self._settings.time_limit or math.inf)
        warps = math.prod(self._launch.grid) * -(-math.prod(self._launch.block) // 32)
        if warps * _STEPS_TO_START_A_WARP > self._settings.work_limit:
            raise self._too_large(f"has {warps:,} warps")
        native, launch, report = interpreter(), self._native_launch(memory, parameters, variables), Report(True)
        steps = min(self._settings.work_limit // 100 + 1, _STEPS_BETWEEN_REVIEWS)
        program = native.opengemm_decode(_encoded(self._program.listing))
        run = program and native.opengemm_start(program, launch)
        try:
            if run:
                self._prepare(run)
            while run and report.is_running:
                native.opengemm_advance(run, steps, report)
                if report.is_running:
                    self._review(report)
                if not report.kind and time.monotonic() > deadline:
                    raise WorkLimitError("the simulator ran out of time", "time_limit")
            if not run or report.origins is None:
                raise MemoryError("the simulator has run out of memory")
            self._origins.texts = _decoded(report.origins).split("\n")[:-1]
            if report.kind:
                raise self._fault(report)
        finally:
            native.opengemm_finish(run)
            native.opengemm_forget(program)

    def _prepare(self, run: int) -> None:
        """For a subclass, before the first step."""

    def _native_launch(self, memory: GlobalMemory, parameters: Memory, variables: Sequence[int]) -> NativeLaunch:
        settings = self._settings
        buffers = [
            NativeBuffer(_encoded(one.name), one.address, one.tags_address, one.size, one.read_only)
            for one in memory.buffers
        ]
        return NativeLaunch(
            **vars(self._launch),
            seed=settings.seed,
            completion=COMPLETIONS.index(settings.completion),
            strict=settings.strict,
            most_barren_steps=min(settings.loop_limit, 2**62),
            parameters=parameters.address,
            variables=(ctypes.c_uint64 * len(variables))(*variables),
            buffers=(NativeBuffer * len(buffers))(*buffers),
            buffer_count=len(buffers),
            origins=_encoded("".join(f"{text}\n" for text in self._origins.texts)),
        )

    def _fault(self, report: Report) -> SimulationError:
        kind: Any = report.kind.decode()
        problem = _decoded(report.problem) + ". If it is only slow, raise loop_limit" * (kind == "endless-loop")
        error = UnsupportedError(problem) if kind == "unsupported" else SimulationError(kind, problem)
        if report.op >= 0:
            statement = self._program.statements[report.op]
            error.instruction, error.place = statement.opcode, statement.place
            error.cta, error.warp = tuple(report.cta), report.warp
        return error

    def _review(self, report: Report) -> None:
        """Refuses a launch that is over the limit, or that its progress so far shows will be."""
        limit, work = self._settings.work_limit, report.work
        if work > limit:
            raise self._too_large("has not ended (it is too large, or it loops for ever)")
        if report.written and not self._work_at_first_output:
            self._work_at_first_output = work
        if work < limit // 8:
            return
        if report.unstarted_clusters:
            done = 1 - report.unstarted_clusters / self._clusters
        elif report.written and work > 2 * self._work_at_first_output:  # persistent, and its first tiles are out
            done = 2 * report.written
        else:
            return
        if work > done * limit:
            raise self._too_large(f"would take over {work / done:,.0f} steps")

    def _too_large(self, finding: str) -> WorkLimitError:
        return WorkLimitError(f"this launch {finding}, and the limit is {self._settings.work_limit:,} steps")


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _decoded(text: bytes) -> str:
    return text.decode(errors="replace")

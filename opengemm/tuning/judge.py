"""Checks and times one problem's candidate configs on the GPU, in this process."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import torch

from opengemm.runtime.plan import LaunchError, build_plan
from opengemm.spec.kernel import Config
from opengemm.spec.op import Op
from opengemm.spec.problem import Problem
from opengemm.verify.timing import Stopwatch, interleave, is_disturbed
from opengemm.verify.trial import Trial

Verdict = float | str  # microseconds, or why the candidate is rejected
_ATTEMPTS = 3  # at a measurement, since a disturbance may pass


class Judge(Protocol):
    def examine(self, config: Config) -> Verdict:
        """Checks a candidate and, if it is right, times it briefly."""

    def playoff(self, configs: Sequence[Config]) -> list[float] | None:
        """Times candidates that passed against each other, at more length. None if another job spoilt any timing."""


JudgeFactory = Callable[[Op[Any], Problem, torch.device], Judge]


class GpuJudge:
    def __init__(self, op: Op[Any], problem: Problem, device: torch.device) -> None:
        self._op, self._call = op, op.typical_call(problem)
        self._trial = Trial(op, self._call, device)
        self._stopwatch = Stopwatch(op, self._call, self._trial.tensors, most_copies=256)
        self._device, self._is_spoilt = device, False

    def examine(self, config: Config) -> Verdict:
        try:
            if fault := self._trial.fault_of(self._launcher(config)):
                return fault
        except LaunchError as error:
            return str(error)
        return self._time([config], rounds=3, window_us=500)[0]

    def playoff(self, configs: Sequence[Config]) -> list[float] | None:
        times = self._time(configs, rounds=8, window_us=2000)
        return None if self._is_spoilt else times

    def _launcher(self, config: Config) -> functools.partial[None]:
        return functools.partial(build_plan(self._op, self._call, config).run, self._call)

    def _time(self, configs: Sequence[Config], rounds: int, window_us: float) -> list[float]:
        replays = [self._stopwatch.record(self._launcher(config)) for config in configs]
        for _ in range(_ATTEMPTS):
            times = interleave(self._device, replays, rounds, window_us)
            if self._is_spoilt or not is_disturbed(self._device):
                break
        else:
            self._is_spoilt = True
        return [statistics.median(each) for each in times]


class _JudgeInThread:
    def __init__(self, thread: ThreadPoolExecutor, judge: Judge) -> None:
        self._thread, self._judge = thread, judge

    def examine(self, config: Config) -> Verdict:
        return self._thread.submit(self._judge.examine, config).result()

    def playoff(self, configs: Sequence[Config]) -> list[float] | None:
        return self._thread.submit(self._judge.playoff, configs).result()


@contextlib.contextmanager
def judge_in_thread(make_judge: JudgeFactory, op: Op[Any], problem: Problem, device: torch.device) -> Iterator[Judge]:
    """A judge that works on the caller's stream, in a thread of its own.

    Torch keeps its modes by thread, so the caller's do not reach the judge: a default device, autocast, inference mode,
    or the memory pool of a CUDA graph, which would hold the scratch tensors' memory for as long as the graph lives.
    """
    stream = torch.cuda.current_stream(device)

    def start() -> Judge:
        torch.cuda.set_device(device)
        torch.cuda.set_stream(stream)
        return make_judge(op, problem, device)

    with ThreadPoolExecutor(1, "opengemm-judge") as thread:
        yield _JudgeInThread(thread, thread.submit(start).result())

"""Tunes many problems. Kernels run in a worker process, so one that hangs or faults costs only itself."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from opengemm.build.cache import refuse_if_frozen
from opengemm.messages import note
from opengemm.spec.gpu import Gpu
from opengemm.spec.kernel import Config
from opengemm.spec.op import Op
from opengemm.spec.problem import Problem
from opengemm.tuning.judge import GpuJudge, JudgeFactory, Verdict
from opengemm.tuning.store import Entry, make_entry, store_config, user_store
from opengemm.tuning.tuner import TuningError, compilers, pick_winner, start_builds
from opengemm.verify.worker import Worker, WorkerLost


class Outcome(NamedTuple):
    failures: dict[Problem, str]  # problems that got no config, and why
    verdicts: dict[str, Verdict]  # on each candidate that was run
    winners: dict[Problem, Entry]


def sweep(
    op: Op[Any],
    problems: Sequence[Problem],
    gpu: Gpu,
    device: torch.device,
    candidates: int,
    timeout: float,
    make_judge: JudgeFactory = GpuJudge,
) -> Outcome:
    """Tunes each problem afresh and stores its winner. Run again after an interruption, it resumes."""
    refuse_if_frozen("tuning")
    problems = list(dict.fromkeys(problems))
    journal = Journal(op, problems, gpu, candidates)
    remaining = [problem for problem in problems if problem not in journal.winners]
    if journal.winners or journal.verdicts:
        note(f"resuming: {len(problems) - len(remaining)} of {len(problems)} problems are done")
    failures = {}
    with compilers() as pool, contextlib.closing(Worker(device)) as worker:
        # All are queued now, so that the next problem compiles while this one is timed.
        builds = {problem: start_builds(pool, op, problem, gpu, candidates) for problem in remaining}
        for problem in remaining:
            judge = IsolatedJudge(worker, make_judge, op, problem, device, journal, timeout)
            try:
                winner = pick_winner(op, problem, builds[problem], judge)
            except TuningError as error:
                failures[problem] = str(error)
                continue
            store_config(op, problem, gpu, *winner)
            journal.record_winner(problem, make_entry(op, problem, gpu, *winner))
    journal.path.unlink(missing_ok=True)
    return Outcome(failures, journal.verdicts, journal.winners)


class Journal:
    """What an interrupted run of the same sweep had found, one line each."""

    def __init__(self, op: Op[Any], problems: list[Problem], gpu: Gpu, candidates: int) -> None:
        self.identity = hashlib.sha256(repr((op.name, problems, gpu, candidates)).encode()).hexdigest()[:16]
        self.path = user_store().with_name(f".sweep-{self.identity}.jsonl")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()  # if results cannot be kept, say so before the work
        found: dict[str, Any] = {}
        for line in self.path.read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError):  # a kill can cut a line short
                found.update(json.loads(line))
        finished = {problem: found.pop(repr(problem), None) for problem in problems}
        self.winners = {problem: entry for problem, entry in finished.items() if isinstance(entry, dict)}
        self.verdicts: dict[str, Verdict] = found

    def record_verdict(self, key: str, verdict: Verdict) -> None:
        self.verdicts[key] = verdict
        self._append(key, verdict)

    def record_winner(self, problem: Problem, entry: Entry) -> None:
        self.winners[problem] = entry
        self._append(repr(problem), entry)

    def _append(self, key: str, value: object) -> None:
        with open(self.path, "a", encoding="utf-8") as file:
            file.write("\n" + json.dumps({key: value}))


class IsolatedJudge:
    """One problem's judge, in a worker that is started anew whenever it is lost."""

    def __init__(
        self,
        worker: Worker,
        make_judge: JudgeFactory,
        op: Op[Any],
        problem: Problem,
        device: torch.device,
        journal: Journal,
        timeout: float,
        take_turn: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self._worker, self._problem, self._journal, self._timeout = worker, problem, journal, timeout
        self._make, self._take_turn, self._is_held = (make_judge, op, problem, device), take_turn, False

    def examine(self, config: Config) -> Verdict:
        key = repr((self._problem, config))
        if key not in self._journal.verdicts:
            try:
                verdict = self._ask("examine", config)
            except WorkerLost as error:
                verdict = str(error)
            self._journal.record_verdict(key, verdict)
        return self._journal.verdicts[key]

    def playoff(self, configs: Sequence[Config]) -> list[float] | None:
        try:
            times: list[float] | None = self._ask("playoff", configs)
        except WorkerLost as error:
            raise TuningError(f"a finalist for {self._problem} failed on its second run: {error}") from None
        return times

    def _ask(self, method: str, argument: Any) -> Any:
        with self._take_turn():
            if not (self._is_held and self._worker.is_running):
                try:
                    self._worker.hold(*self._make)
                except WorkerLost as error:
                    raise TuningError(f"cannot set up {self._problem}: {error}") from None
                self._is_held = True
            return self._worker.ask(method, argument, seconds=self._timeout)

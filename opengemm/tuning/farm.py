"""A sweep whose problems are shared out among the ranks of a `torchrun` job."""

import contextlib
import functools
import socket
import time
from collections.abc import Sequence
from typing import Any

import torch

from opengemm.build.cache import refuse_if_frozen
from opengemm.files.locks import locked
from opengemm.messages import note
from opengemm.spec.gpu import Gpu
from opengemm.spec.op import Op
from opengemm.spec.problem import Problem
from opengemm.tuning.judge import GpuJudge, JudgeFactory
from opengemm.tuning.ranks import POLL_SECONDS, Board, Rank
from opengemm.tuning.store import Entry, make_entry, store_entries, user_store
from opengemm.tuning.sweep import IsolatedJudge, Journal, Outcome
from opengemm.tuning.tuner import TuningError, compilers, pick_winner, start_builds
from opengemm.verify.worker import Worker


def farm_sweep(
    rank: Rank,
    op: Op[Any],
    problems: Sequence[Problem],
    gpu: Gpu,
    device: torch.device,
    candidates: int,
    timeout: float,
    make_judge: JudgeFactory = GpuJudge,
) -> Outcome:
    """As `sweep`. Each machine's store gets every winner as it is found, so a lost machine takes none with it."""
    refuse_if_frozen("tuning")
    problems = list(dict.fromkeys(problems))
    journal, board = Journal(op, problems, gpu, candidates), Board(rank)
    work = f"{len(problems)} problems of {op.name} on {gpu.name}, {candidates} candidates each ({journal.identity})"
    if (agreed := board.agree(work)) != work:
        raise ValueError(
            f"rank {rank.number} has {work}, but another has {agreed}. Give all ranks the same command and GPU model; "
            "tune other models apart, and join the stores with `opengemm merge`."
        )
    if journal.winners and rank.local_number == 0:
        note(f"resuming: {len(journal.winners)} of {len(problems)} problems are done")
    for task, problem in enumerate(problems):
        if problem in journal.winners:
            board.publish(task, journal.winners[problem])

    # Ranks that share a GPU would spoil each other's timings.
    take_turn = functools.partial(locked, user_store().with_name(f".{socket.gethostname()}-{device}.lock"))
    pending = dict(enumerate(problems))
    failures: dict[Problem, str] = {}
    winners: dict[Problem, Entry] = {}
    with board.attending(), compilers(rank.local_total) as pool, contextlib.closing(Worker(device)) as worker:

        def tune(problem: Problem) -> object:
            judge = IsolatedJudge(worker, make_judge, op, problem, device, journal, timeout, take_turn)
            try:
                winner = pick_winner(op, problem, start_builds(pool, op, problem, gpu, candidates), judge)
            except TuningError as error:
                return f"rank {rank.number}: {error}"
            return make_entry(op, problem, gpu, *winner)

        while pending:
            finished = {pending.pop(task): result for task in list(pending) if (result := board.result(task))}
            failures |= {problem: result for problem, result in finished.items() if isinstance(result, str)}
            if new := {problem: result for problem, result in finished.items() if problem not in failures}:
                winners |= new
                # All of them each time: where machines share the file and no lock, one may undo another's write.
                store_entries(list(winners.values()))
                for problem in new.keys() - journal.winners.keys():
                    journal.record_winner(problem, new[problem])
            claimed = next((task for task in pending if board.claim(task)), None)
            if claimed is None:
                time.sleep(POLL_SECONDS)
            elif board.result(claimed) is None:  # its holder may have finished it before leaving
                board.publish(claimed, tune(pending[claimed]))
    journal.path.unlink(missing_ok=True)
    return Outcome(
        failures, journal.verdicts, {problem: winners[problem] for problem in problems if problem in winners}
    )

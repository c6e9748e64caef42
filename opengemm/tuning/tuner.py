"""Picks the fastest right config: builds the candidates in parallel, and has a judge examine each as it arrives."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

from tqdm import tqdm

from opengemm.build.cache import build_library, parallel_builds
from opengemm.build.compiler import BuildError
from opengemm.build.toolchain import ToolchainError
from opengemm.codegen.render import jit_source
from opengemm.messages import note
from opengemm.spec.gpu import Gpu
from opengemm.spec.kernel import Config
from opengemm.spec.op import Op
from opengemm.spec.problem import Problem
from opengemm.tuning.judge import Judge, Verdict

_FINALISTS = 6

Builds = Mapping[Config, Future[object]]


class TuningError(RuntimeError):
    """No candidate could be built, launched and found right."""


class GpuBusy(TuningError):
    """The timings are not to be kept. `config` is right, and seemed the fastest."""

    def __init__(self, label: str, config: Config) -> None:
        super().__init__(
            f"another job used the GPU while {label} was timed, so no config is stored for it. Tune it while the GPU "
            "is free, or set OPENGEMM_SHARED_GPU=1 if it never is."
        )
        self.config = config


@contextlib.contextmanager
def compilers(sharers: int = 1) -> Iterator[ThreadPoolExecutor]:
    """`sharers` is the number of processes that divide this machine's cores and memory."""
    # On Linux, niceness belongs to a thread and its children. The thread that is timing must not wait for a core.
    pool = ThreadPoolExecutor(
        max(parallel_builds() // sharers, 1), "opengemm-build", initializer=os.nice, initargs=(5,)
    )
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def start_builds(pool: ThreadPoolExecutor, op: Op[Any], problem: Problem, gpu: Gpu, most: int) -> Builds:
    """Queues the cost model's `most` favourites."""
    call = op.typical_call(problem)

    def build(config: Config) -> object:
        return build_library(jit_source(op, call, config))

    return {config: pool.submit(build, config) for config in op.kernel_for(problem).candidates(problem, gpu)[:most]}


def pick_winner(op: Op[Any], problem: Problem, builds: Builds, judge: Judge) -> tuple[Config, float]:
    """The winner, and its time in microseconds."""
    label, started = f"{op.name} {op.label(op.typical_call(problem))}", time.monotonic()
    config_of = {build: config for config, build in builds.items()}
    verdicts: dict[Config, Verdict] = {}
    # disable=None shows the bar on a terminal only.
    for build in tqdm(
        as_completed(config_of), f"[opengemm] tuning {label}", len(builds), leave=False, file=sys.stderr, disable=None
    ):
        try:
            build.result()
        except (BuildError, ToolchainError) as error:  # such as a compiler that was killed for its memory
            verdicts[config_of[build]] = str(error)
        else:
            verdicts[config_of[build]] = judge.examine(config_of[build])

    times = {config: verdict for config, verdict in verdicts.items() if isinstance(verdict, float)}
    rejections = [f"{config}: {verdict}" for config, verdict in verdicts.items() if config not in times]
    if not times:
        for build in config_of:
            if isinstance(failure := build.exception(), ToolchainError):  # which is no verdict on the kernel
                raise failure
        raise TuningError(f"none of the {len(builds)} candidates for {label} passed. " + "\n".join(rejections[:3]))
    finalists = sorted(times, key=times.__getitem__)[:_FINALISTS]
    if (final_times := judge.playoff(finalists)) is None:
        raise GpuBusy(label, finalists[0])
    winner, microseconds = min(zip(finalists, final_times, strict=True), key=lambda pair: pair[1])
    rejected = f", {len(rejections)} rejected ({rejections[0].splitlines()[0]})" if rejections else ""
    note(
        f"tuned {label}: {microseconds:.2f} us with {winner}; "
        f"{len(builds)} candidates in {time.monotonic() - started:.1f} s{rejected}"
    )
    return winner, microseconds

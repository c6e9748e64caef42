"""Builds kernels before they are needed, for every size at once, so that a model never waits at a new length."""

import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from opengemm.build.cache import build_library, can_compile, has_library, is_frozen
from opengemm.codegen.render import jit_source
from opengemm.codegen.source import Source
from opengemm.environment import switch
from opengemm.spec.gpu import Gpu
from opengemm.spec.kernel import Config
from opengemm.spec.op import Op
from opengemm.spec.problem import Call
from opengemm.tuning.selection import untuned_config
from opengemm.tuning.tuner import compilers

Calls = Iterable[tuple[Op[Any], Call[Any]]]

_serves_models = False


def serve_models() -> None:
    """From now on, a first call in this process builds its kernel for every size, in place of tuning it for one."""
    global _serves_models
    _serves_models = True


def config_built_ahead(op: Op[Any], call: Call[Any], gpu: Gpu) -> Config | None:
    """None if the choice is left to the tuner, or to what a frozen cache has."""
    if not _serves_models or switch("OPENGEMM_AUTOTUNE", default=False) or not can_compile(gpu.arch):
        return None
    config = untuned_config(op, call.problem, gpu)
    if not has_library(jit_source(op, call, config)):
        build_ahead([(op, call)], gpu)
    return config


def at_every_size(calls: Calls) -> Calls:
    """One for each problem. Only its problem is of the other size, which is all that a source depends on."""
    seen = set()
    for op, call in calls:
        for problem in (call.problem, *op.in_other_buckets(call.problem)):
            if problem not in seen:
                seen.add(problem)
                yield op, replace(call, problem=problem)


def build_ahead(calls: Calls, gpu: Gpu) -> list[str]:
    """Returns the sources' digests. A build that fails is reported by the call that needs it."""
    sources = (jit_source(op, call, untuned_config(op, call.problem, gpu)) for op, call in at_every_size(calls))
    return list(build_together(sources, build_library))


def build_together(sources: Iterable[Source], build: Callable[[Source], Path]) -> Mapping[str, Future[Path]]:
    """On all cores, by digest. Unless frozen, the first failure cancels those that have not begun."""
    builds: dict[str, Future[Path]] = {}
    with compilers() as pool:
        for source in sources:  # the first are compiled while the others are written
            if source.digest not in builds:
                builds[source.digest] = pool.submit(build, source)
        # disable=None shows the bar on a terminal only.
        options: dict[str, Any] = {"leave": False, "file": sys.stderr, "disable": None, "delay": 0.5}
        for each in tqdm(as_completed(builds.values()), "[opengemm] building", len(builds), **options):
            if each.exception() and not is_frozen():
                break
    return builds

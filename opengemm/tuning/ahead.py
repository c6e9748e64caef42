"""Builds kernels before they are needed, for every size at once, so that a model never waits at a new length."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, as_completed
from dataclasses import replace
from typing import Any, TypeVar

from tqdm import tqdm

from opengemm.build.bundles import build_bundle
from opengemm.build.cache import can_compile, has_library, is_frozen, parallel_builds
from opengemm.build.toolchain import find_toolchain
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

Job = TypeVar("Job")
Built = TypeVar("Built")

_BUNDLED = 5  # more would save little, and leave cores idle at the end
_SLOW_WEIGHT, _LONG_WEIGHT = 4, 3  # how many kernels such a one counts as
_LONG_SOURCE = 52_000  # characters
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
            if (problem, op.spelling) not in seen:
                seen.add((problem, op.spelling))
                yield op, replace(call, problem=problem)


def build_ahead(calls: Calls, gpu: Gpu) -> list[str]:
    """Returns the sources' digests. A build that fails is reported by the call that needs it."""
    digests: dict[str, None] = {}

    def bundles() -> Iterator[tuple[Source, ...]]:
        waiting: list[Source] = []
        weight = 0
        for op, call in at_every_size(calls):
            source = jit_source(op, call, untuned_config(op, call.problem, gpu))
            if source.digest not in digests and not has_library(source, find_toolchain(gpu.arch)):
                if not source.is_ours or len(digests) < parallel_builds() // 2:  # cores are idle
                    yield (source,)
                else:
                    waiting.append(source)
                    weight += _weight(op, source)
            digests[source.digest] = None
            if weight >= _BUNDLED:
                yield tuple(waiting)
                waiting, weight = [], 0
        yield from ((source,) for source in waiting)

    build_together(((each[0].digest, each) for each in bundles()), build_bundle)
    return list(digests)


def _weight(op: Op[Any], source: Source) -> int:
    if op.compiles_slowly:
        return _SLOW_WEIGHT
    return _LONG_WEIGHT if len(source.cu) > _LONG_SOURCE else 1


def build_together(jobs: Iterable[tuple[str, Job]], build: Callable[[Job], Built]) -> Mapping[str, Future[Built]]:
    """On all cores, once for each key. Unless frozen, the first failure cancels those that have not begun."""
    builds: dict[str, Future[Built]] = {}
    with compilers() as pool:
        for key, job in jobs:  # the first are compiled while the others are written
            if key not in builds:
                builds[key] = pool.submit(build, job)
        # disable=None shows the bar on a terminal only.
        options: dict[str, Any] = {"leave": False, "file": sys.stderr, "disable": None, "delay": 0.5}
        for each in tqdm(as_completed(builds.values()), "[opengemm] building", len(builds), **options):
            if each.exception() and not is_frozen():
                break
    return builds

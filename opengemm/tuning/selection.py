"""Which config serves a problem: a stored one, else the tuner's, else the cost model's favourite."""

import os
import threading
from typing import Any

import torch

from opengemm.build.cache import can_compile, has_library, parallel_builds
from opengemm.codegen.render import jit_source
from opengemm.environment import switch
from opengemm.messages import warn_once
from opengemm.spec.gpu import Gpu, gpu_of, typical_gpu
from opengemm.spec.kernel import Config
from opengemm.spec.op import Op
from opengemm.spec.problem import Problem
from opengemm.tuning.judge import GpuJudge, judge_in_thread
from opengemm.tuning.store import store_config, stored_config, user_store
from opengemm.tuning.tuner import GpuBusy, compilers, pick_winner, start_builds

# A first call waits for about two rounds of compilers, whatever the number of cores.
_CANDIDATES_PER_COMPILER = 2
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 8, 32

_tuning = threading.Lock()  # two sweeps at once would spoil each other's timings
_tuned_here: dict[tuple[Problem, Gpu], Config] = {}  # outlives a store that cannot be written


def untuned_config(op: Op[Any], problem: Problem, gpu: Gpu) -> Config:
    """Never tunes, and needs no GPU."""
    return _stored(op, problem, gpu) or _candidates(op, problem, gpu)[0]


def built_config(op: Op[Any], problem: Problem, gpu: Gpu) -> Config:
    """The best one whose library is cached, else the untuned one.

    The machine that filled the cache may have known only the architecture, or have had other stored configs.
    """
    call, gpus = op.typical_call(problem), (gpu, typical_gpu(gpu.arch))
    for each in gpus:
        if has_library(jit_source(op, call, config := untuned_config(op, problem, each))):
            return config
    wanted = untuned_config(op, problem, gpu)
    for config in dict.fromkeys(config for each in gpus for config in _candidates(op, problem, each)):
        if has_library(jit_source(op, call, config)):
            warn_once(
                f"the build cache lacks {op.name} {op.label(call)} with {wanted}, so {config} serves, which may be "
                "slower. Fill the cache with the config store that is used here."
            )
            return config
    return wanted


def tuned_config(op: Op[Any], problem: Problem, device: torch.device) -> Config | None:
    """Tunes if nothing is stored. None if that has to wait, because a CUDA graph is being captured."""
    gpu = gpu_of(device)
    if not can_compile(gpu.arch):
        return built_config(op, problem, gpu)
    if config := _stored(op, problem, gpu):
        return config
    if not switch("OPENGEMM_AUTOTUNE", default=True) or torch.are_deterministic_algorithms_enabled():
        return untuned_config(op, problem, gpu)
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            return _tuned_here.get((problem, gpu))
        with _tuning:
            if (problem, gpu) not in _tuned_here:
                _tuned_here[problem, gpu] = _tune_and_store(op, problem, device)
                torch.cuda.empty_cache()  # the scratch tensors can be far larger than the caller's
    return _tuned_here[problem, gpu]


def usual_config(op: Op[Any], problem: Problem, device: torch.device) -> Config:
    """The one that a call would get now."""
    return tuned_config(op, problem, device) or untuned_config(op, problem, gpu_of(device))


def _renew_lock() -> None:
    """The thread that held it does not exist in a forked child."""
    global _tuning
    _tuning = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def _stored(op: Op[Any], problem: Problem, gpu: Gpu) -> Config | None:
    """Configs sum in different orders. So a deterministic run takes none that was timed here, even by another run."""
    config = stored_config(op, problem, gpu, timed=not torch.are_deterministic_algorithms_enabled())
    return config if config and _may_serve(config) else None


def _candidates(op: Op[Any], problem: Problem, gpu: Gpu) -> list[Config]:
    return list(filter(_may_serve, op.kernel_for(problem).candidates(problem, gpu)))


def _may_serve(config: Config) -> bool:
    return config.is_repeatable or not torch.are_deterministic_algorithms_enabled()


def _tune_and_store(op: Op[Any], problem: Problem, device: torch.device) -> Config:
    gpu = gpu_of(device)
    if op.templates is None and len(candidates := _candidates(op, problem, gpu)) == 1:
        return candidates[0]  # a user's own kernel is checked all the same, since no test of ours has seen it
    most = min(max(_CANDIDATES_PER_COMPILER * parallel_builds(), _FEWEST_CANDIDATES), _MOST_CANDIDATES)
    try:
        with compilers() as pool:
            builds = start_builds(pool, op, problem, gpu, most)
            with judge_in_thread(GpuJudge, op, problem, device) as judge:
                config, microseconds = pick_winner(op, problem, builds, judge)
    except GpuBusy as busy:
        warn_once(str(busy), topic="busy GPU")
        return busy.config
    except torch.OutOfMemoryError:
        warn_once(
            f"too little free GPU memory to tune {op.name} {op.label(op.typical_call(problem))}, so the cost model "
            "chose its config. Run `opengemm tune` for that shape while the GPU is free."
        )
        return untuned_config(op, problem, gpu)
    try:
        store_config(op, problem, gpu, config, microseconds)
    except (OSError, ValueError) as error:
        warn_once(
            f"cannot store tuned configs in {user_store()} ({error}), so the next process will tune again. "
            "Set OPENGEMM_CONFIGS to a writable folder."
        )
    return config

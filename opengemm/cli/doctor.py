"""Examine the GPU, the compiler and the caches, and name the cure for each problem."""

import argparse
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from opengemm.build import trust, upkeep
from opengemm.build.cache import cache_folder, is_frozen
from opengemm.build.compiler import BuildError, compile_library
from opengemm.build.toolchain import ToolchainError, driver_release, find_toolchain, install_advice
from opengemm.cli import cache
from opengemm.cli.answer import Answer
from opengemm.codegen.source import Source
from opengemm.dispatch.emit import target_gpu
from opengemm.ops.registry import OPS
from opengemm.spec.gpu import SHARED_KIB, gpu_of, local_device
from opengemm.tuning.merge import flaw_of
from opengemm.tuning.store import read_entries, user_store

_FEWEST_FREE_BYTES = 2**28
_PROBE = '__global__ void probe() {}\nextern "C" int launch() { probe<<<1, 1>>>(); return cudaGetLastError(); }\n'


class Finding(NamedTuple):
    name: str
    status: str  # ok, warning or problem
    detail: str
    cure: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", help="what the compiler must build for (default: this machine's GPU, else sm_100a)")


def run(arguments: argparse.Namespace) -> Answer:
    driver = driver_release()
    gpus = list(_gpus(driver))
    arch = target_gpu(arguments.arch, {}).arch
    findings = [*gpus, *_compiler(arch, driver), *_build_cache(), *_config_store()]
    for name, status, detail, cure in findings:
        print(f"{status:<8}{name}: {detail}" + (f"\n        Cure: {cure}" if cure else ""))
    has_problem = any(finding.status == "problem" for finding in findings)
    return Answer(int(has_problem), {"findings": [finding._asdict() for finding in findings]})


def _gpus(driver: tuple[int, int] | None) -> Iterator[Finding]:
    if local_device() is None:
        cause, cure = _why_no_gpu(driver)
        yield Finding("gpu", "warning", f"none, since {cause}. So `check` simulates, and nothing can be timed", cure)
        return
    for index in range(torch.cuda.device_count()):
        gpu = gpu_of(torch.device("cuda", index))
        detail = f"{index} is {gpu.name}, {gpu.arch}, with {gpu.sms} SMs, under torch {torch.__version__}"
        if gpu.arch in SHARED_KIB:
            yield Finding("gpu", "ok", detail)
        else:
            cure = f"Use a GPU of {', '.join(SHARED_KIB)}, and hide this one with CUDA_VISIBLE_DEVICES"
            yield Finding("gpu", "problem", f"{detail}; no kernel is for it", cure)


def _why_no_gpu(driver: tuple[int, int] | None) -> tuple[str, str]:
    if driver is None:
        cure = "On a machine with a GPU, install NVIDIA's driver; in a container, start it with --gpus all"
        return "no NVIDIA driver was found", cure
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is a CPU-only build", "Install a torch for CUDA: see pytorch.org"
    if int(torch.version.cuda.split(".")[0]) > driver[0]:
        cause = f"torch is for CUDA {torch.version.cuda}, and the driver supports {driver[0]}.{driver[1]}"
        return cause, f"Update the driver, or install a torch for CUDA {driver[0]}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}", "Unset it, or name a GPU that nvidia-smi lists"
    return "the driver shows torch none", "See what nvidia-smi says, and that this user may open /dev/nvidia*"


def _compiler(arch: str, driver: tuple[int, int] | None) -> Iterator[Finding]:
    if is_frozen():
        yield Finding("compiler", "ok", "none is needed, since OPENGEMM_FROZEN is set")
        return
    try:
        toolchain = find_toolchain(arch)
        compile_library(Source(_PROBE, arch), toolchain)
    except (ToolchainError, BuildError, OSError) as error:
        cure = f"To serve from a warmed cache, set OPENGEMM_FROZEN=1. Otherwise install g++. {install_advice(arch)}"
        if "OPENGEMM_NVCC" in os.environ:
            cure = "Point OPENGEMM_NVCC at a working nvcc, or unset it"
        yield Finding("compiler", "problem", str(error), cure)
        return
    major, minor = toolchain.release
    yield Finding("compiler", "ok", f"{toolchain.nvcc} is CUDA {major}.{minor}, and builds a library for {arch}")
    if driver and major > driver[0]:
        detail = f"it supports CUDA {driver[0]}.{driver[1]}, so it cannot run what CUDA {major} builds"
        yield Finding("driver", "problem", detail, f"Update it, or change the compiler. {install_advice(arch)}")
    elif driver:
        yield Finding("driver", "ok", f"it supports CUDA {driver[0]}.{driver[1]}")


def _build_cache() -> Iterator[Finding]:
    folder, files = cache_folder(), upkeep.cached_files()
    detail = f"{folder} holds {cache.in_words(files)}"
    parts = [(), *(file.path.parts[-2:] for file in files)]
    if reason := next(filter(None, (trust.why_untrusted(folder, *names) for names in parts)), None):
        yield Finding("cache", "problem", f"{detail}; {reason}, so no code is loaded from that", trust.CURE)
    elif is_frozen() and not files:
        cure = "Point OPENGEMM_CACHE at a folder that `opengemm warm` filled, and that this user may read"
        yield Finding("cache", "problem", f"{detail}, and OPENGEMM_FROZEN forbids compiling", cure)
    elif not is_frozen() and (obstacle := _obstacle_to_writing(folder)):
        cure = "Set OPENGEMM_CACHE to a writable folder with room; or, if it is complete, set OPENGEMM_FROZEN=1"
        yield Finding("cache", "warning", f"{detail}, and {obstacle}", cure)
    else:
        yield Finding("cache", "ok", detail)
    if damaged := [file for file in files if upkeep.is_damaged(file)]:
        detail = f"{len(damaged)} files are damaged, such as {damaged[0].path}"
        if is_frozen():
            yield Finding("cache", "problem", detail, "Copy the cache again, or warm it again")
        else:
            yield Finding("cache", "warning", detail, "Run: opengemm cache prune")


def _config_store() -> Iterator[Finding]:
    path = user_store()
    try:
        entries = read_entries(path)
    except (FileNotFoundError, NotADirectoryError):
        entries = []
    except (ValueError, OSError) as error:
        yield Finding("store", "problem", str(error), "Correct the file, or set OPENGEMM_CONFIGS to another folder")
        return
    detail = f"{path} holds {len(entries)} tuned configs"
    if not is_frozen() and (obstacle := _obstacle_to_writing(path.parent)):
        yield Finding("store", "warning", f"{detail}, and {obstacle}", "Set OPENGEMM_CONFIGS to a writable folder")
    else:
        yield Finding("store", "ok", detail)
    if flaws := [f"entry {number}: {flaw}" for number, each in enumerate(entries, 1) if (flaw := flaw_of(each, OPS))]:
        cure = "Correct or delete them, or tune those shapes again"
        yield Finding("store", "warning", f"{len(flaws)} entries are invalid, such as {flaws[0]}", cure)


def _obstacle_to_writing(folder: Path) -> str | None:
    """Makes nothing: a folder that is not there yet is judged by the one that would hold it."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        return f"cannot be written ({error.strerror})"
    free = shutil.disk_usage(nearest).free
    return f"its disk has only {free // 2**20} MiB free" if free < _FEWEST_FREE_BYTES else None

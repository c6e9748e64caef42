"""Loads a cached library, which may have been built on another machine."""

import contextlib
import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from opengemm.build.cache import build_library
from opengemm.build.toolchain import ToolchainError, driver_release, find_toolchain, install_advice
from opengemm.codegen.source import Source

_RUNTIME = r"(libcudart\.so\.(\d+))"
_MISSING_RUNTIME = re.compile(rf"{_RUNTIME}: cannot open")
_LOADER_TOKEN = re.compile(r"\$\{?(LIB|ORIGIN|PLATFORM)")


def load_library(source: Source) -> ctypes.CDLL:
    path = build_library(source)
    try:
        _require_driver_for(path)
        return open_library(path)
    except OSError:
        if path.exists():
            raise
    return open_library(build_library(source))  # it was pruned just now


def open_library(path: Path) -> ctypes.CDLL:
    """It finds the CUDA runtime where it was built, or in torch. Failing those, a wheel's or a toolkit's will do."""
    # dlopen would replace $LIB and its like in a path. It knows a library by its name, so the descriptor stays open.
    spelling = f"/proc/self/fd/{_descriptor(path)}" if _LOADER_TOKEN.search(str(path)) else str(path)
    try:
        return ctypes.CDLL(spelling)
    except OSError as error:
        missing = _MISSING_RUNTIME.search(str(error))
        if missing is None:
            raise
    name, major = missing.groups()
    for runtime in _runtimes(name):
        ctypes.CDLL(str(runtime))
        return ctypes.CDLL(spelling)
    raise ToolchainError(
        f"{path} was built with CUDA {major}, and this machine has no {name}. Use a torch for CUDA {major}, "
        f'or run: pip install "cuda-toolkit[cudart]=={major}.*"'
    )


def _runtimes(name: str) -> Iterator[Path]:
    for folder in sys.path:
        yield from Path(folder).glob(f"nvidia/*/lib/{name}")
    with contextlib.suppress(ToolchainError):
        yield from find_toolchain().runtime.parent.glob(name)


def _require_driver_for(path: Path) -> None:
    """Or the first launch would fail with no more than an error's number."""
    driver, runtime = driver_release(), re.search(_RUNTIME.encode(), path.read_bytes())
    if driver and runtime and int(runtime[2]) > driver[0]:
        raise ToolchainError(
            f"{path} was built with CUDA {int(runtime[2])}, which a driver for CUDA {driver[0]}.{driver[1]} cannot "
            f"run. Update the driver, or change the compiler. {install_advice()}"
        )


@functools.cache
def _descriptor(path: Path) -> int:
    return os.open(path, os.O_RDONLY)

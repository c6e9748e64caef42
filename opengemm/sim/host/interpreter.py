"""Builds and loads the interpreter, which is the C++ in machine/, instructions/ and timing/."""

import ctypes
import functools
import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_char_p, c_double, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch

from opengemm.build.cache import cached, parallel_builds
from opengemm.build.compiler import BuildError, build_folder, run_nvcc, run_nvcc_in
from opengemm.build.scratch import scratch_folder
from opengemm.build.toolchain import Toolchain, ToolchainError
from opengemm.codegen.source import Source

_PACKAGE = Path(__file__).parent.parent
_FOLDERS = ("machine", "instructions", "timing")
_ANY_ARCH = "sm_80"  # it has no device code, and every nvcc knows this one
_UNITS = 4  # each parses the headers again, and they compile side by side
_COMPILE = "-Xcompiler=-O2,-ftree-vectorize,-fno-math-errno,-fno-trapping-math,-fPIC,-fvisibility=hidden"
_WITH_AVX2 = ",-mavx2,-mfma,-mbmi,-mbmi2"
_LINK = ("-shared", "-cudart=none", "-cudadevrt=none", "-nodlink", "-Xcompiler=-fPIC")


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


# These three are laid out as in machine/grid.h and machine/entries.cpp.
class NativeBuffer(ctypes.Structure):
    _fields_ = (("name", c_char_p), *fields(c_void_p, "data tags"), *fields(c_int64, "size is_read_only"))


class NativeLaunch(ctypes.Structure):
    _fields_ = (
        *fields(c_int64 * 3, "grid block cluster"),
        *fields(c_int64, "has_clusters shared_bytes overlaps sites clusters_per_site registers"),
        *fields(c_int64, "seed completion strict most_barren_steps"),
        ("parameters", c_void_p),
        ("variables", POINTER(ctypes.c_uint64)),
        ("buffers", POINTER(NativeBuffer)),
        ("buffer_count", c_int64),
        ("origins", c_char_p),
    )


class Report(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "is_running work unstarted_clusters"),
        ("written", c_double),
        *fields(c_char_p, "origins kind problem"),
        *fields(c_int64, "op warp"),
        ("cta", c_int64 * 3),
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "opengemm_decode": (c_void_p, c_char_p),
    "opengemm_forget": (None, c_void_p),
    "opengemm_start": (c_void_p, c_void_p, POINTER(NativeLaunch)),
    "opengemm_advance": (None, c_void_p, c_int64, POINTER(Report)),
    "opengemm_finish": (None, c_void_p),
    "opengemm_record": (c_void_p, c_void_p, c_double, c_int64),
    "opengemm_compare_reads": (None, c_void_p, c_void_p, c_void_p),
    "opengemm_describe": (None, c_void_p, c_void_p),
    "opengemm_replay": (c_char_p, c_void_p, c_void_p, c_void_p, c_void_p),
    "opengemm_discard": (None, c_void_p),
}


@functools.cache
def interpreter() -> ctypes.CDLL:
    units = _units()
    parts = hashlib.sha256(" ".join(unit.digest for unit in units).encode()).hexdigest()
    whole = Source(f"// {parts}\n", _ANY_ARCH, name="interpreter.cpp", extra_flags=_LINK)
    try:
        built = cached(whole, ".sim", functools.partial(_link, units))
    except BuildError as error:
        raise ToolchainError(f"the host compiler cannot build the simulator. {error}") from None
    with scratch_folder() as folder:  # whose path dlopen takes as it is
        (folder / "interpreter.so").write_bytes(built.read_bytes())
        library = ctypes.CDLL(str(folder / "interpreter.so"))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _units() -> list[Source]:
    paths = sorted(path for folder in _FOLDERS for path in (_PACKAGE / folder).glob("*.[ch]*"))
    texts = {path.name: path.read_text() for path in paths}
    files = [name for name in texts if name.endswith(".cpp")]
    flags = (_COMPILE + _WITH_AVX2 * torch.backends.cpu.get_cpu_capability().startswith("AVX"),)
    size = -(-len(files) // _UNITS)
    includes = ["".join(f'#include "{name}"\n' for name in files[at : at + size]) for at in range(0, len(files), size)]
    return [Source(text, _ANY_ARCH, _included(text, texts), "interpreter.cpp", extra_flags=flags) for text in includes]


def _included(text: str, texts: dict[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in re.findall(r'#include "(.*)"', text):
        found |= {name: texts[name], **_included(texts[name], texts)}
    return found


def _link(units: list[Source], whole: Source, toolchain: Toolchain) -> bytes:
    with ThreadPoolExecutor(parallel_builds()) as pool:
        objects = list(pool.map(lambda unit: cached(unit, ".o", _compile), units))
    with build_folder() as folder:
        names = [f"unit{number}.o" for number in range(len(objects))]
        for name, path in zip(names, objects, strict=True):
            (folder / name).write_bytes(path.read_bytes())
        return run_nvcc_in(folder, whole, toolchain, names)[0]


def _compile(unit: Source, toolchain: Toolchain) -> bytes:
    return run_nvcc(unit, toolchain, ["-c"])[0]

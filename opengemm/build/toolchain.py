"""Finds an nvcc that suits the GPU, its driver and torch, and asks it about itself."""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from opengemm import processes
from opengemm.build.scratch import scratch_folder

Release = tuple[int, int]

# 12.5 brought cudaGetDriverEntryPointByVersion, and each later one its architectures.
_OLDEST_RELEASE = (12, 5)
_OLDEST_RELEASE_FOR = {
    "sm_88": (13, 0),
    "sm_100a": (12, 8),
    "sm_103a": (12, 9),
    "sm_110": (13, 0),
    "sm_120": (12, 8),
    "sm_121": (12, 9),
}
_NEWEST_MAJOR = 13
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
# nvcc.profile adds to the last five, and so passes them on.
_CODE_VARIABLES = (
    *_FLAG_VARIABLES,
    *("NVCC_CCBIN", "CPATH", "CPLUS_INCLUDE_PATH"),
    *("INCLUDES", "SYSTEM_INCLUDES", "LIBRARIES", "CUDAFE_FLAGS", "PTXAS_FLAGS"),
)
_HOST_VARIABLES = ("GCC_EXEC_PREFIX", "COMPILER_PATH", "LIBRARY_PATH")
_HOST_COMPILER_FLAG = re.compile(r"(?:-ccbin|--compiler-bindir)[= ]+(\S+)")
_ACTIVE_IN_QUOTES = re.compile(r'[$`"\\]')


class ToolchainError(RuntimeError):
    """The compiler is missing, unsuitable or broken, or was cut short. That says nothing about a source."""


@dataclass(frozen=True)
class Toolchain:
    nvcc: Path
    release: Release
    banner: str

    @property
    def identity(self) -> str:
        """Of nvcc, and of what the environment tells it."""
        return _hash(self.banner, *(os.environ.get(name, "") for name in _CODE_VARIABLES))

    @property
    def host_identity(self) -> str:
        """Of the host compiler that nvcc will run."""
        named = _HOST_COMPILER_FLAG.findall(" ".join(os.environ.get(name, "") for name in _FLAG_VARIABLES))
        choice = named[-1] if named else os.environ.get("NVCC_CCBIN") or "gcc"
        program = shutil.which(choice) or shutil.which("gcc", path=choice)
        banner = _banner(Path(program), os.stat(program).st_ctime_ns) if program else ""
        return _hash(banner.partition("\n")[0], *(os.environ.get(name, "") for name in _HOST_VARIABLES))

    @property
    def root(self) -> Path:
        """The toolkit's folder. `nvcc` may be a wrapper script, so its own path does not tell."""
        return _root(self)

    @property
    def runtime(self) -> Path:
        """The shared CUDA runtime, by its versioned name: NVIDIA's wheels have no plain libcudart.so."""
        name = f"libcudart.so.{self.release[0]}"
        for folder in ("lib64", "lib", "targets/*/lib", "lib/*-linux-gnu", "../*-linux-gnu"):
            for path in self.root.glob(f"{folder}/{name}"):
                return path
        raise ToolchainError(f"{self.nvcc} has no {name} under {self.root}. {install_advice()}")

    def run(self, folder: Path, arguments: Sequence[str]) -> subprocess.CompletedProcess[str]:
        """Runs nvcc in a scratch folder, which takes its temporary files too."""
        environment = {**os.environ, "TMPDIR": str(folder), "LC_ALL": "C"}  # its messages are read, so in English
        return processes.run([self.nvcc, *arguments], cwd=folder, env=environment, stderr=subprocess.STDOUT)


def find_toolchain(arch: str = "") -> Toolchain:
    """Of those new enough for `arch`: one that the driver can run, then one that was named, then torch's kind."""
    places, needed = _places(), _OLDEST_RELEASE_FOR.get(arch, _OLDEST_RELEASE)
    driver, usable, flaws = driver_release(), [], []
    for place, nvcc in places.items():
        toolchain = _identify(nvcc.absolute()) if nvcc and nvcc.is_file() else None
        if toolchain is None:
            continue
        major, minor = toolchain.release
        if toolchain.release < needed:
            flaws.append(f"{nvcc} is CUDA {major}.{minor}, and {arch} needs {needed[0]}.{needed[1]} or later")
        elif _ACTIVE_IN_QUOTES.search(str(toolchain.nvcc)) and toolchain.nvcc.with_name("nvcc.profile").exists():
            flaws.append(f'{nvcc} would pass its own path through a shell, which would act on a $, `, " or \\ in it')
        else:
            is_too_new = driver is not None and major > driver[0]
            is_foreign = not place.startswith("$CUDA_") and _torch_major() not in (None, major)
            if not is_too_new and not is_foreign:
                return toolchain
            usable.append(((is_too_new, is_foreign), toolchain))
    if usable:
        return min(usable, key=lambda each: each[0])[1]
    cause = flaws[0] if flaws else f"no CUDA compiler (nvcc) was found. Looked in: {'; '.join(places)}"
    raise ToolchainError(f"{cause}. {install_advice(arch)}")


@functools.cache
def driver_release() -> Release | None:
    """The newest CUDA that the driver supports. Asking does not start CUDA."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed or not version.value else (version.value // 1000, version.value % 1000 // 10)


def suitable_major() -> int:
    """The CUDA whose compiler to install: the driver must run what it builds, and pip must fit it beside torch."""
    driver = driver_release()
    return min(_NEWEST_MAJOR, _torch_major() or _NEWEST_MAJOR, driver[0] if driver else _NEWEST_MAJOR)


def install_advice(arch: str = "") -> str:
    needed = _OLDEST_RELEASE_FOR.get(arch, _OLDEST_RELEASE)
    major = max(suitable_major(), needed[0])
    wheels = f'pip install "cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]=={major}.*"'
    if major > suitable_major():
        return f"That takes a driver and a torch for CUDA {major}, and a toolkit of that CUDA in CUDA_HOME."
    if major > 12:
        return f"Point CUDA_HOME at a toolkit of CUDA {major}, or run: {wheels}"
    return (
        "The driver or torch is for CUDA 12, whose wheels have no nvcc. Point CUDA_HOME at a toolkit of CUDA "
        f'12.{needed[1]} to 12.9, or run: conda install -c conda-forge "cuda-nvcc=12.9"'
    )


def _torch_major() -> int | None:
    return int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None


def _places() -> dict[str, Path | None]:
    """Where to look, in order, by the name that an error message gives each place."""
    if override := os.environ.get("OPENGEMM_NVCC"):
        return {f"$OPENGEMM_NVCC ({override})": Path(override)}
    places: dict[str, Path | None] = {}
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        home = os.environ.get(variable)
        places[f"${variable} ({home or 'not set'})"] = Path(home, "bin", "nvcc") if home else None
    on_path = shutil.which("nvcc")
    places["$PATH"] = Path(on_path) if on_path else None
    wheels = (nvcc for folder in sys.path for nvcc in sorted(Path(folder).glob("nvidia/cu*/bin/nvcc"), reverse=True))
    places["NVIDIA's wheels in this Python environment"] = next(wheels, None)
    for toolkit in (Path("/usr/local/cuda"), *sorted(Path("/usr/local").glob("cuda-*"), reverse=True)):
        places[str(toolkit)] = toolkit / "bin" / "nvcc"
    return places


def _identify(nvcc: Path) -> Toolchain | None:
    banner = _banner(nvcc, nvcc.stat().st_ctime_ns)
    release = re.search(r"release (\d+)\.(\d+)", banner)
    return Toolchain(nvcc, (int(release[1]), int(release[2])), banner) if release else None


@functools.cache  # not cached_property, which holds a lock before Python 3.12 that a forked child would wait for
def _root(toolchain: Toolchain) -> Path:
    with scratch_folder() as folder:
        plan = toolchain.run(folder, ["--dryrun", "-E", "-x", "cu", os.devnull])
    top = re.search(r"^#\$ TOP=(.+)$", plan.stdout, re.MULTILINE)
    if top is None and plan.returncode != 0:
        raise ToolchainError(f"{toolchain.nvcc} ended with {plan.returncode} before it began:\n{plan.stdout.strip()}")
    return Path(top[1]).resolve() if top else toolchain.nvcc.resolve().parent.parent


@functools.cache
def _banner(program: Path, changed_at: int) -> str:
    """`changed_at` makes it ask again after an upgrade."""
    try:
        return processes.run([program, "--version"], timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _hash(*facts: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(facts))).hexdigest()[:12]

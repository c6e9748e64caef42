"""Runs the compiler on one Source, and says whether a failure is the source's or the toolchain's."""

import contextlib
import os
import re
import shutil
import subprocess
import sysconfig
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from opengemm import processes
from opengemm.build.scratch import is_plain, scratch_folder
from opengemm.build.toolchain import Toolchain, ToolchainError, install_advice
from opengemm.codegen.source import LINK_PREFIX, NESTED, Source

# Without this, libraries in one process would share their function-local statics.
_HIDE_SYMBOLS = "-Xcompiler=-fvisibility=hidden"
# cpp_extension turns these conversions off, and plain nvcc does not.
_KEEP_HALF_CONVERSIONS = tuple(
    f"-U__CUDA_NO_{name}__"
    for name in ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
)
# With any of these, cpp_extension would run other compilers than those in the cache's key.
_TORCH_COMPILER_VARIABLES = ("CC", "CXX", "PYTORCH_NVCC")
_DIAGNOSTIC = re.compile(r"\b(error|fatal)\b", re.IGNORECASE)
# Lines that start with a space quote the source.
_MACHINE_FAILURE = re.compile(
    r"^(?! ).*(No space left|Disk quota|File (size limit|too large)|Input/output error|Too many open files"
    r"|(error|failed) (while )?writing|(could not|cannot|can't) (open output|write|fork|execute)"
    r"|out of memory|memory (exhausted|allocation failure)|Cannot allocate memory|bad_alloc"
    r"|died due to signal|terminated (program|with signal)|internal (compiler )?error|interrupted by user)"
    r"|^(Killed|Terminated|Aborted|Segmentation fault|Bus error)\b",
    re.IGNORECASE | re.MULTILINE,
)


class BuildError(RuntimeError):
    """The compiler works, and refused this source."""


@contextlib.contextmanager
def build_folder() -> Iterator[Path]:
    try:
        with scratch_folder() as folder:
            yield folder
    except OSError as error:
        raise ToolchainError(f"cannot run the compiler in a temporary folder: {error}") from None


def run_nvcc(source: Source, toolchain: Toolchain, flags: Sequence[str]) -> tuple[bytes, str]:
    """Returns the file that nvcc makes of `source` with these further flags, and what nvcc printed."""
    with build_folder() as folder:
        return run_nvcc_in(folder, source, toolchain, flags)


def run_nvcc_in(folder: Path, source: Source, toolchain: Toolchain, flags: Sequence[str]) -> tuple[bytes, str]:
    """For a caller that puts further inputs into a `build_folder`, or takes further outputs from it."""
    finished = _nvcc(folder, source, toolchain, flags)
    log = as_user_names(finished.stdout, source, folder)
    if finished.returncode != 0:
        raise _explain_failure(source, toolchain, log, finished.returncode)
    return (folder / "output").read_bytes(), log


def as_user_names(text: str, source: Source, folder: Path) -> str:
    """Calls the file by its own name, and each header as its #include does."""
    text = re.sub(rf"{re.escape(str(folder))}/(\./)?|{LINK_PREFIX}\d+/|{NESTED}/", "", text)
    return text.replace(source.plain_name, source.name)


def compile_library(source: Source, toolchain: Toolchain) -> bytes:
    """A shared library with a C ABI. It uses nothing of torch, whichever way it is built."""
    # cpp_extension loads what it builds, and a user's file must not run before it is asked to.
    if not source.folders and _torch_can_build_with(toolchain):
        return _compile_through_torch(source, toolchain)
    return compile_directly(source, toolchain)


def compile_directly(source: Source, toolchain: Toolchain) -> bytes:
    """Sooner than cpp_extension, whose linker reads torch's libraries only to drop them."""
    return run_nvcc(source, toolchain, _library_flags(toolchain))[0]


def _library_flags(toolchain: Toolchain) -> list[str]:
    runtime = toolchain.runtime
    link = ["-cudart=none", f"-L{runtime.parent}", f"-l:{runtime.name}"]
    if is_plain(runtime.parent):  # nvcc does not quote this one; the loader also finds a runtime without it
        link.append(f"-Xlinker=-rpath={runtime.parent}")
    return ["-shared", "-Xcompiler=-fPIC", _HIDE_SYMBOLS, *link]


def _nvcc(folder: Path, source: Source, toolchain: Toolchain, flags: Sequence[str]) -> subprocess.CompletedProcess[str]:
    file = str(source.write_to(folder).relative_to(folder))
    own = *source.flags, *source.time_saving_flags, *source.include_flags
    return toolchain.run(folder, [*own, file, *flags, "-o", "output"])


def _torch_can_build_with(toolchain: Toolchain) -> bool:
    """cpp_extension needs a CUDA torch, picks its own compilers, links -lcudart and does not quote paths."""
    if torch.version.cuda is None or any(name in os.environ for name in _TORCH_COMPILER_VARIABLES):
        return False
    from torch.utils import cpp_extension  # slow to import, and it initialises CUDA

    home = cpp_extension.CUDA_HOME
    return (
        home is not None
        and Path(home, "bin", "nvcc").resolve() == toolchain.nvcc.resolve()
        and Path(home).resolve() == toolchain.root
        and toolchain.runtime.with_name("libcudart.so").exists()
        and all(map(is_plain, (home, os.environ.get("TMPDIR", "/tmp"), torch.__file__, sysconfig.get_path("include"))))
    )


def _compile_through_torch(source: Source, toolchain: Toolchain) -> bytes:
    from torch.utils import cpp_extension

    if shutil.which("ninja") is None:  # a virtual environment that was not activated
        import ninja

        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), ninja.BIN_DIR])
    # A fresh folder and name each time: load() waits for ever on a killed build's lock, and trusts mtimes.
    with build_folder() as folder:
        name = f"opengemm_{uuid.uuid4().hex}"
        try:
            with processes.forks_held_back():  # it starts programs throughout
                cpp_extension.load(
                    name,
                    [str(source.write_to(folder))],
                    # --keep puts nvcc's temporary files into the folder, so that they go with it.
                    extra_cuda_cflags=[
                        *source.flags,
                        *source.time_saving_flags,
                        "--keep",
                        _HIDE_SYMBOLS,
                        *_KEEP_HALF_CONVERSIONS,
                    ],
                    extra_ldflags=["-Wl,--as-needed", f"-Wl,-rpath,{toolchain.runtime.parent}"],
                    build_directory=str(folder),
                    with_cuda=True,
                    is_python_module=False,
                )
        except (RuntimeError, OSError, subprocess.SubprocessError) as error:
            ninja_status = getattr(error.__cause__, "returncode", 1)
            raise _explain_failure(source, toolchain, as_user_names(str(error), source, folder), ninja_status) from None
        return (folder / f"{name}.so").read_bytes()


def _explain_failure(source: Source, toolchain: Toolchain, log: str, status: int) -> RuntimeError:
    """The source is to blame only if a compiler that ran to its end says so, and can build an empty kernel."""
    cut_short = ToolchainError(
        f"{toolchain.nvcc} ended with {status} and could not finish {source.name}, which says nothing about that "
        f"file. See that memory and the temporary folder's disk have room.\n{log}".strip()
    )
    was_killed = status < 0 or 128 < status < 255  # a shell's way to say so; ptxas refuses with 255
    if was_killed or _MACHINE_FAILURE.search(log):
        return cut_short
    with build_folder() as folder:
        probe = _nvcc(folder, Source("__global__ void probe() {}\n", source.arch), toolchain, _library_flags(toolchain))
    if probe.returncode != 0:
        return ToolchainError(
            f"{toolchain.nvcc} cannot compile even an empty kernel for {source.arch}:\n{probe.stdout.strip()}\n"
            f"It needs a host compiler (g++), and nvcc, nvvm and crt of one release. {install_advice(source.arch)}"
        )
    return BuildError(f"nvcc failed on {source.name}:\n{log.strip()}") if _DIAGNOSTIC.search(log) else cut_short

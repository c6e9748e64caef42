"""Builds a source's host code against the stand-in runtime, and keeps its PTX beside it."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from opengemm import processes
from opengemm.build.cache import cached
from opengemm.build.compiler import as_user_names, build_folder, run_nvcc, run_nvcc_in
from opengemm.build.toolchain import Toolchain, ToolchainError
from opengemm.codegen.source import Source

_CUDA_SYMBOL = re.compile(r"^((?:__)?cu(?!serid)\w+) U", re.MULTILINE)
_REGISTERS = re.compile(r"Compiling entry function '([^']+)'.*?Used (\d+) registers", re.DOTALL)
# The process may hold the real runtime, and other copies of this library: bind to neither.
# Calls take turns anyway, and the guard of a static would hang a child that was forked while it was held.
_COMPILE = ("-lineinfo", "-Xptxas=-v", "-Xcompiler=-fPIC,-fno-gnu-unique,-fno-threadsafe-statics")
_LINK = ("-shared", "-cudart=none", "-cudadevrt=none", "-nodlink", "-Xcompiler=-fPIC", "-Xlinker=-Bsymbolic")


@dataclasses.dataclass(frozen=True)
class Build:
    library: bytes
    ptx: str
    log: str  # the compiler's, with ptxas's report
    registers: dict[str, int]  # per thread, by kernel, as ptxas allotted them

    @property
    def resizes_registers(self) -> bool:
        return not re.search(r"setmaxnreg'? ignored", self.log)


def build(source: Source, flags: Sequence[str] = (), include: Sequence[Path] = ()) -> Build:
    """Compiling and linking are cached apart, so that a change to the runtime does not repeat a slow compile."""
    unit = dataclasses.replace(source, folders=(*source.folders, *include), extra_flags=(*flags, *_COMPILE))
    line, _, host_code = cached(unit, ".unit", _compile).read_bytes().partition(b"\n")
    facts = json.loads(line)
    # A weak definition of every CUDA call in the file, so that one which the runtime lacks fails by name, when made.
    refusals = _text("refusals.h") + "".join(f"REFUSE({name})\n" for name in facts.pop("calls"))
    linked_with = hashlib.sha256(_text("runtime.cpp").encode() + host_code).hexdigest()  # puts them into the key
    linked = Source(f"{refusals}// {linked_with}\n", source.arch, name="refusals.cpp", extra_flags=_LINK)
    library = cached(linked, ".sim", functools.partial(_link, host_code)).read_bytes()
    registers = {kernel: int(count) for kernel, count in _REGISTERS.findall(facts["log"])}
    return Build(library, facts["ptx"], facts["log"], registers)


@functools.cache
def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def _compile(source: Source, toolchain: Toolchain) -> bytes:
    """One line of JSON, then the object file."""
    with build_folder() as folder:
        host_code, log = run_nvcc_in(folder, source, toolchain, ["-c", "--keep"])
        ptx = _name_files(next(folder.glob("*.ptx")).read_text("utf-8", "replace"), source, folder, toolchain)
        undefined = processes.run(["nm", "-uP", "output"], cwd=folder)
    if undefined.returncode != 0:
        raise ToolchainError(f"nm ended with {undefined.returncode} on what nvcc built:\n{undefined.stderr}")
    facts = {"ptx": ptx, "log": log, "calls": _CUDA_SYMBOL.findall(undefined.stdout)}
    return json.dumps(facts).encode() + b"\n" + host_code


def _link(host_code: bytes, refusals: Source, toolchain: Toolchain) -> bytes:
    runtime = cached(Source(_text("runtime.cpp"), refusals.arch, name="runtime.cpp"), ".o", _compile_runtime)
    with build_folder() as folder:
        (folder / "host.o").write_bytes(host_code)
        (folder / "runtime.o").write_bytes(runtime.read_bytes())
        return run_nvcc_in(folder, refusals, toolchain, ["host.o", "runtime.o"])[0]


def _compile_runtime(source: Source, toolchain: Toolchain) -> bytes:
    return run_nvcc(source, toolchain, ["-c", "-Xcompiler=-fPIC,-fno-gnu-unique"])[0]


def _name_files(ptx: str, source: Source, folder: Path, toolchain: Toolchain) -> str:
    """Names the user's files as the user does, and blanks the toolkit's, whose lines help nobody."""

    def rename(match: re.Match[str]) -> str:
        path = match[2].encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")  # as in C
        in_toolkit = Path(path).resolve().is_relative_to(toolchain.root / "include") or "/targets/" in path
        name = "" if in_toolkit else re.sub(r'["\n]', "?", as_user_names(path, source, folder))
        return f'{match[1]}"{name}"'

    return re.sub(r'(\.file\s+\d+\s+)"([^"]*)"', rename, ptx)

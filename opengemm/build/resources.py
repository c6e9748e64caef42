"""What ptxas says that each kernel of a source uses."""

import contextlib
import re
from typing import NamedTuple

from opengemm import processes
from opengemm.build.cache import cached
from opengemm.build.compiler import run_nvcc
from opengemm.build.toolchain import Toolchain
from opengemm.codegen.source import Source

_ENTRY = re.compile(r"Compiling entry function '([^']+)'")


class Resources(NamedTuple):
    name: str
    registers: int  # of a thread, at launch
    static_shared_bytes: int
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int


def resources_of(source: Source) -> tuple[list[Resources], list[str]]:
    """Each kernel's, and the compiler's warnings."""
    log = cached(source, ".ptxas", _log).read_text(encoding="utf-8")
    _, *parts = _ENTRY.split(log)
    kernels = [_parse(symbol, text) for symbol, text in zip(parts[::2], parts[1::2], strict=True)]
    return kernels, [line.strip() for line in log.splitlines() if re.search(r"\bwarning\b[ #:]|Performance Loss", line)]


def _log(source: Source, toolchain: Toolchain) -> bytes:
    return run_nvcc(source, toolchain, ["-cubin", "-Xptxas=-v"])[1].encode()


def _parse(symbol: str, text: str) -> Resources:
    def amount(unit: str) -> int:
        match = re.search(rf"(\d+) {unit}", text)  # the first: those of functions that were not inlined follow
        return int(match[1]) if match else 0

    units = ("registers", "bytes smem", "bytes stack frame", "bytes spill stores", "bytes spill loads")
    return Resources(kernel_name(symbol), *map(amount, units))


def kernel_name(symbol: str) -> str:
    """A symbol in an anonymous namespace differs from one build to the next, and this does not."""
    with contextlib.suppress(OSError):
        symbol = processes.run(["c++filt", "-p", symbol]).stdout.strip() or symbol
    return symbol.replace("(anonymous namespace)::", "")

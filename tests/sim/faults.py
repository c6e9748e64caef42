"""Loads a kernel of tests/sim/kernels, whose `enum Fault` lists what can be planted in it."""

import functools
import re
from pathlib import Path

from opengemm import sim
from opengemm.codegen.source import Source
from opengemm.sim.host.library import load_source

_FOLDER = Path(__file__).with_name("kernels")
_HELPERS = Path(__file__).parent.parent / "probes" / "ptx.cuh"
SCHEDULES = [("early", 0), ("late", 0), ("random", 1), ("random", 2)]


class Kernel:
    def __init__(self, name, arch):
        self.source = Source((_FOLDER / name).read_text(), arch, {"ptx.cuh": _HELPERS.read_text()}, name)
        enum = re.search(r"enum Fault \{(.*?)\}", self.source.cu, re.DOTALL)
        self.faults = re.findall(r"\w+", enum[1]) if enum else []

    @functools.cache  # noqa: B019 (there are only a few kernels, and they live as long as the tests)
    def load(self, **settings):
        return load_source(self.source, sim.Settings(**settings))

    def check_place(self, error, fault):
        """The report must name a statement that is marked with this fault, if any is; else any line of the kernel."""
        lines = self.source.cu.splitlines()
        marked = {number for number, line in enumerate(lines, 1) if fault in line.partition("// <-")[2].split()}
        ends = [number for number, line in enumerate(lines, 1) if line.partition("//")[0].rstrip().endswith(";")]
        marked = {one for first in marked for one in range(first, 1 + min(end for end in ends if end >= first))}
        reported = {line.number for line in error.place if line.file == self.source.name}
        assert reported & marked if marked else reported, str(error)
        assert error.cta is not None and error.warp is not None
        assert f"{self.source.name}:{min(reported)}" in str(error)

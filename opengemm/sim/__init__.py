"""Runs CUDA files without a GPU: the real host launcher, and an interpreter for the PTX that nvcc makes.

host/          builds and loads a file, and stands in for the CUDA runtime
ptx/           reads PTX text, and lowers a kernel to a flat listing
instructions/  in C++: what each instruction does
machine/       in C++: the state that they act on, the scheduler, and the checks of ordering and poison
timing/        in C++: records what a sample of a launch does, and replays that against a table of rates
"""

from opengemm.sim.errors import SimulationError, UnsupportedError, WorkLimitError
from opengemm.sim.host.library import Library, load
from opengemm.sim.settings import ARCHITECTURES, Settings

__all__ = [
    "ARCHITECTURES",
    "Library",
    "Settings",
    "SimulationError",
    "UnsupportedError",
    "WorkLimitError",
    "load",
]

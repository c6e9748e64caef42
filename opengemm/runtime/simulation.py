"""Lets CPU tensors stand for a GPU's, by running kernels in the simulator."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from opengemm.spec.gpu import Gpu, gpu_of, local_device, parse_arch, typical_gpu

if TYPE_CHECKING:
    from opengemm.sim import Settings


class Simulation(NamedTuple):
    gpu: Gpu
    settings: "Settings"


_active: contextvars.ContextVar[Simulation | None] = contextvars.ContextVar("simulation", default=None)


@contextlib.contextmanager
def simulator(arch: str = "sm_100a", **settings: Any) -> Iterator[None]:
    """Within this block, in this thread, operators and `run_kernel` take CPU tensors.

    They run the real kernel for `arch`, by interpreting its PTX, and raise `opengemm.sim.SimulationError` for what
    a GPU would refuse, hang on or get right only by luck. Nothing is tuned. `settings` are those of
    `opengemm.sim.Settings`: seed, completion, sms, work_limit and strict.
    """
    from opengemm import sim  # programs that have a GPU need not pay for importing it

    gpu = typical_gpu(parse_arch(arch))
    if gpu.arch not in sim.ARCHITECTURES:
        raise ValueError(f"arch={arch!r}: the simulator runs {', '.join(sim.ARCHITECTURES)}")
    with standing_for(gpu, sim.Settings(**settings)):
        yield


@contextlib.contextmanager
def standing_for(gpu: Gpu, settings: Any = None) -> Iterator[None]:
    """With no settings, calls on CPU tensors can be rehearsed, and not run."""
    token = _active.set(Simulation(gpu, settings))
    try:
        yield
    finally:
        _active.reset(token)


def active_simulation() -> Simulation | None:
    return _active.get()


def gpu_behind(device: torch.device) -> Gpu | None:
    """The GPU, real or simulated, that runs kernels on this device's tensors."""
    if device.type == "cuda":
        return gpu_of(device)
    simulation = _active.get()
    return simulation.gpu if simulation and device.type == "cpu" else None


def current_device() -> torch.device:
    """Where this thread's kernels take their tensors."""
    device = torch.device("cpu") if active_simulation() else local_device()
    if device is None:
        raise RuntimeError("there is no GPU; without one, call within `with og.simulator(arch):`")
    return device

"""A function pointer and how to call it. Shared by call, tune, bench and check."""

import contextlib
import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opengemm.build.bundles import bundled_entry
from opengemm.build.cache import FrozenError, build_key
from opengemm.build.loader import load_library
from opengemm.codegen.render import JIT_ENTRY, jit_source
from opengemm.codegen.source import Source
from opengemm.runtime.simulation import active_simulation
from opengemm.runtime.torch_cuda import current_stream
from opengemm.spec.kernel import Config
from opengemm.spec.layout import Layout
from opengemm.spec.op import Op, Tensors
from opengemm.spec.problem import Call

_WORKSPACE_ALIGNMENT = 256
_MOST_SIMULATED_LIBRARIES = 16
_C_TYPES: dict[str, Any] = {"int64_t": ctypes.c_int64, "float": ctypes.c_float, "double": ctypes.c_double}


class LaunchError(RuntimeError):
    """CUDA refused a launch."""


@dataclass(frozen=True)
class Plan:
    """Immutable, and holds no tensor or workspace, so any thread, stream or graph may use it."""

    library: Any
    name: str
    entry: Any
    workspace_bytes: Any  # a C function of the call's sizes, or None
    takes_scalars: bool  # a fixed-shape entry has them built in

    def launch(self, device: torch.device, addresses: Sequence[int], scalars: Sequence[Any]) -> None:
        """Enqueues the kernel on the current stream of `device`, which must be the current device."""
        index = device.index
        if self.workspace_bytes is None:
            status = self.entry(*addresses, *scalars, current_stream(index))
        else:
            # Torch's allocator orders reuse by stream and keeps a graph's memory alive, so each call takes its own.
            workspace = torch.empty(self._workspace_size(scalars), dtype=torch.uint8, device=device)
            status = self.entry(*addresses, *scalars, workspace.data_ptr(), current_stream(index))
        if status:
            raise self.error(status)

    def run(self, call: Call[Any], tensors: Tensors) -> None:
        """`tensors` are those of `Op.layouts`, in that order."""
        device = next(iter(tensors.values())).device
        scalars = list(call.scalars.values()) if self.takes_scalars else []
        with torch.cuda.device(device.index) if device.type == "cuda" else contextlib.nullcontext():
            self.launch(device, [tensor.data_ptr() for tensor in tensors.values()], scalars)

    def zeroing(self) -> "Plan":
        """Through the entry that also writes zeros where an operator `leaves_gaps`."""
        entry = self.library[f"{self.name}_zeroing"]
        entry.argtypes, entry.restype = self.entry.argtypes, self.entry.restype
        return replace(self, entry=entry)

    def _workspace_size(self, scalars: Sequence[Any]) -> int:
        return int(self.workspace_bytes(*scalars[: len(self.workspace_bytes.argtypes)]))

    def error(self, status: int) -> LaunchError:
        if clear := getattr(self.library, "cudaGetLastError", None):
            clear()  # an edited or older entry may leave the error for torch's next call to find
        describe = getattr(self.library, "cudaGetErrorString", None)
        if describe is None:
            return LaunchError(f"the launch failed with CUDA error {status}")
        describe.restype = ctypes.c_char_p
        return LaunchError(f"the launch failed with CUDA error {status}: {describe(status).decode()}")


@dataclass(frozen=True)
class SimulatedPlan(Plan):
    """Runs at once, on CPU tensors, and tells the simulator which bytes the kernel may touch."""

    layouts: Mapping[str, Layout]

    def launch(self, device: torch.device, addresses: Sequence[int], scalars: Sequence[Any]) -> None:
        spans = zip(self.layouts.items(), addresses, strict=True)
        buffers = {name: (address, layout.span) for (name, layout), address in spans}
        arguments = [*addresses, *scalars]
        if self.workspace_bytes is not None:
            size = self._workspace_size(scalars)
            workspace = torch.empty(size + _WORKSPACE_ALIGNMENT, dtype=torch.uint8, device=device)
            arguments.append(workspace.data_ptr() + -workspace.data_ptr() % _WORKSPACE_ALIGNMENT)
            buffers["workspace"] = (arguments[-1], size)
        with self.library.buffers(buffers, poison=buffers.keys() & {"workspace"}):
            if status := self.entry(*arguments, None):
                raise self.error(status)

    def run(self, call: Call[Any], tensors: Tensors) -> None:
        Plan.run(replace(self, layouts={name: Layout.of(tensor) for name, tensor in tensors.items()}), call, tensors)


def c_scalars(op: Op[Any], call: Call[Any]) -> tuple[Any, ...]:
    """In the entry's own types, which saves ctypes a conversion at every launch."""
    return tuple(_C_TYPES[kind](call.scalars[name]) for name, kind in op.scalar_types(call).items())


def build_plan(op: Op[Any], call: Call[Any], config: Config, device: torch.device | None = None) -> Plan:
    """The plan for any call of this problem. For the CPU, it is the active simulator's."""
    try:
        return load_plan(jit_source(op, call, config), JIT_ENTRY, op, call, device)
    except FrozenError as error:
        raise FrozenError(f"no kernel for {op.name} {op.label(call)} with {config}: {error}") from None


def load_plan(
    source: Source, name: str, op: Op[Any], call: Call[Any], device: torch.device | None, takes_scalars: bool = True
) -> Plan:
    simulated = device is not None and device.type == "cpu"
    library = _simulated_library(source) if simulated else load_library(source)
    if not simulated and hasattr(library, bundled_entry(source)):
        name = bundled_entry(source)
    plan = bind_entry(library, source, name, op, call, takes_scalars)
    return SimulatedPlan(**vars(plan), layouts=op.layouts(call)) if simulated else plan


def bind_entry(library: Any, source: Source, name: str, op: Op[Any], call: Call[Any], takes_scalars: bool) -> Plan:
    try:
        entry = library[name]
    except AttributeError:
        raise ValueError(f'{source.name} exports no {name}; keep its extern "C" entry points as they were') from None
    layouts, scalars = op.layouts(call), op.scalar_types(call).values() if takes_scalars else ()
    workspace_bytes = getattr(library, f"{name}_workspace_bytes", None)
    if workspace_bytes is not None:
        workspace_bytes.argtypes = [ctypes.c_int64] * len(call.sizes)
        workspace_bytes.restype = ctypes.c_size_t
    entry.argtypes = [
        *[ctypes.c_void_p] * len(layouts),
        *(_C_TYPES[name] for name in scalars),
        *[ctypes.c_void_p] * (1 if workspace_bytes is None else 2),
    ]
    entry.restype = ctypes.c_int
    return Plan(library, name, entry, workspace_bytes, takes_scalars)


_simulated_libraries: dict[tuple[str, str, object], Any] = {}


def _simulated_library(source: Source) -> Any:
    from opengemm.sim.host.library import load_source

    simulation = active_simulation()
    if simulation is None:
        raise RuntimeError("kernels take CPU tensors only within `with og.simulator(arch):`")
    key = build_key(source), source.name, simulation.settings
    library = _simulated_libraries.get(key)
    if library is None:
        if len(_simulated_libraries) >= _MOST_SIMULATED_LIBRARIES:
            _simulated_libraries.clear()
        library = _simulated_libraries[key] = load_source(source, simulation.settings)
    return library

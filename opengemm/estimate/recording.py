"""Runs a C entry against the tracing runtime."""

from typing import Any, NamedTuple

import torch

from opengemm.codegen.render import JIT_ENTRY, jit_source
from opengemm.codegen.source import Source
from opengemm.runtime.plan import SimulatedPlan, bind_entry
from opengemm.sim import Library
from opengemm.sim.host.build import Build
from opengemm.sim.host.memory import Memory
from opengemm.sim.host.tracing import Recording, TracingRuntime
from opengemm.spec.kernel import Config
from opengemm.spec.layout import Layout
from opengemm.spec.op import Op
from opengemm.spec.problem import Call

_MOST_RANDOM_VALUES = 2**22


class Entry(NamedTuple):
    """A C function, and the call to make of it."""

    source: Source
    name: str
    op: Op[Any]
    call: Call[Any]
    takes_scalars: bool

    @classmethod
    def of(cls, op: Op[Any], call: Call[Any], config: Config) -> "Entry":
        return cls(jit_source(op, call, config), JIT_ENTRY, op, call, True)


def record(entry: Entry, built: Build, usable_sms: tuple[int, ...], seconds: float | None) -> list[Recording]:
    """One for each launch."""
    tensors = _tensors(entry.op, entry.call)
    runtime = TracingRuntime(built, entry.source.arch, usable_sms, seconds)
    plan = bind_entry(Library(built, runtime), *entry)
    SimulatedPlan(**vars(plan), layouts={}).run(entry.call, tensors)
    return runtime.recordings


def _tensors(op: Op[Any], call: Call[Any]) -> dict[str, torch.Tensor]:
    """Random, as `bench` has them. Large ones are slow to draw, so they are zeros unless they steer the kernel."""
    layouts = op.layouts(call)
    is_small = sum(layout.numel for name, layout in layouts.items() if name not in op.outputs) <= _MOST_RANDOM_VALUES
    values = (op.random_inputs if is_small else op.steering_inputs)(call, torch.Generator().manual_seed(0))
    return {name: _tensor(layout, values.get(name)) for name, layout in layouts.items()}


def _tensor(layout: Layout, values: torch.Tensor | None) -> torch.Tensor:
    """Its pages take no memory until they are written."""
    memory = Memory.allocate("", layout.misalignment + layout.span, poisoned=False).data[layout.misalignment :]
    tensor = torch.from_numpy(memory).view(layout.dtype).as_strided(layout.shape, layout.strides)
    if values is not None:
        distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in layout.strides)
        tensor[distinct] = values.view(layout.dtype)[distinct]
    return tensor

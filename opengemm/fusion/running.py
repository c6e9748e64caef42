"""Launches the kernels of one pass. A warm call allocates its results, and makes one C call for each kernel."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opengemm.build.cache import build_library, can_compile
from opengemm.codegen.render import jit_source
from opengemm.dispatch import eager
from opengemm.dispatch.arguments import require_memory, room_after
from opengemm.dispatch.rehearsal import current_rehearsal
from opengemm.expr.graph import Node
from opengemm.expr.sizes import value_of
from opengemm.ops.fused.body import alignment_of
from opengemm.ops.fused.cut import Cut
from opengemm.ops.fused.elements import strides_of
from opengemm.ops.fused.launches import launch_of
from opengemm.runtime.plan import Plan, c_scalars
from opengemm.runtime.torch_cuda import allocator, current_device
from opengemm.spec.gpu import Gpu
from opengemm.spec.layout import Layout
from opengemm.tuning.selection import untuned_config
from opengemm.tuning.tuner import compilers


class _Step(NamedTuple):
    made: list[tuple[int, Callable[[], Tensor]]]  # by slot
    plan: Plan | None  # None if there is nothing to sum, and the results are zeros
    pointers: list[tuple[int, int]]  # a slot, and an offset in bytes
    scalars: Sequence[Any]
    numbers: list[tuple[int, int]]  # where among those each run-time number goes
    freed: list[int]


class Runner:
    """For one set of sizes. Its slots hold the inputs, the outputs, and then what one kernel hands to another."""

    def __init__(self, cut: Cut, symbols: Mapping[str, int], gpu: Gpu, device: torch.device) -> None:
        self._graph, self._symbols, self._gpu, self._device = cut.graph, symbols, gpu, device
        self._launches = [launch_of(body, gpu.arch, symbols) for body in cut.kernels]
        written = [buffer for body in cut.kernels for buffer in body.written]
        buffers = dict.fromkeys([*cut.graph.inputs, *cut.graph.outputs, *written])
        self._slots = {buffer: slot for slot, buffer in enumerate(buffers)}
        self._layouts = [Layout(self._sizes(x.shape), self._sizes(strides_of(x)), x.dtype) for x in cut.graph.inputs]
        self._spans = [layout.span for layout in self._layouts]
        self._blank = [None] * (len(buffers) - len(self._spans))
        self._results = slice(len(self._spans), len(self._spans) + len(cut.graph.outputs))
        self._gpu_index = device.index if device.type == "cuda" else None
        self._steps: list[_Step] | None = None

    def _sizes(self, sizes: Sequence[Any]) -> tuple[int, ...]:
        return tuple(value_of(size, self._symbols) for size in sizes)

    def __call__(self, inputs: Sequence[Tensor], numbers: Sequence[float]) -> list[Any]:
        if self._gpu_index is not None and self._gpu_index != current_device():
            with torch.cuda.device(self._gpu_index):
                return self(inputs, numbers)
        addresses: list[Any] = []
        for tensor, span in zip(inputs, self._spans, strict=True):
            addresses.append(address := tensor.data_ptr())
            if span > (
                room_after(tensor) if tensor.storage_offset() else address and tensor.untyped_storage().nbytes()
            ):
                require_memory(**{node.name: each for node, each in zip(self._graph.inputs, inputs, strict=True)})
        held, device = [*inputs, *self._blank], self._device
        addresses += self._blank
        for made, plan, pointers, scalars, places, freed in self._steps or self._planned():
            for slot, allocate in made:
                tensor = held[slot] = allocate() if plan else allocate().zero_()
                addresses[slot] = tensor.data_ptr()
            if places:
                scalars = list(scalars)
                for place, number in places:
                    scalars[place] = numbers[number]
            if plan:
                plan.launch(device, [addresses[slot] + offset for slot, offset in pointers], scalars)
            for slot in freed:
                held[slot] = None
        return held[self._results]

    def conformed(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Copies those that lie otherwise than they were traced, as a gradient or an offloaded tensor may."""
        return [
            tensor if _lies_as(tensor, layout, node) else _copied(tensor, layout)
            for tensor, layout, node in zip(inputs, self._layouts, self._graph.inputs, strict=True)
        ]

    def _planned(self) -> list[_Step]:
        if (rehearsal := current_rehearsal()) and self in rehearsal.recipes:
            return rehearsal.recipes[self]
        self._build_together()
        last_use = {buffer: launch for launch in self._launches for buffer, _ in launch.pointers}
        steps, is_settled = [], True
        for launch in self._launches:
            body, op, call, pointers, scalars = launch
            plan, settled = (
                eager.plan_for(op, call, self._gpu, self._device, None) if op.has_work(call) else (None, True)
            )
            is_settled &= settled
            freed = [self._slots[x] for x, user in last_use.items() if user is launch and x not in self._graph.outputs]
            steps.append(
                _Step(
                    [(self._slots[x], allocator(self._sizes(x.shape), x.dtype, self._device)) for x in body.written],
                    plan,
                    [
                        (self._slots[x], offset.evaluated({}, self._symbols) * x.dtype.itemsize)
                        for x, offset in pointers
                    ],
                    c_scalars(op, call) if settled else tuple(call.scalars.values()),
                    [(place, each.attrs[0]) for place, each in enumerate(scalars) if isinstance(each, Node)],
                    freed,
                )
            )
        self._steps = steps if is_settled else None
        if rehearsal:
            rehearsal.recipes[self] = steps
        return steps

    def _build_together(self) -> None:
        """So that a first call waits for one round of compilers. Planning reports what fails."""
        new = [
            x for x in self._launches if x.op.has_work(x.call) and not eager.is_planned(x.call.problem, self._device)
        ]
        if len(new) > 1 and self._gpu_index is not None and can_compile(self._gpu.arch) and not current_rehearsal():
            with compilers() as pool:
                sources = (jit_source(op, call, untuned_config(op, call.problem, self._gpu)) for _, op, call, *_ in new)
                for build in [pool.submit(build_library, source) for source in sources]:
                    with contextlib.suppress(Exception):
                        build.result()


def _lies_as(tensor: Tensor, layout: Layout, node: Node) -> bool:
    strides = tensor.stride()
    is_same = strides == layout.strides or all(
        size == 1 or a == b for size, a, b in zip(layout.shape, strides, layout.strides, strict=True)
    )
    return is_same and not (tensor.is_neg() or tensor._is_zerotensor() or tensor.data_ptr() % alignment_of(node))


def _copied(tensor: Tensor, layout: Layout) -> Tensor:
    copy = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=tensor.device)
    distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in layout.strides)
    copy[distinct].copy_(tensor[distinct])
    return copy

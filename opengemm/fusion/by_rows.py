"""A function that treats each row by itself, so that one trace serves any number of rows.

`og.fuse` traces again for each new number, and watches all that its function reads. A model's layers meet new
lengths all the time, and a probe has already shown what they compute.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from opengemm.dispatch.routing import DISPATCHER, way_for
from opengemm.expr.sizes import is_fixed
from opengemm.fusion.arguments import flattened
from opengemm.fusion.calls import Call, described
from opengemm.fusion.function import autocast_state
from opengemm.fusion.specialising import Specialiser, Traced, sizes_in
from opengemm.runtime.simulation import active_simulation
from opengemm.spec.layout import ALIGNMENT

_TRACED_ROWS = 13  # which is unlikely to be another axis's size
_MOST_CALLS = 1024


class FusedByRows:
    """`function` takes only tensors, of which the first `by_row` have the rows as their first axis."""

    def __init__(self, function: Callable[..., Any], by_row: int) -> None:
        self.function, self._by_row = function, by_row
        self._specialiser = Specialiser(function)
        self._traces: dict[tuple[Any, ...], Traced] = {}
        self._calls: dict[tuple[Any, ...], Call] = {}

    def __reduce__(self) -> Any:
        return type(self), (self.function, self._by_row)

    def __call__(self, *tensors: Tensor) -> Any:
        settings = torch.is_grad_enabled(), _is_any_autocast_enabled() and autocast_state()
        is_watched = way_for(tensors) == DISPATCHER
        key = settings, is_watched, active_simulation(), *map(described, tensors)
        if (call := self._calls.get(key)) is None:
            traced = self._traced(tensors, settings)
            symbols = sizes_in(traced.trace.graph, [tensors[x] for x in traced.trace.places], traced.trace.symbols)
            traced = traced._replace(trace=traced.trace._replace(symbols=symbols))
            if len(self._calls) >= _MOST_CALLS:
                self._calls.clear()
            call = self._calls[key] = Call(traced, symbols if is_watched else None)
        return call.run(list(tensors), [])

    def _traced(self, tensors: Sequence[Tensor], settings: object) -> Traced:
        examples = [*map(_with_traced_rows, tensors[: self._by_row]), *tensors[self._by_row :]]
        key = settings, *map(described, examples)
        if key not in self._traces:
            self._traces[key] = self._specialiser.traced(*flattened((tuple(examples), {})))
        trace = self._traces[key].trace
        if any(place < self._by_row and is_fixed(x.shape[0]) for place, x in zip(trace.places, trace.graph.inputs)):  # noqa: B905
            return self._specialiser.traced(*flattened((tuple(tensors), {})))
        return self._traces[key]


def _with_traced_rows(tensor: Tensor) -> Tensor:
    """It lies as `tensor` does. The stride of an axis of one is never followed, so it gets the dense one."""
    shape = _TRACED_ROWS, *tensor.shape[1:]
    dense = torch.empty(shape, device="meta").stride()
    strides = [
        own if size > 1 else usual for size, own, usual in zip(tensor.shape, tensor.stride(), dense, strict=True)
    ]
    offset = tensor.data_ptr() % ALIGNMENT // tensor.itemsize
    span = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    memory = torch.empty(offset + span, dtype=tensor.dtype, device=tensor.device)
    return memory.as_strided(shape, strides, offset).requires_grad_(tensor.requires_grad)

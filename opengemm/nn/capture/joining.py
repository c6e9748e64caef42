"""Linear layers that take the same input, such as those of queries, keys and values, as one product.

Their weights are moved side by side. Each keeps a storage of its own, so no memory is added and saving sees no change.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from opengemm.dispatch.rehearsal import current_rehearsal
from opengemm.nn import probing
from opengemm.nn.linear import LinearBase
from opengemm.nn.trials import move_for_good

Siblings = list[list[LinearBase]]

_BY_ROW, _BY_BLOCK = {"weight", "bias", "weight_codes"}, {"weight_scales", "weight_factors"}
_FLOAT_ROWS, _CODED_ROWS = 16, 128  # which keep results aligned, and scales in whole blocks

_wholes: "weakref.WeakValueDictionary[tuple[torch.device, int], torch.UntypedStorage]" = weakref.WeakValueDictionary()


def find_siblings(model: Module, run: Callable[[], object]) -> Siblings:
    """The groups of layers that can be joined, and to which `run` gives one tensor."""
    groups: dict[tuple[Any, ...], list[LinearBase]] = {}
    inputs: dict[LinearBase, Tensor] = {}  # which keeps their ids their own

    def observed(layer: LinearBase, input: Tensor) -> Tensor:
        if layer not in inputs:
            inputs[layer] = input
            groups.setdefault((id(input), input._version, _kind(layer)), []).append(layer)
        return type(layer).forward(layer, input)

    layers = [each for each in model.modules() if isinstance(each, LinearBase) and _can_join(each)]
    with _forwards({layer: functools.partial(observed, layer) for layer in layers}):
        run()
    return [group for group in groups.values() if len(group) > 1]


class Joined:
    def __init__(self, groups: Siblings) -> None:
        self._products = [JoinedProduct(group) for group in groups]
        self.follow_factors()

    def in_place_of_layers(self) -> contextlib.AbstractContextManager[None]:
        """Within it, the first call of a group's layers makes the results of all."""
        return _forwards({x: functools.partial(each.result, x) for each in self._products for x in each.layers})

    def follow_factors(self) -> None:
        """A layer's only factor is copied for each of its rows. Loading a state dict may have changed it since."""
        for product in self._products:
            for copies, factor in product.repeated:
                copies.copy_(factor)


class JoinedProduct:
    def __init__(self, layers: Sequence[LinearBase]) -> None:
        self.layers, first = layers, layers[0]
        self._sizes: list[Any] = [each.out_features for each in layers]
        self.repeated: list[tuple[Tensor, Tensor]] = []
        tensors = {name: self._whole_of([_tensors(x)[name] for x in layers]) for name in _tensors(first)}
        self._whole = probing.shell_of(
            first,
            _parameters={name: tensors.get(name, x) for name, x in first._parameters.items()},
            _buffers={name: tensors.get(name, x) for name, x in first._buffers.items()},
        )
        if first._encoding:
            self._whole._encoding = first._encoding._replace(shape=(sum(self._sizes), first._encoding.shape[1]))
        self._input: Tensor | None = None
        self._results: dict[LinearBase, Tensor] = {}

    def result(self, layer: LinearBase, input: Tensor) -> Tensor:
        if input is not self._input or layer not in self._results:
            parts = self._whole.forward(input).split(self._sizes, -1)
            self._input, self._results = input, dict(zip(self.layers, parts, strict=True))
        return self._results.pop(layer)

    def _whole_of(self, parts: Sequence[Tensor]) -> Tensor:
        if parts[0].ndim:
            return _side_by_side(parts)
        by_row = parts[0].new_empty(sum(self._sizes), 1)
        self.repeated += zip(by_row.split(self._sizes), parts, strict=True)
        return by_row


@contextlib.contextmanager
def _forwards(functions: Mapping[LinearBase, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """For this thread alone."""
    thread = threading.get_ident()

    def forward(layer: LinearBase, input: Tensor) -> Tensor:
        return functions[layer](input) if threading.get_ident() == thread else type(layer).forward(layer, input)

    try:
        for layer in functions:
            vars(layer)["forward"] = functools.partial(forward, layer)
        yield
    finally:
        for layer in functions:
            vars(layer).pop("forward", None)


def _tensors(layer: LinearBase) -> dict[str, Tensor]:
    held = {**layer._parameters, **layer._buffers}
    return {name: each for name, each in held.items() if each is not None and name != "weight_format"}


def _can_join(layer: LinearBase) -> bool:
    if not isinstance(layer, torch.nn.Linear) or layer._tied_to or (layer.format and not layer._encoding):
        return False
    tensors, rows = _tensors(layer), layer.out_features
    is_movable = all(x.is_contiguous() and not x.is_inference() for x in tensors.values())
    is_aligned = all(x.nbytes % 32 == 0 for name, x in tensors.items() if name != "weight_factors")
    is_by_row = all(name in _BY_BLOCK or (name in _BY_ROW and x.shape[:1] == (rows,)) for name, x in tensors.items())
    return is_movable and is_aligned and is_by_row and rows % (_CODED_ROWS if layer._encoding else _FLOAT_ROWS) == 0


def _kind(layer: LinearBase) -> tuple[Any, ...]:
    encoding = layer._encoding and layer._encoding._replace(shape=(0, 0))
    return encoding, *((name, each.dtype, each.ndim, each.shape[1:]) for name, each in _tensors(layer).items())


def _side_by_side(tensors: Sequence[Tensor]) -> Tensor:
    """All their rows. They are moved only if they do not lie so already."""
    first = tensors[0]
    shape = sum(map(len, tensors)), *first.shape[1:]
    starts = [sum(each.nbytes for each in tensors[:place]) for place in range(len(tensors) + 1)]
    memory = _wholes.get((first.device, first.data_ptr()))
    addresses = [each.data_ptr() - first.data_ptr() for each in tensors]
    if memory is None or [*addresses, memory.nbytes()] != starts:
        memory = first.new_empty(shape).untyped_storage()
        _wholes[first.device, memory.data_ptr()] = memory
        rehearsal = current_rehearsal()
        for tensor, start in zip(tensors, starts, strict=False):
            moved = first.new_empty(0).set_(memory[start : start + tensor.nbytes]).view(tensor.shape)
            move_for_good(tensor, moved if rehearsal and rehearsal.is_blank else moved.copy_(tensor))
    return first.new_empty(0).set_(memory).view(shape)

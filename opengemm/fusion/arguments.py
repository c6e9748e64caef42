"""Takes a call's arguments apart into tensors, numbers and the rest, and puts results together."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opengemm.formats.weights import QuantizedWeight
from opengemm.spec.layout import ALIGNMENT, Layout

LEAF = "leaf"


class Spec(NamedTuple):
    """All that a trace knows of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    alignment: int
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        is_real = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta
        start = tensor.data_ptr() if is_real else example_of(tensor.storage_offset()) * tensor.dtype.itemsize
        shape, strides = (tuple(map(example_of, each)) for each in (tensor.shape, tensor.stride()))
        return cls(shape, strides, tensor.dtype, tensor.device, math.gcd(start, ALIGNMENT), tensor.requires_grad)

    def resized(self, shape: Sequence[int]) -> "Spec":
        """Dense, unless it keeps its shape."""
        shape = tuple(shape)
        return (
            self
            if shape == self.shape
            else self._replace(shape=shape, strides=Layout.contiguous(shape, self.dtype).strides)
        )


def example_of(size: Any) -> Any:
    """What a size or a number was when torch.compile began its trace. Asking adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _flatten(value: Any, leaves: list[Any]) -> Any:
    """Adds the leaves to the list, and returns what `rebuild` needs, which is hashable."""
    kind = type(value)
    if kind is QuantizedWeight:
        return kind, (value.format, value.shape), _flatten((value.data, value.scales, value.factors), leaves)
    if isinstance(value, dict):
        return kind, tuple(value), tuple(_flatten(each, leaves) for each in value.values())
    if isinstance(value, tuple | list):
        return kind, None, tuple(_flatten(each, leaves) for each in value)
    leaves.append(value)
    return LEAF


def flattened(value: Any) -> tuple[Any, list[Any]]:
    leaves: list[Any] = []
    return _flatten(value, leaves), leaves


def rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is LEAF:
        return next(leaves)
    kind, keys, parts = structure
    if kind is QuantizedWeight:
        return QuantizedWeight(*keys, *rebuild(parts, leaves))
    values = [rebuild(part, leaves) for part in parts]
    if keys is not None:
        return kind(dict(zip(keys, values, strict=True)))
    return kind(*values) if hasattr(kind, "_fields") else kind(values)


def leaf_names(structure: Any, name: str) -> list[str]:
    if structure is LEAF:
        return [name]
    kind, keys, parts = structure
    if kind is QuantizedWeight:
        return [f"{name}_{part}" for part in ("data", "scales", "factors")]
    labels = keys or getattr(kind, "_fields", range(len(parts)))
    return [each for label, part in zip(labels, parts, strict=True) for each in leaf_names(part, f"{name}_{label}")]

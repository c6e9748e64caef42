"""Views, which can be read and written through, and the operators that join or rearrange tensors."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import leaky_relu

from opengemm.expr.builder import Builder, with_size
from opengemm.expr.graph import Node
from opengemm.fusion.aten.rules import RULES, Lowerer, axes_of, axis_of, rule
from opengemm.fusion.refusals import Unsupported

_LONGEST_REVERSED = 16


class View(NamedTuple):
    read: Callable[[Node], Node]
    write: Callable[[Node, Node], Node] | None  # from the old whole and the view's new value, the new whole


def _reshaped(b: Lowerer, *_: Any) -> list[View]:
    shape = b.shape
    return [View(lambda x: b.reshape(x, shape), lambda whole, new: b.reshape(new, whole.shape))]


def _permuted(b: Lowerer, x: Node, dims: Sequence[int]) -> list[View]:
    order = [axis_of(x, dim) for dim in dims]
    back = [order.index(axis) for axis in range(len(order))]
    return [View(lambda x: b.permute(x, order), lambda whole, new: b.permute(new, back))]


def _transposed(b: Lowerer, x: Node, first: int = 0, second: int = -1) -> list[View]:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return _permuted(b, x, [swap.get(axis, axis) for axis in range(len(x.shape))])


def _range(x: Node, dim: int, start: int | None, end: int | None, step: int) -> range:
    return range(x.shape[dim])[start:end:step]


def _sliced(b: Lowerer, x: Node, dim: int, start: int | None, end: int | None, step: int) -> list[View]:
    axis, taken = axis_of(x, dim), _range(x, dim, start, end, step)
    return [
        View(
            lambda x: b.slice(x, axis, taken.start, len(taken), step),
            lambda whole, new: b.overwrite(whole, new, axis, taken.start, step),
        )
    ]


def _selected(b: Lowerer, x: Node, dim: int, index: int) -> list[View]:
    return _sliced(b, x, dim, index, index + 1 or None, 1) + _reshaped(b)


def _expanded(b: Lowerer, x: Node, *_: Any) -> list[View]:
    shape = b.shape
    return _reshaped(b) if x.numel == b.expand(x, shape).numel else [View(lambda x: b.expand(x, shape), None)]


def _broadcast_in_dim(b: Lowerer, x: Node, shape: Sequence[int], dims: Sequence[int]) -> list[View]:
    padded = [x.shape[dims.index(axis)] if axis in dims else 1 for axis in range(len(shape))]
    return [View(lambda x: b.expand(b.reshape(x, padded), shape), None)]


def windows(b: Builder, x: Node, axis: int, size: int, step: int, count: int, spacing: int = 1) -> Node:
    """With an axis for the windows in place of `axis`, and then one for the elements of each."""
    shape = (*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    if size == step and spacing == 1:
        return b.reshape(b.slice(x, axis, 0, count * size), shape)
    columns = (b.slice(x, axis, place * spacing, count, step) for place in range(size))
    return b.cat([b.reshape(column, with_size(shape, axis + 1, 1)) for column in columns], axis + 1)


def _unfolded(b: Lowerer, x: Node, dim: int, size: int, step: int) -> list[View]:
    axis, count = axis_of(x, dim), b.shape[axis_of(x, dim)]
    order = [*range(axis + 1), *range(axis + 2, len(x.shape) + 1), axis + 1]
    return [View(lambda x: b.permute(windows(b, x, axis, size, step, count), order), None)]


_RESHAPES = "view _unsafe_view _reshape_alias squeeze unsqueeze alias detach view_of split_dim collapse_view"
VIEWS: dict[str, Callable[..., list[View]]] = {
    **dict.fromkeys(_RESHAPES.split(), _reshaped),
    "permute": _permuted,
    "t": _transposed,
    "transpose.int": _transposed,
    "transpose.default": _permuted,  # of torch's primitives
    "slice.Tensor": _sliced,
    "select.int": _selected,
    "expand": _expanded,
    "broadcast_in_dim": _broadcast_in_dim,
    "unfold": _unfolded,
}


def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [x.narrow(dim, end - size, size) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


# Torch's own decompositions of these go through as_strided, or write noise.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "split_with_sizes": _split,
    "rrelu_with_noise": lambda x, noise, low=1 / 8, high=1 / 3, *_: leaky_relu(x, (low + high) / 2),  # in eval mode
    "unbind": lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
}
RULES["reshape"] = lambda b, x, *_: b.reshape(x, b.shape)


@rule("cat")
def _cat(b: Lowerer, pieces: Sequence[Node], dim: int) -> Node:
    return b.cat([b.cast(piece, b.dtype) for piece in pieces], dim % len(b.shape))


@rule("stack")
def _stack(b: Lowerer, pieces: Sequence[Node], dim: int) -> Node:
    return _cat(b, [b.reshape(piece, with_size(b.shape, dim % len(b.shape), 1)) for piece in pieces], dim)


@rule("slice_scatter")
def _slice_scatter(b: Lowerer, x: Node, part: Node, dim: int, start: int | None, end: int | None, step: int) -> Node:
    return b.overwrite(x, b.cast(part, b.dtype), axis_of(x, dim), _range(x, dim, start, end, step).start, step)


@rule("select_scatter")
def _select_scatter(b: Lowerer, x: Node, part: Node, dim: int, index: int) -> Node:
    return _slice_scatter(b, x, b.reshape(part, with_size(x.shape, axis_of(x, dim), 1)), dim, index, None, 1)


@rule("constant_pad_nd")
def _pad(b: Lowerer, x: Node, pads: Sequence[int], value: float) -> Node:
    for axis, before, after in zip(reversed(range(len(x.shape))), pads[::2], pads[1::2], strict=False):
        x = padded(b, x, axis, before, after, value)
    return x


def padded(b: Builder, x: Node, axis: int, before: int, after: int, value: float) -> Node:
    """A negative amount is cut off."""
    kept = b.slice(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    first, last = (b.full(with_size(x.shape, axis, max(size, 0)), value, x.dtype) for size in (before, after))
    return b.cat([first, kept, last], axis)


@rule("repeat")
def _repeat(b: Lowerer, x: Node, times: Sequence[int]) -> Node:
    sizes = (*[1] * len(times), *x.shape)[-len(times) :]
    spaced = b.reshape(x, [each for size in sizes for each in (1, size)])
    return b.reshape(b.expand(spaced, [each for pair in zip(times, sizes, strict=True) for each in pair]), b.shape)


@rule("roll")
def _roll(b: Lowerer, x: Node, shifts: Sequence[int], dims: Sequence[int]) -> Node:
    x = x if dims else b.reshape(x, [x.numel])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        axis, cut = axis_of(x, dim), -shift % x.shape[dim]
        x = b.cat([b.slice(x, axis, cut, x.shape[dim] - cut), b.slice(x, axis, 0, cut)], axis)
    return b.reshape(x, b.shape)


@rule("flip")
def _flip(b: Lowerer, x: Node, dims: Sequence[int]) -> Node:
    for axis in axes_of(x, dims) if dims else ():
        if x.shape[axis] > _LONGEST_REVERSED:
            raise Unsupported(f"it reverses {x.shape[axis]} elements, and the most is {_LONGEST_REVERSED}")
        x = b.cat([b.slice(x, axis, place, 1) for place in reversed(range(x.shape[axis]))], axis)
    return x

"""Makes the nodes of tensors, with their shapes, in the few forms that kernels are generated from."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from opengemm.expr.functions import COMPARISONS, FUNCTIONS
from opengemm.expr.graph import VIEWS, Node, Nodes
from opengemm.expr.sizes import Size

Operand = Node | float | int | bool
_EXPONENTIAL = ("peak", "exp_sum")
_LONGEST_LONE_ROW = 2**18  # a tensor that is one longer row is reduced by many CTAs
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which references work."""
    return torch.float64 if dtype.is_floating_point else dtype


def common_type(*operands: Operand) -> torch.dtype:
    """Enough to compute in, for steps whose type torch does not give."""
    types = [each.dtype if isinstance(each, Node) else type(each) for each in operands]
    if floats := [each for each in operands if isinstance(each, Node) and each.dtype.is_floating_point]:
        return max(floats, key=lambda each: (each.op != "constant", each.dtype.itemsize)).dtype
    if float in types:
        return torch.float32
    return types[0] if len(set(types)) == 1 and isinstance(types[0], torch.dtype) else torch.int64


class Builder(Nodes):
    def constant(self, value: Any, dtype: torch.dtype) -> Node:
        kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
        return self.make("constant", (), (kind(value),), (), torch.float32 if kind is float else dtype)

    def full(self, shape: Sequence[Size], value: Any, dtype: torch.dtype) -> Node:
        return self.expand(self.cast(self.constant(value, dtype), dtype), shape)

    def iota(self, shape: Sequence[Size], axis: int) -> Node:
        """The position along an axis, ready to broadcast."""
        count = self.make("iota", (), (len(self),), (shape[axis],), torch.int64)  # each may have a size of its own
        return self.reshape(count, [size if each == axis % len(shape) else 1 for each, size in enumerate(shape)])

    def count(self, x: Node, axes: Sequence[int]) -> Node:
        """The number of elements along these axes. It becomes a `size` once it is known which are run-time."""
        return self.make("count", (x,), tuple(axes), (), torch.float32)

    def cast(self, x: Node, dtype: torch.dtype, rounds: bool = False) -> Node:
        if x.dtype == dtype:
            return x
        narrows = rounds and dtype.is_floating_point and dtype.itemsize < 4
        if narrows and x.op == "cast" and x.args[0].op in ("input", "narrow") and x.args[0].dtype == dtype:
            return x.args[0]
        return self.make("narrow" if narrows else "cast", (x,), (), x.shape, dtype)

    def apply(self, name: str, *operands: Operand, dtype: torch.dtype | None = None) -> Node:
        """A pointwise function. `dtype` is what it computes in, and but for a comparison what it gives."""
        values = operands[1:] if name == "where" else operands
        dtype = dtype or common_type(*values)
        args = [self._as_operand(each, dtype) for each in values]
        if name == "where":
            args.insert(0, self._as_operand(operands[0], torch.bool))
        shape, result = broadcast(*(arg.shape for arg in args)), torch.bool if name in COMPARISONS else dtype
        if None not in (known := [constant_in(arg) for arg in args]):
            tensors = (
                torch.tensor(x, dtype=wide_type(arg.dtype), device="cpu") for x, arg in zip(known, args, strict=True)
            )
            return self.full(shape, FUNCTIONS[name].reference(*tensors).item(), result)
        if name in _NEUTRAL and known[1] == _NEUTRAL[name]:
            return self.expand(self.cast(args[0], result), shape)
        if name in ("add", "mul") and known[0] == _NEUTRAL[name]:
            return self.expand(self.cast(args[1], result), shape)
        return self.make(name, args, (), shape, result)

    def _as_operand(self, operand: Operand, dtype: torch.dtype) -> Node:
        if not isinstance(operand, Node):
            return self.constant(operand, dtype)
        return operand if operand.dtype.is_floating_point and dtype.is_floating_point else self.cast(operand, dtype)

    def reshape(self, x: Node, shape: Sequence[Size]) -> Node:
        x = x.args[0] if x.op == "reshape" and tuple(shape) != x.shape else x
        return x if tuple(shape) == x.shape else self.make("reshape", (x,), (), shape, x.dtype)

    def expand(self, x: Node, shape: Sequence[Size]) -> Node:
        x = x.args[0] if x.op == "expand" and tuple(shape) != x.shape else x
        return x if tuple(shape) == x.shape else self.make("expand", (x,), (), shape, x.dtype)

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        if x.op == "permute":
            x, order = x.args[0], [x.attrs[axis] for axis in order]
        shape, moved = [x.shape[axis] for axis in order], [axis for axis in order if x.shape[axis] != 1]
        return self.reshape(x, shape) if moved == sorted(moved) else self.make("permute", (x,), order, shape, x.dtype)

    def transposed(self, x: Node) -> Node:
        last = len(x.shape) - 1
        return self.permute(x, [*range(last - 1), last, last - 1])

    def slice(self, x: Node, axis: int, start: int, length: int, step: int = 1) -> Node:
        if length == x.shape[axis]:
            return x
        return self.make("slice", (x,), (axis, start, step), with_size(x.shape, axis, length), x.dtype)

    def cat(self, pieces: Sequence[Node], axis: int) -> Node:
        pieces = [piece for piece in pieces if piece.numel != 0] or pieces[:1]
        if len(pieces) == 1:
            return pieces[0]
        shape = with_size(pieces[0].shape, axis, sum(piece.shape[axis] for piece in pieces))
        return self.make("cat", pieces, (axis,), shape, pieces[0].dtype)

    def overwrite(self, x: Node, part: Node, axis: int, start: int, step: int = 1) -> Node:
        """`x`, with `part` in place of one of its slices."""
        size, length = x.shape[axis], part.shape[axis]
        if step == 1 or length <= 1:
            end = start + length
            return self.cat([self.slice(x, axis, 0, start), part, self.slice(x, axis, end, size - end)], axis)
        # As rows of `step`, of which it takes one column.
        if padding := -size % step:
            x = self.cat([x, self.full(with_size(x.shape, axis, padding), 0, x.dtype)], axis)
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        rows = self.reshape(x, (*before, x.shape[axis] // step, step, *after))
        column = self.slice(rows, axis + 1, start % step, 1)
        column = self.overwrite(column, self.reshape(part, (*before, length, 1, *after)), axis, start // step)
        return self.slice(self.reshape(self.overwrite(rows, column, axis + 1, start % step), x.shape), axis, 0, size)

    def reduce(self, kind: str, x: Node, axes: Sequence[int]) -> Node:
        """Keeps the axes, with size 1. Sums of floats stay in f32."""
        named, axes = sorted(axes), sorted(axis for axis in axes if x.shape[axis] != 1)
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        kept = [axis for axis, size in enumerate(shape) if size != 1]
        last = [axis for axis in axes if not kept or axis > kept[-1]]
        # Where nothing is kept, it may be a lone row, or the run-time rows of a loss.
        is_lone_row = named[-1:] == [len(shape) - 1] and (named[0] > 0 or (kind in _EXPONENTIAL and len(axes) == 1))
        is_row = last == axes and (kept or (is_lone_row and x.numel <= _LONGEST_LONE_ROW))
        if (
            not kept
            and last == [len(shape) - 1]
            and x.numel > _LONGEST_LONE_ROW
            and (cols := math.gcd(x.numel, 1024)) > 1
        ):
            return self.reshape(self.reduce(kind, self.reshape(x, (x.numel // cols, cols)), [0, 1]), shape)
        if kind in _EXPONENTIAL and not (axes and is_row):
            limit = torch.finfo(torch.float32).max
            peak = self.apply("minimum", self.apply("maximum", self.reduce("max", x, axes), -limit), limit)
            return peak if kind == "peak" else self.reduce("sum", self.apply("exp", self.apply("sub", x, peak)), axes)
        if not axes:
            return x
        if not is_row and (inner := last if kept else axes[1:][-1:]):
            return self.reduce(kind, self.reduce(kind, x, inner), axes[: -len(inner)])
        dtype = torch.float32 if x.dtype.is_floating_point else x.dtype
        if is_row:
            return self.make("reduce", (x,), (kind, "last", len(x.shape) - axes[0]), shape, dtype)
        if kept and axes[-1] > kept[0]:
            moved = self.permute(x, [*axes, *(axis for axis in range(len(shape)) if axis not in axes)])
            return self.reshape(self.reduce(kind, moved, range(len(axes))), shape)
        return self.make("reduce", (x,), (kind, "first", axes[-1] + 1), shape, dtype)

    def product(self, a: Node, b: Node, format: str, dtype: torch.dtype, **others: Node) -> Node:
        shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2])
        return self.make("product", (a, b, *others.values()), (format, *others), shape, dtype)


def broadcast(*shapes: Sequence[Size]) -> tuple[Size, ...]:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(reversed([next((size for size in sizes if size != 1), 1) for sizes in columns]))


def with_size(shape: Sequence[Size], axis: int, size: Size) -> tuple[Size, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def constant_in(node: Node) -> Any:
    """The value of every element, or None if that is not known."""
    while node.op in VIEWS or (node.op == "cast" and node.dtype.is_floating_point):
        node = node.args[0]
    return node.attrs[0] if node.op == "constant" else None


def reduced_axes(node: Node) -> range:
    _, end, count, *_ = node.attrs
    return range(count) if end == "first" else range(len(node.shape) - count, len(node.shape))


def reduced_size(node: Node) -> Size:
    return math.prod(node.args[0].shape[axis] for axis in reduced_axes(node))

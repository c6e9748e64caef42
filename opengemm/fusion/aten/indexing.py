"""Picking one element of each row, as a loss does with its label, and putting one there."""

import math
from collections.abc import Sequence

from opengemm.expr.builder import Operand, constant_in, with_size
from opengemm.expr.graph import Node
from opengemm.fusion.aten.rules import Lowerer, axis_of, rule
from opengemm.fusion.refusals import Unsupported

_ONE_PER_ROW = "only one element of each row can be picked by an index, as in x.gather(-1, labels[..., None])"


def _varies(node: Node, rank: int, axis: int) -> bool:
    while node.op == "expand":
        node = node.args[0]
    return (*[1] * rank, *node.shape)[axis - rank] != 1


def _at_first(b: Lowerer, node: Node, shape: Sequence[int], axis: int) -> Node:
    """Of a node that is the same all along this axis."""
    while node.op == "expand":
        node = node.args[0]
    return b.expand(node, with_size(shape, axis, 1))


def _is_valid(b: Lowerer, index: Node, size: int) -> Node:
    return b.apply("and", b.apply("ge", index, 0), b.apply("lt", index, size))


def picked(b: Lowerer, x: Node, axis: int, index: Node) -> Node:
    """NaN where the index names no element."""
    if index.shape != with_size(x.shape, axis, 1) or not x.dtype.is_floating_point:
        raise Unsupported(_ONE_PER_ROW)
    # What is the same for a whole row is applied after, so that the row is not needed twice.
    varying = [arg for arg in x.args if _varies(arg, len(x.shape), axis)]
    if (
        x.op in ("add", "sub", "cast")
        and [arg.shape for arg in varying] == [x.shape]
        and varying[0].dtype.is_floating_point
    ):
        args = [picked(b, arg, axis, index) if arg in varying else _at_first(b, arg, x.shape, axis) for arg in x.args]
        return b.make(x.op, args, (), index.shape, x.dtype)
    total = b.reduce("sum", b.apply("where", b.apply("eq", b.iota(x.shape, axis), index), x, 0), [axis])
    return b.apply("where", _is_valid(b, index, x.shape[axis]), total, math.nan)


def lone_term(b: Lowerer, x: Node, axis: int) -> Node | None:
    """The sum along an axis, if `put` left one element there among zeros. That saves a loss's gradient a reduction."""
    rank = len(x.shape)
    varying = [arg for arg in x.args if _varies(arg, rank, axis)]
    if len(varying) != 1 or varying[0].shape != x.shape:
        return None
    if x.op == "mul" or (x.op == "cast" and x.args[0].dtype.is_floating_point == x.dtype.is_floating_point):
        term = lone_term(b, varying[0], axis)
        args = [term if arg in varying else _at_first(b, arg, x.shape, axis) for arg in x.args]
        return term and b.make(x.op, args, (), term.shape, x.dtype)  # type: ignore[arg-type]
    if x.op != "where" or varying[0] is not x.args[0] or varying[0].op != "eq" or constant_in(x.args[2]) != 0:
        return None
    places, index = varying[0].args
    is_count = places.op == "reshape" and places.args[0].op == "iota" and _varies(places, rank, axis)
    if not is_count or _varies(index, rank, axis):
        return None
    value, index = (_at_first(b, each, x.shape, axis) for each in (x.args[1], index))
    return b.apply("where", _is_valid(b, index, x.shape[axis]), value, 0, dtype=x.dtype)


def put(b: Lowerer, x: Node, axis: int, index: Node, value: Operand, adds: bool) -> Node:
    if index.shape != with_size(x.shape, axis, 1) or (isinstance(value, Node) and value.shape not in ((), index.shape)):
        raise Unsupported(_ONE_PER_ROW)
    is_there = b.apply("eq", b.iota(x.shape, axis), index)
    if adds:
        return b.apply("add", x, b.apply("where", is_there, value, 0, dtype=x.dtype), dtype=x.dtype)
    return b.apply("where", is_there, value, x, dtype=x.dtype)


@rule("gather")
def _gather(b: Lowerer, x: Node, dim: int, index: Node, _: bool) -> Node:
    return picked(b, x, axis_of(x, dim), index)


@rule("scatter.src scatter.value")
def _scatter(b: Lowerer, x: Node, dim: int, index: Node, value: Operand) -> Node:
    return put(b, x, axis_of(x, dim), index, value, adds=False)


@rule("scatter_add")
def _scatter_add(b: Lowerer, x: Node, dim: int, index: Node, value: Node) -> Node:
    return put(b, x, axis_of(x, dim), index, value, adds=True)


def _labels(b: Lowerer, x: Node, indices: Sequence[Node | None]) -> Node:
    """In x[arange(rows), labels]. A negative one counts from the end."""
    rows, labels = indices if len(indices) == len(x.shape) == 2 else (None, None)
    if not (
        rows and labels and rows.op == "iota" and rows.shape == labels.shape == x.shape[:1] and labels.dtype.is_signed
    ):
        raise Unsupported(f"{_ONE_PER_ROW} or x[torch.arange(len(x)), labels]")
    labels = b.reshape(labels, (x.shape[0], 1))
    return b.apply("where", b.apply("lt", labels, 0), b.apply("add", labels, x.shape[1]), labels)


@rule("index.Tensor")
def _index(b: Lowerer, x: Node, indices: Sequence[Node | None]) -> Node:
    return b.reshape(picked(b, x, 1, _labels(b, x, indices)), b.shape)


@rule("index_put _index_put_impl")
def _index_put(b: Lowerer, x: Node, indices: Sequence[Node | None], value: Node, adds: bool, *_: bool) -> Node:
    mask = indices[0]
    if len(indices) == 1 and mask and not mask.dtype.is_signed and value.numel == 1:
        mask, value = b.reshape(mask, (*mask.shape, *[1] * len(x.shape))[: len(x.shape)]), b.reshape(value, ())
        return b.apply("where", mask, b.apply("add", x, value) if adds else value, x, dtype=x.dtype)
    labels = _labels(b, x, indices)
    return put(b, x, 1, labels, b.reshape(value, labels.shape if value.numel > 1 else ()), adds)

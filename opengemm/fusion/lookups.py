"""Lets a traced function of scalars index tensors by those scalars, and turns its graph into scalar arithmetic."""

import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opengemm.expr.builder import Builder
from opengemm.expr.graph import Node, in_order
from opengemm.fusion.aten import Lowerer
from opengemm.fusion.aten.rules import rule
from opengemm.fusion.refusals import refusal
from opengemm.pytorch.library import define


def _picked_like(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return x.new_empty(x.shape[:axis] + x.shape[axis + 1 :])


_PICK = define("_pick(Tensor x, int axis, Tensor index) -> Tensor", lambda x, *at: x.select(*at).clone(), _picked_like)


@rule("_pick")
def _pick(b: Lowerer, x: Node, axis: int, index: Node) -> Node:
    return b.make("pick", (x, index), (axis,), b.shape, x.dtype)


def _is_scalar_index(index: object) -> bool:
    return isinstance(index, Tensor) and not index.ndim and index.dtype != torch.bool and not index.is_floating_point()


class Picking(TorchFunctionMode):
    """Torch would read a scalar index's value in Python."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        indices = () if function is not Tensor.__getitem__ else args[1] if type(args[1]) is tuple else args[1:]
        if not any(map(_is_scalar_index, indices)):
            return function(*args, **kwargs or {})
        x = args[0].detach()[tuple(slice(None) if _is_scalar_index(each) else each for each in indices)]
        kept = [each for each in indices if not isinstance(each, int)]
        ellipsis = next((place for place, each in enumerate(kept) if each is ...), len(kept))
        spanned = x.ndim - len(kept)
        for place, index in reversed(list(enumerate(kept))):
            x = _PICK(x, place + spanned * (place > ellipsis), index) if _is_scalar_index(index) else x
        return x


class _Index(NamedTuple):
    node: Node
    is_checked: bool = True  # or it is as the user gave it, and may be negative or too large


class Scalars:
    """Gives the elements of a graph's tensors as scalar nodes. `given` has those of its scalar inputs.

    A table is checked by the host to hold the `bounded` coordinates. Any other index is checked where it is used.
    """

    def __init__(self, build: Builder, given: dict[Node, Node], bounded: Container[Node]) -> None:
        self.tables: dict[Node, Node] = {}  # by the traced input
        self._build, self._bounded = build, bounded
        self._found: dict[tuple[Node, tuple[_Index, ...]], Node] = {(old, ()): new for old, new in given.items()}
        self._conditions: dict[Node, Node] = {}  # for each checked index, whether it was in range
        self._zero = _Index(build.constant(0, torch.int64))

    def of(self, root: Node) -> Node:
        """Of a tensor with one element."""
        for node in in_order([root]):  # which keeps the recursion shallow
            if not node.shape and node.op != "input":
                self._at(node, ())
        return self._at(root, (self._zero,) * len(root.shape))

    def nan_if_out_of_range(self, node: Node) -> Node:
        for condition in filter(None, map(self._conditions.get, in_order([node]))):
            node = self._build.apply("where", condition, node, math.nan)
        return node

    def _at(self, node: Node, index: tuple[_Index, ...]) -> Node:
        if (node, index) not in self._found:
            found = self._found[node, index] = self._element(node, index)
            if found.args and not node.shape:
                found.name = found.name or node.name
        return self._found[node, index]

    def _element(self, node: Node, index: tuple[_Index, ...]) -> Node:
        b = self._build
        if node.op == "input":
            return self._lookup(node, index or (self._zero,))
        if node.op == "constant":
            return b.constant(node.attrs[0], node.dtype)
        if node.op == "iota":
            return self._within(index[0], node.shape[0])
        if node.op in ("expand", "copy"):
            return self._broadcast(node.args[0], node, index)
        if node.is_pointwise:
            args = [self._broadcast(arg, node, index) for arg in node.args]
            is_simple = node.op in ("add", "mul")  # of which the builder drops those with 0 and 1
            return b.apply(node.op, *args, dtype=node.dtype) if is_simple else b.make(node.op, args, (), (), node.dtype)
        return self._at(node.args[0], self._index_behind(node, index))

    def _broadcast(self, arg: Node, node: Node, index: tuple[_Index, ...]) -> Node:
        first = len(index) - len(arg.shape)
        axes = zip(index[first:], arg.shape, node.shape[first:], strict=True)
        return self._at(arg, tuple(each if own == size else self._zero for each, own, size in axes))

    def _index_behind(self, node: Node, index: tuple[_Index, ...]) -> tuple[_Index, ...]:
        b = self._build
        if node.op == "pick":
            axis = node.attrs[0]
            return *index[:axis], _Index(self._at(node.args[1], ()), False), *index[axis:]
        if node.op == "permute":
            return tuple(index[node.attrs.index(axis)] for axis in range(len(index)))
        if node.op == "slice":
            axis, start, step = node.attrs
            moved = b.apply("add", b.apply("mul", self._within(index[axis], node.shape[axis]), step), start)
            return *index[:axis], _Index(moved), *index[axis + 1 :]
        if node.op == "reshape":
            return self._unflattened(index, node.shape, node.args[0].shape)
        reason = "a mod works on one score, and may only look up single elements. Work tensors out before the call"
        raise refusal(node.step or node.op, reason, node.line)

    def _unflattened(self, index: Sequence[_Index], shape: Sequence[Any], source: Sequence[Any]) -> tuple[_Index, ...]:
        b, axes = self._build, [(each, size) for each, size in zip(index, shape, strict=True) if size != 1]
        if [size for _, size in axes] == [size for size in source if size != 1]:
            return tuple(self._zero if size == 1 else axes.pop(0)[0] for size in source)
        flat = self._zero.node
        for each, size in axes:
            flat = b.apply("add", b.apply("mul", flat, size), self._within(each, size))
        quotients = (b.apply("trunc_divide", flat, math.prod(source[axis + 1 :])) for axis in range(len(source)))
        return tuple(_Index(b.apply("fmod", each, size)) for each, size in zip(quotients, source, strict=True))

    def _lookup(self, tensor: Node, index: tuple[_Index, ...]) -> Node:
        b = self._build
        if tensor not in self.tables:
            self.tables[tensor] = b.make("input", (), (-1 - len(self.tables),), (1,) * len(index), tensor.dtype)
        table, places, coordinates = self.tables[tensor], [], []
        for axis, each in enumerate(index):
            length = b.make("length", (table,), (axis,), (), torch.int64)
            is_coordinate = not each.is_checked and each.node in self._bounded
            coordinates.append(each.node.name if is_coordinate else "")
            if is_coordinate:  # tiles reach past a sequence's ends
                places.append(self._clamped(each.node, b.cast(length, torch.int32)))
            else:  # a check may draw a smaller table than the traced one
                places.append(self._within(each._replace(is_checked=each == self._zero), length, True))
        return b.make("lookup", (table, *places), coordinates, (), tensor.dtype)

    def _clamped(self, index: Node, size: Any) -> Node:
        b = self._build
        return b.apply(
            "maximum", b.apply("minimum", index, b.apply("sub", size, 1, dtype=index.dtype)), 0, dtype=index.dtype
        )

    def _within(self, index: _Index, size: Any, of_table: bool = False) -> Node:
        """A negative one counts from the end, as in torch. A table's axes fit 32 bits, which halves the work."""
        b, narrow = self._build, torch.int32 if of_table else torch.int64
        if index.is_checked:
            return b.cast(index.node, torch.int64)
        wide = torch.int64 if index.node.dtype == torch.int64 else narrow
        given, length = b.cast(index.node, wide), b.cast(size, wide) if of_table else size
        wrapped = b.apply(
            "where", b.apply("lt", given, 0, dtype=wide), b.apply("add", given, length, dtype=wide), given, dtype=wide
        )
        clamped = self._clamped(b.cast(wrapped, narrow), b.cast(size, narrow) if of_table else size)
        self._conditions[clamped] = b.apply("eq", b.cast(clamped, wide), wrapped)
        return clamped

"""Follows a tensor's element back through views and arithmetic, to the loads that it is made of."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Container, Generator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from opengemm.expr.builder import reduced_axes, reduced_size
from opengemm.expr.graph import CASTS, VIEWS, Node, Nodes
from opengemm.expr.index import ONE, Digit, Index, Unaligned, flattened
from opengemm.expr.sizes import Size, dense_strides, divides, is_fixed, magnitude
from opengemm.ops.fused.body import Fold, Placement, Space, Store

_MOST_UNROLLED = 8  # a reduction over so few elements is plain arithmetic
_MOST_PIECES = 16
COMBINERS = {"sum": "add", "mean": "add", "prod": "mul", "max": "maximum", "min": "minimum"}

At = tuple[Index, ...]
Request = tuple[Node, At, int]  # an element of a tensor, in a pass over so many columns
Result = TypeVar("Result")
Steps = Generator[Request, Node, Result]  # a recursion without Python's stack, which a long function would overflow


class MustStore(Exception):
    """This kernel cannot compute the node where it is used, so an earlier one has to."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Misfit(Exception):
    """The work does not suit this kernel's loops."""


class _Straddles(Exception):
    """A pass crosses from one piece of a `cat` into the next. Cut where a digit reaches a value, it might not."""

    def __init__(self, cat: Node, digit: Digit, value: int) -> None:
        self.cat, self.digit, self.value = cat, digit, value


def is_unrolled(node: Node) -> bool:
    size = reduced_size(node)
    return node.attrs[0] in COMBINERS and is_fixed(size) and size <= _MOST_UNROLLED


def strides_of(buffer: Node) -> tuple[Size, ...]:
    return buffer.attrs[2:] if buffer.op == "input" else dense_strides(buffer.shape)


def viewed(node: Node, at: At) -> At:
    """Where an element of a view lies in its operand."""
    (source,) = node.args
    if node.op == "reshape":
        return flattened(at, dense_strides(node.shape)).unflattened(source.shape)
    if node.op == "permute":
        return tuple(at[node.attrs.index(axis)] for axis in range(len(at)))
    if node.op == "slice":
        axis, start, step = node.attrs
        return (*at[:axis], at[axis] * step + start, *at[axis + 1 :])
    return _broadcast(at, source)


def _broadcast(at: At, source: Node) -> At:
    last = at[len(at) - len(source.shape) :]
    return tuple(Index() if size == 1 else index for index, size in zip(last, source.shape, strict=True))


def _is_dense(buffer: Node) -> bool:
    axes = zip(buffer.shape, strides_of(buffer), dense_strides(buffer.shape), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in axes)


def placed(operand: Node, stored: Mapping[Node, Node]) -> Placement:
    """Where a product finds its operand. `stored` gives each stored node's buffer."""
    node, at = operand, tuple(Index.over(f"axis{axis}", size) for axis, size in enumerate(operand.shape))
    whole = MustStore(operand.args[0] if operand.op == "permute" and operand.args[0] not in stored else operand)
    while node not in stored and node.op in VIEWS:
        source = node.args[0]
        if node.op == "reshape" and (source in stored or source.op not in VIEWS) and _is_dense(source):
            node, index = source, flattened(at, dense_strides(node.shape))
            break
        try:
            node, at = source, viewed(node, at)
        except Unaligned:
            raise whole from None
    else:
        index = flattened(at, strides_of(node))
    strides = []
    for axis, size in enumerate(operand.shape):
        terms, is_batch = index.along(f"axis{axis}"), axis < len(operand.shape) - 2
        if [digit.size for digit, _ in terms] != [size] and (
            terms or not (size == 1 or is_batch or node.op == "input")
        ):
            raise whole
        strides.append(terms[0][1] if terms else 0 if is_batch or size != 1 else 1)
    if node not in stored:
        raise MustStore(node)
    return Placement(stored[node], Index(tuple(index.along(ONE.variable)), index.offset), operand.shape, tuple(strides))


class Lowering:
    """Gives the stores and folds of one kernel. It computes the nodes in `own`, and loads the other stored ones."""

    def __init__(
        self, space: Space, stored: Mapping[Node, Node], own: Collection[Node], sealed: Container[Node]
    ) -> None:
        """Those in `sealed` must be loaded by all who use them."""
        self._space, self._stored, self._own, self._sealed = space, stored, own, sealed
        self._nodes, self._root = Nodes(), next(iter(own))
        self._done: dict[Request, Node] = {}
        self.steps: dict[str, None] = {}

    def stores(self, root: Node, cut_at: Sequence[int] = ()) -> list[Store]:
        """`cut_at` has columns at which a new pass must start."""
        self._root, cols = root, self._cols(root)
        start, edges = self._space.start(cols), [0, *(col for col in cut_at if cols == 2 * col), cols]
        spans = [(Index.over("col", end - first) + first, end - first) for first, end in itertools.pairwise(edges)]
        pieces = self._run(self._pieces(spans, lambda col, width: self._flat(root, start + col, width)))
        if root in self._sealed:  # so that a later root asks `_is_loaded` for it
            self._done = {request: node for request, node in self._done.items() if request[0] is not root}
        return [Store(self._stored[root], start + col, _unrounded(x, root), width) for col, width, x in pieces]

    def folds(self, root: Node, reduction: Node) -> list[Fold]:
        """`root` is a view or a cast of a reduction over the first axes."""
        self._root, source = root, reduction.args[0]
        cols = self._cols(source)
        if not divides(cols, reduction.numel):
            raise Misfit
        start, whole = Space(self._space.rows).start(cols), [(Index.over("col", cols), cols)]
        pieces = self._run(
            self._pieces(whole, lambda col, width: self._flat(source, start + col, width), in_ranges=True)
        )
        self.steps[reduction.step] = None
        buffer, kind, period = self._stored[root], reduction.attrs[0], reduction.numel // cols
        return [Fold(buffer, kind, value, width, period, col.offset, cols) for col, width, value in pieces]

    def _cols(self, node: Node) -> int:
        rows = self._space.rows * self._space.parts
        if not divides(rows, node.numel) or not is_fixed(cols := node.numel // rows) or cols >= 2**30:
            raise Misfit
        return int(cols)

    def _run(self, steps: Steps[Result]) -> Result:
        stack: list[tuple[Request | None, Steps[Any]]] = [(None, steps)]
        answer: Any = None
        error: Exception | None = None
        while True:
            request, running = stack[-1]
            try:
                node, at, cols = running.throw(error) if error else running.send(answer)
            except StopIteration as stop:
                answer, error = stop.value, None
                if request is None:
                    return answer
                self._done[request] = answer
                stack.pop()
            except _Straddles as straddle:
                if request is None:
                    raise
                error = straddle
                stack.pop()
            else:
                request = node, at, cols if any(index.along("col") for index in at) else 1
                answer, error = self._done.get(request), None
                if answer is None:
                    stack.append((request, self._element(*request)))

    def _pieces(
        self, spans: list[tuple[Index, int]], value_at: Callable[[Index, int], Steps[Node]], in_ranges: bool = False
    ) -> Steps[list[tuple[Index, int, Node]]]:
        """Cuts passes until each lies in one piece of every `cat`. A span is its columns, and how many they are."""
        found = []
        while spans:
            col, width = spans.pop(0)
            try:
                found.append((col, width, (yield from value_at(col, width))))
            except _Straddles as straddle:
                is_root = straddle.cat is self._root
                failure = Misfit() if is_root else MustStore(straddle.cat)
                if straddle.digit.variable != "col" or (len(found) + len(spans) >= _MOST_PIECES and not is_root):
                    raise failure from None
                try:
                    spans[:0] = _cut(col, width, straddle.digit, straddle.value)
                except Unaligned:
                    raise failure from None
                if in_ranges and any(col.terms != Index.over("col", width).terms for col, width in spans):
                    raise failure from None
        return found

    def _is_loaded(self, node: Node) -> bool:
        if node in self._sealed and node in self._own and node is not self._root:
            raise Misfit
        return node in self._stored and node not in self._own

    def _flat(self, node: Node, index: Index, cols: int, view: Node | None = None) -> Steps[Node]:
        """The element at this place in a dense copy."""
        while node.op in ("reshape", "copy") and not self._is_loaded(node):
            node = node.args[0]
        if self._is_loaded(node) and _is_dense(node):
            return self._leaf("load", (self._stored[node], index), cols, node.dtype)
        if node.op == "product":
            return self._sum(node, index, cols)
        try:
            at = index.unflattened(node.shape)
        except Unaligned:
            raise (MustStore(view) if view else Misfit) from None
        return (yield node, at, cols)

    def _element(self, node: Node, at: At, cols: int) -> Steps[Node]:
        if self._is_loaded(node):
            return self._leaf("load", (self._stored[node], flattened(at, strides_of(node))), cols, node.dtype)
        if node.op in ("constant", "number", "size"):
            return self._nodes.make(node.op, (), (node,) if node.op == "number" else node.attrs, (), node.dtype)
        if node.op not in (*VIEWS, "copy", "iota"):
            self.steps[node.step] = None
        value = yield from self._computed(node, at, cols)
        value.name = value.name or node.name
        return value

    def _computed(self, node: Node, at: At, cols: int) -> Steps[Node]:
        if node.op == "iota":
            return self._leaf("position", at, cols, node.dtype)
        if node.op in ("reshape", "product"):
            return (yield from self._flat(node, flattened(at, dense_strides(node.shape)), cols, node))
        if node.op in VIEWS:
            return (yield node.args[0], viewed(node, at), cols)
        if node.op == "cat":
            return (yield *_in_piece(node, at), cols)
        if node.op == "reduce":
            return (yield from self._reduced(node, at, cols))
        args = []
        for arg in node.args:
            args.append((yield arg, _broadcast(at, arg), cols))
        if node.op == "copy" or (
            node.op == "cast" and node.dtype.is_floating_point and args[0].dtype.is_floating_point
        ):
            return args[0]
        return self._apply(node.op, node.dtype, *args)

    def _reduced(self, node: Node, at: At, cols: int) -> Steps[Node]:
        (source,), (kind, end, *_), size, axes = node.args, node.attrs, reduced_size(node), reduced_axes(node)

        def within(place: Index) -> At:
            return (*at[: axes.start], *place.unflattened(source.shape[axes.start : axes.stop]), *at[axes.stop :])

        def term(col: Index, width: int) -> Steps[Node]:
            return (yield source, within(col), width)

        parts = []
        if is_unrolled(node):
            for place in range(size):
                parts.append((yield source, within(Index(offset=place)), cols))
        else:
            # It must differ from row to row, and not along one, or the work would be repeated.
            reach = math.prod(digit.size for index in at for digit, _ in index.terms if digit != ONE)
            if end != "last" or cols != 1 or reach != self._space.rows * self._space.parts:
                raise MustStore(node)
            try:
                pieces = yield from self._pieces([(Index.over("col", size), size)], term)
            except Unaligned:
                raise MustStore(source) from None
            if len(pieces) > 1 and (kind not in COMBINERS or any(width == 1 for _, width, _ in pieces)):
                raise MustStore(source)
            for _, width, value in pieces:
                attrs = "sum" if kind == "mean" else kind, width, *node.attrs[3:]
                parts.append(self._nodes.make("across", (value,), attrs, (), node.dtype))
        total = functools.reduce(lambda a, b: self._apply(COMBINERS[kind], node.dtype, a, b), parts)
        if kind != "mean":
            return total
        return self._apply("div", node.dtype, total, self._nodes.make("constant", (), (float(size),), (), node.dtype))

    def _sum(self, product: Node, index: Index, cols: int) -> Node:
        self.steps[product.step] = None
        inside = index.without("row").without("part")
        if index != self._space.start(product.shape[-1] // self._space.parts) + inside:
            raise Misfit
        return self._leaf("sum", (inside,), cols, torch.float32)

    def _leaf(self, op: str, attrs: tuple[Any, ...], cols: int, dtype: torch.dtype) -> Node:
        return self._nodes.make(op, (), attrs, (cols,) if attrs[-1].along("col") else (), dtype)

    def _apply(self, op: str, dtype: torch.dtype, *args: Node) -> Node:
        dtype = torch.float32 if dtype.is_floating_point and op != "narrow" else dtype
        return self._nodes.make(op, args, (), max(arg.shape for arg in args), dtype)


def behind_copies(node: Node) -> Node:
    """What has the same elements in the same order."""
    while node.op in ("reshape", *CASTS):
        node = node.args[0]
    return node


def _unrounded(value: Node, root: Node) -> Node:
    """The store rounds it anyway."""
    return value.args[0] if value.op == "narrow" and value.dtype == root.dtype else value


def _in_piece(cat: Node, at: At) -> tuple[Node, At]:
    (axis,), start = cat.attrs, 0
    index = at[axis]
    for piece in cat.args:
        end = start + piece.shape[axis]
        if index.last() < end:
            return piece, (*at[:axis], index + -start, *at[axis + 1 :])
        if index.offset < end:
            digit, weight = max(index.terms, key=lambda term: magnitude(term[1]))
            if not (is_fixed(weight) and is_fixed(digit.size)):
                break
            raise _Straddles(cat, digit, min(-(-(end - index.offset) // weight), digit.size - 1))
        start = end
    raise MustStore(cat)


def _cut(col: Index, width: int, digit: Digit, value: int) -> list[tuple[Index, int]]:
    halves = []
    for first, count in ((0, value), (value, digit.size - value)):
        shape = width // (digit.below * digit.size), count, digit.below
        high, middle, low = Index.over("col", math.prod(shape)).unflattened(shape)
        old = (high * digit.size + middle + first) * digit.below + low
        halves.append((col.with_variable("col", old), math.prod(shape)))
    return halves

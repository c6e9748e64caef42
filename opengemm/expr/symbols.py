"""Finds the sizes of a traced graph that may vary at run time, such as the number of rows, and names them."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from opengemm.expr.builder import reduced_axes
from opengemm.expr.graph import Graph, Node, Nodes
from opengemm.expr.sizes import RunTime, Size


@dataclass(eq=False)
class _Axis:
    size: int
    is_fixed: bool = False
    parts: Sequence["_Axis"] | None = None  # once it is known to be another axis, or several that were merged


def with_symbols(
    graph: Graph, fixed: Collection[tuple[Node, int]], alike: Collection[tuple[Node, Node]]
) -> tuple[Graph, dict[str, int]]:
    """The graph for any value of its run-time sizes, and the values that they had.

    `fixed` names axes of inputs, and `alike` pairs nodes that have one shape, as a tensor and its gradient do.
    """
    axes: dict[Node, list[_Axis]] = {}
    for node in graph.nodes:
        axes[node] = [_Axis(size, parts=() if size == 1 else None) for size in node.shape]
        _relate(node, axes[node], [axes[arg] for arg in node.args])
    for one, other in alike:
        _match(axes[one], axes[other])
    _fix(axes[node][axis] for node, axis in fixed)
    for node in graph.inputs:
        for axis, stride in enumerate(node.attrs[2:]):
            if stride and _finer_axis(node, axis) is None:  # gaps fix the sizes of what lies between them
                _fix(each for each, other in zip(axes[node], node.attrs[2:], strict=True) if 0 < other < stride)

    free = list(dict.fromkeys(x for node in graph.inputs for x in _atoms(axes[node]) if not x.is_fixed))
    names = {axis: "rows" if len(free) == 1 else f"size{place}" for place, axis in enumerate(free)}

    def size_of(*merged: _Axis) -> Size:
        return math.prod(RunTime(1, (names[x],)) if x in names else x.size for x in _atoms(merged))

    def stride_of(node: Node, axis: int) -> Size:
        finer = _finer_axis(node, axis)
        return node.attrs[2 + axis] if finer is None else stride_of(node, finer) * size_of(axes[node][finer])

    nodes = Nodes()

    def change(node: Node, args: list[Node]) -> Node:
        if node.op == "count":
            return nodes.make("size", (), [size_of(*(axes[node.args[0]][x] for x in node.attrs))], (), node.dtype)
        attrs = () if node.op == "iota" else node.attrs
        if node.op == "input":
            attrs = (*attrs[:2], *(stride_of(node, axis) for axis in range(len(node.shape))))
        return nodes.make(node.op, args, attrs, [size_of(axis) for axis in axes[node]], node.dtype)

    return graph.rewritten(change), {name: axis.size for axis, name in names.items()}


def _finer_axis(node: Node, axis: int) -> int | None:
    """The axis of an input that this one steps over exactly."""
    strides = node.attrs[2:]
    spans = ((other, size * strides[other]) for other, size in enumerate(node.shape) if size > 1 and strides[other])
    return next((other for other, span in spans if span == strides[axis]), None)


def _relate(node: Node, own: list[_Axis], args: list[list[_Axis]]) -> None:
    if node.is_pointwise or node.op == "expand":
        for arg in args:
            _match(reversed(own), reversed(arg))
    elif node.op == "reshape":
        _merge(args[0], own, splits=False)
    elif node.op == "permute":
        _match(own, [args[0][axis] for axis in node.attrs])
    elif node.op in ("slice", "cat"):
        axis = node.attrs[0]
        for each in (own, *args):
            _fix(each[axis:] if node.op == "cat" else [each[axis]])  # a kernel's columns must span a cat's axis
            _match(own, each)
    elif node.op == "pick":
        _fix([*own, *args[0]])
    elif node.op == "reduce":
        _match(own, args[0])
        if node.attrs[1] == "last":
            _fix(args[0][axis] for axis in reduced_axes(node))
    elif node.op == "product":
        a, b, *others = args
        _match(reversed(own[:-1]), reversed(a[:-1]))
        _match(own[:-2], b[:-2])
        _match(a[-1:], b[-1:])
        _fix([own[-1], b[-2]])
        sums_rows = all(arg.op == "permute" for arg in node.args) and node.attrs[0] in ("bf16", "f16", "tf32", "f32")
        _fix([] if sums_rows else [a[-1], b[-1]])
        for name, other in zip(node.attrs[1:], others, strict=True):
            if name == "scale_a":
                _match(reversed(own[:-1]), reversed(other[:-1]))
            _fix(other[-1:] if name == "scale_a" else [*other, *a] if name == "sfa" else other)


def _match(first: Iterable[_Axis], second: Iterable[_Axis]) -> None:
    for one, other in zip(first, second, strict=False):
        if one.size == other.size:
            _merge([other], [one], splits=True)


def _merge(old: Sequence[_Axis], new: Sequence[_Axis], splits: bool) -> None:
    """Two ways to count the same elements. Unless it `splits`, an old axis that is cut in parts is fixed."""
    left, right = list(_atoms(old)), list(_atoms(new))
    while left:
        ours, theirs = [left.pop(0)], [right.pop(0)]
        while (gap := math.prod(x.size for x in ours) - math.prod(x.size for x in theirs)) != 0:
            ours.append(left.pop(0)) if gap < 0 else theirs.append(right.pop(0))
        if len(theirs) == 1 or (splits and len(ours) == 1):
            [whole], parts = (theirs, ours) if len(theirs) == 1 else (ours, theirs)
            _fix(parts if whole.is_fixed else ())
            whole.parts = None if parts == [whole] else parts
        else:
            _fix([*ours, *theirs])
        left, right = list(_atoms(left)), list(_atoms(right))


def _atoms(axes: Iterable[_Axis]) -> Iterator[_Axis]:
    stack = list(axes)[::-1]
    while stack:
        axis = stack.pop()
        if axis.parts is None:
            yield axis
        else:
            stack += reversed(axis.parts)


def _fix(axes: Iterable[_Axis]) -> None:
    for axis in _atoms(axes):
        axis.is_fixed = True

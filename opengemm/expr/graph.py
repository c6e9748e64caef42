"""A computation on tensors, as nodes that never change. The same nodes describe one element's arithmetic in a kernel.

| Node | Operands | Attributes |
|---|---|---|
| input | | its place, the alignment of its address, its strides |
| number, constant, size | | its place; its value; a size |
| iota | | |
| a name in FUNCTIONS | broadcast as in torch | |
| cast, narrow | x | (`narrow` rounds to its type; other floats stay f32 until they are stored) |
| copy | x | a number that tells it from other outputs |
| reshape, expand | x | |
| permute | x | the order of the axes |
| slice | x | axis, start, step |
| cat | the pieces | axis |
| pick | x, a scalar index | axis (only in attention's mods) |
| reduce | x | a name in REDUCTIONS, "last" or "first", and how many axes |
| product | a [M, K], b [N, K], then others | the format, and the name of each other operand |
"""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opengemm.expr.functions import FUNCTIONS
from opengemm.expr.sizes import Size

VIEWS = ("reshape", "expand", "permute", "slice")
CASTS = ("cast", "narrow", "copy")
# A peak is the greatest finite value, and exp_sum is the sum of exp(x - peak): one pass over a row finds both.
REDUCTIONS = ("sum", "mean", "prod", "max", "min", "peak", "exp_sum")


@dataclass(eq=False, repr=False)
class Node:
    op: str
    args: tuple["Node", ...]
    attrs: tuple[Any, ...]
    shape: tuple[Size, ...]
    dtype: torch.dtype
    # For people, and no part of what is computed:
    name: str = ""  # the user's variable
    step: str = ""  # the function that the user called
    line: str = ""

    def __repr__(self) -> str:
        return f"<{self.name or self.op} {list(self.shape)}>"

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    @property
    def is_pointwise(self) -> bool:
        return self.op in FUNCTIONS or self.op in CASTS

    def labelled_like(self, other: "Node") -> "Node":
        self.name, self.step, self.line = self.name or other.name, self.step or other.step, self.line or other.line
        return self


class Nodes:
    """Makes each node once, so that equal work is one object."""

    def __init__(self) -> None:
        self._made: dict[tuple[Any, ...], Node] = {}
        self.step = self.line = ""

    def make(self, op: str, args: Sequence[Node], attrs: Sequence[Any], shape: Sequence[Size], dtype: Any) -> Node:
        parts = op, tuple(args), tuple(attrs), tuple(shape), dtype
        key = (op, repr(attrs[0]), dtype) if op == "constant" else parts  # NaN equals itself, and -0 is not 0
        if key not in self._made:
            self._made[key] = Node(*parts, step=self.step, line=self.line)
        return self._made[key]

    def __len__(self) -> int:
        return len(self._made)


def in_order(roots: Iterable[Node], stops: Container[Node] = ()) -> list[Node]:
    """All that the roots are made of, each after its operands. It does not look behind `stops`."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready or node in stops:
            done[node] = None
        elif node not in done:
            stack += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(done)


def behind_views(node: Node) -> Node:
    while node.op in VIEWS:
        node = node.args[0]
    return node


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Node, ...]
    numbers: tuple[Node, ...]
    outputs: tuple[Node, ...]  # each is a `copy` of its own

    @property
    def nodes(self) -> list[Node]:
        return in_order([*self.inputs, *self.numbers, *self.outputs])

    def rewritten(self, change: Callable[[Node, list[Node]], Node]) -> "Graph":
        """`change` is given each node, and what its operands have become."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = change(node, [new[arg] for arg in node.args]).labelled_like(node)
        return Graph(*(tuple(new[node] for node in part) for part in (self.inputs, self.numbers, self.outputs)))

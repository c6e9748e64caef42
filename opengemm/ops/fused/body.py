"""What one generated kernel computes, element by element.

A kernel has a loop over `row`, in a product's epilogue maybe one over each `part` of a row, and passes over `col`.
Its nodes have the shape (columns,) if they differ along a pass, and else (). Beside pointwise ones they are:

| Node | Attributes | Is |
|---|---|---|
| load | a buffer, an index | an element in memory |
| sum | an index | one of the product's sums, by its column in the row or the part |
| position | an index | that index's value |
| across | a reduction, the columns, a mark | its operand, reduced over a pass |
"""

import functools
import math
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

from opengemm.expr.graph import Node, in_order
from opengemm.expr.index import Index
from opengemm.expr.names import Names
from opengemm.expr.sizes import Size, symbols_of
from opengemm.expr.text import digest

_CASTS = ("to", "float", "type_as")


class Space(NamedTuple):
    rows: Size
    parts: int = 1
    sets: Size = 1  # the rows of so many equal ranges are taken in turn, as a fold within each range needs them

    def start(self, cols: int) -> Index:
        """Of a row or a part, in a dense tensor that has so many elements in each."""
        place, which = divmod(Index.over("row", self.rows), self.sets)
        return ((which * (self.rows // self.sets) + place) * self.parts + Index.over("part", self.parts)) * cols

    def extents(self, cols: int) -> dict[str, Size]:
        return {"row": self.rows, "part": self.parts, "col": cols}


class Store(NamedTuple):
    buffer: Node
    place: Index
    value: Node
    cols: int  # of its pass; 1 for a value of the whole row


class Fold(NamedTuple):
    """A reduction over rows, for each column. Rows that are `period` apart belong together."""

    buffer: Node
    kind: str
    value: Node
    cols: int
    period: Size
    first: int  # of its columns, among the buffer's for one period
    width: int  # of all those

    @property
    def name(self) -> str:
        return self.buffer.name + f"_from_{self.first}" * (self.first > 0)


class Placement(NamedTuple):
    """A tensor as a strided view of a buffer."""

    buffer: Node
    offset: Index
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]


class Product(NamedTuple):
    node: Node
    operands: dict[str, Placement]  # by the names that `gemm` gives them
    takes_halves: bool = False  # B is loaded so that sums 2j and 2j + 1 are columns j and j + N / 2

    @property
    def cols(self) -> int:
        return int(self.node.shape[-1])


@dataclass(frozen=True, eq=False)
class Body:
    space: Space
    stores: tuple[Store, ...]
    folds: tuple[Fold, ...] = ()
    product: Product | None = None
    steps: tuple[str, ...] = ()  # the functions of the user's that it holds

    @property
    def results(self) -> list[Store | Fold]:
        return [*self.stores, *self.folds]

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return in_order(each.value for each in self.results)

    def of_kind(self, op: str) -> list[Node]:
        return [node for node in self.nodes if node.op == op]

    @functools.cached_property
    def loaded(self) -> list[Node]:
        return list(dict.fromkeys(node.attrs[0] for node in self.of_kind("load")))

    @property
    def read(self) -> list[Node]:
        operands = self.product.operands.values() if self.product else ()
        return list(dict.fromkeys([*(each.buffer for each in operands), *self.loaded]))

    @functools.cached_property
    def written(self) -> list[Node]:
        return list(dict.fromkeys(each.buffer for each in self.results))

    @functools.cached_property
    def widths(self) -> list[int]:
        """Of its passes."""
        found = [*(each.cols for each in self.results), *(x.attrs[1] for x in self.of_kind("across"))]
        return sorted(set(found) - {1})

    @property
    def numbers(self) -> list[Node]:
        return [node.attrs[0] for node in self.of_kind("number")]

    @property
    def title(self) -> str:
        """Fit to be part of a C name."""
        return Names().new("_".join([step for step in self.steps if step not in _CASTS][:3]) or "copy")

    @property
    def summary(self) -> str:
        return textwrap.shorten(", ".join(self.steps), 72, placeholder=" ...") or "a copy"

    @property
    def period(self) -> Size:
        return self.folds[0].period if self.folds else 1

    @functools.cached_property
    def symbols(self) -> list[str]:
        """The run-time sizes that it needs, beside the number of its rows."""
        indexed = [(x.attrs[-1], math.prod(x.shape)) for x in self.nodes if x.op in ("load", "position")]
        indexed += [(store.place, store.cols) for store in self.stores]
        found = {name for index, cols in indexed for name in index.symbols(self.space.extents(cols))}
        sizes = [self.period, *(node.attrs[0] for node in self.of_kind("size"))]
        return sorted(found.union(*map(symbols_of, sizes)))

    @functools.cached_property
    def fingerprint(self) -> str:
        """The same for any number of rows, and for any names."""
        places = {node: place for place, node in enumerate([*self.loaded, *self.written, *self.nodes])}

        def spelled(value: object, cols: int) -> str:
            if isinstance(value, Index):
                return value.spelled(self.space.extents(cols), {})
            return f"@{places[value]}" if isinstance(value, Node) else str(value)

        lines = [f"{buffer.dtype} {alignment_of(buffer)}" for buffer in (*self.loaded, *self.written)]
        for node in self.nodes:
            parts = (node.op, *node.args, *(() if node.op == "number" else node.attrs), node.shape, node.dtype)
            lines.append(" ".join(spelled(part, math.prod(node.shape)) for part in parts))
        lines += [" ".join(spelled(part, each.cols) for part in each) for each in self.results]
        return digest([*lines, f"{self.space.parts} {self.product and self.product.takes_halves}"])


def alignment_of(buffer: Node) -> int:
    """In bytes."""
    return int(buffer.attrs[1]) if buffer.op == "input" else 32


def span_of(buffer: Node) -> Index:
    """All its elements, as an index whose last value is the place of the last."""
    if buffer.op != "input":
        return Index.over("row", buffer.numel)
    axes = enumerate(zip(buffer.shape, buffer.attrs[2:], strict=True))
    return sum((Index.over(f"axis{axis}", size) * stride for axis, (size, stride) in axes), Index())

"""How a thread reads or writes the elements of several neighbouring columns at once."""

from collections.abc import Iterator
from typing import NamedTuple

from opengemm.expr.graph import Node
from opengemm.expr.index import Index
from opengemm.expr.sizes import factor_of, magnitude
from opengemm.ops.fused.body import Body, alignment_of, span_of

_WIDEST_ACCESS, _LONGEST_RUN = 32, 64  # in bytes


class Run(NamedTuple):
    """Neighbours in memory that one access takes. A vector's elements are `step` apart in it; with 0 they are one."""

    buffer: Node
    start: Index
    step: int
    cols: int  # of the pass

    def length(self, vector: int) -> int:
        return max(vector * self.step, 1)

    def registers(self, vector: int) -> float:
        return max(self.length(vector) * self.buffer.dtype.itemsize / 4, 1)

    @property
    def is_by_row(self) -> bool:
        return bool(self.start.along("row"))


def run_of(buffer: Node, index: Index, cols: int, vector: int) -> tuple[Run, int] | None:
    """With the place in it of the vector's first element. None if each element needs an access of its own."""
    changing = [(digit, step) for digit, step in index.along("col") if digit.below % vector]
    if not changing:
        return Run(buffer, index, 0, cols), 0
    (digit, step), size = changing[0], buffer.dtype.itemsize
    if changing[1:] or digit.below != 1 or digit.size % vector or step not in (1, 2, 4, 8):
        return None
    first, run_bytes = index.offset % step, vector * step * size
    start, end = index + -first, span_of(buffer)
    jumps = [start.offset, *(factor_of(weight) for other, weight in start.terms if other != digit)]
    if any(each % min(run_bytes, _WIDEST_ACCESS) for each in (alignment_of(buffer), *(size * x for x in jumps))):
        return None
    if run_bytes > _LONGEST_RUN or any(start.last(x) + step - 1 > end.last(x) for x in (factor_of, magnitude)):
        return None
    return Run(buffer, start, step, cols), first


def loaded_runs(body: Body, vector: int) -> list[Run]:
    found = (run_of(node.attrs[0], node.attrs[1], node.shape[0], vector) for node in body.of_kind("load") if node.shape)
    return list(dict.fromkeys(each[0] for each in found if each))


def best_vector(body: Body) -> int:
    """The most columns at a time, up to 16 bytes, with which no access to a row falls apart."""
    accesses = [each for each in _accesses(body) if any(digit.below == 1 for digit, _ in each[1].along("col"))]
    large = [each for each in accesses if each[1].along("row")] or accesses
    wide = [buffer.dtype.itemsize for buffer, _, _ in large if buffer.dtype.itemsize > 1]
    strided = [each for each in large if each[1].along("col")[0][1] in (1, 2, 4, 8)]
    for vector in (8, 4, 2):
        fits = body.widths and vector * min(wide, default=2) <= 16 and all(cols % vector == 0 for cols in body.widths)
        if fits and all(run_of(*each, vector) for each in strided):
            return vector
    return 1


def _accesses(body: Body) -> Iterator[tuple[Node, Index, int]]:
    yield from ((*node.attrs, node.shape[0]) for node in body.of_kind("load") if node.shape)
    yield from ((store.buffer, store.place, store.cols) for store in body.stores)

"""Pooling along a row. Torch passes it on as pooling of an image that is one row high."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from opengemm.expr.builder import with_size
from opengemm.expr.graph import Node
from opengemm.fusion.aten.reductions import first_place_of
from opengemm.fusion.aten.rules import Lowerer, rule
from opengemm.fusion.aten.views import padded, windows
from opengemm.fusion.refusals import Unsupported


class _Pool(NamedTuple):
    length: int  # of a row
    results: int
    size: int
    step: int
    padding: int = 0
    spacing: int = 1

    @classmethod
    def of(cls, x: Node, count: int, size: Sequence[int], step: Sequence[int], *others: Sequence[int]) -> "_Pool":
        if size[0] != 1 or (step or size)[0] != 1 or others[0][0] != 0:
            raise Unsupported("it pools across rows, and only pooling along the last axis is generated")
        return cls(x.shape[-1], count, size[-1], (step or size)[-1], *(each[-1] for each in others))

    @classmethod
    def adaptive(cls, x: Node, shape: Sequence[int]) -> "_Pool":
        if shape[-2] != x.shape[-2] or x.shape[-1] % shape[-1]:
            raise Unsupported(
                "its windows must lie along the last axis, and the number of results must divide its size"
            )
        return cls(x.shape[-1], shape[-1], x.shape[-1] // shape[-1], x.shape[-1] // shape[-1])

    @property
    def reach(self) -> int:
        """Of all windows, with the padding."""
        return (self.results - 1) * self.step + (self.size - 1) * self.spacing + 1

    def windows(self, b: Lowerer, x: Node, filler: float) -> Node:
        axis = len(x.shape) - 1
        x = padded(b, x, axis, self.padding, self.reach - self.padding - self.length, filler)
        return windows(b, x, axis, self.size, self.step, self.results, self.spacing)

    def spread(self, b: Lowerer, terms: Node) -> Node:
        """The reverse of `windows`: adds each term to the element that it came from."""
        axis, shape = len(terms.shape) - 2, (*terms.shape[:-2], self.reach)
        if self.size == self.step and self.spacing == 1:
            total = b.reshape(terms, shape)
        else:
            zeros = b.full(shape, 0, terms.dtype)
            columns = (b.reshape(b.slice(terms, axis + 1, place, 1), terms.shape[:-1]) for place in range(self.size))
            parts = [b.overwrite(zeros, x, axis, place * self.spacing, self.step) for place, x in enumerate(columns)]
            total = functools.reduce(functools.partial(b.apply, "add"), parts)
        return padded(b, total, axis, -self.padding, self.length + self.padding - self.reach, 0)

    def starts(self, b: Lowerer, shape: Sequence[int], axis: int) -> Node:
        return b.apply("sub", b.apply("mul", b.iota(shape, axis), self.step), self.padding)

    def divisors(self, b: Lowerer, shape: Sequence[int], counts_padding: bool, override: int | None) -> Node | int:
        margin = self.padding * counts_padding
        if override or (margin == self.padding and self.reach <= self.length + 2 * margin):
            return override or self.size
        starts = self.starts(b, shape, -1)
        ends = b.apply("minimum", b.apply("add", starts, self.size), self.length + margin)
        return b.apply("sub", ends, b.apply("maximum", starts, -margin))


def _greatest(b: Lowerer, x: Node, pool: _Pool) -> tuple[Node, Node]:
    """A place counts through the whole image, as torch's do."""
    values, last = pool.windows(b, x, -math.inf), len(x.shape)
    offsets = b.reshape(b.apply("mul", first_place_of(b, "max", values, last), pool.spacing), b.shape)
    places = b.apply("add", b.apply("add", pool.starts(b, b.shape, -1), offsets), _row_starts(b, b.shape, pool))
    return b.reshape(b.reduce("max", values, [last]), b.shape), places


def _row_starts(b: Lowerer, shape: Sequence[int], pool: _Pool) -> Node | int:
    return 0 if shape[-2] == 1 else b.apply("mul", b.iota(shape, -2), pool.length)


def _to_greatest(b: Lowerer, grad: Node, places: Node, pool: _Pool) -> Node:
    shape = (*grad.shape, pool.size)
    places = b.apply("sub", places, _row_starts(b, grad.shape, pool))
    own = b.apply("add", pool.starts(b, shape, -2), b.apply("mul", b.iota(shape, -1), pool.spacing))
    grad, places = (b.reshape(each, with_size(shape, len(grad.shape), 1)) for each in (grad, places))
    return pool.spread(b, b.apply("where", b.apply("eq", own, places), grad, 0))


def _mean(b: Lowerer, x: Node, pool: _Pool, counts_padding: bool = True, override: int | None = None) -> Node:
    total = b.reshape(b.reduce("sum", pool.windows(b, x, 0), [len(x.shape)]), b.shape)
    return b.apply("div", total, pool.divisors(b, b.shape, counts_padding, override), dtype=b.dtype)


def _to_all(b: Lowerer, grad: Node, pool: _Pool, counts_padding: bool = True, override: int | None = None) -> Node:
    share = b.apply("div", grad, pool.divisors(b, grad.shape, counts_padding, override), dtype=b.dtype)
    return pool.spread(b, b.expand(b.reshape(share, (*grad.shape, 1)), (*grad.shape, pool.size)))


@rule("max_pool2d_with_indices")
def _max_pool(b: Lowerer, x: Node, *options: Any) -> tuple[Node, Node]:
    return _greatest(b, x, _Pool.of(x, b.shape[-1], *options[:4]))


@rule("max_pool2d_with_indices_backward")
def _max_pool_backward(b: Lowerer, grad: Node, x: Node, *options: Any) -> Node:
    return _to_greatest(b, grad, options[-1], _Pool.of(x, grad.shape[-1], *options[:4]))


@rule("avg_pool2d")
def _avg_pool(b: Lowerer, x: Node, *options: Any) -> Node:
    return _mean(b, x, _Pool.of(x, b.shape[-1], *options[:3]), *options[4:])


@rule("avg_pool2d_backward")
def _avg_pool_backward(b: Lowerer, grad: Node, x: Node, *options: Any) -> Node:
    return _to_all(b, grad, _Pool.of(x, grad.shape[-1], *options[:3]), *options[4:])


rule("adaptive_max_pool2d")(lambda b, x, _: _greatest(b, x, _Pool.adaptive(x, b.shape)))
rule("adaptive_max_pool2d_backward")(lambda b, grad, x, at: _to_greatest(b, grad, at, _Pool.adaptive(x, grad.shape)))
rule("_adaptive_avg_pool2d")(lambda b, x, _: _mean(b, x, _Pool.adaptive(x, b.shape)))
rule("_adaptive_avg_pool2d_backward")(lambda b, grad, x: _to_all(b, grad, _Pool.adaptive(x, grad.shape)))


@rule("unfold_backward")
def _unfold_backward(b: Lowerer, grad: Node, shape: Sequence[int], dim: int, size: int, step: int) -> Node:
    if dim % len(shape) != len(shape) - 1:
        raise Unsupported("only windows along the last axis have a gradient")
    return _Pool(shape[-1], grad.shape[-2], size, step).spread(b, grad)

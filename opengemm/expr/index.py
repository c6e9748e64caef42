"""Where an element lies, as a sum of the digits of loop variables. Views only regroup and weigh those digits."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opengemm.expr.sizes import Size, divides, factor_of, is_fixed, magnitude, symbols_of, value_of


class Unaligned(Exception):
    """A view cuts across a digit, so no sum of digits describes it."""


class Digit(NamedTuple):
    """variable / below % size"""

    variable: str
    below: Size
    size: Size


ONE = Digit("", 1, 2)  # always 1: its weight is an offset that is known only at run time
Term = tuple[Digit, Size]


@dataclass(frozen=True)
class Index:
    terms: tuple[Term, ...] = ()
    offset: int = 0

    @classmethod
    def over(cls, variable: str, size: Size) -> "Index":
        return cls.of([(Digit(variable, 1, size), 1)])

    @classmethod
    def of(cls, terms: Iterable[Term], offset: int = 0) -> "Index":
        """In its one normal form, where neighbouring digits are merged."""
        merged: list[Term] = []
        for digit, weight in sorted(terms, key=lambda term: (term[0].variable, magnitude(term[0].below))):
            if digit == ONE and is_fixed(weight):
                offset += weight
            elif digit.size != 1 and weight != 0:
                last, last_weight = merged[-1] if merged else (ONE, 0)
                follows = digit.below == last.below * last.size and weight == last_weight * last.size
                if digit != ONE and digit.variable == last.variable and follows:
                    merged[-1] = last._replace(size=last.size * digit.size), last_weight
                else:
                    merged.append((digit, weight))
        return cls(tuple(merged), offset)

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        return Index.of(self.terms + other.terms, self.offset + other.offset)

    def __mul__(self, factor: Size) -> "Index":
        return Index.of([(digit, weight * factor) for digit, weight in (*self.terms, (ONE, self.offset))])

    def __divmod__(self, size: Size) -> tuple["Index", "Index"]:
        high: list[Term] = []
        low: list[Term] = []
        for digit, weight in self.terms:
            if divides(size, weight):
                high.append((digit, weight // size))
            elif digit != ONE and divides(weight, size) and divides(size // weight, digit.size):
                cut = size // weight
                low.append((digit._replace(size=cut), weight))
                high.append((Digit(digit.variable, digit.below * cut, digit.size // cut), 1))
            else:
                low.append((digit, weight))
        carried, left = divmod(self.offset, size) if is_fixed(size) else (0, self.offset)
        remainder = Index.of(low, left)
        if any(remainder.last(measure) >= measure(size) for measure in (factor_of, magnitude)):
            raise Unaligned
        return Index.of(high, carried), remainder

    def last(self, measure: Callable[[Size], int] = magnitude) -> int:
        """Its greatest value."""
        return self.offset + sum((measure(digit.size) - 1) * measure(weight) for digit, weight in self.terms)

    def along(self, variable: str) -> list[Term]:
        return [term for term in self.terms if term[0].variable == variable]

    def without(self, variable: str) -> "Index":
        return Index(tuple(term for term in self.terms if term[0].variable != variable), self.offset)

    def with_variable(self, variable: str, value: "Index") -> "Index":
        parts = (divmod(divmod(value, below)[0], size)[1] * weight for (_, below, size), weight in self.along(variable))
        return sum(parts, self.without(variable))

    def unflattened(self, shape: Sequence[Size]) -> tuple["Index", ...]:
        indices, rest = [], self
        for size in reversed(shape[1:]):
            rest, index = divmod(rest, size)
            indices.append(index)
        return (rest, *reversed(indices))[: len(shape)]

    def evaluated(self, variables: Mapping[str, Any], symbols: Mapping[str, int]) -> Any:
        total = self.offset
        for digit, weight in self.terms:
            below, size, step = (value_of(each, symbols) for each in (digit.below, digit.size, weight))
            total = total + step * (1 if digit == ONE else variables[digit.variable] // below % size)
        return total

    def spelled(self, extents: Mapping[str, Size], names: Mapping[str, str], prefix: str = "") -> str:
        """As C has it, the slowest digit first. `prefix` goes before each run-time size."""

        def size_text(size: Size, is_divisor: bool = True) -> str:
            text = str(size) if is_fixed(size) else size.spelled(prefix)
            return f"({text})" if is_divisor and "*" in text else text

        parts = []
        for digit, weight in sorted(self.terms, key=lambda term: -magnitude(term[1])):
            text = "" if digit == ONE else names.get(digit.variable, digit.variable)
            if digit.below != 1:
                text += f" / {size_text(digit.below)}"
            if digit != ONE and digit.below * digit.size != extents[digit.variable]:
                text += f" % {size_text(digit.size)}"
            is_long = is_fixed(weight) and is_fixed(digit.size) and digit.variable != "row" and self.last() >= 2**31
            factor = size_text(weight, is_divisor=False) + "ll" * is_long
            parts.append(text if weight == 1 else f"{text} * {factor}" if text else factor)
        return " + ".join([*parts, *[str(self.offset)] * (self.offset != 0 or not parts)])

    def symbols(self, extents: Mapping[str, Size]) -> set[str]:
        """Those that its spelling names."""
        sizes = [weight for _, weight in self.terms] + [digit.below for digit, _ in self.terms]
        sizes += [x.size for x, _ in self.terms if x != ONE and x.below * x.size != extents[x.variable]]
        return {name for size in sizes for name in symbols_of(size)}


def flattened(indices: Sequence[Index], strides: Sequence[Size]) -> Index:
    return sum((index * stride for index, stride in zip(indices, strides, strict=True)), Index())

"""Sizes that are known when a kernel is compiled, or only when it runs."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_VAST = 2**64


@dataclass(frozen=True)
class RunTime:
    """A whole number times one or more named sizes, such as 32 * rows."""

    factor: int
    symbols: tuple[str, ...]

    def __mul__(self, other: "Size") -> "Size":
        return _size(self.factor * factor_of(other), Counter(self.symbols) + Counter(symbols_of(other)))

    __rmul__ = __mul__

    def __floordiv__(self, other: "Size") -> "Size":
        """Only for a size that `divides` it."""
        return _size(self.factor // factor_of(other), Counter(self.symbols) - Counter(symbols_of(other)))

    def __str__(self) -> str:
        return self.spelled("")

    def spelled(self, prefix: str) -> str:
        return " * ".join([*(prefix + symbol for symbol in self.symbols), *[str(self.factor)] * (self.factor != 1)])


Size = Any  # an int or a RunTime


def _size(factor: int, symbols: Counter[str]) -> Size:
    return RunTime(factor, tuple(sorted(symbols.elements()))) if factor and symbols else factor


def parse_size(text: str) -> Size:
    words = [word.strip() for word in text.split("*")]
    return math.prod(int(word) if word.isdigit() else RunTime(1, (word,)) for word in words)


def is_fixed(size: Size) -> bool:
    return not isinstance(size, RunTime)


def factor_of(size: Size) -> int:
    """What it is a multiple of, whatever its symbols stand for."""
    return size.factor if isinstance(size, RunTime) else size


def symbols_of(size: Size) -> tuple[str, ...]:
    return size.symbols if isinstance(size, RunTime) else ()


def divides(divisor: Size, size: Size) -> bool:
    if not is_fixed(divisor) and Counter(divisor.symbols) - Counter(symbols_of(size)):
        return False
    return factor_of(size) % factor_of(divisor) == 0


def value_of(size: Size, symbols: Mapping[str, Any]) -> Any:
    return math.prod((symbols[name] for name in symbols_of(size)), start=factor_of(size))


def magnitude(size: Size) -> int:
    """For comparing sizes: its value if each symbol were vast."""
    return int(factor_of(size) * _VAST ** len(symbols_of(size)))


def dense_strides(shape: tuple[Size, ...]) -> tuple[Size, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

"""What a GEMM does to each finished sum. Templates know only this value, and not the options that gave it."""

from dataclasses import dataclass
from typing import NamedTuple


class Input(NamedTuple):
    """A tensor that threads read for themselves."""

    name: str
    dtype: str = "f32"
    by_row: bool = False  # whether it has a value for each row of C
    by_col: bool = False
    strides: tuple[str | None, ...] = ()  # the C entry's parameter, if any, for a matrix, a row and a column


class Step(NamedTuple):
    """Multiplies the value by an input or a scalar; or adds an input, times the scalar if there is one."""

    adds: bool
    input: Input | None = None
    scalar: str | None = None


class Traced(NamedTuple):
    """What the choice of a config has to know of traced steps."""

    part_cols: int  # a warp's columns are a multiple of this, unless the sums are swapped
    may_swap: bool
    bytes_moved: float  # for each sum, as are the next
    instructions: float
    registers: float = 0  # that a part's loads take


@dataclass(frozen=True)
class Epilogue:
    """The steps in order, and then the function. It is false if it leaves the sums as they are."""

    steps: tuple[Step, ...] = ()
    function: str | None = None
    is_gated: bool = False  # each even column goes through the function, and is multiplied by the next
    constants: tuple[str, ...] = ()  # the scalars that change a gate

    def __bool__(self) -> bool:
        return bool(self.steps or self.function)

    @property
    def inputs(self) -> list[Input]:
        return [step.input for step in self.steps if step.input]

    @property
    def scalars(self) -> list[str]:
        return [*(step.scalar for step in self.steps if step.scalar), *self.constants]

    @property
    def vectors(self) -> list[Input]:
        """The inputs that are small enough to prefetch."""
        return sorted(each for each in self.inputs if not (each.by_row and each.by_col))

    @property
    def by_row(self) -> bool:
        return any(each.by_row for each in self.inputs)

    @property
    def by_col(self) -> bool:
        return any(each.by_col for each in self.inputs)

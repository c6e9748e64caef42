"""How an operator declares its tensors and options."""

import math
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from opengemm.spec.fields import whole_number

LARGEST_F32 = torch.finfo(torch.float32).max


class Values:
    """What a declaration's functions are given: the sizes, options and tensors of a call, by name.

    `types` names the type of each tensor that the call has. The tensors are there only for formulas and samples.
    """

    types: dict[str, str]

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...


def require(condition: object, complaint: str) -> None:
    """Raises ValueError with the complaint, unless the condition holds."""
    if not condition:
        raise ValueError(complaint)


@dataclass(frozen=True)
class Input:
    """`dims` names the sizes, as in "*rows cols". A star folds any number of a tensor's dimensions into that one.
    "?queries" is a compile-time size whose dimension a call may leave out. It is then 0.

    The last dimension is contiguous, and the others have strides that are given at run time.
    """

    name: str
    dims: str | Callable[[Values], str]
    types: tuple[str, ...] | Callable[[Values], str] | None = None  # None is the operator's own dtype
    _: KW_ONLY
    optional: bool = False
    any_strides: bool = False  # the last dimension has a stride too
    broadcasts: bool = False  # it is expanded to the sizes that the other tensors give
    bounds_of: str = ""  # the size that it cuts into sequences; if it falls or leaves that, every result is NaN

    def dims_for(self, values: Values) -> list[str]:
        dims = (self.dims if isinstance(self.dims, str) else self.dims(values)).split()
        return [dim.lstrip("?") for dim in dims if dim[0] != "?" or getattr(values, dim[1:])]


@dataclass(frozen=True, kw_only=True)
class Written(Input):
    may_be: str = ""  # the inputs that it may be the very view of


@dataclass(frozen=True)
class Updated(Written):
    """The kernel builds on what it holds."""


@dataclass(frozen=True, kw_only=True)
class Output(Written):
    """It is allocated unless it is given. Of its `types`, it has the operator's dtype, or else the first."""

    when: str = ""  # it exists only with this flag or this tensor
    type_from: str = ""  # the option that can choose its type
    added_to_when: str = ""  # with this flag it is updated, and must be given
    only_in_sequences: bool = False  # for a token in no sequence it stays as it was, or is zeros if it is allocated


@dataclass(frozen=True)
class Real:
    """A run-time number. `example` serves where the function has no default and the caller no opinion."""

    smallest: float = -LARGEST_F32
    largest: float = LARGEST_F32
    example: float | None = None
    double: bool = False
    when_none: float | None = None

    def parse(self, name: str, value: Any) -> float:
        if value is None and self.when_none is not None:
            return self.when_none
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
        if not self.smallest <= value <= self.largest:  # type: ignore[operator]
            limits = f" from {self.smallest:.3g}" if self.smallest > -LARGEST_F32 else ""
            limits += f" up to {self.largest:.9g}" if self.largest < LARGEST_F32 else ""
            raise ValueError(f"{name} must be a finite number{limits}, got {value!r}")
        return float(value)


@dataclass(frozen=True)
class Whole:
    """A run-time integer. One that may exceed int64 is passed as its 64 bits."""

    smallest: int = 0
    largest: int = 2**63 - 1
    example: int | None = None
    when_none: int | None = None

    def parse(self, name: str, value: Any) -> int:
        number = whole_number(name, self.when_none if value is None else value, self.largest, self.smallest)
        return number - 2**64 if number >= 2**63 else number


@dataclass(frozen=True)
class Extra:
    """A run-time number, or a tuple of them, that a call may leave out. The kernel is specialised for whether it does.

    `parts` go by their names in the C entry, which has them only if they are given. `off` means the same as None.
    """

    parts: Mapping[str, Real | Whole]
    off: Any

    def parse(self, name: str, value: Any) -> Any:
        if value is None or (len(self.parts) == 1 and value == self.off):
            return None
        if len(self.parts) == 1:
            return next(iter(self.parts.values())).parse(name, value)
        if isinstance(value, str) and re.fullmatch(r"-?\d+(:-?\d+)*", value):  # as a command line spells it
            value = tuple(map(int, value.split(":")))
        if not isinstance(value, tuple | list) or len(value) != len(self.parts):
            spelling = ", ".join(self.parts)
            raise TypeError(f"{name} must be ({spelling}), or {spelling.replace(', ', ':')} as text; got {value!r}")
        parts = tuple(kind.parse(f"each of {name}", x) for kind, x in zip(self.parts.values(), value, strict=True))
        return None if parts == self.off else parts

    def scalars_of(self, value: Any) -> dict[str, Any]:
        if value is None:
            return {}
        return dict(zip(self.parts, value if len(self.parts) > 1 else (value,), strict=True))

    def value_from(self, scalars: Mapping[str, Any]) -> Any:
        """A part that they lack is its example."""
        parts = tuple(scalars.get(name, kind.example) for name, kind in self.parts.items())
        return parts if len(parts) > 1 else parts[0]


@dataclass(frozen=True)
class Choice:
    """The kernel is specialised for it."""

    values: tuple[Any, ...]
    synonyms: Mapping[str, str] = field(default_factory=dict)

    def parse(self, name: str, value: Any) -> Any:
        spelling = self.synonyms.get(value.lower(), value.lower()) if isinstance(value, str) else value
        if isinstance(value, torch.Tensor) or spelling not in self.values:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, self.values))}; got {value!r}")
        return self.values[self.values.index(spelling)]


@dataclass(frozen=True)
class Marker:
    meaning: str


FLAG = Choice((False, True))
SIZE = Marker("an option that gives the size of its name")
TYPE = Marker("an option that chooses an output's type")
BUCKETED = Marker("a run-time size whose magnitude chooses the config")
POSITIVE = Real(smallest=math.ldexp(1, -100))

Option = Real | Whole | Extra | Choice | Marker

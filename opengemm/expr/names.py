"""Turns the user's variable names into ones that C and C++ take, and that generated code does not use itself."""

import keyword
import re
from collections.abc import Iterable

from opengemm.expr.functions import FUNCTIONS

_KEYWORDS = """alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char16_t char32_t
char8_t class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype
default delete do double dynamic_cast else enum errno explicit export extern false float for friend goto if inline int
linux long math_errhandling mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public
register reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast stderr stdin
stdout struct switch template this thread_local throw true try typedef typeid typename typeof union unix unsigned using
virtual void volatile wchar_t while xor xor_eq"""
_OF_GENERATED_CODE = """bytes end_of_all period runs take take_bytes
args at cleared fresh for_each_place i in is_first_thread is_inside kept launch launched load narrow
part reduce_across_row row row_count rows scratch status store stream sums totals unpack
workspace workspace_bytes"""
_TAKEN = frozenset(
    [*_KEYWORDS.split(), *_OF_GENERATED_CODE.split(), *keyword.kwlist, *(each.cuda for each in FUNCTIONS.values())]
)
_LONGEST = 32


class Names:
    """Gives each name out once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def copy(self) -> "Names":
        return Names(self._taken)

    def new(self, wish: str) -> str:
        # In lower case, which keeps clear of types, constants and nearly all macros.
        words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", wish).lower()
        name = re.sub(r"[^a-z0-9]+", "_", words)[-_LONGEST:].strip("_")
        name = name if name[:1].isalpha() else f"v{name}"
        if name in _TAKEN or re.fullmatch(r"(size|workspace)\d+|(size|u?int\d+)_t", name):
            name += "_value"
        stem, number = name, 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name

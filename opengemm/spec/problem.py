"""What a kernel is specialised for, and what may change from call to call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

# M=1..3000 falls into 13 buckets; the steps are finer where the number of tile waves decides.
BUCKETS = (8, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 16384)


def bucket(rows: int) -> int:
    """The size at which a config for `rows` is tuned. Every config is right for every size."""
    return next((top for top in BUCKETS if rows <= top), BUCKETS[-1])


def bucket_before(rows: int) -> int:
    """The end of the bucket below, or 0."""
    return max((top for top in BUCKETS if top < rows), default=0)


@dataclass(frozen=True)
class Problem:
    """All that a kernel is specialised and tuned for. Each operator adds its own int, bool and str fields."""

    arch: str
    dtype: str


P = TypeVar("P", bound=Problem)


@dataclass(frozen=True)
class Call(Generic[P]):
    """A problem with its run-time values."""

    problem: P
    sizes: Mapping[str, int]  # they alone decide the size of a workspace
    others: Mapping[str, Any]  # strides and factors

    @property
    def scalars(self) -> dict[str, Any]:
        """In the order that the C entry takes them."""
        return {**self.sizes, **self.others}

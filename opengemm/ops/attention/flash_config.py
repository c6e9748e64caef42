"""The knobs of the flash attention kernels, and the widths of their tiles."""

import math
from dataclasses import dataclass
from typing import Any

from opengemm.spec.kernel import Config


@dataclass(frozen=True)
class FlashConfig(Config):
    held_rows: int  # of a CTA: queries, or keys in the pass for their gradients
    key_step: int  # keys that pass by at a time
    stages: int
    query_step: int = 0  # the same, in the pass for the keys' gradients
    strip_rows: int = 16  # of a warp
    persistent: bool = False
    held_stages: int = 1  # with 2, a CTA's next tile is loaded while it works on this one
    packed_heads: int = 1  # of one group, among which a tile's rows are shared
    one_pass: bool = False  # the pass for the keys' gradients also adds up the queries'

    @property
    def is_repeatable(self) -> bool:
        return not self.one_pass


def tile_cols(problem: Any) -> int:
    """A head is padded with zeros to whole panels."""
    return 32 * math.ceil(problem.head_dim / 32)


def value_cols(problem: Any) -> int:
    return 32 * math.ceil((problem.value_dim or problem.head_dim) / 32)

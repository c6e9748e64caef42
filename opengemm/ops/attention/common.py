"""What the attention operators have in common."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opengemm.ops.declared import POSITIVE, Draw, Operator, Real, Values, require
from opengemm.ops.declared.types import TYPES
from opengemm.spec.problem import Call

HEAD_SIZES = tuple(range(32, 257, 32))
SCALE = Real(POSITIVE.smallest, when_none=0.0)  # `scale_for` replaces the 0
_LARGEST_LENGTH = 2**30  # kernels count rows in 32 bits
_SIMULATED_FLOPS = 2**28


@dataclass(eq=False, repr=False, kw_only=True)
class Attention(Operator):
    dtypes: tuple[str, ...] = ("f16", "bf16")
    aligned_rows: bool = True
    vector_along: tuple[str, ...] = ("head_dim",)
    multiplications: Callable[[Values], float]
    few_rows: int  # what the simulator checks a large problem at

    def flops(self, call: Call[Any]) -> int:
        return 2 * round(self.multiplications(self.values_of(call)))

    def quick_rows(self, call: Call[Any]) -> int:
        is_small = max(self.flops(call), 16 * self.bytes_moved(call)) <= _SIMULATED_FLOPS
        return self.shape_of(call)[0] if is_small else self.few_rows


def scale_for(v: Values, key_dim: int) -> float:
    return getattr(v, "softmax_scale", 0) or 1 / math.sqrt(max(key_dim, 1))


def check_heads(v: Values) -> None:
    require(v.head_dim in HEAD_SIZES, f"the head size must be one of {list(HEAD_SIZES)}; got {v.head_dim}")
    require(v.heads % v.kv_heads == 0, f"{v.heads} query heads do not divide among {v.kv_heads} key and value heads")


def check_length(what: str, length: int) -> None:
    require(length <= _LARGEST_LENGTH, f"attention takes up to 2^30 {what}, got {length}")


def peaked_queries(draw: Draw, *shape: int) -> Tensor:
    """A few keys then decide each output, however many there are, so that one wrong key shows."""
    return 3 * draw.normal(*shape)


def bounded(draw: Draw, *shape: int) -> Tensor:
    return 2 * draw.uniform(*shape) - 1


def rounding_error(v: Values) -> float:
    """Weights add up to 1 and are rounded to the operands' type, so this bounds their error on `bounded` values."""
    return torch.finfo(TYPES[v.dtype].dtype).eps / 2


def weights_of(scores: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """The softmax over what is seen, which is zeros if nothing is; and the log-sum-exp."""
    masked = scores.masked_fill(~seen, -torch.inf)
    lse = masked.logsumexp(-1, keepdim=True)
    return torch.where(seen, (masked - lse).exp(), 0), lse[..., 0]

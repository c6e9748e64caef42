"""What the attention operators have in common."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opengemm.ops.declared import FLOATS, POSITIVE, Draw, Extra, Input, Operator, Real, Values, Whole, require
from opengemm.ops.declared.types import TYPES
from opengemm.spec.problem import Call

HEAD_SIZES = tuple(range(8, 257, 8))
SCALE = Real(POSITIVE.smallest, when_none=0.0)  # `scale_for` replaces the 0
WINDOW = Extra({"window_left": Whole(-1, example=1024), "window_right": Whole(-1, example=0)}, off=(-1, -1))
SOFTCAP = Extra({"softcap": Real(2**-20, 2**60, example=5.0)}, off=0)
NARROWER_VALUES = {"value_dim": "head_dim"}
SINKS = Input("sinks", "heads", FLOATS, optional=True)
_LARGEST_LENGTH = 2**30  # kernels count rows in 32 bits
_SIMULATED_FLOPS = 2**28
_LOWEST_SCORE = torch.finfo(torch.float32).min * math.log(2)  # kernels take scores to base 2, and lower ones overflow


@dataclass(eq=False, repr=False, kw_only=True)
class Attention(Operator):
    dtypes: tuple[str, ...] = ("f16", "bf16")
    aligned_rows: bool = True
    vector_along: tuple[str, ...] = ("head_dim", "value_dim")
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
    require(v.head_dim in HEAD_SIZES, f"the head size must be a multiple of 8, from 8 to 256; got {v.head_dim}")
    complaint = f"the values' size must be a multiple of 8, from 8 to the head size of {v.head_dim}; got {v.value_dim}"
    require(v.value_dim in HEAD_SIZES and v.value_dim <= v.head_dim, complaint)
    require(v.heads % v.kv_heads == 0, f"{v.heads} query heads do not divide among {v.kv_heads} key and value heads")


def check_length(what: str, length: int) -> None:
    require(length <= _LARGEST_LENGTH, f"attention takes up to 2^30 {what}, got {length}")


def peaked_queries(draw: Draw, *shape: int) -> Tensor:
    """A few keys then decide each output, however many there are, so that one wrong key shows."""
    return 3 * draw.normal(*shape)


def rival_sinks(draw: Draw, heads: int) -> Tensor:
    """Near the largest scores of `peaked_queries`, so that both matter."""
    return 6 + 2 * draw.normal(heads)


def bounded(draw: Draw, *shape: int) -> Tensor:
    return 2 * draw.uniform(*shape) - 1


def rounding_error(v: Values) -> float:
    """Weights add up to 1 and are rounded to the operands' type, so this bounds their error on `bounded` values."""
    return torch.finfo(TYPES[v.dtype].dtype).eps / 2


def capped(v: Values, scores: Tensor) -> Tensor:
    softcap = getattr(v, "softcap", None)
    return scores if softcap is None else softcap * (scores / softcap).tanh()


def weights_of(scores: Tensor, seen: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The softmax over what is seen, which is zeros if nothing is; and the log-sum-exp. Each row may have a sink."""
    seen = seen & ~(scores < _LOWEST_SCORE)
    masked = scores.masked_fill(~seen, -torch.inf)
    lse = masked.logsumexp(-1) if sinks is None else masked.logsumexp(-1).logaddexp(sinks)
    return torch.where(seen, (masked - lse[..., None]).exp(), 0), lse

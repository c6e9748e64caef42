"""Factors that keep a gradient within f16's range on its way into a product. They stay on the device."""

import torch
from torch import Tensor

F16_PEAK = 2.0**15  # the largest power of two that f16 holds


def largest_row(x: Tensor, order: float = torch.inf) -> Tensor:
    """The largest finite norm among the rows, in f32. A row of NaN must not decide how the others are scaled."""
    if x.numel() == 0:
        return x.new_zeros((), dtype=torch.float32)
    return torch.linalg.vector_norm(x.detach(), order, dim=-1, dtype=torch.float32).nan_to_num(0, 0).amax()


def factor_for(largest: Tensor) -> Tensor:
    """What to divide by, so that `largest` becomes at most `F16_PEAK`. A power of two, which adds no rounding."""
    return (largest / F16_PEAK).log2().ceil().exp2().clamp(min=torch.finfo(torch.float32).tiny)

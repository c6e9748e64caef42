"""Sums over each group's rows, from which the gradients of grouped weights and biases are made."""

import torch
from torch import Tensor

from opengemm.ops.gemm.api import gemm_dynamic_k

_ALIGNED_COLS = 8


def weight_gradient(
    left: Tensor, gather: Tensor | None, right: Tensor, offsets: Tensor, like: Tensor, factor: Tensor | None = None
) -> Tensor:
    """left[gather].T @ right for each group. It lies in memory as `like` does, so that autograd need not copy it."""
    experts, rows, cols = like.shape
    by_columns = like.stride(2) != 1 and like.stride(1) == 1
    out = like.new_empty(experts, cols, rows).mT if by_columns else like.new_empty(like.shape)
    return gemm_dynamic_k(left.T, right.T, offsets, out, gather=gather, scale_a=factor)


def sums_by_group(rows: Tensor, offsets: Tensor, gather: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
    """The f32 sum of each group of rows[gather], each times its weight if there are any."""
    count = len(rows if gather is None else gather)
    columns = rows.new_zeros(count, _ALIGNED_COLS)
    if weights is None:
        columns[:, 0] = 1
    else:  # a second column has what rounding took from the first
        columns[:, 0] = weights
        columns[:, 1] = weights - columns[:, 0]
    return gemm_dynamic_k(rows.T, columns.T, offsets, atype=rows.dtype, gather=gather, out_dtype=torch.float32).sum(2)

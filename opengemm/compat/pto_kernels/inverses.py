"""The four triangular inverses, which are here one exact operator."""

import torch
from torch import Tensor

import opengemm as og
from opengemm.compat.errors import as_runtime_errors
from opengemm.dispatch.arguments import require_tensors


@as_runtime_errors
def pto_tri_inv(x: Tensor, /) -> Tensor:
    """The inverse of unit lower-triangular matrices. The original ignores strides, so L.mT stands for L."""
    require_tensors(x=x)
    if x.ndim >= 2 and x.stride(-1) != 1 and x.stride(-2) == 1:
        return og.tri_inv(x.mT)
    return og.tri_inv(x)


@as_runtime_errors
def pto_tri_inv_ns(M: Tensor, num_iters: int = 0, scale_value: float = 0.0) -> Tensor:
    """(I + M)^-1 in f32, for strictly upper M. Nothing is iterated, so `num_iters` and `scale_value` have no effect."""
    return og.tri_inv(M, lower=False, out_dtype=torch.float32)


@as_runtime_errors
def pto_tri_inv_trick(M: Tensor, /) -> Tensor:
    """(I + M)^-1 in f32, for any strictly upper M: its 32nd power need not be 0."""
    return og.tri_inv(M, lower=False, out_dtype=torch.float32)


@as_runtime_errors
def pto_tri_inv_rec_unroll(
    M: Tensor, cu_seqlens: Tensor | None = None, is_bsnd_format: bool = False, is_lower: bool = False
) -> Tensor:
    """(I + M)^-1. With `is_bsnd_format`, M is [B, S, H, n] or [T, H, n], and n tokens of one head are a matrix."""
    require_tensors(M=M)
    if (bounds := given_bounds(cu_seqlens)) is None:
        return og.tri_inv(M, is_lower, packed=is_bsnd_format)
    if not is_bsnd_format or M.ndim < 3:
        raise ValueError(
            f"cu_seqlens needs is_bsnd_format=True and M of [B, S, H, n] or [T, H, n]; M is {list(M.shape)}"
        )
    return og.tri_inv(M.flatten(0, -3), is_lower, packed=True, cu_seqlens=bounds).view(M.shape)


def given_bounds(cu_seqlens: Tensor | None) -> Tensor | None:
    """The originals take a tensor of one element to mean that there is none."""
    return None if isinstance(cu_seqlens, Tensor) and cu_seqlens.numel() == 1 else cu_seqlens

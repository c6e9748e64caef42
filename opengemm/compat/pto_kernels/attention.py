"""Softmax attention."""

import torch

import opengemm as og
from opengemm.compat.errors import as_runtime_errors
from opengemm.compat.pto_kernels.basic import require_floats


@as_runtime_errors
def pto_flash_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False, qk_preload: int = 4
) -> torch.Tensor:
    """On [batch, heads, rows, head_dim], with an f32 result. Under `causal`, query i sees the keys up to i."""
    require_floats(4, q, k, v)
    if qk_preload not in range(2, 9):  # the original's pipeline depth, which here the tuner chooses
        raise ValueError(f"qk_preload must be from 2 to 8, got {qk_preload!r}")
    out = q.new_empty(q.shape, dtype=torch.float32)
    og.flash_attn(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bool(causal), align="top_left", out=out.transpose(1, 2)
    )
    return out

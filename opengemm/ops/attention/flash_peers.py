"""Torch's attention, which ours is timed against."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from opengemm.ops.attention.flash_formulas import seen_keys
from opengemm.ops.declared import Values


def forward(v: Values, back_end: SDPBackend | None = None) -> tuple[Tensor, None]:
    """With no `back_end`, torch chooses one."""
    if v.with_lse:
        raise RuntimeError("scaled_dot_product_attention returns no log-sum-exp")
    if any(each is not None for each in (v.softcap, v.sinks, v.dropout_p)):
        raise RuntimeError("scaled_dot_product_attention has no cap, no sinks, and a dropout of its own")
    is_shifted = v.causal and v.align == "bottom_right" and v.queries != v.keys
    needs_mask = is_shifted or v.window_size is not None or v.key_mask is not None
    with contextlib.nullcontext() if back_end is None else sdpa_kernel(back_end):
        out = functional.scaled_dot_product_attention(
            v.q.transpose(1, 2),
            v.k.transpose(1, 2),
            v.v.transpose(1, 2),
            seen_keys(v, v.queries, v.keys, slice(None), v.q.device) if needs_mask else None,
            is_causal=v.causal and not needs_mask,
            scale=v.softmax_scale,
            enable_gqa=v.heads != v.kv_heads,
        )
    return out.transpose(1, 2), None


def backward(v: Values, back_end: SDPBackend = SDPBackend.FLASH_ATTENTION) -> tuple[Tensor | None, ...]:
    """It is given the forward pass's results, as we are."""
    if v.causal and v.queries != v.keys:
        raise RuntimeError("its back ends differ in how they align a causal mask")
    if any(each is not None for each in (v.window_size, v.softcap, v.sinks, v.key_mask, v.dropout_p, v.grad_lse)):
        raise RuntimeError("its back ends take no window, cap, sinks, key mask, dropout or gradient of the log-sum-exp")
    aten, inputs = torch.ops.aten, [*(each.transpose(1, 2) for each in (v.grad_out, v.q, v.k, v.v, v.out)), v.lse]
    dense: dict[str, Any] = {"cum_seq_q": None, "cum_seq_k": None, "max_q": v.queries, "max_k": v.keys}
    options = {"dropout_p": 0.0, "is_causal": v.causal, "scale": v.softmax_scale}
    if v.q.is_cpu:
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(*inputs, **options)
    elif back_end == SDPBackend.CUDNN_ATTENTION:
        # Its log-sum-exp has a last axis of 1 in some versions of torch.
        lse = aten._scaled_dot_product_cudnn_attention(*(each.to("meta") for each in inputs[1:4]), None, True)[1]
        inputs[-1] = v.lse.view(lse.shape)
        unused = dict.fromkeys(("philox_seed", "philox_offset"), v.q.new_empty((), dtype=torch.int64))
        grads = aten._scaled_dot_product_cudnn_attention_backward(*inputs, attn_bias=None, **unused, **dense, **options)
    else:
        seed = v.q.new_empty(2, dtype=torch.uint64)
        unused = {"philox_seed": seed, "philox_offset": seed[0]}
        grads = aten._scaled_dot_product_flash_attention_backward(*inputs, **unused, **dense, **options)
    return *(each.transpose(1, 2) for each in grads), None

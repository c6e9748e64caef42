"""A model's attention, by our kernels: from tensors of `[batch, heads, tokens, width]`, and a mask in any form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from opengemm.dispatch.autocast import autocast_type, lowered, may_autocast
from opengemm.messages import warn_once
from opengemm.nn.subclassing import runs_eagerly
from opengemm.ops.attention.decode import attn_decode
from opengemm.ops.attention.flash import flash_attn, flash_attn_varlen
from opengemm.ops.gemm.api import linear

IN_F32 = "attention in f32, since its kernels take bf16 or f16; convert the model, or use autocast"
_HALF_TYPES = (torch.bfloat16, torch.float16)
_WIDEST_HEAD = 256
_SHORTEST_TABLE = 256
# A bias below this hides its key. A row of only such scores is too coarse in f32 to have a gradient.
_LOWEST_BIAS = -(2.0**19)


class Pattern(NamedTuple):
    """What a mask says, in the kernels' terms. They skip the tiles that it hides."""

    causal: bool = False  # the last query sees the last key in use
    window: tuple[int, int] | None = None
    key_mask: Tensor | None = None  # [batch, keys]
    keys: int | Tensor | None = None  # how many are in use. With one query, each sequence's count may be on the device
    bounds: Tensor | None = None  # of packed sequences, among the tokens of the whole batch


def why_left(q: Tensor, k: Tensor, v: Tensor, tables: Sequence[Tensor] = ()) -> str | None:
    """Why our kernels cannot serve this call. `tables` are dense masks and biases."""
    if any(hasattr(type(each), "device_mesh") or each.is_nested for each in (q, k, v)):
        return "attention on DTensors or nested tensors"
    if not q.ndim == k.ndim == v.ndim == 4 or q.shape[0] != k.shape[0] or not q.numel():
        return "attention on tensors that are not [batch, heads, tokens, width]"
    if k.shape[:3] != v.shape[:3] or q.shape[1] % k.shape[1]:
        return "attention that broadcasts its queries, or its keys and values apart"
    if autocast_type(q) not in _HALF_TYPES:
        return IN_F32
    if q.shape[3] % 8 or v.shape[3] % 8 or not v.shape[3] <= q.shape[3] <= _WIDEST_HEAD:
        return "attention whose heads are wider than 256 or than their keys, or no multiple of 8"
    if torch.is_grad_enabled() and any(each.requires_grad for each in tables):
        return "attention with a bias that is being trained"
    return None


def say_left(reason: str) -> None:
    if not torch.compiler.is_compiling():
        warn_once(f"torch runs {reason}")


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    tables: Sequence[Tensor] = (),
    scale: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Returns `[batch, tokens, heads, width]`. Of `tables`, a bool one hides keys and the others add to the scores."""
    if may_autocast():
        q, k, v = lowered(q=q, k=k, v=v)
    causal, window, key_mask, keys, bounds = pattern
    (batch, heads, queries, _), room = q.shape, k.shape[2]
    tables = [each[(None,) * (4 - each.ndim)] for each in tables]
    for place, each in enumerate(tables):
        if key_mask is None and each.dtype == torch.bool and each.shape[1] == each.shape[2] == 1:
            key_mask, tables = each[:, 0, 0].expand(batch, room).contiguous(), tables[:place] + tables[place + 1 :]
            break
    q, k, v = _aligned(q).transpose(1, 2), _aligned(k), _aligned(v)
    options: dict[str, Any] = {"window_size": window, "softcap": softcap, "sinks": sinks}
    is_trained = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, sinks))
    if queries == 1 and not (tables or dropout or is_trained) and (causal or window is None):
        if not isinstance(keys, Tensor):
            keys = torch.full((batch,), room if keys is None else keys, dtype=torch.int32, device=q.device)
        return attn_decode(q, k, v, keys, scale, key_mask=key_mask, **options)

    if isinstance(keys, Tensor):  # a lone query's reach becomes part of the mask, so that the host need not know it
        distances = keys[:, None] - 1 - torch.arange(room, device=q.device)
        seen = (distances >= 0) & (distances <= (window[0] if window else room))
        key_mask, causal, options["window_size"] = seen if key_mask is None else seen & key_mask, False, None
    elif keys is not None and keys < room:
        k, v, key_mask = k[:, :, :keys], v[:, :, :keys], None if key_mask is None else key_mask[:, :keys]
    k, v, options["dropout_p"] = k.transpose(1, 2), v.transpose(1, 2), dropout or None
    if bounds is not None:
        flat = (each.flatten(0, 1) for each in (q, k, v))
        packed: Any = flash_attn_varlen(*flat, bounds, bounds, causal, scale, **options)  # type: ignore[call-arg, arg-type]
        return packed.unflatten(0, (batch, queries))
    mods = _mods(tables, (batch, heads, queries, room), is_trained)
    return flash_attn(q, k, v, causal, scale, key_mask=key_mask, **options, **mods)  # type: ignore[return-value]


def _aligned(x: Tensor) -> Tensor:
    """Kernels read rows that start on a 16-byte boundary."""
    *outer, inner = x.stride()
    offset = 0 if torch.compiler.is_compiling() else x.storage_offset()
    is_aligned = inner == 1 and offset % 8 == 0 and all(stride % 8 == 0 for stride in outer)
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def _mods(tables: Sequence[Tensor], shape: tuple[int, int, int, int], is_trained: bool) -> dict[str, Any]:
    def whole(table: Tensor) -> Tensor:
        table = table.expand(*table.shape[:3], shape[3])
        if shape[2] == 1:  # each new size of a table is traced, and a decoder's grows with every step
            table = functional.pad(table, (0, max(_SHORTEST_TABLE, 1 << (shape[3] - 1).bit_length()) - shape[3]))
        return table.detach().contiguous().expand(*shape[:3], -1)

    masks, biases = ([whole(x) for x in tables if (x.dtype == torch.bool) == is_mask] for is_mask in (True, False))

    def is_seen(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Any:
        return masks[0][b, h, query, key] & masks[-1][b, h, query, key]

    def biased(score: Tensor, b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
        score = sum((each[b, h, query, key] for each in biases), score)
        return torch.where(score < _LOWEST_BIAS, -torch.inf, score) if is_trained else score

    return {"mask_mod": is_seen if masks else None, "score_mod": biased if biases else None}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Torch's function of this name."""
    tables = [] if attn_mask is None else [attn_mask]
    reason = why_left(query, key, value, tables)
    if not reason and is_causal and (tables or query.shape[2] > key.shape[2]):
        reason = "causal attention with a mask too, or with more queries than keys"
    if isinstance(scale, Tensor) or (scale is not None and scale <= 0) or dropout_p >= 1:
        reason = "attention whose scale is no positive number, or that drops every weight"
    if reason or not runs_eagerly(query, key, value, *tables):
        say_left(reason or "attention on tensor subclasses")
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return functional.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)  # type: ignore[arg-type]
    pattern = Pattern(causal=True, keys=query.shape[2]) if is_causal else Pattern()
    mixed = attend(query, key, value, pattern, tables, scale, dropout_p).transpose(1, 2)
    return mixed.contiguous() if query.is_contiguous() else mixed  # as torch's, which callers may view


class MultiheadAttention(torch.nn.MultiheadAttention):
    """For torch's class, which multiplies by its weights itself."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        masks = [each for each in (key_padding_mask, attn_mask) if each is not None]
        like_heads = query.new_empty(()).expand(1, 1, 1, self.head_dim)
        reason = why_left(like_heads, like_heads, like_heads, masks)
        if need_weights or query.ndim != 3 or query.is_nested:
            reason = "MultiheadAttention that returns its weights, or has no batch; pass need_weights=False"
        if reason:
            say_left(reason)
            others = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            return super().forward(query, key, value, *others)

        q, k, v = (x.unflatten(2, (self.num_heads, -1)) for x in self._projected(query, key, value))
        q, k, v = (x.permute(0, 2, 1, 3) if self.batch_first else x.permute(1, 2, 0, 3) for x in (q, k, v))
        # As in torch, the hint stands for the mask only if there is no padding.
        is_causal = is_causal and attn_mask is not None and key_padding_mask is None and q.shape[2] == k.shape[2]
        tables = [] if key_padding_mask is None else [key_padding_mask[:, None, None]]
        if attn_mask is not None and not is_causal:
            tables.append(attn_mask if attn_mask.ndim == 2 else attn_mask.unflatten(0, (-1, self.num_heads)))
        tables = [~each if each.dtype == torch.bool else each for each in tables]  # here, true hides a key
        mixed = attend(q, k, v, Pattern(is_causal), tables, dropout=self.dropout * self.training).flatten(2)
        return linear(
            mixed if self.batch_first else mixed.transpose(0, 1), self.out_proj.weight, self.out_proj.bias
        ), None

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        if self.in_proj_weight is not None and query is key is value:
            return linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        own = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = own if self.in_proj_weight is None else self.in_proj_weight.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return [linear(*each) for each in zip((query, key, value), weights, biases, strict=True)]

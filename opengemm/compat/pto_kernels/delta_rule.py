"""The stages of Gated DeltaNet and Kimi Delta Attention, in chunks of 128 tokens.

Where an original has required arguments after `cu_seqlens`, they default to None here, and None is refused.
"""

from typing import Any

import torch
from torch import Tensor

import opengemm as og
from opengemm.compat.errors import as_runtime_errors
from opengemm.compat.pto_kernels.inverses import given_bounds
from opengemm.dispatch.arguments import require_tensors
from opengemm.formats.checks import refuse_if
from opengemm.ops.declared import require
from opengemm.spec.fields import whole_number

_CHUNK = 128


class _Packing:
    """Views the originals' tensors as [batch, tokens, heads, ...], which is how the native stages take them."""

    def __init__(self, batch_size: object, seq_len: object, cu_seqlens: Tensor | None, per_channel: bool) -> None:
        sequences, bounds = whole_number("batch_size", batch_size), given_bounds(cu_seqlens)
        if bounds is not None and require_tensors(cu_seqlens=bounds)["cu_seqlens"].numel() != sequences + 1:
            raise ValueError(f"cu_seqlens has {bounds.numel()} values, and batch_size={sequences} needs one more")
        self._batch = (sequences, whole_number("seq_len", seq_len)) if bounds is None else None
        self.options: dict[str, Any] = {"chunk_size": _CHUNK, "per_channel": per_channel, "cu_seqlens": bounds}

    def view(self, layout: str, **tensors: Tensor) -> list[Tensor]:
        """`layout` has a letter for each dimension, and T for the tokens."""
        views = []
        for name, tensor in require_tensors(**tensors).items():
            if tensor.ndim != len(layout):
                raise ValueError(f"{name} must be [{', '.join(layout)}], got {list(tensor.shape)}")
            by_token = tensor.movedim(layout.index("T"), 0)
            batch, tokens = self._batch or (1, len(by_token))
            if batch * tokens != len(by_token):
                raise ValueError(f"{name} has {len(by_token)} tokens, but batch_size * seq_len is {batch * tokens}")
            views.append(by_token.unflatten(0, (batch, tokens)))
        return views


def _check_mask(name: str, mask: Tensor, with_diagonal: bool) -> None:
    """The kernels have the triangle built in."""
    require_tensors(**{name: mask})
    diagonal = "with" if with_diagonal else "without"
    complaint = f"{name} must be the [{_CHUNK}, {_CHUNK}] lower triangle of ones, {diagonal} its diagonal"
    require(mask.shape == (_CHUNK, _CHUNK), complaint)
    refuse_if((mask != torch.ones_like(mask).tril(0 if with_diagonal else -1)).any(), complaint)


@as_runtime_errors
def pto_gdn_chunk_cumsum(g: Tensor, batch_size: int, seq_len: int, cu_seqlens: Tensor | None = None) -> Tensor:
    packing = _Packing(batch_size, seq_len, cu_seqlens, per_channel=False)
    return og.delta_cumsum(*packing.view("TH", g=g), exact=True, **packing.options).flatten(0, 1)


@as_runtime_errors
def pto_kda_gate_cumsum(g: Tensor, batch_size: int, seq_len: int, cu_seqlens: Tensor | None = None) -> Tensor:
    packing = _Packing(batch_size, seq_len, cu_seqlens, per_channel=True)
    return og.delta_cumsum(*packing.view("THD", g=g), exact=True, **packing.options).flatten(0, 1)


@as_runtime_errors
def pto_gdn_scaled_dot_kkt(
    K: Tensor, Beta: Tensor, G: Tensor, Msk: Tensor, batch_size: int, seq_len: int, cu_seqlens: Tensor | None = None
) -> Tensor:
    packing = _Packing(batch_size, seq_len, cu_seqlens, per_channel=False)
    (k,), (beta, gates) = packing.view("THD", K=K), packing.view("HT", Beta=Beta, G=G)
    _check_mask("Msk", Msk, with_diagonal=False)
    return og.delta_kkt(k, beta, gates, **packing.options).flatten(0, 1)


@as_runtime_errors
def pto_kda_kkt(
    K: Tensor, G_cs: Tensor, Beta: Tensor, batch_size: int, seq_len: int, cu_seqlens: Tensor | None = None
) -> Tensor:
    packing = _Packing(batch_size, seq_len, cu_seqlens, per_channel=True)
    (k, gates), (beta,) = packing.view("HTD", K=K, G_cs=G_cs), packing.view("HT", Beta=Beta)
    return og.delta_kkt(k, beta, gates, **packing.options).flatten(0, 1)


@as_runtime_errors
def pto_gdn_wy_fast(
    K: Tensor,
    V: Tensor,
    Beta: Tensor,
    G: Tensor,
    A: Tensor,
    batch_size: int,
    seq_len: int,
    cu_seqlens: Tensor | None = None,
) -> list[Tensor]:
    """[W, U]."""
    packing = _Packing(batch_size, seq_len, cu_seqlens, per_channel=False)
    (k, v), (inverse,) = packing.view("THD", K=K, V=V), packing.view("THC", A=A)
    beta, gates = packing.view("HT", Beta=Beta, G=G)
    return [each.flatten(0, 1) for each in og.delta_wy(k, v, beta, gates, inverse, **packing.options)]


@as_runtime_errors
def pto_kda_wy(
    K: Tensor,
    V: Tensor,
    G: Tensor,
    Beta: Tensor,
    INV: Tensor,
    batch_size: int,
    seq_len: int,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """(U, W)."""
    packing = _Packing(batch_size, seq_len, cu_seqlens, per_channel=True)
    (k, gates), (v,) = packing.view("HTD", K=K, G=G), packing.view("THD", V=V)
    (beta,), (inverse,) = packing.view("HT", Beta=Beta), packing.view("THC", INV=INV)
    w, u = og.delta_wy(k, v, beta, gates, inverse, **packing.options)
    return u.flatten(0, 1), w.flatten(0, 1)


@as_runtime_errors
def pto_chunk_h(
    K: Tensor,
    W: Tensor,
    U: Tensor,
    G: Tensor,
    cu_seqlens: Tensor | None = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
    total_chunks: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """GDN's state on entry to each chunk, the corrected values, and the final states."""
    packing = _Packing(batch_size, seq_len, cu_seqlens, per_channel=False)
    (k, w, u), (gates,) = packing.view("THD", K=K, W=W, U=U), packing.view("HT", G=G)
    chunks = whole_number("total_chunks", total_chunks)
    states, v_new, final = og.delta_states(k, w, u, gates, output_final_state=True, chunks=chunks, **packing.options)
    assert final is not None
    return states, v_new.flatten(0, 1), og.cast(final, K.dtype)


@as_runtime_errors
def pto_kda_chunk_h(
    K: Tensor,
    W: Tensor,
    U: Tensor,
    G: Tensor,
    cu_seqlens: Tensor | None = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
    total_chunks: int | None = None,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The state on entry to each chunk, and the corrected values."""
    if chunk_size != _CHUNK:
        raise ValueError(f"chunk_size must be {_CHUNK}, as it is in the other stages; got {chunk_size!r}")
    packing = _Packing(batch_size, seq_len, cu_seqlens, per_channel=True)
    (k, gates), (w, u) = packing.view("HTD", K=K, G=G), packing.view("THD", W=W, U=U)
    states, v_new, _ = og.delta_states(
        k, w, u, gates, chunks=whole_number("total_chunks", total_chunks), **packing.options
    )
    return states, v_new.flatten(0, 1)


@as_runtime_errors
def pto_gdn_chunk_o(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    S: Tensor,
    G: Tensor,
    Msk: Tensor,
    batch_size: int,
    seq_len: int,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """S is [total_chunks * H, D, D], or as `pto_chunk_h` returns it."""
    packing = _Packing(batch_size, seq_len, cu_seqlens, per_channel=False)
    (q, k, v_new), (gates,) = packing.view("THD", Q=Q, K=K, V=V), packing.view("HT", G=G)
    _check_mask("Msk", Msk, with_diagonal=True)
    require_tensors(S=S)
    heads = V.shape[1]
    states = S.unflatten(0, (len(S) // heads, heads)) if S.ndim == 3 and heads and len(S) % heads == 0 else S
    return og.delta_outputs(q, k, v_new, states, gates, 1.0, **packing.options).flatten(0, 1)


@as_runtime_errors
def pto_kda_chunk_o(
    Q: Tensor,
    K: Tensor,
    V_corr: Tensor,
    S: Tensor,
    G: Tensor,
    Mask: Tensor,
    cu_seqlens: Tensor | None = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
    total_chunks: int | None = None,
) -> Tensor:
    packing = _Packing(batch_size, seq_len, cu_seqlens, per_channel=True)
    (q, k, gates), (v_new,) = packing.view("HTD", Q=Q, K=K, G=G), packing.view("THD", V_corr=V_corr)
    _check_mask("Mask", Mask, with_diagonal=True)
    require_tensors(S=S)
    if S.shape[:1] != (whole_number("total_chunks", total_chunks),):
        raise ValueError(f"S is {list(S.shape)}, and must be [total_chunks = {total_chunks}, H, D, D]")
    return og.delta_outputs(q, k, v_new, S, gates, 1.0, **packing.options).flatten(0, 1)

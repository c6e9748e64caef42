"""`ks.embedding`."""

from typing import Any

import torch

import opengemm as og
from opengemm.compat.kernel_set.calling import Invocation


def _indices(call: Invocation, num_tokens: int, embed_dim: int, is_64: bool | None) -> Any:
    """None if there is nothing to do."""
    call.require_sizes(0, num_tokens=num_tokens, embed_dim=embed_dim)
    return call.view("indices", call.index_type("indices", is_64), (num_tokens,)) if num_tokens and embed_dim else None


def embedding_lookup(
    out: Any,
    table: Any,
    indices: Any,
    num_tokens: int,
    embed_dim: int,
    indices_i64: bool | None = None,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    call = Invocation(
        "embedding_lookup", [] if num_tokens else ["out", "indices"], out=out, table=table, indices=indices
    )
    if (ids := _indices(call, num_tokens, embed_dim, indices_i64)) is not None:
        kind = call.float_type(dtype, ["table", "out"])
        rows = call.view("table", kind, (call.rows_in(["table"], embed_dim, kind), embed_dim))
        with call.running_on(stream):
            og.embedding_lookup(rows, ids, out=call.view("out", kind, (num_tokens, embed_dim)))
    return out


def embedding_backward(
    grad_table_fp32: Any,
    grad_out: Any,
    indices: Any,
    num_tokens: int,
    embed_dim: int,
    indices_i64: bool | None = None,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    buffers = {"grad_table_fp32": grad_table_fp32, "grad_out": grad_out, "indices": indices}
    call = Invocation("embedding_backward", [] if num_tokens else ["grad_out", "indices"], **buffers)
    if (ids := _indices(call, num_tokens, embed_dim, indices_i64)) is not None:
        grads = call.view("grad_out", call.float_type(dtype, ["grad_out"]), (num_tokens, embed_dim))
        vocab = call.rows_in(["grad_table_fp32"], embed_dim, torch.float32)
        table = call.view("grad_table_fp32", torch.float32, (vocab, embed_dim))
        with call.running_on(stream):
            og.embedding_backward(grads, ids, accumulate=True, out=table)
    return grad_table_fp32

"""Recognises the epilogues that `gemm` has already, so that its kernels and stored configs serve them."""

from typing import NamedTuple

from opengemm.expr.graph import Node
from opengemm.expr.index import Index
from opengemm.ops.declared.types import FLOAT_DTYPES
from opengemm.ops.fused import epilogues
from opengemm.ops.fused.body import Body, Placement
from opengemm.ops.gemm.problem import ACTIVATIONS


class BuiltIn(NamedTuple):
    out: Node
    bias: Placement | None
    activation: str | None


def built_in(body: Body) -> BuiltIn | None:
    assert body.product
    (store, *others), cols = body.stores, body.product.cols
    col, value = Index.over("col", cols), store.value
    if others or not epilogues.is_elementwise(body) or store.place != body.space.start(cols) + col:
        return None
    activation, bias = value.op if value.op in ACTIVATIONS else None, None
    value = value.args[0] if activation else value
    if value.op == "add":
        load, value = sorted(value.args, key=lambda node: node.op)
        if load.op != "load" or load.dtype not in FLOAT_DTYPES or load.attrs[1].terms != col.terms:
            return None
        bias = Placement(load.attrs[0], Index(offset=load.attrs[1].offset), (cols,), (1,))
    is_plain = value.op == "sum" and store.buffer.dtype in (*FLOAT_DTYPES, body.product.node.dtype)
    return BuiltIn(store.buffer, bias, activation) if is_plain else None

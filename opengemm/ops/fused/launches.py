"""From a kernel's body to the operator that runs it, with the arguments of its C entry."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from opengemm.expr.graph import Node
from opengemm.expr.index import Index
from opengemm.expr.sizes import RunTime, is_fixed, value_of
from opengemm.ops.fused.body import Body, Placement, alignment_of
from opengemm.ops.fused.built_in import built_in
from opengemm.ops.fused.products import PREFIX, TracedGemm
from opengemm.ops.fused.rows import RowsOp
from opengemm.ops.gemm.op import GEMM, GEMM_DYNAMIC_K
from opengemm.ops.gemm.tensors import AXES
from opengemm.spec.layout import ALIGNMENT, Layout
from opengemm.spec.op import Op
from opengemm.spec.problem import Call


class Launch(NamedTuple):
    body: Body
    op: Op[Any]
    call: Call[Any]  # at the sizes that it was made for
    pointers: list[tuple[Node, Index]]  # a buffer, and an offset in its elements
    scalars: list[Any]  # sizes and number nodes, which hold for any run-time sizes


def launch_of(body: Body, arch: str, symbols: Mapping[str, int]) -> Launch:
    pointers = [(buffer, Index()) for buffer in (*body.loaded, *body.written)]
    scalars = [*(RunTime(1, (name,)) for name in body.symbols), *body.numbers]
    if body.product is None:
        rows = RowsOp(body, arch, symbols)
        return Launch(body, rows, rows.typical_call(None), pointers, [body.space.rows, *scalars])  # type: ignore[arg-type]

    node, operands = body.product.node, dict(body.product.operands)
    is_dynamic = not is_fixed(operands["a"].shape[-1])
    plain = built_in(body)
    if plain and is_dynamic and (plain.bias or plain.activation):
        plain = None
    if plain and plain.bias:
        operands["bias"] = plain.bias
    op: Op[Any] = GEMM_DYNAMIC_K if is_dynamic else GEMM
    layouts = {name: _layout(each, symbols) for name, each in operands.items()}
    options = {"out_dtype": plain.out.dtype, "activation": plain.activation} if plain else {"out_dtype": torch.float32}
    call = op.bind(arch, layouts, atype=node.attrs[0], **options)
    placed = [(operands[name].buffer, operands[name].offset) for name in op.layouts(call) if name != "out"]
    sizes = functools.partial(_as_sizes, node, operands, symbols)
    if plain:
        return Launch(body, op, call, [*placed, (plain.out, Index())], sizes(call.scalars))
    traced = TracedGemm(body, call, symbols)
    call = traced.typical_call(None)
    own = {name: value for name, value in call.scalars.items() if not name.startswith(PREFIX)}
    return Launch(body, traced, call, [*placed, *pointers], [*sizes(own), *scalars])


def _layout(placement: Placement, symbols: Mapping[str, int]) -> Layout:
    shape, strides = (tuple(value_of(size, symbols) for size in sizes) for sizes in placement[2:])
    start = alignment_of(placement.buffer) + placement.offset.evaluated({}, symbols) * placement.buffer.dtype.itemsize
    return Layout(shape, strides, placement.buffer.dtype, start % ALIGNMENT)


def _as_sizes(
    product: Node, operands: Mapping[str, Placement], symbols: Mapping[str, int], scalars: Mapping[str, Any]
) -> list[Any]:
    """What each of a GEMM's scalars stands for. It may have chosen one itself, such as a lone row's stride."""
    *batch, m, n = product.shape
    known = {"m": m if "batch" in scalars else math.prod([*batch, m]), "k": operands["a"].shape[-1]}
    known |= {"batch": math.prod(batch), "out_batch_stride": m * n}
    for name, each in operands.items():
        known |= {f"{name}_{axis}_stride": x for axis, x in zip(AXES[::-1], each.strides[::-1], strict=False)}
    return [
        known[name] if name in known and value_of(known[name], symbols) == value else value
        for name, value in scalars.items()
    ]

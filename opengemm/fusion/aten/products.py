"""Torch's matrix products, and our own."""

from typing import Any

import torch

from opengemm.expr.graph import Node
from opengemm.formats.table import resolve_format
from opengemm.fusion.aten.rules import Lowerer, rule
from opengemm.fusion.refusals import Unsupported
from opengemm.ops.gemm.epilogue_arguments import activation_name, check_gate_layout
from opengemm.ops.gemm.problem import GATED

_FLOAT_FORMATS = ("bf16", "f16", "tf32", "f32")


def _product(b: Lowerer, x: Node, y: Node, format: str | None = None, **others: Node | None) -> Node:
    """x [M, K] times y [N, K]. Where a side is a vector, that is a reduction, and needs no tensor cores."""
    given = {name: node for name, node in others.items() if node}
    if format is None:
        if x.dtype != y.dtype:
            raise TypeError(f"a product's operands must have one type, got {x.dtype} and {y.dtype}")
        if x.dtype in (torch.int16, torch.int32, torch.int64, torch.bool):
            raise Unsupported(f"no format multiplies {x.dtype}")
        format = b.f32_format if x.dtype == torch.float32 else resolve_format(x.dtype, y.dtype, None, None, None).name
    if format in _FLOAT_FORMATS and not given:
        if x.shape[-1] == 1:
            return b.apply("mul", x, b.transposed(y), dtype=b.dtype)
        if y.shape[-2] == 1 or (x.shape[-2] == 1 and b.is_backward and y.op == "permute"):
            return _with_vector(b, x, y)
    return b.product(x, y, format, b.dtype, **given)


def _with_vector(b: Lowerer, x: Node, y: Node) -> Node:
    shape, last = (*x.shape[:-1], y.shape[-2]), len(x.shape) - 1
    if (x if y.shape[-2] == 1 else y).op == "permute":  # it is summed down the columns, as it lies
        x, y, last = b.transposed(x), b.transposed(y), last - 1
    return b.cast(b.reshape(b.reduce("sum", b.apply("mul", x, y, dtype=torch.float32), [last]), shape), b.dtype)


@rule("mm bmm _int_mm")
def _mm(b: Lowerer, x: Node, y: Node, *_: Any) -> Node:
    return _product(b, x, b.transposed(y))


@rule("mv dot vdot")
def _mv(b: Lowerer, x: Node, y: Node) -> Node:
    return b.reshape(_product(b, b.reshape(x, (1, *x.shape)[-2:]), b.reshape(y, (1, *y.shape))), b.shape)


def _added(b: Lowerer, product: Node, alpha: float, c: Node | None, beta: float) -> Node:
    """As in BLAS, c is not read when beta is 0."""
    product = b.apply("mul", product, alpha, dtype=b.dtype)
    return b.apply("add", product, b.apply("mul", c, beta), dtype=b.dtype) if c and beta else product


@rule("addmm.default baddbmm.default")
def _addmm(b: Lowerer, c: Node, x: Node, y: Node, beta: float, alpha: float) -> Node:
    return _added(b, _mm(b, x, y), alpha, c, beta)


@rule("addbmm")
def _addbmm(b: Lowerer, c: Node, x: Node, y: Node, beta: float, alpha: float) -> Node:
    return _added(b, b.reshape(b.reduce("sum", _mm(b, x, y), [0]), b.shape), alpha, c, beta)


@rule("_scaled_mm")
def _scaled_mm(b: Lowerer, x: Node, y: Node, scale_a: Node, scale_b: Node, bias: Node | None, *_: Any) -> Node:
    shapes = {scale_a: (x.shape[0], 1), scale_b: (1, y.shape[1])}
    if any(each.dtype != torch.float32 or (each.numel > 1 and each.shape != shape) for each, shape in shapes.items()):
        raise Unsupported("it takes f32 factors for a whole tensor or for each row; og.gemm takes the others")
    scale_a, scale_b = (b.reshape(each, (each.numel, 1)) for each in (scale_a, scale_b))
    format = resolve_format(x.dtype, y.dtype, None, None, None).name
    return _added(b, _product(b, x, b.transposed(y), format, scale_a=scale_a, scale_b=scale_b), 1, bias, 1)


@rule("gemm")
def _gemm(b: Lowerer, x: Node, y: Node, sfa: Node | None, sfb: Node | None, *others: Any) -> Node:
    c, bias, scale_a, scale_b, atype, btype, _, alpha, beta, activation, gate_layout, _, *choices = others
    if any(choices):
        raise Unsupported("og.fuse chooses each kernel and its config, so drop batch_invariant, portable and config")
    entry = resolve_format(x.dtype, y.dtype, sfa.dtype if sfa else None, atype, btype)
    sums = _product(b, x, y, entry.name, sfa=sfa, sfb=sfb, scale_a=scale_a, scale_b=scale_b)
    if bias and len(bias.shape) == 2:  # a row for each matrix
        bias = b.reshape(bias, (bias.shape[0], 1, bias.shape[1])[-len(sums.shape) :])
    sums, name = _added(b, _added(b, sums, alpha, c, beta), 1, bias, 1), activation_name(activation, 0)
    if name not in GATED:
        return sums if name == "none" else b.apply(name, sums)
    check_gate_layout(name, gate_layout)
    firsts, step = ((0, b.shape[-1]), 1) if gate_layout == "halves" else ((0, 1), 2)
    gate, up = (b.slice(sums, len(sums.shape) - 1, first, b.shape[-1], step) for first in firsts)
    return b.apply("mul", b.apply(GATED[name], gate), up)


@rule("gemm_dynamic_k")
def _gemm_dynamic_k(b: Lowerer, x: Node, y: Node, offsets: Node | None, gather: Node | None, *others: Any) -> Node:
    c, scale_a, scale_b, atype, btype, _, alpha, beta, *choices = others
    if offsets or gather:
        raise Unsupported("it has groups")
    options = (atype, btype, None, alpha, beta, None, None, False, *choices)
    return _gemm(b, x, y, None, None, c, None, scale_a, scale_b, *options)

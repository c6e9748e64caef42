"""`ks.norm`. The backward passes add to the parameters' gradients."""

from typing import Any

import torch

import opengemm as og
from opengemm.compat.kernel_set.calling import Invocation, Size


def _views(call: Invocation, rows: Size, cols: Size, dtype: Any, matrices: str, vectors: str) -> list[Any]:
    (rows, cols), kind = call.matrix(rows, cols, "input"), call.float_type(dtype, matrices.split())
    by_column = [call.view(name, torch.float32 if "fp32" in name else kind, (cols,)) for name in vectors.split()]
    return [*call.views(matrices, kind, rows, cols), *by_column]


def rms_norm(
    out: Any,
    input: Any,
    weight: Any,
    rows: Size = None,
    cols: Size = None,
    eps: float = 1e-6,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    call = Invocation("rms_norm", out=out, input=input, weight=weight)
    x, y, w = _views(call, rows, cols, dtype, "input out", "weight")
    with call.running_on(stream):
        og.rms_norm(x, w, eps, out=y)
    return out


def rms_norm_residual(
    out: Any,
    residual_out: Any,
    input: Any,
    residual: Any,
    weight: Any,
    rows: Size = None,
    cols: Size = None,
    eps: float = 1e-6,
    dtype: Any = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    call = Invocation(
        "rms_norm_residual", out=out, residual_out=residual_out, input=input, residual=residual, weight=weight
    )
    x, added, y, total, w = _views(call, rows, cols, dtype, "input residual out residual_out", "weight")
    with call.running_on(stream):
        og.rms_norm_residual(x, added, w, eps, out=y, residual_out=total)
    return out, residual_out


def layer_norm(
    out: Any,
    input: Any,
    weight: Any,
    bias: Any = None,
    rows: Size = None,
    cols: Size = None,
    eps: float = 1e-5,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    call = Invocation("layer_norm", ["bias"], out=out, input=input, weight=weight, bias=bias)
    x, y, w, b = _views(call, rows, cols, dtype, "input out", "weight bias")
    with call.running_on(stream):
        og.layer_norm(x, w, b, eps, out=y)
    return out


def rms_norm_backward(
    grad_input: Any,
    grad_weight_fp32: Any,
    grad_out: Any,
    input: Any,
    weight: Any,
    rows: Size = None,
    cols: Size = None,
    eps: float = 1e-6,
    dtype: Any = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    results = {"grad_input": grad_input, "grad_weight_fp32": grad_weight_fp32}
    call = Invocation("rms_norm_backward", (), **results, grad_out=grad_out, input=input, weight=weight)
    x, dy, dx, w, dw = _views(call, rows, cols, dtype, "input grad_out grad_input", "weight grad_weight_fp32")
    with call.running_on(stream):
        og.rms_norm_backward(dy, x, w, eps, grad_x=dx, grad_weight=dw)
    return grad_input, grad_weight_fp32


def layer_norm_backward(
    grad_input: Any,
    grad_weight_fp32: Any,
    grad_bias_fp32: Any,
    grad_out: Any,
    input: Any,
    weight: Any,
    rows: Size = None,
    cols: Size = None,
    eps: float = 1e-5,
    dtype: Any = None,
    stream: Any = None,
) -> tuple[Any, Any, Any]:
    results = {"grad_input": grad_input, "grad_weight_fp32": grad_weight_fp32, "grad_bias_fp32": grad_bias_fp32}
    call = Invocation("layer_norm_backward", (), **results, grad_out=grad_out, input=input, weight=weight)
    vectors = "weight grad_weight_fp32 grad_bias_fp32"
    x, dy, dx, w, dw, db = _views(call, rows, cols, dtype, "input grad_out grad_input", vectors)
    with call.running_on(stream):
        og.layer_norm_backward(dy, x, w, eps, grad_x=dx, grad_weight=dw, grad_bias=db)
    return grad_input, grad_weight_fp32, grad_bias_fp32

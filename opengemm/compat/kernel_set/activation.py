"""`ks.activation`."""

import functools
from collections.abc import Callable
from typing import Any

import opengemm as og
from opengemm.compat.kernel_set.calling import Invocation, Size, apply


def relu(out: Any, input: Any, n: Size = None, dtype: Any = None, stream: Any = None) -> Any:
    return apply("relu", functools.partial(og.relu, nan_to_zero=True), n, dtype, stream, out=out, input=input)


def silu(out: Any, input: Any, n: Size = None, dtype: Any = None, stream: Any = None) -> Any:
    return apply("silu", og.silu, n, dtype, stream, out=out, input=input)


def gelu(out: Any, input: Any, n: Size = None, tanh_approx: bool = False, dtype: Any = None, stream: Any = None) -> Any:
    operator = functools.partial(og.gelu, tanh_approx=bool(tanh_approx))
    return apply("gelu", operator, n, dtype, stream, out=out, input=input)


def _gated(function: str, operator: Callable[..., object], rows: Size, inter: Size, *how: Any, **buffers: Any) -> Any:
    rows, inter = Invocation(function, **buffers).matrix(rows, inter, "gate")
    return apply(function, operator, rows * inter, *how, **buffers)


def swiglu(
    out: Any, gate: Any, up: Any, rows: Size = None, inter: Size = None, dtype: Any = None, stream: Any = None
) -> Any:
    return _gated("swiglu", og.swiglu, rows, inter, dtype, stream, out=out, gate=gate, up=up)


def geglu(
    out: Any,
    gate: Any,
    up: Any,
    rows: Size = None,
    inter: Size = None,
    tanh_approx: bool = False,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    operator = functools.partial(og.geglu, tanh_approx=bool(tanh_approx))
    return _gated("geglu", operator, rows, inter, dtype, stream, out=out, gate=gate, up=up)


def swiglu_packed(
    out: Any, input: Any, rows: Size = None, inter: Size = None, dtype: Any = None, stream: Any = None
) -> Any:
    call = Invocation("swiglu_packed", out=out, input=input)
    (rows, inter), kind = call.matrix(rows, inter, "input", halved=True), call.float_type(dtype, ["input", "out"])
    with call.running_on(stream):
        og.swiglu_packed(call.view("input", kind, (rows, 2 * inter)), out=call.view("out", kind, (rows, inter)))
    return out


def swiglu_backward(
    grad_gate: Any,
    grad_up: Any,
    grad_out: Any,
    gate: Any,
    up: Any,
    rows: Size = None,
    inter: Size = None,
    dtype: Any = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    def operator(second: Any, *inputs: Any, out: Any) -> None:
        og.swiglu_backward(*inputs, grad_gate=out, grad_up=second)

    buffers = {"grad_gate": grad_gate, "grad_up": grad_up, "grad_out": grad_out, "gate": gate, "up": up}
    return _gated("swiglu_backward", operator, rows, inter, dtype, stream, **buffers), grad_up

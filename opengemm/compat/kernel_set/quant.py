"""`ks.quant`."""

from collections.abc import Callable
from typing import Any

import torch

import opengemm as og
from opengemm.compat.kernel_set.calling import Invocation
from opengemm.compat.kernel_set.enums import DType, QuantMode, Status

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def _views(call: Invocation, rows: int, cols: int, mode: Any, floats: str, dtype: Any, code_type: Any) -> list[Any]:
    """The input, the output, the scale, and what one scale covers."""
    call.require_sizes(1, rows=rows, cols=cols)
    if mode not in (QuantMode.PER_TENSOR, QuantMode.PER_TOKEN):
        raise call.error(f"mode must be PER_TENSOR or PER_TOKEN, got {mode!r}")
    kind = call.float_type(dtype, [floats])
    code = torch.int8 if code_type is None else call.float_type(code_type, [], _FP8)
    data = [call.view(name, kind if name == floats else code, (rows, cols)) for name in ("input", "out")]
    per, shape = ("row", (rows, 1)) if mode == QuantMode.PER_TOKEN else ("tensor", (1,))
    return [*data, call.view("scale", torch.float32, shape), per]


def _quantize(operator: Callable[..., object], buffers: dict[str, Any], stream: Any, *how: Any) -> tuple[Any, Any]:
    call = Invocation(operator.__name__, (), **buffers)
    x, out, scale, per = _views(call, *how)
    with call.running_on(stream):
        operator(x, per, floored=True, out=out, scale=scale)
    return buffers["out"], buffers["scale"]


def _dequantize(operator: Callable[..., object], buffers: dict[str, Any], stream: Any, *how: Any) -> Any:
    call = Invocation(operator.__name__, (), **buffers)
    x, out, scale, per = _views(call, *how)
    with call.running_on(stream):
        operator(x, scale, per, out=out)
    return buffers["out"]


def quantize_fp8(
    out: Any,
    scale: Any,
    input: Any,
    rows: int,
    cols: int,
    in_dtype: Any = None,
    fp8_dtype: Any = DType.F8E4M3,
    mode: Any = QuantMode.PER_TENSOR,
    stream: Any = None,
) -> tuple[Any, Any]:
    buffers = {"out": out, "scale": scale, "input": input}
    return _quantize(og.quantize_fp8, buffers, stream, rows, cols, mode, "input", in_dtype, fp8_dtype)


def dequantize_fp8(
    out: Any,
    input: Any,
    scale: Any,
    rows: int,
    cols: int,
    out_dtype: Any = None,
    fp8_dtype: Any = DType.F8E4M3,
    mode: Any = QuantMode.PER_TENSOR,
    stream: Any = None,
) -> Any:
    buffers = {"out": out, "scale": scale, "input": input}
    return _dequantize(og.dequantize_fp8, buffers, stream, rows, cols, mode, "out", out_dtype, fp8_dtype)


def quantize_int8(
    out: Any,
    scale: Any,
    input: Any,
    rows: int,
    cols: int,
    in_dtype: Any = None,
    mode: Any = QuantMode.PER_TOKEN,
    stream: Any = None,
) -> tuple[Any, Any]:
    buffers = {"out": out, "scale": scale, "input": input}
    return _quantize(og.quantize_int8, buffers, stream, rows, cols, mode, "input", in_dtype, None)


def dequantize_int8(
    out: Any,
    input: Any,
    scale: Any,
    rows: int,
    cols: int,
    out_dtype: Any = None,
    mode: Any = QuantMode.PER_TOKEN,
    stream: Any = None,
) -> Any:
    buffers = {"out": out, "scale": scale, "input": input}
    return _dequantize(og.dequantize_int8, buffers, stream, rows, cols, mode, "out", out_dtype, None)


def dequantize_int4(
    out: Any,
    qweight_packed: Any,
    scales: Any,
    zeros: Any,
    k: int,
    n: int,
    group_size: int,
    out_dtype: Any = None,
    stream: Any = None,
) -> Any:
    call = Invocation("dequantize_int4", out=out, qweight_packed=qweight_packed, scales=scales, zeros=zeros)
    call.require_sizes(1, k=k, n=n, group_size=group_size)
    if k % 8 or k % group_size:
        raise call.error(
            f"k={k} must be a multiple of 8 and of group_size={group_size}", Status.ERROR_UNSUPPORTED_SHAPE
        )
    kind = call.float_type(out_dtype, ["out", "scales"])
    words, (factors, offsets) = (
        call.view("qweight_packed", torch.int32, (k // 8, n)),
        call.views("scales zeros", kind, k // group_size, n),
    )
    with call.running_on(stream):
        og.dequantize_int4(words, factors, offsets, group_size, out=call.view("out", kind, (k, n)))
    return out

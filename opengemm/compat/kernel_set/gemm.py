"""`ks.gemm`. Unless transposed, A is stored [M, K] and B is stored [K, N]. Each function returns its first argument."""

from typing import Any

import torch

import opengemm as og
from opengemm.compat.kernel_set.calling import HALVES, Invocation, exact_format
from opengemm.compat.kernel_set.enums import Activation, QuantMode, Status
from opengemm.formats.weights import prepare_weight


def gemm(
    c: Any,
    a: Any,
    b: Any,
    m: int,
    n: int,
    k: int,
    trans_a: bool = False,
    trans_b: bool = False,
    lda: int = 0,
    ldb: int = 0,
    ldc: int = 0,
    alpha: float = 1.0,
    beta: float = 0.0,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    """C = alpha * op(A) @ op(B) + beta * C. `ld*` are stored row strides, and 0 means dense."""
    call = Invocation("gemm", c=c, a=a, b=b)
    call.require_sizes(1, m=m, n=n, k=k)
    dense = {"lda": m if trans_a else k, "ldb": k if trans_b else n, "ldc": n}
    pitches = {name: given or dense[name] for name, given in zip(dense, (lda, ldb, ldc), strict=True)}
    for name, pitch in pitches.items():
        call.require_sizes(dense[name], **{name: pitch})
    kind = call.float_type(dtype, "abc")
    x = call.view("a", kind, (m, k), _strides(pitches["lda"], trans_a))
    y = call.view("b", kind, (n, k), _strides(pitches["ldb"], not trans_b))
    out = call.view("c", kind, (m, n), (pitches["ldc"], 1))
    with call.running_on(stream):
        og.gemm(x, y, out=out, atype=exact_format(kind), alpha=alpha, beta=beta, c=out)
    return c


def gemm_bias_act(
    d: Any,
    a: Any,
    b: Any,
    m: int,
    n: int,
    k: int,
    bias: Any = None,
    alpha: float = 1.0,
    act: Activation = Activation.NONE,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    """D = act(alpha * A @ B + bias)."""
    call = Invocation("gemm_bias_act", ["bias"], d=d, a=a, b=b, bias=bias)
    call.require_sizes(1, m=m, n=n, k=k)
    kind = call.float_type(dtype, "abd")
    x, y, out = call.view("a", kind, (m, k)), call.view("b", kind, (k, n)).T, call.view("d", kind, (m, n))
    with call.running_on(stream):
        options = {"bias": call.view("bias", kind, (n,)), "alpha": alpha, "activation": Activation(act).name}
        og.gemm(x, y, out=out, atype=exact_format(kind), **options)
    return d


def gemm_batched(
    c: Any,
    a: Any,
    b: Any,
    batch: int,
    m: int,
    n: int,
    k: int,
    trans_a: bool = False,
    trans_b: bool = False,
    stride_a: int | None = None,
    stride_b: int | None = None,
    stride_c: int | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    """`gemm` on dense matrices that lie `stride_*` elements apart. A stride of 0 shares an operand."""
    call = Invocation("gemm_batched", c=c, a=a, b=b)
    call.require_sizes(1, batch=batch, m=m, n=n, k=k)
    given = {"stride_a": (stride_a, m * k), "stride_b": (stride_b, k * n), "stride_c": (stride_c, m * n)}
    steps = {name: dense if stride is None else stride for name, (stride, dense) in given.items()}
    call.require_sizes(0, **steps)
    kind = call.float_type(dtype, "abc")
    x = call.view("a", kind, (batch, m, k), (steps["stride_a"], *_strides(m if trans_a else k, trans_a)))
    y = call.view("b", kind, (batch, n, k), (steps["stride_b"], *_strides(k if trans_b else n, not trans_b)))
    out = call.view("c", kind, (batch, m, n), (steps["stride_c"], n, 1))
    with call.running_on(stream):
        og.gemm(x, y, out=out, atype=exact_format(kind), alpha=alpha, beta=beta, c=out)
    return c


def gemm_w8a8(
    c: Any,
    a_i8: Any,
    b_i8: Any,
    a_scale: Any,
    b_scale: Any,
    m: int,
    n: int,
    k: int,
    bias: Any = None,
    a_mode: QuantMode = QuantMode.PER_TOKEN,
    b_mode: QuantMode = QuantMode.PER_CHANNEL,
    out_dtype: Any = None,
    stream: Any = None,
) -> Any:
    """C = (A @ B) * a_scale * b_scale + bias, with exact integer sums."""
    call = Invocation("gemm_w8a8", ["bias"], c=c, a_i8=a_i8, b_i8=b_i8, a_scale=a_scale, b_scale=b_scale, bias=bias)
    call.require_sizes(1, m=m, n=n, k=k)
    if a_mode not in (QuantMode.PER_TENSOR, QuantMode.PER_TOKEN):
        raise call.error(f"a_mode must be PER_TENSOR or PER_TOKEN, got {a_mode!r}")
    if b_mode not in (QuantMode.PER_TENSOR, QuantMode.PER_CHANNEL):
        raise call.error(f"b_mode must be PER_TENSOR or PER_CHANNEL, got {b_mode!r}")
    kind = call.float_type(out_dtype, "c")
    tensors = {
        "a": call.view("a_i8", torch.int8, (m, k)),
        "b": call.view("b_i8", torch.int8, (k, n)).T,
        "scale_a": call.view("a_scale", torch.float32, () if a_mode == QuantMode.PER_TENSOR else (m, 1)),
        "scale_b": call.view("b_scale", torch.float32, () if b_mode == QuantMode.PER_TENSOR else (n, 1)),
        "bias": call.view("bias", kind, (n,)),
        "out": call.view("c", kind, (m, n)),
    }
    with call.running_on(stream):
        og.gemm(**tensors)
    return c


def gemm_w4a16(
    c: Any,
    a: Any,
    b_packed: Any,
    scales: Any,
    zeros: Any,
    m: int,
    n: int,
    k: int,
    group_size: int,
    bias: Any = None,
    dtype: Any = None,
    stream: Any = None,
) -> Any:
    """C = A @ ((codes - zeros) * scales) + bias. The codes are bytes [K/2, N], and no `zeros` means 0.

    This lays the weight out anew on every call. For speed, call `og.prepare_weight` once, and then `og.linear`.
    """
    call = Invocation(
        "gemm_w4a16", ["zeros", "bias"], c=c, a=a, b_packed=b_packed, scales=scales, zeros=zeros, bias=bias
    )
    call.require_sizes(1, m=m, n=n, k=k)
    group = k if group_size <= 0 else group_size
    if k % 2 or k % group:
        raise call.error(f"k is {k}; it must be even, and a multiple of group_size", Status.ERROR_UNSUPPORTED_SHAPE)
    kind = call.float_type(dtype, "ac", HALVES)
    codes = call.view("b_packed", torch.uint8, (k // 2, n)).T
    steps, points = (call.view(name, kind, (n, k // group), (1, n)) for name in ("scales", "zeros"))
    x, out, added = call.view("a", kind, (m, k)), call.view("c", kind, (m, n)), call.view("bias", kind, (n,))
    with call.running_on(stream):
        points = torch.zeros_like(steps) if points is None else points
        if torch.is_grad_enabled() and (steps.requires_grad or points.requires_grad):
            raise call.error("it has no gradient for scales or zeros; detach them")
        og.gemm(
            x, prepare_weight(codes, dtype=kind, group_size=int(group), scales=steps, zeros=points), out=out, bias=added
        )
    return c


def _strides(pitch: int, by_columns: bool) -> tuple[int, int]:
    return (1, pitch) if by_columns else (pitch, 1)

"""`ks.elementwise`."""

from typing import Any

import opengemm as og
from opengemm.compat.kernel_set.calling import Invocation, Size, apply
from opengemm.compat.kernel_set.enums import TORCH_TO_KS


def add(out: Any, a: Any, b: Any, n: Size = None, dtype: Any = None, stream: Any = None) -> Any:
    return apply("add", og.add, n, dtype, stream, out=out, a=a, b=b)


def add_residual(residual: Any, x: Any, n: Size = None, dtype: Any = None, stream: Any = None) -> Any:
    return apply("add_residual", lambda x, out: og.add_residual_(out, x), n, dtype, stream, residual=residual, x=x)


def mul(out: Any, a: Any, b: Any, n: Size = None, dtype: Any = None, stream: Any = None) -> Any:
    return apply("mul", og.mul, n, dtype, stream, out=out, a=a, b=b)


def scale(out: Any, x: Any, scale: float, n: Size = None, dtype: Any = None, stream: Any = None) -> Any:
    return apply("scale", lambda x, out: og.scale(x, scale, out=out), n, dtype, stream, out=out, x=x)


def axpby(
    out: Any, a: Any, alpha: float, b: Any, beta: float, n: Size = None, dtype: Any = None, stream: Any = None
) -> Any:
    def operator(a: Any, b: Any, out: Any) -> None:
        og.axpby(a, alpha, b, beta, out=out)

    return apply("axpby", operator, n, dtype, stream, out=out, a=a, b=b)


def cast(out: Any, dst_dtype: Any, inp: Any, src_dtype: Any = None, n: Size = None, stream: Any = None) -> Any:
    call = Invocation("cast", ["inp", "out"] if n == 0 else [], inp=inp, out=out)
    if count := call.count(n):
        x = call.view("inp", call.float_type(src_dtype, ["inp"], list(TORCH_TO_KS)), (count,))
        y = call.view("out", call.float_type(dst_dtype, ["out"], list(TORCH_TO_KS)), (count,))
        with call.running_on(stream):
            og.cast(x, clamp_non_finite=True, out=y)
    return out

"""The pointwise functions of an expression: how CUDA spells each, and what torch says that it gives."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

# How tightly C's operators bind.
CHOICE, OR, AND, BITS, COMPARISON, SUM, PRODUCT, PREFIX, ATOM = range(9)


class Function(NamedTuple):
    cuda: str  # a function's name, or a pattern with {} for each operand
    reference: Callable[..., torch.Tensor]
    binds: int = ATOM
    instructions: int = 1  # roughly
    jumps: bool = False  # a tiny change of an operand may change the result by a whole step


def _slope(backward: Any, **options: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda x: backward(torch.ones_like(x), x, **options)


def _rounded_quotient(mode: str) -> Callable[..., torch.Tensor]:
    return lambda a, b: torch.div(a, b if b.is_floating_point() else b.where(b != 0, 1), rounding_mode=mode)


def _remainder(function: Any) -> Callable[..., torch.Tensor]:
    return lambda a, b: function(a, b if b.is_floating_point() else b.where(b != 0, 1))


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OF_THE_C_LIBRARY = "log log2 log10 log1p expm1 sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh"
_OF_THE_C_LIBRARY += " erf erfc erfinv lgamma hypot pow"

COMPARISONS = frozenset(_COMPARISONS)
NEED_ARITHMETIC = ("maximum", "minimum", "floor_divide", "trunc_divide", "remainder", "fmod")  # arithmetic.cuh
ACTIVATIONS = (
    "relu",
    "gelu",
    "gelu_tanh",
    "silu",
    "exp",
    "sigmoid",
    "tanh",
    "gelu_slope",
    "gelu_tanh_slope",
    "silu_slope",
)
FUNCTIONS: dict[str, Function] = {
    "add": Function("{} + {}", operator.add, SUM),
    "sub": Function("{} - {}", operator.sub, SUM),
    "mul": Function("{} * {}", operator.mul, PRODUCT),
    "div": Function("{} / {}", operator.truediv, PRODUCT, 4),
    "neg": Function("-{}", operator.neg, PREFIX, 0),
    "abs": Function("abs", torch.abs, instructions=0),
    "maximum": Function("maximum", torch.maximum),
    "minimum": Function("minimum", torch.minimum),
    "copysign": Function("copysignf", torch.copysign, jumps=True),
    "where": Function("{} ? {} : {}", torch.where, CHOICE),
    "and": Function("{} && {}", torch.logical_and, AND),
    "or": Function("{} || {}", torch.logical_or, OR),
    "not": Function("!{}", torch.logical_not, PREFIX),
    "bitwise_and": Function("{} & {}", operator.and_, BITS),
    "bitwise_or": Function("{} | {}", operator.or_, BITS),
    "bitwise_xor": Function("{} ^ {}", operator.xor, BITS),
    "bitwise_not": Function("~{}", operator.invert, PREFIX),
    "left_shift": Function("{} << {}", operator.lshift, BITS),
    "right_shift": Function("{} >> {}", operator.rshift, BITS),
    **{
        name: Function(f"{{}} {c} {{}}", getattr(torch, name), COMPARISON, jumps=True)
        for name, c in _COMPARISONS.items()
    },
    "floor": Function("floorf", torch.floor, jumps=True),
    "ceil": Function("ceilf", torch.ceil, jumps=True),
    "trunc": Function("truncf", torch.trunc, jumps=True),
    "round": Function("rintf", torch.round, jumps=True),
    "floor_divide": Function("floor_divide", _rounded_quotient("floor"), instructions=30, jumps=True),
    "trunc_divide": Function("trunc_divide", _rounded_quotient("trunc"), instructions=10, jumps=True),
    "remainder": Function("floor_remainder", _remainder(torch.remainder), instructions=30, jumps=True),
    "fmod": Function("trunc_remainder", _remainder(torch.fmod), instructions=30, jumps=True),
    "sqrt": Function("sqrtf", torch.sqrt, instructions=8),
    "rsqrt": Function("rsqrtf", torch.rsqrt, instructions=4),
    "exp": Function("exponential", torch.exp, instructions=2),
    "exp2": Function("exp2f", torch.exp2, instructions=4),
    **{name: Function(f"{name}f", getattr(torch, name), instructions=20) for name in _OF_THE_C_LIBRARY.split()},
    "relu": Function("relu", torch.relu),
    "sigmoid": Function("sigmoid", torch.sigmoid, instructions=5),
    "tanh": Function("hyperbolic_tangent", torch.tanh, instructions=10),
    "silu": Function("silu", functional.silu, instructions=6),
    "gelu": Function("gelu", functional.gelu, instructions=11),
    "gelu_tanh": Function("gelu_tanh", functools.partial(functional.gelu, approximate="tanh"), instructions=8),
    "silu_slope": Function("silu_slope", lambda x: x.sigmoid() * (1 + x * (-x).sigmoid()), instructions=9),
    "gelu_slope": Function("gelu_slope", _slope(torch.ops.aten.gelu_backward), instructions=16),
    "gelu_tanh_slope": Function(
        "gelu_tanh_slope", _slope(torch.ops.aten.gelu_backward, approximate="tanh"), instructions=16
    ),
}

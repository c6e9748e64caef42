"""Pointwise operators, casts, and those that make a tensor from nothing."""

import functools
import math
from typing import Any

import torch

from opengemm.expr.builder import Operand, common_type, constant_in
from opengemm.expr.functions import COMPARISONS
from opengemm.expr.graph import VIEWS, Node, behind_views
from opengemm.fusion.aten.rules import RULES, Lowerer, rule
from opengemm.fusion.refusals import Unsupported

_SAME_NAME = """abs neg exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan atan2 sinh cosh tanh
asinh acosh atanh erf erfc erfinv lgamma hypot copysign sigmoid silu remainder fmod floor_divide"""
_ON_BOOLS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}
_ON_BOOLS |= {"bitwise_and": "and", "bitwise_or": "or", "bitwise_not": "not", "bitwise_xor": "ne"}
_OTHER_NAME = {"__lshift__": "left_shift", "__rshift__": "right_shift"}
_OTHER_NAME |= {"bitwise_left_shift": "left_shift", "bitwise_right_shift": "right_shift"}
_LARGEST_MULTIPLIED_POWER = 8


def _plain(name: str, b: Lowerer, *operands: Operand) -> Node:
    return b.apply(_ON_BOOLS.get(name, name) if b.dtype == torch.bool else name, *operands, dtype=b.dtype)


for _name in (*_SAME_NAME.split(), *_ON_BOOLS, *_OTHER_NAME):
    RULES[_name] = functools.partial(_plain, _OTHER_NAME.get(_name, _name))


@rule("add")
def _add(b: Lowerer, x: Operand, y: Operand, alpha: Any = 1) -> Node:
    return _plain("add", b, x, y if alpha == 1 else _plain("mul", b, y, alpha))


@rule("sub")
def _sub(b: Lowerer, x: Operand, y: Operand, alpha: Any = 1) -> Node:
    return _plain("sub", b, x, _plain("mul", b, y, alpha))


@rule("rsub")
def _rsub(b: Lowerer, x: Operand, y: Operand, alpha: Any = 1) -> Node:
    return _sub(b, y, x, alpha)


@rule("div")
def _div(b: Lowerer, x: Operand, y: Operand, rounding_mode: str | None = None) -> Node:
    if b.is_backward and isinstance(x, Node) and x.op == "expand" and y == x.numel // x.args[0].numel > 1:
        # The gradient of a mean, which must follow the number of rows.
        sizes = (*[1] * len(x.shape), *x.args[0].shape)[-len(x.shape) :]
        return _plain("div", b, x, b.count(x, [axis for axis, size in enumerate(sizes) if size == 1]))
    return _plain(f"{rounding_mode}_divide" if rounding_mode else "div", b, x, y)


@rule("reciprocal")
def _reciprocal(b: Lowerer, x: Node) -> Node:
    return _plain("div", b, 1, x)


@rule("pow")
def _pow(b: Lowerer, x: Operand, y: Operand) -> Node:
    power, base = (constant_in(each) if isinstance(each, Node) else each for each in (y, x))
    if power in range(_LARGEST_MULTIPLIED_POWER + 1):
        result = b.full(b.shape, 1, b.dtype) if power < 2 else _pow(b, x, int(power) // 2)
        result = _plain("mul", b, result, result)
        return _plain("mul", b, result, x) if power % 2 else result
    if not b.dtype.is_floating_point:
        raise Unsupported(f"a power of integers needs an exponent from 0 to {_LARGEST_MULTIPLIED_POWER}")
    if power in (0.5, -0.5):
        return _plain("sqrt" if power > 0 else "rsqrt", b, x)
    if power in range(-_LARGEST_MULTIPLIED_POWER, 0):
        return _plain("div", b, 1, _pow(b, x, -power))
    return _plain("exp2", b, y) if base == 2 else _plain("pow", b, x, y)


@rule("relu")
def _relu(b: Lowerer, x: Node) -> Node:
    return _plain("relu", b, x) if b.dtype.is_floating_point else _plain("maximum", b, x, 0)


@rule("gelu")
def _gelu(b: Lowerer, x: Node, approximate: str) -> Node:
    return _plain("gelu_tanh" if approximate == "tanh" else "gelu", b, x)


@rule("gelu_backward")
def _gelu_backward(b: Lowerer, grad: Node, x: Node, approximate: str) -> Node:
    return _plain("mul", b, grad, _plain("gelu_tanh_slope" if approximate == "tanh" else "gelu_slope", b, x))


@rule("silu_backward")
def _silu_backward(b: Lowerer, grad: Node, x: Node) -> Node:
    return _plain("mul", b, grad, _plain("silu_slope", b, x))


def _to_whole(name: str, b: Lowerer, x: Node, decimals: int = 0) -> Node:
    if not b.dtype.is_floating_point:
        return x
    return _plain("div", b, _plain(name, b, _plain("mul", b, x, 10.0**decimals)), 10.0**decimals)


RULES.update({name: functools.partial(_to_whole, name) for name in ("floor", "ceil", "trunc", "round")})


@rule("sign sgn")
def _sign(b: Lowerer, x: Node) -> Node:
    return x if b.dtype == torch.bool else _plain("sub", b, b.apply("gt", x, 0), b.apply("lt", x, 0))


@rule("clamp")
def _clamp(b: Lowerer, x: Node, low: Operand | None, high: Operand | None) -> Node:
    x = x if low is None else _plain("maximum", b, x, low)
    return x if high is None else _plain("minimum", b, x, high)


RULES["clamp_min"], RULES["clamp_max"] = RULES["maximum"], RULES["minimum"]


def _passing_over_nan(name: str, b: Lowerer, x: Node, y: Node) -> Node:
    return _where(b, _isnan(b, x), y, _where(b, _isnan(b, y), x, _plain(name, b, x, y)))


RULES["fmax"], RULES["fmin"] = (functools.partial(_passing_over_nan, name) for name in ("maximum", "minimum"))


@rule("where")
def _where(b: Lowerer, condition: Node, x: Operand, y: Operand) -> Node:
    return b.apply("where", condition, x, y, dtype=b.dtype)


@rule("masked_fill")
def _masked_fill(b: Lowerer, x: Node, mask: Node, value: Operand) -> Node:
    return _where(b, mask, value, x)


def compare(name: str, b: Lowerer, x: Operand, y: Operand) -> Node:
    first, second = (_as_compared(b, _found_again(b, one, other), other) for one, other in ((x, y), (y, x)))
    return b.apply(name, first, second, dtype=common_type(x, y))


def _as_compared(b: Lowerer, scalar: Operand, other: Operand) -> Operand:
    """Torch rounds a number to the type of the tensor that it meets, so that x == 0.1 can hold in bf16."""
    is_narrow = isinstance(other, Node) and other.shape and other.dtype in (torch.bfloat16, torch.float16)
    if not is_narrow or behind_views(other).op not in ("input", "narrow"):  # type: ignore[arg-type]
        return scalar
    if isinstance(scalar, Node):
        return scalar if scalar.shape else b.cast(scalar, other.dtype, rounds=True)  # type: ignore[union-attr]
    return torch.tensor(float(scalar), dtype=other.dtype, device="cpu").item()  # type: ignore[union-attr]


def _found_again(b: Lowerer, node: Operand, other: Operand) -> Operand:
    """If it is the greatest or least of `other`, a copy that is marked. Both then come from the very same bits."""
    chain, source = [], node
    while isinstance(source, Node) and source is not other:
        is_extreme = source.op == "reduce" and source.attrs[0] in ("max", "min")
        if not (is_extreme or source.op in (*VIEWS, "cast")):
            return node
        chain.append(source)
        source = source.args[0]
    if not isinstance(source, Node) or not any(each.op == "reduce" for each in chain):
        return node
    for each in reversed(chain):
        attrs = (*each.attrs[:3], "backward" if b.is_backward else "forward") if each.op == "reduce" else each.attrs
        source = b.make(each.op, [source], attrs, each.shape, each.dtype).labelled_like(each)
    return source


RULES.update({name: functools.partial(compare, name) for name in COMPARISONS})
RULES.update({f"logical_{name}": functools.partial(_plain, name) for name in ("and", "or", "not")})
RULES["logical_xor"] = functools.partial(_plain, "ne")


@rule("isnan")
def _isnan(b: Lowerer, x: Node) -> Node:
    return b.apply("ne", x, x)


@rule("signbit")
def _signbit(b: Lowerer, x: Node) -> Node:
    return b.apply("lt", b.apply("copysign", 1.0, x) if x.dtype.is_floating_point else x, 0)


@rule("_to_copy clone convert_element_type lift_fresh_copy")
def _converted(b: Lowerer, x: Node, *_: Any) -> Node:
    return b.cast(x, b.dtype, b.rounds)


@rule("copy fill")
def _copied(b: Lowerer, target: Node, source: Operand, *_: Any) -> Node:
    if not isinstance(source, Node):
        return b.full(b.shape, source, b.dtype)
    return _converted(b, b.reshape(source, source.shape[max(len(source.shape) - len(b.shape), 0) :]))


_FILLED = {"zero zeros zeros_like new_zeros empty empty_like new_empty empty_strided new_empty_strided": 0}
_FILLED |= {"empty_permuted _efficientzerotensor": 0, "ones ones_like new_ones": 1}
for _names, _value in _FILLED.items():
    rule(_names)(lambda b, *_, value=_value: b.full(b.shape, value, b.dtype))
for _names, _place in {"scalar_tensor": 0, "full full_like": 1, "new_full": 2}.items():
    rule(_names)(lambda b, *arguments, place=_place: b.full(b.shape, arguments[place], b.dtype))


def _counted(b: Lowerer, start: float, step: float) -> Node:
    return _plain("add", b, _plain("mul", b, b.iota(b.shape, 0), step), start)


RULES["arange.default"] = lambda b, *_: _counted(b, 0, 1)
RULES["arange.start"] = lambda b, start, *_: _counted(b, start, 1)
RULES["arange.start_step"] = lambda b, start, end, step, *_: _counted(b, start, step)
RULES["iota"] = lambda b, length, start, step, *_: _counted(b, start, step)
RULES["eye"] = lambda b, *_: b.apply("eq", b.iota(b.shape, 0), b.iota(b.shape, 1))
RULES["linspace.default"] = lambda b, start, end, steps, *_: _counted(b, start, (end - start) / max(steps - 1, 1))


@rule("softshrink_backward hardshrink_backward")
def _shrink_backward(b: Lowerer, grad: Node, x: Node, limit: float) -> Node:
    return _where(b, b.apply("le", b.apply("abs", x), limit), 0, grad)


@rule("softplus")
def _softplus(b: Lowerer, x: Node, beta: float, threshold: float) -> Node:
    scaled = _plain("mul", b, x, beta)
    smooth = _plain("div", b, _plain("log1p", b, _plain("exp", b, scaled)), beta)
    return _where(b, b.apply("gt", scaled, threshold), x, smooth)


@rule("mish")
def _mish(b: Lowerer, x: Node) -> Node:
    """With e = exp(x), tanh(log(1 + e)) is n / (n + 2), where n = e (e + 2)."""
    e = _plain("exp", b, _plain("minimum", b, x, math.log(2**40)))
    n = _plain("mul", b, e, _plain("add", b, e, 2))
    return _plain("mul", b, x, _plain("div", b, n, _plain("add", b, n, 2)))

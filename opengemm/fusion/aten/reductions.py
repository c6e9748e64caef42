"""Reductions, and what is made of them."""

import functools
from typing import Any

import torch

from opengemm.expr.builder import with_size
from opengemm.expr.graph import Node
from opengemm.fusion.aten.indexing import lone_term
from opengemm.fusion.aten.pointwise import compare
from opengemm.fusion.aten.rules import RULES, Lowerer, axes_of, rule


def reduced(b: Lowerer, kind: str, x: Node, dims: Any) -> Node:
    """Keeps the axes. Integers are summed in 64 bits, and bools are compared as integers."""
    if not x.dtype.is_floating_point:
        is_sum = kind in ("sum", "prod")
        x = b.cast(x, torch.int64 if is_sum or x.dtype.itemsize == 8 else torch.int32)
    axes = axes_of(x, dims)
    if kind == "sum" and len(axes) == 1 and (term := lone_term(b, x, axes[0])):
        return term
    return b.reduce(kind, x, axes)


def _plain(kind: str, b: Lowerer, x: Node, dims: Any = None, *_: Any) -> Node:
    x = b.cast(x, b.dtype) if kind in ("sum", "mean", "prod") else x
    return b.reshape(reduced(b, kind, x, None if isinstance(dims, torch.dtype) else dims), b.shape)


for _names, _kind in {
    "sum": "sum",
    "mean": "mean",
    "prod": "prod",
    "amax max.default": "max",
    "amin min.default": "min",
}.items():
    rule(_names)(functools.partial(_plain, _kind))
RULES["any"] = lambda b, x, *others: _plain("max", b, b.cast(x, torch.bool), *others)
RULES["all"] = lambda b, x, *others: _plain("min", b, b.cast(x, torch.bool), *others)


def first_place_of(b: Lowerer, kind: str, x: Node, axis: int) -> Node:
    """Of the greatest or the least. NaN counts as both."""
    is_it = compare("eq", b, x, reduced(b, kind, x, axis))
    is_it = b.apply("or", is_it, b.apply("ne", x, x)) if x.dtype.is_floating_point else is_it
    places = b.cast(b.iota(x.shape, axis), torch.int32)
    return b.reduce("min", b.apply("where", is_it, places, torch.iinfo(torch.int32).max, dtype=torch.int32), [axis])


def _place(kind: str, b: Lowerer, x: Node, dim: int | None, *_: Any) -> Node:
    x = b.reshape(x, [x.numel]) if dim is None or not x.shape else x
    return b.reshape(first_place_of(b, kind, x, axes_of(x, dim or 0)[0]), b.shape)


for _kind in ("max", "min"):
    RULES[f"arg{_kind}"] = functools.partial(_place, _kind)
    RULES[f"{_kind}.dim"] = lambda b, x, dim, _, kind=_kind: (_plain(kind, b, x, dim), _place(kind, b, x, dim))


def _moments(b: Lowerer, x: Node, dims: Any, correction: float | None) -> tuple[Node, Node]:
    """The variance has a pass of its own, since mean(x^2) - mean(x)^2 cancels when the mean is large."""
    mean = reduced(b, "mean", x, dims)
    centred = b.apply("sub", x, mean)
    variance = reduced(b, "mean", b.apply("mul", centred, centred), dims)
    if correction != 0:
        count = b.count(x, axes_of(x, dims))
        freedom = b.apply("maximum", b.apply("sub", count, 1 if correction is None else correction), 0)
        variance = b.apply("mul", variance, b.apply("div", count, freedom))
    return b.reshape(variance, b.shape), b.reshape(mean, b.shape)


def _deviation(b: Lowerer, x: Node, dims: Any, correction: float | None, *_: Any) -> tuple[Node, Node]:
    variance, mean = _moments(b, x, dims, correction)
    return b.apply("sqrt", variance), mean


RULES["var_mean.correction"] = lambda b, x, dims, correction, _: _moments(b, x, dims, correction)
RULES["var.correction"] = lambda b, x, dims, correction, _: _moments(b, x, dims, correction)[0]
RULES["std_mean.correction"] = _deviation
RULES["std.correction"] = lambda b, *arguments: _deviation(b, *arguments)[0]


def _exponentials(b: Lowerer, x: Node, dims: Any) -> tuple[Node, Node]:
    """The peak, and the sum of exp(x - peak)."""
    x = x if x.dtype.is_floating_point else b.cast(x, b.dtype)
    return reduced(b, "peak", x, dims), reduced(b, "exp_sum", x, dims)


@rule("logsumexp")
def _logsumexp(b: Lowerer, x: Node, dims: Any, _: bool) -> Node:
    peak, total = _exponentials(b, x, dims)
    return b.reshape(b.apply("add", peak, b.apply("log", total)), b.shape)


@rule("_softmax")
def _softmax(b: Lowerer, x: Node, dim: int, _: bool) -> Node:
    peak, total = _exponentials(b, x, dim)
    return b.apply("div", b.apply("exp", b.apply("sub", x, peak)), total, dtype=b.dtype)


@rule("_log_softmax")
def _log_softmax(b: Lowerer, x: Node, dim: int, _: bool) -> Node:
    peak, total = _exponentials(b, x, dim)
    return b.apply("sub", b.apply("sub", x, peak), b.apply("log", total), dtype=b.dtype)


def _normalised(b: Lowerer, x: Node, axes: list[int], eps: float) -> tuple[Node, Node, Node]:
    mean = reduced(b, "mean", x, axes)
    centred = b.apply("sub", x, mean)
    scale = b.apply("rsqrt", b.apply("add", reduced(b, "mean", b.apply("mul", centred, centred), axes), eps))
    mean.name, scale.name = mean.name or "mean", scale.name or "inverse_deviation"
    return b.apply("mul", centred, scale, dtype=x.dtype), mean, scale


def _affine(b: Lowerer, x: Node, weight: Node | None, bias: Node | None) -> Node:
    return b.apply("add", b.apply("mul", x, weight or 1, dtype=x.dtype), bias or 0, dtype=x.dtype)


@rule("native_layer_norm")
def _layer_norm(
    b: Lowerer, x: Node, shape: Any, weight: Node | None, bias: Node | None, eps: float
) -> tuple[Node, ...]:
    normal, *statistics = _normalised(b, x, list(range(len(x.shape)))[-len(shape) :], eps)
    return _affine(b, normal, weight, bias), *statistics


def _norm_gradient(b: Lowerer, grad: Node, normal: Node, scale: Node, axes: list[int]) -> Node:
    """`grad` is that of `normal`."""
    along = b.apply("mul", normal, reduced(b, "mean", b.apply("mul", grad, normal), axes))
    return b.apply("mul", b.apply("sub", b.apply("sub", grad, reduced(b, "mean", grad, axes)), along), scale)


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    b: Lowerer, grad: Node, x: Node, shape: Any, mean: Node, scale: Node, weight: Node | None, *_: Any
) -> tuple[Node, ...]:
    rows, normal = range(len(x.shape) - len(shape)), b.apply("mul", b.apply("sub", x, mean), scale)
    grad_x = _norm_gradient(b, b.apply("mul", grad, weight or 1), normal, scale, list(range(len(rows), len(x.shape))))
    return grad_x, *(b.reshape(b.reduce("sum", each, rows), shape) for each in (b.apply("mul", grad, normal), grad))


def _by_group(b: Lowerer, x: Node, batch: int, channels: int, groups: int) -> Node:
    """[batch, groups, channels of a group, positions]; for a parameter, one in the batch."""
    return b.reshape(x, (batch, groups, channels // groups, x.numel // (batch * channels)))


@rule("native_group_norm")
def _group_norm(
    b: Lowerer,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    batch: int,
    channels: int,
    _: int,
    groups: int,
    eps: float,
) -> tuple[Node, ...]:
    normal, *statistics = _normalised(b, _by_group(b, x, batch, channels, groups), [2, 3], eps)
    out = _affine(b, normal, *(each and _by_group(b, each, 1, channels, groups) for each in (weight, bias)))
    return b.reshape(out, x.shape), *(b.reshape(each, (batch, groups)) for each in statistics)


@rule("native_group_norm_backward")
def _group_norm_backward(
    b: Lowerer,
    grad: Node,
    x: Node,
    mean: Node,
    scale: Node,
    weight: Node | None,
    batch: int,
    channels: int,
    *others: Any,
) -> tuple[Node, ...]:
    groups, shape = others[1], x.shape
    grad, x = (_by_group(b, each, batch, channels, groups) for each in (grad, x))
    mean, scale = (b.reshape(each, with_size(with_size(x.shape, 2, 1), 3, 1)) for each in (mean, scale))
    normal = b.apply("mul", b.apply("sub", x, mean), scale)
    weighted = b.apply("mul", grad, _by_group(b, weight, 1, channels, groups) if weight else 1)
    sums = (b.reshape(b.reduce("sum", each, [0, 3]), [channels]) for each in (b.apply("mul", grad, normal), grad))
    return b.reshape(_norm_gradient(b, weighted, normal, scale, [2, 3]), shape), *sums


@rule("_weight_norm_interface_backward")
def _weight_norm_backward(b: Lowerer, grad: Node, v: Node, gain: Node, norm: Node, dim: int) -> tuple[Node, Node]:
    norm, others = b.reshape(norm, gain.shape), [axis for axis in range(len(v.shape)) if axis != dim]
    unit = b.apply("div", v, norm)
    along = b.reduce("sum", b.apply("mul", grad, unit), others)
    return b.apply("mul", b.apply("sub", grad, b.apply("mul", unit, along)), b.apply("div", gain, norm)), along


@rule("_fused_rms_norm")
def _rms_norm(b: Lowerer, x: Node, shape: Any, weight: Node | None, eps: float | None) -> tuple[Node, ...]:
    squares = reduced(b, "mean", b.apply("mul", x, x), list(range(len(x.shape)))[-len(shape) :])
    scale = b.apply("rsqrt", b.apply("add", squares, torch.finfo(torch.float32).eps if eps is None else eps))
    scale.name = scale.name or "inverse_rms"
    return _affine(b, b.apply("mul", x, scale, dtype=x.dtype), weight, None), scale

"""Evaluates nodes in float64, with a bound on how far a right kernel may be from each element.

No one tolerance suits every function: a difference may cancel, and a comparison may go either way. So the errors of
f32 arithmetic, and of each rounding to a stored type, are followed through the function itself.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opengemm.expr.builder import reduced_axes, wide_type
from opengemm.expr.functions import ACTIVATIONS, FUNCTIONS
from opengemm.expr.graph import VIEWS, Node, in_order
from opengemm.expr.sizes import value_of
from opengemm.formats.quantization import SCALE_BLOCK, spread_blocks
from opengemm.formats.table import format_named
from opengemm.ops.gemm.reference import decoded_values

_STEP = 2.0**-23
_TINY, _LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
_SIGMAS = 6  # of a sum of independent errors
_MARGIN = 2
_EXACT = ("neg", "abs", "maximum", "minimum", "where", "relu", "copysign", "floor", "ceil", "trunc", "round")
_ABSOLUTE = {
    **dict.fromkeys(("gelu", "gelu_slope", "gelu_tanh_slope", "silu_slope"), 1e-6),
    "gelu": 1e-5,
    "tanh": 3e-7,
    "lgamma": 1e-6,
}
_REDUCERS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.mean(-1),
    "prod": lambda x: x.prod(-1),
    "max": lambda x: x.amax(-1),
    "min": lambda x: x.amin(-1),
    "peak": lambda x: x.nan_to_num(-math.inf, math.inf, -math.inf).amax(-1).clamp(-_LARGEST, _LARGEST),
    "exp_sum": lambda x: (x - _REDUCERS["peak"](x)[..., None]).exp().sum(-1),
}


class Bounded(NamedTuple):
    value: Tensor
    error: Tensor | None = None  # None if the value is exact

    def mapped(self, view: Callable[[Tensor], Tensor]) -> "Bounded":
        return Bounded(view(self.value), None if self.error is None else view(self.error))

    @property
    def known_error(self) -> Tensor:
        return torch.zeros_like(self.value, dtype=torch.float64) if self.error is None else self.error

    def stored_as(self, dtype: torch.dtype) -> "Bounded":
        if not dtype.is_floating_point:
            return self
        limits, value = torch.finfo(dtype), self.value
        if dtype.itemsize == 1:
            value = value.clamp(-limits.max, limits.max).where(
                value.isfinite(), value.to(dtype).double() if dtype == torch.float8_e5m2 else math.nan
            )
        error = self.known_error + value.abs().nan_to_num(0, 0) * (limits.eps / 2) + limits.eps * limits.tiny / 2
        overflows = value.isfinite() & (value.abs() + error > limits.max) & (dtype.itemsize > 1)
        return Bounded(value, error.masked_fill(overflows, math.inf))

    def slack(self, dtype: torch.dtype) -> Tensor:
        """For a result in this type."""
        return Bounded(self.value, _MARGIN * self.known_error).stored_as(dtype).known_error


def exactly(tensor: Tensor) -> Bounded:
    """Packed values stay as they are, for a product to decode."""
    is_packed = tensor.dtype in (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
    return Bounded(tensor.view(torch.uint8) if is_packed else tensor.to(wide_type(tensor.dtype)))


def evaluate(
    roots: Sequence[Node],
    leaf: Callable[[Node], Bounded],
    symbols: Mapping[str, int],
    device: torch.device,
    stored: Container[Node] = (),
) -> list[Bounded]:
    """`leaf` gives the nodes that have no operands, but for constants, sizes and iotas."""
    order = in_order(roots)
    results: dict[Node, Bounded] = {}
    uses = Counter([*roots, *(arg for node in order for arg in node.args)])
    for node in order:
        shape = [value_of(size, symbols) for size in node.shape]
        if node.op in ("constant", "size"):
            number = value_of(node.attrs[0], symbols) if node.op == "size" else node.attrs[0]
            result = exactly(torch.tensor(number, dtype=wide_type(node.dtype), device=device).to(node.dtype))
        elif node.op == "iota":
            result = Bounded(torch.arange(shape[0], device=device))
        else:
            result = _step(node, [results[arg] for arg in node.args], shape) if node.args else leaf(node)
        results[node] = result.stored_as(node.dtype) if node in stored and node.args and uses[node] else result
        uses.subtract(node.args)
        for arg in {arg for arg in node.args if not uses[arg]}:
            del results[arg]
    return [results[node] for node in roots]


def _step(node: Node, args: list[Bounded], shape: list[int]) -> Bounded:
    first = args[0]
    if node.op in VIEWS or node.op == "copy":
        return first.mapped(lambda x: _viewed(node, x, shape))
    if node.op == "cat":
        values, errors = zip(*((arg.value, arg.known_error) for arg in args), strict=True)
        return Bounded(torch.cat(values, node.attrs[0]), torch.cat(errors, node.attrs[0]))
    if node.op == "narrow":
        return first.stored_as(node.dtype)
    if node.op == "cast":
        return first if first.value.is_floating_point() and node.dtype.is_floating_point else _cast(first, node.dtype)
    if node.op == "product":
        return product(node.attrs[0], dict(zip(("a", "b", *node.attrs[1:]), args, strict=True)), node.args[0].shape[-1])
    if node.op == "across":
        rows = first.mapped(lambda x: x.expand(*x.shape[:-1], node.attrs[1]))
        return reduced(node.attrs[0], rows).mapped(lambda x: x[..., None].to(wide_type(x.dtype)))
    if node.op == "reduce":
        axes = reduced_axes(node)
        rows = first.mapped(lambda x: x.flatten(axes[0], axes[-1]).movedim(axes[0], -1))
        return reduced(node.attrs[0], rows).mapped(lambda x: x.reshape(shape))
    value, error = _followed(FUNCTIONS[node.op].reference, args)
    if not value.is_floating_point() or node.op in _EXACT:
        return Bounded(value.to(wide_type(node.dtype)), error)
    steps: float | Tensor = 0.5 if node.op in ("add", "sub", "mul") else 4
    if node.op in ("exp", "pow", *ACTIVATIONS):  # the exponent is rounded too
        steps = 4 + 2 * value.abs().clamp(min=_TINY).log().abs().nan_to_num(0, 0)
    own = value.abs().nan_to_num(0, 0) * steps * _STEP + _ABSOLUTE.get(node.op, _TINY)
    overflows = value.isfinite() & (value.abs() > 2.0**126)
    return Bounded(value, (own if error is None else own + error).masked_fill(overflows, math.inf))


def _viewed(node: Node, x: Tensor, shape: list[int]) -> Tensor:
    if node.op == "permute":
        return x.permute(node.attrs)
    if node.op == "slice":
        axis, start, step = node.attrs
        return x[(*[slice(None)] * axis, slice(start, start + step * shape[axis], step))]
    return x.expand(shape) if node.op == "expand" else x.reshape(shape)


def _cast(x: Bounded, dtype: torch.dtype) -> Bounded:
    value, error = _followed(lambda each: each.to(wide_type(dtype)), [x])
    if dtype == torch.bool and x.error is not None:  # 0 may lie between the two ends
        error = ((x.value.abs() <= x.error) & (x.error > 0)).double()
    if dtype.is_floating_point and x.value.dtype != torch.bool:
        error = Bounded(value, error).known_error + (value - value.float()).abs()
    return Bounded(value, error)


def _followed(function: Callable[..., Tensor], args: Sequence[Bounded]) -> Bounded:
    """Moves each operand to either end of its range, and then all together."""
    values = [arg.value for arg in args]
    value, unsure = function(*values), [place for place, arg in enumerate(args) if arg.error is not None]
    if not unsure:
        return Bounded(value)

    def change(places: Sequence[int], sign: int) -> Tensor:
        other = function(*(_moved(arg, sign) if place in places else arg.value for place, arg in enumerate(args)))
        gap = (other.double() - value.double()).abs().nan_to_num(math.inf, math.inf)
        return gap.masked_fill((other == value) | (other.isnan() & value.isnan()), 0)

    error = functools.reduce(torch.add, (torch.maximum(change([x], -1), change([x], 1)) for x in unsure))
    if len(unsure) > 1:
        error = torch.maximum(change(unsure, -1), change(unsure, 1)).maximum(error)
    if function in (torch.eq, torch.ne):
        reach = args[0].known_error + args[1].known_error
        error = (((values[0].double() - values[1].double()).abs() <= reach) & (reach > 0)).double()
    is_lost = sum(args[place].known_error for place in unsure).isinf()  # type: ignore[union-attr]
    return Bounded(value, error if function is torch.where else torch.where(is_lost, math.inf, error))


def _moved(x: Bounded, sign: int) -> Tensor:
    if x.value.dtype == torch.bool:
        return x.value ^ (x.known_error > 0)
    step = x.known_error if x.value.is_floating_point() else x.known_error.clamp(max=2.0**40).ceil().long()
    return x.value + sign * step


def reduced(kind: str, x: Bounded) -> Bounded:
    """Along the last axis."""
    reduce, count = _REDUCERS[kind], x.value.shape[-1]
    if kind in ("max", "min", "peak") or not x.value.is_floating_point():
        return Bounded(reduce(x.value)) if x.error is None else _reduced_ends(reduce, x)
    value, error = reduce(x.value), x.known_error
    roundings = _STEP * (8 + math.sqrt(count))
    if kind == "prod":
        size = reduce(x.value.abs() + error)
        return Bounded(value, (size - value.abs() + count * _STEP * size).nan_to_num(math.inf, math.inf) + _TINY)
    if kind == "exp_sum":
        worst = error.masked_fill(x.value.isinf(), 0).amax(-1)
        return Bounded(value, (value * (torch.expm1(2 * worst) + 4 * roundings)).nan_to_num(math.inf, math.inf))
    sizes, errors = x.value.abs().nan_to_num(0, 0).sum(-1), error.sum(-1)
    alike = errors * (x.value.sum(-1).abs() / sizes).nan_to_num(1)  # as when all terms share a factor
    error = torch.minimum(errors, _SIGMAS * error.square().sum(-1).sqrt() + alike) + roundings * sizes
    return Bounded(value, error.nan_to_num(math.inf, math.inf) / (max(count, 1) if kind == "mean" else 1))


def _reduced_ends(reduce: Callable[[Tensor], Tensor], x: Bounded) -> Bounded:
    value = reduce(x.value)
    ends = (reduce(_moved(x, sign)) for sign in (-1, 1))
    gaps = [(end - value).abs().double().nan_to_num(math.inf, math.inf).masked_fill(end == value, 0) for end in ends]
    return Bounded(value, torch.maximum(*gaps))


def product(format: str, operands: Mapping[str, Bounded], k: object) -> Bounded:
    """`k` matters only for packed operands, and is then known at compile time."""
    entry, sides = format_named(format), []
    is_coded = entry.scale or entry.is_weight_only or entry.a.is_packed or entry.b.is_packed
    for name, height in (("a", 1), ("b", SCALE_BLOCK)):
        side = operands[name]
        if is_coded and (name == "b" or not entry.is_weight_only):
            types = {name: entry.torch_dtype if name == "a" else entry.torch_dtype_b, f"sf{name}": entry.sf_dtype}
            codes = {key: _as_stored(operands[key].value, dtype) for key, dtype in types.items() if key in operands}
            side = Bounded(decoded_values(entry, name, codes, entry.a.values(k)))  # type: ignore[arg-type]
        side = side.mapped(torch.Tensor.double)
        if entry.name == "tf32":
            side = Bounded(side.value, side.known_error + side.value.abs() * 2.0**-10)
        if factors := operands.get(f"scale_{name}"):
            if factors.value.ndim > 1 and (
                factors.value.shape[-1] > 1 or factors.value.shape[-2] not in (1, side.value.shape[-2])
            ):
                factors = factors.mapped(lambda x: spread_blocks(x, height, *side.value.shape[-2:]))  # noqa: B023
            side = _followed(torch.mul, [side, factors])
        sides.append(side)
    a, b = sides
    value = a.value @ b.value.mT
    if entry.a.is_integer and len(operands) == 2 and a.error is None and b.error is None:
        return Bounded(value, (value - value.float()).abs())
    # Tensor cores truncate each addition, and keep only 14 bits of an fp8 sum.
    lost = 2.0**-11 if entry.is_fp8 else (a.value.shape[-1] / 8 + 16) * _STEP
    spread = (a.value.square() @ b.value.square().mT).sqrt()
    error = lost * (4 * spread + value.abs())
    for own, other in ((a, b), (b, a)):
        if own.error is not None:
            part = _SIGMAS * (own.error.square() @ other.value.square().mT).sqrt()
            share = own.error.sum(-1, keepdim=True) / own.value.abs().sum(-1, keepdim=True).clamp(min=_TINY)
            error = error + (part + share * value.abs() if own is a else part.mT + share.mT * value.abs())
    return Bounded(value, error.nan_to_num(math.inf, math.inf))


def _as_stored(value: Tensor, dtype: torch.dtype | None) -> Tensor:
    return value.to(dtype) if dtype and value.is_floating_point() else value

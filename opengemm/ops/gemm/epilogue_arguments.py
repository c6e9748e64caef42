"""Validates what a GEMM applies to its sums: factors, alpha, beta and c, a bias and an activation."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch

from opengemm.formats.elements import canonical_name
from opengemm.formats.table import Format
from opengemm.ops.declared.parameters import Extra, Real
from opengemm.ops.gemm.placement import stacked
from opengemm.ops.gemm.problem import ACTIVATIONS, FLOAT_TYPES, GATE_LAYOUTS, GATED
from opengemm.ops.gemm.tensors import factor_kind, factor_shapes
from opengemm.spec.layout import Layout

_NO_LIMIT = torch.finfo(torch.float32).max
# With these, swiglu is (clamp(up, -up_limit, up_limit) + up_offset) * g * sigmoid(sigmoid_scale * g), where g is
# min(gate, gate_limit).
GATE_CONSTANTS = Extra(
    {
        "gate_limit": Real(example=1.25, when_none=_NO_LIMIT),
        "up_limit": Real(smallest=0, example=1.5, when_none=_NO_LIMIT),
        "sigmoid_scale": Real(example=1.702),
        "up_offset": Real(example=1.0),
    },
    off=(_NO_LIMIT, _NO_LIMIT, 1.0, 0.0),
)


def factor(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        cure = "; pass a factor that is on the GPU as scale_a" if isinstance(value, torch.Tensor) else ""
        raise TypeError(f"{name} must be a number, got {type(value).__name__}{cure}")
    if not abs(float(value)) <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} must be finite in f32, got {value!r}")
    return float(value)


def activation_name(activation: object, n: int) -> str:
    name = "none" if activation is None else activation.strip().lower() if isinstance(activation, str) else None
    if name is None or (name != "none" and name not in ACTIVATIONS):
        raise ValueError(f"activation must be None or one of {', '.join(ACTIVATIONS)}; got {activation!r}")
    if name in GATED and n % 2:
        raise ValueError(f"{name} takes b's rows as pairs of gate and up, but b has {n} rows")
    return name


def check_gate_layout(activation: object, gate_layout: object) -> None:
    """Both layouts fit any weight, and the wrong one gives plausible numbers, so the caller has to say which."""
    name = activation_name(activation, 0)
    if name not in GATED:
        if gate_layout is not None:
            raise ValueError(f"gate_layout is for {', '.join(GATED)}, and the activation is {activation!r}")
    elif gate_layout not in GATE_LAYOUTS:
        raise ValueError(
            f"{name} needs to know how the weight's rows are ordered, and gate_layout is {gate_layout!r}. "
            'With gate_layout="interleaved" they alternate: gate, up, gate, up. '
            'With gate_layout="halves" all gates come first and then all ups, as in checkpoints'
        )


def takes_halves(activation: str, gate_layout: object, n: int, scale_b: object) -> bool:
    """Calls that are made from sizes may leave the layout out, and are then interleaved."""
    if gate_layout is not None:
        check_gate_layout(activation, gate_layout)
    if gate_layout == "halves" and scale_b == "block" and n % 16:
        raise ValueError(f"halves with 128x128 factors need an N that is a multiple of 16, and b has {n} rows")
    return gate_layout == "halves"


def gate_scalars(activation: str, gate_constants: object) -> dict[str, float]:
    scalars = GATE_CONSTANTS.scalars_of(GATE_CONSTANTS.parse("gate_constants", gate_constants))
    if scalars and activation != "swiglu":
        raise ValueError(f"limits, a sigmoid's scale and an offset are for swiglu, and the activation is {activation}")
    return scalars


def bind_tensors(
    tensors: Mapping[str, Layout], entry: Format, batch: int | None, m: int, n: int, k: int, grouped: bool
) -> tuple[dict[str, Any], dict[str, Layout]]:
    """The problem's fields for c, bias, scale_a and scale_b, and each of them as a stack of matrices."""
    fields: dict[str, Any] = {}
    stacks = {}
    for name in ("c", "bias"):
        if name in tensors:
            fields[name] = canonical_name(name, tensors[name].dtype)
            if fields[name] not in FLOAT_TYPES:
                raise TypeError(f"{name} is {tensors[name].dtype}; it must be one of {', '.join(FLOAT_TYPES)}")
    if "c" in tensors:
        stacks["c"] = _c(tensors["c"], (m, n) if batch is None else (batch, m, n))
    if "bias" in tensors:
        stacks["bias"] = _bias(tensors["bias"], batch, n)
    for name, count, rows in (("scale_a", None if grouped else batch, m), ("scale_b", batch, n)):
        if name in tensors:
            fields[name], stacks[name] = _factors(name, tensors[name], entry, count, rows, k)
    axes_of_n = {"c": 2, "bias": 2, **({"scale_b": 1} if fields.get("scale_b") == "row" else {})}
    strides = [stacks[name].strides[axis] for name, axis in axes_of_n.items() if name in stacks]
    return {**fields, "strided_along_n": n > 1 and any(stride != 1 for stride in strides)}, stacks


def _c(c: Layout, shape: tuple[int, ...]) -> Layout:
    sizes = zip(reversed(c.shape), reversed(shape), strict=False)
    if len(c.shape) > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"c has shape {list(c.shape)}, which does not broadcast to the product's {list(shape)}")
    return _broadcasting(c)


def _bias(bias: Layout, batch: int | None, n: int) -> Layout:
    shapes = [(n,), (1, n), *([(batch, n), (batch, 1, n)] if batch is not None else [])]
    if bias.shape not in shapes:
        expected = f"[{n}]" if batch is None else f"[{n}] or [{batch}, {n}]"
        raise ValueError(f"bias has shape {list(bias.shape)}, and must be {expected}: a value for each row of b")
    if len(bias.shape) == 2:
        bias = bias._replace(shape=(bias.shape[0], 1, n), strides=(bias.strides[0], 0, bias.strides[1]))
    return _broadcasting(bias)


def _factors(name: str, given: Layout, entry: Format, batch: int | None, rows: int, k: int) -> tuple[str, Layout]:
    if given.dtype != torch.float32:
        cure = "block scales go in sfa and sfb" if given.dtype.itemsize == 1 else f"use {name}.float()"
        raise TypeError(f"{name} is {given.dtype}, and must be float32; {cure}")
    shapes, kind = factor_shapes(name, rows, k), factor_kind(name, given.shape, batch, rows, k)
    if kind is None:
        leading = "" if batch is None else f"; each shape may have {batch} in front"
        raise ValueError(
            f"{name} has shape {list(given.shape)}. It must be one value, {list(shapes['row'])} for a factor per row, "
            f"or {list(shapes['block'])} for blocks of {1 if name == 'scale_a' else 128}x128{leading}"
        )
    if kind == "block" and not entry.is_fp8:
        raise ValueError(
            f"{name} has shape {list(given.shape)}, a factor per block, which is for e4m3 and e5m2; "
            f"{entry.name} takes one value or {list(shapes['row'])}"
        )
    return kind, _broadcasting(given)


def _broadcasting(layout: Layout) -> Layout:
    stack = stacked(layout)
    return stack._replace(strides=tuple(s * (size > 1) for size, s in zip(stack.shape, stack.strides, strict=True)))

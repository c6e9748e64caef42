"""Arithmetic, value by value. The tensors of a call have one shape: nothing is broadcast."""

import math
from typing import Any

import torch
from torch import Tensor

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.declared import (
    FLAG,
    FP8,
    INDICES,
    STORED,
    TYPE,
    Draw,
    Input,
    MapKernel,
    Operator,
    Output,
    Real,
    Updated,
    Values,
)
from opengemm.ops.declared.formula_kernel import FormulaKernel
from opengemm.ops.declared.parameters import BUCKETED
from opengemm.ops.declared.signature import ELEMENTWISE
from opengemm.ops.declared.types import TYPES

_CAST = "pointwise/cast.cuh.j2"
_NAME = "pointwise/arithmetic"


def pointwise(function: Any, inputs: str, kernel: MapKernel, outputs: str = "out", **more: Any) -> Operator:
    """Declares an operator whose tensors are all alike. An output may be any of the inputs."""
    tensors = [Input(name, ELEMENTWISE) for name in inputs.split()]
    tensors += [Output(name, ELEMENTWISE, may_be=inputs) for name in outputs.split()]
    return Operator(function, tensors=tensors, flattens=True, kernels=[kernel], **more)


def add(a: Tensor, b: Tensor, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """a + b."""
    return run(ADD, (a, b, out), (), config)


ADD = pointwise(add, "a b", FormulaKernel(name=_NAME), formula=lambda v: v.a + v.b)


def add_residual_(residual: Tensor, x: Tensor, *, config: Knobs = None) -> Tensor:
    """residual += x."""
    return run(ADD_RESIDUAL, (residual, x), (), config)


ADD_RESIDUAL = Operator(
    add_residual_,
    tensors=[Updated("residual", ELEMENTWISE, may_be="x"), Input("x", ELEMENTWISE)],
    flattens=True,
    kernels=[FormulaKernel(name=_NAME)],
    formula=lambda v: v.residual + v.x,
    rival=lambda v: v.residual.add_(v.x),
)


def mul(a: Tensor, b: Tensor, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """a * b."""
    return run(MUL, (a, b, out), (), config)


MUL = pointwise(mul, "a b", FormulaKernel(name=_NAME), formula=lambda v: v.a * v.b)


def scale(x: Tensor, factor: float, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """factor * x."""
    return run(SCALE, (x, out), (factor,), config)


SCALE = pointwise(
    scale,
    "x",
    FormulaKernel(name=_NAME),
    options={"factor": Real(example=0.3)},
    formula=lambda v: v.factor * v.x,
)


def axpby(
    a: Tensor, alpha: float, b: Tensor, beta: float, *, out: Tensor | None = None, config: Knobs = None
) -> Tensor:
    """alpha * a + beta * b."""
    return run(AXPBY, (a, b, out), (alpha, beta), config)


AXPBY = pointwise(
    axpby,
    "a b",
    FormulaKernel(name=_NAME),
    options={"alpha": Real(example=0.3), "beta": Real(example=-1.7)},
    formula=lambda v: torch.add(v.alpha * v.a, v.b, alpha=v.beta),
    atol=lambda v: {"out": 7e-7 * math.hypot(v.alpha, v.beta)},
)


def abs(x: Tensor, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """|x|."""
    return run(ABS, (x, out), (), config)


ABS = pointwise(abs, "x", FormulaKernel(name=_NAME), formula=lambda v: v.x.abs(), atol=None)


def cast(
    x: Tensor,
    out_dtype: object = None,
    *,
    clamp_non_finite: bool = False,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """x in another type. Floats round to nearest, by way of f32 unless the result is f64, and integers towards
    zero. Finite values saturate in fp8 and in integers. Infinity is NaN in e4m3, which has none.

    NaN or infinity for an integer is a device assert. With `clamp_non_finite`, infinity saturates too, and NaN gives
    the integer 0.
    """
    return run(CAST, (x, out), (out_dtype, clamp_non_finite), config)


def _converted(v: Values) -> Tensor:
    dtype = TYPES[v.types["out"]].dtype
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return v.x.long().clamp(limits.min, limits.max)
    if dtype == torch.float64:
        return v.x.double()
    largest = torch.finfo(dtype).max if dtype.itemsize == 1 else torch.inf
    return v.x.float().clamp(-largest, largest).to(dtype).double()


def _wide_range(v: Values, draw: Draw) -> dict[str, Tensor]:
    shape = (v.rows, v.cols) if v.count is None else (v.count,)
    return {"x": 400 * (2 * draw.uniform(*shape) - 1) ** 3} if TYPES[v.dtype].dtype.is_floating_point else {}


CAST = Operator(
    cast,
    tensors=[Input("x", ELEMENTWISE), Output("out", ELEMENTWISE, STORED, may_be="x", type_from="out_dtype")],
    options={"out_dtype": TYPE, "clamp_non_finite": FLAG},
    dtypes=STORED,
    flattens=True,
    kernels=[
        MapKernel(
            _CAST,
            name=_NAME,
            serves=lambda problem: problem.out in FP8 and not problem.clamp_non_finite,
            constants={"keeps_infinity": True},
        ),
        MapKernel(_CAST, name=_NAME),
    ],
    formula=_converted,
    rival=lambda v: v.x.to(TYPES[v.types["out"]].dtype, copy=True),
    samples=_wide_range,
    atol=None,
)


def csr_gather(
    values: Tensor, indices: Tensor, x: Tensor, *, out: Tensor | None = None, config: Knobs = None
) -> Tensor:
    """values * x[indices]: the products of a sparse matrix and a vector. A negative index gives 0, and one past the
    end NaN.
    """
    return run(CSR_GATHER, (values, indices, x, out), (), config)


def gathered(table: Tensor, indices: Tensor) -> Tensor:
    """table[indices], with zeros where an index is outside the table."""
    inside = (indices >= 0) & (indices < len(table))
    rows = table[torch.where(inside, indices, 0)]
    return torch.where(inside.view(*inside.shape, *[1] * (table.ndim - 1)), rows, 0)


CSR_GATHER = Operator(
    csr_gather,
    tensors=[
        Input("values", ELEMENTWISE),
        Input("indices", ELEMENTWISE, INDICES),
        Input("x", "*length"),
        Output("out", ELEMENTWISE, may_be="values"),
    ],
    sizes={"rows": 19, "cols": 264, "length": 1000},
    run_time={"rows": BUCKETED, "length": lambda v: 2**16},
    may_be_zero=("length",),
    flattens=True,
    kernels=[MapKernel("pointwise/csr_gather.cuh.j2", name=_NAME, takes="arguments")],
    formula=lambda v: v.values * gathered(v.x, v.indices),
    samples=lambda v, draw: {"indices": draw.indices(v.length, v.count or v.rows * v.cols)},
)

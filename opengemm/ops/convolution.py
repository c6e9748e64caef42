"""Cross-correlation of single-channel images, and folding a batch norm into a convolution's parameters."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.declared import (
    BUCKETED,
    FLAG,
    FLOATS,
    POSITIVE,
    Input,
    MapKernel,
    Operator,
    Output,
    PlainKernel,
    Real,
    Values,
    require,
)

_TEMPLATE = "convolution/conv2d.cuh.j2"
_NAME = "convolution/conv2d"
_LARGEST_TILED = 7  # beyond it, the weights and a tile no longer fit in registers
_IMAGES = "*batch rows cols"


def _is_tiled(problem: Values) -> bool:
    return bool(problem.tiled and problem.size <= _LARGEST_TILED)


def _correlated(x: Tensor, weight: Tensor) -> Tensor:
    halo, (rows, cols) = len(weight) // 2, x.shape[1:]
    padded, total = functional.pad(x, [halo] * 4), torch.zeros_like(x)
    for a in range(len(weight)):
        for b in range(len(weight)):
            total += padded[:, a : a + rows, b : b + cols] * weight[a, b]
    return total


_convolution = functools.partial(
    Operator,
    tensors=[Input("x", _IMAGES), Input("weight", "size size", FLOATS), Output("out", _IMAGES)],
    sizes={"rows": 19, "cols": 40, "size": 3, "batch": 2},
    run_time={"rows": BUCKETED, "cols": BUCKETED, "batch": lambda v: 1},
    check=lambda v: require(v.size % 2, f"weight must have an odd size, so that it has a centre; got {v.size}"),
    kernels=[
        PlainKernel(
            _TEMPLATE,
            name=_NAME,
            serves=_is_tiled,
            configs=((128, 4), (256, 2), (128, 8), (128, 1)),
            threads=(32, 64, 128, 256),
            slots=(1, 2, 4, 8),
        ),
        PlainKernel(_TEMPLATE, name=_NAME, configs=((256, 1), (128, 1)), slots=(1,), constants={"scalar_access": True}),
    ],
)


def conv2d(
    x: Tensor,
    weight: Tensor,
    relu: bool = False,
    *,
    tiled: bool = True,
    precise: bool = False,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """The cross-correlation of each image with a square weight, then ReLU if asked. Zeros surround the image, so the
    result has its size. Sums are f32, or f64 if `precise`.

    If not `tiled`, or with a weight larger than 7 x 7, a thread makes one output and not a tile of them.
    """
    return run(CONV2D, (x, weight, out), (relu, tiled, precise), config)


def _activated(v: Values, total: Tensor) -> Tensor:
    return total.relu() if v.relu else total


CONV2D = _convolution(
    conv2d,
    options={"relu": FLAG, "tiled": FLAG, "precise": FLAG},
    formula=lambda v: _activated(v, _correlated(v.x, v.weight)),
    rival=lambda v: _activated(v, functional.conv2d(v.x[:, None], v.weight[None, None], padding="same")[:, 0]),
    atol=lambda v: {"out": 1e-12 if v.precise else 4e-7 * v.size**2},
)


def conv2d_int8(
    x: Tensor,
    weight: Tensor,
    input_scale: float,
    weight_scale: float,
    output_scale: float = 1.0,
    *,
    tiled: bool = True,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """`conv2d` as int8 arithmetic would do it, on floats. x and weight are divided by their scales and rounded to -128
    to 127, with ties away from zero. The exact sums are multiplied by input_scale * weight_scale / output_scale. NaN
    or infinity makes each sum that it enters NaN.
    """
    return run(CONV2D_INT8, (x, weight, out), (input_scale, weight_scale, output_scale, tiled), config)


def _in_int8(v: Values) -> Tensor:
    def codes(x: Tensor, scale: float) -> Tensor:
        ratios = (x / float(torch.tensor(scale, dtype=torch.float32, device="cpu"))).float().double().clamp(-128, 127)
        return ratios.sign() * (ratios.abs() + 0.5).floor()

    total = _correlated(codes(v.x, v.input_scale), codes(v.weight, v.weight_scale))
    return total * v.input_scale * v.weight_scale / v.output_scale


_SCALE = Real(POSITIVE.smallest, example=0.02)
CONV2D_INT8 = _convolution(
    conv2d_int8,
    options={"input_scale": _SCALE, "weight_scale": _SCALE, "output_scale": POSITIVE, "tiled": FLAG},
    formula=_in_int8,
    rival=None,
)


def bn_folding(
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor,
    beta: Tensor,
    eps: float = 1e-5,
    *,
    weight_out: Tensor | None = None,
    bias_out: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, Tensor]:
    """The weight and bias of one layer that does what this layer and a batch norm after it do. With a = gamma /
    sqrt(variance + eps) for each output channel, they are a * weight and a * (bias - mean) + beta.
    """
    return run(BN_FOLDING, (weight, bias, mean, variance, gamma, beta, weight_out, bias_out), (eps,), config)


def _folded(v: Values) -> tuple[Tensor, Tensor]:
    factor = v.gamma / (v.variance + v.eps).sqrt()
    return factor[:, None] * v.weight, factor * ((0 if v.bias is None else v.bias) - v.mean) + v.beta


BN_FOLDING = Operator(
    bn_folding,
    tensors=[
        Input("weight", "rows *cols"),
        Input("bias", "rows", FLOATS, optional=True),
        *(Input(name, "rows", FLOATS) for name in ("mean", "variance", "gamma", "beta")),
        Output("weight_out", "rows *cols", may_be="weight"),
        Output("bias_out", "rows"),
    ],
    options={"eps": Real(smallest=0)},
    positive=("cols",),
    kernels=[
        MapKernel(
            "convolution/bn_folding.cuh.j2",
            name="convolution/bn_folding",
            takes="position",
            configs=((256, 1), (256, 2)),
        )
    ],
    formula=_folded,
    samples=lambda v, draw: {"variance": 0.5 + draw.uniform(v.rows)},
    atol=lambda v: {"weight_out": 0, "bias_out": 4e-6},
)

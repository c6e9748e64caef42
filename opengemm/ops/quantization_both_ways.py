"""fp8 codes of a matrix and of its transpose, from one read."""

import math

import torch
from torch import Tensor

from opengemm.dispatch.routing import Knobs, run
from opengemm.formats.quantization import SCALE_BLOCK
from opengemm.ops.declared import FP8, TYPE, Choice, Input, Operator, Output, PlainKernel, Values
from opengemm.ops.quantization import BLOCKS, by_columns, quantized, unlike_rows

_PER = Choice(("1x128", "128x128"))


def quantize_fp8_both_ways(
    x: Tensor,
    per: str = "1x128",
    transposed_per: str = "1x128",
    out_dtype: object = None,
    *,
    out: Tensor | None = None,
    scale: Tensor | None = None,
    transposed: Tensor | None = None,
    transposed_scale: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The codes and scales that `quantize_fp8` gives for a matrix x, and those for x.T, in one kernel. A scale covers a
    block of "1x128" or "128x128". The transpose's rows are padded with zeros to a multiple of 128.

    NaN or infinity makes the scales of its blocks NaN.
    """
    if isinstance(x, Tensor) and x.ndim == 2:
        scale, transposed_scale = by_columns(x, per, scale), by_columns(x.T, transposed_per, transposed_scale)
    tensors = (x, out, scale, transposed, transposed_scale)
    return run(QUANTIZE_FP8_BOTH_WAYS, tensors, (per, transposed_per, out_dtype), config)


def _both_ways(v: Values) -> tuple[Tensor, ...]:
    columns = torch.nn.functional.pad(v.x.T, (0, v.padded_rows - v.rows))
    return *quantized(v.x, v.per, v.types["out"]), *quantized(columns, v.transposed_per, v.types["out"])


QUANTIZE_FP8_BOTH_WAYS = Operator(
    quantize_fp8_both_ways,
    tensors=[
        Input("x", "rows cols"),
        Output("out", "rows cols", FP8, type_from="out_dtype"),
        Output("scale", lambda v: f"{'rows' if v.per == '1x128' else 'row_blocks'} blocks", ("f32",), any_strides=True),
        Output("transposed", "cols padded_rows", lambda v: v.types["out"]),
        Output(
            "transposed_scale",
            lambda v: f"{'cols' if v.transposed_per == '1x128' else 'blocks'} row_blocks",
            ("f32",),
            any_strides=True,
        ),
    ],
    options={"per": _PER, "transposed_per": _PER, "out_dtype": TYPE},
    derived={**BLOCKS, "padded_rows": lambda v: math.ceil(v.rows / SCALE_BLOCK) * SCALE_BLOCK},
    vector_along=("cols", "padded_rows"),
    kernels=[
        PlainKernel(
            "quantization/both_ways.cuh.j2",
            name="quantization/both_ways",
            configs=((256, 1),),
            threads=(256,),
            slots=(1,),
            constants={"ignores_non_finite": False},
        )
    ],
    formula=lambda v: tuple(result.double() for result in _both_ways(v)),
    rival=_both_ways,
    samples=unlike_rows,
    atol=None,
)

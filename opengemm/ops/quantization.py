"""Kernels that turn floats into codes and scales, in the layouts that `gemm` takes, and back."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opengemm.dispatch.routing import Knobs, run
from opengemm.formats.packing import pack
from opengemm.formats.quantization import LEAST_SCALE, SCALE_BLOCK, spread_blocks, useful_range
from opengemm.formats.scales import blocked_size, to_blocked
from opengemm.formats.table import DTYPES
from opengemm.ops.declared import (
    BUCKETED,
    FLAG,
    FLOATS,
    FP8,
    POSITIVE,
    SIZE,
    TYPE,
    Choice,
    Draw,
    Input,
    MapKernel,
    Operand,
    Operator,
    Output,
    PlainKernel,
    RowKernel,
    Values,
    require,
)
from opengemm.ops.declared.types import TYPES

_LARGEST_CODE = {"s8": 127, "e4m3": 448, "e5m2": 57344}
_SCALE_DIMS = {"tensor": "", "row": "*rows 1", "1x128": "*rows blocks", "128x128": "row_blocks blocks"}
_PER = Choice(tuple(_SCALE_DIMS), {"token": "row"})
BLOCKS = {
    "blocks": lambda v: math.ceil(v.cols / SCALE_BLOCK),
    "row_blocks": lambda v: math.ceil(v.rows / SCALE_BLOCK),
}


def _data_dims(v: Values) -> str:
    return "rows cols" if v.per == "128x128" else "*rows cols"


def _in_f32(x: Tensor) -> Tensor:
    """Which code a value near a tie gets depends on how f32 rounds, so the references round where the kernels do."""
    return x.float().double()


def _spread(scale: Tensor, per: str, x: Tensor) -> Tensor:
    """The scale of each value."""
    return spread_blocks(scale, 1 if per == "1x128" else SCALE_BLOCK, *x.shape) if "x" in per else scale


def quantized(x: Tensor, per: str, code: str, floored: bool = False) -> tuple[Tensor, Tensor]:
    """The reference's codes and scales."""
    largest, peaks = _LARGEST_CODE[code], x.abs()
    if "x" in per:
        height, (rows, cols) = 1 if per == "1x128" else SCALE_BLOCK, x.shape
        padded = torch.nn.functional.pad(peaks, (0, -cols % SCALE_BLOCK, 0, -rows % height))
        peaks = padded.reshape(-1, height, math.ceil(cols / SCALE_BLOCK), SCALE_BLOCK).amax((1, 3))
    else:
        peaks = peaks.amax() if per == "tensor" else peaks.amax(1, keepdim=True)
    rounded: Callable[[Tensor], Tensor] = _in_f32 if x.dtype == torch.float64 else Tensor.float
    scale = rounded((rounded(peaks) / largest).clamp(min=1e-12 if floored else LEAST_SCALE))
    codes = rounded(x * _spread(rounded(1 / scale), per, x)).clamp(-largest, largest)
    return (codes.round() if largest == 127 else codes).to(TYPES[code].dtype), scale


def _quantized(v: Values) -> tuple[Tensor, Tensor]:
    return quantized(v.x, v.per, v.types["out"], v.floored)


def _non_finite_in(place: str) -> dict[str, bool]:
    """A template's values for where NaN and infinity show: in their "codes", or in their "scale"."""
    return {"ignores_non_finite": place == "codes", "keeps_infinity": place == "codes"}


def _tiled(body: str, serves: Callable[[Any], bool] = lambda problem: True, **constants: Any) -> PlainKernel:
    knobs: dict[str, Any] = {"configs": ((256, 1), (512, 1), (1024, 1)), "threads": (256, 512, 1024), "slots": (1,)}
    constants = {"tile_body": f"quantization/{body}", "checks_range": False, **_non_finite_in("scale"), **constants}
    return PlainKernel(
        "quantization/tiles.cuh.j2", name="quantization/tiles", serves=serves, constants=constants, **knobs
    )


def unlike_rows(v: Values, draw: Draw) -> dict[str, Tensor]:
    return {"x": draw.unlike_rows(v.rows, v.cols)}


def _quantizer(function: Callable[..., object], codes: tuple[str, ...]) -> Operator:
    chooses = {"out_dtype": TYPE} if len(codes) > 1 else {}
    shared_by_rows = _non_finite_in("codes" if codes == FP8 else "scale")
    per_tensor = MapKernel(
        "quantization/per_tensor.cuh.j2",
        name="quantization/per_tensor",
        serves=lambda problem: problem.per == "tensor",
        steps=("enqueue_reduction", "enqueue_map"),
        workspace=True,
        takes="arguments",
        function="quantize",
        constants=shared_by_rows,
    )
    return Operator(
        function,
        tensors=[
            Input("x", _data_dims),
            Output("out", _data_dims, codes, type_from="".join(chooses)),
            Output("scale", lambda v: _SCALE_DIMS[v.per], ("f32",), any_strides=True),
        ],
        options={"per": _PER, **chooses, "floored": FLAG},
        derived=BLOCKS,
        kernels=[
            per_tensor,
            RowKernel(
                "quantization/per_row.cuh.j2",
                name="quantization/per_row",
                serves=lambda problem: problem.per == "row",
                constants=_non_finite_in("scale"),
            ),
            _tiled("per_block.cuh.j2", lambda problem: problem.per == "128x128", **shared_by_rows),
            _tiled("per_block.cuh.j2"),
        ],
        formula=lambda v: tuple(result.double() for result in _quantized(v)),
        rival=_quantized,
        samples=unlike_rows,
        atol=None,
    )


def by_columns(x: object, per: object, scale: Tensor | None) -> Tensor | None:
    """`gemm` reads the scales of 1x128 blocks one column at a time."""
    if scale is None and per == "1x128" and isinstance(x, Tensor) and x.ndim == 2:
        return x.new_empty(math.ceil(x.shape[1] / SCALE_BLOCK), x.shape[0], dtype=torch.float32).T
    return scale


def quantize_fp8(
    x: Tensor,
    per: str = "tensor",
    out_dtype: object = None,
    *,
    floored: bool = False,
    out: Tensor | None = None,
    scale: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, Tensor]:
    """x as e4m3 or e5m2 codes, and the f32 scales that they are to be multiplied by. A scale is the largest magnitude
    that it covers over the largest code. It is never 0, and if `floored` it is at least 1e-12.

    `per` says what one scale covers: the "tensor", a "row" (or "token"), or a block of "1x128" or "128x128".

    NaN or infinity makes the scale of its row or 1x128 block NaN. A scale that rows share passes over it, and its own
    code is not finite.
    """
    return run(QUANTIZE_FP8, (x, out, by_columns(x, per, scale)), (per, out_dtype, floored), config)


def quantize_int8(
    x: Tensor,
    per: str = "row",
    *,
    floored: bool = False,
    out: Tensor | None = None,
    scale: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, Tensor]:
    """x as int8 codes from -127 to 127, and their f32 scales, as in `quantize_fp8`. NaN or infinity makes its
    scale NaN, whatever that covers.
    """
    return run(QUANTIZE_INT8, (x, out, by_columns(x, per, scale)), (per, floored), config)


QUANTIZE_FP8, QUANTIZE_INT8 = _quantizer(quantize_fp8, FP8), _quantizer(quantize_int8, ("s8",))

_dequantizer = functools.partial(
    Operator,
    tensors=[
        Input("x", _data_dims),
        Input("scale", lambda v: _SCALE_DIMS[v.per], ("f32",), any_strides=True),
        Output("out", _data_dims, FLOATS, type_from="out_dtype"),
    ],
    options={"per": _PER, "out_dtype": TYPE},
    derived=BLOCKS,
    kernels=[
        MapKernel(
            "quantization/dequantize.cuh.j2", name="quantization/dequantize", takes="position", function="dequantize"
        )
    ],
    formula=lambda v: v.x * _spread(v.scale.double(), v.per, v.x),
    rival=lambda v: (v.x.float() * _spread(v.scale, v.per, v.x)).to(TYPES[v.types["out"]].dtype),
)


def dequantize_fp8(
    x: Tensor,
    scale: Tensor,
    per: str = "tensor",
    out_dtype: object = None,
    *,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """The codes of `quantize_fp8` times their scales, in f32 unless `out_dtype` says otherwise."""
    return run(DEQUANTIZE_FP8, (x, scale, out), (per, out_dtype), config)


def dequantize_int8(
    x: Tensor,
    scale: Tensor,
    per: str = "row",
    out_dtype: object = None,
    *,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """The codes of `quantize_int8` times their scales, in f32 unless `out_dtype` says otherwise."""
    return run(DEQUANTIZE_INT8, (x, scale, out), (per, out_dtype), config)


DEQUANTIZE_FP8, DEQUANTIZE_INT8 = (
    _dequantizer(dequantize_fp8, dtypes=FP8),
    _dequantizer(dequantize_int8, dtypes=("s8",)),
)


def dequantize_int4(
    words: Tensor, scales: Tensor, zeros: Tensor, group_size: int, *, out: Tensor | None = None, config: Knobs = None
) -> Tensor:
    """(code - zero) * scale, for a weight of [K, N]. Each int32 word holds the unsigned codes of 8 rows of one column,
    the first in its lowest bits. Each `group_size` rows share a row of scales and of zeros.
    """
    return run(DEQUANTIZE_INT4, (words, scales, zeros, out), (group_size,), config)


def _from_int4(v: Values) -> Tensor:
    shifts = 4 * torch.arange(8, dtype=torch.int32, device=v.words.device)
    codes = (v.words[:, None] >> shifts[:, None] & 15).flatten(0, 1)
    zeros, scales = (table.repeat_interleave(v.group_size, 0)[: v.rows] for table in (v.zeros, v.scales))
    return (codes - zeros) * scales


_INT4_OPERANDS = [
    Operand("word", "words", shared_by="word_rows"),
    Operand("scale", "scales", shared_by="group_size"),
    Operand("zero", "zeros", shared_by="group_size"),
    Operand("out", "out"),
]
DEQUANTIZE_INT4 = Operator(
    dequantize_int4,
    tensors=[
        Input("words", "packed_rows cols", ("s32",)),
        Input("scales", "groups cols"),
        Input("zeros", "groups cols"),
        Output("out", "rows cols"),
    ],
    options={"group_size": SIZE},
    sizes={"packed_rows": 12, "cols": 72, "group_size": 32},
    run_time={"packed_rows": BUCKETED},
    derived={
        "word_rows": lambda v: 8,
        "rows": lambda v: 8 * v.packed_rows,
        "groups": lambda v: math.ceil(8 * v.packed_rows / v.group_size),
    },
    positive=("group_size",),
    kernels=[
        MapKernel(
            "quantization/dequantize.cuh.j2",
            name="quantization/dequantize",
            takes="position",
            function="dequantize",
            operands=_INT4_OPERANDS,
        )
    ],
    formula=_from_int4,
)


def quantization_scale(x: Tensor, largest: float = 127.0, *, out: Tensor | None = None, config: Knobs = None) -> Tensor:
    """The largest finite magnitude of x, over `largest`, as one f32.

    With `largest=448 * 6` it is the `factor` that makes x fill the range of nvfp4.
    """
    return run(QUANTIZATION_SCALE, (x, out), (largest,), config)


QUANTIZATION_SCALE = Operator(
    quantization_scale,
    tensors=[Input("x", "*rows cols"), Output("out", "", ("f32",))],
    options={"largest": POSITIVE},
    flattens=True,
    kernels=[
        PlainKernel(
            "quantization/per_tensor.cuh.j2",
            name="quantization/per_tensor",
            steps=("enqueue_reduction",),
            workspace=True,
            constants={"ignores_non_finite": True},
        )
    ],
    formula=lambda v: v.x.abs().amax() / v.largest,
)


def quantize_blocked(
    x: Tensor,
    format: str = "nvfp4",
    factor: Tensor | None = None,
    *,
    out: Tensor | None = None,
    scales: Tensor | None = None,
    config: Knobs = None,
) -> tuple[Tensor, Tensor]:
    """x, over an f32 factor if one is given, in nvfp4, mxfp8 or mxfp4: the data, and the scales in the blocked layout
    that `gemm` takes, padding included.

    It gives the bytes of `quantize` and `to_blocked`, in one kernel. The factor is then `gemm`'s scale_a or scale_b.

    nvfp4 with no factor is a device assert if most of x is outside its [range](gemm.md#rounding).
    """
    return run(QUANTIZE_BLOCKED, (x, factor, out, scales), (format,), config)


def _block_of(v: Values) -> int:
    return 16 if v.format == "nvfp4" else 32


def _blocked(v: Values) -> tuple[Tensor, Tensor]:
    blocks = (v.x if v.factor is None else _in_f32(v.x / v.factor)).unflatten(1, (-1, _block_of(v)))
    wanted = _in_f32(blocks.abs().amax(2) / (448 if v.format == "mxfp8" else 6))
    if v.format == "nvfp4":
        scales = wanted.clamp(max=448).to(torch.float8_e4m3fn)
    else:
        mantissas, exponents = wanted.clamp(min=LEAST_SCALE).frexp()
        scales = (exponents - (mantissas == 0.5).int() + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    divisors = scales.float().double()[..., None]
    ratios = torch.where(divisors > 0, blocks / divisors, 0).flatten(1).float()
    data = ratios.clamp(-448, 448).to(torch.float8_e4m3fn) if v.format == "mxfp8" else pack(ratios, "e2m1")
    return data.view(torch.uint8), to_blocked(scales).view(torch.uint8)


QUANTIZE_BLOCKED = Operator(
    quantize_blocked,
    tensors=[
        Input("x", "*rows cols"),
        Input("factor", "", ("f32",), optional=True),
        Output("out", "*rows packed", lambda v: "e4m3" if v.format == "mxfp8" else "e2m1"),
        Output("scales", "blocked", lambda v: "e4m3" if v.format == "nvfp4" else "ue8m0"),
    ],
    options={"format": Choice(("nvfp4", "mxfp8", "mxfp4"))},
    sizes={"rows": 19, "cols": 160},
    derived={
        "packed": lambda v: v.cols if v.format == "mxfp8" else v.cols // 2,
        "blocked": lambda v: blocked_size(v.rows, v.cols // _block_of(v)),
    },
    vector_along=("cols", "packed"),
    check=lambda v: require(
        v.cols % _block_of(v) == 0, f"x has {v.cols} columns; {v.format} needs a multiple of {_block_of(v)}, so pad it"
    ),
    kernels=[
        _tiled(
            "block_scaled.cuh.j2",
            lambda problem: problem.format == "nvfp4" and problem.factor == "none",
            checks_range=True,
            nvfp4_peaks=useful_range(DTYPES["nvfp4"]),
        ),
        _tiled("block_scaled.cuh.j2"),
    ],
    formula=_blocked,
    rival=None,
    samples=lambda v, draw: {**unlike_rows(v, draw), "factor": 0.1 + draw.uniform()},
    atol=None,
)

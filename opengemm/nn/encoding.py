"""How a layer that keeps codes turns its floats into them, and back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opengemm.formats.quantization import SCALE_BLOCK, quantize, spread_blocks
from opengemm.formats.weights import WEIGHT_FORMATS, QuantizedWeight, prepare_weight

CODED_FORMATS = ("fp8_frozen", *WEIGHT_FORMATS)
_FORMATS = (None, "fp8", "fp8_training", *CODED_FORMATS)
IN_BLOCKS = "e4m3_128x128"  # the saved name of fp8_frozen codes that have a factor for each square

Parts = tuple[Tensor, Tensor | None, Tensor]  # codes, scales and factors


class Encoding(NamedTuple):
    format: str
    group_size: int | None  # for fp8_frozen, None is a factor for each row, and SCALE_BLOCK one for each square
    zero_points: bool
    input_type: torch.dtype  # what the weight-only kernel takes
    kernel_format: str
    shape: tuple[int, ...]  # N and K, after the number of experts if it is a stack
    is_transposed: bool  # whether the layer's weight is [K, N]
    is_tied: bool = False  # whether the codes are a copy of floats that other modules go on using
    order: tuple[int, ...] | None = None  # the input of each column of codes, if a checkpoint's groups are scattered

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], self.shape[-1], self.shape[-2]) if self.is_transposed else self.shape

    def encode(self, weight: Tensor) -> Parts:
        rows = weight.mT if self.is_transposed else weight
        rows = rows if self.order is None else rows[:, list(self.order)]
        return encode(rows, self.format, self.group_size, self.zero_points, False, self.input_type)[1]

    def decode(self, codes: Tensor, scales: Tensor | None, factors: Tensor) -> Tensor:
        """The weight's values in f32."""
        if self.format != "fp8_frozen":
            values = QuantizedWeight(self.kernel_format, self.shape, codes, scales, factors).dequantize()
        else:
            if self.group_size:
                factors = spread_blocks(factors, SCALE_BLOCK, *self.shape[-2:])
            values = codes.view(torch.float8_e4m3fn).float() * factors
        if self.order is not None:
            values = values[:, torch.tensor(self.order, device=values.device).argsort()]
        return (values.mT if self.is_transposed else values).contiguous()


def encode(
    weight: Tensor,
    format: str,
    group_size: int | None,
    zero_points: bool,
    is_transposed: bool,
    input_type: torch.dtype | None = None,
    importance: Tensor | None = None,
) -> tuple[Encoding, Parts]:
    input_type = input_type or input_type_for(weight.dtype)
    rows = (weight.detach().mT if is_transposed else weight.detach()).contiguous()
    if format == "fp8_frozen":
        kernel_format, scales = IN_BLOCKS if group_size else "e4m3", None
        codes, factors = _fp8_codes(rows, "128x128" if group_size else "row")
    else:
        prepared: Any = prepare_weight(
            rows, format, dtype=input_type, group_size=group_size, zero_points=zero_points, importance=importance
        )
        kernel_format, codes, scales, factors = prepared.format, prepared.data, prepared.scales, prepared.factors
        if rows.ndim == 3:  # as in a checkpoint's nvfp4, where gates and ups have each their own
            factors = factors.expand(*rows.shape[:2], 1).contiguous()
    encoding = Encoding(format, group_size, zero_points, input_type, kernel_format, tuple(rows.shape), is_transposed)
    return encoding, (codes, scales, factors)


def input_type_for(dtype: torch.dtype) -> torch.dtype:
    return torch.float16 if dtype == torch.float16 else torch.bfloat16


def _fp8_codes(rows: Tensor, scale: str) -> tuple[Tensor, Any]:
    if rows.ndim == 3:
        codes, factors = zip(*(_fp8_codes(each, scale) for each in rows), strict=True)
        return torch.stack(codes), torch.stack(factors)
    codes, factors = quantize(rows, "e4m3", scale=scale)
    return codes.view(torch.uint8), factors


def overwrite(parts: Parts, new_parts: Parts) -> None:
    """In place, so that a captured CUDA graph sees it."""
    for own, new in zip(parts, new_parts, strict=True):
        if own is not None and new is not None:
            own.copy_(new)


def check_format(format: str | None, group_size: int | None, zero_points: bool) -> None:
    if format not in _FORMATS:
        raise ValueError(f"format must be one of {', '.join(map(str, _FORMATS))}; got {format!r}")
    if format != "int4" and (group_size is not None or zero_points):
        raise ValueError(f"group_size and zero_points are for int4, not for format={format!r}")

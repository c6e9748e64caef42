"""How a layer that keeps codes turns its floats into them, and back."""

from typing import NamedTuple

import torch
from torch import Tensor

from opengemm.formats.quantization import quantize
from opengemm.formats.weights import WEIGHT_FORMATS, QuantizedWeight, prepare_weight

CODED_FORMATS = ("fp8_frozen", *WEIGHT_FORMATS)
_FORMATS = (None, "fp8", *CODED_FORMATS)

Parts = tuple[Tensor, Tensor | None, Tensor]  # codes, scales and factors


class Encoding(NamedTuple):
    format: str
    group_size: int | None
    zero_points: bool
    input_type: torch.dtype  # what the weight-only kernel takes
    kernel_format: str
    shape: tuple[int, int]  # N and K
    is_transposed: bool  # whether the layer's weight is [K, N]
    is_tied: bool = False  # whether the codes are a copy of floats that other modules go on using

    @property
    def weight_shape(self) -> tuple[int, int]:
        return self.shape[::-1] if self.is_transposed else self.shape

    def encode(self, weight: Tensor) -> Parts:
        return encode(weight, self.format, self.group_size, self.zero_points, self.is_transposed, self.input_type)[1]

    def decode(self, codes: Tensor, scales: Tensor | None, factors: Tensor) -> Tensor:
        """The weight's values in f32."""
        if self.format == "fp8_frozen":
            values = codes.view(torch.float8_e4m3fn).float() * factors
        else:
            values = QuantizedWeight(self.kernel_format, self.shape, codes, scales, factors).dequantize()
        return (values.T if self.is_transposed else values).contiguous()


def encode(
    weight: Tensor,
    format: str,
    group_size: int | None,
    zero_points: bool,
    is_transposed: bool,
    input_type: torch.dtype | None = None,
    importance: Tensor | None = None,
) -> tuple[Encoding, Parts]:
    input_type = input_type or (torch.float16 if weight.dtype == torch.float16 else torch.bfloat16)
    rows = (weight.detach().T if is_transposed else weight.detach()).contiguous()
    if format == "fp8_frozen":
        codes, factors = quantize(rows, "e4m3", scale="row")
        kernel_format, codes, scales = "e4m3", codes.view(torch.uint8), None
    else:
        prepared = prepare_weight(
            rows, format, dtype=input_type, group_size=group_size, zero_points=zero_points, importance=importance
        )
        kernel_format, codes, scales, factors = prepared.format, prepared.data, prepared.scales, prepared.factors
    shape = rows.shape[0], rows.shape[1]
    encoding = Encoding(format, group_size, zero_points, input_type, kernel_format, shape, is_transposed)
    return encoding, (codes, scales, factors)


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

"""Floats to a format's bytes and back, by torch, on any device."""

import math
from typing import Any

import torch

from opengemm.formats.checks import refuse_if, warn_if
from opengemm.formats.elements import Element
from opengemm.formats.packing import pack, require_finite, require_floats, unpack
from opengemm.formats.table import Format, parse_format

SCALE_BLOCK = 128
LEAST_SCALE = torch.finfo(torch.float32).tiny
_SCALINGS = ("tensor", "row", "1x128", "128x128")
_LEAST_STEP = {"f16": 2**-24, "e5m2": 2**-16, "e4m3": 2**-9, "e3m2": 2**-4, "e2m3": 2**-3, "e2m1": 2**-1}
_SLIGHT_EXCESS = 1.125  # saturating this far costs no more than rounding does
_FP4_ERROR = 0.1  # what rounding costs, as a share of the norm


def quantize(x: torch.Tensor, format: object, *, scale: str | None = None) -> Any:
    """Rounds `x` to a format, given as a name or a `DTYPES` entry. Finite values beyond its range saturate, but
    it is an error if most of x is too large for the format, or too small. For nvfp4 it is also an error if the blocks
    that become zeros are over a tenth of x's norm, and any block that saturates gives a warning.

    A dense format gives the data alone, in the format's torch dtype. A block-scaled one gives
    `(data, scales)`: each value is an element times its block's scale, and the `[rows, K/block]` scales
    go through `to_blocked` before `gemm` takes them. A block that holds NaN or infinity gets a NaN scale.

    With `scale`, x is first divided by f32 factors that make it fill the format's range. They are returned last, as
    `gemm`'s `scale_a` and `scale_b` take them: one for the "tensor", one for each "row", or one for each block of
    "1x128" or "128x128". So `quantize(x, "nvfp4", scale="tensor")` gives `(data, scales, factor)`.
    """
    entry = parse_format("format", format)
    require_floats("x", x)
    if entry.is_weight_only:
        raise ValueError(f"{entry.name} is a weight-only format: use og.prepare_weight")
    if entry.a != entry.b:
        raise ValueError(f"{entry.name} is a pair: quantize a to {entry.a.name} and b to {entry.b.name}")
    if scale is not None:
        divided, factors = _divided(x.detach().float(), entry, scale)
        rounded = _rounded(divided, entry)
        return (*rounded, factors) if entry.scale else (rounded, factors)
    _check_range(x.detach(), entry)
    return _rounded(x, entry)


def useful_range(entry: Format) -> tuple[float, float]:
    """The magnitudes, of a value or of a block's largest, outside which a format loses far more than usual."""
    if entry.scale:  # a scale of under one and a half of e4m3's least steps is out by a third or more
        return 1.5 * 2**-9 * entry.a.largest, _SLIGHT_EXCESS * entry.scale.largest * entry.a.largest
    least = 1 if entry.a.is_integer else _LEAST_STEP[entry.name]
    largest = entry.a.largest if entry.bits <= 8 else torch.finfo(entry.a.dtype).max
    # Four steps leave two bits. Data of unit size passes even in the formats that give it fewer.
    return min(4 * least, 0.5), _SLIGHT_EXCESS * largest


def _check_range(x: torch.Tensor, entry: Format) -> None:
    if not (entry.a.is_integer or entry.name in (*_LEAST_STEP, "nvfp4")):
        return
    least, greatest = useful_range(entry)
    sizes = (_blocks(x, entry).abs().amax(-1) if entry.scale else x.float().abs()).nan_to_num(0, 0)
    cure = 'pass scale="tensor" or scale="row", and give gemm the factors' if entry.bits <= 8 else "use bf16"
    is_too_small = torch.where(sizes < least, sizes, -sizes).sum() > 0
    refuse_if(is_too_small, f"most of x is below {least:.2g}, which is too small for {entry.name}: {cure}")
    is_too_large = 2 * (sizes > greatest).sum() > sizes.count_nonzero()
    refuse_if(is_too_large, f"most of x is too large for {entry.name}, and would saturate: {cure}")
    if entry.scale:
        flushed = sizes * (sizes <= _LEAST_STEP["e4m3"] / 2 * entry.a.largest)  # their scales round to 0
        refuse_if(flushed.norm() > _FP4_ERROR * sizes.norm(), f"much of x would be 0 in {entry.name}: {cure}")
        warn_if((sizes > greatest).any(), f"x has blocks too large for {entry.name}, which saturate: {cure}", 3)


def _blocks(x: torch.Tensor, entry: Format) -> torch.Tensor:
    if x.shape[-1] % entry.block:
        raise ValueError(f"x has {x.shape[-1]} columns; {entry.name} needs a multiple of {entry.block}, so pad it")
    return x.detach().float().unflatten(-1, (x.shape[-1] // entry.block, entry.block))


def _rounded(x: torch.Tensor, entry: Format) -> Any:
    if entry.scale is None:
        return encode(x, entry.a)
    blocks = _blocks(x, entry)
    scales = _round_scales(_finite_or_nan(blocks.abs().amax(-1)) / entry.a.largest, entry.scale)
    divisors = scales.float().unsqueeze(-1)
    # A scale of zero or NaN decides its block's values, whatever the data is.
    ratios = torch.where(divisors > 0, blocks / divisors, 0.0)
    return encode(ratios.flatten(-2), entry.a).view(entry.torch_dtype), scales


def encode(x: torch.Tensor, element: Element) -> torch.Tensor:
    """Rounds to nearest, ties to even; for tf32 ties go away from zero, as in `cvt.rna`."""
    x = x.detach()
    if element.is_packed:
        return pack(x, element.name)
    if element.name == "f32":
        return x.float()
    if element.name == "tf32":
        x = x.float()
        rounded = ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
        return torch.where(x.isfinite(), rounded.clamp(-_LARGEST_TF32, _LARGEST_TF32), x)
    if element.is_integer:
        require_finite(x, element)
        limits = torch.iinfo(element.dtype)
        return x.round().clamp(limits.min, limits.max).to(element.dtype)
    largest = torch.finfo(element.dtype).max
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    non_finite = math.nan if element.name == "e4m3" else x  # e4m3 has no infinity
    return torch.where(x.isinf(), non_finite, x.clamp(-largest, largest)).to(element.dtype)


def decode(data: torch.Tensor, element: Element) -> torch.Tensor:
    """The exact values of a `[rows, columns]` tensor, in float64."""
    if element.is_packed:
        return unpack(data, element.name).double()
    values = data.view(element.dtype)
    return (values.float() if element.bits == 8 else values).double()


_LARGEST_TF32 = (2 - 2**-10) * 2.0**127


def _divided(x: torch.Tensor, entry: Format, scaling: str) -> tuple[torch.Tensor, torch.Tensor]:
    """x over its factors, and the factors."""
    if scaling not in _SCALINGS:
        raise ValueError(f"scale must be one of {', '.join(_SCALINGS)}; got {scaling!r}")
    if entry.bits > 8 or (entry.scale and entry.name != "nvfp4"):
        raise ValueError(f"{entry.name} has a wide range already, so drop scale={scaling!r}")
    largest = entry.a.largest * (entry.scale.largest if entry.scale else 1)
    if entry.name == "u8":
        refuse_if((x < 0).any(), "x has negative values, which no factor brings into u8: use s8")

    def factors_for(peaks: torch.Tensor) -> torch.Tensor:
        return (_finite_or_nan(peaks) / largest).clamp(min=LEAST_SCALE)

    magnitudes = x.abs()
    if scaling in ("tensor", "128x128") and (entry.is_fp8 or entry.scale):
        # Rows of padding may hold anything, and must not decide a factor that others share. Their codes show it.
        magnitudes = magnitudes.nan_to_num(0, 0)
    if scaling == "tensor":
        factors = spread = factors_for(magnitudes.amax() if x.numel() else x.new_zeros(()))
    elif scaling == "row":
        factors = spread = factors_for(magnitudes.amax(-1, keepdim=True) if x.shape[-1] else x.sum(-1, keepdim=True))
    else:
        if not entry.is_fp8 or x.ndim < 2:
            raise ValueError(f"scale={scaling!r} is for e4m3 and e5m2 matrices, not {entry.name} {list(x.shape)}")
        height, (rows, k) = SCALE_BLOCK if scaling == "128x128" else 1, x.shape[-2:]
        down, across = -(-rows // height), -(-k // SCALE_BLOCK)
        padded = torch.nn.functional.pad(magnitudes, (0, -k % SCALE_BLOCK, 0, -rows % height))
        factors = factors_for(padded.reshape(*x.shape[:-2], down, height, across, SCALE_BLOCK).amax((-3, -1)))
        spread = spread_blocks(factors, height, rows, k)
        if height == 1:
            factors = factors.mT.contiguous().mT  # a kernel reads one column at a time
    return torch.where(spread.isnan(), 0.0, x / spread), factors


def spread_blocks(factors: torch.Tensor, height: int, rows: int, k: int) -> torch.Tensor:
    """The factor of each element, from those of blocks of `height` x 128."""
    return factors.repeat_interleave(height, -2).repeat_interleave(SCALE_BLOCK, -1)[..., :rows, :k]


def _finite_or_nan(peaks: torch.Tensor) -> torch.Tensor:
    return peaks.masked_fill(~peaks.isfinite(), math.nan)


def _round_scales(scales: torch.Tensor, element: Element) -> torch.Tensor:
    scales = scales.clamp(LEAST_SCALE, element.largest)
    if element.name != "ue8m0":
        return scales.to(element.dtype)
    # Up to a power of two, so that no element saturates. The code is then f32's own exponent field.
    codes = (scales.view(torch.int32) + 0x7FFFFF) >> 23
    return torch.where(scales.isnan(), 0xFF, codes).to(torch.uint8).view(element.dtype)

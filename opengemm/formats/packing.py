"""Six- and four-bit floats, packed with no gaps: value j of a row takes bits w*j to w*j+w-1, little-endian."""

import math

import torch

from opengemm.formats.checks import refuse_if
from opengemm.formats.elements import Element, parse_element

_PACKED = ("e3m2", "e2m3", "e2m1")


def pack(x: torch.Tensor, elem: str) -> torch.Tensor:
    """Rounds floats to `elem` ("e3m2", "e2m3" or "e2m1") and packs the last dimension into uint8.

    Ties go to the even code, and finite magnitudes beyond the largest value saturate. NaN and infinity are errors.
    """
    element = parse_element("elem", elem, _PACKED)
    require_floats("x", x)
    group, group_bytes = values_per_group(element), math.lcm(element.bits, 8) // 8
    if x.shape[-1] % group:
        raise ValueError(f"x has {x.shape[-1]} columns; {element.name} packs into whole bytes in groups of {group}")
    require_finite(x, element)
    codes = _encode(x, element).unflatten(-1, (x.shape[-1] // group, group))
    words = (codes << _shifts(group, element.bits, x)).sum(-1, keepdim=True, dtype=torch.int32)
    return ((words >> _shifts(group_bytes, 8, x)) & 0xFF).to(torch.uint8).flatten(-2)


def unpack(packed: torch.Tensor, elem: str, k: int | None = None) -> torch.Tensor:
    """The f32 values `[rows, k]` of packed bytes. Leading dimensions are flattened into rows."""
    element = parse_element("elem", elem, _PACKED)
    if not isinstance(packed, torch.Tensor) or packed.dtype not in (torch.uint8, torch.float4_e2m1fn_x2):
        raise TypeError(f"packed must be a uint8 tensor, as pack returns; got {getattr(packed, 'dtype', type(packed))}")
    group, group_bytes = values_per_group(element), math.lcm(element.bits, 8) // 8
    if packed.ndim == 0 or packed.shape[-1] % group_bytes:
        raise ValueError(
            f"packed has shape {list(packed.shape)}; {element.name} comes in groups of {group_bytes} bytes"
        )
    columns = packed.shape[-1]
    if k is not None and k != element.values(columns):
        raise ValueError(f"k={k}, but rows of {columns} bytes hold {element.values(columns)} {element.name} values")
    groups = packed.view(torch.uint8).reshape(math.prod(packed.shape[:-1]), columns // group_bytes, group_bytes)
    words = (groups.int() << _shifts(group_bytes, 8, packed)).sum(-1, keepdim=True, dtype=torch.int32)
    codes = (words >> _shifts(group, element.bits, packed)) & (2**element.bits - 1)
    magnitudes = torch.tensor(_magnitudes(element), dtype=torch.float32, device=packed.device)
    return torch.cat([magnitudes, -magnitudes])[codes].flatten(-2)


def pack_e2m1(x: torch.Tensor) -> torch.Tensor:
    """`pack(x, "e2m1")`: two values a byte, the even index in the low nibble."""
    return pack(x, "e2m1")


def unpack_e2m1(packed: torch.Tensor, k: int | None = None) -> torch.Tensor:
    """`unpack(packed, "e2m1", k)`."""
    return unpack(packed, "e2m1", k)


def values_per_group(element: Element) -> int:
    """The fewest values that fill whole bytes."""
    return math.lcm(element.bits, 8) // element.bits


def require_floats(argument: str, x: object) -> None:
    if not isinstance(x, torch.Tensor) or x.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise TypeError(f"{argument} must be an f16, bf16, f32 or f64 tensor, got {getattr(x, 'dtype', type(x))}")
    if x.ndim == 0:
        raise ValueError(f"{argument} must have at least one dimension")


def require_finite(x: torch.Tensor, element: Element) -> None:
    refuse_if(~x.isfinite().all(), f"x holds NaN or infinity, which {element.name} cannot represent")


def _shifts(count: int, bits: int, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(0, count * bits, bits, dtype=torch.int32, device=like.device)


def _bias(element: Element) -> int:
    return int(2 ** (element.bits - element.mantissa_bits - 2) - 1)


def _magnitudes(element: Element) -> list[float]:
    """The value of each code that has no sign bit."""
    steps = 2**element.mantissa_bits
    fields = (divmod(code, steps) for code in range(2 ** (element.bits - 1)))
    return [(min(exponent, 1) + step / steps) * 2.0 ** (max(exponent, 1) - _bias(element)) for exponent, step in fields]


def _encode(x: torch.Tensor, element: Element) -> torch.Tensor:
    magnitude = x.detach().to(torch.promote_types(x.dtype, torch.float32)).abs().clamp(max=element.largest)
    # Subnormals share the spacing of the lowest binade, and a mantissa that rounds up carries into the exponent.
    lowest = 1 - _bias(element)
    exponent = torch.frexp(magnitude.clamp(min=2.0**lowest)).exponent - 1
    steps = (magnitude * 2.0 ** (element.mantissa_bits - exponent)).round().int()
    return (steps + ((exponent - lowest) << element.mantissa_bits)) | (x.signbit().int() << (element.bits - 1))

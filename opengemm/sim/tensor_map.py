"""Tensor maps: the rules of cuTensorMapEncodeTiled, and the simulator's own layout of the 128 opaque bytes."""

import struct
from typing import NamedTuple

from opengemm.sim.errors import SimulationError, UnsupportedError

_MAGIC = b"opengemm"
_LAYOUT = struct.Struct("<8s2Q5Q4Q5H5B7B10s")  # as instructions/tensor_copy.cpp reads it
# Blackwell's driver sets bit 85 for a tensor that it takes to be large. It errs on small ones with gaps or overlaps,
# and their copies may then fault (the release notes of driver 595.71.05). So that word is as in a real map.
_LARGE_BIT, _LARGE_BYTES = 1 << 21, 128 << 10
_ERRS_ON_SMALL_TENSORS = ("sm_100a", "sm_103a")


class Element(NamedTuple):
    name: str
    bits: int  # in global memory
    shared_bits: int
    is_float: bool = False


ELEMENTS = (  # in the order of CUtensorMapDataType
    Element("u8", 8, 8),
    Element("u16", 16, 16),
    Element("u32", 32, 32),
    Element("s32", 32, 32),
    Element("u64", 64, 64),
    Element("s64", 64, 64),
    Element("f16", 16, 16, True),
    Element("f32", 32, 32, True),
    Element("f64", 64, 64, True),
    Element("bf16", 16, 16, True),
    Element("f32", 32, 32, True),
    Element("tf32", 32, 32, True),
    Element("tf32", 32, 32, True),
    Element("16U4_ALIGN8B", 4, 4),
    Element("16U4_ALIGN16B", 4, 8),
    Element("16U6_ALIGN16B", 6, 8),
)


class Swizzle(NamedTuple):
    width: int
    atom: int = 16


NO_SWIZZLE = Swizzle(16)
_SWIZZLES = (NO_SWIZZLE, Swizzle(32), Swizzle(64), Swizzle(128), Swizzle(128, 32), None, Swizzle(128, 64))


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise SimulationError("descriptor", f"cuTensorMapEncodeTiled would fail: {rule}")


def check_rank(map_address: int, rank: int) -> None:
    _require(map_address != 0 and map_address % 64 == 0, "the CUtensorMap must be aligned to 64 bytes")
    _require(1 <= rank <= 5, f"the rank must be 1 to 5, not {rank}")


def encode(
    arch: str,
    data_type: int,
    address: int,
    sizes: list[int],
    strides: list[int],
    box: list[int],
    steps: list[int],
    interleave: int,
    swizzle_code: int,
    promotion: int,
    fill: int,
) -> bytes:
    _require(not arch.startswith("sm_8"), f"{arch} has no TMA")
    is_hopper = arch == "sm_90a"
    _require(0 <= data_type < (13 if is_hopper else 16), f"{arch} has no data type {data_type}")
    _require(0 <= swizzle_code < (4 if is_hopper else 7), f"{arch} has no swizzle {swizzle_code}")
    _require(0 <= promotion < 4 and fill in (0, 1) and 0 <= interleave < 3, "an enumerator is out of range")
    element, swizzle = ELEMENTS[data_type], _SWIZZLES[swizzle_code]
    if interleave or swizzle is None:
        raise UnsupportedError("interleaved tensor maps" if interleave else "the swizzle 128B_ATOM_32B_FLIP_8B")
    padded = element.bits != element.shared_bits
    unit = 32 if padded else 16
    row_bits = box[0] * element.shared_bits
    _require(address % unit == 0, f"the global address {address:#x} must be a multiple of {unit}")
    _require(all(1 <= size <= 2**32 for size in sizes), f"each size must be 1 to 2^32, and they are {sizes}")
    _require(
        all(stride % unit == 0 and stride < 2**40 for stride in strides),
        f"each stride must be a multiple of {unit} bytes below 2^40, and they are {strides}",
    )
    _require(all(1 <= size <= 256 for size in box), f"each side of the box must be 1 to 256, and they are {box}")
    _require(all(1 <= step <= 8 for step in steps), f"each element stride must be 1 to 8, and they are {steps}")
    _require(row_bits % 128 == 0, f"a row of the box must be a multiple of 16 bytes, not {row_bits / 8:g}")
    _require(
        swizzle == NO_SWIZZLE or row_bits <= 8 * swizzle.width,
        f"a row of the box has {row_bits // 8} bytes, more than the swizzle's {swizzle.width}",
    )
    _require(not fill or element.is_float, f"{element.name} has no NaN to fill with")
    if padded:
        _require(sizes[0] % 128 == 0, f"{element.name} needs an inner size that is a multiple of 128, not {sizes[0]}")
        _require(box[0] == 128, f"{element.name} needs an inner box of 128, not {box[0]}")
        allowed = (0, 3, 4, 6) if element.bits == 6 else (0, 3, 4)
        _require(swizzle_code in allowed, f"{element.name} cannot have swizzle {swizzle_code}")
    elif element.bits == 4:
        _require(sizes[0] % 2 == 0, f"{element.name} needs an even inner size, not {sizes[0]}")
    axes = [(1, sizes[0] * element.bits // 8), *zip(strides, sizes[1:], strict=True)]
    is_small = 1 + sum(stride * (size - 1) for stride, size in axes) < _LARGE_BYTES
    flags = _LARGE_BIT * (arch in _ERRS_ON_SMALL_TENSORS and not (is_small and _is_dense(axes)))
    unused = [0] * (5 - len(sizes))
    lists = (number for numbers in (sizes, strides, box, steps) for number in numbers + unused)
    facts = len(sizes), element.bits, element.shared_bits, *swizzle, fill, is_small
    return _LAYOUT.pack(_MAGIC, flags, address, *lists, *facts, element.name.encode() if element.bits >= 8 else b"")


def _is_dense(axes: list[tuple[int, int]]) -> bool:
    """From each axis's stride and size: it has no gaps and no overlaps."""
    expected = 1
    for stride, size in sorted(axes):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True

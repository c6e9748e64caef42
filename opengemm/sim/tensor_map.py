"""Tensor maps: the rules of cuTensorMapEncodeTiled, and the simulator's own layout of the 128 opaque bytes."""

import functools
import struct
from dataclasses import dataclass
from typing import NamedTuple

from opengemm.sim.errors import SimulationError, UnsupportedError
from opengemm.sim.values import Array

TENSOR_MAP_BYTES = 128
_MAGIC = b"opengemm"
_LAYOUT = struct.Struct("<8sQ4B5Q4Q5H5B")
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
    """Bits 7 and up of a shared address are XORed into the bits that number the atoms of a row."""

    width: int
    atom: int = 16

    def apply(self, addresses: Array) -> Array:
        return addresses ^ (addresses >> 7 & (self.width // self.atom - 1)) * self.atom


NO_SWIZZLE = Swizzle(16)
_SWIZZLES = (NO_SWIZZLE, Swizzle(32), Swizzle(64), Swizzle(128), Swizzle(128, 32), None, Swizzle(128, 64))


@dataclass(frozen=True)
class TensorMap:
    address: int
    element: Element
    swizzle: Swizzle
    fills_nan: bool
    sizes: tuple[int, ...]  # innermost first
    strides: tuple[int, ...]  # bytes, from the second dimension on
    box: tuple[int, ...]
    steps: tuple[int, ...]
    claims_to_be_large: bool

    @functools.cached_property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        return 1 + sum((size - 1) * stride for size, _, _, stride in self.axes)

    @property
    def is_dense(self) -> bool:
        """It has no gaps and no overlaps."""
        expected = 1
        for stride, size in sorted((stride, size) for size, _, _, stride in self.axes if size > 1):
            if stride != expected:
                return False
            expected *= size
        return True

    def check_size_claim(self) -> None:
        if self.claims_to_be_large and self.span < _LARGE_BYTES:
            raise SimulationError(
                "descriptor",
                f"the tensor spans only {self.span} bytes and has gaps, so on Blackwell the driver's map of it can "
                "fault. After cuTensorMapEncodeTiled, clear bit 21 of the map's second 64-bit word",
            )

    @functools.cached_property
    def axes(self) -> list[tuple[int, int, int, int]]:
        """Outermost first: the tensor's size, the box's elements, their step, and the stride. The last counts bytes."""
        outer = zip(self.sizes[1:], self.box[1:], self.steps[1:], self.strides, strict=True)
        row = (self.sizes[0] * self.element.bits // 8, self.box[0] * self.element.bits // 8, 1, 1)
        return [row, *((size, -(-box // step), step, stride) for size, box, step, stride in outer)][::-1]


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
    unused = [0] * (5 - len(sizes))
    lists = (number for numbers in (sizes, strides, box, steps) for number in numbers + unused)
    packed = _LAYOUT.pack(_MAGIC, address, data_type, swizzle_code, fill, len(sizes), *lists)
    raw = (packed[:8] + bytes(8) + packed[8:]).ljust(TENSOR_MAP_BYTES, b"\0")
    tensor = decode(raw)
    is_marked = arch in _ERRS_ON_SMALL_TENSORS and (tensor.span >= _LARGE_BYTES or not tensor.is_dense)
    return raw[:8] + (_LARGE_BIT * is_marked).to_bytes(8, "little") + raw[16:]


@functools.lru_cache(maxsize=256)
def decode(raw: bytes) -> TensorMap:
    magic, address, data_type, swizzle_code, fill, rank, *lists = _LAYOUT.unpack_from(raw[:8] + raw[16:])
    swizzle = _SWIZZLES[swizzle_code] if magic == _MAGIC else None
    if swizzle is None:
        raise SimulationError("descriptor", "the tensor map was not made by cuTensorMapEncodeTiled")
    sizes, strides, box, steps = lists[:rank], lists[5 : 4 + rank], lists[9 : 9 + rank], lists[14 : 14 + rank]
    shape = tuple(sizes), tuple(strides), tuple(box), tuple(steps)
    is_marked = bool(int.from_bytes(raw[8:16], "little") & _LARGE_BIT)
    return TensorMap(address, ELEMENTS[data_type], swizzle, bool(fill), *shape, is_marked)

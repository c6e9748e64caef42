"""TMA: copies of a box of a tensor, described by a tensor map."""

import functools
import math
from typing import Any

import numpy as np

from opengemm.sim import numbers, tensor_map
from opengemm.sim.errors import SimulationError, UnsupportedError
from opengemm.sim.instructions.atomics import REDUCTIONS
from opengemm.sim.instructions.bulk_copy import (
    CHUNK,
    Footprint,
    deliver_to_shared,
    each_thread,
    name_poison,
    read_for_store,
    store_later,
)
from opengemm.sim.instructions.table import instruction
from opengemm.sim.machine.addresses import WINDOW_SHIFT, check_alignment, global_buffer, shared_target
from opengemm.sim.machine.cluster import Cta
from opengemm.sim.machine.memory import GARBAGE
from opengemm.sim.machine.warp import Group, Warp
from opengemm.sim.ptx.decoder import Decoder
from opengemm.sim.ptx.parser import split_operands
from opengemm.sim.ptx.program import Run
from opengemm.sim.tensor_map import NO_SWIZZLE, TENSOR_MAP_BYTES, Swizzle, TensorMap
from opengemm.sim.values import Array, Value, in_lane, signed

_NAN_FILL = np.array([0xF7, 0x7F], np.uint8)  # repeated, it is a NaN in every float type


class _Box:
    """A box as an array of bytes, outermost dimension first, and the part of it that lies inside the tensor."""

    def __init__(self, warp: Warp, lane: int, tensor: TensorMap, corner: list[int], stores: bool) -> None:
        what = "a TMA store" if stores else "a TMA load"
        if len(corner) != len(tensor.sizes):
            raise SimulationError("descriptor", f"{what} has {len(corner)} dimensions, and its map {len(tensor.sizes)}")
        bits = tensor.element.bits
        unit = 128 if bits != tensor.element.shared_bits else 128 // bits
        if corner[0] % unit:
            raise SimulationError(
                "misaligned", f"{what} starts at element {corner[0]} of a row, not a multiple of {unit}"
            )
        self.map = tensor
        self.shape: list[int] = []
        self.inside: tuple[slice, ...] = ()
        self._counts: list[int] = []
        self._pitches: list[int] = []
        first, extent = tensor.address, 1
        starts = [*corner[:0:-1], corner[0] * bits // 8]
        *outer, (row_bytes, *row) = tensor.axes
        if stores:  # Hopper writes all of a row's last 16 bytes, wherever in them the row ends
            row_bytes += -row_bytes % CHUNK
        for start, (size, length, step, stride) in zip(starts, [*outer, (row_bytes, *row)], strict=True):
            low, high = max(0, -(start // step)), min(length, -((start - size) // step))
            self.shape.append(length)
            self.inside += (slice(low, high),)
            self._counts.append(high - low)
            self._pitches.append(step * stride)
            first += (start + low * step) * stride
            extent += (high - low - 1) * step * stride
        self.buffer = global_buffer(warp, 1 << lane, first, extent, what) if min(self._counts) > 0 else None
        self._offset = first - self.buffer.address if self.buffer else 0

    def view(self, array: Array) -> Array:
        """The part inside the tensor, out of an array with an element for each byte of the buffer."""
        return np.ndarray(self._counts, np.uint8, array, self._offset, self._pitches)

    def footprint(self, start: int) -> Footprint:
        check_alignment(start, 128, "the shared address of a TMA copy")
        element, swizzle = self.map.element, self.map.swizzle
        row = self.map.box[0] * element.shared_bits // 8
        if swizzle != NO_SWIZZLE and row != swizzle.width:
            raise UnsupportedError(f"the layout of a box whose rows ({row} bytes) are narrower than its swizzle")
        return _footprint(start, row * math.prod(self.shape[:-1]), swizzle)


@functools.lru_cache(maxsize=512)
def _footprint(start: int, size: int, swizzle: Swizzle) -> Footprint:
    chunks = swizzle.apply(np.arange(start, start + min(size, 1 << 20), CHUNK))
    return Footprint(start, size, chunks, is_dense=size % 128 == 0)


def _read_map(warp: Warp, address: int) -> TensorMap:
    check_alignment(address, 64, "a tensor map")
    if address >> WINDOW_SHIFT:
        raise SimulationError(
            "descriptor", "a tensor map is in local or shared memory; is its parameter __grid_constant__?"
        )
    holder = warp.grid.memory.find(address, TENSOR_MAP_BYTES, "a tensor map")
    start = address - holder.address
    tensor = tensor_map.decode(holder.data[start : start + TENSOR_MAP_BYTES].tobytes())
    if warp.grid.settings.strict:
        tensor.check_size_claim()
    return tensor


def _read_box(warp: Warp, box: _Box) -> tuple[Array, Array | None]:
    """The 16-byte chunks that a load leaves in shared memory, before swizzling."""
    element = box.map.element
    data: Any = np.zeros(box.shape, np.uint8)
    tags = None
    if box.map.fills_nan:
        data.reshape(-1, 2)[...] = _NAN_FILL
    if box.buffer is not None:
        inside = box.view(box.buffer.data)
        if element.name == "tf32":
            floats = numbers.decode(np.ascontiguousarray(inside).view(np.uint32), "f32")
            inside = numbers.encode(floats, "tf32").astype(np.uint32).view(np.uint8)
        data[box.inside] = inside
        found = None if box.buffer.poison is None else name_poison(warp, box.buffer, box.view(box.buffer.poison))
        if found is not None:
            tags = np.zeros(box.shape, np.uint8)
            tags[box.inside] = found
    used = CHUNK * element.bits // element.shared_bits
    if used == CHUNK:
        return data.reshape(-1, CHUNK), None if tags is None else tags.reshape(-1, CHUNK)
    padded = np.full((2, data.size // used, CHUNK), GARBAGE, np.uint8)
    padded[1] = warp.grid.origins.add(f"the unused bytes that a {element.name} load leaves in each 16")
    padded[0, :, :used] = data.reshape(-1, used)
    padded[1, :, :used] = 0 if tags is None else tags.reshape(-1, used)
    return padded[0], padded[1]


def _destinations(warp: Warp, cta: Cta, signalled: Cta, mask: int | None, in_pairs: bool) -> list[tuple[Cta, Cta]]:
    if mask is not None:
        ctas = warp.cluster.ctas_in(mask)
        return [(one, warp.cluster.cta(one.rank & ~1 | signalled.rank & 1) if in_pairs else one) for one in ctas]
    if signalled.rank | in_pairs != cta.rank | in_pairs:
        raise SimulationError(
            "barrier", f"a TMA load into CTA {cta.id} cannot signal an mbarrier of CTA {signalled.id}"
        )
    return [(cta, signalled)]


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def tensor_copy(d: Decoder) -> Run:
    d.skip("L2::cache_hint", "tile")
    d.need_like("[1-5]d")
    to = d.need("shared::cluster", "shared::cta", "global")
    stores = to == "global"
    of = d.need("shared::cta" if stores else "global")
    d.need("bulk_group" if stores else "mbarrier::complete_tx::bytes")
    map_operand, corner_operand = split_operands(d.operands[not stores][1:-1])
    map_address, corner_slots = d.address(f"[{map_operand}]"), d.sources(corner_operand)
    shared_address = d.address(d.operands[stores])
    signal = shared_address if stores else d.address(d.operands[2])
    mask = d.source(d.operands[3], "b16") if d.take("multicast::cluster") else None
    in_pairs = d.take("cta_group::1", "cta_group::2") == "cta_group::2"
    reduction = d.need(*REDUCTIONS) if "reduce" in d.name else None
    what = "a TMA store" if stores else "a TMA load"

    def run(group: Group, slots: list[Value]) -> None:
        warp = group.warp
        for lane in each_thread(group):
            corner = [signed(in_lane(slots[slot], lane), 32) for slot in corner_slots]
            box = _Box(warp, lane, _read_map(warp, in_lane(map_address(slots), lane)), corner, stores)
            cta, start = shared_target(warp, in_lane(shared_address(slots), lane), of if stores else to, what)
            if stores:
                _store(group, lane, box, start, corner, reduction)
                continue
            signalled, offset = shared_target(warp, in_lane(signal(slots), lane), to, "an mbarrier")
            ctas = _destinations(warp, cta, signalled, None if mask is None else in_lane(slots[mask], lane), in_pairs)
            footprint = box.footprint(start)
            cta.check_bounds(start, start + footprint.size, what)
            counted = math.prod(box.shape)  # what global memory holds, without the padding of sub-byte types
            deliver_to_shared(warp, lane, what, ctas, footprint, offset, *_read_box(warp, box), counted)

    return run


def _store(group: Group, lane: int, box: _Box, start: int, corner: list[int], reduction: str | None) -> None:
    element = box.map.element
    if min(corner) < 0:
        raise SimulationError("illegal-instruction", f"a TMA store cannot start at negative coordinates {corner}")
    if element.name == "16U4_ALIGN16B":
        raise SimulationError("descriptor", f"a tensor map of {element.name} is for loads only")
    if element.name == "16U6_ALIGN16B":
        raise UnsupportedError(f"TMA stores of {element.name}")
    rows, tags = read_for_store(group, lane, "a TMA store", box.footprint(start))
    if box.buffer is not None:
        tags = None if tags is None else tags.reshape(box.shape)[box.inside]
        operation = (reduction, element.name) if reduction else None
        store_later(group.warp, lane, box.buffer, box.view, rows.reshape(box.shape)[box.inside], tags, operation)

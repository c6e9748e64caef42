"""Bytes, with a poison tag beside each: 0 if the byte is defined, else an index into Origins."""

import bisect
import ctypes
from typing import Any

import numpy as np

from opengemm.sim.errors import Place, SimulationError, describe_place
from opengemm.sim.machine.ordering import History
from opengemm.sim.values import Array

NEVER_WRITTEN = 1
GARBAGE = 0xFF  # what undefined bytes hold: a NaN in every float format that has one


class Origins:
    """Where each kind of poison came from."""

    def __init__(self) -> None:
        self._texts = ["", "memory that nothing wrote"]

    def add(self, text: str) -> int:
        if text not in self._texts:
            if len(self._texts) == 256:
                return NEVER_WRITTEN
            self._texts.append(text)
        return self._texts.index(text)

    def after_read(self, tags: Array, memory: "Memory", place: Place) -> int:
        """One tag for a read that met these."""
        tag = int(tags.max())
        if tag != NEVER_WRITTEN:
            return tag
        return self.add(f"{memory.name} that nothing wrote, read at {describe_place(place)}")

    def __getitem__(self, tag: int) -> str:
        return self._texts[tag]


class Memory:
    def __init__(self, name: str, data: Array, poisoned: bool, history: History | None = None) -> None:
        """Only a memory that starts out poisoned may hold poison. Any other counts as output."""
        self.name = name
        self.data = data
        self.size = data.size
        self.address = data.ctypes.data
        self.history = history
        self.read_only = False
        self.bytes_written = 0
        self.poison = np.full(data.size, NEVER_WRITTEN, np.uint8) if poisoned else None
        if poisoned:
            data.fill(GARBAGE)
        self._windows: dict[int, tuple[Array, Any]] = {}

    @classmethod
    def allocate(cls, name: str, size: int, poisoned: bool = True, history: History | None = None) -> "Memory":
        spare = np.zeros(size + 255, np.uint8)
        start = -spare.ctypes.data % 256
        return cls(name, spare[start : start + size], poisoned, history)

    @classmethod
    def at(cls, name: str, address: int, size: int, poisoned: bool) -> "Memory":
        data = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)
        return cls(name, data, poisoned)

    def read(self, offsets: Array, size: int) -> tuple[Array, Array | None]:
        """A row of `size` bytes for each offset, and their tags if any is poisoned."""
        data, poison = self._windows.get(size) or self._window(size)
        tags = None if poison is None else poison[offsets].view(np.uint8)
        found = tags.reshape(-1, size) if tags is not None and np.count_nonzero(tags) else None
        return data[offsets].view(np.uint8).reshape(-1, size), found

    def write(self, offsets: Array, rows: Array, tags: Array | None, origins: Origins) -> None:
        size = rows.shape[1]
        self.admit(tags, rows.size, origins)
        data, poison = self._windows.get(size) or self._window(size)
        data[offsets] = np.ascontiguousarray(rows).view(data.dtype)[:, 0]
        if poison is not None:
            poison[offsets] = bytes(size) if tags is None else np.ascontiguousarray(tags).view(data.dtype)[:, 0]

    def admit(self, tags: Array | None, size: int, origins: Origins) -> None:
        """Must come before any write of `size` bytes with these tags."""
        if self.read_only:
            raise SimulationError("out-of-bounds", f"a write to {self.name}, which is read-only")
        if tags is not None and self.poison is None and tags.any():
            raise SimulationError(
                "poison", f"an undefined value reaches {self.name}. It comes from {origins[int(tags.max())]}"
            )
        self.bytes_written += size

    def _window(self, size: int) -> tuple[Array, Any]:
        """Views whose element i is the `size` bytes from offset i on, so that one index gathers them."""

        def view(buffer: Array) -> Array:
            return np.ndarray((self.size - size + 1,), f"V{size}", buffer, strides=(1,))

        self._windows[size] = (view(self.data), None if self.poison is None else view(self.poison))
        return self._windows[size]


class GlobalMemory:
    """The host memory that kernels may touch. No other address is ever dereferenced."""

    def __init__(self, buffers: list[Memory]) -> None:
        self.buffers: list[Memory] = []
        self._starts: list[int] = []
        for buffer in buffers:
            self.add(buffer)

    def add(self, buffer: Memory) -> None:
        """Buffers that overlap, such as two views of one tensor, become one."""
        end = buffer.address + buffer.size
        for other in [one for one in self.buffers if one.address < end and buffer.address < one.address + one.size]:
            self.remove(other)
            buffer = _union(other, buffer)
        index = bisect.bisect(self._starts, buffer.address)
        self.buffers.insert(index, buffer)
        self._starts.insert(index, buffer.address)

    def remove(self, buffer: Memory) -> None:
        self.buffers = [one for one in self.buffers if one is not buffer]
        self._starts = [one.address for one in self.buffers]

    def holding(self, address: int, size: int = 1) -> Memory | None:
        index = bisect.bisect(self._starts, address) - 1
        if index >= 0 and address + size <= self._starts[index] + self.buffers[index].size:
            return self.buffers[index]
        return None

    def find(self, address: int, size: int, what: str) -> Memory:
        buffer = self.holding(address, size)
        if buffer is not None:
            return buffer
        where = "in no buffer that the simulator was given (pass a tensor or array, or use Library.buffers)"
        nearest = min(self.buffers, key=lambda one: _distance(one, address), default=None)
        if nearest and _distance(nearest, address) < max(nearest.size, 1 << 16):
            offset = address - nearest.address
            where = f"in no buffer, but at offset {offset} of {nearest.name}, which has {nearest.size} bytes"
        raise SimulationError("out-of-bounds", f"{what} of {size} bytes at {address:#x} is {where}")


def _distance(buffer: Memory, address: int) -> int:
    return max(buffer.address - address, address - buffer.address - buffer.size + 1)


def _union(a: Memory, b: Memory) -> Memory:
    start, end = min(a.address, b.address), max(a.address + a.size, b.address + b.size)
    for one in (a, b):
        if (one.address, one.size) == (start, end - start):
            return one
    if a.poison is not None or b.poison is not None:
        raise ValueError(f"{a.name} and {b.name} overlap in part, and one of them starts out as poison")
    return Memory.at(f"{a.name} and {b.name}", start, end - start, poisoned=False)

"""Global memory. A byte that may be undefined has a poison tag: 0 if it is not, else an index into Origins."""

import bisect
import ctypes
from typing import Any

import numpy as np

from opengemm.sim.errors import SimulationError

Array = np.ndarray[Any, Any]

_NEVER_WRITTEN = 1
_GARBAGE = 0xFF  # what undefined bytes hold: a NaN in every float format that has one


class Origins:
    """Where each kind of poison came from. Launches add to it."""

    def __init__(self) -> None:
        self.texts = ["", "memory that nothing wrote"]


class Memory:
    def __init__(self, name: str, data: Array, poisoned: bool) -> None:
        """Only a memory that starts out poisoned may hold poison. Any other counts as output."""
        self.name = name
        self.data = data
        self.size = data.size
        self.address = data.ctypes.data
        self.read_only = False
        self.poison = np.full(data.size, _NEVER_WRITTEN, np.uint8) if poisoned else None
        if poisoned:
            data.fill(_GARBAGE)

    @classmethod
    def allocate(cls, name: str, size: int, poisoned: bool = True) -> "Memory":
        spare = np.zeros(size + 255, np.uint8)
        start = -spare.ctypes.data % 256
        return cls(name, spare[start : start + size], poisoned)

    @classmethod
    def at(cls, name: str, address: int, size: int, poisoned: bool) -> "Memory":
        data = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)
        return cls(name, data, poisoned)

    @property
    def tags_address(self) -> int | None:
        return None if self.poison is None else self.poison.ctypes.data

    def write(self, address: int, data: Array, tags: Array | None, origins: Origins) -> None:
        if self.read_only:
            raise SimulationError("out-of-bounds", f"a write to {self.name}, which is read-only")
        if tags is not None and self.poison is None and tags.any():
            origin = origins.texts[int(tags.max())]
            raise SimulationError("poison", f"an undefined value reaches {self.name}. It comes from {origin}")
        span = slice(address - self.address, address - self.address + data.size)
        self.data[span] = data
        if self.poison is not None:
            self.poison[span] = 0 if tags is None else tags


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

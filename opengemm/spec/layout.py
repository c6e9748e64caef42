"""What validation may know of a tensor: everything but its address and its values."""

import math
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

ALIGNMENT = 32  # the most that any kernel asks of an address


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0  # the address, modulo ALIGNMENT

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr() % ALIGNMENT)

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: torch.dtype) -> "Layout":
        strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(shape, strides, dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        if self.numel == 0:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    def overlaps_itself(self) -> bool:
        """True unless each axis steps over all the finer ones, as in any slice or permutation of a dense tensor."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1:
                if stride <= reach:
                    return self.numel > 0
                reach += (size - 1) * stride
        return False


def share_memory(first: Layout, first_address: int, second: Layout, second_address: int) -> bool:
    """Exact, so that two column ranges of one buffer count as disjoint although their spans interleave."""

    def never_read(layout: Layout, address: int) -> np.ndarray:
        size = layout.dtype.itemsize
        interface = {
            "version": 3,
            "shape": layout.shape,
            "strides": tuple(stride * size for stride in layout.strides),
            "typestr": f"|V{size}",
            "data": (address, True),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    # Once its effort is spent, this answers True.
    return np.may_share_memory(never_read(first, first_address), never_read(second, second_address), 100_000)  # type: ignore[arg-type]

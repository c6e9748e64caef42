"""Sees a caller's tensor as the kernel does: with its starred dimensions folded into one."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from opengemm.dispatch.arguments import advise_copy
from opengemm.spec.layout import Layout


class Folded(NamedTuple):
    layout: Layout
    starred: tuple[int, ...]  # the sizes that were folded


def spelled(dims: Sequence[str]) -> str:
    return f"[{', '.join('...' if dim[0] == '*' else dim for dim in dims)}]"


def fold(name: str, layout: Layout, dims: Sequence[str], any_strides: bool, is_written: bool = False) -> Folded:
    shape, strides = list(layout.shape), list(layout.strides)
    if not dims:
        if layout.numel != 1:
            raise ValueError(f"{name} must hold one value, got {shape}")
        return Folded(layout._replace(shape=(), strides=()), ())
    star = next((axis for axis, dim in enumerate(dims) if dim[0] == "*"), None)
    if len(shape) < len(dims) - 1 or (star is None and len(shape) != len(dims)):
        raise ValueError(f"{name} must be {spelled(dims)}, got {shape}")

    starred: tuple[int, ...] = ()
    evenly_spaced = True
    if star is not None:
        span = slice(star, star + len(shape) - len(dims) + 1)
        starred = tuple(shape[span])
        axes = [(size, stride) for size, stride in zip(starred, strides[span], strict=True) if size > 1]
        evenly_spaced = all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))
        shape[span], strides[span] = [math.prod(starred)], [axes[-1][1] if axes else 0]
    if layout.numel and not (evenly_spaced and (any_strides or shape[-1] == 1 or strides[-1] == 1)):
        raise ValueError(
            f"{name} has strides {list(layout.strides)}, but its rows must be contiguous and evenly spaced; "
            + advise_copy(name, "contiguous()", is_written)
        )
    # The stride of a dimension of one means nothing, and must not tell two calls apart.
    plain = Layout.contiguous(tuple(shape), layout.dtype).strides
    strides = [stride if size > 1 else usual for size, stride, usual in zip(shape, strides, plain, strict=True)]
    return Folded(layout._replace(shape=tuple(shape), strides=tuple(strides)), starred)


def expanded(name: str, layout: Layout, shape: tuple[int, ...]) -> Layout:
    missing = len(shape) - len(layout.shape)
    sizes, strides = (1,) * missing + layout.shape, (0,) * missing + layout.strides
    if missing < 0 or any(size not in (1, wanted) for size, wanted in zip(sizes, shape, strict=True)):
        raise ValueError(f"{name} is {list(layout.shape)}, and must broadcast to {list(shape)}")
    steps = tuple(stride if size > 1 else 0 for size, stride in zip(sizes, strides, strict=True))
    return layout._replace(shape=shape, strides=steps)


def is_contiguous(layout: Layout) -> bool:
    return layout.strides == Layout.contiguous(layout.shape, layout.dtype).strides

"""Validates what only grouped products take: offsets, a list to gather by, and the pre-activation."""

from collections.abc import Mapping

import torch

from opengemm.formats.table import Format
from opengemm.ops.gemm.problem import LARGEST_BATCH, LARGEST_SIZE
from opengemm.spec.layout import Layout


def check_along_m(a: tuple[int, ...], b: tuple[int, ...], offsets: Layout) -> None:
    if len(a) != 2 or len(b) != 3:
        raise ValueError(f"a must be [rows, K] and b [groups, N, K]; got {list(a)} and {list(b)}")
    _check_offsets(offsets, b[0])


def count_along_k(a: tuple[int, ...], b: tuple[int, ...], offsets: Layout) -> int:
    if len(a) != 2 or len(b) != 2:
        raise ValueError(f"with offsets, a must be [M, K] and b [N, K]; got {list(a)} and {list(b)}")
    groups = max(offsets.numel - 1, 0)
    if groups > LARGEST_BATCH:
        raise ValueError(f"offsets has shape {list(offsets.shape)}; there may be at most {LARGEST_BATCH} groups")
    _check_offsets(offsets, groups)
    return groups


def _check_offsets(offsets: Layout, groups: int) -> None:
    if offsets.dtype != torch.int32:
        raise TypeError(f"offsets is {offsets.dtype}, and must be int32; use offsets.int(), as cumsum gives int64")
    if offsets.shape != (groups + 1,):
        raise ValueError(
            f"offsets has shape {list(offsets.shape)}, but {groups} groups need [{groups + 1}]: "
            "where the first starts, usually 0, and then where each ends"
        )
    if groups and offsets.strides != (1,):
        raise ValueError("offsets must be contiguous; pass offsets.contiguous()")


def gathered(tensors: Mapping[str, Layout], entry: Format, along_k: bool) -> Layout:
    """`a`, in the shape that the product sees."""
    a, gather = tensors["a"], tensors.get("gather")
    if gather is None:
        return a
    if "offsets" not in tensors:
        raise ValueError("gather is for groups; for just one, pass offsets of 0 and len(gather)")
    if entry.a.bits != 16:
        raise TypeError(f"gather takes an a of bf16 or f16, got {entry.a.name}; gather it first, with og.permute")
    if gather.dtype != torch.int32:
        raise TypeError(f"gather is {gather.dtype}, and must be int32")
    if len(gather.shape) != 1 or (gather.numel > 1 and gather.strides != (1,)):
        raise ValueError(f"gather has shape {list(gather.shape)}, and must be a contiguous vector")
    if gather.numel and not 0 < a.shape[along_k] <= LARGEST_SIZE:
        raise ValueError(f"a is {list(a.shape)}, and gather needs from 1 to {LARGEST_SIZE} lines of it to choose from")
    if max(a.strides) >= 2**31:
        raise ValueError(f"a has strides {list(a.strides)}, and gather takes them below 2^31; pass a.contiguous()")
    return a._replace(shape=(a.shape[0], gather.numel) if along_k else (gather.numel, a.shape[1]))


def check_pre_activation(given: Layout | None, activation: str, shape: tuple[int, int], dtype: torch.dtype) -> None:
    if activation == "none":
        raise ValueError("there is no pre-activation without an activation")
    if given is not None:
        has_dense_rows = all(
            size <= 1 or stride == dense
            for size, stride, dense in zip(shape, given.strides, (shape[1], 1), strict=False)
        )
        if (given.shape, given.dtype) != (shape, dtype) or not has_dense_rows or given.misalignment % 16:
            raise ValueError(
                f"pre_activation is {given.dtype} {list(given.shape)}, "
                f"and must be {dtype} {list(shape)}, contiguous and 16-byte aligned"
            )

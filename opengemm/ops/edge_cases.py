"""Calls and inputs for checking a general entry. They reach code that those of the tuner and the benchmarks do not."""

import dataclasses
from typing import Any

import torch

from opengemm.ops.declared import Draw, Operator
from opengemm.ops.gemm.tensors import slots
from opengemm.ops.gemm.tiling import BAND_ROWS
from opengemm.spec.layout import Layout
from opengemm.spec.op import Op
from opengemm.spec.problem import Call

_MORE_ROWS, _FEWEST_ROWS, _MOST_GROUPS = 13, 3, 7
_TALL_ROWS, _MOST_TALL_FLOPS, _MOST_TALL_BYTES = BAND_ROWS + 256 + _MORE_ROWS, 2**33, 2**26
_MANY_KEYS = 2500
_GAP = 128  # elements; a multiple of every alignment that a kernel is specialised for


class EdgeDraw(Draw):
    def unlike_rows(self, rows: int, cols: int) -> torch.Tensor:
        """One row is so small that an epsilon counts, and one is zeros."""
        values = super().unlike_rows(rows, cols)
        values[1:2] *= 2**-9
        values[3:4] = 0
        return values

    def indices(self, bound: int, *shape: int, past_end: bool = False) -> torch.Tensor:
        """With the least, the greatest, and one that names nothing."""
        values = super().indices(bound, *shape, past_end=past_end)
        return _starting_with(values, bound - 1, -1, min(0, bound - 1))


def edge_calls(op: Op[Any], call: Call[Any]) -> list[Call[Any]]:
    """Other calls of the same problem. They are quick to simulate, and have gaps between their rows."""
    other = _at_another_size(op, call)
    if isinstance(op, Operator):
        calls = [_resized(op, other, sizes) for sizes in _other_sizes(op, other)]
    elif "offsets" in op.layouts(call):
        calls = [dataclasses.replace(other, sizes={**other.sizes, "batch": min(other.sizes["batch"], _MOST_GROUPS)})]
    else:
        calls = [other, *_tall_calls(op, call)]
    return [_with_gaps(op, each) for each in calls]


def edge_inputs(op: Op[Any], call: Call[Any], generator: torch.Generator) -> dict[str, torch.Tensor]:
    draw = EdgeDraw(generator)
    inputs = op.drawn_inputs(call, draw) if isinstance(op, Operator) else op.random_inputs(call, generator)
    if "offsets" in inputs and len(offsets := inputs["offsets"]) > _MOST_GROUPS:
        offsets[1], offsets[3], offsets[-2] = 0, offsets[2], offsets[-1]  # the first, the third and the last are idle
    if "cu_seqlens_q" in inputs:
        inputs["cu_seqlens_q"][1] = 0
        inputs["cu_seqlens_k"][2] = inputs["cu_seqlens_k"][1]
    if "seq_lens" in inputs:
        _vary_pages(call, inputs["block_tables"], inputs["seq_lens"], draw)
    if op.name in ("softmax", "log_softmax"):
        inputs["x"][0, : inputs["x"].shape[1] // 2] = -torch.inf
    return inputs


def _vary_pages(call: Call[Any], tables: torch.Tensor, lengths: torch.Tensor, draw: Draw) -> None:
    """The fourth sequence is longer than its table, and the fifth has a block past the cache's end."""
    longest = call.sizes["pages"] * call.problem.block_size
    lengths[:] = _starting_with(draw.integers(0, longest + 1, len(lengths)), longest, 0, 1, longest + 1, longest)
    tables[::2, 1::3] = -1
    tables[1:5:3, 2:3] = call.sizes["blocks"]


def _starting_with(values: torch.Tensor, *first: int) -> torch.Tensor:
    head = values.view(-1)[: len(first)]
    head.copy_(torch.tensor(first[: len(head)]))
    return values


def _at_another_size(op: Op[Any], call: Call[Any]) -> Call[Any]:
    """It has several rows, and is unlikely to fill its last tile."""
    own = op.shape_of(call)[0]
    rows = max(op.quick_rows(op.typical_call(call.problem, own + _MORE_ROWS)), _FEWEST_ROWS)
    other = op.typical_call(call.problem, rows)
    return other if op.shape_of(other)[0] != own else op.typical_call(call.problem, own + _MORE_ROWS)


def _tall_calls(op: Op[Any], call: Call[Any]) -> list[Call[Any]]:
    """A product whose tiles end partway through a second band, if that is quick."""
    tall = op.typical_call(call.problem, _TALL_ROWS)
    return [tall] if op.flops(tall) <= _MOST_TALL_FLOPS and op.bytes_moved(tall) <= _MOST_TALL_BYTES else []


def _other_sizes(op: Operator, call: Call[Any]) -> list[dict[str, int]]:
    """A typical call has a batch of one, as many keys as queries, and long sequences."""
    sizes, main = call.sizes, op.size_names[0]
    first = {main: sizes[main]} if main in sizes else dict(sizes)
    if main != "batch" and "batch" in sizes and "bounds" not in sizes:
        first["batch"] = 2
    found = [first]
    if "keys" in sizes:
        found = [{**first, "keys": sizes["queries"] + 61}, {**first, "keys": sizes["queries"] // 3}]
    if "pages" in sizes:
        # The long sequence is split so often that several warps merge its parts.
        found += [{"seqs": 1, "pages": -(-_MANY_KEYS // call.problem.block_size)}, {"seqs": 11, "pages": 5}]
    return found + [{**first, "keys": 0}] * ("keys" in op.may_be_zero)


def _resized(op: Operator, call: Call[Any], sizes: dict[str, int]) -> Call[Any]:
    """The run-time sizes that are not given follow from those that are."""
    values = op.values_of(Call(call.problem, sizes, {}))
    return dataclasses.replace(op.make_call(call.problem.arch, values, call.problem.vector, {}), problem=call.problem)


def _with_gaps(op: Op[Any], call: Call[Any]) -> Call[Any]:
    """Each tensor's differ, so that a size or another tensor's stride, used for a stride, shows."""
    others = dict(call.others)
    for number, (name, layout) in enumerate(op.layouts(call).items(), 1):
        strides = zip(_stride_names(op, call, name), _widened(layout, number * _GAP), strict=False)
        others.update({key: stride for key, stride in strides if key in others})
    return dataclasses.replace(call, others=others)


def _stride_names(op: Op[Any], call: Call[Any], name: str) -> list[str]:
    if isinstance(op, Operator):
        return op.stride_names(op.tensors[op.tensor_names.index(name)], op.values_of(call))
    return [f"{name}_{axis}_stride" for axis in slots(call.problem, call.sizes)[name].sizes]


def _widened(layout: Layout, gap: int) -> list[int]:
    strides, growth = list(layout.strides), 0
    for axis in sorted(reversed(range(len(strides))), key=strides.__getitem__):
        if strides[axis] > 1:
            strides[axis] += growth + gap
            growth += max(layout.shape[axis] - 1, 0) * (growth + gap)
    return strides

"""Calls and inputs for checking a general entry. They reach code that those of the tuner and the benchmarks do not."""

import dataclasses
import functools
from typing import Any

import torch

from opengemm.ops.declared import Draw, Operator
from opengemm.ops.fused.program import Program
from opengemm.ops.gemm.tensors import slots
from opengemm.ops.gemm.tiling import BAND_ROWS
from opengemm.spec.layout import Layout
from opengemm.spec.op import Op
from opengemm.spec.problem import Call
from opengemm.verify.trial import Inputs

_MORE_ROWS, _FEWEST_ROWS = 13, 3
_FEW_GROUPS = 7
_MANY_GROUPS = (515, 163, 37)  # more than a CTA's own table holds, than a warp scans at once, and than a few lanes do
_TALL_ROWS = BAND_ROWS + 256 + _MORE_ROWS  # its tiles end partway through a second band
_MOST_FLOPS, _MOST_BYTES = 2**33, 2**26  # of a call that is quick to simulate
_LONG_SEQUENCE_BYTES = 2**25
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

    def paired_bounds(self, of_queries: torch.Tensor, of_keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The first sequence has no queries, and the second no keys."""
        if len(of_queries) > 2 and of_queries[-1] >= _FEWEST_ROWS:
            of_queries[1], of_keys[2] = 0, of_keys[1]
        return of_queries, of_keys


def edge_calls(op: Op[Any], call: Call[Any]) -> list[Call[Any]]:
    """Other calls of the same problem. They are quick to simulate, and have gaps between their rows."""
    if isinstance(op, Program):
        return [each for each in op.other_calls(call) if each != call]
    other = _at_another_size(op, call)
    if isinstance(op, Operator):
        calls = [_resized(op, other, sizes) for sizes in _other_sizes(op, other)]
    elif "offsets" in op.layouts(call):
        calls = [_with_groups(other, min(other.sizes["batch"], _FEW_GROUPS))]
        calls += [each for count in _MANY_GROUPS for each in _if_quick(op, _with_groups(other, count))][:1]
        calls += _if_quick(op, _with_groups(op.typical_call(call.problem, _TALL_ROWS), 1))
    else:
        calls = [other, *_if_quick(op, op.typical_call(call.problem, _TALL_ROWS))]
    calls = [_with_gaps(op, each) for each in (*calls, *_smallest_calls(op, calls[0]))]
    return [each for each in calls if each != call]


def edge_inputs(op: Op[Any], call: Call[Any], generator: torch.Generator) -> dict[str, torch.Tensor]:
    if isinstance(op, Program):
        return op.random_inputs(call, generator)
    draw = EdgeDraw(generator)
    inputs = op.drawn_inputs(call, draw) if isinstance(op, Operator) else op.random_inputs(call, generator)
    if op.shape_of(call)[0] < _FEWEST_ROWS and "seq_lens" not in inputs:
        return inputs
    if "offsets" in inputs and len(offsets := inputs["offsets"]) > _FEW_GROUPS:
        offsets[1], offsets[3], offsets[-2] = 0, offsets[2], offsets[-1]  # the first, the third and the last are idle
    if "seq_lens" in inputs and "block_tables" not in inputs:
        room = call.sizes["length"]
        _starting_with(inputs["seq_lens"], room, 0, min(1, room), room // 2)
    if "block_tables" in inputs:
        _vary_pages(call, inputs["block_tables"], inputs["seq_lens"], draw)
        for name in inputs.keys() & {"k_cache", "v_cache", "kv_cache"}:
            inputs[name][:1] = torch.nan
    if op.name in ("softmax", "log_softmax"):
        inputs["x"][0, : inputs["x"].shape[1] // 2] = -torch.inf
    return inputs


def stray_offsets(op: Op[Any], call: Call[Any]) -> list[Inputs]:
    """For the entry that zeroes gaps: groups that leave rows out at both ends, and a last offset past the rows."""
    if isinstance(op, Operator) or not op.leaves_gaps(call):
        return []
    traps = call.problem.out_element.is_integer
    return [functools.partial(_strayed, op, is_valid) for is_valid in ((True,) if traps else (True, False))]


def _strayed(op: Op[Any], is_valid: bool, call: Call[Any], generator: torch.Generator) -> dict[str, torch.Tensor]:
    inputs, rows = op.random_inputs(call, generator), call.sizes["m"]
    inputs["offsets"].clamp_(rows // 4, rows - rows // 4)
    if not is_valid:
        inputs["offsets"][-1] = rows + 1
    return inputs


def _vary_pages(call: Call[Any], tables: torch.Tensor, lengths: torch.Tensor, draw: Draw) -> None:
    """The fourth sequence is longer than its table, the next two have a block past the end, and 0 is unused."""
    longest = call.sizes["pages"] * call.problem.block_size
    lengths[:] = _starting_with(
        draw.integers(0, longest + 1, len(lengths)), longest, 0, 1, longest + 1, longest, longest
    )
    tables[::2, 1::3] = -1
    tables[tables == 0] = -1
    tables[1:5:3, 2:3] = tables[5:6, 3:4] = call.sizes["blocks"]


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


def _smallest_calls(op: Op[Any], like: Call[Any]) -> list[Call[Any]]:
    """One row; and 0 for each size that leaves the outputs empty."""
    one = op.typical_call(like.problem, 1)
    if not isinstance(op, Operator) and "offsets" in op.layouts(like):
        one = _with_groups(one, like.sizes["batch"])
    zeroed = (dataclasses.replace(one, sizes={**one.sizes, name: 0}) for name in one.sizes)
    empty = [call for call in zeroed if op.has_empty_outputs(call) and not op.has_work(call)]
    return [each for call in (one, *empty) for each in _if_quick(op, call)]


def _with_groups(call: Call[Any], groups: int) -> Call[Any]:
    return dataclasses.replace(call, sizes={**call.sizes, "batch": groups})


def _if_quick(op: Op[Any], call: Call[Any]) -> list[Call[Any]]:
    return [call] if op.flops(call) <= _MOST_FLOPS and op.bytes_moved(call) <= _MOST_BYTES else []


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
        # Several warps merge the long sequence's parts, and each part goes round its ring of stages.
        pages = 64 * _LONG_SEQUENCE_BYTES // op.bytes_moved(_resized(op, call, {"seqs": 1, "pages": 64}))
        found += [{"seqs": 11, "pages": 5}, {"seqs": 1, "pages": max(pages, 1)}, {"seqs": 3, "pages": 0}]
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

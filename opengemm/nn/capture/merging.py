"""Replaces neighbours in a recording by one kernel that does the work of them all."""

import collections
from typing import Any

import torch
from torch import Tensor

from opengemm.nn.capture.recording import Operation, Value
from opengemm.ops.norm import rms_norm_residual
from opengemm.spec.layout import Layout

aten, ours = torch.ops.aten, torch.ops.opengemm
_GATES = {ours.swiglu.default: "swiglu", ours.swiglu_packed.default: "swiglu", ours.geglu.default: "geglu"}


def merged(operations: list[Operation]) -> list[Operation]:
    readers = collections.Counter(value for operation in operations for value in operation.reads())
    kept: list[Operation] = []
    for operation in operations:
        kept.append(operation)
        if found := _norm_of_sum(kept) or _gated_product(kept, readers):
            count, replacement = found
            kept[-count:] = [replacement]
    return kept


def _norm_of_sum(operations: list[Operation]) -> tuple[int, Operation] | None:
    if [each.function for each in operations[-2:]] != [aten.add.Tensor, ours.rms_norm.default]:
        return None
    addition, norm = operations[-2:]
    total, weight, eps = (_arguments(norm).get(name) for name in ("x", "weight", "eps"))
    if total not in addition.results or addition.kwargs:
        return None
    dense = Layout.contiguous(total.layout.shape, total.layout.dtype)  # type: ignore[union-attr]
    if not all(isinstance(each, Value) and each.layout == dense for each in addition.args):
        return None
    return 2, Operation(rms_norm_residual, (*addition.args, weight, eps), {}, [*norm.results, total])


def _gated_product(operations: list[Operation], readers: collections.Counter[Any]) -> tuple[int, Operation] | None:
    """A product, views of it that keep its columns or halve them, and a gate of the halves."""
    gate = operations[-1]
    if gate.function not in _GATES:
        return None
    inputs, place = gate.reads(), len(operations) - 2
    views = [aten.split_with_sizes.default] * (len(inputs) == 2) + [aten.view.default]
    for view in views:
        if place >= 0 and operations[place].function is view and operations[place].results == inputs:
            if any(readers[each] > 1 for each in inputs):
                return None
            inputs, place = operations[place].reads(), place - 1
    product, (result,) = operations[place], gate.results
    if place < 0 or product.function is not ours.gemm.default or product.results != inputs or readers[inputs[0]] > 1:
        return None
    assert result
    arguments, columns = _arguments(product), inputs[0].layout.shape[-1]
    if arguments.get("activation") or arguments.get("c") is not None or columns != 2 * result.layout.shape[-1]:
        return None
    if columns % 256 or (len(gate.reads()) == 2 and gate.reads()[0].layout.shape != result.layout.shape):
        return None  # with fewer columns, some formats' scales would not divide into halves
    name = _GATES[gate.function] + "_tanh" * bool(_arguments(gate).get("tanh_approx"))
    arguments |= {"activation": name, "gate_layout": "halves"}
    return len(operations) - place, Operation(_gemm_as, (result.layout.shape,), arguments, [result])


def _gemm_as(shape: tuple[int, ...], **arguments: Any) -> Tensor:
    return ours.gemm.default(**arguments).view(shape)


def _arguments(operation: Operation) -> dict[str, Any]:
    """By name, with their defaults."""
    declared = operation.function._schema.arguments  # type: ignore[attr-defined]
    given = {each.name: value for each, value in zip(declared, operation.args, strict=False)} | operation.kwargs
    return {each.name: each.default_value for each in declared if each.has_default_value()} | given

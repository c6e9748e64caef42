"""Runs an emitted file of any operator."""

import inspect
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opengemm.dispatch.arguments import named_tensors
from opengemm.dispatch.emitted import EmittedKernel
from opengemm.dispatch.routing import DIRECT, way_for
from opengemm.formats.weights import QuantizedWeight
from opengemm.ops.gemm.api import unwrap_weight
from opengemm.ops.registry import OF_FILES
from opengemm.pytorch.library import define, no_results
from opengemm.pytorch.refusals import refuse_in_place
from opengemm.spec.op import as_result


def run_kernel(file: str | os.PathLike[str], *arguments: Any, **named: Any) -> Any:
    """Compiles an emitted file as it is now, edits included, runs it, and returns its outputs.

    The arguments are those of the file's operator, and the tensors must have the formats and shapes that it was emitted
    for. Options that are left out, such as alpha or causal, are the file's.
    """
    if torch.compiler.is_dynamo_compiling():  # the file may change between calls, which a graph would not notice
        return torch.compiler.disable(run_kernel)(file, *arguments, **named)
    kernel = EmittedKernel.read(file, OF_FILES)
    op, by_name = kernel.manifest.op, _by_name(kernel, arguments, named)
    given = named_tensors(op, [by_name.pop(name, None) for name in op.tensor_names])
    way = way_for(list(given.values()))
    tensors, options = kernel.with_outputs(given, by_name)
    written = [name for name in op.outputs if name in tensors]
    if way == DIRECT:
        kernel.run(tensors, options)
    else:
        read = [name for name in tensors if name not in written]
        lists = ([tensors[name] for name in names] for names in (read, written))
        _RUN_FILE(*lists, read + written, str(kernel.path), json.dumps(options))
    return as_result([tensors[name] for name in written])


def _by_name(kernel: EmittedKernel, arguments: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors and options that were given."""
    op, call = kernel.manifest.op, kernel.manifest.call
    signature = inspect.signature(op.function)
    try:
        bound = signature.bind_partial(*arguments, **{name: each for name, each in named.items() if each is not None})
    except TypeError as error:
        raise ValueError(f"{kernel.path} is a {op.name}: {error}") from None
    given = {name: value for name, value in bound.arguments.items() if value is not None}
    traced, given = op.for_arguments(given)
    if traced is not op and traced.definition() != op.definition():
        raise ValueError(f"{kernel.path} was emitted for other mods than these, or for other names of their tensors")
    if isinstance(weight := given.get("b"), QuantizedWeight):
        if weight.format != call.problem.dtype:
            raise ValueError(f"{kernel.path} was emitted for {call.problem.dtype}, and the weight is {weight.format}")
        parts = unwrap_weight(given.get("a"), weight, given.get("sfb"), given.get("scale_b"))
        given.update({name: x for name, x in zip(("b", "sfb", "scale_b"), parts, strict=False) if x is not None})
    if unused := [name for name in given if name not in op.tensor_names and name not in op.option_names]:
        raise ValueError(f"{kernel.path} is a finished {op.name}, which takes no {unused[0]}")
    return given


def _run_file(read: Sequence[Tensor], written: Sequence[Tensor], names: Sequence[str], file: str, options: str) -> None:
    EmittedKernel.read(file, OF_FILES).run(dict(zip(names, (*read, *written), strict=True)), json.loads(options))


_RUN_FILE = define(
    "_run_file(Tensor[] read, Tensor(a!)[] written, str[] names, str file, str options) -> ()", _run_file, no_results
)
refuse_in_place(_RUN_FILE, "run_kernel", is_differentiable=False)

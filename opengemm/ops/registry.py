"""Every operator by name, and emitting for any of them."""

import inspect
import os
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from opengemm.dispatch.arguments import layouts_of, named_tensors
from opengemm.dispatch.emit import Destination, emit_pair, target_gpu
from opengemm.formats.weights import QuantizedWeight
from opengemm.ops import (
    activation,
    activation_backward,
    convolution,
    elementwise,
    embedding,
    layout,
    loss,
    moe,
    norm,
    optimizer,
    quantization,
    quantization_both_ways,
    rope,
    sampling,
    scan,
    triangular,
)
from opengemm.ops.attention import decode, flash
from opengemm.ops.declared import Operator
from opengemm.ops.delta_rule import models, stages
from opengemm.ops.experts import few_tokens
from opengemm.ops.fused.program import Program
from opengemm.ops.gemm import api
from opengemm.ops.gemm.api import c_if_read
from opengemm.ops.gemm.epilogue_arguments import check_gate_layout
from opengemm.spec.op import FOR_OWN_OPERATORS, Op

_FAMILIES = [
    api,
    activation,
    activation_backward,
    decode,
    flash,
    convolution,
    models,
    stages,
    elementwise,
    embedding,
    layout,
    sampling,
    loss,
]
_FAMILIES += [moe, few_tokens, norm, optimizer, quantization, quantization_both_ways, rope, scan, triangular]

OPS: dict[str, Op[Any]] = {op.name: op for family in _FAMILIES for op in vars(family).values() if isinstance(op, Op)}

# Those that an emitted file may name. A traced function is defined by the file itself.
OF_FILES: Mapping[str, Op[Any]] = ChainMap(OPS, {Program.name: Program.blank()})

_MADE_OF = {
    "linear": "gemm",
    "fused_linear_cross_entropy": "gemm and cross_entropy",
    "moe": "compute_permutation, grouped_gemm and combine, or for a few tokens moe_up and moe_down",
    "global_grad_norm": "l2_norm",
}


def add_operator(op: Operator) -> None:
    """One that is declared outside the package."""
    if not (op.name.isascii() and op.name.isidentifier()) or op.name.startswith("_"):
        raise ValueError(f"an operator takes its function's name, which must suit C too; got {op.function.__name__!r}")
    if op.name in OF_FILES or op.name in _MADE_OF:
        raise ValueError(f"there is an operator named {op.name} already; give the function another name")
    parameters = inspect.signature(op.function).parameters
    if missing := [name for name in (*op.tensor_names, *op.option_names) if name not in parameters]:
        raise ValueError(f"{op.name} declares {missing[0]}, and its function has no parameter of that name")
    if op.templates is not None and not os.path.isdir(op.templates):
        raise FileNotFoundError(f"the templates of {op.name} are said to be in {op.templates}, which is not a folder")
    OPS[op.name] = op


def find_op(name: object) -> Op[Any]:
    """An operator that works in place may be named with or without its last underscore."""
    spelling = str(name).rstrip("_")
    if spelling in _MADE_OF:
        raise ValueError(f"{spelling} has no kernel of its own: it runs {_MADE_OF[spelling]}")
    if spelling not in OPS:
        raise ValueError(f"the operator must be one of {', '.join(OPS)}; got {name!r}. {FOR_OWN_OPERATORS}")
    return OPS[spelling]


def emit(
    op_name: str,
    *arguments: Any,
    file: Destination = None,
    arch: str | None = None,
    config: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    name: str | None = None,
    **options: Any,
) -> tuple[str, str]:
    """Generates any operator as a standalone .cu/.cuh pair and returns both texts.

    `arguments` and `options` are the operator's own; meta tensors will do. The rest is as in `emit_kernel`.
    """
    op = find_op(op_name)
    if any(isinstance(argument, QuantizedWeight) for argument in arguments):
        raise TypeError("og.emit takes only tensors; og.emit_kernel takes a prepared weight")
    if isinstance(op, Operator):
        try:
            options = dict(inspect.signature(op.function).bind(*arguments, **options).arguments)
        except TypeError as error:
            raise TypeError(f"{op.name}: {error}") from None
        (op, options), arguments = op.for_arguments(options), ()
    if len(arguments) > len(op.tensor_names):
        raise TypeError(f"{op.name} takes the tensors {', '.join(op.tensor_names)}; got {len(arguments)} of them")
    by_keyword = [options.pop(tensor_name, None) for tensor_name in op.tensor_names[len(arguments) :]]
    if "activation" in op.option_names and not isinstance(op, Operator):
        check_gate_layout(options.get("activation"), options.get("gate_layout"))
    if unknown := [option for option in options if option not in op.option_names]:
        raise TypeError(f"{op.name} has no option {unknown[0]!r}; it has {', '.join(op.option_names)}")
    named = named_tensors(op, [*arguments, *by_keyword])
    if "c" in op.tensor_names and not isinstance(op, Operator):
        c_if_read(named.get("c"), options.get("beta"))  # for its complaint
    gpu = target_gpu(arch, named)
    return emit_pair(op, op.bind(gpu.arch, layouts_of(op, named), **options), gpu, file, config, overwrite, name)

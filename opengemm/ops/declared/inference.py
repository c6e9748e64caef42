"""The types of a call's tensors, and the shapes of its outputs. No size is compared here, so any may be symbolic."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from opengemm.ops.declared.parameters import SIZE, Input, Output, Values, require
from opengemm.ops.declared.signature import Signature
from opengemm.ops.declared.types import NAMES, TYPES, listed, parse_type
from opengemm.spec.layout import Layout


def find_types(op: Signature, given: Mapping[str, Layout], options: Mapping[str, Any], values: Values) -> None:
    """Validates the types, and fills in `values.dtype` and `values.types`."""
    for tensor in op.tensors:
        if tensor.name not in given and not (tensor.optional or isinstance(tensor, Output)):
            raise TypeError(f"{tensor.name} must be a torch.Tensor, got None")
    leader = next(tensor for tensor in op.tensors if tensor.types is None and tensor.name in given)
    values.dtype = _type_of(leader, given, op.dtypes)
    for tensor in op.tensors:
        allowed = op.types_for(tensor, values)
        if isinstance(tensor, Output):
            if not _has_output(op, tensor, given, values):
                continue
            if (chosen := options.get(tensor.type_from)) is not None:
                allowed = (parse_type(tensor.type_from, chosen, allowed),)
            values.types[tensor.name] = values.dtype if values.dtype in allowed else allowed[0]
        if tensor.name in given:
            like = f", like {leader.name}" if tensor.types is None else ""
            values.types[tensor.name] = _type_of(tensor, given, allowed, like)


def find_optional_sizes(op: Signature, given: Mapping[str, Layout], values: Values) -> None:
    for name, tensor in op.optional_sizes.items():
        dims, shape = str(tensor.dims).split(), given[tensor.name].shape
        size = shape[dims.index(f"?{name}")] if len(shape) == len(dims) else None
        require(size is None or size, f"{op.name} needs {name} to be 1 or more, but {tensor.name} has none")
        setattr(values, name, size or 0)


def infer_outputs(
    op: Signature, given: Mapping[str, Layout], options: Mapping[str, Any]
) -> dict[str, tuple[Any, torch.dtype]]:
    """The shape and type of each output that a valid call allocates."""
    values = Values(**{name: kind.parse(name, options[name]) for name, kind in op.choices.items()}, types={})
    find_types(op, given, options, values)
    find_optional_sizes(op, given, values)
    sizes = {name: options[name] for name, kind in op.options.items() if kind is SIZE and options[name] is not None}
    spans: dict[str, tuple[Any, ...]] = {}  # the caller's dimensions that each declared one stands for
    for tensor in op.tensors:
        if tensor.name in given and not tensor.broadcasts:
            for dim, span in _spans(tensor, given[tensor.name].shape, values).items():
                spans.setdefault(dim, span)
                sizes.setdefault(dim.lstrip("*"), math.prod(span))
    vars(values).update({name: sizes.get(name, 0) for name in (*op.sizes, *op.usually)})
    op.derive(values)

    def shape_of(tensor: Input) -> tuple[Any, ...]:
        shape: list[Any] = []
        for dim in tensor.dims_for(values):
            size = int(dim) if dim.isdigit() else getattr(values, dim.lstrip("*"))
            shape += spans[dim] if dim[0] == "*" and dim in spans else (size,)
        is_scalar = op.flattens and len(shape) == 1 and spans.get("cols") == ()
        return () if is_scalar else tuple(shape)

    return {
        tensor.name: (shape_of(tensor), TYPES[values.types[tensor.name]].dtype)
        for tensor in op.present(values)
        if tensor.name not in given
    }


def _spans(tensor: Input, shape: tuple[Any, ...], values: Values) -> dict[str, tuple[Any, ...]]:
    dims, spans, start = tensor.dims_for(values), {}, 0
    for dim in dims:
        count = max(len(shape) - len(dims) + 1, 0) if dim[0] == "*" else 1
        spans[dim], start = shape[start : start + count], start + count
    return spans


def _type_of(tensor: Input, given: Mapping[str, Layout], allowed: tuple[str, ...], reason: str = "") -> str:
    dtype = given[tensor.name].dtype
    if NAMES.get(dtype) not in allowed:
        raise TypeError(f"{tensor.name} must be {listed(allowed)}{reason}; got {dtype}")
    return NAMES[dtype]


def _has_output(op: Signature, tensor: Output, given: Mapping[str, Layout], values: Values) -> bool:
    is_given = tensor.name in given
    if getattr(values, tensor.added_to_when, False):
        require(is_given, f"{tensor.added_to_when}=True adds to {tensor.name}, so pass one")
    if tensor.when in op.tensor_names:
        require(tensor.when in given or not is_given, f"{tensor.name} is given without {tensor.when}")
        return tensor.when in given
    if tensor.when and is_given:
        setattr(values, tensor.when, True)
    return bool(getattr(values, tensor.when, True))

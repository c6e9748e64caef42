"""A call of one of our declared operators within a traced function, which is traced through its torch formula."""

from collections.abc import Sequence
from typing import Any

import torch

from opengemm.fusion.refusals import Unsupported
from opengemm.ops.declared import Operator
from opengemm.ops.declared.types import FLOAT_DTYPES
from opengemm.ops.registry import OPS
from opengemm.pytorch.schemas import Schemas
from opengemm.spec.layout import Layout


def by_formula(name: str, arguments: Sequence[Any], results: Any) -> Any:
    """`results` are what the operator gives for fake tensors: the shapes and types to return."""
    op = OPS.get(name)
    likes = results if isinstance(results, tuple) else (results,)
    if not isinstance(op, Operator) or any(like.dtype not in FLOAT_DTYPES for like in likes):
        raise Unsupported(f"og.{name.strip('_')} stays a kernel of its own; call it outside the function")
    schemas = Schemas(op)
    given = dict(zip([each for each in schemas.names if each not in schemas.written], arguments, strict=False))
    tensors = {each: given[each] for each in op.tensor_names if given.get(each) is not None}
    dense = {each: Layout.contiguous(tuple(x.shape), x.dtype) for each, x in tensors.items()}
    call = op.bind("none", dense, **{each: given[each] for each in op.option_names})
    layouts = op.layouts(call)
    widened = {each: x.float() if x.is_floating_point() else x for each, x in tensors.items()}
    found = op.evaluate(
        op.formula, op.values_of(call), {each: x.reshape(layouts[each].shape) for each, x in widened.items()}
    )
    made = [
        found[each].reshape(like.shape).to(like.dtype)
        if each in found
        else torch.zeros(like.shape, dtype=like.dtype, device=like.device)
        for each, like in zip(schemas.results, likes, strict=True)
    ]
    return tuple(made) if isinstance(results, tuple) else made[0]

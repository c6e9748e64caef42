"""Defines operators in `torch.ops.opengemm`. Unlike `torch.library.custom_op`, calling these does not import dynamo."""

from collections.abc import Callable
from typing import Any

import torch

NAMESPACE = "opengemm"
LIBRARY = torch.library.Library(NAMESPACE, "DEF")

# The compiler must hand over the strides that it traced: kernels refuse some layouts, and are tuned for each.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> Any:
    name = LIBRARY.define(schema, tags=(*_TAGS, *tags))
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.opengemm, name).default


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def no_results(*arguments: Any) -> None:
    """The fake implementation of an operator that only writes its arguments."""

"""The table of rules. A rule is given a `Lowerer`, and then the operator's arguments in the order of its schema."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from opengemm.expr.builder import Builder
from opengemm.expr.graph import Node

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}


class Lowerer(Builder):
    """Also knows the step at hand."""

    shape: tuple[int, ...]  # of its first result, as torch gives it
    dtype: torch.dtype
    rounds = False  # whether it is a cast that the function makes, and not one within a decomposition
    is_backward = False
    f32_format = "f32"


def rule(names: str) -> Callable[[Rule], Rule]:
    """A name stands for all of an operator's overloads, unless it has one after a dot."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def axis_of(x: Node, dim: int) -> int:
    return dim % max(len(x.shape), 1)


def axes_of(x: Node, dims: Any) -> list[int]:
    """None and an empty list mean all."""
    dims = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return sorted(axis_of(x, dim) for dim in dims if x.shape)

"""Lets a short torch formula build the nodes of one element. Unlike tracing tensors, this imports no more of torch."""

import functools
from typing import Any

import torch

from opengemm.expr.builder import Builder
from opengemm.expr.functions import FUNCTIONS
from opengemm.expr.graph import Node


class Term:
    """An f32 value, to which torch's functions and Python's operators can be applied."""

    def __init__(self, build: Builder, node: Node) -> None:
        self._build, self.node = build, node

    def _applied(self, name: str, *operands: Any) -> "Term":
        nodes = (each.node if isinstance(each, Term) else each for each in operands)
        return Term(self._build, self._build.apply(name, *nodes, dtype=torch.float32))

    def __getattr__(self, name: str) -> Any:
        if name not in FUNCTIONS:
            raise AttributeError(name)
        return functools.partial(self._applied, name, self)

    def __add__(self, other: Any) -> "Term":
        return self._applied("add", self, other)

    def __mul__(self, other: Any) -> "Term":
        return self._applied("mul", self, other)

    def __gt__(self, other: Any) -> "Term":
        return self._applied("gt", self, other)

    def __le__(self, other: Any) -> "Term":
        return self._applied("le", self, other)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Term":
        first, options = args[0], kwargs or {}
        name = function.__name__.removesuffix("_backward") + "_tanh" * (options.get("approximate") == "tanh")
        if function.__name__.endswith("_backward"):
            return first * first._applied(f"{name}_slope", args[1])
        return first._applied(name, *args) if "alpha" not in options else first + options["alpha"] * args[1]

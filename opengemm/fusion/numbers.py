"""The Python floats that kernels take at run time: arguments, what is computed of them, and constants that change."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from opengemm.expr.builder import Builder
from opengemm.expr.graph import Graph, Node, in_order

_IN_PYTHON: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "pow": math.pow,
}


class Derived(NamedTuple):
    """Numbers that the host computes from the given ones, in double precision, as the function would."""

    steps: list[Node]
    results: list[Node]

    @classmethod
    def of(cls, results: Iterable[Node]) -> "Derived":
        return cls(in_order(results := list(results)), results)

    def values(self, given: Sequence[float]) -> list[float]:
        known: dict[Node, float] = {}
        for node in self.steps:
            if node.args:
                known[node] = _IN_PYTHON[node.op](*map(known.__getitem__, node.args))
            else:
                known[node] = given[node.attrs[0]] if node.op == "number" else node.attrs[0]
        return [known[node] for node in self.results]


def float_constants(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "constant" and node.dtype.is_floating_point]


def of_numbers_alone(graph: Graph) -> list[Node]:
    """The arithmetic on run-time numbers that meets a tensor next."""
    found = {*graph.numbers, *float_constants(graph)}
    for node in graph.nodes:
        found.update([node] * (node.op in _IN_PYTHON and found.issuperset(node.args)))
    return list(
        dict.fromkeys(x for node in graph.nodes if node not in found for x in node.args if x in found and x.args)
    )


def with_numbers_for(graph: Graph, nodes: Sequence[Node]) -> Graph:
    """They follow the graph's own."""
    first = len(graph.numbers)
    numbers = {
        x: Node("number", (), (first + place,), (), torch.float32, x.name or "number") for place, x in enumerate(nodes)
    }
    if not numbers:
        return graph
    graph = graph.rewritten(lambda x, args: numbers.get(x) or Node(x.op, tuple(args), x.attrs, x.shape, x.dtype))
    return Graph(graph.inputs, (*graph.numbers, *numbers.values()), graph.outputs)


def computes_alike(with_numbers: Graph, numbers: Sequence[float], with_constants: Graph, results: int) -> bool:
    """Whether the first results of both are the same steps, once these values are put in."""
    build, known = Builder(), [*with_numbers.numbers[: len(numbers)], *of_numbers_alone(with_numbers)]
    known = [node for node in known if all(x.op != "number" or x.attrs[0] < len(numbers) for x in in_order([node]))]
    values = dict(zip(known, Derived.of(known).values(numbers), strict=True))

    def steps(graph: Graph) -> list[Node]:
        def change(node: Node, args: list[Node]) -> Node:
            if node in values or (node.op == "constant" and node.dtype.is_floating_point):
                return build.constant(float(f"{values.get(node, node.attrs and node.attrs[0]):.10g}"), node.dtype)
            attrs = () if node.op == "number" else node.attrs[:1] if node.op == "input" else node.attrs
            shape = [isinstance(size, int) and size == 1 for size in node.shape]  # the gradients may fix other sizes
            return build.make(
                node.op, sorted(args, key=id) if node.op in ("add", "mul") else args, attrs, shape, node.dtype
            )

        return [output.args[0] for output in graph.rewritten(change).outputs[:results]]

    return steps(with_numbers) == steps(with_constants)

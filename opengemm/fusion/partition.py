"""Splits a graph into its forward and backward passes, and decides what the first saves for the second."""

from typing import NamedTuple

from opengemm.expr.builder import Builder
from opengemm.expr.graph import Graph, Node, behind_views, in_order
from opengemm.expr.sizes import dense_strides
from opengemm.ops.fused.elements import is_unrolled
from opengemm.ops.fused.epilogues import finished_form, users_in
from opengemm.spec.layout import ALIGNMENT


class Passes(NamedTuple):
    forward: Graph  # its outputs end with what is only saved
    backward: Graph  # its inputs are the saved tensors, and then the results' gradients
    saved: list[int]  # among the forward pass's inputs and outputs
    gradients: list[int]  # among the backward pass's: one that is handed on unchanged is not copied


def partition(graph: Graph, grads: int, gradients: int) -> Passes:
    """Pointwise steps are done again. Products, their operands and reductions are saved, as are inputs and results."""
    inputs, results = graph.inputs[: len(graph.inputs) - grads], graph.outputs[: len(graph.outputs) - gradients]
    ends, late = graph.outputs[len(results) :], set(graph.inputs[len(inputs) :])
    for node in graph.nodes:
        if not late.isdisjoint(node.args) or (node.op == "reduce" and node.attrs[3:] == ("backward",)):
            late.add(node)

    forward = in_order(results)
    homes = {node: node for node in inputs}
    for result in results:
        homes.setdefault(behind_views(result.args[0]) if _is_whole(result.args[0]) else result.args[0], result)
    stops = {node for node in homes if node.args or node.op == "input"}
    stops |= {behind_views(arg) for node in forward if node.op == "product" for arg in node.args}
    stops |= {
        node
        for node in graph.nodes
        if node.op == "reduce" and not (node in late or node.attrs[3:] or is_unrolled(node))
    }
    products = [node for node in forward if node.op == "product"]
    order = in_order(ends, stops.union(products))
    users = users_in([node for node in order if node not in stops and node not in products])
    stops |= {
        finished_form(node, order, users, stops | (set(order) - set(forward)))
        for node in products
        if node in order and node not in stops
    }

    saved = [node for node in in_order(ends, stops) if node in stops and (node.args or node.op == "input")]
    extra = {
        node: Node("copy", (node,), (-1,), node.shape, node.dtype, node.name or f"saved_{node.step}")
        for node in saved
        if node not in homes
    }
    known = [*inputs, *results, *extra.values()]
    homes |= extra
    loads = [_as_input(homes[node], place) for place, node in enumerate(saved)]
    made = {node: Builder().reshape(load, node.shape) for node, load in zip(saved, loads, strict=True)}
    for node in in_order([*graph.inputs[len(inputs) :], *graph.numbers, *ends], made):
        if node not in made:
            made[node] = Node(
                node.op, tuple(map(made.__getitem__, node.args)), node.attrs, node.shape, node.dtype
            ).labelled_like(node)
    given = (*saved, *graph.inputs[len(inputs) :])
    sources = {**{end.args[0]: end for end in reversed(ends)}, **{grad: grad for grad in given[len(saved) :]}}
    computed = [end for end in ends if sources[end.args[0]] is end]
    grad_inputs, numbers, outputs = ([made[x] for x in part] for part in (given[len(saved) :], graph.numbers, computed))
    backward = Graph((*loads, *grad_inputs), tuple(numbers), tuple(outputs))
    return Passes(
        Graph(inputs, graph.numbers, (*results, *extra.values())),
        backward,
        [known.index(homes[node]) for node in saved],
        [[*given, *computed].index(sources[end.args[0]]) for end in ends],
    )


def _is_whole(node: Node) -> bool:
    return node.op == "reshape" and node.args[0] is behind_views(node)


def _as_input(node: Node, place: int) -> Node:
    attrs = node.attrs[1:] if node.op == "input" else (ALIGNMENT, *dense_strides(node.shape))
    return Node("input", (), (-1 - place, *attrs), node.shape, node.dtype, node.name)

"""A backward pass in which some results have no gradient. Zeros in their place would meet infinities, and give NaN."""

from collections.abc import Collection

from opengemm.expr.builder import Builder, constant_in
from opengemm.expr.graph import CASTS, VIEWS, Graph, Node


def without(graph: Graph, absent: Collection[int]) -> tuple[Graph, list[int | None]]:
    """The graph less these inputs; and the new place of each input and output, or None where nothing is left of it."""
    build, gone = Builder(), {graph.inputs[place] for place in absent}
    for node in graph.nodes:
        gone.update([node] * (not gone.isdisjoint(node.args) and _vanishes(node, gone)))

    def change(node: Node, args: list[Node]) -> Node:
        if node in gone:
            return build.full(node.shape, 0, node.dtype)
        if node.op in ("add", "sub") and not gone.isdisjoint(node.args):
            return build.apply(node.op, *args, dtype=node.dtype)
        return build.make(node.op, args, node.attrs, node.shape, node.dtype)

    inputs, outputs = (tuple(node for node in part if node not in gone) for part in (graph.inputs, graph.outputs))
    places = {node: place for place, node in enumerate((*inputs, *outputs))}
    return Graph(inputs, graph.numbers, outputs).rewritten(change), list(
        map(places.get, (*graph.inputs, *graph.outputs))
    )


def _vanishes(node: Node, gone: Collection[Node]) -> bool:
    """Of a node with an operand that is gone."""
    if node.op in (*VIEWS, *CASTS, "neg", "mul", "product"):
        return True
    if node.op == "reduce":
        return node.attrs[0] in ("sum", "mean")
    terms = {"add": node.args, "sub": node.args, "cat": node.args, "where": node.args[1:], "div": node.args[:1]}
    return node.op in terms and all(arg in gone or constant_in(arg) == 0 for arg in terms[node.op])

"""A score_mod and a mask_mod, once they are traced: arithmetic on one score, which may look values up in tensors.

Beside pointwise nodes, the graph has `length` (a table; an axis) and `lookup` (a table and its indices; for each axis
the coordinate that it is indexed by, or '' if the index is computed).
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opengemm.expr.builder import wide_type
from opengemm.expr.functions import ACTIVATIONS, FUNCTIONS, NEED_ARITHMETIC, PREFIX
from opengemm.expr.graph import CASTS, Graph, Node, in_order
from opengemm.expr.names import Names
from opengemm.expr.printer import Scope, Text, feeding_jumps, working_type
from opengemm.expr.text import fingerprint, named_lines, parse_graph
from opengemm.ops.fused.code import wrapped_lines

COORDINATES = ("b", "h", "q_idx", "kv_idx")
MODDED, SLOPE, MASKED = "modded_score", "slope_of_mod", "masked_score"
_PURPOSES = {
    MODDED: "The score_mod.",
    SLOPE: "Its derivative by the score.",
    MASKED: "The score, or minus infinity if the mask_mod hides it.",
}
TAKEN_NAMES = ("score", "place", *COORDINATES, *_PURPOSES)


class Function(NamedTuple):
    name: str
    purpose: str
    lines: list[str]


class Mods:
    """The graph's inputs are the score, the coordinates and the tables. Of a table's shape, only the rank counts."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.tables = graph, graph.inputs[1 + len(COORDINATES) :]
        self.results = {node.name: node.args[0] for node in graph.outputs}
        self.of_the_score = set(in_order([self.results[MODDED]] if MODDED in self.results else []))
        query_and_key, lookups = set(graph.inputs[3:5]), (node for node in graph.nodes if node.op == "lookup")
        self.looks_up_each_score = any(query_and_key <= set(in_order([each])) for each in lookups)
        self.fingerprint = fingerprint(graph)

    @classmethod
    def parsed(cls, lines: Sequence[str]) -> "Mods":
        graph, _ = parse_graph(lines)
        known = {"input", "constant", "length", "lookup", *CASTS, *FUNCTIONS}
        if strange := {node.op for node in graph.nodes} - known | {x.name for x in graph.outputs} - set(_PURPOSES):
            raise ValueError(f"a mod has no step {min(strange)}")
        return cls(graph)

    def lines(self) -> list[str]:
        return named_lines(self.graph)

    def indexed_by(self, table: Node, axis: int) -> set[str]:
        """The coordinates whose whole range this axis must hold; and '' if another index is used too."""
        return {node.attrs[axis] for node in self.graph.nodes if node.op == "lookup" and node.args[0] is table}

    def evaluated(self, result: str, score: Tensor, coordinates: Sequence[Tensor], tables: Mapping[str, Any]) -> Tensor:
        """In float64. The coordinates broadcast to the score."""
        given = [score, *(each.int() for each in coordinates), *(tables[table.name] for table in self.tables)]
        values = dict(zip(self.graph.inputs, given, strict=True))
        for node in in_order([self.results[result]]):
            if node not in values:
                values[node] = _evaluated(node, [values[arg] for arg in node.args], score.device)
        return values[self.results[result]].expand_as(score)

    def context(self, backward: bool) -> dict[str, Any]:
        wanted = {name: node for name, node in self.results.items() if backward or name != SLOPE}
        ops = {node.op for node in in_order(wanted.values())}
        of_mask = in_order([self.results[MASKED]]) if MASKED in self.results else []
        return {
            "scores": MODDED in self.results,
            "masks": MASKED in self.results,
            "masks_by_sequence": self.graph.inputs[1] in of_mask,
            "masks_by_head": self.graph.inputs[2] in of_mask,
            "looks_up_each_score": self.looks_up_each_score,
            "needs_arithmetic": not ops.isdisjoint(NEED_ARITHMETIC),
            "narrows": "narrow" in ops,
            "activations": [name for name in ACTIVATIONS if name in ops],
            "functions": [Function(name, _PURPOSES[name], self._code(node)) for name, node in wanted.items()],
        }

    def _code(self, result: Node) -> list[str]:
        known = {node: Text(f"args.{node.name}" if node in self.tables else node.name) for node in self.graph.inputs}
        scope = _ScopeWithTables(known, Names(TAKEN_NAMES), feeding_jumps([result]), ())
        (text,) = scope.spell([result])
        return wrapped_lines([*scope.lines, f"return {text.code};"])


NO_MODS = {"scores": False, "masks": False, "looks_up_each_score": False, "functions": []}


def axis_name(table: Node, axis: int) -> str:
    return f"{table.name}_axis{axis}"


class _ScopeWithTables(Scope):
    def _spelled(self, node: Node, args: list[Text]) -> Text:
        if node.op == "length":
            return Text(f"args.{axis_name(node.args[0], node.attrs[0])}")
        if node.op == "lookup":
            element = Text(f"*{args[0].code}{''.join(f'[{index.code}]' for index in args[1:])}", PREFIX)
            is_narrow = node.dtype.is_floating_point and node.dtype != torch.float32
            return Text(f"static_cast<{working_type(node.dtype)}>({element.code})") if is_narrow else element
        return super()._spelled(node, args)


def _evaluated(node: Node, args: list[Tensor], device: torch.device) -> Tensor:
    dtype = wide_type(node.dtype)
    if node.op in ("constant", "length"):
        value = node.attrs[0] if node.op == "constant" else args[0].shape[node.attrs[0]]
        return torch.tensor(value, dtype=dtype, device=device)
    if node.op == "lookup":
        return args[0][tuple(index.long() for index in args[1:])].to(dtype)
    if node.op in CASTS:
        return (args[0].to(node.dtype) if node.op == "narrow" else args[0]).to(dtype)
    return FUNCTIONS[node.op].reference(*args).to(dtype)

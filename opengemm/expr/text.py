"""A graph as lines of text, for the head of an emitted file, and as a fingerprint."""

import hashlib
import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch

from opengemm.expr.graph import Graph, Node
from opengemm.expr.names import Names
from opengemm.expr.sizes import RunTime, parse_size

_TYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "bool": torch.bool,
    "u8": torch.uint8,
    "s8": torch.int8,
    "s16": torch.int16,
    "s32": torch.int32,
    "s64": torch.int64,
    "e2m1": torch.float4_e2m1fn_x2,
    "ue8m0": torch.float8_e8m0fnu,
}
TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_LINE = re.compile(r"(\w+) = (\w+)\(([^;()]*);?([^;()]*)\) (\w+)\[([^\]]*)\]( stored)?", re.ASCII)


def digest(lines: Iterable[str]) -> str:
    return "x" + hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def fingerprint(graph: Graph) -> str:
    """Of what it computes, whatever its variables are called."""
    return digest(graph_lines(graph, {}))


def graph_lines(graph: Graph, names: Mapping[Node, str], stored: Container[Node] = ()) -> list[str]:
    """One for each node, such as `h = slice(x; 1, 0, 2) bf16[rows, 64]`. A node with no name gets a number."""
    spelled = {node: names.get(node) or str(place) for place, node in enumerate(graph.nodes)}
    lines = []
    for node, name in spelled.items():
        operands, attrs = ", ".join(spelled[arg] for arg in node.args), ", ".join(map(_spelled, node.attrs))
        result = f"{TYPE_NAMES[node.dtype]}[{', '.join(map(str, node.shape))}]{' stored' * (node in stored)}"
        lines.append(f"{name} = {node.op}({operands}{'; ' * bool(attrs)}{attrs}) {result}".replace("(; ", "(;"))
    return lines


def named_lines(graph: Graph, stored: Container[Node] = ()) -> list[str]:
    """With the user's own names, each given out once. Those of the inputs, numbers and outputs stay as they are."""
    names = {node: node.name for node in (*graph.inputs, *graph.numbers, *graph.outputs)}
    others = Names(names.values())
    names |= {node: others.new(node.name) for node in graph.nodes if node.name and node not in names}
    return graph_lines(graph, names, stored)


def parse_graph(lines: Iterable[str]) -> tuple[Graph, set[Node]]:
    """What `graph_lines` wrote, with the nodes that are stored."""
    nodes: dict[str, Node] = {}
    stored = set()
    for line in lines:
        try:
            name, op, operands, attrs, dtype, shape, is_stored = _LINE.fullmatch(line.strip()).groups()  # type: ignore[union-attr]
            args, sizes = tuple(nodes[each] for each in _items(operands)), tuple(map(parse_size, _items(shape)))
            node = Node(op, args, tuple(map(_parsed, _items(attrs))), sizes, _TYPES[dtype], name * (not name.isdigit()))
        except (AttributeError, KeyError, ValueError):
            raise ValueError(f"cannot read the step {line.strip()[:200]!r}") from None
        nodes[name] = node
        stored.update([node] if is_stored else [])
    found = (tuple(node for node in nodes.values() if node.op == op) for op in ("input", "number", "copy"))
    return Graph(*found), stored


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _spelled(attr: Any) -> str:
    return f"'{attr}'" if isinstance(attr, str) else str(attr)


def _parsed(text: str) -> str | bool | int | float | RunTime:
    if text.startswith("'"):
        return text.strip("'")
    if text in ("True", "False"):
        return text == "True"
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?(inf|nan|\d[-+.e\d]*)", text) else parse_size(text)

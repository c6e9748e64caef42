"""Spells the arithmetic on one element in CUDA. It is the only place where Python writes C++ expressions."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from opengemm.expr.functions import ATOM, BITS, COMPARISON, FUNCTIONS, PREFIX, PRODUCT
from opengemm.expr.graph import Node, in_order
from opengemm.expr.names import Names

C_TYPES = {
    torch.float32: "float",
    torch.bfloat16: "Bf16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "E4m3",
    torch.float8_e5m2: "E5m2",
    torch.bool: "bool",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
}
_LONGEST_INLINE = 36  # a longer expression gets a variable


class Text(NamedTuple):
    code: str
    binds: int = ATOM

    def within(self, binds: int) -> str:
        return self.code if self.binds >= binds else f"({self.code})"


def working_type(dtype: torch.dtype) -> str:
    return "float" if dtype.is_floating_point else C_TYPES[dtype]


def literal(value: float, dtype: torch.dtype) -> Text:
    if dtype == torch.bool:
        return Text(str(bool(value)).lower())
    if not dtype.is_floating_point:
        code = "INT64_MIN" if value == -(2**63) else str(value)
    elif abs(value) <= torch.finfo(torch.float32).max:
        code = f"{np.float32(value)!s}f"
    else:
        code = "NAN" if math.isnan(value) else "-INFINITY" if value < 0 else "INFINITY"
    return Text(code, PREFIX if code.startswith("-") else ATOM)


def feeding_jumps(roots: Iterable[Node]) -> set[Node]:
    """The values of which the last bit may decide a comparison or a rounding to a whole number."""
    jumps = [
        node
        for node in in_order(roots)
        if (node.op in FUNCTIONS and FUNCTIONS[node.op].jumps)
        or (node.op == "cast" and not node.dtype.is_floating_point)
    ]
    return set(in_order(jumps))


class Scope:
    """A block of statements. `known` has the values that are spelled already, such as loads and outer variables."""

    def __init__(
        self, known: dict[Node, Text], names: Names, exact: Container[Node], repeatable: Container[Node]
    ) -> None:
        """Divisions in `exact` are rounded correctly. Values in `repeatable` get the same bits in every block."""
        self.known, self.names, self._exact, self._repeatable = known, names, exact, repeatable
        self.lines: list[str] = []

    def inner(self) -> "Scope":
        return Scope(dict(self.known), self.names.copy(), self._exact, self._repeatable)

    def spell(self, roots: Sequence[Node], declared: Container[Node] = ()) -> list[Text]:
        """Declares what the user named, what is used twice, and what is in `declared`."""
        order = [node for node in in_order(roots, self.known) if node not in self.known]
        uses = Counter([*roots, *(arg for node in order for arg in node.args)])
        texts = dict(self.known)
        for node in order:
            text = texts[node] = self._spelled(node, [texts[arg] for arg in node.args])
            is_long = len(text.code) > _LONGEST_INLINE and node not in roots
            is_plain = text.code.isidentifier() or node.op in ("constant", "number")
            if not is_plain and (node.name or uses[node] > 1 or node in declared or is_long):
                name = self.names.new(node.name or "t")
                self.lines.append(f"const {working_type(node.dtype)} {name} = {text.code};")
                texts[node] = self.known[node] = Text(name)
        return [texts[node] for node in roots]

    def _spelled(self, node: Node, args: list[Text]) -> Text:
        if node.op == "constant":
            return literal(node.attrs[0], node.dtype)
        if node.op == "narrow":
            return Text(f"narrow<{C_TYPES[node.dtype]}>({args[0].code})")
        if node.op == "cast":
            return _converted(args[0], node.args[0].dtype, node.dtype)
        if node.op == "div" and node.shape and node not in self._exact:
            if node.args[1].shape:
                return Text(f"__fdividef({args[0].code}, {args[1].code})")
            args, node = [args[0], Text(f"1 / {args[1].within(PREFIX)}", PRODUCT)], _AS_PRODUCT
        if node.op == "mul" and node.dtype.is_floating_point and node in self._repeatable:
            return Text(f"__fmul_rn({args[0].code}, {args[1].code})")  # which is never merged into an addition
        text = _applied(node.op, args)
        wraps = not node.dtype.is_floating_point and node.dtype != torch.bool and node.dtype.itemsize < 4
        return _converted(text, torch.int32, node.dtype) if wraps else text


_AS_PRODUCT = Node("mul", (), (), (), torch.float32)


def _applied(name: str, args: list[Text]) -> Text:
    pattern, _, binds, *_ = FUNCTIONS[name]
    if binds == ATOM:
        return Text(f"{pattern}({', '.join(arg.code for arg in args)})")
    # Where C's order is hard to remember, brackets say it.
    first = binds if binds > COMPARISON and binds != PREFIX else PREFIX if binds == BITS else binds + 1
    others = PREFIX if binds == BITS else binds + 1
    return Text(pattern.format(args[0].within(first), *(arg.within(others) for arg in args[1:])), binds)


def _converted(text: Text, source: torch.dtype, target: torch.dtype) -> Text:
    if target == torch.bool:
        return Text(f"{text.within(COMPARISON + 1)} != 0", COMPARISON)
    if source.is_floating_point and not target.is_floating_point and target.itemsize < 4:
        text = Text(f"static_cast<int64_t>({text.code})")  # so that it wraps, as in torch
    return Text(f"static_cast<{working_type(target)}>({text.code})")

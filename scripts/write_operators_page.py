#!/usr/bin/env python3
"""Rewrites the generated parts of docs/operators.md from the operators' declarations and docstrings."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import opengemm as og
from opengemm.ops.declared import Operator
from opengemm.ops.registry import OPS
from opengemm.pytorch.gradients import GRADIENTS

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
_PART = re.compile(r"(<!-- Generated from ops/(\w+) -->\n).*?(<!-- End -->)", re.DOTALL)
_WIDTH = 120
_FUNCTIONS = [*(op.function for op in OPS.values()), og.fused_linear_cross_entropy, og.global_grad_norm]


def regenerated(page: str) -> str:
    return _PART.sub(lambda part: f"{part[1]}\n{''.join(_entries(part[2]))}\n{part[3]}", page)


def _entries(family: str) -> Iterator[str]:
    for public in _FUNCTIONS:
        if public.__module__.split(".")[2].removeprefix("fused_") == family:
            name = public.__name__
            summary, *rest = re.split(r"\n\n|\n    (?=\S)", inspect.getdoc(public))
            points = [point for point in rest if point not in ("Args:", "Returns:")]
            if isinstance(op := OPS.get(name.rstrip("_")), Operator) and "`[" not in "".join(points):
                points.append(_shapes(op))
            gradient = " It is [differentiable](pytorch.md#gradients)." * (name in GRADIENTS)
            yield _wrapped(f"`og.{name}{_parameters(name)}`: {summary}{gradient}", "- ")
            yield from (_wrapped(point, "  - ") for point in points if point)


def _parameters(name: str) -> str:
    """All but `config`, which every operator of one kernel takes."""
    parameters = inspect.signature(getattr(og, name)).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "config"]))


def _shapes(op: Operator) -> str:
    by_shape: dict[str, list[str]] = {}
    for tensor in op.tensors:
        if isinstance(tensor.dims, str):
            dims = ("..." if dim.startswith("*") else dim for dim in tensor.dims.split())
            by_shape.setdefault(", ".join(dims), []).append(tensor.name)
    return "; ".join(f"{', '.join(names)}: `[{shape}]`" for shape, names in by_shape.items()) * (len(by_shape) > 1)


def _wrapped(text: str, bullet: str) -> str:
    words = " ".join(text.split())
    indents = {"initial_indent": bullet, "subsequent_indent": " " * len(bullet)}
    lines = textwrap.wrap(words, _WIDTH, break_on_hyphens=False, **indents)
    # Markdown would take a line that starts with an operator for a bullet.
    return re.sub(r"\n( +)([-+*]) (?=\S)", r" \2\n\1", "\n".join(lines)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(regenerated(PAGE.read_text()))

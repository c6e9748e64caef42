#!/usr/bin/env python3
"""Draws docs/bf16-h200.png from the measured tables of docs/performance.md, as `opengemm bench --plot` would."""

import re
from collections.abc import Iterator
from pathlib import Path

from opengemm.cli import pictures
from opengemm.cli.results import Row, make_row
from opengemm.ops.gemm.op import GEMM
from opengemm.verify.bench import Measurement

DOCS = Path(__file__).parent.parent / "docs"


def cells(page: str, caption: str) -> Iterator[tuple[str, str, str]]:
    """Each cell of the table after `caption`, with its row's and its column's heading."""
    table = page.split(f"\n{caption}\n\n")[1].split("\n\n")[0]
    head, _, *lines = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    return ((line[0], column, cell) for line in lines for column, cell in zip(head[1:], line[1:], strict=True))


def row(sizes: str, cell: str) -> Row:
    speedup, microseconds = map(float, re.findall(r"[\d.]+", cell))
    call = GEMM.call_for("sm_90a", "bf16", [int(size) for size in re.findall(r"\d+", sizes)])
    return make_row(GEMM, call, Measurement("ok", microseconds, speedup=speedup), "")


def measured_rows() -> list[Row]:
    page = (DOCS / "performance.md").read_text()
    square = [row(f"{size} " * 3, cell) for result, size, cell in cells(page, "`square`:") if result == "f32"]
    llm = [row(f"{m} {weight}", cell) for weight, m, cell in cells(page, "`llm`, with an f32 result:")]
    return list({each["problem"]: each for each in (*square, *llm)}.values())


if __name__ == "__main__":
    pictures.draw(measured_rows(), "NVIDIA H200, against cuBLAS", DOCS / "bf16-h200.png")

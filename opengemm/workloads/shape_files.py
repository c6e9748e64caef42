"""Lists of shapes, from a file or by a suite's name."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path

from opengemm.files.reading import FileTooLarge, read_text
from opengemm.workloads.shape_table import MNK, AmbiguousColumns, ShapeTable
from opengemm.workloads.suites import SUITES, Shape

LARGEST_FILE = 4 * 2**20


def read_suite(name: str, names: Sequence[str]) -> list[Shape]:
    """A suite of that name, or a file with a shape on each line."""
    if name.lower() in SUITES and not os.path.isfile(name):
        shapes = list(SUITES[name.lower()])
        if len(shapes[0]) != len(names):
            raise ValueError(f"--suite {name} holds GEMM shapes; give --shape {' '.join(names).upper()}, or a file")
        return shapes
    if not os.path.exists(name):
        raise ValueError(f"--suite {name!r} is neither a file nor one of {', '.join(SUITES)}")
    return _read_file(name, tuple(names), tuple(names))


def read_weight_shapes(name: str) -> list[Shape]:
    """N and K, from a suite, or a file with or without a column for M."""
    if name.lower() in SUITES and not os.path.isfile(name):
        return [shape[1:] for shape in SUITES[name.lower()]]
    if not os.path.exists(name):
        raise FileNotFoundError(f"{name!r} is neither a file, a model's folder nor one of {', '.join(SUITES)}")
    return _read_file(name, MNK, MNK[1:])


def _read_file(path: str, names: tuple[str, ...], needed: tuple[str, ...]) -> list[Shape]:
    text = read_text(Path(path))
    if len(text) > LARGEST_FILE:
        raise FileTooLarge(f"{path} is beyond the {LARGEST_FILE // 2**20} MiB that opengemm reads of a file of shapes")
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text. If it is UTF-16 or a spreadsheet, save it as CSV in UTF-8.")

    table = ShapeTable(names, needed)
    shapes: list[Shape] = []
    title = None  # the complaint about a line at the top, which stands unless a header follows
    for number, line in enumerate(text.splitlines(), 1):
        try:
            shape = table.read(line)
        except (ValueError, csv.Error) as error:
            complaint = ValueError(f"{path}, line {number}: {error}")
            if shapes or table.header or table.commented_header or isinstance(error, AmbiguousColumns):
                raise complaint from None
            title = title or complaint
            continue
        if shape is not None and title and not table.header:
            raise title
        shapes += [] if shape is None else [shape]
    if not shapes:
        raise title or ValueError(f"{path} holds no shapes")
    return shapes

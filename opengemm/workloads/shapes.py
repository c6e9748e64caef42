"""Shapes as people write them: on a command line, in a file, or by a suite's name."""

import codecs
import csv
import os
import re
from collections.abc import Sequence
from pathlib import Path

from opengemm.files import read_limited

Shape = tuple[int, ...]

_LLAMA_3_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
_DEEPSEEK_V3 = ((2112, 7168), (24576, 1536), (7168, 16384), (7168, 2048))
_LLM = [(m, n, k) for n, k in _LLAMA_3_8B + _DEEPSEEK_V3 for m in (1, 16, 64, 128, 512, 4096)]
# Qwen2.5-7B, Gemma-2-9B and Mistral-Small-24B. No config is shipped for these, so they show what a newcomer gets.
_OTHER_MODELS = (
    *((4608, 3584), (37888, 3584), (3584, 18944)),
    *((8192, 3584), (3584, 4096), (3584, 14336)),
    *((6144, 5120), (5120, 4096), (5120, 32768)),
)
_LONG = (4096, 8192, 14336, 16384)


def _doubling(first: int, last: int) -> list[int]:
    return [first << shift for shift in range((last // first).bit_length())]


SUITES: dict[str, Sequence[Shape]] = {
    "square": [(size, size, size) for size in _doubling(512, 8192)],
    "llm": _LLM,
    "decode": [shape for shape in _LLM if shape[0] <= 64],
    "unseen": [(m, n, k) for n, k in _OTHER_MODELS for m in (5, 100, 700, 3000)],
    "odd": [(1000, 1000, 1000), (4095, 4097, 4093), (2048, 50257, 768), (300, 520, 768), (77, 33, 128)],
    "smoke": [(2048, 2048, 2048), (128, 128, 128), (1, 8192, 8192), (300, 520, 768), (77, 33, 128), (2048, 2048, 384)],
    "sweep": [
        *((size, size, size) for size in _doubling(128, 16384)),
        *((m, 2048, 2048) for m in (*_doubling(1, 1024), *_LONG)),
        *((2048, n, 2048) for n in (*_doubling(16, 1024), *_LONG)),
        *((2048, 2048, k) for k in (*_doubling(32, 1024), *_LONG, 65536)),
        *((m, 8192, 8192) for m in _doubling(1, 256)),
        *((8192, n, 8192) for n in _doubling(16, 256)),
        *((8192, 8192, k) for k in (*_doubling(32, 256), 2048, 4096, 14336, 16384, 65536)),
    ],
}

_FOOTERS = ("total", "total:", "totals", "sum")  # a spreadsheet's last row, which is no shape
_TIMES = "\N{MULTIPLICATION SIGN}"
_SEPARATORS = re.compile(rf"""[\s,;|x*{_TIMES}()\[\]"']+""", re.IGNORECASE)
_COMMENT = re.compile(r"//|#(?!(?:N/A|DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!))")  # a spreadsheet's errors are no comments
_WHOLE_NUMBER = re.compile(r"(0|[1-9]\d{0,17})(\.0{0,2})?", re.ASCII)  # 4.000 may be four thousand, and 096 part of it
_THOUSANDS = re.compile(r"(?<!\d)\d{1,3},\d{3}(?!\d)")


def parse_shape(text: str, names: Sequence[str]) -> Shape:
    """Takes `4096 4096 4096`, `4096x4096x4096` and `(4096, 4096, 4096)`."""
    words = _words(text)
    numbers = [_WHOLE_NUMBER.fullmatch(word) for word in words]
    has_thousands = _THOUSANDS.search(text) and set(re.findall(r"(?<=\d)[^\d.]+(?=\d)", text)) != {","}
    if len(words) != len(names) or not all(numbers) or has_thousands:
        raise ValueError(
            f"expected {len(names)} whole numbers ({' '.join(names).upper()}) with no thousands separators, "
            f"got {text.strip()!r}"
        )
    return tuple(int(number[1]) for number in numbers if number)


def read_suite(name: str, names: Sequence[str]) -> list[Shape]:
    """A suite of that name, or a file with a shape on each line."""
    if name.lower() in SUITES and not os.path.isfile(name):
        shapes = list(SUITES[name.lower()])
        if len(shapes[0]) != len(names):
            raise ValueError(f"--suite {name} holds GEMM shapes; give --shape {' '.join(names).upper()}, or a file")
        return shapes
    if not os.path.exists(name):
        raise ValueError(f"--suite {name!r} is neither a file nor one of {', '.join(SUITES)}")

    shapes, header = [], list(names)
    for number, text in enumerate(_lines(name), 1):
        words = [word.lower() for word in _words(text)]
        if sorted(words) == sorted(names):
            header = words
        elif set(names) <= set(_cells(text)):
            header = _cells(text)
        elif words and not (len(header) > len(names) and words[0] in _FOOTERS):
            try:
                shapes.append(_parse_row(text, header, names))
            except ValueError as error:
                raise ValueError(f"{name}, line {number}: {error}. Start other lines with #.") from None
    if not shapes:
        raise ValueError(f"{name} holds no shapes")
    return shapes


def read_weight_shapes(name: str) -> list[Shape]:
    """N and K, from a suite, or a file with or without a column for M."""
    if not os.path.exists(name) and name.lower() not in SUITES:
        raise FileNotFoundError(f"{name!r} is neither a file, a model's folder nor one of {', '.join(SUITES)}")
    lines = map(_words, _lines(name)) if os.path.isfile(name) else ()
    first = [word.lower() for word in next(filter(None, lines), [])]
    lacks_m = "m" not in first and (len(first) == 2 or {"n", "k"} <= set(first))
    return [shape[-2:] for shape in read_suite(name, ("n", "k") if lacks_m else ("m", "n", "k"))]


def _lines(name: str) -> list[str]:
    """Less their comments."""
    data = read_limited(Path(name))
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    return [_COMMENT.split(line)[0] for line in text.splitlines()]


def _parse_row(text: str, header: list[str], names: Sequence[str]) -> Shape:
    """`header` gives the order of the sizes, and may name other columns too."""
    order = [column for column in header if column in names]
    if len(header) > len(names):
        cells = _cells(text)
        if len(cells) != len(header):
            raise ValueError(f"expected {len(header)} columns, as in the header, got {text.strip()!r}")
        text = " ".join(cell for cell, column in zip(cells, header, strict=True) if column in names)
    sizes = dict(zip(order, parse_shape(text, order), strict=True))
    return tuple(sizes[name] for name in names)


def _cells(text: str) -> list[str]:
    return [cell.strip().lower() for row in csv.reader([text], delimiter=max(",;\t", key=text.count)) for cell in row]


def _words(text: str) -> list[str]:
    return [word for word in _SEPARATORS.split(text) if word]

"""The lines of a file of shapes: its header, its comments and its rows."""

import csv
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from opengemm.workloads.shapes import parse_shape, words_of
from opengemm.workloads.suites import Shape

MNK = ("m", "n", "k")
_DELIMITERS = ",;\t|"
# A spreadsheet's quoted cells and its errors are no comments.
_COMMENT = re.compile(r'"[^"]*"|(?:(?<!:)//|#(?!N/A|DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!)+)(?P<text>.*)')
_GROUPED_CELL = re.compile(r'(?<![^,])"(\d{1,3}(?:,\d{3})+)"(?![^,])')  # as a spreadsheet saves 4,096 among commas
_UNIT = re.compile(r"[(\[].*")  # as in the heading "M (tokens)"
_NAMED_SIZE = re.compile(r"""\b(\w+)["']?\s*[=:]\s*""")
_FOOTER = re.compile(r"[^\w]*((grand |sub)?totals?|sum):?\s*(?![\w. -])", re.IGNORECASE)
# BLAS is column-major, so its m is our N.
_TUNABLE_OP = re.compile(r"\W?\w+TunableOp_\w+\W+[nt]{2}_(?P<n>\d+)_(?P<m>\d+)_(?P<k>\d+)")
_TUNABLE_OP_VERSION = re.compile(r'"?Validator"?[,;\t]')
# As in "M (tokens)", "dim_k" and "MKN". With a number after it, as in "K=4096", it names no column.
_SIZE_IN_PROSE = re.compile(
    r"(?<![a-z\d'])(?:(?P<letters>mnk|mkn|nmk|nkm|kmn|knm|[mnk])(?:dim|size)?"
    r"|(?P<m>tokens|batch)|(?P<n>out_features)|(?P<k>in_features))(?![a-z\d]|\s*[=:]\s*\d)"
)


class AmbiguousColumns(ValueError):
    """The columns can be read in two ways."""


class _Header(NamedTuple):
    columns: list[str]
    delimiter: str | None  # None: any separator will do
    is_comment: bool = False


class ShapeTable:
    """Reads a file's lines in turn. Of the sizes in `names`, it gives those in `needed`; a file may lack the others."""

    def __init__(self, names: tuple[str, ...], needed: tuple[str, ...]) -> None:
        self.header: _Header | None = None
        self._names, self._needed = names, needed
        self._order: tuple[str, ...] | None = None  # of a file with no header, once a row has shown how many it has
        self.commented_header: _Header | None = None  # since the last row
        self._mentioned: list[tuple[str, ...]] = []  # the orders in which other comments since then list the sizes

    def read(self, line: str) -> Shape | None:
        comment = next((match for match in _COMMENT.finditer(line) if match["text"] is not None), None)
        text = _GROUPED_CELL.sub(lambda cell: cell[1].replace(",", ""), line[: comment.start()] if comment else line)
        if comment:
            self._note(comment["text"].lstrip("#"), is_alone=not text.strip())
        if not re.search(r"\w", text) or _TUNABLE_OP_VERSION.match(text):
            return None
        if (match := _TUNABLE_OP.match(text)) and self._names == MNK:
            return tuple(int(match[name]) for name in self._needed)
        if header := self._header_in(text):
            self.header, self.commented_header, self._mentioned = header, None, []
            return None
        if _FOOTER.match(text):
            return None
        try:
            sizes = self._named_sizes(text) or self._sizes_in_columns(text)
        except AmbiguousColumns:
            raise
        except ValueError as error:
            raise ValueError(f"{error}. Start other lines with #.") from None
        return tuple(sizes[name] for name in self._needed)

    def _note(self, comment: str, is_alone: bool) -> None:
        if is_alone and (header := self._header_in(comment)):
            self.commented_header = header._replace(is_comment=True)
        words = words_of(re.sub(r"[:.=]", " ", comment.lower()))
        orders = [tuple(run) for are_names, run in itertools.groupby(words, self._names.__contains__) if are_names]
        if is_alone and self._order is None and self._names == MNK:  # where a header would be
            orders.append(_sizes_in_prose(comment))
        self._mentioned += [each for each in orders if set(self._needed) <= set(each) and len(each) == len(set(each))]

    def _header_in(self, text: str) -> _Header | None:
        delimiter = max(_DELIMITERS, key=text.count)
        for header in (
            _Header([_UNIT.sub("", cell).strip() for cell in _cells(text, delimiter)], delimiter),
            _Header(words_of(text.lower()), None),
            _Header(text.lower().split(), " "),
        ):
            columns = list(header.columns)
            while columns and not columns[-1]:  # stray delimiters, whereas an unnamed first column is an index
                columns.pop()
            has_others = not set(columns) <= set(self._names)
            is_prose = header.delimiter == " " and ":" in text
            if set(self._needed) <= set(header.columns) and (header.delimiter or not has_others) and not is_prose:
                return header if has_others else _Header(columns, None)
        return None

    def _named_sizes(self, text: str) -> dict[str, int] | None:
        """As in `M=16, N=4096, K=4096`."""
        order = [name.lower() for name in _NAMED_SIZE.findall(text)]
        if not set(self._needed) <= set(order) <= set(self._names):
            return None
        return self._by_name(order, parse_shape(_NAMED_SIZE.sub("", text.strip(" ,{}")), order))

    def _sizes_in_columns(self, text: str) -> dict[str, int]:
        # A comment is the header if the row fits it, as numpy.savetxt writes one.
        commented, header = self.commented_header, self.header
        if commented and (not header or header.is_comment) and len(_row(text, commented)) == len(commented.columns):
            header = commented
        if header is None:
            order = self._order or (self._needed if len(words_of(text)) == len(self._needed) else self._names)
        else:
            order = tuple(column for column in header.columns if column in self._names)
        if header and header.delimiter:
            if len(cells := _row(text, header)) != len(header.columns):
                raise ValueError(f"expected {len(header.columns)} columns, as in the header, got {text.strip()!r:.200}")
            text = " ".join(cell for cell, column in zip(cells, header.columns, strict=True) if column in self._names)
        sizes = self._by_name(order, parse_shape(text, order))
        for mentioned in self._mentioned if commented or not header or header.is_comment else ():
            if set(order) <= set(mentioned) and order != tuple(name for name in mentioned if name in order):
                raise AmbiguousColumns(
                    f"the sizes may be {' '.join(order).upper()}, or {' '.join(mentioned).upper()} as a comment has "
                    f"them. Put a header, such as {','.join(mentioned).upper()}, on the line before."
                )
        self.header, self._order, self.commented_header, self._mentioned = header, order, None, []
        return sizes

    @staticmethod
    def _by_name(order: Sequence[str], shape: Shape) -> dict[str, int]:
        if twice := [name for name in order if order.count(name) > 1]:
            raise AmbiguousColumns(f"two columns are named {twice[0].upper()}. Rename the one that is not meant.")
        return dict(zip(order, shape, strict=True))


def _sizes_in_prose(comment: str) -> tuple[str, ...]:
    letters = "".join(match["letters"] or str(match.lastgroup) for match in _SIZE_IN_PROSE.finditer(comment.lower()))
    return tuple(letter for letter, _ in itertools.groupby(letters))


def _row(text: str, header: _Header) -> list[str]:
    if header.delimiter is None:
        return words_of(text)
    return text.split() if header.delimiter == " " else _cells(text, header.delimiter)


def _cells(text: str, delimiter: str) -> list[str]:
    rows = csv.reader([text], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip().lower() for row in rows for cell in row]

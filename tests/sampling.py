"""Each row of a table costs a compile, so the default run takes some. `-m exhaustive` takes the others."""

import zlib

import pytest

_ONE_IN = 10


def sampled(rows, always=()):
    """A row's name decides, so that tests which need the same kernel take it together."""

    def is_default(row):
        return row in always or zlib.crc32(str(getattr(row, "name", row)).encode()) % _ONE_IN == 0

    return [pytest.param(row, marks=() if is_default(row) else pytest.mark.exhaustive) for row in rows]

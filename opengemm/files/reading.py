"""Reads a user's file, up to a limit of size."""

import io
import itertools
from pathlib import Path

LARGEST_FILE = 64 * 2**20  # of those that people write; a checkpoint named by mistake must not fill the memory


class FileTooLarge(ValueError):
    """It is beyond LARGEST_FILE."""


def read_limited(path: Path) -> bytes:
    with open(path, "rb") as file:
        pieces = list(itertools.islice(iter(lambda: file.read(2**20), b""), LARGEST_FILE // 2**20 + 1))
    return require_readable_size(path, b"".join(pieces))


def read_text(path: Path) -> str:
    """As an editor may have saved it: with a byte-order mark, CRLF or stray bytes in comments."""
    return io.TextIOWrapper(io.BytesIO(read_limited(path)), "utf-8-sig", errors="replace").read()


def require_readable_size(path: Path, data: bytes) -> bytes:
    if len(data) > LARGEST_FILE:
        raise FileTooLarge(f"{path} is beyond the {LARGEST_FILE // 2**20} MiB that opengemm reads of one file")
    return data

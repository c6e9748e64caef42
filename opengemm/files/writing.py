"""Replaces a file so that neither a kill nor a full disk loses it."""

import contextlib
import fcntl
import itertools
import os
import re
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")


def write_atomically(path: Path, data: bytes, mode: int | None = None) -> None:
    """Readers see the old file or the new one, never a part of either. With no `mode`, it keeps the old one's."""
    if mode is None:
        path = Path(os.path.realpath(path))  # write through a link instead of replacing it
    try:
        with _partial_file(path.parent, mode or 0o666) as (partial, file):
            if mode is None:
                with contextlib.suppress(FileNotFoundError):
                    partial.chmod(stat.S_IMODE(path.stat().st_mode))
            _write_durably(file, data)
            os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # a full disk's error names no file


def write_guarded(path: Path, data: bytes) -> None:
    """For the holder of `guarded(path)`. A file with hard links is written in place, so that it stays one file."""
    if not has_hard_links(path):
        return write_atomically(path, data)
    with _partial_file(path.resolve().parent, 0o600) as (_, spare), open(path, "r+b") as file:
        _write_durably(spare, data)  # so that a kill leaves a whole copy
        size = path.stat().st_size
        try:
            os.posix_fallocate(file.fileno(), 0, len(data) or 1)  # a full disk must say so before a byte is changed
        except OSError:
            file.truncate(size)
            raise
        _write_durably(file, data)
        file.truncate()


def keep_copy(path: Path, label: str) -> Path:
    """Beside it, under a name that is free, and no more readable than it is."""
    names = (path.with_name(f"{path.name}.{label}-{number}") for number in itertools.count(1))
    copy = next(name for name in names if not os.path.lexists(name))
    write_atomically(copy, path.read_bytes(), stat.S_IMODE(path.stat().st_mode))
    return copy


def clear_partial_files(folder: Path) -> None:
    """Deletes those that killed writers left. A living writer holds the lock of its own."""
    for path in folder.glob(".*.partial"):
        if PARTIAL_NAME.fullmatch(path.name) and path.is_file():
            with contextlib.suppress(OSError), open(path, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


def has_hard_links(path: Path) -> bool:
    return path.is_file() and path.stat().st_nlink > 1


@contextlib.contextmanager
def _partial_file(folder: Path, mode: int) -> Iterator[tuple[Path, BinaryIO]]:
    while True:
        path = folder / f".{uuid.uuid4().hex}.partial"
        try:
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # else it was cleared just before it was locked
                    yield path, file
                    return
        finally:
            path.unlink(missing_ok=True)


def _write_durably(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())

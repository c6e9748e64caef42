"""File operations that stay right when processes race or are killed, and when a file is not what it should be."""

import contextlib
import io
import itertools
import os
import uuid
from collections.abc import Iterator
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


def write_atomically(path: Path, data: bytes, mode: int | None = None) -> None:
    """Readers see the old file or the new one, never a part of either. With no `mode`, it keeps the old one's."""
    if mode is None:
        path = Path(os.path.realpath(path))  # write through a link instead of replacing it
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode or 0o666)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if mode is None:
            with contextlib.suppress(FileNotFoundError):
                partial.chmod(path.stat().st_mode)
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # a full disk's error names no file
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds a lock that dies with its holder. Where the file system has no locks, goes on without one."""
    import filelock  # importing it writes a probe file, which importing opengemm must not do

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(filelock.FileLock(path))
        yield

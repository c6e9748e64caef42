"""File operations that stay right when processes race or are killed, and when a file is not what it should be."""

import contextlib
import fcntl
import io
import itertools
import os
import re
import stat
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

LARGEST_FILE = 64 * 2**20  # of those that people write; a checkpoint named by mistake must not fill the memory
PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")
_POLL_SECONDS = 0.02
_LONGEST_WAIT_SECONDS = 300
_DEAD_AFTER_SECONDS = 10  # of a marker that its holder does not touch

_lock_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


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
    if not _has_hard_links(path):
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


def clear_partial_files(folder: Path) -> None:
    """Deletes those that killed writers left. A living writer holds the lock of its own."""
    for path in folder.glob(".*.partial"):
        if PARTIAL_NAME.fullmatch(path.name) and path.is_file():
            with contextlib.suppress(OSError), open(path, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


@contextlib.contextmanager
def locked(lock: Path) -> Iterator[None]:
    """Takes turns, to save work. It goes on without the lock if there is none to be had, or after a long wait."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(_flock(lock))
        yield


@contextlib.contextmanager
def guarded(path: Path) -> Iterator[None]:
    """Keeps other writers from a file, by whatever name they know it. After a long wait, it raises TimeoutError."""
    path = Path(os.path.realpath(path))
    lock = path.with_name(f".{path.stem}.lock")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_flock(lock))
            if _has_hard_links(path):
                stack.enter_context(_flock(path))
        except TimeoutError:
            raise
        except OSError:  # the file system has no locks
            stack.enter_context(_marker(lock.with_suffix(".held")))
        yield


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


def _has_hard_links(path: Path) -> bool:
    return path.is_file() and path.stat().st_nlink > 1


@contextlib.contextmanager
def _flock(path: Path) -> Iterator[None]:
    """A lock that dies with its holder."""
    # Another user's lock file may be read-only. NFS locks only what is open for writing.
    with io.FileIO(path, "r" if path.exists() and not os.access(path, os.W_OK) else "a") as file:
        _lock_files.add(file)
        for _ in _attempts(path):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
        try:
            yield
        finally:
            if not file.closed:
                fcntl.flock(file, fcntl.LOCK_UN)


@contextlib.contextmanager
def _marker(path: Path) -> Iterator[None]:
    """A folder as a lock. Its holder keeps touching it, so that waiters can tell when that holder has died."""
    last_touch, seen_at = None, time.monotonic()
    for now in _attempts(path):
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
        with contextlib.suppress(FileNotFoundError):
            if (touch := path.stat().st_mtime_ns) != last_touch:
                last_touch, seen_at = touch, now
            elif now - seen_at > _DEAD_AFTER_SECONDS:
                path.rmdir()
    released = threading.Event()

    def keep_touching() -> None:
        with contextlib.suppress(OSError):
            while not released.wait(_DEAD_AFTER_SECONDS / 10):
                os.utime(path)

    threading.Thread(target=keep_touching, daemon=True).start()
    try:
        yield
    finally:
        released.set()
        with contextlib.suppress(FileNotFoundError):
            path.rmdir()


def _attempts(lock: Path) -> Iterator[float]:
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while (now := time.monotonic()) < deadline:
        yield now
        time.sleep(_POLL_SECONDS)
    raise TimeoutError(f"another process has held {lock} for {_LONGEST_WAIT_SECONDS} s; let it finish, or end it")


def _drop_inherited_locks() -> None:
    """Or they would outlive a parent that is killed."""
    for file in list(_lock_files):
        file.close()


os.register_at_fork(after_in_child=_drop_inherited_locks)

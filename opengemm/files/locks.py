"""Lets processes take turns. A lock dies with its holder, and nobody waits for ever."""

import contextlib
import fcntl
import io
import os
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from opengemm.files.writing import has_hard_links

_POLL_SECONDS = 0.02
_LONGEST_WAIT_SECONDS = 300
_DEAD_AFTER_SECONDS = 10  # of a marker that its holder does not touch

_lock_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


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
            if has_hard_links(path):
                stack.enter_context(_flock(path))
        except TimeoutError:
            raise
        except OSError:  # the file system has no locks
            stack.enter_context(_marker(lock.with_suffix(".held")))
        yield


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

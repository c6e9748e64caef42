"""Starts programs safely in a process that may fork, as a DataLoader does.

While a program is being started, this process holds the far ends of its pipes. A child that another thread forks
just then would keep them open, and the thread that reads them would wait for as long as that child lives.
"""

import contextlib
import os
import subprocess
import threading
from collections.abc import Iterator, Sequence
from typing import Any

_entry = threading.RLock()  # a waiting fork holds it, or busy threads could keep that fork waiting for ever
_changed = threading.Condition()
_starting_threads: list[int] = []


@contextlib.contextmanager
def forks_held_back() -> Iterator[None]:
    """Other threads' forks wait for the end of this block. It must not be nested."""
    with _entry, _changed:
        _starting_threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _starting_threads.remove(threading.get_ident())
            _changed.notify_all()


def run(
    command: Sequence[str | os.PathLike[str]], timeout: float | None = None, **options: Any
) -> subprocess.CompletedProcess[str]:
    """Like `subprocess.run`, with no input, and with the output as text."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    with forks_held_back():
        process = subprocess.Popen(command, encoding="utf-8", errors="replace", **options)
    with process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except BaseException:
            process.kill()
            raise
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def _before_fork() -> None:
    _entry.acquire()
    with _changed:
        _changed.wait_for(lambda: set(_starting_threads) <= {threading.get_ident()})


def _renew_in_child() -> None:
    global _entry, _changed
    _entry, _changed = threading.RLock(), threading.Condition()
    _starting_threads[:] = [thread for thread in _starting_threads if thread == threading.get_ident()]


os.register_at_fork(before=_before_fork, after_in_parent=lambda: _entry.release(), after_in_child=_renew_in_child)

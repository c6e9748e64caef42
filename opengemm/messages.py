"""What opengemm says to the person running it. Everything goes to stderr; stdout is the program's."""

import contextlib
import sys
import warnings
from collections.abc import Iterator


class OpenGemmWarning(UserWarning):
    """Something went wrong that cost time or a stored result, but not the answer."""


_warned: set[str] = set()


def note(text: str) -> None:
    print(f"[opengemm] {text}", file=sys.stderr, flush=True)


def warn_once(text: str, topic: str = "") -> None:
    if (topic or text) not in _warned:
        _warned.add(topic or text)
        warnings.warn(text, OpenGemmWarning, stacklevel=2)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """No warning is shown, and none counts as given."""
    given = set(_warned)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        _warned.intersection_update(given)

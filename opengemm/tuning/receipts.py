"""Notes in the build cache that all kernels for some purpose are there, so that a later process need not find them."""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path

from opengemm.build.cache import cache_folder
from opengemm.files.reading import read_text
from opengemm.files.writing import write_atomically

_PACKAGE = Path(__file__).parent.parent


def is_built(purpose: str) -> bool:
    try:
        return all(any((cache_folder() / key).glob("*.so")) for key in read_text(_path(purpose)).split())
    except (OSError, ValueError):
        return False


def write(purpose: str, build_keys: Iterable[str]) -> None:
    with contextlib.suppress(OSError):  # the builds have warned of a cache that cannot be written
        path = _path(purpose)
        path.parent.mkdir(0o755, exist_ok=True)
        write_atomically(path, "\n".join(build_keys).encode(), 0o644)


def _path(purpose: str) -> Path:
    """An upgrade or an edit of the package changes what would be built."""
    changed = max(each.stat().st_mtime_ns for each in _PACKAGE.rglob("*") if each.suffix in (".py", ".j2", ".cuh"))
    return cache_folder() / "receipts" / hashlib.sha256(f"{changed} {purpose}".encode()).hexdigest()[:32]

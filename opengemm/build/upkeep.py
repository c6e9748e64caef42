"""Measures the build cache, and deletes from it. Files that the cache did not write are never counted or touched."""

import contextlib
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from opengemm.build.cache import LOCK_NAME, cache_folder
from opengemm.build.products import NAME, checksum
from opengemm.files.writing import PARTIAL_NAME

_DIGEST = re.compile(r"[0-9a-f]{32}")
_ABANDONED_SECONDS = 3600


class CachedFile(NamedTuple):
    path: Path
    size: int
    last_used: float  # a hit writes nothing, so this is the file system's time of access, where it keeps one


def cached_files() -> list[CachedFile]:
    """The least recently used first."""
    files = []
    for path in cache_folder().glob("*/*"):
        is_ours = _DIGEST.fullmatch(path.parent.name) and (NAME.fullmatch(path.name) or _is_partial(path))
        if is_ours and path.is_file() and not path.parent.is_symlink():
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                files.append(CachedFile(path, status.st_size, max(status.st_atime, status.st_mtime)))
    return sorted(files, key=lambda file: file.last_used)


def is_damaged(file: CachedFile) -> bool:
    """Whether it fails its checksum, or a killed writer left it."""
    product = NAME.fullmatch(file.path.name)
    if product is None:
        return time.time() - file.last_used > _ABANDONED_SECONDS
    try:
        with open(file.path, "rb", opener=_open_unnoticed) as opened:
            return checksum(opened.read()) != product["checksum"]
    except OSError:
        return False  # gone, or another user's


def to_prune(files: list[CachedFile], older_than_seconds: float | None, most_bytes: int | None) -> list[CachedFile]:
    """The damaged and the old, and then the least recently used until the rest fit."""
    oldest_kept = -1 if older_than_seconds is None else time.time() - older_than_seconds
    whole = [file for file in files if not _is_partial(file.path)]  # the others may be being written
    chosen = {file for file in files if is_damaged(file)} | {file for file in whole if file.last_used < oldest_kept}
    size = sum(file.size for file in files if file not in chosen)
    for file in whole:
        if most_bytes is not None and size > most_bytes and file not in chosen:
            chosen.add(file)
            size -= file.size
    return [file for file in files if file in chosen]


def delete(files: Iterable[CachedFile]) -> None:
    """A process that has loaded a library keeps it, and one that is about to builds it again."""
    for file in files:
        file.path.unlink(missing_ok=True)
        # Taking a builder's lock away can only cost a second build.
        with contextlib.suppress(OSError):
            if set(os.listdir(file.path.parent)) <= {LOCK_NAME}:
                file.path.with_name(LOCK_NAME).unlink(missing_ok=True)
                file.path.parent.rmdir()


def _is_partial(path: Path) -> bool:
    return PARTIAL_NAME.fullmatch(path.name) is not None


def _open_unnoticed(path: str, flags: int) -> int:
    """Checking a file must not count as using it. Only its owner may ask for that."""
    try:
        return os.open(path, flags | os.O_NOATIME)
    except PermissionError:
        return os.open(path, flags)

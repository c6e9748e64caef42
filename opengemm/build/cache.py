"""Compiled files, kept under the hash of what they were made from.

The layout is `<cache>/<source digest>/<compiler>-<checksum><suffix>`. A file is published by one rename and
checked against its own name before use, so the lock only saves work: nothing is wrong without it.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from opengemm.build import trust
from opengemm.build.compiler import compile_library
from opengemm.build.source import Source
from opengemm.build.toolchain import Toolchain, ToolchainError, find_toolchain
from opengemm.environment import switch
from opengemm.files import locked, write_atomically
from opengemm.messages import warn_once

LOCK_NAME = ".lock"
_BYTES_PER_COMPILER = 2**30
_FOLDER_MODE, _FILE_MODE = 0o755, 0o644  # at most, so that a lax umask does not make the cache untrusted


class FrozenError(RuntimeError):
    """Something would have to be compiled or tuned, and OPENGEMM_FROZEN forbids that."""


def is_frozen() -> bool:
    return switch("OPENGEMM_FROZEN", default=False)


def refuse_if_frozen(work: str) -> None:
    if is_frozen():
        raise FrozenError(f"OPENGEMM_FROZEN is set, which forbids {work}; unset it for this command")


def can_compile(arch: str) -> bool:
    with contextlib.suppress(ToolchainError):
        return not is_frozen() and bool(find_toolchain(arch))
    return False


def cache_folder() -> Path:
    return Path(os.environ.get("OPENGEMM_CACHE") or platformdirs.user_cache_dir("opengemm")).expanduser().absolute()


def build_library(source: Source) -> Path:
    return cached(source, ".so", compile_library)


def has_library(source: Source) -> bool:
    """From any compiler."""
    return _find(cache_folder(), source.digest, "*", ".so") is not None


def cached(source: Source, suffix: str, make: Callable[[Source, Toolchain], bytes]) -> Path:
    """The file that `make` gives for `source`. `suffix` tells the products of one source apart."""
    digest = source.digest
    if is_frozen():
        if hit := _find(cache_folder(), digest, "*", suffix):
            return hit
        names = [path.name for path in (cache_folder() / digest).glob(f"*{suffix}")]
        if reason := trust.why_untrusted(cache_folder(), digest, *names[:1]):
            raise FrozenError(trust.refusal(reason))
        raise FrozenError(
            f"the build cache {cache_folder()} lacks {source.name} for {source.arch} ({digest}), and "
            "OPENGEMM_FROZEN forbids compiling it. Add it with `opengemm warm`, or run once without that variable."
        )
    try:
        toolchain = find_toolchain(source.arch)
    except ToolchainError:
        if hit := _find(cache_folder(), digest, "*", suffix):  # no compiler here, so any compiler's will do
            return hit
        raise
    if hit := _find(cache_folder(), digest, toolchain.identity, suffix):
        return hit
    folder = _writable_folder(digest)
    with locked(folder / LOCK_NAME):
        if hit := _find(folder.parent, digest, toolchain.identity, suffix):
            return hit
        product = make(source, toolchain)
        name = f"{toolchain.identity}-{checksum(product)}{suffix}"
        try:
            _publish(folder / name, product)
        except OSError as error:
            folder = _fallback_folder(digest, error)
            _publish(folder / name, product)
    return folder / name


def parallel_builds() -> int:
    """How many compilers to run at once, given this process's cores and its container's memory."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            memory = min(memory, int(Path(limit).read_text()))
    cores = len(os.sched_getaffinity(0))
    requested = os.environ.get("MAX_JOBS", "")
    return max(1, min(int(requested) if requested.isdigit() else cores, memory // _BYTES_PER_COMPILER))


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _find(root: Path, digest: str, compiler: str, suffix: str) -> Path | None:
    """Loading a truncated library kills the process with SIGBUS, hence the checksum."""
    with contextlib.suppress(OSError):
        for path in sorted((root / digest).glob(f"{compiler}-{'?' * 16}{suffix}")):
            with contextlib.suppress(OSError):
                if _is_trusted(root, digest, path.name) and path.name.endswith(
                    f"-{checksum(path.read_bytes())}{suffix}"
                ):
                    return path
    return None


def _is_trusted(root: Path, *names: str) -> bool:
    if reason := trust.why_untrusted(root, *names):
        warn_once(trust.refusal(reason), topic=f"trust {root}")
    return reason is None


def _publish(path: Path, product: bytes) -> None:
    path.parent.mkdir(_FOLDER_MODE, exist_ok=True)  # it may have been pruned meanwhile
    write_atomically(path, product, _FILE_MODE)


def _writable_folder(digest: str) -> Path:
    root = cache_folder()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_trusted(root, digest):
            return _private_folder(digest)
        (root / digest).mkdir(_FOLDER_MODE, exist_ok=True)
        tempfile.TemporaryFile(dir=root / digest).close()
    except OSError as error:
        return _fallback_folder(digest, error)
    return root / digest


def _fallback_folder(digest: str, cause: OSError) -> Path:
    warn_once(
        f"cannot write to the build cache {cache_folder()} ({cause.strerror}), so kernels will be built again by "
        "the next process. Set OPENGEMM_CACHE to a writable folder."
    )
    return _private_folder(digest)


def _private_folder(digest: str) -> Path:
    folder = _private_root() / digest
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@functools.cache
def _private_root() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="opengemm-cache-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder

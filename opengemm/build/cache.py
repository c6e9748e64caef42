"""Compiled files, kept under the hash of what they were made from.

The layout is `<cache>/<build key>/<product's name>`. A file is published by one rename and
checked against its own name before use, so the lock only saves work: nothing is wrong without it.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from opengemm.build import headers, products, trust
from opengemm.build.compiler import compile_library
from opengemm.build.products import Suffix
from opengemm.build.scratch import scratch_folder
from opengemm.build.toolchain import Toolchain, ToolchainError, find_toolchain
from opengemm.codegen.source import Source
from opengemm.environment import switch
from opengemm.files.locks import locked
from opengemm.files.writing import write_atomically
from opengemm.messages import warn_once

LOCK_NAME = ".lock"
_BYTES_PER_COMPILER = 2**30
_FOLDER_MODE, _FILE_MODE = 0o755, 0o644  # at most, so that a lax umask does not make the cache untrusted

Maker = Callable[[Source, Toolchain], bytes]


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


def has_library(source: Source, toolchain: Toolchain | None = None) -> bool:
    """By default, from any compiler."""
    return _find(cache_folder(), build_key(source), ".so", toolchain, _any) is not None


def build_key(source: Source) -> str:
    """The source's digest, and for a user's file what its headers hold now."""
    return _key(source, _header_listing(source))


def cached(source: Source, suffix: Suffix, make: Maker) -> Path:
    """The file that `make` gives for `source`. `suffix` tells the products of one source apart."""
    listing = _header_listing(source)

    def make_from_listed(source: Source, toolchain: Toolchain) -> bytes:
        product = make(source, toolchain)
        if listing and not headers.is_current(source, listing):
            raise ToolchainError(f"a header of {source.name} was changed while it was being compiled; run again")
        return product

    return _fetch(source, _key(source, listing), suffix, make_from_listed, _any)


def parallel_builds() -> int:
    """How many compilers to run at once, given this process's cores and its container's memory."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            memory = min(memory, int(Path(limit).read_text()))
    cores = len(os.sched_getaffinity(0))
    requested = os.environ.get("MAX_JOBS", "")
    return max(1, min(int(requested) if requested.isdigit() else cores, memory // _BYTES_PER_COMPILER))


def _header_listing(source: Source) -> bytes:
    """It is cached too, so that a hit needs no compiler."""
    if not source.folders:
        return b""
    is_current = functools.partial(headers.is_current, source)
    return _fetch(source, source.digest, ".headers", headers.list_headers, is_current).read_bytes()


def _key(source: Source, listing: bytes) -> str:
    return hashlib.sha256(source.digest.encode() + listing).hexdigest()[:32] if listing else source.digest


def _fetch(source: Source, key: str, suffix: Suffix, make: Maker, accept: Callable[[bytes], bool]) -> Path:
    root = cache_folder()
    if is_frozen():
        if hit := _find(root, key, suffix, None, accept):
            return hit
        names = [path.name for path in (root / key).glob(f"*{suffix}")]
        if reason := trust.why_untrusted(root, key, *names[:1]):
            raise FrozenError(trust.refusal(reason))
        cpu, libc = products.Machine.here()
        raise FrozenError(
            f"the build cache {root} lacks {source.name} for {source.arch} on {cpu} with libc {libc} ({key}), and "
            "OPENGEMM_FROZEN forbids compiling it. Add it with `opengemm warm`, or run once without that variable."
        )
    try:
        toolchain = find_toolchain(source.arch)
    except ToolchainError:
        if hit := _find(root, key, suffix, None, accept):
            return hit
        raise
    if hit := _find(root, key, suffix, toolchain, accept):
        return hit
    folder = _writable_folder(key)
    with locked(folder / LOCK_NAME):
        if hit := _find(folder.parent, key, suffix, toolchain, accept):
            return hit
        product = make(source, toolchain)
        name = products.name_for(product, suffix, toolchain)
        try:
            _publish(folder / name, product)
        except OSError as error:
            folder = _fallback_folder(key, error)
            _publish(folder / name, product)
    return folder / name


def _find(
    root: Path, key: str, suffix: Suffix, toolchain: Toolchain | None, accept: Callable[[bytes], bool]
) -> Path | None:
    with contextlib.suppress(OSError):
        for path in sorted((root / key).iterdir()):
            with contextlib.suppress(OSError):
                if products.may_serve(path.name, suffix, toolchain) and _is_trusted(root, key, path.name):
                    product = path.read_bytes()
                    if products.is_loadable(path.name, product) and accept(product):
                        return path
    return None


def _any(product: bytes) -> bool:
    return True


def _is_trusted(root: Path, *names: str) -> bool:
    if reason := trust.why_untrusted(root, *names):
        warn_once(trust.refusal(reason), topic=f"trust {root}")
    return reason is None


def _publish(path: Path, product: bytes) -> None:
    path.parent.mkdir(_FOLDER_MODE, exist_ok=True)  # it may have been pruned meanwhile
    write_atomically(path, product, _FILE_MODE)


def _writable_folder(key: str) -> Path:
    root = cache_folder()
    try:
        for folder in (*reversed(root.parents), root):
            if not folder.exists():
                folder.mkdir(0o700 if folder == root else _FOLDER_MODE, exist_ok=True)
        if not _is_trusted(root, key):
            return _private_folder(key)
        (root / key).mkdir(_FOLDER_MODE, exist_ok=True)
        tempfile.TemporaryFile(dir=root / key).close()
    except OSError as error:
        return _fallback_folder(key, error)
    return root / key


def _fallback_folder(key: str, cause: OSError) -> Path:
    warn_once(
        f"cannot write to the build cache {cache_folder()} ({cause.strerror}), so kernels will be built again by "
        "the next process. Set OPENGEMM_CACHE to a writable folder."
    )
    return _private_folder(key)


def _private_folder(key: str) -> Path:
    folder = _private_root(os.getpid()) / key
    folder.mkdir(_FOLDER_MODE, exist_ok=True)
    return folder


@functools.cache
def _private_root(process: int) -> Path:
    """A forked child has its own, since its parent's goes when the parent does."""
    lifetime = contextlib.ExitStack()
    atexit.register(lifetime.close)
    return lifetime.enter_context(scratch_folder())

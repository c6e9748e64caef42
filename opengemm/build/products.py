"""The names of cached files. Each says what made the file, for which machine, and what its bytes must be."""

import hashlib
import platform
import re
from typing import Literal, NamedTuple, get_args

from opengemm.build.toolchain import Toolchain

Suffix = Literal[".so", ".ptxas", ".headers", ".unit", ".sim", ".o"]

# A name with no machine is never loaded. It matches so that pruning can delete it.
NAME = re.compile(
    r"(?P<compiler>[0-9a-f]{12})(?:-(?P<host_compiler>[0-9a-f]{12})-(?P<cpu>\w+)-libc(?P<libc>\d+(?:\.\d+)*))?"
    rf"-(?P<checksum>[0-9a-f]{{16}})(?P<suffix>{'|'.join(map(re.escape, get_args(Suffix)))})",
    re.ASCII,
)
_LIBC_SYMBOL_VERSION = re.compile(rb"GLIBC_(\d+(?:\.\d+)*)")


class Machine(NamedTuple):
    cpu: str
    libc: str

    @classmethod
    def here(cls) -> "Machine":
        return cls(platform.machine(), platform.libc_ver()[1] or "0")


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def name_for(product: bytes, suffix: Suffix, toolchain: Toolchain) -> str:
    cpu, libc = Machine.here()
    return f"{toolchain.identity}-{toolchain.host_identity}-{cpu}-libc{libc}-{checksum(product)}{suffix}"


def may_serve(name: str, suffix: Suffix, toolchain: Toolchain | None) -> bool:
    """With no toolchain, any compiler's file will do."""
    parts, here = NAME.fullmatch(name), Machine.here()
    if parts is None or (parts["suffix"], parts["cpu"]) != (suffix, here.cpu):
        return False
    if toolchain is None:
        return True
    if parts["compiler"] != toolchain.identity:
        return False
    # A file from an older system runs here, and that system's host compiler cannot be expected to be ours.
    is_from_older_system = _version(parts["libc"]) < _version(here.libc)
    return is_from_older_system or (parts["libc"], parts["host_compiler"]) == (here.libc, toolchain.host_identity)


def is_loadable(name: str, product: bytes) -> bool:
    """Loading a truncated library kills the process with SIGBUS, hence the checksum."""
    parts, libc = NAME.fullmatch(name), _version(Machine.here().libc)
    if parts is None or parts["checksum"] != checksum(product):
        return False
    return _version(parts["libc"]) <= libc or all(
        _version(needed.decode()) <= libc for needed in _LIBC_SYMBOL_VERSION.findall(product)
    )


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")))

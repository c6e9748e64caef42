"""Which names an emitted entry point can have, so that it compiles and links, from C and from C++."""

import re
from pathlib import Path

C_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# Whole families, which the next compiler or toolkit may add to. The file lists the other names.
RESERVED_FAMILY = re.compile(r"_[_A-Z]\w*|(?:cuda|cu)[A-Z]\w*|CU(?:DA|DART)?_\w*|OPENGEMM_\w*")
RESERVED_NAMES = Path(__file__).with_name("reserved_names.txt")
_COMMENT = re.compile(r"//.*")
_MACRO = re.compile(r"#\s*define\s+(\w+)")
_CALL = re.compile(r"(?<!int )(?<!size_t )\b(\w+)\(")


def require_free_name(name: object) -> None:
    if not (isinstance(name, str) and C_IDENTIFIER.fullmatch(name)):
        raise ValueError(f"name becomes a C function's name, so it takes letters, digits and _ only; got {name!r}")
    if RESERVED_FAMILY.fullmatch(name) or name in RESERVED_NAMES.read_text().split():
        raise _taken(name, "C, C++, their libraries or CUDA")


def require_unused_name(name: str, cu: str) -> None:
    """A kernel's own names are hidden in a namespace, but for its macros and what the entry points call."""
    code = _COMMENT.sub("", cu)
    if name in (*_MACRO.findall(code), *_CALL.findall(code.partition('extern "C"')[2])):
        raise _taken(name, "the kernel's own code")


def _taken(name: str, owner: str) -> ValueError:
    return ValueError(f"name becomes a C function's name, and {name!r} is taken by {owner}; try 'my_{name}'")

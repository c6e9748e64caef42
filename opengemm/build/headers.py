"""Which of the user's headers the compiler reads for a source, and what they hold."""

import json
import os
import re
from pathlib import Path

from opengemm.build.compiler import run_nvcc
from opengemm.build.products import checksum
from opengemm.build.toolchain import Toolchain
from opengemm.codegen.source import LINK_PREFIX, Source

_SYSTEM_FOLDERS = (Path("/usr/include"), Path("/usr/lib"))
_LINK = re.compile(rf"^{LINK_PREFIX}\d+/")
_SPELLING = re.compile(r'include[ \t(]*["<]([^">\n\0]+)')


def list_headers(source: Source, toolchain: Toolchain) -> bytes:
    """Their checksums by name, as JSON. One in `source.folders` is named from there, so the folders may move."""
    rule = os.fsdecode(run_nvcc(source, toolchain, ["-M"])[0])
    read = {line.strip().replace("\\ ", " ") for line in rule.split(" \\\n")[1:]}
    installed = (*_SYSTEM_FOLDERS, toolchain.root / "include", toolchain.root / "targets")
    names = {
        _LINK.sub("", name)
        for name in read
        if _LINK.match(name) or (os.path.isabs(name) and not any(map(Path(name).resolve().is_relative_to, installed)))
    }
    names.update(_SPELLING.findall(source.cu))  # these may be absent now, as for __has_include, and come later
    return json.dumps({name: _checksums(name, source) for name in sorted(names)}).encode()


def is_current(source: Source, listing: bytes) -> bool:
    return all(_checksums(name, source) == checksums for name, checksums in json.loads(listing).items())


def _checksums(name: str, source: Source) -> list[str | None]:
    """In every folder, since a new header may hide the one that was read."""
    paths = [folder / name for folder in source.folders]
    return [checksum(path.read_bytes()) if os.path.isfile(path) else None for path in paths]

"""The text that emit writes and that build takes."""

import hashlib
import io
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from opengemm.files import read_limited

_LOCAL_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"\n]+)"', re.MULTILINE)
_PLAIN_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)


def compile_flags(arch: str) -> tuple[str, ...]:
    # -arch=sm_90a would add a plain sm_90 pass, which rejects wgmma.
    return ("-O3", "-std=c++20", f"-gencode=arch=compute_{arch.removeprefix('sm_')},code={arch}")


def read_text(path: Path) -> str:
    """Reads source as an editor may have saved it: with a byte-order mark, CRLF or stray bytes in comments."""
    return io.TextIOWrapper(io.BytesIO(read_limited(path)), "utf-8-sig", errors="replace").read()


@dataclass(frozen=True)
class Source:
    """One translation unit, with every local header that it includes."""

    cu: str
    arch: str
    headers: Mapping[str, str] = field(default_factory=dict)
    name: str = "kernel.cu"  # what diagnostics call it

    @property
    def flags(self) -> tuple[str, ...]:
        return compile_flags(self.arch)

    @property
    def digest(self) -> str:
        """Holds no path or time, so that a copied cache still hits and a back-dated edit still misses."""
        content = json.dumps([self.cu, sorted(self.headers.items()), self.flags])
        return hashlib.sha256(content.encode()).hexdigest()[:32]

    def write_to(self, folder: Path) -> Path:
        for name, text in {**self.headers, self.name: self.cu}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        return folder / self.name

    @classmethod
    def from_file(cls, path: Path, arch: str) -> "Source":
        """The file as it is now, with the headers in and below its folder that it includes."""
        folder = path.parent.resolve()
        cu = read_text(path)
        headers: dict[str, str] = {}
        pending = [(folder, cu)]
        while pending:
            includer_folder, text = pending.pop()
            for spelling in _LOCAL_INCLUDE.findall(text):
                header = includer_folder / spelling
                if not header.is_file() or Path(spelling).is_absolute():
                    continue  # the compiler finds it on its own path, or says that it cannot
                header = header.parent.resolve() / header.name
                if not header.is_relative_to(folder):
                    raise ValueError(f"{path} includes {spelling!r} from outside its folder; copy the header beside it")
                name = str(header.relative_to(folder))
                if name not in headers:
                    headers[name] = read_text(header)
                    pending.append((header.parent, headers[name]))
        # nvcc passes the file's name through a shell.
        return cls(cu, arch, headers, path.name if _PLAIN_NAME.fullmatch(path.name) else "kernel.cu")

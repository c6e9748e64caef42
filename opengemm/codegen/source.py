"""The text that emit writes and that build takes."""

import hashlib
import json
import os
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from opengemm.files.reading import read_text
from opengemm.spec.gpu import SM120_ARCHS

LINK_PREFIX = "opengemm_folder"
NESTED = "opengemm_inner"


def compile_flags(arch: str, host_optimisation: str = "-O3") -> tuple[str, ...]:
    target = f"{arch}a" if arch in SM120_ARCHS else arch  # only that has their block-scaled mma.sync
    # -arch=sm_90a would add a plain sm_90 pass, which rejects wgmma.
    return (host_optimisation, "-std=c++20", f"-gencode=arch=compute_{target.removeprefix('sm_')},code={target}")


@dataclass(frozen=True)
class Source:
    """One translation unit, and where its headers are."""

    cu: str
    arch: str
    headers: Mapping[str, str] = field(default_factory=dict)  # those that are not on disk
    name: str = "kernel.cu"  # what diagnostics call it
    folders: tuple[Path, ...] = ()  # of a user's file: its own, and then its include folders
    extra_flags: tuple[str, ...] = ()
    is_ours: bool = False  # made of the package's own templates alone

    @classmethod
    def from_file(cls, path: Path, arch: str) -> "Source":
        return cls(read_text(path), arch, name=path.name, folders=(path.parent.resolve(),))

    @property
    def flags(self) -> tuple[str, ...]:
        # Our host code only launches, so optimising it further would just slow the build.
        return (*compile_flags(self.arch, "-O1" if self.is_ours else "-O3"), *self.extra_flags)

    @property
    def time_saving_flags(self) -> tuple[str, ...]:
        """They change nothing in the product. A quarter of nvcc's time goes on <cmath>'s Bessel functions and kin."""
        return ("-D_GLIBCXX_BITS_SPECFUN_H",) * self.is_ours

    @property
    def digest(self) -> str:
        """Holds no path or time, so that a copied cache still hits and a back-dated edit still misses.

        It leaves out the headers in `folders`, which `cache.build_key` adds.
        """
        content = json.dumps([self.cu, sorted(self.headers.items()), self.flags, self.name, len(self.folders)])
        return hashlib.sha256(content.encode()).hexdigest()[:32]

    @property
    def plain_name(self) -> str:
        """The name as the compiler has it: ptxas takes no quote or accent in one."""
        return urllib.parse.quote(os.fsencode(self.name))

    @property
    def include_flags(self) -> list[str]:
        """For a compiler that runs in the folder given to `write_to`."""
        links = [f"{LINK_PREFIX}{number}" for number in range(len(self.folders))]
        return [*(f"-Xcompiler=-iquote,{link}" for link in links[:1]), *(f"-I{link}" for link in links[1:])]

    def write_to(self, folder: Path) -> Path:
        """nvcc passes paths through a shell, so the file and its folders get names of ours."""
        # A quoted #include looks beside the file first. From this deep, "../x.h" cannot reach the temporary folder,
        # where anyone may have put a file of that name.
        inner = folder.joinpath(*[NESTED] * (len(self.folders[0].parts) if self.folders else 0))
        inner.mkdir(parents=True, exist_ok=True)
        for name, text in self.headers.items():
            (inner / name).write_text(text, encoding="utf-8")
        for number, target in enumerate(self.folders):
            (folder / f"{LINK_PREFIX}{number}").symlink_to(target)
        path = inner / ("opengemm_source.cpp" if self.name.endswith(".cpp") else "opengemm_source.cu")
        path.write_text(f'#line 1 "{self.plain_name}"\n{self.cu}', encoding="utf-8")
        return path

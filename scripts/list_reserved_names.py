"""Rewrites the list of names that an emitted entry point cannot have, by asking the compiler and the libraries."""

import re
import subprocess
import tempfile
import textwrap
from pathlib import Path

from opengemm.build.toolchain import find_toolchain
from opengemm.codegen.entry_names import C_IDENTIFIER, RESERVED_FAMILY, RESERVED_NAMES
from opengemm.codegen.source import compile_flags

KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char16_t char32_t char8_t class co_await
co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype default delete do
double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable namespace
new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
return short signed sizeof static static_assert static_cast struct switch template this thread_local throw true try
typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile wchar_t while xor xor_eq
"""
# Of the preprocessor, the program's start, the linker, and the host code that nvcc writes.
UNDECLARED = "defined linux unix main _start _init _fini _end _edata _etext data_start fatbinData"
HEADERS = "cuda.h cuda_bf16.h cuda_fp16.h cuda_fp8.h cuda_runtime.h float.h stddef.h stdint.h string.h type_traits"
LIBRARIES = "libc.so.6 libm.so.6 libgcc_s.so.1 libc_nonshared.a"


def output_of(*command: object) -> str:
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    return finished.stdout + finished.stderr


def library_symbols() -> set[str]:
    """Taking one would compile, and then replace that function in the whole program."""
    paths = (output_of("gcc", f"-print-file-name={name}").strip() for name in LIBRARIES.split())
    tables = (output_of("nm", "-gP", "--defined-only", *["-D"] * (".so" in path), path) for path in paths)
    return {name for table in tables for name in re.findall(r"^(\w+)(?:@\S+)? [A-Za-z] ", table, re.MULTILINE)}


def compiler_names(path: Path, known: set[str]) -> set[str]:
    """The headers' macros, and each other word of theirs that cannot be declared as an entry point."""
    nvcc = [find_toolchain("sm_90a").nvcc, *compile_flags("sm_90a"), path]
    includes = [f"#include <{name}>" for name in HEADERS.split()]
    path.write_text("\n".join(includes))
    taken = known | set(re.findall(r"^#define (\w+)", output_of(*nvcc, "-E", "-Xcompiler=-dM"), re.MULTILINE))
    words = set(C_IDENTIFIER.findall(output_of(*nvcc, "-E", "-Xcompiler=-P")))
    while True:
        names = sorted(word for word in words - taken if not RESERVED_FAMILY.fullmatch(word))
        entries = [f'extern "C" int {name}(const void*, struct CUstream_st*) {{ return 0; }}' for name in names]
        path.write_text("\n".join([*includes, "#line 1", *entries]))
        log = output_of(*nvcc, "-c", "-Xcudafe=--error_limit=100000", "-o", path.with_suffix(".o"))
        lines = re.findall(rf"{path.name}[(:](\d+)[\d):]* error", log)
        if not lines:
            return taken
        taken |= {names[int(line) - 1] for line in lines}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        names = compiler_names(Path(folder, "names.cu"), {*KEYWORDS.split(), *UNDECLARED.split(), *library_symbols()})
    listed = sorted(name for name in names if not RESERVED_FAMILY.fullmatch(name))
    RESERVED_NAMES.write_text(textwrap.fill(" ".join(listed), 120) + "\n")


if __name__ == "__main__":
    main()

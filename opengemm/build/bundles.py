"""Compiles several generated sources in one run of nvcc, half of whose time goes on reading the same headers."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace

from opengemm.build.cache import cached
from opengemm.build.compiler import compile_directly
from opengemm.codegen.render import JIT_ENTRY
from opengemm.codegen.source import Source


def build_bundle(sources: Sequence[Source]) -> None:
    """Each source then has a copy of the one library in the cache, in which its entry is `bundled_entry`."""
    includes = dict.fromkeys(line for each in sources for line in re.findall(r"^#include .*\n", each.cu, re.MULTILINE))
    bundle = replace(sources[0], cu="".join([*includes, *map(_set_apart, sources)]))
    library = functools.cache(functools.partial(compile_directly, bundle))
    for source in sources:
        cached(source, ".so", lambda _, toolchain: library(toolchain))


def bundled_entry(source: Source) -> str:
    return f"{JIT_ENTRY}_{source.digest}"


def _set_apart(source: Source) -> str:
    """Its own includes do nothing, since they have come before."""
    macros = "".join(f"#undef {name}\n" for name in re.findall(r"^#define (\w+)", source.cu, re.MULTILINE))
    return f"namespace k{source.digest[:8]} {{\n{source.cu.replace(JIT_ENTRY, bundled_entry(source))}}}\n{macros}"

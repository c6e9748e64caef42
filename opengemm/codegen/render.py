"""Specialises a kernel's template and wraps it in C entry points.

Jinja's own delimiters collide with PTX and C++, so templates write `${value}` and `//% statement`.
"""

import functools
import re
import shlex
from collections.abc import Mapping, MutableMapping
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import Any

import jinja2

from opengemm.codegen.pruning import pruned
from opengemm.codegen.source import Source, compile_flags
from opengemm.spec.gpu import arch_number
from opengemm.spec.kernel import Config
from opengemm.spec.op import Op
from opengemm.spec.problem import Call, Problem

TEMPLATES = Path(__file__).parent.parent / "templates"
JIT_ENTRY = "opengemm_launch"
WIDTH = 120


def jit_source(op: Op[Any], call: Call[Any], config: Config) -> Source:
    """What `render_pair` gives, less its head and fixed-shape entry. It is the same for every run-time size."""
    values = _values(op, call, config)
    return Source(_render("entry.cu.j2", values, general=JIT_ENTRY, fixed=None), call.problem.arch)


def render_pair(
    op: Op[Any], call: Call[Any], config: Config, entry: str, stem: str, manifest: list[str], pair_mark: str
) -> tuple[str, str]:
    """The texts of `<stem>.cu` and `<stem>.cuh`."""
    values = _values(op, call, config)
    # A name that cannot be spelled in a comment or an #include is left out: it must never become code.
    spellable = stem.isprintable() and not re.search(r'["\\]|\?\?|\*/|/\*', stem)
    shown = stem if spellable else "FILE"
    build = ["nvcc", *compile_flags(call.problem.arch), "-shared", "-Xcompiler", "-fPIC"]
    build += [f"./{shown}.cu" if shown.startswith("-") else f"{shown}.cu", "-o", f"lib{shown}.so"]
    values = dict(  # unlike `update`, this refuses a name that the kernel uses
        **values,
        fixed=entry,
        general=f"{entry}_general",
        header=f"{stem}.cuh" if spellable else None,
        build_line=shlex.join(build),
        manifest=manifest,
        pair_mark=pair_mark,
        contract=op.contract(call),
        fixed_scalars=call.scalars,
        **_targets(op, call.problem),
    )
    return _render("entry.cu.j2", values), _render("entry.cuh.j2", values)


def _values(op: Op[Any], call: Call[Any], config: Config) -> dict[str, Any]:
    kernel = op.kernel_for(call.problem)
    pointers = {name: "void*" if name in op.outputs else "const void*" for name in op.layouts(call)}
    scalars = op.scalar_types(call)
    has_workspace = kernel.needs_workspace(call.problem, config)
    stream = {"stream": "cudaStream_t"}
    return {
        **kernel.context(call.problem, config),
        "problem": call.problem,
        "config": config,
        "kernel_template": kernel.template,
        "has_workspace": has_workspace,
        "leaves_gaps": op.leaves_gaps(call),
        "pointers": pointers,
        "scalars": scalars,
        "workspace_scalars": {name: scalars[name] for name in call.sizes},
        "fixed_parameters": {**pointers, **stream},
        "parameters": {**pointers, **scalars, **({"workspace": "void*"} if has_workspace else {}), **stream},
    }


def _targets(op: Op[Any], problem: Problem) -> dict[str, Any]:
    """Those that have the kernel's instructions: a few exact ones, such as sm_90a, or else all from the oldest on."""
    kernel = op.kernel_for(problem)
    served = [arch for arch in kernel.archs if kernel.refusal(replace(problem, arch=arch)) is None]
    is_exact = all(arch.endswith("a") for arch in served)
    return {
        "exact_targets": [arch_number(arch) for arch in served if is_exact],
        "oldest_target": 90 if arch_number(problem.arch) >= 90 else 80,
    }


def _render(template: str, values: Mapping[str, Any], **more: Any) -> str:
    values = {**values, **more}
    environment = _environment().overlay(loader=_Loader(values))
    return re.sub(r"\n{3,}", "\n\n", environment.get_template(template).render(values))


class _Loader(jinja2.BaseLoader):
    """Gives each template as it is for one set of values."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def load(
        self, environment: jinja2.Environment, name: str, globals: MutableMapping[str, Any] | None = None
    ) -> jinja2.Template:
        text = pruned((TEMPLATES / name).read_text(encoding="utf-8"), self._values)
        return jinja2.Template.from_code(environment, _compiled(name, text), environment.make_globals(globals))


@functools.lru_cache(maxsize=1024)
def _compiled(name: str, text: str) -> CodeType:
    # Jinja's own line statements would swallow the blank lines that follow them.
    return _environment().compile(re.sub(r"^//%(.*\n)", r"<%\1%>", text, flags=re.MULTILINE), name)


def _paste(name: str) -> str:
    """Plain C++ goes in as it is, which spares Jinja from parsing it."""
    return (TEMPLATES / name).read_text(encoding="utf-8").rstrip()


def _wrapped(opening: str, items: list[str], closing: str) -> str:
    """`opening(items...)closing`, broken into aligned lines where it would be too wide."""
    indent = " " * (len(opening) + 1) if len(opening) < WIDTH // 2 else "    "
    lines = [f"{opening}("]
    for number, item in enumerate(items, 1):
        text = item + ("," if number < len(items) else f"){closing}")
        if len(lines[-1]) + 1 + len(text) > WIDTH:
            lines.append(indent + text)
        else:
            lines[-1] += text if number == 1 else f" {text}"
    return "\n".join(lines)


def _declare(opening: str, parameters: Mapping[str, str], closing: str) -> str:
    return _wrapped(opening, [f"{kind} {name}" for name, kind in parameters.items()], closing)


def _spell(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined,
        variable_start_string="${",
        variable_end_string="}",
        block_start_string="<%",
        block_end_string="%>",
        comment_start_string="<#",
        comment_end_string="#>",
        keep_trailing_newline=True,
        optimized=False,  # folding constants takes longer than one rendering saves
        finalize=_spell,
    )
    environment.globals.update(paste=_paste, declare=_declare, wrapped=_wrapped)
    return environment

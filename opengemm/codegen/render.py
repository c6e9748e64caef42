"""Specialises a kernel's template and wraps it in C entry points.

Jinja's own delimiters collide with PTX and C++, so templates write `${value}`, `//% statement` and `//# comment`.
"""

import functools
import itertools
import re
import shlex
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from opengemm.codegen.source import Source, compile_flags
from opengemm.spec.gpu import arch_number
from opengemm.spec.kernel import Config
from opengemm.spec.op import Op
from opengemm.spec.problem import Call, Problem

TEMPLATES = Path(__file__).parent.parent / "templates"
JIT_ENTRY = "opengemm_launch"
WIDTH = 120
_SHARED_FOLDERS = ("device/", "skeletons/")  # whose files know nothing of the kernel that pastes them


def jit_source(op: Op[Any], call: Call[Any], config: Config) -> Source:
    """What `render_pair` gives, less its head and fixed-shape entry. It is the same for every run-time size."""
    values = _values(op, call, config)
    cu = _render(op, "entry.cu.j2", values, general=JIT_ENTRY, fixed=None)
    return Source(cu, call.problem.arch, is_ours=op.templates is None)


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
        definition=op.definition(),
        pair_mark=pair_mark,
        contract=op.contract(call),
        fixed_scalars=call.scalars,
        **_targets(op, call.problem),
    )
    return _render(op, "entry.cu.j2", values), _render(op, "entry.cuh.j2", values)


def render_together(kernels: Sequence[tuple[Op[Any], Call[Any], Config]]) -> tuple[str, list[dict[str, Any]]]:
    """For one file: the helpers that the kernels can share, and each kernel's values, with the rest of its `text`."""
    contexts = [_values(*each) for each in kernels]
    asked: list[dict[str, Any]] = [{} for _ in kernels]
    for (op, *_), values, pasted in zip(kernels, contexts, asked, strict=True):
        _render(op, values["kernel_template"], values, pasted)
    shared = {name: values for pasted in asked for name, values in pasted.items() if name.startswith(_SHARED_FOLDERS)}
    shared = {name: values for name, values in shared.items() if all(x.get(name, values) == values for x in asked)}
    # A helper may need any that came before it.
    while late := {name for pasted in asked for name in itertools.dropwhile(shared.__contains__, pasted)} & set(shared):
        shared = {name: values for name, values in shared.items() if name not in late}
    hoisted: dict[str, Any] = {}
    helpers = _render(kernels[0][0], "helpers.j2", {"helpers": shared}, hoisted)
    for (op, *_), values in zip(kernels, contexts, strict=True):
        values["text"] = _render(op, values["kernel_template"], values, dict(hoisted))
    return helpers, contexts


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
        "kernel_template": kernel.template(call.problem, config),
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


def _render(
    op: Op[Any], template: str, values: Mapping[str, Any], before: dict[str, Any] | None = None, **more: Any
) -> str:
    """`before` has the files that are pasted already, with their parameters, and gains this template's."""
    environment, pasted = _environment(op.templates), {} if before is None else before

    def paste(name: str, **parameters: Any) -> str:
        """A file of helpers, the first time that it is asked for. It sees these parameters, and no other values."""
        if name in pasted:
            return ""
        pasted[name] = parameters
        return environment.get_template(name).render(parameters, paste=paste)

    try:
        return re.sub(r"\n{3,}", "\n\n", environment.get_template(template).render(values, paste=paste, **more))
    except jinja2.TemplateError as error:
        if op.templates is None:
            raise
        # Jinja puts the templates' own lines into the traceback.
        places = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.endswith(".py")]
        where = f"{places[-1].filename}, line {places[-1].lineno}" if places else f"the template of {op.name}"
        raise ValueError(f"{where}: {error.message}") from None


class _Loader(jinja2.FileSystemLoader):
    def get_source(self, environment: jinja2.Environment, template: str) -> tuple[str, str, Callable[[], bool]]:
        text, path, is_current = super().get_source(environment, template)
        # Jinja's own line statements would swallow the blank lines that follow them.
        text = re.sub(r"(?m)^//([%#])(.*\n)", r"<\1\2\1>", text)
        text = re.sub(r"\$\{(?=[-+])", "${ ", text)  # or Jinja would take the sign for a rule about white space
        return text, path, is_current


def _wrapped(opening: str, items: list[str], closing: str) -> str:
    """`opening(items...)closing`, broken into aligned lines where it would be too wide."""
    if not items:
        return f"{opening}(){closing}"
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
def _environment(own_folder: Path | None) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=_Loader([own_folder, TEMPLATES] if own_folder else TEMPLATES),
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
    environment.globals.update(declare=_declare, wrapped=_wrapped)
    return environment

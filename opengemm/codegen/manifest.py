"""The lines at the head of an emitted file that say what it computes, so that it can be run and checked later."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opengemm.codegen.entry_names import C_IDENTIFIER
from opengemm.files.reading import read_text
from opengemm.spec.fields import format_fields, from_fields, parse_fields, to_fields, whole_number
from opengemm.spec.gpu import parse_arch
from opengemm.spec.kernel import Config
from opengemm.spec.op import FOR_OWN_OPERATORS, Op
from opengemm.spec.problem import Call

VERSION = 1
_UNSEALED = "checksum=00000000"
_CHECKSUM = re.compile(r"checksum=\w{8}")
_PAIR_MARK = re.compile(r"\bpair=(\w+)")
_STEP = re.compile(r"^[ \t]*//[ \t]*step:(.*)$", re.MULTILINE)
_INCLUDED_HEADER = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"\n]+\.cuh)"', re.MULTILINE)


@dataclass(frozen=True)
class Manifest:
    op: Op[Any]
    call: Call[Any]
    entry: str


def manifest_lines(manifest: Manifest, config: Config) -> list[str]:
    about = f"version={VERSION} op={manifest.op.name} entry={manifest.entry} pair={pair_mark(manifest, config)}"
    return [f"opengemm: {about} {_UNSEALED}", *_description(manifest, config)]


def pair_mark(manifest: Manifest, config: Config) -> str:
    """Both halves carry it, whatever else is edited in them, and no other kernel's do."""
    facts = [manifest.op.name, manifest.entry, *_description(manifest, config)]
    return f"0x{hashlib.sha256(' '.join(facts).encode()).hexdigest()[:8]}"


def seal(text: str) -> str:
    """Fills in the checksum, by which a later emit sees whether the file was edited."""
    unsealed = _CHECKSUM.sub(_UNSEALED, text, count=1)
    return unsealed.replace(_UNSEALED, f"checksum={hashlib.sha256(unsealed.encode()).hexdigest()[:8]}", 1)


def is_sealed(data: bytes) -> bool:
    """Whether it is, to the byte, what was emitted."""
    text = data.decode(errors="replace")
    return was_emitted(text) and seal(text).encode() == data


def was_emitted(text: str) -> bool:
    """Whether it has an emitted file's head, edited since or not."""
    return _CHECKSUM.search(_line(text, "opengemm") or "") is not None


class _UnknownOperator(Exception):
    pass


def read_manifest(path: Path, ops: Mapping[str, Op[Any]]) -> Manifest:
    text = read_text(path)
    if _line(text, "opengemm") is None:
        raise ValueError(f"{path} was not emitted by opengemm, or has lost the `// opengemm:` line of its head")
    try:
        manifest = _parse(text, ops)
    except _UnknownOperator as error:
        raise ValueError(f"the head of {path} is damaged, or its operator is not loaded: {error}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"the head of {path} is damaged: {error}. Restore it from a newly emitted file.") from None
    _require_own_header(path, text)
    return manifest


def recorded_knobs(path: Path) -> dict[str, Any]:
    """The `// config:` line, which edits may have left behind or spoiled."""
    try:
        return parse_fields(_line(read_text(path), "config") or "")
    except ValueError:
        return {}


def _description(manifest: Manifest, config: Config) -> list[str]:
    return [
        f"problem: {format_fields(to_fields(manifest.call.problem))}",
        f"call: {format_fields(manifest.call.scalars)}",
        f"config: {config}",
    ]


def _require_own_header(path: Path, text: str) -> None:
    """It may include other pairs' headers beside its own, or none at all."""
    included = (path.parent / name for name in _INCLUDED_HEADER.findall(text))
    headers = {header: read_text(header) for header in included if os.path.isfile(header)}
    kernels = {header: _which_kernel(each) for header, each in headers.items() if was_emitted(each)}
    if kernels and _which_kernel(text) not in kernels.values():
        raise ValueError(
            f"{path} and its header {next(iter(kernels))} were emitted for different kernels, as when an emit is "
            "interrupted or only one half is copied. Emit the pair again, or restore the header that belongs to it."
        )


def _which_kernel(text: str) -> list[str]:
    """A pair with no mark is known by the lines of its head that must not be edited."""
    about = _line(text, "opengemm") or ""
    lines = (_CHECKSUM.sub("", about), _line(text, "problem"), _line(text, "call"))
    return _PAIR_MARK.findall(about) or [word for line in lines for word in (line or "").split()]


def _parse(text: str, ops: Mapping[str, Op[Any]]) -> Manifest:
    def fields(label: str) -> dict[str, Any]:
        line = _line(text, label)
        if line is None:
            raise ValueError(f"it has no `// {label}:` line")
        return parse_fields(line)

    about = fields("opengemm")
    if about.get("version") != VERSION:
        raise ValueError(f"it has version={about.get('version')}, and this opengemm reads version {VERSION}")
    if about.get("op") not in ops:
        raise _UnknownOperator(f"op={about.get('op')} is not one of {', '.join(ops)}. {FOR_OWN_OPERATORS}")
    if not C_IDENTIFIER.fullmatch(str(about.get("entry", ""))):
        raise ValueError(f"entry={about.get('entry')} is not a C name")
    op = ops[about["op"]].defined_by(_STEP.findall(text))
    problem = from_fields(op.problem_type, fields("problem"), "problem")
    if parse_arch(problem.arch) != problem.arch:
        raise ValueError(f"arch={problem.arch} should be {parse_arch(problem.arch)}")

    typical = op.typical_call(problem)
    given = fields("call") if typical.scalars else {}
    if set(given) != set(typical.scalars):
        raise ValueError(f"its call should give {', '.join(typical.scalars)}")

    def like(examples: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: float(given[name])
            if type(example) is float
            else whole_number(
                name, given[name], smallest=0 if name in typical.sizes or name.endswith("_stride") else -(2**63)
            )
            for name, example in examples.items()
        }

    call = Call(problem, like(typical.sizes), like(typical.others))
    op.bind(problem.arch, op.layouts(call), **op.options_of(call))  # it must be one that a caller could have made
    return Manifest(op, call, about["entry"])


def _line(text: str, label: str) -> str | None:
    match = re.search(rf"^[ \t]*//[ \t]*{label}:(.*=.*)$", text, re.MULTILINE)
    return match[1] if match else None

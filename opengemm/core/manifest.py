"""The lines at the head of an emitted file that say what it computes, so that it can be run and checked later."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opengemm.core.fields import format_fields, from_fields, parse_fields, to_fields, whole_number
from opengemm.core.gpu import parse_arch
from opengemm.core.op import Call, Config, Op
from opengemm.files import read_text

VERSION = 1
C_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_UNSEALED = "checksum=00000000"
_CHECKSUM = re.compile(r"checksum=\w{8}")


@dataclass(frozen=True)
class Manifest:
    op: Op[Any]
    call: Call[Any]
    entry: str


def manifest_lines(manifest: Manifest, config: Config) -> list[str]:
    return [
        f"opengemm: version={VERSION} op={manifest.op.name} entry={manifest.entry} {_UNSEALED}",
        f"problem: {format_fields(to_fields(manifest.call.problem))}",
        f"call: {format_fields(manifest.call.scalars)}",
        f"config: {config}",
    ]


def seal(text: str) -> str:
    """Fills in the checksum, by which a later emit sees whether the file was edited."""
    unsealed = _CHECKSUM.sub(_UNSEALED, text, count=1)
    return unsealed.replace(_UNSEALED, f"checksum={hashlib.sha256(unsealed.encode()).hexdigest()[:8]}", 1)


def was_emitted(text: str) -> bool:
    return _line(text, "opengemm") is not None


def read_manifest(path: Path, ops: Mapping[str, Op[Any]]) -> Manifest:
    text = read_text(path)
    if not was_emitted(text):
        raise ValueError(f"{path} was not emitted by opengemm, or has lost the `// opengemm:` line of its head")
    try:
        return _parse(text, ops)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the head of {path} is damaged: {error}. Restore it from a newly emitted file.") from None


def recorded_knobs(path: Path) -> dict[str, Any]:
    """The `// config:` line, which edits may have left behind or spoiled."""
    try:
        return parse_fields(_line(read_text(path), "config") or "")
    except ValueError:
        return {}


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
        raise ValueError(f"op={about.get('op')} is not one of {', '.join(ops)}")
    if not C_IDENTIFIER.fullmatch(str(about.get("entry", ""))):
        raise ValueError(f"entry={about.get('entry')} is not a C name")
    op = ops[about["op"]]
    problem = from_fields(op.problem_type, fields("problem"), "problem")
    if parse_arch(problem.arch) != problem.arch:
        raise ValueError(f"arch={problem.arch} should be {parse_arch(problem.arch)}")

    typical, given = op.typical_call(problem), fields("call")
    if set(given) != set(typical.scalars):
        raise ValueError(f"its call should give {', '.join(typical.scalars)}")

    def like(examples: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: float(given[name])
            if type(example) is float
            else whole_number(name, given[name], smallest=-(2**63) if name in op.option_names else 0)
            for name, example in examples.items()
        }

    call = Call(problem, like(typical.sizes), like(typical.others))
    op.bind(problem.arch, op.layouts(call), **op.options_of(call))  # it must be one that a caller could have made
    return Manifest(op, call, about["entry"])


def _line(text: str, label: str) -> str | None:
    match = re.search(rf"^[ \t]*//[ \t]*{label}:(.*=.*)$", text, re.MULTILINE)
    return match[1] if match else None

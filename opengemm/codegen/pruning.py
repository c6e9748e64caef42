"""Drops the branches of a template that a plain flag rules out, before Jinja sees them.

Jinja's compile time grows with the number of tags, taken or not, and is most of a process's first emit. The rendered
text is the same with and without this.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_BRANCH = re.compile(r"//% *(if|elif|else|endif)\b *(.*)")
_FLAG = re.compile(r"(not )?(\w+)((?:\.\w+)*)")


@dataclass
class _Chain:
    """An if, with its elifs and its else."""

    decided: bool  # no later branch can be taken
    keeps_text: bool = False
    left_to_jinja: bool = False


def pruned(template: str, values: Mapping[str, Any]) -> str:
    """A template may not set a name that `values` has."""
    lines, chains = [], [_Chain(decided=True, keeps_text=True)]
    for line in template.splitlines(keepends=True):
        match = _BRANCH.match(line)
        if match and match[1] == "if":
            chains.append(_Chain(decided=not chains[-1].keeps_text))
        chain = chains[-1]
        if chain.left_to_jinja or (chain.keeps_text and not match):
            lines.append(line)
        elif match and match[1] != "endif":
            taken = not chain.decided and (match[1] == "else" or _truth(match[2], values))
            chain.keeps_text, chain.decided = taken is not False, chain.decided or taken is not False
            if taken is None:
                chain.left_to_jinja = True
                lines.append(f"//% if {match[2]}\n")
        if match and match[1] == "endif":
            chains.pop()
    return "".join(lines)


def _truth(condition: str, values: Mapping[str, Any]) -> bool | None:
    """None unless the condition is just a value or an attribute of one, or its negation."""
    match = _FLAG.fullmatch(condition)
    if match is None or match[2] not in values:
        return None
    value = values[match[2]]
    for name in match[3].split(".")[1:]:
        value = value[name] if isinstance(value, dict) else getattr(value, name)
    return bool(value) != bool(match[1])

"""What `accelerate` took, and what it left to torch."""

import collections
import textwrap

from torch.nn import Module

from opengemm.nn.swapping import by_reason

_WIDTH = 120


class Report:
    def __init__(self, names: dict[Module, str]) -> None:
        self.names = names  # of the modules that are not skipped
        self.taken: dict[str, set[Module]] = collections.defaultdict(set)
        self.left: dict[Module, str] = {}
        self.remarks: list[str] = []  # on what is left, but is no module

    def take(self, module: Module, part: str) -> None:
        self.taken[part].add(module)
        self.left.pop(module, None)

    def __str__(self) -> str:
        reasons = by_reason({self.names[module]: reason for module, reason in self.left.items()})
        rows = [("took", f"{len(modules)} x {part}") for part, modules in self.taken.items()]
        rows += [("left", text) for text in (*(f"{why}: {names}" for why, names in reasons), *self.remarks)]
        indent = {"subsequent_indent": " " * 10, "break_on_hyphens": False}
        return "\n".join(textwrap.fill(f"  {verb}  {text}", _WIDTH, **indent) for verb, text in rows)  # type: ignore[arg-type]

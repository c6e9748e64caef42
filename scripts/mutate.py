"""Measures `opengemm check` by mutation: edits emitted files at random, and counts the edits that it refuses.

    python scripts/mutate.py emitted/*.cu --count 10 --seed 0 --survivors survivors

An edit counts only if the file still compiles, to other code than before. A survivor is either harmless or a gap in
the checker; each is written to a folder of its own, to be read or run on a GPU.
"""

import argparse
import collections
import contextlib
import io
import json
import random
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from opengemm.build.compiler import BuildError
from opengemm.build.source import Source
from opengemm.cli import main as opengemm
from opengemm.core.emitted import EmittedKernel
from opengemm.ops.registry import OPS
from opengemm.sim.host.build import build

_SWAPS = {"+": "-", "-": "+", "*": "+", "/": "%", "%": "/", "&&": "||", "||": "&&", "==": "!=", "!=": "==", "^": "|"}
_BOUNDS = {"<": "<=", "<=": "<", ">": ">=", ">=": ">"}
_NOT_CODE = re.compile(r'//.*|"[^"\n]*"|^ *(#|static_assert).*', re.MULTILINE)
_STATEMENT = r"(?<= )(?:[\w.\[\]]|->)*(?:{})\w*(?:<[^;<>]*>)?\([^;{{}}]*\)(?=;)"
# Line numbers, debugging data, and the hash of the source in the names of its anonymous namespace.
_NOT_INSTRUCTIONS = re.compile(r"\.(loc|file)\b.*|\.section[^}]*|(_GLOBAL__N__|_INTERNAL_)\w+")

# For each kind of edit, what it looks for, and what it puts there.
EDITS: dict[str, tuple[str, Callable[[str], str]]] = {
    "constant": (r"(?<![\w.])\d+(?![\w.'])", lambda number: str(int(number) + 1)),
    "index": (r"(?<=[\w\]]\[)[a-z][\w. ]*(?=\])", lambda _: "0"),
    "bound": (r"(?<= )[<>]=?(?= )", _BOUNDS.__getitem__),
    "operator": (r"(?<= )(?:[-+*/%^]|&&|\|\||[=!]=)(?= )", _SWAPS.__getitem__),
    "barrier": (_STATEMENT.format("sync|wait|arrive|commit"), lambda _: "(void)0"),
    "fence": (_STATEMENT.format("fence|publish"), lambda _: "(void)0"),
    "store": (_STATEMENT.format("store|write"), lambda _: "(void)0"),
}


class Mutant(NamedTuple):
    kind: str
    line: int
    text: str  # of the whole file

    def __str__(self) -> str:
        return f"{self.kind} at line {self.line}: {self.text.splitlines()[self.line - 1].strip()}"


def mutants(text: str, seed: int) -> Iterator[Mutant]:
    """Every edit once. Kinds take turns, so that the rare ones are tried too."""
    code, draw = _NOT_CODE.sub(lambda match: " " * len(match[0]), text), random.Random(seed)
    places = {kind: list(re.finditer(pattern, code)) for kind, (pattern, _) in EDITS.items()}
    while kinds := [kind for kind, found in places.items() if found]:
        for kind in draw.sample(kinds, len(kinds)):
            match = places[kind].pop(draw.randrange(len(places[kind])))
            edited = text[: match.start()] + EDITS[kind][1](match[0]) + text[match.end() :]
            yield Mutant(kind, text.count("\n", 0, match.start()) + 1, edited)


def verdicts(path: Path, seed: int, survivors: Path | None = None) -> Iterator[tuple[Mutant, str]]:
    """Each mutant that changes the code, with "survived", "unchecked" or the kind of its first fault."""
    arch = EmittedKernel.read(path, OPS).manifest.call.problem.arch
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copy(path, folder))
        shutil.copy(path.with_suffix(".cuh"), folder)
        original = _device_code(copy, arch)
        for mutant in mutants(path.read_text(), seed):
            copy.write_text(mutant.text)
            try:
                if _device_code(copy, arch) == original and not _is_host_code(mutant):
                    continue
            except BuildError:
                continue
            verdict = _verdict(copy, seed)
            if verdict == "survived" and survivors:
                shutil.copytree(folder, survivors / f"{path.stem}_{mutant.line}_{mutant.kind}", dirs_exist_ok=True)
            yield mutant, verdict


def _device_code(path: Path, arch: str) -> str:
    return _NOT_INSTRUCTIONS.sub("", build(Source.from_file(path, arch)).ptx)


def _is_host_code(mutant: Mutant) -> bool:
    heading = next(line for line in reversed(mutant.text.splitlines()[: mutant.line]) if re.match(r"\w", line))
    return heading.startswith(("cudaError_t", "size_t", "extern"))


def _verdict(path: Path, seed: int) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()):
        exit_code = opengemm(["check", str(path), "--seed", str(seed), "--json"])
    if exit_code != 1:
        return "unchecked" if exit_code else "survived"
    return str(json.loads(output.getvalue())["results"][0]["faults"][0]["kind"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, help="emitted .cu files")
    parser.add_argument("--count", type=int, default=10, help="mutants of each file")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--survivors", type=Path, help="a folder for them")
    arguments = parser.parse_args()
    counts: collections.Counter[str] = collections.Counter()
    for path in arguments.files:
        found = verdicts(path, arguments.seed, arguments.survivors)
        for _, (mutant, verdict) in zip(range(arguments.count), found, strict=False):
            print(f"{verdict:<13} {path.name}, {mutant}", flush=True)
            counts[verdict] += 1
    caught = counts.total() - counts["survived"] - counts["unchecked"]
    print(f"{caught} of {counts.total()} caught; {counts['survived']} survived, {counts['unchecked']} unchecked")


if __name__ == "__main__":
    main()

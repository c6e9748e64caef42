"""Measures `opengemm check` by mutation: edits emitted files at random, and counts the edits that it refuses.

    python scripts/mutate.py --count 300 --survivors survivors

With no files it takes small sizes of the kernels in emitted/, and of a few others.
An edit counts only if the file still compiles, to other code than before. A survivor is either harmless or a gap in
the checker; each is written to a folder of its own, to be read or run on a GPU.
"""

import argparse
import collections
import contextlib
import io
import itertools
import json
import multiprocessing
import random
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from opengemm.build.compiler import BuildError
from opengemm.cli import check
from opengemm.cli import main as opengemm
from opengemm.cli.isolated import TransparentWorker
from opengemm.codegen.source import Source
from opengemm.dispatch.emitted import EmittedKernel
from opengemm.ops.registry import OPS
from opengemm.sim.host.build import build
from opengemm.verify.worker import serve

_PAIR = "cluster_m=2,pair=true"
_FEW_ROWS = "block_m=16,swap_ab=true,stream_b=true"
SMALL_FILES = {
    "sm90_bf16": "sm_90a --shape 2304 264 384 --config block_m=128,block_n=128,stages=6,cluster_n=2,alternate=true",
    "sm90_decode": f"sm_90a --shape 16 264 3584 --out-dtype bf16 --config {_FEW_ROWS},block_n=64,stages=22,split_k=2,"
    "prefetch=8,multipliers=1",
    "sm90_e4m3_blocks": "sm_90a --dtype e4m3 --shape 512 384 1024 --scales block --out-dtype bf16 "
    "--config block_m=256,block_n=128,stages=4,cluster_n=2",
    "sm90_grouped_swiglu": "sm_90a --op grouped_gemm --shape 400 272 640 8 --activation swiglu "
    "--config block_m=64,block_n=128,stages=8,alternate=true,stream_b=true",
    "sm90_groups_along_k": "sm_90a --op gemm_dynamic_k --shape 200 136 700 --groups 4 "
    "--config block_m=128,block_n=128,stages=4",
    "sm80_bias_gelu": "sm_80 --shape 300 264 256 --bias --activation gelu --out-dtype bf16 "
    "--config block_m=128,block_n=128,stages=2",
    "sm100_bf16": f"sm_100a --shape 768 504 640 --config block_m=128,block_n=240,stages=7,{_PAIR}",
    "sm100_nvfp4": f"sm_100a --dtype nvfp4 --shape 256 400 2048 --config block_m=128,block_n=192,stages=6,{_PAIR}",
    "sm90_rms_norm": "sm_90a --op rms_norm --shape 16 4096 --config row_threads=256",
    "sm90_swiglu": "sm_90a --op swiglu --shape 16 3584 --config threads=256",
    "sm90_rope": "sm_90a --op rope --shape 24 32 8 128 1 1 --set k=true positions=true --config threads=128,slots=2",
    "sm90_flash_attn": "sm_90a --op flash_attn --shape 400 400 4 2 128 1 --set causal=true "
    "--config held_rows=128,key_step=176,stages=2,persistent=true",
    "sm80_paged_decode": "sm_80 --op paged_attn_decode --shape 4 24 16 8 2 64 96",
}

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


class ForkedProcess:
    """What a worker needs of a Popen."""

    def __init__(self, *arguments: str) -> None:
        self._process = multiprocessing.get_context("fork").Process(target=serve, args=arguments)
        self._process.start()
        self.kill, self.wait = self._process.kill, self._process.join

    @property
    def returncode(self) -> int | None:
        return self._process.exitcode


class ForkedWorker(TransparentWorker):
    """Importing torch again would take as long as the rest of a small check."""

    def _start(self, descriptor: int) -> Any:
        return ForkedProcess(str(descriptor), "cpu")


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
    return heading.startswith(("cudaError_t", "size_t", "extern", "struct Launch", "struct Workspace"))


def _verdict(path: Path, seed: int) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()):
        exit_code = opengemm(["check", str(path), "--seed", str(seed), "--json"])
    if exit_code != 1:
        return "unchecked" if exit_code else "survived"
    return str(json.loads(output.getvalue())["results"][0]["faults"][0]["kind"])


def _emit_small_files(folder: Path) -> list[Path]:
    for name, flags in SMALL_FILES.items():
        with contextlib.redirect_stdout(io.StringIO()):
            if status := opengemm(["emit", "--arch", *flags.split(), "--file", str(folder / name)]):
                raise SystemExit(status)
    return [folder / f"{name}.cu" for name in SMALL_FILES]


def _in_turns(files: list[Path], seed: int, survivors: Path | None) -> Iterator[tuple[Path, Mutant, str]]:
    for path in files:
        if (verdict := _verdict(path, seed)) != "survived":
            raise SystemExit(f"{path} does not pass as it is ({verdict}), so its mutants would show nothing")
    waiting = collections.deque((path, verdicts(path, seed, survivors)) for path in files)
    while waiting:
        path, found = waiting.popleft()
        if judged := next(found, None):
            yield path, *judged
            waiting.append((path, found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="emitted .cu files")
    parser.add_argument("--count", type=int, default=60, help="mutants in all; the files take turns")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--survivors", type=Path, help="a folder for them")
    arguments = parser.parse_args()
    counts: collections.Counter[str] = collections.Counter()
    torch.set_num_threads(1)  # neither its threads nor CUDA survive a fork
    worker = TransparentWorker if torch.cuda.is_available() else ForkedWorker
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(check, "TransparentWorker", worker):
        found = _in_turns(arguments.files or _emit_small_files(Path(folder)), arguments.seed, arguments.survivors)
        for path, mutant, verdict in itertools.islice(found, arguments.count):
            print(f"{verdict:<13} {path.name}, {mutant}", flush=True)
            counts[verdict] += 1
    caught = counts.total() - counts["survived"] - counts["unchecked"]
    print(f"{caught} of {counts.total()} caught; {counts['survived']} survived, {counts['unchecked']} unchecked")


if __name__ == "__main__":
    main()

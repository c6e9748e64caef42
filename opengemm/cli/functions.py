"""`--function`: a user's torch function, as the operator that a command is about."""

import argparse
import functools
import inspect
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opengemm.cli import requests
from opengemm.expr.text import TYPE_NAMES
from opengemm.formats.elements import canonical_name
from opengemm.fusion.as_reference import WithFunction
from opengemm.fusion.exporting import Choice, launches_of, program_of
from opengemm.fusion.function import Fused, FusedModule
from opengemm.fusion.specialising import Specialiser
from opengemm.ops.fused.launches import Launch
from opengemm.spec.fields import parse_fields
from opengemm.spec.problem import Call
from opengemm.workloads.shapes import parse_shape, words_of

_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


class Function(NamedTuple):
    specialiser: Specialiser
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    gradient: bool

    def program(self, arch: str, choose: Choice | None = None) -> tuple[WithFunction, Call[Any]]:
        program, call, _, traced = program_of(self.specialiser, self.args, self.kwargs, arch, self.gradient, choose)
        return WithFunction(program, traced, (self.args, self.kwargs)), call

    def launches(self, arch: str) -> list[Launch]:
        return launches_of(self.specialiser, self.args, self.kwargs, arch, self.gradient)


def add_function_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "a torch function", "Give one --shape for each tensor argument, and other arguments with --set."
    )
    group.add_argument("--function", metavar="FILE.py:NAME", help="a function or module for og.fuse, in place of --op")
    group.add_argument("--gradient", action="store_true", help="with its backward pass")


def requested_function(arguments: argparse.Namespace, device: torch.device | None = None) -> Function | None:
    """A module's tensors, and the file's own example inputs, are moved to `device`."""
    if arguments.function is None:
        if arguments.gradient:
            raise ValueError("--gradient is for --function")
        return None
    others = ("suite", "config", "emitted", "file" * (arguments.command != "emit"), "reference", *requests.GEMM_FLAGS)
    if given := [name for name in others if getattr(arguments, name, None)] + ["op"] * (arguments.op != "gemm"):
        raise ValueError(
            f"--function fixes its own kernels, so drop {requests.flag(given[0]).replace('--emitted', 'FILE')}"
        )
    file, _, name = arguments.function.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError(f"--function takes a Python file and a name, as in mine.py:norm; got {arguments.function!r}")
    if not (path := Path(file).expanduser()).is_file():
        raise FileNotFoundError(f"--function names {file}, which is not a file")
    sys.path.insert(0, str(path.parent.resolve()))  # as when Python runs the file
    names = _users(f"{file}", lambda: runpy.run_path(str(path)))
    if not callable(function := names.get(name)):
        raise ValueError(f"--function: {file} has no function or module {name}")
    if inspect.isclass(function):
        function = _users(f"{name}()", lambda: function(*names.get("get_init_inputs", tuple)()).eval())
    while isinstance(function, Fused | FusedModule):
        function = function.function if isinstance(function, Fused) else function._fused.function

    dtypes = [_dtype(word) for words in arguments.dtype or [] for word in words.split(",") if word]
    floats = next((dtype for dtype in dtypes if dtype.is_floating_point), None)
    if arguments.shape:
        args = _tensors(arguments.shape, dtypes or [torch.bfloat16])
        floats = floats or torch.bfloat16
    elif "get_inputs" in names:
        args = [_moved(each, floats, device) for each in _users("get_inputs()", names["get_inputs"])]
    else:
        raise ValueError(f"give a --shape for each tensor that {name} takes, or define get_inputs() in {file}")
    if isinstance(function, nn.Module):
        function.to(device, floats)
    kwargs = parse_fields(" ".join(arguments.set or []))
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(f"{name} does not take {len(args)} tensors and {kwargs or 'no --set'}: {error}") from None
    return Function(Specialiser(function), args, kwargs, arguments.gradient)


def _users(what: str, code: Callable[[], Any]) -> Any:
    try:
        return code()
    except (Exception, SystemExit) as error:
        raise ValueError(f"--function: {what} raised {error!r}") from None


def _dtype(word: str) -> torch.dtype:
    name = word.lower() if word.lower() in _TYPES else canonical_name("--dtype", word)
    if name not in _TYPES:
        raise ValueError(f"with --function, --dtype takes {', '.join(_TYPES)}; got {word!r}")
    return _TYPES[name]


def _tensors(shapes: Sequence[Sequence[str]], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    if len(dtypes) not in (1, len(shapes)):
        raise ValueError(f"--dtype takes one type, or one for each of the {len(shapes)} shapes; got {len(dtypes)}")
    texts = [" ".join(words) for words in shapes]
    sizes = [parse_shape(text, ["size"] * len(words_of(text))) for text in texts]
    empty = functools.partial(torch.empty, device="meta")
    return [empty(shape, dtype=dtypes[place % len(dtypes)]) for place, shape in enumerate(sizes)]


def _moved(value: Any, floats: torch.dtype | None, device: torch.device | None) -> Any:
    return value.to(device, floats if value.is_floating_point() else None) if isinstance(value, Tensor) else value

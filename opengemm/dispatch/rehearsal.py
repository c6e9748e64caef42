"""A dry run, which finds out what kernels some code needs. Calls are validated, launch nothing, and give zeros."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from opengemm.spec.op import Op
from opengemm.spec.problem import Call, Problem


@dataclass
class Rehearsal:
    is_blank: bool = False  # whether the weights are memory that was never written, and should not be read
    calls: dict[tuple[Problem, object], tuple[Op[Any], Call[Any]]] = field(default_factory=dict)
    recipes: dict[Any, Any] = field(default_factory=dict)  # which no real call may find


_active: contextvars.ContextVar[Rehearsal | None] = contextvars.ContextVar("rehearsal", default=None)
current_rehearsal = _active.get


@contextlib.contextmanager
def rehearsing(is_blank: bool = False) -> Iterator[Rehearsal]:
    """A call that has run before is launched as usual, and is not listed."""
    token = _active.set(rehearsal := Rehearsal(is_blank))
    try:
        with torch.autograd.set_multithreading_enabled(False):  # a backward pass stays in this thread
            yield rehearsal
    finally:
        _active.reset(token)

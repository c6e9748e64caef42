"""What a fused function shows of itself without running: its kernels, and their source."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opengemm.dispatch.emit import Destination, emit_pair, target_gpu
from opengemm.fusion.arguments import flattened
from opengemm.fusion.partition import partition
from opengemm.fusion.passes import cut_of
from opengemm.fusion.specialising import (
    Specialiser,
    Traced,
    holds_for_other_sizes,
    resized,
    title_of,
    with_fixed_sizes,
)
from opengemm.fusion.tracing import Number
from opengemm.ops.fused.body import Body
from opengemm.ops.fused.launches import Launch, launch_of
from opengemm.ops.fused.program import Program
from opengemm.spec.gpu import Gpu
from opengemm.spec.kernel import Config
from opengemm.spec.op import Op
from opengemm.spec.problem import Call, Problem
from opengemm.tuning.selection import untuned_config

Choice = Callable[[Op[Any], Problem], Config]


class KernelInfo(NamedTuple):
    kind: str  # "product", "rows" (with a reduction along them), "map", or "fold" (of the one before's partial results)
    steps: tuple[str, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    is_backward: bool = False

    def __str__(self) -> str:
        kind = f"{self.kind}{', backward' * self.is_backward}"
        return f"{kind}: {', '.join(self.steps) or 'a copy'} ({', '.join(self.reads)} -> {', '.join(self.writes)})"


class Kernels(list[KernelInfo]):
    def __str__(self) -> str:
        return "\n".join(f"{number}. {kernel}" for number, kernel in enumerate(self, 1))


def _traced(
    specialiser: Specialiser, args: Sequence[Any], kwargs: Mapping[str, Any], arch: str | None, gradient: bool
) -> tuple[Traced, Gpu]:
    structure, leaves = flattened((args, kwargs))
    gpu = target_gpu(arch, {str(place): leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)})
    with torch.no_grad():
        traced = specialiser.traced(structure, leaves, is_for_emit=True, gradients=gradient)
    if traced.trace.no_gradient:
        raise traced.trace.no_gradient
    if gradient and not traced.trace.differentiated:
        raise ValueError(f"no result of {title_of(specialiser.function)} has a gradient")
    return traced, gpu


def kernels(
    specialiser: Specialiser, args: Sequence[Any], kwargs: Mapping[str, Any], arch: str | None, gradient: bool
) -> Kernels:
    traced, gpu = _traced(specialiser, args, kwargs, arch, gradient)
    cuts = enumerate(_cuts(traced, gpu, gradient))
    return Kernels(each for place, bodies in cuts for body in bodies for each in _described(body, place > 0))


def checked_trace(specialiser: Specialiser, args: Sequence[Any], arch: str) -> Traced:
    """Raises FuseError unless kernels can be made of it."""
    traced, gpu = _traced(specialiser, args, {}, arch, gradient=False)
    _cuts(traced, gpu, gradient=False)
    return traced


def _cuts(traced: Traced, gpu: Gpu, gradient: bool) -> list[list[Body]]:
    passes = partition(traced.trace.graph, len(traced.trace.differentiable), len(traced.trace.differentiated))
    return [cut_of(graph, gpu.arch).kernels for graph in (passes.forward, passes.backward)[: 1 + gradient]]


def launches_of(
    specialiser: Specialiser, args: Sequence[Any], kwargs: Mapping[str, Any], arch: str | None, gradient: bool
) -> list[Launch]:
    """Those of a call, and those of an emitted file, which with the gradient may be others."""
    traced, gpu = _traced(specialiser, args, kwargs, arch, gradient)
    cuts = [*_cuts(traced, gpu, gradient), cut_of(traced.trace.graph, gpu.arch).kernels]
    launches = (launch_of(body, gpu.arch, traced.trace.symbols) for bodies in cuts for body in bodies)
    return list({launch.call.problem: launch for launch in launches}.values())


def _described(body: Body, is_backward: bool) -> Iterable[KernelInfo]:
    kind = "product" if body.product else "rows" if body.of_kind("across") else "map"
    folded = tuple(fold.buffer.name for fold in body.folds)
    partials = tuple(f"partials of {name}" for name in folded)
    written = (*(buffer.name for buffer in body.written if buffer.name not in folded), *partials)
    yield KernelInfo(kind, body.steps, tuple(buffer.name for buffer in body.read), written, is_backward)
    if folded:
        yield KernelInfo("fold", ("a reduction over rows",), partials, folded, is_backward)


def program_of(
    specialiser: Specialiser,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    arch: str | None,
    gradient: bool,
    choose: Choice | None = None,
) -> tuple[Program, Call[Any], Gpu, Traced]:
    """Its general entry takes the sizes that the function treats alike whatever they are."""
    traced, gpu = _traced(specialiser, args, kwargs, arch, gradient)
    if 0 in traced.trace.symbols.values():
        raise ValueError("an argument is empty, so there is no kernel to emit")
    if not holds_for_other_sizes(traced, functools.partial(resized, traced)):
        traced = with_fixed_sizes(traced)
    found, symbols = cut_of(traced.trace.graph, gpu.arch), traced.trace.symbols
    launches = [launch_of(body, gpu.arch, symbols) for body in found.kernels]
    configs = [
        choose(each.op, each.call.problem) if choose else untuned_config(each.op, each.call.problem, gpu)
        for each in launches
    ]
    program = Program(
        title_of(specialiser.function), found.graph, found.stored, list(zip(launches, configs, strict=True))
    )
    numbers = [leaf.value for leaf in traced.request.leaves if isinstance(leaf, Number)]
    return program, program.call_with(gpu.arch, symbols, numbers), gpu, traced


def emit(
    specialiser: Specialiser,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    file: Destination,
    arch: str | None,
    name: str | None,
    overwrite: bool,
    gradient: bool,
) -> tuple[str, str]:
    program, call, gpu, _ = program_of(specialiser, args, kwargs, arch, gradient)
    return emit_pair(program, call, gpu, file, None, overwrite, name)

"""A traced function's two passes, as autograd and the dispatcher call them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opengemm.expr.graph import Graph
from opengemm.expr.sizes import symbols_of, value_of
from opengemm.expr.text import graph_lines, parse_graph
from opengemm.fusion.running import Runner
from opengemm.fusion.tracing import Trace
from opengemm.ops.fused.cut import Cut, cut
from opengemm.pytorch.library import define
from opengemm.runtime.simulation import gpu_behind

Run = Callable[[Sequence[Tensor], Sequence[float]], list[Tensor]]
_MOST_KEPT = 1024
_cuts: dict[tuple[str, str, tuple[str, ...]], Cut] = {}


def text_of(graph: Graph) -> str:
    return "\n".join(graph_lines(graph, {}))


def cut_of(graph: Graph, arch: str) -> Cut:
    """A new number of rows, or another layer of the same kind, is not cut again."""
    key = text_of(graph), arch, tuple(f"{node.name} {node.step}" for node in graph.nodes)
    if key not in _cuts:
        if len(_cuts) >= _MOST_KEPT:
            _cuts.clear()
        _cuts[key] = cut(graph, arch)
    return _cuts[key]


def runner_for(graph: Graph, symbols: Mapping[str, int], device: torch.device) -> Runner:
    gpu = gpu_behind(device)
    if gpu is None:
        raise ValueError(
            f"the tensors are on {device}, and kernels run on a GPU: move them there, "
            "or call on CPU tensors within `with og.simulator(arch):`"
        )
    return Runner(cut_of(graph, gpu.arch), symbols, gpu, device)


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, numbers: Sequence[float], *inputs: Tensor) -> tuple[Tensor, ...]:
        """`call` has the trace, its passes, and a way to run each."""
        outputs, trace = call.forward(inputs, numbers), call.trace
        known, results = (*inputs, *outputs), outputs[: trace.others.count(...)]
        ctx.save_for_backward(*[known[place] for place in call.passes.saved])
        ctx.call, ctx.numbers = call, numbers
        ctx.set_materialize_grads(False)
        if len(trace.differentiable) < len(results):
            ctx.mark_non_differentiable(*[x for place, x in enumerate(results) if place not in trace.differentiable])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        trace: Trace = ctx.call.trace
        if trace.no_gradient:
            raise trace.no_gradient
        if torch.is_grad_enabled():
            raise RuntimeError("a fused function has no second derivative, so its backward pass takes no create_graph")
        found = ctx.call.backward([*ctx.saved_tensors, *[grads[place] for place in trace.differentiable]], ctx.numbers)
        gradients: list[Tensor | None] = [None] * (2 + len(trace.places))
        for place, gradient in zip(trace.differentiated, found, strict=True):
            gradients[2 + place] = gradient
        return tuple(gradients)


def through_dispatcher(graph: Graph, symbols: Mapping[str, Any]) -> Run:
    """As one operator that carries its graph, so that a compiled or exported program needs nothing else."""
    text = text_of(graph)
    sizes = [symbols[name] for name in _parsed(text)[1]]
    return lambda inputs, numbers: _FUSED(list(inputs), list(numbers), sizes, text)


@functools.lru_cache(_MOST_KEPT)
def _parsed(text: str) -> tuple[Graph, list[str]]:
    graph = parse_graph(text.splitlines())[0]
    sizes = [size for node in graph.nodes for size in (*node.shape, *node.attrs)]
    return graph, sorted({name for size in sizes for name in symbols_of(size)})


@functools.lru_cache(_MOST_KEPT)
def _runner(text: str, sizes: tuple[int, ...], device: torch.device, *settings: object) -> Runner:
    graph, names = _parsed(text)
    return runner_for(graph, dict(zip(names, sizes, strict=True)), device)


def _run(inputs: Sequence[Tensor], numbers: Sequence[float], sizes: Sequence[int], text: str) -> list[Tensor]:
    device = inputs[0].device
    runner = _runner(
        text,
        tuple(sizes),
        device,
        device.type == "cpu" and gpu_behind(device),
        torch.are_deterministic_algorithms_enabled(),
    )
    return runner(runner.conformed(inputs), numbers)


def _fake(inputs: Sequence[Tensor], numbers: Sequence[float], sizes: Sequence[Any], text: str) -> list[Tensor]:
    graph, names = _parsed(text)
    symbols = dict(zip(names, sizes, strict=True))
    return [inputs[0].new_empty([value_of(size, symbols) for size in x.shape], dtype=x.dtype) for x in graph.outputs]


_FUSED = define("_fused(Tensor[] inputs, float[] numbers, SymInt[] sizes, str graph) -> Tensor[]", _run, _fake)

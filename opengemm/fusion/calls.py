"""One trace, made ready to run: directly, under autograd, or as an operator in the graph of torch's compiler."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from opengemm.expr.graph import Graph
from opengemm.fusion.absent import without
from opengemm.fusion.arguments import LEAF, Spec, rebuild
from opengemm.fusion.partition import partition
from opengemm.fusion.passes import Differentiable, Run, runner_for, through_dispatcher
from opengemm.fusion.specialising import (
    Specialiser,
    Traced,
    holds_for_other_sizes,
    other_size,
    sizes_in,
    with_fixed_sizes,
)
from opengemm.spec.layout import ALIGNMENT

# Python's `apply` adds only what functorch needs, and doubles the time.
_record = super(torch.autograd.Function, Differentiable).apply


def described(tensor: Tensor) -> tuple[Any, ...]:
    """All that a trace reads of a real tensor."""
    try:
        place = tensor.stride(), tensor.data_ptr() % ALIGNMENT, tensor.get_device(), tensor.is_cuda
        return tensor.shape, tensor.dtype, tensor.requires_grad, tensor.is_neg(), *place
    except RuntimeError:  # it is sparse or nested, as the trace will say
        return (None,)


class Call:
    def __init__(self, traced: Traced, symbols: Mapping[str, Any] | None = None) -> None:
        """With `symbols`, which may be torch's own, its passes go through the dispatcher."""
        self.trace, self._watch, self._derived = (trace := traced.trace), traced.watch, traced.derived
        self._device, self._captured, self._symbols = traced.request.device, trace.captured, symbols
        grads = 0 if trace.no_gradient else len(trace.differentiable)
        self.passes = partition(trace.graph, grads, len(trace.differentiated))
        self._is_one_tensor = trace.results is LEAF
        self._facts = list(map(described, self._captured)) if symbols is None else None
        self.forward = self._pass(self.passes.forward, conforms=False)
        self._backwards: dict[tuple[int, ...], tuple[Run | None, list[int | None]]] = {}

    def _pass(self, graph: Graph, conforms: bool) -> Run:
        if self._symbols is not None:
            return through_dispatcher(graph, self._symbols)
        runner = runner_for(graph, self.trace.symbols, self._device)
        return (lambda inputs, numbers: runner(runner.conformed(inputs), numbers)) if conforms else runner

    def backward(self, inputs: Sequence[Tensor | None], numbers: Sequence[float]) -> list[Tensor | None]:
        """The gradient of each differentiated input. A result that the loss did not use has None for its own."""
        absent = tuple(place for place, each in enumerate(inputs) if each is None)
        if absent not in self._backwards:
            graph, places = without(self.passes.backward, absent)
            run = self._pass(graph, conforms=True) if graph.outputs else None
            self._backwards[absent] = run, [places[source] for source in self.passes.gradients]
        (run, sources), known = self._backwards[absent], [each for each in inputs if each is not None]
        known += run(known, numbers) if run else []
        return [None if source is None else known[source] for source in sources]

    def holds(self) -> bool:
        return self._watch.holds() and list(map(described, self._captured)) == self._facts

    def run(self, tensors: list[Tensor], numbers: list[float]) -> Any:
        trace = self.trace
        tensors += self._captured
        if trace.scalars or self._derived.results:
            numbers += [float(tensors[place]) for place in trace.scalars]
            numbers += self._derived.values(numbers)
        if len(tensors) != len(trace.places):
            tensors = [tensors[place] for place in trace.places]
        results = _record(self, numbers, *tensors) if trace.differentiable else self.forward(tensors, numbers)
        if self._is_one_tensor:
            return results[0]
        found = iter(results)
        return rebuild(trace.results, (next(found) if each is ... else each for each in trace.others))


def symbolic_call(specialiser: Specialiser, structure: Any, leaves: Sequence[Any]) -> Any:
    """For fake tensors, whose sizes may be symbolic, and under torch's modes."""
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        raise RuntimeError("a fused function has no rule for forward-mode gradients, vmap or torch.func's transforms")
    leaves = [float(leaf) if isinstance(leaf, torch.SymFloat) else leaf for leaf in leaves]
    traced, tensors = specialiser.traced(structure, leaves), [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    sizes = [
        x
        for leaf in leaves
        for x in (leaf.shape if isinstance(leaf, Tensor) else [leaf])
        if isinstance(x, torch.SymInt)
    ]
    if sizes and not holds_for_other_sizes(traced, functools.partial(_with_other_sizes, traced, leaves, sizes)):
        traced = with_fixed_sizes(traced)
        list(map(int, sizes))  # which guards them
    call = Call(traced, sizes_in(traced.trace.graph, tensors, traced.trace.symbols))
    return call.run(tensors, [leaf for place, leaf in enumerate(leaves) if specialiser.takes_at_run_time(place, leaf)])


def _with_other_sizes(traced: Traced, leaves: Sequence[Any], sizes: Sequence[Any], scale: int) -> list[Any]:
    """Only the sizes that are run-time in the graph move. The others are guarded here."""
    sizes_in(traced.trace.graph, [leaf for leaf in leaves if isinstance(leaf, Tensor)], {})
    hints = {size.node.expr: size.node.hint for size in sizes}
    free = sorted({symbol for expression in hints for symbol in expression.free_symbols}, key=str)
    values = {symbol: other_size(hints.get(symbol, 1), place, scale) for place, symbol in enumerate(free)}

    def moved(size: Any) -> Any:
        return int(size.node.expr.subs(values)) if isinstance(size, torch.SymInt) else size

    def leaf_at(leaf: Any, stand_in: Any) -> Any:
        if isinstance(stand_in, Spec):
            return stand_in._replace(shape=tuple(map(moved, leaf.shape)), strides=tuple(map(moved, leaf.stride())))
        return moved(leaf) if isinstance(leaf, torch.SymInt) else stand_in

    return list(map(leaf_at, leaves, traced.request.leaves))

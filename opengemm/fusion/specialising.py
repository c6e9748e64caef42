"""From one call's arguments to a trace that is safe to use again, for as long as its watch holds."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opengemm.expr.graph import Graph, Node
from opengemm.expr.sizes import RunTime, value_of
from opengemm.expr.text import fingerprint, graph_lines
from opengemm.fusion.arguments import Spec, example_of, leaf_names
from opengemm.fusion.recorder import ReadsNumbers
from opengemm.fusion.refusals import refusal
from opengemm.fusion.tracing import Number, Request, Trace, require_plain, trace
from opengemm.fusion.watching import Watch

_FOR_EMPTY = 7919  # stands for a size of 0, which says nothing of how axes are split and merged


class Traced(NamedTuple):
    trace: Trace
    watch: Watch
    request: Request
    constants: list[float]  # that have changed between traces, and so follow the other run-time numbers


@dataclass
class Specialiser:
    """Remembers what earlier traces of one function have shown."""

    function: Callable[..., Any]
    read_numbers: set[int] = field(default_factory=set)  # the leaves whose values Python needs
    _constants: dict[str, list[float | None]] = field(
        default_factory=dict
    )  # by the shape of a graph; None if it varies

    def takes_at_run_time(self, place: int, leaf: object) -> bool:
        return type(leaf) is float and place not in self.read_numbers and math.isfinite(leaf)

    def traced(
        self, structure: Any, leaves: Sequence[Any], is_for_emit: bool = False, gradients: bool = False
    ) -> Traced:
        names = self._names(structure)
        for name, leaf in zip(names, leaves, strict=True):
            if isinstance(leaf, Tensor):
                require_plain(leaf, name)
        specs = [Spec.of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        if not specs:
            raise TypeError("a fused function needs a tensor among its arguments")
        device = max((spec.device for spec in specs), key=lambda each: each.type != "cpu")
        device = torch.device("cpu") if is_for_emit and device.type == "meta" else device
        if device.type not in ("cuda", "cpu"):
            raise ValueError(
                f"an argument is on {device}, and kernels run on a GPU; only `emit` and `kernels` take meta tensors"
            )
        watch = Watch([self.function, *(leaf for leaf in leaves if not isinstance(leaf, Tensor))])
        while True:
            stand_ins = [_stand_in(leaf, self.takes_at_run_time(place, leaf)) for place, leaf in enumerate(leaves)]
            numbers = [place for place, leaf in enumerate(stand_ins) if isinstance(leaf, Number)]
            request = Request(
                self.function,
                structure,
                stand_ins,
                names,
                watch.tensor_names,
                device,
                _last_axis,
                is_for_emit,
                gradients,
            )
            try:
                found = self._pure_trace(request, watch)
                break
            except ReadsNumbers as read:
                if not (places := [numbers[place] for place in read.places if place < len(numbers)]):
                    raise self._refusal("it reads a tensor's value in Python, as a branch on data does") from None
                self.read_numbers.update(places)
            except Exception:
                if not numbers:
                    raise
                self.read_numbers.update(numbers)  # some steps take no tensor in place of a number
        if any(0 in spec.shape for spec in specs):
            found = self._emptied(found)
        return (
            Traced(found, watch, request, []) if is_for_emit else self._with_changing_constants(found, watch, request)
        )

    def _names(self, structure: Any) -> list[str]:
        (_, _, args), (_, keys, values) = structure[2]
        try:
            parameters = list(inspect.signature(getattr(self.function, "forward", self.function)).parameters.values())
        except ValueError:  # torch's own functions have none
            parameters = []
        known = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        labels = [*known[: len(args)], *(f"x{place}" for place in range(len(known), len(args))), *keys]
        return [name for label, part in zip(labels, (*args, *values), strict=True) for name in leaf_names(part, label)]

    def _refusal(self, reason: str) -> Exception:
        code = getattr(inspect.unwrap(getattr(self.function, "forward", self.function)), "__code__", None)
        return refusal(title_of(self.function), reason, f"{code.co_filename}:{code.co_firstlineno}" if code else "")

    def _pure_trace(self, request: Request, watch: Watch) -> Trace:
        try:
            found = trace(request)
        finally:
            changed = watch.undo_changes()
        if changed:
            raise self._refusal(f"it changes {changed}, which is a side effect that kernels would not repeat")
        if _shape_of(found.graph) not in self._constants and _facts(trace(request)) != _facts(found):
            raise self._refusal("it does something else each time that it runs, as with a clock or a counter")
        return found

    def _emptied(self, found: Trace) -> Trace:
        symbols = {name: 0 if size == _FOR_EMPTY else size for name, size in found.symbols.items()}
        if any(value_of(size, symbols) == _FOR_EMPTY for node in found.graph.inputs for size in node.shape):
            raise ValueError(
                "an argument is empty along an axis that kernels are compiled for; only rows may be missing"
            )
        return found._replace(symbols=symbols)

    def _with_changing_constants(self, found: Trace, watch: Watch, request: Request) -> Traced:
        """A constant that changes costs one more compile, and from then on is passed at run time."""
        graph = found.graph
        constants = _float_constants(graph)
        known = self._constants.setdefault(_shape_of(graph), [node.attrs[0] for node in constants])
        known[:] = [
            old if repr(old) == repr(node.attrs[0]) else None for old, node in zip(known, constants, strict=True)
        ]
        changing = [node for old, node in zip(known, constants, strict=True) if old is None]
        numbers = {
            x: Node("number", (), (len(graph.numbers) + place,), (), x.dtype, "constant")
            for place, x in enumerate(changing)
        }
        if numbers:
            graph = graph.rewritten(
                lambda x, args: numbers.get(x) or Node(x.op, tuple(args), x.attrs, x.shape, x.dtype)
            )
            graph = Graph(graph.inputs, (*graph.numbers, *numbers.values()), graph.outputs)
        return Traced(found._replace(graph=graph), watch, request, [node.attrs[0] for node in changing])


def holds_for_other_sizes(traced: Traced, leaves_at: Callable[[int], Sequence[Any]]) -> bool:
    """Whether small and large sizes give the same graph. Python may compute with a size, or branch on it."""
    first = trace(traced.request)
    for scale in (0, 1):
        try:
            if _facts(trace(traced.request._replace(leaves=leaves_at(scale)))) != _facts(first):
                return False
        except Exception:  # such as a reshape to a fixed size
            return False
    return True


def other_size(size: int, place: int, scale: int) -> int:
    """For each run-time size, a small value and a vast one."""
    return 3 + 2 * place + (size == 3 + 2 * place) if scale == 0 else 64 * size + 2 * place + 4099


def resized(traced: Traced, scale: int) -> list[Any]:
    """The arguments, with other run-time sizes."""
    symbols = {name: other_size(size, place, scale) for place, (name, size) in enumerate(traced.trace.symbols.items())}
    inputs = iter(traced.trace.graph.inputs)

    def spec_of(spec: Spec, node: Node) -> Spec:
        shape, strides = (tuple(value_of(size, symbols) for size in each) for each in (node.shape, node.attrs[2:]))
        return spec._replace(shape=shape, strides=strides)

    return [spec_of(leaf, next(inputs)) if isinstance(leaf, Spec) else leaf for leaf in traced.request.leaves]


def with_fixed_sizes(traced: Traced) -> Traced:
    request = traced.request._replace(fixed=lambda inputs: [(x, axis) for x in inputs for axis in range(len(x.shape))])
    return traced._replace(trace=trace(request), request=request, constants=[])


def sizes_in(graph: Graph, tensors: Sequence[Tensor], examples: Mapping[str, int]) -> dict[str, Any]:
    """Each run-time size as the tensors have it, which may be symbolic. Fixed ones are guarded."""
    found: dict[str, Any] = {}
    for node, tensor in zip(graph.inputs, tensors, strict=False):
        for size, actual in zip(node.shape, tensor.shape, strict=True):
            if not isinstance(size, RunTime):
                int(actual)
            elif len(size.symbols) == 1:
                found.setdefault(size.symbols[0], actual // size.factor)
    return {**examples, **found}


def title_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _stand_in(leaf: Any, is_number: bool) -> Any:
    if isinstance(leaf, Tensor):
        spec = Spec.of(leaf)
        return spec.resized([size or _FOR_EMPTY for size in spec.shape])
    return Number(leaf) if is_number else example_of(leaf)


def _last_axis(inputs: Sequence[Node]) -> list[tuple[Node, int]]:
    """Of each argument of the highest rank. Kernels take such columns in vectors."""
    rank = max((len(node.shape) for node in inputs), default=0)
    return [(node, -1) for node in inputs if len(node.shape) == rank > 0 and node.shape[-1] != _FOR_EMPTY]


def _float_constants(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "constant" and node.dtype.is_floating_point]


def _shape_of(graph: Graph) -> str:
    """Its steps, without their sizes and constants."""
    return "\n".join(
        line.partition(";")[0].partition(")")[0] + line.rpartition(")")[2][:3] for line in graph_lines(graph, {})
    )


def _facts(found: Trace) -> tuple[object, ...]:
    return fingerprint(found.graph), repr(found.others)

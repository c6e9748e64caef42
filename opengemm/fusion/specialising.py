"""From one call's arguments to a trace that is safe to use again, for as long as its watch holds."""

import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opengemm.expr.graph import Graph, Node, in_order
from opengemm.expr.sizes import RunTime, value_of
from opengemm.expr.text import fingerprint, graph_lines
from opengemm.fusion.arguments import Spec, example_of, leaf_names
from opengemm.fusion.numbers import Derived, computes_alike, float_constants, of_numbers_alone, with_numbers_for
from opengemm.fusion.recorder import ReadsNumbers
from opengemm.fusion.refusals import refusal
from opengemm.fusion.tracing import Number, Request, Trace, require_plain, trace
from opengemm.fusion.watching import Watch

_FOR_EMPTY = 7919  # stands for a size of 0, which says nothing of how axes are split and merged


class Traced(NamedTuple):
    trace: Trace
    watch: Watch
    request: Request
    derived: Derived  # the run-time numbers that follow the arguments and the host's scalars


@dataclass
class Specialiser:
    """Remembers what earlier traces of one function have shown."""

    function: Callable[..., Any]
    read_numbers: set[int] = field(default_factory=set)  # the leaves whose values Python needs
    # By the shape of a graph: the value of each constant, or None once it has changed.
    _constants: dict[str, list[float | None]] = field(default_factory=dict)

    def takes_at_run_time(self, place: int, leaf: object) -> bool:
        return type(leaf) is float and place not in self.read_numbers and math.isfinite(leaf)

    def traced(
        self, structure: Any, leaves: Sequence[Any], is_for_emit: bool = False, gradients: bool = False
    ) -> Traced:
        names = self._names(structure)
        for name, leaf in zip(names, leaves, strict=True):
            if isinstance(leaf, Tensor):
                require_plain(leaf, name)
        roots = [self.function, *(leaf for leaf in leaves if not isinstance(leaf, Tensor))]
        twins = {} if is_for_emit else repeated(leaves)
        request = Request(
            self.function,
            structure,
            (),
            names,
            _device_of(leaves, is_for_emit),
            _last_axis,
            twins,
            is_for_emit,
            gradients,
        )
        fixed = set(self.read_numbers)
        while True:
            numbers = [
                place for place, leaf in enumerate(leaves) if self.takes_at_run_time(place, leaf) and place not in fixed
            ]
            request = request._replace(leaves=[_stand_in(leaf, place in numbers) for place, leaf in enumerate(leaves)])
            try:
                found, watch = self._pure_trace(request, roots)
                if is_for_emit and (computed := of_numbers_alone(found.graph)):  # in f32 they might cancel
                    raise ReadsNumbers([node for node in in_order(computed) if node.op == "number"])
                break
            except ReadsNumbers as read:
                if not (places := [numbers[place] for place in read.places if place < len(numbers)]):
                    raise self._refusal("it reads a tensor's value in Python, as a branch on data does") from None
                fixed.update(places)
            except Exception:
                if not numbers:
                    raise
                fixed.update(numbers)  # some steps take no tensor in place of a number
        if any(isinstance(leaf, Tensor) and 0 in Spec.of(leaf).shape for leaf in leaves):
            found = self._emptied(found)
        if is_for_emit:
            return Traced(found, watch, request, Derived.of(()))
        self.read_numbers = fixed
        return with_derived_numbers(found, watch, request, self._changing_constants(found.graph))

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

    def _pure_trace(self, request: Request, roots: Sequence[object]) -> tuple[Trace, Watch]:
        """A function may set something up on its first run, such as an import, but must then leave all as it is."""
        modules, watch, traces = len(sys.modules), Watch(roots), []
        for _ in range(3):
            found, changed = _watched(request, watch)
            traces.append(found)
            if changed or len(sys.modules) != modules:
                modules, watch = len(sys.modules), Watch(roots)
            if not changed and (traces[1:] or _shape_of(found.graph) in self._constants):
                break
        if changed:
            raise self._refusal(f"it changes {changed}, which is a side effect that kernels would not repeat")
        if any(_facts(other) != _facts(found) for other in traces[:-1]):
            raise self._refusal("it does something else each time that it runs, as with a clock or a counter")
        if traces[1:] and not _treats_numbers_alike(request, watch, found):
            raise ReadsNumbers(found.graph.numbers)
        return found, watch

    def _emptied(self, found: Trace) -> Trace:
        symbols = {name: 0 if size == _FOR_EMPTY else size for name, size in found.symbols.items()}
        if any(value_of(size, symbols) == _FOR_EMPTY for node in found.graph.inputs for size in node.shape):
            raise ValueError(
                "an argument is empty along an axis that kernels are compiled for; only rows may be missing"
            )
        return found._replace(symbols=symbols)

    def _changing_constants(self, graph: Graph) -> list[Node]:
        """A constant that changes costs one more compile, and from then on is passed at run time."""
        constants = float_constants(graph)
        known = self._constants.setdefault(_shape_of(graph), [node.attrs[0] for node in constants])
        known[:] = [old if repr(old) == repr(x.attrs[0]) else None for old, x in zip(known, constants, strict=True)]
        return [node for old, node in zip(known, constants, strict=True) if old is None]


def repeated(leaves: Sequence[Any]) -> dict[int, int]:
    """For each tensor that is given twice, its first place. The function may ask whether `query is key`."""
    ids = [id(leaf) if isinstance(leaf, Tensor) else -place for place, leaf in enumerate(leaves)]
    return {place: ids.index(each) for place, each in enumerate(ids) if ids.index(each) != place}


def with_derived_numbers(found: Trace, watch: Watch, request: Request, changing: Sequence[Node] = ()) -> Traced:
    derived = Derived.of([*of_numbers_alone(found.graph), *changing])
    return Traced(found._replace(graph=with_numbers_for(found.graph, derived.results)), watch, request, derived)


def _device_of(leaves: Sequence[Any], is_for_emit: bool) -> torch.device:
    if not (devices := [leaf.device for leaf in leaves if isinstance(leaf, Tensor)]):
        raise TypeError("a fused function needs a tensor among its arguments")
    device = max(devices, key=lambda each: each.type != "cpu")
    if device.type not in ("cuda", "cpu") and not is_for_emit:
        raise ValueError(
            f"an argument is on {device}, and kernels run on a GPU; `emit` and `kernels` take meta tensors"
        )
    return device if device.type == "cuda" else torch.device("cpu")


def _watched(request: Request, watch: Watch) -> tuple[Trace, str | None]:
    """With what the function has changed."""
    try:
        found = trace(request, watch.found)
    finally:
        changed = watch.after_trace()
    return found, changed


def _treats_numbers_alike(request: Request, watch: Watch, found: Trace) -> bool:
    """Tensors stand in for run-time numbers, which `isinstance` can tell. Other values keep x * 1.0 from vanishing."""
    leaves = [
        x.value * 1.0123 + (place + 1) / 977 if isinstance(x, Number) else x for place, x in enumerate(request.leaves)
    ]
    numbers = [new for new, old in zip(leaves, request.leaves, strict=True) if isinstance(old, Number)]
    if not numbers:
        return True
    plain = _watched(request._replace(leaves=leaves), watch)[0]
    return plain.others == found.others and computes_alike(found.graph, numbers, plain.graph, found.others.count(...))


def holds_for_other_sizes(traced: Traced, leaves_at: Callable[[int], Sequence[Any]]) -> bool:
    """Whether small and large sizes give the same graph. Python may compute with a size, or branch on it."""
    first = _facts(_watched(traced.request, traced.watch)[0])
    try:
        return all(
            _facts(_watched(traced.request._replace(leaves=leaves_at(x)), traced.watch)[0]) == first for x in (0, 1)
        )
    except Exception:  # such as a reshape to a fixed size
        return False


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
    return with_derived_numbers(_watched(request, traced.watch)[0], traced.watch, request)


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


def _shape_of(graph: Graph) -> str:
    """Its steps, without their sizes and constants."""
    return "\n".join(
        line.partition(";")[0].partition(")")[0] + line.rpartition(")")[2][:3] for line in graph_lines(graph, {})
    )


def _facts(found: Trace) -> tuple[object, ...]:
    return fingerprint(found.graph), repr(found.others)

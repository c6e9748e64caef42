"""Traces attention's score_mod and mask_mod, and gives the operator that holds them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opengemm.expr.builder import Builder
from opengemm.expr.graph import Graph, Node, in_order
from opengemm.expr.names import Names
from opengemm.expr.sizes import value_of
from opengemm.expr.text import digest
from opengemm.fusion.arguments import Spec, flattened
from opengemm.fusion.closures import Outline, Outliner
from opengemm.fusion.lookups import Picking, Scalars
from opengemm.fusion.refusals import refusal
from opengemm.fusion.specialising import Specialiser
from opengemm.fusion.tracing import Trace
from opengemm.fusion.watching import Watch
from opengemm.ops.attention import flash
from opengemm.ops.attention.modded import FlashAttention
from opengemm.ops.attention.mods import COORDINATES, MASKED, MODDED, SLOPE, TAKEN_NAMES, Mods
from opengemm.ops.declared.types import NAMES
from opengemm.pytorch.attention_gradients import gradient_of
from opengemm.pytorch.flops import count_like
from opengemm.pytorch.operator import TorchOperator

_MOST_TRACES = 256
KINDS = ("score_mod", "mask_mod")
_OPERATORS = (*flash.BACKWARD_OF, *flash.BACKWARD_OF.values())
_TAKEN = frozenset([*TAKEN_NAMES, "mods", "vector", "count", "dtype", "arch", "types", "traced", "config", "shapes"])
_TAKEN |= {name for op in _OPERATORS for name in (*op.tensor_names, *op.option_names, *op.size_names)}
_TAKEN |= {part for op in _OPERATORS for extra in op.extras.values() for part in extra.parts}
_TAKEN |= {"value_dim", "sequence"}
_LINEAR = ("add", "sub", "neg", "cast", "copy", "reshape", "expand", "where")


class _Traced(NamedTuple):
    op: FlashAttention
    watch: Watch
    given: list[str | Tensor]  # each table: its name in the closure, or the tensor itself if it was found elsewhere
    specs: list[tuple[Tensor, Spec]]  # of the latter
    passing: Sequence[object] = ()

    def holds(self, passing: Sequence[object]) -> bool:
        return (
            all(map(is_, passing, self.passing))
            and self.watch.holds()
            and all(Spec.of(tensor) == spec for tensor, spec in self.specs)
        )


_traces: dict[tuple[Any, ...], _Traced] = {}


def check_arguments(arguments: Mapping[str, Any]) -> None:
    if not isinstance(arguments.get("q"), Tensor):
        raise TypeError(f"q must be a torch.Tensor, got {type(arguments.get('q')).__name__}")
    for kind in KINDS:
        if arguments.get(kind) is not None and not callable(arguments[kind]):
            raise TypeError(f"{kind} must be a function, got {type(arguments[kind]).__name__}")


def trace_mods(
    plain: FlashAttention, arguments: Mapping[str, Any], lifted: Callable[[Tensor], Tensor] = lambda tensor: tensor
) -> tuple[FlashAttention, dict[str, Tensor]]:
    """The tables that are in no closure go through `lifted`."""
    check_arguments(arguments)
    q = arguments["q"]
    outliner = Outliner(Names(_TAKEN))
    outline, tensors = outliner.outline(tuple(map(arguments.get, KINDS)), "table"), outliner.tensors
    facts = []
    for name, tensor in tensors.items():
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            raise TypeError(f"a mod reads {name}, which torch.func is transforming; make it outside the transform")
        if 0 in (shape := Spec.of(tensor).shape):
            raise ValueError(f"a mod reads {name}, which has no elements")
        facts.append((shape, tensor.dtype))
    key = plain, outline, q.device, torch.get_default_dtype(), *facts
    if (traced := _traces.get(key)) is None or not traced.holds(outliner.passing):
        _traces.pop(key, None)  # the old key has the old objects
        if len(_traces) >= _MOST_TRACES:
            _traces.clear()
        traced = _traces[key] = _traced(plain, outline, tensors, q.device)._replace(passing=outliner.passing)
    mods = traced.op.mods
    assert mods
    found = (tensors[each] if isinstance(each, str) else lifted(each) for each in traced.given)
    tables = (
        (x, each if x in mods.of_the_score else each.detach()) for x, each in zip(mods.tables, found, strict=True)
    )
    return traced.op, {x.name: _as_table(x.name, each, q) for x, each in tables}


def _as_table(name: str, tensor: Tensor, q: Tensor) -> Tensor:
    if tensor.device != q.device and not q.is_meta:
        raise ValueError(f"a mod reads {name}, which is on {tensor.device}, and q is on {q.device}; move it there")
    return (tensor.to("meta") if q.is_meta else tensor)[None if not tensor.ndim else ...]


def _traced(plain: FlashAttention, outline: Outline, tensors: dict[str, Tensor], device: torch.device) -> _Traced:
    scalars = [torch.empty((), dtype=each, device=device) for each in (torch.float32, *[torch.int32] * 4)]
    function = _both_mods(outline)
    with torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False):
        found, watch, *_ = Specialiser(function).traced(*flattened((scalars, tensors)), True, True)
    kinds = [name for name, each in zip((MODDED, MASKED), outline.filled({}), strict=True) if each is not None]
    mods, places = _as_scalars(found, kinds, is_packed="bounds" in plain.sizes)
    sources: list[Any] = [*scalars, *tensors, *found.captured]
    given = [sources[found.places[place]] for place in places]
    return _Traced(_in_torch(plain.with_mods(mods)), watch, given, [(x, Spec.of(x)) for x in found.captured])


def _both_mods(outline: Outline) -> Callable[..., Any]:
    watched = outline.filled({})  # through which a watch finds all that they read, but for the tensors

    def mods(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, **tensors: Tensor) -> list[Tensor]:
        score_mod, mask_mod = outline.filled({name: each.detach() for name, each in tensors.items()})
        calls = zip(KINDS, (score_mod, mask_mod), watched, ([score], []), strict=True)
        return [
            applied(kind, mod, [*first, b, h, q_idx, kv_idx]) for kind, mod, given, first in calls if given is not None
        ]

    return mods


def applied(kind: str, mod: Callable[..., Any], scalars: Sequence[Tensor]) -> Tensor:
    """Dynamo traces this too."""
    with Picking():  # a mod may change its arguments in place, so it gets copies
        result = mod(*[each.clone() for each in scalars])
    if isinstance(result, (bool, int, float)):
        result = torch.full((), result, device=scalars[0].device)
    if not isinstance(result, Tensor) or result.numel() != 1:
        found = f"a tensor of {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise TypeError(f"{kind} must return one value for one query and one key, got {found}")
    if (result.dtype == torch.bool) != (kind == "mask_mod"):
        raise TypeError(f"{kind} must return {'a bool' if kind == 'mask_mod' else 'a number'}, got {result.dtype}")
    return result.reshape(()) if kind == "mask_mod" else result.reshape(()).float()


def _as_scalars(found: Trace, kinds: Sequence[str], is_packed: bool) -> tuple[Mods, list[int]]:
    """With the place of each table among the traced inputs."""
    graph = found.graph.rewritten(
        lambda x, args: Node(x.op, tuple(args), x.attrs, tuple(value_of(n, found.symbols) for n in x.shape), x.dtype)
    )
    for node in graph.nodes:
        if node.op == "pick" and graph.inputs[0] in in_order(node.args[:1]):
            raise refusal("indexing", "the tensor is made of the score; use torch.where", node.line)
    b, names = Builder(), ("score", *COORDINATES)
    own = [b.make("input", (), (place,), (), x.dtype) for place, x in enumerate(graph.inputs[: len(names)])]
    for node, name in zip(own, names, strict=True):
        node.name = name
    upstream = graph.inputs[len(found.places) :]
    given = dict(zip(graph.inputs, own, strict=False)) | dict.fromkeys(upstream, b.constant(1, torch.float32))
    scalars = Scalars(b, given, own[1:3] if is_packed else own[1:])

    results = {kind: scalars.of(node) for kind, node in zip(kinds, graph.outputs, strict=False)}
    if MASKED in results:
        results[MASKED] = b.apply("where", results[MASKED], own[0], -torch.inf)
    results = {kind: scalars.nan_if_out_of_range(node) for kind, node in results.items()}
    if MODDED in results and found.no_gradient is None:
        slope = graph.outputs[len(kinds)] if 0 in found.differentiated else None
        if slope is None or _is_linear(slope, upstream):
            results[SLOPE] = scalars.of(slope) if slope else b.constant(0, torch.float32)

    table_names = Names(_TAKEN)
    for traced, table in scalars.tables.items():
        table.name = table_names.new(traced.name)
        if traced.dtype not in NAMES or (traced.dtype.itemsize == 1 and traced.dtype.is_floating_point):
            raise TypeError(f"a mod reads {table.name}, which is {traced.dtype}; convert it to 32 bits")
    order = (MODDED, SLOPE, MASKED)
    outputs = [Node("copy", (x,), (order.index(name),), (), torch.float32, name) for name, x in results.items()]
    mods = Mods(Graph((*own, *scalars.tables.values()), (), tuple(outputs)))
    return mods, list(map(graph.inputs.index, scalars.tables))


def _is_linear(gradient: Node, upstream: Sequence[Node]) -> bool:
    """As a true derivative is. One that an autograd.Function defines may clip, say."""
    carrying = set(upstream)
    for node in in_order([gradient]):
        if places := [place for place, arg in enumerate(node.args) if arg in carrying]:
            if not (node.op in _LINEAR or (node.op == "mul" and len(places) == 1) or (node.op, places) == ("div", [0])):
                return False
            carrying.add(node)
    return True


def name_in_torch(op: FlashAttention) -> str:
    return f"{op.name}_{digest(op.definition())}"


@functools.cache
def _in_torch(op: FlashAttention) -> FlashAttention:
    assert op.plain and op.mods
    mods = op.mods
    backward = flash.BACKWARD_OF.get(op.plain)
    if backward is None and MODDED in mods.results and SLOPE not in mods.results:
        raise refusal("the derivative of score_mod", "one of its steps has none", "")
    name = name_in_torch(op)
    gradient = None if backward is None else gradient_of(op, lambda: _in_torch(backward.with_mods(mods)))
    op.in_torch = TorchOperator(op, gradient, name)
    count_like(name, op.name)
    return op


FlashAttention.trace_mods = trace_mods

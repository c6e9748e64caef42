"""Attention's mods under torch.compile.

Dynamo traces the mods on scalars and then a call without them, and so finds and guards all that they read. It hands us
that graph. Its first parts become the mods again, and the last calls the operator that holds those.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from opengemm.dispatch.routing import run
from opengemm.fusion.arguments import example_of
from opengemm.fusion.attention_mods import KINDS, applied, check_arguments, name_in_torch, trace_mods
from opengemm.fusion.dynamo import with_floats
from opengemm.fusion.specialising import other_size
from opengemm.ops.attention import flash
from opengemm.ops.attention.modded import FlashAttention
from opengemm.pytorch.library import define

_END_OF_MOD = define("_end_of_mod(str kind, Tensor[] scalars, Tensor result) -> ()", lambda *_: None, lambda *_: None)
_PLAIN = {f"opengemm::{op.name}": op for pair in flash.BACKWARD_OF.items() for op in pair}


def run_compiled(op: FlashAttention, tensors: Any, options: Any, score_mod: Any, mask_mod: Any, config: Any) -> Any:
    """Dynamo traces this."""
    check_arguments({"q": tensors[op.tensor_names.index("q")], "score_mod": score_mod, "mask_mod": mask_mod})
    call = op, tensors, options, score_mod, mask_mod, config
    return torch.ops.higher_order.dynamo_bypassing_wrapper(_with_mods, _mods_and_plain_call, *call)


def _mods_and_plain_call(op: Any, tensors: Any, options: Any, score_mod: Any, mask_mod: Any, config: Any) -> Any:
    device = tensors[op.tensor_names.index("q")].device
    for kind, mod, score in zip(KINDS, (score_mod, mask_mod), ([torch.float32], []), strict=True):
        if mod is not None:
            scalars = [torch.zeros((), dtype=dtype, device=device) for dtype in score + [torch.int32] * 4]
            # Dynamo takes it for a side effect that `applied` enters a mode, although it leaves that again.
            result = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
                applied, kind, mod, scalars
            )
            _END_OF_MOD(kind, scalars, result)
    return run(op, tensors, options, config)


def _with_mods(graph: Any) -> Callable[..., Any]:
    if not isinstance(graph, fx.GraphModule):  # dynamo has broken its graph at a mod that it cannot follow
        return flash.run_with_mods
    if "opengemm_attention" not in graph.meta:  # a back end that does not compile comes here at each call
        graph.meta["opengemm_attention"] = with_floats(graph, _Attention(graph))
    return graph.meta["opengemm_attention"]


class _Attention:
    def __init__(self, graph: fx.GraphModule) -> None:
        self._inputs = list(graph.graph.find_nodes(op="placeholder"))
        self._mods: dict[str, tuple[fx.GraphModule, list[fx.Node]]] = {}
        steps: list[fx.Node] = []
        for node in graph.graph.nodes:
            if node.target is _END_OF_MOD:
                kind, scalars, result = node.args
                self._mods[kind], steps = _part(graph, steps, scalars, result), []
            elif node.op not in ("placeholder", "output"):
                steps.append(node)
        self._rest, self._read_by_rest = _part(graph, steps, [], graph.graph.output_node().args[0])

    def __call__(self, *inputs: Any) -> Any:
        given = dict(zip(self._inputs, inputs, strict=True))
        return _Swapping(self._rest, functools.partial(self._attend, given)).run(*map(given.get, self._read_by_rest))

    def _attend(self, given: Mapping[fx.Node, Any], plain: Any, args: Sequence[Any]) -> Any:
        arguments = dict(zip((each.name for each in plain._schema.arguments), args, strict=True))
        op, tables = self._traced(_PLAIN[plain._schema.name.rstrip("_")], arguments["q"], given)
        modded = getattr(torch.ops.opengemm, name_in_torch(op) + "_" * plain._schema.name.endswith("_")).default
        arguments |= {**tables, "mods": op.defaults["mods"]}
        return modded(*(arguments[each.name] for each in modded._schema.arguments))

    def _traced(self, plain: FlashAttention, q: Tensor, given: Mapping[fx.Node, Any]) -> Any:
        def traced(convert: Callable[[Any], Any]) -> tuple[FlashAttention, dict[str, Tensor]]:
            mods = {
                kind: functools.partial(part.forward, *(convert(given[node]) for node in read))
                for kind, (part, read) in self._mods.items()
            }
            return trace_mods(plain, {"q": q, **mods}, torch.ops.aten.lift_fresh_copy.default)  # a mod's own constants

        op, tables = traced(_fixed)
        read = (given[node] for _, nodes in self._mods.values() for node in nodes)
        sizes = [size for x in read if isinstance(x, Tensor) for size in x.shape if isinstance(size, torch.SymInt)]
        # A table's sizes are read at run time, unless the mod has computed with them.
        with contextlib.suppress(Exception):  # such as a reshape to a fixed size
            if not sizes or all(traced(functools.partial(_resized, scale))[0] is op for scale in (0, 1)):
                return op, tables
        list(map(int, sizes))  # which guards them
        return op, tables


class _Swapping(fx.Interpreter):
    """Runs a graph, and hands its call of attention to a function."""

    def __init__(self, graph: fx.GraphModule, attend: Callable[[Any, Sequence[Any]], Any]) -> None:
        super().__init__(graph)
        self._attend, self.extra_traceback = attend, False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, torch._ops.OpOverload) and target._schema.name.rstrip("_") in _PLAIN:
            return self._attend(target, args)
        return super().call_function(target, args, kwargs)


def _part(
    graph: fx.GraphModule, steps: Sequence[fx.Node], arguments: Sequence[fx.Node], result: Any
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """The steps and all that they need, as a function of the graph's inputs that they read, and then of `arguments`."""
    needed = set(steps)
    fx.map_arg(result, needed.add)
    for node in reversed(graph.graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    read = [node for node in graph.graph.find_nodes(op="placeholder") if node in needed]
    part = fx.Graph()
    copies = {node: part.placeholder(node.name) for node in (*read, *arguments)}
    for node in graph.graph.nodes:
        if node in needed and node not in copies:
            copies[node] = part.node_copy(node, copies.__getitem__)
    part.output(fx.map_arg(result, copies.__getitem__))
    return fx.GraphModule(graph, part), read


def _fixed(value: Any) -> Any:
    """A mod's numbers are compiled into its kernel. Asking for a symbolic one's value guards it."""
    return int(value) if isinstance(value, torch.SymInt) else float(value) if type(value) is torch.SymFloat else value


def _resized(scale: int, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return _fixed(value)
    return value.new_empty(
        [other_size(example_of(x), 0, scale) if isinstance(x, torch.SymInt) else x for x in value.shape]
    )


FlashAttention.run_compiled = run_compiled

"""A whole traced function as one operator, with one C entry that launches all its kernels. Emitted files are this."""

import inspect
import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opengemm.codegen.render import render_together
from opengemm.expr.graph import Graph, Node, behind_views
from opengemm.expr.names import Names
from opengemm.expr.sizes import dense_strides, factor_of, symbols_of, value_of
from opengemm.expr.text import TYPE_NAMES, fingerprint, named_lines, parse_graph
from opengemm.formats.table import format_named
from opengemm.ops.fused.body import alignment_of
from opengemm.ops.fused.code import size_text
from opengemm.ops.fused.elements import strides_of
from opengemm.ops.fused.generated import EXAMPLE_NUMBER, Generated, has_partial_functions, noise
from opengemm.ops.fused.launches import Launch
from opengemm.ops.fused.reference import Bounded, evaluate, exactly
from opengemm.ops.gemm.op import GEMM
from opengemm.spec.gpu import SHARED_KIB, Gpu
from opengemm.spec.kernel import Config, Kernel
from opengemm.spec.layout import ALIGNMENT, Layout
from opengemm.spec.op import Tensors
from opengemm.spec.problem import Call, Problem

_FEW = 5  # of each run-time size but one, in a call that is quick to check


@dataclass(frozen=True)
class FunctionProblem(Problem):
    steps: str  # the fingerprint of its graph


@dataclass(frozen=True)
class FunctionConfig(Config):
    kernels: int  # each has knobs of its own, which its part of the file gives


class _AllKernels(Kernel[FunctionProblem, FunctionConfig]):
    name = "fused.program"
    archs = tuple(SHARED_KIB)
    revision = 1
    config_type = FunctionConfig

    def __init__(self, title: str, graph: Graph, launches: Sequence[tuple[Launch, Config]]) -> None:
        self._title, self._launches = title, launches
        self._handed_on = [x for launch, _ in launches for x in launch.body.written if x not in graph.outputs]

    def candidates(self, problem: FunctionProblem, gpu: Gpu) -> list[FunctionConfig]:
        return [FunctionConfig(len(self._launches))]

    def refusal(self, problem: FunctionProblem) -> str | None:
        for (_, op, call, *_), _ in self._launches:
            if op.kernel_for(replace(call.problem, arch=problem.arch)) is not op.kernel_for(call.problem):
                return f"it was cut for {call.problem.arch}"
        return None

    def config_refusal(self, problem: FunctionProblem, config: FunctionConfig) -> str | None:
        return None if config.kernels == len(self._launches) else f"it has {len(self._launches)} kernels"

    def needs_workspace(self, problem: FunctionProblem, config: FunctionConfig) -> bool:
        own = (op.kernel_for(call.problem).needs_workspace(call.problem, x) for (_, op, call, *_), x in self._launches)
        return bool(self._handed_on) or any(own)

    def template(self, problem: FunctionProblem, config: FunctionConfig) -> str:
        return "fused/program.cu.j2"

    def context(self, problem: FunctionProblem, config: FunctionConfig) -> dict[str, Any]:
        helpers, contexts = render_together([(launch.op, launch.call, each) for launch, each in self._launches])
        scratch = {buffer.name: f"size_t{{{buffer.dtype.itemsize}}} * {buffer.numel}" for buffer in self._handed_on}
        stages, summary = [], []
        for number, ((launch, knobs), context) in enumerate(zip(self._launches, contexts, strict=True), 1):
            body, namespace = launch.body, f"kernel{number}_{launch.body.title}"
            scalars = [each.name if isinstance(each, Node) else size_text(each, "") for each in launch.scalars]
            arguments = [*(_pointer(*each) for each in launch.pointers), *scalars]
            if context["has_workspace"]:
                arguments.append(f"workspace{number}")
                scratch[arguments[-1]] = f"{namespace}::workspace_bytes({', '.join(scalars[: len(launch.call.sizes)])})"
            title = f"Kernel {number}: {body.summary}"
            stages.append({**context, "title": title, "config": knobs, "namespace": namespace, "arguments": arguments})
            summary += [
                title,
                f"  from {', '.join(x.name for x in body.read)} to {', '.join(x.name for x in body.written)}",
            ]
        return {
            "purpose": f"{self._title}, traced from torch, for {problem.arch}.",
            "includes": sorted({name for context in contexts for name in context["includes"]}),
            "helpers": helpers,
            "stages": stages,
            "summary": [line for each in summary for line in textwrap.wrap(each, 114, subsequent_indent="    ")],
            "scratch": scratch,
        }


def _pointer(buffer: Node, offset: Any) -> str:
    if not offset.terms and not offset.offset:
        return buffer.name
    return f"static_cast<const uint8_t*>({buffer.name}) + {(offset * buffer.dtype.itemsize).spelled({}, {})}"


class Program(Generated[FunctionProblem]):
    name = "fused"
    problem_type = FunctionProblem
    size_names = ()

    def __init__(
        self, title: str, graph: Graph, stored: set[Node], launches: Sequence[tuple[Launch, Config]] = ()
    ) -> None:
        """One that is read from a file has no launches: the file is its kernel."""
        self.title, self.graph, self._stored = Names().new(title), graph, stored
        self.kernels = (_AllKernels(self.title, graph, launches),)
        self.tensor_names = tuple(node.name for node in (*graph.inputs, *graph.outputs))
        self.outputs = tuple(node.name for node in graph.outputs)
        self.option_names = tuple(node.name for node in graph.numbers)
        self.symbols = tuple(sorted({x for node in graph.inputs for size in node.shape for x in symbols_of(size)}))
        self.may_need_positives = has_partial_functions(graph.nodes)

    @classmethod
    def blank(cls) -> "Program":
        return cls("blank", Graph((), (), ()), set())

    def __reduce__(self) -> tuple[Any, ...]:
        return _defined_by, (self.definition(),)

    def definition(self) -> list[str]:
        return [f"def {self.title}", *named_lines(self.graph, self._stored)]

    def defined_by(self, definition: Sequence[str]) -> "Program":
        return _defined_by(definition)

    @property
    def function(self) -> Any:  # type: ignore[override]
        """Only its signature, by which `run_kernel` sorts its arguments."""

        def traced() -> None: ...

        given = [node.name for node in (*self.graph.inputs, *self.graph.numbers)]
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in given]
        parameters += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in self.outputs]
        vars(traced).update(__signature__=inspect.Signature(parameters))
        return traced

    def call_with(self, arch: str, sizes: Mapping[str, int], numbers: Sequence[float]) -> Call[FunctionProblem]:
        dtype = TYPE_NAMES[(*self.graph.inputs, *self.graph.outputs)[0].dtype]
        problem = FunctionProblem(arch, dtype, fingerprint(self.graph))
        return Call(problem, {x: sizes[x] for x in self.symbols}, dict(zip(self.option_names, numbers, strict=True)))

    def typical_call(self, problem: FunctionProblem, rows: int | None = None) -> Call[FunctionProblem]:
        if problem.steps != fingerprint(self.graph):
            raise ValueError(f"its steps do not have the fingerprint {problem.steps}")
        sizes = {name: (rows or _FEW) if name == self.symbols[-1] else _FEW for name in self.symbols}
        return self.call_with(problem.arch, sizes, [EXAMPLE_NUMBER] * len(self.option_names))

    def other_calls(self, call: Call[FunctionProblem]) -> list[Call[FunctionProblem]]:
        """For checking a general entry: with ragged tiles, and with one row."""
        if not self.symbols:
            return []
        ragged = self.typical_call(call.problem, 77 if list(call.sizes.values()) != [77] else 45).sizes
        return [replace(call, sizes=sizes) for sizes in (ragged, dict.fromkeys(ragged, 1))]

    def bind(self, arch: str, tensors: Mapping[str, Layout], *_: Any, **numbers: Any) -> Call[FunctionProblem]:
        sizes: dict[str, int] = {}
        axes = [pair for x in self.graph.inputs for pair in zip(x.shape, tensors[x.name].shape, strict=False)]
        for size, actual in sorted(axes, key=lambda pair: len(symbols_of(pair[0]))):
            for name in set(symbols_of(size)) - set(sizes):
                sizes[name] = actual // max(value_of(size, dict.fromkeys(self.symbols, 1) | sizes), 1)
        sizes = dict.fromkeys(self.symbols, 1) | sizes
        call = self.call_with(arch, sizes, [float(numbers[name]) for name in self.option_names])
        for name, wanted in self.layouts(call).items():
            given = tensors.get(name, wanted)
            if (given.shape, given.dtype) != (wanted.shape, wanted.dtype):
                raise ValueError(
                    f"{name} must be {wanted.dtype} {list(wanted.shape)}, got {given.dtype} {list(given.shape)}"
                )
            strides = zip(given.shape, given.strides, wanted.strides, strict=True)
            alignment = wanted.misalignment or ALIGNMENT
            if any(size > 1 and a != b for size, a, b in strides) or given.misalignment % alignment:
                raise ValueError(
                    f"{name} must have the strides {list(wanted.strides)}, and be aligned to {alignment} bytes"
                )
        return call

    def options_of(self, call: Call[FunctionProblem]) -> dict[str, Any]:
        return dict(call.others)

    def shape_of(self, call: Call[FunctionProblem]) -> tuple[int, ...]:
        return next(iter(self.layouts(call).values())).shape

    def layouts(self, call: Call[FunctionProblem]) -> dict[str, Layout]:
        def layout(node: Node) -> Layout:
            shape, strides = (tuple(value_of(x, call.sizes) for x in each) for each in (node.shape, strides_of(node)))
            return Layout(shape, strides, node.dtype, alignment_of(node) % ALIGNMENT)

        return {node.name: layout(node) for node in (*self.graph.inputs, *self.graph.outputs)}

    def drawn(
        self, call: Call[FunctionProblem], generator: torch.Generator, is_positive: bool
    ) -> dict[str, torch.Tensor]:
        nodes, layouts = self.graph.nodes, self.layouts(call)
        bound = min((value_of(node.numel, call.sizes) for node in nodes if node.op == "iota"), default=8)
        scales, coded = {}, {}
        for node in (node for node in nodes if node.op == "product"):
            entry, (a, b) = format_named(node.attrs[0]), (arg.shape for arg in node.args[:2])
            k = entry.a.values(value_of(a[-1], call.sizes))
            if not (entry.scale or entry.is_weight_only or entry.a.is_packed or entry.b.is_packed):
                scales[behind_views(node.args[1])] = 1 / math.sqrt(max(k, 1))
                continue
            shape = (value_of(a[-2], call.sizes), b[-2], k)
            operands = GEMM.random_inputs(GEMM.call_for(call.problem.arch, entry, shape), generator)
            for name, arg in zip(("a", "b", *node.attrs[1:]), map(behind_views, node.args), strict=True):
                if arg.op == "input" and name in operands and operands[name].numel() == layouts[arg.name].numel:
                    coded[arg] = operands[name].view(arg.dtype).reshape(layouts[arg.name].shape)
        return {
            node.name: coded[node]
            if node in coded
            else noise(layouts[node.name], generator, is_positive, max(bound, 2), scales.get(node, 1))
            for node in self.graph.inputs
        }

    def results(self, call: Call[FunctionProblem], inputs: Tensors) -> dict[str, Bounded]:
        device = next(iter(inputs.values())).device

        def leaf(node: Node) -> Bounded:
            return exactly(
                inputs[node.name] if node.op == "input" else torch.tensor(call.others[node.name], device=device)
            )

        found = evaluate(self.graph.outputs, leaf, call.sizes, device, self._stored)
        return dict(zip(self.outputs, found, strict=True))

    def flops(self, call: Call[FunctionProblem]) -> int:
        work = (2 * node.numel * node.args[0].shape[-1] for node in self.graph.nodes if node.op == "product")
        return sum(value_of(each, call.sizes) for each in work) or max(x.numel for x in self.layouts(call).values())

    def label(self, call: Call[FunctionProblem]) -> str:
        return f"{self.title} {call.problem.dtype} {'x'.join(map(str, self.shape_of(call)))}".rstrip()

    def entry_name(self, call: Call[FunctionProblem]) -> str:
        return self.label(call).replace(" ", "_")

    def contract(self, call: Call[FunctionProblem]) -> list[str]:
        nodes = (*self.graph.inputs, *self.graph.outputs)
        lines, width = [], max(len(node.name) for node in nodes)
        for node in nodes:
            notes = ["written"] * (node in self.graph.outputs)
            axes = zip(node.shape, strides_of(node), dense_strides(node.shape), strict=True)
            if any(size != 1 and stride != dense for size, stride, dense in axes):
                notes.append(f"strides {', '.join(map(str, strides_of(node)))}")
            notes += [f"aligned to {alignment_of(node)} bytes"] * (alignment_of(node) < ALIGNMENT)
            shape = ", ".join(map(str, node.shape))
            lines.append("; ".join([f"{node.name:<{width}}  [{shape}] {TYPE_NAMES[node.dtype]}", *notes]))
        lines += ["", f"Unless it says otherwise, a tensor is contiguous and aligned to {ALIGNMENT} bytes."]
        sums_rows = any(
            node.op == "product" and factor_of(x := node.args[0].shape[-1]) != x for node in self.graph.nodes
        )
        return [*lines, f"An output overlaps no other tensor.{' Each size is at least 1.' * sums_rows}"]


def _defined_by(definition: Sequence[str]) -> Program:
    graph, stored = parse_graph(definition[1:])
    if not graph.outputs:
        raise ValueError("it has lost its `// step:` lines")
    if unfit := [node.name for node in graph.nodes if node.name and Names().new(node.name) != node.name]:
        raise ValueError(f"a step cannot have the name {unfit[0]}")
    return Program(definition[0].strip().removeprefix("def "), graph, stored)

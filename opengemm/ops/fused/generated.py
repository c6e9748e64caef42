"""What the operators of a traced function have in common, and how one of its kernels is checked by itself."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from opengemm.expr.builder import wide_type
from opengemm.expr.graph import Node
from opengemm.expr.index import Index
from opengemm.expr.sizes import value_of
from opengemm.ops.fused.body import Body, alignment_of, span_of
from opengemm.ops.fused.reference import Bounded, evaluate, exactly, reduced
from opengemm.spec.layout import ALIGNMENT, Layout
from opengemm.spec.op import Op, Tensors
from opengemm.spec.problem import Call, P

EXAMPLE_NUMBER = 0.75


class Generated(Op[P]):
    """Its reference comes with a tolerance for each element."""

    dtypes = ()

    @abstractmethod
    def results(self, call: Call[P], inputs: Tensors) -> dict[str, Bounded]: ...

    @abstractmethod
    def drawn(self, call: Call[P], generator: torch.Generator, is_positive: bool) -> dict[str, Tensor]: ...

    def random_inputs(self, call: Call[P], generator: torch.Generator) -> dict[str, Tensor]:
        """Of either sign, unless the function then gives NaN, as after a logarithm."""
        inputs = self.drawn(call, generator, is_positive=False)
        if self.may_need_positives and any(x.value.isnan().any() for x in self.results(call, inputs).values()):
            return self.drawn(call, generator, is_positive=True)
        return inputs

    may_need_positives = False

    def reference(self, call: Call[P], inputs: Tensors) -> dict[str, Tensor]:
        return self.reference_with_slack(call, inputs)[0]

    def reference_with_slack(self, call: Call[P], inputs: Tensors) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        results, layouts = self.results(call, inputs), self.layouts(call)
        values = {name: result.stored_as(layouts[name].dtype).value for name, result in results.items()}
        return values, {name: result.slack(layouts[name].dtype) for name, result in results.items()}

    def tolerance(self, call: Call[P], output: str) -> tuple[float, float]:
        return 0.0, 0.0

    def peer(self, call: Call[P]) -> Callable[[Tensors], object] | None:
        return None

    def call_for(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("a traced function's kernels take their sizes from its arguments")


class Stage(Generated[P]):
    """One kernel, which is tuned by itself at the sizes that it first met. Only its function calls and emits it."""

    option_names = ()
    bind = options_of = entry_name = contract = Generated.call_for

    def __init__(self, body: Body, symbols: Mapping[str, int], call: Call[P], prefix: str = "") -> None:
        self.body, self._symbols, self._call, self._prefix = body, symbols, call, prefix
        self.spelling = body
        self._names = {buffer: prefix + buffer.name for buffer in (*body.loaded, *body.written)}
        self.outputs = tuple(self._names[buffer] for buffer in body.written)
        self.may_need_positives = has_partial_functions(body.nodes)

    def typical_call(self, problem: P, rows: int | None = None) -> Call[P]:
        return self._call

    def shape_of(self, call: Call[P]) -> tuple[int, ...]:
        return value_of(self.body.space.rows, self._symbols), max(self.body.widths, default=1)

    def label(self, call: Call[P]) -> str:
        return f"({self.body.summary}) {'x'.join(map(str, self.shape_of(call)))}"

    def layouts(self, call: Call[P]) -> dict[str, Layout]:
        """Each buffer is flat here."""

        def length(buffer: Node) -> int:
            return (
                value_of(buffer.numel, self._symbols) and span_of(buffer).last(lambda x: value_of(x, self._symbols)) + 1
            )

        return {
            name: Layout((length(x),), (1,), x.dtype, alignment_of(x) % ALIGNMENT) for x, name in self._names.items()
        }

    def drawn(self, call: Call[P], generator: torch.Generator, is_positive: bool) -> dict[str, Tensor]:
        layouts, bound = self.layouts(call), min((math.prod(x.shape) for x in self.body.of_kind("position")), default=8)
        names = [self._names[buffer] for buffer in self.body.loaded]
        return {name: noise(layouts[name], generator, is_positive, max(bound, 2)) for name in names}

    def results(self, call: Call[P], inputs: Tensors, sums: Bounded | None = None) -> dict[str, Bounded]:
        """Each node is [rows, parts, columns], or broadcasts to that."""
        body, symbols, device = self.body, self._symbols, next(iter(inputs.values())).device
        rows, parts = value_of(body.space.rows, symbols), body.space.parts

        def places(index: Index, cols: int) -> Tensor:
            counts = {"row": (rows, 1, 1), "part": (1, parts, 1), "col": (1, 1, cols)}
            variables = {name: torch.arange(math.prod(x), device=device).view(x) for name, x in counts.items()}
            return torch.as_tensor(index.evaluated(variables, symbols), device=device)

        def leaf(node: Node) -> Bounded:
            if node.op == "number":
                return exactly(torch.tensor(call.others[self._prefix + node.attrs[0].name], device=device))
            at = places(node.attrs[-1], math.prod(node.shape))
            if node.op == "sum" and sums is not None:
                return sums.mapped(lambda x: x.reshape(rows, parts, -1)[..., at.flatten()])
            return (
                Bounded(at)
                if node.op == "position"
                else exactly(inputs[self._names[node.attrs[0]]]).mapped(lambda x: x[at])
            )

        found = evaluate([each.value for each in body.results], leaf, symbols, device)
        results = {}
        for buffer in body.written:
            value = torch.zeros(value_of(buffer.numel, symbols), dtype=wide_type(buffer.dtype), device=device)
            results[self._names[buffer]] = Bounded(value, torch.zeros_like(value, dtype=torch.float64))
        for store, result in zip(body.stores, found, strict=False):
            at = places(store.place, store.cols).expand(rows, parts, store.cols)
            for target, source in zip(
                results[self._names[store.buffer]], (result.value, result.known_error), strict=True
            ):
                target[at] = source.to(target.dtype)  # type: ignore[index, union-attr]
        for fold, result in zip(body.folds, found[len(body.stores) :], strict=True):
            width = value_of(fold.period, symbols) * fold.cols
            by_column = result.mapped(lambda x: x.expand(rows, 1, fold.cols).reshape(-1, width).T)  # noqa: B023
            total = reduced(fold.kind, by_column).mapped(Tensor.contiguous)
            for target, source in zip(results[self._names[fold.buffer]], (total.value, total.known_error), strict=True):
                target.view(-1, fold.width)[:, fold.first : fold.first + fold.cols] = source.view(-1, fold.cols)  # type: ignore[union-attr]
        return results


def has_partial_functions(nodes: Iterable[Node]) -> bool:
    return any(node.op in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow") for node in nodes)


def noise(layout: Layout, generator: torch.Generator, is_positive: bool, bound: int, scale: float = 1) -> Tensor:
    """Integers lie below `bound`, so that they can be labels."""
    if not layout.dtype.is_floating_point:
        high = 2 if layout.dtype == torch.bool else min(bound, torch.iinfo(layout.dtype).max)
        return torch.randint(high, layout.shape, generator=generator, device=generator.device).to(layout.dtype)
    values = torch.randn(layout.shape, generator=generator, device=generator.device, dtype=torch.float32)
    return (scale * (values.abs() + 0.1 if is_positive else values)).to(layout.dtype)

"""A pointwise kernel with no template of its own: its arithmetic is printed from its torch formula, as og.fuse's is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opengemm.expr.builder import Builder
from opengemm.expr.functions import ACTIVATIONS
from opengemm.expr.graph import in_order
from opengemm.expr.names import Names
from opengemm.expr.printer import Scope, Text
from opengemm.expr.terms import Term
from opengemm.ops.declared.kernels import BlockConfig, MapKernel
from opengemm.ops.declared.parameters import Values


@dataclass(eq=False)
class FormulaKernel(MapKernel):
    body: str = "skeletons/formula.cuh.j2"
    of_operands: Callable[[Values], Any] | None = None  # in place of the operator's formula, if those differ

    def context(self, problem: Any, config: BlockConfig) -> dict[str, Any]:
        op, build, context = problem.op, Builder(), super().context(problem, config)
        spellings = {each.name: each.name for each in context["read"]} | {name: f"args.{name}" for name in op.numbers}
        leaves = {name: build.make("load", (), (name,), (), torch.float32) for name in spellings}
        known = vars(op.values_of(op.typical_call(problem))) | {
            name: Term(build, leaf) for name, leaf in leaves.items()
        }
        found = (self.of_operands or op.formula)(Values(**known))
        results = [term.node for term in (found if isinstance(found, tuple) else (found,))]
        scope = Scope({leaf: Text(spellings[name]) for name, leaf in leaves.items()}, Names(), (), ())
        texts = scope.spell(results)
        parameters = [f"float{'&' * (each in context['written'])} {each.name}" for each in context["operands"]]
        return {
            **context,
            "formula": "compute",
            "takes": "arguments" if op.numbers else "values",
            "formula_parameters": ["const Arguments& args"] * bool(op.numbers) + parameters,
            "formula_lines": scope.lines
            + [f"{x.name} = {y.code};" for x, y in zip(context["written"], texts, strict=True)],
            "activations": [name for name in ACTIVATIONS if any(node.op == name for node in in_order(results))],
        }

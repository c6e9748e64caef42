"""A product with traced steps in its epilogue: any of the GEMM kernels, which then stores nothing itself."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from opengemm.ops.declared.types import FLOAT_DTYPES
from opengemm.ops.fused.body import Body
from opengemm.ops.fused.generated import EXAMPLE_NUMBER, Stage
from opengemm.ops.fused.product_kernels import KERNELS, facts_of
from opengemm.ops.fused.reference import Bounded, exactly, product
from opengemm.ops.gemm import tensors
from opengemm.ops.gemm.epilogue import Traced
from opengemm.ops.gemm.op import GEMM
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.tensors import GemmCall
from opengemm.spec.layout import Layout
from opengemm.spec.op import Tensors
from opengemm.spec.problem import Call

PREFIX = "traced_"  # of the entry's parameters that the epilogue adds


@dataclass(frozen=True)
class TracedProblem(GemmProblem):
    steps: str = ""  # the fingerprint of its body
    body: Any = field(default=None, compare=False, repr=False)
    facts: Any = field(default=None, compare=False, repr=False)

    @property
    def traced(self) -> Traced:
        return self.facts

    @property
    def takes_halves(self) -> bool:
        return bool(self.body.product.takes_halves)


class TracedGemm(Stage[Any]):
    name = "fused_gemm"
    problem_type = TracedProblem
    kernels = KERNELS

    def __init__(self, body: Body, plain: GemmCall, symbols: Mapping[str, int]) -> None:
        """`plain` is the call that would store the product in f32."""
        fields = {each.name: getattr(plain.problem, each.name) for each in dataclasses.fields(plain.problem)}
        problem = TracedProblem(
            **{**fields, "out_order": "any"}, steps=body.fingerprint, body=body, facts=facts_of(body)
        )
        others = {name: value for name, value in plain.others.items() if not name.startswith("out_")}
        others |= {PREFIX + name: symbols[name] for name in body.symbols}
        others |= {PREFIX + number.name: EXAMPLE_NUMBER for number in body.numbers}
        super().__init__(body, symbols, Call(problem, plain.sizes, others), PREFIX)
        self._plain = plain

    def layouts(self, call: Call[Any]) -> dict[str, Layout]:
        operands = {name: layout for name, layout in tensors.layouts(self._plain).items() if name != "out"}
        return {**operands, **super().layouts(call)}

    def shape_of(self, call: Call[Any]) -> tuple[int, ...]:
        return GEMM.shape_of(self._plain)

    def has_work(self, call: Call[Any]) -> bool:
        return not self.has_empty_outputs(call)

    def flops(self, call: Call[Any]) -> int:
        return GEMM.flops(self._plain)

    def drawn(self, call: Call[Any], generator: torch.Generator, is_positive: bool) -> dict[str, torch.Tensor]:
        operands = GEMM.random_inputs(self._plain, generator)
        if operands["a"].dtype in FLOAT_DTYPES:  # so that the sums are about 1, as a function's steps expect
            operands["a"] *= 3 / math.sqrt(max(tensors.k_of(self._plain), 1))
        return {**operands, **super().drawn(call, generator, is_positive)}

    def results(self, call: Call[Any], inputs: Tensors, sums: Bounded | None = None) -> dict[str, Bounded]:
        operands = {name: exactly(inputs[name]) for name in tensors.layouts(self._plain) if name != "out"}
        sums = product(call.problem.dtype, operands, inputs["a"].shape[-1])
        if call.problem.takes_halves:
            sums = sums.mapped(lambda x: torch.stack(x.chunk(2, -1), -1))
        return super().results(call, inputs, sums)

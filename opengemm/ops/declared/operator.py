"""A signature, with the torch formula that it is checked and timed against."""

import importlib
import inspect
import math
import textwrap
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from opengemm.ops.declared.binding import Binding, contiguous_call
from opengemm.ops.declared.inference import infer_outputs
from opengemm.ops.declared.parameters import Output, Values
from opengemm.ops.declared.samples import Draw
from opengemm.ops.declared.signature import Signature
from opengemm.ops.declared.types import FLOATS, TYPES
from opengemm.spec.fields import to_fields
from opengemm.spec.kernel import Kernel
from opengemm.spec.layout import Layout
from opengemm.spec.op import Tensors
from opengemm.spec.problem import Call

_SIMULATED_ELEMENTS = 2**17
_LONGEST_NAME = 76  # of an entry point; with the longest suffix, its declaration then fits a line
_F32_ERROR = 1e-5  # relative; a few roundings, and the hardware's exponential

Formula = Callable[[Values], Any]


@dataclass(eq=False, repr=False, kw_only=True)
class Operator(Signature):
    kernels: Sequence[Kernel[Any, Any]]
    formula: Formula  # gives every output, absent ones too, from float64 tensors
    rival: Formula | Literal["formula"] | None = "formula"  # torch's usual way, on the tensors as they are
    samples: Callable[[Values, Draw], Mapping[str, torch.Tensor]] = lambda values, draw: {}  # where noise will not do
    # What cancellation adds to the error of f32 arithmetic; by output, if they differ. None: the result is exact.
    atol: float | Callable[[Values], Mapping[str, float]] | None = 0.0
    copies: str = ""  # where only part of a tensor is touched: the tensors that are as large as what is copied
    templates: Path | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _declared_in, (self.function.__module__, self.name)

    @property
    def summary(self) -> str:
        return " ".join((inspect.getdoc(self.function) or self.name).split("\n\n")[0].split()).replace("`", "")

    @property
    def torch_way(self) -> Formula | None:
        return self.formula if isinstance(self.rival, str) else self.rival

    def bind(self, arch: str, tensors: Mapping[str, Layout], *_: Any, **options: Any) -> Call[Any]:
        return Binding(self, tensors, options).call(arch)

    def infer_outputs(
        self, given: Mapping[str, Layout], options: Mapping[str, Any]
    ) -> dict[str, tuple[Any, torch.dtype]]:
        return infer_outputs(self, given, options)

    def call_for(self, arch: str, dtype: object, shape: Sequence[Any], **options: Any) -> Call[Any]:
        return contiguous_call(self, arch, dtype, shape, options)

    def output_shape(self, name: str, call: Call[Any], given: Mapping[str, Layout]) -> tuple[int, ...]:
        return Binding(self, given, self.options_of(call)).seen_shape(self.tensors[self.tensor_names.index(name)])

    def random_inputs(self, call: Call[Any], generator: torch.Generator) -> dict[str, torch.Tensor]:
        return self.drawn_inputs(call, Draw(generator))

    def drawn_inputs(self, call: Call[Any], draw: Draw) -> dict[str, torch.Tensor]:
        chosen = self.samples(self.values_of(call), draw)
        return {
            name: (chosen[name] if name in chosen else draw.like(shape, dtype)).reshape(shape).to(dtype)
            for name, (shape, _, dtype, _) in self.layouts(call).items()
            if name not in self.outputs or self.updates(call, name)
        }

    def widened(self, call: Call[Any], inputs: Tensors) -> dict[str, torch.Tensor]:
        """Copies of what the operator reads, with floats in float64."""
        read = {name: each for name, each in inputs.items() if name not in self.outputs or self.updates(call, name)}
        return {
            name: tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)
            for name, tensor in read.items()
        }

    def reference(self, call: Call[Any], inputs: Tensors) -> dict[str, torch.Tensor]:
        results = self.evaluate(self.formula, self.values_of(call), self.widened(call, inputs))
        return {name: result.reshape(inputs[name].shape) for name, result in results.items()}

    def tolerance(self, call: Call[Any], output: str) -> tuple[float, float]:
        values = self.values_of(call)
        if self.atol is None or values.types[output] not in FLOATS:
            return 0.0, 0.0
        limits = torch.finfo(TYPES[values.types[output]].dtype)
        atol = self.atol(values)[output] if callable(self.atol) else self.atol
        # Half a step of the type, subnormal ones too; and the hardware's exponential flushes those of f32.
        return limits.eps / 2 + _F32_ERROR, atol + max(limits.eps * limits.tiny / 2, torch.finfo(torch.float32).tiny)

    def peer(self, call: Call[Any]) -> Callable[[Tensors], object] | None:
        return None if self.torch_way is None else self.launcher(self.torch_way, call)

    def launcher(self, formula: Formula, call: Call[Any]) -> Callable[[Tensors], object]:
        """Another way to do a call's work, as a benchmark takes it."""
        values = self.values_of(call)
        read = [name for name in values.types if name not in self.outputs or self.updates(call, name)]
        return lambda tensors: tuple(self.evaluate(formula, values, {name: tensors[name] for name in read}).values())

    def flops(self, call: Call[Any]) -> int:
        """One for each element of the largest tensor: these operators are bound by memory."""
        return max(layout.numel for layout in self.layouts(call).values())

    def bytes_moved(self, call: Call[Any]) -> int:
        copied = [layout for name, layout in self.layouts(call).items() if name in self.copies.split()]
        return sum(2 * layout.numel * layout.dtype.itemsize for layout in copied) or super().bytes_moved(call)

    def quick_rows(self, call: Call[Any]) -> int:
        rows = self.shape_of(call)[0]
        elements = self.largest_tensor(self.values_of(call), ("count", self.size_names[0]))
        return max(1, math.floor(rows * min(1, _SIMULATED_ELEMENTS / max(elements, 1))))

    def label(self, call: Call[Any]) -> str:
        variant = [name if value is True else f"{name}={value}" for name, value in self._variant(call).items()]
        return " ".join([call.problem.dtype, "x".join(map(str, self._shown_shape(call))), *variant])

    def entry_name(self, call: Call[Any]) -> str:
        variant = [name if value is True else f"{name}_{value}" for name, value in self._variant(call).items()]
        plain = "_".join(map(str, [self.name, call.problem.dtype, *self._shown_shape(call)]))
        name = "_".join([plain, *variant]).lower()
        return name if len(name) <= _LONGEST_NAME else f"{plain}_{zlib.crc32(name.encode()):08x}"

    def contract(self, call: Call[Any]) -> list[str]:
        values, run_time = self.values_of(call), set(call.sizes)
        lines, width = [*textwrap.wrap(self.summary, 116), ""], max(map(len, values.types))
        for tensor in self.present(values):
            dims = [
                dim if dim.isdigit() or dim in run_time else f"{dim} = {getattr(values, dim)}"
                for dim in self.dims_of(tensor, values)
            ]
            role = (
                ""
                if tensor.name not in self.outputs
                else "; updated"
                if self.updates(call, tensor.name)
                else "; written"
            )
            if isinstance(tensor, Output) and tensor.may_be:
                role += f", and may be {' or '.join(tensor.may_be.split())}"
            lines.append(f"{tensor.name:<{width}}  [{', '.join(dims)}] {values.types[tensor.name]}{role}")
        but = f" other than {' or '.join(self.may_be_zero)}" if self.may_be_zero else ""
        lines += ["", f"Strides count elements. Where a size{but} is 0, nothing is written."]
        if self.aligned_rows:
            free = " and ".join(self.may_be_unaligned) * (call.problem.vector == 1)
            lines.append(f"Pointers, and the starts of rows, are aligned to 16 bytes{free and f', but for {free}'}.")
        elif call.problem.vector > 1:
            lines.append(f"Pointers, and the starts of rows, are aligned to {call.problem.vector} elements.")
        return lines

    def with_tensors(self, values: Values, tensors: Tensors) -> Values:
        return Values(**vars(values), **{name: tensors.get(name) for name in self.tensor_names})

    def evaluate(self, formula: Formula, values: Values, tensors: Tensors) -> dict[str, torch.Tensor]:
        results = formula(self.with_tensors(values, tensors))
        pairs = zip(self.outputs, results if isinstance(results, tuple) else (results,), strict=True)
        return {name: result for name, result in pairs if name in values.types}

    def _shown_shape(self, call: Call[Any]) -> list[int]:
        values = self.values_of(call)
        unused = set(self.run_time) - set(call.sizes)
        sizes = [getattr(values, name) for name in self.sizes if name not in unused]
        return sizes if values.count is None else list(call.sizes.values())

    def _variant(self, call: Call[Any]) -> dict[str, Any]:
        """The choices and types that tell this call from the plainest one."""
        problem, variant = call.problem, {}
        for name in self.choices:
            if getattr(problem, name) != self.defaults[name]:
                variant[name] = getattr(problem, name)
        variant.update(
            {name: value for name in (*self.unlisted_sizes, *self.extras) if (value := getattr(problem, name))}
        )
        for tensor in self.tensors:
            kind = to_fields(problem).get(tensor.name)
            if kind and (tensor.optional or kind != problem.dtype) and not getattr(tensor, "when", ""):
                variant[tensor.name] = kind == problem.dtype or kind
        return variant


def _declared_in(module: str, name: str) -> Operator:
    values = vars(importlib.import_module(module)).values()
    return next(op for op in values if isinstance(op, Operator) and op.name == name)

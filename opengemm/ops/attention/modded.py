"""Flash attention's operators, and the one that each pair of traced mods makes of them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from opengemm.expr.graph import Node
from opengemm.ops.attention import flash_formulas as formulas
from opengemm.ops.attention.common import Attention, check_length
from opengemm.ops.attention.mods import MASKED, MODDED, Mods, axis_name
from opengemm.ops.declared import Choice, Draw, Input, Output, Values, require
from opengemm.ops.declared.types import NAMES
from opengemm.spec.op import Op, Tensors
from opengemm.spec.problem import Call

TUNED_TOKENS = 4096
_DOCUMENTS = 3  # in a table of integers that is drawn for a check
_SIDE_OF_COMPUTED_AXES = 64  # of such a table, but for one axis that any difference of coordinates fits


@dataclass(eq=False, repr=False, kw_only=True)
class FlashAttention(Attention):
    compiles_slowly = True

    mods: Mods | None = None
    plain: "FlashAttention | None" = None  # the one without them

    # Takes a plain operator and a call's arguments, and gives the operator for its mods, and their tensors by name.
    # Tracing is the work of a layer above, which sets this.
    trace_mods: ClassVar[Callable[..., tuple["FlashAttention", dict[str, Tensor]]]]
    # That layer also sets this, which torch.compile traces in place of `flash.run_with_mods`.
    run_compiled: ClassVar[Callable[..., Any]]

    def typical_call(self, problem: Any, rows: int | None = None) -> Call[Any]:
        """Short sequences are tuned in a batch. One alone leaves most SMs idle, and favours too small a tile."""
        call = super().typical_call(problem, rows)
        if rows is not None or "batch" not in call.sizes or self.mods:  # a mod's tensors are drawn for one sequence
            return call
        batch = max(TUNED_TOKENS // call.sizes["queries"], 1)
        return dataclasses.replace(call, sizes={**call.sizes, "batch": batch})

    def has_outgrown(self, problem: Any, kernel: str) -> bool:
        return self.kernel_for(problem).name == f"{kernel}.sm100"

    def for_arguments(self, arguments: Mapping[str, Any]) -> tuple[Op[Any], dict[str, Any]]:
        others = {name: value for name, value in arguments.items() if name not in ("score_mod", "mask_mod")}
        if arguments.get("score_mod") is None and arguments.get("mask_mod") is None:
            return self, others
        op, tables = FlashAttention.trace_mods(self.plain or self, arguments)
        return op, {**others, **tables}

    def with_mods(self, mods: Mods) -> "FlashAttention":
        return _with_mods(self.plain or self, tuple(mods.lines()))

    def definition(self) -> list[str]:
        return [] if self.mods is None else self.mods.lines()

    def defined_by(self, definition: Sequence[str]) -> "FlashAttention":
        return _with_mods(self.plain or self, tuple(map(str.strip, definition))) if definition else self

    def __reduce__(self) -> tuple[Any, ...]:
        return super().__reduce__() if self.plain is None else (_with_mods, (self.plain, tuple(self.definition())))

    def default_of(self, name: str) -> Any:
        return self.mods.fingerprint if self.mods and name == "mods" else super().default_of(name)

    def values_of(self, call: Call[Any]) -> Values:
        values = super().values_of(call)
        values.traced = self.mods
        return values

    def reference_with_slack(self, call: Call[Any], inputs: Tensors) -> tuple[dict[str, Tensor], Tensors]:
        results = self.reference(call, inputs)
        if self.mods is None or MODDED not in self.mods.results:
            return results, {}
        growth = formulas.growth_of_errors(self.with_tensors(self.values_of(call), self.widened(call, inputs)))
        limits = {name: self.tolerance(call, name) for name in results}
        return results, {name: growth * atol + rtol * results[name].abs() for name, (rtol, atol) in limits.items()}

    def _shown_shape(self, call: Call[Any]) -> list[int]:
        return super()._shown_shape(call)[: len((self.plain or self).sizes)]

    def _variant(self, call: Call[Any]) -> dict[str, Any]:
        variant = {name: value for name, value in super()._variant(call).items() if name != "dropout_seed"}
        if self.mods is None:
            return variant
        tables = {table.name for table in self.mods.tables}
        kinds = {kind: True for kind, x in (("score_mod", MODDED), ("mask_mod", MASKED)) if x in self.mods.results}
        return {**{name: value for name, value in variant.items() if name not in tables}, **kinds}


@functools.cache
def _with_mods(plain: FlashAttention, definition: tuple[str, ...]) -> FlashAttention:
    mods = Mods.parsed(definition)
    axes = {axis_name(table, axis): (table, axis) for table in mods.tables for axis in range(len(table.shape))}
    tables = [
        Input(x.name, " ".join(axis_name(x, axis) for axis in range(len(x.shape))), (NAMES[x.dtype],), any_strides=True)
        for x in mods.tables
    ]
    inputs = [tensor for tensor in plain.tensors if not isinstance(tensor, Output)]

    def check(v: Values) -> None:
        plain.check(v)
        for name, (table, axis) in axes.items():
            _check_axis(v, mods, table, axis, getattr(v, name))

    return dataclasses.replace(
        plain,
        mods=mods,
        plain=plain,
        tensors=[*inputs, *tables, *plain.tensors[len(inputs) :]],
        options={**plain.options, "mods": Choice(("none", mods.fingerprint))},
        sizes={**plain.sizes, **dict.fromkeys(axes, 1)},
        run_time={**plain.run_time, **{name: functools.partial(_typical_size, mods, *x) for name, x in axes.items()}},
        positive=(*plain.positive, *axes),
        check=check,
        # Under a name of their own, since a stored entry cannot be judged without its mods.
        kernels=[dataclasses.replace(kernel, name=f"{kernel.name}_with_mods") for kernel in plain.kernels],  # type: ignore[type-var]
        samples=lambda v, draw: plain.samples(Values(**vars(v), drawn_tables=_drawn_tables(v, mods, draw)), draw),
        rival=None,
    )


def _extents(v: Values) -> dict[str, int]:
    return {"b": v.batch if hasattr(v, "batch") else v.bounds - 1, "h": v.heads, "q_idx": v.queries, "kv_idx": v.keys}


def _check_axis(v: Values, mods: Mods, table: Node, axis: int, size: int) -> None:
    check_length(f"elements along an axis of {table.name}", size)
    for coordinate in sorted(mods.indexed_by(table, axis) - {""}):
        extent = _extents(v)[coordinate]
        require(
            size >= extent, f"axis {axis} of {table.name} has size {size}, and {coordinate} goes up to {extent - 1}"
        )


def _typical_size(mods: Mods, table: Node, axis: int, v: Values) -> int:
    computed = [each for each in range(len(table.shape)) if "" in mods.indexed_by(table, each)]
    other = 1 if axis not in computed else v.queries + v.keys if len(computed) < 3 else _SIDE_OF_COMPUTED_AXES
    return max(other, *(_extents(v).get(coordinate, 1) for coordinate in mods.indexed_by(table, axis)))


def _drawn_tables(v: Values, mods: Mods, draw: Draw) -> dict[str, Tensor]:
    """Integers are few and rise, as the numbers of documents do. So they can be indices, and divisors too."""

    def drawn(table: Node) -> Tensor:
        shape = [getattr(v, axis_name(table, axis)) for axis in range(len(table.shape))]
        if table.dtype == torch.bool:
            return draw.uniform(*shape) < 0.8
        if table.dtype.is_floating_point:
            return (0.25 + draw.uniform(*shape)).to(table.dtype)
        return draw.integers(1, 1 + _DOCUMENTS, *shape).sort().values.to(table.dtype)

    return {table.name: drawn(table) for table in mods.tables}

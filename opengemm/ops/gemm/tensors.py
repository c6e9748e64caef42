"""The tensors that a GEMM's C entry takes, and which of their strides it takes at run time."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from opengemm.formats.elements import ELEMENTS
from opengemm.formats.quantization import SCALE_BLOCK
from opengemm.formats.scales import blocked_size
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.spec.layout import Layout
from opengemm.spec.problem import Call

GemmCall = Call[GemmProblem]
AXES = ("batch", "row", "col")


class Slot(NamedTuple):
    """Each tensor is a stack of matrices, some of whose axes may be missing."""

    dtype: torch.dtype
    sizes: dict[str, int]  # by axis
    fixed: tuple[str, ...] = ()  # the axes whose stride is 1, or does not matter


def k_of(call: GemmCall) -> int:
    return call.sizes.get("k", call.problem.k)


def slots(problem: GemmProblem, sizes: Mapping[str, int]) -> dict[str, Slot]:
    """In the C entry's order."""
    entry, m, n, k = problem.format, sizes["m"], problem.n, sizes.get("k", problem.k)
    each = {"batch": sizes["batch"]} if problem.batch else {}
    each_with_rows = {} if problem.grouped else each  # groups share the tensors that have a row for each row of A
    found = {}
    fixed: tuple[str, ...]
    for name, rows, dtype in (("a", m, entry.torch_dtype), ("b", n, entry.torch_dtype_b)):
        repack, transposed, shared = (getattr(problem, f"{flag}_{name}") for flag in ("repack", "transposed", "shared"))
        shape = {**({} if shared else each), "row": rows, "col": entry.columns(name, k)}
        if name == "a" and problem.gathers:
            shape["row" if problem.grouped else "col"] = sizes["tokens"]
        found[name] = Slot(dtype, shape, () if repack else ("row",) if transposed else ("col",))
    if problem.grouped or problem.grouped_k:
        found["offsets"] = Slot(torch.int32, {"col": sizes["batch"] + 1}, ("col",))
    if problem.gathers:
        found["gather"] = Slot(torch.int32, {"col": m if problem.grouped else k}, ("col",))
    for name in entry.scaled_operands:
        size = blocked_size(m if name == "a" else n, entry.scale_columns(k)) * found[name].sizes.get("batch", 1)
        found[f"sf{name}"] = Slot(entry.sf_dtype or torch.uint8, {"col": size}, ("col",))
    along_n = () if problem.strided_along_n else ("col",)
    if problem.c != "none":
        found["c"] = Slot(ELEMENTS[problem.c].dtype, {**each_with_rows, "row": m, "col": n}, along_n)
    if problem.bias != "none":
        found["bias"] = Slot(ELEMENTS[problem.bias].dtype, {**each, "col": n}, along_n)
    for name, stack, rows in (("scale_a", each_with_rows, m), ("scale_b", each, n)):
        if (kind := getattr(problem, name)) != "none":
            down, across = factor_shapes(name, rows, k)[kind]
            by_row = ("row", "col") if name == "scale_b" and along_n else ("col",)
            fixed = {"tensor": ("row", "col"), "row": by_row, "block": ()}[kind]
            found[name] = Slot(torch.float32, {**stack, "row": down, "col": across}, fixed)
    fixed = {"row": ("col",), "col": ("row",), "any": ()}[problem.out_order]
    found["out"] = Slot(problem.out_element.dtype, {**each_with_rows, "row": m, "col": problem.out_cols}, fixed)
    if problem.pre_activation:
        found["pre_activation"] = Slot(problem.out_element.dtype, {"row": m, "col": n}, ("row", "col"))
    return found


def factor_shapes(name: str, rows: int, k: int) -> dict[str, tuple[int, int]]:
    """The shapes that "scale_a" or "scale_b" may have. Where two are the same, the first counts."""
    height = 1 if name == "scale_a" else SCALE_BLOCK
    return {"row": (rows, 1), "tensor": (1, 1), "block": (-(-rows // height), -(-k // SCALE_BLOCK))}


def factor_kind(name: str, shape: tuple[int, ...], batch: int | None, rows: int, k: int) -> str | None:
    """What one factor of this shape covers. None if "scale_a" or "scale_b" may not have it."""
    if shape in ((), (1,)):
        return "tensor"
    if shape[:-2] in ((), *(((1,), (batch,)) if batch is not None else ())):
        for kind, allowed in factor_shapes(name, rows, k).items():
            if shape[-2:] == allowed:
                return kind
    return None


def make_call(
    problem: GemmProblem, sizes: Mapping[str, int], strides: Mapping[str, tuple[int, ...]], numbers: Mapping[str, float]
) -> GemmCall:
    """`strides` has a tensor's stride along each of `AXES`. Of `numbers`, the call takes those that it needs."""
    others: dict[str, int | float] = {
        f"{name}_{axis}_stride": strides[name][AXES.index(axis)]
        for name, slot in slots(problem, sizes).items()
        for axis in slot.sizes
        if axis not in slot.fixed
    }
    is_needed = {"alpha": problem.alpha, "beta": problem.c != "none"}
    others.update({name: value for name, value in numbers.items() if is_needed.get(name, problem.gate_constants)})
    return Call(problem, sizes, others)


def layouts(call: GemmCall) -> dict[str, Layout]:
    found = {
        name: Layout(
            tuple(slot.sizes.values()),
            tuple(call.others.get(f"{name}_{axis}_stride", 1) for axis in slot.sizes),
            slot.dtype,
        )
        for name, slot in slots(call.problem, call.sizes).items()
    }
    if sums := found.get("pre_activation"):
        found["pre_activation"] = Layout.contiguous(sums.shape, sums.dtype)
    return found

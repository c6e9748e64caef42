"""Calls made from sizes rather than from tensors: for the command line, for emitting and for tuning."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from opengemm.formats.elements import parse_element
from opengemm.formats.scales import blocked_size
from opengemm.formats.table import Format
from opengemm.ops.gemm import placement
from opengemm.ops.gemm.binding import check_k
from opengemm.ops.gemm.epilogue_arguments import GATE_CONSTANTS
from opengemm.ops.gemm.problem import GATED, LARGEST_BATCH, LARGEST_SIZE, OUT_TYPES, GemmProblem
from opengemm.ops.gemm.tensors import GemmCall, factor_shapes, make_call, slots
from opengemm.spec.fields import whole_number
from opengemm.spec.layout import Layout

# As BLAS names the two operands of a row-major product. Ours, a @ b.T, is "nt".
LAYOUTS = ("nt", "nn", "tn", "tt")
SCALINGS = ("tensor", "row", "block")
_TYPICAL_TOP_K = 8


def operand_layouts(entry: Format, shape: Sequence[Any]) -> dict[str, Layout]:
    """Contiguous a and b, with their block scales."""
    m, n, k = (whole_number(name, size, LARGEST_SIZE) for name, size in zip("mnk", shape, strict=True))
    check_k(entry, k)
    tensors = {
        "a": Layout.contiguous((m, entry.columns("a", k)), entry.torch_dtype),
        "b": Layout.contiguous((n, entry.columns("b", k)), entry.torch_dtype_b),
    }
    for name in entry.scaled_operands:
        size = blocked_size(tensors[name].shape[0], entry.scale_columns(k))
        tensors[f"sf{name}"] = Layout.contiguous((size,), entry.sf_dtype or torch.uint8)
    return tensors


def sample_layouts(entry: Format, shape: Sequence[Any], groups: Any, options: dict[str, Any]) -> dict[str, Layout]:
    """Takes the options that describe tensors out of `options`, and leaves those that `bind` takes."""
    tensors = operand_layouts(entry, shape)
    m, n, k = map(int, shape)
    batch, order, scaling = options.pop("batch", None), options.pop("layout", "nt"), options.pop("scales", None)
    if order not in LAYOUTS or scaling not in (None, *SCALINGS):
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, and scales one of {', '.join(SCALINGS)}")
    each_a = each_b = () if batch is None else (whole_number("batch", batch, LARGEST_BATCH),)
    if groups is not None:
        each_b = (whole_number("groups", groups, LARGEST_BATCH),)
        tensors["offsets"] = Layout.contiguous((each_b[0] + 1,), torch.int32)
    if options.pop("gather", False):
        tensors["gather"] = Layout.contiguous((m if groups is not None else k,), torch.int32)
        seen = (_tokens(m), tensors["a"].shape[1]) if groups is not None else (m, _tokens(k))
        tensors["a"] = tensors["a"]._replace(shape=seen)
    if entry.is_weight_only and entry.scale:
        tensors["sfb"] = Layout.contiguous((tensors["sfb"].numel * math.prod(each_b),), tensors["sfb"].dtype)
    for name, each, by_columns in (("a", each_a, order[0] == "t"), ("b", each_b, order[1] == "n")):
        tensors[name] = _dense((*each, *tensors[name].shape), tensors[name].dtype, by_columns)

    result = parse_element("out_dtype", options.get("out_dtype") or entry.out, OUT_TYPES)
    floats = torch.float32 if result.is_integer else result.dtype
    if options.get("beta"):
        tensors["c"] = Layout.contiguous((*each_a, m, n), floats)
    if options.pop("bias", False):
        tensors["bias"] = Layout.contiguous((*each_b, n), floats)
    if scaling:
        blocks = scaling == "block"
        tensors["scale_a"] = _dense((*each_a, *factor_shapes("scale_a", m, k)[scaling]), torch.float32, blocks)
        tensors["scale_b"] = _dense((*each_b, *factor_shapes("scale_b", n, k)[scaling]), torch.float32, False)
    if entry.is_weight_only and not scaling:  # as prepare_weight gives them
        one_each = (*each_b, 1, 1) if each_b else ()
        tensors["scale_b"] = Layout.contiguous(
            one_each if entry.name.endswith("nvfp4") else (*each_b, n, 1), torch.float32
        )
    if options.pop("column_major", False):
        columns = n // 2 if options.get("activation") in GATED else n
        tensors["out"] = _dense((*each_a, m, columns), result.dtype, True)
    return tensors


def dynamic_k_layouts(entry: Format, shape: Sequence[Any], options: dict[str, Any]) -> dict[str, Layout]:
    """As `sample_layouts`, and takes `groups` out of `options` too."""
    groups = options.pop("groups", None)
    if groups is None:
        return sample_layouts(entry, shape, None, options)
    if "batch" in options:
        raise ValueError("a grouped product has groups, not a batch")
    options["batch"] = groups = whole_number("groups", groups, LARGEST_BATCH)
    tensors = sample_layouts(entry, shape, None, options)
    shared = {name: Layout(x.shape[1:], x.strides[1:], x.dtype) for name, x in tensors.items() if name in ("a", "b")}
    return {**tensors, **shared, "offsets": Layout.contiguous((groups + 1,), torch.int32)}


def typical_call(problem: GemmProblem, rows: int | None) -> GemmCall:
    m = problem.m * (problem.batch if problem.grouped else 1) if rows is None else rows
    sizes = {"m": m}
    if problem.dynamic_k:  # with other rows than the bucket's comes another K, which seldom fills its last step
        sizes["k"] = (problem.k if rows is None else rows % 251 + 1) * (problem.batch if problem.grouped_k else 1)
    if problem.batch:
        sizes["batch"] = problem.batch
    if problem.gathers:
        sizes["tokens"] = _tokens(sizes.get("k", m))
    strides = {}
    for name, slot in slots(problem, sizes).items():
        by_columns = slot.fixed == ("row",) or (name, problem.scale_a) == ("scale_a", "block")
        # No more padding than TMA needs: rows that straddle cache lines load more slowly, and favour other configs.
        padded = name in ("a", "b") and slot.fixed
        multiple = placement.alignment(problem, name) // slot.dtype.itemsize if padded else 1
        stack = _dense((1, slot.sizes.get("row", 1), slot.sizes["col"]), slot.dtype, by_columns, multiple)
        whole_chunks = 16 // slot.dtype.itemsize
        strides[name] = (-(-stack.strides[0] // whole_chunks) * whole_chunks, *stack.strides[1:])
    constants = GATE_CONSTANTS.scalars_of(GATE_CONSTANTS.value_from({}))
    return make_call(problem, sizes, strides, {"alpha": 0.75, "beta": -0.5, **constants})


def _tokens(gathered: int) -> int:
    """How many lines so many are gathered from."""
    return gathered // _TYPICAL_TOP_K + 3


def _dense(shape: tuple[int, ...], dtype: torch.dtype, by_columns: bool, multiple: int = 1) -> Layout:
    *each, rows, columns = shape
    lines, length = (columns, rows) if by_columns else (rows, columns)
    *outer, pitch, one = Layout.contiguous((*each, lines, -(-length // multiple) * multiple), dtype).strides
    return Layout(shape, (*outer, one, pitch) if by_columns else (*outer, pitch, one), dtype)

"""Validates the arguments of a GEMM and sorts them into what is compiled in and what is passed at run time."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from opengemm.formats.elements import ELEMENTS, Element, canonical_name, parse_element
from opengemm.formats.packing import values_per_group
from opengemm.formats.scales import blocked_size
from opengemm.formats.table import Format, resolve_format
from opengemm.ops.gemm import epilogue_arguments, groups, placement
from opengemm.ops.gemm.problem import (
    DYNAMIC_K_FORMATS,
    GATED,
    LARGEST_BATCH,
    LARGEST_SIZE,
    OUT_TYPES,
    GemmProblem,
    k_bucket,
)
from opengemm.ops.gemm.tensors import GemmCall, make_call
from opengemm.spec.layout import Layout
from opengemm.spec.problem import bucket

# Beyond these, a batch fills any GPU and favours the same configs, and tuning would only take more memory.
_LARGEST_BATCH_BUCKET, _MOST_TUNED_WEIGHTS = 256, 2**29
_BY_ROW_OF_A = ("a", "c", "scale_a", "out")


def bind(
    arch: str,
    tensors: Mapping[str, Layout],
    atype: object = None,
    btype: object = None,
    out_dtype: object = None,
    alpha: object = 1.0,
    beta: object = 0.0,
    activation: object = None,
    gate_layout: object = None,
    fast_accum: Any = False,
    batch_invariant: Any = False,
    portable: Any = False,
    sftype: object = None,
    dynamic_k: bool = False,
    gate_constants: object = None,
    with_pre_activation: Any = False,
) -> GemmCall:
    flags = {"fast_accum": fast_accum, "batch_invariant": batch_invariant, "portable": portable}
    for name, flag in {**flags, "with_pre_activation": with_pre_activation}.items():
        if isinstance(flag, torch.Tensor) or flag not in (False, True):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    alpha, beta = epilogue_arguments.factor("alpha", alpha), epilogue_arguments.factor("beta", beta)
    if beta and "c" not in tensors:
        raise ValueError(f"beta={beta} multiplies c, and c is None; to add to out, pass it as c too")
    tensors = {name: layout for name, layout in tensors.items() if beta or name != "c"}
    grouped, grouped_k = "offsets" in tensors and not dynamic_k, "offsets" in tensors and dynamic_k
    batch = batch_size(tensors, dynamic_k)
    if ("sfa" in tensors) != ("sfb" in tensors) and tensors["b"].dtype != torch.int8:  # a prepared weight has only sfb
        raise ValueError("sfa and sfb go together: give both or neither")
    a, b = placement.stacked(tensors["a"]), placement.stacked(tensors["b"])
    entry = resolve_format(a.dtype, b.dtype, tensors["sfa"].dtype if "sfa" in tensors else None, atype, btype, sftype)
    m, n, k = _sizes(groups.gathered(tensors, entry, dynamic_k), tensors["b"], entry)
    if grouped and entry.scale and not entry.is_weight_only:
        raise ValueError(
            f"grouped_gemm takes no block-scaled format such as {entry.name}; use prepared weights, or fp8 with factors"
        )
    if dynamic_k:
        _check_dynamic_k(entry, grouped_k)
    _check_block_scales(tensors, entry, m, n, k)

    fields, stacks = epilogue_arguments.bind_tensors(tensors, entry, batch, m, n, k, grouped)
    fields.update(alpha=alpha != 1, activation=epilogue_arguments.activation_name(activation, n))
    fields["halves"] = epilogue_arguments.takes_halves(fields["activation"], gate_layout, n, fields.get("scale_b"))
    scalars = epilogue_arguments.gate_scalars(fields["activation"], gate_constants)
    fields.update(gate_constants=bool(scalars), pre_activation=bool(with_pre_activation) or "pre_activation" in tensors)
    in_floats = bool(stacks) or alpha != 1 or fields["activation"] != "none"
    result = _result_type(entry, tensors.get("out"), out_dtype, in_floats)
    if entry.a.is_integer and not (result.is_integer and (out_dtype is not None or "out" in tensors)):
        _check_sums_fit(entry, k)
    shape = (*(() if batch is None or grouped else (batch,)), m, n // 2 if fields["activation"] in GATED else n)
    out = tensors.get("out") or Layout.contiguous(shape, result.dtype)
    if out.shape != shape:
        raise ValueError(f"out has shape {list(out.shape)}, but the product is {list(shape)}")
    if fields["pre_activation"]:
        groups.check_pre_activation(tensors.get("pre_activation"), fields["activation"], (m, n), result.dtype)
    stacks.update(a=a, b=b, out=placement.stacked(out))
    if batch is not None and "offsets" not in tensors and (folded := _folded(stacks, batch, m, fields)):
        stacks, m, batch = folded, batch * m, None

    tuned_k = k_bucket(-(-k // batch) if grouped_k and batch else k) if dynamic_k else k
    busy = min(batch, m) if grouped and batch else batch  # with few rows, most groups are empty
    problem = GemmProblem(
        arch=arch,
        dtype=entry.name,
        out=result.name,
        m=bucket(-(-m // batch) if grouped and batch else m),
        n=n,
        k=tuned_k,
        batch=0 if busy is None else _batch_bucket(busy, n * (max(m, tuned_k) if grouped_k else tuned_k)),
        shared_a=batch is not None and a.strides[0] == 0,
        shared_b=batch is not None and b.strides[0] == 0,
        grouped=grouped,
        grouped_k=grouped_k,
        dynamic_k=dynamic_k and k > 0,
        gathers="gather" in tensors,
        batch_invariant=bool(batch_invariant),
        portable=bool(portable),
        **fields,
    )
    placed: dict[str, Any] = {"out_order": placement.out_order(problem, stacks["out"])}
    for name in ("a", "b") if placed["out_order"] == "col" else ("a", "b", "out"):
        stacks[name] = placement.with_usable_strides(stacks[name])
    for name in ("a", "b"):
        placed.update(placement.operand_flags(problem, name, stacks[name]))
    problem = replace(problem, fast_accum=bool(fast_accum) and has_narrow_accumulator(problem), **placed)
    sizes = {"m": m, **({"k": k} if problem.dynamic_k else {}), **({} if batch is None else {"batch": batch})}
    if problem.gathers:
        sizes["tokens"] = tensors["a"].shape[dynamic_k]
    strides = {name: stack.strides for name, stack in stacks.items()}
    return make_call(problem, sizes, strides, {"alpha": alpha, "beta": beta, **scalars})


def infer_outputs(given: Mapping[str, Layout], options: Mapping[str, Any]) -> dict[str, tuple[Any, torch.dtype]]:
    """The shape and type of the result of a valid call. Sizes may be symbolic, and only a batch's is compared."""
    a, b = given["a"], given["b"]
    scales = given["sfa"].dtype if "sfa" in given else None
    entry = resolve_format(a.dtype, b.dtype, scales, options["atype"], options["btype"])
    activation = epilogue_arguments.activation_name(options.get("activation"), 0)
    in_floats = bool(given.keys() & {"c", "bias", "scale_a", "scale_b"}) or options.get("alpha", 1) != 1
    result = _result_type(entry, given.get("out"), options["out_dtype"], in_floats or activation != "none")
    batch = a.shape[:-2]
    if "offsets" not in given and len(b.shape) == 3 and (not batch or batch[0] == 1):
        batch = b.shape[:1]
    elif "offsets" in given and len(b.shape) == 2:  # groups along K
        batch = (given["offsets"].shape[0] - 1,)
    m, n = rows_of_result(given), b.shape[-2]
    outputs = {"out": ((*batch, m, n // 2 if activation in GATED else n), result.dtype)}
    return {**outputs, "pre_activation": ((m, n), result.dtype)} if options.get("with_pre_activation") else outputs


def rows_of_result(given: Mapping[str, Layout]) -> int:
    gathers_rows = "gather" in given and len(given["b"].shape) == 3
    return given["gather"].shape[0] if gathers_rows else given["a"].shape[-2]


def has_narrow_accumulator(problem: GemmProblem) -> bool:
    """Only then does `fast_accum` change anything. Sums that block factors scale leave it anyway."""
    return problem.family == "sm90" and problem.format.is_fp8 and not problem.has_block_factors


def check_k(entry: Format, k: int) -> None:
    multiple = max(entry.block, values_per_group(entry.a), values_per_group(entry.b))
    if k % multiple and not entry.is_weight_only:
        unit = "scale blocks" if entry.scale else "bytes"
        raise ValueError(f"k is {k}, but {entry.name} needs a multiple of {multiple} (whole {unit}); pad it with zeros")


def batch_size(tensors: Mapping[str, Layout], dynamic_k: bool = False) -> int | None:
    """The number of products or groups, or None if both operands are matrices."""
    for name in ("a", "b"):
        if name not in tensors:
            raise TypeError(f"{name} must be a torch.Tensor, got None")
    a, b = tensors["a"].shape, tensors["b"].shape
    if "offsets" in tensors and dynamic_k:
        return groups.count_along_k(a, b, tensors["offsets"])
    if "offsets" in tensors:
        groups.check_along_m(a, b, tensors["offsets"])
    for name, shape in (("a", a), ("b", b)):
        if len(shape) not in (2, 3):
            cure = "og.linear takes any leading dimensions" if name == "a" else "use b.reshape(-1, K)"
            raise ValueError(f"{name} must be a matrix or a batch of them, got shape {list(shape)}; {cure}")
    sizes = {shape[0] for shape in (a, b) if len(shape) == 3}
    if len(sizes - {1}) > 1:
        raise ValueError(f"a {list(a)} and b {list(b)} are batches of different sizes; they must agree, or one be 1")
    if max(sizes, default=0) > LARGEST_BATCH:
        raise ValueError(f"a is {list(a)} and b is {list(b)}; a batch may have at most {LARGEST_BATCH} matrices")
    return min(sizes - {1}, default=1) if sizes else None


def _batch_bucket(batch: int, weights_each: int) -> int:
    size = 1
    while size < min(batch, _LARGEST_BATCH_BUCKET) and (size < 8 or 2 * size * weights_each <= _MOST_TUNED_WEIGHTS):
        size *= 2
    return size


def _check_dynamic_k(entry: Format, has_groups: bool) -> None:
    if entry.name not in DYNAMIC_K_FORMATS:
        raise TypeError(f"gemm_dynamic_k takes {', '.join(DYNAMIC_K_FORMATS)}; got {entry.name}, which gemm takes")
    if has_groups and entry.bits != 16:  # a group may start at any K, and only these can be read transposed
        raise TypeError(f"groups along K take bf16 or f16, got {entry.name}")


def _sizes(a: Layout, b: Layout, entry: Format) -> tuple[int, int, int]:
    for name, layout, element in (("a", a, entry.a), ("b", b, entry.b)):
        if element.is_packed and layout.shape[-1] * 8 % element.bits:
            raise ValueError(f"{name} has rows of {layout.shape[-1]} bytes, but {element.name} packs 4 values into 3")
        if max(layout.shape[-2], element.values(layout.shape[-1])) > LARGEST_SIZE:
            raise ValueError(f"{name} has shape {list(layout.shape)}; M, N and K may be at most {LARGEST_SIZE}")
    k, k_of_b = entry.a.values(a.shape[-1]), entry.b.values(b.shape[-1])
    if k_of_b != entry.b.values(entry.columns("b", k)) or (k_of_b != k and not entry.is_weight_only):
        transpose = "b.T" if len(b.shape) == 2 else "b.mT"
        cure = f"if b is [K, N], pass {transpose}" if b.shape[-2] == k else "their last dimensions must agree"
        raise ValueError(
            f"a {list(a.shape)} has K={k} and b {list(b.shape)} has K={k_of_b}. "
            f"gemm computes a[M, K] @ b[N, K].T, so {cure}"
        )
    check_k(entry, k)
    return a.shape[-2], b.shape[-2], k


def _check_block_scales(tensors: Mapping[str, Layout], entry: Format, m: int, n: int, k: int) -> None:
    given, needed = [name for name in ("sfa", "sfb") if name in tensors], [f"sf{x}" for x in entry.scaled_operands]
    if entry.is_weight_only and given != needed:
        raise ValueError(f"{entry.name} takes b as og.prepare_weight returns it, which brings its own scales")
    if given != needed:
        scaled = f"{entry.name} is block-scaled: pass sfa and sfb, from og.quantize and og.to_blocked"
        raise ValueError(scaled if needed else f"{entry.name} takes no sfb; f32 factors go in scale_a and scale_b")
    if given and not entry.is_weight_only and len(tensors["a"].shape) + len(tensors["b"].shape) > 4:
        raise ValueError(f"{entry.name} takes matrices, not batches, since sfa and sfb each describe one")
    for name in given:
        scales, rows, columns = tensors[name], m if name == "sfa" else n, entry.scale_columns(k)
        size = blocked_size(rows, columns) * math.prod(tensors[name[-1]].shape[:-2])
        if scales.dtype not in (entry.sf_dtype, torch.uint8):
            raise TypeError(f"{name} is {scales.dtype}, but {entry.name} scales are {entry.sf_dtype}")
        if len(scales.shape) != 1:
            raise ValueError(
                f"{name} has shape {list(scales.shape)}, and must be flat: call og.to_blocked({name}), "
                f"or {name}.flatten() if it is blocked already"
            )
        if scales.shape[0] != size:
            raise ValueError(
                f"{name} has {scales.shape[0]} scales, but og.to_blocked of [{rows}, {columns}] gives {size}"
            )
        if size and (scales.strides != (1,) or scales.misalignment % 16):
            raise ValueError(f"{name} must be contiguous and 16-byte aligned; pass {name}.clone()")


def _result_type(entry: Format, out: Layout | None, out_dtype: object, in_floats: bool) -> Element:
    default = ELEMENTS["f32"] if in_floats and entry.out.is_integer else entry.out
    result = default if out_dtype is None else parse_element("out_dtype", out_dtype, OUT_TYPES)
    if out is not None:
        if out_dtype is not None and out.dtype != result.dtype:
            raise TypeError(f"out is {out.dtype}, but out_dtype is {result.name}; drop one of them")
        name = canonical_name("out", out.dtype)
        if name not in OUT_TYPES:
            raise TypeError(f"out is {out.dtype}; it must be one of {', '.join(OUT_TYPES)}")
        result = ELEMENTS[name]
    if result.is_integer and not default.is_integer:
        source = f"{entry.name} with factors, a bias or an activation" if entry.a.is_integer else entry.name
        raise TypeError(f"{'out_dtype' if out is None else 'out'} is s32, but {source} gives f32, bf16 or f16")
    return result


def _check_sums_fit(entry: Format, k: int) -> None:
    """Tensor cores add integers modulo 2^32, which only a caller who names s32 for the result can have meant."""
    largest_product = math.prod(255 if element.name == "u8" else 128 for element in (entry.a, entry.b))
    if k > (longest := (2**31 - 1) // largest_product):
        raise ValueError(
            f"K is {k}, and the 32-bit sums of {entry.name} can overflow beyond K={longest}. Multiply shorter slices "
            'of K, and add them with c= and beta=1; or, for sums modulo 2^32, ask for out_dtype="s32"'
        )


def _folded(stacks: Mapping[str, Layout], batch: int, m: int, fields: Mapping[str, Any]) -> dict[str, Layout] | None:
    """The batch as one tall product, which reads B once. None unless B is shared and the rows are evenly spaced."""
    if batch * m > LARGEST_SIZE:
        return None
    folded = {}
    for name, stack in stacks.items():
        batch_stride, row_stride, col_stride = stack.strides
        if name in _BY_ROW_OF_A and fields.get(name) != "tensor":
            row_stride = batch_stride if m == 1 else row_stride
            if batch > 1 and batch_stride != m * row_stride:
                return None
            folded[name] = stack._replace(shape=(1, batch * m, stack.shape[2]), strides=(0, row_stride, col_stride))
        elif batch_stride:
            return None
    return {**stacks, **folded}

"""The problems that a model or a list of shapes gives rise to, over every M."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from opengemm.formats.table import Format, parse_format
from opengemm.ops.gemm.op import GEMM, GROUPED_GEMM
from opengemm.ops.norm import RMS_NORM
from opengemm.ops.quantization import QUANTIZE_FP8
from opengemm.spec.fields import whole_number
from opengemm.spec.op import Op
from opengemm.spec.problem import BUCKETS, Problem, bucket
from opengemm.workloads.layers import Layers, Weight
from opengemm.workloads.model_config import ModelConfig
from opengemm.workloads.models import PROJECTIONS, is_head_or_router, model_layers, rank_weights
from opengemm.workloads.quantized_models import SECTIONS, Quantization, int4_format
from opengemm.workloads.shape_files import read_weight_shapes

OPTIONS = (
    *("out_dtype", "layout", "column_major", "batch", "alpha", "beta", "bias", "activation", "gate_layout"),
    *("scales", "fast_accum", "batch_invariant", "portable"),
)
_OPTIONS_OF_MODELS = ("out_dtype", "scales", "fast_accum", "batch_invariant", "portable")
_WIDE_TYPES = ("bf16", "f16", "f32")

Problems = dict[tuple[Op[Any], Problem], list[str]]  # with the names of the weights that need each


class _Step(NamedTuple):
    """An operator's calls, for any number of rows."""

    name: str
    op: Op[Any]
    dtype: object
    sizes: tuple[int, ...]  # those after the rows
    options: Mapping[str, Any]
    rows_each: int = 1  # the most that it takes for each row of M, as when each head is a row of a norm
    scale_a: str | None = None  # where it differs from scale_b


def problems_of(
    source: object, arch: str, tensor_parallel: object, dtype: object, max_m: object, projections: str, **options: Any
) -> Problems:
    ranks = whole_number("tensor_parallel", tensor_parallel, smallest=1)
    largest = BUCKETS[-1] if max_m is None else bucket(whole_number("max_m", max_m, smallest=1))
    if projections not in PROJECTIONS:
        raise ValueError(f"projections must be one of {', '.join(PROJECTIONS)}; got {projections!r}")
    if unknown := [name for name in options if name not in OPTIONS]:
        raise TypeError(f"there is no option {unknown[0]!r}; there are {', '.join(OPTIONS)}")
    workload = read_workload(source)
    if isinstance(workload, ModelConfig):
        steps = _of_model(workload, ranks, dtype, projections, options)
    elif ranks > 1 or projections != "both":
        raise ValueError(
            "a tensor-parallel size and projections are for a model's config; shapes are taken as they are"
        )
    else:
        steps = _of_shapes(workload, dtype, options)

    problems: Problems = {}
    for name, op, entry, sizes, chosen, rows_each, scale_a in steps:
        groups = sizes[-1] if op is GROUPED_GEMM else 1
        # One row is a case of its own: there, a factor per tensor looks like a factor per row.
        fewer = (2**power for power in range(groups.bit_length()))  # than there are groups, most of which then idle
        for m in (*fewer, *(rows * groups for rows in BUCKETS if rows <= bucket(largest * rows_each))):
            try:
                call = op.call_for(arch, entry, (m, *sizes), **chosen)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            problem = dataclasses.replace(call.problem, scale_a=scale_a) if scale_a else call.problem
            if op.has_work(call) and name not in problems.setdefault((op, problem), []):
                problems[op, problem].append(name)
    return problems


def read_workload(source: object) -> ModelConfig | list[tuple[int, ...]]:
    if isinstance(source, ModelConfig):
        return source
    if hasattr(source, "to_dict"):  # a transformers config
        source = source.to_dict()
    if isinstance(source, Mapping):
        return ModelConfig(source, "the config")
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_dir():
            return ModelConfig.read(path / "config.json")
        if path.suffix.lower() == ".json" or (path.is_file() and _opens_with_brace(path)):
            return ModelConfig.read(path)
        return read_weight_shapes(str(path))
    shapes = list(source) if isinstance(source, Iterable) else []
    if not shapes or not all(isinstance(shape, tuple | list) and len(shape) in (2, 3) for shape in shapes):
        raise TypeError(f"expected a path, a model's config, or a list of (N, K) or (M, N, K); got {source!r:.200}")
    return [(whole_number("n", shape[-2]), whole_number("k", shape[-1])) for shape in shapes]


def _opens_with_brace(path: Path) -> bool:
    """Files in Hugging Face's own cache have no suffix."""
    with open(path, "rb") as file:
        return file.read(256).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")


def _format(dtype: object, wide: str) -> Format:
    is_int4 = isinstance(dtype, str) and dtype.lower().startswith("int4")
    return parse_format("dtype", f"{wide}x{dtype}" if is_int4 else dtype or wide)


def _of_shapes(shapes: list[tuple[int, ...]], dtype: object, options: Mapping[str, Any]) -> Iterator[_Step]:
    entry = _format(dtype, "bf16")
    for n, k in dict.fromkeys(shapes):
        yield _Step(f"{n}x{k}", GEMM, entry, (n, k), options)
        if entry.name in _WIDE_TYPES:  # then `linear` may be meant, whose result is not `gemm`'s
            yield _Step(f"{n}x{k}", GEMM, entry, (n, k), {"out_dtype": entry.name, **options})


def _of_model(
    config: ModelConfig, ranks: int, dtype: object, projections: str, options: Mapping[str, Any]
) -> Iterator[_Step]:
    if unfit := [name for name in options if name not in _OPTIONS_OF_MODELS]:
        raise ValueError(f"{unfit[0]} is for shapes; a model takes only {', '.join(_OPTIONS_OF_MODELS)}")
    if dtype is None and config.has(*SECTIONS):
        raise ValueError(f"{config.origin} is of a quantised model, so name its format (--dtype), such as e4m3 or int4")
    saved = config.text("dtype", "torch_dtype", default="bfloat16").removeprefix("torch.")
    own = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}.get(saved)
    if own is None and dtype is None:
        raise ValueError(f"{config.origin} has the dtype {saved!r}, so name a format (--dtype), such as bf16")
    half = "f16" if own == "f16" else "bf16"
    entry, quantization, layers = _format(dtype or own, half), Quantization(config), model_layers(config)
    wide = entry.a.name if entry.a.name in _WIDE_TYPES else "f32" if entry.name == "tf32" else half
    takes_groups = str(dtype).lower().removeprefix(f"{wide}x") == "int4"
    takes_factors = (entry.is_fp8 or entry.a.is_integer) and "scales" not in options
    factors = quantization.factors(entry) if takes_factors else []
    unscaled = {name: value for name, value in options.items() if name != "scales"}
    # Quantising an f32 model leaves the rest of it in f32, unless it was converted first.
    float_types = dict.fromkeys((wide, "f32") if own == "f32" and entry.name not in _WIDE_TYPES else (wide,))

    for weight in rank_weights(layers, ranks, projections):
        if takes_groups:
            for groups in quantization.int4_groups():
                yield from _products(weight, int4_format(entry.torch_dtype, groups, weight.k), wide, options)
        elif not takes_factors:
            yield from _products(weight, entry, wide, options)
        for floats in float_types:
            for scale_a, scale_b in factors:
                steps = _products(weight, entry, floats, {**unscaled, "scales": scale_b})
                yield from (step._replace(scale_a=scale_a if scale_a != scale_b else None) for step in steps)
            if entry.name == "e4m3" and ("row", "row") in factors:  # as og.nn's fp8 layers round inputs and weights
                yield _Step(_short_name(weight), QUANTIZE_FP8, floats, (weight.k,), {"per": "row"}, rows_each=weight.n)
            if entry.name != floats and (is_head_or_router(weight) or quantization.may_leave_out(weight)):
                yield from _products(weight, parse_format("dtype", floats), floats, unscaled)
    for floats in float_types:
        yield from _norms(layers, floats)


def _products(weight: Weight, entry: Format, out_dtype: str, options: Mapping[str, Any]) -> Iterator[_Step]:
    # A checkpoint of narrow or block-scaled weights has a layer for each expert. accelerate's stacks are warmed apart.
    is_grouped = weight.experts and not (entry.scale or entry.is_weight_only)
    op, sizes = (GROUPED_GEMM, (weight.n, weight.k, weight.experts)) if is_grouped else (GEMM, (weight.n, weight.k))
    layer = {"out_dtype": out_dtype, "bias": weight.bias, "activation": weight.activation, **options}
    yield _Step(_short_name(weight), op, entry, sizes, layer)
    if weight.is_transposed and entry.name in _WIDE_TYPES:
        yield _Step(_short_name(weight), op, entry, sizes, {**layer, "layout": "nn"})


def _norms(layers: Layers, dtype: str) -> Iterator[_Step]:
    hidden, heads = (layers.config.size(name, default=1) for name in ("hidden_size", "num_attention_heads"))
    for width in sorted(layers.norm_widths):
        yield _Step("rms_norm", RMS_NORM, dtype, (width,), {}, rows_each=1 if width == hidden else heads)


def _short_name(weight: Weight) -> str:
    """Less the layer and its part, as in q_proj or experts.down_proj."""
    inner = weight.name.partition("*.")[2] or weight.name
    return inner.partition(".")[2] or inner

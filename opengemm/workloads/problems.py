"""The GEMM problems that a model or a list of shapes gives rise to, over every M."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from opengemm.core.fields import whole_number
from opengemm.core.op import BUCKETS, Op, Problem, bucket
from opengemm.formats.table import Format, parse_format
from opengemm.ops.gemm.op import GEMM, GROUPED_GEMM
from opengemm.workloads.model_config import ModelConfig
from opengemm.workloads.models import PROJECTIONS, Weight, model_weights
from opengemm.workloads.shapes import read_weight_shapes

OPTIONS = (
    *("out_dtype", "layout", "column_major", "batch", "alpha", "beta", "bias", "activation", "scales"),
    *("fast_accum", "batch_invariant", "portable"),
)
_OPTIONS_OF_MODELS = ("out_dtype", "scales", "fast_accum", "batch_invariant", "portable")
_WIDE_TYPES = ("bf16", "f16", "f32")

Problems = dict[tuple[Op[Any], Problem], list[str]]  # with the names of the weights that need each


class _Product(NamedTuple):
    weight: Weight
    format: Format
    options: Mapping[str, Any]


def problems_of(
    source: object, arch: str, tensor_parallel: object, dtype: object, max_m: object, projections: str, **options: Any
) -> Problems:
    ranks = whole_number("tensor_parallel", tensor_parallel, smallest=1)
    largest = BUCKETS[-1] if max_m is None else bucket(whole_number("max_m", max_m, smallest=1))
    if projections not in PROJECTIONS:
        raise ValueError(f"projections must be one of {', '.join(PROJECTIONS)}; got {projections!r}")
    if unknown := [name for name in options if name not in OPTIONS]:
        raise TypeError(f"there is no option {unknown[0]!r}; there are {', '.join(OPTIONS)}")
    workload = _read(source)
    if isinstance(workload, ModelConfig):
        products = _of_model(workload, ranks, dtype, projections, options)
    elif ranks > 1 or projections != "both":
        raise ValueError(
            "a tensor-parallel size and projections are for a model's config; shapes are taken as they are"
        )
    else:
        products = _of_shapes(workload, dtype, options)

    problems: Problems = {}
    for (name, n, k, _, _, experts, _), entry, chosen in products:
        op = GROUPED_GEMM if experts else GEMM
        # One row is a case of its own: there, a factor per tensor looks like a factor per row.
        for m in (1, *(rows * max(experts, 1) for rows in BUCKETS if rows <= largest)):
            try:
                call = op.call_for(arch, entry, (m, n, k, experts) if experts else (m, n, k), **chosen)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            if op.has_work(call) and name not in problems.setdefault((op, call.problem), []):
                problems[op, call.problem].append(name)
    return problems


def _read(source: object) -> ModelConfig | list[tuple[int, ...]]:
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


def _int4_of(quantization: ModelConfig) -> str:
    """As AWQ and GPTQ describe theirs."""
    has_zeros = quantization.flag("zero_point") or not quantization.flag("sym", default=True)
    return f"int4{'z' * has_zeros}_g{quantization.size('group_size', default=128)}"


def _of_shapes(shapes: list[tuple[int, ...]], dtype: object, options: Mapping[str, Any]) -> Iterator[_Product]:
    entry = _format(dtype, "bf16")
    for n, k in dict.fromkeys(shapes):
        weight = Weight(f"{n}x{k}", n, k)
        yield _Product(weight, entry, options)
        if entry.name in _WIDE_TYPES:  # then `linear` may be meant, whose result is not `gemm`'s
            yield _Product(weight, entry, {"out_dtype": entry.name, **options})


def _of_model(
    config: ModelConfig, ranks: int, dtype: object, projections: str, options: Mapping[str, Any]
) -> Iterator[_Product]:
    if unfit := [name for name in options if name not in _OPTIONS_OF_MODELS]:
        raise ValueError(f"{unfit[0]} is for shapes; a model takes only {', '.join(_OPTIONS_OF_MODELS)}")
    if dtype is None and config.has("quantization_config"):
        raise ValueError(f"{config.origin} is of a quantised model, so name its format (--dtype), such as e4m3 or int4")
    saved = config.text("dtype", "torch_dtype", default="bfloat16").removeprefix("torch.")
    own = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}.get(saved)
    if own is None and dtype is None:
        raise ValueError(f"{config.origin} has the dtype {saved!r}, so name a format (--dtype), such as bf16")
    half = "f16" if own == "f16" else "bf16"
    quantization = config.quantization()
    entry = _format(_int4_of(quantization) if str(dtype).lower() == "int4" else dtype or own, half)
    wide = entry.a.name if entry.a.name in _WIDE_TYPES else "f32" if entry.name == "tf32" else half
    factors = {"scales": "row"} if entry.is_fp8 or entry.a.is_integer else {}
    if entry.is_fp8 and quantization.has("weight_block_size"):
        factors = {"scales": "block"}
    for weight in model_weights(config, ranks, projections):
        layer = {"out_dtype": wide, "bias": weight.bias, "activation": weight.activation}
        if entry.scale or entry.is_weight_only:  # grouped_gemm takes neither, so each expert is a product
            weight = weight._replace(experts=0)
        yield _Product(weight, entry, {**layer, **factors, **options})
        if weight.may_stay_wide and entry.name != wide:
            unscaled = {name: value for name, value in options.items() if name != "scales"}
            yield _Product(weight, parse_format("dtype", wide), {**layer, **unscaled})

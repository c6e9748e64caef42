"""A layer of experts in two kernels, for tokens so few that reading the weights is all that takes time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opengemm.dispatch.routing import Knobs, run
from opengemm.formats.quantization import SCALE_BLOCK, spread_blocks
from opengemm.formats.scales import blocked_size
from opengemm.formats.table import Format, format_named
from opengemm.formats.weights import decode_weight, random_weight, stored_size
from opengemm.ops.declared import (
    FLAG,
    FLOATS,
    INDICES,
    Choice,
    Draw,
    Input,
    Operator,
    Output,
    PlainKernel,
    Values,
    require,
)
from opengemm.ops.declared.kernels import BlockConfig
from opengemm.ops.declared.types import FP8
from opengemm.ops.gemm.decoding import Decoding
from opengemm.ops.gemm.epilogue_arguments import GATE_CONSTANTS
from opengemm.ops.gemm.problem import ACTIVATIONS, GATE_LAYOUTS, GATED, GemmProblem
from opengemm.ops.gemm.reference import activated
from opengemm.spec.gpu import Gpu

_INT4 = (f"{kind}_g{group}" for kind in ("int4", "int4z") for group in (32, 64, 128, 256))
FORMATS = ("none", *_INT4, "nvfp4", "mxfp4", *FP8)
_HALVES = ("bf16", "f16")


def moe_up(
    x: Tensor,
    b: Tensor,
    indices: Tensor,
    activation: str = "swiglu",
    gate_layout: str = "halves",
    *,
    gate_constants: tuple[float | None, float | None, float, float] | None = None,
    bias: Tensor | None = None,
    format: str = "none",
    sfb: Tensor | None = None,
    scale: Tensor | None = None,
    block_scale: bool = False,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """activation(b[e] @ x + bias[e]) for each expert e that a token names. Each pair reads its expert's weights, so
    it is for a few tokens. For an index that names no expert, the sums are zeros.

    `b` has x's type; or it is fp8, with a `scale` for each row or, with `block_scale`, for each 128 x 128. Of a
    prepared stack, pass `data` as `b`, the bytes of `scales` as `sfb`, `factors` as `scale`, and as `format` what
    follows x's type in its own, such as "int4_g128".
    """
    options = format, block_scale, activation, gate_layout, gate_constants
    return run(MOE_UP, (x, b, indices, bias, sfb, scale, out), options, config)


def moe_down(
    x: Tensor,
    b: Tensor,
    indices: Tensor,
    weights: Tensor,
    *,
    bias: Tensor | None = None,
    format: str = "none",
    sfb: Tensor | None = None,
    scale: Tensor | None = None,
    block_scale: bool = False,
    out: Tensor | None = None,
    config: Knobs = None,
) -> Tensor:
    """For each token, the sum over its slots of weight * (b[e] @ x + bias[e]), where x is what `moe_up` gave. An
    index that names no expert adds nothing. The weights' formats are as there.
    """
    return run(MOE_DOWN, (x, b, indices, bias, sfb, scale, weights, out), (format, block_scale), config)


def _prepared(dtype: str, format: str) -> Format | None:
    return None if format == "none" else format_named(f"{dtype}x{format}")


def _stored_columns(v: Values) -> int:
    entry = _prepared(v.dtype, v.format)
    return int(entry.columns("b", v.k) if entry else v.k)


def _scale_bytes(v: Values) -> int:
    entry = _prepared(v.dtype, v.format)
    return int(v.experts * blocked_size(v.n, entry.scale_columns(v.k)) if entry else 0)


def _check_weights(v: Values) -> None:
    entry, kind = _prepared(v.dtype, v.format), v.types["b"]
    require(kind in (("s8",) if entry else (v.dtype, *FP8)), f"b is {kind}, but x is {v.dtype} and format {v.format}")
    require(("sfb" in v.types) == bool(entry and entry.scale), "sfb must be given for a 4-bit format, and only then")
    require(("scale" in v.types) == (kind != v.dtype), "scale must be given if b is narrower than x, and only then")
    require(not v.block_scale or kind in FP8, "block_scale is for a b in fp8")
    multiple = 16 if kind in FP8 else 8
    require(v.k % multiple == 0, f"x has {v.k} columns, and with this b they must be a multiple of {multiple}")


def _check_up(v: Values) -> None:
    _check_weights(v)
    require(v.gate_constants is None or v.activation == "swiglu", "gate_constants is for swiglu")
    require(v.activation not in GATED or v.n % 2 == 0, f"{v.activation} needs an even number of rows, but b has {v.n}")


def _matrix(v: Values, expert: int) -> Tensor:
    entry, matrix = _prepared(v.dtype, v.format), v.b[expert]
    if entry:
        matrix = decode_weight(entry, matrix, None if v.sfb is None else v.sfb.view(v.experts, -1)[expert], v.k)
    if v.block_scale:
        return matrix * spread_blocks(v.scale[expert], SCALE_BLOCK, v.n, v.k)
    return matrix if v.scale is None else matrix * v.scale[expert]


def _sums(v: Values, x: Tensor) -> Tensor:
    """Of each pair, whose row x has."""
    sums = x.new_zeros(v.rows, v.top_k, v.n)
    for expert in v.indices.unique().tolist():
        if 0 <= expert < v.experts:
            names = v.indices == expert
            sums[names] = x[names] @ _matrix(v, expert).T + (0 if v.bias is None else v.bias[expert])
    return sums


def _up(v: Values) -> Tensor:
    sums = _sums(v, v.x[:, None].expand(-1, v.top_k, -1))
    return activated(sums.flatten(0, 1), v.activation, v.gate_layout == "halves", v.gate_constants)


def _down(v: Values) -> Tensor:
    weights = torch.where((v.indices >= 0) & (v.indices < v.experts), v.weights, 0)
    return (_sums(v, v.x) * weights[..., None]).sum(1)


def _samples(v: Values, draw: Draw) -> dict[str, Tensor]:
    """The sums are about 1."""
    entry, b = _prepared(v.dtype, v.format), draw.normal(v.experts, v.n, v.k)
    samples = {"indices": draw.indices(v.experts, v.rows, v.top_k, past_end=True), "b": b}
    if "scale" not in v.types:
        b /= v.k**0.5
        return samples
    if entry:
        samples["b"], scales = random_weight(entry, b)
        samples |= {} if scales is None else {"sfb": scales.view(torch.uint8)}
    sizes = (v.n_blocks, v.k_blocks) if v.block_scale else (v.n, 1)
    magnitude = v.k**0.5 * (stored_size(entry) if entry else 1)
    return samples | {"scale": (0.5 + draw.uniform(v.experts, *sizes)) / magnitude}


class _FewTokensKernel(PlainKernel):
    """`slots` is the most steps of a run. There is one candidate: the tuner would time it on one routing, from L2."""

    def candidates(self, problem: Any, gpu: Gpu) -> list[BlockConfig]:
        if problem.sfb == "none":
            return [BlockConfig(256, 4)]
        if problem.op is MOE_UP:  # longer runs of four-bit codes would spill
            return [BlockConfig(128, 2)]
        return [BlockConfig(256, 3 if problem.k % 128 == 0 and problem.bias == "none" else 2)]

    def context(self, problem: Any, config: BlockConfig) -> dict[str, Any]:
        codes = problem.b if problem.b in FP8 else problem.format
        entry, activation, decode = _prepared(problem.dtype, codes), getattr(problem, "activation", None), None
        if entry:
            product = GemmProblem(problem.arch, entry.name, problem.dtype, 1, problem.n, problem.k)
            decode = Decoding.of(product)._replace(shuffled=problem.b not in FP8)
        return {
            **super().context(problem, config),
            "scalar_access": True,
            "bits": entry.b.bits if entry else 16,
            "decode": decode,
            "function": GATED.get(activation or "", activation),
            "is_gated": activation in GATED,
        }


def _over_experts(function: Callable[..., object]) -> Callable[..., Operator]:
    kernel = _FewTokensKernel(
        "moe/few_tokens.cuh.j2", name="moe/few_tokens", threads=(32, 64, 128, 256), slots=range(1, 5)
    )
    return functools.partial(
        Operator,
        function,
        dtypes=_HALVES,
        sizes={"rows": 3, "top_k": 3, "experts": 5, "n": 44, "k": 336},
        positive=("top_k", "experts", "n", "k"),
        vector_along=("k", "stored_columns", "scale_bytes"),
        aligned_rows=True,
        may_be_unaligned=("x", "b"),
        kernels=[kernel],
        rival=None,
        samples=_samples,
        atol=1e-4,
    )


_WEIGHTS = [
    Input("b", "experts n stored_columns", (*_HALVES, *FP8, "s8")),
    Input("indices", "*rows top_k", INDICES),
    Input("bias", "experts n", FLOATS, optional=True, any_strides=True),
    Input("sfb", "scale_bytes", ("u8",), optional=True),
    Input(
        "scale",
        lambda v: "experts n_blocks k_blocks" if v.block_scale else "experts n 1",
        ("f32",),
        optional=True,
        any_strides=True,
        broadcasts=True,
    ),
]
_OPTIONS = {"format": Choice(FORMATS), "block_scale": FLAG}
_DERIVED = {
    "stored_columns": _stored_columns,
    "scale_bytes": _scale_bytes,
    "n_blocks": lambda v: -(-v.n // SCALE_BLOCK),
    "k_blocks": lambda v: -(-v.k // SCALE_BLOCK),
}
MOE_UP = _over_experts(moe_up)(
    tensors=[Input("x", "*rows k"), *_WEIGHTS, Output("out", "*rows top_k cols")],
    options={
        **_OPTIONS,
        "activation": Choice(ACTIVATIONS),
        "gate_layout": Choice(GATE_LAYOUTS),
        "gate_constants": GATE_CONSTANTS,
    },
    derived={**_DERIVED, "cols": lambda v: v.n // 2 if v.activation in GATED else v.n},
    check=_check_up,
    formula=_up,
)
MOE_DOWN = _over_experts(moe_down)(
    tensors=[Input("x", "*rows top_k k"), *_WEIGHTS, Input("weights", "*rows top_k", FLOATS), Output("out", "*rows n")],
    options=_OPTIONS,
    derived=_DERIVED,
    check=_check_weights,
    formula=_down,
)

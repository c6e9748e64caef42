"""The forward pass. Each pair of a token and an expert has a row in the products, and many are listed by expert."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opengemm.ops.activation import geglu, swiglu
from opengemm.ops.embedding import embedding_lookup
from opengemm.ops.experts.few_tokens import FORMATS, moe_down, moe_up
from opengemm.ops.gemm.api import grouped_gemm
from opengemm.ops.gemm.tensors import factor_kind
from opengemm.ops.moe import combine, compute_permutation
from opengemm.ops.quantization import quantize_fp8

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_MOST_FEW_TOKENS = 8  # a model's rehearsal has both more and fewer


class Projection(NamedTuple):
    weight: Any  # a tensor, or prepared
    bias: Tensor | None
    scale: Tensor | None

    @property
    def is_fp8(self) -> bool:
        return isinstance(self.weight, Tensor) and self.weight.dtype in FP8_TYPES

    @property
    def scaling(self) -> str | None:
        """What one of its factors covers. None if it has none of a valid shape."""
        experts, n, k = self.weight.shape
        if not isinstance(self.scale, Tensor):
            return None
        return factor_kind("scale_b", tuple(self.scale.shape), experts, n, k)

    @property
    def is_transposed(self) -> bool:
        """Whether each expert's columns are contiguous."""
        return isinstance(self.weight, Tensor) and self.weight.stride(2) != 1 and self.weight.stride(1) == 1


class Activation(NamedTuple):
    name: str
    gate_layout: str | None
    constants: tuple[float | None, float | None, float, float] | None


class Routing(NamedTuple):
    """As `compute_permutation` gives it."""

    sorted_ids: Tensor
    offsets: Tensor
    tokens: Tensor
    places: Tensor


def forward(
    x: Tensor,
    first: Projection,
    second: Projection,
    indices: Tensor,
    weights: Tensor,
    activation: Activation,
    for_backward: bool,
) -> tuple[Tensor, Routing, Tensor | None]:
    """The result, the routing, and `for_backward` the pre-activation."""
    routing = Routing(*compute_permutation(indices, first.weight.shape[0], with_places=True))
    if activation.gate_layout == "halves" and first.is_transposed and activation.constants is None:
        # A load can take rows of the two halves in turn, but not columns. This spares a copy of the weights.
        sums = _product(x, first, routing.offsets, routing.tokens)
        gates, ups = sums.chunk(2, 1)
        hidden = swiglu(gates, ups) if activation.name == "swiglu" else geglu(gates, ups, "tanh" in activation.name)
    else:
        name, layout, constants = activation
        options = {"activation": name, "gate_layout": layout, "gate_constants": constants}
        results = _product(x, first, routing.offsets, routing.tokens, with_pre_activation=for_backward, **options)
        hidden, sums = results if for_backward else (results, None)
    return combine(_product(hidden, second, routing.offsets, None), routing.places, weights), routing, sums


def suits_few_tokens(x: Tensor, first: Projection, second: Projection, top_k: int) -> bool:
    """Whether so few pairs share an expert that `moe_up` and `moe_down` are faster, and they can read the weights."""
    tokens, most = x.shape[0], min(max(first.weight.shape[0] // max(4 * top_k, 1), 1), _MOST_FEW_TOKENS)
    are_few = _holds_for_all_sizes(tokens <= most) and tokens * top_k > 0
    return are_few and _is_read_in_pieces(first) and _is_read_in_pieces(second)


def forward_few_tokens(
    x: Tensor, first: Projection, second: Projection, indices: Tensor, weights: Tensor, activation: Activation
) -> Tensor:
    name, layout, constants = activation
    hidden = moe_up(
        x, indices=indices, activation=name, gate_layout=layout or "halves", gate_constants=constants, **_named(first)
    )
    return moe_down(hidden, indices=indices, weights=weights, **_named(second))


def _holds_for_all_sizes(condition: bool) -> bool:
    """A plain test of a symbolic size would tie a graph to one side of it."""
    if isinstance(condition, bool) and not is_dynamo_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


def _is_read_in_pieces(projection: Projection) -> bool:
    """Of 16 bytes. Factors of a wrong shape are left to `grouped_gemm`, which says what they may be."""
    weight, k = projection.weight, projection.weight.shape[2]
    if not isinstance(weight, Tensor):
        return weight.format.partition("x")[2] in FORMATS and k > 0 and k % 8 == 0
    if projection.is_fp8 and projection.scaling is None:
        return False
    return weight.stride(2) == 1 and k > 0 and k * weight.itemsize % 16 == 0


def _named(projection: Projection) -> dict[str, Any]:
    """As `moe_up` and `moe_down` take it."""
    weight, bias, scale = projection
    if isinstance(weight, Tensor):
        return {"b": weight, "bias": bias, "scale": scale, "block_scale": projection.scaling == "block"}
    sfb, format = None if weight.scales is None else weight.scales.view(torch.uint8), weight.format.partition("x")[2]
    return {"b": weight.data, "bias": bias, "format": format, "sfb": sfb, "scale": weight.factors}


def _product(x: Tensor, projection: Projection, offsets: Tensor, tokens: Tensor | None, **options: Any) -> Any:
    weight, bias, scale = projection
    if not projection.is_fp8:
        return grouped_gemm(x, weight, offsets, gather=tokens, out_dtype=x.dtype, bias=bias, **options)
    has_blocks = isinstance(scale, Tensor) and scale.ndim > 1 and scale.shape[-1] > 1
    codes, factors = quantize_fp8(
        x if tokens is None else embedding_lookup(x, tokens), "1x128" if has_blocks else "row"
    )
    return grouped_gemm(codes, weight, offsets, out_dtype=x.dtype, bias=bias, scale_a=factors, scale_b=scale, **options)

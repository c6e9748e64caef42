"""The forward pass. The pairs of a token and an expert are listed by expert, and each has a row in the products."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opengemm.ops.activation import geglu, swiglu
from opengemm.ops.embedding import embedding_lookup
from opengemm.ops.gemm.api import grouped_gemm
from opengemm.ops.moe import combine, compute_permutation
from opengemm.ops.quantization import quantize_fp8

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


class Projection(NamedTuple):
    weight: Any  # a tensor, or prepared
    bias: Tensor | None
    scale: Tensor | None

    @property
    def is_fp8(self) -> bool:
        return isinstance(self.weight, Tensor) and self.weight.dtype in FP8_TYPES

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


def _product(x: Tensor, projection: Projection, offsets: Tensor, tokens: Tensor | None, **options: Any) -> Any:
    weight, bias, scale = projection
    if not projection.is_fp8:
        return grouped_gemm(x, weight, offsets, gather=tokens, out_dtype=x.dtype, bias=bias, **options)
    has_blocks = isinstance(scale, Tensor) and scale.ndim > 1 and scale.shape[-1] > 1
    codes, factors = quantize_fp8(
        x if tokens is None else embedding_lookup(x, tokens), "1x128" if has_blocks else "row"
    )
    return grouped_gemm(codes, weight, offsets, out_dtype=x.dtype, bias=bias, scale_a=factors, scale_b=scale, **options)

"""A matrix's codes in one plain form, whichever library wrote them, and the way from there to our kernels' layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opengemm.formats.quantization import SCALE_BLOCK
from opengemm.formats.weights import DEFAULT_GROUP, MIDDLE_CODE, prepare_weight
from opengemm.nn.checkpoints.methods import refusal
from opengemm.nn.encoding import IN_BLOCKS, Encoding, Parts


class Codes(NamedTuple):
    """The tensors may have an axis of experts in front."""

    format: str  # of `Linear`
    codes: Tensor  # uint8: [N, K/2], the even one in the low bits, or [N, K]
    scales: Tensor | None = None  # of groups along K
    zeros: Tensor | None = None
    factors: Tensor | None = None  # f32: [N, 1], or one for each square
    group_size: int | None = None
    order: tuple[int, ...] | None = None

    def prepared(self, input_type: torch.dtype, is_transposed: bool) -> tuple[Encoding, Parts]:
        parts: Any
        if self.format == "fp8_frozen":
            name, shape = IN_BLOCKS if self.group_size else "e4m3", tuple(self.codes.shape)
            parts = self.codes.clone(), None, None if self.factors is None else self.factors.clone()
        else:
            zeros = None if self.zeros is None or bool((self.zeros == MIDDLE_CODE).all()) else self.zeros
            scales = self.factors if self.scales is None else self.scales
            weight: Any = prepare_weight(
                self.codes, self.format, dtype=input_type, group_size=self.group_size, scales=scales, zeros=zeros
            )
            factors = weight.factors
            if self.format == "nvfp4":  # in a stack, gates and ups have each their own
                factors = factors * (self.factors if self.codes.ndim == 3 else self.factors[0, 0])  # type: ignore[index]
            name, shape, parts = weight.format, weight.shape, (weight.data, weight.scales, factors)
        return encoding_named(name, shape, input_type, is_transposed)._replace(order=self.order), parts


def encoding_named(name: str, shape: tuple[int, ...], input_type: torch.dtype, is_transposed: bool) -> Encoding:
    """`name` is a kernel's format, which may also say the input's type."""
    if name in ("e4m3", IN_BLOCKS):
        return Encoding(
            "fp8_frozen", SCALE_BLOCK if name == IN_BLOCKS else None, False, input_type, name, shape, is_transposed
        )
    wide, _, narrow = name.partition("x")
    kind, _, group = narrow.partition("_g")
    group_size = int(group) if group and int(group) != DEFAULT_GROUP else None
    input_type = torch.float16 if wide == "f16" else torch.bfloat16
    return Encoding(kind.removesuffix("z"), group_size, kind == "int4z", input_type, name, shape, is_transposed)


def one_under_another(matrices: Sequence[Codes]) -> Codes:
    if any(each.format == "fp8_frozen" and each.group_size and len(each.codes) % SCALE_BLOCK for each in matrices[:-1]):
        raise refusal(f"fp8 blocks in experts whose width is not a multiple of {SCALE_BLOCK}")
    return _joined(torch.cat, matrices)


def stacked(matrices: Sequence[Codes]) -> Codes:
    return _joined(torch.stack, matrices)


def _joined(join: Any, matrices: Sequence[Codes]) -> Codes:
    if any(each.order for each in matrices):
        raise refusal("experts with act-order")
    if len({(each.format, each.group_size, each.zeros is None) for each in matrices}) > 1:
        raise refusal("experts of one layer in several formats")
    fields = [name for name, value in matrices[0]._asdict().items() if isinstance(value, Tensor)]
    return matrices[0]._replace(**{name: join([getattr(each, name) for each in matrices]) for name in fields})

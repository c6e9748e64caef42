"""What a `quantization_config` says of a model's weights, in the words of AWQ, GPTQ, fp8 or compressed-tensors."""

import functools
import re
from typing import NamedTuple

import torch

from opengemm.formats.quantization import SCALE_BLOCK
from opengemm.formats.table import Format, format_named
from opengemm.formats.weights import prepare_weight
from opengemm.workloads.layers import Weight
from opengemm.workloads.model_config import ModelConfig

SECTIONS = ("quantization_config", "compression_config")

_USUAL_GROUP = 128
_COVERS = {"tensor": "tensor", "channel": "row", "token": "row", "block": "block", "group": "block"}


class Int4Groups(NamedTuple):
    size: int | None  # None: one group has the whole row
    has_zeros: bool


class Quantization:
    """Where layers differ, each is taken to need what any of them does."""

    def __init__(self, model: ModelConfig) -> None:
        self._config = model.section(*SECTIONS)
        groups = self._config.section("config_groups")
        self._groups = [groups.section(name) for name in groups.document]

    def int4_groups(self) -> list[Int4Groups]:
        config = self._config
        schemes = [group.section("weights") for group in self._schemes("int", 4)]
        found = [Int4Groups(_group_size(each), not each.flag("symmetric", default=True)) for each in schemes]
        if not found:
            has_zeros = config.flag("zero_point", default=config.text("quant_method", default="") == "awq")
            # GPTQ's `dynamic` changes the settings of some layers.
            changes = config.section("dynamic")
            for change in [{}, *(changes.section(name).document for name in changes.document)]:
                each = ModelConfig({**config.document, **change}, config.origin)
                found.append(Int4Groups(_group_size(each), has_zeros or not each.flag("sym", default=True)))
        return list(dict.fromkeys(found))

    def factors(self, entry: Format) -> list[tuple[str, str]]:
        """What one factor of the activations covers, and one of the weights, in an fp8 or an int8 product."""
        found = []
        for group in self._schemes("float" if entry.is_fp8 else "int", 8):
            weights = _cover(group.section("weights"))
            found.append(
                (_cover(group.section("input_activations")) if group.has("input_activations") else weights, weights)
            )
        if entry.is_fp8 and self._config.has("weight_block_size"):
            _require_usual_blocks(self._config, "weight_block_size", [SCALE_BLOCK] * 2)
            found.append(("block", "block"))
        elif entry.is_fp8 and self._config.text("activation_scheme", default="") == "static":
            found += [("tensor", "tensor"), ("row", "row")]
        return list(dict.fromkeys(found)) or [("row", "row")]

    def may_leave_out(self, weight: Weight) -> bool:
        """Checkpoints spell a layer's path in many ways, so only the last name in each of their patterns counts."""
        return not self._left_out.isdisjoint(weight.name.split("."))

    @functools.cached_property
    def _left_out(self) -> set[str]:
        patterns = self._config.value("ignore", "modules_to_not_convert", "ignored_layers", default=[])
        names = (
            re.findall(r"(?<!\\)[a-z]\w*", str(each), re.IGNORECASE) for each in patterns if isinstance(patterns, list)
        )
        return {each[-1] for each in names if each}

    def _schemes(self, kind: str, bits: int) -> list[ModelConfig]:
        def describes(weights: ModelConfig) -> bool:
            return (weights.text("type", default="int"), weights.size("num_bits", default=8)) == (kind, bits)

        return [group for group in self._groups if group.has("weights") and describes(group.section("weights"))]


@functools.cache
def int4_format(activations: torch.dtype, groups: Int4Groups, k: int) -> Format:
    """The one that `prepare_weight` gives such a weight."""
    weight = torch.empty(1, k, dtype=activations, device="meta")
    return format_named(
        prepare_weight(weight, "int4", group_size=groups.size or k, zero_points=groups.has_zeros).format
    )


def _group_size(scheme: ModelConfig) -> int | None:
    by_row = scheme.text("strategy", default="group") in ("channel", "tensor")
    if by_row or scheme.value("group_size", "q_group_size") == -1:
        return None
    return scheme.size("group_size", "q_group_size", default=_USUAL_GROUP)


def _cover(scheme: ModelConfig) -> str:
    strategy = scheme.text("strategy", default="group" if scheme.has("group_size") else "tensor")
    if strategy not in _COVERS:
        raise ValueError(f"{scheme.origin} has the strategy {strategy}; ours are {', '.join(_COVERS)}")
    if strategy == "block":
        _require_usual_blocks(scheme, "block_structure", [SCALE_BLOCK] * 2, f"{SCALE_BLOCK}x{SCALE_BLOCK}")
    if strategy == "group" and scheme.origin.endswith("weights"):
        raise ValueError(f"{scheme.origin} has groups along each row, which only int4 weights may have here")
    if strategy == "group":
        _require_usual_blocks(scheme, "group_size", SCALE_BLOCK)
    return _COVERS[strategy]


def _require_usual_blocks(scheme: ModelConfig, name: str, *usual: object) -> None:
    given = scheme.value(name)
    if (list(given) if isinstance(given, tuple) else given) not in usual:
        raise ValueError(f"{scheme.origin}: {name} is {given}, and our kernels take only {usual[0]}")

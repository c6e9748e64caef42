"""What `warm` needs to know of a model."""

from collections.abc import Mapping
from typing import NamedTuple

from opengemm.workloads.model_config import ModelConfig

HEAD = "lm_head"


class Weight(NamedTuple):
    name: str  # its path in the model, with * for each index
    n: int
    k: int
    bias: bool = False
    activation: str | None = None
    experts: int = 0
    is_transposed: bool = False  # the model keeps it as [K, N]

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]


class Layers(NamedTuple):
    config: ModelConfig  # with the model's defaults, where they are known
    weights: list[Weight]  # whole, and each once
    norm_widths: set[int]  # of its RMS norms
    parallel_styles: Mapping[str, str]  # by the ends of paths: transformers' plan for tensor parallelism

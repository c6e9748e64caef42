"""What operators share whose tokens form sequences, which are cut into chunks."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opengemm.ops.declared import INDICES, Draw, Input, Output, Values, require
from opengemm.ops.declared.kernels import Skeleton
from opengemm.spec.gpu import SHARED_KIB, Gpu
from opengemm.spec.kernel import Config

CU_SEQLENS = Input("cu_seqlens", "bounds", INDICES, optional=True, bounds_of="tokens")
ByToken = functools.partial(Output, only_in_sequences=True)


def typical_bounds(v: Values) -> int:
    return 5 if "cu_seqlens" in v.types else 0


def check_sequences(v: Values) -> None:
    if "cu_seqlens" in v.types:
        require(v.bounds >= 2, f"cu_seqlens must hold the start of each sequence and the end; it has {v.bounds} values")
        require(v.batch == 1, f"with cu_seqlens the sequences share one axis, so the batch must be 1; got {v.batch}")


def random_bounds(v: Values, draw: Draw) -> dict[str, Tensor]:
    """Sequences of any lengths. Of three or more, the second is empty."""
    if "cu_seqlens" not in v.types:
        return {}
    bounds = draw.integers(0, v.tokens + 1, v.bounds).sort().values
    if hasattr(v, "chunks") and v.chunks < most_chunks(v.tokens, v.chunk_size, v.bounds):
        bounds -= bounds % v.chunk_size  # these make the fewest chunks
    bounds[0], bounds[-1] = 0, v.tokens
    if v.bounds > 3:
        bounds[2] = bounds[1]
    return {"cu_seqlens": bounds}


def most_chunks(tokens: int, size: int, bounds: int) -> int:
    """In one entry of a batch. `bounds` is the length of cu_seqlens, or 0."""
    return (tokens + max(bounds - 1, 1) * (size - 1)) // size


class Chunks:
    """For formulas: rearranges [batch, tokens, heads, ...] as [batch, chunks, heads, size, ...], and back.

    Chunks are numbered sequence by sequence, and empty ones make up the most that there could be.
    """

    def __init__(self, like: Tensor, size: int, cu_seqlens: Tensor | None) -> None:
        self._count = like.shape[1]
        bounds = torch.arange(2, device=like.device) * self._count if cu_seqlens is None else cu_seqlens.long()
        self.per_sequence = (bounds.diff() + size - 1) // size
        ends = self.per_sequence.cumsum(0)
        numbers = torch.arange(most_chunks(self._count, size, len(bounds)), device=like.device)
        sequence = torch.searchsorted(ends, numbers, right=True).clamp(max=len(ends) - 1)
        starts = bounds[sequence] + (numbers - (ends - self.per_sequence)[sequence]) * size
        tokens, last = starts[:, None] + torch.arange(size, device=like.device), bounds[sequence + 1, None] - 1
        self.has_token, self._tokens = tokens <= last, tokens.minimum(last)

    def split(self, x: Tensor, *, repeat_last: bool = False) -> Tensor:
        """A short chunk is filled up with zeros, or with its last token."""
        chunks = x[:, self._tokens]
        if not repeat_last:
            chunks = chunks.where(self.has_token.view(*self.has_token.shape, *[1] * (x.ndim - 2)), 0)
        return chunks.transpose(2, 3)

    def join(self, chunks: Tensor) -> Tensor:
        chunks = chunks.transpose(2, 3)
        x = chunks.new_zeros(len(chunks), self._count + 1, *chunks.shape[3:])
        x[:, self._tokens.where(self.has_token, self._count)] = chunks
        return x[:, :-1]


@dataclass(eq=False, kw_only=True)
class ListedKernel(Skeleton):
    """`configs` lists every config, the best first, given a problem and the bytes of shared memory there are."""

    knobs: type[Config]
    configs: Callable[[Any, int], Sequence[Config]]

    def __post_init__(self) -> None:
        self.config_type = self.knobs

    def candidates(self, problem: Any, gpu: Gpu) -> list[Config]:
        return self._listed(problem)

    def config_refusal(self, problem: Any, config: Config) -> str | None:
        listed = self._listed(problem)
        return None if config in listed else f"it must be one of {', '.join(f'({each})' for each in listed)}"

    def context(self, problem: Any, config: Config) -> dict[str, Any]:
        # A template names a choice alone, so that it can be shared with an operator for which that is a constant.
        return {**vars(problem), **super().context(problem, config), "dynamic_shared": True}

    def _listed(self, problem: Any) -> list[Config]:
        return list(self.configs(problem, SHARED_KIB[problem.arch] * 1024))

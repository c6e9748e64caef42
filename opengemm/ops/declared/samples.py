"""Random inputs, for checking and timing."""

import torch


class Draw:
    """Makes f32 and int64 tensors on a generator's device."""

    def __init__(self, generator: torch.Generator) -> None:
        self._where = {"device": generator.device, "generator": generator}

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.float32, **self._where)  # type: ignore[call-overload]

    def uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, dtype=torch.float32, **self._where)  # type: ignore[call-overload]

    def integers(self, low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, **self._where)  # type: ignore[call-overload]

    def permutation(self, count: int) -> torch.Tensor:
        return torch.randperm(count, **self._where)  # type: ignore[call-overload]

    def unlike_rows(self, rows: int, cols: int) -> torch.Tensor:
        """Rows of unlike magnitude, so that one row's statistic used for another shows."""
        return self.normal(rows, cols) * self.normal(rows, 1).exp()

    def indices(self, bound: int, *shape: int, past_end: bool = False) -> torch.Tensor:
        """Below `bound`, but for one in sixteen, which name nothing: they are negative, or may be `past_end`."""
        good = self.integers(0, bound, *shape) if bound else self.integers(-1, 0, *shape)
        bad = torch.where((self.uniform(*shape) < 0.5) & past_end, bound + good, -1 - good.abs())
        return torch.where(self.uniform(*shape) < 1 / 16, bad, good)

    def paired_bounds(self, of_queries: torch.Tensor, of_keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Where packed sequences start. A subclass changes them here, before other inputs are made from them."""
        return of_queries, of_keys

    def like(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if dtype.is_floating_point:
            return self.normal(*shape)
        limits = torch.iinfo(dtype)
        return self.integers(limits.min, limits.max, *shape)

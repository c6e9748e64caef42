"""RMSNorm as a module."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opengemm.nn.sharding import dtensor_refusal, is_dtensor
from opengemm.ops.norm import rms_norm


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` along the last dimension, by `og.rms_norm`. The result has the input's type."""

    _result_type = "input"  # a swapped norm keeps its own class's rule, which may be "weight" or "wider"

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = list(normalized_shape) if isinstance(normalized_shape, Sequence) else [normalized_shape]
        if len(shape) != 1:
            raise ValueError(f"normalized_shape is {shape}, but og.nn.RMSNorm works along one dimension")
        super().__init__(shape, eps, elementwise_affine, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        if type(x) is not Tensor and is_dtensor(x):
            raise dtensor_refusal(repr(self))
        weight = x.new_ones(self.normalized_shape) if self.weight is None else self.weight
        # Torch's default is the epsilon of the type that it computes in.
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        if self._result_type == "input" or x.dtype == weight.dtype:
            return rms_norm(x.contiguous(), weight, eps)
        result = rms_norm(x.float().contiguous(), weight, eps)
        return result.to(weight.dtype) if self._result_type == "weight" else result

"""Norms along the last dimension, as modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opengemm.fusion.by_rows import FusedByRows
from opengemm.nn import probing
from opengemm.nn.settings import has_its_settings
from opengemm.nn.sharding import by_local_rows, is_dtensor
from opengemm.nn.subclassing import Mixin, has_float_rows, runs_eagerly
from opengemm.ops.norm import layer_norm, rms_norm

_PROBED_WIDTH = 64  # of a norm that has no parameter to tell it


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

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "variance_epsilon":  # as the class of a swapped norm may have called it
            self.eps = value
        super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Tensor:
        if type(x) is not Tensor and is_dtensor(x):
            return by_local_rows(self._normed, x, self.weight)
        return self._normed(x, self.weight)

    def _normed(self, x: Tensor, weight: Tensor | None) -> Tensor:
        weight = x.new_ones(self.normalized_shape) if weight is None else weight
        # Torch's default is the epsilon of the type that it computes in.
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        if self._result_type == "input" or x.dtype == weight.dtype:
            return rms_norm(x.contiguous(), weight, eps)
        result = rms_norm(x.float().contiguous(), weight, eps)
        return result.to(weight.dtype) if self._result_type == "weight" else result


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` along the last dimension, with a weight."""

    def forward(self, input: Tensor) -> Tensor:
        if type(input) is not Tensor and is_dtensor(input):
            return by_local_rows(self._normed, input, self.weight, self.bias)
        return self._normed(input, self.weight, self.bias)

    def _normed(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_widened = x.is_cuda and torch.is_autocast_enabled("cuda")  # as torch's is
        return layer_norm((x.float() if is_widened else x).contiguous(), weight, bias, self.eps)


class FusedNorm(Mixin):
    """Any other norm, by a kernel that is generated from its own code."""

    _fused: FusedByRows

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = *args, *(each for each in self._parameters.values() if each is not None)
        if kwargs or not runs_eagerly(*tensors) or not has_float_rows(args[0]) or not has_its_settings(self):
            return super().forward(*args, **kwargs)
        x = args[0]
        return self._fused(x.contiguous().view(-1, x.shape[-1]), *tensors[1:]).view(x.shape)


class _OwnSteps:
    """A bare module's code, as a function of its input and its parameters."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._shell = probing.shell_of(module, training=False, _parameters=dict.fromkeys(module._parameters))
        self._names = [name for name, _ in module.named_parameters()]

    def __call__(self, x: Tensor, *parameters: Tensor) -> Tensor:
        given = dict(zip(self._names, parameters, strict=True))
        return probing.run(self._shell, x, _parameters={**self._shell._parameters, **given})


def fused_norm_for(module: torch.nn.Module) -> FusedByRows | str:
    """Its kernel, or why it has none."""
    name, reason = type(module).__name__, "is no norm of one input along the last dimension"
    if not probing.is_bare(module) or any(each.ndim != 1 for each in module.parameters()):
        return f"{name} {reason}"
    sizes = [*map(len, module.parameters()), *getattr(module, "normalized_shape", ())[-1:]]
    if not probing.treats_rows_alike(module, width := max((x for x in sizes if x > 1), default=_PROBED_WIDTH)):
        return f"{name} {reason}"
    steps = _OwnSteps(module)
    return probing.why_unfusable(steps, [torch.empty(3, width), *module.parameters()]) or FusedByRows(steps, 1)

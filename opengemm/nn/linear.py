"""The linear layer, in each of its formats."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opengemm.formats.quantization import quantize
from opengemm.formats.weights import WEIGHT_FORMATS, QuantizedWeight, prepare_weight
from opengemm.nn.fp8 import fp8_linear
from opengemm.pytorch import PUBLIC
from opengemm.pytorch.autocast import autocast_type

_FROZEN = ("fp8_frozen", *WEIGHT_FORMATS)  # these keep codes in place of the weight
_FORMATS = (None, "fp8", *_FROZEN)
_BUFFERS = ("weight", "weight_scales", "weight_factors", "weight_format")
_linear = PUBLIC["linear"]


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` by our kernels. It loads torch's state dicts in every format.

    Args:
        format: None multiplies in the parameters' type. "fp8" rounds the input and the weight to e4m3 on each call,
            and can be trained. "fp8_frozen" rounds the weight once. "int4", "nvfp4", "mxfp4", "e4m3" and "e5m2" are
            weight-only, as in `prepare_weight`, and take f16 inputs if `dtype` is f16, and else bf16 ones.
        group_size, zero_points: For int4, as in `prepare_weight`.
    """

    weight_scales: Tensor | None
    weight_factors: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str | None = None,
        group_size: int | None = None,
        zero_points: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._take_format(format, group_size, zero_points)

    def forward(self, input: Tensor) -> Tensor:
        if self.format in ("fp8", "fp8_frozen"):
            return fp8_linear(input, self.weight, self.weight_factors if self.format in _FROZEN else None, self.bias)
        if self.format is None:
            return _linear(input, self.weight, self.bias)
        if input.dtype != self._input_type and autocast_type(input) != self._input_type:
            raise TypeError(
                f"the input is {input.dtype}, and this {self.format} layer takes {self._input_type}; convert the model "
                "to bf16 or f16 before it is given that format, and keep it in that type"
            )
        shape = self.out_features, self.in_features
        weight = QuantizedWeight(self._kernel_format, shape, self.weight, self.weight_scales, self.weight_factors)
        return _linear(input, weight, self.bias)

    def reset_parameters(self) -> None:
        if self.weight.is_floating_point():
            return super().reset_parameters()
        fresh = torch.nn.Linear(self.in_features, self.out_features, self.bias is not None, self.weight.device)
        self.load_state_dict(fresh.state_dict())

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", format={self.format}" if self.format else "")

    def _take_format(self, format: str | None, group_size: int | None, zero_points: bool) -> None:
        """Of a layer whose weight is still floats."""
        check_format(format, group_size, zero_points)
        self.format, self.group_size, self.zero_points = format, group_size, zero_points
        if format in _FROZEN:
            self._input_type = torch.float16 if self.weight.dtype == torch.float16 else torch.bfloat16
            buffers = self._encoded(self.weight.detach())
            del self.weight
            for name, tensor in zip(_BUFFERS, buffers, strict=True):
                self.register_buffer(name, tensor)

    def _encoded(self, weight: Tensor) -> tuple[Tensor | None, ...]:
        """The values of `_BUFFERS`."""
        if self.format == "fp8_frozen":
            codes, factors = quantize(weight, "e4m3", scale="row")
            # As bytes, which `Module.to(dtype)` leaves alone.
            prepared = QuantizedWeight(
                "e4m3", (self.out_features, self.in_features), codes.view(torch.uint8), None, factors
            )
        else:
            options: dict[str, Any] = {"group_size": self.group_size, "zero_points": self.zero_points}
            prepared = prepare_weight(weight, self.format, dtype=self._input_type, **options)
        self._kernel_format = prepared.format
        name = torch.tensor(list(prepared.format.encode()), dtype=torch.uint8, device=weight.device)
        return prepared.data, prepared.scales, prepared.factors, name

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **named: Any) -> None:
        weight, name = state_dict.get(f"{prefix}weight"), state_dict.get(f"{prefix}weight_format")
        if name is not None and not name.is_meta:
            # The codes of two formats can have one shape, and would load as nonsense.
            saved, own = bytes(name.tolist()).decode(), self._kernel_format if self.format in _FROZEN else "floats"
            if saved != own:
                raise RuntimeError(f"{prefix}weight was saved as {saved}, and this layer holds {own}")
        elif self.format in _FROZEN and isinstance(weight, Tensor) and weight.is_floating_point():
            shape = [self.out_features, self.in_features]
            if list(weight.shape) != shape:
                raise RuntimeError(f"{prefix}weight is {list(weight.shape)}, and must be {shape}")
            buffers = zip(_BUFFERS, self._encoded(weight), strict=True)
            state_dict.update({prefix + key: tensor for key, tensor in buffers if tensor is not None})
        super()._load_from_state_dict(state_dict, prefix, *arguments, **named)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        """The factors follow the layer to another device, but not to another type."""
        factors = self._buffers.get("weight_factors")
        super()._apply(fn, recurse)
        if factors is not None and self.weight_factors.dtype != factors.dtype:
            self.weight_factors = factors.to(self.weight_factors.device)
        return self


def check_format(format: str | None, group_size: int | None, zero_points: bool) -> None:
    if format not in _FORMATS:
        raise ValueError(f"format must be one of {', '.join(map(str, _FORMATS))}; got {format!r}")
    if format != "int4" and (group_size is not None or zero_points):
        raise ValueError(f"group_size and zero_points are for int4, not for format={format!r}")

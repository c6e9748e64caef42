"""The linear layer, in each of its formats."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from opengemm.dispatch.autocast import autocast_type, may_autocast
from opengemm.formats.weights import QuantizedWeight
from opengemm.nn.encoding import CODED_FORMATS, Encoding, Parts, check_format, encode, overwrite
from opengemm.nn.fp8 import fp8_linear
from opengemm.nn.sharding import is_dtensor, sharded_linear
from opengemm.nn.tensor import QuantizedTensor, refusal
from opengemm.ops.declared.types import FLOAT_DTYPES
from opengemm.ops.gemm.api import linear

_PARTS = ("weight_codes", "weight_scales", "weight_factors")
_LABELS = ("weight_format", "weight_order")  # which repeat the encoding. Only scattered groups have the second
_BUFFERS = (*_PARTS, *_LABELS)


class LinearBase(Module):
    """What `Linear` shares with the layers whose weight is `[K, N]`.

    Codes are plain buffers, so whatever moves, copies or traces a model needs to know nothing of them. Only code that
    asks for `weight` meets a `QuantizedTensor`.
    """

    weight: Tensor
    bias: Any
    weight_codes: Tensor
    weight_scales: Tensor | None
    weight_factors: Tensor
    weight_format: Tensor
    format: str | None
    group_size: int | None
    zero_points: bool

    _is_transposed = False
    _path = ""  # in the model that was swapped
    _encoding: Encoding | None = None
    _weight_type: torch.dtype
    _tied_to: tuple[Tensor, ...] = ()  # the floats that it shared; in a tuple, they are not registered
    _tied_version = 0  # of those floats, when the codes were last made

    def forward(self, input: Tensor) -> Tensor:
        if type(input) is not Tensor and is_dtensor(input):
            return self._on_shards(input)
        encoding = self._encoding
        if encoding is None:
            weight = self.weight.T if self._is_transposed else self.weight
            return self._product(input, weight, self.bias)
        if self._tied_to and self._tied_to[0].requires_grad and torch.is_grad_enabled():
            raise refusal("training the floats that are tied", self._label(), encoding.format)
        codes, scales, factors = self._parts()
        if encoding.format == "fp8_frozen":
            return fp8_linear(input, codes, self.bias, encoding.format, factors)
        if (order := self._buffers.get("weight_order")) is not None:
            input = _in_order(input, order)
        prepared = QuantizedWeight(encoding.kernel_format, encoding.shape, codes, scales, factors)
        dtype = autocast_type(input) if may_autocast() else input.dtype
        if dtype == encoding.input_type or dtype not in FLOAT_DTYPES:
            return linear(input, prepared, self.bias)
        if encoding.input_type == torch.float16:  # whose range may be too narrow for this input
            return linear(input, prepared.dequantize().to(dtype), self.bias)
        with torch.autocast(input.device.type, enabled=False):
            return linear(input.bfloat16(), prepared, self.bias).to(dtype)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """With a weight of floats."""
        return fp8_linear(x, weight, bias, self.format) if self.format else linear(x, weight, bias)

    def _on_shards(self, x: Tensor) -> Tensor:
        if not is_dtensor(self.weight):
            raise TypeError(f"{self._label()} got a DTensor, but its weight is not one; codes cannot be sharded")
        return sharded_linear(self._product, x, self.weight.T if self._is_transposed else self.weight, self.bias)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", format={self.format}" if self.format else "")

    def __getattr__(self, name: str) -> Any:
        if name != "weight" or self._encoding is None:
            return super().__getattr__(name)
        if torch.compiler.is_exporting():  # an exported graph cannot make a subclass
            return self._encoding.decode(*self._parts()).to(self._weight_type)
        # A graph that held the layer's name could not serve the other layers.
        label = "a layer" if torch.compiler.is_compiling() else self._label()
        return QuantizedTensor(self._parts(), tuple(self._encoding), self._weight_type, label)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight" or self._encoding is None:
            super().__setattr__(name, value)
        elif isinstance(value, QuantizedTensor) and value.encoding == self._encoding and not value.is_view:
            self._buffers.update(zip(_PARTS, value.parts, strict=True))
        elif self._encoding.is_tied and isinstance(value, Parameter) and value.shape == self._encoding.weight_shape:
            overwrite(self._parts(), self._encoding.encode(value))
            self._tie_to(value.requires_grad_(False))
        else:
            raise refusal("assignment", self._label(), self._encoding.format)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._tied_to:  # a copy counts its versions afresh
            self._tie_to(*self._tied_to)

    def __getstate__(self) -> Any:
        self._follow_tied_floats()
        return super().__getstate__()

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if name == "weight" and self._encoding is not None:
            raise refusal("register_parameter", self._label(), self._encoding.format)
        super().register_parameter(name, param)

    def _label(self) -> str:
        return self._path or repr(self)

    def _parts(self) -> Parts:
        if self._tied_to and not torch.compiler.is_compiling():
            self._follow_tied_floats()
        buffers: Any = self._buffers  # quicker than attributes
        return buffers["weight_codes"], buffers["weight_scales"], buffers["weight_factors"]

    def _tie_to(self, floats: Tensor) -> None:
        self._tied_to, self._tied_version = (floats,), _version(floats)

    def _follow_tied_floats(self) -> None:
        """Makes the codes again if the floats were written, as by loading a checkpoint that lists them only once."""
        if self._encoding and self._tied_to and _version(floats := self._tied_to[0]) != self._tied_version:
            parts = self._encoding.encode(floats)
            self._tie_to(floats)
            overwrite(self._parts(), parts)

    def _hold_codes(self, encoding: Encoding, parts: Parts) -> None:
        """In place of the float weight."""
        self._weight_type = self.weight.dtype
        if encoding.is_tied:
            self._tie_to(self.weight.requires_grad_(False))
        del self.weight
        self._encoding = encoding
        for name, tensor in _buffers_of(encoding, parts).items():
            self.register_buffer(name, tensor)

    def _hold_floats(self, weight: Any) -> None:
        """In place of the codes."""
        for name in _BUFFERS:
            self._buffers.pop(name, None)
        self.format, self.group_size, self.zero_points, self._encoding, self._tied_to = None, None, False, None, ()
        self._parameters = {"weight": weight, **self._parameters}  # in torch's order, which optimisers' states follow

    def _move_codes(self, device: torch.device) -> None:
        for name in _BUFFERS:
            if (tensor := self._buffers.get(name)) is not None:
                self._buffers[name] = tensor.to(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Codes follow the layer to another device, but not to another type."""
        if self._encoding is None:
            return super()._apply(fn, recurse)
        before = {name: tensor for name in _BUFFERS if (tensor := self._buffers.get(name)) is not None}
        self._weight_type = fn(self.weight_codes.new_empty(0, dtype=self._weight_type)).dtype
        super()._apply(fn, recurse)
        for name, old in before.items():
            if (new := getattr(self, name)).dtype != old.dtype:
                self._buffers[name] = old.to(new.device)
        if self._tied_to and self._tied_to[0].is_meta != self.weight_codes.is_meta:
            self._tied_to = ()  # torch gives the other module a new parameter
        if self.weight_format is not before["weight_format"]:  # `to_empty` leaves them unwritten
            self._buffers.update(_labels_of(self._encoding, self.weight_codes.device))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """The codes are saved as `weight`, so that a float model cannot load without them, and never in the floats'
        shape, so that it cannot load with them."""
        self._follow_tied_floats()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._encoding is not None:
            codes = destination.pop(f"{prefix}weight_codes")
            fits_floats = sorted(codes.shape) == sorted(self._encoding.shape)
            destination[f"{prefix}weight"] = codes[..., None] if fits_floats else codes

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        *others: Any,
    ) -> None:
        encoding, name = self._encoding, state_dict.get(f"{prefix}weight_format")
        own = encoding.kernel_format if encoding else "floats"
        if name is not None and not is_saved_as(name, own):  # the codes of two formats can have one shape
            raise RuntimeError(f"{prefix}weight was saved as {as_text(name)}, and this layer holds {own}")
        if encoding is not None and name is not None and not name.is_meta:
            order = state_dict.get(f"{prefix}weight_order")
            if encoding.order != (None if order is None else tuple(order.tolist())):
                raise RuntimeError(f"{prefix}weight was saved with its columns in another order than this layer's")
        if encoding is not None and (weight := state_dict.pop(f"{prefix}weight", None)) is not None:
            if metadata.get("assign_to_params_buffers"):
                self._tied_to = ()  # as in torch, that unties them until `tie_weights()`
            elif self._tied_to:
                self._tie_to(*self._tied_to)
            if name is None and weight.is_floating_point() and weight.itemsize > 1:
                state_dict.update(self._encoded_entries(encoding, weight, prefix))
                if metadata.get("assign_to_params_buffers"):
                    self._weight_type = weight.dtype
            else:
                state_dict[f"{prefix}weight_codes"] = weight.squeeze(2) if weight.ndim == 3 else weight
        for key in _PARTS if encoding else ():
            given, held = state_dict.get(prefix + key), self._buffers[key]
            if given is not None and held is not None and given.dtype != held.dtype:
                raise RuntimeError(f"{prefix}{key} is {given.dtype}, and must be {held.dtype}; do not convert it")
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *others)
        if encoding is not None and missing.count(f"{prefix}weight_codes"):
            missing[missing.index(f"{prefix}weight_codes")] = f"{prefix}weight"

    def _encoded_entries(self, encoding: Encoding, weight: Tensor, prefix: str) -> dict[str, Tensor]:
        if weight.shape != encoding.weight_shape:
            raise RuntimeError(f"{prefix}weight is {list(weight.shape)}, and must be {list(encoding.weight_shape)}")
        buffers = _buffers_of(encoding, encoding.encode(weight))
        return {prefix + key: tensor for key, tensor in buffers.items() if tensor is not None}


class Linear(LinearBase, torch.nn.Linear):
    """`torch.nn.Linear` by our kernels. It loads torch's state dicts in every format.

    Args:
        format: None multiplies in the parameters' type. "fp8" rounds the input and the weight to e4m3 on each call,
            and can be trained. "fp8_training" has the backward products in e4m3 too. "fp8_frozen" rounds the weight
            once. "int4", "nvfp4", "mxfp4", "e4m3" and "e5m2" are weight-only, as in `prepare_weight`, and multiply in
            f16 if `dtype` is f16, and else in bf16.
        group_size, zero_points: For int4, as in `prepare_weight`.
    """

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
        check_format(format, group_size, zero_points)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.format, self.group_size, self.zero_points = format, group_size, zero_points
        if format in CODED_FORMATS:
            self._hold_codes(*encode(self.weight, format, group_size, zero_points, is_transposed=False))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A layer pickled by version 0.1.0 has its codes in a buffer named `weight`."""
        super().__setstate__(state)
        if "_kernel_format" in state:
            options = (state[name] for name in ("format", "group_size", "zero_points", "_input_type", "_kernel_format"))
            self._encoding = Encoding._make((*options, (self.out_features, self.in_features), False, False, None))
            self._weight_type = vars(self).pop("_input_type") if self.bias is None else self.bias.dtype
            self._buffers["weight_codes"] = self._buffers.pop("weight")
            del self._kernel_format


class _Transposed(LinearBase):
    _is_transposed = True
    __repr__ = Module.__repr__

    def extra_repr(self) -> str:
        inputs, outputs = self._encoding.weight_shape if self._encoding else self.weight.shape
        return f"in_features={inputs}, out_features={outputs}, format={self.format}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_transposed, (type(self).__bases__[1],), self.__getstate__()


@functools.cache
def transposed_linear(original: type) -> type[LinearBase]:
    """Our layer for a class whose weight is `[K, N]`, such as transformers' `Conv1D`. It derives from that class and
    not from `torch.nn.Linear`, since that is how other code tells which way round a weight is."""
    return type(original.__name__, (_Transposed, original), {})


def _new_transposed(original: type) -> LinearBase:
    return object.__new__(transposed_linear(original))


def _in_order(x: Tensor, order: Tensor) -> Tensor:
    if x.shape[-1:] != order.shape:
        raise ValueError(f"x is {list(x.shape)}, and must be [..., {len(order)}]")
    return x.index_select(-1, order)


def _buffers_of(encoding: Encoding, parts: Parts) -> dict[str, Tensor | None]:
    return {**dict(zip(_PARTS, parts, strict=True)), **_labels_of(encoding, parts[0].device)}


def _labels_of(encoding: Encoding, device: torch.device) -> dict[str, Tensor]:
    labels = {"weight_format": as_bytes(encoding.kernel_format, device)}
    if encoding.order is not None:
        labels["weight_order"] = torch.tensor(encoding.order, dtype=torch.int32, device=device)
    return labels


def as_bytes(text: str, device: torch.device) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device=device)


def as_text(name: Tensor) -> str:
    return bytes(name.byte().tolist()).decode()


def is_saved_as(name: Tensor, kernel_format: str) -> bool:
    """`name` is a state dict's `weight_format`."""
    return name.is_meta or as_text(name) == kernel_format


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version

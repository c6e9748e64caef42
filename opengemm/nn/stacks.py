"""Transformers' modules of experts, with codes in place of their stacks of floats."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from opengemm.nn.coded_moe import Stack, coded_moe
from opengemm.nn.encoding import Encoding, Parts
from opengemm.nn.linear import as_bytes, as_text, is_saved_as
from opengemm.nn.settings import remember_settings, were_settings_changed
from opengemm.nn.subclassing import Mixin, become
from opengemm.nn.tensor import QuantizedTensor, refusal

_PARTS = ("_codes", "_scales", "_factors")
_BUFFERS = (*_PARTS, "_format")


def stack_names(module: Module) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


class CodedExperts(Mixin):
    """Each stack is kept and saved as a quantised layer's weight is."""

    _encodings: dict[str, Encoding]  # by the stack's name. Without any, the module is as it was
    _stack_type: torch.dtype
    _opengemm_experts: Any
    _path: str

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._routed(*args, **kwargs) if self._encodings else super().forward(*args, **kwargs)

    def _routed(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if were_settings_changed(self):
            raise RuntimeError(f"{self._path} holds codes, and its attributes were changed; call accelerate again")
        stacks = [Stack(self._encodings[name], *self._parts(name)) for name in stack_names(self)]
        biases = [getattr(self, f"{name}_bias") if self.has_bias else None for name in stack_names(self)]
        return coded_moe(hidden_states, stacks, top_k_index, top_k_weights, biases, self._opengemm_experts._asdict())

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={each.kernel_format}" for name, each in self._encodings.items())

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_encodings", ()):
            return super().__getattr__(name)
        return QuantizedTensor(self._parts(name), tuple(self._encodings[name]), self._stack_type, self._path)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_encodings", ()):
            raise refusal("assignment", self._path, self._encodings[name].format)
        super().__setattr__(name, value)

    def _parts(self, name: str) -> Parts:
        buffers: Any = self._buffers
        return buffers[f"{name}_codes"], buffers[f"{name}_scales"], buffers[f"{name}_factors"]

    def _hold_floats(self) -> None:
        stacks: Any = {name: Parameter(getattr(self, name).clone(), False) for name in self._encodings}
        for name in stacks:
            for part in _BUFFERS:
                del self._buffers[name + part]
        self._encodings, self._parameters = {}, {**stacks, **self._parameters}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Codes follow the module to another device, but not to another type."""
        before = {name: _buffers_of(name, each, self._parts(name)) for name, each in self._encodings.items()}
        super()._apply(fn, recurse)
        for name, buffers in before.items():
            device = self._parts(name)[0].device
            self._stack_type = fn(torch.empty(0, dtype=self._stack_type)).dtype
            for key, old in buffers.items():
                # `to_empty` leaves the format unwritten.
                if old is not None and (key.endswith("_format") or old.dtype != getattr(self, key).dtype):
                    self._buffers[key] = old.to(device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, encoding in self._encodings.items():
            codes = destination.pop(f"{prefix}{name}_codes")
            destination[prefix + name] = codes[..., None] if sorted(codes.shape) == sorted(encoding.shape) else codes

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        for name, encoding in self._encodings.items():
            key = prefix + name
            stack, saved = state_dict.pop(key, None), state_dict.get(f"{key}_format")
            if saved is not None and not is_saved_as(saved, encoding.kernel_format):
                raise RuntimeError(f"{key} was saved as {as_text(saved)}, and this holds {encoding.kernel_format}")
            if stack is not None and saved is not None:
                state_dict[f"{key}_codes"] = stack.squeeze(3) if stack.ndim == 4 else stack
            elif stack is not None:
                if stack.shape != encoding.weight_shape or not stack.is_floating_point() or stack.itemsize == 1:
                    wanted = list(encoding.weight_shape)
                    raise RuntimeError(f"{key} is {list(stack.shape)} of {stack.dtype}, and must be {wanted} floats")
                buffers = _buffers_of(key, encoding, encoding.encode(stack))
                state_dict.update({name: each for name, each in buffers.items() if each is not None})
        super()._load_from_state_dict(state_dict, prefix, *others)


def hold_codes(module: Any, path: str, activation: Any, name: str, encoding: Encoding, parts: Parts) -> None:
    """In place of the stack of that name."""
    become(module, CodedExperts)
    dtype = module._parameters.pop(name).dtype
    encodings = {**vars(module).get("_encodings", {}), name: encoding}
    vars(module).update(_encodings=encodings, _stack_type=dtype, _opengemm_experts=activation, _path=path)
    remember_settings(module, module._modules)
    for key, tensor in _buffers_of(name, encoding, parts).items():
        module.register_buffer(key, tensor)


def _buffers_of(name: str, encoding: Encoding, parts: Parts) -> dict[str, Tensor | None]:
    tensors = *parts, as_bytes(encoding.kernel_format, parts[0].device)
    return {name + part: tensor for part, tensor in zip(_BUFFERS, tensors, strict=True)}

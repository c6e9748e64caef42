"""A cache of keys and values whose memory and length stay on the device, where a captured step finds them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer

from opengemm.ops.layout import kv_cache_scatter_, reshape_and_cache_

Entries = Sequence[tuple[Tensor, Tensor]]  # each layer's latest keys and values, as [batch, heads, tokens, width]


class FixedCache(Cache):
    """A step adds one token. Layers with a window keep all tokens too, and attention skips the old ones."""

    def __init__(self, like: Entries, capacity: int) -> None:
        batch, device = len(like[0][0]), like[0][0].device
        self.capacity, self._first_slots = capacity, torch.arange(batch, device=device) * capacity
        self.cursors = torch.zeros(1 + batch, dtype=torch.int64, device=device)  # the length, then each row's slot
        super().__init__(layers=[_Layer(*each, capacity, self.cursors) for each in like])

    def load(self, entries: Entries, length: int) -> None:
        for held, given in zip(self.entries(0, self.capacity), entries, strict=True):
            for own, new in zip(held, given, strict=True):
                own.zero_()  # attention that is left to torch multiplies even hidden values, by 0
                own[:, :, length - new.shape[2] : length] = new
        self.cursors[0], self.cursors[1:] = length, self._first_slots + length

    def entries(self, start: int, end: int) -> Entries:
        layers: Any = self.layers
        return [(each.keys[:, :, start:end], each.values[:, :, start:end]) for each in layers]


class _Layer(StaticLayer):
    keys: Tensor
    values: Tensor

    def __init__(self, keys: Tensor, values: Tensor, capacity: int, cursors: Tensor) -> None:
        super().__init__(capacity)
        # Token by token, so that to the kernel that writes them they are pages of one token, whatever the capacity.
        memory = [each.new_empty(len(each), capacity, each.shape[1], each.shape[3]) for each in (keys, values)]
        self.keys, self.values = (each.transpose(1, 2) for each in memory)
        self._pages = [each.flatten(0, 1)[:, :, None] for each in memory]
        self.cumulative_length, self._slots = cursors[0], cursors[1:]
        self.is_initialized, self.batch_size, self.dtype, self.device = True, len(keys), keys.dtype, keys.device

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        key, value = key_states.squeeze(2).to(self.keys.dtype), value_states.squeeze(2).to(self.values.dtype)
        key, value = (each if each.stride(-1) == 1 else each.contiguous() for each in (key, value))
        if (key.shape, key.dtype) == (value.shape, value.dtype):
            reshape_and_cache_(self._pages[0], self._pages[1], key, value, self._slots)
        else:
            kv_cache_scatter_(self.keys, key, self.cumulative_length)
            kv_cache_scatter_(self.values, value, self.cumulative_length)
        return self.keys, self.values

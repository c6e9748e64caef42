"""Our entry in transformers' registry of masks.

It gives the stock mask, so a model may still slice it or add to it. A mask that reaches attention untouched also
carries its `Pattern`, and is then never read.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from opengemm.nn.attention import Pattern


def with_pattern(stock: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    def mask(**arguments: Any) -> Tensor | None:
        if arguments.get("local_size") is not None:  # or a longer prompt would need another kernel
            arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        if torch.compiler.is_compiling():
            return _made(stock, arguments)
        with torch.inference_mode(False):  # so that it counts its changes
            return _made(stock, arguments)

    return mask


def pattern_of(mask: Tensor, batch: int, queries: int, keys: int) -> Pattern | None:
    is_changed = not torch.compiler.is_compiling() and getattr(mask, "opengemm_version", None) != _version(mask)
    return None if is_changed or mask.shape != (batch, 1, queries, keys) else getattr(mask, "opengemm_pattern", None)


def _version(mask: Tensor) -> int:
    return -1 if mask.is_inference() else mask._version


def _made(stock: Callable[..., Tensor | None], arguments: dict[str, Any]) -> Tensor | None:
    mask: Any = stock(**arguments)
    if mask is not None and (pattern := _pattern(**arguments)):
        if isinstance(arguments.get("q_offset"), Tensor):
            mask = mask.contiguous()  # as `generate` is about to make it
        mask.opengemm_pattern = pattern
        if not torch.compiler.is_compiling():
            mask.opengemm_version = _version(mask)
    return mask


def _pattern(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Pattern | None:
    parts = list(_parts(mask_function))
    known = dict(parts)
    if "unknown" in known or len(known) < len(parts) or isinstance(kv_offset, Tensor):
        return None
    causal, window, sequences = "causal" in known, known.get("behind", known.get("around")), known.get("packed")
    if ("behind" in known and ("around" in known or not causal)) or ("by position" in known and sequences is None):
        return None
    key_mask = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if key_mask is not None:
        if key_mask.ndim != 2 or len(key_mask) != batch_size:
            return None
        key_mask = key_mask[:, kv_offset : kv_offset + kv_length].bool().contiguous()
    if sequences is not None:
        is_plain = key_mask is None and q_length == kv_length > 1 and sequences.shape == (batch_size, q_length)
        return Pattern(causal, window, bounds=_bounds(sequences)) if is_plain else None
    if not causal and window is None:
        return Pattern(key_mask=key_mask)

    keys = q_offset + (q_length - kv_offset)
    if isinstance(keys, Tensor):  # a static cache counts on the device
        if q_length == 1 and causal:
            return Pattern(causal, window, key_mask, keys.int().expand(batch_size).contiguous())
        if torch.compiler.is_compiling():
            return None
        keys = int(keys)
    return Pattern(causal, window, key_mask, keys) if keys == kv_length or (causal and keys < kv_length) else None


def _parts(function: Any) -> Iterator[tuple[str, Any]]:
    """The terms of a mask function, which transformers puts together from a few closures of its own."""
    if function is masking_utils.causal_mask_function:
        yield "causal", None
    elif function is not masking_utils.bidirectional_mask_function:
        is_theirs = getattr(function, "__module__", None) == masking_utils.__name__
        maker = function.__qualname__.partition(".")[0] if is_theirs else ""
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True) if is_theirs else ()
        held = {name: cell.cell_contents for name, cell in cells}
        if maker == "and_masks":
            for each in held["mask_functions"]:
                yield from _parts(each)
        elif maker == "sliding_window_overlay" and held["sliding_window"] > 0:
            yield "behind", (held["sliding_window"] - 1, 0)
        elif maker == "sliding_window_bidirectional_overlay" and held["sliding_window"] >= 0:
            yield "around", (held["sliding_window"],) * 2
        elif maker == "packed_sequence_mask_function":
            yield "packed", held["packed_sequence_mask"]
        elif maker == "remap_positions_for_packed_sequence":  # within a sequence, that keeps all distances
            yield "by position", None
            yield from _parts(held["mask_function"])
        else:
            yield "unknown", None


def _bounds(sequences: Tensor) -> Tensor:
    """From the number of each token's sequence within its row."""
    starts = (sequences.diff(prepend=sequences[:, :1] - 1) != 0).flatten()
    if torch.compiler.is_compiling():  # their count is unknown, so the list ends with empty sequences
        return torch.searchsorted(starts.cumsum(0), torch.arange(1, len(starts) + 2, device=starts.device)).int()
    return torch.nn.functional.pad(starts.nonzero()[:, 0], (0, 1), value=len(starts)).int()

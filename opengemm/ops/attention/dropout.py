"""Which weights dropout keeps, as torch works it out for a check. The kernels' template explains the hash."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opengemm.ops.declared import Values

_WORD = 2**32 - 1


def _signed(bits: int) -> int:
    return bits - 2**64


def _folded(x: Tensor, shift: int) -> Tensor:
    """x ^ x >> shift, as for 64 bits with no sign."""
    return x ^ (x >> shift) & (2 ** (64 - shift) - 1)


def _scrambled(x: Tensor) -> Tensor:
    x = _folded(x & _WORD, 16) * 0x85EBCA6B & _WORD
    return _folded(_folded(x, 13) * 0xC2B2AE35 & _WORD, 16)


def dropout_factors(v: Values, coordinates: Sequence[Tensor]) -> Tensor:
    sequence, head, query, key = coordinates
    salt = v.dropout_seed[0] + (sequence * v.heads + head + 1) * _signed(0x9E3779B97F4A7C15)
    salt = _folded(_folded(salt, 30) * _signed(0xBF58476D1CE4E5B9), 27) * _signed(0x94D049BB133111EB)
    salt = _folded(salt, 31)
    bits = _scrambled(_scrambled(query + salt) + 0x9E3779B9 * _scrambled(key + (salt >> 32)))
    chance = torch.tensor(v.dropout_p, dtype=torch.float32).item()
    return (bits >= int(chance * 2**32)).double() / (1 - chance)

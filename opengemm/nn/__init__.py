"""Modules that stand in for torch's, and a function that swaps them into a model."""

from opengemm.nn.linear import Linear
from opengemm.nn.norm import RMSNorm
from opengemm.nn.swapping import dequantize, swap_modules

__all__ = ["Linear", "RMSNorm", "dequantize", "swap_modules"]

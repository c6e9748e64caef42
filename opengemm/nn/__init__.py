"""Modules that stand in for torch's, and functions that put our kernels under a model."""

from opengemm.nn.acceleration import accelerate
from opengemm.nn.checkpoints.loading import from_pretrained
from opengemm.nn.checkpoints.registration import register_with_transformers
from opengemm.nn.linear import Linear
from opengemm.nn.norm import RMSNorm
from opengemm.nn.swapping import dequantize, swap_modules

__all__ = ["Linear", "RMSNorm", "accelerate", "dequantize", "from_pretrained", "swap_modules"]

register_with_transformers()

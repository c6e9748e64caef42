"""The operators of kernel-craft. They take f32 NumPy arrays and return new ones; tensors give tensors."""

from typing import Any

import numpy as np
import torch

import opengemm as og
from opengemm.compat.errors import as_runtime_errors
from opengemm.runtime.simulation import current_device


@as_runtime_errors
def conv_naive(input: Any, kernel: Any) -> Any:
    """The cross-correlation of an image with a square kernel of odd size. Zeros surround the image."""
    return _like(input, og.conv2d(*_image_and_kernel(input, kernel), tiled=False, precise=True))


@as_runtime_errors
def conv_tiled(input: Any, kernel: Any, tile_w: int = 8, tile_h: int = 8) -> Any:
    """The result of `conv_naive`. The tuner chooses the tile, so `tile_w` and `tile_h` have no effect."""
    return _like(input, og.conv2d(*_image_and_kernel(input, kernel), precise=True))


@as_runtime_errors
def conv_relu(input: Any, kernel: Any, tiled: bool = False) -> Any:
    return _like(input, og.conv2d(*_image_and_kernel(input, kernel), True, tiled=bool(tiled), precise=True))


@as_runtime_errors
def conv_int8_naive(input: Any, kernel: Any, input_scale: float, kernel_scale: float, output_scale: float) -> Any:
    scales = input_scale, kernel_scale, output_scale
    return _like(input, og.conv2d_int8(*_image_and_kernel(input, kernel), *scales))


@as_runtime_errors
def bn_folding(
    conv_weights: Any,
    conv_bias: Any,
    bn_mean: Any,
    bn_variance: Any,
    bn_gamma: Any,
    bn_beta: Any,
    epsilon: float = 1e-5,
) -> tuple[Any, Any]:
    """The folded weights and bias."""
    weights = _tensor("conv_weights", conv_weights, rank=4)
    bias = None if conv_bias is None else _tensor("conv_bias", conv_bias, weights.device)
    named = {"bn_mean": bn_mean, "bn_variance": bn_variance, "bn_gamma": bn_gamma, "bn_beta": bn_beta}
    mean, variance, gamma, beta = (_tensor(name, array, weights.device) for name, array in named.items())
    weights, bias = og.bn_folding(weights, bias, mean, variance, gamma, beta, epsilon)
    return _like(conv_weights, weights), _like(conv_weights, bias)


@as_runtime_errors
def compute_quantization_scale(data: Any) -> float:
    """The largest magnitude, over 127."""
    return float(og.quantization_scale(_tensor("data", data)))


def _image_and_kernel(image: Any, kernel: Any) -> tuple[torch.Tensor, torch.Tensor]:
    x = _tensor("input", image, rank=2)
    return x, _tensor("kernel", kernel, x.device, rank=2)


def _tensor(name: str, array: Any, device: torch.device | None = None, rank: int | None = None) -> torch.Tensor:
    if not isinstance(array, torch.Tensor | np.ndarray) or array.dtype not in (torch.float32, np.float32):
        raise TypeError(
            f"{name} must be a float32 array or tensor, got {getattr(array, 'dtype', type(array).__name__)}"
        )
    if rank is not None and array.ndim != rank:
        raise ValueError(f"{name} must be {rank}-D, got shape {list(array.shape)}")
    if isinstance(array, torch.Tensor):
        return array.contiguous()
    # A copy, since torch takes neither negative strides nor read-only arrays.
    return torch.from_numpy(np.array(array, order="C")).to(device or current_device())


def _like(given: Any, result: torch.Tensor) -> Any:
    return result if isinstance(given, torch.Tensor) else result.cpu().numpy()

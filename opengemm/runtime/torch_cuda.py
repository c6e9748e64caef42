"""Torch's own short cuts for compiled code, and its settings. The public equivalents of the short cuts would together
double a call's time in Python."""

import functools
from collections.abc import Callable

import torch

from opengemm.spec.layout import Layout

# A torch that was built without CUDA has neither.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


def allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """Makes contiguous tensors. Call it while `device` is the current one."""
    if device.type != "cuda":
        return functools.partial(torch.empty, shape, dtype=dtype, device=device)
    strides = Layout.contiguous(shape, dtype).strides
    empty_strided = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return functools.partial(empty_strided, shape, strides, dtype)


def f32_format() -> str:
    """The format in which torch is set to multiply float32 matrices: "tf32" if that was asked for, and else "f32"."""
    matmul = torch.backends.cuda.matmul
    # From torch 2.9 on, the older settings change `fp32_precision` too, and reading them may raise.
    allows_tf32 = matmul.fp32_precision == "tf32" if _HAS_FP32_PRECISION else matmul.allow_tf32
    return "tf32" if allows_tf32 else "f32"


_HAS_FP32_PRECISION = hasattr(torch._C, "_get_fp32_precision_getter")
# What `torch.compiler.assume_constant_result` does, without importing dynamo. Dynamo guards on the setting by itself.
f32_format._dynamo_marked_constant = True  # type: ignore[attr-defined]

"""Pointwise operators, the scan and the small products."""

import torch

import opengemm as og
from opengemm.compat.errors import as_runtime_errors
from opengemm.ops.declared.types import FLOAT_DTYPES, NAMES


@as_runtime_errors
def pto_abs(x: torch.Tensor, /) -> torch.Tensor:
    return og.abs(x)


@as_runtime_errors
def pto_swiglu(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """silu of the first half of each row, times the second half."""
    require_floats(2, x)
    if dim not in (-1, 1):
        raise ValueError(f"dim must be -1 or 1, got {dim!r}")
    return og.swiglu_packed(x)


@as_runtime_errors
def pto_scan_ul1(x: torch.Tensor, /) -> torch.Tensor:
    """The inclusive running sum, in f32."""
    require_floats(1, x)
    return og.prefix_sum(x)


@as_runtime_errors
def pto_csr_gather(values: torch.Tensor, indices: torch.Tensor, x: torch.Tensor, /) -> torch.Tensor:
    """values * x[indices]."""
    return og.csr_gather(values, indices, x)


@as_runtime_errors
def pto_simple_matmul(a: torch.Tensor, b: torch.Tensor, /) -> torch.Tensor:
    """a @ b, in f32."""
    return _product(a, b, rank=2)


@as_runtime_errors
def pto_batch_matrix_square(x: torch.Tensor, /) -> torch.Tensor:
    """x[i] @ x[i] for each matrix of x, in f32."""
    return _product(x, x, rank=3)


def require_floats(rank: int, *tensors: object) -> None:
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"it takes tensors, got {type(tensor).__name__}")
        if tensor.dtype not in FLOAT_DTYPES or tensor.ndim != rank:
            given = f"{tensor.dtype} {list(tensor.shape)}"
            raise TypeError(f"it takes f16, bf16 or f32 tensors with {rank} dimensions, got {given}")


def _product(a: torch.Tensor, b: torch.Tensor, rank: int) -> torch.Tensor:
    require_floats(rank, a, b)
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    return og.gemm(a, b.mT, atype=NAMES[a.dtype])  # naming the type also keeps autocast away

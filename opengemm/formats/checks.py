"""Refusals that depend on a tensor's values, which the host cannot always read."""

import warnings

import torch

from opengemm.messages import OpenGemmWarning


def is_captured(tensor: torch.Tensor) -> bool:
    """Whether work on this tensor goes into a CUDA graph."""
    is_real = tensor.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_initialized()
    return is_real and torch.cuda.is_current_stream_capturing()


def refuse_if(is_wrong: torch.Tensor, complaint: str) -> None:
    """A ValueError; or, in a graph, where the host cannot wait for the answer, an assert on the device."""
    if _is_unreadable(is_wrong):
        torch._assert_async(~is_wrong, complaint)
    elif is_wrong:
        raise ValueError(complaint)


def warn_if(is_wrong: torch.Tensor, complaint: str, stacklevel: int) -> None:
    if not _is_unreadable(is_wrong) and is_wrong:
        warnings.warn(complaint, OpenGemmWarning, stacklevel + 1)


def _is_unreadable(tensor: torch.Tensor) -> bool:
    return torch.compiler.is_compiling() or tensor.is_meta or is_captured(tensor)

"""All that touches CUDA's graphs and events. In the simulator, a graph is the function that it would capture."""

from collections.abc import Callable

import torch
from torch import Tensor

from opengemm.messages import warn_once


def captured(function: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """`function` has run before, so its kernels are loaded. Capturing does not run it."""
    if device.type != "cuda":
        return function
    graph = torch.cuda.CUDAGraph()
    try:
        # torch.cuda.graph would first wait for the GPU and empty the allocator's cache, which is slow.
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")  # other threads may go on using the GPU
            try:
                function()
            finally:
                graph.capture_end()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        warn_once(f"CUDA could not capture the decode step, so its kernels are launched one by one: {error}")
        return function
    return graph.replay


def fetch(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. The result waits for that copy alone, and not for work that is queued after it."""
    copy = tensor.to("cpu", non_blocking=True, copy=True)
    event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def arrived() -> Tensor:
        if event is not None:
            event.synchronize()
        return copy

    return arrived

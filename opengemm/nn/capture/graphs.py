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
        # The outer stream is restored even if the capture fails. Other threads may go on using the GPU.
        with (
            torch.cuda.device(device),
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
        ):
            function()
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

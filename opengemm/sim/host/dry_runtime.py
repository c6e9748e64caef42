"""A stand-in runtime for host code alone, which tells how it would launch its kernels."""

import ctypes
from typing import NamedTuple

from opengemm.build.resources import kernel_name
from opengemm.sim.host.device import Request
from opengemm.sim.host.runtime import Runtime

UNREAD_ADDRESS = 2**44


class Launch(NamedTuple):
    name: str
    grid: list[int]
    block: list[int]
    cluster: list[int]
    dynamic_shared_bytes: int


class DryRuntime(Runtime):
    """Refuses the launches that CUDA would, notes the others, and touches no memory."""

    launches: list[Launch]

    def launch(self, module: int, name: int, arguments: int, *shape: int) -> None:
        shared_bytes, overlaps, cooperative, *sizes = shape
        grid, block, cluster = ((sizes[i], sizes[i + 1], sizes[i + 2]) for i in (0, 3, 6))
        kernel = self._kernel(module, name)
        request = Request(shared_bytes, bool(overlaps), bool(cooperative), grid, block, cluster)
        kernel.accept(request)
        title = kernel_name(ctypes.string_at(name).decode())
        self.launches.append(Launch(title, list(grid), list(block), list(kernel.cluster_shape(request)), shared_bytes))

    def allocate(self, size: int) -> int:
        return UNREAD_ADDRESS

    def free(self, *_: int) -> None:
        """There is nothing to free, fill or copy."""

    fill = copy = free  # type: ignore[assignment]

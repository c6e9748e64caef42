"""The limits of the simulated GPU, and which launches it accepts."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from opengemm.sim.errors import SimulationError
from opengemm.sim.ptx.lowering import RESERVED_SHARED_BYTES, Program, align

Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class Device:
    arch: str
    major: int
    minor: int
    sms: int
    l2_bytes: int
    memory_bytes: int = 80 << 30
    warp_size: int = 32
    threads_per_cta: int = 1024
    threads_per_sm: int = 2048
    ctas_per_sm: int = 32
    registers_per_sm: int = 65536
    shared_without_opt_in: int = 48 << 10
    shared_per_cta: int = 227 << 10
    shared_per_sm: int = 228 << 10
    shared_reserved: int = RESERVED_SHARED_BYTES
    block_z: int = 64
    grid_x: int = 2**31 - 1
    grid_yz: int = 65535
    usable_sms: tuple[int, ...] = ()  # by clusters of 1, 2, ... CTAs, each of which lies within one group of SMs
    present: int = 1  # the answer for every optional feature


_SMALL_SM: dict[str, Any] = {"threads_per_sm": 1536, "shared_per_cta": 99 << 10, "shared_per_sm": 100 << 10}
_A100_SHARED: dict[str, Any] = {"shared_per_cta": 163 << 10, "shared_per_sm": 164 << 10}

DEVICES = {
    "sm_80": Device("sm_80", 8, 0, sms=108, l2_bytes=40 << 20, **_A100_SHARED),
    "sm_86": Device("sm_86", 8, 6, sms=82, l2_bytes=6 << 20, ctas_per_sm=16, **_SMALL_SM),
    "sm_87": Device("sm_87", 8, 7, sms=16, l2_bytes=4 << 20, threads_per_sm=1536, ctas_per_sm=16, **_A100_SHARED),
    "sm_88": Device("sm_88", 8, 8, sms=12, l2_bytes=1 << 20, ctas_per_sm=16, **_SMALL_SM),
    "sm_89": Device("sm_89", 8, 9, sms=128, l2_bytes=72 << 20, ctas_per_sm=24, **_SMALL_SM),
    "sm_90a": Device("sm_90a", 9, 0, sms=132, l2_bytes=50 << 20),
    "sm_100a": Device("sm_100a", 10, 0, sms=148, l2_bytes=126 << 20),
    "sm_103a": Device("sm_103a", 10, 3, sms=148, l2_bytes=126 << 20),
    "sm_110": Device("sm_110", 11, 0, sms=20, l2_bytes=32 << 20, threads_per_sm=1536, ctas_per_sm=24),
    "sm_120": Device("sm_120", 12, 0, sms=170, l2_bytes=96 << 20, ctas_per_sm=24, **_SMALL_SM),
    "sm_121": Device("sm_121", 12, 1, sms=48, l2_bytes=24 << 20, ctas_per_sm=24, **_SMALL_SM),
}


@dataclass(frozen=True)
class Request:
    """A launch as the host asked for it."""

    shared_bytes: int
    overlaps: bool
    cooperative: bool
    grid: Dim3
    block: Dim3
    cluster: Dim3  # zeros if not given


@dataclass(frozen=True)
class Launch:
    """A launch that the device has accepted."""

    grid: Dim3
    block: Dim3
    cluster: Dim3
    has_clusters: bool
    shared_bytes: int
    overlaps: bool  # it may start before the previous kernel has ended
    sites: int  # sets of SMs, each as large as a cluster
    clusters_per_site: int
    registers: int  # per thread at the start; 0 if setmaxnreg has no effect


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise SimulationError("launch", f"CUDA would refuse this: {rule}")


class Kernel:
    """A program on a device, with the attributes that the host has set."""

    def __init__(self, program: Program, device: Device, registers: int | None, resizes_registers: bool) -> None:
        self.program = program
        self.device = device
        self.registers = registers or 32  # unknown for PTX that was loaded as text
        self.static_shared_bytes = program.static_shared_bytes
        self.local_bytes = program.local_bytes
        self.dynamic_shared_limit = device.shared_without_opt_in - program.static_shared_bytes
        self.largest_cluster = 8
        self._resizes_registers = resizes_registers and registers is not None
        self._directives = program.kernel.directives

    @functools.cached_property
    def most_threads(self) -> int:
        bound = math.prod(self._directives.get("maxntid") or self._directives.get("reqntid") or [1024])
        return min(bound, self.device.threads_per_cta, 32 * self._warps_by_registers)

    @property
    def _warps_by_registers(self) -> int:
        return 4 * (self.device.registers_per_sm // 4 // (32 * align(self.registers, 8)))  # an SM has four banks

    def allow_shared(self, size: int) -> None:
        _require(
            0 <= size <= self.device.shared_per_cta - self.static_shared_bytes,
            f"{size} bytes of dynamic shared memory and {self.static_shared_bytes} static exceed the "
            f"{self.device.shared_per_cta} that a CTA can have",
        )
        self.dynamic_shared_limit = size

    def ctas_per_sm(self, request: Request) -> int:
        device, threads = self.device, math.prod(request.block)
        if not 1 <= threads <= self.most_threads or request.shared_bytes > self.dynamic_shared_limit:
            return 0
        shared = align(self.static_shared_bytes + request.shared_bytes + device.shared_reserved, 128)
        warps = min(device.threads_per_sm // 32, self._warps_by_registers)
        return min(device.ctas_per_sm, device.shared_per_sm // shared, warps // -(-threads // 32))

    def cluster_shape(self, request: Request) -> Dim3:
        declared = self._directives.get("reqnctapercluster")
        x, y, z, *_ = (*(declared or (request.cluster if any(request.cluster) else ())), 1, 1, 1)
        if any(request.cluster):
            _require(
                request.cluster == (x, y, z), f"the cluster is {request.cluster}, and the kernel declares {declared}"
            )
        else:
            _require(bool(declared) or "explicitcluster" not in self._directives, "the kernel needs a cluster size")
        largest = min([self.largest_cluster, *self._directives.get("maxclusterrank", ())])
        _require(
            1 <= x * y * z <= largest,
            f"a cluster of {x * y * z} CTAs is not within 1 to {largest} (up to 16 with "
            "cudaFuncAttributeNonPortableClusterSizeAllowed)",
        )
        return x, y, z

    def sites(self, request: Request) -> int:
        """However few SMs the device pretends to have, one cluster fits."""
        size, usable = math.prod(self.cluster_shape(request)), self.device.usable_sms
        return max(1, (usable[size - 1] if size <= len(usable) else self.device.sms) // size)

    def accept(self, request: Request) -> Launch:
        device, grid, block = self.device, request.grid, request.block
        cluster = self.cluster_shape(request)
        _require(device.major >= 9 or cluster == (1, 1, 1), f"{device.arch} has no clusters")
        _require(min(grid) >= 1 and grid[0] <= device.grid_x and max(grid[1:]) <= device.grid_yz, f"the grid is {grid}")
        _require(
            1 <= math.prod(block) <= self.most_threads and block[2] <= device.block_z,
            f"the block is {block}, and this kernel takes 1 to {self.most_threads} threads",
        )
        required = self._directives.get("reqntid")
        _require(not required or (*required, 1, 1)[:3] == block, f"the block is {block}, not the required {required}")
        _require(
            request.shared_bytes <= self.dynamic_shared_limit,
            f"{request.shared_bytes} bytes of dynamic shared memory exceed this kernel's {self.dynamic_shared_limit} "
            "(see cudaFuncAttributeMaxDynamicSharedMemorySize)",
        )
        _require(
            all(ctas % size == 0 for ctas, size in zip(grid, cluster, strict=True)),
            f"the grid {grid} is not a multiple of the cluster {cluster}",
        )
        sites, per_site = self.sites(request), self.ctas_per_sm(request)
        _require(
            not request.cooperative or math.prod(grid) <= sites * per_site * math.prod(cluster),
            f"the cooperative grid {grid} does not fit on {device.sms} SMs at once",
        )
        return Launch(
            grid,
            block,
            cluster,
            any(request.cluster) or "reqnctapercluster" in self._directives,
            request.shared_bytes,
            request.overlaps,
            sites,
            per_site,
            align(self.registers, 8) if self._resizes_registers else 0,
        )

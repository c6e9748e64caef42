"""`ks.runtime`, on torch's devices, streams and allocator. Within `og.simulator` the device is the host."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch

from opengemm.compat.kernel_set.calling import Invocation, address_of, bytes_at, on_stream
from opengemm.compat.kernel_set.enums import KS_TO_TORCH, DType, MemcpyKind, Status
from opengemm.compat.kernel_set.errors import KernelSetError
from opengemm.runtime.simulation import active_simulation, current_device
from opengemm.version import VERSION

_HOST = torch.device("cpu")
_allocations: dict[int, torch.Tensor] = {}
_streams: list[int] = []  # torch hands its streams out in turn, so a handle may be here twice
_simulated_handles = itertools.count(1)


def version() -> str:
    return VERSION


def backend_name() -> str:
    return "cuda"


def dtype_size_bits(dtype: int) -> int:
    return 8 * KS_TO_TORCH[DType(dtype)].itemsize if dtype in KS_TO_TORCH else 4 if dtype == DType.I4 else 0


def dtype_name(dtype: int) -> str:
    return DType(dtype).name.lower() if dtype in list(DType) else "unknown"


def device_count() -> int:
    return 1 if active_simulation() else torch.cuda.device_count()


def get_device() -> int:
    return current_device().index or 0


def set_device(device: int) -> None:
    _require_device("set_device", device)
    if not active_simulation():
        torch.cuda.set_device(device)


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    compute_major: int
    compute_minor: int
    multiprocessor_count: int
    max_threads_per_block: int
    max_shared_memory_per_block: int
    warp_size: int
    total_global_memory: int
    supports_bf16: bool
    supports_fp8: bool
    supports_tf32: bool

    @property
    def compute_capability(self) -> str:
        return f"{self.compute_major}.{self.compute_minor}"


def get_device_properties(device: int) -> DeviceProperties:
    _require_device("get_device_properties", device)
    if simulation := active_simulation():
        from opengemm.sim.host.device import DEVICES

        model = DEVICES[simulation.gpu.arch]
        name, capability, sms, memory = (
            f"simulated {model.arch}",
            (model.major, model.minor),
            model.sms,
            model.memory_bytes,
        )
    else:
        gpu = torch.cuda.get_device_properties(device)
        name, capability, sms, memory = gpu.name, (gpu.major, gpu.minor), gpu.multi_processor_count, gpu.total_memory
    supports = capability >= (8, 0), capability >= (8, 9), capability >= (8, 0)
    # The limits of a block that does not opt in to more, and the warp size, are the same on every NVIDIA GPU.
    return DeviceProperties(name, *capability, sms, 1024, 48 * 1024, 32, memory, *supports)


def stream_create() -> int:
    device = current_device()
    _streams.append(next(_simulated_handles) if device == _HOST else torch.cuda.Stream(device).cuda_stream)
    return _streams[-1]


def stream_destroy(stream: Any) -> None:
    if int(stream) not in (0, *_streams):
        raise KernelSetError(
            Status.ERROR_INVALID_ARGUMENT, "that is no live stream of stream_create", "ks_stream_destroy"
        )
    if int(stream):
        _streams.remove(int(stream))


def stream_synchronize(stream: Any = 0) -> None:
    with on_stream(stream, device := current_device()):
        if device != _HOST:
            torch.cuda.current_stream(device).synchronize()


class Stream:
    """As a context manager, it is destroyed on exit."""

    def __init__(self) -> None:
        self.handle = stream_create()

    def synchronize(self) -> None:
        stream_synchronize(self.handle)

    def destroy(self) -> None:
        stream_destroy(self.handle)
        self.handle = 0

    def __index__(self) -> int:
        return self.handle

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()


def malloc_device(nbytes: int) -> int:
    call = Invocation("malloc_device")
    call.require_sizes(0, nbytes=nbytes)
    with call.running_on("current"):
        memory = torch.empty(nbytes, dtype=torch.uint8, device=current_device())
    _finish_work(memory)
    _allocations[memory.data_ptr()] = memory
    return memory.data_ptr()


def free_device(pointer: int) -> None:
    if pointer:
        if pointer not in _allocations:
            raise KernelSetError(
                Status.ERROR_INVALID_ARGUMENT, "that is no live address of malloc_device", "ks_free_device"
            )
        _finish_work(_allocations[pointer])
        del _allocations[pointer]


def memcpy(dst: Any, src: Any, nbytes: int, kind: int, stream: Any = None) -> None:
    call = Invocation("memcpy")
    if kind not in list(MemcpyKind):
        raise call.error(f"kind must be a MemcpyKind, got {kind!r}")
    target = _bytes_of(call, "dst", dst, nbytes, on_host=kind == MemcpyKind.DEVICE_TO_HOST)
    source = _bytes_of(call, "src", src, nbytes, on_host=kind == MemcpyKind.HOST_TO_DEVICE)
    with call.running_on(stream):
        target.copy_(source, non_blocking=True)


def memset_device(dst: Any, value: int, nbytes: int, stream: Any = None) -> None:
    call = Invocation("memset_device")
    target = _bytes_of(call, "dst", dst, nbytes, on_host=False)
    with call.running_on(stream):
        target.fill_(value & 0xFF)


def _require_device(function: str, device: int) -> None:
    if device not in range(device_count()):
        message = f"there is no device {device!r}; there are {device_count()}"
        raise KernelSetError(Status.ERROR_INVALID_ARGUMENT, message, f"ks_{function}")


def _finish_work(memory: torch.Tensor) -> None:
    """Torch reuses memory in the order of one stream, and the caller may use this on any."""
    if memory.is_cuda:
        torch.cuda.synchronize(memory.device)


def _bytes_of(call: Invocation, name: str, buffer: Any, nbytes: int, on_host: bool) -> torch.Tensor:
    call.require_sizes(0, nbytes=nbytes)
    address, device = address_of(name, buffer), _HOST if on_host else current_device()
    if nbytes == 0:
        return torch.empty(0, dtype=torch.uint8, device=device)
    known = buffer if isinstance(buffer, torch.Tensor) else _allocations.get(address)
    if address == 0 or (known is not None and known.nbytes < nbytes):
        raise call.error(f"{name} is a null pointer" if address == 0 else f"{name} has fewer than {nbytes} bytes")
    return bytes_at(address, nbytes, device)

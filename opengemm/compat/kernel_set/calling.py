"""kernel-set's calling conventions: tensors or raw addresses with explicit sizes, a stream, and its errors."""

import contextlib
import ctypes
import numbers
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from opengemm.compat.kernel_set.enums import KS_TO_TORCH, Status
from opengemm.compat.kernel_set.errors import KernelSetError
from opengemm.dispatch.arguments import require_memory, require_tensors
from opengemm.dispatch.routing import DISPATCHER, way_for
from opengemm.ops.declared.types import FLOAT_DTYPES
from opengemm.runtime.plan import LaunchError
from opengemm.runtime.simulation import current_device, gpu_behind
from opengemm.spec.layout import Layout

Size = int | None  # None: it is read from a tensor

HALVES = (torch.float16, torch.bfloat16)
_MOST_BYTES = 2**39
_STATUS_OF = {
    NotImplementedError: Status.ERROR_ARCH_UNSUPPORTED,
    torch.OutOfMemoryError: Status.ERROR_OUT_OF_MEMORY,
    LaunchError: Status.ERROR_CUDA,
    TypeError: Status.ERROR_UNSUPPORTED_DTYPE,
    ValueError: Status.ERROR_INVALID_ARGUMENT,
}


class Invocation:
    """One call. `buffers` are its tensor arguments by name, of which `optional` may be None."""

    def __init__(self, function: str, optional: Sequence[str] = (), **buffers: Any) -> None:
        self._function, self._buffers = f"ks_{function}", buffers
        for name, buffer in buffers.items():
            if isinstance(buffer, torch.Tensor):
                if gpu_behind(buffer.device) is None:
                    raise ValueError(f"{name} is on {buffer.device}; use {name}.cuda()")
                if not require_tensors(**{name: buffer})[name].is_contiguous():
                    raise ValueError(
                        f"{name} is not contiguous. Pass a contiguous copy and, if the call writes it, "
                        f"store the result with {name}.copy_(the copy)"
                    )
                if way_for([buffer]) != DISPATCHER:
                    require_memory(**{name: buffer})
            elif (
                (buffer is not None or name not in optional) and address_of(name, buffer) == 0 and name not in optional
            ):
                raise self.error(f"{name} is a null pointer")
        self._tensors = [buffer for buffer in buffers.values() if isinstance(buffer, torch.Tensor)]

    def error(self, message: str, status: Status = Status.ERROR_INVALID_ARGUMENT) -> KernelSetError:
        return KernelSetError(status, message, self._function)

    def require_sizes(self, least: int, **sizes: Any) -> None:
        for name, size in sizes.items():
            if not isinstance(size, numbers.Integral) or size < least:
                raise self.error(f"{name} must be an integer of at least {least}, got {size!r}")

    def count(self, given: Any) -> int:
        """`given`, or else the elements of the first buffer that is a tensor."""
        count = self._shape_for("n").numel() if given is None else given
        self.require_sizes(0, n=count)
        return count

    def matrix(self, rows: Any, cols: Any, like: str, halved: bool = False) -> tuple[int, int]:
        """What is not given is read from the buffer `like`, or else from the first that is a tensor."""
        if rows is None or cols is None:
            shape = self._shape_for("rows and the width", like)
            if len(shape) < 2 and rows is None:
                raise ValueError(f"rows must be given, since {like} has fewer than 2 dimensions")
            is_doubled = halved and isinstance(self._buffers[like], torch.Tensor)
            if cols is None and is_doubled and shape[-1] % 2:
                raise self.error(f"{like} has {shape[-1]} columns, which is not two halves")
            rows = shape[:-1].numel() if rows is None else rows
            cols = shape[-1] // (1 + is_doubled) if cols is None else cols
        self.require_sizes(1, rows=rows, cols=cols)
        return rows, cols

    def has(self, name: str) -> bool:
        buffer = self._buffers[name]
        return isinstance(buffer, torch.Tensor) or (buffer is not None and address_of(name, buffer) != 0)

    def rows_in(self, names: Sequence[str], row_size: int, dtype: torch.dtype) -> int:
        """How many rows all these tables hold. Of a raw one, all we know is that it ends before the next buffer."""

        def room(name: str) -> int:
            if isinstance(self._buffers[name], torch.Tensor):
                return self._buffers[name].nbytes
            starts = {each: address_of(each, buffer) for each, buffer in self._buffers.items() if self.has(each)}
            return min([_MOST_BYTES, *(start - starts[name] for start in starts.values() if start > starts[name])])

        return min(map(room, names)) // (row_size * dtype.itemsize)

    def index_type(self, name: str, is_64: bool | None) -> torch.dtype:
        is_64 = getattr(self._buffers[name], "dtype", None) == torch.int64 if is_64 is None else is_64
        return torch.int64 if is_64 else torch.int32

    def float_type(self, given: Any, like: Sequence[str], allowed: Sequence[torch.dtype] = FLOAT_DTYPES) -> torch.dtype:
        """`given`, as a DType or a torch dtype, or else the type of the first of `like` that is a tensor."""
        if given is None:
            tensors = [self._buffers[name] for name in like if isinstance(self._buffers[name], torch.Tensor)]
            if not tensors:
                raise ValueError(f"{like[0]} is a raw address, so its dtype must be given")
            given = tensors[0].dtype
        dtype = KS_TO_TORCH.get(given, given)
        if dtype not in allowed:
            raise self.error(f"it takes {', '.join(map(str, allowed))}, not {given!r}", Status.ERROR_UNSUPPORTED_DTYPE)
        return dtype

    def view(self, name: str, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] | None = None) -> Any:
        """The buffer as a tensor, whatever shape it has itself. None if it was not given."""
        buffer = self._buffers[name]
        layout = (
            Layout.contiguous(tuple(shape), dtype) if strides is None else Layout(tuple(shape), tuple(strides), dtype)
        )
        if not isinstance(buffer, torch.Tensor):
            if buffer is None or (address := address_of(name, buffer)) == 0:
                return None
            buffer = bytes_at(address, max(layout.span, dtype.itemsize), self._device()).view(dtype)
        holds_bytes = dtype.itemsize == 1 and dtype != torch.int8 and buffer.dtype in (torch.uint8, torch.int8)
        if buffer.dtype != dtype and not holds_bytes:
            raise self.error(f"{name} is {buffer.dtype}, and must be {dtype}", Status.ERROR_UNSUPPORTED_DTYPE)
        if layout.span > buffer.nbytes:
            raise self.error(
                f"{name} has {buffer.numel()} elements, and the sizes need {layout.span // dtype.itemsize}"
            )
        typed = buffer if buffer.dtype == dtype else buffer.view(dtype)  # autograd follows no view with a dtype
        return typed.as_strided(layout.shape, layout.strides)

    def views(self, names: str, dtype: torch.dtype, *shape: int) -> list[Any]:
        return [self.view(name, dtype, shape) for name in names.split()]

    @contextlib.contextmanager
    def running_on(self, stream: Any) -> Iterator[None]:
        """Makes `stream` current, and turns our errors into kernel-set's."""
        with on_stream("current" if stream is None and self._tensors else stream, self._device()):
            try:
                yield
            except tuple(_STATUS_OF) as error:
                status = next(status for kind, status in _STATUS_OF.items() if isinstance(error, kind))
                raise self.error(str(error), status) from error

    def _shape_for(self, sizes: str, like: str = "") -> torch.Size:
        if not self._tensors:
            raise ValueError(f"with raw addresses, {sizes} must be given")
        return (
            self._buffers[like].shape if isinstance(self._buffers.get(like), torch.Tensor) else self._tensors[0].shape
        )

    def _device(self) -> torch.device:
        return self._tensors[0].device if self._tensors else current_device()


def apply(function: str, operator: Callable[..., object], n: Any, dtype: Any, stream: Any, **buffers: Any) -> Any:
    """The first of `buffers` is the output, and the operator takes the others in their order."""
    call = Invocation(function, list(buffers) if n == 0 else [], **buffers)
    if count := call.count(n):
        out, *inputs = call.views(" ".join(buffers), call.float_type(dtype, list(buffers)), count)
        with call.running_on(stream):
            operator(*inputs, out=out)
    return next(iter(buffers.values()))


def exact_format(dtype: torch.dtype) -> str | None:
    """kernel-set multiplies f32 as it is, never as tf32."""
    return "f32" if dtype == torch.float32 else None


def bytes_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
    interface = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False), "stream": None}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))


def on_stream(stream: Any, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """None is stream 0."""
    is_stream = isinstance(stream, torch.cuda.Stream)
    if not (stream == "current" or stream is None or is_stream or hasattr(stream, "__index__")):
        raise TypeError(f'stream must be None, "current", a torch.cuda.Stream or a handle, got {stream!r}')
    if stream == "current" or device.type == "cpu":
        return contextlib.nullcontext()
    if not is_stream:
        handle = int(stream or 0)
        stream = torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    return torch.cuda.stream(stream)


def address_of(name: str, buffer: Any) -> int:
    address = buffer.data_ptr() if hasattr(buffer, "data_ptr") else buffer
    if isinstance(address, bool) or not isinstance(address, numbers.Integral):
        raise TypeError(
            f"{name} must be a tensor, an address or an object with data_ptr(), got {type(buffer).__name__}"
        )
    return int(address)

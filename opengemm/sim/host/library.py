"""A loaded file: like a ctypes library, but its launches are interpreted and its faults are exceptions."""

import _ctypes
import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opengemm.build.scratch import scratch_folder
from opengemm.codegen.source import Source
from opengemm.sim.host.build import Build, build
from opengemm.sim.host.interpreter import interpreter
from opengemm.sim.host.memory import Memory
from opengemm.sim.host.runtime import Runtime
from opengemm.sim.settings import ARCHITECTURES, Settings

_Callback = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int)


def load(
    path: str | os.PathLike[str],
    arch: str,
    *,
    flags: Sequence[str] = (),
    include: Sequence[str | os.PathLike[str]] = (),
    **settings: Any,
) -> "Library":
    """Builds anyone's .cu file, with further nvcc `flags` and `include` folders. `settings` are those of Settings."""
    if isinstance(flags, str) or isinstance(include, str | os.PathLike):
        raise TypeError("flags and include must each be a list, even of one")
    chosen = Settings(**settings)
    folders = [Path(folder).resolve() for folder in include]
    for folder in folders:
        if not folder.is_dir():
            raise ValueError(f"the include folder {folder} does not exist")
    _check_arch(arch)
    return _ready(build(Source.from_file(Path(path), arch), flags, folders), arch, chosen)


def load_source(source: Source, settings: Settings | None = None) -> "Library":
    _check_arch(source.arch)
    return _ready(build(source), source.arch, settings or Settings())


def _ready(built: Build, arch: str, settings: Settings) -> "Library":
    interpreter()  # now, so that no launch waits for a compiler
    return Library(built, Runtime(built, arch, settings))


def _check_arch(arch: str) -> None:
    if arch not in ARCHITECTURES:
        raise ValueError(f"the simulator runs {', '.join(ARCHITECTURES)}, not {arch!r}")


class Library:
    """What `load` returns. `library.name` and `library["name"]` give a function that the file exports."""

    def __init__(self, built: Build, runtime: Runtime) -> None:
        self._functions: dict[str, Function] = {}
        self._named = threading.local()
        self._runtime = runtime
        # A private copy: launchers keep the SM count and the like in statics, and those depend on the settings.
        with scratch_folder() as folder:
            (folder / "library.so").write_bytes(built.library)
            self._native = ctypes.CDLL(str(folder / "library.so"), mode=os.RTLD_LOCAL)
        self._callback = _Callback(self._runtime.answer)
        self._native.opengemm_sim_connect(self._callback)
        weakref.finalize(self, _unload, self._native, self._callback)

    def __getitem__(self, name: str) -> "Function":
        try:
            return Function(self, self._native[name])
        except AttributeError:
            raise AttributeError(f'the file exports no function {name}; is it extern "C"?') from None

    def __getattr__(self, name: str) -> "Function":
        if name.startswith("__") or name in ("_functions", "_native"):
            raise AttributeError(name)
        if name not in self._functions:
            self._functions[name] = self[name]
        return self._functions[name]

    @contextlib.contextmanager
    def buffers(self, buffers: Mapping[str, tuple[int, int]], poison: Collection[str] = ()) -> Iterator[None]:
        """Lets this thread's calls use each named `(address, bytes)` as global memory.

        Those named in `poison` are workspaces: they are filled with garbage, and may hold undefined values.
        """
        if unknown := set(poison) - set(buffers):
            raise ValueError(f"poison names {sorted(unknown)}, and the buffers are {sorted(buffers)}")
        for name, (address, size) in buffers.items():
            if size < 0 or (size and address <= 0):
                raise ValueError(f"the buffer {name} cannot have {size} bytes at address {address:#x}")
        outer = getattr(self._named, "buffers", [])
        named = [Memory.at(name, *span, poisoned=name in poison) for name, span in buffers.items() if span[1]]
        self._named.buffers = outer + named
        try:
            yield
        finally:
            self._named.buffers = outer

    def _call(self, function: Any, arguments: Sequence[Any]) -> Any:
        buffers = list(getattr(self._named, "buffers", []))
        passed = list(arguments)
        for index, argument in enumerate(arguments):
            if isinstance(argument, torch.Tensor | np.ndarray):
                buffer, address = _buffer_of(argument, f"argument {index + 1} of {function.__name__}")
                buffers += [buffer] if buffer else []
                declared = function.argtypes[index] if index < len(function.argtypes or ()) else ctypes.c_void_p
                is_typed_pointer = issubclass(declared, ctypes._Pointer)
                passed[index] = ctypes.cast(address, declared if is_typed_pointer else ctypes.c_void_p)
        with self._runtime.calling(buffers):
            return function(*passed)


class Function:
    """Takes what a ctypes function takes, and CPU tensors and NumPy arrays for pointers."""

    def __init__(self, library: Library, native: Any) -> None:
        self._library = library
        self._native = native
        self.argtypes: Sequence[Any] | None = None
        self.restype: Any = ctypes.c_int

    def __call__(self, *arguments: Any) -> Any:
        if self.argtypes is not None:
            self._native.argtypes = self.argtypes
        self._native.restype = self.restype
        return self._library._call(self._native, arguments)


def _unload(native: ctypes.CDLL, callback: Any) -> None:
    """`callback` has to outlive the library's destructors, which may still call CUDA."""
    _ctypes.dlclose(native._handle)


def _buffer_of(array: Any, name: str) -> tuple[Memory | None, int]:
    """The bytes from an array's first element to its last, and the address that C gets."""
    if isinstance(array, torch.Tensor):
        if array.device.type != "cpu":
            raise ValueError(f"{name} is on {array.device}, and the simulator takes CPU tensors")
        address, item, writable = array.data_ptr(), array.element_size(), True
        strides = [stride * item for stride in array.stride()]
    else:
        address, item, writable, strides = array.ctypes.data, array.itemsize, array.flags.writeable, array.strides
    if 0 in array.shape:
        return None, address
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
    before = sum(reach for reach in reaches if reach < 0)
    buffer = Memory.at(name, address + before, sum(map(abs, reaches)) + item, poisoned=False)
    buffer.read_only = not writable
    return buffer, address

"""What the stand-in CUDA runtime does. runtime.cpp calls the public methods of Runtime by name, with integers."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opengemm import processes
from opengemm.sim import tensor_map
from opengemm.sim.errors import SimulationError, UnsupportedError
from opengemm.sim.host.build import Build
from opengemm.sim.host.device import DEVICES, Kernel, Launch, Request
from opengemm.sim.host.grid import Grid
from opengemm.sim.host.memory import GlobalMemory, Memory, Origins
from opengemm.sim.ptx.lowering import Program, lower
from opengemm.sim.ptx.parser import Module, Variable, parse
from opengemm.sim.settings import Settings

_OUT_OF_MEMORY, _NOT_SUPPORTED, _INVALID_CLUSTER_SIZE = -2, -801, -912
# After a fault these still report success, so that a launcher which exits on errors lets the exception through.
_FAIL_SILENTLY = ("launch", "allow_shared", "encode_tensor_map", "free", "fill", "copy")

_parse = functools.lru_cache(maxsize=16)(parse)


@functools.lru_cache(maxsize=16)
def _lower(module: Module, name: str) -> Program:
    return lower(module, module.functions[name])


def _text(address: int) -> str:
    return ctypes.string_at(address).decode()


def _array(address: int, element: Any, count: int) -> list[int]:
    if count and not address:
        raise SimulationError("descriptor", "cuTensorMapEncodeTiled would fail: one of its arrays is null")
    return list((element * count).from_address(address))


def _demangle(name: str) -> str:
    with contextlib.suppress(OSError):
        name = processes.run(["c++filt", "-p", "-r", name]).stdout.strip() or name
    return name.replace("(anonymous namespace)::", "").partition("<")[0]


def _request(shared_bytes: int, overlaps: int, cooperative: int, *sizes: int) -> Request:
    grid, block, cluster = ((sizes[i], sizes[i + 1], sizes[i + 2]) for i in (0, 3, 6))
    return Request(shared_bytes, bool(overlaps), bool(cooperative), grid, block, cluster)


class Runtime:
    def __init__(self, build: Build, arch: str, settings: Settings) -> None:
        self._build = build
        self._settings = settings
        self._device = dataclasses.replace(DEVICES[arch], sms=settings.sms or DEVICES[arch].sms)
        self._modules = [_parse(build.ptx)]
        self._kernels: dict[tuple[int, str], Kernel] = {}
        self._allocations: dict[int, Memory] = {}
        self._variables: dict[Variable, Memory] = {}
        self._origins = Origins()
        self._forget_call()
        _runtimes.add(self)

    def _forget_call(self) -> None:
        self._lock = threading.Lock()
        self._memory = GlobalMemory([])
        self._fault: BaseException | None = None

    @contextlib.contextmanager
    def calling(self, buffers: list[Memory]) -> Iterator[None]:
        """Surrounds one call into the library, and raises the first fault in it."""
        with self._lock:
            self._began = time.monotonic()
            self._memory = GlobalMemory([*self._allocations.values(), *self._variables.values(), *buffers])
            try:
                yield
            finally:
                fault, self._fault, self._memory = self._fault, None, GlobalMemory([])
        if fault:
            raise fault

    def answer(self, method: bytes, arguments: Any, count: int) -> int:
        """No exception can cross the C code, so it is kept for `calling`."""
        name = method.decode()
        if self._fault and name in _FAIL_SILENTLY:
            return 0
        try:
            return getattr(self, name)(*arguments[:count]) or 0
        except BaseException as error:
            self._fault = self._fault or error
            return 0 if name in _FAIL_SILENTLY else _NOT_SUPPORTED

    def refuse(self, call: int) -> None:
        raise UnsupportedError(f"the CUDA call {_text(call)}")

    def refuse_attribute(self, call: int, attribute: int) -> None:
        raise UnsupportedError(f"attribute {attribute} of {_text(call)}")

    def device_fact(self, fact: int) -> int:
        return getattr(self._device, _text(fact))

    # Kernels.

    def load_module(self, ptx: int) -> int:
        text = ctypes.string_at(ptx).decode(errors="replace")
        if ".version" not in text:
            raise UnsupportedError("how to load a module that is not PTX text")
        self._modules.append(_parse(text))
        return len(self._modules) - 1

    def kernel_fact(self, module: int, name: int, fact: int) -> int:
        return getattr(self._kernel(module, name), _text(fact))

    def allow_shared(self, module: int, name: int, size: int) -> None:
        self._kernel(module, name).allow_shared(size)

    def allow_large_clusters(self, module: int, name: int, allowed: int) -> None:
        self._kernel(module, name).largest_cluster = 16 if allowed else 8

    def ctas_per_sm(self, module: int, name: int, _: int, *shape: int) -> int:
        return self._kernel(module, name).ctas_per_sm(_request(*shape))

    def active_clusters(self, module: int, name: int, _: int, *shape: int) -> int:
        kernel, request = self._kernel(module, name), _request(*shape)
        try:
            return kernel.sites(request) * kernel.ctas_per_sm(request)
        except SimulationError:  # a launcher may well ask about a size in order to find out
            return _INVALID_CLUSTER_SIZE

    def launch(self, module: int, name: int, arguments: int, *shape: int) -> None:
        kernel = self._kernel(module, name)
        program = kernel.program
        parameters = Memory.allocate("the kernel's parameters", program.parameter_bytes + 1, poisoned=False)
        parameters.read_only = True
        pointers = (ctypes.c_void_p * len(program.kernel.parameters)).from_address(arguments)
        for parameter, pointer in zip(program.kernel.parameters, pointers, strict=True):
            ctypes.memmove(parameters.address + program.offsets[parameter], pointer, parameter.size)
        self._memory.add(parameters)
        try:
            launch = kernel.accept(_request(*shape))
            variables = [self._address_of(variable) for variable in program.variables]
            self._run(program, launch, parameters, variables)
        except SimulationError as error:
            error.kernel = _demangle(program.kernel.name)
            raise
        finally:
            self._memory.remove(parameters)

    def encode_tensor_map(self, out: int, data_type: int, rank: int, address: int, *rest: int) -> None:
        tensor_map.check_rank(out, rank)
        sizes, strides = _array(rest[0], ctypes.c_uint64, rank), _array(rest[1], ctypes.c_uint64, rank - 1)
        box, steps = _array(rest[2], ctypes.c_uint32, rank), _array(rest[3], ctypes.c_uint32, rank)
        raw = tensor_map.encode(self._device.arch, data_type, address % 2**64, sizes, strides, box, steps, *rest[4:])
        ctypes.memmove(out, raw, len(raw))

    # Memory.

    def allocate(self, size: int) -> int:
        if not 0 <= size <= self._device.memory_bytes:
            return _OUT_OF_MEMORY
        if size == 0:
            return 0
        buffer = Memory.allocate("a cudaMalloc buffer", size)
        self._allocations[buffer.address] = buffer
        self._memory.add(buffer)
        return buffer.address

    def free(self, address: int) -> None:
        if address and address not in self._allocations:
            raise SimulationError("out-of-bounds", f"cudaFree of {address:#x}, which is not a live allocation")
        if address:
            self._memory.remove(self._allocations.pop(address))

    def fill(self, address: int, byte: int, size: int) -> None:
        if size:
            buffer = self._memory.find(address, size, "cudaMemset")
            buffer.write(address, np.full(size, byte & 0xFF, np.uint8), None, self._origins)

    def copy(self, target: int, source: int, size: int, to_device: int, from_device: int) -> None:
        def side(address: int, on_device: int) -> Memory:
            if on_device or self._memory.holding(address) or address < 4096:
                return self._memory.find(address, size, "cudaMemcpy")
            return Memory.at("host memory", address, size, poisoned=False)

        if size:
            origin = side(source, from_device)
            span = slice(source - origin.address, source - origin.address + size)
            tags = None if origin.poison is None else origin.poison[span]
            side(target, to_device).write(target, origin.data[span], tags, self._origins)

    def is_device_memory(self, address: int) -> int:
        return self._memory.holding(address) is not None

    def variable(self, name: int) -> int:
        variable = self._modules[0].scope.variables.get(_text(name))
        if variable is None:
            raise SimulationError("out-of-bounds", "a symbol is not one of the file's device variables")
        return self._address_of(variable)

    def _run(self, program: Program, launch: Launch, parameters: Memory, variables: Sequence[int]) -> None:
        Grid(program, launch, self._settings, self._origins).run(self._memory, parameters, variables, self._began)

    def _kernel(self, module: int, name_address: int) -> Kernel:
        name = _text(name_address)
        if name not in self._modules[module].functions:
            raise SimulationError("launch", f"CUDA would refuse this: {name or 'the pointer'} is not a kernel")
        if (module, name) not in self._kernels:
            registers = None if module else self._build.registers.get(name)
            program = _lower(self._modules[module], name)
            self._kernels[module, name] = Kernel(program, self._device, registers, self._build.resizes_registers)
        return self._kernels[module, name]

    def _address_of(self, variable: Variable) -> int:
        if variable not in self._variables:
            buffer = Memory.allocate(f"the variable {variable.name}", variable.size, poisoned=False)
            raw = variable.initial_bytes
            buffer.data[: len(raw)] = np.frombuffer(raw, np.uint8)
            self._variables[variable] = buffer
            self._memory.add(buffer)
        return self._variables[variable].address


_runtimes: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


def _after_fork() -> None:
    """The threads that were within a call do not exist in the child."""
    for runtime in _runtimes:
        runtime._forget_call()


os.register_at_fork(after_in_child=_after_fork)

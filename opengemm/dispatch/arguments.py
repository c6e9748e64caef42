"""The checks on a call's tensors that are the same for every operator."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from opengemm.runtime.simulation import gpu_behind
from opengemm.spec.gpu import Gpu
from opengemm.spec.layout import Layout, share_memory
from opengemm.spec.op import Op, Tensors


class NoMemoryError(ValueError):
    """A tensor's elements are not where its address says."""


def named_tensors(op: Op[Any], tensors: Sequence[object]) -> dict[str, torch.Tensor]:
    """Those that were given, by name."""
    given = zip(op.tensor_names, tensors, strict=False)
    return require_tensors(op.outputs, **{name: tensor for name, tensor in given if tensor is not None})


def require_tensors(written: Collection[str] = (), /, **arguments: object) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, tensor in arguments.items():
        if not isinstance(tensor, torch.Tensor):
            converts = isinstance(tensor, list | int | float) or hasattr(tensor, "__array__")
            cure = f"; use torch.as_tensor({name})" * (converts and name not in written)
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}{cure}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor; {advise_copy(name, 'to_dense()', name in written)}")
        if tensor.is_neg():
            raise ValueError(f"{name} is a lazily negated view; {advise_copy(name, 'resolve_neg()', name in written)}")
        tensors[name] = tensor
    return tensors


def advise_copy(name: str, method: str, is_written: bool) -> str:
    """For a tensor that a kernel cannot take where it lies. `method` makes a copy that it can take."""
    if is_written:  # passing a copy would silence the error, and leave the tensor as it was
        return f"it is written, so pass a copy that meets this, and then store the result with {name}.copy_(the copy)"
    return f"use {name}.{method}"


def room_after(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its storage. A null storage has none."""
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    return start and start + storage.nbytes() - tensor.data_ptr()


def require_memory(**tensors: torch.Tensor) -> None:
    """Of tensors that may be launched on directly. A kernel would take the address on trust."""
    for name, tensor in tensors.items():
        if tensor.is_meta or tensor._is_zerotensor() or not tensor.numel():
            continue
        try:
            room, span = room_after(tensor), Layout.of(tensor).span
        except RuntimeError:
            raise NoMemoryError(f"{name} is a wrapper with no memory of its own; pass a plain tensor") from None
        if room < span:
            raise NoMemoryError(
                f"{name} is {list(tensor.shape)} and needs {span} bytes, but its storage has {max(room, 0)} for it. "
                "The storage was resized or freed, as FSDP does to a parameter outside its module's forward pass"
            )


def in_memory(op: Op[Any], tensors: Tensors) -> dict[str, torch.Tensor]:
    """With real zeros for each of autograd's ZeroTensors, whose address is null."""
    require_memory(**tensors)
    zeros = {name: tensor for name, tensor in tensors.items() if tensor._is_zerotensor()}
    for name in zeros.keys() & op.outputs:
        raise NoMemoryError(f"{name} is a ZeroTensor, which has no memory to write; pass torch.zeros(...)")
    return {**tensors, **{name: torch.zeros(x.shape, dtype=x.dtype, device=x.device) for name, x in zeros.items()}}


def layouts_of(op: Op[Any], tensors: Tensors) -> dict[str, Layout]:
    layouts = {name: Layout.of(tensor) for name, tensor in tensors.items()}
    for name in op.outputs:
        if name in layouts and layouts[name].overlaps_itself():
            raise ValueError(
                f"{name} has strides {list(layouts[name].strides)}, so its elements may share memory; "
                "pass a tensor that is not expanded"
            )
    return layouts


def common_device(tensors: Tensors) -> torch.device:
    if not tensors:
        raise TypeError("expected tensors, got None")
    (first, first_tensor), *others = tensors.items()
    for name, tensor in others:
        if tensor.device != first_tensor.device:
            raise ValueError(
                f"{first} is on {first_tensor.device} and {name} is on {tensor.device}; "
                f"keep them on one GPU, e.g. {name} = {name}.to({first}.device)"
            )
    return first_tensor.device


def require_gpu(tensors: Tensors) -> Gpu:
    name, tensor = next(iter(tensors.items()))
    gpu = gpu_behind(tensor.device)
    if gpu is None:
        raise ValueError(
            f"{name} is on {tensor.device}, and kernels run on a GPU: use {name}.cuda(), "
            "or call on CPU tensors within `with og.simulator(arch):`"
        )
    return gpu


class OverlapCheck:
    """Refuses outputs that share memory with other arguments. Addresses change, so it runs on every call."""

    def __init__(
        self, layouts: Mapping[str, Layout], outputs: Collection[str], in_place: Collection[tuple[str, str]] = ()
    ) -> None:
        self._names, self._layouts = list(layouts), list(layouts.values())
        self._outputs, self._in_place = outputs, in_place
        self._pairs = [
            (output, other, self._layouts[output].span, self._layouts[other].span)
            for output, name in enumerate(self._names)
            if name in outputs
            for other, other_name in enumerate(self._names)
            if other < output or other_name not in outputs
        ]

    def __call__(self, addresses: Sequence[int]) -> None:
        for output, other, output_span, other_span in self._pairs:
            if -other_span < addresses[other] - addresses[output] < output_span:
                self._look_closely(output, other, addresses)

    def _look_closely(self, output: int, other: int, addresses: Sequence[int]) -> None:
        name, other_name = self._names[output], self._names[other]
        views = [(self._layouts[index], addresses[index]) for index in (output, other)]
        if (name, other_name) in self._in_place and _same_elements(*views[0], *views[1]):
            return
        if share_memory(*views[0], *views[1]):
            cure = "give each its own memory" if other_name in self._outputs else f"pass {other_name}.clone()"
            raise ValueError(f"{name} overlaps {other_name} in memory, and would change it while it is read; {cure}")


def _same_elements(first: Layout, first_address: int, second: Layout, second_address: int) -> bool:
    if (first_address, first.shape, first.dtype) != (second_address, second.shape, second.dtype):
        return False
    return all(size == 1 or a == b for size, a, b in zip(first.shape, first.strides, second.strides, strict=True))


def refuse_overlap(inputs: Tensors, outputs: Tensors) -> None:
    """For a function that runs several operators."""
    tensors = {**inputs, **outputs}
    common_device(tensors)
    check = OverlapCheck({name: Layout.of(tensor) for name, tensor in tensors.items()}, outputs)
    check([tensor.data_ptr() for tensor in tensors.values()])

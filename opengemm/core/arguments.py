"""The checks on a call's tensors that are the same for every operator."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from opengemm.core.gpu import Gpu
from opengemm.core.layout import Layout, share_memory
from opengemm.core.op import Op, Tensors
from opengemm.core.simulation import gpu_behind


def named_tensors(op: Op[Any], tensors: Sequence[object]) -> dict[str, torch.Tensor]:
    """Those that were given, by name."""
    given = zip(op.tensor_names, tensors, strict=False)
    return require_tensors(**{name: tensor for name, tensor in given if tensor is not None})


def require_tensors(**arguments: object) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, tensor in arguments.items():
        if not isinstance(tensor, torch.Tensor):
            converts = isinstance(tensor, list | int | float) or hasattr(tensor, "__array__")
            cure = f"; use torch.as_tensor({name})" * converts
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}{cure}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor; use {name}.to_dense()")
        if tensor.is_neg():
            raise ValueError(f"{name} is a lazily negated view; use {name}.resolve_neg()")
        tensors[name] = tensor
    return tensors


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
                f"move them to one GPU, e.g. {name}.to({first}.device)"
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
        self._in_place = in_place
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
        if (name, other_name) in self._in_place and views[0] == views[1]:
            return
        if share_memory(*views[0], *views[1]):
            raise ValueError(
                f"{name} overlaps {other_name} in memory, and would change it while it is read; "
                f"pass another {name}, or {other_name}.clone()"
            )


def refuse_overlap(inputs: Tensors, outputs: Tensors) -> None:
    """For a function that runs several operators."""
    tensors = {**inputs, **outputs}
    common_device(tensors)
    check = OverlapCheck({name: Layout.of(tensor) for name, tensor in tensors.items()}, outputs)
    check([tensor.data_ptr() for tensor in tensors.values()])

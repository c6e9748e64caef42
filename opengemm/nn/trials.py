"""Runs a user's model on made-up inputs, and then takes back what it did to itself.

A forward may change its modules: some choose their attention by the first length they see, or rescale their weights.
"""

import collections
import contextlib
import contextvars
import copy
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils._python_dispatch import TorchDispatchMode

from opengemm.nn.tensor import written_by

_LARGEST_SAVED_BUFFER = 2**20
_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, set)

_active: contextvars.ContextVar["Tensors | None"] = contextvars.ContextVar("trial", default=None)


class Tensors(TorchDispatchMode):
    """A model's tensors. While they are `watched`, each is copied before the first write to it."""

    supports_higher_order_operators = True
    ignores_opengemm = True  # so calls take their usual way, and need their usual kernels

    def __init__(self, model: Module) -> None:
        super().__init__()
        attributes = (value for module in model.modules() for value in vars(module).values())
        own = dict.fromkeys(filter(_is_writable, (*model.parameters(), *model.buffers(), *attributes)))
        self.places = {tensor: tensor.data for tensor in own}
        self.written: dict[Tensor, Tensor] = {}
        # Batch norm's operators do not declare that they write their statistics.
        self._buffers = {x: x.clone() for x in model.buffers() if x in own and x.nbytes <= _LARGEST_SAVED_BUFFER}
        self._unwritten = weakref.WeakKeyDictionary[torch.UntypedStorage, list[Tensor]]()
        for tensor in own:
            self._unwritten.setdefault(tensor.untyped_storage(), []).append(tensor)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        # The compiler would give up, for good, on a function that it met under this mode.
        with torch.compiler.set_stance("force_eager"), self:
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if hasattr(operator, "_schema") and operator._schema.is_mutable:
            for target in filter(_is_writable, written_by(operator, args, kwargs or {})):
                for tensor in self._unwritten.pop(target.untyped_storage(), ()):
                    self.written[tensor] = self.places[tensor].to("cpu", copy=True)
        return operator(*args, **kwargs or {})

    def move(self, tensor: Tensor) -> None:
        """It has a new place for good."""
        if tensor in self.places:
            self.places[tensor] = tensor.data
            if tensor not in self.written:
                self._unwritten[tensor.untyped_storage()] = [tensor]

    def restore(self) -> None:
        for tensor, place in self.places.items():
            if not tensor.is_set_to(place):
                tensor.data = place
        with torch.inference_mode():  # in which any tensor can be written
            for tensor, values in (self.written | self._buffers).items():
                tensor.data.copy_(values)


@contextlib.contextmanager
def trial(model: Module, device: torch.device) -> Iterator[Tensors]:
    """The model and the random generators end as they were, if it runs only while these tensors are watched."""
    modules = list(model.modules())
    holders = [*modules, *(vars(each).get("config") for each in modules)]
    spaces = list({id(each): vars(each) for each in holders if hasattr(each, "__dict__")}.values())
    containers = [*spaces, *(x for space in spaces for x in space.values() if type(x) in _CONTAINERS)]
    saved, tensors = list(map(copy.copy, containers)), Tensors(model)
    token = _active.set(tensors)
    try:
        for lazy in (each for each in modules if isinstance(each, LazyModuleMixin)):
            lazy._forward_pre_hooks.clear()  # it fails, rather than take its sizes from made-up inputs
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield tensors
    finally:
        _active.reset(token)
        for container, contents in zip(containers, saved, strict=True):
            _refill(container, contents)
        tensors.restore()


def move_for_good(tensor: Tensor, place: Tensor) -> None:
    """No trial takes this back, or keeps the old memory."""
    tensor.data = place
    if tensors := _active.get():
        tensors.move(tensor)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    container.extend(contents) if isinstance(container, list) else container.update(contents)


def _is_writable(value: Any) -> bool:
    """Whether it is a dense tensor with memory for each element."""
    if type(value) not in (Tensor, Parameter) or value.layout != torch.strided or value.is_meta or value.is_nested:
        return False
    return all(stride or size == 1 for size, stride in zip(value.shape, value.stride(), strict=True))

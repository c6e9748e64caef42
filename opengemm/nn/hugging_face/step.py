"""One decode step of a model, on tensors that never move, and the steps that a model keeps between calls."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from opengemm.dispatch.rehearsal import current_rehearsal, rehearsing
from opengemm.messages import warn_once
from opengemm.nn.capture.graphs import captured
from opengemm.nn.capture.joining import Joined, Siblings, find_siblings
from opengemm.nn.capture.merging import merged
from opengemm.nn.capture.recording import CannotReplay, Operation, record, replay
from opengemm.nn.hugging_face.cache import Entries, FixedCache
from opengemm.nn.hugging_face.choosing import Chooser
from opengemm.nn.probing import settings_of
from opengemm.runtime.torch_cuda import f32_format

_MOST_IDLE_BYTES, _MOST_IDLE_STEPS = 2**30, 8  # beside the latest step

# A step is recorded through the model itself, with some of its layers' methods replaced.
recording_lock = threading.RLock()


class State(NamedTuple):
    """Where decoding stands."""

    entries: Entries
    length: int  # of the cache
    mask: Tensor  # bool [batch, length]
    inputs: Mapping[str, Any]  # the next step's other arguments
    cache_name: str

    def form(self) -> tuple[Hashable, ...]:
        """All that a step is made for, but its capacity."""
        inputs = ((name, (x.shape, x.dtype) if isinstance(x, Tensor) else x) for name, x in self.inputs.items())
        entries = ((x.shape[:2], x.shape[3], x.dtype, x.device) for pair in self.entries for x in pair)
        return *inputs, *entries, self.cache_name


class Step:
    """It holds no reference to its model, which could else never be freed."""

    def __init__(self, state: State, capacity: int, chooser: Chooser, vocab: int, chooses: bool) -> None:
        """Unless it `chooses`, it leaves its `logits` for the caller."""
        self.cache, self.chooser, self._chooses = FixedCache(state.entries, capacity), chooser, chooses
        self._mask, self.cache_name = state.mask.new_ones(len(state.mask), capacity), state.cache_name
        self._inputs = {name: x.clone() if isinstance(x, Tensor) else x for name, x in state.inputs.items()}
        self.logits = state.mask.new_empty(len(state.mask), vocab, dtype=torch.float32)
        self.nbytes = sum(x.nbytes for pair in self.cache.entries(0, capacity) for x in pair)
        self.siblings: Siblings | None = None
        self._joined = Joined([])
        self.operations: list[Operation] | None = None
        self._launch: Callable[[], None] | None = None

    def load(self, state: State) -> None:
        self.cache.load(state.entries, state.length)
        self._joined.follow_factors()
        self._mask.fill_(True)[:, : state.length] = state.mask
        for name, given in state.inputs.items():
            if isinstance(given, Tensor):
                self._inputs[name].copy_(given)

    def state(self, length: int) -> State:
        return State(self.cache.entries(0, length), length, self._mask[:, :length], self._inputs, self.cache_name)

    def run(self, model: Module) -> None:
        self._launch() if self._launch else self._in_python(model)

    def prepare(self, model: Module, siblings: Siblings | None) -> None:
        """Records and captures the step. Its state is then as it was. An earlier step may have found the siblings."""
        # Most kernels of the model's own code are about to be joined or merged, so none is built or launched.
        with recording_lock, rehearsing(getattr(current_rehearsal(), "is_blank", False)):
            if siblings is None:
                with self._undone():
                    siblings = find_siblings(model, functools.partial(self._in_python, model))
            self.siblings = siblings
            settings = [settings_of(each) for each in model.modules()]
            try:
                try:
                    self._joined = Joined(siblings)
                    operations = self._recorded(model, self._joined.in_place_of_layers())
                except RuntimeError:  # the results of a joined product are slices, which not every `view` takes
                    operations = self._recorded(model, contextlib.nullcontext())
                if settings != [settings_of(each) for each in model.modules()]:
                    raise CannotReplay("it changes an attribute of a module")
            except CannotReplay as obstacle:
                warn_once(f"{type(model).__name__}'s decode step is not captured, since {obstacle}")
                return
        self.operations = operations
        self._launch = functools.partial(_replay_as_recorded, operations, self.logits.device)
        with self._undone():
            self._launch()
        if not current_rehearsal():
            self._launch = captured(self._launch, self.logits.device)

    def _recorded(self, model: Module, context: contextlib.AbstractContextManager[None]) -> list[Operation]:
        with self._undone(), context:
            torch.clear_autocast_cache()  # a graph cannot count on casts that were made before it
            return merged(record(functools.partial(self._in_python, model), self.logits.device))

    def _in_python(self, model: Module) -> None:
        given = {"input_ids": self.chooser.tokens[:, None], "attention_mask": self._mask, self.cache_name: self.cache}
        self.logits.copy_(model(**given, **self._inputs, return_dict=True).logits[:, -1])
        self.cache.cursors.add_(1)
        if isinstance(positions := self._inputs.get("position_ids"), Tensor):
            positions.add_(1)
        if self._chooses:
            self.chooser.choose(self.logits)

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        """The keys and values that a step wrote may stay, since the real one writes them again."""
        tensors = self.cache.cursors, *self.chooser.state, *(x for x in self._inputs.values() if isinstance(x, Tensor))
        saved = [each.clone() for each in tensors]
        try:
            yield
        finally:
            for tensor, old in zip(tensors, saved, strict=True):
                tensor.copy_(old)


def _replay_as_recorded(operations: list[Operation], device: torch.device) -> None:
    with torch.autocast(device.type, enabled=False):  # its casts are among the operations
        replay(operations)


class IdleSteps:
    """A model's steps, for as long as nothing that they depend on has changed."""

    def __init__(self) -> None:
        self._steps: list[tuple[Hashable, Step]] = []
        self._fingerprint: object = None
        self.siblings: Siblings | None = None
        self._lock = threading.Lock()

    def take(self, key: Hashable, capacity: int, fingerprint: object) -> Step | None:
        """One call at a time has it."""
        with self._lock:
            self._expire(fingerprint)
            for entry in [each for each in self._steps if each[0] == key]:
                self._steps.remove(entry)  # one that is too small is about to be replaced
                if entry[1].cache.capacity >= capacity:
                    return entry[1]
        return None

    def put(self, key: Hashable, step: Step, fingerprint: object) -> None:
        with self._lock:
            self._expire(fingerprint)
            older = self._steps[-_MOST_IDLE_STEPS:]
            while sum(each.nbytes for _, each in older) > _MOST_IDLE_BYTES:
                del older[0]
            self._steps, self.siblings = [*older, (key, step)], step.siblings

    def _expire(self, fingerprint: object) -> None:
        if fingerprint != self._fingerprint:
            self._steps, self.siblings, self._fingerprint = [], None, fingerprint


idle_steps: "weakref.WeakKeyDictionary[Module, IdleSteps]" = weakref.WeakKeyDictionary()


def fingerprint_of(model: Module, device: torch.device) -> object:
    """What a step has built in: the modules, their settings and configs, and their tensors' addresses."""
    modules = list(model.modules())
    configs = {id(config): config for each in modules if (config := vars(each).get("config")) is not None}
    tensors = [x for each in modules for x in (*each._parameters.values(), *each._buffers.values()) if x is not None]
    return (
        [(id(each), type(each), each.training, settings_of(each)) for each in modules],
        [settings_of(each) for each in configs.values() if hasattr(each, "__dict__")],
        [(each.data_ptr(), each.dtype) if type(each) in (Tensor, torch.nn.Parameter) else id(each) for each in tensors],
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.are_deterministic_algorithms_enabled(),
        f32_format(),
    )

"""Notices when anything that a function could read has changed: a global, a closure, an attribute or an item."""

import itertools
import random
from collections.abc import Iterable
from operator import is_
from typing import Any

import numpy as np
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from opengemm.fusion.reachable import MISSING, Reachable, contents, plain_dict_type


class Watch:
    def __init__(self, roots: Iterable[object]) -> None:
        self.found = found = Reachable(roots)
        wholes = [each for _, each in found.containers]
        self._views = [plain_dict_type(each).values(each) if isinstance(each, dict) else each for each in wholes]
        keyed = [each for each in wholes if isinstance(each, dict) and not dict.__contains__(each, "_parameters")]
        self._views += [plain_dict_type(each).keys(each) for each in keyed]
        self._views = [view for view in self._views if view]
        spaces = [*wholes, *(space for _, space in found.objects)]
        self._sized = [dict.keys(each) if isinstance(each, dict) else each for each in spaces]
        self._spaces, self._keys = [space for _, space, _ in found.entries], [key for *_, key in found.entries]
        self._cells, self._readers = [cell for _, cell in found.cells], [read for _, read in found.readers]
        self._copies: list[Any] = [dict(dict.items(each)) if isinstance(each, dict) else list(each) for each in spaces]
        self._sizes, self._values = list(map(len, self._sized)), list(self._current())
        self._read, self._chance = [read() for read in self._readers], self._state_of_chance()

    def _current(self) -> Iterable[object]:
        entries = map(dict.get, self._spaces, self._keys, itertools.repeat(MISSING))
        return itertools.chain(entries, map(contents, self._cells), *self._views)

    def holds(self) -> bool:
        is_same = list(map(len, self._sized)) == self._sizes and all(map(is_, self._current(), self._values))
        return is_same and [read() for read in self._readers] == self._read

    def _state_of_chance(self) -> object:
        state: Any = self.found.uses_chance and np.random.get_state()
        return state and (random.getstate(), state[1].tobytes(), state[2])

    def after_trace(self) -> str | None:
        """Says what the function changed, if anything. Where it left a fake tensor, the old value is put back."""
        found = self.found
        for cache in found.caches:
            cache.cache_clear()
        changed = ["the state of a random generator"] * (self._chance != self._state_of_chance())
        if self.holds():
            return next(iter(changed), None)
        for (name, space, key), old in zip(found.entries, self._values, strict=False):
            changed += _restored(name, space, key, old)
        for (name, cell), old in zip(found.cells, self._values[len(found.entries) :], strict=False):
            if contents(cell) is not old:
                changed.append(name)
                cell.cell_contents = old if _has_fakes(contents(cell)) else contents(cell)
        for (name, live), old in zip([*found.containers, *found.objects], self._copies, strict=True):
            if isinstance(live, dict):
                for key in dict.fromkeys([*dict.keys(live), *old]):
                    changed += _restored(f"{name}.{key}", live, key, old.get(key, MISSING))
            elif len(live) != len(old) or not all(map(is_, live, old)):
                changed.append(name)
                live[:] = old if _has_fakes(live) else live
        changed += [name for (name, read), old in zip(found.readers, self._read, strict=True) if read() != old]
        return next((name.lstrip(".") for name in changed), "the order of a dict")


def _restored(name: str, space: dict[Any, Any], key: Any, old: object) -> list[str]:
    """The name, if the entry has changed."""
    if (new := dict.get(space, key, MISSING)) is old:
        return []
    if _has_fakes(new):
        kind = plain_dict_type(space)
        kind.__delitem__(space, key) if old is MISSING else kind.__setitem__(space, key, old)
    return [name]


def _has_fakes(value: object) -> bool:
    return any(isinstance(leaf, FakeTensor) for leaf in tree_leaves(value))

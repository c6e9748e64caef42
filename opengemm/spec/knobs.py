"""The values that a kernel's knobs may take, found by asking the kernel, so that no list can go stale."""

import bisect
import dataclasses
import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from opengemm.spec.kernel import Config, Kernel
from opengemm.spec.problem import Problem

_LARGEST_TRIED = 1024  # a block's threads
_LARGEST_OF_RANGE = 2**31 - 1
_MOST_STOPS, _STOPS_A_WALK, _STEPS_A_STOP = 1024, 64, 40
_LIKELY = (*range(33), *range(40, 257, 8), *range(288, _LARGEST_TRIED + 1, 32))


class Knob(NamedTuple):
    name: str
    type: str
    default: Any  # None if it must be given
    value: Any
    values: list[Any] | None  # each is legal in some config
    values_alone: list[Any] | None  # legal while the other knobs stay as they are
    range: list[int] | None  # in place of those two, the least and the greatest of a knob that takes any number


def describe_knobs(kernel: Kernel[Any, Any], problem: Problem, config: Config, others: Sequence[Config]) -> list[Knob]:
    """The search for legal values starts from `config` and `others`, which must be legal."""
    space = _Space(kernel, problem, [config, *others])
    alone = {name: space.legal_in(config, name, range(_LARGEST_TRIED + 1)) for name in space.types}
    ranges = {name: space.range_in(config, name, values) for name, values in alone.items()}
    space.explore([name for name in space.types if ranges[name] is None])
    knobs = []
    for field in dataclasses.fields(config):
        name, default = field.name, None if field.default is dataclasses.MISSING else field.default
        values, values_alone = (None, None) if ranges[name] else (sorted(space.legal[name]), alone[name])
        kind, value = space.types[name].__name__, getattr(config, name)
        knobs.append(Knob(name, kind, default, value, values, values_alone, ranges[name]))
    return knobs


class _Space:
    """Remembers each value that it has seen in a legal config."""

    def __init__(self, kernel: Kernel[Any, Any], problem: Problem, configs: list[Config]) -> None:
        self._kernel, self._problem, self._configs = kernel, problem, configs
        self.types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(configs[0])}
        self.legal = {name: {getattr(config, name) for config in configs} for name in self.types}

    def legal_in(self, config: Config, name: str, numbers: Iterable[int]) -> list[Any]:
        return [value for value in self._domain(name, numbers) if self._changed(config, **{name: value})]

    def range_in(self, config: Config, name: str, values: list[Any]) -> list[int] | None:
        if not {_LARGEST_TRIED - 1, _LARGEST_TRIED} <= set(values):
            return None
        numbers = range(_LARGEST_TRIED, _LARGEST_OF_RANGE + 1)
        end = bisect.bisect_left(numbers, True, key=lambda number: not self._changed(config, **{name: number}))
        return [values[0], numbers[end - 1]]

    def explore(self, names: list[str]) -> None:
        """A value may need other knobs to give way, as a wider tile needs fewer stages."""
        self._wander(names)
        smallest = self._smallest(names)
        for name in names:
            for value in self._unseen(name):
                helps = ({other: each} for other in names if other != name for each in sorted(self.legal[other]))
                any(self._changed(smallest, **help, **{name: value}) for help in helps)

    def _wander(self, names: list[str]) -> None:
        """Steps from one legal config to the next, and at each stop tries the values that none has had."""
        chance, starts = random.Random(0), list(self._configs)
        for stop in range(min(len(names) ** 4 // 4, _MOST_STOPS)):
            if stop % _STOPS_A_WALK == 0:
                config = chance.choice(starts)
            for _ in range(_STEPS_A_STOP):
                step = {name: chance.choice(sorted(self.legal[name])) for name in chance.choices(names, k=2)}
                config = self._changed(config, **step) or config
            name = names[stop % len(names)]
            starts += filter(None, [self._changed(config, **{name: value}) for value in self._unseen(name)])

    def _smallest(self, names: list[str]) -> Config:
        config = self._configs[0]
        for name in 2 * names:
            config = next(filter(None, (self._changed(config, **{name: value}) for value in sorted(self.legal[name]))))
        return config

    def _unseen(self, name: str) -> list[Any]:
        return [value for value in self._domain(name, _LIKELY) if value not in self.legal[name]]

    def _domain(self, name: str, numbers: Iterable[int]) -> list[Any]:
        kind = self.types[name]
        return sorted({*self.legal[name], *(numbers if kind is int else (False, True) if kind is bool else ())})

    def _changed(self, config: Config, **changes: Any) -> Config | None:
        changed = type(config)(**vars(config) | changes)
        if self._kernel.config_refusal(self._problem, changed):
            return None
        for name, value in changes.items():
            self.legal[name].add(value)
        return changed

"""Finds the parameter that each quantised weight of a checkpoint stands for, by transformers' own table of names."""

import collections
import re
from collections.abc import Iterable
from typing import Any

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from opengemm.nn.checkpoints.methods import refusal

# The weights that make one parameter. A stack has a row for each expert, of the matrices that lie one under another.
Sources = list[list[str]]


class Names:
    def __init__(self, model: Any) -> None:
        conversions = get_model_conversion_mapping(model)
        self._renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
        self._prefix, self._own = model.base_model_prefix, model.state_dict()
        self._stacks = [name for name, each in self._own.items() if each.ndim == 3 and "." in name]

    def in_model(self, key: str) -> tuple[str, str | None]:
        """And the pattern of the conversion that the tensor goes through, if any."""
        name, pattern = loading.rename_source_key(key, self._renamings, self._converters, self._prefix, self._own)
        return (key, None) if name not in self._own and key in self._own else (name, pattern)

    def sources(self, weights: Iterable[str], are_converted: bool) -> dict[str, Sources]:
        """A weight that the model has no place for, such as another task's, is left out."""
        found: dict[str, dict[str | None, list[str]]] = collections.defaultdict(lambda: collections.defaultdict(list))
        for weight in sorted(weights, key=_by_numbers):
            name, pattern = (weight, None) if are_converted and weight in self._own else self.in_model(weight)
            if name in self._own:
                found[name][pattern].append(weight)
            elif stack := next((x for x in self._stacks if name.startswith(x.rpartition(".")[0] + ".")), None):
                raise refusal(f"codes for {weight}, since transformers does not say how they go into {stack}")
        return {name: self._arranged(name, by_pattern) for name, by_pattern in found.items()}

    def _arranged(self, name: str, by_pattern: dict[Any, list[str]]) -> Sources:
        if None in by_pattern:
            return [by_pattern[None]]
        converter = next(each for each in self._converters if by_pattern.keys() <= {*each.source_patterns})
        steps = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
        if steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
            raise refusal(f"codes for {name}, which transformers makes by {' and '.join(step for step, _ in steps)}")
        columns = [by_pattern.get(pattern, []) for pattern in converter.source_patterns]
        if any(len(each) != len(self._own[name]) for each in columns):
            raise refusal(f"{name}, since the checkpoint has codes for only some of its experts' matrices")
        return [list(row) for row in zip(*columns, strict=True)]


def _by_numbers(key: str) -> list[Any]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", key))]

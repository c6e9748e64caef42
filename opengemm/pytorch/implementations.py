"""What a declared operator does below the dispatcher: run its kernel or, on fake tensors, only make its outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opengemm.dispatch.arguments import common_device
from opengemm.dispatch.eager import launch
from opengemm.pytorch.schemas import Schemas
from opengemm.spec.fields import parse_fields
from opengemm.spec.layout import Layout


class Implementation:
    def __init__(self, op: Any, schemas: Schemas, in_place: bool) -> None:
        self._op, self._schemas = op, schemas
        self._names = [name for name in self._schemas.names if in_place or name not in self._schemas.written]
        self._results = self._schemas.results_in_place if in_place else self._schemas.results

    def real(self, *values: Any) -> Any:
        op, arguments, config = self._op, self._by_name(values), values[-1]
        tensors = [arguments[name] for name in op.tensor_names]
        options = tuple(tuple(x) if type(x) is list else x for x in map(arguments.get, op.option_names))  # hashable
        results = launch(op, tensors, options, None if config is None else parse_fields(config))
        outputs = zip(
            self._schemas.outputs_of(arguments), results if type(results) is tuple else (results,), strict=True
        )
        like = next(tensor for tensor in tensors if tensor is not None)
        return self._returned({name: result for name, result in outputs if arguments[name] is None}, like)

    def fake(self, *values: Any) -> Any:
        op, arguments = self._op, self._by_name(values)
        tensors = {name: arguments[name] for name in op.tensor_names if arguments[name] is not None}
        options = {name: arguments[name] for name in op.option_names}
        layouts = {name: Layout(tuple(each.shape), each.stride(), each.dtype) for name, each in tensors.items()}
        common_device(tensors)
        self._validate(layouts, options)
        like, outputs = next(iter(tensors.values())), op.infer_outputs(layouts, options)
        made = {
            name: like.new_empty(shape, dtype=dtype) for name, (shape, dtype) in outputs.items() if name not in tensors
        }
        return self._returned(made, like)

    def _by_name(self, values: Sequence[Any]) -> dict[str, Any]:
        return {**dict.fromkeys(self._schemas.written), **dict(zip(self._names, values[:-1], strict=True))}

    def _returned(self, made: Mapping[str, Tensor], like: Tensor) -> Any:
        results = [made[name] if name in made else like.new_empty(0, dtype=torch.float32) for name in self._results]
        return results[0] if len(results) == 1 else tuple(results) or None

    def _validate(self, layouts: Mapping[str, Layout], options: Mapping[str, Any]) -> None:
        """On the values that the trace began with, which adds no guard. The real call validates the later ones."""
        try:
            examples = {
                name: Layout(tuple(map(_example, shape)), tuple(map(_example, strides)), dtype)
                for name, (shape, strides, dtype, _) in layouts.items()
            }
            options = {name: _example(value) for name, value in options.items()}
        except _DependsOnData:
            return
        self._op.bind("none", examples, **options)


class _DependsOnData(Exception):
    pass


def _example(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_example, value))
    if not isinstance(value, torch.SymInt | torch.SymFloat):
        return value
    if value.node.hint is None:
        raise _DependsOnData
    return value.node.hint

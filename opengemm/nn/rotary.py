"""A model's own function for rotary embeddings, as a generated kernel. So every variant of it is served."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opengemm.fusion.by_rows import FusedByRows
from opengemm.fusion.watching import Watch
from opengemm.messages import warn_once
from opengemm.nn import probing
from opengemm.nn.subclassing import has_float_rows, runs_eagerly

_TABLES = ("cos", "sin")


def rotary_for(value: object, keeps_dense: bool) -> "Rotary | None":
    """If `value` is a function that takes one or two tensors of heads, and then the tables.

    With `keeps_dense`, a result is contiguous if the function's own would be, at the cost of a copy.
    """
    if isinstance(value, torch.nn.Module):  # the `kernels` package puts such a function into a module
        held = [cell.cell_contents for cell in getattr(type(value).forward, "__closure__", None) or ()]
        value = next((each for each in held if isinstance(each, types.FunctionType)), None)
    if not isinstance(value, types.FunctionType):
        return None
    names = list(inspect.signature(value).parameters)
    takes_tables = any(sorted(names[count : count + 2]) == list(_TABLES) for count in (1, 2))
    return _rotary(value, keeps_dense) if takes_tables else None


class _ByToken:
    """The function, for `[tokens, heads, width]` and tables of `[tokens, width]`. Each token is a sequence of one."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any], axis: int | None, joins: bool) -> None:
        self._function, self._options, self._axis, self._joins = function, options, axis, joins

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        axis = self._axis
        if axis is not None:
            tensors = (*(x.unsqueeze(axis) for x in tensors[:-2]), *(x.unsqueeze(1) for x in tensors[-2:]))
        turned = [x if axis is None else x.squeeze(axis) for x in _listed(self._function(*tensors, **self._options))]
        return [torch.cat(turned, 1)] if self._joins else turned


class _Form(NamedTuple):
    axis: int | None  # of the heads' tokens, or None if they have no batch
    apart: FusedByRows
    joined: FusedByRows
    container: type | None  # of the function's results
    is_dense: bool  # whether they are contiguous even for transposed heads


class Rotary:
    def __init__(self, function: Callable[..., Any], keeps_dense: bool) -> None:
        self.function, names = function, list(inspect.signature(function).parameters)
        self._keeps_dense, self._watch = keeps_dense, Watch([function])
        self._count = max(map(names.index, _TABLES)) + 1
        self._later_names = names[self._count :]
        self._forms: dict[tuple[Any, ...], _Form | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors, options = (
            args[: self._count],
            {**dict(zip(self._later_names, args[self._count :], strict=False)), **kwargs},
        )
        is_usual = len(tensors) == self._count and all(type(x) in (int, bool, types.NoneType) for x in options.values())
        form = (
            self._form(tensors, options) if is_usual and runs_eagerly(*tensors) and has_float_rows(*tensors) else None
        )
        if form is None:
            return self.function(*args, **kwargs)
        axis, apart, joined, container, is_dense = form
        heads = [x.transpose(1, 2) if axis == 2 else x for x in tensors[:-2]]
        leading = heads[0].shape[:-2]
        table_sizes = leading, (*[1] * (len(leading) - 1), leading[-1])
        if any(x.shape[:-2] != leading for x in heads) or any(x.shape[:-1] not in table_sizes for x in tensors[-2:]):
            return self.function(*args, **kwargs)
        rows = [*(x.flatten(0, -3) for x in heads), *(x.expand(*leading, -1).flatten(0, -2) for x in tensors[-2:])]
        # In a decode step each launch counts, so queries and keys share one.
        if leading[-1] == 1 and not torch.is_grad_enabled() and len({(x.shape[-1], x.dtype) for x in heads}) == 1:
            turned = joined(*rows)[0].split([x.shape[-2] for x in heads], 1)
        else:
            turned = apart(*rows)
        results = [x.unflatten(0, leading).transpose(1, 2) if axis == 2 else x.unflatten(0, leading) for x in turned]
        if self._keeps_dense:
            results = [y.contiguous() if is_dense or x.is_contiguous() else y for x, y in zip(tensors, results)]  # noqa: B905
        return container(results) if container else results[0]

    def _form(self, tensors: Any, options: Mapping[str, Any]) -> _Form | None:
        sizes = tuple((x.ndim, x.shape[-1]) for x in tensors)
        key = sizes, *options.items()
        if not self._watch.holds():  # a global that it reads has changed
            self._forms, self._watch = {}, Watch([self.function])
        if key not in self._forms:
            self._forms[key] = None
            for axis in {4: (2, 1), 3: (None,)}.get(tensors[0].ndim, ()):
                if form := self._probed(sizes, options, axis):
                    self._forms[key] = form
                    break
            else:
                warn_once(f"{self.function.__name__} is left to torch, as it does not turn each token by itself")
        return self._forms[key]

    def _probed(self, sizes: Any, options: Mapping[str, Any], axis: int | None) -> _Form | None:
        """None unless it works token by token, with the tokens along that axis."""
        leading, by_token = (6,) if axis is None else (2, 3), _ByToken(self.function, options, axis, joins=False)

        def called(*rows: Tensor) -> Any:
            tensors = [x.unflatten(0, leading) for x in rows]
            heads = [x.transpose(1, 2) if axis == 2 else x for x in tensors[:-2]]
            return self.function(*heads, *tensors[-2:], **options)

        def as_called(*rows: Tensor) -> Tensor:
            turned = _listed(called(*rows))
            return torch.cat([(x.transpose(1, 2) if axis == 2 else x).reshape(6, -1) for x in turned], 1)

        def flat(*rows: Tensor) -> Tensor:
            return torch.cat([x.flatten(1) for x in by_token(*rows)], 1)

        with probing.in_isolation():
            rows = [probing.spread_values(6, *[5] * (place < len(sizes) - 2), x[1]) for place, x in enumerate(sizes)]
            has_ranks = [rank for rank, _ in sizes] == [x.ndim + len(leading) - 1 for x in rows]
            is_alike = has_ranks and probing.agree(as_called, flat, rows) and probing.works_by_rows(flat, rows)
            if not is_alike or len(by_token(*(x.clone() for x in rows))) != len(rows) - 2:
                return None
            results = called(*(x.clone() for x in rows))
            container = None if isinstance(results, Tensor) else type(results)
            if container not in (None, tuple, list) or probing.why_unfusable(by_token, rows):
                return None
        apart, joined = (FusedByRows(_ByToken(self.function, options, axis, x), len(rows)) for x in (False, True))
        return _Form(axis, apart, joined, container, all(each.is_contiguous() for each in _listed(results)))


_rotary = functools.cache(Rotary)


def _listed(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)

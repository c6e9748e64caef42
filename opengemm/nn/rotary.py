"""A model's own function for rotary embeddings, as a generated kernel. So every variant of it is served."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opengemm.fusion.by_rows import FusedByRows
from opengemm.messages import warn_once
from opengemm.nn import probing
from opengemm.nn.subclassing import runs_eagerly

_TABLES = ("cos", "sin")


def rotary_for(value: object) -> "Rotary | None":
    """If `value` is a function that takes one or two tensors of heads, and then the tables."""
    if isinstance(value, torch.nn.Module):  # the `kernels` package puts such a function into a module
        held = [cell.cell_contents for cell in getattr(type(value).forward, "__closure__", None) or ()]
        value = next((each for each in held if isinstance(each, types.FunctionType)), None)
    if not isinstance(value, types.FunctionType):
        return None
    names = list(inspect.signature(value).parameters)
    return _rotary(value) if any(sorted(names[count : count + 2]) == list(_TABLES) for count in (1, 2)) else None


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


class Rotary:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, names = function, list(inspect.signature(function).parameters)
        self._count = max(map(names.index, _TABLES)) + 1
        self._later_names = names[self._count :]
        self._forms: dict[tuple[Any, ...], tuple[int | None, FusedByRows, FusedByRows] | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors, options = (
            args[: self._count],
            {**dict(zip(self._later_names, args[self._count :], strict=False)), **kwargs},
        )
        is_usual = len(tensors) == self._count and all(type(x) in (int, bool, types.NoneType) for x in options.values())
        form = self._form(tensors, options) if is_usual and runs_eagerly(*tensors) and tensors[0].numel() else None
        if form is None:
            return self.function(*args, **kwargs)
        axis, apart, joined = form
        heads = [x.transpose(1, 2) if axis == 2 else x for x in tensors[:-2]]
        leading = heads[0].shape[:-2]
        if any(x.shape[:-2] != leading for x in heads) or any(x.shape[-2] != leading[-1] for x in tensors[-2:]):
            return self.function(*args, **kwargs)
        rows = [*(x.flatten(0, -3) for x in heads), *(x.expand(*leading, -1).flatten(0, -2) for x in tensors[-2:])]
        # In a decode step each launch counts, so queries and keys share one.
        if leading[-1] == 1 and not torch.is_grad_enabled() and len({(x.shape[-1], x.dtype) for x in heads}) == 1:
            turned = joined(*rows)[0].split([x.shape[-2] for x in heads], 1)
        else:
            turned = apart(*rows)
        results = [x.unflatten(0, leading).transpose(1, 2) if axis == 2 else x.unflatten(0, leading) for x in turned]
        return results[0] if len(results) == 1 else tuple(results)

    def _form(self, tensors: Any, options: Mapping[str, Any]) -> tuple[int | None, FusedByRows, FusedByRows] | None:
        """The axis of the heads' tokens, or None if they have no batch; and the kernels."""
        sizes = tuple((x.ndim, x.shape[-1]) for x in tensors)
        key = sizes, *options.items()
        if key not in self._forms:
            self._forms[key] = None
            for axis in {4: (2, 1), 3: (None,)}.get(tensors[0].ndim, ()):
                if self._works_by_token(sizes, options, axis):
                    steps = (_ByToken(self.function, options, axis, joins) for joins in (False, True))
                    self._forms[key] = axis, *(FusedByRows(each, len(tensors)) for each in steps)  # type: ignore[assignment]
                    break
            else:
                warn_once(f"{self.function.__name__} is left to torch, as it does not turn each token by itself")
        return self._forms[key]

    def _works_by_token(self, sizes: Any, options: Mapping[str, Any], axis: int | None) -> bool:
        leading, by_token = (6,) if axis is None else (2, 3), _ByToken(self.function, options, axis, joins=False)

        def as_called(*rows: Tensor) -> Tensor:
            tensors = [x.unflatten(0, leading) for x in rows]
            heads = [x.transpose(1, 2) if axis == 2 else x for x in tensors[:-2]]
            turned = _listed(self.function(*heads, *tensors[-2:], **options))
            return torch.cat([(x.transpose(1, 2) if axis == 2 else x).reshape(6, -1) for x in turned], 1)

        def flat(*rows: Tensor) -> Tensor:
            return torch.cat([x.flatten(1) for x in by_token(*rows)], 1)

        with probing.in_isolation():
            rows = [probing.spread_values(6, *[5] * (place < len(sizes) - 2), x[1]) for place, x in enumerate(sizes)]
            has_ranks = [rank for rank, _ in sizes] == [x.ndim + len(leading) - 1 for x in rows]
            is_alike = has_ranks and probing.agree(as_called, flat, rows) and probing.works_by_rows(flat, rows)
            return is_alike and len(by_token(*rows)) == len(rows) - 2 and not probing.why_unfusable(by_token, rows)


_rotary = functools.cache(Rotary)


def _listed(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)

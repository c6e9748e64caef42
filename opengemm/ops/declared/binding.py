"""Validates a call against a signature."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from opengemm.dispatch.arguments import advise_copy
from opengemm.ops.declared.folding import expanded, fold, is_contiguous, spelled
from opengemm.ops.declared.inference import find_optional_sizes, find_types
from opengemm.ops.declared.parameters import SIZE, Input, Output, Values, require
from opengemm.ops.declared.signature import ELEMENTWISE, LARGEST_STATIC_SIZE, Signature
from opengemm.ops.declared.types import TYPES, parse_type
from opengemm.spec.fields import whole_number
from opengemm.spec.layout import Layout
from opengemm.spec.problem import Call

_LARGEST_SIZE = 2**40
_VECTOR_BYTES = 16


class Binding:
    """One call's tensors and options, checked against each other."""

    def __init__(self, op: Signature, given: Mapping[str, Layout], options: Mapping[str, Any]) -> None:
        if unknown := [name for name in options if name not in op.options]:
            raise TypeError(f"{op.name} has no option {unknown[0]!r}; it has {', '.join(op.options) or 'none'}")
        self._op, self._given, self._options = op, given, {**op.defaults, **options}
        self._starred: dict[str, tuple[int, ...]] = {}
        self._sources: dict[str, str] = {}  # what gave each size, for messages
        self._folded: dict[str, Layout] = {}
        kinds = {**op.choices, **op.numbers, **op.extras}
        parsed = {name: kind.parse(name, self._options[name]) for name, kind in kinds.items()}
        self.values = Values(**parsed, types={}, count=None)
        find_types(op, given, self._options, self.values)
        find_optional_sizes(op, given, self.values)
        self._is_flat = op.flattens and all(
            is_contiguous(_without_unit_axes(given[tensor.name]))
            for tensor in op.tensors
            if tensor.dims == ELEMENTWISE and tensor.name in given
        )
        self._find_sizes()
        op.check(self.values)

    def seen_shape(self, tensor: Input) -> tuple[int, ...]:
        """As the caller sees it."""
        if self._op.flattens and tensor.dims == ELEMENTWISE:
            return self._elementwise_shape()
        shape: list[int] = []
        for dim in tensor.dims_for(self.values):
            size = int(dim) if dim.isdigit() else getattr(self.values, dim.lstrip("*"))
            shape += self._starred.get(dim, (size,))
        return tuple(shape)

    def call(self, arch: str) -> Call[Any]:
        return self._op.make_call(arch, self.values, self._vector(), self._folded)

    def _find_sizes(self) -> None:
        op, values = self._op, self.values
        for name, kind in op.options.items():
            if kind is SIZE and self._options[name] is not None:
                setattr(values, name, whole_number(name, self._options[name], self._limit(name)))
                self._sources[name] = f"{name} is {getattr(values, name)}"
        tensors = [tensor for tensor in op.tensors if tensor.name in self._given]
        if self._is_flat:
            vars(values).update(rows=0, cols=0, count=math.prod(self._elementwise_shape()))
        for tensor in tensors:
            if not tensor.broadcasts and not (self._is_flat and tensor.dims == ELEMENTWISE):
                self._read_sizes(tensor)
        dims = {dim for tensor in op.present(values) for dim in op.dims_of(tensor, values)}
        for name in op.sizes:
            if not hasattr(values, name):
                require(op.options.get(name) is not SIZE, f"{op.name} needs {name}")
                setattr(values, name, 0)
            elif name in op.positive and not getattr(values, name) and (name in dims or name in op.options):
                raise ValueError(f"{op.name} needs {name} to be 1 or more, but {self._sources[name]}")
        op.derive(values)
        for tensor in tensors:
            self._check_shape(tensor)

    def _read_sizes(self, tensor: Input) -> None:
        dims, layout = tensor.dims_for(self.values), self._given[tensor.name]
        folded, starred = fold(tensor.name, layout, dims, tensor.any_strides, tensor.name in self._op.outputs)
        self._folded[tensor.name] = folded
        for dim, size in zip(dims, folded.shape, strict=True):
            name = dim.lstrip("*")
            if dim != name:
                self._starred.setdefault(dim, starred)
            if (name in self._op.sizes or name in self._op.usually) and not hasattr(self.values, name):
                setattr(self.values, name, whole_number(f"{name} of {tensor.name}", size, self._limit(name)))
                self._sources[name] = f"{tensor.name} is {list(layout.shape)}"

    def _check_shape(self, tensor: Input) -> None:
        dims, layout, wanted = tensor.dims_for(self.values), self._given[tensor.name], self.seen_shape(tensor)
        if tensor.broadcasts:
            self._folded[tensor.name] = fold(tensor.name, expanded(tensor.name, layout, wanted), dims, True).layout
        elif dims and layout.shape != wanted:
            sources = dict.fromkeys(filter(None, (self._sources.get(dim.lstrip("*")) for dim in dims)))
            others = [source for source in sources if not source.startswith(f"{tensor.name} ")]
            reason = f", since {' and '.join(others)}" if others else ""
            raise ValueError(
                f"{tensor.name} is {list(layout.shape)}, and must be {spelled(dims)} = {list(wanted)}{reason}"
            )

    def _elementwise_shape(self) -> tuple[int, ...]:
        first = next(each for each in self._op.tensors if each.dims == ELEMENTWISE and each.name in self._given)
        self._sources["cols"] = f"{first.name} is {list(self._given[first.name].shape)}"
        return self._given[first.name].shape

    def _limit(self, size: str) -> int:
        return _LARGEST_SIZE if size in self._op.run_time else LARGEST_STATIC_SIZE

    def _vector(self) -> int:
        """The values of one access: as many as the alignment of every row allows."""
        op, values = self._op, self.values
        along = ("count",) if self._is_flat else op.vector_along
        tensors = [tensor for tensor in op.present(values) if set(op.dims_of(tensor, values)[-1:]) & set(along)]
        # A weight that all rows share stays in the cache, so its accesses may be wider.
        streamed = [tensor for tensor in tensors if len(op.dims_of(tensor, values)) > 1] or tensors
        widest = max((TYPES[values.types[tensor.name]].dtype.itemsize for tensor in streamed), default=_VECTOR_BYTES)
        steps = [] if self._is_flat or op.has_tail else [getattr(values, name) for name in along]
        for tensor in tensors:
            layout = self._given.get(tensor.name)
            offsets = [layout.misalignment // layout.dtype.itemsize if layout else 0]
            plain = Layout.contiguous(op.shape_for(tensor, values), TYPES[values.types[tensor.name]].dtype)
            shape, strides, *_ = self._folded.get(tensor.name, plain)
            offsets += [stride for size, stride in zip(shape[:-1], strides, strict=False) if size > 1]
            if op.aligned_rows and plain.numel and math.gcd(*offsets) * plain.dtype.itemsize % _VECTOR_BYTES:
                if tensor.name in op.may_be_unaligned:
                    steps.append(1)
                    continue
                raise ValueError(
                    f"{op.name} needs each row of {tensor.name} to start on a 16-byte boundary; "
                    + advise_copy(
                        tensor.name, "clone(memory_format=torch.contiguous_format)", tensor.name in op.outputs
                    )
                )
            steps += [] if op.aligned_rows else offsets
        return math.gcd(_VECTOR_BYTES // widest, *steps)


def _without_unit_axes(layout: Layout) -> Layout:
    axes = [axis for axis, size in enumerate(layout.shape) if size > 1 and layout.numel]
    return Layout(
        tuple(layout.shape[axis] for axis in axes), tuple(layout.strides[axis] for axis in axes), layout.dtype
    )


def contiguous_call(
    op: Signature, arch: str, dtype: object, shape: Sequence[Any], options: dict[str, Any]
) -> Call[Any]:
    """An option that has a tensor's name gives its type, and adds it if it is optional."""
    sizes = {name: whole_number(name, size) for name, size in zip(op.size_names, shape, strict=True)}
    sizes |= {name: whole_number(name, options.pop(name, sizes[other])) for name, other in op.usually.items()}
    sizes |= {name: whole_number(name, options.pop(name, 0)) for name in op.optional_sizes}
    types = {name: options.pop(name) for name in op.tensor_names if name in options}
    options = {**{name: sizes[name] for name, kind in op.options.items() if kind is SIZE}, **options}
    choices = {name: kind.parse(name, options.get(name, op.defaults[name])) for name, kind in op.choices.items()}
    values = Values(**sizes, **choices, dtype=parse_type("dtype", dtype, op.dtypes), count=None)
    for name in op.positive:
        require(sizes[name] or op.options.get(name) is not SIZE, f"{op.name} needs {name} to be 1 or more")
    op.derive(values)
    given = {}
    for tensor in op.tensors:
        is_made = isinstance(tensor, Output) and not getattr(values, tensor.added_to_when, False)
        if tensor.name in types or not (tensor.optional or is_made):
            allowed = op.types_for(tensor, values)
            usual = values.dtype if values.dtype in allowed else allowed[0]
            chosen = types.get(tensor.name, True)
            name = usual if chosen is True else parse_type(tensor.name, chosen, allowed)
            given[tensor.name] = Layout.contiguous(op.shape_for(tensor, values), TYPES[name].dtype)
    return Binding(op, given, options).call(arch)

"""An operator's tensors, sizes and options, and the problems and calls that they make."""

import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from opengemm.ops.declared.parameters import (
    BUCKETED,
    SIZE,
    Choice,
    Extra,
    Input,
    Marker,
    Option,
    Output,
    Real,
    Values,
    Whole,
    Written,
)
from opengemm.ops.declared.types import FLOATS, TYPES
from opengemm.spec.fields import whole_number
from opengemm.spec.layout import Layout
from opengemm.spec.op import Op
from opengemm.spec.problem import Call, Problem

ELEMENTWISE = "*rows cols"
LARGEST_STATIC_SIZE = 2**30
_ABSENT = "none"
_TUNED_ELEMENTS = 2**25  # enough to fill any GPU; more would only make tuning slow

Size = Callable[[Values], int]


@dataclass(eq=False, repr=False)
class Signature(Op[Any]):
    function: Callable[..., Any]  # gives the name, the options' defaults and the description
    _: KW_ONLY
    tensors: Sequence[Input]
    options: Mapping[str, Option] = field(default_factory=dict)
    dtypes: tuple[str, ...] = FLOATS
    # With the values that `check` takes when it is given no shape.
    sizes: Mapping[str, int] = field(default_factory=lambda: {"rows": 19, "cols": 264})
    # The others are compile-time. One that is not bucketed has a function, which gives its value for tuning.
    run_time: Mapping[str, Marker | Size] = field(default_factory=lambda: {"rows": BUCKETED})
    derived: Mapping[str, Callable[[Values], float]] = field(default_factory=dict)  # sizes, or options' defaults
    # Compile-time sizes that are usually another one. No shape lists them, and a problem has 0 unless they differ.
    usually: Mapping[str, str] = field(default_factory=dict)
    positive: tuple[str, ...] = ()  # sizes that may not be 0 where a tensor has them
    may_be_zero: tuple[str, ...] = ()  # run-time sizes of 0 with which the kernel still has outputs to write
    vector_along: tuple[str, ...] = ("cols",)  # sizes along which the kernel moves several values at once
    aligned_rows: bool = False  # there is no kernel for rows that start off a 16-byte boundary
    may_be_unaligned: tuple[str, ...] = ()  # but for these tensors', which a kernel whose vector is 1 then serves
    has_tail: bool = False  # the kernel copes with a last vector that is not whole
    flattens: bool = False  # contiguous tensors of "*rows cols" are one run of values, of any length
    check: Callable[[Values], None] = lambda values: None

    def __post_init__(self) -> None:
        self.name = self.function.__name__.rstrip("_")
        self.tensor_names = tuple(tensor.name for tensor in self.tensors)
        self.option_names, self.size_names = tuple(self.options), tuple(self.sizes)
        # Each with the first tensor that may have it.
        self.optional_sizes = {name: x for x in self.tensors[::-1] for name in _optional_sizes(x)}
        self.unlisted_sizes = (*self.usually, *self.optional_sizes)
        outputs = [tensor for tensor in self.tensors if isinstance(tensor, Written)]
        self.outputs = tuple(tensor.name for tensor in outputs)
        self.gapped_outputs = tuple(
            tensor.name for tensor in outputs if isinstance(tensor, Output) and tensor.only_in_sequences
        )
        self.in_place = tuple((tensor.name, name) for tensor in outputs for name in tensor.may_be.split())
        self.doubles = tuple(name for name, kind in self.options.items() if isinstance(kind, Real) and kind.double)
        self.choices = {name: kind for name, kind in self.options.items() if isinstance(kind, Choice)}
        self.numbers = {name: kind for name, kind in self.options.items() if isinstance(kind, Real | Whole)}
        self.extras = {name: kind for name, kind in self.options.items() if isinstance(kind, Extra)}

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        return {name: self.default_of(name) for name in self.options}

    def default_of(self, name: str) -> Any:
        value = inspect.signature(self.function).parameters[name].default
        return getattr(self.options[name], "example", None) if value is inspect.Parameter.empty else value

    @functools.cached_property
    def problem_type(self) -> type[Any]:  # type: ignore[override]
        """Has a field for each size but the unbucketed run-time ones, each choice or extra, and each varying type."""
        sizes = [name for name in self.sizes if not callable(self.run_time.get(name))] + ["count"] * self.flattens
        defaults = {
            **dict.fromkeys((*sizes, *self.unlisted_sizes), 0),
            **{name: kind.values[0] for name, kind in self.choices.items()},
            **dict.fromkeys(self.extras, False),
            **{tensor.name: _ABSENT for tensor in self.tensors if _type_varies(tensor)},
            "vector": 1,
        }
        methods = {
            "op": self,
            "__post_init__": lambda problem: self._check_problem(problem),
            "__reduce__": lambda problem: (_problem_of, (self, dataclasses.asdict(problem))),
        }
        fields = [(name, type(default), default) for name, default in defaults.items()]
        return dataclasses.make_dataclass(self.name, fields, bases=(Problem,), namespace=methods, frozen=True)

    def types_for(self, tensor: Input, values: Values) -> tuple[str, ...]:
        if tensor.types is None:
            return (values.dtype,)
        return tensor.types if isinstance(tensor.types, tuple) else (tensor.types(values),)

    def dims_of(self, tensor: Input, values: Values) -> list[str]:
        if values.count is not None and tensor.dims == ELEMENTWISE:
            return ["count"]
        return [dim.lstrip("*") for dim in tensor.dims_for(values)]

    def shape_for(self, tensor: Input, values: Values) -> tuple[int, ...]:
        return tuple(int(dim) if dim.isdigit() else getattr(values, dim) for dim in self.dims_of(tensor, values))

    def stride_names(self, tensor: Input, values: Values) -> list[str]:
        """Of its first dimensions."""
        dims = self.dims_of(tensor, values)
        strided = [dim.removeprefix(f"{tensor.name}_") for dim in (dims if tensor.any_strides else dims[:-1])]
        return [f"{tensor.name}_{'col' if dim.isdigit() else _singular(dim)}_stride" for dim in strided]

    def present(self, values: Values) -> list[Input]:
        return [tensor for tensor in self.tensors if tensor.name in values.types]

    def derive(self, values: Values) -> None:
        vars(values).update({name: size(values) for name, size in self.derived.items()})

    def values_of(self, call: Call[Any]) -> Values:
        return self._values(call.problem, call.sizes, call.others)

    def make_call(self, arch: str, values: Values, vector: int, layouts: Mapping[str, Layout]) -> Call[Any]:
        """`layouts` are folded. A tensor that has none is contiguous."""
        known = {**vars(values), **values.types, **self._buckets(values), "vector": vector}
        known.update({name: known[name] is not None for name in self.extras})
        known.update({name: 0 for name, other in self.usually.items() if known[name] == known[other]})
        names = [each.name for each in dataclasses.fields(self.problem_type)[2:]]
        fields = {name: known[name] for name in names if known.get(name) is not None}
        return self._call(self.problem_type(arch, values.dtype, **fields), values, layouts)

    def typical_call(self, problem: Any, rows: int | None = None) -> Call[Any]:
        main = "count" if getattr(problem, "count", 0) else self.size_names[0]
        if rows is not None and main in self.vector_along and not self.has_tail:
            rows += -rows % problem.vector  # the kernel was specialised for whole vectors
        return self._call(problem, self._values(problem, {} if rows is None else {main: rows}, {}), {})

    def in_other_buckets(self, problem: Any) -> list[Any]:
        names = self._buckets(self._values(problem, {}, {}))
        sizes = (dict.fromkeys(names, 4**exponent) for exponent in range(2, 16))
        found = (self._buckets(self._values(problem, each, {})) for each in sizes)
        return list(dict.fromkeys(dataclasses.replace(problem, **each) for each in found))

    def layouts(self, call: Call[Any]) -> dict[str, Layout]:
        values, layouts = self.values_of(call), {}
        for tensor in self.present(values):
            shape = self.shape_for(tensor, values)
            strides = (*(call.others[name] for name in self.stride_names(tensor, values)), 1)[: len(shape)]
            layouts[tensor.name] = Layout(shape, strides, TYPES[values.types[tensor.name]].dtype)
        return layouts

    def shape_of(self, call: Call[Any]) -> tuple[int, ...]:
        values = self.values_of(call)
        flat = {} if values.count is None else {"rows": values.count, "cols": 1}
        return tuple(flat.get(name, getattr(values, name)) for name in self.sizes)

    def numbers_of(self, values: Values) -> dict[str, Any]:
        """The options that the C entry takes."""
        numbers = {name: getattr(values, name) for name in self.numbers}
        for name, kind in self.extras.items():
            numbers.update(kind.scalars_of(getattr(values, name)))
        return numbers

    def options_of(self, call: Call[Any]) -> dict[str, Any]:
        values = self.values_of(call)
        options = {name: getattr(values, name) for name in self.options if hasattr(values, name)}
        for tensor in self.present(values):
            if isinstance(tensor, Output) and tensor.type_from:
                options[tensor.type_from] = values.types[tensor.name]
        return options

    def has_work(self, call: Call[Any]) -> bool:
        values = self.values_of(call)
        dims = {dim for tensor in self.present(values) for dim in self.dims_of(tensor, values)} - set(self.may_be_zero)
        return all(dim.isdigit() or getattr(values, dim) for dim in dims)

    def updates(self, call: Call[Any], output: str) -> bool:
        tensor = self.tensors[self.tensor_names.index(output)]
        return not isinstance(tensor, Output) or bool(getattr(call.problem, tensor.added_to_when, False))

    def leaves_gaps(self, call: Call[Any]) -> bool:
        return bool(self.gapped_outputs) and any(tensor.bounds_of for tensor in self.present(self.values_of(call)))

    def largest_tensor(self, values: Values, having: Sequence[str]) -> int:
        """The elements of the largest of the tensors that have one of these sizes."""
        tensors = [tensor for tensor in self.present(values) if set(self.dims_of(tensor, values)) & set(having)]
        return max((math.prod(self.shape_for(tensor, values)) for tensor in tensors), default=1)

    def run_time_names(self, values: Values) -> list[str]:
        """A size that no tensor of this call has is left out."""
        dims = {dim for tensor in self.present(values) for dim in self.dims_of(tensor, values)}
        names = ["count" if name == "rows" and values.count is not None else name for name in self.run_time]
        return [name for name in names if name in dims or name == self.size_names[0] or self.options.get(name) is SIZE]

    def _values(self, problem: Any, sizes: Mapping[str, int], scalars: Mapping[str, Any]) -> Values:
        """What the arguments leave open has its typical value."""
        fields = vars(problem)
        known = {name: value for name, value in fields.items() if name not in self.tensor_names}
        for name, kind in self.numbers.items():
            known[name] = scalars[name] if name in scalars else kind.parse(name, self.defaults[name])
        known.update({name: kind.value_from(scalars) if fields[name] else None for name, kind in self.extras.items()})
        known.update({name: fields[name] or fields[other] for name, other in self.usually.items()})
        values = Values(**{**known, "count": fields.get("count") or None, **sizes}, types={})
        for tensor in self.tensors:
            name = fields.get(tensor.name) or self.types_for(tensor, values)[0]
            if name != _ABSENT:
                values.types[tensor.name] = name
        for name, size in self.run_time.items():
            if callable(size) and name not in sizes:
                setattr(values, name, size(values))
        self.derive(values)
        return values

    def _call(self, problem: Any, values: Values, layouts: Mapping[str, Layout]) -> Call[Any]:
        others: dict[str, Any] = {}
        for tensor in self.present(values):
            plain = Layout.contiguous(self.shape_for(tensor, values), TYPES[values.types[tensor.name]].dtype)
            others.update(zip(self.stride_names(tensor, values), layouts.get(tensor.name, plain).strides, strict=False))
        others.update(self.numbers_of(values))
        return Call(problem, {name: getattr(values, name) for name in self.run_time_names(values)}, others)

    def _buckets(self, values: Values) -> dict[str, int]:
        """Powers of four from 16, up to where the GPU is full."""
        names = [name for name in self.run_time_names(values) if self.run_time.get(name, BUCKETED) is BUCKETED]
        unit = Values(**{**vars(values), **dict.fromkeys(names, 1)})
        self.derive(unit)
        most = (_TUNED_ELEMENTS / max(self.largest_tensor(unit, names), 1)) ** (1 / len(names))
        exponents = {name: 2 * math.ceil(math.log2(max(getattr(values, name), 1)) / 2) for name in names}
        return {name: 2 ** max(min(each, math.ceil(math.log2(most))), 4) for name, each in exponents.items()}

    def _check_problem(self, problem: Any) -> None:
        """A problem may come from a file, and its values go into a template."""
        if problem.dtype not in self.dtypes or problem.vector not in (1, 2, 4, 8, 16):
            raise ValueError(f"{problem} is not a problem of {self.name}")
        for name, kind in self.choices.items():
            kind.parse(name, getattr(problem, name))
        for name in (*self.sizes, *self.unlisted_sizes):
            whole_number(name, getattr(problem, name, 0), LARGEST_STATIC_SIZE)
        values = self._values(problem, {}, {})
        for tensor in self.tensors:
            allowed = (*self.types_for(tensor, values), *[_ABSENT] * _may_be_absent(tensor))
            if values.types.get(tensor.name, _ABSENT) not in allowed:
                raise ValueError(f"{problem} is not a problem of {self.name}: {tensor.name} has no valid type")


def _optional_sizes(tensor: Input) -> list[str]:
    return re.findall(r"\?(\w+)", tensor.dims) if isinstance(tensor.dims, str) else []


def _singular(size: str) -> str:
    return re.sub("ies$", "y", size).removesuffix("s")


def _may_be_absent(tensor: Input) -> bool:
    return tensor.optional or (isinstance(tensor, Output) and bool(tensor.when))


def _type_varies(tensor: Input) -> bool:
    return _may_be_absent(tensor) or (isinstance(tensor.types, tuple) and len(tensor.types) > 1)


def _problem_of(signature: Signature, fields: Mapping[str, Any]) -> Any:
    return signature.problem_type(**fields)

"""Records the operators that torch dispatches, on fake tensors, as nodes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from opengemm.expr.builder import constant_in
from opengemm.expr.graph import Node, in_order
from opengemm.expr.printer import C_TYPES
from opengemm.fusion.aten import DECOMPOSITIONS, RULES, VIEWS, Lowerer, View
from opengemm.fusion.own_operators import by_formula
from opengemm.fusion.refusals import FuseError, Unsupported, refusal

MOST_NODES = 4000
aten = torch.ops.aten
_NEVER = {
    "conv": "no convolution is generated",
    "cum": "no scan is generated; og.prefix_sum is one, to call outside the function",
    "attention": "no attention is generated; call og.flash_attn outside the function",
    "embedding": "no lookup is generated; do it outside the function",
}


class ReadsNumbers(Exception):
    """Python has to know these numbers, so the kernels cannot take them at run time."""

    def __init__(self, numbers: Sequence[Node]) -> None:
        self.places = {node.attrs[0] for node in numbers}


@dataclass(eq=False)
class _Storage:
    value: Node  # of the tensor that it was made for
    is_input: bool = False


class _Alias(NamedTuple):
    tensor: Tensor  # which keeps its storage's address from being used again
    storage: _Storage
    views: tuple[View, ...] = ()


def _key(tensor: Tensor) -> tuple[Any, ...]:
    """Autograd copies tensors without telling, so they are known by where they lie."""
    return tensor.untyped_storage()._cdata, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


class Recorder(TorchDispatchMode):
    def __init__(self, captured: Callable[[Tensor], Tensor], before_step: Callable[[], None]) -> None:
        """`captured` gives the stand-in for a real tensor that the function has found by itself."""
        super().__init__()
        self.build, self.fakes = Lowerer(), FakeTensorMode()
        self.refused: FuseError | None = None  # kept, since the function may catch it
        self.literals: list[Tensor] = []  # made by the function, from Python's numbers
        self._captured, self._before_step, self._depth = captured, before_step, 0
        self._aliases: dict[tuple[Any, ...], _Alias] = {}

    def is_ours(self, tensor: Tensor) -> bool:
        return isinstance(tensor, FakeTensor) and tensor.fake_mode is self.fakes

    def bind(self, tensor: Tensor, value: Node, is_input: bool = False) -> None:
        self._aliases[_key(tensor)] = _Alias(tensor, _Storage(value, is_input))

    def is_input(self, tensor: Tensor) -> bool:
        return self._alias(tensor).storage.is_input

    def node_of(self, tensor: Tensor) -> Node:
        alias = self._alias(tensor)
        node = alias.storage.value
        for view in alias.views:
            node = view.read(node)
        return node

    def refuse(self, reason: object) -> FuseError:
        self.refused = self.refused or refusal(self.build.step or "this step", reason, self.build.line)
        return self.refused

    def _alias(self, tensor: Tensor) -> _Alias:
        if (alias := self._aliases.get(_key(tensor))) is None:
            raise self.refuse("it takes a tensor's memory in another way than by slicing, reshaping or permuting it")
        return alias

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.namespace in ("prim", "profiler"):
            return operator(*args, **kwargs or {})
        if self._depth == 0:
            self._before_step()
            self.build.rounds = operator._opname in ("_to_copy", "copy_") and not self.build.is_backward
        self._depth += 1
        try:
            if operator is aten.lift_fresh.default:
                return self._literal(args[0])
            args, kwargs = tree_map_only(Tensor, self._captured, (args, kwargs or {}))
            if len(self.build) > MOST_NODES:
                raise Unsupported(f"the function has more than {MOST_NODES} steps; fuse it in parts")
            return self._recorded(operator, args, kwargs)
        except Unsupported as reason:
            raise self.refuse(reason) from None
        finally:
            self._depth -= 1

    def _literal(self, tensor: Tensor) -> Tensor:
        if self.is_ours(tensor):
            return tensor
        if tensor.numel() != 1:
            self.literals.append(tensor)
            return self._captured(tensor).detach()
        with self.fakes:
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        self.bind(fake, self.build.full(fake.shape, tensor.item(), _working(fake)))
        return fake

    def _recorded(self, operator: Any, args: Any, kwargs: Any) -> Any:
        name, overload, schema = operator._opname, operator._overloadname, operator._schema
        if operator is aten._local_scalar_dense.default:
            return self._known_value(args[0])
        if name.startswith("rrelu_with_noise") and not any(each is True for each in (*args, *kwargs.values())):
            return self._decomposed(operator, args, kwargs)
        if torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name:
            raise Unsupported("it is random. Dropout is fused only in eval mode, where it does nothing")
        if torch.Tag.data_dependent_output in operator.tags:
            raise Unsupported("Python would have to wait for the data")
        if reason := next((reason for word, reason in _NEVER.items() if word in name.replace("convert", "")), None):
            raise Unsupported(reason)
        is_view_in_place = torch.Tag.inplace_view in operator.tags
        if (
            schema.is_mutable
            and not is_view_in_place
            and (result := self._in_place(operator, args, kwargs)) is not None
        ):
            return result
        name = name.removesuffix("_") if is_view_in_place else name
        name, overload = ("transpose", "int") if (name, is_view_in_place) == ("transpose", True) else (name, overload)
        is_torchs = operator.namespace in ("aten", "prims")
        view = is_torchs and (VIEWS.get(f"{name}.{overload}") or VIEWS.get(name))
        rule = (is_torchs or operator.namespace == "opengemm") and (RULES.get(f"{name}.{overload}") or RULES.get(name))
        if operator.namespace == "opengemm" and not name.startswith(("gemm", "_pick")):
            results = self._faked(operator, args, kwargs)
            with self:
                return by_formula(name, _in_order(schema, args, kwargs), results)
        if not view and not rule:
            return self._decomposed(operator, args, kwargs)

        operands = tree_map_only(Tensor, self.node_of, _in_order(schema, args, kwargs))
        if name in ("index", "index_put") and any(x is not None and not x.dtype.is_signed for x in args[1]) > (
            name != "index"
        ):
            raise Unsupported("the size of its result depends on the data; use torch.where")
        source = self._alias(args[0]) if view else None
        results = self._faked(operator, args, kwargs)
        tensors = list(results) if isinstance(results, tuple) else [results]
        first = next(each for each in tensors if each is not None)
        self.build.shape, self.build.dtype = tuple(first.shape), _working(first)
        if view and source:
            if first.dtype != source.tensor.dtype:
                raise Unsupported("it reads a tensor's bits as another type")
            self._aliases.setdefault(
                _key(first), _Alias(first, source.storage, (*source.views, *view(self.build, *operands)))
            )
            return results
        self._keep_types_of_numbers(first, operands)
        assert rule
        nodes = rule(self.build, *operands)
        for tensor, node in zip(tensors, nodes if isinstance(nodes, tuple) else [nodes], strict=True):
            if tensor is not None:
                self.bind(tensor, self.build.expand(self.build.cast(node, _working(tensor)), tuple(tensor.shape)))
        return results

    def _faked(self, operator: Any, args: Any, kwargs: Any) -> Any:
        with self.fakes:
            return operator(*args, **kwargs)

    def _decomposed(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator._opname == "as_strided" and _key(result := self._faked(operator, args, kwargs)) in self._aliases:
            return result
        with self:
            decompose = DECOMPOSITIONS.get(operator._opname) or decomposition_table.get(operator)
            result = decompose(*args, **kwargs) if decompose else NotImplemented
            result = operator.decompose(*args, **kwargs) if result is NotImplemented else result
        if result is NotImplemented:
            raise Unsupported(f"it needs {operator.namespace}.{operator._opname}, for which there is no kernel")
        return result

    def _in_place(self, operator: Any, args: Any, kwargs: Any) -> Tensor | None:
        """None if it has no form that returns its result."""
        name = operator._opname
        is_out = list(kwargs.keys() & {"out"}) if not name.endswith("_") else []
        name = {"__ilshift__": "__lshift__", "__irshift__": "__rshift__"}.get(name, name.removesuffix("_"))
        if operator.namespace != "aten" or not (is_out or operator._opname.endswith("_")) or not hasattr(aten, name):
            return None
        target = kwargs["out"] if is_out else args[0]
        alias = self._alias(target)
        if alias.storage.is_input:
            raise Unsupported("it changes an argument, a parameter or a buffer, which is a side effect")
        with self:
            result = getattr(aten, name)(*args, **{key: value for key, value in kwargs.items() if key != "out"})
        if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(
                f"{name} gives {result.dtype} {list(result.shape)}, and writes to {target.dtype} {list(target.shape)}"
            )
        wholes, new = [alias.storage.value], self.build.cast(self.node_of(result), _working(target))
        for view in alias.views[:-1]:
            wholes.append(view.read(wholes[-1]))
        for view, whole in zip(reversed(alias.views), reversed(wholes), strict=False):
            if view.write is None:
                raise Unsupported("it writes through a view whose elements share memory")
            new = view.write(whole, new)
        alias.storage.value = new
        return target

    def _known_value(self, tensor: Tensor) -> Any:
        node = self.node_of(tensor)
        if (value := constant_in(node)) is not None:
            return value
        if numbers := _only_numbers(node):
            raise ReadsNumbers(numbers)
        raise Unsupported("it reads a tensor's value in Python, as a branch on data does; use torch.where")

    def _keep_types_of_numbers(self, result: Tensor, operands: Any) -> None:
        """A run-time number stands in as an f32 scalar, which unlike Python's would widen a narrower scalar."""
        scalars = [each for each in tree_leaves(operands) if isinstance(each, Node) and not each.shape]
        if result.dtype == torch.float32 and any(each.dtype in (torch.bfloat16, torch.float16) for each in scalars):
            for numbers in filter(None, map(_only_numbers, scalars)):
                raise ReadsNumbers(numbers)


def _only_numbers(node: Node) -> list[Node]:
    """The run-time numbers that it is made of, if it is made of no tensor."""
    leaves = [each for each in in_order([node]) if each.op in ("input", "number")]
    return leaves if all(each.op == "number" for each in leaves) else []


def _working(tensor: Tensor) -> torch.dtype:
    if tensor.dtype == torch.float64 and math.prod(tensor.shape) == 1:  # as Python's numbers are
        return torch.float32
    if tensor.dtype not in (*C_TYPES, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu):
        raise Unsupported(f"it gives {tensor.dtype}, and kernels compute in float32 and in integers")
    return tensor.dtype


def _in_order(schema: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [*args, *(kwargs.get(each.name, each.default_value) for each in schema.arguments[len(args) :])]

"""Gives an operator its gradient formula, and makes each derivative that it lacks an error."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _set_creation_meta
from torch.autograd import forward_ad

from opengemm.ops.declared import Values
from opengemm.pytorch.library import LIBRARY, argument_names, define

_OPTIMISERS = ("adamw_", "sgd_momentum_")


class Gradient(NamedTuple):
    """`formula` is given the saved tensors, the options, each result's gradient as `grad_<result>`, and in `shapes` the
    shape of each input whose gradient is wanted. It returns gradients by name, or for some the reason why not."""

    formula: Callable[[Values], Mapping[str, Tensor | str | None]]
    saves: str = ""  # of the inputs and the results
    first_order: str = ""  # results that are gradients themselves, and that the formula does not cover
    unused_are_none: bool = False  # and not zeros; always so with `first_order`


class _Rule:
    """What autograd does around an operator that writes none of its arguments."""

    def __init__(self, operator: Any, results: Sequence[str], gradient: Gradient | None) -> None:
        self.name, self._arguments, self._results = operator._opname.strip("_"), argument_names(operator), results
        self._gradient = gradient or Gradient(lambda v: {}, first_order=" ".join(results))
        self._saves, self._uncovered = self._gradient.saves.split(), self._gradient.first_order.split()
        self._is_differentiable = gradient is not None

    def around(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def forward(ctx: Any, *inputs: Any) -> Any:
            output = real(*inputs)
            self._remember(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(self._backward)}
        function: Any = type(f"opengemm_{self.name}", (torch.autograd.Function,), methods)
        return function.apply

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        known = dict(zip(self._results, output if isinstance(output, tuple) else (output,), strict=True))
        ctx.set_materialize_grads(not (self._gradient.unused_are_none or self._uncovered))
        if self._is_differentiable and self._uncovered:  # a result that was not asked for is an empty tensor
            ctx.mark_non_differentiable(*[known[name] for name in self._uncovered if known[name].shape == (0,)])
        options, wanted = {}, {}
        for name, value in zip(self._arguments, inputs, strict=True):
            if value is None or not isinstance(value, Tensor):
                options[name] = value
            elif value.requires_grad:
                wanted[name] = value.shape, value.dtype
            known[name] = value
        ctx.options, ctx.wanted = options, wanted
        ctx.save_for_backward(*[known[name] for name in self._saves])

    def _backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        upstream = {name: grad for name, grad in zip(self._results, grads, strict=True) if grad is not None}
        uncovered = [upstream.pop(name) for name in self._uncovered if name in upstream]
        gradients = self._by_formula(ctx, upstream) if upstream else {}
        reason = "has no second derivative" if self._is_differentiable else "is not differentiable"
        for name in ctx.wanted if uncovered else ():
            refused = self._refuse(uncovered, ctx.wanted[name], reason)
            gradients[name] = refused if gradients.get(name) is None else refused + gradients[name]
        return tuple(map(gradients.get, self._arguments))

    def _by_formula(self, ctx: Any, upstream: Mapping[str, Tensor]) -> dict[str, Any]:
        known = {**ctx.options, **dict(zip(self._saves, ctx.saved_tensors, strict=True))}
        for name in self._results:
            known[f"grad_{name}"] = upstream[name].contiguous().resolve_neg() if name in upstream else None
        found = self._gradient.formula(Values(**known, shapes={name: shape for name, (shape, _) in ctx.wanted.items()}))
        gradients = {}
        for name, like in ctx.wanted.items():
            answer = found.get(name, f"has no gradient for {name}")
            gradients[name] = self._refuse(list(upstream.values()), like, answer) if type(answer) is str else answer
        return gradients

    def _refuse(self, grads: list[Tensor], like: tuple[Sequence[int], torch.dtype], reason: str) -> Tensor:
        # A compiled backward pass is given zeros for the results that the loss does not use, where an eager one is not
        # run at all. Only while it is traced are the gradients of a subclass.
        return _REFUSE(grads, *like, _complaint(self.name, reason), type(grads[0]) is not Tensor)


def differentiate(operator: Any, results: Sequence[str], gradient: Gradient | None = None) -> None:
    def unrecorded(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    rule = _Rule(operator, results, gradient)
    recorded = rule.around(unrecorded)

    def run(*arguments: Any) -> Any:
        return (recorded if _is_recorded(rule.name, _tensors_in(arguments)) else unrecorded)(*arguments)

    LIBRARY.impl(operator, run, "Autograd")


def eager_function(operator: Any, real: Callable[..., Any], results: Sequence[str], gradient: Gradient) -> Any:
    """Does what the operator does on plain tensors, without the dispatcher, which would double the host's time."""
    return _Rule(operator, results, gradient).around(real)


def refuse_in_place(operator: Any, name: str, is_differentiable: bool) -> None:
    """For an operator that writes its arguments. It runs, but a backward pass through what it wrote is an error."""
    places = [place for place, argument in enumerate(operator._schema.arguments) if argument.alias_info]
    reason = "has no gradient when it is given a tensor to write" if is_differentiable else "is not differentiable"
    complaint = _complaint(name, reason)

    def run(*arguments: Any) -> Any:
        written = _tensors_in(arguments[place] for place in places)
        read = _tensors_in(each for place, each in enumerate(arguments) if place not in places)
        is_recorded = _is_recorded(name, read + written)
        if is_recorded:
            _require_writable(name, written)
        with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
            results = operator(*arguments)
        if is_recorded:
            _cut_gradients(complaint, read, written + _tensors_in([results]))
        return results

    LIBRARY.impl(operator, run, "Autograd")


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    listed = (each if isinstance(each, list | tuple) else (each,) for each in values)
    return [x for each in listed for x in each if isinstance(x, Tensor)]


def _is_recorded(name: str, tensors: Sequence[Tensor]) -> bool:
    """Whether the backward pass must know of this call. Refuses the other kinds of differentiation."""
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise RuntimeError(f"og.{name} has no forward-mode derivative")
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return False
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(f"torch.func cannot differentiate og.{name}; use torch.autograd.grad")
    return True


def _require_writable(name: str, written: Sequence[Tensor]) -> None:
    """Checks that autograd can be told of the writes, before they are made."""
    for tensor in written:
        if name not in _OPTIMISERS and _is_parameter(tensor):
            kind = "a leaf tensor that requires a gradient"
        elif tensor.is_inference():
            kind = "an inference tensor, from tensors that require a gradient"
        elif tensor._base is not None and tensor.output_nr:
            kind = "one of several views of a tensor that requires a gradient, which autograd cannot follow"
        else:
            continue
        raise RuntimeError(f"og.{name} would write into {kind}. Call it under torch.no_grad(), or write a new tensor")


def _cut_gradients(complaint: str, inputs: Sequence[Tensor], written: Sequence[Tensor]) -> None:
    # An optimiser's parameter stays a leaf. Torch cannot copy fp4.
    marked = [
        x for x in written if x.is_floating_point() and x.dtype != torch.float4_e2m1fn_x2 and not _is_parameter(x)
    ]
    sources = [x for x in (*inputs, *marked) if x.requires_grad]
    for view in [x for x in marked if sources and x._base is not None]:
        # Torch records no write to some views, such as those of `unbind`, since it would lose their own backward
        # step. Here that does no harm: any backward pass through them now ends in the error.
        _set_creation_meta(view, CreationMeta.DEFAULT)
    for tensor in marked if sources else ():
        # Writing none of its elements puts a step into the tensor's history, at no cost.
        nothing = tensor.unsqueeze(0)[:0]
        nothing.copy_(_DEPEND(sources, nothing.shape, nothing.dtype, complaint))


def _is_parameter(tensor: Tensor) -> bool:
    base = tensor if tensor._base is None else tensor._base
    return base.requires_grad and base.is_leaf


def _complaint(name: str, reason: object) -> str:
    return f"og.{name} {reason}. If none is needed there, detach its inputs or call it under torch.no_grad()"


def _raise(grads: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, complaint: str, unless_0: bool) -> Tensor:
    if not unless_0 or any((grad.view(torch.uint8) if grad.itemsize == 1 else grad).any() for grad in grads):
        raise RuntimeError(complaint)
    return grads[0].new_zeros(shape, dtype=dtype)


def _empty(like: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, *others: Any) -> Tensor:
    return like[0].new_empty(shape, dtype=dtype)


def _remember_sources(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.sources, ctx.complaint = [(x.shape, x.dtype) for x in inputs[0]], inputs[3]


def _refuse_sources(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return [_REFUSE([grad], shape, dtype, ctx.complaint, False) for shape, dtype in ctx.sources], None, None, None


# An operator, because torch.compile traces every backward pass: the error must wait until one is run.
_REFUSE = define(
    "_refuse_gradient(Tensor[] grads, SymInt[] shape, ScalarType dtype, str complaint, bool unless_0) -> Tensor",
    _raise,
    _empty,
    torch.Tag.cudagraph_unsafe,
)
_DEPEND = define(
    "_depend_on(Tensor[] sources, SymInt[] shape, ScalarType dtype, str complaint) -> Tensor", _empty, _empty
)
torch.library.register_autograd(_DEPEND, _refuse_sources, setup_context=_remember_sources, lib=LIBRARY)

"""Gives an operator its gradient formula."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opengemm.ops.declared import Values
from opengemm.pytorch.library import LIBRARY, argument_names
from opengemm.pytorch.refusals import REFUSE_GRADIENT, complaint_for, must_record, tensors_in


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
        return REFUSE_GRADIENT(grads, *like, complaint_for(self.name, reason), type(grads[0]) is not Tensor)


def differentiate(operator: Any, results: Sequence[str], gradient: Gradient | None = None) -> None:
    def unrecorded(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    rule = _Rule(operator, results, gradient)
    recorded = rule.around(unrecorded)

    def run(*arguments: Any) -> Any:
        return (recorded if must_record(rule.name, tensors_in(arguments)) else unrecorded)(*arguments)

    LIBRARY.impl(operator, run, "Autograd")


def eager_function(operator: Any, real: Callable[..., Any], results: Sequence[str], gradient: Gradient) -> Any:
    """Does what the operator does on plain tensors, without the dispatcher, which would double the host's time."""
    return _Rule(operator, results, gradient).around(real)

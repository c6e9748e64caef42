"""Gives an operator its gradient formula."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opengemm.ops.declared import Values
from opengemm.pytorch.library import LIBRARY
from opengemm.pytorch.refusals import REFUSE_GRADIENT, complaint_for, must_record, tensors_in


class Gradient(NamedTuple):
    """`formula` is given the saved tensors, the options, each result's gradient as `grad_<result>`, and in `shapes` the
    shape of each input whose gradient is wanted. It returns gradients by name, or for some the reason why not."""

    formula: Callable[[Values], Mapping[str, Tensor | str | None]]
    saves: str = ""  # of the inputs and the results
    needs: str = ""  # a flag that is set for the formula's sake, since it adds a result to save
    first_order: str = ""  # results that are gradients themselves, and that the formula does not cover
    unused_are_none: bool = False  # and not zeros; always so with `first_order`
    takes_strides: bool = False  # else the results' gradients are made contiguous


class _Rule:
    """What autograd does around an operator that writes none of its arguments, and takes its tensors first."""

    def __init__(self, operator: Any, results: Sequence[str], gradient: Gradient | None) -> None:
        self.name, arguments = operator._opname.strip("_"), operator._schema.arguments
        self.inputs = [each.name for each in arguments if "Tensor" in str(each.type)]
        self._options = [each.name for each in arguments[len(self.inputs) :]]
        self._gradient = gradient or Gradient(lambda v: {}, first_order=" ".join(results))
        self._saves, self._uncovered = self._gradient.saves.split(), self._gradient.first_order.split()
        self._no_grads = {f"grad_{name}": None for name in results}
        self._is_differentiable = gradient is not None

    def forward(self, ctx: Any, compute: Callable[[], Any], results: Sequence[str], options: Any, *inputs: Any) -> Any:
        """`results` names what `compute` returns."""
        output = compute()
        known = dict(zip(self.inputs, inputs, strict=True))
        wanted = {name: (x.shape, x.dtype) for name, x in known.items() if x is not None and x.requires_grad}
        known.update(zip(results, output if type(output) is tuple else (output,), strict=True))
        if self._gradient.unused_are_none or self._uncovered:
            ctx.set_materialize_grads(False)
        if self._is_differentiable and self._uncovered:  # the dispatcher's result that was not asked for is empty
            ctx.mark_non_differentiable(*[known[x] for x in self._uncovered if x in known and known[x].shape == (0,)])
        ctx.call = results, options, wanted
        ctx.save_for_backward(*map(known.get, self._saves))
        return output

    def backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        results, options, wanted = ctx.call
        upstream = {name: grad for name, grad in zip(results, grads, strict=True) if grad is not None}
        uncovered = [upstream.pop(name) for name in self._uncovered if name in upstream]
        gradients = self._by_formula(ctx.saved_tensors, options, wanted, upstream) if upstream else {}
        for name in wanted if uncovered else ():
            reason = "has no second derivative" if self._is_differentiable else "is not differentiable"
            refused = self._refuse(uncovered, wanted[name], reason)
            gradients[name] = refused if gradients.get(name) is None else refused + gradients[name]
        return None, None, None, *map(gradients.get, self.inputs)

    def _by_formula(
        self, saved: Sequence[Any], options: Sequence[Any], wanted: Mapping[str, Any], upstream: Mapping[str, Tensor]
    ) -> dict[str, Any]:
        values = Values(**self._no_grads, shapes={name: like[0] for name, like in wanted.items()})
        known = vars(values)
        known.update(zip(self._options, options, strict=False))  # only the dispatcher's end with the config
        known.update(zip(self._saves, saved, strict=True))
        for name, grad in upstream.items():
            grad = grad if self._gradient.takes_strides or grad.is_contiguous() else grad.contiguous()
            known[f"grad_{name}"] = grad.resolve_neg() if grad.is_neg() else grad
        try:
            found, gradients = self._gradient.formula(values), {}
        except AttributeError as error:
            if error.obj is not values:
                raise
            raise AttributeError(f"{self.name}'s gradient reads {error.name}, which is not in its `saves`") from None
        for name, like in wanted.items():
            answer = found.get(name, f"has no gradient for {name}")
            gradients[name] = self._refuse(list(upstream.values()), like, answer) if type(answer) is str else answer
        return gradients

    def _refuse(self, grads: list[Tensor], like: tuple[Sequence[int], torch.dtype], reason: str) -> Tensor:
        # A compiled backward pass is given zeros for the results that the loss does not use, where an eager one is not
        # run at all. Only while it is traced are the gradients of a subclass.
        return REFUSE_GRADIENT(grads, *like, complaint_for(self.name, reason), type(grads[0]) is not Tensor)


def differentiate(operator: Any, results: Sequence[str], gradient: Gradient | None = None) -> Callable[..., Any]:
    """Returns the autograd function, which takes what `_Rule.forward` does, for calls that skip the dispatcher."""
    rule = _Rule(operator, results, gradient)
    methods = {"forward": staticmethod(rule.forward), "backward": staticmethod(rule.backward)}
    function: Any = type(f"opengemm_{rule.name}", (torch.autograd.Function,), methods)
    # Python's `apply` adds only what functorch needs, under which nothing is recorded, and doubles the time.
    record: Callable[..., Any] = super(torch.autograd.Function, function).apply

    def run(*arguments: Any) -> Any:
        def compute() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return operator(*arguments)

        if not must_record(rule.name, tensors_in(arguments)):
            return compute()
        return record(compute, results, arguments[len(rule.inputs) :], *arguments[: len(rule.inputs)])

    LIBRARY.impl(operator, run, "Autograd")
    return record

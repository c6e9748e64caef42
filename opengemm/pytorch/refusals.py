"""Makes each derivative that an operator lacks an error, and not a silent zero."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _set_creation_meta
from torch.autograd import forward_ad

from opengemm.pytorch.library import LIBRARY, define

_OPTIMISERS = ("adamw_", "sgd_momentum_")


def refuse_in_place(operator: Any, name: str, is_differentiable: bool) -> None:
    """For an operator that writes its arguments. It runs, but a backward pass through what it wrote is an error."""
    places = [place for place, argument in enumerate(operator._schema.arguments) if argument.alias_info]
    reason = "has no gradient when it is given a tensor to write" if is_differentiable else "is not differentiable"
    complaint = complaint_for(name, reason)

    def run(*arguments: Any) -> Any:
        written = tensors_in(arguments[place] for place in places)
        read = tensors_in(each for place, each in enumerate(arguments) if place not in places)
        is_recorded = must_record(name, read + written)
        if is_recorded:
            _require_writable(name, written)
        with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
            results = operator(*arguments)
        if is_recorded:
            _cut_gradients(complaint, read, written + tensors_in([results]))
        return results

    LIBRARY.impl(operator, run, "Autograd")


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    listed = (each if isinstance(each, list | tuple) else (each,) for each in values)
    return [x for each in listed for x in each if isinstance(x, Tensor)]


def must_record(name: str, tensors: Sequence[Tensor]) -> bool:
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


def complaint_for(name: str, reason: object) -> str:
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
    return (
        [REFUSE_GRADIENT([grad], shape, dtype, ctx.complaint, False) for shape, dtype in ctx.sources],
        None,
        None,
        None,
    )


# An operator, because torch.compile traces every backward pass: the error must wait until one is run.
REFUSE_GRADIENT = define(
    "_refuse_gradient(Tensor[] grads, SymInt[] shape, ScalarType dtype, str complaint, bool unless_0) -> Tensor",
    _raise,
    _empty,
    torch.Tag.cudagraph_unsafe,
)
_DEPEND = define(
    "_depend_on(Tensor[] sources, SymInt[] shape, ScalarType dtype, str complaint) -> Tensor", _empty, _empty
)
torch.library.register_autograd(_DEPEND, _refuse_sources, setup_context=_remember_sources, lib=LIBRARY)

"""Modules that torch has sharded. On DTensors, each rank runs our kernels on its own part."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module

_FSDP_MARKS = ("_get_fsdp_state", "_fsdp_wrapped_module")  # of its second version, and its first


def is_dtensor(value: object) -> bool:
    return hasattr(type(value), "device_mesh")  # importing the class takes a second


def sharded_modules(model: Module) -> set[Module]:
    wrappers = (module for module in model.modules() if any(hasattr(module, mark) for mark in _FSDP_MARKS))
    holders = {module for module in model.modules() if any(map(is_dtensor, module.parameters(recurse=False)))}
    return holders | {inner for wrapper in wrappers for inner in wrapper.modules()}


def by_local_rows(function: Callable[..., Tensor], x: Any, *parameters: Any) -> Tensor:
    """For a function of each row, whose parameters every rank has whole."""
    from torch.distributed.tensor import Partial, Replicate

    x = x.redistribute(placements=[each if _divides_rows(each, x) else Replicate() for each in x.placements])
    # A rank that has some of the rows has a part of each parameter's gradient.
    grads = [Partial() if each.is_shard() else each for each in x.placements]
    local = [_local(each, [Replicate()] * len(grads), grads) for each in parameters]
    return _spread(function(x.to_local(), *local), x.device_mesh, x.placements, x.shape)


def sharded_linear(product: Callable[..., Tensor], x: Any, weight: Any, bias: Any) -> Tensor:
    """`product(x, weight, bias)`, where the `[N, K]` weight is divided by outputs, by inputs or not at all."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    whole, part, columns = Replicate(), Partial(), Shard(x.ndim - 1)
    # Along each axis of the mesh: the places of x and its gradient, of the weight and its gradient, and of the result.
    plans: list[tuple[Any, ...]] = []
    for of_x, of_weight in zip(x.placements, weight.placements, strict=True):
        if of_weight == Shard(0):
            plans.append((whole, part, of_weight, of_weight, columns))
        elif of_weight == Shard(1):
            plans.append((columns, columns, of_weight, of_weight, part))
        else:
            plans.append((of_x, of_x, whole, part, of_x) if _divides_rows(of_x, x) else (whole,) * 5)
    of_x, of_grad_x, of_weight, of_grad_weight, of_result = zip(*plans, strict=True)
    adds_later = bias is not None and part in of_result  # or every rank would add it
    local_bias = None if adds_later else _local(bias, of_weight, of_grad_weight)
    local = product(_local(x, of_x, of_grad_x), _local(weight, of_weight, of_grad_weight), local_bias)
    result = _spread(local, x.device_mesh, of_result, (*x.shape[:-1], len(weight)))
    return result + bias.to(result.dtype) if adds_later else result


def _divides_rows(placement: Any, x: Tensor) -> bool:
    return type(placement).__name__ == "Shard" and placement.dim % x.ndim < x.ndim - 1


def _local(tensor: Any, placements: Any, of_gradient: Any) -> Any:
    if tensor is None:
        return None
    if not is_dtensor(tensor):
        raise TypeError("a layer got a DTensor, but its parameters are plain; give it a style in the parallel plan")
    local = tensor.redistribute(placements=placements).to_local(grad_placements=of_gradient)
    return local.wait() if hasattr(local, "wait") and not local.requires_grad else local


def _spread(local: Tensor, mesh: Any, placements: Any, shape: Any) -> Tensor:
    from torch.distributed.tensor import DTensor

    whole = local.new_empty(shape, device="meta")
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())

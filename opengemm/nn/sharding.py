"""Our modules multiply whole tensors, so they tell which ones torch has sharded."""

from torch.nn import Module

_FSDP_MARKS = ("_get_fsdp_state", "_fsdp_wrapped_module")  # of its second version, and its first


def is_dtensor(value: object) -> bool:
    return hasattr(type(value), "device_mesh")  # importing the class takes a second


def sharded_modules(model: Module) -> set[Module]:
    wrappers = (module for module in model.modules() if any(hasattr(module, mark) for mark in _FSDP_MARKS))
    holders = {module for module in model.modules() if any(map(is_dtensor, module.parameters(recurse=False)))}
    return holders | {inner for wrapper in wrappers for inner in wrapper.modules()}


def dtensor_refusal(layer: str) -> TypeError:
    return TypeError(
        f"{layer} got a DTensor, but opengemm's modules do not support tensor parallelism; "
        "parallelise the model first, and swap_modules will leave its sharded layers to torch"
    )

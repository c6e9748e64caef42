"""The types that torch's autocast gives to operands. Dynamo traces this file."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from opengemm.dispatch.arguments import require_memory, require_tensors
from opengemm.dispatch.routing import DISPATCHER, way_for

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def may_autocast() -> bool:
    """A quick test, before the exact ones."""
    return is_dynamo_compiling() or _is_any_autocast_enabled()


def autocast_type(tensor: Tensor) -> torch.dtype:
    """The type in which this tensor enters a product."""
    return torch.get_autocast_dtype(tensor.device.type) if _is_cast(tensor) else tensor.dtype


def lowered(**operands: Any) -> list[Any]:
    """In autocast's type, as for a product. What autocast does not touch stays as it is."""
    floats = [each for each in operands.values() if _is_cast(each)]
    return _converted(operands, autocast_type(floats[0])) if floats else list(operands.values())


def widened(**operands: Any) -> list[Any]:
    """In f32, if autocast has made them differ, as it does in a residual stream."""
    floats = [each for each in operands.values() if _is_cast(each)]
    differ = any(each.dtype != floats[0].dtype for each in floats)
    return _converted(operands, torch.float32) if differ else list(operands.values())


def _is_cast(value: object) -> bool:
    if not isinstance(value, Tensor) or value.dtype not in _FLOATS:
        return False
    return value.device.type in ("cuda", "cpu") and torch.is_autocast_enabled(value.device.type)


def _converted(operands: dict[str, Any], dtype: torch.dtype) -> list[Any]:
    changing = {name: each for name, each in operands.items() if _is_cast(each) and each.dtype != dtype}
    if way_for(list(changing.values())) != DISPATCHER:  # a cast would read a freed storage, as a kernel would
        require_memory(**require_tensors(**changing))
    return [each.to(dtype) if name in changing else each for name, each in operands.items()]

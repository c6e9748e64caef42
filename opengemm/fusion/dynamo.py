"""What a fused function needs in order to take a graph from torch.compile's tracer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch


class _Float(float):
    __slots__ = ()

    def item(self) -> float:
        return float(self)


def called(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return function(*args, **kwargs)


def with_floats(graph: torch.fx.GraphModule, function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo passes a float that has changed as a tensor, whose `item` the graph takes. This makes it a float again."""
    are_floats = [
        getattr(node.meta.get("example_value"), "dtype", None) == torch.float64
        and all(user.target == "item" for user in node.users)
        for node in graph.graph.find_nodes(op="placeholder")
    ]
    return lambda *args: function(
        *(_Float(x.item()) if is_float else x for x, is_float in zip(args, are_floats, strict=True))
    )

"""Modules that end an encoder's block: a linear layer, and then a residual sum and a layer norm as one kernel."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional

from opengemm.fusion.by_rows import FusedByRows
from opengemm.nn import probing
from opengemm.nn.norm import LayerNorm
from opengemm.nn.roles import Layers
from opengemm.nn.settings import has_its_settings
from opengemm.nn.subclassing import Mixin, has_hooks, runs_eagerly


class Parts(NamedTuple):
    """The names of its children."""

    linear: str
    norm: str
    dropouts: tuple[str, ...]


class FusedResidualNorm(Mixin):
    _parts: Parts

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        norm: Any = self._modules[self._parts.norm]
        is_usual = len(args) == 2 and not kwargs and not (torch.is_grad_enabled() or self.training)
        if not is_usual or not _still_holds(self, self._parts) or not runs_eagerly(*args, norm.weight, norm.bias):
            return super().forward(*args, **kwargs)
        x, residual = self.get_submodule(self._parts.linear)(args[0]), args[1]
        if (x.shape, x.dtype) != (residual.shape, residual.dtype) or not x.numel():
            return norm(x + residual)
        rows = (each.contiguous().view(-1, x.shape[-1]) for each in (x, residual))
        return _kernel_for(norm.eps)(*rows, norm.weight, norm.bias).view(x.shape)


def _still_holds(module: Module, parts: Parts) -> bool:
    kinds = {parts.norm: LayerNorm, **dict.fromkeys(parts.dropouts, torch.nn.Dropout)}
    skipped: Any = ((module._modules[name], kind) for name, kind in kinds.items())
    is_plain = all(type(x) is kind and not x.training and not has_hooks(x) for x, kind in skipped)
    return is_plain and not torch._C._is_any_autocast_enabled() and has_its_settings(module)


@functools.cache
def _kernel_for(eps: float) -> FusedByRows:
    def residual_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x + residual, weight.shape, weight, bias, eps)

    return FusedByRows(residual_norm, 2)


def parts_of(module: Module, layers: Layers) -> Parts | None:
    """None unless, in evaluation, it gives `norm(linear(first) + second)` of its two inputs."""
    children = dict(module.named_children())
    linears, norms, dropouts = (
        [name for name, child in children.items() if matches(child)]
        for matches in (layers.__contains__, lambda x: type(x) is LayerNorm, lambda x: type(x) is torch.nn.Dropout)
    )
    if (len(linears), len(norms), len(children)) != (1, 1, 2 + len(dropouts)):
        return None
    # Stand-ins that tell their order apart.
    given: Any = {linears[0]: torch.sin, norms[0]: torch.atan, **dict.fromkeys(dropouts, torch.clone)}
    own = functools.partial(probing.run_purely, probing.shell_of(module, training=False, _modules=given))
    with probing.in_isolation():
        for leading in ((3,), (2, 3)):
            inputs = [probing.spread_values(*leading, layers[children[linears[0]]]) for _ in range(2)]
            if not probing.agree(own, lambda x, residual: (x.sin() + residual).atan(), inputs):
                return None
    return Parts(linears[0], norms[0], tuple(dropouts))

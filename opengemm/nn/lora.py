"""peft's LoRA layers, whose update is added inside its last product.

peft keeps adapters in f32, and so widens each input and result. Here they are multiplied in bf16, as under autocast.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from opengemm.dispatch.autocast import autocast_type
from opengemm.nn.report import Report
from opengemm.nn.subclassing import Mixin, become, has_hooks, own_class, runs_eagerly
from opengemm.ops.gemm.api import gemm, gemm_dynamic_k


def take(report: Report) -> None:
    kind = getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)
    for module in report.names:
        if own_class(module) is kind and "forward" not in vars(module) and (adapters := _active_adapters(module)):
            become(module, FusedLora)
            for down, up, *_ in adapters:
                report.take(down, "LoRA matrix")
                report.take(up, "LoRA matrix")


class FusedLora(Mixin):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # In f16, an adapter's small gradients would be lost.
        is_usual = not args and not kwargs and runs_eagerly(x) and autocast_type(x) == torch.bfloat16
        adapters = _active_adapters(self) if is_usual else []
        if not adapters or not all(runs_eagerly(x.weight) and not has_hooks(x) for each in adapters for x in each[:2]):
            return super().forward(x, *args, **kwargs)
        base = self.get_submodule("base_layer")(x)
        rows, total = x.bfloat16().reshape(-1, x.shape[-1]), base.reshape(-1, base.shape[-1])
        for down, up, dropout, scaling in adapters:
            narrow = gemm(dropout(rows), down.weight.bfloat16(), out_dtype=torch.bfloat16)
            total = _Updated.apply(total, narrow, up.weight.bfloat16(), scaling)
        return total.view(base.shape)


class _Updated(torch.autograd.Function):
    """`total + scaling * narrow @ up.T`. The gradient of `gemm` would keep `total` for the backward pass."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, narrow: Tensor, up: Tensor, scaling: float) -> Tensor:
        ctx.save_for_backward(narrow, up)
        ctx.scaling = scaling
        return gemm(narrow, up, out_dtype=total.dtype, alpha=scaling, c=total, beta=1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (narrow, up), rounded = ctx.saved_tensors, grad.bfloat16().contiguous()
        options = {"out_dtype": torch.bfloat16, "alpha": ctx.scaling}
        of_narrow = gemm(rounded, up.mT, **options) if ctx.needs_input_grad[1] else None
        of_up = gemm_dynamic_k(rounded.mT, narrow.mT, **options) if ctx.needs_input_grad[2] else None
        return grad, of_narrow, of_up, None


def _active_adapters(layer: Any) -> list[tuple[Any, Any, Module, float]]:
    """Each one's two layers, dropout and factor. None if one is a variant, such as DoRA, or has a bias."""
    names = [] if layer.disable_adapters or layer.merged else [x for x in layer.active_adapters if x in layer.lora_A]
    found = [(layer.lora_A[x], layer.lora_B[x], layer.lora_dropout[x], layer.scaling[x]) for x in names]
    is_plain = all(type(x) is torch.nn.Linear and x.bias is None for each in found for x in each[:2])
    is_plain = is_plain and not any(isinstance(each[3], Tensor) for each in found)
    return found if is_plain and not any(name in layer.lora_variant for name in names) else []

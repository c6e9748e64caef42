"""Functions from the layers of language models, at their sizes. Each takes `rows` tokens."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import opengemm as og

BATCH = 4


class Case(NamedTuple):
    function: Callable[..., object]
    shapes: Callable[[int], list[tuple[int, ...] | int]]  # a whole number stands for labels below it
    frozen: tuple[int, ...] = ()  # the arguments that get no gradient


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]


def _interleaved_gate(both: Tensor) -> Tensor:
    return functional.silu(both[..., ::2]) * both[..., 1::2]


def gelu_mlp(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor) -> Tensor:
    return x + functional.linear(functional.gelu(functional.linear(x, up, up_bias)), down, down_bias)


def gate_and_up(x: Tensor, weight: Tensor) -> Tensor:
    gate, up = functional.linear(x, weight).chunk(2, -1)
    return functional.silu(gate) * up


def squared_relu(x: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x, weight).relu().square()


def output_gate(x: Tensor, weight: Tensor, attended: Tensor) -> Tensor:
    return attended * functional.linear(x, weight).sigmoid()


def projection_norm(x: Tensor, weight: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    hidden = residual + functional.linear(x, weight)
    return _rms_norm(hidden, gain), hidden


def query_norm_rope(x: Tensor, weight: Tensor, gain: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _rotated(_rms_norm(functional.linear(x, weight).unflatten(-1, (-1, 128)), gain), cos, sin)


def head_and_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(x, weight).float(), labels)


def residual_norm(x: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    hidden = x + residual
    return _rms_norm(hidden, 1 + gain), hidden


def modulated_norm(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:]) * (1 + scale[:, None]) + shift[:, None]


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _rotated(q, cos, sin), _rotated(k, cos, sin)


def clamped_gate(both: Tensor) -> Tensor:
    gate, up = both[..., ::2].clamp(max=7.0), both[..., 1::2].clamp(-7.0, 7.0)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def gated_head_norm(x: Tensor, gate: Tensor, gain: Tensor) -> Tensor:
    return _rms_norm(x, gain) * functional.silu(gate)


def capped_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(30 * torch.tanh(logits.float() / 30), labels)


def distillation(student: Tensor, teacher: Tensor) -> Tensor:
    own, target = (functional.log_softmax(logits.float() / 2, -1) for logits in (student, teacher))
    return functional.kl_div(own, target, reduction="batchmean", log_target=True)


SUITE = {
    case.function.__name__: case
    for case in (
        Case(gelu_mlp, lambda m: [(m, 2048), (8192, 2048), (8192,), (2048, 8192), (2048,)]),
        Case(gate_and_up, lambda m: [(m, 2048), (2 * 8192, 2048)]),
        Case(squared_relu, lambda m: [(m, 2048), (8192, 2048)]),
        Case(output_gate, lambda m: [(m, 4096), (4096, 4096), (m, 4096)]),
        Case(projection_norm, lambda m: [(m, 4096), (4096, 4096), (m, 4096), (4096,)]),
        Case(query_norm_rope, lambda m: [(m, 4096), (4096, 4096), (128,), (m, 128), (m, 128)], (3, 4)),
        Case(head_and_loss, lambda m: [(m, 2048), (32000, 2048), 32000]),
        Case(residual_norm, lambda m: [(m, 4096), (m, 4096), (4096,)]),
        Case(modulated_norm, lambda m: [(BATCH, m // BATCH, 3072), (BATCH, 3072), (BATCH, 3072)]),
        Case(rope, lambda m: [(m, 32, 128), (m, 8, 128), (m, 128), (m, 128)], (2, 3)),
        Case(clamped_gate, lambda m: [(m, 2 * 2880)]),
        Case(gated_head_norm, lambda m: [(m, 32, 128), (m, 32, 128), (128,)]),
        Case(capped_loss, lambda m: [(m, 32000), 32000]),
        Case(distillation, lambda m: [(m, 32000), (m, 32000)], (1,)),
    )
}


def _layer(rows: int) -> list[tuple[int, ...] | int]:
    return [(rows, 4096), (4096, 4096), (4096,)]


# Functions that equal one of our operators, with that operator.
BUILT_IN: dict[str, tuple[Case, Callable[..., object]]] = {
    "linear_gelu": (
        Case(lambda x, weight, bias: functional.gelu(functional.linear(x, weight, bias)), _layer),
        lambda x, weight, bias: og.linear(x, weight, bias, "gelu"),
    ),
    "linear_swiglu": (
        Case(lambda x, weight, bias: _interleaved_gate(functional.linear(x, weight, bias)), _layer),
        lambda x, weight, bias: og.linear(x, weight, bias, "swiglu", gate_layout="interleaved"),
    ),
    "addmm": (
        Case(lambda x, weight, c: torch.addmm(c, x, weight.T), lambda m: [(m, 4096), (4096, 4096), (m, 4096)]),
        lambda x, weight, c: og.gemm(x, weight, c=c, beta=1, out_dtype="bf16"),
    ),
    "rms_norm": (
        Case(lambda x, gain: functional.rms_norm(x, gain.shape, gain, 1e-6), lambda m: [(m, 4096), (4096,)]),
        og.rms_norm,
    ),
    "layer_norm": (
        Case(lambda x, *affine: functional.layer_norm(x, (4096,), *affine), lambda m: [(m, 4096), (4096,), (4096,)]),
        og.layer_norm,
    ),
    "softmax": (Case(lambda x: x.softmax(-1), lambda m: [(m, 4096)]), og.softmax),
    "long_softmax": (Case(lambda x: x.softmax(-1), lambda m: [(m, 32000)]), og.softmax),
    "gelu": (Case(functional.gelu, lambda m: [(m, 4096)]), og.gelu),
    "swiglu": (Case(lambda gate, up: functional.silu(gate) * up, lambda m: [(m, 4096)] * 2), og.swiglu),
}


def arguments(case: Case, rows: int, device: str, trains: bool) -> list[Tensor]:
    made = []
    for place, shape in enumerate(case.shapes(rows)):
        if isinstance(shape, int):
            made.append(torch.randint(shape, (rows,), device=device))
            continue
        is_weight = len(shape) == 2 and shape[0] != BATCH and shape == case.shapes(rows + BATCH)[place]
        values = torch.randn(shape, device=device) * (shape[1] ** -0.5 if is_weight else 1)
        made.append(values.bfloat16().requires_grad_(trains and place not in case.frozen))
    return made

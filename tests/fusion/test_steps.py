"""Torch's functions one by one, and the values at which arithmetic is easily got wrong."""

import functools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opengemm as og
from tests.fusion.comparing import assert_agrees

_UNARY = """abs neg exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal square sin cos tan asin acos atan sinh
cosh tanh asinh atanh erf erfc erfinv sigmoid logit sinc frac floor ceil trunc round sign nan_to_num deg2rad"""
_BINARY = "add sub mul div pow atan2 hypot maximum minimum fmax fmin remainder fmod copysign logaddexp xlogy"
_ACTIVATIONS = """ReLU ReLU6 LeakyReLU PReLU RReLU ELU CELU SELU GELU SiLU Mish Softplus Softsign Softshrink Hardshrink
Tanhshrink Hardtanh Hardswish Hardsigmoid LogSigmoid GLU AlphaDropout"""
_LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits cosine_similarity"
STEPS = {
    **{name: lambda x, y, name=name: getattr(torch, name)(0.9 * x.sigmoid()) for name in _UNARY.split()},
    **{name: lambda x, y, name=name: getattr(torch, name)(x.abs() + 0.1, y.abs() + 0.5) for name in _BINARY.split()},
    **{name: lambda x, y, name=name: getattr(F, name)(x, y.sigmoid()) for name in _LOSSES.split()},
    "pools": lambda x, y: (
        F.max_pool1d(x, 3, 2, 1, 2),
        F.avg_pool1d(y, 4, 3, 1, True, False),
        F.adaptive_avg_pool1d(x, 3),
    ),
    "windows": lambda x, y: (
        x.unfold(-1, 4, 2).mean(-1),
        y.unflatten(-1, (-1, 2)).flip(-1),
        x.repeat_interleave(2, -1),
    ),
    "columns": lambda x, y: (x.softmax(0), x.var(0), x.argmin(0), y.T.contiguous(), x.min(), x.T @ y),
    "vectors": lambda x, y: (x @ y[0], x[:, 0] @ y, torch.outer(x[0], y[0]), x[0].softmax(0), x[0].dot(y[0])),
    "ties": lambda x, y: (x.relu().amin(-1), x.clamp(max=0.5).max(), x.clamp(max=0.5).max(-1).values),
    "batches": lambda x, y: torch.addbmm(x[:3, :3], x.view(4, 3, 24), y.view(4, 24, 3), alpha=0.5),
}


def _arguments():
    return torch.randn(2, 12, 24, generator=torch.Generator().manual_seed(0)).unbind()


@pytest.mark.parametrize("name", STEPS)
def test_a_function_is_traced(name, references):
    assert_agrees(STEPS[name], _arguments(), torch.float32, "cpu")


@pytest.mark.parametrize("name", _ACTIVATIONS.split())
def test_an_activation_is_traced(name, references):
    assert_agrees(getattr(nn, name)().eval(), [3 * _arguments()[0]], torch.float32, "cpu")


def test_weight_norm_is_traced(references):
    assert_agrees(nn.utils.parametrizations.weight_norm(nn.Linear(24, 8)), _arguments()[:1], torch.float32, "cpu")


def _all_of(names, x, y):
    return [STEPS[name](x, y) for name in names]


def test_each_pointwise_function_is_right_in_a_kernel(device):
    names = [*_UNARY.split(), *_BINARY.split()]
    for some in (names[::3], names[1::3], names[2::3]):
        assert_agrees(functools.partial(_all_of, some), _arguments(), torch.float32, device, gradients=False)


def _matches_torch(function, *args):
    torch.testing.assert_close(og.fuse(function)(*args), function(*args), equal_nan=True)


def test_integers_and_bools_are_torchs(device):
    def function(x, y, small):
        quotients = x // y, x % y, torch.fmod(x, y), torch.div(x, y, rounding_mode="trunc"), x / y
        bits = x & y, x ^ ~y, x << 2, small + small, small.to(torch.int8), (x > y) | (x == 0), (x * 0.7).long()
        return quotients, bits, x.sum(-1), x.amax(0), (x > y).sum(), (x > 90).any(-1), x.abs().clamp(3, 9) ** 2

    x = torch.arange(-96, 96, device=device).view(12, 16)
    _matches_torch(function, x, (x.flip(0) % 7 - 9).int(), (x * 5).to(torch.uint8))


def test_nan_and_infinity_go_where_they_do_in_torch(device):
    def function(x):
        pointwise = x.relu(), x.clamp(-1, 1), torch.maximum(x, x.roll(8, -1)), x.tanh(), x.sigmoid(), x.isfinite()
        return pointwise, x.amax(-1), x.argmax(-1), x.logsumexp(-1), x[1:].softmax(-1), x.nan_to_num(1, 2, 3)

    x = torch.randn(6, 40, device=device)
    x[0, 5], x[1, 39], x[2], x[3, :33], x[4] = math.inf, math.nan, -math.inf, -math.inf, -3e38
    _matches_torch(function, x)


def test_casts_round_and_numbers_meet_tensors_as_in_torch(device):
    def function(x, tenth):
        rounded = x.half().float() - x, torch.as_tensor(x, dtype=torch.bfloat16).float() - x
        return (
            rounded,
            x.to(torch.float8_e5m2).float(),
            x.clamp(-448, 448).to(torch.float8_e4m3fn).float(),
            tenth == 0.1,
        )

    x = 100 * torch.randn(4, 16, device=device)
    x[0, 0] = math.inf
    _matches_torch(function, x, torch.full((16,), 0.1, device=device).bfloat16())


def test_a_label_that_names_no_element_gives_nan(device):
    labels = torch.tensor([[0], [40], [-1], [39]], device=device)
    picked = og.fuse(lambda x, labels: x.log_softmax(-1).gather(-1, labels))(torch.zeros(4, 40, device=device), labels)
    assert picked.isnan().flatten().tolist() == [False, True, True, False]


def test_a_maximum_is_found_among_the_values_that_its_gradient_compares_with_it(device):
    """They pass through memory in f16, so the kernel that stores them must not take their maximum unrounded."""

    def function(x):
        x = F.avg_pool1d(x, 3, 2, 1)
        return (x * x.square().mean(-1, keepdim=True).rsqrt())[..., 1:].max()

    assert_agrees(function, [torch.randn(77, 1000)], torch.float16, device)

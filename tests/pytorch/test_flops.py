"""FlopCounterMode counts our products and attention as it counts torch's."""

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import opengemm as og

pytestmark = pytest.mark.usefixtures("launches")


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def counted(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


def attention(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return (q @ k.mT).softmax(3) @ v


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes", "of_backward"),
    [
        (og.linear, functional.linear, [(3, 5, 16), (8, 16)], 2),
        (og.gemm, lambda a, b: a @ b.mT, [(3, 5, 16), (3, 8, 16)], 2),
        (og.flash_attn, attention, [(2, 5, 3, 32), (2, 7, 3, 32), (2, 7, 3, 32)], 2.5),
        (lambda *x: og.fused_linear_cross_entropy(*x, torch.arange(5))[0], functional.linear, [(5, 16), (8, 16)], 3),
    ],
)
def test_forward_and_backward(ours, theirs, shapes, of_backward):
    leaves = [ones(*shape).requires_grad_() for shape in shapes]
    forward = counted(theirs, *leaves)
    assert counted(ours, *leaves) == forward > 0
    assert counted(lambda: ours(*leaves).sum().backward()) == forward * (1 + of_backward)


@pytest.mark.parametrize(
    ("call", "multiplications"),
    [
        (lambda: og.gemm(ones(5, 16), ones(3, 8, 16), out=torch.empty(3, 5, 8)), 3 * 5 * 8 * 16),
        (lambda: og.gemm(*[torch.ones(8, 32, dtype=torch.uint8)] * 2, atype="e2m1"), 8 * 8 * 64),
        (lambda: og.linear(ones(5, 128), og.prepare_weight(ones(8, 128))), 5 * 8 * 128),
        (lambda: og.grouped_gemm(ones(5, 16), ones(2, 8, 16), integers(0, 1, 5)), 5 * 8 * 16),
        (lambda: og.flash_attn_varlen(*[ones(5, 2, 32)] * 3, *[integers(0, 1, 5)] * 2), 2 * 17 * 64),
        (
            lambda: og.paged_attn_decode(ones(1, 4, 32), *ones(2, 2, 2, 16, 32), integers([0, 1]), integers(21)),
            21 * 256,
        ),
        (lambda: og.mla_decode(ones(1, 4, 32), ones(1, 4, 8), ones(2, 16, 40), integers([0]), integers(9)), 9 * 4 * 72),
        (lambda: og.mla_decode(ones(1, 2, 4, 32), ones(1, 2, 4, 8), ones(2, 16, 40), integers([0]), integers(9)), 5184),
    ],
)
def test_other_products(call, multiplications):
    assert counted(call) == 2 * multiplications

"""Every branch of GEMM's gradient formula. Each would compile several kernels, so the references stand in for them."""

import functools

import pytest
import torch
from torch.nn import functional

import opengemm as og
from tests.pytorch.test_gradients import assert_gradients, normal

CURVES = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "geglu": lambda x: functional.gelu(x[..., 0::2]) * x[..., 1::2],
    "geglu_tanh": lambda x: functional.gelu(x[..., 0::2], approximate="tanh") * x[..., 1::2],
}
pytestmark = pytest.mark.usefixtures("references")


@pytest.mark.parametrize("activation", CURVES)
def test_activations(activation):
    leaves = [x.float() for x in normal("cpu", (2, 5, 16), (8, 16), 8)]
    curve, layout = CURVES[activation], "interleaved" if "glu" in activation else None
    ours = functools.partial(og.linear, activation=activation, gate_layout=layout)
    # In f32, where the two forms of gelu can be told apart.
    assert_gradients(ours, lambda *x: curve(functional.linear(*x)), leaves, 0.002)


@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 16), (8, 16), (1, 8), (5, 8)),
        ((3, 5, 16), (8, 16), 8, (3, 1, 1)),
        ((3, 5, 16), (1, 8, 16), (3, 1, 8), 8),
        ((1, 5, 16), (3, 8, 16), (3, 8), ()),
        ((3, 70, 16), (3, 8, 16), (1, 8), (3, 70, 8)),
    ],
)
def test_batches_and_broadcasts(shapes):
    def reference(a, b, bias, c):
        return 0.5 * a @ b.mT + 3 * c + (bias[:, None] if bias.ndim == 2 and a.ndim == 3 else bias)

    assert_gradients(
        lambda a, b, bias, c: og.gemm(a, b, bias=bias, c=c, alpha=0.5, beta=3), reference, normal("cpu", *shapes)
    )


def test_constant_factors():
    rows, columns = torch.rand(5, 1), torch.rand(8, 1)
    assert_gradients(
        lambda a, b: og.gemm(a, b, scale_a=rows, scale_b=columns),
        lambda a, b: (rows * a) @ (columns * b).T,
        normal("cpu", (5, 16), (8, 16)),
    )


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("size, factor, alpha, upstream", [(1000, 1e-4, 1, 1e-4), (1, None, 1e-3, 1e5)])
def test_an_f16_gradient_may_pass_outside_its_range_on_the_way(size, factor, alpha, upstream, batch):
    a, b = (torch.full((*batch, rows, 16), size).half().requires_grad_() for rows in (5, 8))
    out = og.gemm(a, b, alpha=alpha, scale_b=factor and torch.tensor(factor))
    out.backward(torch.full_like(out, upstream))
    for leaf, terms in ((a, 8), (b, 5)):
        expected = torch.full_like(leaf, terms * size * (factor or 1) * alpha * upstream)
        torch.testing.assert_close(leaf.grad, expected, rtol=2**-10, atol=2**-24)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "e4m3"])
def test_prepared_weights(format):
    x, weight, bias = normal("cpu", (5, 64), (24, 64), 24)
    weight = og.prepare_weight(weight / 8, format)
    assert_gradients(
        lambda x, bias: og.linear(x, weight, bias, "silu"),
        lambda x, bias: functional.silu(x @ weight.dequantize().double().T + bias),
        [x, bias],
        roundings=3,
    )


def test_no_rows_give_a_zero_gradient():
    x, weight = (each.requires_grad_() for each in normal("cpu", (0, 16), (8, 16)))
    og.linear(x, weight).sum().backward()
    assert x.grad.shape == (0, 16) and torch.equal(weight.grad, torch.zeros_like(weight))


def test_the_weights_gradient_needs_one_kernel_for_many_lengths(launches):
    weight = torch.ones(8, 8).bfloat16().requires_grad_()
    for rows in range(1025, 2048, 37):
        og.linear(torch.ones(rows, 8).bfloat16(), weight).sum().backward()
    assert len({call.problem for name, call, _ in launches if name == "gemm_dynamic_k"}) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_penalty_on_the_inputs_gradient_reaches_the_weight(dtype):
    def slope(product):
        return lambda x, weight: torch.autograd.grad(product(x, weight).square().sum(), x, create_graph=True)[0]

    x, weight = (each.to(dtype) / 4 for each in normal("cpu", (5, 16), (8, 16)))
    assert_gradients(slope(og.linear), slope(functional.linear), [x, weight], roundings=0.5)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has only the older setting")
@pytest.mark.parametrize("setting, value", [("allow_tf32", True), ("fp32_precision", "tf32")])
@pytest.mark.parametrize("compiled", [False, True])
def test_linear_and_its_gradients_take_tf32_when_torch_is_asked_for_it(setting, value, compiled, launches):
    linear = torch.compile(og.linear, fullgraph=True, backend="aot_eager") if compiled else og.linear
    x, weight = (torch.ones(8, 16, requires_grad=True) for _ in range(2))
    linear(x, weight).sum().backward()
    try:
        setattr(torch.backends.cuda.matmul, setting, value)
        linear(x, weight).sum().backward()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert [call.problem.dtype for _, call, _ in launches] == ["f32"] * 3 + ["tf32"] * 3

"""A whole layer of experts, and grouped products, against float64 autograd."""

import functools

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import opengemm as og
from tests.pytorch.test_gradients import assert_gradients, normal

TOKENS, HIDDEN, INNER, EXPERTS, TOP_K = 21, 72, 40, 5, 3
GPT_OSS = {"gate_layout": "interleaved", "gate_limit": 1.0, "up_limit": 1.5, "sigmoid_scale": 1.702, "up_offset": 1.0}


def swiglu(sums):
    gate, up = sums.chunk(2, -1)
    return functional.silu(gate) * up


def clamped(sums):
    gate, up = sums[..., 0::2].clamp(max=1), sums[..., 1::2].clamp(-1.5, 1.5)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def plain_moe(indices, x, gate_up, down, weights, gate_up_bias=None, down_bias=None, curve=swiglu):
    """Every expert takes every token, and a token keeps those that it names."""
    sums = torch.einsum("th,enh->ten", x, gate_up) + (0 if gate_up_bias is None else gate_up_bias)
    results = torch.einsum("tei,ehi->teh", curve(sums), down) + (0 if down_bias is None else down_bias)
    names = indices[..., None] == torch.arange(len(down), device=x.device)
    return (torch.where(names, weights[..., None], 0).sum(1)[..., None] * results).sum(1)


def layer(device, tokens=TOKENS, hidden=HIDDEN, inner=INNER, gates=2):
    shapes = (tokens, hidden), (EXPERTS, gates * inner, hidden), (EXPERTS, hidden, inner), (tokens, TOP_K)
    x, gate_up, down, weights = normal(device, *shapes)
    indices = torch.randint(EXPERTS, (tokens, TOP_K), generator=torch.Generator().manual_seed(0)).to(device)
    return indices, [x, gate_up / 8, down / 8, weights]


def ours(indices, x, gate_up, down, weights, gate_up_bias=None, down_bias=None, **options):
    return og.moe(x, gate_up, down, indices, weights, gate_up_bias=gate_up_bias, down_bias=down_bias, **options)


def assert_layer(indices, leaves, curve=swiglu, **options):
    reference = functools.partial(plain_moe, indices, curve=curve)
    assert_gradients(functools.partial(ours, indices, **options), reference, leaves, roundings=3)


def assert_near(result, expected, error):
    assert result.shape == expected.shape
    assert (result.double() - expected).norm() <= error * expected.norm()


def test_the_kernels_give_the_layer_and_its_gradients(device):
    assert_layer(*layer(device))


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", ["sm_100a", "sm_80"])
def test_so_do_those_of_other_gpus(arch):
    with og.simulator(arch):
        assert_layer(*layer("cpu"))


@pytest.mark.parametrize(
    "change",
    [
        lambda indices: indices.fill_(2),
        lambda indices: indices.masked_fill(indices == 1, -1).masked_fill(indices == 3, EXPERTS).int(),
        lambda indices: indices.masked_fill(indices == 0, 2**40),
    ],
    ids=["one expert", "some name none", "huge"],
)
def test_uneven_routing(quick_device, change):
    indices, leaves = layer(quick_device)
    assert_layer(change(indices), [*leaves, *normal(quick_device, (EXPERTS, 2 * INNER), (EXPERTS, HIDDEN))])


def test_a_slot_that_names_no_expert_passes_no_nan(quick_device):
    indices, leaves = layer(quick_device)
    indices[4] = indices[-1, -1] = -1
    clean = ours(indices, *leaves)
    leaves[0][4] = leaves[3][4] = leaves[3][-1, -1] = torch.nan
    result = ours(indices, *(each.requires_grad_() for each in leaves))
    assert torch.equal(result, clean) and not result[4].any()
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(result.sum(), leaves))


@pytest.mark.parametrize(
    "curve, options",
    [
        (swiglu, {}),
        (lambda x: functional.gelu(x[..., :INNER], approximate="tanh") * x[..., INNER:], {"activation": "geglu_tanh"}),
        (lambda x: x.relu().square(), {"activation": "relu2"}),
    ],
    ids=["swiglu", "geglu_tanh", "relu2"],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_activations_and_layouts(quick_device, curve, options, transposed):
    indices, leaves = layer(quick_device, gates=1 if options.get("activation") == "relu2" else 2)
    if transposed:
        leaves[1:3] = (weight.mT.contiguous().mT for weight in leaves[1:3])
    assert_layer(indices, leaves, curve, **options)


def test_a_clamped_gate_with_biases(quick_device):
    """The sums are exact in bf16, since one that rounds across a limit gains or loses its whole gradient."""
    indices, (x, gate_up, down, weights) = layer(quick_device)
    biases = [each.round() / 4 for each in normal(quick_device, (EXPERTS, 2 * INNER), (EXPERTS, HIDDEN))]
    gate_up = (gate_up.mT.contiguous().mT * 8).round() / 8
    assert_layer(indices, [x.round(), gate_up, down, weights, *biases], clamped, **GPT_OSS)


@pytest.mark.parametrize("options", [{}, GPT_OSS], ids=["halves", "interleaved"])
@pytest.mark.parametrize("transposed", [False, True])
def test_no_weight_or_token_is_copied(launches, options, transposed):
    indices, leaves = layer("cpu")
    if transposed:
        leaves[1:3] = (weight.mT.contiguous().mT for weight in leaves[1:3])
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = ours(indices, *(each.requires_grad_() for each in leaves), **options)
    grads = torch.autograd.grad(result.sum(), leaves)

    assert [grad.stride() for grad in grads] == [leaf.stride() for leaf in leaves]
    products = [call.problem for name, call, _ in launches if "gemm" in name]
    assert len(products) == 6 and not any(each.repack_a or each.repack_b for each in products)
    given = {each.data_ptr() for each in leaves}
    made = [tuple(x.shape) for x in saved if x.is_floating_point() and x.data_ptr() not in given]
    assert made == [(TOKENS * TOP_K, 2 * INNER)]


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4", "e4m3"])
def test_prepared_experts(quick_device, format):
    indices, (x, gate_up, down, weights) = layer(quick_device, inner=64)
    prepared = [og.prepare_weight(each, format) for each in (gate_up, down)]
    for stack, floats in zip(prepared, (gate_up, down), strict=True):
        assert torch.equal(stack.dequantize()[3], og.prepare_weight(floats[3], format).dequantize())
    expected = plain_moe(indices, x.double(), *(each.dequantize().double() for each in prepared), weights.double())
    assert_near(ours(indices, x, *prepared, weights), expected, 2**-7)
    with pytest.raises(RuntimeError, match="no gradient through fp8 or prepared experts"):
        ours(indices, x.requires_grad_(), *prepared, weights).sum().backward()


@pytest.mark.parametrize("per", ["128x128", "row"])
def test_fp8_experts(quick_device, per):
    indices, (x, gate_up, down, weights) = layer(quick_device, hidden=256, inner=256)
    gate_up[:, 256:] *= 16  # so that a gate's factor on an up shows
    stacks = [[og.quantize(each, "e4m3", scale=per) for each in stack] for stack in (gate_up, down)]
    codes, scales = ([torch.stack([expert[part] for expert in stack]) for stack in stacks] for part in (0, 1))
    result = ours(indices, x, *codes, weights, gate_up_scale=scales[0], down_scale=scales[1])
    assert_near(result, plain_moe(indices, *(each.double() for each in (x, gate_up, down, weights))), 0.08)


@pytest.mark.parametrize("tokens", [0, 1])
def test_hardly_any_tokens(quick_device, tokens):
    indices, leaves = layer(quick_device, tokens)
    result = ours(indices, *(each.requires_grad_() for each in leaves))
    assert_near(result, plain_moe(indices, *(each.double() for each in leaves)), 2**-7)
    grad_down = torch.autograd.grad(result.sum(), leaves)[2]
    assert grad_down.flatten(1).any(1).tolist() == [expert in indices for expert in range(EXPERTS)]


def test_leading_dimensions_autocast_and_compiling(quick_device):
    indices, leaves = layer(quick_device)
    expected = ours(indices, *(each.requires_grad_() for each in leaves))
    masters = [each.detach().float().requires_grad_() for each in leaves]

    @torch.compile(fullgraph=True, backend="aot_eager")
    def batched(x, gate_up, down, weights):
        with torch.autocast(quick_device.type, torch.bfloat16):
            return og.moe(x.view(3, 7, -1), gate_up, down, indices.view(3, 7, -1), weights.view(3, 7, -1))

    result = batched(*masters)
    assert torch.equal(result.flatten(0, 1), expected)
    grads = (torch.autograd.grad(y.sum(), xs) for y, xs in ((result, masters), (expected, leaves)))
    assert all(torch.equal(got.bfloat16(), wanted) for got, wanted in zip(*grads, strict=True))


def test_flops_count_the_pairs(references):
    indices, leaves = layer("cpu")
    with FlopCounterMode(display=False) as counter:
        ours(indices, *(each.requires_grad_() for each in leaves)).sum().backward()
    assert counter.get_total_flops() == 18 * TOKENS * TOP_K * HIDDEN * INNER


@pytest.mark.gpu
def test_a_graph_follows_new_routing():
    indices, leaves = layer("cuda")
    leaves = [each.requires_grad_() for each in leaves]

    def step():
        result = ours(indices, *leaves)
        return result.detach(), *torch.autograd.grad(result.sum(), leaves)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    indices.copy_(indices.flip(0) - 1)
    graph.replay()
    assert all(map(torch.equal, replayed, step()))


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"x": lambda x: x.float()}, TypeError, "x must be a tensor of bf16 or f16"),
        ({"gate_up": lambda x: x.mT}, ValueError, r"\[E, 2I, 72\].*Pass \.mT"),
        ({"gate_up": lambda x: x.half()}, TypeError, "gate_up is torch.float16"),
        ({"down": lambda x: x.to(torch.float8_e4m3fn)}, ValueError, "down_scale must be given"),
        ({"down": lambda x: og.prepare_weight(x, dtype="f16")}, TypeError, "give prepare_weight x's dtype"),
        ({"indices": lambda x: x[:, :2]}, ValueError, r"indices is \[21, 2\]"),
        ({"indices": lambda x: x.float()}, TypeError, "indices must be a tensor of int32 or int64"),
        ({"down_bias": lambda _: torch.zeros(HIDDEN)}, ValueError, r"down_bias must be a tensor of \[5, 72\]"),
        ({"activation": lambda _: None}, ValueError, "activation must be one of"),
        ({"gate_layout": lambda _: "pairs"}, ValueError, "gate_layout is 'pairs'"),
        ({"activation": lambda _: "geglu", "up_limit": lambda _: 7}, ValueError, "are for swiglu"),
    ],
)
def test_refusals(launches, change, error, message):
    indices, leaves = layer("cpu")
    given = {"indices": indices, **dict(zip(("x", "gate_up", "down", "weights"), leaves, strict=True))}
    with pytest.raises(error, match=message):
        og.moe(**{**given, **{name: changed(given.get(name)) for name, changed in change.items()}})


@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("dtype, bias_shape", [(torch.bfloat16, (3, 48)), (torch.float16, 48)])
def test_the_gradients_of_grouped_gemm(quick_device, gathers, dtype, bias_shape):
    bounds, rows = [2, 9, 9, 20], torch.arange(23, device=quick_device)
    offsets, gather = rows.new_tensor(bounds).int(), (rows * 5 % 11).int()

    def reference(a, b, bias):
        sums = torch.einsum("mk,enk->emn", a[gather] if gathers else a, b) + bias[..., None, :]
        return (swiglu(sums) * ((offsets[:-1, None] <= rows) & (rows < offsets[1:, None]))[..., None]).sum(0)

    def grouped(a, b, bias):
        options = {"activation": "swiglu", "gate_layout": "halves", "out_dtype": dtype}
        return og.grouped_gemm(a, b, offsets, gather=gather if gathers else None, bias=bias, **options)

    leaves = normal(quick_device, (11 if gathers else 23, 32), (3, 48, 32), bias_shape)
    assert_gradients(grouped, reference, [each.to(dtype) / 2 for each in leaves], roundings=3)


def test_the_gradient_of_a_grouped_products_input_can_be_differentiated_again(references):
    leaves = [torch.randn(shape).bfloat16().requires_grad_() for shape in ((12, 64), (2, 24, 64))]
    offsets = torch.tensor([0, 5, 12], dtype=torch.int32)

    def of_penalty(product, a, b):
        (grad,) = torch.autograd.grad(product(a, b).square().sum(), a, create_graph=True)
        return torch.autograd.grad(grad.double().square().sum(), (a, b))

    found = of_penalty(lambda a, b: og.grouped_gemm(a, b, offsets), *leaves)
    wanted = of_penalty(lambda a, b: torch.cat([a[:5] @ b[0].T, a[5:] @ b[1].T]), *(x.double() for x in leaves))
    assert all((ours - true).norm() < 2**-6 * true.norm() for ours, true in zip(found, wanted, strict=True))

"""The `weight` of a layer that keeps codes: each operation on it is right, or refused by name."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
from torch.nn import functional

import opengemm as og

FORMATS = ["fp8_frozen", "int4", "nvfp4", "mxfp4", "e4m3", "e5m2"]


def quantised(format="int4", device="cpu", dtype=torch.bfloat16):
    model = torch.nn.ModuleDict({"proj": torch.nn.Linear(64, 32, device=device, dtype=dtype)})
    return og.nn.swap_modules(model, format).proj


def error_of(got, wanted):
    return float((got.detach().float() - wanted.detach().float()).norm() / wanted.detach().float().norm())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("format", FORMATS)
def test_it_has_the_shape_type_and_values_of_the_floats(format, dtype):
    original = torch.nn.Linear(70, 9, dtype=dtype)
    weight = og.nn.swap_modules(copy.deepcopy(original), format).weight
    assert (weight.shape, weight.dtype, weight.requires_grad) == ((9, 70), dtype, False)
    assert type(values := weight.dequantize()) is torch.Tensor and 0 < error_of(values, original.weight) < 0.2


READS = [
    lambda w: functional.linear(torch.ones(2, 3, 64, dtype=w.dtype), w),
    lambda w: functional.embedding(torch.tensor([3, 1]), w),
    lambda w: w @ w.T,
    lambda w: torch.einsum("nk,mk->nm", w, w[::2]),
    lambda w: torch.cat([w[3:9, 1::2].t(), w.data.view(64, 32)[32:, :6]]),
    lambda w: w.T.reshape(-1)[5:].clone(),
    lambda w: torch.stack(w.chunk(2, 1)) + w[4, 5].item(),
    lambda w: w[torch.tensor([5, 0])],
    lambda w: w.float().norm(dim=1),
    lambda w: w.to("cpu", torch.float16),
    lambda w: w.type(torch.float64),
    lambda w: w.T.contiguous().mul_(2),
    lambda w: w[None].expand(2, -1, -1).dequantize(),
    lambda w: torch.zeros(32, 64).copy_(w),
    lambda w: torch.zeros_like(w).add_(w),
    lambda w: torch.tensor(w[0].tolist()),
    lambda w: copy.deepcopy(w),
    lambda w: pickle.loads(pickle.dumps(w)),
]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_reading_it_is_reading_its_values(mode):
    weight = quantised().weight
    floats = weight.dequantize().bfloat16()
    for read in READS:
        with mode():
            torch.testing.assert_close(read(weight), read(floats), rtol=0, atol=0)


def test_gradients_pass_through_a_product_with_it():
    weight, x = quantised().weight, torch.randn(3, 64).bfloat16().requires_grad_()
    grads = (torch.autograd.grad(functional.linear(x, each).sum(), x) for each in (weight, weight.clone()))
    torch.testing.assert_close(*grads, rtol=0, atol=0)


WRITES = [
    "w += floats",
    "w.data += floats",
    "w.data = floats",
    "w.data.copy_(floats)",
    "w.detach().mul_(2)",
    "w[3] = 0",
    "w.data[:, :8] = 1",
    "w.T.copy_(floats.T)",
    "w.view(-1)[:5].zero_()",
    "w.reshape(-1).clamp_(0)",
    "w.to(w.dtype).contiguous().neg_()",
    "w.unbind()[2].add_(1)",
    "w[floats > 0] = 0",
    "w.t_()",
    "torch.add(floats, 1, out=w)",
    "torch._foreach_mul_([floats, w], 2)",
    "functional.embedding(torch.tensor([0]), w, max_norm=0.01)",
    "w.view(torch.int16)",
    "w.data_ptr()",
    "w.untyped_storage()",
    "w.requires_grad_()",
    "w.requires_grad = True",
    "torch.nn.Parameter(w)",
    "layer.weight = torch.nn.Parameter(floats)",
    "layer.register_parameter('weight', torch.nn.Parameter(floats))",
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_an_update_is_refused_and_changes_nothing(write, mode):
    layer = quantised("e4m3")
    before = layer.weight.clone()
    with mode(), pytest.raises(RuntimeError, match=r"opengemm refuses .+ of proj, .* og\.nn\.dequantize"):
        exec(write, globals(), {"layer": layer, "w": layer.weight, "floats": torch.randn(32, 64).bfloat16()})
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("format", FORMATS)
def test_new_values_are_quantised_into_the_same_memory(format, references):
    layer, source, x = quantised(format), torch.nn.Linear(64, 32, dtype=torch.bfloat16), torch.randn(4, 64).bfloat16()
    addresses, view = [buffer.data_ptr() for buffer in layer.buffers()], layer.weight.T
    with torch.no_grad():
        layer.weight.copy_(source.weight), layer.bias.copy_(source.bias)
    wanted = og.nn.swap_modules(source, format)
    assert torch.equal(layer(x), wanted(x)) and torch.equal(view, wanted.weight.T)
    assert torch.equal(quantised(format).weight.copy_(layer.weight), wanted.weight)
    torch.nn.init.normal_(layer.weight, std=3)
    assert 2.7 < layer.weight.std() < 3.3
    layer.weight.data.zero_()
    assert not layer.weight.any() and addresses == [buffer.data_ptr() for buffer in layer.buffers()]


@pytest.mark.parametrize("format", ["fp8_frozen", "int4", "nvfp4"])
def test_converting_the_layer_converts_its_type_and_keeps_its_values(format, references):
    layer = quantised(format)
    values, x = layer.weight.dequantize(), torch.randn(4, 64)
    for dtype in (torch.float16, torch.float32, torch.bfloat16):
        for converted in (copy.deepcopy(layer).to(dtype), copy.deepcopy(layer).type(dtype)):
            assert converted.weight.dtype == dtype and torch.equal(converted.weight.dequantize(), values)
            y = converted(x.to(dtype))
            assert y.dtype == dtype and error_of(y, x @ values.T + layer.bias) < 0.04
    assert layer.to("meta").weight.is_meta


@pytest.mark.parametrize("made_in", [torch.float32, torch.float16])
def test_a_layer_takes_any_float_input_with_or_without_autocast(made_in, quick_device):
    layer = quantised("int4", quick_device, made_in).float()
    values, x = layer.weight.dequantize(), torch.randn(16, 64, device=quick_device)
    y = layer(x * 1e6)  # beyond f16's range
    assert y.dtype == torch.float32 and error_of(y, x * 1e6 @ values.T + layer.bias) < 2**-7
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(quick_device.type, dtype):
            y = layer(x)
        assert y.dtype == dtype and error_of(y, x @ values.T + layer.bias) < 2**-7


@pytest.mark.parametrize("format", ["fp8_frozen", "int4"])
def test_our_operators_take_it(format, quick_device):
    layer, x = quantised(format, quick_device), torch.randn(16, 64, device=quick_device).bfloat16()
    assert error_of(og.linear(x, layer.weight), x.float() @ layer.weight.dequantize().T) < 2**-7


def test_the_forward_pass_never_makes_it(monkeypatch, launches):
    layer = quantised()
    monkeypatch.setattr(type(layer.weight), "__new__", None)
    layer(torch.ones(2, 64).bfloat16())
    assert len(launches) == 1


class Parent(torch.nn.Module):
    """Calls its layer, casts to the weight's type as T5 does, and multiplies by it as Mamba does."""

    def __init__(self, format, device="cpu"):
        super().__init__()
        self.proj = quantised(format, device)

    def forward(self, x):
        x = x.to(self.proj.weight.dtype)
        return self.proj(x) + (self.proj.weight @ x.T).T + functional.linear(x[:, :8], self.proj.weight[:, :8])


@pytest.mark.parametrize("format", ["fp8_frozen", "int4"])
def test_a_parent_that_reads_it_compiles_whole(format, quick_device):
    model, x = Parent(format, quick_device), torch.randn(16, 64, device=quick_device, requires_grad=True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        got, wanted = ([y, *torch.autograd.grad(y.sum(), x)] for y in (compiled(x), model(x)))
        torch.testing.assert_close(got, wanted)
        torch.nn.init.normal_(model.proj.weight, std=0.1)


@pytest.mark.parametrize("format, strict", [("int4", False), ("fp8_frozen", True)])
def test_a_parent_that_reads_it_is_exported(format, strict, references):
    model, x, file = Parent(format), torch.randn(16, 64), io.BytesIO()
    torch.export.save(torch.export.export(model, (x,), strict=strict), file)
    torch.testing.assert_close(torch.export.load(file).module()(x), model(x))


def test_a_compiled_update_is_refused_too():
    layer = quantised()
    with pytest.raises(RuntimeError, match="opengemm refuses mul_"):
        torch.compile(lambda: layer.weight.mul_(2), backend="aot_eager")()


def test_an_encoder_layer_in_evaluation_runs_our_kernels(references, launches):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).eval()
    with pytest.warns(og.OpenGemmWarning, match="self_attn"), torch.no_grad():
        og.nn.swap_modules(layer, "int4")(torch.randn(2, 5, 64))
    assert len(launches) == 2


@pytest.mark.parametrize("format", ["fp8_frozen", "int4"])
def test_saved_codes_never_load_as_floats(format):
    state = og.nn.Linear(16, 16, format=format).state_dict()  # whose codes are 16 x 16 in either format
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        torch.nn.Linear(16, 16).load_state_dict(state, strict=False)
    layer = og.nn.Linear(16, 16, format=format)
    with pytest.raises(RuntimeError, match=r"weight_factors is torch\.float16"):
        layer.load_state_dict({**state, "weight_factors": state["weight_factors"].half()})
    assert "weight" in layer.load_state_dict({}, strict=False).missing_keys


def test_dequantize_gives_back_a_float_layer(references):
    layer = quantised()
    values = layer.weight.clone()
    og.nn.dequantize(layer).requires_grad_()(torch.ones(2, 64).bfloat16()).sum().backward()
    assert torch.equal(layer.weight, values) and layer.weight.grad.unique().tolist() == [2]
    assert list(layer.state_dict()) == ["weight", "bias"] and layer.format is None


@pytest.mark.gpu
def test_a_captured_graph_sees_new_values():
    layer, x = quantised().cuda(), torch.randn(16, 64, device="cuda").bfloat16()
    with torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(x)
        layer.weight.copy_(floats := torch.randn(32, 64))
        graph.replay()
        assert torch.equal(y, layer(x)) and error_of(y, x.float() @ floats.cuda().T + layer.bias) < 0.2

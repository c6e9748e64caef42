"""Fused functions under autocast, torch.compile and CUDA graphs, and with our own formats and operators."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import opengemm as og
from tests.fusion.conftest import on


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.scale = nn.Linear(64, 96), nn.LayerNorm(96), 0.5

    def forward(self, x):
        return self.norm(functional.gelu(self.linear(x)) * self.scale + 1) * self.scale


def results(function, module, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y, [x, *module.parameters()], torch.ones_like(y).cumsum(-1) / 96)


def assert_close(found, wanted, tolerance=1e-4):
    assert [x.dtype for x in found] == [x.dtype for x in wanted]
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours - theirs).float().norm() <= tolerance * theirs.float().norm()


def test_autocast_gives_torchs_types(quick_device):
    module, x = Block().to(quick_device), torch.randn(3, 20, 64, device=quick_device)
    fused = og.fuse(module)
    for is_on in (False, True, False):
        with torch.autocast(quick_device.type, torch.bfloat16, is_on):
            found, dtypes = results(fused, module, x), [each.dtype for each in results(module, module, x)]
        assert_close(found, list(map(torch.Tensor.to, results(module, module, x), dtypes)), 0.02 if is_on else 1e-4)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_it_compiles_whole_and_follows_changes(backend, quick_device):
    module = Block().to(quick_device)
    fused = og.fuse(module)
    compiled = torch.compile(lambda x: fused(x.sin()) + 1, backend=backend, fullgraph=True)
    for rows, scale in ((20, 0.5), (21, 0.5), (33, 0.5), (33, 2.0)):
        x, module.scale = torch.randn(rows, 64, device=quick_device), scale
        module.linear = copy.deepcopy(module.linear)
        module.linear.weight.data *= 1.5
        assert_close(results(compiled, module, x), results(lambda x: module(x.sin()) + 1, module, x))


def test_a_compiled_graph_runs_our_kernels_at_any_number_of_rows(launches):
    from torch._dynamo.testing import CompileCounterWithBackend

    counter, counts = CompileCounterWithBackend("aot_eager"), set()
    compiled = torch.compile(og.fuse(Block()), backend=counter, fullgraph=True, dynamic=True)
    for rows in (20, 21, 300):
        launches.clear()
        compiled(torch.randn(rows, 64)).sum().backward()
        assert [name for name, *_ in launches][:2] == ["gemm", "fused_rows"] and launches[0][1].sizes["m"] == rows
        counts.add(counter.frame_count)
    assert len(counts) == 1


@pytest.mark.parametrize("function", [lambda x: x.sum(0) / x.shape[0], lambda x: x.view(len(x), 2, -1).mean(-1)])
def test_a_compiled_function_may_use_its_sizes(function, references):
    compiled = torch.compile(og.fuse(function), backend="aot_eager", fullgraph=True, dynamic=True)
    for x in (torch.randn(20, 64), torch.randn(25, 64), torch.randn(25, 32)):
        torch.testing.assert_close(compiled(x), function(x))


def test_it_is_exported_as_one_operator(references):
    module, x = Block(), torch.randn(20, 64)
    with torch.no_grad():
        program = torch.export.export(og.fuse(module), (x,), dynamic_shapes=(({0: torch.export.Dim("rows", min=2)},),))
    assert "opengemm._fused" in program.graph_module.code and "aten.linear" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x[:7]), module(x[:7]))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_it_can_be_checkpointed(use_reentrant, quick_device):
    module, x = Block().to(quick_device), torch.randn(20, 64, device=quick_device, requires_grad=True)
    checkpoint(og.fuse(module), x, use_reentrant=use_reentrant).square().sum().backward()
    assert_close([x.grad], torch.autograd.grad(module(x).square().sum(), x), 1e-3)


def test_it_runs_in_inference_mode(quick_device):
    with torch.inference_mode():
        module, x = Block().to(quick_device), torch.randn(20, 64, device=quick_device)
        assert_close([og.fuse(module)(x)], [module(x)])


@pytest.mark.gpu
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_cuda_graph_replays_both_passes(is_warm):
    module, x = Block().cuda(), torch.randn(50, 64, device="cuda")
    fused, graph = og.fuse(module), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        results(fused if is_warm else module, module, x)
    with torch.cuda.graph(graph):
        found = results(fused, module, x)
    x.normal_()
    graph.replay()
    assert_close(found, results(module, module, x))


@pytest.mark.gpu
def test_the_hosts_scalars_are_read_at_each_call():
    scale, x = torch.tensor(2.0), torch.ones(4, 8, device="cuda")
    fused = og.fuse(lambda x: x * scale + torch.tensor([1.0] * 8, device=x.device))
    assert [fused(x)[0, 0].item(), fused(x, *scale.fill_(3).new_empty(0))[0, 0].item()] == [3, 4]


@pytest.mark.gpu
def test_its_kernels_are_tuned_and_stored(store, monkeypatch):
    monkeypatch.setenv("OPENGEMM_AUTOTUNE", "1")
    module, x = Block().cuda().bfloat16(), torch.randn(500, 64, device="cuda").bfloat16()
    with torch.no_grad():
        assert_close([og.fuse(module)(x)], [module(x)], 0.02)
        og.fuse(lambda x: x.softmax(-1) * 2)(x)
    assert "fused_gemm" in store.read_text() and "fused_rows" in store.read_text()


def _after(sums):
    return functional.silu(sums[:, :32].float()) * sums[:, 32:] + 1, sums.tanh() * 2


@on("sm_90a", "sm_100a")
@pytest.mark.parametrize("format", ["int4", pytest.param("nvfp4", marks=pytest.mark.exhaustive), "e4m3"])
def test_steps_follow_a_product_with_a_prepared_weight(format, device):
    weight = og.prepare_weight(torch.randn(96, 256, device=device) / 16, format)
    x, bias = torch.randn(9, 256, device=device).bfloat16(), torch.randn(96, device=device).bfloat16()
    fused = og.fuse(lambda x, weight: (og.linear(x, weight, bias, "gelu") * 2).tanh())
    wanted = (functional.gelu(x.float() @ weight.dequantize().T + bias) * 2).tanh()
    assert_close([fused(x, weight).float()], [wanted], 0.005)
    assert len(fused.kernels(x, weight)) == 1


@pytest.mark.parametrize("layout", ["halves", "interleaved"])
def test_a_gated_product_keeps_its_layout_and_has_its_gradients(layout, references):
    def function(x, weight):
        return og.linear(x, weight, activation="swiglu", gate_layout=layout).tanh()

    args = [(torch.randn(rows, 64) / 4).bfloat16().requires_grad_() for rows in (9, 48)]
    results = [each(*args) for each in (og.fuse(function), function)]
    found, wanted = ([y.float(), *(g.float() for g in torch.autograd.grad(y.sum(), args))] for y in results)
    assert_close(found, wanted, 0.02)


@on("sm_100a", "sm_120")
@pytest.mark.parametrize(
    "format",
    ["e4m3", "mxfp8", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("s8", "nvfp4", "e3m2", "tf32"))],
)
def test_steps_follow_a_product_in_any_format(format, device):
    from opengemm.ops.gemm.op import GEMM

    call = GEMM.call_for("sm_100a", format, (40, 64, 256), **{"scales": "row"} if format in ("e4m3", "s8") else {})
    operands = GEMM.random_inputs(call, torch.Generator(device).manual_seed(0))
    fused = og.fuse(lambda operands: _after(og.gemm(**operands, atype=format, out_dtype="f32")))
    assert_close(fused(operands), [x.float() for x in _after(GEMM.reference(call, operands)["out"])], 0.002)


def test_our_own_layers_and_operators_are_traced(references):
    linear = og.nn.swap_modules(nn.Sequential(nn.Linear(128, 64)).bfloat16(), "int4")
    weight = torch.rand(64).bfloat16().requires_grad_()

    def function(x):
        return og.rms_norm(og.gelu(linear(x)), weight) * 2

    x = torch.randn(20, 128).bfloat16()
    holder = nn.ParameterList([])
    assert_close(results(og.fuse(function), holder, x), results(function, holder, x), 0.03)
    assert [kernel.kind for kernel in og.fuse(function).kernels(x)] == ["product", "rows"]

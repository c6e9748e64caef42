"""torch.compile, torch.export and CUDA graphs."""

import pytest
import torch
import torch._dynamo

import opengemm as og
from tests.cases import name_of
from tests.pytorch.calls import EVERY_OPERATOR, assert_same, flat


@pytest.mark.parametrize("example", EVERY_OPERATOR, ids=name_of)
def test_every_operator_is_traced_whole(example, launches):
    """opcheck takes it from there, with dynamic sizes."""
    ours, theirs = example.inputs(), example.inputs()
    compiled = torch.compile(example.function, fullgraph=True, backend="eager")
    assert_same(compiled(**ours, **example.options), example(theirs))
    assert_same(list(ours.values()), list(theirs.values()))


def test_given_outputs_are_written(launches):
    def step(x, weight, out, losses):
        og.rms_norm(x, weight, out=x)
        normed, _ = og.rms_norm_residual(x, x, weight, residual_out=out)
        og.fused_linear_cross_entropy(normed, out, torch.arange(len(x)), losses=losses)
        return og.global_grad_norm([x, out], out=losses[0])

    ours, theirs = ([torch.ones(8, 64), torch.ones(64), torch.zeros(8, 64), torch.zeros(8)] for _ in range(2))
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same([compiled(*ours), *ours], [step(*theirs), *theirs])


def block(x, norm, up, down, cache, positions):
    hidden = og.linear(og.rms_norm(x, norm), up, activation="swiglu", gate_layout="interleaved")
    q = og.rope(hidden.view(1, -1, 1, 64), positions=positions)
    mixed = og.flash_attn(q, q, q, causal=True).view(-1, 64)
    og.add_residual_(cache, mixed.detach())
    return og.cross_entropy(og.linear(mixed, down), positions)


def block_inputs(rows, device="cpu"):
    generator = torch.Generator().manual_seed(rows)
    shapes = (rows, 64), (64,), (128, 64), (64, 64), (rows, 64)
    *learned, cache = (torch.randn(shape, generator=generator).to(device, torch.bfloat16) / 4 for shape in shapes)
    return *(x.requires_grad_() for x in learned), cache, torch.arange(rows, device=device)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_m_forward_and_backward(launches):
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for rows in (5, 19, 64, 300):
        ours, theirs = block_inputs(rows), block_inputs(rows)
        for tensor in (ours[0], *ours[4:]):
            torch._dynamo.mark_dynamic(tensor, 0)
        results = []
        for function, inputs in ((compiled, ours), (block, theirs)):
            losses = function(*inputs)
            results.append([losses, inputs[4], *torch.autograd.grad(losses.sum(), inputs[:4])])
        assert_same(*results)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_sizes_that_are_derived_from_m_stay_dynamic(launches):
    def quantised(x, indices, weight, position):
        ids, _ = og.compute_permutation(indices, 4)
        codes, scales = og.quantize_blocked(og.permute(x, ids, 2), "mxfp8")
        turned = og.rope(x.view(-1, 2, 64), offset=position)
        return og.gemm(codes, codes, scales, scales), *og.quantize_fp8(x, "1x128"), og.linear(x, weight), turned

    weight = og.prepare_weight(torch.randn(32, 128))
    compiled = torch.compile(quantised, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (70, 131, 300):
        inputs = torch.randn(rows, 128).bfloat16(), torch.randint(4, (rows, 2)), weight, rows + 3
        assert_same(compiled(*inputs), quantised(*inputs))


def test_a_number_of_rows_that_depends_on_data(launches):
    def chosen(x, mask):
        return og.linear(og.rms_norm(x[mask], x[0]), x)

    x, mask = torch.randn(8, 64).bfloat16(), torch.arange(8) % 3 > 0
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same(torch.compile(chosen, fullgraph=True, backend="aot_eager")(x, mask), chosen(x, mask))


def test_a_config_reaches_the_kernel(launches):
    config = {"threads": 64, "slots": 2}
    torch.compile(lambda x: og.silu(x, config=config), fullgraph=True, dynamic=True, backend="aot_eager")(torch.ones(8))
    assert [given for _, _, given in launches] == [config]


def test_two_draws_are_not_merged_into_one(launches):
    def twice(logits, weight):
        return og.sample(logits), og.sample(logits), og.silu(weight)

    torch.compile(twice, fullgraph=True, backend="aot_eager")(torch.ones(4, 8), torch.ones(8, requires_grad=True))
    assert [name for name, _, _ in launches].count("sample") == 2


def test_inductor_runs_the_real_kernels_and_keeps_a_mutation(device):
    def step(x, weight, total):
        og.add_residual_(total, og.rms_norm(x, weight))
        return og.rms_norm(total, weight)

    compiled = torch.compile(step, fullgraph=True)
    for rows in (19, 23):
        x, weight, total = (torch.randn(shape, device=device).bfloat16() for shape in ((rows, 264), 264, (rows, 264)))
        torch._dynamo.mark_dynamic(x, 0), torch._dynamo.mark_dynamic(total, 0)
        copy = total.clone()
        assert_same([compiled(x, weight, total), total], [step(x, weight, copy), copy])


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_m(strict, launches):
    model = torch.nn.Sequential(og.nn.RMSNorm(64), og.nn.Linear(64, 32), og.nn.Linear(32, 16, format="int4")).bfloat16()
    x, rows = torch.randn(2, 9, 64).bfloat16(), torch.export.Dim("rows", min=2)
    program = torch.export.export(model, (x[:, :5].contiguous(),), dynamic_shapes=({1: rows},), strict=strict)
    assert_same(program.module()(x), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_training_step_in_a_cuda_graph(compiled):
    function, inputs = torch.compile(block, fullgraph=True) if compiled else block, block_inputs(64, "cuda")

    def step():
        losses = function(*inputs)
        return [losses.detach(), *torch.autograd.grad(losses.sum(), inputs[:4])]

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = step()
    with torch.no_grad():
        inputs[0].copy_(torch.randn_like(inputs[0]))
    graph.replay()
    assert_same(captured, step())


@pytest.mark.gpu
@pytest.mark.parametrize("tunes", ["0", "1"])
def test_reduce_overhead_mode(tunes, monkeypatch):
    monkeypatch.setenv("OPENGEMM_AUTOTUNE", tunes)
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):
            assert_same(flat(compiled(*block_inputs(64, "cuda"))), block(*block_inputs(64, "cuda")))

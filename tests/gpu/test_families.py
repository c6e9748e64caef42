"""The declared operators at sizes, and in graphs, that the simulator cannot do."""

import functools
import math

import pytest
import torch

import opengemm as og
from opengemm.runtime.plan import build_plan
from opengemm.spec.gpu import gpu_of
from opengemm.verify.trial import Trial
from tests.cases import name_of
from tests.declared_cases import ALL_OPTIONS, PLAIN, row
from tests.families.test_cases import fault_of
from tests.gpu.test_launch import captured

DEVICE = torch.device("cuda", 0)
WIDE = [row(name, "bf16", "150x150016") for name in ("softmax", "cross_entropy", "argmax", "rms_norm")]
WIDE += [row("sample", "bf16", "64x128256", "top_k=50 top_p=0.9"), row("layer_norm_backward", "bf16", "999x16384")]
WIDE += [row("prefix_sum", "f32", "33554467x1"), row("conv2d", "f32", "2049x4100x3x1")]
WIDE += [row(name, "bf16", "4099x4099x8x2x128x2", "causal=true") for name in ("flash_attn", "flash_attn_backward")]
WIDE += [
    row(name + way, "bf16", shape, f"{ALL_OPTIONS} causal=true window_size=1023:0")
    for name, shape in (("flash_attn", "4099x4099x8x2x80x2"), ("flash_attn_varlen", "9001x9001x8x2x128x6"))
    for way in ("", "_backward")
]
WIDE += [
    row("paged_attn_decode", "bf16", "2x2048x16x32x8x128x4096"),
    row("mla_decode", "bf16", "9x64x64x128x512x64x576"),
]
WIDE += [row(name, "bf16", "2050x16x8x128x128x1x0") for name in ("gated_delta_rule", "kda")]


@pytest.mark.parametrize("case", PLAIN, ids=name_of)
def test_more_rows_than_a_grids_second_axis_holds(case):
    sizes = {**case.op.sizes, case.op.size_names[0]: 70001}
    if "chunks" in sizes:
        sizes["chunks"] = math.ceil(70001 / 64)
    assert fault_of(case._replace(shape=tuple(sizes.values())), DEVICE) is None


@pytest.mark.parametrize("case", WIDE, ids=name_of)
def test_every_candidate_at_a_models_sizes(case):
    call = case.call()
    trial = Trial(case.op, call, DEVICE)
    for config in case.op.kernel_for(call.problem).candidates(call.problem, gpu_of(DEVICE)):
        assert trial.fault_of(functools.partial(build_plan(case.op, call, config).run, call)) is None, config


LAST_ROWS = {
    "map": og.silu,
    "row": og.softmax,
    "rope": lambda x: og.rope(x.unflatten(1, (64, 128)), positions=x.new_full((1,), 9, dtype=torch.int32)),
    "move": lambda x: og.extract_head(x, 2, 1),
    "transpose": lambda x: og.transpose(x).T,
    "tiles": lambda x: og.quantize_fp8(x, "1x128")[0].view(torch.uint8),
    "convolution": lambda x: og.conv2d(x, x.new_ones(1, 1)),
}


@pytest.mark.parametrize("skeleton", LAST_ROWS)
@pytest.mark.parametrize("shape, stride", [((262147, 8192), 8192), ((3, 8192), 2**30 + 256)])
def test_offsets_past_two_to_the_31(skeleton, shape, stride):
    x = torch.empty_strided(shape, (stride, 1), dtype=torch.bfloat16, device=DEVICE).normal_()
    torch.testing.assert_close(LAST_ROWS[skeleton](x)[-3:], LAST_ROWS[skeleton](x[-3:].contiguous()))


def test_a_reduction_and_a_scan_past_two_to_the_31():
    x = torch.zeros(2**31 + 8, dtype=torch.bfloat16, device=DEVICE)
    x[5], x[-2] = 3, 4
    assert (og.l2_norm(x).item(), og.prefix_sum(x)[-3:].tolist()) == (5, [3, 7, 7])


def test_chunked_operators_past_two_to_the_31():
    q, k, v = (
        torch.empty_strided((3, 70, 1, 64), (2**30 + 256, 64, 64, 1), dtype=torch.bfloat16, device=DEVICE).normal_(
            std=0.1
        )
        for _ in range(3)
    )
    g, beta = -torch.rand(3, 70, 1, device=DEVICE), torch.rand(3, 70, 1, device=DEVICE).bfloat16()
    close_together = og.gated_delta_rule(q.contiguous(), k.contiguous(), v.contiguous(), g, beta)
    torch.testing.assert_close(og.gated_delta_rule(q, k, v, g, beta), close_together, rtol=0, atol=0)


def test_a_graph_draws_afresh_on_each_replay():
    logits, state = torch.zeros(1, 64, device=DEVICE), torch.tensor([7, 0], device=DEVICE)
    for sample in (lambda: og.sample(logits, state=state), lambda: og.sample(logits)):
        sample()
        graph, token = captured(sample)
        assert len({graph.replay() or token.item() for _ in range(200)}) > 50


def test_a_graph_reads_positions_from_the_device():
    k, position = torch.randn(1, 2, 64, device=DEVICE), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    cache = torch.zeros(1, 2, 5, 64, device=DEVICE)

    def step():
        og.kv_cache_scatter_(cache, og.rope(k, positions=position), position)

    step()
    graph, _ = captured(step)
    for _ in range(4):
        position += 1
        graph.replay()
    assert torch.equal(cache[0].transpose(0, 1), og.rope(k.repeat(5, 1, 1)))

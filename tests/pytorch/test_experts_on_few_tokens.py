"""A layer of experts on so few tokens that it sorts nothing, against float64."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import opengemm as og
from tests.pytorch.test_experts import (
    EXPERTS,
    GPT_OSS,
    HIDDEN,
    INNER,
    assert_near,
    clamped,
    layer,
    ours,
    plain_moe,
)
from tests.pytorch.test_gradients import normal

FEW, SORTED = ["moe_up", "moe_down"], ["compute_permutation", "grouped_gemm", "grouped_gemm", "combine"]


def doubles(*tensors):
    return [(each.dequantize() if isinstance(each, og.QuantizedWeight) else each).double() for each in tensors]


@pytest.mark.parametrize("format", ["bf16", "int4", "mxfp4", "nvfp4", "e4m3"])
def test_each_format(device, format):
    indices, (x, *stacks, weights) = layer(device, tokens=1, inner=64)
    stacks = stacks if format == "bf16" else [og.prepare_weight(each, format) for each in stacks]
    assert_near(ours(indices, x, *stacks, weights), plain_moe(indices, *doubles(x, *stacks, weights)), 2**-7)


def test_a_clamped_gate_with_biases_and_a_slot_that_names_no_expert(quick_device):
    indices, leaves = layer(quick_device, tokens=1)
    leaves += normal(quick_device, (EXPERTS, 2 * INNER), (EXPERTS, HIDDEN))
    indices[0, 1], leaves[3][0, 1] = 2**40, torch.nan
    assert_near(ours(indices, *leaves, **GPT_OSS), plain_moe(indices, *doubles(*leaves), curve=clamped), 2**-7)


@pytest.mark.parametrize("per, inner", [("128x128", 256), ("128x128", 128), ("row", 256), ("tensor", 128)])
def test_fp8_experts_take_the_tokens_unrounded(quick_device, per, inner):
    indices, (x, gate_up, down, weights) = layer(quick_device, tokens=1, hidden=256, inner=inner)
    gate_up[:, inner:] *= 16  # so that a gate's factor on an up shows
    stacks = [[og.quantize(each, "e4m3", scale=per) for each in stack] for stack in (gate_up, down)]
    codes = [torch.stack([expert[0] for expert in stack]) for stack in stacks]
    scales = [torch.stack([torch.atleast_2d(expert[1]) for expert in stack]) for stack in stacks]
    values = [
        each.double() * torch.kron(by, by.new_ones(1, each.shape[1] // by.shape[1], each.shape[2] // by.shape[2]))
        for each, by in zip(codes, scales, strict=True)
    ]
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    result = compiled(indices, x, *codes, weights, gate_up_scale=scales[0], down_scale=scales[1])
    assert_near(result, plain_moe(indices, x.double(), *values, weights.double()), 2**-7)


def off_by_one(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@pytest.mark.parametrize("place", [0, 2], ids=["x", "down"])
def test_a_tensor_that_starts_anywhere(device, place):
    indices, leaves = layer(device, tokens=1)
    expected = ours(indices, *leaves)
    leaves[place] = off_by_one(leaves[place])
    assert torch.equal(ours(indices, *leaves), expected)
    assert torch.equal(torch.compile(ours, fullgraph=True, backend="aot_eager")(indices, *leaves), expected)


@pytest.mark.parametrize("strict", [False, True])
def test_one_exported_graph_serves_any_number_of_tokens(references, strict):
    indices, (x, gate_up, down, weights) = layer("cpu", tokens=12)
    stacks = [each.repeat(20, 1, 1) for each in (gate_up, down)]

    class Layer(torch.nn.Module):
        def forward(self, x, indices, weights):
            return og.moe(x, *stacks, indices, weights)

    sizes = ({0: torch.export.Dim("tokens", min=2, max=4096)},) * 3
    program = torch.export.export(Layer(), (x, indices, weights), dynamic_shapes=sizes, strict=strict).module()
    expected = plain_moe(indices[:3], *doubles(x[:3], gate_up, down, weights[:3]))
    assert_near(program(x[:3], indices[:3], weights[:3]), expected, 2**-7)


@pytest.mark.parametrize("shape", [(EXPERTS, 256), (EXPERTS, 1, 2)])
def test_factors_of_a_wrong_shape_are_refused_as_for_many_tokens(launches, shape):
    indices, (x, gate_up, down, weights) = layer("cpu", tokens=1, hidden=256, inner=128)
    with pytest.raises(ValueError, match=r"\[256, 1\] for a factor per row"):
        ours(indices, x, gate_up.to(torch.float8_e4m3fn), down, weights, gate_up_scale=torch.ones(shape))


@pytest.mark.parametrize(
    "tokens, experts, change, kernels",
    [
        (1, 3, {}, FEW),
        (8, 96, {}, FEW),
        (8, 95, {}, SORTED),
        (9, 512, {}, SORTED),
        (1, 5, {"down": lambda x: x.mT.contiguous().mT}, SORTED),
        (1, 5, {"down": lambda x: og.prepare_weight(x, group_size=8)}, SORTED),
    ],
)
def test_which_kernels_run(launches, tokens, experts, change, kernels):
    indices, (x, gate_up, down, weights) = layer("cpu", tokens)
    given = {"x": x, "gate_up": gate_up[:1].repeat(experts, 1, 1), "down": down[:1].repeat(experts, 1, 1)}
    given |= {name: changed(given[name]) for name, changed in change.items()}
    og.moe(**given, indices=indices, weights=weights)
    assert [name for name, *_ in launches] == kernels


def test_flops_count_the_pairs(references):
    indices, leaves = layer("cpu", tokens=1)
    with FlopCounterMode(display=False) as counter:
        ours(indices, *leaves)
    assert counter.get_total_flops() == 6 * indices.numel() * HIDDEN * INNER


@pytest.mark.parametrize("format", ["bf16", "int4"])
def test_compiling(quick_device, format):
    indices, (x, *stacks, weights) = layer(quick_device, tokens=1)
    stacks = stacks if format == "bf16" else [og.prepare_weight(each, format) for each in stacks]
    compiled = torch.compile(lambda x: ours(indices, x, *stacks, weights), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), ours(indices, x, *stacks, weights))

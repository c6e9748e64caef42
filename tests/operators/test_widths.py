"""Tiles whose width each launch chooses."""

import dataclasses
import random

import pytest
import torch

import opengemm as og
from opengemm.ops.gemm.sm90.widths import as_launched
from tests.cases import gemm
from tests.exact import assert_same, integers, product

WIDE = {"block_m": 64, "block_n": 128, "stages": 6, "multipliers": 1}  # one CTA fills an SM
DECODING = {"block_m": 96, "block_n": 128, "stages": 3, "swap_ab": True, "fused_decode": True, "wgmma": True}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


@pytest.mark.parametrize(
    "config, rows, sms, blocks", [(WIDE, 70, 8, 6), (WIDE, 70, 10, 6), (WIDE, 30, 6, 3), (DECODING, 90, 9, 3)]
)
def test_narrower_tiles_take_idle_sms_and_give_the_same_bits(config, rows, sms, blocks, grids):
    a, b, bias = noise(rows, 136), noise(376, 136), noise(376)
    b = og.prepare_weight(b) if config is DECODING else b
    guarded = torch.ones(rows + 2, 392, dtype=torch.bfloat16)
    with og.simulator("sm_90a", sms=sms):
        fixed = og.gemm(a, b, bias=bias, out_dtype="bf16", config=config)
        og.gemm(a, b, out=guarded[1:-1, 8:-8], bias=bias, config={**config, "widths": 5})
    assert grids == [blocks, sms]
    assert_same(guarded, torch.nn.functional.pad(fixed, (8, 8, 1, 1), value=1))


@pytest.mark.parametrize("cluster", ["cluster_m=2", "cluster_n=2"])
def test_tiles_of_two_widths_cover_any_m_as_the_cost_model_expects(cluster, grids):
    knobs = f"block_m=96 block_n=64 stages=10 multipliers=1 swap_ab=true tma_store=true widths=4 {cluster}"
    case, draw = gemm("bf16", 136, 16, knobs), random.Random(cluster)
    for rows in (1, 48, 49, 96, 97, *(draw.randrange(100, 700) for _ in range(12))):
        clusters, a, b = draw.randrange(1, 9), integers(rows, 16), integers(136, 16)
        guarded = torch.ones(rows + 40, 144)
        with og.simulator("sm_90a", sms=2 * clusters):
            og.gemm(a, b, out=guarded[:rows, :136], config=dataclasses.asdict(case.config))
        assert_same(guarded, torch.nn.functional.pad(product(a, b), (0, 8, 0, 40), value=1))
        patches = as_launched(dataclasses.replace(case.problem, m=rows), case.config, clusters)[1]
        assert grids[-1] == 2 * -(-patches // -(-patches // clusters))


@pytest.mark.parametrize(
    "knobs",
    [
        "block_m=128 block_n=64 multipliers=1 swap_ab=true tma_store=true cluster_m=2",
        "block_m=128 block_n=64 alternate=true swap_ab=true tma_store=true",
        "block_m=128 block_n=64 multipliers=1 swap_ab=true split_k=2",
        "block_m=64 block_n=128 multipliers=1 split_k=2 cluster_m=2",
    ],
)
def test_the_deeper_ring_of_narrow_tiles_goes_round_many_times(knobs):
    case = gemm("bf16", 168, 64 * 19, f"{knobs} stages=3 widths=7")
    for rows, sms in ((20, 4), (70, 16), (150, 4)):
        a, b = integers(rows, 64 * 19), integers(168, 64 * 19)
        with og.simulator("sm_90a", sms=sms):
            assert_same(og.gemm(a, b, config=dataclasses.asdict(case.config)), product(a, b))

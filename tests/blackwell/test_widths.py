"""Blackwell's tiles whose width each launch chooses."""

import pytest
import torch

import opengemm as og
from tests.blackwell.running import exact_result
from tests.cases import gemm
from tests.exact import assert_same
from tests.sampling import sampled

WIDE, TALL = "block_m=128 block_n=256 stages=4", "block_m=128 block_n=128 stages=4 swap_ab=true"
PAIR = "cluster_m=2 pair=true"
DECODING = {"block_m": 96, "block_n": 128, "stages": 3, "swap_ab": True, "fused_decode": True}

# The format, M, N, the config, and the GPU's SMs. At the full width, fewer than these would have a tile.
NARROWED = {
    "a pair": ("bf16", 200, 616, f"{WIDE} {PAIR} widths=8 launch_control=true prefetch=2", 8),
    "one CTA": ("e4m3", 70, 520, f"{WIDE} widths=8 stream_b=true", 4),
    "slices of a pair": ("s8", 500, 360, f"{WIDE} cluster_m=4 pair=true widths=5", 12),
    "slices of one CTA": ("tf32", 130, 600, f"{WIDE} cluster_m=2 widths=8", 8),
    "split K": ("f16", 70, 400, f"{WIDE} split_k=2 widths=8", 6),
    "swapped": ("bf16", 217, 200, f"{TALL} cluster_n=2 pair=true widths=5", 6),
    "scales from the middle of an atom": ("nvfp4", 200, 728, f"{WIDE} {PAIR} storers=8 widths=3", 8),
    "swapped scales": ("mxfp8", 150, 100, f"{TALL} widths=2", 3),
}


@pytest.mark.parametrize("name", sampled(NARROWED))
def test_narrower_tiles_take_idle_sms(name, grids):
    dtype, m, n, config, sms = NARROWED[name]
    case = gemm(dtype, n, 576, config, arch="sm_100a")
    with og.simulator("sm_100a", sms=sms):
        assert_same(*exact_result(case, m))
    assert grids == [sms]


@pytest.mark.exhaustive
def test_staggered_accumulators_serve_several_rounds_of_narrow_tiles(grids):
    config = "block_m=128 block_n=256 stages=3 storers=8 widths=2 launch_control=true"
    case = gemm("nvfp4", 1112, 512, config, arch="sm_100a")
    with og.simulator("sm_100a", sms=2):
        assert_same(*exact_result(case, 100))
    assert grids == [6]


@pytest.mark.parametrize(
    ("config", "rows", "sms", "blocks"),
    [
        pytest.param({"block_m": 128, "block_n": 128, "stages": 6}, 70, 5, 3, marks=pytest.mark.exhaustive),
        (DECODING, 90, 9, 3),
        ({**DECODING, "cluster_n": 2, "pair": True}, 70, 12, 4),
    ],
)
def test_they_give_the_same_bits_and_write_nothing_else(config, rows, sms, blocks, grids):
    draw = torch.Generator().manual_seed(0)
    a, b, bias = (torch.randn(shape, generator=draw).bfloat16() for shape in ((rows, 136), (376, 136), (376,)))
    b = og.prepare_weight(b) if config.get("fused_decode") else b
    guarded = torch.ones(rows + 2, 392, dtype=torch.bfloat16)
    with og.simulator("sm_100a", sms=sms):
        fixed = og.gemm(a, b, bias=bias, out_dtype="bf16", config=config)
        og.gemm(a, b, out=guarded[1:-1, 8:-8], bias=bias, config={**config, "widths": 5})
    assert grids == [blocks, sms]
    assert_same(guarded, torch.nn.functional.pad(fixed, (8, 8, 1, 1), value=1))

"""The portable kernel's tiles, whose rows of A each launch chooses."""

import pytest
import torch

import opengemm as og
from opengemm.ops.gemm.op import GEMM
from opengemm.spec.gpu import typical_gpu
from tests.exact import assert_same
from tests.operators.test_widths import noise

PLAIN = {"block_m": 128, "block_n": 64, "stages": 3}
DECODING = {**PLAIN, "block_m": 64, "warps_m": 1, "swap_ab": True, "fused_decode": True, "warps_n": 4}


@pytest.mark.parametrize(
    "config, rows, sms, blocks",
    [
        *((PLAIN, rows, 9, blocks) for rows, blocks in ((1, 3), (49, 3), (96, 3), (97, 6), (193, 9), (289, 9))),
        (PLAIN, 97, 3, 3),
        *((DECODING, rows, 9, blocks) for rows, blocks in ((47, 3), (49, 6), (97, 9), (145, 9))),
        (DECODING, 49, 3, 3),
    ],
)
def test_short_tiles_take_idle_sms_and_give_the_same_bits(config, rows, sms, blocks, grids):
    a, b, bias = noise(rows, 328), noise(184, 328), noise(184)
    b = og.prepare_weight(b) if config is DECODING else b
    guarded = torch.ones(rows + 2, 200, dtype=torch.bfloat16)
    with og.simulator("sm_80", sms=sms):
        whole = og.gemm(a, b, bias=bias, out_dtype="bf16", config=config)
        og.gemm(a, b, out=guarded[1:-1, 8:-8], bias=bias, config={**config, "short_tiles": True})
    assert grids[-1] == blocks
    assert_same(guarded, torch.nn.functional.pad(whole, (8, 8, 1, 1), value=1))


@pytest.mark.parametrize("dtype", ["bf16", "bf16xint4"])
@pytest.mark.parametrize("m, shortens", [(600, True), (16384, False)])
def test_only_a_product_of_few_tiles_compiles_short_ones(dtype, m, shortens):
    problem = GEMM.call_for("sm_80", dtype, (m, 4096, 4096)).problem
    assert GEMM.kernel_for(problem).candidates(problem, typical_gpu("sm_80"))[0].short_tiles == shortens

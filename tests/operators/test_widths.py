"""Tiles whose width each launch chooses."""

import pytest
import torch

import opengemm as og
from opengemm.sim.host.device import Kernel
from tests.exact import assert_same

WIDE = {"block_m": 64, "block_n": 128, "stages": 6, "multipliers": 1}  # one CTA fills an SM
DECODING = {"block_m": 96, "block_n": 128, "stages": 3, "swap_ab": True, "fused_decode": True, "wgmma": True}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


@pytest.mark.parametrize(
    "config, rows, sms, blocks", [(WIDE, 70, 8, 6), (WIDE, 70, 10, 6), (WIDE, 30, 6, 3), (DECODING, 90, 9, 3)]
)
def test_narrower_tiles_take_idle_sms_and_give_the_same_bits(config, rows, sms, blocks, monkeypatch):
    a, b, bias = noise(rows, 136), noise(376, 136), noise(376)
    b = og.prepare_weight(b) if config is DECODING else b
    launches, accept = [], Kernel.accept
    monkeypatch.setattr(Kernel, "accept", lambda *args: launches.append(accept(*args)) or launches[-1])
    guarded = torch.ones(rows + 2, 392, dtype=torch.bfloat16)
    with og.simulator("sm_90a", sms=sms):
        fixed = og.gemm(a, b, bias=bias, out_dtype="bf16", config=config)
        og.gemm(a, b, out=guarded[1:-1, 8:-8], bias=bias, config={**config, "widths": 5})
    assert [launch.grid[0] for launch in launches] == [blocks, sms]
    assert_same(guarded, torch.nn.functional.pad(fixed, (8, 8, 1, 1), value=1))

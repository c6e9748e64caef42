"""Runs each row of the table in docs/adapters.md."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import opengemm as og
from tests.adapters.kernel_set_uses import turned
from tests.conftest import ROOT
from tests.sampling import sampled

CALLS = dict(re.findall(r"^\| `(\w+)Kernel` \| `(.+)` \|$", (ROOT / "docs" / "adapters.md").read_text(), re.MULTILINE))
S, H, D, POS, THETA = 4, 3, 16, 5, 1e6


def roped(x, positions, interleaved, sign=1):
    angles = torch.as_tensor(positions).view(-1, 1) * THETA ** (-torch.arange(0, D, 2).double() / D)
    return turned(x.view(-1, *x.shape[-2:]), angles.cos(), sign * angles.sin(), interleaved).view(x.shape)


def scattered(v):
    return v.cache.select_scatter(v.token, 1, POS)


EXPECTED = {
    "ResidualAdd": lambda v: v.x[0] + v.y[0],
    "BatchedResidualAdd": lambda v: v.x + v.y,
    "ElementwiseMul": lambda v: v.x * v.y,
    "Scale": lambda v: 0.3 * v.x[0],
    "BatchedScale": lambda v: 0.3 * v.x,
    "Relu": lambda v: v.x.relu(),
    "Silu": lambda v: functional.silu(v.x),
    "Gelu": lambda v: functional.gelu(v.x, approximate="tanh"),
    "FusedSwiglu": lambda v: functional.silu(v.x[0]) * v.y[0],
    "BatchedSwiglu": lambda v: functional.silu(v.x) * v.y,
    "FusedResidualRmsNorm": lambda v: functional.rms_norm(v.x[0] + v.y[0], (H * D,), v.gamma, 1e-5),
    **dict.fromkeys(["Rope", "RopeIndirect", "PreciseRope"], lambda v: roped(v.token, POS, True)),
    **dict.fromkeys(["RopeNeox", "RopeNeoxIndirect", "PreciseRopeIndirect"], lambda v: roped(v.token, POS, False)),
    "BatchedRope": lambda v: roped(v.heads, v.positions, True),
    "BatchedRopeBackward": lambda v: roped(v.heads, v.positions, True, -1),
    "KvCacheScatter": scattered,
    "KvCacheScatterIndirect": scattered,
    "Transpose": lambda v: v.x.T,
    "BatchedTranspose": lambda v: v.heads.mT,
    "InterleavedToBatched": lambda v: v.x.view(S, H, D).transpose(0, 1),
    "BatchedToInterleaved": lambda v: torch.cat(list(v.heads), 1),
    "ExtractSingleHead": lambda v: v.x[:, D : 2 * D],
    "CopySingleHead": lambda v: v.x.slice_scatter(v.heads[0], 1, D, 2 * D),
    "BatchedSoftmax": lambda v: v.x.softmax(1),
}


def test_the_table_has_all_28():
    assert (len(CALLS), set(CALLS)) == (28, set(EXPECTED))


@pytest.mark.parametrize("kernel", sampled(CALLS))
def test_a_row(device, kernel):
    shapes = {
        "x": (S, H * D),
        "y": (S, H * D),
        "gamma": (H * D,),
        "heads": (H, S, D),
        "token": (H, D),
        "cache": (H, 8, D),
    }
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    tensors |= {"pos_ptr": torch.tensor([POS]).int(), "positions": torch.tensor([7, 0, 100000]).int()}
    expected = EXPECTED[kernel](SimpleNamespace(**tensors))
    names = {"og": og, "H": H, "pos": POS, "theta": THETA, "factor": 0.3, "head_idx": 1}
    result = eval(CALLS[kernel], names | {name: each.to(device, copy=True) for name, each in tensors.items()})
    torch.testing.assert_close(result.cpu(), expected.float())

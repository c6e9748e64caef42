"""Products whose K is a run-time size, whole and in groups."""

import itertools

import pytest
import torch

import opengemm as og
from opengemm.dispatch import eager
from opengemm.sim import SimulationError
from tests.operators.conftest import on


def tokens(count, width, device, dtype=torch.bfloat16):
    """Small whole numbers, whose sums are exact."""
    values = torch.randint(-4, 5, (count, width), generator=torch.Generator().manual_seed(count + width))
    return values.to(device, dtype)


@on("sm_90a", "sm_100a", "sm_80")
def test_one_kernel_serves_every_length(device, monkeypatch):
    sources, build_plan = set(), eager.build_plan
    monkeypatch.setattr(eager, "build_plan", lambda *each: sources.add(each[1].problem) or build_plan(*each))
    for count in (200, 2, 63, 64, 65, 129):
        grad, x = tokens(count, 72, device), tokens(count, 40, device)
        assert torch.equal(og.gemm_dynamic_k(grad.T, x.T), grad.float().T @ x.float())
    assert len(sources) == 1


@on("sm_90a", "sm_100a", "sm_80")
@pytest.mark.parametrize("width", [72, 67])
def test_a_group_reads_nothing_of_its_neighbours(device, width):
    bounds = [3, 3, 4, 68, 197, 197, 230]
    grad, x = tokens(240, width, device), tokens(240, 40, device)
    grad[:3] = x[230:] = x[3] = torch.nan  # of no group, and of the second
    result = og.gemm_dynamic_k(grad.T, x.T, torch.tensor(bounds, dtype=torch.int32, device=device))
    expected = torch.stack([grad[a:b].float().T @ x[a:b].float() for a, b in itertools.pairwise(bounds)])
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@on("sm_90a")
def test_no_tokens_add_nothing(device):
    empty, c = tokens(0, 8, device).T, torch.ones(2, 8, 8, device=device)
    offsets = torch.zeros(3, dtype=torch.int32, device=device)
    assert torch.equal(og.gemm_dynamic_k(empty, empty), 0 * c[0])
    assert torch.equal(og.gemm_dynamic_k(empty, empty, offsets), 0 * c)
    assert torch.equal(og.gemm_dynamic_k(empty, empty, offsets, c=c, beta=2), 2 * c)
    assert og.gemm_dynamic_k(c[0].bfloat16(), c[0].bfloat16(), offsets[:1]).shape == (0, 8, 8)


@pytest.mark.parametrize("last", [[-1, 230], [231, 230], [197, 241]])
def test_offsets_that_mean_nothing_stop_the_kernel(last):
    grad, x = tokens(240, 72, "cpu"), tokens(240, 40, "cpu")
    with og.simulator("sm_90a"), pytest.raises(SimulationError, match="trap"):
        og.gemm_dynamic_k(grad.T, x.T, torch.tensor([3, 3, 4, 68, 197, *last], dtype=torch.int32))


def test_what_it_cannot_take_is_named():
    x, offsets = torch.ones(8, 16), torch.tensor([0, 16], dtype=torch.int32)
    for arguments, cause in (
        ((x.char(), x.char()), "takes bf16, f16, tf32, f32, e4m3, e5m2xe4m3; got s8"),
        ((x, x, offsets), "groups along K take bf16 or f16"),
        ((x.half()[None], x.half(), offsets), r"a must be \[M, K\]"),
        ((x.half(), x.half(), offsets.long()), "must be int32"),
        ((x.half(), x.half(), offsets[:0]), "where the first starts"),
    ):
        with pytest.raises((TypeError, ValueError), match=cause):
            og.gemm_dynamic_k(*arguments)

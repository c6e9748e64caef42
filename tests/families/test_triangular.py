import itertools

import pytest
import torch

import opengemm as og


def upper_inverse(x, **options):
    return og.tri_inv(x, lower=False, out_dtype=torch.float32, **options)


def test_known_answer_reads_only_the_triangle(device):
    """The inverse of a triangle of ones takes differences."""
    x = torch.ones(2, 3, 7, 7, device=device).half().masked_fill(torch.ones(7, 7, device=device).tril() > 0, torch.nan)
    expected = torch.eye(7) - torch.ones(6).diag(1)
    assert torch.equal(upper_inverse(x).cpu(), expected.expand(2, 3, 7, 7))


def test_a_nan_matrix_spoils_no_other(device):
    x = torch.randn(6, 7, 7, device=device).half()
    clean = upper_inverse(x)
    x[1::2] = torch.nan
    assert torch.equal(upper_inverse(x)[::2], clean[::2])


def test_packed_runs_restart_with_each_sequence_in_place(device):
    x, bounds = (torch.randn(150, 1, 128, device=device) / 8).half(), [0, 5, 5, 150]
    expected = torch.zeros_like(x)
    for start, end in itertools.pairwise(bounds):
        for first in range(start, end, 128):
            rows = min(128, end - first)
            matrix = x[first : first + rows, 0, :rows].double().tril(-1) + torch.eye(rows, device=device)
            expected[first : first + rows, 0, :rows] = matrix.inverse()
    og.tri_inv(x, packed=True, cu_seqlens=torch.tensor(bounds, device=device).int(), out=x)
    torch.testing.assert_close(x, expected)


def test_refuses_what_it_would_get_wrong(device):
    x, bounds = torch.zeros(2, 8, 8, device=device), torch.tensor([0, 2], device=device)
    assert og.tri_inv(x[:0]).shape == (0, 8, 8)
    with pytest.raises(ValueError, match="up to 128 rows, got 129"):
        og.tri_inv(torch.zeros(129, 129, device=device))
    with pytest.raises(ValueError, match=r"must be \[\.\.\., n, n\]"):
        og.tri_inv(x[:, :7])
    with pytest.raises(TypeError, match="f32, f16 or bf16"):
        og.tri_inv(x.double())
    with pytest.raises(ValueError, match="packed=True"):
        og.tri_inv(x, cu_seqlens=bounds)
    with pytest.raises(ValueError, match="batch must be 1"):
        og.tri_inv(x.expand(2, 2, 8, 8), packed=True, cu_seqlens=bounds)

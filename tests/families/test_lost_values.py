"""Calls that would lose some of what they were given say so."""

import pytest
import torch

import opengemm as og
from opengemm.messages import OpenGemmWarning


def rows():
    return torch.randn(8, 64, generator=torch.Generator().manual_seed(0))


def nvfp4_values(data, scales, factor=1):
    return og.unpack(data, "e2m1") * scales.float().repeat_interleave(16, -1) * factor


def test_nvfp4_with_no_factor_refuses_to_flush_many_small_rows():
    x = rows() * torch.tensor([0.02] + [0.002] * 7)[:, None]
    with pytest.raises(ValueError, match=r'much of x .*scale="tensor"'):
        og.quantize(x, "nvfp4")
    assert (nvfp4_values(*og.quantize(x, "nvfp4", scale="tensor")) - x).norm() < 0.12 * x.norm()


def test_nvfp4_with_no_factor_tells_of_one_outlier():
    x = rows()
    x[3, 5] = 1e5
    with pytest.warns(OpenGemmWarning, match=r'saturate.*scale="tensor"') as caught:
        assert nvfp4_values(*og.quantize(x, "nvfp4"))[3, 5] == 6 * 448
    assert caught[0].filename == __file__


@pytest.mark.parametrize(("place", "size"), [(3, 0), (3, 1e-20), ((3, slice(16)), 0.002)])
def test_nvfp4_drops_what_is_nothing_beside_the_rest(place, size):
    x = rows()
    x[place] *= size
    assert (nvfp4_values(*og.quantize(x, "nvfp4")) - x).norm() < 0.12 * x.norm()


def test_weights_for_a_gradient_that_is_not_made_are_refused():
    with pytest.raises(ValueError, match=r"grad_losses .* with_grad=True"):
        og.cross_entropy(rows(), torch.arange(8), grad_losses=torch.ones(8))

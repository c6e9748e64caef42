import contextlib
import functools

import pytest
import torch

import opengemm as og
from opengemm import sim


def extremes(device, cols=160):
    return torch.randn(4, cols, device=device).sign() * torch.tensor([0, 1e-30, 6e4, 1], device=device)[:, None]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind, per", [("fp8", "row"), ("fp8", "1x128"), ("int8", "row")])
def test_rows_of_zeros_and_of_extremes_round_trip(device, kind, per):
    x = extremes(device)
    codes, scale = getattr(og, f"quantize_{kind}")(x, per)
    restored = getattr(og, f"dequantize_{kind}")(codes, scale, per)
    torch.testing.assert_close(restored, x, rtol=1e-6, atol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("per", ["tensor", "row", "1x128", "128x128"])
@pytest.mark.parametrize("kind", ["e4m3", "e5m2", "s8"])
def test_what_is_not_finite_stays_so(device, kind, per):
    quantize, dequantize = (
        (og.quantize_int8, og.dequantize_int8)
        if kind == "s8"
        else (functools.partial(og.quantize_fp8, out_dtype=kind), og.dequantize_fp8)
    )
    x = torch.rand(5, 160, device=device)
    x[0, 0] = 1  # the peak of what rows share
    clean = dequantize(*quantize(x, per), per)
    for value in (torch.nan, torch.inf, -torch.inf):
        x[3, 5] = value
        restored = dequantize(*quantize(x, per), per)
        assert not restored[3, 5].isfinite()
        assert torch.equal(restored[:3], clean[:3]) or (kind == "s8" and per in ("tensor", "128x128"))


@pytest.mark.parametrize("tiled", [False, True])
def test_what_is_not_finite_stays_so_in_an_int8_convolution(device, tiled):
    x, weight = torch.ones(5, 12, device=device), torch.ones(3, 3, device=device)
    x[1, 1], x[3, 9] = torch.nan, torch.inf
    spoiled = torch.nn.functional.conv2d(x[None].cpu().nan_to_num(1e9, 1e9), weight[None, None].cpu(), padding=1)[0] > 9
    assert torch.equal(og.conv2d_int8(x, weight, 0.5, 0.5, tiled=tiled).isnan().cpu(), spoiled)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8", "mxfp4"])
def test_blocked_formats_have_the_bytes_of_quantize_and_to_blocked(device, name):
    x = torch.cat([extremes(device), torch.randn(15, 160, device=device)]).bfloat16()
    x[4:7] *= torch.tensor([[1e-33], [1e-37], [1e-3]], device=device)
    expected_data, expected_scales = og.quantize(x, name)
    blocked = og.to_blocked(expected_scales)
    poison = torch.full_like(blocked.view(torch.uint8), 0xFF).view(blocked.dtype)
    data, scales = og.quantize_blocked(x, name, scales=poison)
    assert (data.dtype, scales.dtype) == (expected_data.dtype, blocked.dtype)
    assert torch.equal(data.view(torch.uint8), expected_data.view(torch.uint8))
    assert torch.equal(scales.view(torch.uint8), blocked.view(torch.uint8))
    assert scales.view(torch.uint8).max() < (0x7F if name == "nvfp4" else 0xFF)  # those are NaN

    x[7, 0], x[8, 40], x[9, 159] = torch.nan, torch.inf, -torch.inf
    expected_data, expected_scales = og.quantize(x, name)
    data, scales = og.quantize_blocked(x, name)
    assert expected_scales.float().isnan().sum() == 3
    assert torch.equal(data.view(torch.uint8), expected_data.view(torch.uint8))
    assert torch.equal(scales.view(torch.uint8), og.to_blocked(expected_scales).view(torch.uint8))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name, size", [("nvfp4", 0), ("mxfp8", 1e-33), ("mxfp4", 1e-33)])
def test_zeros_and_tiny_blocks_come_through_a_product(device, name, size):
    a, b = (torch.ones(rows, 256, device=device) for rows in (19, 40))
    factor = og.quantization_scale(size * a, 448 * 6) if name == "nvfp4" else None
    (x, sfa), (y, sfb) = og.quantize_blocked(size * a, name, factor), og.quantize_blocked(b, name)
    product = og.gemm(x, y, sfa, sfb, scale_a=factor).float()
    torch.testing.assert_close(product, torch.full_like(product, 256 * size), rtol=0.2, atol=0)


@pytest.mark.parametrize("deviation, fits", [(0, True), (0.002, False), (0.02, True), (500, True), (2000, False)])
def test_nvfp4_with_no_factor_refuses_what_it_would_ruin(deviation, fits):
    x = (deviation * torch.randn(130, 160, generator=torch.Generator().manual_seed(0))).bfloat16()
    x[128] *= 1e-4
    x[129] = 0
    with og.simulator("sm_90a"):
        with contextlib.nullcontext() if fits else pytest.raises(ValueError, match='scale="tensor"'):
            og.quantize(x, "nvfp4")
        with contextlib.nullcontext() if fits else pytest.raises(sim.SimulationError, match="assertion failed"):
            og.quantize_blocked(x)


def test_gemm_takes_the_results_as_they_are(device):
    a, b = (1000 * torch.randn(rows, 256, device=device) for rows in (19, 40))
    expected = a.double() @ b.double().T

    def error(result):
        return float((result - expected).norm() / expected.norm())

    (x, scale_a), (y, scale_b) = og.quantize_fp8(a, "1x128"), og.quantize_fp8(b, "128x128")
    assert error(og.gemm(x, y, scale_a=scale_a, scale_b=scale_b)) < 2**-4  # e4m3's rounding error
    scale_a, scale_b = (og.quantization_scale(each, 448 * 6) for each in (a, b))
    (x, sfa), (y, sfb) = og.quantize_blocked(a, "nvfp4", scale_a), og.quantize_blocked(b, "nvfp4", scale_b)
    assert error(og.gemm(x, y, sfa, sfb, scale_a=scale_a, scale_b=scale_b)) < 2**-2  # e2m1's


def test_int8_rounds_ties_to_even(device):
    x = torch.tensor([[127, 0.5, 1.5, -2.5]], device=device)
    codes, scale = og.quantize_int8(x)
    assert (codes.tolist(), scale.tolist()) == ([[127, 0, 2, -2]], [[1]])


@pytest.mark.exhaustive
def test_cast_saturates_and_truncates(device):
    x = torch.tensor([torch.nan, torch.inf, -1e9, -1.9, 2.9], device=device)
    assert og.cast(x, torch.int8, clamp_non_finite=True).tolist() == [0, 127, -128, -1, 2]
    assert og.cast(x, "e4m3", clamp_non_finite=True).float()[1:].tolist() == [448, -448, -1.875, 3]
    assert og.cast(x, "e4m3").float().nan_to_num(7).tolist() == [7, 7, -448, -1.875, 3]
    assert og.cast(-x, "e5m2").float().nan_to_num(7, 8, 9).tolist() == [7, 9, 57344, 2, -3]

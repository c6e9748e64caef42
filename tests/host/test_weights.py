"""og.prepare_weight, and the f32 factors that og.quantize computes."""

import numpy as np
import pytest
import torch

import opengemm as og
from opengemm.formats.quantization import decode

WEIGHT = torch.randn(70, 320, generator=torch.Generator().manual_seed(0))
CODES = torch.zeros(4, 32, dtype=torch.uint8)


def error_of(values, exact):
    return float((values - exact).norm() / exact.norm())


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("magnitude", [1e-9, 0.002, 2000, 1e7])
@pytest.mark.parametrize(
    "name, options, error",
    [
        ("int4", {}, 0.115),
        ("int4", {"group_size": 20, "zero_points": True}, 0.078),
        ("int4", {"group_size": 301}, 0.125),
        ("nvfp4", {}, 0.098),
        ("mxfp4", {}, 0.12),
        ("e4m3", {}, 0.028),
        ("e5m2", {}, 0.055),
    ],
)
def test_floats_are_rounded_as_well_as_the_format_allows(name, options, error, magnitude, dtype):
    weight = WEIGHT[:, :301] * magnitude
    prepared = og.prepare_weight(weight, name, dtype=dtype, **options)
    assert prepared.shape == (70, 301)
    assert 0.8 * error < error_of(prepared.dequantize(), weight) < error


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_existing_fp4_codes_keep_their_exact_values(name, dtype):
    entry = og.DTYPES[name]
    weight = WEIGHT * torch.logspace(-3, 3, 320)
    weight[3, :64] = 0
    data, scales = og.quantize(weight, name)
    scales.view(torch.uint8)[5, 9] *= name == "mxfp4"  # a scale of 0 under codes that are not
    values = decode(data, entry.a) * decode(scales, entry.scale).repeat_interleave(entry.block, 1)
    options = {"tensor_scale": torch.tensor(0.25)} if name == "nvfp4" else {}
    prepared = og.prepare_weight(data, name, scales=scales, dtype=dtype, **options)
    assert torch.equal(prepared.dequantize().double(), values * options.get("tensor_scale", 1))


def test_the_bits_of_an_fp4_code_lie_where_a_shift_makes_them_a_bf16():
    """Values 0, 8, 16 and 24 of a chunk share its first two bytes."""
    scales = torch.full((4, 1), 127, dtype=torch.uint8)
    codes = torch.zeros(4, 16, dtype=torch.uint8)
    codes[range(4), range(0, 16, 4)] = 0b1101
    data = og.prepare_weight(codes, "mxfp4", scales=scales).data.view(torch.uint16)
    assert data[:, 0].tolist() == [0x8140, 0x8140 >> 3, 0x8140 >> 6, 0x6800] and not data[:, 1:].int().any()


def test_int4_known_answer():
    codes = torch.tensor([[0x10, 0xF8]], dtype=torch.uint8)
    scales = torch.tensor([[0.5, 2.0]], dtype=torch.float16)
    assert og.prepare_weight(codes, scales=scales).dequantize().tolist() == [[-4, -3.5, 0, 14]]
    prepared = og.prepare_weight(codes, scales=scales, zeros=torch.tensor([[0.25, 15]]))
    assert (prepared.format, prepared.dequantize().tolist()) == ("f16xint4z_g2", [[-0.125, 0.375, -14, 0]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_an_int4_value_is_the_product_rounded_once(dtype, has_zeros):
    generator = torch.Generator().manual_seed(0)
    codes, zeros = torch.randint(16, (64, 256), generator=generator), torch.randint(16, (64, 8), generator=generator)
    scales = ((0.05 + torch.rand(64, 8, generator=generator)) * torch.logspace(-2, 2, 64)[:, None]).to(dtype)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()
    prepared = og.prepare_weight(packed, scales=scales, zeros=zeros if has_zeros else None)
    differences = codes - (zeros.repeat_interleave(32, 1) if has_zeros else 8)
    assert torch.equal(prepared.dequantize(), (differences.to(dtype) * scales.repeat_interleave(32, 1)).float())


def test_existing_fp8_codes_take_a_scale_for_each_row():
    data, scales = og.quantize(WEIGHT, "e4m3", scale="row")
    assert torch.equal(og.prepare_weight(data, "e4m3", scales=scales.flatten()).dequantize(), data.float() * scales)


@pytest.mark.parametrize("name", ["int4", "nvfp4", "mxfp4", "e4m3"])
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_zeros_stay_zeros_and_nan_or_infinity_spoils_only_its_row(name, dtype, bad):
    weight = WEIGHT[:4].clone()
    weight[0], weight[1, 7] = 0, bad
    values = og.prepare_weight(weight, name, dtype=dtype).dequantize()
    assert not values[0].any() and not values[1, 7].isfinite() and error_of(values[2:], weight[2:]) < 0.13


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"format": "int3"}, ValueError, "format must be one of int4"),
        ({"weight": WEIGHT[0]}, ValueError, r"weight must be \[N, K\]"),
        ({"weight": CODES}, ValueError, "need their scales"),
        ({"group_size": 7}, ValueError, "group_size must be a positive even integer"),
        ({"format": "nvfp4", "group_size": 32}, ValueError, "are for int4"),
        ({"dtype": "f32"}, ValueError, "dtype must be one of bf16, f16"),
        ({"scales": torch.ones(70, 3)}, TypeError, "holds int4 codes"),
        (
            {"weight": CODES, "scales": torch.ones(2, 4), "group_size": 32},
            ValueError,
            r"needs \[4, 2\], not transposed",
        ),
        ({"weight": CODES, "scales": torch.ones(4, 2), "zeros": torch.full((4, 2), 0x88)}, ValueError, "from 0 to 16"),
        ({"weight": CODES, "format": "mxfp4", "scales": torch.ones(4, 2)}, TypeError, "float8_e8m0fnu"),
        ({"weight": CODES, "format": "e4m3", "scales": torch.ones(4, 2)}, ValueError, r"one value or \[4, 1\]"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        og.prepare_weight(**{"weight": WEIGHT, **arguments})


@pytest.mark.parametrize(
    "scaling, shape, spread",
    [
        ("tensor", (), lambda factors: factors),
        ("row", (70, 1), lambda factors: factors),
        ("1x128", (70, 3), lambda factors: factors.repeat_interleave(128, 1)[:, :320]),
        ("128x128", (1, 3), lambda factors: factors.repeat_interleave(128, 1)[:, :320]),
    ],
)
def test_factors_fill_the_formats_range(scaling, shape, spread):
    data, factors = og.quantize(WEIGHT * 1e-6, "e4m3", scale=scaling)
    assert (factors.shape, factors.dtype, data.float().abs().max()) == (shape, torch.float32, 448)
    assert error_of(data.float() * spread(factors), WEIGHT * 1e-6) < 0.028


@pytest.mark.parametrize("name, scaling", [("e4m3", "1x128"), ("s8", "row"), ("nvfp4", "tensor")])
def test_zero_tiny_huge_and_nan_rows(name, scaling):
    x = torch.tensor([0, 1e-30, 6e4, torch.nan])[:, None].repeat(1, 128)
    *parts, factors = og.quantize(x, name, scale=scaling)
    values = decode(parts[0], og.DTYPES[name].a) * factors * (parts[1].double()[:, :1] if name == "nvfp4" else 1)
    assert not values[0].any() and values[1].abs().max() < 2e-30 and values[3].isnan().all()
    torch.testing.assert_close(values[2].float(), x[2])
    assert torch.equal(og.quantize(x[:3], name, scale=scaling)[-1], factors[:3] if factors.ndim else factors)


def test_factors_that_make_no_sense_are_refused():
    for name, scaling, message in (
        ("bf16", "row", "wide range"),
        ("s8", "1x128", "for e4m3"),
        ("s8", "block", "1x128"),
    ):
        with pytest.raises(ValueError, match=message):
            og.quantize(WEIGHT, name, scale=scaling)


@pytest.mark.parametrize("size", [64.0, np.int64(64)])
def test_a_group_size_is_any_whole_number(size):
    assert og.prepare_weight(torch.ones(8, 128), group_size=size).format == "bf16xint4_g64"


@pytest.mark.parametrize("k, groups, size", [(960, 8, 128), (96, 2, 64), (1000, 8, 128), (200, 4, 64)])
def test_scales_that_fit_two_group_sizes_need_one_named(k, groups, size):
    codes, scales = torch.full((2, k // 2), 0x99, dtype=torch.uint8), 1 + torch.arange(groups).float().repeat(2, 1)
    with pytest.raises(ValueError, match=f"groups of {size}.*pass group_size"):
        og.prepare_weight(codes, scales=scales)
    values = og.prepare_weight(codes, scales=scales, group_size=size).dequantize()
    assert torch.equal(values, scales.repeat_interleave(size, 1)[:, :k])


@pytest.mark.parametrize("octaves, format", [(4, "f16xint4_g32"), (6, "f16xint4z_g32"), (12, "f16xint4z_g32")])
def test_int4_codes_keep_their_f16_values_under_scales_far_apart(octaves, format):
    codes = torch.arange(64).repeat(2, 1) % 16
    scales = torch.tensor([[0.9, 0.7 * 2**-octaves], [0.3, 0]]).half()
    prepared = og.prepare_weight((codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), scales=scales)
    assert prepared.format == format
    assert torch.equal(prepared.dequantize(), ((codes - 8) * scales.repeat_interleave(32, 1)).float())


@pytest.mark.parametrize(
    "name, scales", [("int4", torch.tensor([[4, 2**-12]])), ("mxfp4", torch.tensor([[127, 100]], dtype=torch.uint8))]
)
def test_codes_whose_values_f16_cannot_keep_are_refused(name, scales):
    codes = torch.full((1, 32), 0x11, dtype=torch.uint8)
    with pytest.raises(ValueError, match="prepare the weight with dtype='bf16'"):
        og.prepare_weight(codes, name, scales=scales, dtype="f16")
    assert og.prepare_weight(codes, name, scales=scales, dtype="bf16").dequantize().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("zeros", [None, torch.full((1, 1), 8)])
def test_a_scale_may_round_up_to_a_power_of_two(dtype, zeros):
    codes, scales = torch.full((1, 32), 0x9A, dtype=torch.uint8), torch.tensor([[0.9999]])
    assert og.prepare_weight(codes, scales=scales, zeros=zeros, dtype=dtype).dequantize().tolist() == [[2, 1] * 32]


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("magnitude", [1e-25, 0.002, 1e25])
@pytest.mark.parametrize("options", [{}, {"group_size": 32, "zero_points": True}])
def test_importance_makes_a_product_more_exact_in_the_same_format(options, magnitude, dtype):
    weight, sizes = WEIGHT[:, :301] * magnitude, torch.ones(301).index_fill(0, torch.arange(5, 301, 64), 50)
    plain, fitted = (og.prepare_weight(weight, dtype=dtype, importance=each, **options) for each in (None, sizes**2))
    assert (fitted.format, fitted.scales.shape) == (plain.format, plain.scales.shape)
    values, wanted = [each.dequantize().double() for each in (plain, fitted)], weight.double()
    assert error_of(values[1] * sizes, wanted * sizes) < 0.4 * error_of(values[0] * sizes, wanted * sizes)
    assert error_of(values[1], wanted) < 1.1 * error_of(values[0], wanted)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("importance", [torch.ones(320), torch.zeros(320), torch.eye(320)[7] * 1e30])
def test_fitting_survives_groups_and_importances_with_no_spread(importance, dtype):
    weight = WEIGHT.clone()
    weight[0], weight[1], weight[2, :128], weight[3], weight[4, 3] = 0, 0.75, 0, 5 + WEIGHT[3] / 1e4, torch.nan
    values = og.prepare_weight(weight, dtype=dtype, importance=importance).dequantize()
    assert not values[0].any() and not values[2, :128].any() and values[4, 3].isnan()
    torch.testing.assert_close(values[[1, 3]], weight[[1, 3]], rtol=2**-6, atol=0)
    assert error_of(values[5:], weight[5:]) < 0.105


@pytest.mark.parametrize(
    "format, importance, complaint",
    [
        ("nvfp4", torch.ones(320), "importance is for rounding a weight of floats to int4"),
        ("int4", torch.ones(70), r"must be \[320\]"),
        ("int4", -torch.ones(320), "not negative"),
        ("int4", torch.full((320,), torch.inf), "must be finite"),
    ],
)
def test_a_wrong_importance_is_refused(format, importance, complaint):
    with pytest.raises(ValueError, match=complaint):
        og.prepare_weight(WEIGHT, format, importance=importance)

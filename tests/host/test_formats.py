"""Known answers for every format, with ml_dtypes as the independent witness of each encoding."""

import ml_dtypes
import numpy as np
import pytest
import torch

import opengemm as og
from opengemm.formats.elements import ELEMENTS
from opengemm.formats.quantization import decode
from opengemm.formats.scales import from_blocked

WITNESSES = {
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
SCALED = {"nvfp4": ml_dtypes.float8_e4m3fn, "mxfp8": ml_dtypes.float8_e8m0fnu, "mxfp4": ml_dtypes.float8_e8m0fnu}


def codes_of(data, bits):
    """Reads a row as a little-endian stream of bits."""
    stream = np.unpackbits(data.view(torch.uint8).numpy(), axis=-1, bitorder="little")
    return stream.reshape(*stream.shape[:-1], -1, bits) @ (1 << np.arange(bits))


def meta(dtype):
    return torch.empty(8, 96, dtype=dtype, device="meta")


def test_the_table():
    assert " ".join(og.DTYPES) == "bf16 f16 tf32 s8 u8 e4m3 e5m2 e3m2 e2m3 e2m1 e4m3xe5m2 nvfp4 mxfp8 mxfp4"
    nvfp4, s8, e3m2 = (og.DTYPES[name] for name in ("nvfp4", "s8", "e3m2"))
    assert (nvfp4.impl, nvfp4.block, nvfp4.out_dtype) == ("smm", 16, torch.bfloat16)
    assert (nvfp4.torch_dtype, nvfp4.sf_dtype) == (torch.float4_e2m1fn_x2, torch.float8_e4m3fn)
    assert (s8.impl, s8.out_dtype, s8.tolerance(10**6)) == ("mm", torch.int32, (0, 0))
    assert (e3m2.k_extent(128), e3m2.k_values(96), e3m2.tolerance(16384)) == (96, 128, (2e-3, 4e-2))


@pytest.mark.parametrize("name", WITNESSES)
def test_every_value_every_tie_and_their_neighbours_round_as_in_ml_dtypes(name):
    witness, bits = WITNESSES[name], ELEMENTS[name].bits
    unsigned = np.uint16 if bits == 16 else np.uint8
    with np.errstate(invalid="ignore"):
        values = np.arange(2**bits, dtype=unsigned).view(witness).astype(np.float64)
    values = np.sort(values[np.isfinite(values)])
    ties = ((values[1:] + values[:-1]) / 2).astype(np.float32)
    x = np.concatenate([values.astype(np.float32), ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    x = np.tile(x, 4)[None]
    data = og.quantize(torch.from_numpy(x), name)
    assert data.dtype == og.DTYPES[name].torch_dtype
    np.testing.assert_array_equal(codes_of(data, bits), x.astype(witness).view(unsigned))
    np.testing.assert_array_equal(decode(data, ELEMENTS[name]).numpy(), x.astype(witness).astype(np.float64))


@pytest.mark.parametrize(
    "name, largest", [("f16", 65504), ("e4m3", 448), ("e5m2", 57344), ("e3m2", 28), ("e2m3", 7.5), ("e2m1", 6)]
)
def test_large_values_saturate(name, largest):
    data = og.quantize(torch.tensor([[1e30, -1e30, 1, 1]]), name)
    assert decode(data, ELEMENTS[name]).tolist() == [[largest, -largest, 1, 1]]


@pytest.mark.parametrize("name", ["f16", "e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "s8", "u8", "nvfp4"])
def test_a_tensor_that_would_flush_or_saturate_is_refused(name):
    x = torch.rand(8, 64, generator=torch.Generator().manual_seed(0))
    og.quantize(torch.cat([x, 0 * x, x / 1e9]), name)
    for size, complaint in ((1e-30, "too small"), (1e-7, "too small"), (1e6, "too large")):
        with pytest.raises(ValueError, match=f"""{complaint}.*{"bf16" if name == "f16" else 'scale="tensor"'}"""):
            og.quantize(size * x, name)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", [name for name, entry in og.DTYPES.items() if entry.a == entry.b and name != "u8"])
def test_what_is_not_finite_stays_so_or_is_refused(name, value):
    entry, x = og.DTYPES[name], torch.ones(2, 128)
    x[1, 0] = value
    scalings = ["tensor", "row"] * (entry.bits <= 8 and name[:2] != "mx") + ["1x128", "128x128"] * entry.is_fp8
    if entry.scale is None and (entry.a.is_integer or entry.a.is_packed):
        with pytest.raises(ValueError, match="NaN or infinity"):
            og.quantize(x, name)
    else:
        scalings.append(None)
    for scaling in scalings:
        results = og.quantize(x, name, scale=scaling)
        data, *scales = results if isinstance(results, tuple) else (results,)
        values = decode(data, entry.a)[:, :1]
        for scale in scales:
            values = values * torch.atleast_2d(scale.float())[:, :1]
        assert not values[1].isfinite()
        has_no_nan = entry.scale is None and not entry.is_fp8
        assert values[0].item() == pytest.approx(1, 0.05) or (scaling == "tensor" and has_no_nan)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_tiny_blocks_keep_their_values(name):
    entry, x = og.DTYPES[name], 2.0 ** torch.tensor([[-100.0], [-110], [-125]]).expand(3, 32)
    data, scales = og.quantize(x, name)
    assert torch.equal(decode(data, entry.a) * decode(scales, entry.scale), x.double())


def test_tf32_and_integers():
    x = torch.tensor([1 + 2**-11, -1 - 2**-11, 1 + 2**-12, 3.4028e38])
    assert og.quantize(x, "tf32").tolist() == [1 + 2**-10, -1 - 2**-10, 1, (2 - 2**-10) * 2.0**127]
    x = torch.tensor([-300, -1.5, 0.5, 2.5, 200.7, 300])
    assert og.quantize(x, "s8").tolist() == [-128, -2, 0, 2, 127, 127]
    assert og.quantize(x.bfloat16(), torch.uint8).tolist() == [0, 0, 0, 2, 201, 255]


def test_known_bytes():
    assert og.pack(torch.tensor([[1, 2, 3, 4]]) / 16, "e3m2").tolist() == [[0x81, 0x30, 0x10]]
    packed = og.pack_e2m1(torch.tensor([[[0.5, -6, 2.5, 3.5]], [[0, 1, 1.5, 100]]]))
    assert packed.tolist() == [[[0xF1, 0x64]], [[0x20, 0x73]]]
    assert og.unpack_e2m1(packed, 4).tolist() == [[0.5, -6, 2, 4], [0, 1, 1.5, 6]]
    assert og.unpack(og.pack(torch.empty(0, 8), "e2m3"), "e2m3", 8).shape == (0, 8)


@pytest.mark.parametrize("name", SCALED)
def test_block_scaled_quantisation(name):
    entry = og.DTYPES[name]
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(5, 128, generator=generator) * torch.tensor([[0.3], [1], [7], [50], [300]])
    data, scales = og.quantize(x, entry)
    assert (data.dtype, scales.dtype, scales.shape) == (entry.torch_dtype, entry.sf_dtype, (5, 128 // entry.block))

    blocks = x.numpy().reshape(5, -1, entry.block)
    wanted = np.abs(blocks).max(-1) / np.float32(entry.a.largest)
    wanted = (wanted if name == "nvfp4" else 2 ** np.ceil(np.log2(wanted))).astype(SCALED[name])
    np.testing.assert_array_equal(scales.view(torch.uint8).numpy(), wanted.view(np.uint8))
    ratios = np.clip(blocks / wanted.astype(np.float32)[..., None], -entry.a.largest, entry.a.largest).reshape(5, -1)
    np.testing.assert_array_equal(codes_of(data, entry.bits), ratios.astype(WITNESSES[entry.a.name]).view(np.uint8))


@pytest.mark.parametrize("name", SCALED)
def test_extreme_blocks_stay_finite_and_nan_stays_in_its_row(name):
    entry = og.DTYPES[name]
    data, scales = og.quantize(torch.tensor([[0], [1e-30], [6e4], [float("nan")]]).expand(4, 32), name)
    values = decode(data, entry.a) * decode(scales, entry.scale).repeat_interleave(entry.block, 1)
    assert values[0].unique().tolist() == [0] and values[:3].isfinite().all() and values[3].isnan().all()
    assert values[2, 0] == {"nvfp4": 6 * 448, "mxfp8": 240 * 256, "mxfp4": 4 * 16384}[name]


def test_blocked_layout():
    scales = torch.randint(1, 120, (130, 6), dtype=torch.uint8)
    blocked = og.to_blocked(scales.view(torch.float8_e8m0fnu))
    wanted = torch.zeros(256 * 8, dtype=torch.uint8)
    for r, c in np.ndindex(130, 6):
        wanted[512 * (r // 128 * 2 + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = scales[r, c]
    assert blocked.dtype == torch.float8_e8m0fnu and torch.equal(blocked.view(torch.uint8), wanted)
    assert torch.equal(from_blocked(wanted, 130, 6), scales)


@pytest.mark.parametrize("name", og.DTYPES)
def test_dtype_name_of_each_format(name):
    entry = og.DTYPES[name]
    a, b, sfa = meta(entry.torch_dtype), meta(entry.torch_dtype_b), entry.sf_dtype and meta(entry.sf_dtype)
    assert og.dtype_name(a, b, sfa, atype=name if a.dtype == torch.uint8 else None) == name
    assert og.dtype_name(atype=name) == og.dtype_name(a, b, sfa, atype=entry) == name


@pytest.mark.parametrize(
    "arguments, name",
    [
        *(({"atype": spelling}, "bf16") for spelling in (torch.bfloat16, "bfloat16", "BF16", " torch.bfloat16")),
        ({"atype": "fp16"}, "f16"),
        ({"atype": "int8"}, "s8"),
        ({"atype": torch.float32}, "tf32"),
        ({"atype": "fp8_e4m3", "btype": torch.float8_e5m2}, "e4m3xe5m2"),
        ({"atype": "e2m1", "sftype": "ue4m3"}, "nvfp4"),
        ({"atype": "e2m1", "sftype": torch.float8_e8m0fnu}, "mxfp4"),
        ({"a": meta(torch.uint8), "b": meta(torch.uint8), "atype": "e3m2", "btype": "e2m1"}, "e3m2xe2m1"),
        ({"a": meta(torch.uint8), "b": meta(torch.int8), "atype": "u8"}, "u8xs8"),
    ],
)
def test_what_people_type(arguments, name):
    assert og.dtype_name(**arguments) == name


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda: og.dtype_name(atype="fp8"), "e4m3 or e5m2"),
        (lambda: og.dtype_name(atype="bf17"), "atype='bf17' is not a format"),
        (lambda: og.dtype_name(atype="e4m3", btype="e2m1", sftype="ue8m0"), "no block-scaled format"),
        (lambda: og.dtype_name(atype="nvfp4", sftype="ue8m0"), "disagree"),
        (lambda: og.dtype_name(atype="e4m3xe5m2", btype="e4m3"), "btype"),
        (lambda: og.dtype_name(meta(torch.uint8), meta(torch.uint8)), "atype="),
        (lambda: og.dtype_name(meta(torch.half), meta(torch.half), atype="bf16"), "named as bf16"),
        (lambda: og.pack(torch.ones(2, 6), "e3m2"), "groups of 4"),
        (lambda: og.pack(torch.full((2, 4), float("nan")), "e2m1"), "NaN"),
        (lambda: og.pack(torch.full((2, 4), float("inf")), "e2m1"), "infinity"),
        (lambda: og.quantize(-torch.ones(2, 4), "u8", scale="row"), "use s8"),
        (lambda: og.pack(torch.ones(2, 4), "e4m3"), "elem must be one of"),
        (lambda: og.unpack_e2m1(torch.zeros(2, 4, dtype=torch.uint8), 4), "hold 8 e2m1 values"),
        (lambda: og.quantize(torch.ones(2, 40), "mxfp8"), "multiple of 32"),
        (lambda: og.quantize(torch.ones(2, 4), "e4m3xe5m2"), "is a pair"),
        (lambda: og.quantize([1.0], "bf16"), "x must be"),
        (lambda: og.to_blocked(torch.ones(512)), "blocked already"),
    ],
)
def test_refusals_name_the_cause(action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action()


def test_block_scaled_data_without_its_scales_is_refused():
    data, scales = og.quantize(torch.ones(8, 32), format="nvfp4")
    assert (og.dtype_name(data, data, scales), og.dtype_name(data, data, atype="e2m1")) == ("nvfp4", "e2m1")
    with pytest.raises(TypeError, match="give sfa and sfb"):
        og.dtype_name(data, data)

"""Formats that kernels decode: the narrow ones away from Blackwell, and prepared weights everywhere."""

import pytest
import torch

import opengemm as og
from opengemm.formats.quantization import decode, encode
from opengemm.ops.gemm.problem import GemmProblem
from tests.blackwell.running import exact_operand
from tests.exact import assert_same, integers
from tests.operators.conftest import on


def config(arch, fused):
    portable = arch == "sm_80" or GemmProblem.family == "portable"
    team = {"warps_m": 1} if portable else {"multipliers": 1}
    return {"block_m": 32, "block_n": 64, "stages": 2, "swap_ab": True, "fused_decode": fused, **team}


@pytest.fixture
def arch(request, device):
    return request.node.callspec.params["device"]


def assert_same_or_both_nan(result, expected):
    torch.testing.assert_close(result.cpu().double(), expected.cpu().double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.exhaustive
@on("sm_90a")
@pytest.mark.parametrize("name", ["e2m1", "e2m3", "e3m2", "e4m3", "e5m2"])
def test_every_code_is_decoded_exactly_in_every_place(device, arch, name):
    element = og.DTYPES[name].a
    codes = torch.arange(2**element.bits)
    rows = codes[:, None] * (torch.arange(32) == codes[:, None] % 32)  # so that NaN spoils only its own row
    if element.is_packed:
        rows = (torch.arange(64)[:, None] + torch.arange(32)) % len(codes)
    bits = (rows[..., None] >> torch.arange(element.bits) & 1).view(len(rows), -1, 8)
    b = (bits << torch.arange(8)).sum(-1).byte()
    a = og.pack(torch.eye(32), "e2m1")
    expected = (torch.eye(32).double()[:, None] * decode(b, element)).sum(-1)
    for fused in (False, True):
        result = og.gemm(a.to(device), b.to(device), atype="e2m1", btype=name, config=config(arch, fused))
        assert_same_or_both_nan(result, expected)


@on("sm_90a", "sm_100a", "sm_80")
@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.exhaustive
def test_every_code_of_a_prepared_fp8_weight_is_decoded_exactly_in_every_place(device, name, dtype):
    codes = torch.arange(256).byte().view(og.DTYPES[name].torch_dtype)
    rows = torch.einsum("c,pk->cpk", codes.view(torch.uint8), torch.eye(32, dtype=torch.uint8)).reshape(-1, 32)
    weight = og.prepare_weight(rows.view(codes.dtype), name, dtype=dtype, scales=torch.ones(1)).to(device)
    result = og.gemm(torch.ones(17, 32, dtype=dtype, device=device), weight, out_dtype="f32")
    assert_same_or_both_nan(result, codes.float().repeat_interleave(32).expand(17, -1))


@on("sm_90a", "sm_80")
@pytest.mark.parametrize("name", ["nvfp4", "mxfp8", "mxfp4"])
@pytest.mark.exhaustive
def test_nan_in_the_padding_of_scales_is_not_read(device, arch, name):
    entry = og.DTYPES[name]
    (a, sfa, x), (b, sfb, y) = (exact_operand(entry, entry.a, rows, 160, rows) for rows in (5, 72))
    tensors = [tensor.to(device) for tensor in (a, b, sfa, sfb)]
    for fused in (False, True):
        assert_same(og.gemm(*tensors, atype=name, out_dtype="f32", config=config(arch, fused)), (x @ y.T).float())


@on("sm_90a")
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
@pytest.mark.exhaustive
def test_every_scale_is_decoded_exactly(device, arch, name):
    entry = og.DTYPES[name]
    codes = torch.arange(128 if name == "nvfp4" else 256).byte()[:, None].repeat(1, 32 // entry.block)
    ones = torch.ones(1, codes.shape[1]).to(entry.sf_dtype)
    a, b = encode(torch.eye(1, 32), entry.a), encode(torch.ones(len(codes), 32), entry.a)
    tensors = [tensor.to(device) for tensor in (a, b, og.to_blocked(ones), og.to_blocked(codes.view(entry.sf_dtype)))]
    for fused in (False, True):
        result = og.gemm(*tensors, atype=name, out_dtype="f32", config=config(arch, fused))
        assert_same_or_both_nan(result, decode(codes[:, :1], entry.scale).T)


@on("sm_90a", "sm_100a")
@pytest.mark.parametrize("deviation", [0.002, 2000])
def test_nvfp4_with_its_tensor_scale_is_equally_good_at_any_magnitude(device, deviation):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 256, generator=generator).to(device) * deviation for rows in (16, 64))
    (a, sfa, scale_a), (b, sfb, scale_b) = (og.quantize(each, "nvfp4", scale="tensor") for each in (x, weight))
    result = og.gemm(a, b, og.to_blocked(sfa), og.to_blocked(sfb), scale_a=scale_a, scale_b=scale_b)
    assert 0.12 < (result - x @ weight.T).norm() / (x @ weight.T).norm() < 0.15  # 0.095 from each operand


@on("sm_90a", "sm_80")
@pytest.mark.parametrize(
    "name, dtype",
    [("int4", torch.bfloat16), ("nvfp4", torch.float16), ("mxfp4", torch.bfloat16), ("e4m3", torch.float16)],
)
@pytest.mark.exhaustive
def test_linear_multiplies_by_exactly_the_dequantized_weight(device, name, dtype):
    weight = torch.randn(72, 40, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 2, 72)[:, None]
    prepared = og.prepare_weight(weight, name, dtype=dtype).to(device)
    result = og.linear(torch.eye(40, dtype=dtype, device=device).view(5, 8, 40), prepared)
    assert_same(result, prepared.dequantize().T.to(dtype).view(5, 8, 72))


@on("sm_90a", "sm_100a", "sm_80")
@pytest.mark.parametrize("rows, dtype", [(5, torch.bfloat16), (160, torch.float16)])
@pytest.mark.exhaustive
def test_linear_adds_the_offsets_of_a_fitted_weight(device, rows, dtype):
    weight = torch.randn(72, 160, generator=torch.Generator().manual_seed(0)) + torch.linspace(-3, 3, 72)[:, None]
    prepared = og.prepare_weight(weight, dtype=dtype, importance=torch.logspace(-2, 2, 160)).to(device)
    result = og.linear(torch.eye(160, dtype=dtype, device=device)[-rows:], prepared)
    assert_same(result, prepared.dequantize().T.to(dtype)[-rows:])


@on("sm_100a")
@pytest.mark.parametrize("m", [5, 80])
def test_int4_from_existing_codes_and_zero_points(device, tmp_path, m):
    generator = torch.Generator().manual_seed(0)
    codes, zeros = torch.randint(16, (24, 192), generator=generator), torch.randint(16, (24, 2), generator=generator)
    scales = 2.0 ** integers(24, 2)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()
    weight = og.prepare_weight(packed.to(device), scales=scales.to(device), zeros=zeros.to(device), group_size=96)
    values = (codes - zeros.repeat_interleave(96, 1)) * scales.double().repeat_interleave(96, 1)
    x = integers(m, 192, device=device)
    expected = (x.cpu().double() @ values.T).bfloat16()
    assert_same(og.linear(x, weight), expected)
    og.emit_kernel(x, weight, file=tmp_path / "k")
    assert_same(og.run_kernel(tmp_path / "k.cu", x, weight), expected)

"""What og.gemm and og.linear apply to their sums."""

import functools

import pytest
import torch
from torch.nn import functional

import opengemm as og
from tests.exact import assert_same, integers, product
from tests.operators.conftest import on

M, N, K = 13, 40, 72
FUNCTIONS = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def fp8(*shape, **options):
    return integers(*shape, dtype=torch.float8_e4m3fn, **options)


def powers_of_two(*shape, device):
    return 2.0 ** integers(*shape, dtype=torch.float32, device=device, low=-1)


@on("sm_90a", "sm_100a", "sm_80")
def test_the_whole_formula_with_c_as_out(device):
    a, b, bias = integers(M, K, device=device), integers(N, K, device=device), integers(N, device=device)
    c = integers(M, N, dtype=torch.float32, device=device)
    scale_a, scale_b = powers_of_two(M, 1, device=device), powers_of_two(N, 1, device=device)
    expected = (0.5 * product(a, b) * scale_a * scale_b.T - 3 * c + bias).relu()
    factors = {"scale_a": scale_a, "scale_b": scale_b}
    assert og.gemm(a, b, out=c, c=c, alpha=0.5, beta=-3, bias=bias, activation="relu", **factors) is c
    assert_same(c, expected)


@on("sm_90a")
def test_c_broadcasts_and_every_input_may_be_strided(device):
    a, b = integers(M, K, device=device), integers(N, K, device=device)
    bias = integers(2 * N, dtype=torch.float16, device=device)[::2]
    for c in (integers(M, 1, device=device), integers(N, M, device=device).T, integers(N, device=device)):
        assert_same(og.gemm(a, b, c=c, beta=2, bias=bias), product(a, b) + 2 * c + bias)


@on("sm_90a")
def test_c_is_not_read_when_beta_is_zero(device):
    a, b = integers(M, K, device=device), integers(N, K, device=device)
    assert_same(og.gemm(a, b, c=torch.full((M, N), torch.nan, device=device), beta=0), product(a, b))


@on("sm_90a")
def test_alpha_is_a_run_time_value(device):
    a, b = integers(M, K, device=device), integers(N, K, device=device)
    for alpha in (2, -0.25, 0):
        assert_same(og.gemm(a, b, alpha=alpha), alpha * product(a, b))


@on("sm_90a", "sm_100a")
def test_with_no_k_the_epilogue_still_runs(device):
    a, b, bias = integers(M, 0, device=device), integers(N, 0, device=device), integers(N, device=device)
    assert_same(og.gemm(a, b, bias=bias, activation="relu"), bias.float().relu().expand(M, N))


@pytest.mark.exhaustive
@on("sm_80")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_activations_are_as_exact_as_f32(device, name):
    extremes = torch.tensor([0.0, 1e-20, -1e-20, 90, -90, 1e30, -1e30, torch.nan])
    x = torch.cat([torch.linspace(-9, 9, 2040), extremes]).view(32, 64).to(device)
    nothing = torch.zeros(64, 0, dtype=torch.bfloat16, device=device)
    result = og.gemm(nothing[:32], nothing, c=x, beta=1, activation=name)
    torch.testing.assert_close(result.double(), FUNCTIONS[name](x.double()), rtol=1e-6, atol=3e-7, equal_nan=True)


@on("sm_90a", "sm_100a")
@pytest.mark.parametrize("layout, join", [("interleaved", og.interleave), ("halves", lambda *both: torch.cat(both))])
def test_a_gated_linear_layer(device, layout, join):
    x = integers(2, 7, K, device=device) / 8
    gate, up = integers(N, K, device=device, seed=1), integers(N, K, device=device, seed=2)
    biases = integers(2, N, device=device)
    result = og.linear(x, join(gate, up), join(*biases), "swiglu", gate_layout=layout)
    sums = [
        functional.linear(x.double(), w.double(), bias.double()) for w, bias in zip((gate, up), biases, strict=True)
    ]
    assert result.dtype == torch.bfloat16
    torch.testing.assert_close(result.double(), functional.silu(sums[0]) * sums[1], rtol=2**-8, atol=1e-5)


@on("sm_100a")
def test_linear_in_f32_is_not_rounded_to_tf32(device):
    x, weight = torch.full((K,), 1 + 2**-16, device=device), torch.eye(N, K, device=device)
    assert_same(og.linear(x, weight), torch.full((N,), 1 + 2**-16))


@on("sm_90a", "sm_100a", "sm_80")
def test_w8a8_sums_are_exact(device):
    a = torch.randint(-128, 128, (M, 256), dtype=torch.int8, generator=torch.Generator().manual_seed(0)).to(device)
    b, scale_a = a.repeat(3, 1), powers_of_two(M, 1, device=device)
    result = og.gemm(a, b, scale_a=scale_a, scale_b=torch.tensor(0.5, device=device))
    assert_same(result, product(a, b) * scale_a / 2)


@pytest.mark.exhaustive
@on("sm_90a", "sm_100a", "sm_80")
def test_block_factors_with_ragged_last_blocks(device):
    a, b = fp8(M, 304, device=device), fp8(144, 304, device=device)
    scale_a, scale_b = powers_of_two(M, 3, device=device), powers_of_two(2, 3, device=device)
    blocks = [slice(128 * i, 128 * i + 128) for i in range(3)]
    sums = [
        product(a[:, k], b[:, k]) * scale_a[:, [i]] * scale_b[:, i].repeat_interleave(128)[:144]
        for i, k in enumerate(blocks)
    ]
    for layout in (scale_a, scale_a.T.contiguous().T):
        assert_same(og.gemm(a, b, scale_a=layout, scale_b=scale_b), sum(sums))


@on("sm_90a")
def test_block_factors_of_a_with_channel_factors_of_b(device):
    a, b = fp8(M, 256, device=device), fp8(N, 256, device=device)
    scale_a, scale_b = powers_of_two(M, 2, device=device), powers_of_two(N, 1, device=device)
    expected = product(a.float() * scale_a.repeat_interleave(128, 1), b.float() * scale_b)
    assert_same(og.gemm(a, b, scale_a=scale_a, scale_b=scale_b), expected)


@on("sm_90a")
def test_nan_in_other_rows_changes_no_bit_of_the_real_ones(device):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 256, generator=generator).to(device) for rows in (16, 128))
    b, scale_b = og.quantize(weight, "e4m3", scale="128x128")

    def real_rows(padding):
        a, scale_a = og.quantize(torch.cat([x[:3], padding]), "e4m3", scale="1x128")
        return og.gemm(a, b, scale_a=scale_a, scale_b=scale_b)[:3]

    assert_same(real_rows(x[3:] * torch.nan), real_rows(x[3:]))
    assert (real_rows(x[3:]) - x[:3] @ weight.T).norm() < 0.05 * (x[:3] @ weight.T).norm()


@on("sm_100a")
def test_an_emitted_epilogue_runs_with_its_tensors(device, tmp_path):
    a, b, bias = integers(M, K, device=device), integers(N, K, device=device), integers(N, device=device)
    c, scale = integers(M, N, device=device), torch.tensor(4.0, device=device)
    tensors = {"c": c, "bias": bias, "scale_a": scale}
    _, header = og.emit_kernel(a, b, file=tmp_path / "k", alpha=0.5, beta=2, activation="relu", **tensors)
    assert "out = relu(alpha * (scale_a * a) * b^T + beta * c + bias)" in header
    assert_same(og.run_kernel(tmp_path / "k.cu", a, b, **tensors), (2 * product(a, b) + 2 * c + bias).relu())
    with pytest.raises(ValueError, match="takes a, b, c, bias, scale_a, out, and was given a, b, out"):
        og.run_kernel(tmp_path / "k.cu", a, b)
    with pytest.raises(ValueError, match=r"bias must be torch\.bfloat16"):
        og.run_kernel(tmp_path / "k.cu", a, b, **{**tensors, "bias": bias.float()})

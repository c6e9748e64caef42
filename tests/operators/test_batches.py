"""Transposed operands, batches and groups."""

import itertools

import pytest
import torch

import opengemm as og
from opengemm.dispatch import eager
from tests.exact import assert_same, integers, product
from tests.operators.conftest import on

M, N, K = 24, 40, 72


def products(a, b):
    return (a.double() @ b.double().mT).float()


def grouped_products(a, b, bounds, untouched=0.0):
    out = torch.full((len(a), b.shape[1]), untouched, device=a.device)
    for matrix, (start, end) in zip(b, itertools.pairwise(bounds), strict=True):
        out[start:end] = product(a[start:end], matrix)
    return out


@pytest.mark.exhaustive
@on("sm_90a", "sm_100a", "sm_80")
def test_a_backward_pass_copies_nothing(device):
    x, weight, gradient = (integers(*shape, device=device) for shape in ((M, K), (N, K), (M, N)))
    for a, b in ((gradient, weight.T), (gradient.T, x.T)):
        assert "workspace" not in og.emit_kernel(a, b, file=False)[1]
        assert_same(og.gemm(a, b), product(a, b))


@pytest.mark.exhaustive
@on("sm_90a", "sm_100a", "sm_80")
def test_heads_of_a_permuted_view(device):
    queries, keys = (integers(rows, 3, K, device=device).transpose(0, 1) for rows in (M, N))
    out = torch.zeros(M, 3, N, device=device).transpose(0, 1)
    assert_same(og.gemm(queries, keys, out=out), products(queries, keys))


@on("sm_90a")
def test_either_operand_may_be_shared(device):
    a, b = integers(3, M, K, device=device), integers(3, N, K, device=device)
    for x, y in (
        (a[0], b),
        (a[:1].expand(3, -1, -1), b),
        (a[:, :16], b[0]),
        (a, b[:1]),
        (a[:, :1], b[0]),
        (a[:1], b[0]),
    ):
        assert_same(og.gemm(x, y), products(x, y))
    assert og.gemm(a[:0], b[0]).shape == og.gemm(a[:0], b[:0]).shape == (0, M, N)


@on("sm_90a")
def test_each_product_may_have_its_own_bias_and_factor(device):
    a, b, bias = integers(3, M, K, device=device), integers(N, K, device=device), integers(3, N, device=device)
    scale = torch.tensor([1.0, 2, 4], device=device).view(3, 1, 1)
    assert_same(og.gemm(a, b, bias=bias, scale_a=scale), products(a, b) * scale + bias[:, None])


@on("sm_90a")
def test_a_batch_that_was_emitted_as_one_product_runs_as_a_batch(device, tmp_path):
    a, b = integers(3, 8, K, device=device), integers(N, K, device=device)
    og.emit_kernel(a, b, file=tmp_path / "k")
    assert_same(og.run_kernel(tmp_path / "k.cu", a, b), products(a, b))


@on("sm_90a", "sm_100a", "sm_80")
def test_groups_may_be_empty_or_ragged_and_a_given_out_keeps_its_other_rows(device):
    a, b = integers(45, K, device=device), integers(3, N, K, device=device)
    for bounds in ([0, 0, 9, 9], [0, 17, 18, 45], [5, 5, 5, 5], [7]):
        out = torch.full((45, N), -1.0, device=device)
        og.grouped_gemm(a, b[: len(bounds) - 1], torch.tensor(bounds, dtype=torch.int32, device=device), out)
        assert_same(out, grouped_products(a, b[: len(bounds) - 1], bounds, untouched=-1.0))


@pytest.fixture
def dirty_memory():
    """New tensors start as NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@on("sm_90a")
@pytest.mark.parametrize("n, dtype", [(N, torch.float32), (13, torch.bfloat16)])
def test_rows_in_no_group_of_a_new_result_are_zeros(device, dirty_memory, tmp_path, n, dtype):
    a, b = integers(75, K, device=device), integers(3, n, K, device=device)
    for bounds in ([3, 3, 9, 40], [0, 0, 0, 0], [75, 75, 75, 75], [4, 20, 21, 70]):
        offsets = torch.tensor(bounds, dtype=torch.int32, device=device)
        assert_same(og.grouped_gemm(a, b, offsets, out_dtype=dtype), grouped_products(a, b, bounds).to(dtype))
    if n == N:
        og.emit("grouped_gemm", a, b, offsets, file=tmp_path / "k")
        assert_same(og.run_kernel(tmp_path / "k.cu", a, b, offsets=offsets), grouped_products(a, b, bounds))


@on("sm_90a", "sm_100a", "sm_80")
def test_offsets_that_fall_or_leave_the_rows_give_nan(device):
    a, b = integers(45, K, device=device), integers(3, N, K, device=device)
    for bounds in ([0, 30, 4, 45], [-1, 4, 30, 45], [0, 4, 30, 46], [-(2**31), 2**31 - 1, 0, 0]):
        guarded = torch.ones(47, N, device=device)
        og.grouped_gemm(a, b, torch.tensor(bounds, dtype=torch.int32, device=device), guarded[1:-1])
        assert guarded[1:-1].isnan().all() and guarded[[0, -1]].eq(1).all()


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_gathering_a_row_that_does_not_exist_stops_the_kernel_only_within_a_group(arch):
    a, gather = torch.ones(8, 64).bfloat16(), torch.tensor([7, 8], dtype=torch.int32)
    with og.simulator(arch):
        result = og.grouped_gemm(a, a[None], torch.tensor([0, 1], dtype=torch.int32), gather=gather)
        assert result.tolist() == [[64] * 8, [0] * 8]
        with pytest.raises(og.sim.SimulationError, match="trap"):
            og.grouped_gemm(a, a[None], torch.tensor([0, 2], dtype=torch.int32), gather=gather)


def test_bad_offsets_stop_a_product_of_integers():
    a = torch.ones(8, 64, dtype=torch.int8)
    with og.simulator("sm_80"), pytest.raises(og.sim.SimulationError, match="trap"):
        og.grouped_gemm(a, a[None], torch.tensor([0, 9], dtype=torch.int32))


@on("sm_80", "sm_90a", "sm_100a")
@pytest.mark.parametrize("groups", [159, 160, 512, 513])
def test_more_groups_than_a_warp_scans_at_once(device, groups):
    a, b = integers(45, K, device=device), integers(groups, 8, K, device=device)
    cuts = torch.randint(46, (9,), generator=torch.Generator().manual_seed(groups)).sort().values.tolist()
    bounds = [cuts[index * 8 // groups] for index in range(groups + 1)]
    offsets = torch.tensor(bounds, dtype=torch.int32, device=device)
    assert_same(og.grouped_gemm(a, b, offsets), grouped_products(a, b, bounds))
    offsets[-2] = 46
    assert og.grouped_gemm(a, b, offsets).isnan().all()


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_small_groups_take_one_launch_unless_they_are_very_many(arch, grids):
    for groups, expected in ((128, 1), (513, 2)):
        grids.clear()
        with og.simulator(arch):
            og.grouped_gemm(integers(45, K), integers(groups, 8, K), torch.arange(groups + 1).int().clamp(max=45))
        assert len(grids) == expected


@on("sm_90a")
def test_fp8_groups_with_a_factor_for_each_token_and_expert(device, tmp_path):
    a, b = (integers(*shape, 80, dtype=torch.float8_e4m3fn, device=device) for shape in ((45,), (3, N)))
    offsets = torch.tensor([0, 20, 21, 45], dtype=torch.int32, device=device)
    scales = {
        "scale_a": torch.arange(45.0, device=device)[:, None],
        "scale_b": torch.tensor([1.0, 2, 4], device=device).view(3, 1, 1),
    }
    expected = grouped_products(a.float() * scales["scale_a"], b.float() * scales["scale_b"], offsets.tolist())
    assert_same(og.grouped_gemm(a, b, offsets, **scales), expected)
    og.emit("grouped_gemm", a, b, offsets, file=tmp_path / "k", **scales)
    assert_same(og.run_kernel(tmp_path / "k.cu", a, b, offsets=offsets, **scales), expected)


def test_no_rows_builds_nothing(device, monkeypatch):
    monkeypatch.delattr(eager, "build_plan")
    offsets = torch.zeros(4, dtype=torch.int32, device=device)
    assert og.grouped_gemm(integers(0, K, device=device), integers(3, N, K, device=device), offsets).shape == (0, N)


@on("sm_90a")
def test_a_config_for_32_rows_is_right_for_more(device):
    b, config = integers(N, K, device=device), {"block_m": 32, "block_n": 128, "stages": 3, "swap_ab": True}
    for m in (32, 33, 47, 63):
        a = integers(m, K, device=device)
        assert_same(og.gemm(a, b, config=config), product(a, b))

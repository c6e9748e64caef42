"""og.gemm and og.run_kernel as users call them."""

import pytest
import torch

import opengemm as og
from opengemm.dispatch import eager
from tests.exact import assert_same, integers, product
from tests.sampling import sampled

M, N, K = 13, 40, 72


def surrounded(values, offset, strides):
    """The same values at other strides, in a buffer of NaN."""
    buffer = torch.full((offset + 8 * values.numel() + 64,), float("nan"), dtype=values.dtype, device=values.device)
    view = buffer.as_strided(values.shape, strides, offset)
    view.copy_(values)
    return view, buffer


VIEWS = {
    "wider rows": lambda rows, cols: (8, (cols + 8, 1)),
    "misaligned base": lambda rows, cols: (1, (cols, 1)),
    "odd row stride": lambda rows, cols: (0, (cols + 3, 1)),
    "every other column": lambda rows, cols: (0, (2 * cols, 2)),
    "transposed": lambda rows, cols: (0, (1, rows)),
}


@pytest.fixture
def operands(device):
    return integers(M, K, device=device), integers(N, K, device=device)


def test_result_is_row_major_f32(operands):
    result = og.gemm(*operands)
    assert result.stride() == (N, 1)
    assert_same(result, product(*operands))


@pytest.mark.parametrize("view", VIEWS)
def test_operands_may_be_any_view(operands, view):
    a, b = (surrounded(each, *VIEWS[view](*each.shape))[0] for each in operands)
    assert_same(og.gemm(a, b), product(*operands))


def test_operands_may_be_expanded_or_overlap_themselves(device):
    a = integers(1, K, device=device).expand(M, K)
    b = integers(N * 8 + K, device=device).as_strided((N, K), (8, 1))
    assert_same(og.gemm(a, b), product(a, b))


def test_nan_beyond_k_is_not_read(device):
    a, b = (surrounded(integers(rows, 67, device=device), 0, (72, 1))[0] for rows in (M, N))
    assert_same(og.gemm(a, b), product(a, b))


@pytest.mark.parametrize("view", VIEWS)
def test_out_may_be_any_view_and_its_gaps_stay_untouched(operands, view):
    out, buffer = surrounded(torch.zeros(M, N, device=operands[0].device), *VIEWS[view](M, N))
    assert og.gemm(*operands, out=out) is out
    assert_same(out, product(*operands))
    assert int(buffer.isnan().sum()) == buffer.numel() - M * N


def test_alignment_is_checked_on_every_call(device):
    buffers = integers(M * K + 8, device=device), integers(N * K + 8, device=device)
    for offset in (0, 1, 8, 0):
        a, b = (buffer[offset : offset + rows * K].view(rows, K) for buffer, rows in zip(buffers, (M, N), strict=True))
        assert_same(og.gemm(a, b), product(a, b))


def test_out_may_interleave_with_an_input_but_not_overlap_it(device):
    buffer, b = integers(M, K + N, device=device), integers(N, K, device=device)
    a = buffer[:, :K]
    expected = product(a, b, torch.bfloat16)
    assert_same(og.gemm(a, b, out=buffer[:, K:]), expected)
    before = buffer.clone()
    # The same shapes, strides and alignment as the call that just passed.
    with pytest.raises(ValueError, match=r"out overlaps a.*a\.clone\(\)"):
        og.gemm(a, b, out=buffer[:, K - 16 : K - 16 + N])
    assert_same(buffer, before)


def test_writing_out_is_visible_to_autograd(operands):
    out = torch.zeros(M, N, device=operands[0].device)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    og.gemm(*operands, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("m, n, k", [(0, 8, 8), (8, 0, 8), (5, 7, 0), (0, 0, 0)])
def test_empty_products_build_nothing(device, monkeypatch, m, n, k):
    monkeypatch.delattr(eager, "build_plan")
    a, b = integers(m, k, device=device), integers(n, k, device=device)
    assert_same(og.gemm(a, b), torch.zeros(m, n))
    assert_same(og.gemm(a, b, out=torch.ones(m, n, device=device)), torch.zeros(m, n))


def test_integers_give_s32_and_uint8_needs_its_type_named(device):
    a = torch.full((M, 128), -128, dtype=torch.int8, device=device)
    b = torch.full((N, 128), 255, dtype=torch.uint8, device=device)
    with pytest.raises(TypeError, match="btype"):
        og.gemm(a, b)
    assert_same(og.gemm(a, b, btype="u8"), torch.full((M, N), -128 * 255 * 128, dtype=torch.int32))


def test_f32_is_rounded_to_tf32_not_truncated(device):
    a, b = torch.zeros(M, 8, device=device), torch.zeros(N, 8, device=device)
    a[:, 0], b[:, 0] = 1 + 0.75 * 2**-10, 1
    assert_same(og.gemm(a, b), torch.full((M, N), 1 + 2**-10))


@pytest.mark.exhaustive
def test_run_kernel_runs_the_file_as_it_is_now(operands, tmp_path):
    path = tmp_path / "a $folder's name" / "my kernel.cu"
    source, _ = og.emit_kernel(*operands, file=path)
    assert_same(og.run_kernel(path, *operands), product(*operands))

    path.write_text(source.replace("constexpr int kK = 72;", "constexpr int kK = 64;"))
    assert_same(og.run_kernel(path, *operands), product(*(each[:, :64] for each in operands)))
    wider_a, _ = surrounded(operands[0], *VIEWS["wider rows"](M, K))
    assert_same(og.run_kernel(path, wider_a, operands[1]), product(*(each[:, :64] for each in operands)))


def test_emitted_kernel_of_unaligned_shape_brings_its_own_workspace(device, tmp_path):
    a, b = integers(7, 35, device=device), integers(9, 35, device=device)
    og.emit_kernel(a, b, file=tmp_path / "odd", dtype="bf16")
    assert_same(og.run_kernel(tmp_path / "odd.cu", a, b), product(a, b, torch.bfloat16))


@pytest.mark.parametrize("arch", sampled(["sm_88", "sm_110", "sm_87", "sm_121"]))
def test_the_rarer_architectures_get_the_portable_kernel(arch):
    a, b = integers(24, 72), integers(40, 72)
    with og.simulator(arch):
        assert_same(og.gemm(a, b), product(a, b))

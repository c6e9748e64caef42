"""The GEMM entries of the kernel-set and pto-kernels adapters."""

import pickle
from types import SimpleNamespace

import pytest
import torch

from opengemm.compat import kernel_set as ks
from opengemm.compat.pto_kernels import pto_batch_matrix_square, pto_simple_matmul
from tests.exact import assert_same, integers

M, N, K = 8, 24, 32


def times(a, b):
    return a.double() @ b.double()


@pytest.mark.exhaustive
@pytest.mark.parametrize("trans_a, trans_b", [(False, False), (True, True)])
def test_gemm_with_row_strides_alpha_and_beta(device, trans_a, trans_b):
    a, b, c = (integers(40, 48, dtype=torch.float16, device=device, seed=seed) for seed in range(3))
    expected = c.clone()
    x, y = (a[:K, :M].T if trans_a else a[:M, :K]), (b[:N, :K].T if trans_b else b[:K, :N])
    expected[:M, :N] = 2 * times(x, y) - c[:M, :N]
    assert ks.gemm.gemm(c, a, b, M, N, K, trans_a, trans_b, 48, 48, 48, 2.0, -1.0) is c
    assert_same(c, expected)


def test_raw_addresses_and_true_f32(device):
    a, b = torch.full((M, K), 1 + 2**-16, device=device), torch.eye(K, N, device=device)
    c = torch.full((M, N), torch.nan, device=device)
    pointers = c.data_ptr(), SimpleNamespace(data_ptr=a.data_ptr), b.data_ptr()
    with pytest.raises(ValueError, match="dtype must be given"):
        ks.gemm.gemm(*pointers, M, N, K)
    assert ks.gemm.gemm(*pointers, m=M, n=N, k=K, dtype=ks.DType.F32, stream=0) == c.data_ptr()
    assert_same(c, a[:, :N])


def test_gemm_bias_act(device):
    a, b, bias, d = (integers(*shape, device=device) for shape in ((M, K), (K, N), (N,), (M, N)))
    ks.gemm.gemm_bias_act(d, a, b, M, N, K, bias, 0.5, ks.Activation.RELU, stream="current")
    assert_same(d, (times(a, b) / 2 + bias).relu().bfloat16())


def test_gemm_batched_with_a_shared_operand(device):
    a, b, c = (integers(*shape, device=device) for shape in ((M, K), (3, K, N), (3, M, N)))
    ks.gemm.gemm_batched(c, a, b, 3, M, N, K, stride_a=0)
    assert_same(c, times(a, b).bfloat16())


def test_gemm_w8a8(device):
    a, b = (integers(*shape, dtype=torch.int8, device=device) for shape in ((M, K), (K, N)))
    a_scale, b_scale = torch.tensor([0.5], device=device), torch.arange(float(N), device=device)
    bias, c = integers(N, dtype=torch.float32, device=device), torch.empty(M, N, device=device)
    ks.gemm.gemm_w8a8(c, a, b, a_scale, b_scale, M, N, K, bias, a_mode=ks.QuantMode.PER_TENSOR)
    assert_same(c, (times(a, b) * a_scale * b_scale + bias).float())


@pytest.mark.parametrize("group, has_zeros", [(8, True), (0, False)])
def test_gemm_w4a16(device, group, has_zeros):
    size = group or K
    codes = torch.randint(16, (K, N), generator=torch.Generator().manual_seed(0)).to(device)
    scales = 2.0 ** integers(K // size, N, dtype=torch.float16, device=device)
    zeros = integers(K // size, N, dtype=torch.float16, device=device, seed=1) + 7.5
    a, c = integers(M, K, dtype=torch.float16, device=device), torch.empty(M, N, dtype=torch.float16, device=device)
    packed = (codes[0::2] + 16 * codes[1::2]).byte()
    ks.gemm.gemm_w4a16(c, a, packed, scales, zeros if has_zeros else None, M, N, K, group)
    weight = (codes - has_zeros * zeros.repeat_interleave(size, 0)) * scales.repeat_interleave(size, 0)
    assert_same(c, times(a, weight).half())
    with pytest.raises(ks.KernelSetError, match="no gradient for scales"):
        ks.gemm.gemm_w4a16(c, a, packed, scales.requires_grad_(), None, M, N, K, group)


def test_grouped_gemm(device):
    a, b, c = (integers(*shape, device=device) for shape in ((9, K), (3, K, N), (9, N)))
    offsets = torch.tensor([0, 2, 2, 9], dtype=torch.int32, device=device)
    assert ks.moe.grouped_gemm(c, a, b, offsets, 3, 9, N, K) is c
    assert_same(c, torch.cat([times(a[:2], b[0]), times(a[2:], b[2])]).bfloat16())
    assert ks.moe.grouped_gemm(0, 0, b, offsets, 3, 0, N, K) == 0


def test_errors_have_kernel_sets_types(device):
    a = integers(K, K, device=device)
    c = torch.zeros_like(a)
    with pytest.raises(ValueError, match="b is not contiguous"):
        ks.gemm.gemm(c, a, a.T, K, K, K)
    with pytest.raises(TypeError, match="b must be a tensor, an address"):
        ks.gemm.gemm(c, a, [1.0], K, K, K)
    for arguments, status, message in (
        ((c, a, a, 0, K, K), "INVALID_ARGUMENT", "m must be an integer of at least 1"),
        ((c, a, a, K, K, 2 * K), "INVALID_ARGUMENT", "a has 1024 elements, and the sizes need 2048"),
        ((c, a, a.half(), K, K, K), "UNSUPPORTED_DTYPE", "b is torch.float16"),
        ((a, a, c, K, K, K), "INVALID_ARGUMENT", "overlaps"),
    ):
        with pytest.raises(ks.KernelSetError, match=message) as caught:
            ks.gemm.gemm(*arguments)
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.status_name, error.func) == (f"KS_ERROR_{status}", "ks_gemm")
    assert not c.any()


def test_pto_products(device):
    a, b = integers(40, 40, device=device), integers(40, 40, device=device, seed=1)
    assert_same(pto_simple_matmul(a, b), times(a, b).float())
    x = integers(2, 16, 16, dtype=torch.float32, device=device) * (1 + 2**-12)
    torch.testing.assert_close(pto_batch_matrix_square(x), times(x, x).float(), rtol=0, atol=1e-4)
    with pytest.raises(RuntimeError, match="3 dimensions"):
        pto_batch_matrix_square(a)
    with pytest.raises(RuntimeError, match="convert one"):
        pto_simple_matmul(a, b.half())

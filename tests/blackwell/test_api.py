"""Blackwell's formats through the public functions, with the cost model's configs."""

import pytest
import torch

import opengemm as og
from tests.blackwell.running import exact_operand, exact_result
from tests.blackwell_cases import PAIR, STEAL, row
from tests.exact import assert_same
from tests.sampling import sampled


def operands(dtype, m, n, k):
    """The arguments of gemm, and the right result."""
    entry = og.DTYPES[dtype]
    a, sfa, a_values = exact_operand(entry, entry.a, m, k, 0)
    b, sfb, b_values = exact_operand(entry, entry.b, n, k, 1)
    return (a, b, sfa, sfb), (a_values @ b_values.T).to(entry.out_dtype)


@pytest.mark.parametrize("dtype", sampled(og.DTYPES))
def test_gemm_takes_every_format(dtype):
    tensors, expected = operands(dtype, 5, 24, 160 if og.DTYPES[dtype].scale else 128)
    with og.simulator("sm_100a"):
        assert_same(og.gemm(*tensors, atype=dtype), expected)


@pytest.mark.parametrize(
    ("arch", "dtype", "k"), [("sm_100a", "nvfp4", 16), ("sm_103a", "mxfp4", 320), ("sm_103a", "mxfp8", 32)]
)
def test_an_emitted_kernel_runs(arch, dtype, k, tmp_path):
    tensors, expected = operands(dtype, 3, 16, k)
    source, _ = og.emit_kernel(*tensors, file=tmp_path / "kernel.cu", atype=dtype, arch=arch)
    assert "tcgen05.mma" in source
    with og.simulator(arch):
        assert_same(og.run_kernel(tmp_path / "kernel.cu", *tensors), expected)


def test_a_nan_scale_inside_k_reaches_just_its_row():
    (a, b, sfa, sfb), expected = operands("nvfp4", 3, 16, 16)
    sfa.view(torch.uint8)[16] = 0x7F  # row 1's only scale
    with og.simulator("sm_100a"):
        result = og.gemm(a, b, sfa, sfb, atype="nvfp4")
    assert result[1].isnan().all()
    assert_same(result[::2], expected[::2])


@pytest.mark.parametrize("seed", range(3))
def test_clusters_that_compete_for_patches_do_each_once(seed):
    case = row("bf16", 128, 16, PAIR, STEAL)
    with og.simulator("sm_100a", sms=6, seed=seed):
        assert_same(*exact_result(case, 5 * 256 + 8))


def test_sm_103a_has_no_integer_tcgen05_and_uses_the_portable_kernel():
    a = torch.ones(8, 32, dtype=torch.int8)
    with og.simulator("sm_103a"):
        assert "mma.sync" in og.emit_kernel(a, a, file=False)[0]
        assert_same(og.gemm(a, a), torch.full((8, 8), 32, dtype=torch.int32))

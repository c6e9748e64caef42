"""Attention at sizes that the simulator cannot do."""

import pytest
import torch

import opengemm as og
from tests.families.test_attention import BOTH_KERNELS, assert_within_twice_torchs_error, random_qkv


@BOTH_KERNELS
@pytest.mark.parametrize("head_dim", range(32, 257, 32))
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_errors_are_within_twice_torchs_at_every_head_size(dtype, head_dim, portable):
    assert_within_twice_torchs_error(random_qkv(2049, 2049, "cuda", (2,), (8, 2), head_dim, dtype), portable)


@BOTH_KERNELS
@pytest.mark.parametrize("sequences, heads", [(70001, 1), (4200, 16)])
def test_more_sequences_and_heads_than_a_grids_second_axis_holds(sequences, heads, portable):
    """With one key, the result is its value."""
    q, k, v = random_qkv(1, 1, "cuda", (sequences,), (heads, heads))
    out, lse = og.flash_attn(q, k, v, with_lse=True, portable=portable)
    assert torch.equal(out, v)
    torch.testing.assert_close(og.flash_attn_backward(q, q, k, v, out, lse, portable=portable)[2], q)
    bounds = torch.arange(sequences + 1, dtype=torch.int32, device="cuda")
    assert torch.equal(og.flash_attn_varlen(q[:, 0], k[:, 0], v[:, 0], bounds, bounds, portable=portable), v[:, 0])
    caches = k.transpose(1, 2), v.transpose(1, 2)
    assert torch.equal(og.paged_attn_decode(q[:, 0], *caches, bounds[:-1, None], bounds.diff()), v[:, 0])


@pytest.mark.parametrize(("one_pass", "tensors"), [(False, 4), (True, 6)])
def test_no_matrix_of_scores_is_stored(one_pass, tensors):
    """The result and three gradients; and in one pass, the f32 sums of grad_q."""
    config = {"held_rows": 128, "key_step": 64, "query_step": 64, "stages": 2, "one_pass": one_pass}
    qkv = random_qkv(65536, 65536, "cuda", heads=(1, 1), head_dim=128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    og.flash_attn_backward(qkv[0], *qkv, *og.flash_attn(*qkv, with_lse=True), config=config)
    assert torch.cuda.max_memory_allocated() - before < (tensors + 1) * qkv[0].nbytes


def test_offsets_past_two_to_the_31():
    q, k, v = (
        torch.empty_strided((3, 70, 1, 64), (2**30 + 256, 64, 64, 1), dtype=torch.bfloat16, device="cuda").normal_()
        for _ in range(3)
    )
    for portable in (False, True):
        close_together = og.flash_attn(q.contiguous(), k.contiguous(), v.contiguous(), portable=portable)
        assert torch.equal(og.flash_attn(q, k, v, portable=portable), close_together)

"""The stages of pto-kernels, put together as its users do, against the recurrence in float64."""

import pytest
import torch

import opengemm as og
from opengemm.compat import pto_kernels as pto
from opengemm.ops.delta_rule.formulas import recurrence
from tests.families import conftest
from tests.families.test_delta_rule import assert_near, random_inputs

device = conftest.device


def packed_inputs(model, tokens, device, key_heads):
    inputs = random_inputs(model, [0, tokens], device, heads=(key_heads, 2), dims=(16, 32))
    return [inputs[name][0] for name in ("q", "k", "v", "g", "beta")]


def head_major(*tensors):
    return [each.transpose(0, 1).contiguous() for each in tensors]


@pytest.mark.exhaustive
def test_gdn_on_a_batch_with_grouped_heads(device):
    q, k, v, g, beta = inputs = packed_inputs(og.gated_delta_rule, 2 * 140, device, key_heads=1)
    ones, sizes = torch.ones(128, 128, device=device), {"batch_size": 2, "seq_len": 140}
    gates, beta = head_major(pto.pto_gdn_chunk_cumsum(g, 2, 140, torch.zeros(1)), beta)
    lower = pto.pto_gdn_scaled_dot_kkt(k, beta, gates, ones.tril(-1), **sizes)
    inverse = pto.pto_tri_inv_rec_unroll(lower.view(2, 140, 2, 128), is_bsnd_format=True, is_lower=True)
    w, u = pto.pto_gdn_wy_fast(k, v, beta, gates, inverse.flatten(0, 1), **sizes)
    states, v_new, final = pto.pto_chunk_h(k, w, u, gates, **sizes, total_chunks=4)
    out = pto.pto_gdn_chunk_o(q, k, v_new, states.flatten(0, 1), gates, ones.tril(), **sizes)

    expected, expected_final = recurrence(*(each.double().unflatten(0, (2, 140)) for each in inputs), scale=1)
    assert (states.shape, final.dtype) == ((4, 2, 16, 32), torch.float16)
    assert_near(out, expected.flatten(0, 1), torch.float16)
    assert_near(final, expected_final, torch.float16)


@pytest.mark.exhaustive
def test_kda_on_packed_sequences_with_gates_whose_exponential_would_overflow(device):
    q, k, v, g, beta = packed_inputs(og.kda, 150, device, key_heads=2)
    g[..., :4] *= 200  # their sums reach -400
    bounds = torch.tensor([0, 7, 7, 150], device=device).int()
    expected, _ = recurrence(*(each.double()[None] for each in (q, k, v, g.half(), beta)), scale=1, cu_seqlens=bounds)

    sizes = {"batch_size": 3, "seq_len": 0, "cu_seqlens": bounds}
    q, k, gates, beta = head_major(q, k, pto.pto_kda_gate_cumsum(g.half(), **sizes), beta)
    lower = pto.pto_kda_kkt(k, gates, beta, **sizes)
    u, w = pto.pto_kda_wy(k, v, gates, beta, pto.pto_tri_inv_rec_unroll(lower, bounds, True, True), **sizes)
    states, v_new = pto.pto_kda_chunk_h(k, w, u, gates, **sizes, total_chunks=3, chunk_size=128)
    mask = torch.ones(128, 128, device=device).tril()
    assert_near(pto.pto_kda_chunk_o(q, k, v_new, states, gates, mask, **sizes, total_chunks=3), expected[0], q.dtype)


def test_the_inverses(device):
    upper = torch.randn(3, 7, 7, device=device).triu(1).half()
    expected = (upper.double() + torch.eye(7, device=device)).inverse()
    torch.testing.assert_close(pto.pto_tri_inv_trick(upper), expected.float())
    assert torch.equal(pto.pto_tri_inv_ns(upper, num_iters=1, scale_value=3.0), pto.pto_tri_inv_trick(upper))
    lower = upper.mT.contiguous()
    torch.testing.assert_close(pto.pto_tri_inv(lower), expected.mT.half())
    torch.testing.assert_close(pto.pto_tri_inv(lower.mT), expected.mT.half())
    torch.testing.assert_close(pto.pto_tri_inv_rec_unroll(upper), expected.half())


def test_bad_input_is_a_runtime_error(device):
    _, k, v, g, beta = packed_inputs(og.gated_delta_rule, 130, device, key_heads=2)
    ones, bounds = torch.ones(128, 128, device=device), torch.tensor([0, 130], device=device).int()
    for message, call in {
        "130 tokens, but batch_size": lambda: pto.pto_gdn_chunk_cumsum(g, 2, 64),
        "batch_size=2 needs": lambda: pto.pto_gdn_chunk_cumsum(g, 2, 0, bounds),
        r"g must be \[T, H, D\]": lambda: pto.pto_kda_gate_cumsum(g, 1, 130),
        "without its diagonal": lambda: pto.pto_gdn_scaled_dot_kkt(k, beta.T, g.T, ones.tril(), 1, 130),
        "f16 or bf16": lambda: pto.pto_gdn_scaled_dot_kkt(k.float(), beta.T, g.T, ones.tril(-1), 1, 130),
        "total_chunks": lambda: pto.pto_chunk_h(k, k, v, g.T, batch_size=1, seq_len=130),
        "room for 1 chunks": lambda: pto.pto_chunk_h(k, k, v, g.T, batch_size=1, seq_len=130, total_chunks=1),
        "chunk_size must be 128": lambda: pto.pto_kda_chunk_h(k, k, v, g, None, 1, 130, 3, 64),
        "is_bsnd_format=True": lambda: pto.pto_tri_inv_rec_unroll(ones, bounds),
        "must be a torch.Tensor": lambda: pto.pto_tri_inv([[1.0]]),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()

import math

import pytest
import torch

import opengemm as og


@pytest.mark.parametrize("grouped", [False, True])
def test_nan_masked_and_tied_rows_get_distinct_experts(device, grouped):
    logits = torch.tensor([math.nan, -math.inf, 1, math.nan], device=device)[:, None].repeat(1, 24)
    logits[3, 20] = 0
    weights, indices = og.gate_sigmoid_group_topk(logits, 4, 2, 3) if grouped else og.gate_softmax_topk(logits, 3)
    assert indices.tolist() == [[0, 1, 2], [0, 1, 2], [0, 1, 2], [20, 0, 1]]
    expected = torch.tensor([math.nan, 0, 1 / 3, math.nan])[:, None].expand(4, 3)
    torch.testing.assert_close(weights.cpu(), expected, equal_nan=True)


def test_one_bad_logit_spoils_the_weights_of_its_row_alone(device):
    logits = torch.randn(3, 24, device=device)
    logits[0, 23], logits[1, 5] = math.nan, math.inf
    assert og.gate_softmax_topk(logits, 3)[0].isnan().sum(1).tolist() == [3, 3, 0]
    assert og.gate_sigmoid_group_topk(logits, 4, 2, 3)[0].isnan().sum(1).tolist() == [3, 0, 0]


def test_pairs_that_name_no_expert_are_skipped(device):
    indices = torch.tensor([[-1, 2], [24, 99999], [2, 0]], dtype=torch.int32, device=device)
    ids, offsets = og.compute_permutation(indices, 24)
    assert (ids.tolist(), offsets.tolist()) == ([5, 1, 4, -1, -1, -1], [0, 1, 1] + [3] * 22)
    x = torch.tensor([[1.0], [2.0], [3.0]], device=device).repeat(1, 8)
    rows = og.permute(x, ids, 2)
    assert rows[:, 0].tolist() == [3, 1, 3, 0, 0, 0]
    rows[3:] = math.nan  # they are never read
    assert og.unpermute(rows, ids, torch.ones(3, 2, device=device))[:, 0].tolist() == [1, 0, 6]


def test_a_whole_layer(device):
    x, experts = torch.randint(-2, 3, (9, 64), device=device), torch.randint(-2, 3, (4, 32, 64), device=device)
    logits = torch.randn(9, 4, device=device)
    logits[:, 1] = -math.inf  # an expert with no tokens
    weights, indices = og.gate_softmax_topk(logits, 2)
    ids, offsets = og.compute_permutation(indices, 4)
    products = og.grouped_gemm(og.permute(x.bfloat16(), ids, 2), experts.bfloat16(), offsets, out_dtype=torch.float32)
    expected = torch.einsum("ts,tsnk,tk->tn", weights.double(), experts[indices].double(), x.double())
    torch.testing.assert_close(og.unpermute(products, ids, weights), expected.float())

import math

import pytest
import torch

import opengemm as og
from opengemm import sim
from opengemm.ops.sampling import philox_uniform

INF, NAN = math.inf, math.nan


def padded(rows, device, cols=264):
    """The other columns can never be drawn."""
    logits = torch.tensor(rows, device=device)
    return torch.nn.functional.pad(logits, (0, cols - logits.shape[1]), value=-INF)


def test_philox_gives_random123s_known_answers():
    zero, ones = torch.tensor(0), torch.tensor(-1)
    assert philox_uniform(zero, zero, zero) == ((0x6627E8D5 >> 8) + 0.5) / 2**24
    assert philox_uniform(ones, ones, ones) == ((0x408F276D >> 8) + 0.5) / 2**24


def test_softmax_of_masked_huge_and_tiny_logits(device):
    x = padded([[3e38, 3e38, 0], [-9e4, -9e4, -INF], [0, math.log(3), -INF]], device)
    expected = torch.tensor([[0.5, 0.5, 0], [0.5, 0.5, 0], [0.25, 0.75, 0]], device=device)
    torch.testing.assert_close(og.softmax(x)[:, :3], expected)
    torch.testing.assert_close(og.log_softmax(x)[1:, :3], expected[1:].log())
    assert not og.softmax(x)[:, 3:].any()


def test_argmax_takes_the_first_of_equals_and_nan_as_torch_does(device):
    x = padded([[1, 2, 2], [NAN, -5, NAN], [NAN, NAN, -INF], [-0.0, 0.0, -1], [5, INF, INF]], device)
    assert og.argmax(x, skip_nan=True).tolist() == [1, 1, 0, 0, 1]
    x[4, [100, 101, 200]] = NAN
    assert og.argmax(x).tolist() == x.argmax(1).tolist() == [1, 0, 0, 0, 100]


@pytest.mark.parametrize("top_k, top_p", [(5000, 0.0), (0, 1.0), (1, 1e-9)])
def test_every_row_gets_a_token_of_the_vocabulary(device, top_k, top_p):
    x = torch.randn(5, 1003, device=device)
    x[0], x[1], x[2, -2:], x[3, 7] = NAN, -INF, NAN, INF
    tokens, probs = og.sample(x, 0.7, top_k, top_p, seed=1, with_probs=True)
    assert (tokens[:4].tolist(), probs[:4].nan_to_num(-1).tolist()) == ([0, 0, 1001, 7], [-1, 0, -1, 1])
    assert 0 <= tokens[4] < 1003


def test_the_cuts_keep_the_token_that_crosses_them_and_its_ties(device):
    x = padded([[0.1, 0.4, 0.2, 0.2, 0.05, 0.05]] * 64, device, 8).clamp(min=0).log()
    drawn = {cut: set(og.sample(x, 1.0, *cut, seed=3).tolist()) for cut in ((1, 1), (2, 1), (0, 0.39), (0, 0.41))}
    assert list(drawn.values()) == [{1}, {1, 2, 3}, {1}, {1, 2, 3}]
    assert set(og.sample(x, 0, seed=3).tolist()) == {1}


def test_zero_and_tiny_options_take_the_likeliest_token(device):
    x = torch.randn(6, 264, device=device)
    best = x.argmax(1).tolist()
    for tiny in (0, 1e-60, 1e-40):
        assert og.sample(x, top_p=tiny, seed=1).tolist() == og.sample(x, tiny, seed=1).tolist() == best
    temperatures, top_ps = torch.tensor([[0, 1e-40, 1e-30, 1, 1, 1], [1, 1, 1, 0, 1e-40, 1e-9]], device=device)
    rows = {"temperatures": temperatures, "top_ps": top_ps, "top_ks": torch.full((6,), -1, device=device)}
    assert og.sample(x, **rows, seed=1).tolist() == best


@pytest.mark.parametrize(
    "name, value", [("temperatures", -1), ("temperatures", NAN), ("top_ks", -2), ("top_ps", -0.1), ("top_ps", 90)]
)
def test_an_option_out_of_range_is_refused_on_the_host_and_on_the_device(name, value):
    x, rows = (
        torch.randn(6, 264),
        {"temperatures": torch.ones(6), "top_ps": torch.ones(6), "top_ks": torch.ones(6).long()},
    )
    rows[name][4] = value
    with og.simulator("sm_90a"):
        with pytest.raises(ValueError, match=f"{name[:-1]} must be"):
            og.sample(x, **{name[:-1]: value})
        with pytest.raises(sim.SimulationError, match="assertion failed"):
            og.sample(x, **rows, seed=1)


def test_a_seed_is_not_ignored():
    with pytest.raises(ValueError, match="drop seed="):
        og.sample(torch.zeros(1, 8), seed=3, state=torch.zeros(2).long())


def test_a_state_on_the_device_moves_on_by_one_offset_a_call(device):
    x, state = torch.zeros(5, 64, device=device), torch.tensor([11, 2**32 - 1], device=device)
    draws = [og.sample(x, state=state).tolist() for _ in range(2)]
    assert draws == [og.sample(x, seed=11, offset=2**32 - 1 + call).tolist() for call in range(2)]
    assert draws[0] != draws[1]
    assert state.tolist() == [11, 2**32 + 1]


def test_a_rows_own_seed_draws_the_same_anywhere_in_the_batch(device):
    x, seeds = torch.zeros(3, 64, device=device), torch.tensor([5, 6, 7], device=device)
    tokens = og.sample(x, seeds=seeds)
    assert len(set(tokens.tolist())) == 3
    assert torch.equal(og.sample(x, seeds=seeds.flip(0)), tokens.flip(0))


def test_with_no_seed_torchs_generator_decides(device):
    x, draws = torch.zeros(5, 64, device=device), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(og.sample(x).tolist())
    assert draws[0] == draws[1] != draws[2]

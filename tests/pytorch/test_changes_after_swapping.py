"""What happens to a swapped model later: checkpoints, wrappers, and writes to the floats that a layer shares."""

import copy
import pickle

import pytest
import torch
from torch import nn

import opengemm as og

pytestmark = pytest.mark.filterwarnings("ignore::opengemm.messages.OpenGemmWarning")


class Model(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.embed, self.first, self.second = nn.Embedding(48, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.head = nn.Linear(32, 48, bias=False)
        if tied:
            self.head.weight = self.embed.weight


def tied_model():
    return og.nn.swap_modules(Model(tied=True), "e4m3", include="head")


def is_rounded(weight, floats):
    return (weight.dequantize() - floats).norm() < 0.04 * floats.norm()


@pytest.mark.parametrize("passed_on", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_tied_head_follows_a_checkpoint_that_lists_only_the_embedding(references, passed_on):
    model, floats = tied_model(), torch.randn(48, 32)
    model.load_state_dict({"embed.weight": floats}, strict=False)
    model = passed_on(model)
    with torch.no_grad():
        assert is_rounded(model.head(torch.eye(32)).T, floats)
        model.embed.weight.mul_(2)
    other = tied_model()
    other.load_state_dict(model.state_dict())
    assert is_rounded(other.head.weight, 2 * floats)


@pytest.mark.parametrize("assign", [True, False])
def test_a_tied_head_forgets_floats_that_its_embedding_no_longer_has(assign):
    saved = tied_model()
    with torch.device("meta"):
        model = tied_model()
    (model if assign else model.to_empty(device="cpu")).load_state_dict(saved.state_dict(), assign=assign)
    assert torch.equal(og.nn.dequantize(copy.deepcopy(model)).head.weight, saved.head.weight.dequantize())
    model.head.weight = model.embed.weight
    assert og.nn.dequantize(model).head.weight is model.embed.weight


def test_loading_leaves_a_wrapper_that_took_a_layers_place():
    model = og.nn.swap_modules(Model(), "e4m3")
    state = model.state_dict()
    model.first = nn.Sequential(model.first)
    assert "first.weight_format" in model.load_state_dict(state, strict=False).unexpected_keys
    assert type(model.first) is nn.Sequential


def test_a_model_of_two_formats_loads_whichever_had_the_head():
    def swapped(**options):
        return og.nn.swap_modules(og.nn.swap_modules(Model(), "int4", skip="second"), "e4m3", skip="first", **options)

    saved, model = swapped(include="head"), swapped()
    model.load_state_dict(saved.state_dict())
    assert torch.equal(model.head.weight.dequantize(), saved.head.weight.dequantize())


def test_a_checkpoint_of_another_format_does_not_cost_the_head_its_floats():
    model = og.nn.swap_modules(Model(), "int4")
    floats = model.head.weight
    with pytest.raises(RuntimeError, match="was saved as bf16xe4m3"):
        model.load_state_dict(og.nn.swap_modules(Model(), "e4m3", include="head").state_dict())
    assert model.head.weight is floats


@pytest.mark.parametrize("skip", [(), "layers.0"])
def test_torchs_encoder_runs_the_swapped_layers_in_evaluation(launches, skip):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), 2).eval()
    og.nn.swap_modules(encoder, skip=skip)
    with torch.no_grad():
        encoder(torch.randn(1, 3, 32), src_key_padding_mask=torch.tensor([[False, False, True]]))
    assert len(launches) == (2 if skip else 4)

"""Running a model to find its kernels, or to fit its codes, leaves no trace in it."""

import copy

import pytest
import torch
import transformers

import opengemm as og
from opengemm.nn.rehearsing import rehearse
from opengemm.nn.trials import trial
from tests.pytorch.families import PLAIN, tiny, tokens

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def without_kernels(references, monkeypatch):
    monkeypatch.setattr("opengemm.tuning.ahead.serve_models", lambda: None)


class Restless(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)
        self.register_buffer("peak", torch.zeros(()))
        self.register_buffer("bank", torch.zeros(2**19))
        self.register_buffer("positions", torch.arange(8).expand(4, -1))
        self.calls, self.seen, self.total = 0, [], torch.zeros(())

    def forward(self, x):
        self.calls += 1
        self.total += 1
        self.seen.append(x)
        self.peak, self.added = x.max(), torch.nn.ReLU()
        self.bank[:4] += x[0]
        self.first.weight.data.mul_(2)
        torch.add(self.first.bias.data, 1, out=self.first.bias.data)
        self.second.weight.data = self.second.weight.data.T * 3
        return self.norm(x + torch.rand(()))


def test_each_kind_of_change_is_taken_back():
    model, x = Restless(), torch.randn(3, 4)
    saved, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with trial(model, CPU) as tensors, tensors.watched():
        model(x), model(x)
        assert not torch.equal(model.first.weight, saved["first.weight"])
    torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)
    assert (model.calls, model.seen, model.total, hasattr(model, "added")) == (0, [], 0, False)
    assert torch.equal(torch.get_rng_state(), random)


def rehearsed(model):
    list(rehearse(model, CPU, training=True, packs=True))
    return model


@pytest.mark.parametrize("format", [None, "int4"])
def test_a_model_that_chooses_its_attention_by_the_first_length_keeps_it(format):
    model = tiny("big_bird", PLAIN, num_hidden_layers=1)
    modules = list(model.modules())
    rehearsed(og.nn.accelerate(model, format))
    assert model.attention_type == "block_sparse" and list(model.modules()) == modules
    assert not any(each.training for each in modules)


@pytest.mark.parametrize("format", [None, "int4"])
def test_a_model_that_rescales_its_weights_is_saved_as_it_was(format, tmp_path):
    model = tiny("rwkv", attention_hidden_size=128, rescale_every=1)
    weight = model.rwkv.blocks[1].attention.output.weight.clone()
    rehearsed(og.nn.accelerate(model, format)).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded.rwkv.blocks[1].attention.output.weight, weight)
    with torch.no_grad():
        torch.testing.assert_close(loaded(tokens(1, 4)).logits, model(tokens(1, 4)).logits, rtol=0.05, atol=0.05)


def test_weights_that_were_joined_stay_side_by_side():
    model = tiny("llama", num_hidden_layers=1)
    saved = copy.deepcopy(model.state_dict())
    mlp = rehearsed(og.nn.accelerate(model)).model.layers[0].mlp
    assert mlp.up_proj.weight.data_ptr() == mlp.gate_proj.weight.data_ptr() + mlp.gate_proj.weight.nbytes
    torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)


def test_a_write_in_a_late_decode_step_is_taken_back(monkeypatch):
    model, writes = og.nn.accelerate(tiny("llama", num_hidden_layers=1)), []
    kind, saved = type(model.model.layers[0]), copy.deepcopy(model.state_dict())

    def forward(self, x, *args, own=kind.forward, **kwargs):
        if x.shape[:2] == (2, 1):  # by now the weight has been joined
            writes.append(self.mlp.up_proj.weight.data.mul_(2))
        return own(self, x, *args, **kwargs)

    monkeypatch.setattr(kind, "forward", forward)
    torch.testing.assert_close(rehearsed(model).state_dict(), saved, rtol=0, atol=0)
    assert writes


@pytest.mark.filterwarnings("ignore:Sequential did not run")
def test_a_lazy_module_is_still_to_start():
    model = rehearsed(og.nn.accelerate(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LazyLinear(8)).eval()))
    assert not model[1].training and model(torch.zeros(2, 64)).shape == (2, 8)


def test_a_compiled_function_is_compiled_at_the_users_call():
    graphs = []
    doubled = torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    with trial(torch.nn.Identity(), CPU) as tensors, tensors.watched():
        doubled(torch.ones(2))
    assert not graphs and doubled(torch.ones(2)).sum() == 4 and graphs

"""Modules as users write them, which look like those that have a kernel and may not be."""

import copy
import pickle
import types

import pytest
import torch
from torch.nn import functional

import opengemm as og
from opengemm.nn.mlp import FusedMlp
from tests.pytorch.families import Trio, tiny, tokens

pytestmark = pytest.mark.filterwarnings("error::opengemm.messages.OpenGemmWarning")
SHARPNESS = 2.0


def noise(device, *shape):
    return torch.randn(*shape, 64, dtype=torch.bfloat16, device=device)


FORWARDS = {
    "softmax over tokens": lambda self, x: self.fc(x).softmax(1),
    "normalise": lambda self, x: functional.normalize(self.fc(x)),
    "mean of tokens": lambda self, x: self.fc(x).mean(1),
    "mean, then a head": lambda self, x: self.out(self.fc(x).relu().mean(1, keepdim=True).expand(*x.shape[:-1], 16)),
    "score": lambda self, x: self.fc(x).sum(-1).sigmoid(),
    "heads": lambda self, x: self.fc(x).tanh().unflatten(-1, (4, 4)),
    "flat": lambda self, x: self.fc(x).tanh().view(-1, 16),
    "squeeze": lambda self, x: self.fc(x).tanh().squeeze(),
    "scale by length": lambda self, x: self.fc(x) / x.shape[1],
    "mask of the input": lambda self, x: self.fc(x) * (x.abs().sum(-1, keepdim=True) > 0),
    "tensor attribute": lambda self, x: self.fc(x).tanh() * self.gains.to(x.device),
    "scalar attribute": lambda self, x: self.fc(x).tanh() * self.gain,
}


@pytest.mark.parametrize("name", FORWARDS)
def test_steps_that_are_not_by_rows_keep_their_values_and_shapes(name, quick_device):
    head = type("Head", (torch.nn.Module,), {"forward": FORWARDS[name]})()
    head.fc, head.out = torch.nn.Linear(64, 16), torch.nn.Linear(16, 8)
    head.gains, head.gain = torch.randn(16).bfloat16(), torch.tensor(3.0)
    trio = Trio(head.bfloat16().eval(), quick_device)
    for leading in ((2, 5), (1, 5), (7,)):
        x = noise(quick_device, *leading)
        trio.assert_agree(lambda model, x=x: model(x.to(model.fc.weight.dtype)))


class Tempered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = torch.nn.Linear(64, 16), torch.nn.LeakyReLU(0.1)
        self.temperature, self.options, self.bounds = 1.0, types.SimpleNamespace(shift=0.0), [-9.0, 9.0]

    def forward(self, x):
        return (self.act(self.fc(x)) * SHARPNESS / self.temperature + self.options.shift).clamp(*self.bounds)


CHANGES = {
    "attribute": lambda module: setattr(module, "temperature", 0.1),
    "child's": lambda module: setattr(module.act, "negative_slope", 0.9),
    "object's": lambda module: setattr(module.options, "shift", 1.0),
    "item": lambda module: module.bounds.__setitem__(1, 0.1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_counts_for_that_module_alone(name, quick_device):
    pair = torch.nn.ModuleList([Tempered(), Tempered()])
    pair[1].options = pair[0].options
    trio, x = Trio(pair.bfloat16().eval(), quick_device), noise(quick_device, 2, 5)
    assert all(isinstance(each, FusedMlp) for each in trio.ours)
    for model in (trio.exact, trio.stock, trio.ours):
        CHANGES[name](model[0])
    with pytest.warns(og.OpenGemmWarning, match="Tempered whose attributes were changed"):
        trio.assert_agree(lambda model: {i: each(x.to(each.fc.weight.dtype)) for i, each in enumerate(model)})


def test_a_changed_global_counts_and_a_copy_is_no_change(quick_device, monkeypatch):
    trio, x = Trio(Tempered().bfloat16().eval(), quick_device), noise(quick_device, 3)
    for twin in (copy.deepcopy(trio.ours), pickle.loads(pickle.dumps(trio.ours))):
        assert torch.equal(twin(x), trio.ours(x))
    monkeypatch.setitem(globals(), "SHARPNESS", 5.0)
    with pytest.warns(og.OpenGemmWarning, match="attributes were changed"):
        trio.assert_agree(lambda model: model(x.to(model.fc.weight.dtype)))


@pytest.mark.parametrize(
    ("family", "path", "attribute"),
    [("gemma2", "model.norm", "eps"), ("gpt_oss", "model.layers.0.mlp.experts", "alpha")],
)
def test_a_norms_or_an_experts_changed_constant_counts(family, path, attribute, quick_device):
    trio, ids = Trio(tiny(family, num_hidden_layers=1), quick_device), tokens(1, 5, quick_device)
    for model in (trio.exact, trio.stock, trio.ours):
        setattr(model.get_submodule(path), attribute, 0.25 if attribute == "alpha" else 100.0)
    with pytest.warns(og.OpenGemmWarning, match="attributes were changed"):
        trio.assert_agree(lambda model: model(ids).logits)


def test_quantised_experts_refuse_a_changed_constant_until_they_are_taken_again(quick_device):
    model = og.nn.accelerate(tiny("gpt_oss", num_hidden_layers=1).to(quick_device), "int4")
    ids = tokens(1, 5, quick_device)
    before = model(ids).logits
    model.model.layers[0].mlp.experts.alpha = 0.25
    with pytest.raises(RuntimeError, match="call accelerate again"):
        model(ids)
    assert not torch.equal(og.nn.accelerate(model, "int4")(ids).logits, before)

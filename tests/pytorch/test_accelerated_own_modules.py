"""Modules as users write them, which look like those that have a kernel and may not be."""

import copy
import pickle
import random
import types

import pytest
import torch
from torch.nn import functional

import opengemm as og
from opengemm.nn.mlp import FusedMlp
from opengemm.nn.settings import were_settings_changed
from tests.pytorch.families import Trio, tiny, tokens

pytestmark = pytest.mark.filterwarnings("error::opengemm.messages.OpenGemmWarning")
SHARPNESS = 2.0


def noise(device, *shape):
    return torch.randn(*shape, 64, dtype=torch.bfloat16, device=device)


def module(forward, name="Own", **attributes):
    made = type(name, (torch.nn.Module,), {"forward": forward})()
    for attribute, value in attributes.items():
        setattr(made, attribute, value)
    return made.bfloat16().eval()


def head(forward, width=16, **attributes):
    return module(forward, fc=torch.nn.Linear(64, width), out=torch.nn.Linear(width, 8), **attributes)


def accelerated(model, device):
    return og.nn.accelerate(model.to(device))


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
    "in place": lambda self, x: self.out(functional.relu(self.fc(x), inplace=True)),
    "one row gets a batch": lambda self, x: self.out(self.fc(x if x.ndim > 1 else x[None]).relu()),
    "tensor attribute": lambda self, x: self.fc(x).tanh() * self.gains.to(x.device),
    "scalar attribute": lambda self, x: self.fc(x).tanh() * self.gain,
}


@pytest.mark.parametrize("name", FORWARDS)
def test_steps_that_are_not_by_rows_keep_their_values_and_shapes(name, quick_device):
    trio = Trio(head(FORWARDS[name], gains=torch.randn(16).bfloat16(), gain=torch.tensor(3.0)), quick_device)
    for leading in ((2, 5), (1, 5), (7,), *[()] * (name == "one row gets a batch")):
        x = noise(quick_device, *leading)
        trio.assert_agree(lambda model, x=x: model(x.to(model.fc.weight.dtype)))


def frozen(self, x):
    with torch.no_grad():
        hidden = self.fc(x)
    return self.out(hidden.relu())


def without_autocast(self, x):
    with torch.autocast("cuda", enabled=False):
        return self.out(self.fc(x).relu())


def reversing(self, x):
    y = self.out(self.fc(x).relu())
    if y.requires_grad:
        y.register_hook(torch.neg)
    return y


def keeping(self, x):
    self.hidden = self.fc(x).relu()
    return self.out(self.hidden)


def logging(self, x):
    self.log.append(hidden := self.fc(x).relu())
    return self.out(hidden)


def by_chance(self, x):
    return self.out(self.fc(x).relu() * (random.random() < 2))


def casting(self, x):
    return self.out(self.fc(x.float()).relu())


@pytest.mark.parametrize("forward", [frozen, without_autocast, reversing, keeping, logging, by_chance, casting])
def test_a_forward_that_does_more_than_compute_is_run_as_written(forward, quick_device):
    assert isinstance(accelerated(head(lambda self, x: self.out(self.fc(x).relu())), quick_device), FusedMlp)
    ours = accelerated(head(forward, log=[]), quick_device)
    assert not isinstance(ours, FusedMlp) and ours.log == [] and not hasattr(ours, "hidden")


@pytest.mark.parametrize(
    "steps", [functional.relu6, lambda y: y.relu().clamp(max=1e4), lambda y: y.relu().nan_to_num()], ids=range(3)
)
def test_a_clamp_is_not_taken_for_a_plain_activation(steps, quick_device):
    for _ in range(5):  # each probe draws other values
        ours = accelerated(head(lambda self, x: self.out(steps(self.fc(x))), width=1), quick_device)
        assert not isinstance(ours, FusedMlp) or ours._recipe.activation is None


def normed(self, x):
    return functional.rms_norm(x.float(), (64,), eps=self.eps)


def keeping_norm(self, x):
    self.last = x
    return (normed(self, x) * self.weight).to(x.dtype)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: normed(self, x) * self.weight,
        lambda self, x: (normed(self, x) * self.weight).clamp(-6, 6).to(x.dtype),
        keeping_norm,
    ],
    ids=["in f32", "clamped", "keeping"],
)
def test_a_norm_that_is_nearly_an_rms_norm_keeps_its_difference(forward, quick_device):
    trio = Trio(module(forward, "OwnRMSNorm", weight=torch.nn.Parameter(torch.ones(64)), eps=1e-6), quick_device)
    x = noise(quick_device, 3)
    x[0, 0] = 100
    trio.assert_agree(lambda model: model(x.to(model.weight.dtype)))
    assert hasattr(trio.ours, "last") == hasattr(trio.stock, "last")


def test_a_generated_norm_leaves_other_inputs_to_its_own_code(quick_device):
    ours = accelerated(module(lambda self, x: (x.float() - 1) / 2, "Normalise"), quick_device)
    assert ours(torch.tensor(3.0, device=quick_device)) == 1
    assert ours(torch.full((2, 64), 3, dtype=torch.uint8, device=quick_device)).eq(1).all()


def test_a_swapped_norm_follows_its_own_name_for_eps(quick_device):
    trio, x = Trio(tiny("llama").model.norm, quick_device), torch.randn(3, 128, device=quick_device)
    for norm in (trio.exact, trio.stock, trio.ours):
        norm.variance_epsilon = 9.0
    trio.assert_agree(lambda norm: norm(x.to(norm.weight.dtype)))


class Dropout(torch.nn.Module):
    def forward(self, x):
        return functional.dropout(x, 0.5, self.training)


def test_a_child_in_training_mode_still_drops(quick_device):
    ours = accelerated(head(lambda self, x: self.out(self.drop(self.fc(x).relu())), drop=Dropout()), quick_device)
    x = noise(quick_device, 9)
    assert isinstance(ours, FusedMlp) and torch.equal(ours(x), ours(x))
    ours.drop.train()
    assert not torch.equal(ours(x), ours(x))


class Tempered(torch.nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.fc, self.act = torch.nn.Linear(64, 16), torch.nn.LeakyReLU(0.1)
        self.temperature, self.options, self.bounds = 1.0, types.SimpleNamespace(shift=0.0), [-9.0, 9.0]

    @property
    def factor(self):
        return self.gain / self.temperature

    def forward(self, x):
        return (self.act(self.fc(x)) * SHARPNESS * self.factor + self.options.shift).clamp(*self.bounds)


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

    def results(model):
        return {place: each(x.to(each.fc.weight.dtype)) for place, each in enumerate(model)}

    for model in (trio.exact, trio.stock, trio.ours):
        CHANGES[name](model[0])
    with pytest.warns(og.OpenGemmWarning, match="Tempered whose attributes were changed"):
        trio.assert_agree(results)
    assert not any(map(were_settings_changed, og.nn.accelerate(trio.ours)))
    trio.assert_agree(results)


@pytest.mark.parametrize("is_global", [True, False])
def test_a_changed_global_or_class_counts_and_a_copy_is_no_change(is_global, quick_device, monkeypatch):
    trio, x = Trio(Tempered().bfloat16().eval(), quick_device), noise(quick_device, 3)
    for twin in (copy.deepcopy(trio.ours), pickle.loads(pickle.dumps(trio.ours))):
        assert torch.equal(twin(x), trio.ours(x))
    monkeypatch.setitem(globals(), "SHARPNESS", 5.0) if is_global else monkeypatch.setattr(Tempered, "gain", 5.0)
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


def test_compiled_experts_follow_a_changed_constant(quick_device):
    trio = Trio(tiny("gpt_oss", num_hidden_layers=1), quick_device)
    experts = [model.model.layers[0].mlp.experts for model in (trio.stock, trio.ours)]
    given = noise(quick_device, 3).repeat(1, 2), tokens(3, 2, quick_device) % 4, noise(quick_device, 3)[:, :2]
    for each in experts:
        each.alpha = 0.25
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(experts[1], backend="eager")(*given), experts[0](*given))

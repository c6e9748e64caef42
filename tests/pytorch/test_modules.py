import copy
import pickle

import pytest
import torch
from torch.nn import functional

import opengemm as og
from tests.pytorch.calls import assert_same
from tests.pytorch.test_gradients import assert_gradients, normal

FORMATS = [None, "fp8", "fp8_training", "fp8_frozen", "int4", "nvfp4", "mxfp4", "e4m3", "e5m2"]


@pytest.mark.parametrize("format", FORMATS)
def test_state_dicts(format, launches):
    original, x = torch.nn.Linear(64, 32, dtype=torch.bfloat16), torch.randn(3, 64).bfloat16()
    loaded, reloaded = (og.nn.Linear(64, 32, dtype=torch.bfloat16, format=format) for _ in range(2))
    assert not torch.equal(loaded(x), reloaded(x))
    loaded.load_state_dict(original.state_dict())
    reloaded.load_state_dict(loaded.state_dict())
    swapped = og.nn.swap_modules(copy.deepcopy(original), format)
    for other in (reloaded, swapped, pickle.loads(pickle.dumps(swapped)), copy.deepcopy(swapped).float().bfloat16()):
        assert_same(other(x), loaded(x))
    if format in (None, "fp8", "fp8_training"):
        torch.testing.assert_close(loaded.state_dict(), original.state_dict(), rtol=0, atol=0)
    else:
        assert loaded.state_dict()["weight"].itemsize == 1
        assert [name for name, _ in loaded.named_parameters()] == ["bias"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_layer_made_on_meta_is_filled_later(format, launches):
    original, x = torch.nn.Linear(64, 32, dtype=torch.bfloat16), torch.randn(3, 64).bfloat16()
    layer = og.nn.Linear(64, 32, device="meta", dtype=torch.bfloat16, format=format).to_empty(device="cpu")
    layer.reset_parameters()
    layer.load_state_dict(original.state_dict())
    assert_same(layer(x), og.nn.swap_modules(original, format)(x))


@pytest.mark.parametrize("format", ["fp8", "fp8_training", "fp8_frozen", "int4"])
def test_layers_compile_forward_and_backward(format, launches):
    layer, x = og.nn.Linear(64, 32, format=format), torch.randn(2, 5, 64, requires_grad=True)
    results = []
    for function in (layer, torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")):
        with torch.autocast("cpu", torch.bfloat16):
            y = function(x)
        results.append([y, *torch.autograd.grad(y.sum(), [x, *layer.parameters()])])
    assert results[0][0].dtype == torch.bfloat16
    assert_same(*results)


def rounded(x):
    codes, factors = og.quantize(x.detach(), "e4m3", scale="row")
    return codes.double() * factors


def test_fp8_multiplies_rounded_operands_and_has_the_unrounded_gradient(quick_device):
    layer = og.nn.Linear(64, 64, device=quick_device, dtype=torch.bfloat16, format="fp8")
    frozen = og.nn.Linear(64, 64, device=quick_device, dtype=torch.bfloat16, format="fp8_frozen")
    frozen.load_state_dict(layer.state_dict())
    (x,) = normal(quick_device, (2, 32, 64))
    expected = functional.linear(rounded(x.view(64, 64)), rounded(layer.weight), layer.bias.double()).view(x.shape)
    for each in (layer, frozen):  # a value at a tie may get either code
        assert (each(x) - expected).norm() < 2**-7 * expected.norm()

    def with_parameters(x, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)

    assert_gradients(with_parameters, functional.linear, [x, layer.weight, layer.bias])
    assert_gradients(frozen, lambda x: x @ rounded(layer.weight).T, [x])


@pytest.mark.parametrize("options", [{}, {"eps": 1e-3}, {"elementwise_affine": False}])
def test_rms_norm_is_torchs(options, quick_device):
    theirs = torch.nn.RMSNorm(264, **options, device=quick_device, dtype=torch.bfloat16)
    ours = og.nn.RMSNorm(264, **options, device=quick_device, dtype=torch.bfloat16)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = normal(quick_device, (19, 264))[0] / 1000  # small enough for eps to matter
    torch.testing.assert_close(ours(x), theirs(x))


class OffsetRMSNorm(torch.nn.Module):
    """As in Gemma."""

    def __init__(self):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.zeros(8)), 1e-6

    def forward(self, x):
        return functional.rms_norm(x, (8,), 1 + self.weight, self.eps)


class DoubledLinear(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def small_model():
    layers = {"first": torch.nn.Linear(8, 8), "norm": torch.nn.RMSNorm(8), "offset": OffsetRMSNorm()}
    layers.update(doubled=DoubledLinear(8, 8), head=torch.nn.Sequential(torch.nn.Linear(8, 8)))
    return torch.nn.ModuleDict(layers)


def swapped_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, og.nn.Linear | og.nn.RMSNorm)]


def test_a_swap_keeps_parameters_and_hooks_and_leaves_what_it_does_not_know(launches):
    model, seen = small_model(), []
    parameters = list(model.parameters())
    model.first.register_forward_hook(lambda *_: seen.append("hook"))
    with pytest.warns(Warning, match="OffsetRMSNorm is not a plain RMS norm"):
        assert swapped_names(og.nn.swap_modules(model, skip="he*")) == ["first", "norm"]
        assert swapped_names(og.nn.swap_modules(model)) == ["first", "norm", "head.0"]
    assert all(before is after for before, after in zip(parameters, model.parameters(), strict=True))
    model.first(torch.ones(8))
    assert seen == ["hook"] and len(launches) == 1


def test_bad_arguments_change_nothing():
    model = small_model()
    model.head.double()
    for error, message, options in (
        (ValueError, "format must be one of None, fp8", {"format": "int3"}),
        (ValueError, "group_size and zero_points are for int4", {"format": "fp8", "group_size": 32}),
        (ValueError, "group_size must be a positive even", {"format": "int4", "group_size": 3, "skip": "head"}),
        (ValueError, "'lm_head', which names no module", {"skip": ["lm_head"]}),
        (ValueError, "include has 'tail'", {"include": "tail"}),
        (TypeError, "head.0 has a weight of torch.float64", {}),
    ):
        with pytest.raises(error, match=message):
            og.nn.swap_modules(model, **options)
        assert swapped_names(model) == []
    with pytest.raises(ValueError, match="works along one dimension"):
        og.nn.RMSNorm((4, 8))
    with pytest.raises(RuntimeError, match=r"weight is \[8, 8\], and must be \[8, 16\]"):
        og.nn.Linear(16, 8, format="int4").load_state_dict(model.first.state_dict())
    with pytest.raises(RuntimeError, match="weight was saved as bf16xe5m2, and this layer holds bf16xe4m3"):
        og.nn.Linear(8, 8, format="e4m3").load_state_dict(og.nn.Linear(8, 8, format="e5m2").state_dict())


def test_a_swapped_model_can_be_given_a_format_but_its_codes_no_other(launches):
    model = og.nn.swap_modules(torch.nn.Sequential(torch.nn.Linear(64, 8)))
    for _ in range(2):
        assert og.nn.swap_modules(model, "int4")[0].format == "int4"
    with pytest.raises(ValueError, match="0 holds int4 codes"):
        og.nn.swap_modules(model, "nvfp4")

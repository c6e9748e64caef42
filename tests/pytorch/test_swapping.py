"""What `swap_modules` takes and leaves in models that it was not written for."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import opengemm as og
from opengemm.nn import swapping
from tests.pytorch.test_quantized_weight import error_of


def swap(model, *arguments, **options):
    """The warning's text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        og.nn.swap_modules(model, *arguments, **options)
    reports = [str(each.message) for each in caught if each.category is og.OpenGemmWarning]
    assert len(reports) <= 1
    return "".join(reports)


def coded(model):
    return [name for name, module in model.named_modules() if hasattr(module, "weight_codes")]


class PlainRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(8) + 0.5), 1e-6

    def normed(self, x, axis=-1):
        return (x.float() * (x.float().square().mean(axis, keepdim=True) + self.eps).rsqrt()).to(x.dtype)

    def forward(self, x):
        return self.weight * self.normed(x)


def norm_with(forward):
    return type("OwnRMSNorm", (PlainRMSNorm,), {"forward": forward})()


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: functional.dropout(self.weight * self.normed(x), 1e-4, self.training),
        lambda self, x: self.weight * self.normed(x, 1),
        lambda self, x: self.weight * self.normed(x, 1 if x.ndim == 4 else -1),
        lambda self, x: self.weight * self.normed(x) * (1 if self.training else 2),
        lambda self, x: self.weight.detach() * self.normed(x),
        lambda self, x: self.weight * x * (x.detach().square().mean(-1, keepdim=True) + self.eps).rsqrt(),
        lambda self, x: self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps),
        lambda self, x: self.weight * self.normed(x.clamp(-1e4, 1e4)),
        lambda self, x: self.weight * self.normed(x - x.mean(-1, keepdim=True)),
        lambda self, x, gate=None: self.weight * self.normed(x),
    ],
)
def test_a_norm_that_is_another_function_stays(forward):
    model, state = nn.ModuleDict({"norm": norm_with(forward)}).eval(), torch.get_rng_state()
    assert "OwnRMSNorm is not a plain RMS norm along the last dimension: norm" in swap(model)
    assert not isinstance(model.norm, og.nn.RMSNorm) and torch.equal(state, torch.get_rng_state())


def test_a_norm_with_a_child_stays():
    norm = norm_with(lambda self, x: self.dropout(self.weight * self.normed(x)))
    norm.dropout = nn.Dropout(0.0)
    assert "not a plain RMS norm" in swap(norm.eval())


@pytest.mark.parametrize(
    "forward",
    [
        PlainRMSNorm.forward,
        lambda self, x: (self.weight * self.normed(x)).to(x.dtype),
        lambda self, x: self.weight * self.normed(x).to(self.weight.dtype),
    ],
)
def test_a_swapped_norm_keeps_its_result_type(forward, references):
    for input_type, weight_type in ((torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)):
        norm, x = norm_with(forward).to(weight_type), torch.randn(3, 8).to(input_type)
        wanted = norm(x)
        with torch.inference_mode():
            assert not swap(norm) and type(norm) is og.nn.RMSNorm
        assert norm(x).dtype == wanted.dtype and error_of(norm(x), wanted) < 2**-7


@pytest.mark.parametrize("format", [None, "int4"])
def test_pruned_parametrised_and_derived_layers_are_listed(format):
    pruned, normed = prune.l1_unstructured(nn.Linear(8, 8), "weight", 3), parametrizations.weight_norm(nn.Linear(8, 8))
    model = nn.ModuleDict({"pruned": pruned, "normed": normed, "lazy": nn.LazyLinear(8), "plain": nn.Linear(8, 8)})
    report = swap(model, format)
    assert "pruned or parametrised: pruned, normed\n" in report and "may compute anything: lazy" in report
    assert [name for name, layer in model.items() if isinstance(layer, og.nn.Linear)] == ["plain"]


def test_a_failure_half_way_changes_nothing(monkeypatch):
    model, encode = nn.Sequential(nn.RMSNorm(8), nn.Linear(8, 8), nn.Linear(8, 4)), swapping.encode

    def failing(weight, *options):
        if len(weight) == 4:
            raise torch.OutOfMemoryError
        return encode(weight, *options)

    monkeypatch.setattr(swapping, "encode", failing)
    with pytest.raises(torch.OutOfMemoryError):
        og.nn.swap_modules(model, "int4")
    assert [type(layer) for layer in model] == [nn.RMSNorm, nn.Linear, nn.Linear]


def language_model(is_tied):
    experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
    block = nn.ModuleDict({"mix": nn.Linear(16, 16), "choose": nn.Linear(16, 3), "pool": experts})
    model = nn.ModuleDict({"words": nn.Embedding(40, 16), "blocks": nn.ModuleList([block]), "out": nn.Linear(16, 40)})
    if is_tied:
        model.out.weight = model.words.weight
    return model


@pytest.mark.parametrize("is_tied", [False, True])
def test_heads_and_routers_are_known_by_their_place(is_tied):
    report = swap(model := language_model(is_tied), "int4")
    assert coded(model) == ["blocks.0.mix", *(f"blocks.0.pool.{index}" for index in range(3))]
    assert "routers, unless named in include=: blocks.0.choose" in report and "include=: out" in report
    assert not swap(model, "int4", include=["out", "*.choose"]) and len(coded(model)) == 6


def test_a_layer_as_wide_as_the_experts_are_many_is_no_router():
    shared = nn.ModuleDict({"up": nn.Linear(16, 4), "down": nn.Linear(4, 16)})
    block = nn.ModuleDict({"choose": nn.Sequential(nn.Linear(16, 4)), "shared": shared})
    block.experts = nn.ParameterList([torch.ones(4, 16, 16)])
    assert "stacked experts: experts" in swap(block, "int4") and coded(block) == ["shared.up", "shared.down"]


def test_layers_that_share_a_weight_go_on_sharing_it():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    model[1].weight, model[2].weight.data = model[0].weight, model[0].weight.data.T
    model.append(model[3])  # one layer used twice has no other to part from
    assert "tied weights" in swap(model, "int4") and coded(model) == ["3"]


def test_a_tied_head_that_was_asked_for_never_goes_stale(references):
    swap(model := language_model(is_tied=True), "fp8_frozen", include="out")
    model = pickle.loads(pickle.dumps(model))
    assert not model.words.weight.requires_grad
    model.words.weight.neg_()
    model.out.weight = model.words.weight  # as tie_weights does
    assert error_of(model.out.weight, model.words.weight) < 0.04
    with pytest.raises(RuntimeError, match="refuses zero_, which would not reach the floats"):
        model.out.weight.zero_()
    with pytest.raises(RuntimeError, match=r"refuses training .* of out"):
        model.requires_grad_().out(torch.ones(2, 16))
    assert og.nn.dequantize(model).out.weight is model.words.weight


def test_the_few_layers_that_are_being_trained_stay():
    model = nn.ModuleDict({"base": nn.Linear(64, 64).requires_grad_(False), "down": nn.Linear(64, 4)})
    assert "trained beside frozen layers" in swap(model, "int4") and coded(model) == ["base"]


class Affine(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(inputs, outputs)), nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


@pytest.mark.parametrize("format, error", [(None, 2**-7), ("fp8", 0.06), ("fp8_frozen", 0.06), ("int4", 0.15)])
def test_a_layer_with_a_transposed_weight_is_a_linear_layer(format, error, quick_device):
    original = Affine(64, 32).to(quick_device, torch.bfloat16)
    x = torch.randn(16, 64, device=quick_device).bfloat16()
    layer = copy.deepcopy(original)
    assert not swap(layer, format)
    layer = pickle.loads(pickle.dumps(layer))
    layer.load_state_dict(original.state_dict()), layer.load_state_dict(layer.state_dict())
    assert isinstance(layer, Affine) and not isinstance(layer, nn.Linear) and layer.format == format
    assert error_of(layer.weight, original.weight) < error and error_of(layer(x), original(x)) < error


def test_a_layer_that_only_looks_like_one_is_listed():
    layer = type("Rectified", (Affine,), {"forward": lambda self, x: Affine.forward(self, x).relu()})(8, 8)
    for each in (layer, torch.jit.trace(nn.Linear(8, 8), torch.ones(8))):
        assert "in no linear layer" in swap(each, "int4") and not coded(each)


@pytest.fixture
def mesh():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def test_codes_are_not_sharded(mesh, references):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def pair():
        return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))

    plan, x = {"0": ColwiseParallel(), "1": RowwiseParallel()}, torch.randn(2, 64)
    for model in (fully_shard(pair(), mesh=mesh), parallelize_module(pair(), mesh, plan)):
        assert "sharded by FSDP or DTensor (for FSDP, swap before sharding): 0, 1" in swap(model, "int4")
    with pytest.raises((TypeError, RuntimeError), match=r"0 got a DTensor|opengemm refuses .* of 1"):
        parallelize_module(og.nn.swap_modules(pair(), "int4"), mesh, plan)(x)
    for format in (None, "int4"):
        model = og.nn.swap_modules(pair(), format)
        assert torch.equal(model(x), nn.parallel.DistributedDataParallel(model)(x))
        assert torch.equal(model(x), fully_shard(copy.deepcopy(model), mesh=mesh)(x))

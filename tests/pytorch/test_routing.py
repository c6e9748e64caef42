"""Operators, adapters and run_kernel launch directly only on plain tensors that torch need not follow."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

import opengemm as og
from opengemm.compat import kernel_craft, kernel_set, pto_kernels
from opengemm.dispatch import eager
from opengemm.dispatch.emitted import EmittedKernel
from tests.pytorch.calls import assert_same
from tests.pytorch.conftest import Recorder
from tests.pytorch.test_library import Watch


def values(*shape):
    return torch.randn(shape or (8, 64))


@pytest.fixture
def file(launches, tmp_path, monkeypatch):
    """An emitted silu, with a stand-in for its kernel."""

    def plan(kernel, call, device):
        recorder = Recorder(kernel.manifest.op, call, None, launches)
        return SimpleNamespace(run=lambda _, xs: recorder.launch(device, [x.data_ptr() for x in xs.values()], ()))

    monkeypatch.setattr(EmittedKernel, "plan", plan)
    og.emit("silu", values(), file=tmp_path / "silu.cu", arch="sm_90a")
    return tmp_path / "silu.cu"


@pytest.fixture(params=["operator", "kernel_set", "pto_kernels", "kernel_craft", "run_kernel"])
def function(request, launches):
    """Each takes f32 [8, 64]."""
    if request.param == "run_kernel":
        path = request.getfixturevalue("file")
        return lambda x: og.run_kernel(path, x)
    return {
        "operator": og.silu,
        "kernel_set": lambda x: kernel_set.activation.silu(x.new_empty(8, 64), x),
        "pto_kernels": pto_kernels.pto_abs,
        "kernel_craft": lambda x: kernel_craft.conv_naive(x, torch.ones(3, 3)),
    }[request.param]


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_traced_graph_holds_the_kernel(function, pre_dispatch):
    graph, x = make_fx(lambda x: function(x), pre_dispatch=pre_dispatch)(values()), values()
    assert_same(graph(x), function(x))


def test_modes_and_subclasses_see_the_call(function):
    seen, x = [], values()

    class Listener(TorchFunctionMode):
        def __torch_function__(self, called, types, arguments=(), named=None):
            seen.append(getattr(called, "namespace", None))
            return called(*arguments, **(named or {}))

    with Listener():
        function(x)
    with Watch() as watch:
        function(x)
    assert seen.count("opengemm") == len(watch.calls) == 1
    pair = function(TwoTensor(x, 2 * x))
    assert_same([pair.a, pair.b], [function(x), function(2 * x)])


def test_jit_tracing_is_refused(function):
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(lambda x: function(x), values())


def test_a_gradient_is_given_or_refused(function):
    x = values().requires_grad_()
    result = function(x)
    with contextlib.nullcontext() if function is og.silu else pytest.raises(RuntimeError, match="detach its inputs"):
        result.sum().backward()
    assert (x.grad is not None) == (function is og.silu)


def test_other_kinds_of_derivative_are_refused(function):
    x = values()
    with pytest.raises(RuntimeError, match=r"torch\.func cannot differentiate og\."):
        torch.func.grad(lambda x: function(x).sum())(x)
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(function, (x,), (x,))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        function(forward_ad.make_dual(x, x))


def test_compiled_code_drops_no_tangent(launches):
    x = values()
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.compile(lambda x: torch.func.jvp(og.silu, (x,), (x,)), backend="eager")(x)


@pytest.mark.parametrize("size", [0, 2044])
def test_a_storage_that_has_shrunk_is_refused(function, size, launches):
    x = values()
    x.untyped_storage().resize_(size)
    with pytest.raises((ValueError, RuntimeError), match=rf"(x|input) is \[8, 64\] and needs 2048 bytes.* has {size}"):
        function(x)
    assert not launches


@pytest.fixture
def warm(launches, monkeypatch):
    """Recipes are kept, as on a GPU."""
    monkeypatch.setattr(eager, "plan_for", lambda op, call, *_: (Recorder(op, call, None, launches), True))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("start", "size"), [(0, 0), (8, 0), (8, 2046)])
def test_a_warm_call_names_the_argument_that_lost_its_memory(device, start, size, request):
    if device == "cpu":
        request.getfixturevalue("warm")
    calls = {
        "weight": lambda whole, part: og.linear(whole, part),
        "x": lambda whole, part: og.linear(part, whole.requires_grad_()),
        "out": lambda whole, part: og.silu(whole, out=part),
    }
    for name, call in calls.items():
        whole, parent = (torch.ones(rows, 64, dtype=torch.bfloat16, device=device) for rows in (8, 16))
        part = parent[start : start + 8]
        call(whole, part)
        part.untyped_storage().resize_(size)
        with pytest.raises(ValueError, match=rf"^{name} is \[8, 64\] and needs 1024 bytes"):
            call(whole, part)


def test_autocast_does_not_read_a_freed_weight(launches):
    weight = values()
    weight.untyped_storage().resize_(0)
    with torch.autocast("cpu"), pytest.raises(ValueError, match=r"^weight is"):
        og.linear(values(), weight)


def test_a_zero_tensor_counts_as_zeros_even_on_a_warm_call(warm):
    zeros, null = torch.zeros(16, 64), torch._efficientzerotensor(16, 64)
    for rows in (slice(0, 8), slice(8, 16)):
        assert_same(og.silu(zeros[rows]), og.silu(null[rows]))
    with pytest.raises(ValueError, match="out is a ZeroTensor"):
        og.silu(zeros, out=null)


def test_a_gradient_that_is_known_to_be_zero(quick_device):
    x = torch.randn(8, 64, device=quick_device, requires_grad=True)
    og.silu(x).sgn().sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_functionalize_and_vmap_are_right(references):
    x = values(3, 8, 64).requires_grad_()
    expected = torch.nn.functional.silu(x + 1)
    for transform in (torch.func.functionalize, torch.vmap):
        result = transform(lambda x: og.silu(x.clone().add_(1)))(x)
        torch.testing.assert_close(result, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (result, expected)))


def test_a_default_device_keeps_the_direct_way(launches):
    x = values()
    with torch.profiler.profile() as profile, torch.device("meta"):
        result = og.silu(x)
    assert_same(result, og.silu(x))
    assert not [event for event in profile.events() if event.name.startswith("opengemm")]


def test_the_adapters_know_nothing_of_autocast(launches):
    x = values(8, 8)
    with torch.autocast("cpu", torch.float16):
        pto_kernels.pto_simple_matmul(x, x)
        pto_kernels.pto_flash_attention(*values(3, 1, 1, 8, 32).bfloat16())
    assert [call.problem.dtype for _, call, _ in launches] == ["f32", "bf16"]


@pytest.mark.parametrize(
    "write",
    [
        lambda x, out: kernel_set.activation.silu(out.T, x),
        lambda x, out: og.silu(x, out=torch._neg_view(out)),
    ],
)
def test_the_advice_for_an_output_does_not_end_at_a_copy(write, launches):
    with pytest.raises(ValueError, match=r"store the result with out\.copy_"):
        write(values(8, 8), values(8, 8))

"""What a fused function does from one call to the next, and what it refuses."""

import collections
import contextvars
import copy
import functools
import inspect
import os
import pickle
import random
import threading
import time
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import opengemm as og

pytestmark = pytest.mark.usefixtures("references")

X = torch.randn(6, 16, generator=torch.Generator().manual_seed(0))
SCALE = 2.0
TABLE = {"scales": [2.0]}


class Settings:
    scale = 2.0


class Slotted:
    __slots__ = ("scale",)

    def __init__(self):
        self.scale = 2.0


def by_global(x):
    return x * SCALE


def assert_follows(function, change, *args):
    fused = og.fuse(function)
    before = fused(X, *args)
    change()
    assert not torch.allclose(function(X, *args), before)
    torch.testing.assert_close(fused(X, *args), function(X, *args))


def test_a_changed_global_is_followed_through_other_functions(monkeypatch):
    assert_follows(lambda x: by_global(x) + 1, lambda: monkeypatch.setitem(globals(), "SCALE", 3.0))
    assert_follows(lambda x: by_global(x) + 1, lambda: monkeypatch.setitem(globals(), "by_global", torch.tanh))
    assert_follows(lambda x: x * TABLE["scales"][0], lambda: TABLE["scales"].insert(0, TABLE["scales"][0] + 1))
    assert_follows(lambda x: x * Settings.scale, lambda: monkeypatch.setattr(Settings, "scale", 3.0))
    assert_follows(lambda x: x * float(os.environ.get("SCALE", 1)), lambda: monkeypatch.setenv("SCALE", "4"))


def test_a_changed_closure_is_followed():
    scale, weight = 2.0, torch.ones(16)

    def change():
        nonlocal scale
        scale = 3.0

    assert_follows(lambda x: x * scale, change)
    assert_follows(torch.no_grad()(lambda x: x * weight), lambda: weight.mul_(2))
    assert_follows(lambda x: x * weight, lambda: setattr(weight, "data", torch.full((6, 1), 5.0)))


@pytest.mark.parametrize("holder", [Settings, Slotted, lambda: types.SimpleNamespace(scale=2.0)])
def test_a_changed_attribute_is_followed(holder):
    one, other, name = holder(), holder(), "".join(["sca", "le"])
    assert_follows(lambda x: x * getattr(one, name), lambda: setattr(one, "scale", 3.0))
    assert_follows(lambda x, settings: x * settings.scale, lambda: setattr(other, "scale", 3.0), other)


def test_changed_defaults_and_arrays_are_followed():
    array, function = np.ones(16, np.float32), lambda x, scale=2.0: x * scale
    assert_follows(lambda x: x * torch.tensor(array), lambda: array.fill(2))
    assert_follows(function, lambda: setattr(function, "__defaults__", (3.0,)))
    partial = functools.partial(function, scale=4.0)
    assert_follows(partial, lambda: partial.keywords.update(scale=5.0))


def test_a_changed_module_is_followed():
    model = nn.Sequential(nn.Linear(16, 8), nn.LeakyReLU(0.1))
    assert_follows(model, lambda: setattr(model[1], "negative_slope", 0.5))
    assert_follows(model, lambda: setattr(model[0], "weight", nn.Parameter(torch.ones(8, 16))))
    assert_follows(model, lambda: model.append(nn.Tanh()))
    assert_follows(model, lambda: model[0].register_forward_hook(lambda module, args, out: -out))


def test_a_lazy_dict_is_left_alone_while_a_first_call_fills_a_cache():
    class Lazy(dict):
        def touched(self, *_):
            pytest.fail("transformers' tables import every model when they are read")

        keys = values = items = get = __iter__ = __len__ = __getitem__ = touched

    tables = {"models": Lazy(first=1)}
    torch.testing.assert_close(og.fuse(lambda x: x * tables.setdefault("scale", 3.0))(X), 3 * X)


def test_what_python_calls_without_naming_it_is_followed(monkeypatch):
    class Scaled:
        def __init__(self):
            self.factor = SCALE

        def __mul__(self, x):
            return x * self.factor

    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: -SCALE * grad)

    def imports(x):
        from tests.fusion import test_calls

        return x * test_calls.SCALE

    for function in (lambda x: Scaled() * x, imports):
        assert_follows(function, lambda: monkeypatch.setitem(globals(), "SCALE", SCALE + 1))
    own = {"SCALE": 2.0}  # this module's globals lead to all of pytest, which other threads change
    assert_follows(types.FunctionType((lambda x: x * globals()["SCALE"]).__code__, own), lambda: own.update(SCALE=3.0))
    fused, x = og.fuse(Reversed.apply), X.clone().requires_grad_()
    for scale in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert torch.autograd.grad(fused(x).sum(), x)[0].unique().tolist() == [-scale]


@pytest.mark.parametrize("base", [dict, collections.OrderedDict, collections.UserDict])
def test_a_lazy_mapping_is_followed_without_being_listed(base):
    class Lazy(base):
        def items(self):
            raise AssertionError("this would load everything")

        keys = values = copy = __iter__ = items

    lazy = Lazy()
    lazy["a"] = 2.0
    assert_follows(lambda x: x * lazy["a"], lambda: lazy.__setitem__("a", 3.0))


def test_pythons_other_containers_are_followed():
    queue, mapping, local = collections.deque([2.0]), collections.UserDict(a=2.0), threading.local()
    variable, plain, local.scale = contextvars.ContextVar("scale", default=2.0), {"a": 2.0}, 2.0
    get = plain.get
    assert_follows(lambda x: x * queue[0], lambda: queue.appendleft(3.0))
    assert_follows(lambda x: x * mapping["a"], lambda: mapping.update(a=3.0))
    assert_follows(lambda x: x * getattr(local, "scale", 1), lambda: setattr(local, "scale", 3.0))
    assert_follows(lambda x: x * variable.get(), lambda: variable.set(3.0))
    assert_follows(lambda x: x * get("a"), lambda: plain.update(a=3.0))


def test_an_attribute_that_is_not_read_costs_no_trace():
    module = Decorated(1.0)
    module.last_loss = 1
    module(X)
    calls = dict(Decorated.forward._calls)
    module.last_loss = 2
    module(X)
    assert Decorated.forward._calls == calls


def test_a_cache_keeps_no_fake_tensor():
    table = functools.lru_cache(lambda size: torch.arange(size).float())
    torch.testing.assert_close(og.fuse(lambda x: x * table(16))(X), X * table(16))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, p: x * p if isinstance(p, float) else x + p,
        lambda x, p: x / (1 - p),
        lambda x, p: x * ((p * 1e-50) / 1e-50) / (1 - p**2),
        lambda x, p: (x * p, 2 * p),
    ],
)
def test_a_float_argument_behaves_as_pythons(function):
    fused = og.fuse(function)
    for p in (0.9999999, 0.99999):
        torch.testing.assert_close(fused(X, p), function(X, p), atol=0, rtol=1e-6)


def test_arithmetic_on_float_arguments_needs_no_new_trace():
    fused = og.fuse(lambda x, y, weight: weight * x + (1 - weight) * y)
    assert [fused(torch.ones(4), torch.zeros(4), weight)[0].item() for weight in (0.25, 0.5)] == [0.25, 0.5]
    assert len(fused._calls) == 1


def test_a_tensor_that_is_given_twice_is_itself():
    fused = og.fuse(lambda query, key: 2 * query if query is key else query - key)
    assert torch.equal(fused(X, X), 2 * X) and not fused(X, X.clone()).any()


def test_a_result_that_the_loss_does_not_use_adds_nothing():
    x, other = torch.zeros(2, 4, requires_grad=True), torch.ones(4, requires_grad=True)
    og.fuse(lambda x, other: (2 * x, (x * other).square().sum(-1).sqrt()))(x, other)[0].sum().backward()
    assert x.grad.unique().tolist() == [2] and other.grad is None


def test_an_expanded_tensor_can_be_multiplied():
    x, weight = X[:1].expand(40, 16), torch.randn(16, 64)
    torch.testing.assert_close(og.fuse(torch.matmul)(x, weight), x @ weight)


def test_numbers_and_rows_need_no_new_kernel(launches):
    def function(x, scale, step):
        return (x * scale + step * 0.5).sum(0) / len(x)

    fused = og.fuse(function)
    for rows, scale, step in ((20, 1.5, 3), (21, 2.5, 4), (22, 3.5, 5), (23, 4.5, 6), (24, 5.5, 7)):
        fused(torch.ones(rows, 16), scale, step)
    problems = [call.problem for _, call, _ in launches]
    assert len(set(problems[2:])) == 2 == len(problems) // 5


def test_a_number_that_python_reads_is_followed():
    def function(x, limit, eps):
        return functional.layer_norm(x.clamp(max=limit) if limit > 0 else x, (16,), eps=eps)

    fused = og.fuse(function)
    for numbers in ((0.5, 1e-5), (-1.0, 1e-5), (0.25, 0.5), (float("inf"), 0.5)):
        torch.testing.assert_close(fused(X, *numbers), function(X, *numbers))
    assert og.fuse(lambda x, scale: x.sum() * scale)(X.bfloat16(), 0.5).dtype == torch.bfloat16


def test_a_fused_module_stands_in_for_the_module():
    model = nn.Sequential(nn.Linear(16, 8), nn.Dropout(), nn.BatchNorm1d(8))
    fused = og.fuse(model).eval()
    assert not model.training and fused.state_dict().keys() == model.state_dict().keys()
    fused(X).sum().backward()
    torch.testing.assert_close(model[2].bias.grad, torch.full((8,), 6.0))
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        twin.load_state_dict({name: 2 * x for name, x in model.state_dict().items()})
        assert not torch.allclose(twin(X), model(X))
    torch.testing.assert_close(fused.bfloat16()(X.bfloat16()), model(X.bfloat16()), atol=0.02, rtol=0.02)
    with pytest.raises(og.FuseError, match="dropout: it is random"):
        fused.train()(X.bfloat16())


class Decorated(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = nn.Parameter(torch.tensor(shift))

    @og.fuse
    def forward(self, x, *, extra=None):
        return inner(x) + self.shift, [x.argmax(-1), None], {"extra": extra[0] - extra[1]} if extra else 3


@og.fuse
def inner(x):
    """Doubles."""
    return 2 * x


def test_it_decorates_functions_and_methods():
    assert (inner.__doc__, list(inspect.signature(inner).parameters)) == ("Doubles.", ["x"])
    assert pickle.loads(pickle.dumps(inner)) is inner
    for shift in (1.0, 2.0):
        torch.testing.assert_close(Decorated(shift)(X), (2 * X + shift, [X.argmax(-1), None], 3))
    torch.testing.assert_close(Decorated(0.0)(X, extra=(X, X / 2))[2], {"extra": X / 2})
    assert len(Decorated(0.0).forward.kernels(X)) == 1


def test_results_are_tensors_of_their_own():
    same, viewed, again = og.fuse(lambda x: (x, x.view(-1), x.clone()))(X)
    assert len({each.data_ptr() for each in (X, same, viewed, again)}) == 4 and torch.equal(viewed, X.flatten())


@pytest.mark.parametrize(
    "x",
    [
        X.T,
        X[:, ::2],
        X[1:, 1:],
        X[:1].expand(6, 16),
        X[None, :, None],
        X[0],
        X[0, 0],
        X[:0],
        X[:0, None].expand(0, 3, 16),
    ],
)
def test_any_layout_will_do(x):
    def function(x, weight):
        return (x * weight).softmax(-1).square(), x.sum()

    found = []
    for each in (og.fuse(function), function):
        args = x.detach().requires_grad_(), torch.linspace(1, 2, x.shape[-1] if x.ndim else 1).requires_grad_()
        results = each(*args)
        found.append((results, torch.autograd.grad(results[0].sum() + results[1], args)))
    torch.testing.assert_close(*found)


def test_a_weights_gradient_over_no_rows_is_zero():
    layer = nn.Linear(16, 8)
    og.fuse(nn.Sequential(layer, nn.Tanh()))(X[:0]).sum().backward()
    assert not layer.weight.grad.any() and not layer.bias.grad.any()


def _counts(x, calls=[]):  # noqa: B006
    calls.append(x)
    return x


def _branches(x):
    if x.sum() > 0:
        return x
    return -x


def _prints(x):
    print("here")
    return x


def _swallows(x):
    try:
        return x.cumsum(-1)
    except Exception:
        return x


@pytest.mark.parametrize(
    ("function", "message", "code"),
    [
        (_branches, "bool: it reads a tensor's value in Python", "if x.sum() > 0:"),
        (lambda x: x * x.max().item(), "item: it reads", ".item()"),
        (lambda x: functional.conv1d(x[None], x[:, :, None][:, :6]), "conv1d: no convolution", "conv1d"),
        (lambda x: x + torch.rand_like(x), "rand_like: it is random", "rand_like"),
        (lambda x: functional.dropout(x), "dropout: it is random", "dropout"),
        (lambda x: x * random.random(), "random generator", "random.random"),
        (lambda x: x * np.random.rand(), "random generator", "np.random"),
        (lambda x: x * time.time_ns(), "something else each time", "time_ns"),
        (lambda x: x.add_(1), "add: it changes an argument", "add_"),
        (lambda x: x[0].zero_(), "zero: it changes an argument", "zero_"),
        (_counts, "side effect", "def _counts"),
        (_prints, "print: it is a side effect", 'print("here")'),
        (_swallows, "cumsum", "x.cumsum(-1)"),
        (lambda x: x[x > 0], "indexing: the size of its result depends on the data", "x[x > 0]"),
        (lambda x: x[:, :0].sum(-1), "no elements", "x[:, :0]"),
        (lambda x: x.nonzero(), "nonzero", "nonzero"),
        (lambda x: x.sort().values, "sort: it needs aten.sort", "sort"),
        (lambda x: x.double(), "double: it gives torch.float64", "double"),
        (lambda x: x.view(torch.int32), "view: it reads a tensor's bits", "int32"),
        (lambda x: torch.tensor(x.tolist()), "tolist: it takes a tensor's values out", "tolist"),
        (lambda x: x.as_strided((2, 2), (3, 5)), "as_strided", "as_strided"),
        (lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3), "call og.flash_attn", "scaled_dot"),
        (lambda x: og.prefix_sum(x), "prefix_sum", "og.prefix_sum"),
    ],
)
def test_what_cannot_be_generated_is_refused_with_its_line(function, message, code):
    x = X.clone()
    with pytest.raises(og.FuseError, match=message) as refusal:
        og.fuse(function)(x)
    assert __file__ in str(refusal.value) and code in str(refusal.value).splitlines()[-1] and torch.equal(x, X)


def test_a_refused_module_is_left_as_it_was():
    class Caches(nn.Module):
        cache = None

        def forward(self, x):
            self.cache = x.cos()
            return self.cache

    caches, norm = Caches(), nn.BatchNorm1d(16)
    with pytest.raises(og.FuseError, match="it changes cache"):
        og.fuse(caches)(X)
    with pytest.raises(og.FuseError, match="a parameter or a buffer"):
        og.fuse(norm)(X)
    assert caches.cache is None and norm.num_batches_tracked == 0


def test_a_function_with_no_gradient_still_runs_forward():
    class Sorts(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)
        backward = staticmethod(lambda ctx, grad: grad.sort().values)

    result = og.fuse(Sorts.apply)(X.clone().requires_grad_())
    with pytest.raises(og.FuseError, match=r"aten\.sort"):
        result.sum().backward()


def test_bad_calls_name_their_cause():
    x, fused = X.clone().requires_grad_(), og.fuse(lambda x, y: x * y * x)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(fused(x, x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="vmap"):
        torch.vmap(fused)(X, X)
    with pytest.raises(RuntimeError, match="broadcast"):
        fused(X, X.T)
    with pytest.raises(TypeError, match=r"y is torch\.float64"):
        fused(X, X.double())
    with pytest.raises(TypeError, match="y is a Tensor of a special kind"):
        fused(X, X.to_sparse())
    with pytest.raises(ValueError, match="an argument is on meta"):
        fused(X, X.to("meta"))
    with pytest.raises(TypeError, match="make the module first"):
        og.fuse(nn.ReLU)
    freed = X.clone()
    fused(X, freed), freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="resized or freed"):
        fused(X, freed)


def test_a_long_function_is_traced_and_a_longer_one_refused():
    def chain(x, steps):
        for _ in range(steps):
            x = (x + 0.5).tanh()
        return x

    torch.testing.assert_close(og.fuse(chain)(X, 700), chain(X, 700))
    with pytest.raises(og.FuseError, match="more than 4000 steps"):
        og.fuse(chain)(X, 10**9)

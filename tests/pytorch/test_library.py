"""Every operator as `torch.library` sees it."""

import inspect
import pickle
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import opengemm as og
from opengemm.ops.registry import OPS
from opengemm.pytorch.gradients import GRADIENTS
from tests.cases import name_of
from tests.pytorch.calls import EVERY_OPERATOR, OTHER_FORMS, assert_same, flat


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        if operator.namespace == "opengemm":
            self.calls.append((operator, arguments))
        return operator(*arguments, **(named or {}))


def dispatched(example, tensors):
    with Watch() as watch:
        example(tensors)
    (call,) = watch.calls
    return call


@pytest.fixture
def fp8_compares(monkeypatch):
    """opcheck looks for changed inputs with `allclose`, which takes no fp8."""
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda *xs, **how: allclose(*(x.double() for x in xs), **how))


def opcheck_both_forms(example, device):
    forms = dict(dispatched(example, example.inputs(device, with_outputs)) for with_outputs in (False, True))
    for operator, arguments in forms.items():
        if operator._opname == "fused_linear_cross_entropy":
            arguments = (*arguments[:-2], False, False)  # opcheck would differentiate the gradients too
        if operator._opname in GRADIENTS:
            arguments = [x.requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_every_operator_is_exported_with_its_own_signature():
    for function in (op.function for op in OPS.values()):
        name = function.__name__
        assert name in og.__all__ and pickle.loads(pickle.dumps(function)) is getattr(og, name)
    assert list(inspect.signature(og.rms_norm).parameters) == ["x", "weight", "eps", "out", "config"]


@pytest.mark.parametrize("example", EVERY_OPERATOR, ids=name_of)
def test_opcheck(example, launches, fp8_compares):
    opcheck_both_forms(example, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("example", EVERY_OPERATOR, ids=name_of)
def test_opcheck_on_the_gpu(example, fp8_compares):
    opcheck_both_forms(example, "cuda")


@pytest.mark.parametrize("example", EVERY_OPERATOR + OTHER_FORMS, ids=name_of)
def test_the_dispatcher_and_fake_tensors_give_what_the_short_path_does(example, launches):
    for with_outputs in (False, True):
        expected = example(example.inputs(with_outputs=with_outputs))
        tensors = example.inputs(with_outputs=with_outputs)
        with Watch() as watch:
            assert_same(example(tensors), expected)
        assert len(watch.calls) == 1

        mode = FakeTensorMode()
        fakes = {name: x if x is None else mode.from_tensor(x) for name, x in tensors.items()}
        with mode:
            layouts = [(x.shape, x.stride(), x.dtype) for x in flat(example(fakes))]
        assert layouts == [(x.shape, x.stride(), x.dtype) for x in flat(expected)]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: og.add(x[0, 0, 0], x[0, 0, 1]),
        lambda x: og.silu(x[0, 0]),
        lambda x: og.argmax(x[0, 0]),
        lambda x: og.rms_norm(x[:, :0], x[0, 0]),
        lambda x: og.quantize_fp8(x, "row"),
        lambda x: og.embedding_lookup(x[0], x.new_zeros((), dtype=torch.int32)),
        lambda x: og.gemm(x[:1], x),
        lambda x: og.gemm(x, x[0]),
        lambda x: og.gemm(x[0], x[:1]),
        lambda x: og.linear(x[0, 0], x[1]),
        lambda x: og.rope(x, x[:, :1], k_out=x.new_empty(2, 1, 64)),
    ],
)
def test_fake_results_of_any_rank(call, launches):
    x, mode = torch.ones(2, 8, 64).bfloat16(), FakeTensorMode()
    fake = mode.from_tensor(x)
    with mode:
        shapes = [each.shape for each in flat(call(fake))]
    assert shapes == [each.shape for each in flat(call(x))]


@pytest.mark.parametrize("leading", [(3, 0), (0, 3), (1, 1), (3, 1), (3, 5)])
def test_linear_takes_any_batch_as_one_product(leading, launches):
    x, weight = torch.ones(*leading, 128).bfloat16(), torch.ones(64, 128).bfloat16()
    for each in (weight, og.prepare_weight(weight, "int4")):
        assert og.linear(x, each).shape == (*leading, 64)
    assert not any(call.problem.batch for _, call, _ in launches)
    with pytest.raises(ValueError, match=r"must be \[64\]:"):
        og.linear(x, weight, torch.ones(3, 64))


def test_a_backward_pass_pads_and_copies_no_gradient(launches):
    og.nn.Linear(64, 64, dtype=torch.bfloat16)(torch.ones(333, 64).bfloat16()).sum().backward()
    assert launches[-1][1].sizes["k"] == 333 and launches[-1][1].problem.transposed_a

    q = torch.ones(2, 8, 4, 64).bfloat16().requires_grad_()
    og.flash_attn(q, q, q).backward(torch.ones(2, 4, 8, 64).bfloat16().transpose(1, 2))
    assert launches[-1][1].others["grad_out_head_stride"] == 8 * 64


def test_eager_calls_keep_clear_of_the_dispatcher(launches):
    x, weight = torch.ones(8, 64).bfloat16(), torch.nn.Parameter(torch.ones(64, 64).bfloat16())

    def operators_in(call):
        with torch.profiler.profile() as profile:
            call()
        return [event.name for event in profile.events() if event.name.startswith("opengemm")]

    assert operators_in(lambda: og.linear(x, weight.detach())) == []
    assert operators_in(torch.no_grad()(lambda: og.linear(x, weight))) == []
    assert operators_in(lambda: og.linear(x, weight)) == ["opengemm_gemm"]  # an autograd function
    assert operators_in(lambda: og.softmax(weight))[0] == "opengemm::softmax"


def test_a_tensor_subclass_sees_the_operator(launches):
    x = torch.ones(8, 64)
    result = og.silu(TwoTensor(x, 2 * x))
    assert_same([result.a, result.b], [og.silu(x), og.silu(2 * x)])


def test_a_first_training_step_does_not_import_the_compiler():
    program = """
import sys, torch, opengemm as og
from opengemm.dispatch import eager
eager.plan_for = lambda *_: (None, False)
with og.simulator("sm_90a"):
    og.nn.Linear(8, 8)(og.nn.RMSNorm(8)(torch.ones(2, 8))).sum().backward()
print(sys.modules.keys() & {"torch._dynamo", "sympy"})
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_bad_arguments_get_our_own_errors_on_the_way_through_torch(launches):
    x = torch.ones(8, 64, requires_grad=True)
    for error, message, call in (
        (TypeError, "weight must be a torch.Tensor, got list", lambda: og.rms_norm(x, [1.0] * 64)),
        (TypeError, "weight must be a torch.Tensor, got None", lambda: og.rms_norm(x, None)),
        (TypeError, "eps must be a Python number", lambda: og.rms_norm(x, x[0], torch.tensor(1e-5))),
        (ValueError, r"weight is \[8\], and must be", lambda: og.rms_norm(x, x[:, 0].clone())),
        (TypeError, "config must be a dict", lambda: og.softmax(x, config=3)),
        (ValueError, "activation must be None or one of", lambda: og.gemm(x, x, activation=torch.relu)),
    ):
        with pytest.raises(error, match=message):
            call()
    with FakeTensorMode(), pytest.raises(ValueError, match="their last dimensions must agree"):
        og.gemm(torch.ones(8, 64), torch.ones(8, 32))

"""What has no gradient runs all the same, and says so when a backward pass reaches it."""

import pytest
import torch
from torch.autograd import forward_ad

import opengemm as og
from opengemm.pytorch.gradients import GRADIENTS
from tests.cases import name_of
from tests.pytorch.calls import EVERY_OPERATOR, flat

pytestmark = pytest.mark.usefixtures("launches")


def leaf(*shape):
    return torch.ones(shape, dtype=torch.bfloat16, requires_grad=True)


def backward(result):
    result.backward(torch.ones(result.shape).to(result.dtype), retain_graph=True)


def first_gradient(result, x):
    return torch.autograd.grad(result.sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("with_outputs", [False, True])
@pytest.mark.parametrize("example", EVERY_OPERATOR, ids=name_of)
def test_no_operator_drops_a_gradient_silently(example, with_outputs):
    tensors, name = example.inputs(with_outputs=with_outputs), example.function.__name__
    inputs = [
        key for key, x in tensors.items() if x is not None and x.is_floating_point() and key not in example.outputs
    ]
    leaves = [tensors[key].requires_grad_() for key in inputs]
    tensors.update({key: tensors[key].clone() for key in inputs})
    results = [x for x in flat(example(tensors)) if x.is_floating_point()]
    if name in GRADIENTS and not with_outputs:
        backward(results[0])
        assert all(each.grad is not None for each in leaves)
        return
    reason = "has no gradient when it is given a tensor to write" if name in GRADIENTS else "is not differentiable"
    assert results or name in ("argmax", "sample", "compute_permutation")
    for result in results:
        with pytest.raises(RuntimeError, match=f"og.{name} {reason}"):
            backward(result)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: og.rope(x.view(8, 1, 64), cos=x[:, :32], sin=x[:, 32:]), "og.rope has no gradient for (cos|sin)"),
        (lambda x: og.gemm(*[x.to(torch.float8_e4m3fn)] * 2), "no gradient for operands in e4m3"),
        (lambda x: og.gemm(x, x, scale_a=x[0, 0].float()), "og.gemm has no gradient for scale_a"),
        (lambda x: first_gradient(og.silu(x), x), "og.silu_backward is not"),
    ],
)
def test_the_gradients_that_a_differentiable_operator_lacks(call, message):
    result = call(leaf(8, 64))
    with pytest.raises(RuntimeError, match=message):
        backward(result)


@pytest.mark.parametrize(
    "function",
    [og.softmax, lambda x: og.add_residual_(torch.zeros_like(x), x), lambda x: og.quantize_fp8(x, "1x128")[1]],
)
def test_compiled_code_refuses_only_in_the_backward_pass(function):
    result = torch.compile(function, fullgraph=True, backend="aot_eager")(leaf(8, 64))
    with pytest.raises(RuntimeError, match="is not differentiable"):
        backward(result)


@pytest.mark.parametrize("views", [torch.unbind, lambda x: x.view(16, 64).chunk(2), torch.no_grad()(lambda x: [*x])])
def test_writing_a_view_of_several_ends_the_backward_pass(views):
    whole = torch.zeros(2, 8, 64).bfloat16()
    parts = views(whole)
    for part in parts:
        og.silu(leaf(8, 64), out=part)
    for result in (*parts, whole):
        with pytest.raises(RuntimeError, match="silu has no gradient when it is given a tensor to write"):
            backward(result)


def test_a_write_that_autograd_could_not_be_told_of_is_refused_before_it_is_made(launches):
    with pytest.raises(RuntimeError, match="would write into one of several views"):
        og.silu(torch.ones(8, 64).bfloat16(), out=leaf(2, 8, 64).clone().unbind()[1])
    with torch.inference_mode():
        out = og.silu(leaf(8, 64), out=torch.zeros(8, 64).bfloat16())
    with pytest.raises(RuntimeError, match="would write into an inference tensor"):
        og.silu(leaf(8, 64), out=out)
    assert len(launches) == 1


@pytest.mark.parametrize(
    "write", [lambda x: og.add_residual_(x, leaf(8, 64)), lambda x: og.rms_norm(x[:4], leaf(64), out=x[:4])]
)
def test_writing_into_a_leaf_is_refused_before_anything_runs(write, launches):
    with pytest.raises(RuntimeError, match="would write into a leaf tensor"):
        write(leaf(8, 64))
    assert not launches
    with torch.no_grad():
        write(leaf(8, 64))
    assert len(launches) == 1


def test_a_tangent_is_refused_and_not_dropped():
    x = torch.ones(8, 64)
    with forward_ad.dual_level():
        og.silu(x)
        with pytest.raises(RuntimeError, match="silu has no forward-mode derivative"):
            og.silu(forward_ad.make_dual(x, x))


def test_an_optimiser_step_outside_no_grad_leaves_a_leaf():
    param, momentum = leaf(8, 64), torch.zeros(8, 64)
    loss = (param * param).sum()
    assert og.sgd_momentum_(param, torch.ones_like(param), momentum, lr=0.1) is param
    assert param.is_leaf and not momentum.requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("container", [list, iter, lambda each: dict(enumerate(each)).values(), torch.nn.ParameterList])
def test_tensors_in_any_container_keep_their_history(container):
    with pytest.raises(RuntimeError, match="not differentiable"):
        backward(og.global_grad_norm(container([leaf(8), leaf(16)])))


def test_a_tangent_in_a_list_is_refused():
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        og.global_grad_norm([forward_ad.make_dual(torch.ones(8), torch.ones(8))])


DIFFERENTIABLE = [each for each in EVERY_OPERATOR if each.function.__name__ in GRADIENTS]


@pytest.mark.parametrize("example", DIFFERENTIABLE, ids=name_of)
def test_a_penalty_on_a_gradient_is_never_dropped(example):
    """The loss is not linear in the results, so every gradient depends on every input that has one."""
    tensors = example.inputs()
    leaves = [x.requires_grad_() for x in tensors.values() if x is not None and x.is_floating_point()]
    loss = flat(example(tensors))[0].float().square().sum()
    for grad in torch.autograd.grad(loss, leaves, create_graph=True):
        penalty = grad.float().square().sum()
        # test_gemm_formula and test_experts have its value.
        if example.function in (og.gemm, og.grouped_gemm) and grad.shape == leaves[0].shape:
            assert torch.autograd.grad(penalty, leaves[1], retain_graph=True)[0].any()
            continue
        with pytest.raises(RuntimeError, match=r"og\.\w+ (is not differentiable|has no second derivative)"):
            backward(loss + penalty)


@pytest.mark.parametrize(
    "gradient_of",
    [
        lambda x, labels: og.cross_entropy(x, labels, with_grad=True)[1],
        lambda x, labels: og.fused_linear_cross_entropy(x, x.detach(), labels, with_grad=True)[1],
        lambda x, labels: og.fused_linear_cross_entropy(x.detach(), x, labels, with_grad=True)[2],
        lambda x, labels: first_gradient(og.cross_entropy(x, labels), x),
        lambda x, labels: first_gradient(og.fused_linear_cross_entropy(x, x, labels)[0], x),
    ],
)
def test_the_gradient_of_a_loss_has_no_gradient_of_its_own(gradient_of):
    x = leaf(8, 64)
    with pytest.raises(RuntimeError, match="cross_entropy has no second derivative"):
        backward(x.sum() + gradient_of(x, torch.arange(8)).square().sum())


def test_compiled_code_may_return_what_has_no_gradient_beside_the_loss():
    def step(x, labels):
        return *og.cross_entropy(x, labels, with_grad=True), og.softmax(x)

    x, labels = leaf(8, 64), torch.arange(8)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert torch.equal(*(torch.autograd.grad(each(x, labels)[0].sum(), x)[0] for each in (compiled, step)))
    for unusable in (1, 2):
        with pytest.raises(RuntimeError, match=r"no second derivative|not differentiable"):
            backward(compiled(x, labels)[unusable])

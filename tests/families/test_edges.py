"""What holds for every operator, or for every one of a kind."""

import pickle

import pytest
import torch

import opengemm as og
from opengemm.dispatch import eager
from tests.cases import name_of
from tests.declared_cases import DECLARED, PLAIN, row
from tests.families.test_cases import through_function

ROW_WISE = [
    *(row(name, "bf16") for name in ("rms_norm", "rms_norm_residual", "layer_norm", "softmax", "log_softmax")),
    *(row(name, "bf16") for name in ("argmax", "sample", "cross_entropy", "quantize_int8", "gate_softmax_topk")),
    *(row(name, "bf16") for name in ("rms_norm_backward", "layer_norm_backward", "gate_sigmoid_group_topk")),
    *(row("quantize_fp8", "bf16", "131x328", f"per={per}") for per in ("row", "1x128")),
    row("quantize_blocked", "bf16"),
]


def tensors_for(case, call, device):
    """Contiguous, with random inputs and outputs of ones."""
    inputs = case.op.random_inputs(call, torch.Generator(device).manual_seed(0))
    return {
        name: inputs[name].contiguous()
        if name in inputs
        else torch.ones(layout.numel * layout.dtype.itemsize, dtype=torch.uint8, device=device)
        .view(layout.dtype)
        .view(layout.shape)
        for name, layout in case.op.layouts(call).items()
    }


def bytes_of(tensor):
    return tensor.reshape(-1).view(torch.uint8).clone()


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ROW_WISE, ids=name_of)
def test_nan_in_padding_rows_changes_no_bit_of_the_real_ones(device, case):
    call, results = case.call(), []
    for padding in (0, torch.nan):
        tensors = tensors_for(case, call, device)
        tensors.get("x", tensors.get("logits"))[3:] = padding
        through_function(case, call)(tensors)
        by_row = [each for name, each in tensors.items() if name in case.op.outputs and len(each) == case.shape[0]]
        results.append(torch.cat([bytes_of(each[:3]) for each in by_row]))
    assert torch.equal(*results)


@pytest.mark.parametrize(
    "name", ["rms_norm_backward", "layer_norm_backward", "embedding_backward", "l2_norm", "prefix_sum", "unpermute"]
)
def test_sums_do_not_depend_on_the_order_in_which_warps_run(name):
    case = row(name, "bf16")
    call, results = case.call(), []
    for seed in range(3):
        tensors = tensors_for(case, call, torch.device("cpu"))
        with og.simulator("sm_90a", seed=seed, sms=1 + seed):
            through_function(case, call)(tensors)
        results.append(torch.cat([bytes_of(each) for each in tensors.values()]))
    assert all(torch.equal(results[0], each) for each in results)


@pytest.mark.parametrize("case", PLAIN, ids=name_of)
def test_an_empty_batch_builds_nothing_and_leaves_updated_tensors_alone(case, monkeypatch):
    monkeypatch.setattr(eager, "plan_for", None)
    empty = case._replace(shape=(0, *case.shape[1:]))
    call, layouts = empty.call(), empty.op.layouts(empty.call())
    tensors = {name: torch.full((each.span,), 1, dtype=torch.uint8) for name, each in layouts.items()}
    tensors = {name: each.view(layouts[name].dtype).view(layouts[name].shape) for name, each in tensors.items()}
    with og.simulator("sm_90a"):
        through_function(case, call)(tensors)
    for name, tensor in tensors.items():
        is_written = name in case.op.outputs and not case.op.updates(call, name)
        assert (bytes_of(tensor) == (0 if is_written else 1)).all(), name


def test_contiguous_views_that_start_off_a_boundary(device):
    a, b, out = (torch.randn(4100, device=device).bfloat16() for _ in range(3))
    for start in (0, 1, 4, 0):  # the alignment is looked at on every call
        x, y, z = a[start:][:4096].view(16, 256), b[:4096].view(16, 256), out[start:][:4096].view(16, 256)
        assert torch.equal(og.add(x, y), x + y)
        assert torch.equal(og.add(y, y, out=z), y + y)


def test_each_tensor_has_its_own_strides_and_gaps_are_untouched(device):
    wide, shared = torch.randn(10, 576, device=device), torch.randn(192, device=device).expand(10, 192)
    buffer = torch.full((10, 200), 7.0, device=device)
    og.mul(wide[:, :192], shared, out=buffer[:, 4:196])
    assert torch.equal(buffer, torch.nn.functional.pad(wide[:, :192] * shared, (4, 4), value=7))
    with pytest.raises(ValueError, match="out"):
        og.mul(wide[:, :192], wide[:, 192:384], out=shared)


@pytest.mark.parametrize(
    "kind, message, call",
    [
        (ValueError, r"b is \[8\], and must be .* since a is \[4, 8\]", lambda x: og.add(x, x[0])),
        (TypeError, "b must be f32, like a; got torch.float16", lambda x: og.add(x, x.half())),
        (TypeError, "b must be a torch.Tensor", lambda x: og.mul(x, 2.0)),
        (TypeError, "factor must be a Python number, got Tensor", lambda x: og.scale(x, x[0, 0])),
        (TypeError, "x must be f32, f16 or bf16; got torch.float64", lambda x: og.gelu(x.double())),
        (ValueError, r"use x\.contiguous\(\)", lambda x: og.softmax(x.T)),
        (ValueError, r"with out\.copy_", lambda x: og.softmax(x.T.contiguous(), out=x.T)),
        (ValueError, r"with residual\.copy_", lambda x: og.add_residual_(x.T, x.T.contiguous())),
        (ValueError, "temperature must be a finite number", lambda x: og.softmax(x, 0)),
        (ValueError, "per must be one of 'tensor', 'row'", lambda x: og.quantize_fp8(x, "column")),
        (ValueError, "nvfp4 needs a multiple of 16", lambda x: og.quantize_blocked(x)),
        (ValueError, "top_k=9, but there are only 8 experts", lambda x: og.gate_softmax_topk(x, 9)),
        (ValueError, "does not divide into 3 heads", lambda x: og.split_heads(x, 3)),
        (ValueError, "head=2, but there are only 2 heads", lambda x: og.extract_head(x, 2, 2)),
        (TypeError, "head must be an integer, got None", lambda x: og.extract_head(x, 2, None)),
        (ValueError, "give both cos and sin", lambda x: og.rope(x[:, None], cos=x[:, :4])),
        (ValueError, "cos has 4 rows", lambda x: og.rope(x[:, None], None, x[:, :4], x[:, 4:], offset=1)),
        (ValueError, "position=4 is outside", lambda x: og.kv_cache_scatter_(x[None], x[:1].clone(), position=4)),
        (ValueError, "step must be", lambda x: og.adamw_(x, x.clone(), x.clone(), x.clone(), 0.1, 0)),
        (ValueError, "overlaps", lambda x: og.adamw_(x, x.clone(), x, x.clone(), 0.1, 1)),
        (ValueError, "out overlaps x", lambda x: og.transpose(x, out=x.view(8, 4))),
        (ValueError, "adds to grad_weight, so pass one", lambda x: og.rms_norm_backward(x, x, x[0], accumulate=True)),
        (ValueError, "embedding_backward needs vocab", lambda x: og.embedding_backward(x, x[:, 0].long())),
        (ValueError, "threads must be one of", lambda x: og.relu(x, config={"threads": 48})),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(kind, message, call):
    x = torch.ones(4, 8)
    with og.simulator("sm_90a"), pytest.raises(kind, match=message):
        call(x)
    assert (x == 1).all()


@pytest.mark.parametrize("case", PLAIN, ids=name_of)
def test_a_sweep_can_send_the_problem_to_its_subprocess(case):
    problem = case.call().problem
    assert pickle.loads(pickle.dumps((case.op, problem))) == (case.op, problem)


def test_every_operator_is_public():
    assert all(getattr(og, op.function.__name__) is op.function for op in DECLARED.values())
    assert {op.function.__name__ for op in DECLARED.values()} <= set(og.__all__)


def test_adamw_counts_steps_on_the_device(device):
    grad, count = torch.randn(1003, device=device), torch.zeros((), dtype=torch.int64, device=device)
    on_host, on_device = ([torch.zeros_like(grad) for _ in range(3)] for _ in range(2))
    for step in (1, 2, 5000):
        og.adamw_(on_host[0], grad, *on_host[1:], 0.1, step)
        og.adamw_(on_device[0], grad, *on_device[1:], 0.1, 1, steps_taken=count.fill_(step - 1))
    torch.testing.assert_close(on_device, on_host)


@pytest.mark.gpu
def test_a_graph_cannot_hold_adamw_at_one_step():
    param, grad, *moments = torch.zeros(4, 1024, device="cuda")
    count = torch.zeros((), dtype=torch.int64, device="cuda")
    og.adamw_(param, grad, *moments, 0.1, 1, steps_taken=count)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        og.adamw_(param, grad.fill_(1), *moments, 0.1, 1, steps_taken=count)
        count += 1
        with pytest.raises(RuntimeError, match="steps_taken"):
            og.adamw_(param, grad, *moments, 0.1, 1)
    for _ in range(3):
        graph.replay()
    torch.testing.assert_close(param, torch.full_like(param, -0.3))  # a steady gradient moves it by lr a step

"""A real client: the Llama of `transformers`, before and after the swap."""

import copy

import pytest
import torch

import opengemm as og

transformers = pytest.importorskip("transformers")

WIDTH = 64  # of everything, so that few kernels serve


def llama(device, layers):
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), WIDTH)
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, num_attention_heads=2, initializer_range=0.1)
    model = transformers.LlamaForCausalLM(config).to(device)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model


def relative_error(got, wanted):
    return float((got.float() - wanted).norm() / wanted.norm())


@torch.no_grad()
def test_logits_agree(device):
    exact, tokens = llama(device, layers=2).bfloat16().float(), torch.randint(WIDTH, (2, 32), device=device)
    original = copy.deepcopy(exact).bfloat16()
    swapped = og.nn.swap_modules(copy.deepcopy(original))
    kinds = [type(module) for module in swapped.modules()]
    assert (kinds.count(og.nn.Linear), kinds.count(og.nn.RMSNorm)) == (15, 5)
    assert list(swapped.state_dict()) == list(original.state_dict())

    wanted, theirs, ours = (model(tokens).logits for model in (exact, original, swapped))
    print(f"error against f32: {relative_error(ours, wanted):.5f}, and torch's {relative_error(theirs, wanted):.5f}")
    assert relative_error(ours, wanted) < 1.25 * relative_error(theirs, wanted) < 0.05


@torch.no_grad()
def test_logits_of_int4_weights_agree_with_those_of_their_values(quick_device):
    original, tokens = llama(quick_device, layers=1).bfloat16(), torch.randint(WIDTH, (2, 32), device=quick_device)
    swapped = og.nn.swap_modules(copy.deepcopy(original), "int4", group_size=32, skip="lm_head")
    for name, module in original.model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(swapped.model.get_submodule(name).weight.dequantize())
    ours, theirs = (model(tokens).logits for model in (swapped, original))
    wanted = original.float()(tokens).logits
    assert relative_error(ours, wanted) < 1.25 * relative_error(theirs, wanted) < 0.05


def loss_curve(model, batches):
    optimiser, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    for tokens in batches:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimiser.step(), optimiser.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.exhaustive
def test_twenty_training_steps_follow_the_same_curve(device):
    original = llama(device, layers=1)
    swapped = og.nn.swap_modules(copy.deepcopy(original))
    starts = torch.randint(WIDTH, (20, 2, 1), device=device)
    batches = (starts + 3 * torch.arange(32, device=device)) % WIDTH  # a rule that it can learn
    with og.simulator("sm_90a", sms=1):  # which is quicker to simulate, and nothing to a GPU
        theirs, ours = loss_curve(original, batches), loss_curve(swapped, batches)
    print(f"loss {ours[0]:.4f} to {ours[-1]:.4f}, and torch's {theirs[0]:.4f} to {theirs[-1]:.4f}")
    print(f"largest relative gap: {((ours - theirs).abs() / theirs).max():.5f}")
    assert theirs[-1] < theirs[0] / 4
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0)


def test_it_compiles_whole(launches):
    model, tokens = og.nn.swap_modules(llama("cpu", layers=1).bfloat16()), torch.randint(WIDTH, (2, 32))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled(tokens, labels=tokens, use_cache=False).loss.backward()
    names = [name for name, _, _ in launches]
    expected = {"gemm": 2 * 8, "gemm_dynamic_k": 8, "rms_norm": 3, "rms_norm_backward": 3}
    assert {name: names.count(name) for name in expected} == expected

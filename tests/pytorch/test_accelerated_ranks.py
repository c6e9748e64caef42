"""An accelerated model on two ranks, which are two processes of this machine, with gloo between them."""

import datetime
import os
import warnings

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import opengemm as og
from opengemm.dispatch import eager
from opengemm.messages import OpenGemmWarning
from tests.pytorch.conftest import Reference
from tests.pytorch.families import Trio, tiny, tokens


def whole_gradients(model, loss):
    loss.backward()
    grads = (x.grad.full_tensor() if isinstance(x.grad, DTensor) else x.grad for x in model.parameters())
    return torch.cat([each.flatten() for each in grads])


def fully_sharded(mesh):
    """Each rank has half of the batch, and f32 shards that it gathers in bf16."""
    for is_first in (True, False):
        trio, ids = Trio(tiny("llama"), "cpu"), tokens(4, 9)
        trio.ours = trio.ours.float() if is_first else tiny("llama").float()
        for module in (*trio.ours.model.layers, trio.ours):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        if not is_first:
            og.nn.accelerate(trio.ours)

        def results(model, ours=trio.ours, ids=ids):
            own = ids.chunk(2)[mesh.get_rank()] if model is ours else ids
            return whole_gradients(model, model(own, labels=own).loss).float()

        trio.assert_agree(results)


def tensor_parallel(mesh):
    styles = dict.fromkeys(("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"), ColwiseParallel)
    styles |= dict.fromkeys(("self_attn.o", "mlp.down"), RowwiseParallel)
    for is_first in (True, False):
        trio, ids = Trio(tiny("llama", attention_bias=True), "cpu"), tokens(2, 9)
        trio.ours = trio.ours if is_first else tiny("llama", attention_bias=True)
        plan = {f"model.layers.*.{name}_proj": style() for name, style in styles.items()}
        parallelize_module(trio.ours, mesh, plan | {"lm_head": ColwiseParallel(output_layouts=Replicate())})
        if not is_first:
            og.nn.accelerate(trio.ours)

        def results(model, ids=ids):
            outputs = model(ids, labels=ids)
            return {"logits": outputs.logits, "gradients": whole_gradients(model, outputs.loss)}

        trio.assert_agree(results)


def sequence_parallel(mesh):
    """The norm gets a DTensor of half of the tokens."""
    layer = tiny("llama").model.layers[0]
    trio = Trio(torch.nn.Sequential(layer.input_layernorm, layer.mlp), "cpu")
    x = torch.randn(2, 8, 128, generator=torch.Generator().manual_seed(0))
    plan = {
        "0": SequenceParallel(),
        "1": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "1.gate_proj": ColwiseParallel(),
        "1.up_proj": ColwiseParallel(),
        "1.down_proj": RowwiseParallel(),
    }
    parallelize_module(trio.ours, mesh, plan)

    def results(model):
        y = model((x.chunk(2, 1)[mesh.get_rank()] if model is trio.ours else x).to(model[0].weight.dtype))
        return {"result": y + 0, "gradients": whole_gradients(model, (y * x).sum())}

    trio.assert_agree(results)


def run_rank(rank, rendezvous):
    warnings.simplefilter("error", OpenGemmWarning)
    launched, plan_for = set(), eager.plan_for

    def logged(op, call, *others):
        launched.add(op.name)
        return plan_for(op, call, *others) if os.environ.get("OPENGEMM_TEST_SIMULATE") else (Reference(op, call), False)

    eager.plan_for = logged
    patience = datetime.timedelta(minutes=10)
    distributed.init_process_group("gloo", f"file://{rendezvous}", patience, world_size=2, rank=rank)
    mesh = distributed.init_device_mesh("cpu", (2,))
    with og.simulator("sm_90a"):
        for use in (fully_sharded, tensor_parallel, sequence_parallel):
            launched.clear()
            use(mesh)
            wanted = {"gemm", "rms_norm", "swiglu"} | (set() if use is sequence_parallel else {"flash_attn"})
            assert wanted <= launched, use.__name__
    distributed.destroy_process_group()


@pytest.mark.exhaustive
def test_fsdp_and_tensor_parallelism_give_the_stock_results(tmp_path, monkeypatch):
    """A rank's failed assertion is raised here."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path / "rendezvous",), nprocs=2)

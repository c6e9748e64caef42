"""What releases from 0.2.0 on store of a user's own functions and models.

`python -m tests.released.stored` writes them to the folder of this version.
"""

import json

import torch
from torch.nn import functional

import opengemm as og
from opengemm.fusion.attention_mods import trace_mods
from opengemm.fusion.exporting import launches_of
from opengemm.fusion.specialising import Specialiser
from opengemm.ops.attention.flash import FLASH_ATTN
from opengemm.spec.gpu import typical_gpu
from opengemm.spec.layout import Layout
from opengemm.tuning.store import make_entry
from tests.pytorch.families import tiny
from tests.released import FOLDER

GPU = typical_gpu("sm_90a")
CHECKPOINTS = {"llama": "int4", "mixtral": "mxfp4"}


def block(x, weight, gain):
    hidden = functional.gelu(x @ weight.T).tanh()
    return hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + 1e-6) * gain


def block_arguments():
    return [torch.randn(shape, dtype=torch.bfloat16) for shape in ((40, 64), (200, 64), (200,))]


def mods():
    slopes, documents = torch.tensor([0.5, 0.01]), torch.arange(70) // 30
    return {
        "score_mod": lambda score, b, h, q, k: score + slopes[h] * (k - q),
        "mask_mod": lambda b, h, q, k: documents[q] == documents[k],
    }


def attention_arguments():
    return list(torch.randn(3, 1, 70, 2, 32, dtype=torch.bfloat16))


def traced_problems():
    """Of `block`, forward and backward, and of attention with `mods`. Each has its operator."""
    passes = (launches_of(Specialiser(block), block_arguments(), {}, GPU.arch, gradient) for gradient in (False, True))
    tensors = dict(zip("qkv", attention_arguments(), strict=True))
    attention, tables = trace_mods(FLASH_ATTN, tensors | mods())
    call = attention.bind(GPU.arch, {name: Layout.of(each) for name, each in (tensors | tables).items()})
    return {each.call.problem: each.op for launches in passes for each in launches} | {call.problem: attention}


def _write_store(path):
    """Each config is the second choice, which a default cannot pass for."""
    entries = [
        make_entry(op, problem, GPU, op.kernel_for(problem).candidates(problem, GPU)[1], 0)
        for problem, op in traced_problems().items()
    ]
    untimed = [{name: value for name, value in entry.items() if name != "measured"} for entry in entries]
    path.write_text(json.dumps({"version": 1, "entries": untimed}, indent=1))


def _write_checkpoint(folder, family, format):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    experts = {"num_local_experts": 2} if family == "mixtral" else {}
    model = og.nn.accelerate(tiny(family, vocab_size=16, **sizes, **experts), format)
    model.save_pretrained(folder)
    torch.save(og.nn.dequantize(model).state_dict(), folder / "values.pt")


if __name__ == "__main__":
    (folder := FOLDER / og.__version__).mkdir()
    og.fuse(block).emit(*block_arguments(), file=folder / "block", arch=GPU.arch, gradient=True)
    og.emit("flash_attn", *attention_arguments(), file=folder / "attention", arch=GPU.arch, **mods())
    _write_store(folder / "traced_configs.json")
    for family, format in CHECKPOINTS.items():
        _write_checkpoint(folder / family, family, format)

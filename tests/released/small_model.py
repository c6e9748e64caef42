"""The model whose state dict is each release's `model.pt`, after `swap_modules(small_model(), "int4")`."""

import torch
from transformers.pytorch_utils import Conv1D


def small_model():
    layers = {
        "embedding": torch.nn.Embedding(8, 64),
        "linear": torch.nn.Linear(64, 64),
        "transposed": Conv1D(8, 64),
        "classifier": torch.nn.Linear(64, 4),
        "lm_head": torch.nn.Linear(64, 8, bias=False),
    }
    layers["lm_head"].weight = layers["embedding"].weight
    return torch.nn.ModuleDict(layers).bfloat16()

"""Checkpoints made of the layers that other libraries wrote."""

import copy
import json

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.checkpoints.writers import KEPT_LAYER, LAYERS, llama, save


def kept_layer(kind):
    """Its tensors, the values of some rows, and what the config said."""
    path = LAYERS / f"{kind}.safetensors"
    tensors = load_file(path)
    return tensors, tensors.pop("values"), json.loads(safe_open(path, "pt").metadata()["config"])


def checkpoint(kind, folder, changed_tensors=None, **changed_config):
    """A Llama of which one layer is quantised. Returns the floats that it was made of."""
    tensors, _, config = kept_layer(kind)
    model = llama(config["hidden_size"]).to(getattr(torch, config["dtype"]))
    tensors = {name: each for name, each in (tensors | (changed_tensors or {})).items() if each is not None}
    save(folder, model, {KEPT_LAYER: tensors}, config["quantization_config"] | changed_config)
    return model


def assert_same_values(kind, ours, theirs):
    """Two factors may be multiplied in either order, and some libraries work in 16 bits."""
    if "nvfp4" not in kind and "fp8" not in kind:
        assert torch.equal(ours, theirs.float())
    else:
        torch.testing.assert_close(ours, theirs.float(), rtol=max(2 * torch.finfo(theirs.dtype).eps, 2**-21), atol=0)


def stock_with_values_of(model, floats):
    stock = copy.deepcopy(floats).to(model.device)
    for name, parameter in stock.named_parameters():
        path, _, attribute = name.rpartition(".")
        parameter.data.copy_(getattr(model.get_submodule(path), attribute))
    return stock


def assert_runs_as(model, stock, tokens, within=0.02):
    with torch.no_grad():
        ours, exact = model(tokens).logits.float(), copy.deepcopy(stock).float()(tokens).logits
    assert (ours - exact).norm() < within * exact.norm()

"""Quantises a model with each format's own library, and has that library say what the codes stand for.

`python -m tests.checkpoints.writers` keeps one layer of each in `layers/`, so that tests need none of them. It takes
auto-gptq, autoawq, compressed-tensors and nvidia-modelopt, which may be installed with `--no-deps`.
"""

import copy
import functools
import importlib
import importlib.metadata
import importlib.util
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from tests.pytorch.families import tiny

LAYERS = Path(__file__).parent / "layers"
KEPT_LAYER, KEPT_ROWS = "model.layers.0.mlp.down_proj", slice(None, None, 5)


def save(folder, model, replaced, config):
    """`replaced` has the tensors that take the place of each quantised layer's weight."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for layer, parts in replaced.items():
        del tensors[f"{layer}.weight"]
        tensors |= {f"{layer}.{name}": each.contiguous() for name, each in parts.items()}
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    set_config(folder, quantization_config=config)


def set_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def linears(model):
    return {name: x for name, x in model.named_modules() if type(x) is torch.nn.Linear and name != "lm_head"}


def _without_its_models(package, module):
    """These packages' first files import models of an older transformers."""
    sys.modules.setdefault(package, importlib.util.module_from_spec(importlib.util.find_spec(package)))
    return importlib.import_module(f"{package}.{module}")


def gptq(model, folder, sym, desc_act, group_size):
    solver = _without_its_models("auto_gptq", "quantization.gptq").GPTQ
    packed = _without_its_models("auto_gptq", "nn_modules.qlinear.qlinear_cuda").QuantLinear
    replaced, values = {}, {}
    for name, layer in linears(model.half()).items():
        n, k = layer.weight.shape
        (job := solver(layer)).quantizer.configure(4, perchannel=True, sym=sym, mse=False)
        job.add_batch(torch.randn(2 * k, k) * torch.rand(k).add(0.5), None)
        with mock.patch("torch.cuda.synchronize"):
            grids = job.fasterquant(group_size=group_size, actorder=desc_act)
        (theirs := packed(4, group_size, k, n, bias=False)).pack(layer, *grids)
        replaced[name], values[name] = theirs.state_dict(), theirs(torch.eye(k).half()).T
    config = {"quant_method": "gptq", "bits": 4, "sym": sym, "desc_act": desc_act, "group_size": group_size}
    save(folder, model, replaced, config)
    return values


def awq(model, folder):
    gemm = _without_its_models("awq", "modules.linear.gemm")
    replaced, values = {}, {}
    for name, layer in linears(model.half()).items():
        groups = layer.weight.data.unflatten(1, (-1, 64))
        scales = (groups.amax(2) - groups.amin(2)) / 14
        zeros = (-groups.amin(2) / scales).round()
        theirs = gemm.WQLinear_GEMM.from_linear(layer, 4, 64, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        replaced[name] = theirs.state_dict()
        values[name] = gemm.dequantize_gemm(theirs.qweight, theirs.qzeros, theirs.scales, 4, 64).T
    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}
    save(folder, model, replaced, config)
    return values


def compressed_tensors(model, folder, preset):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    layers = linears(model)
    quantization.apply_quantization_config(model, config)
    for layer in layers.values():
        weight, arguments, overall = layer.weight.data, layer.quantization_scheme.weights, None
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
        shape = (*layer.weight_scale.shape, 1)[:2]
        tall, wide = (128, 128) if arguments.block_structure else (len(weight) // shape[0], weight.shape[1] // shape[1])
        high, low = (sign * torch.max_pool2d(sign * weight[None], (tall, wide), ceil_mode=True)[0] for sign in (1, -1))
        scale, zero = calculate_qparams(low, high, arguments, overall)
        layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(zero.view_as(layer.weight_zero_point))
        for name in ("input_scale", "input_global_scale"):
            getattr(layer, name, torch.empty(1)).fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: layer.weight.data for name, layer in layers.items()}


def modelopt(model, folder, preset):
    from modelopt.torch import export, quantization

    tokens = torch.randint(model.config.vocab_size, (2, 16))
    quantization.quantize(model, getattr(quantization, preset), lambda each: each(tokens))
    export.export_hf_checkpoint(model, export_dir=folder)
    tensors, values = load_file(folder / "model.safetensors"), {}
    for name in (key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")):
        codes, scale, second = (tensors.get(f"{name}.weight{part}") for part in ("", "_scale", "_scale_2"))
        if second is None:
            values[name] = quantization.qtensor.FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
        else:
            held = quantization.qtensor.NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
            values[name] = held.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
    return values


def fp8_blocks(model, folder):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    owner = mock.Mock(quantization_config=FineGrainedFP8Config())
    replaced, values = {}, {}
    for name, layer in linears(model).items():
        made = Fp8Quantize(owner).convert({"x.weight": [layer.weight.data]})
        replaced[name] = {key.removeprefix("x."): each for key, each in made.items()}
        values[name] = Fp8Dequantize(owner)._dequantize_one(*made.values(), torch.float32)
    save(folder, model, replaced, owner.quantization_config.to_dict())
    return values


def _from(package, function, **arguments):
    return package, functools.partial(function, **arguments)


WRITERS = {
    "gptq": _from("auto_gptq", gptq, sym=True, desc_act=False, group_size=128),
    "gptq_act_order": _from("auto_gptq", gptq, sym=False, desc_act=True, group_size=32),
    "gptq_by_channel": _from("auto_gptq", gptq, sym=False, desc_act=True, group_size=-1),
    "awq": _from("autoawq", awq),
    **{
        f"compressed_{preset.lower()}": _from("compressed_tensors", compressed_tensors, preset=preset)
        for preset in ("W4A16", "W4A16_ASYM", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4A16")
    },
    "modelopt_nvfp4": _from("nvidia_modelopt", modelopt, preset="NVFP4_DEFAULT_CFG"),
    "modelopt_fp8": _from("nvidia_modelopt", modelopt, preset="FP8_DEFAULT_CFG"),
    "fp8_blocks": _from("transformers", fp8_blocks),
}


def llama(hidden=128, **changes):
    return tiny("llama", **{"hidden_size": hidden, "num_hidden_layers": 1, "num_key_value_heads": 4} | changes)


@torch.no_grad()
def write(kind, model, folder):
    """The values of each quantised layer's weight."""
    return WRITERS[kind][1](copy.deepcopy(model), folder)


def keep_one_layer(kind):
    with tempfile.TemporaryDirectory() as name:
        folder, package = Path(name), WRITERS[kind][0]
        values = write(kind, llama(256 if "block" in kind else 128), folder)[KEPT_LAYER]
        tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
        kept = {key.rpartition(".")[2]: each for key, each in tensors.items() if key.startswith(KEPT_LAYER)}
        about = {
            "writer": f"{package} {importlib.metadata.version(package)}",
            "config": json.dumps({key: config[key] for key in ("quantization_config", "dtype", "hidden_size")}),
        }
        save_file({**kept, "values": values[KEPT_ROWS].contiguous()}, LAYERS / f"{kind}.safetensors", about)


if __name__ == "__main__":
    LAYERS.mkdir(exist_ok=True)
    for each in sys.argv[1:] or WRITERS:
        keep_one_layer(each)

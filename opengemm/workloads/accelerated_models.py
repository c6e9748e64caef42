"""The calls of an accelerated model, found with no GPU and no weights."""

import math
import mmap
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from opengemm.nn.acceleration import take_all
from opengemm.nn.rehearsing import rehearse
from opengemm.runtime.simulation import standing_for
from opengemm.spec.gpu import Gpu
from opengemm.spec.op import Op
from opengemm.spec.problem import Call
from opengemm.workloads.meta_models import CannotBuild, meta_model
from opengemm.workloads.model_config import ModelConfig
from opengemm.workloads.quantized_models import SECTIONS, Quantization

_FLOATS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_SAVED = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}
_WEIGHT_ONLY = re.compile(r"(?:(bf16|f16)x)?int4(z?)(?:_g(\d+))?|(bf16|f16)x(nvfp4|mxfp4|e4m3|e5m2)")
_MAP_NORESERVE = 0x4000


def calls_of(config: ModelConfig, dtype: object, gpu: Gpu, training: bool) -> Iterator[tuple[Op[Any], Call[Any]]]:
    """None if transformers cannot build the model, or if `accelerate` has no such format."""
    for floats, options in _swaps(config, dtype):
        try:
            model = meta_model(config, _FLOATS[floats], attention=None)
        except CannotBuild:
            return
        take_all(model, **options)
        _give_blank_memory(model)
        with standing_for(gpu):
            calls = list(rehearse(model, torch.device("cpu"), training, packs=True, is_blank=True))
        yield from calls


def _swaps(config: ModelConfig, dtype: object) -> Iterator[tuple[str, dict[str, Any]]]:
    """The model's type, and the options of `accelerate`."""
    saved = _SAVED.get(config.text("dtype", "torch_dtype", default="bfloat16").removeprefix("torch."), "bf16")
    name = str(dtype or saved).lower().removeprefix("torch.")
    name, half = _SAVED.get(name, name), "f16" if saved == "f16" else "bf16"
    if name in _FLOATS:
        yield name, {}
    elif name == "e4m3":
        yield from ((half, {"format": format}) for format in ("fp8", "fp8_frozen"))
    elif match := _WEIGHT_ONLY.fullmatch(name):
        of_int4, zeros, group, of_floats, format = match.groups()
        if format:
            yield of_floats, {"format": format}
        elif zeros or group or not config.has(*SECTIONS):
            yield of_int4 or half, {"format": "int4", "group_size": group and int(group), "zero_points": bool(zeros)}
        else:
            for size, has_zeros in Quantization(config).int4_groups():
                yield of_int4 or half, {"format": "int4", "group_size": size, "zero_points": has_zeros}


def _give_blank_memory(model: Module) -> None:
    """Zeros, for which the system finds memory only where they are touched. Kernels would touch most, and none runs."""

    def blank(tensor: Tensor) -> Tensor:
        size = max(math.prod(tensor.shape) * tensor.itemsize, 1)
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        return torch.frombuffer(pages, dtype=torch.uint8)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    for module in model.modules():
        for name, old in module._parameters.items():
            module._parameters[name] = None if old is None else Parameter(blank(old), old.requires_grad)
        module._buffers.update({name: blank(old) for name, old in module._buffers.items() if old is not None})

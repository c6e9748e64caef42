"""Loads a transformers checkpoint onto our kernels."""

import copy
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from opengemm.nn.acceleration import accelerate, experts_among
from opengemm.nn.checkpoints.methods import method_of
from opengemm.nn.checkpoints.registration import LEAST_VERSION, is_recent
from opengemm.nn.checkpoints.saving import METHOD
from opengemm.nn.encoding import CODED_FORMATS, check_format
from opengemm.nn.swapping import Swap

_OF_THE_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# Older checkpoints name their method only by having one of these files.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_NOT_OURS = {
    "device_map": "pass device=",
    "quantization_config": "the checkpoint's own is used, and format= quantises floats",
}


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    format: str | None = None,
    dtype: torch.dtype | str | None = None,
    model_class: Any = None,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    group_size: int | None = None,
    zero_points: bool = False,
    training: bool = False,
    tune: bool = False,
    **options: Any,
) -> Any:
    """Loads a transformers model from a folder or the hub, and accelerates it.

    Checkpoints of GPTQ, AWQ, compressed-tensors, fp8, MXFP4 and NVFP4 keep their codes, and need none of those
    libraries. One that we cannot run raises `NotImplementedError`.

    Args:
        device: By default the current GPU, or the CPU if there is none.
        format: For a checkpoint of floats.
        skip, include, group_size, zero_points, training, tune: As in `accelerate`.
        dtype: Of the floats. By default the checkpoint's, or 16 bits beside codes.
        model_class: Such as `transformers.AutoModel`. By default, the class that the checkpoint was saved from.
        options: For transformers' `from_pretrained`, such as `revision` or `token`.
    """
    transformers = _transformers()
    check_format(format, group_size, zero_points)
    if refused := next((name for name in _NOT_OURS if name in options), None):
        raise TypeError(f"from_pretrained takes no {refused}: {_NOT_OURS[refused]}")
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    dtype = options.pop("torch_dtype", dtype)
    skip, include = ([each] if isinstance(each, str) else list(each) for each in (skip, include))  # read twice
    hub = {name: options[name] for name in (*_OF_THE_HUB, "trust_remote_code") if name in options}
    config = options.pop("config", None)
    if config is None:
        config, options = transformers.AutoConfig.from_pretrained(path, return_unused_kwargs=True, **options)
        options.pop("name_or_path", None)
    else:
        config = copy.deepcopy(config)
    if source := _taken_quantization(config) or _from_side_file(transformers, path, hub):
        method = method_of(source)
        if format is not None and method.name != METHOD:
            raise ValueError(f"format={format!r} is for a checkpoint of floats, and {path} has codes of {method.name}")
        config.quantization_config = {"quant_method": METHOD, "source": source, "device": str(device)}
        if dtype is None and method.name != METHOD and config.dtype not in (torch.float16, torch.bfloat16):
            dtype = torch.float16 if method.name in ("gptq", "awq") else torch.bfloat16  # their scales' type
    model_class = model_class or _saved_class(transformers, config)
    model = model_class.from_pretrained(path, config=config, dtype=dtype or "auto", **options | hub)
    if format in CODED_FORMATS:
        Swap(model, (format, group_size, zero_points), skip, include, device, experts_among).apply()
    choices: dict[str, Any] = {"skip": skip, "include": include, "group_size": group_size, "zero_points": zero_points}
    return accelerate(model.to(device), format, **choices, training=training, tune=tune)


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("og.nn.from_pretrained needs transformers: pip install transformers") from error
    if not is_recent(transformers):
        raise ImportError(f"og.nn.from_pretrained needs transformers {LEAST_VERSION}, not {transformers.__version__}")
    return transformers


def _taken_quantization(config: Any) -> dict[str, Any] | None:
    """Transformers must not see it, or it would ask for the method's own library."""
    found = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config(decoder=True))]
    return next((dict(each) for each in found if each), None)


def _from_side_file(transformers: Any, path: str | os.PathLike[str], hub: dict[str, Any]) -> dict[str, Any] | None:
    options = {name: hub[name] for name in _OF_THE_HUB if name in hub}
    options |= {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    for name, method in _SIDE_FILES.items():
        if file := transformers.utils.cached_file(path, name, **options):
            return {"quant_method": method, **json.loads(Path(file).read_text(encoding="utf-8"))}
    return None


def _saved_class(transformers: Any, config: Any) -> Any:
    name = (config.architectures or [None])[0]
    for auto, code in (getattr(config, "auto_map", None) or {}).items():  # the checkpoint's own code
        if isinstance(code, str) and code.endswith(f".{name}") and hasattr(transformers, auto):
            return getattr(transformers, auto)
    if name is None or not hasattr(transformers, name):
        raise ValueError(
            f"the config's architectures, {config.architectures}, name no class of transformers; "
            "pass model_class=, such as transformers.AutoModelForCausalLM"
        )
    return getattr(transformers, name)

"""A model's layers, as transformers builds them on the meta device. No code from the checkpoint runs."""

import contextlib
import copy
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from opengemm.workloads.layers import HEAD, Layers, Weight
from opengemm.workloads.model_config import ModelConfig

# Fields that name code to fetch, or that have no bearing on the shapes and may ask for other packages.
_LEFT_OUT = re.compile(r"_.*|.*_implementation|auto_map|(quantization|compression)_config|num_labels|(torch_)?dtype")
_NO_PRODUCTS = (torch.nn.Embedding, torch.nn.modules.conv._ConvNd)


class CannotBuild(Exception):
    """The message says why."""


def meta_model(config: ModelConfig, dtype: torch.dtype, attention: str | None) -> Any:
    return _built(config, dtype=dtype, attn_implementation=attention)[0].eval()


def _built(config: ModelConfig, **options: Any) -> tuple[Any, Any, Any]:
    """The language model, its config, and that of the whole."""
    try:
        import transformers
    except ImportError:
        raise CannotBuild("transformers is not installed") from None
    fields, known = _without_left_out(config.document), transformers.CONFIG_MAPPING
    if str(fields.get("model_type")) not in known and isinstance(fields.get("text_config"), dict):
        fields = fields["text_config"]
    if str(fields.get("model_type")) not in known:
        raise CannotBuild(f"transformers {transformers.__version__} has no such type")
    try:
        with _offline_and_quiet(), torch.device("meta"):
            whole = transformers.AutoConfig.for_model(**fields)
            text = whole.get_text_config()
            model = _language_model(text, whole, options)
    except Exception as error:  # each model refuses a config in its own way
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise CannotBuild(f"transformers cannot build it ({cause:.300})") from None
    return model, text, whole


def meta_layers(config: ModelConfig) -> Layers:
    model, text, whole = _built(config, attn_implementation="eager")
    from transformers.pytorch_utils import Conv1D

    aliases = {name: getattr(text, name, None) for name in text.attribute_map}
    full = ModelConfig({**text.to_dict(), **aliases}, config.origin)
    hidden, head = full.size("hidden_size", default=0), model.get_output_embeddings()
    weights: list[Weight] = []
    norm_widths: set[int] = set()
    for path, module in model.named_modules():
        if type(module).__name__.endswith("RMSNorm"):
            norm_widths |= {len(weight) for weight in module.parameters(recurse=False) if weight.ndim == 1}
        elif not isinstance(module, _NO_PRODUCTS):
            name = HEAD if module is head else re.sub(r"(?<=\.)\d+(?=\.|$)", "*", path)
            weights += _weights_of(name, module, hidden, isinstance(module, Conv1D))
    if head is None and text is not whole and hidden and full.has("vocab_size"):  # the multimodal class adds it
        weights.append(Weight(HEAD, full.size("vocab_size"), hidden))
    styles = {path.rpartition("*.")[2]: style for path, style in (text.base_model_tp_plan or {}).items()}
    return Layers(full, list(dict.fromkeys(weights)), norm_widths, styles)


def _language_model(text: Any, whole: Any, options: Mapping[str, Any]) -> Any:
    """Of the class that the checkpoint names, else of the first kind that there is for its type."""
    import transformers

    named = [getattr(transformers, name, None) for name in text.architectures or []]
    choices = [(kind, text) for kind in named if getattr(kind, "config_class", None) is type(text)]
    mappings = (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_MAPPING,
    )
    choices += [(each[type(config)], config) for config in (text, whole) for each in mappings if type(config) in each]
    for kind, config in choices:
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind._from_config(config, **options)
    raise ValueError(f"it has no model for {type(text).__name__}")


def _weights_of(name: str, module: torch.nn.Module, hidden: int, is_conv1d: bool) -> Iterator[Weight]:
    """A linear layer's or a router's matrix, or the stacks of a module of experts."""
    parameters = dict(module.named_parameters(recurse=False))
    for key, parameter in parameters.items():
        if key == "weight" and parameter.ndim == 2:
            n, k = reversed(parameter.shape) if is_conv1d else parameter.shape
            if isinstance(module, torch.nn.Linear) or is_conv1d or k == hidden:
                yield Weight(name, n, k, "bias" in parameters, is_transposed=is_conv1d)
        elif parameter.ndim == 3 and min(parameter.shape) > 1:
            experts, n, k = parameter.shape
            if (is_transposed := getattr(module, "is_transposed", None)) is None:
                if hidden not in (n, k):
                    continue
                is_transposed = (n if "down" in key else k) != hidden
            n, k = (k, n) if is_transposed else (n, k)
            yield Weight(f"{name}.{key}", n, k, f"{key}_bias" in parameters, None, experts, is_transposed)


def _without_left_out(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, since transformers changes what it is given."""
    return {
        name: _without_left_out(value) if isinstance(value, Mapping) else copy.deepcopy(value)
        for name, value in fields.items()
        if not _LEFT_OUT.fullmatch(str(name))
    }


@contextlib.contextmanager
def _offline_and_quiet() -> Iterator[None]:
    """Some classes would fetch a kernel or another model's config. And advice on running the model is out of place."""
    from huggingface_hub import constants
    from transformers import logging

    was_offline, verbosity = constants.HF_HUB_OFFLINE, logging.get_verbosity()
    constants.HF_HUB_OFFLINE = True
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline
        logging.set_verbosity(verbosity)

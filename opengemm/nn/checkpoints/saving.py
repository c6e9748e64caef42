"""Makes transformers save a model that holds codes so that it can load it again."""

import sys
from typing import Any

from torch.nn import Module

METHOD = "opengemm"  # the quant_method in our configs


def label_configs(module: Any, is_outermost: bool = True) -> None:
    """The config of each outermost transformers model names our method, for as long as that model holds codes."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None:
        return
    is_model = isinstance(module, modeling.PreTrainedModel)
    if is_model and any(map(holds_codes, module.modules())):
        # Saving would undo the joins and splits that loading made, and those are for floats.
        vars(module).setdefault("_conversions_of_floats", getattr(module, "_weight_conversions", None))
        module._weight_conversions = []
        if is_outermost and getattr(module.config, "quantization_config", None) is None:
            module.config.quantization_config = {"quant_method": METHOD}
    elif is_model and "_conversions_of_floats" in vars(module):
        module._weight_conversions = vars(module).pop("_conversions_of_floats")
        if getattr(module.config, "quantization_config", None) == {"quant_method": METHOD}:
            del module.config.quantization_config
    for child in module.children():
        label_configs(child, is_outermost and not is_model)


def holds_codes(module: Module) -> bool:
    return bool(vars(module).get("_encoding") or vars(module).get("_encodings"))

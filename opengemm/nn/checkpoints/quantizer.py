"""Our part in transformers' `from_pretrained`. That loads the floats, and this the codes."""

from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from opengemm.nn.checkpoints.saving import METHOD


@register_quantization_config(METHOD)
class Settings(QuantizationConfigMixin):
    """A saved one holds only the method's name. `og.nn.from_pretrained` adds the others.

    Args:
        source: The `quantization_config` of another library's checkpoint.
        device: Where the codes go. By default, where the floats went.
    """

    def __init__(self, quant_method: Any = METHOD, source: Any = None, device: str | None = None) -> None:
        self.quant_method, self.source, self.device = quant_method, source, device


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    requires_calibration = True  # so transformers does not ask it to quantise floats
    is_trainable = True

    def __init__(self, settings: Any, **options: Any) -> None:
        super().__init__(settings, **options)
        self.pre_quantized = False  # or some of the floats would keep the files' type

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: object) -> None:
        # Its imports would be circular while transformers registers us.
        from opengemm.nn.checkpoints.filling import Filling

        settings: Any = self.quantization_config
        with torch.device("cpu"):  # the caller's is meta
            self._filling = Filling(model, checkpoint_files or (), settings.source or {"quant_method": METHOD})

    def postprocess_model(self, model: Any, **_: object) -> Any:
        """The model is then like any that `swap_modules` made."""
        settings: Any = self.quantization_config
        self.remove_quantization_config(model)
        vars(model).pop("_weight_conversions", None)  # which lists only those that the floats went through
        self._filling.finish(settings.device)
        return model

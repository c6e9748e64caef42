"""The tensors of a checkpoint's files, sorted into its quantised weights. None is read until it is asked for."""

import collections
from collections.abc import Iterable

import torch
from safetensors import safe_open
from torch import Tensor

from opengemm.nn.checkpoints.methods import refusal

# A weight is quantised if a key is its name and one of these.
_SIGNS = ("_format", "_packed", "_blocks", "_scale_inv", "_scale")
# We scale activations by their own sizes, or not at all, and keep the cache in 16 bits.
_OF_ACTIVATIONS = ("input_", "output_", "activation_scale", "k_scale", "v_scale", "q_scale", "kv_scale", "prob_scale")


class Files:
    def __init__(self, paths: Iterable[str]) -> None:
        self._files = {}
        for path in paths:
            if not str(path).endswith(".safetensors"):
                raise refusal(f"codes that are not in safetensors files, as those of {path} are")
            file = safe_open(path, "pt")
            self._files.update(dict.fromkeys(file.keys(), file))
        by_module = collections.defaultdict(list)
        for key in self._files:
            module, dot, leaf = key.rpartition(".")
            by_module[module + dot].append(leaf)
        # For the name that each would have as floats: its keys, by what follows that name.
        self.weights: dict[str, dict[str, str]] = {}
        for prefix, leaves in by_module.items():
            for name, parts in _quantized(leaves).items():
                self.weights[prefix + name] = {part: prefix + leaf for part, leaf in parts.items()}

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def read(self, key: str, device: torch.device | None = None) -> Tensor:
        return self._files[key].get_tensor(key).to(device)

    def tensors_of(self, weight: str, device: torch.device) -> dict[str, Tensor]:
        return {part: self.read(key, device) for part, key in self.weights[weight].items()}

    def activations_scales(self) -> list[str]:
        return [key for key in self._files if _is_of_activations(key.rpartition(".")[2])]


def _is_of_activations(leaf: str) -> bool:
    return leaf.startswith(_OF_ACTIVATIONS) and leaf.endswith(("scale", "scale_ub", "zero_point"))


def _quantized(leaves: list[str]) -> dict[str, dict[str, str]]:
    """The weights among one module's keys. A layer's takes all but its bias, so that what we do not know is seen."""
    leaves = [leaf for leaf in leaves if not leaf.endswith("bias") and not _is_of_activations(leaf)]
    if "qweight" in leaves or any(f"weight{sign}" in leaves for sign in _SIGNS):
        return {"weight": {leaf.removeprefix("weight"): leaf for leaf in leaves}}
    names = {leaf.removesuffix(sign) for leaf in leaves for sign in _SIGNS if leaf.endswith(sign)}
    return {
        name: {leaf.removeprefix(name): leaf for leaf in leaves if leaf.startswith(name)}
        for name in sorted(names)
        if name in leaves or f"{name}_scales" in leaves
    }

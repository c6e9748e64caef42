"""What must happen to a model before and after transformers loads its floats."""

import collections
import re
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from opengemm.messages import OpenGemmWarning
from opengemm.nn.acceleration import experts_among
from opengemm.nn.checkpoints.files import Files
from opengemm.nn.checkpoints.methods import Config, method_of, refusal
from opengemm.nn.checkpoints.names import Names
from opengemm.nn.checkpoints.placing import Place
from opengemm.nn.checkpoints.saving import METHOD, label_configs
from opengemm.nn.swapping import by_reason, linear_layers, obstacle


class Filling:
    """`model` is on the meta device."""

    def __init__(self, model: Any, paths: Iterable[str], config: Config) -> None:
        self._model, self._method, self._files = model, method_of(config), Files(paths)
        names = Names(model)
        sources = names.sources(self._files.weights, are_converted=self._method.name == METHOD)
        if not sources and self._method.name != METHOD:
            raise ValueError(f"the config says {self._method.name}, but the files have no such codes for this model")
        self._places = {name: Place(model, name, each) for name, each in sources.items()}
        self._sort_places()
        self._ties = self._taken_ties()
        weights = [weight for rows in sources.values() for row in rows for weight in row]
        ours = [key for weight in weights for key in self._files.weights[weight].values()]
        self._pass_over(names, [*ours, *self._files.activations_scales(), *self._needless_biases(sources)])
        for place in self._places.values():
            place.hide()
        self._shapes = {name: each.shape for name, each in model.state_dict().items()}

    def finish(self, device: str | None) -> None:
        model = self._model
        for name, tensor in model.state_dict().items():  # transformers leaves this check to a quantiser
            if tensor.shape != self._shapes.get(name, tensor.shape):
                raise ValueError(f"{name} is {list(tensor.shape)}, and the config says {list(self._shapes[name])}")
        devices = {each.device for each in model.parameters()}
        if len(devices) > 1 or len(set(getattr(model, "hf_device_map", {}).values())) > 1:
            raise ValueError("a model with opengemm's codes loads onto one device; give device_map only that")
        for target, source in self._ties.items():
            if self._method.name == METHOD:
                self._places[target].floats, self._places[target].is_tied = model.get_parameter(source), True
            else:  # its codes were made for the head alone
                for module in model.modules():
                    if getattr(getattr(module, "config", None), "tie_word_embeddings", False):
                        module.config.tie_word_embeddings = False
        for place in self._places.values():
            place.fill(self._files, self._method, torch.device(device or next(iter(devices))))
        label_configs(model)

    def _sort_places(self) -> None:
        layers, places = linear_layers(self._model), self._places.values()
        experts = experts_among({place.module for place in places})
        counts = collections.Counter(place.module for place in places)
        for place in places:
            place.activation = experts.get(place.module) if counts[place.module] == 2 else None
            place.is_linear = place.module in layers and not obstacle(place.module)
            if place.is_linear:
                place.is_transposed = not isinstance(place.module, torch.nn.Linear)
            else:
                place.is_transposed = getattr(place.module, "is_transposed", False)
        decoded = [place for place in places if not place.is_linear and not place.activation]
        listed = "; ".join(
            f"{kind}: {names}" for kind, names in by_reason({x.name: type(x.module).__name__ for x in decoded})
        )
        if 2 * sum(place.floats.numel() for place in decoded) > sum(place.floats.numel() for place in places):
            raise refusal(f"codes in modules that are not plain linear layers or experts, as most are here ({listed})")
        if decoded:
            warnings.warn(
                f"these hold their codes' values as floats, for want of a kernel: {listed}", OpenGemmWarning, 2
            )

    def _taken_ties(self) -> dict[str, str]:
        """Those whose target has codes. Transformers would tie it to floats."""
        ties, taken = self._model.all_tied_weights_keys, {}
        for target, source in list(ties.items()):
            if source in self._places:
                raise refusal(f"codes for {source}, to which {target} is tied")
            if target in self._places:
                taken[target] = ties.pop(target)
        return taken

    def _needless_biases(self, sources: dict[str, Any]) -> list[str]:
        """GPTQ's tools gave a bias of zeros to layers that have none."""
        found = []
        for name, place in self._places.items():
            key = sources[name][0][0].removesuffix("weight") + "bias"
            if place.is_linear and place.module.bias is None and key in self._files:
                if self._files.read(key).any():
                    raise ValueError(f"the checkpoint has {key}, and its config gives that layer no bias")
                found.append(key)
        return found

    def _pass_over(self, names: Names, keys: list[str]) -> None:
        """So that transformers does not report them as unexpected."""
        patterns = {re.sub(r"\d+", r"\\d+", re.escape(names.in_model(key)[0])) + "$" for key in keys}
        self._model._keys_to_ignore_on_load_unexpected = {
            *(self._model._keys_to_ignore_on_load_unexpected or ()),
            *patterns,
        }

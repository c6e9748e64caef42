"""Finds the layers that rounding harms most, by their place in the model."""

import collections
import re
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import Embedding, Module, ModuleDict, ModuleList

Layers = dict[Module, int]  # a model's linear layers, with their numbers of outputs

_HEAD_NAME = re.compile(r"(\w+_)?head|classifier")
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.ConvTranspose1d)  # whose weights have three dimensions, as experts' do


def adapters(model: Module) -> Iterator[Module]:
    """peft's wrappers name the children that they added."""
    for module in model.modules():
        names = getattr(module, "adapter_layer_names", ())
        yield from _within(child for name, child in module.named_children() if name in names)


def trained_beside_frozen(layers: Layers) -> list[Module]:
    """A few trainable layers among frozen ones are adapters too, whatever made them."""
    weights = {layer: weight for layer in layers for weight in own_matrices(layer)}
    trained = [layer for layer, weight in weights.items() if weight.requires_grad]
    is_few = 2 * sum(weights[layer].numel() for layer in trained) < sum(map(Tensor.numel, weights.values()))
    return trained if is_few else []


def heads(model: Module, layers: Layers) -> Iterator[Module]:
    for module in model.modules():
        yield from _within(child for name, child in module.named_children() if _is_named_head(name, child))
        # transformers' models name their head, and the body that a task's layers are added to.
        if hasattr(type(module), "get_output_embeddings"):
            yield from _within([module.get_output_embeddings()])  # type: ignore[operator]
        if (body := dict(module.named_children()).get(getattr(type(module), "base_model_prefix", ""))) is not None:
            yield from _within(child for child in module.children() if child is not body and not _has_stack(child))
    vocabularies = {module.num_embeddings for module in model.modules() if isinstance(module, Embedding)}
    stacked = set(_within(module for module in model.modules() if isinstance(module, ModuleList)))
    unstacked = [layer for layer in layers if layer not in stacked]
    yield from (layer for layer in unstacked[-1:] if layers[layer] in vocabularies)


def routers(model: Module, layers: Layers) -> Iterator[Module]:
    """A router lies beside the experts, and has an output for each of them, or one for a shared expert."""
    for module in model.modules():
        yield from _within(child for name, child in module.named_children() if name.endswith("router"))
        counts = {count for each in _near(module, depth=2) for count in _expert_counts(each)} - {0, 1}
        for child in module.children() if counts else ():
            inner = [each for each in _near(child, depth=1) if each in layers]  # it may have a wrapper of its own
            if len(inner) == 1 and layers[inner[0]] in (1, *counts):
                yield inner[0]


def tied(model: Module) -> Iterator[Module]:
    """The modules that have a tensor in common with another."""
    holders = collections.defaultdict(set)
    for module in model.modules():
        for tensor in own_matrices(module):
            has_address = type(tensor) is torch.nn.Parameter and tensor.data_ptr()
            holders[(tensor.device, tensor.data_ptr()) if has_address else id(tensor)].add(module)
    return (module for modules in holders.values() if len(modules) > 1 for module in modules)


def own_matrices(module: Module) -> list[Tensor]:
    parameters = (each for each in module.parameters(recurse=False) if not torch.nn.parameter.is_lazy(each))
    return [each for each in parameters if each.ndim > 1]


def _expert_counts(module: Module) -> list[int]:
    if isinstance(module, ModuleList | ModuleDict):
        return [len(module)]
    if stacks := vars(module).get("_encodings"):
        return [each.shape[0] for each in stacks.values()]
    return [] if isinstance(module, _CONVOLUTIONS) else [len(each) for each in own_matrices(module) if each.ndim == 3]


def _is_named_head(name: str, module: Module) -> bool:
    return bool(_HEAD_NAME.fullmatch(name)) and not _has_stack(module)


def _has_stack(module: Module) -> bool:
    return any(isinstance(each, ModuleList) for each in module.modules())


def _near(module: Module, depth: int) -> Iterator[Module]:
    yield module
    if depth and not isinstance(module, ModuleList):
        for child in module.children():
            yield from _near(child, depth - 1)


def _within(modules: Iterable[object]) -> Iterator[Module]:
    return (inner for module in modules if isinstance(module, Module) for inner in module.modules())

"""The weight matrices of a language model, as one tensor-parallel rank holds them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from opengemm.spec.fields import whole_number
from opengemm.workloads.known_models import MODEL_TYPES, known_layers
from opengemm.workloads.layers import HEAD, Layers, Weight
from opengemm.workloads.meta_models import CannotBuild, meta_layers
from opengemm.workloads.model_config import ModelConfig

PROJECTIONS = ("both", "separate", "fused")
MOST_MODULES = 4096  # layers, or experts in a layer

_MODULE_COUNT = re.compile(r"(.*_)?(layers?|experts|blocks|depth)")
_DEEPEST_SECTION = 8
_GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_new": "geglu_tanh", "gelu_pytorch_tanh": "geglu_tanh"}
_FUSIONS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}
# How ranks share a layer, where its name is one that every model uses in the same sense.
_KEYS_OR_VALUES, _FUSED_ATTENTION = ("k_proj", "v_proj"), ("qkv_proj", "c_attn")
_BY_N = ("q_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj", "gate_up_proj", "c_fc")
_BY_K = ("o_proj", "down_proj", "c_proj")
_ROUTERS = ("gate", "router", "shared_expert_gate")
_WHOLE = (*_FUSIONS["qkv_a_proj"], *_ROUTERS)


def model_layers(config: ModelConfig) -> Layers:
    _refuse_absurd_counts(config.document, config.origin, _DEEPEST_SECTION)
    if not config.has("model_type"):
        raise ValueError(f'{config.origin} has no model_type. Add it, as in "model_type": "llama".')
    try:
        return meta_layers(config)
    except CannotBuild as error:
        kind, cause = config.text("model_type", default=""), error
    if kind not in MODEL_TYPES:
        raise ValueError(
            f"the layers of {config.origin}, of type {kind}, are unknown: {cause}. Install a transformers that can "
            "build it, or give a file of the weights' shapes (N K)."
        )
    try:
        return known_layers(config)
    except ValueError as error:
        raise ValueError(f"{error} (The model itself could not be asked: {cause}.)") from None


def rank_weights(layers: Layers, ranks: int, projections: str) -> list[Weight]:
    shared = [share for weight in layers.weights for share in _shares(weight, layers, ranks)]
    activation = _GATED.get(layers.config.text("hidden_activation", "hidden_act", default="silu"))
    fused = [] if projections == "separate" else list(_fusions(shared))
    replaced = {part for _, parts in fused for part in parts} if projections == "fused" else set()
    weights = [*(weight for weight in shared if weight not in replaced), *(weight for weight, _ in fused)]
    for weight in [weight for weight in weights if weight.leaf == "gate_up_proj"]:
        if activation and not (weight.experts and projections == "separate"):
            weights.append(weight._replace(activation=activation))
        if weight.experts and projections != "fused":
            stem = weight.name.removesuffix(weight.leaf)
            weights += [weight._replace(name=stem + part, n=weight.n // 2) for part in _FUSIONS["gate_up_proj"]]
    return weights


def is_head_or_router(weight: Weight) -> bool:
    return weight.name == HEAD or any(part in _ROUTERS for part in weight.name.split(".")[-2:])


def _refuse_absurd_counts(fields: Mapping[str, Any], origin: str, depth: int) -> None:
    """A module takes time and memory to build, even on the meta device."""
    for name, value in fields.items():
        if isinstance(value, Mapping):
            if depth == 0:
                raise ValueError(f"{origin} is nested more than {_DEEPEST_SECTION} deep")
            _refuse_absurd_counts(value, origin, depth - 1)
        elif isinstance(value, int | float) and value > 1 and _MODULE_COUNT.fullmatch(str(name)):
            whole_number(f"{origin}: {name}", value, MOST_MODULES)


def _shares(weight: Weight, layers: Layers, ranks: int) -> Iterator[Weight]:
    """The shapes that the ranks have of it."""
    config, leaf = layers.config, weight.leaf

    def share(what: str, count: int) -> int:
        if count % ranks:
            raise ValueError(f"{config.origin} has {count} {what}, which {ranks} ranks cannot share evenly")
        return count // ranks

    style = next((style for end, style in layers.parallel_styles.items() if weight.name.endswith(f".{end}")), "")
    if ranks == 1 or leaf in _WHOLE:
        yield weight
    elif weight.name == HEAD:
        rows = -(-weight.n // ranks)  # as torch.chunk divides it
        yield from (weight._replace(n=n) for n in dict.fromkeys((rows, weight.n % rows or rows)))
    elif leaf in (*_KEYS_OR_VALUES, *_FUSED_ATTENTION):
        heads = config.size("num_attention_heads", "n_head")
        kv_heads, own_heads = config.size("num_key_value_heads", default=heads), share("attention heads", heads)
        # Ranks that outnumber the key-value heads hold copies of them.
        own = 1 if ranks % kv_heads == 0 else share("key-value heads", kv_heads)
        whole, part = (kv_heads, own) if leaf in _KEYS_OR_VALUES else (heads + 2 * kv_heads, own_heads + 2 * own)
        yield weight._replace(n=weight.n // whole * part)
    elif leaf in _BY_N or (leaf not in _BY_K and "colwise" in style):
        if leaf in ("q_proj", "q_b_proj"):
            share("attention heads", config.size("num_attention_heads"))
        parts = 2 if leaf == "gate_up_proj" else 1
        yield weight._replace(n=parts * share(f"outputs of {leaf}", weight.n // parts))
    elif leaf in _BY_K or "rowwise" in style:
        # The ranks' results are added up, so at most one of them adds the bias.
        k = share(f"inputs of {leaf}", weight.k)
        yield from (weight._replace(k=k, bias=bias) for bias in dict.fromkeys((weight.bias, False)))
    elif layers.parallel_styles:  # the model's own plan leaves it whole
        yield weight
    else:
        raise ValueError(
            f"the model of {config.origin} does not say how ranks share {weight.name}. Give a file of the shapes "
            "(N K) that a rank has."
        )


def _fusions(weights: list[Weight]) -> Iterator[tuple[Weight, list[Weight]]]:
    """Each product that can take the place of several with one input, and those. They are neighbours in the model."""
    for name, leaves in _FUSIONS.items():
        latest: dict[tuple[str, int], dict[str, Weight]] = {}
        for weight in weights:
            if weight.leaf in leaves:
                stem = weight.name.removesuffix(weight.leaf)
                siblings = latest.setdefault((stem, weight.k), {})
                siblings[weight.leaf] = weight
                if len(parts := list(siblings.values())) == len(leaves):
                    rows, bias = sum(part.n for part in parts), any(part.bias for part in parts)
                    yield weight._replace(name=stem + name, n=rows, bias=bias), parts

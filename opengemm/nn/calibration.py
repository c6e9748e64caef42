"""Measures which inputs of a model's layers are large, so that int4 can be most exact there. It needs no data.

A few channels of a trained transformer carry values hundreds of times the others', whatever the text is. So random
tokens find them.
"""

import collections
import warnings
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Embedding, Module

from opengemm.messages import OpenGemmWarning
from opengemm.nn import roles
from opengemm.nn.trials import trial

_TOKENS = 256
_RESERVED_POSITIONS = 2  # some models count from their padding token


class Calibration(NamedTuple):
    importances: dict[Module, Tensor]  # as `prepare_weight` takes them, for the layers that random tokens reach
    rewritten: list[Module]  # the layers whose weights the model changed as it ran, which codes would not allow


def calibrate(model: Module, layers: Collection[Module], format: str | None) -> Calibration:
    if format != "int4":
        return Calibration({}, [])
    wanted = set(layers).difference(roles.tied(model))  # whose codes are made again from their floats alone
    sums, written = collections.defaultdict[Module, Any](float), set[Tensor]()

    def record(layer: Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        x = (*arguments, *named.values())[0]
        sums[layer] += torch.atleast_2d(x).flatten(0, -2).double().square().sum(0)

    for reader in _readers_of_tokens(model):
        inside = wanted.intersection(reader.modules())
        if not inside or (inputs := _random_inputs(reader)) is None:
            continue
        with trial(reader, inputs["input_ids"].device) as tensors:
            for module in reader.modules():
                module.training = False
            for layer in inside:
                layer.register_forward_pre_hook(record, with_kwargs=True)
            try:
                with torch.no_grad(), tensors.watched():
                    reader(**inputs)
            except Exception as error:  # it may need other inputs too, or memory that only the codes will free
                if missed := inside - sums.keys():
                    warnings.warn(
                        f"{len(missed)} layers are rounded to the nearest int4, which is less exact than fitting them, "
                        f"since {type(reader).__name__} did not run on tokens alone: {type(error).__name__}: {error}",
                        OpenGemmWarning,
                        4,
                    )
        written.update(tensors.written)
    importances = {layer: total for layer, total in sums.items() if total.isfinite().all() and total.any()}
    return Calibration(importances, [layer for layer in layers if not written.isdisjoint(layer.parameters(False))])


def _readers_of_tokens(module: Module) -> Iterator[Any]:
    """The outermost models that say, as transformers' do, that they take tokens."""
    if getattr(type(module), "main_input_name", None) == "input_ids":
        yield module
    else:
        for child in module.children():
            yield from _readers_of_tokens(child)


def _random_inputs(model: Any) -> dict[str, Tensor] | None:
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        return None
    if not isinstance(embedding, Embedding) or embedding.weight.is_meta:
        return None
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or 0
    length = min(_TOKENS, positions - _RESERVED_POSITIONS) if positions > _RESERVED_POSITIONS else _TOKENS
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(embedding.num_embeddings, (1, length), generator=generator, device="cpu")
    first: Any = getattr(config, "bos_token_id", None)
    if first in range(embedding.num_embeddings):
        tokens[0, 0] = first  # which heads attend to when nothing else matters
    names = ["input_ids", *["decoder_input_ids"] * getattr(model.config, "is_encoder_decoder", False)]
    return dict.fromkeys(names, tokens.to(embedding.weight.device))

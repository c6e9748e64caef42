"""Finds the kernels that a model needs, by running it on made-up inputs with every launch left out."""

import contextlib
import logging
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from opengemm.dispatch.rehearsal import rehearsing
from opengemm.messages import muted, warn_once
from opengemm.nn import probing
from opengemm.nn.linear import LinearBase
from opengemm.nn.mlp import FusedMlp
from opengemm.nn.norm import FusedNorm, LayerNorm, RMSNorm
from opengemm.nn.sharding import sharded_modules
from opengemm.nn.trials import trial
from opengemm.spec.op import Op
from opengemm.spec.problem import Call

_TOKENS = 6
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

Scene = Callable[[], object]


def rehearse(
    model: Module, device: torch.device, training: bool, packs: bool, is_blank: bool = False
) -> Generator[tuple[Op[Any], Call[Any]], None, None]:
    """Gives each scene's calls before it plays the next. The model ends as it was, and its hooks see nothing.

    If it `packs`, one scene has several sequences in a row, as training's collators make them.
    """
    failures, given = [], 0
    with rehearsing(is_blank) as rehearsal, trial(model, device) as tensors, _quietly():
        for module in model.modules():
            vars(module).update({name: type(vars(module)[name])() for name in _HOOKS})
        for is_trained in (False, True)[: 1 + training]:
            for module in model.modules():
                module.training = is_trained
            for scene in _scenes(model, device, is_trained, packs):
                try:
                    with torch.set_grad_enabled(is_trained), tensors.watched():
                        _differentiate(model, scene())
                except Exception as error:  # the model may need inputs that only its user can make
                    failures.append(f"{type(error).__name__}: {error}".splitlines()[0])
                yield from list(rehearsal.calls.values())[given:]
                given = len(rehearsal.calls)
    if failures:
        warn_once(f"{type(model).__name__} did not run on made-up inputs, so its first call may compile: {failures[0]}")


def _scenes(model: Any, device: torch.device, is_trained: bool, packs: bool) -> Iterator[Scene]:
    if model in sharded_modules(model):  # its ranks would have to go through them in step
        return
    takes = None if sharded_modules(model) else getattr(model, "main_input_name", None)
    config = getattr(model, "config", None)
    size = getattr(config, "image_size", None)
    if takes == "input_ids" and config is not None:
        yield from _on_tokens(model, device, is_trained, packs)
    elif takes == "pixel_values" and isinstance(size, int):
        for batch in (1, 2):
            pixels = torch.zeros(
                batch, getattr(config, "num_channels", 3), size, size, dtype=model.dtype, device=device
            )
            yield lambda pixels=pixels: model(pixels)  # type: ignore[misc]
    else:
        yield from _on_each_part(model, device, is_trained)


def _on_tokens(model: Any, device: torch.device, is_trained: bool, packs: bool) -> Iterator[Scene]:
    """One row is a case of its own, and so are padding, packing and a lone query."""
    ids = torch.full((2, _TOKENS), 3, device=device)
    mask, positions = torch.ones_like(ids), torch.arange(_TOKENS, device=device).expand(2, -1)
    mask[1, 0] = 0
    has_encoder, generates = model.config.is_encoder_decoder, model.can_generate()

    def forward(ids: Tensor, **others: Any) -> Any:
        extra = {"labels": ids} if generates else {"decoder_input_ids": ids} if has_encoder else {}
        return model(input_ids=ids, **others, **extra)

    yield lambda: forward(ids[:1])
    yield lambda: forward(ids, attention_mask=mask)
    if packs and generates and not has_encoder:
        yield lambda: forward(ids, position_ids=positions % (_TOKENS // 2), use_cache=False)
    if generates and not is_trained:
        two = {"max_new_tokens": 2, "min_new_tokens": 2, "num_beams": 1, "num_return_sequences": 1}
        for rows, samples in ((1, False), (2, True)):
            for is_captured in (True, False)[has_encoder:]:
                given = {"attention_mask": mask[:rows], "disable_compile": not is_captured}
                given["do_sample"] = samples and is_captured  # torch's sampler would assert on a made-up NaN
                yield lambda rows=rows, given=given: model.generate(ids[:rows], **two, **given)  # type: ignore[misc]


def _on_each_part(model: Module, device: torch.device, is_trained: bool) -> Iterator[Scene]:
    within = {child for module in model.modules() if isinstance(module, FusedMlp) for child in module.children()}
    first_of_kind, sharded = probing.once_for_each_kind(lambda module: module), sharded_modules(model)
    for module in model.modules():
        is_ours = isinstance(module, LinearBase | FusedMlp | RMSNorm | LayerNorm | FusedNorm)
        if (
            is_ours
            and module not in within
            and sharded.isdisjoint(module.modules())
            and first_of_kind(module) is module
        ):
            path = module._recipe.steps.wiring.firsts[0] if isinstance(module, FusedMlp) else ""
            first: Any = module.get_submodule(path)
            if (weight := getattr(first, "weight", None)) is not None:
                width = weight.shape[0 if getattr(first, "_is_transposed", False) else -1]
                for rows in (1, 2):
                    x = torch.zeros(rows, width, dtype=weight.dtype, device=device, requires_grad=is_trained)
                    yield lambda module=module, x=x: module(x)  # type: ignore[misc]


def _differentiate(model: Module, outputs: Any) -> None:
    """Asks for one gradient of each shape, so that the others are freed as soon as they are made."""
    result = outputs if isinstance(outputs, Tensor) else outputs[0]
    trained = [each for each in model.parameters() if each.requires_grad]
    if result.requires_grad and trained:
        wanted = {each.shape: each for each in reversed(trained)}
        torch.autograd.grad(result, list(wanted.values()), torch.ones_like(result), allow_unused=True)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    advice, level = logging.getLogger("transformers"), logging.getLogger("transformers").level
    try:
        advice.setLevel(logging.ERROR)
        with muted():
            yield
    finally:
        advice.setLevel(level)

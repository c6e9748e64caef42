"""Our entries in transformers' registry of attention. Each stands for a stock one, which serves what we cannot."""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from opengemm.nn.attention import Pattern, attend, say_left, why_left
from opengemm.nn.hugging_face.masks import pattern_of, with_pattern
from opengemm.nn.rebinding import ATTENTION
from opengemm.nn.report import Report
from opengemm.nn.subclassing import code_of, methods_of, own_class

_OURS = {"sdpa": "opengemm_sdpa", "eager": "opengemm_eager"}
# A model that supports one of these has told the registry all that its attention does.
_SUPPORTS = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn")
# transformers 5.0 has none.
_COLLECTOR = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)


class _Taken:
    """Marks a module. Unpickling one imports this file, which registers the names that its config holds."""


def take(model: Module, report: Report) -> None:
    callers = [module for module in report.names if _calls_the_registry(own_class(module))]
    owners = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    for module in callers:
        config = getattr(module, "config", None)
        stock = getattr(config, "_attn_implementation", None)
        if stock not in _OURS.values():
            if reason := _why_kept(config, [each for each in owners if each.config is config] or owners):
                report.left[module] = reason
                continue
            config._attn_implementation_internal = _OURS[stock]  # type: ignore[union-attr, index]
        vars(module).update(_opengemm_attention=_Taken())
        report.take(module, ATTENTION)
    if not callers and ATTENTION not in report.taken:
        written_out = [each for each in report.names if "attention" in type(each).__name__.lower()]
        report.left |= dict.fromkeys(written_out, "attention that the model computes by itself")


def _why_kept(config: Any, owners: list[PreTrainedModel]) -> str | None:
    stock = getattr(config, "_attn_implementation", None)
    if stock not in _OURS:
        return f'attention that is set to {stock}; load the model with attn_implementation="sdpa" or "eager"'
    if getattr(config, "output_attentions", False):
        return "attention whose weights the config asks for"
    if not any(getattr(owner, flag, False) for owner in owners for flag in _SUPPORTS):
        return "attention that the model has only in its own form"
    kinds = {own_class(x) for owner in owners for x in owner.modules() if getattr(x, "config", None) is config}
    if any(stock in _compared_names(kind) for kind in kinds):
        return f"attention whose code looks for the name {stock}"
    return None


@functools.cache
def _calls_the_registry(kind: type) -> bool:
    return any("ALL_ATTENTION_FUNCTIONS" in code.co_names for code in _own_code(kind))


@functools.cache
def _compared_names(kind: type) -> set[object]:
    constants = (x for code in _own_code(kind) if "_attn_implementation" in code.co_names for x in code.co_consts)
    return {name for each in constants for name in (each if isinstance(each, tuple | frozenset) else [each])}


def _own_code(kind: type) -> Iterator[Any]:
    return (
        code_of(method) for name, method in methods_of(kind) if name == "forward" or not hasattr(PreTrainedModel, name)
    )


def _attention(
    is_sdpa: bool, module: Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    tables = [] if options.get("position_bias") is None else [options["position_bias"]]
    if mask is None:
        is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        # Torch's rule, by which the first query sees the first key. A lone query sees all.
        pattern = Pattern(causal=True, keys=queries) if is_sdpa and is_causal and queries > 1 else Pattern()
    elif found := pattern_of(mask, batch, queries, keys):
        pattern = found
    else:
        pattern, tables = Pattern(), [*tables, mask[..., :keys]]
    reason = why_left(query, key, value, tables)
    if options.get("output_attentions") or (not is_sdpa and _are_weights_collected()):
        reason = "attention whose weights are asked for"
    elif pattern.bounds is not None and tables:
        pattern, tables = Pattern(), [*tables, mask]
    if reason or not hasattr(module, "_opengemm_attention"):  # another model may share the config
        if reason:
            say_left(reason)
        stock = sdpa_attention_forward if is_sdpa else _eager_function(own_class(module))
        return stock(module, query, key, value, mask, **options)
    sinks = options.get("s_aux") if options.get("sinks") is None else options["sinks"]
    scale, dropout = options.get("scaling"), options.get("dropout") or 0.0
    return attend(query, key, value, pattern, tables, scale, dropout, options.get("softcap"), sinks), None


def _are_weights_collected() -> bool:
    """Many layers do not pass `output_attentions` on, since transformers takes the weights by hooks."""
    collected = _COLLECTOR and (_COLLECTOR.global_var if torch.compiler.is_compiling() else _COLLECTOR.get())
    return any("attentions" in name for name in collected or ())


def _eager_function(kind: Any) -> Any:
    """The one that the module would have given the registry as its default."""
    method = inspect.unwrap(kind.forward)
    names = [name for name in method.__code__.co_names if "eager_attention" in name]
    return method.__globals__[names[0] if names else "eager_attention_forward"]


def _register(stock: str, mask: Any) -> None:
    def attention(
        module: Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> Any:
        return _attention(stock == "sdpa", module, query, key, value, attention_mask, options)

    AttentionInterface.register(_OURS[stock], attention)
    AttentionMaskInterface.register(_OURS[stock], with_pattern(mask))


_register("sdpa", sdpa_mask)
_register("eager", eager_mask)

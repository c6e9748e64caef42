"""`generate`'s loop for greedy search and sampling, over captured steps.

transformers still prepares the call and runs the prompt, with its own cache. The rest of its modes never come here.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from transformers import Cache, DynamicCache, GenerationMixin, StaticCache, generation
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from opengemm.build.cache import FrozenError
from opengemm.dispatch.rehearsal import current_rehearsal
from opengemm.messages import warn_once
from opengemm.nn.capture.graphs import fetch
from opengemm.nn.hugging_face.choosing import Chooser, Settings, with_processors
from opengemm.nn.hugging_face.step import IdleSteps, State, Step, fingerprint_of, idle_steps, recording_lock
from opengemm.nn.report import Report
from opengemm.nn.sharding import sharded_modules
from opengemm.nn.subclassing import Mixin, become, has_hooks

_ROOM = 1024  # the new tokens that a step has room for at first, and the unit of its capacity
_HELD_CRITERIA = (generation.MaxLengthCriteria, generation.EosTokenCriteria)
# transformers' own, which matter only if hidden states or gradients are asked for.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")
_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class _Declined(Exception):
    """Why a call takes transformers' own loop."""


def take(report: Report) -> None:
    for model in report.names:
        if isinstance(model, GenerationMixin) and model.can_generate():  # type: ignore[operator]
            if reason := _why_never(model):
                report.remarks.append(f"the loop of generate, since {reason}")
            else:
                become(model, Generating)
                report.take(model, "generate, with captured steps")


def _why_never(model: Any) -> str | None:
    if isinstance(model, Generating):
        return None
    if model.config.is_encoder_decoder:
        return "the model has an encoder"
    steps = ("_sample", "_prefill", "_update_model_kwargs_for_generation")
    if not all(hasattr(GenerationMixin, name) for name in steps):
        return "this version of transformers has another"
    if any(getattr(type(model), name) is not getattr(GenerationMixin, name) for name in steps):
        return "the model has changed it"
    if not model._can_compile_fullgraph:
        return "the model does not say that it can run on a static cache"
    try:
        layers = DynamicCache(config=model.config).layers
    except (AttributeError, KeyError, ValueError):  # as for speech models that decode all at once
        return "the model's config describes no cache"
    if any(type(each) not in _PLAIN_LAYERS for each in layers):
        return "the model caches more than keys and values"
    return None


class Generating(Mixin):
    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        if not generation_config.disable_compile:
            try:
                _require_capturable(self, input_ids, generation_config, synced_gpus)
                loop = _Loop(self, input_ids, logits_processor, stopping_criteria, generation_config, model_kwargs)
            except _Declined as reason:
                warn_once(f"generate takes transformers' own loop, since {reason}")
            else:
                return loop.run(streamer)
        given = input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer
        return super()._sample(*given, **model_kwargs)  # type: ignore[misc]

    def _prefill(self, input_ids: Tensor, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        """A call that is declined after its prompt has run must not run it again."""
        outputs = vars(generation_config).pop("_opengemm_prefilled", None)
        return outputs or super()._prefill(input_ids, generation_config, *args, **kwargs)  # type: ignore[misc]

    def train(self, mode: bool = True) -> Any:
        if mode:
            idle_steps.pop(self, None)  # training needs their memory
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        idle_steps.pop(self, None)
        return super()._apply(fn, recurse)


def _require_capturable(model: Module, input_ids: Tensor, config: Any, synced_gpus: bool) -> None:
    if config.output_attentions or config.output_hidden_states:
        raise _Declined("attentions or hidden states are asked for")
    if config.is_assistant:
        raise _Declined("the model assists another")
    with recording_lock:
        modules = list(model.modules())
        if any(each.training for each in modules):
            raise _Declined("the model is in training mode; call model.eval()")
        if synced_gpus or sharded_modules(model) or len({each.device for each in model.parameters()}) > 1:
            raise _Declined("the model is sharded, or on several devices")
        if any(has_hooks(each, but_for=_IDLE_HOOKS) for each in modules):
            raise _Declined("a captured step would not run the model's hooks")


def _holds_keys(layer: Any, length: int) -> bool:
    return type(layer) in _PLAIN_LAYERS and layer.get_seq_length() == length and layer.keys.ndim == 4


class _Loop:
    """One call. Making it runs the prompt and readies a step, and may still decline."""

    def __init__(
        self, model: Any, input_ids: Tensor, processors: Any, criteria: Any, config: Any, model_kwargs: dict[str, Any]
    ) -> None:
        self._model, self._ids, self._config = model, input_ids, config
        self._processors = processors
        self._criteria = [each for each in criteria if type(each) not in _HELD_CRITERIA]  # which run in Python
        limits = [each for each in criteria if type(each) is generation.MaxLengthCriteria]
        if not limits:
            raise _Declined("the call has no greatest length")
        self._most = max(min(each.max_length for each in limits) - input_ids.shape[1], 1)
        self._last_position = limits[0].max_position_embeddings or 2**62
        name, self._cache = self._dynamic_cache(model_kwargs)

        outputs = model._prefill(input_ids, config, model_kwargs, is_first_iteration=True)
        config._opengemm_prefilled, self._first_logits = outputs, outputs.logits[:, -1]
        state = self._state_after(outputs, dict(model_kwargs), name)
        enders = [each for each in criteria if type(each) is generation.EosTokenCriteria]
        ends = [token for each in enders for token in each.eos_token_id.flatten().tolist()]
        pad = int(config._pad_token_tensor) if any(hasattr(each, "eos_token_id") for each in criteria) else None
        plain = Settings(bool(config.do_sample), ends, pad)
        wants_scores = config.return_dict_in_generate and config.output_scores
        held = None if wants_scores else with_processors(plain, processors, input_ids.shape[1])
        self._holds_processors, self._start, self._length = held is not None, state.length, state.length
        with torch.inference_mode(False), torch.no_grad():  # a step outlives its call, and serves calls in any mode
            self._ready(state, held or plain)
        del config._opengemm_prefilled
        if not self._returns_cache:
            for layer in self._cache.layers:
                layer.keys = layer.values = None

    @property
    def _returns_cache(self) -> bool:
        return bool(self._config.return_dict_in_generate or getattr(self._cache, "_is_user_defined", False))

    def _dynamic_cache(self, model_kwargs: dict[str, Any]) -> tuple[str, Any]:
        name, self._cache = next(((k, x) for k, x in model_kwargs.items() if isinstance(x, Cache)), ("", None))
        if type(self._cache) is StaticCache and not self._returns_cache and not self._cache.offloading:
            self._cache = model_kwargs[name] = DynamicCache(config=self._model.config)
        if type(self._cache) is not DynamicCache or self._cache.offloading or not model_kwargs.get("use_cache"):
            raise _Declined("the call has no cache, or one of its own kind")
        return name, self._cache

    def _state_after(self, outputs: Any, kwargs: dict[str, Any], name: str) -> State:
        model, cache, batch = self._model, self._cache, len(self._ids)
        layers, length = cache.layers, cache.get_seq_length()
        if not length or not all(_holds_keys(each, length) for each in layers):
            raise _Declined("the model caches more or less than each layer's keys and values")
        kwargs = model._update_model_kwargs_for_generation(outputs, kwargs, is_encoder_decoder=False)
        first, last = (
            model.prepare_inputs_for_generation(functional.pad(self._ids, (0, new)), next_sequence_length=1, **kwargs)
            for new in (1, max(self._most - 1, 1))
        )
        if any(each.get(name) is not cache or each["input_ids"].shape != (batch, 1) for each in (first, last)):
            raise _Declined("the model starts its cache afresh on the way")
        inputs = {key: x for key, x in first.items() if x is not None and key not in (name, "input_ids", "tokenizer")}
        device = layers[0].keys.device
        mask = inputs.pop("attention_mask", torch.ones(batch, length + 1, device=device))
        takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
        if not takes_mask or getattr(mask, "shape", None) != (batch, length + 1):
            raise _Declined("the model has a mask of its own")
        for key, value in inputs.items():
            if isinstance(value, Tensor) and key.endswith(("position_ids", "token_type_ids")) and value.shape[-1] == 1:
                inputs[key] = value.expand(*value.shape[:-2], batch, 1).contiguous()
            elif not isinstance(value, bool | int | float | str):
                raise _Declined(f"each step takes {key}")
        return State([(x.keys, x.values) for x in layers], length, mask[:, :length].bool(), inputs, name)

    def _ready(self, state: State, settings: Settings) -> None:
        device, (batch, vocab) = state.mask.device, self._first_logits.shape
        self._key = state.form(), settings.form, self._holds_processors, vocab
        self._idle = idle_steps.setdefault(self._model, IdleSteps())
        with recording_lock:
            self._fingerprint = fingerprint_of(self._model, device)
        step = self._idle.take(self._key, self._capacity(), self._fingerprint)
        chooser = step.chooser if step else Chooser(settings.form, batch, vocab, device)
        chooser.load(settings, self._ids.to(device))
        if step:
            step.load(state)
        try:
            self._step = step or self._new_step(state, chooser)
        except FrozenError:
            raise
        except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
            raise _Declined(f"the model's step fails on a static cache: {type(error).__name__}: {error}") from None

    def _capacity(self) -> int:
        """A call may allow far more tokens than it makes, so the cache grows when it has to."""
        needed = min(self._start + self._most, self._length + max(_ROOM, self._length // 2))
        return needed + -needed % _ROOM

    def _new_step(self, state: State, chooser: Chooser) -> Step:
        step = Step(state, self._capacity(), chooser, self._first_logits.shape[1], self._holds_processors)
        step.load(state)
        step.prepare(self._model, self._idle.siblings)
        with recording_lock:
            self._fingerprint = fingerprint_of(self._model, state.mask.device)  # weights may have been moved
        return step

    def run(self, streamer: Any) -> Any:
        config, chooser, prompt = self._config, self._step.chooser, self._ids
        self._logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self._scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        # The next step is queued before this one's tokens arrive, unless Python that may keep count would see it.
        runs_ahead = self._holds_processors and not self._criteria
        made: list[Tensor] = []
        self._step.logits.copy_(self._first_logits)
        self._finish_step(is_chosen=False)
        while True:
            arrived = fetch(chooser.news)
            is_last = len(made) + 1 == self._most
            is_ahead = runs_ahead and not is_last and self._length < self._last_position
            if is_ahead:
                self._advance()
            tokens, unfinished = arrived()
            made.append(tokens)
            if streamer is not None:
                streamer.put(tokens)
            if is_last or not unfinished.any():
                break
            if not is_ahead:
                self._advance()
        if streamer is not None:
            streamer.end()
        sequences = torch.cat([prompt, torch.stack(made, 1).to(prompt.device)], 1)
        return self._result(sequences, len(made))

    def _advance(self) -> None:
        if self._length == self._step.cache.capacity:
            with torch.inference_mode(False), torch.no_grad():
                self._step = self._new_step(self._step.state(self._length), self._step.chooser)
        self._step.run(self._model)
        self._length += 1
        self._finish_step(is_chosen=self._holds_processors)

    def _finish_step(self, is_chosen: bool) -> None:
        """Does in Python what the step does not hold."""
        chooser, logits = self._step.chooser, self._step.logits
        if self._logits is not None:
            self._logits += (logits.to(self._ids.device, copy=True),)
        if not self._holds_processors:
            scores = self._processors(self._ids, logits.to(self._ids.device, copy=True))
            self._scores = None if self._scores is None else (*self._scores, scores)
            logits.copy_(scores)
        if not is_chosen:
            chooser.choose(logits)
        if self._criteria or not self._holds_processors:
            self._ids = torch.cat([self._ids, chooser.tokens[:, None].to(self._ids.device)], 1)
        for criterion in self._criteria:
            chooser.unfinished.mul_(~torch.as_tensor(criterion(self._ids, self._scores), device=logits.device))

    def _result(self, sequences: Tensor, count: int) -> Any:
        if self._returns_cache and count > 1:
            for layer, entry in enumerate(self._step.cache.entries(self._start, self._start + count - 1)):
                self._cache.update(*entry, layer)
        if not current_rehearsal():
            self._idle.put(self._key, self._step, self._fingerprint)
        if not self._config.return_dict_in_generate:
            return sequences
        logits, cache = self._logits and self._logits[:count], {self._step.cache_name: self._cache}
        return generation.GenerateDecoderOnlyOutput(sequences=sequences, scores=self._scores, logits=logits, **cache)  # type: ignore[arg-type]

"""From logits to the next tokens, on the device. Every setting is a tensor, so a captured step follows new values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import generation

from opengemm.ops.sampling import argmax, sample

_MIN_LENGTHS = (generation.MinLengthLogitsProcessor, generation.MinNewTokensLengthLogitsProcessor)
# The processors that a step can hold, in the order that it applies them.
_HELD = (
    generation.RepetitionPenaltyLogitsProcessor,
    *_MIN_LENGTHS,
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
)


class Settings(NamedTuple):
    samples: bool
    ends: Sequence[int]  # the tokens that finish a sequence
    pad: int | None  # what follows in a finished one
    penalty: float = 1.0
    prompt_ignore_length: Tensor | int | None = None  # how many of each prompt's first tokens draw no penalty
    fewest: int = 0  # new tokens, before one of `ends` may come
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    @property
    def form(self) -> tuple[bool, ...]:
        """What decides which operators run."""
        return self.samples, self.pad is not None, self.penalty != 1, self.fewest > 0


def with_processors(settings: Settings, processors: Sequence[Any], prompt_length: int) -> Settings | None:
    """None if one of them has to run in Python."""
    places = [_HELD.index(type(each)) if type(each) in _HELD else -1 for each in processors]
    if -1 in places or places != sorted(set(places)):
        return None
    for each in processors:
        options = vars(each)
        ignored = options.get("prompt_ignore_length")
        ignores_new_tokens = ignored is not None and torch.as_tensor(ignored).max() > prompt_length
        is_usual = options.get("filter_value", -math.inf) == -math.inf and not ignores_new_tokens
        if not is_usual or ("top_p" in options and options["min_tokens_to_keep"] != 1):
            return None
        if isinstance(each, _MIN_LENGTHS):
            if set(each.eos_token_id.flatten().tolist()) != set(settings.ends):
                return None
            length = sum(options.get(name, 0) for name in ("min_length", "prompt_length_to_skip", "min_new_tokens"))
            settings = settings._replace(fewest=max(settings.fewest, length - prompt_length))
        settings = settings._replace(**{name: options[name] for name in Settings._fields[3:] if name in options})
    return settings


class Chooser:
    def __init__(self, form: tuple[bool, ...], batch: int, vocab: int, device: torch.device) -> None:
        self._samples, self._pads, self._penalises, self._waits = form
        with torch.device(device):
            self.news = torch.zeros(2, batch, dtype=torch.int64)  # all that the host has to learn of a step
            self._seen = torch.zeros(batch, vocab * self._penalises, dtype=torch.bool)
            self._goes_on = torch.zeros(vocab, dtype=torch.int64)
            self._counts = torch.zeros(2, dtype=torch.int64)  # the pad, and the tokens still to come before an end
            self._random = torch.zeros(2, dtype=torch.int64)
            self._factors = torch.zeros(3, batch, dtype=torch.float32)
            self._top_ks = torch.zeros(batch, dtype=torch.int32)
        self.tokens, self.unfinished = self.news
        self.state = self.news, self._seen, self._counts, self._random  # what a step changes

    def load(self, settings: Settings, prompt: Tensor) -> None:
        vocab = len(self._goes_on)
        self.tokens.zero_()
        self.unfinished.fill_(1)
        self._goes_on.fill_(1)[[each for each in settings.ends if 0 <= each < vocab]] = 0
        self._counts.copy_(torch.tensor([settings.pad or 0, settings.fewest]))
        self._factors.copy_(torch.tensor([[settings.penalty], [settings.temperature], [settings.top_p]]))
        self._top_ks.fill_(min(settings.top_k, vocab))
        if self._penalises:  # a prompt may hold tokens that have no logit, such as an image's
            prompt = prompt.long().clamp(max=vocab)
            if settings.prompt_ignore_length is not None:
                ignored = torch.as_tensor(settings.prompt_ignore_length, device=prompt.device).view(-1, 1)
                prompt = prompt.masked_fill(torch.arange(prompt.shape[1], device=prompt.device) < ignored, vocab)
            seen = self._seen.new_zeros(len(prompt), vocab + 1).scatter_(1, prompt, True)
            self._seen.copy_(seen[:, :vocab])
        if self._samples:
            self._random.random_(2**62)  # by torch's generator, so its seed decides

    def choose(self, scores: Tensor) -> None:
        """From f32 scores of `[batch, vocab]`."""
        penalties, temperatures, top_ps = self._factors
        pad, wait = self._counts
        if self._penalises:
            penalised = torch.where(scores < 0, scores * penalties[:, None], scores / penalties[:, None])
            scores = torch.where(self._seen, penalised, scores)
        if self._waits:
            scores = scores.masked_fill(self._goes_on < wait.clamp(max=1), -math.inf)
            wait -= 1
        if self._samples:
            chosen: Any = sample(
                scores, temperatures=temperatures, top_ks=self._top_ks, top_ps=top_ps, state=self._random
            )
        else:
            chosen = argmax(scores)
        self.tokens.copy_(torch.where(self.unfinished == 1, chosen, pad) if self._pads else chosen)
        self.unfinished.mul_(self._goes_on.index_select(0, chosen))
        if self._penalises:
            self._seen.scatter_(1, chosen[:, None].long(), True)

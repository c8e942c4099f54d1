"""What happens to one row's logits on the host: log-probabilities, biases, penalties and masks."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from blockc.errors import InputError
from blockc.runtime.arguments import token_ids
from blockc.runtime.json_guide import JsonGuide
from blockc.runtime.sampling import Draw, Sampling

Logprobs = tuple[tuple[int, float], ...]
"""Tokens with their log-probabilities, the likeliest first."""


def needs_logits(sampling: Sampling) -> bool:
    """Otherwise the engine chooses the token by itself, and the logits stay on its device."""
    penalises = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    return bool(penalises or sampling.min_p or sampling.logit_bias or sampling.logprobs is not None)


class LogitsProcessor:
    """For each token: `process`, then the draw, then `accept`. The steps come in transformers' order."""

    def __init__(
        self, sampling: Sampling, context: Sequence[int], vocab: int, guide: JsonGuide | None
    ) -> None:
        """`context` is what the decoder reads before its answer."""
        if (sampling.logprobs or 0) > vocab:
            raise InputError(f"`logprobs` is {sampling.logprobs}", f"this model has only {vocab} tokens")
        self._sampling = sampling
        self.guide = guide
        biases = sampling.logit_bias or {}
        self._biased = token_ids("logit_bias", list(biases), vocab)
        self._biases = np.array(list(biases.values()), np.float32)
        self._seen = np.unique(np.array(context, np.int64))
        self._counts = Counter[int]()
        self._logprobs = np.empty(0)

    def process(self, logits: np.ndarray, draw: Draw) -> Draw:
        """Changes the logits in place, and returns the draw that is left to make from them."""
        sampling = self._sampling
        if not math.isfinite(highest := logits.max()):
            return draw  # it will report the overflow, which a mask could hide
        if sampling.logprobs is not None:
            shifted = logits - highest
            self._logprobs = shifted - math.log(np.exp(shifted).sum())
        logits[self._biased] += self._biases
        if (penalty := sampling.repetition_penalty) != 1:
            seen = logits[self._seen]
            logits[self._seen] = np.where(seen < 0, seen * penalty, seen / penalty)
        if self._counts and (sampling.presence_penalty or sampling.frequency_penalty):
            counts = np.array(list(self._counts.values()))
            logits[list(self._counts)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if self.guide:
            logits[...] = np.where(self.guide.allowed(), logits, -np.inf)
        if not sampling.min_p:
            return draw
        logits[draw.weights(logits) < sampling.min_p] = -np.inf
        return draw._replace(top_k=0, top_p=1.0)

    def accept(self, token: int) -> tuple[float | None, Logprobs]:
        """Note the chosen token. Returns its log-probability and the likeliest tokens', if asked for."""
        if token not in self._counts:
            self._seen = np.append(self._seen, token)
        self._counts[token] += 1
        if self.guide:
            self.guide.accept(token)
        if (count := self._sampling.logprobs) is None:
            return None, ()
        logprobs = self._logprobs
        best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
        best.sort(key=lambda each: (-logprobs[each], each))
        return float(logprobs[token]), tuple((each, float(logprobs[each])) for each in best)

"""Chooses the next token from its logits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np

from blockc.errors import InputError
from blockc.runtime.arguments import number_within, whole_number


class SamplingOptions(TypedDict, total=False):
    """The keywords of `Engine.generate` that say how a token is chosen."""

    temperature: float
    """0, the default, takes the likeliest token. Above 0, the logits are divided by it and sampled."""
    top_k: int | None
    """Sample among the k likeliest tokens. 0 and -1 keep all."""
    top_p: float | None
    """Of those, sample among the fewest whose probabilities reach p."""
    min_p: float
    """Of those, sample among the tokens that are at least this share as likely as the likeliest."""
    seed: int | None
    """Makes sampling repeatable."""
    repetition_penalty: float
    """As in transformers: lowers the logit of each token in the prompt or the answer by this factor."""
    presence_penalty: float
    """Subtracted from the logit of each token in the answer."""
    frequency_penalty: float
    """Subtracted once for each time that a token is in the answer."""
    logit_bias: Mapping[int, float] | None
    """By token id, what is added to its logit."""
    response_format: Mapping[str, Any] | None
    """In OpenAI's form: the answer is then a JSON object, or JSON that fits a schema."""
    logprobs: int | None
    """Give each token its log-probability, and those of this many of the likeliest tokens."""


@dataclass(frozen=True)
class Sampling:
    """`SamplingOptions`, checked."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    response_format: Mapping[str, Any] | None = None
    logprobs: int | None = None

    def __post_init__(self) -> None:
        number_within("temperature", self.temperature, 0, math.inf, "give 0 for greedy, or more to sample")
        if self.top_p is not None:
            number_within("top_p", self.top_p, math.ulp(0), 1, "give a number above 0 and at most 1")
        number_within("min_p", self.min_p, 0, 1)
        number_within("repetition_penalty", self.repetition_penalty, 0.01, 100)
        number_within("presence_penalty", self.presence_penalty, -2, 2)
        number_within("frequency_penalty", self.frequency_penalty, -2, 2)
        for name, least in (("top_k", -1), ("seed", 0), ("logprobs", 0)):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), least)
        if not isinstance(self.logit_bias, Mapping | None):
            raise InputError("`logit_bias` is no dict", "map token ids to numbers: {42: -100}")
        for token, bias in (self.logit_bias or {}).items():
            number_within(f"logit_bias[{token!r}]", bias, -100, 100)
        filters = {"top_k": (self.top_k or 0) > 0, "top_p": (self.top_p or 1) < 1, "min_p": self.min_p > 0}
        for name, is_set in filters.items():
            if is_set and not self.temperature:
                raise InputError(f"`{name}` has no effect on greedy decoding", "also give a `temperature`")

    def generator(self, row: int) -> np.random.Generator:
        """Each row draws from a stream of its own, so that no other row can change its tokens."""
        return np.random.default_rng(None if self.seed is None else [self.seed, row])

    def draw(self, generator: np.random.Generator) -> "Draw":
        uniform = generator.random() if self.temperature else 0.0
        return Draw(self.temperature, min(max(self.top_k or 0, 0), 2**31), self.top_p or 1.0, uniform)


class Draw(NamedTuple):
    """One token's sampling parameters and random number, so that a seed means the same on every device."""

    temperature: float = 0.0
    top_k: int = 0
    """0 keeps all tokens."""
    top_p: float = 1.0
    uniform: float = 0.0

    def choose(self, logits: np.ndarray) -> int:
        """The chosen token, or -1 if the logits hold NaN or +infinity."""
        likeliest = int(logits.argmax())
        if not math.isfinite(logits[likeliest]):
            return -1
        if not self.temperature:
            return likeliest
        cumulative = self.weights(logits).cumsum()
        return int(np.searchsorted(cumulative, self.uniform * cumulative[-1], side="right"))

    def weights(self, logits: np.ndarray) -> np.ndarray:
        """Each token's probability as a share of the likeliest's, and 0 if `top_k` or `top_p` drops it."""
        with np.errstate(over="ignore"):
            weights: np.ndarray = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        if 0 < self.top_k < len(weights):
            weights[weights < np.partition(weights, -self.top_k)[-self.top_k]] = 0
        if self.top_p < 1:
            descending = np.sort(weights)[::-1]
            cumulative = descending.cumsum()
            weights[weights < descending[np.searchsorted(cumulative, self.top_p * cumulative[-1])]] = 0
        return weights

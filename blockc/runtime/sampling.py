"""Chooses the next token from its logits."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from blockc.errors import InputError
from blockc.runtime.arguments import whole_number


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= float(self.temperature) < math.inf):
            raise InputError(f"`temperature` is {self.temperature!r}", "give 0 for greedy, or more to sample")
        if self.top_p is not None and not (isinstance(self.top_p, Real) and 0 < float(self.top_p) <= 1):
            raise InputError(f"`top_p` is {self.top_p!r}", "give a number above 0 and at most 1")
        if self.top_k is not None:
            whole_number("top_k", self.top_k)
        if self.seed is not None:
            whole_number("seed", self.seed, least=0)
        for name in ("top_k", "top_p"):
            if getattr(self, name) is not None and not self.temperature:
                raise InputError(f"`{name}` has no effect on greedy decoding", "also give a `temperature`")

    def generator(self, row: int) -> np.random.Generator:
        """Each row draws from a stream of its own, so that no other row can change its tokens."""
        return np.random.default_rng(None if self.seed is None else [self.seed, row])

    def draw(self, generator: np.random.Generator) -> "Draw":
        uniform = generator.random() if self.temperature else 0.0
        return Draw(self.temperature, min(self.top_k or 0, 2**31), self.top_p or 1.0, uniform)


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
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[likeliest]) / self.temperature)
        if 0 < self.top_k < len(weights):
            weights[weights < np.partition(weights, -self.top_k)[-self.top_k]] = 0
        if self.top_p < 1:
            descending = np.sort(weights)[::-1]
            cumulative = descending.cumsum()
            weights[weights < descending[np.searchsorted(cumulative, self.top_p * cumulative[-1])]] = 0
        cumulative = weights.cumsum()
        return int(np.searchsorted(cumulative, self.uniform * cumulative[-1], side="right"))

"""Chooses each row's next token where its logits are, as `runtime/sampling.py` does on the host."""

from enum import Enum, auto

import numpy as np
import torch
from torch import Tensor


class SamplingMode(Enum):
    """The most that any row of a step asks for. A CUDA graph is captured for one mode."""

    GREEDY = auto()
    SAMPLED = auto()
    FILTERED = auto()

    @staticmethod
    def of(draws: np.ndarray) -> "SamplingMode":
        temperature, top_k, top_p, _ = draws.T
        if not temperature.any():
            return SamplingMode.GREEDY
        return SamplingMode.FILTERED if top_k.any() or (top_p < 1).any() else SamplingMode.SAMPLED


def choose(logits: Tensor, draws: Tensor, mode: SamplingMode) -> Tensor:
    """-1 for a row that holds NaN or +infinity."""
    highest, chosen = logits.max(1)
    if mode is not SamplingMode.GREEDY:
        temperature, top_k, top_p, uniform = draws[..., None].unbind(1)
        weights = ((logits.double() - highest[:, None]) / temperature.where(temperature > 0, 1)).exp()
        if mode is SamplingMode.FILTERED:
            weights = weights.where(weights >= _lightest_kept(weights, top_k, top_p), 0)
        totals = weights.cumsum(1)
        sampled = torch.searchsorted(totals, uniform * totals[:, -1:], right=True)
        chosen = chosen.where(temperature[:, 0] == 0, sampled[:, 0])
    return chosen.where(highest.isfinite(), -1)


def _lightest_kept(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    falling = weights.sort(1, descending=True).values
    last = weights.shape[1] - 1
    by_count = falling.gather(1, (top_k - 1).where(top_k > 0, last).clamp(max=last).long())
    totals = falling.where(falling >= by_count, 0).cumsum(1)
    by_share = falling.gather(1, torch.searchsorted(totals, top_p * totals[:, -1:]).clamp(max=last))
    return by_count.where(top_p == 1, by_share)

"""Random inputs for a pattern of real tokens. Padding holds junk that would wreck any result it reached."""

import itertools

import numpy as np

from blockc.backends.runner import Tensors
from blockc.bundle.signature import (
    ADAPTER_IDS,
    GLOBAL_MASK,
    MEMORY,
    PAIR_MASK,
    PROMPT_LENGTHS,
    SEQUENCE,
    Signature,
)
from blockc.verify.rows import Probe

_MEMORIES = ["1" * 11, "0" * 3 + "1" * 5, "1011", "1" * 14]


class InputGenerator:
    def __init__(self, signature: Signature, seed: int) -> None:
        self._signature = signature
        self._random = np.random.default_rng(seed)
        # Rows take adapters in turn, so that neighbours differ. The first probe's first row has an adapter.
        self._adapters = itertools.cycle([*range(1, len(signature.adapters) + 1), 0])

    def make(
        self, name: str, patterns: list[str], memories: list[str] = _MEMORIES, size: float = 1.0
    ) -> list[Probe]:
        """A pattern has 1 for a real token. The result is cut and split to fit the limits."""
        signature = self._signature
        memories = list(itertools.islice(itertools.cycle(memories), len(patterns)))
        by_axis = {SEQUENCE: patterns, MEMORY: memories}
        masks = {axis: _parse_mask(rows, signature.limit(axis)) for axis, rows in by_axis.items()}
        probes = []
        for start in range(0, len(patterns), signature.max_batch):
            batch = {axis: real[start : start + signature.max_batch] for axis, real in masks.items()}
            probes.append(Probe(name, self._inputs(batch, size), signature))
        return probes

    def _inputs(self, masks: dict[str, np.ndarray], size: float) -> Tensors:
        inputs: dict[str, np.ndarray] = {}
        rows = len(masks[SEQUENCE])
        for name, spec in self._signature.inputs.items():
            real = masks.get(str(spec.shape[1])) if len(spec.shape) > 1 else None
            if name == ADAPTER_IDS:
                inputs[name] = np.array([next(self._adapters) for _ in range(rows)], np.int64)
            elif name == PROMPT_LENGTHS:  # from none to more than a short row has
                inputs[name] = self._random.integers(min(5, spec.below or 1), size=rows)
            elif real is None:
                inputs[name] = self._random.standard_normal(spec.sized(rows, 0), np.float32)
            elif name in self._signature.masks.values():
                inputs[name] = real.astype(np.int64)
            elif name == PAIR_MASK:
                inputs[name] = self._pair_mask(real)
            elif name == GLOBAL_MASK:
                inputs[name] = self._global_mask(real)
            elif spec.below:
                inputs[name] = self._ids(real, spec.below)
            else:
                shape = *real.shape, int(spec.shape[-1])
                inputs[name] = self._random.standard_normal(shape, np.float32) * np.float32(size)
                inputs[name][~real] = np.nan
        return inputs

    def _ids(self, real: np.ndarray, count: int) -> np.ndarray:
        ids = self._random.integers(count, size=real.shape)
        if real.shape[1] > 2:
            ids[0, -2:] = 0, count - 1
        return np.where(real, ids, count + 1000)

    def _pair_mask(self, real: np.ndarray) -> np.ndarray:
        """An additive mask with random biases, some masked keys, and a query that sees no key."""
        bias = self._random.standard_normal((*real.shape, real.shape[1]), np.float32)
        bias[self._random.random(bias.shape, np.float32) < 0.3] = bias[:, 2:3] = -np.inf
        bias[~(real[:, None] & real[..., None])] = np.nan
        return bias

    def _global_mask(self, real: np.ndarray) -> np.ndarray:
        """By turns, rows have as many global tokens as the limit allows, a few, and none."""
        mask = (~real).astype(np.int64)
        most = self._signature.max_global_tokens or 0
        for row, count in zip(range(len(real)), itertools.cycle((most, min(most, 2), 0)), strict=False):
            places = self._random.permutation(np.flatnonzero(real[row]))
            mask[row, places[: min(count, (len(places) + 2) // 3)]] = 1
        return mask


def _parse_mask(patterns: list[str], limit: int) -> np.ndarray:
    length = max(map(len, patterns))
    real = np.array([[mark == "1" for mark in pattern.ljust(length, "0")] for pattern in patterns])
    return real[:, -limit:] if patterns[0].startswith("0") else real[:, :limit]

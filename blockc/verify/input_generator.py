"""Random inputs for a pattern of real tokens. Padding holds junk that would wreck any result it reached."""

import itertools

import numpy as np

from blockc.backends.runner import Tensors
from blockc.bundle.signature import ADAPTER_IDS, GLOBAL_MASK, MEMORY, PAIR_MASK, SEQUENCE, Signature
from blockc.verify.rows import Probe

_MEMORIES = ["1" * 11, "0" * 3 + "1" * 5, "1011", "1" * 14]


class InputGenerator:
    def __init__(self, signature: Signature, seed: int) -> None:
        self._signature, self._random = signature, np.random.default_rng(seed)
        # In turn, so that neighbours differ. The first probe's first row has an adapter.
        self._adapters = itertools.cycle([*range(1, len(signature.adapters) + 1), 0])

    def make(
        self, name: str, patterns: list[str], memories: list[str] = _MEMORIES, size: float = 1.0
    ) -> list[Probe]:
        """A pattern has 1 for a real token. The result is cut and split to fit the limits."""
        signature, batch = self._signature, self._signature.max_batch
        memories = list(itertools.islice(itertools.cycle(memories), len(patterns)))
        masks = {
            axis: _marks(rows, signature.limit(axis))
            for axis, rows in ((SEQUENCE, patterns), (MEMORY, memories))
        }
        return [
            Probe(
                name,
                self._inputs({axis: real[start : start + batch] for axis, real in masks.items()}, size),
                signature,
            )
            for start in range(0, len(patterns), batch)
        ]

    def _inputs(self, masks: dict[str, np.ndarray], size: float) -> Tensors:
        inputs, rows = dict[str, np.ndarray](), len(masks[SEQUENCE])
        for name, spec in self._signature.inputs.items():
            real = masks.get(str(spec.shape[1:2] and spec.shape[1]))
            if name == ADAPTER_IDS:
                inputs[name] = np.array([next(self._adapters) for _ in range(rows)], np.int64)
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
                inputs[name] = self._random.standard_normal(
                    (*real.shape, int(spec.shape[-1])), np.float32
                ) * np.float32(size)
                inputs[name][~real] = np.nan
        return inputs

    def _ids(self, real: np.ndarray, count: int) -> np.ndarray:
        ids = self._random.integers(count, size=real.shape)
        if real.shape[1] > 2:
            ids[0, -2:] = 0, count - 1
        return np.where(real, ids, count + 1000)

    def _pair_mask(self, real: np.ndarray) -> np.ndarray:
        """Offsets, hidden keys, and a query that sees nothing."""
        offsets = self._random.standard_normal((*real.shape, real.shape[1]), np.float32)
        offsets[self._random.random(offsets.shape, np.float32) < 0.3] = offsets[:, 2:3] = -np.inf
        offsets[~(real[:, None] & real[..., None])] = np.nan
        return offsets

    def _global_mask(self, real: np.ndarray) -> np.ndarray:
        """By turns, rows have as many as the limit allows, a few, and none."""
        marks, most = (~real).astype(np.int64), self._signature.max_global_tokens or 0
        for row, count in zip(range(len(real)), itertools.cycle((most, min(most, 2), 0)), strict=False):
            places = self._random.permutation(np.flatnonzero(real[row]))
            marks[row, places[: min(count, (len(places) + 2) // 3)]] = 1
        return marks


def _marks(patterns: list[str], limit: int) -> np.ndarray:
    length = max(map(len, patterns))
    real = np.array([[mark == "1" for mark in pattern.ljust(length, "0")] for pattern in patterns])
    return real[:, -limit:] if patterns[0].startswith("0") else real[:, :limit]

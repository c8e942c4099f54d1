"""Test inputs, drawn from what the spec allows."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from blockc.engines import Tensors
from blockc.runtime.inputs import MASK
from blockc.spec import Spec, parameter_count

# What the longest probe may cost: a few seconds of float64, and 1 GiB of attention scores.
_MOST_FLOPS = 1e11
_MOST_SCORES = 2**28
_ALWAYS_AFFORDABLE = 64

STEPPED = ("padded on the right", "no padding", "longer than the window", "longest")
"""The probes for a step graph on the CPU. It never sees padding, and each row costs several calls."""


@dataclass(frozen=True)
class Probe:
    name: str
    inputs: Tensors

    @property
    def real(self) -> np.ndarray:
        return self.inputs[MASK].astype(bool)

    def covered(self, per_token: bool) -> np.ndarray:
        """Where a tensor holds a result: at the real tokens, or else at the rows that have any."""
        return self.real if per_token else np.asarray(self.real.any(axis=1))

    def real_rows(self, tensor: np.ndarray, per_token: bool = True) -> list[np.ndarray]:
        """For each row that has real tokens, the tensor's [tokens, ...] or else its [1, width]."""
        pairs = zip(tensor, self.covered(per_token), strict=True)
        return [row[covered] for row, covered in pairs if covered.any()]


@dataclass(frozen=True)
class Row:
    """One sequence alone and unpadded."""

    probe: str
    inputs: Tensors


def rows_of(probes: Iterable[Probe]) -> list[Row]:
    rows = []
    for probe in probes:
        names = [name for name in probe.inputs if name != MASK]
        for tensors in zip(*(probe.real_rows(probe.inputs[name]) for name in names), strict=True):
            rows.append(Row(probe.name, dict(zip(names, tensors, strict=True))))
    return rows


def short_probes(spec: Spec) -> list[Probe]:
    """The first is the one that every load replays."""
    maker = _Maker(spec, seed=0)
    probes = [
        *maker.make("padded on the right", ["1" * 19, "1" * 7, "1", ""]),
        *maker.make("padded on the left", ["0" * 4 + "1" * 9, "0" * 11 + "11"]),
        *maker.make("padding between tokens", ["0110100011101", "1000000000001"]),
        *maker.make("nothing but padding", ["000", "000"]),
        *maker.make("one token", ["1"]),
        *maker.make("no padding", ["1" * 16] * 2),
    ]
    if not spec.embeddings:
        # At this size a norm's eps matters as much as its variance.
        probes += maker.make("small values", ["1" * 5], size=2**-10)
        # Its square overflows fp16. Single tokens, so that no softmax turns it into noise.
        for probe in maker.make("one large value", ["1", "1"]):
            probe.inputs["hidden_states"][:, 0, -1] = 900
            probes.append(probe)
    if spec.head and spec.head.pool:
        probes += maker.make("many rows", ["1" * (1 + row % 4) for row in range(24)])
    return probes


def window_probes(spec: Spec) -> list[Probe]:
    windows = [layer.attention.window or 0 for layer in spec.layers]
    widest = max((window for window in windows if window < spec.limits.sequence), default=0)
    if not widest:
        return []
    length = min(widest + 8, spec.limits.sequence)
    return _Maker(spec, seed=1).make("longer than the window", ["1" * length, "0" * (length - 1) + "1"])


def longest_probes(spec: Spec) -> list[Probe]:
    return _Maker(spec, seed=2).make("longest", ["1" * _affordable_length(spec)])


def make_probes(spec: Spec) -> list[Probe]:
    # Runtimes pick other kernels for a batch like a service's than for small or single rows.
    length = min(128, _affordable_length(spec))
    batch = _Maker(spec, seed=3).make(
        "padded, with long rows", ["1" * -(-length // part) for part in (1, 2, 5, 9, 16, 30, 64, 99)]
    )
    return short_probes(spec) + window_probes(spec) + batch + longest_probes(spec)


def _affordable_length(spec: Spec) -> int:
    per_token = 2 * (parameter_count(spec, under="layers.") + parameter_count(spec, under="head."))
    per_pair = sum(4 * layer.attention.heads * layer.attention.head_size for layer in spec.layers)
    heads = max(layer.attention.heads for layer in spec.layers)
    by_flops = ((per_token**2 + 4 * per_pair * _MOST_FLOPS) ** 0.5 - per_token) / (2 * per_pair)
    affordable = int(min(by_flops, (_MOST_SCORES / heads) ** 0.5))
    return min(spec.limits.sequence, max(_ALWAYS_AFFORDABLE, affordable))


class _Maker:
    def __init__(self, spec: Spec, seed: int) -> None:
        self.spec, self.random = spec, np.random.default_rng(seed)

    def make(self, name: str, patterns: list[str], size: float = 1.0) -> list[Probe]:
        """A pattern has 1 for a real token. The result is cut and split to fit the spec's limits."""
        limits, length = self.spec.limits, max(map(len, patterns))
        real = np.array([[mark == "1" for mark in pattern.ljust(length, "0")] for pattern in patterns])
        real = real[:, -limits.sequence :] if patterns[0].startswith("0") else real[:, : limits.sequence]
        return [
            Probe(name, self.inputs(real[start : start + limits.batch], size))
            for start in range(0, len(real), limits.batch)
        ]

    def inputs(self, real: np.ndarray, size: float) -> Tensors:
        """Padding holds junk that would wreck any result it reached."""
        tokens = self.spec.embeddings
        if not tokens:
            states = self.random.standard_normal((*real.shape, self.spec.width), np.float32) * np.float32(
                size
            )
            states[~real] = np.nan
            return {"hidden_states": states, MASK: real.astype(np.int64)}
        inputs = {"input_ids": self.ids(real, tokens.vocab), MASK: real.astype(np.int64)}
        if tokens.token_types:
            inputs["token_type_ids"] = self.ids(real, tokens.token_types)
        return inputs

    def ids(self, real: np.ndarray, count: int) -> np.ndarray:
        ids = self.random.integers(count, size=real.shape)
        if real.shape[1] > 2:
            ids[0, -2:] = 0, count - 1
        return np.where(real, ids, count + 1000)

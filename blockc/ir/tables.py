"""Weights that follow from the spec alone. Each is computed in float64, and rounded once."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from blockc.kinds import Pairs
from blockc.spec.model import RopeFrequencies


@dataclass(frozen=True)
class RopeTable:
    """A row for each position, and a column for each pair of channels."""

    rope: RopeFrequencies
    positions: int
    function: Literal["sin", "cos"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.positions, len(self.rope.frequencies)

    def load(self) -> torch.Tensor:
        angles = np.arange(self.positions)[:, None] * np.array(self.rope.frequencies)
        return torch.from_numpy(getattr(np, self.function)(angles) * self.rope.magnitude).float()


@dataclass(frozen=True)
class Sinusoids:
    rope: RopeFrequencies
    positions: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.positions, self.rope.size

    def load(self) -> torch.Tensor:
        sin, cos = RopeTable(self.rope, self.positions, "sin"), RopeTable(self.rope, self.positions, "cos")
        join = torch.hstack if self.rope.pairs is Pairs.HALVES else torch.dstack
        return join([sin.load(), cos.load()]).reshape(self.shape)


@dataclass(frozen=True)
class AlibiSlopes:
    """What each head adds to a score for each step of distance."""

    heads: int

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, self.heads, 1, 1

    def load(self) -> torch.Tensor:
        def series(count: int) -> list[float]:
            return [-(256 ** (-(head + 1) / count)) for head in range(count)]

        power_of_two = 1 << int(np.log2(self.heads))
        slopes = series(power_of_two) + series(2 * power_of_two)[::2]
        return torch.tensor(slopes[: self.heads], dtype=torch.float32).reshape(self.shape)


@dataclass(frozen=True)
class AdapterMasks:
    """A row for no adapter and one for each adapter: 1 at that adapter's ranks, and 0 elsewhere."""

    ranks: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.ranks) + 1, sum(self.ranks)

    def load(self) -> torch.Tensor:
        owners = np.repeat(np.arange(1, self.shape[0]), self.ranks)
        return torch.from_numpy(np.arange(self.shape[0])[:, None] == owners).float()

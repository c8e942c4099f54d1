"""Weights that are computed from parameters once, when compiling, in place of at every call."""

import math
from dataclasses import dataclass

import torch
from torch.nn import functional

from blockc.frontend.weights import Weight
from blockc.ir import ops
from blockc.kinds import NormKind


@dataclass(frozen=True)
class ResizedGrid:
    """A table with a row for each cell of a square, interpolated to a grid of another size."""

    source: Weight
    grid: tuple[int, int]
    antialias: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return math.prod(self.grid), self.source.shape[1]

    def load(self) -> torch.Tensor:
        side = math.isqrt(self.source.shape[0])
        square = self.source.load().double().reshape(1, side, side, -1).permute(0, 3, 1, 2)
        resized = functional.interpolate(square, self.grid, mode="bicubic", antialias=self.antialias)
        return resized.permute(0, 2, 3, 1).reshape(self.shape).float()


@dataclass(frozen=True)
class UnfoldedKernel:
    """A convolution's [outputs, inputs, size] as the matrix for the result of `Unfold`."""

    source: Weight

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape[0], math.prod(self.source.shape[1:])

    def load(self) -> torch.Tensor:
        return self.source.load().transpose(1, 2).reshape(self.shape)


@dataclass(frozen=True)
class ProjectedPositions:
    """DeBERTa's table of relative positions as queries or keys: [query heads, rows, head size]."""

    table: Weight
    norm: ops.Norm | None
    projection: ops.Linear
    heads: int
    head_size: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.heads, self.table.shape[0], self.head_size

    def load(self) -> torch.Tensor:
        x = self.table.load().double()
        if norm := self.norm:
            x = x - x.mean(1, keepdim=True) if norm.kind is NormKind.LAYER else x
            x = x * (x.square().mean(1, keepdim=True) + norm.eps).rsqrt() * norm.gain.load()
            x = x + norm.bias.load() if norm.bias else x
        x = x @ self.projection.weight.load().double().T
        x = x + self.projection.bias.load() if self.projection.bias else x
        by_head = x.reshape(len(x), -1, self.head_size).transpose(0, 1)
        return by_head.repeat_interleave(self.heads // len(by_head), dim=0).float()
